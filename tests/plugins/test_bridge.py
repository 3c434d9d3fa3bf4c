"""The bridge beyond the conformance suite: hosts, options and backends that misbehave."""

import os

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.utils import infer_storage_options

import fsio
from fsio import checkpoint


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


def wrapped(protocol, folder):
    inner = fsspec.filesystem("dir", path=folder, fs=LocalFileSystem())
    if protocol == "simplecache":
        return fsspec.filesystem(protocol, fs=inner)
    return fsspec.filesystem(protocol, fs=inner, asynchronous=False) if protocol else inner


@pytest.mark.parametrize("protocol", ["", "simplecache", "asyncwrapper"])
def test_a_registered_object_is_never_stale(tmp_path, protocol):
    fsio.register("mine", wrapped(protocol, str(tmp_path)))
    for step in range(2):
        checkpoint.save("mine://run/model", {"step": step}, overwrite=True)
        assert checkpoint.load("mine://run/model") == {"step": step}
    assert fsio.listdir("mine://") == ["run"]
    assert checkpoint.load(tmp_path / "run/model") == {"step": 1}


@pytest.mark.parametrize(
    "backend", [MemoryFileSystem, MemoryFileSystem(), lambda: MemoryFileSystem()]
)
def test_a_class_an_object_or_a_function_can_be_registered(backend):
    fsio.register("mine", backend)
    checkpoint.save("mine://run/model.safetensors", {"step": 1})
    assert MemoryFileSystem().find("/run") == ["/run/model.safetensors"]
    fsio.rmtree("mine://run")
    assert not fsio.exists("mine://run")


def test_options_for_an_object_are_refused(configure):
    fsio.register("mine", MemoryFileSystem())
    configure("mine", anon=True)
    with pytest.raises(fsio.InvalidArgumentError, match="when it is made"):
        fsio.exists("mine://file")


def test_a_name_that_the_backend_would_cut_is_refused():
    class Cutting(MemoryFileSystem):
        _strip_protocol = classmethod(lambda cls, path: path.partition("#")[0])

    fsio.register("mine", Cutting())
    with pytest.raises(fsio.InvalidArgumentError, match="for another"):
        fsio.write_bytes("mine://file#1", b"")


def test_a_write_knows_itself_after_a_lost_reply(tmp_path, monkeypatch):
    def move_and_break(self, source, target):
        os.rename(source, target)
        raise ConnectionResetError

    monkeypatch.setattr(LocalFileSystem, "mv", move_and_break)
    with fsio.open(f"local://{tmp_path}/file", "xb") as file:
        file.write(b"mine")
    assert (os.listdir(tmp_path), (tmp_path / "file").read_text()) == (["file"], "mine")


def test_the_url_that_fsspec_takes_is_a_uri_too(memory_uri):
    checkpoint.save(f"fsio://{memory_uri}/model", [1])
    assert checkpoint.load(f"{memory_uri}/model") == [1]
