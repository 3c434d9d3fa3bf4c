"""One HTTP connection, direct or through a proxy."""

import base64
import contextlib
import http.client
import re
import socket
import ssl
import urllib.request
from collections.abc import Mapping, Sequence
from typing import cast
from urllib.parse import SplitResult, unquote, urlsplit

from fsio.errors import CancelledError, InvalidArgumentError
from fsio.plugin import Bytes
from fsio.plugins.wire import Wire

_CONNECT_TIMEOUT = 5.0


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
        self._wire = Wire(self._http.sock, timeout)
        self._http.sock = cast(socket.socket, self._wire)

    def exchange(
        self, method: str, target: str, headers: Mapping[str, str], body: Sequence[Bytes]
    ) -> http.client.HTTPResponse:
        """Sends a request, and reads the reply as far as its body."""
        is_sent = False
        try:
            # A server may refuse a request and hang up before it has the body. Its reply says why.
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                headers = {**headers, **self._headers}
                self._http.request(method, self._prefix + target, body or None, headers)
                self._wire.flush()
            is_sent = True
            return self._http.getresponse()
        except (CancelledError, KeyboardInterrupt):
            if body:  # Let it land now, and not after the clean-up that follows.
                self._wire.await_reply(is_cut_short=not is_sent)
            raise

    def is_fresh(self) -> bool:
        """Whether it is fit for another request."""
        return self._wire.is_fresh()

    def close(self) -> None:
        """Hangs up."""
        self._wire.socket.close()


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
