"""The bridge on real backends. `make test-bridge` adds adlfs and the full suites."""

import os
import stat

import fsspec
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.plugin import MIB
from fsio.registry import resolve
from tests.support.servers import BRIDGED_STORES

pytestmark = [pytest.mark.real_server, pytest.mark.usefixtures("quick_retries")]


@pytest.fixture(params=BRIDGED_STORES or ["via_s3fs", "via_gcsfs", "via_sftp"])
def top(request):
    return request.getfixturevalue(f"{request.param}_uri")


def test_a_checkpoint_is_replaced(top):
    for step, size in enumerate([9 * MIB, 100, 100]):
        weights = np.random.default_rng(step).integers(0, 256, size, np.uint8)
        checkpoint.save(f"{top}/run/model", {"w": weights}, overwrite=True)
        assert np.array_equal(checkpoint.load(f"{top}/run/model")["w"], weights)
    assert len(fsio.listdir(f"{top}/run")) == 2


def test_names_and_bytes_are_literal_and_an_empty_folder_lasts(top):
    names = ["a", "a#1", "a?versionId=1", "a\r"]
    fsio.mkdir(f"{top}/d")
    for name in names:
        fsio.write_bytes(f"{top}/d/{name}", name.encode())
    assert [fsio.read_bytes(f"{top}/d/{name}").decode() for name in names] == names
    for name in names:
        fsio.remove(f"{top}/d/{name}")
    assert fsio.listdir(top) == ["d"]
    fsio.rmdir(f"{top}/d")
    assert not fsio.exists(f"{top}/d")


def test_no_bucket_is_created(via_s3fs_uri):
    with pytest.raises(fsio.NotFoundError):
        fsio.makedirs("s3fs://no-such-bucket/folder")
    assert not fsio.exists("s3://no-such-bucket")


def test_a_forked_child_has_its_own_connection(via_s3fs_uri):
    fsio.write_bytes(f"{via_s3fs_uri}/parent", b"1")
    if not (child := os.fork()):
        try:
            fsio.copy(f"{via_s3fs_uri}/parent", f"{via_s3fs_uri}/child")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert fsio.listdir(via_s3fs_uri) == ["child", "parent"]


def on_disk(uri):
    return "/" + uri.split("/", 3)[3]


def test_sftp_outlives_its_connection(via_sftp_uri):
    fsio.write_bytes(uri := f"{via_sftp_uri}/file", data := os.urandom(100_000))
    with fsio.open_random_access(uri) as file:
        bridge, path = resolve(uri)
        with bridge.client(path) as (client, _):
            client.client.get_transport().sock.shutdown(2)
        assert file.read(0, len(data)) == data


def test_sftp_keeps_a_file_private_and_its_versions_apart(via_sftp_uri):
    fsio.write_bytes(uri := f"{via_sftp_uri}/file", b"0")
    os.chmod(on_disk(uri), 0o600)
    versions = set()
    for content in b"1", b"2", b"3":
        fsio.write_bytes(uri, content)
        versions.add(fsio.stat(uri).version)
    assert (len(versions), stat.S_IMODE(os.stat(on_disk(uri)).st_mode)) == (3, 0o600)


def test_sftp_removes_a_link_and_not_what_it_leads_to(via_sftp_uri):
    fsio.mkdir(f"{via_sftp_uri}/kept")
    fsio.write_bytes(f"{via_sftp_uri}/kept/file", b"")
    os.symlink("kept", on_disk(f"{via_sftp_uri}/link"))
    fsio.rmtree(f"{via_sftp_uri}/link")
    assert fsio.glob(f"{via_sftp_uri}/*/*") == [f"{via_sftp_uri}/kept/file"]


def test_sftp_gives_reasons(via_sftp_uri):
    fsio.write_bytes(f"{via_sftp_uri}/file", b"")
    with pytest.raises(fsio.NotDirectoryError):
        fsio.stat(f"{via_sftp_uri}/file/below")
    with pytest.raises(fsio.FailedPreconditionError, match="not empty"):
        fsio.rmdir(via_sftp_uri)
    with pytest.raises(fsio.UnauthenticatedError):
        fsio.exists(via_sftp_uri.replace("tests@", "stranger@"))


def test_an_sftp_object_under_a_scheme_of_its_own(via_sftp_uri):
    client, folder = fsspec.url_to_fs(via_sftp_uri)
    fsio.register("lab", client)
    checkpoint.save(f"lab://{folder}/model", [1, 2])
    assert checkpoint.load(f"{folder}/model") == [1, 2]
