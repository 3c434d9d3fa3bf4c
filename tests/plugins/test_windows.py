"""Windows, imitated: no rename over an open file, and names that cannot be."""

import errno
import os

import numpy as np
import pytest

import fsio
from fsio import checkpoint, patterns, registry
from fsio.plugins import syscalls, windows
from fsio.plugins.local_windows import WindowsFileSystem


@pytest.fixture
def held(tmp_path, monkeypatch):
    """Makes the local disk Windows'. The set is of names that another program will not share."""
    readers, held = [], set()
    real_open, real_replace, real_rename = syscalls.open_to_read, os.replace, os.rename

    def open_to_read(path):
        readers.append(file := real_open(path))
        return file

    def is_open(path):
        found = [os.fstat(file.fileno()) for file in readers if not file.closed]
        return os.path.exists(path) and any(os.path.samestat(os.stat(path), one) for one in found)

    def replace(source, target):
        if os.path.isdir(target) or is_open(target) or os.path.basename(target) in held:
            raise PermissionError(errno.EACCES, "Access is denied")
        real_replace(source, target)

    def rename(source, target):
        if os.path.basename(source) in held:
            raise PermissionError(errno.EACCES, "Sharing violation")
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "It exists")
        real_rename(source, target)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(syscalls, "WINDOWS", True)
    monkeypatch.setattr(syscalls, "open_to_read", open_to_read)
    monkeypatch.setattr(windows.parallel, "sleep", lambda seconds: None)
    monkeypatch.setitem(registry._instances, ("file", ""), WindowsFileSystem())
    return held


@pytest.mark.parametrize("name", ["model", "model.safetensors"])
def test_an_overwrite_under_an_open_reader(held, name):
    checkpoint.save(name, {"w": np.zeros(100_000)})
    files = len(os.listdir())
    with checkpoint.open(name) as reader:
        reader.read("w")
        checkpoint.save(name, {"w": np.ones(100_000)}, overwrite=True)
        assert not reader.read("w").any()
    assert checkpoint.load(name)["w"].all()
    assert len(os.listdir()) == files


def test_a_scanner_is_waited_for(held, monkeypatch):
    fsio.write_bytes("file", b"old")
    held.add("file")
    monkeypatch.setattr(windows.parallel, "sleep", lambda seconds: seconds > 0.5 and held.clear())
    fsio.write_bytes("file", b"new")
    assert fsio.read_bytes("file") == b"new"


def test_a_program_that_never_lets_go_costs_only_the_write(held):
    fsio.write_bytes("file", b"old")
    held.add("file")
    with pytest.raises(fsio.PermissionDeniedError, match="another program"):
        fsio.write_bytes("file", b"new")
    assert (os.listdir(), fsio.read_bytes("file")) == (["file"], b"old")


def test_the_old_file_returns_if_the_new_cannot_move(held):
    fsio.write_bytes("file", b"old")
    fsio.write_bytes("new", b"new")
    held.add("new")
    with fsio.open("file"), pytest.raises(fsio.PermissionDeniedError):
        fsio.rename("new", "file", overwrite=True)
    assert (sorted(os.listdir()), fsio.read_bytes("file")) == (["file", "new"], b"old")


def test_a_folder_replaces_an_empty_one(held):
    fsio.makedirs("full/inner")
    fsio.mkdir("empty")
    fsio.rename("full", "empty", overwrite=True)
    assert fsio.glob("*/*") == ["empty/inner"]


@pytest.mark.parametrize("name", ["ab:c", "a.", "a ", "a?", "12:00/model"])
def test_a_name_that_would_be_another_is_refused(held, name):
    with pytest.raises(fsio.InvalidArgumentError, match="Windows"):
        fsio.write_bytes(name, b"")
    assert not fsio.exists(name)


@pytest.mark.parametrize(("pattern", "name"), [("d\\*1", "d/x1"), ("d\\x\\[1\\]", "d/x[1]")])
def test_backslashes_divide_a_pattern(tmp_path, monkeypatch, pattern, name):
    (tmp_path / "d").mkdir()
    for file in "x1", "x[1]":
        (tmp_path / "d" / file).touch()
    monkeypatch.setattr(patterns, "_BACKSLASH_DIVIDES", True)
    assert fsio.glob(f"{tmp_path}\\{pattern}") == [f"{tmp_path}/{name}"]
