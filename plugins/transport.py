"""HTTP for the bucket plugins: bodies go between the caller's memory and the socket uncopied.

A request runs wholly on the calling thread, so nothing touches a buffer after its call returns.
"""

import contextlib
import errno
import functools
import http.client
import os
import re
import socket
import ssl
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self
from urllib.parse import urlsplit

from fsio import parallel
from fsio.errors import (
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    UnavailableError,
)
from fsio.plugin import Bytes
from fsio.plugins.connection import Connection

_MOST_IDLE = 64


class Transport:
    """Pooled connections, for any number of threads in one process.

    `timeout` is the longest silence in seconds. `authorities` is a file or folder of certificates
    to trust beside the system's, or None to check no certificate.
    """

    def __init__(self, timeout: float, authorities: str | None, count: Callable[[], None]) -> None:
        self._timeout = timeout
        self._authorities = authorities
        self._count = count
        self._idle: defaultdict[str, deque[Connection]] = defaultdict(deque)
        self._answered: set[str] = set()

    def request(
        self, method: str, url: str, headers: Mapping[str, str], body: Sequence[Bytes] = ()
    ) -> "Reply":
        """Sends one request, and returns when the reply's headers are in."""
        parallel.check_cancelled()
        self._count()
        address = urlsplit(url)
        origin = f"{address.scheme}://{address.netloc.rpartition('@')[2]}"
        target = f"{address.path or '/'}?{address.query}".removesuffix("?")
        if method in ("POST", "PUT"):
            headers = {**headers, "Content-Length": str(sum(map(len, body)))}
        with _translated(origin, answered=origin in self._answered):
            connection = self._reuse(origin) or self._connect(origin)
            try:
                response = connection.exchange(method, target, headers, body)
            except BaseException:
                connection.close()
                raise
        self._answered.add(origin)
        return Reply(origin, response, functools.partial(self._release, origin, connection))

    def _reuse(self, origin: str) -> Connection | None:
        with contextlib.suppress(IndexError):
            while not (connection := self._idle[origin].pop()).is_fresh():
                connection.close()
            return connection
        return None

    def _connect(self, origin: str) -> Connection:
        tls = self._tls if origin.startswith("https:") else None
        return Connection(origin, tls, self._timeout)

    def _release(self, origin: str, connection: Connection, reusable: bool) -> None:
        if reusable and len(self._idle[origin]) < _MOST_IDLE:
            self._idle[origin].append(connection)
        else:
            connection.close()

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if self._authorities is None:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif os.path.isdir(self._authorities):
            context.load_verify_locations(capath=self._authorities)
        elif os.path.exists(self._authorities):
            context.load_verify_locations(self._authorities)
        else:
            raise InvalidArgumentError(f"there are no certificates at {self._authorities}")
        return context


class Reply:
    """A reply whose body is still to be read. A body that is cut short is an error."""

    def __init__(
        self, origin: str, response: http.client.HTTPResponse, release: Callable[[bool], None]
    ) -> None:
        self.status = response.status
        self.headers = response.headers
        self._origin = origin
        self._response = response
        self._release: Callable[[bool], None] | None = release

    def fill(self, buffer: memoryview) -> None:
        """Reads exactly enough of the body to fill `buffer`."""
        with _translated(self._origin):
            if buffer and self._response.readinto(buffer) < len(buffer):
                raise http.client.IncompleteRead(b"")

    def read(self) -> bytes:
        """Returns the rest of the body, and closes the reply."""
        with self, _translated(self._origin):
            body = self._response.read()
            self._response.length = 0  # A chunked body has none until it is over.
            return body

    def close(self) -> None:
        """Gives the connection back if the body was read to its end, and else drops it."""
        release, self._release = self._release, None
        if release:
            self._response.close()
            release(self._response.length == 0 and not self._response.will_close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextlib.contextmanager
def _translated(origin: str, answered: bool = True) -> Iterator[None]:
    """Turns the failures of a connection into fsio's errors. None of them quotes a header."""
    try:
        yield
    except Error:
        raise
    except ssl.SSLCertVerificationError as error:
        problem = f"the certificate of {origin} is not trusted ({error.verify_message})"
        raise FailedPreconditionError(f"{problem}; name its authority with `verify`") from None
    except TimeoutError:
        raise DeadlineExceededError(f"{origin} did not answer in time") from None
    except OSError as error:
        if re.match("Tunnel connection failed: 40[37]", str(error)):
            raise PermissionDeniedError(f"the proxy refuses {origin}: {error}") from None
        failure: OSError = UnavailableError(f"the connection to {origin} failed: {error}")
        wrong_address = not answered and isinstance(error, socket.gaierror | ssl.SSLError)
        failure.errno = errno.ECONNREFUSED if wrong_address else error.errno
        raise failure from None
    except (http.client.InvalidURL, UnicodeError):
        raise InvalidArgumentError(f"the request to {origin} has a malformed address") from None
    except http.client.HTTPException:
        raise UnavailableError(f"the reply from {origin} was cut short or malformed") from None
    except ValueError:
        raise InvalidArgumentError("a credential or an option holds a line break") from None
