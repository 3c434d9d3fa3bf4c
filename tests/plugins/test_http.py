import base64
import http.server
import random
import re
import threading

import pytest

import fsio
from tests.support.proxy import Proxy, Reply, ranged

CONTENT = random.Random(0).randbytes(700_000)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        site = self.server
        site.requests.append((self.path, self.headers))
        fault = site.faults.pop(0) if site.faults else None
        body, status, headers = site.content, 200, {"ETag": f'"{hash(site.content)}"'}
        if site.style in ("ranges", "small_ranges"):
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            last = min(last, len(body) - 1, first + 99_999 if "small" in site.style else last)
            headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
            body, status = body[first : last + 1], 206 if first < len(body) else 416
        if site.style != "no_length":
            headers["Content-Length"] = len(body)
        self.send_response(fault if isinstance(fault, int) else status)
        for name, value in {**headers, "Location": "/moved"}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(content=CONTENT, style="ranges", faults=[], requests=[])
        server.handle_error = lambda *_: None
        server.uri = f"http://127.0.0.1:{server.server_port}/file"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("style", ["ranges", "small_ranges", "no_ranges", "no_length"])
@pytest.mark.parametrize("size", [0, 10, len(CONTENT)])
def test_reads(site, style, size):
    site.style, site.content = style, CONTENT[:size]
    assert fsio.stat(site.uri).size == size
    assert fsio.read_bytes(site.uri) == site.content
    with fsio.open(site.uri, "rb") as file:
        file.seek(size // 2)
        assert file.read(1000) == site.content[size // 2 :][:1000]


def test_a_server_that_ignores_ranges_is_asked_once(site):
    site.style = "no_ranges"
    with fsio.open_random_access(site.uri) as file:
        assert file.read(600_000, 5) + file.read(0, 5) == CONTENT[600_000:][:5] + CONTENT[:5]
    assert len(site.requests) == 1


@pytest.mark.parametrize("style", ["ranges", "no_ranges"])
def test_passing_faults_are_retried(site, style):
    site.style, site.faults = style, ["cut", 503, None, "cut"]
    assert fsio.read_bytes(site.uri) == CONTENT


def test_a_change_during_a_read_is_noticed(site):
    with fsio.open_random_access(site.uri) as file, pytest.raises(fsio.AbortedError):
        site.content = CONTENT[::-1]
        file.read(600_000, 5)


def test_a_denial_is_not_missing_and_prints_no_secret(site):
    site.faults = [404, 403]
    assert not fsio.exists(site.uri)
    with pytest.raises(fsio.PermissionDeniedError) as failure:
        fsio.exists(site.uri.replace("//", "//ann:hunter2@") + " é#?signature=s3cret")
    assert "hunter2" not in str(failure.value) and "s3cret" not in str(failure.value)
    path, headers = site.requests[-1]
    assert path == "/file%20%C3%A9%23?signature=s3cret"
    assert headers["Authorization"] == f"Basic {base64.b64encode(b'ann:hunter2').decode()}"


def test_credentials_follow_a_redirect_only_on_their_own_host(site, configure):
    with Proxy("") as front:
        hops = {"/first": "second", "/second": site.uri}
        front.fault = lambda request: Reply(302, headers=[("Location", hops[request.target])])
        host = front.url.replace("//", "//ann:hunter2@")
        configure(host, headers={"X-Key": "key"})
        assert fsio.read_bytes(f"{host}/first") == CONTENT
    at_home = [(r.headers["X-Key"], "Authorization" in r.headers) for r in front.requests]
    assert at_home == [("key", True)] * 2
    assert {(sent["X-Key"], sent["Authorization"]) for _, sent in site.requests} == {(None, None)}


@pytest.mark.parametrize("location", ["/again", "file:///absent", "http://[", "http://:x"])
def test_a_redirect_that_leads_nowhere_is_refused(location):
    with Proxy("") as front, pytest.raises(fsio.InternalError, match="redirect"):
        front.fault = lambda request: Reply(302, headers=[("Location", location)])
        fsio.read_bytes(f"{front.url}/file")


def test_https_pools_connections_and_resolves_a_redirect_again_only_when_it_lapses(
    tls, monkeypatch
):
    content, signature = CONTENT * 40, "/first"
    with Proxy("", tls=tls) as front, Proxy("", tls=tls) as cdn:
        front.fault = lambda request: Reply(302, b"Found", [("Location", cdn.url + signature)])
        cdn.fault = lambda request: ranged(request, content) if request.target == signature else 403
        with pytest.raises(fsio.FailedPreconditionError, match="REQUESTS_CA_BUNDLE"):
            fsio.exists(f"{front.url}/file")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", tls.authority)
        with fsio.open_random_access(f"{front.url}/file") as file:
            for offset in range(100_000, 2_000_000, 100_000):
                assert file.read(offset, 10) == content[offset : offset + 10]
            assert (len(front.requests), cdn.connections) == (1, 1)
            signature = "/second"
            assert file.read(0, len(content)) == content
    assert len(front.requests) == 2


def test_it_is_read_only(site, tmp_path):
    for change in (
        lambda: fsio.open(site.uri, "w"),
        lambda: fsio.write_bytes(site.uri, b""),
        lambda: fsio.remove(site.uri),
        lambda: fsio.rename(site.uri, tmp_path / "moved"),
    ):
        with pytest.raises(fsio.UnimplementedError, match="read-only"):
            change()
    fsio.copy(site.uri, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == CONTENT
