import contextlib
import errno
import http.server
import select
import socket
import ssl
import threading
import time

import pytest
from werkzeug.serving import make_ssl_devcert

import fsio
from fsio import parallel
from fsio.plugin import MIB
from fsio.plugins.transport import Transport
from tests.support.buckets import noise


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        """Echoes the body, after a pause longer than the transport's tick if asked."""
        self.server.seen.append((self.client_address, self.path, self.headers))
        time.sleep(0.25 * self.path.endswith("/slow"))
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(body) + body[:1])
        time.sleep(0.25 * self.path.endswith("/slow"))
        self.wfile.write(body[1:])
        if self.path.endswith("/hang-up"):
            self.connection.shutdown(socket.SHUT_RDWR)
            self.server.hung_up.set()

    def do_POST(self):
        """Takes a body at 2 MiB a second."""
        for _ in range(int(self.headers["Content-Length"]) >> 16):
            self.rfile.read(1 << 16)
            time.sleep(1 / 32)
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    def do_PATCH(self):
        """Stores, a little later, as much of a body as it gets."""
        self.server.hung_up.set()
        size = len(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(0.05)
        self.server.seen.append(size)
        self.close_connection = True

    def do_GET(self):
        """Sends a chunked body, whole or without its end."""
        self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n")
        self.wfile.write(b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n")
        self.wfile.write(b"" if self.path == "/cut" else b"0\r\n\r\n")
        self.close_connection = True

    def do_CONNECT(self):
        self.server.seen.append((self.client_address, self.path, self.headers))
        if not self.headers["Proxy-Authorization"]:
            self.send_error(407)
            return
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(other, [], [])[0][0]).recv(MIB):
                other[ready].sendall(data)


@contextlib.contextmanager
def serving(tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        server.seen, server.hung_up = [], threading.Event()
        server.handle_error = lambda *_: None
        server.url = f"{'https://localhost' if tls else 'http://127.0.0.1'}:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_ssl_devcert(str(tmp_path_factory.mktemp("tls") / "test"), host="localhost")


@pytest.fixture
def plain():
    with serving() as server:
        yield server


@pytest.fixture
def secure(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    with serving(context) as server:
        yield server


@pytest.fixture(params=["plain", "secure"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def transport(certificate):
    return Transport(5, certificate[0], lambda: None)


def echo(transport, url, *body):
    return transport.request("PUT", url, {}, body).read()


def test_large_bodies_outlast_pauses_in_both_directions(server, transport):
    data, received = memoryview(noise(12 * MIB)), bytearray(12 * MIB)
    pieces = [data[:3], data[3:70_000], data[70_000:70_001], data[70_001:]]
    with transport.request("PUT", f"{server.url}/slow", {}, pieces) as reply:
        reply.fill(memoryview(received))
    assert received == data


@pytest.mark.deep
def test_the_timeout_is_for_silence_and_not_for_a_slow_upload(secure, certificate):
    transport = Transport(1, certificate[0], lambda: None)
    assert transport.request("POST", secure.url, {}, [bytes(6 * MIB)]).status == 200


def test_an_upload_that_is_stopped_has_landed_before_the_clean_up(plain, transport):
    headers, body = {"Content-Length": str(500 * MIB)}, [bytes(MIB)] * 500
    upload = parallel.Background()
    upload.start(lambda: transport.request("PATCH", plain.url, headers, body))
    assert plain.hung_up.wait(30)
    upload.cancel()
    assert len(plain.seen) == 1


def test_a_server_that_restarts_is_not_taken_for_a_wrong_address(transport):
    with serving() as server:
        echo(transport, f"{server.url}/hang-up")
        assert server.hung_up.wait(10)
    for client, number in (transport, None), (Transport(5, True, lambda: None), errno.ECONNREFUSED):
        with pytest.raises(fsio.UnavailableError) as raised:
            echo(client, server.url)
        assert raised.value.errno == number


def test_a_connection_is_reused_until_the_server_hangs_up(server, transport):
    assert echo(transport, f"{server.url}/", b"1") == b"1"
    assert echo(transport, f"{server.url}/hang-up", b"2") == b"2"
    assert server.hung_up.wait(10)
    assert echo(transport, f"{server.url}/", b"3") == b"3"
    first, second, third = (client for client, _, _ in server.seen)
    assert first == second != third


def test_an_unread_body_never_reaches_the_next_request(server, transport):
    transport.request("PUT", server.url, {}, [b"HTTP/1.1 200 OK\r\n\r\nstale"]).close()
    assert echo(transport, server.url, b"fresh") == b"fresh"


def test_a_chunked_body_must_end(plain, transport):
    assert transport.request("GET", f"{plain.url}/whole", {}).read() == b"ab"
    with pytest.raises(fsio.UnavailableError, match="cut short"):
        transport.request("GET", f"{plain.url}/cut", {}).read()


def test_certificates_are_checked_unless_that_is_turned_off(secure, transport, tmp_path):
    with pytest.raises(fsio.FailedPreconditionError, match="not trusted"):
        echo(Transport(5, str(tmp_path), lambda: None), secure.url)
    with pytest.raises(fsio.FailedPreconditionError, match="mismatch"):
        echo(transport, secure.url.replace("localhost", "127.0.0.1"))
    assert echo(Transport(5, False, lambda: None), secure.url, b"x") == b"x"


def test_the_environments_proxy_is_used(plain, secure, transport, monkeypatch):
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, plain.url.replace("//", "//me:p%40ss@"))
    monkeypatch.setenv("no_proxy", "")
    assert echo(transport, "http://127.0.0.1:9/key", b"x") == b"x"
    assert echo(transport, f"{secure.url}/key", b"x") == b"x"
    assert [(path, headers["Proxy-Authorization"]) for _, path, headers in plain.seen] == [
        ("http://127.0.0.1:9/key", "Basic bWU6cEBzcw=="),
        (secure.url.removeprefix("https://"), "Basic bWU6cEBzcw=="),
    ]
    assert secure.seen[0][2]["Proxy-Authorization"] is None


def test_a_proxy_that_cannot_serve_fails_at_once(plain, secure, transport, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("https_proxy", plain.url)
    with pytest.raises(fsio.PermissionDeniedError, match="407"):
        echo(transport, secure.url)
    monkeypatch.setenv("https_proxy", plain.url.replace("http://", "https://me:secret@"))
    with pytest.raises(fsio.InvalidArgumentError, match="proxy"):
        echo(transport, secure.url)
    assert len(plain.seen) == 1  # The password was not sent in the clear.
    monkeypatch.setenv("no_proxy", "other,localhost")
    assert echo(transport, secure.url, b"direct") == b"direct"
