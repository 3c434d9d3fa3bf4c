"""Lets the ranges of one object share a signature: botocore would cost a quarter of a load's CPU.

S3 does not need `Range` to be signed, and honours a signature for some minutes.
"""

import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

from botocore.awsrequest import AWSPreparedRequest

from fsio.plugins.transport import Reply, Transport

_LIFETIME = 60.0
_MOST_KEPT = 256


class _Signed(NamedTuple):
    url: str
    headers: dict[str, str]
    expiry: float


class RangeRequests:
    """Safe across threads. botocore must call `add_range` before it sends a GetObject."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._signed: dict[Hashable, _Signed] = {}
        self._asked = threading.local()

    def get(self, version: Hashable, byte_range: str, get_object: Callable[[], Reply]) -> Reply:
        """Downloads a range of `version`. `get_object` has botocore ask for it, with no range."""
        signed = self._signed.get(version)
        if signed and time.monotonic() < signed.expiry:
            reply = self._transport.request(
                "GET", signed.url, signed.headers | {"Range": byte_range}
            )
            if reply.status in (200, 206):
                return reply
            reply.discard()  # botocore knows how to mend or explain a refusal.
        self._asked.range = version, byte_range
        try:
            return get_object()
        except BaseException:
            self._signed.pop(version, None)
            raise
        finally:
            self._asked.range = None

    def add_range(self, request: AWSPreparedRequest, **_: object) -> None:
        """Keeps a request that has just been signed, and gives it the range that `get` wants."""
        if asked := getattr(self._asked, "range", None):
            version, request.headers["Range"] = asked
            if len(self._signed) >= _MOST_KEPT:
                self._signed.clear()
            expiry = time.monotonic() + _LIFETIME
            self._signed[version] = _Signed(request.url, dict(request.headers), expiry)
