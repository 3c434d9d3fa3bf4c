"""Calls to the JSON API of GCS: where they go, and what their refusals mean."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

from fsio import errors
from fsio.plugin import Bytes
from fsio.plugins.gcs_login import Login
from fsio.plugins.transport import Reply, Transport, Verify, refusal

Resource = dict[str, Any]
"""A JSON object, as the API reference describes it."""
Query = Mapping[str, object]
"""The parameters of a request. Those that are None are left out."""

_ANONYMOUS = (
    "; the request was anonymous, as no Google credentials were found: run `gcloud auth "
    "application-default login` or set GOOGLE_APPLICATION_CREDENTIALS"
)
_PASSING = re.compile(r"doesn't match calculated CRC32C|[rR]ateLimitExceeded")


@dataclass(frozen=True, repr=False)
class GCSOptions:
    """Where to connect and as whom. What is left out comes from Google's variables and files."""

    endpoint_url: str | None = None
    token: object = None
    """Whatever gcsfs takes: a key file's path, a dict, a `Credentials` object or a method."""
    anon: bool = False
    project: str | None = None
    requester_pays: bool | str = False
    """The project to bill, or True for that of the credentials."""
    kms_key_name: str | None = None
    verify: Verify = True
    timeout: float = 60.0


class GCSSession:
    """Makes single attempts at requests to the JSON API, and raises fsio's errors."""

    def __init__(self, options: GCSOptions, count: Callable[[], None]) -> None:
        emulator = os.environ.get("STORAGE_EMULATOR_HOST")
        emulator = None if emulator == "default" else emulator  # As gcsfs reads it.
        universe = os.environ.get("GOOGLE_CLOUD_UNIVERSE_DOMAIN") or "googleapis.com"
        endpoint = options.endpoint_url or emulator or f"https://storage.{universe}"
        endpoint = endpoint if "://" in endpoint else f"http://{endpoint}"
        if not endpoint.startswith(("http://", "https://")):
            raise errors.InvalidArgumentError("the endpoint must start with http:// or https://")
        self._endpoint = endpoint.rstrip("/").removesuffix("/storage/v1")
        self.emulated = endpoint.startswith("http:") or bool(emulator and not options.endpoint_url)
        self.kms_key_name = options.kms_key_name
        self._transport = Transport(options.timeout, options.verify, count)
        anonymous = options.anon or options.token == "anon" or (self.emulated and not options.token)
        uncounted = Transport(options.timeout, options.verify, lambda: None)
        self._login = None if anonymous else Login(options.project, options.token, uncounted)
        self._payer = options.requester_pays or None
        if self._payer is True:
            self._payer = options.project or (self._login.project if self._login else None)
            if not self._payer:
                raise errors.InvalidArgumentError("set `requester_pays` to the project to bill")

    def target(self, path: str, query: Query) -> str:
        """Returns the path and query of a request."""
        pairs = {**query, "userProject": self._payer}.items()
        encoded = urlencode([pair for pair in pairs if pair[1] is not None], quote_via=quote)
        return f"{path}?{encoded}" if encoded else path

    def request(
        self,
        method: str,
        path: str,
        query: Query,
        headers: Mapping[str, str],
        body: Sequence[Bytes] = (),
    ) -> Reply:
        """Returns the reply to a request that succeeded."""
        url = self._endpoint + self.target(path, query)

        login = self._login
        signature = login.headers() if login else {}
        reply = self._transport.request(method, url, {**headers, **signature}, body)
        if login and (reply.status == 401 or (reply.status == 403 and not signature)):
            content = reply.read()
            if not login.renew(signature):
                error = self.error(reply.status, content)
                error.message += "; check the `token` option" if signature else _ANONYMOUS
                raise error
            reply = self._transport.request(method, url, {**headers, **login.headers()}, body)
        if 200 <= reply.status < 300:
            return reply
        raise self.error(reply.status, reply.read())

    def call(self, method: str, path: str, query: Query, body: Resource | None = None) -> Resource:
        """Sends JSON, if there is a `body`, and returns the JSON of the reply."""
        if body is None:
            return resource(self.request(method, path, query, {}))
        headers = {"Content-Type": "application/json"}
        return resource(self.request(method, path, query, headers, [json.dumps(body).encode()]))

    def error(self, status: int, body: bytes) -> errors.Error:
        """Returns the error that a status and its body stand for."""
        text = body.decode(errors="replace")
        try:
            reason = str(json.loads(text)["error"]["message"])
        except (ValueError, LookupError, TypeError):
            reason = text  # A download's errors are plain text.
        kind = errors.UnavailableError if _PASSING.search(text) and status != 404 else None
        return refusal("GCS", status, reason, [self._login.secret] if self._login else [], kind)


def resource(reply: Reply) -> Resource:
    """Reads a reply that holds a JSON object."""
    body = reply.read()
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(body), dict):
            return found
    raise errors.UnavailableError("the reply is not what GCS sends")
