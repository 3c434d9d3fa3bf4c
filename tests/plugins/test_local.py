"""What is particular to the local plugin. The conformance suite covers the rest."""

import errno
import os
import stat
import threading

import numpy as np
import pytest

import fsio
from fsio import checkpoint, store
from fsio.plugin import WriteOptions
from fsio.plugins import syscalls
from tests.support.trees import assert_same


def refuse(*_, **__):
    raise OSError(errno.EOPNOTSUPP, "not on this filesystem")


@pytest.fixture(params=["tuned", "plain", "no links or locks"])
def system(request, monkeypatch):
    """Linux, then a system with none of its calls, then a filesystem such as FAT."""
    if request.param != "tuned":
        monkeypatch.setattr(syscalls, "LINUX", False)
        monkeypatch.setattr(syscalls, "HAS_VECTORED_IO", False)
        for name in ("preadv", "pwritev", "O_TMPFILE", "O_DIRECT", "RWF_NOWAIT", "fchown"):
            monkeypatch.delattr(os, name, raising=False)
        monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
    if request.param == "no links or locks":
        monkeypatch.setattr(os, "link", refuse)
        monkeypatch.setattr("fcntl.flock", refuse)


def test_checkpoints_work_on_every_system_cold_and_cached(tmp_path, system):
    tree = {"odd": np.arange(3, dtype=np.int8), "large": np.arange(1_500_001.0)}
    tree["small"] = list(np.arange(1_500_000.0).reshape(500, -1))
    for _ in range(2):
        checkpoint.save(tmp_path / "model", tree, overwrite=True)
    assert_same(checkpoint.load(tmp_path / "model"), tree)
    for path in tmp_path.iterdir():
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert_same(checkpoint.load(tmp_path / "model"), tree)
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("size", [(1 << 20) + 1, (4 << 20) + 5, 9_000_001])
def test_a_cold_read_fills_memory_that_does_not_line_up(tmp_path, monkeypatch, size):
    content = np.random.default_rng(0).bytes(9_005_000)
    (tmp_path / "file").write_bytes(content)
    monkeypatch.setattr("fsio.plugins.local_read.FileReader._is_cached", lambda *_: False)
    memory = np.zeros(size + 2, np.uint8)
    with fsio.open_random_access(tmp_path / "file") as file:
        file.readinto(4098, memory[1:-1])
    assert memory.tobytes() == b"\0" + content[4098:][:size] + b"\0"


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_save_whose_staged_file_a_rival_deletes_has_lost_a_race(
    tmp_path, monkeypatch, name, is_first
):
    """`NotFoundError` would tell its caller that no checkpoint is there."""

    def save(number):
        tree = {key: np.full(100, number) for key in "ab"}
        shards = {"max_shard_size": 900} if "." in name else {}
        checkpoint.save(tmp_path / name, tree, overwrite=True, **shards)

    def sync_and_be_overtaken(_):
        monkeypatch.undo()
        save(2)

    if not is_first:
        save(0)
    monkeypatch.setattr("fsio.plugins.syscalls.open_nameless", lambda *_: None)  # As on NFS.
    monkeypatch.setattr("fsio.plugins.syscalls.sync_file", sync_and_be_overtaken)
    with pytest.raises(fsio.AbortedError, match="another writer"):
        save(1)
    assert checkpoint.load(tmp_path / name)["b"][0] == 2


def test_conditions_hold_and_leave_no_litter(tmp_path, system):
    uri = str(tmp_path / "file")
    late = store.start_upload(uri, WriteOptions(create_only=True))
    store.put(uri, [b"first"], WriteOptions())
    with pytest.raises(fsio.AlreadyExistsError):
        late.commit()
    late.abort()
    versions = [store.stat(uri).version]
    for _ in range(20):
        store.put(uri, [b"again"], WriteOptions(if_version=versions[-1]))
        versions.append(store.stat(uri).version)
    assert len(set(versions)) == len(versions)
    with pytest.raises(fsio.AbortedError):
        store.put(uri, [b"stale"], WriteOptions(if_version=versions[0]))
    assert os.listdir(tmp_path) == ["file"]


def test_each_step_of_an_overwrite_is_synced_before_the_next(tmp_path, monkeypatch):
    checkpoint.save(tmp_path / "model", 1)
    events = []

    def record(name, describe):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a, **k: (real(*a, **k), events.append(describe(*a))))

    record("fsync", lambda fd: "sync folder" if stat.S_ISDIR(os.fstat(fd).st_mode) else "sync file")
    record("link", lambda _, target: "name data" if ".data-" in target else "stage index")
    record("replace", lambda *_: "swap index")
    record("unlink", lambda _: "delete old")
    checkpoint.save(tmp_path / "model", 2, overwrite=True)
    assert [event for event in events if event != "stage index"] == [
        *("sync file", "name data", "sync folder"),
        *("sync file", "swap index", "sync folder"),
        "delete old",
    ]


def test_a_replace_keeps_the_mode_and_the_link(tmp_path):
    real, link = tmp_path / ("x" * 255), tmp_path / "link"
    real.write_bytes(b"old")
    real.chmod(0o640)
    link.symlink_to(real.name)
    fsio.write_bytes(link, b"new")
    assert link.is_symlink()
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (b"new", 0o640)


def test_pipes_and_devices_are_written_in_place(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    data = os.urandom(9 << 20)
    writer = threading.Thread(target=fsio.write_bytes, args=[tmp_path / "pipe", data])
    writer.start()
    assert fsio.read_bytes(tmp_path / "pipe") == data
    writer.join()
    assert (tmp_path / "pipe").is_fifo()


def test_short_writes_are_continued(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "pwritev", lambda fd, data, at: os.pwrite(fd, b"".join(data)[:3], at))
    store.put(str(tmp_path / "file"), [b"ab", b"", b"cdefgh", b"i"], WriteOptions())
    assert (tmp_path / "file").read_bytes() == b"abcdefghi"
