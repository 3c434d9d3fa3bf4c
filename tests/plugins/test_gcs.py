import gzip
import os
import subprocess
import sys

import google.auth.credentials
import google.auth.exceptions
import pytest
from google.auth.credentials import AnonymousCredentials
from google.cloud import storage
from hypothesis import given
from hypothesis import strategies as st

import fsio
from fsio import checkpoint, store
from fsio.plugin import MIB
from fsio.plugins.gcs_batch import read_answers
from tests.support.buckets import is_commit, key_of, leftovers, noise, write_parts
from tests.support.proxy import LOST, Reply
from tests.support.services import BUCKET, make_gcs_bucket

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.fixture
def bucket_uri(gcs_uri):
    return gcs_uri


def blob(uri):
    """The object, as Google's own client sees it."""
    endpoint = {"api_endpoint": os.environ["STORAGE_EMULATOR_HOST"]}
    client = storage.Client("test", AnonymousCredentials(), client_options=endpoint)
    return client.bucket(BUCKET).blob(key_of(uri))


def test_googles_client_reads_what_we_write_and_the_reverse(gcs_uri):
    data = noise(200_000)
    write_parts(f"{gcs_uri}/ours é+", [data[:1000], data[1000:]])
    assert blob(f"{gcs_uri}/ours é+").download_as_bytes() == data
    blob(f"{gcs_uri}/theirs é+").upload_from_string(data)
    assert fsio.read_bytes(f"{gcs_uri}/theirs é+".replace("gs:", "gcs:")) == data


@pytest.mark.parametrize(("count", "composes"), [(32, 1), (33, 3), (1025, 33 + 2 + 1)])
def test_many_parts_are_joined_in_a_tree(gcs_uri, proxy, count, composes):
    parts = [b"%d," % number for number in range(count)]
    write_parts(f"{gcs_uri}/f", parts)
    assert fsio.read_bytes(f"{gcs_uri}/f") == b"".join(parts)
    assert sum(map(is_commit, proxy.requests)) == composes
    assert leftovers(gcs_uri) == []


@pytest.mark.parametrize("write", [fsio.write_bytes, lambda uri, data: write_parts(uri, [data])])
def test_a_body_that_does_not_match_its_checksum_never_appears(gcs_uri, monkeypatch, write):
    for module in ("gcs_client", "gcs_upload"):
        monkeypatch.setattr(f"fsio.plugins.{module}.crc32c", lambda data: 1)
    with pytest.raises(fsio.UnavailableError, match=r"CRC32C|damaged"):
        write(f"{gcs_uri}/f", b"content")
    assert not fsio.exists(gcs_uri)


def test_a_part_changed_by_someone_else_is_never_published(gcs_uri):
    upload = store.start_upload(f"{gcs_uri}/f", fsio.plugin.WriteOptions())
    upload.write(0, 0, [b"content"])
    fsio.write_bytes(f"{gcs_uri}/{leftovers(gcs_uri)[0]}", b"CONTENT")
    with pytest.raises(fsio.Error, match="CRC32C"):
        upload.commit()
    assert not fsio.exists(f"{gcs_uri}/f")


def test_parts_that_another_writer_cleared_away_abort_the_upload(gcs_uri):
    upload = store.start_upload(f"{gcs_uri}/f", fsio.plugin.WriteOptions())
    upload.write(0, 0, [b"content"])
    fsio.rmtree(gcs_uri)
    with pytest.raises(fsio.AbortedError):
        upload.commit()


def test_compose_itself_deletes_the_parts_so_that_soft_delete_keeps_none(gcs_uri, proxy):
    proxy.fault = lambda r: 403 if "/batch/" in r.target or r.method == "DELETE" else None
    write_parts(f"{gcs_uri}/f", [b"part"] * 40)
    assert leftovers(gcs_uri) == []


def test_a_lost_reply_to_a_compose_loses_no_part(gcs_uri, proxy):
    proxy.fail_next(LOST, LOST, when=is_commit)
    write_parts(f"{gcs_uri}/f", [b"part"] * 40)
    assert fsio.read_bytes(f"{gcs_uri}/f") == b"part" * 40


@pytest.mark.parametrize("status", [400, 403])
def test_a_compose_that_may_not_delete_goes_ahead_without(gcs_uri, proxy, status):
    proxy.fail_next(status, when=is_commit)
    write_parts(f"{gcs_uri}/f", [b"con", b"tent"])
    assert fsio.read_bytes(f"{gcs_uri}/f") == b"content"
    assert leftovers(gcs_uri) == []


@pytest.mark.parametrize("status", [400, 403, 404, 405, 501])
def test_behind_a_gateway_with_no_batches_files_are_deleted_singly(gcs_uri, proxy, status):
    proxy.fault = lambda request: status if "/batch/" in request.target else None
    for _ in range(2):
        for name in "abc":
            fsio.write_bytes(f"{gcs_uri}/{name}", b"")
        fsio.rmtree(gcs_uri)
        assert not fsio.exists(gcs_uri)
    assert proxy.injected == [status]


class TestHierarchicalNames:
    @pytest.fixture
    def top(self, gcs_uri):
        make_gcs_bucket(os.environ["STORAGE_EMULATOR_HOST"], f"{BUCKET}-hns")
        return gcs_uri.replace(BUCKET, f"{BUCKET}-hns")

    def test_an_empty_folder_is_seen_moved_and_removed(self, top):
        fsio.write_bytes(f"{top}/a/b/c/f", b"")
        fsio.remove(f"{top}/a/b/c/f")
        assert fsio.listdir(f"{top}/a") == ["b"]
        assert fsio.isdir(f"{top}/a/b/c") and not fsio.exists(f"{top}/a/b/d")
        fsio.rename(f"{top}/a", f"{top}/z")
        assert fsio.listdir(top) == ["z"]
        assert fsio.glob(f"{top}/z/*/*") == [f"{top}/z/b/c"]
        fsio.rmdir(f"{top}/z/b/c")
        assert fsio.listdir(f"{top}/z/b") == []
        fsio.rmtree(top)
        assert not fsio.exists(top)

    def test_pruned_steps_leave_no_folders(self, top, gcs_uri):
        for run in top, gcs_uri:
            with checkpoint.Manager(run, keep_last=1) as manager:
                for step in range(3):
                    manager.save(step, {"step": step})
        assert fsio.listdir(top) == fsio.listdir(gcs_uri)


def test_a_failed_clean_up_does_not_fail_the_write(gcs_uri, proxy):
    proxy.fault = lambda request: 403 if request.method == "DELETE" else None
    write_parts(f"{gcs_uri}/f", [b"content"])
    assert fsio.read_bytes(f"{gcs_uri}/f") == b"content"


def test_a_gzip_encoded_object_is_read_as_stored(gcs_uri):
    stored, theirs = gzip.compress(noise(200_000)), blob(f"{gcs_uri}/f")
    theirs.content_encoding = "gzip"
    theirs.upload_from_string(stored)
    fsio.copy(f"{gcs_uri}/f", f"{gcs_uri}/copy")
    assert fsio.stat(f"{gcs_uri}/copy").size == len(stored)
    assert fsio.read_bytes(f"{gcs_uri}/copy") == stored
    assert blob(f"{gcs_uri}/copy").download_as_bytes() == noise(200_000)


def test_a_copy_follows_its_token_and_stays_on_the_server(gcs_uri, proxy):
    fsio.write_bytes(f"{gcs_uri}/a", noise(MIB))
    fsio.copy(f"{gcs_uri}/a", f"{gcs_uri}/b")
    assert proxy.downloaded < 10_000
    assert fsio.read_bytes(f"{gcs_uri}/b") == noise(MIB)


def test_a_499_is_not_data(gcs_uri, proxy):
    fsio.write_bytes(f"{gcs_uri}/f", b"content")
    proxy.fail_next(499)
    assert fsio.read_bytes(f"{gcs_uri}/f") == b"content"


def test_a_batch_delete_matches_answers_by_id_and_retries_what_may_pass(gcs_uri, proxy):
    for name in "abc":
        fsio.write_bytes(f"{gcs_uri}/{name}", b"")
    body = "".join(
        f"--b\r\nContent-Type: application/http\r\nContent-ID: <response-{index}>\r\n\r\n"
        f'HTTP/1.1 {status} X\r\nVary: Origin\r\n\r\n{{"error": {{"message": "why"}}}}\r\n'
        for index, status in [(2, 204), (0, 403), (1, 503)]
    )
    headers = [("Content-Type", "multipart/mixed; boundary=b")]
    proxy.fail_next(Reply(200, f"{body}--b--\r\n".encode(), headers))
    failed = store.delete([f"{gcs_uri}/{name}" for name in "abc"])
    assert [str(error) for error in failed.values()] == [f"{gcs_uri}/a: GCS answered 403 why"]
    assert not fsio.exists(f"{gcs_uri}/b")


@given(
    st.lists(
        st.binary(max_size=4)
        | st.sampled_from([b"--b", b"\r\n", b"HTTP/1.1 204", b"Content-ID: <response-1>", b"--"])
    )
)
def test_any_reply_to_a_batch_is_read_whole_or_refused(pieces):
    try:
        assert len(read_answers(b"".join(pieces), "b", 2)) == 2
    except fsio.UnavailableError as error:
        assert "does not answer every call" in str(error)


def test_options_reach_every_request(gcs_uri, proxy, configure):
    configure("gs", requester_pays="payer", kms_key_name="key")
    write_parts(f"{gcs_uri}/a", [b"con", b"tent"])
    fsio.copy(f"{gcs_uri}/a", f"{gcs_uri}/b")
    assert all("userProject=payer" in request.target for request in proxy.requests)
    writes = [r.target for r in proxy.requests if r.method == "POST" and "/batch/" not in r.target]
    assert len(writes) == 5
    assert all("msKeyName=key" in target for target in writes)


class _Login(google.auth.credentials.Credentials):
    def __init__(self, *outcomes):
        super().__init__()
        self.outcomes = list(outcomes)

    def refresh(self, request):
        outcome = self.outcomes.pop(0)
        if isinstance(outcome, Exception):
            raise outcome
        self.token = outcome


class TestCredentials:
    def test_an_emulator_gets_none_and_causes_no_search(self, gcs_uri, proxy, monkeypatch):
        monkeypatch.setattr("google.auth.default", pytest.fail)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", proxy.url.removeprefix("http://"))
        fsio.write_bytes(f"{gcs_uri}/f", b"")
        assert [request.headers["Authorization"] for request in proxy.requests] == [None]

    def test_a_refresh_is_retried_and_its_token_sent(self, gcs_uri, proxy, configure):
        configure("gs", token=_Login(google.auth.exceptions.TransportError(), "my-token"))
        fsio.write_bytes(f"{gcs_uri}/f", b"")
        assert proxy.requests[0].headers["Authorization"] == "Bearer my-token"

    @pytest.mark.parametrize(
        "outcome", ["my-token", google.auth.exceptions.RefreshError("my-token")]
    )
    def test_errors_never_quote_them(self, gcs_uri, proxy, configure, outcome):
        configure("gs", token=_Login(outcome))
        proxy.fault = lambda request: Reply(401, request.headers["Authorization"].encode())
        with pytest.raises(fsio.UnauthenticatedError) as raised:
            fsio.read_bytes(f"{gcs_uri}/f")
        assert "my-token" not in str(raised.value)

    def test_a_token_that_is_rejected_early_is_renewed_once(self, gcs_uri, proxy, configure):
        configure("gs", token=_Login("revoked", "fresh"))
        proxy.fail_next(401)
        fsio.write_bytes(f"{gcs_uri}/f", b"")
        sent = [request.headers["Authorization"] for request in proxy.requests]
        assert sent == ["Bearer revoked", "Bearer fresh"]

    def test_without_gcsfs_the_error_names_the_extra(self, gcs_uri, configure, monkeypatch):
        monkeypatch.setitem(sys.modules, "gcsfs.credentials", None)
        configure("gs", token=_Login())
        with pytest.raises(fsio.UnimplementedError, match=r"fsio-checkpoint\[gcs]"):
            fsio.exists(gcs_uri)

    def test_they_can_be_set_up_while_the_interpreter_exits(self, gcs_uri):
        script = """if True:
            import sys, threading, fsio.store
            from google.oauth2.credentials import Credentials
            def late():
                threading.main_thread().join()
                fsio.write_bytes(sys.argv[1], b"content")
            fsio.configure("gs", token=Credentials("my-token"))
            fsio.store.tuning(sys.argv[1])
            threading.Thread(target=late).start()
        """
        subprocess.run([sys.executable, "-c", script, f"{gcs_uri}/f"], check=True)
        assert fsio.read_bytes(f"{gcs_uri}/f") == b"content"

    def test_a_missing_key_file_is_named(self, gcs_uri, configure, tmp_path, monkeypatch):
        monkeypatch.setenv("FETCH_RAW_TOKEN_EXPIRY", "false")
        configure("gs", token=tmp_path / "key.json")
        with pytest.raises(fsio.UnauthenticatedError, match=r"key\.json does not exist"):
            fsio.exists(gcs_uri)


class TestBareEmulator:
    def test_files_work(self, bare_gcs_uri):
        data = b"\r\n" + noise(100_000) + b"\r"
        fsio.write_bytes(f"{bare_gcs_uri}/empty", b"")
        fsio.write_bytes(f"{bare_gcs_uri}/whole", data)
        write_parts(f"{bare_gcs_uri}/parts", [data[:10], data[10:]])
        fsio.rename(f"{bare_gcs_uri}/parts", f"{bare_gcs_uri}/moved")
        found = {
            name: fsio.read_bytes(f"{bare_gcs_uri}/{name}") for name in fsio.listdir(bare_gcs_uri)
        }
        assert found == {"empty": b"", "whole": data, "moved": data}
        fsio.rmtree(bare_gcs_uri)
        assert not fsio.exists(bare_gcs_uri)

    def test_conditions_and_versions_hold_though_it_ignores_them(self, bare_gcs_uri):
        file = f"{bare_gcs_uri}/f"
        fsio.write_bytes(file, b"old")
        with pytest.raises(fsio.AlreadyExistsError):
            write_parts(file, [b"new"], create_only=True)
        with store.open_reader(file) as reader:
            fsio.write_bytes(file, b"new")
            with pytest.raises(fsio.AbortedError):
                reader.readinto(0, memoryview(bytearray(3)))
