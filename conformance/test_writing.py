"""A write appears whole or not at all, and an append loses nothing."""

import gc

import pytest

import fsio
from fsio import store
from fsio.conformance.folder import Folder, assert_same, noise
from fsio.plugin import WriteOptions


@pytest.mark.parametrize("size", [0, 1, 4096, 65_535, 65_536, 65_537, 262_145])
def test_round_trip(folder: Folder, size: int) -> None:
    uri = folder.file(noise(size))
    assert fsio.stat(uri).size == size
    assert_same(fsio.read_bytes(uri), noise(size))


def test_no_byte_is_translated(folder: Folder) -> None:
    content = b"\xef\xbb\xbf\r\n\n\r\x1a" + bytes(range(256)) + b"\0\0"
    assert fsio.read_bytes(folder.file(content)) == content


@pytest.mark.parametrize("new", [b"", b"ab", b"NEW", b"much longer"], ids=len)
def test_a_write_replaces_everything(folder: Folder, new: bytes) -> None:
    folder.file(b"old")
    folder.file(new)
    assert folder.contents() == {"file": new}


def test_tell_flush_and_close(folder: Folder) -> None:
    file = fsio.open(folder / "file", "wb")
    assert (file.tell(), file.write(b"abc"), file.tell()) == (0, 3, 3)
    file.flush()
    file.write(b"de")
    file.close()
    file.close()
    assert folder.contents() == {"file": b"abcde"}


@pytest.mark.parametrize("mode", ["wb", "ab", "xb"])
def test_closing_an_untouched_file_creates_it(folder: Folder, mode: str) -> None:
    fsio.open(folder / "file", mode).close()
    assert folder.contents() == {"file": b""}


def test_nothing_shows_before_close(folder: Folder) -> None:
    with fsio.open(folder.file(b"old"), "wb") as file:
        file.write(b"new")
        file.flush()
        assert fsio.read_bytes(folder / "file") == b"old"
    assert folder.contents() == {"file": b"new"}


@pytest.mark.parametrize("mode", ["w", "wb", "a", "ab"])
def test_an_exception_leaves_the_old_content(folder: Folder, mode: str) -> None:
    with pytest.raises(KeyboardInterrupt), fsio.open(folder.file(b"old"), mode) as file:
        file.write(b"new" if "b" in mode else "new")
        raise KeyboardInterrupt
    assert folder.contents() == {"file": b"old"}


def test_a_file_never_closed_leaves_the_old_content(folder: Folder) -> None:
    with pytest.warns(RuntimeWarning, match="never closed"):
        fsio.open(folder.file(b"old"), "w").write("new")
        gc.collect(0)
    assert folder.contents() == {"file": b"old"}


def test_an_upload_shows_only_on_commit(folder: Folder) -> None:
    with store.uploading(folder / "file", WriteOptions(durable=True)) as upload:
        upload.write(0, 0, [b"a", bytearray(b"b"), b"", memoryview(b"cd")])
        assert not fsio.exists(folder / "file")
    assert folder.contents() == {"file": b"abcd"}


def test_an_aborted_upload_leaves_nothing(folder: Folder) -> None:
    upload = store.start_upload(folder.file(b"old"), WriteOptions())
    upload.write(0, 0, [b"new"])
    upload.abort()
    upload.abort()
    assert folder.contents() == {"file": b"old"}


@pytest.mark.parametrize("commits", [False, True])
def test_an_abort_discards_only_what_was_not_published(folder: Folder, commits: bool) -> None:
    upload = store.start_upload(folder / "file", WriteOptions(create_only=True, unwatched=True))
    upload.write(0, 0, [b"new"])
    if commits:
        upload.commit()
    upload.abort()
    assert folder.contents() == ({"file": b"new"} if commits else {})


def test_a_part_may_be_sent_again(folder: Folder) -> None:
    with store.uploading(folder / "file", WriteOptions()) as upload:
        upload.write(0, 0, [b"once"])
        upload.write(0, 0, [b"once"])
    assert folder.contents() == {"file": b"once"}


def test_the_callers_buffer_is_not_kept(folder: Folder) -> None:
    buffer = bytearray(b"before")
    store.put(folder / "whole", [buffer], WriteOptions())
    with store.uploading(folder / "parts", WriteOptions()) as upload:
        upload.write(0, 0, [memoryview(buffer)])
        buffer[:] = b"AFTER!"
    assert folder.contents() == {"whole": b"before", "parts": b"before"}


def test_append_then_read_the_whole_and_the_tail(folder: Folder) -> None:
    with fsio.open(folder.file(b"test"), "ab") as file:
        assert file.tell() == 4
        file.write(b" more")
    with fsio.open_random_access(folder / "file") as reader:
        assert (reader.read(4, 5), reader.read(0, 9)) == (b" more", b"test more")


def test_append_shows_at_each_flush(folder: Folder) -> None:
    with fsio.open(folder / "log", "a") as file:
        for count in range(1, 4):
            print("line", file=file, flush=True)
            assert fsio.read_bytes(folder / "log").split() == [b"line"] * count


def test_an_append_keeps_what_another_added_meanwhile(folder: Folder) -> None:
    with fsio.open(folder.file(b"0"), "ab") as slow:
        slow.write(b"2")
        with fsio.open(folder / "file", "ab") as quick:
            quick.write(b"1")
    assert folder.contents() == {"file": b"012"}


@pytest.mark.needs("append")
def test_the_store_appends_by_itself(folder: Folder) -> None:
    store.append(folder / "file", b"ab")
    store.append(folder / "file", memoryview(b"cd"))
    assert folder.contents() == {"file": b"abcd"}
