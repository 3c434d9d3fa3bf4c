"""An HTTP proxy that counts requests, and adds faults, delay and a speed limit.

`python -m tests.support.proxy UPSTREAM DELAY RATE FAULTS PORT` runs one in a process of its own.
"""

import contextlib
import http.client
import http.server
import json
import random
import re
import ssl
import sys
import threading
import time
from typing import NamedTuple
from urllib.parse import urlsplit

CUT = "cut"
"""The server acts, and the connection breaks halfway through the reply's body."""
LOST = "lost"
"""The server acts, and the connection breaks before any reply."""
STALL = "stall"
"""The request is never answered."""
PASSING_FAULTS = (429, 500, 503, CUT, LOST)

_CHUNK = 1 << 20
_HOP_BY_HOP = {"connection", "expect", "keep-alive", "transfer-encoding"}
_S3_CODES = {403: "AccessDenied", 429: "TooManyRequests", 500: "InternalError", 503: "SlowDown"}


class Request(NamedTuple):
    method: str
    target: str
    headers: http.client.HTTPMessage


class Reply(NamedTuple):
    """A fault: this answer is given, and the server never sees the request."""

    status: int
    body: bytes = b""
    headers: tuple = ()


def ranged(request, content, headers=()):
    """The `Reply` of a web server that holds `content`."""
    span = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
    if not span:
        return Reply(200, content, headers)
    first, last = int(span[1]), min(int(span[2]), len(content) - 1)
    if first > last:
        return Reply(416, b"", headers)
    extent = "Content-Range", f"bytes {first}-{last}/{len(content)}"
    return Reply(206, content[first : last + 1], [*headers, extent])


class Proxy(http.server.ThreadingHTTPServer):
    """Serves at `url` inside a `with` block. Its attributes may be changed at any time.

    `fault(request)` gives None, a status, a `Reply`, `CUT`, `LOST` or `STALL`. `delay` is seconds
    a request, and `rate` bytes a second on each connection. `requests` lists all that came, and
    `downloaded` counts the bytes in the bodies of the server's replies. With `tls`, which is a
    `Certificates`, it serves HTTPS. `connections` counts those that were opened.
    """

    request_queue_size = 256

    def __init__(self, upstream, delay=0.0, rate=None, port=0, tls=None):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.socket = tls.server_context().wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self.upstream, self.delay, self.rate = urlsplit(upstream).netloc, delay, rate
        self.closed = threading.Event()
        self.lock = threading.RLock()
        self.reset()

    def reset(self):
        """Forgets the faults and the counts."""
        self.fault = lambda request: None
        self.requests, self.injected, self.downloaded = [], [], 0
        self.connections = 0

    def fail_randomly(self, share, faults=PASSING_FAULTS, seed=0):
        dice = random.Random(seed)
        self.fault = lambda request: dice.choice(faults) if dice.random() < share else None

    def fail_next(self, *faults, when=lambda request: True):
        """Gives `faults` in turn to the next requests that `when` accepts."""
        left = list(faults)
        self.fault = lambda request: left.pop(0) if left and when(request) else None

    def handle_error(self, request, client_address):
        if not isinstance(
            sys.exception(), ConnectionError | ssl.SSLError | http.client.HTTPException
        ):
            super().handle_error(request, client_address)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.lock:
            self.server.connections += 1
        self.buffer = memoryview(bytearray(_CHUNK))
        self.upstream = http.client.HTTPConnection(self.server.upstream)
        with contextlib.closing(self.upstream):
            super().handle()

    def relay(self):
        request = Request(self.command, self.path, self.headers)
        with self.server.lock:
            self.server.requests.append(request)
            fault = self.server.fault(request)
            if fault:
                self.server.injected.append(fault)
        length = int(self.headers.get("Content-Length", 0))
        if fault == STALL:
            self.server.closed.wait()
            self.close_connection = True
        elif isinstance(fault, int | Reply):
            self.rfile.read(length)
            self.answer(fault if isinstance(fault, Reply) else self.refusal(fault))
        else:
            self.pass_back(self.pass_on(length), fault)

    do_DELETE = do_GET = do_HEAD = do_PATCH = do_POST = do_PUT = relay

    def pass_on(self, length):
        self.upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() not in _HOP_BY_HOP:
                self.upstream.putheader(name, value)
        self.upstream.endheaders()
        for chunk in self.paced(self.rfile, length):
            with contextlib.suppress(ConnectionError):  # A server may refuse before it has read.
                self.upstream.send(chunk)
        response = self.upstream.getresponse()
        time.sleep(self.server.delay)
        return response

    def pass_back(self, response, fault):
        self.close_connection |= bool(fault)
        if fault == LOST or (fault == CUT and not response.length):
            return
        headers = [pair for pair in response.getheaders() if pair[0].lower() not in _HOP_BY_HOP]
        if response.length is None:
            self.answer(Reply(response.status, response.read(), headers))
            return
        self.start_reply(response.status, headers)
        length = response.length // 2 if fault == CUT else response.length
        with self.server.lock:
            self.server.downloaded += length
        for chunk in self.paced(response, length):
            self.wfile.write(chunk)
        response.close()
        if response.status >= 400:
            self.upstream.close()

    def paced(self, source, length):
        """Yields `length` bytes of `source`, each chunk no sooner than the rate allows."""
        start, done = time.monotonic(), 0
        while done < length:
            count = source.readinto(self.buffer[: length - done])
            if not count:
                raise ConnectionError("the body ended early")
            done += count
            if self.server.rate:
                time.sleep(max(0, start + done / self.server.rate - time.monotonic()))
            yield self.buffer[:count]

    def refusal(self, status):
        if "/storage/v1" in self.path:
            body = json.dumps({"error": {"code": status, "message": "injected"}})
        else:
            code = _S3_CODES.get(status, "Injected")
            body = f"<Error><Code>{code}</Code><Message>injected</Message></Error>"
        return Reply(status, body.encode())

    def answer(self, reply):
        self.start_reply(reply.status, [*reply.headers, ("Content-Length", len(reply.body))])
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    def start_reply(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    upstream, delay, rate, faults, port = sys.argv[1:]
    proxy = Proxy(upstream, float(delay), float(rate), int(port))
    proxy.fail_randomly(float(faults))
    proxy.serve_forever()
