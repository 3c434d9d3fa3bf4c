"""What S3 and GCS must both do, beyond the conformance suite."""

import os
import signal
import ssl
import subprocess
import sys
import threading
import time

import pytest

import fsio
from fsio import parallel, store
from fsio.plugin import MIB, WriteOptions
from tests.support import environment
from tests.support.buckets import (
    PART,
    changes,
    is_commit,
    leftovers,
    noise,
    stored_type,
    write_parts,
)
from tests.support.proxy import CUT, LOST, PASSING_FAULTS, STALL, Reply

pytestmark = pytest.mark.usefixtures("quick_retries")

WRITERS = {
    "put": lambda uri, data, **options: store.put(uri, [data], WriteOptions(**options)),
    "parts": lambda uri, data, **options: write_parts(uri, [data], **options),
}


def test_a_small_file_takes_one_request_each_way(bucket_uri, proxy):
    fsio.write_bytes(f"{bucket_uri}/f", b"content")
    assert fsio.read_bytes(f"{bucket_uri}/f") == b"content"
    assert len(proxy.requests) == 2


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_only_a_page_is_marked_for_a_browser_to_show(bucket_uri, write):
    for name, is_page in ("report.html", True), ("html.bin", False):
        write(f"{bucket_uri}/{name}", b"<p>")
        assert (stored_type(f"{bucket_uri}/{name}") == "text/html") == is_page


def test_metrics_count_what_the_server_sees(bucket_uri, proxy):
    scheme = bucket_uri.partition(":")[0]
    fsio.write_bytes(f"{bucket_uri}/f", b"content")
    before = fsio.metrics()[scheme]
    proxy.reset()
    proxy.fail_next(503, 500)
    fsio.listdir(bucket_uri)
    after = fsio.metrics()[scheme]
    assert after["requests"] - before["requests"] == len(proxy.requests) == 3
    assert after["retries"] - before["retries"] == 2


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_every_request_of_every_call_survives_a_fault(bucket_uri, proxy, fault):
    seen = set()

    def once_each(request):
        identity = request.method, request.target, request.headers["Range"]
        if identity not in seen:
            seen.add(identity)
            return fault
        return None

    proxy.fault = once_each
    data = noise(100_000)
    write_parts(f"{bucket_uri}/a", [data], create_only=True)
    store.put(f"{bucket_uri}/b", [b"b"], WriteOptions(create_only=True))
    fsio.copy(f"{bucket_uri}/a", f"{bucket_uri}/c")
    assert fsio.read_bytes(f"{bucket_uri}/c") == data
    assert sorted(fsio.listdir(bucket_uri)) == ["a", "b", "c"]
    fsio.rmtree(bucket_uri)
    assert not fsio.exists(bucket_uri)
    assert len(proxy.injected) >= 10
    proxy.reset()
    assert leftovers(bucket_uri) == []


@pytest.mark.parametrize(("status", "attempts"), [(500, 12), (503, 64)])
def test_a_lasting_fault_ends_after_one_policy_worth_of_requests(
    bucket_uri, proxy, status, attempts
):
    proxy.fault = lambda request: status
    for call in (fsio.read_bytes, fsio.listdir, lambda uri: fsio.write_bytes(uri, b"")):
        proxy.requests.clear()
        with pytest.raises(fsio.UnavailableError, match=str(status)):
            call(f"{bucket_uri}/f")
        assert len(proxy.requests) == attempts


def test_a_chosen_deadline_holds_for_each_request_of_an_upload(bucket_uri, proxy, configure):
    configure(bucket_uri.partition(":")[0], retry_deadline=600)
    proxy.fail_next(*[503] * 70, when=is_commit)
    write_parts(f"{bucket_uri}/f", [b"content"])
    assert len(proxy.injected) == 70
    assert fsio.read_bytes(f"{bucket_uri}/f") == b"content"


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_companys_authority_is_trusted_once_named(
    bucket_uri, proxy_for, tls, monkeypatch, variable
):
    def as_strict_as_python_313(make=ssl.create_default_context):
        context = make()
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_strict_as_python_313)
    for name in "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, tls.authority)
    proxy_for(bucket_uri, tls)
    fsio.write_bytes(f"{bucket_uri}/f", noise(MIB))
    assert fsio.read_bytes(f"{bucket_uri}/f") == noise(MIB)


@pytest.mark.parametrize(
    "call",
    [
        *(fsio.exists, fsio.isdir, fsio.stat, fsio.listdir, fsio.read_bytes, fsio.remove),
        *(fsio.rmtree, fsio.makedirs),
        lambda uri: fsio.glob(f"{uri}/*"),
        lambda uri: fsio.write_bytes(uri, b""),
        lambda uri: fsio.copy(uri, f"{uri}2"),
    ],
)
def test_denied_is_never_missing(bucket_uri, proxy, call):
    proxy.fault = lambda request: 403
    with pytest.raises(fsio.PermissionDeniedError, match=bucket_uri):
        call(f"{bucket_uri}/f")
    assert len(proxy.requests) <= 2


@pytest.mark.parametrize("page", [b"", b"<html><body>Sign in</body></html>"])
def test_a_web_page_is_not_an_empty_listing(bucket_uri, proxy, page):
    proxy.fault = lambda request: Reply(200, page)
    with pytest.raises((fsio.InternalError, fsio.UnavailableError)):
        store.entries(bucket_uri)


def test_a_missing_bucket_is_not_found_and_not_created(bucket_uri):
    bucket = bucket_uri.partition(":")[0] + "://no-such-bucket"
    for call in (store.mkdir, lambda uri: fsio.write_bytes(f"{uri}/f", b"x")):
        with pytest.raises(fsio.NotFoundError):
            call(bucket)
    assert not fsio.exists(bucket)


@pytest.mark.parametrize("path", ["", "/key", "a b/key", "bucket/\udc80", "bucket/" + "é" * 513])
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_malformed_uri_is_refused_with_no_request(scheme, path):
    with pytest.raises(fsio.InvalidArgumentError):
        fsio.read_bytes(f"{scheme}://{path}")


def test_names_are_literal(bucket_uri):
    names = [
        "a b",
        "a+b",
        "a%20b",
        "a?versionId=1",
        "a#1",
        "[a]*",
        "a::b",
        "<&>",
        "é日",
        "~",
    ]
    for name in names:
        write_parts(f"{bucket_uri}/{name}", [name.encode()])
        fsio.copy(f"{bucket_uri}/{name}", f"{bucket_uri}/{name}.copy")
        assert fsio.read_bytes(f"{bucket_uri}/{name}.copy") == name.encode()
    assert store.delete([f"{bucket_uri}/{name}.copy" for name in names]) == {}
    assert sorted(fsio.listdir(bucket_uri)) == sorted(names)


class TestReads:
    @pytest.fixture
    def file(self, bucket_uri):
        fsio.write_bytes(f"{bucket_uri}/f", noise(MIB))
        return f"{bucket_uri}/f"

    @pytest.mark.parametrize("change", [lambda uri: fsio.write_bytes(uri, bytes(MIB)), fsio.remove])
    def test_another_version_is_never_read(self, file, change):
        with store.open_reader(file) as reader:
            change(file)
            with pytest.raises(fsio.AbortedError):
                reader.readinto(MIB // 2, memoryview(bytearray(10)))

    def test_a_body_that_is_always_cut_is_not_the_end_of_the_file(self, file, proxy):
        with store.open_reader(file) as reader:
            proxy.fault = lambda request: CUT
            with pytest.raises(fsio.UnavailableError, match="cut short"):
                reader.readinto(MIB // 2, memoryview(bytearray(1000)))

    def test_a_server_may_ignore_the_range(self, file, proxy):
        with store.open_reader(file) as reader:
            version = [(name, reader.stat.version) for name in ("ETag", "X-Goog-Generation")]
            proxy.fail_next(Reply(200, noise(MIB), version))
            buffer = bytearray(10)
            reader.readinto(100_000, memoryview(buffer))
        assert buffer == noise(MIB)[100_000:100_010]

    def test_the_wrong_range_is_refused(self, file, proxy):
        with store.open_reader(file) as reader:
            proxy.fail_next(
                Reply(206, bytes(10), [("Content-Range", f"bytes 999990-999999/{MIB}")])
            )
            with pytest.raises(fsio.InternalError, match="began at byte 999990"):
                reader.readinto(100_000, memoryview(bytearray(10)))

    def test_reading_at_the_end_takes_no_request(self, file, proxy):
        with store.open_reader(file) as reader:
            assert reader.readinto(MIB, memoryview(bytearray(10))) == 0
        assert len(proxy.requests) == 1

    def test_a_forked_child_shares_no_connection(self, file):
        script = """if True:
            import os, sys, fsio
            expected = fsio.read_bytes(sys.argv[1])
            with fsio.open_random_access(sys.argv[1]) as inherited:
                child = os.fork()
                for offset in range(100_000 + bool(child), 900_000, 50_000):
                    assert inherited.read(offset, 1000) == expected[offset : offset + 1000]
            sys.exit(child and os.waitstatus_to_exitcode(os.wait()[1]))
        """
        subprocess.run([sys.executable, "-c", script, file], check=True)

    def test_ctrl_c_ends_stalled_requests_at_once(self, file, proxy):
        with store.open_reader(file) as reader:
            proxy.reset()

            def stall(request):
                if len(proxy.requests) == 4:
                    os.kill(os.getpid(), signal.SIGINT)
                return STALL

            proxy.fault = stall
            buffers = [memoryview(bytearray(10)) for _ in range(4)]
            start = time.monotonic()
            with pytest.raises(KeyboardInterrupt):
                parallel.for_each(lambda buffer: reader.readinto(100_000, buffer), buffers, 4)
        assert time.monotonic() - start < 10  # A stalled request would take 30 s.
        assert not [thread for thread in threading.enumerate() if thread.name == "fsio-transfer"]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
class TestConditions:
    def test_a_lost_reply_is_recognised(self, bucket_uri, proxy, write):
        final = changes if write is WRITERS["put"] else is_commit
        file = f"{bucket_uri}/f"
        proxy.fail_next(LOST, when=final)
        write(file, b"first", create_only=True)
        proxy.fail_next(LOST, when=final)
        write(file, b"second", if_version=store.stat(file).version)
        assert proxy.injected == [LOST, LOST]
        assert fsio.read_bytes(file) == b"second"
        assert leftovers(bucket_uri) == []

    def test_equal_bytes_from_another_writer_are_not_ones_own(self, bucket_uri, write):
        write(f"{bucket_uri}/f", b"same", create_only=True)
        with pytest.raises(fsio.AlreadyExistsError):
            write(f"{bucket_uri}/f", b"same", create_only=True)
        assert leftovers(bucket_uri) == []

    def test_a_swap_needs_the_file_and_its_version(self, bucket_uri, write):
        file = f"{bucket_uri}/f"
        write(file, b"old")
        old = store.stat(file).version
        write(file, b"new")
        with pytest.raises(fsio.AbortedError):
            write(file, b"late", if_version=old)
        assert fsio.read_bytes(file) == b"new"
        fsio.remove(file)
        with pytest.raises(fsio.AbortedError):
            write(file, b"late", if_version=old)
        assert not fsio.exists(file)

    def test_one_racing_creator_wins(self, bucket_uri, write):
        winners = []

        def create(name):
            try:
                write(f"{bucket_uri}/f", name, create_only=True)
                winners.append(name)
            except fsio.AlreadyExistsError:
                pass

        parallel.for_each(create, [b"a", b"b", b"c", b"d"], 4)
        assert winners == [fsio.read_bytes(f"{bucket_uri}/f")]


class TestUploads:
    def test_parts_come_in_any_order_and_in_pieces(self, bucket_uri):
        data = memoryview(noise(PART + 3))
        with store.uploading(f"{bucket_uri}/f", WriteOptions()) as upload:
            upload.write(1, PART, [data[PART:]])
            upload.write(0, 0, [data[:7], b"", data[7:100_000], data[100_000:PART]])
            upload.write(1, PART, [data[PART:]])
        assert fsio.read_bytes(f"{bucket_uri}/f") == data

    @pytest.mark.parametrize("parts", [[], [b""]])
    def test_an_empty_upload_keeps_its_condition(self, bucket_uri, parts):
        write_parts(f"{bucket_uri}/f", parts, create_only=True)
        assert fsio.read_bytes(f"{bucket_uri}/f") == b""
        with pytest.raises(fsio.AlreadyExistsError):
            write_parts(f"{bucket_uri}/f", parts, create_only=True)

    def test_an_abort_leaves_nothing(self, bucket_uri):
        upload = store.start_upload(f"{bucket_uri}/f", WriteOptions())
        upload.write(0, 0, [b"part"])
        assert leftovers(bucket_uri)
        upload.abort()
        upload.abort()
        assert leftovers(bucket_uri) == []
        assert not fsio.exists(f"{bucket_uri}/f")

    @pytest.mark.parametrize("server_dies", [False, True])
    def test_ctrl_c_aborts_promptly(self, bucket_uri, proxy, monkeypatch, server_dies):
        monkeypatch.setattr("fsio.retry.HURRIED_DEADLINE", 0.3 if server_dies else 10)
        monkeypatch.setattr("fsio.plugins.wire._LANDING_TIME", 0.3 if server_dies else 10)
        parts = []

        def interrupt(request):
            if int(request.headers.get("Content-Length", 0)) > MIB:
                parts.append(request)
                if len(parts) == 2:
                    os.kill(os.getpid(), signal.SIGINT)
            return STALL if server_dies and parts else None

        proxy.fault = interrupt
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            fsio.write_bytes(f"{bucket_uri}/f", bytes(24 * MIB))
        assert time.monotonic() - start < 20  # A stalled request would take 30 s.
        proxy.reset()
        assert not fsio.exists(f"{bucket_uri}/f")
        assert server_dies or leftovers(bucket_uri) == []

    def test_a_thread_may_start_one_while_the_interpreter_exits(self, bucket_uri):
        script = """if True:
            import sys, threading, fsio
            def late():
                threading.main_thread().join()
                fsio.write_bytes(sys.argv[1], bytes(17 << 20))
            threading.Thread(target=late).start()
        """
        subprocess.run([sys.executable, "-c", script, f"{bucket_uri}/f"], check=True)
        assert fsio.stat(f"{bucket_uri}/f").size == 17 * MIB


def test_a_listing_resumes_at_the_page_that_failed(bucket_uri, proxy, monkeypatch):
    monkeypatch.setattr("fsio.plugins.bucket._PAGE_SIZE", 2)
    for name in ["a", "b/1", "b/2", "c", "d/e/f", "g"]:
        fsio.write_bytes(f"{bucket_uri}/{name}", b"")
    proxy.reset()
    proxy.fail_next(500, when=lambda request: "oken=" in request.target)
    found = sorted((entry.name, entry.is_dir) for entry in store.entries(bucket_uri))
    assert found == [("a", False), ("b", True), ("c", False), ("d", True), ("g", False)]
    assert proxy.injected == [500]
    assert sum("oken=" not in request.target for request in proxy.requests) == 1


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_an_endpoint_with_no_server_is_unavailable(scheme, configure):
    configure(scheme, endpoint_url=environment.NOWHERE)
    with pytest.raises(fsio.UnavailableError, match=environment.NOWHERE):
        fsio.exists(f"{scheme}://bucket/f")


def test_a_silent_server_times_out(bucket_uri, proxy, configure):
    configure(bucket_uri.partition(":")[0], timeout=0.3)
    proxy.fail_next(STALL)
    fsio.write_bytes(f"{bucket_uri}/f", b"content")
    assert fsio.read_bytes(f"{bucket_uri}/f") == b"content"
    assert proxy.injected == [STALL]


@pytest.mark.parametrize(
    "options", [{"colour": "red"}, {"concurrency": 0}, {"endpoint_url": "ftp://"}]
)
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_bad_options_are_refused(scheme, options, configure):
    configure(scheme, **options)
    with pytest.raises(fsio.InvalidArgumentError):
        fsio.exists(f"{scheme}://bucket/f")
