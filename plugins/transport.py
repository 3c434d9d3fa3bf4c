"""HTTP for the bucket plugins: bodies go between the caller's memory and the socket uncopied.

A request runs wholly on the calling thread, so nothing touches a buffer after its call returns.
Every wait is cut into ticks, between which a stopped transfer ends.
"""

import base64
import contextlib
import errno
import functools
import http.client
import io
import os
import socket
import ssl
import time
import urllib.request
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, cast
from urllib.parse import SplitResult, unquote, urlsplit

from fsio import parallel, retry
from fsio.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    UnavailableError,
)
from fsio.plugin import Bytes

_TICK = 0.1
_LANDING_TIME = 1.0
_CONNECT_TIMEOUT = 5.0
_LONGEST_IDLE = 20.0  # Routers forget quiet connections, and tell neither end.
_MOST_IDLE = 64
_SMALL_WRITE = 1 << 16


class Transport:
    """Pooled connections, for any number of threads in one process.

    `timeout` is the longest silence in seconds. `authorities` is a file or folder of certificates
    to trust beside the system's, or None to check no certificate.
    """

    def __init__(self, timeout: float, authorities: str | None, count: Callable[[], None]) -> None:
        self._timeout = timeout
        self._authorities = authorities
        self._count = count
        self._idle: defaultdict[str, deque[_Connection]] = defaultdict(deque)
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

    def _reuse(self, origin: str) -> "_Connection | None":
        with contextlib.suppress(IndexError):
            while not (connection := self._idle[origin].pop()).is_fresh():
                connection.close()
            return connection
        return None

    def _connect(self, origin: str) -> "_Connection":
        tls = self._tls if origin.startswith("https:") else None
        return _Connection(origin, tls, self._timeout)

    def _release(self, origin: str, connection: "_Connection", reusable: bool) -> None:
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


class _Connection:
    """One connection to `origin`, through the proxy that the environment names, if any."""

    def __init__(self, origin: str, tls: ssl.SSLContext | None, timeout: float) -> None:
        server, proxy = urlsplit(origin), _proxy_for(origin)
        host = proxy.netloc.rpartition("@")[2] if proxy else server.netloc
        self._prefix, self._headers = "", {}
        self._http = (
            http.client.HTTPSConnection(host, timeout=_CONNECT_TIMEOUT, context=tls)
            if tls
            else http.client.HTTPConnection(host, timeout=_CONNECT_TIMEOUT)
        )
        if proxy and tls:
            self._http.set_tunnel(server.netloc, headers=_proxy_login(proxy))
        elif proxy:
            self._prefix, self._headers = origin, _proxy_login(proxy)
        try:
            self._http.connect()
        except BaseException:
            self._http.close()
            raise
        self._wire = _Wire(self._http.sock, timeout)
        self._http.sock = cast(socket.socket, self._wire)

    def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: Sequence[Bytes]
    ) -> http.client.HTTPResponse:
        # A server may refuse a request and hang up before it has the body. Its reply says why.
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            headers = {**headers, **self._headers}
            self._http.request(method, self._prefix + target, body or None, headers)
            self._wire.flush()
        try:
            return self._http.getresponse()
        except (CancelledError, KeyboardInterrupt):
            if body:  # Let it land now, and not after the clean-up that follows.
                self._wire.await_reply()
            raise

    def is_fresh(self) -> bool:
        return self._wire.is_fresh()

    def close(self) -> None:
        self._wire.socket.close()


class _Wire:
    """What `http.client` takes for its socket: it waits in ticks, and gathers small writes."""

    def __init__(self, connected: socket.socket, timeout: float) -> None:
        self.socket = connected
        self._timeout = timeout
        self._unsent = bytearray()
        self._last_used = time.monotonic()
        connected.settimeout(_TICK)

    def sendall(self, data: Bytes) -> None:
        if len(data) >= _SMALL_WRITE:
            self.flush()
            self._send(memoryview(data))
            return
        self._unsent += data
        if len(self._unsent) >= _SMALL_WRITE:
            self.flush()

    def flush(self) -> None:
        data, self._unsent = self._unsent, bytearray()
        self._send(memoryview(data))

    def receive(self, buffer: memoryview) -> int:
        return self._patiently(self.socket.recv_into, buffer)

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Incoming(self.receive))

    def close(self) -> None:
        """Does nothing: `http.client` calls this while the last reply is still being read."""

    def await_reply(self) -> None:
        """Waits briefly for a reply to begin. The connection is of no use afterwards."""
        self.socket.settimeout(_LANDING_TIME)
        with contextlib.suppress(OSError):
            self.socket.recv(1)

    def is_fresh(self) -> bool:
        """Whether the connection was used lately, and the server has not hung up since."""
        self.socket.setblocking(False)
        try:
            self.socket.recv(1)
        except (BlockingIOError, ssl.SSLWantReadError):
            self.socket.settimeout(_TICK)
            return time.monotonic() - self._last_used < _LONGEST_IDLE
        except OSError:
            pass
        return False

    def _send(self, data: memoryview) -> None:
        while data:
            data = data[self._patiently(self.socket.send, data) :]

    def _patiently(self, transfer: Callable[[memoryview], int], buffer: memoryview) -> int:
        self._last_used = time.monotonic()
        while True:
            parallel.check_cancelled()
            try:
                return transfer(buffer)
            except TimeoutError as error:
                if error.errno or time.monotonic() - self._last_used > retry.patience(
                    self._timeout
                ):
                    raise

    def __del__(self) -> None:
        self.socket.close()


class _Incoming(io.RawIOBase):
    def __init__(self, receive: Callable[[memoryview], int]) -> None:
        self._receive = receive

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._receive(buffer)


def _proxy_for(origin: str) -> SplitResult | None:
    server = urlsplit(origin)
    proxy = urllib.request.getproxies().get(server.scheme)
    if not proxy or urllib.request.proxy_bypass(server.netloc):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}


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
