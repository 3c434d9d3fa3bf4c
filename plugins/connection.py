"""One HTTP connection. Every wait is cut into ticks, between which a stopped transfer ends."""

import base64
import contextlib
import http.client
import io
import re
import socket
import ssl
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast
from urllib.parse import SplitResult, unquote, urlsplit

from fsio import parallel, retry
from fsio.errors import (
    CancelledError,
    InvalidArgumentError,
)
from fsio.plugin import Bytes

_TICK = 0.1
_LANDING_TIME = 1.0
_CONNECT_TIMEOUT = 5.0
_LONGEST_IDLE = 20.0  # Routers forget quiet connections, and tell neither end.
_SMALL_WRITE = 1 << 16


class Connection:
    """One connection to `origin`, through the proxy that the environment names, if any."""

    def __init__(self, origin: str, tls: ssl.SSLContext | None, timeout: float) -> None:
        server, proxy = urlsplit(origin), _proxy_for(origin)
        host = _address_of(proxy) if proxy else server.netloc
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
        """Sends a request, and reads the reply as far as its body."""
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
        """Whether it is fit for another request."""
        return self._wire.is_fresh()

    def close(self) -> None:
        """Hangs up."""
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
                silence = time.monotonic() - self._last_used
                if error.errno or silence > retry.patience(self._timeout):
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


def _address_of(proxy: SplitResult) -> str:
    if proxy.scheme != "http":
        raise InvalidArgumentError(f"a proxy must be reached by http://, not {proxy.scheme}://")
    host = proxy.netloc.rpartition("@")[2]
    return host if re.search(r":\d+$", host) else f"{host}:80"


def _proxy_login(proxy: SplitResult) -> dict[str, str]:
    if not proxy.username:
        return {}
    login = unquote(f"{proxy.username}:{proxy.password or ''}").encode()
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}
