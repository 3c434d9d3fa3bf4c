"""The bridge beyond the conformance suite: hosts, options and backends that misbehave."""

import os

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options

import fsio


class Hosted(MemoryFileSystem):
    """Parses URLs as fsspec's sftp and ftp do."""

    protocol = "hosted"

    def __init__(self, host, user="nobody", **options):
        super().__init__(**options)
        self.store, self.pseudo_dirs = {}, [""]
        self.pipe_file("/home/whoami", f"{user} at {host}".encode())

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"].rstrip("/") or "/"

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"host": infer_storage_options(url)["host"]}


def test_each_host_has_its_client_and_names_are_literal():
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    fsio.configure("hosted://two", user="ann")
    assert fsio.read_bytes("hosted://one/home/whoami") == b"nobody at one"
    assert fsio.read_bytes("hosted://two/home/whoami") == b"ann at two"
    fsio.write_bytes("hosted://one/home/whoami#1?x", b"odd")
    assert fsio.listdir("hosted://one/home") == ["whoami", "whoami#1?x"]
    assert not fsio.exists("hosted://three/home/whoami#1?x")


def test_a_write_that_breaks_halfway_is_not_published(tmp_path, monkeypatch):
    def put_half(self, source, target):
        self.pipe_file(target, b"ha")
        raise RuntimeError("the link went down")

    (tmp_path / "file").write_text("old")
    monkeypatch.setattr(LocalFileSystem, "put_file", put_half)
    with pytest.raises(fsio.UnknownError, match="the link went down"):
        fsio.write_bytes(f"local://{tmp_path}/file", b"half")
    assert (os.listdir(tmp_path), (tmp_path / "file").read_text()) == (["file"], "old")


def test_a_short_reply_is_not_the_end_of_the_file(tmp_path, monkeypatch):
    replies = [b"who", b"whole"]
    (tmp_path / "file").write_text("whole")
    monkeypatch.setattr(LocalFileSystem, "cat_file", lambda *_, **__: replies.pop(0))
    assert fsio.read_bytes(f"local://{tmp_path}/file") == b"whole"


def test_a_missing_backend_says_what_to_install():
    fsspec.register_implementation("absent", "no_such.Backend", True, errtxt="Install no_such")
    with pytest.raises(fsio.UnimplementedError, match="Install no_such"):
        fsio.exists("absent://file")
