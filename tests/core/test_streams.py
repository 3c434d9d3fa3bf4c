"""`fsio.open` against built-in `open`, and what it leaves behind when things go wrong."""

import csv
import gzip
import io
import os
import pickle
import tarfile
import tracemalloc
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fsio
from fsio import parallel
from fsio.plugin import MIB


@given(
    writes=st.lists(st.tuples(st.sampled_from("wa"), st.text("aé\r\n🙂")), min_size=1, max_size=3),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    newline=st.sampled_from([None, "", "\n", "\r\n"]),
)
def test_text_is_as_built_in(tmp_path_factory, writes, encoding, newline):
    results = []
    for opener in open, fsio.open:
        path, seen = tmp_path_factory.mktemp("text") / "file", []
        for mode, text in writes:
            with opener(path, mode, encoding=encoding, newline=newline) as file:
                seen += [file.write(text), file.tell(), file.mode, file.writable()]
        with opener(path, encoding=encoding, newline=newline) as file:
            seen += [file.readline(), file.seek(file.tell()), list(file), file.name == str(path)]
        results.append((seen, path.read_bytes()))
    assert results[0] == results[1]


def test_libraries_accept_the_objects(memory_uri):
    uri, array = f"{memory_uri}/file", np.arange(100_000.0).reshape(4, -1)
    for save, load in [
        (lambda f: np.save(f, array), np.load),
        (lambda f: np.savez(f, array), lambda f: np.load(f)["arr_0"]),
        (lambda f: pickle.dump(array, f, protocol=5), pickle.load),
        (lambda f: pickle.dump(array.T, f, protocol=5), lambda f: pickle.load(f).T),
    ]:
        with fsio.open(uri, "wb") as file:
            save(file)
        with fsio.open(uri, "rb") as file:
            np.testing.assert_array_equal(load(file), array)
    with fsio.open(uri, "wb") as file, gzip.open(file, "wt", newline="") as text:
        csv.writer(text).writerow(["a", "b\n"])
    assert gzip.decompress(fsio.read_bytes(uri)) == b'a,"b\n"\r\n'
    with fsio.open(uri, "wb") as file, tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("name"))
    with fsio.open(uri, "rb") as file:
        assert tarfile.open(fileobj=file).getnames() == ["name"]  # noqa: SIM115
    with h5py.File(image := io.BytesIO(), "w") as theirs:
        theirs["array"] = array
    fsio.write_bytes(uri, image.getvalue())
    with fsio.open(uri, "rb") as file, h5py.File(file) as theirs:
        np.testing.assert_array_equal(theirs["array"], array)
    fsio.write_bytes(uri, b"short")
    with fsio.open(uri, "rb") as file:
        assert isinstance(file, io.BufferedReader) and not zipfile.is_zipfile(file)


@pytest.mark.parametrize("mode", ["", "rw", "r+", "wbt", "wbb", "q"])
def test_a_bad_mode_touches_nothing(tmp_path, mode):
    with pytest.raises(fsio.InvalidArgumentError):
        fsio.open(tmp_path / "file", mode)
    assert not os.listdir(tmp_path)


def test_a_closed_file_refuses_writes(memory_uri):
    with fsio.open(f"{memory_uri}/file", "wb") as file:
        pass
    with pytest.raises(ValueError, match="closed"):
        file.write(b"late")


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_a_closed_file_refuses_reads(memory_uri, mode):
    fsio.write_bytes(f"{memory_uri}/file", b"content")
    with fsio.open(f"{memory_uri}/file", mode) as file:
        file.read(1)
    for call in file.read, file.readline, file.tell, lambda: file.seek(0):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_the_warning_about_a_dropped_file_holds_no_password(remote):
    fsio.mkdir("remote://ann:secret@host")
    with pytest.warns(RuntimeWarning, match=r"ann:\*\*\*@host"):
        fsio.open("remote://ann:secret@host/file", "wb")
    fsio.rmdir("remote://ann:secret@host")


def test_parts_grow_so_that_a_long_stream_fits(remote):
    content = os.urandom(MIB)
    with fsio.open(f"{remote.uri}/file", "wb") as file:
        for start in range(0, MIB, 777):
            file.write(content[start : start + 777])
    assert fsio.read_bytes(f"{remote.uri}/file") == content
    assert len(remote.calls["write"]) <= remote.tuning.max_parts


@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_a_failed_part_is_never_published_even_if_the_caller_goes_on(remote, mode):
    fsio.write_bytes(uri := f"{remote.uri}/file", b"old")
    remote.faults["write"].append(fsio.ResourceExhaustedError("quota"))
    file = fsio.open(uri, mode)
    with pytest.raises(fsio.ResourceExhaustedError):
        for _ in range(100):
            file.write(bytes(1000))
    with pytest.raises(fsio.AbortedError):
        file.close()
    assert (fsio.read_bytes(uri), len(remote.calls["abort"])) == (b"old", 1)


def test_a_dropped_file_aborts_its_upload(remote):
    with pytest.warns(RuntimeWarning, match="never closed"):
        fsio.open(f"{remote.uri}/file", "wb").write(bytes(5000))
    assert (fsio.listdir(remote.uri), len(remote.calls["abort"])) == ([], 1)


def test_a_large_append_gives_way_to_another_writer(remote):
    fsio.write_bytes(uri := f"{remote.uri}/file", b"old")
    with pytest.raises(fsio.AbortedError), fsio.open(uri, "ab") as file:
        file.write(bytes(5000))
        fsio.write_bytes(uri, b"theirs")
    assert fsio.read_bytes(uri) == b"theirs"


def test_a_stream_takes_bounded_memory(gcs_uri):
    chunk = bytes(MIB)
    fsio.write_bytes(f"{gcs_uri}/warm", b"")
    tracemalloc.start()
    with pytest.raises(KeyboardInterrupt), fsio.open(f"{gcs_uri}/file", "wb") as file:
        for _ in range(128):
            file.write(chunk)
        raise KeyboardInterrupt
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100 * MIB
    assert fsio.listdir(gcs_uri) == ["warm"]


def test_flush_feeds_a_pipe():
    reading, writing = os.pipe()
    with fsio.open(f"/dev/fd/{writing}", "w") as file:
        print("now", file=file, flush=True)
        assert os.read(reading, 10) == b"now\n"
    os.close(reading)
    os.close(writing)


def test_an_append_holds_a_named_pipe_open(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (
        io.FileIO(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader,
        fsio.open(tmp_path / "pipe", "a") as file,
    ):
        print("now", file=file, flush=True)
        assert [reader.read(10), reader.read(10)] == [b"now\n", None]  # The end would be b"".


@pytest.mark.parametrize("mode", ["w", "a"])
def test_threads_may_share_a_writer(tmp_path, mode):
    lines = [f"{number:0999}\n".encode() for number in range(10_000)]
    with fsio.open(tmp_path / "log", f"{mode}b") as file:
        parallel.for_each(file.write, lines, 4)
    assert sorted((tmp_path / "log").read_bytes().splitlines(keepends=True)) == lines


def test_an_append_survives_a_change_of_directory(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with fsio.open("log", "a") as file:
        os.chdir("elsewhere")
        file.write("line")
    assert (tmp_path / "log").read_text() == "line"
