"""HTTP for every plugin: bodies go between the caller's memory and the socket uncopied.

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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self
from urllib.parse import urlsplit

from fsio import errors, parallel
from fsio.plugin import MIB, Bytes
from fsio.plugins.connection import Connection

Verify = bool | str | os.PathLike[str]
"""A file or folder of certificates to trust beside the system's; True for those that the
environment names; or False to check no certificate."""

_MOST_IDLE = 64
_WRONG_ADDRESS = (ConnectionRefusedError, socket.gaierror, ssl.SSLError)
_WORTH_DRAINING = 1 << 13
_BY_STATUS: dict[int, type[errors.Error]] = {
    400: errors.InvalidArgumentError,
    401: errors.UnauthenticatedError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    405: errors.UnimplementedError,
    407: errors.UnauthenticatedError,
    408: errors.DeadlineExceededError,
    409: errors.AbortedError,
    410: errors.NotFoundError,
    412: errors.AbortedError,
    413: errors.ResourceExhaustedError,
    416: errors.OutOfRangeError,
    429: errors.UnavailableError,
    499: errors.UnavailableError,
    501: errors.UnimplementedError,
    504: errors.DeadlineExceededError,
    507: errors.ResourceExhaustedError,
}
_LONGEST_MESSAGE = 500


class Transport:
    """Pooled connections, for any number of threads. `timeout` is the most seconds of silence."""

    def __init__(self, timeout: float, verify: Verify, count: Callable[[], None]) -> None:
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise errors.InvalidArgumentError("`timeout` must be a number of seconds above 0")
        self._timeout = timeout
        self._verify = verify
        self._count = count
        self._idle: defaultdict[tuple[int, str], deque[Connection]] = defaultdict(deque)
        self._answered: set[str] = set()
        self._tls = functools.cache(_tls_context)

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

    def _pool(self, origin: str) -> deque[Connection]:
        return self._idle[os.getpid(), origin]  # A forked child shares none of its parent's.

    def _reuse(self, origin: str) -> Connection | None:
        with contextlib.suppress(IndexError):
            while not (connection := self._pool(origin).pop()).is_fresh():
                connection.close()
            return connection
        return None

    def _connect(self, origin: str) -> Connection:
        tls = self._tls(_authorities(self._verify)) if origin.startswith("https:") else None
        return Connection(origin, tls, self._timeout)

    def _release(self, origin: str, connection: Connection, reusable: bool) -> None:
        if reusable and len(self._pool(origin)) < _MOST_IDLE:
            self._pool(origin).append(connection)
        else:
            connection.close()


class Reply:
    """A reply whose body is still to be read. A body that is cut short is an error."""

    def __init__(
        self, origin: str, response: http.client.HTTPResponse, release: Callable[[bool], None]
    ) -> None:
        self.status = response.status
        self.reason = response.reason
        self.headers = response.headers
        self.length = response.length
        """The size of the body, if the server gave it."""
        self._origin = origin
        self._response = response
        self._release: Callable[[bool], None] | None = release

    def fill(self, buffer: memoryview) -> None:
        """Reads exactly enough of the body to fill `buffer`."""
        with _translated(self._origin):
            if buffer and self._response.readinto(buffer) < len(buffer):
                raise http.client.IncompleteRead(b"")

    def skip(self, count: int) -> None:
        """Passes over that many bytes of the body."""
        scrap = memoryview(bytearray(min(count, MIB)))
        for done in range(0, count, MIB):
            self.fill(scrap[: count - done])

    def pieces(self) -> Iterator[bytes]:
        """Yields the rest of the body."""
        with _translated(self._origin):
            yield from iter(lambda: self._response.read(MIB), b"")
            if self._response.length:
                raise http.client.IncompleteRead(b"")

    def discard(self) -> None:
        """Closes a reply whose body is of no use, and saves the connection if that is cheap."""
        with self, contextlib.suppress(OSError):
            if self.length is not None and self.length <= _WORTH_DRAINING:
                self.read()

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


def refusal(
    service: str,
    status: int,
    reason: str,
    secrets: Iterable[str | None] = (),
    kind: type[errors.Error] | None = None,
) -> errors.Error:
    """Returns the error for an HTTP status, with `secrets` blanked out of the server's words."""
    for secret in filter(None, secrets):
        reason = reason.replace(secret, "***")
    otherwise = errors.UnavailableError if status >= 500 else errors.UnknownError
    kind = kind or _BY_STATUS.get(status, otherwise)
    error = kind(f"{service} answered {status} {reason[:_LONGEST_MESSAGE]}".rstrip())
    if status in (429, 503):
        error.errno = errno.EBUSY
    return error


def _authorities(verify: Verify) -> str | None:
    """Returns the path to trust beside the system's, which may be empty, or None for no checks."""
    if verify is not True:
        return os.fspath(verify) if verify else None
    if named := os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"):
        return named
    try:
        import certifi
    except ImportError:
        return ""
    return certifi.where()


def _tls_context(authorities: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    # Python 3.13 sets this, and it rejects company authorities that curl and botocore accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if authorities is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif os.path.isdir(authorities):
        context.load_verify_locations(capath=authorities)
    elif authorities:
        try:
            context.load_verify_locations(authorities)
        except OSError:
            message = f"there are no certificates at {authorities}"
            raise errors.InvalidArgumentError(message) from None
    return context


@contextlib.contextmanager
def _translated(origin: str, answered: bool = True) -> Iterator[None]:
    """Turns the failures of a connection into fsio's errors. None of them quotes a header."""
    try:
        yield
    except errors.Error:
        raise
    except ssl.SSLCertVerificationError as error:
        problem = f"the certificate of {origin} is not trusted ({error.verify_message})"
        advice = "name its authority with REQUESTS_CA_BUNDLE or the option `verify`"
        raise errors.FailedPreconditionError(f"{problem}; {advice}") from None
    except TimeoutError:
        raise errors.DeadlineExceededError(f"{origin} did not answer in time") from None
    except OSError as error:
        if re.match("Tunnel connection failed: 40[37]", str(error)):
            raise errors.PermissionDeniedError(f"the proxy refuses {origin}: {error}") from None
        failure: OSError = errors.UnavailableError(f"the connection to {origin} failed: {error}")
        if not answered and isinstance(error, _WRONG_ADDRESS):
            failure.errno = errno.ECONNREFUSED
        raise failure from None
    except (http.client.InvalidURL, UnicodeError):
        raise errors.InvalidArgumentError(
            f"the request to {origin} has a malformed address"
        ) from None
    except http.client.HTTPException:
        raise errors.UnavailableError(
            f"the reply from {origin} was cut short or malformed"
        ) from None
    except ValueError:
        raise errors.InvalidArgumentError("a credential or an option holds a line break") from None
