"""Files of several parts."""

import pytest

import fsio
from fsio import store
from fsio.conformance.folder import Folder, assert_same, noise
from fsio.plugin import WriteOptions


@pytest.fixture
def content(folder: Folder) -> bytes:
    return noise(2 * folder.tuning.part_size + 12_345)


def test_a_large_file_is_written_copied_and_read(folder: Folder, content: bytes) -> None:
    fsio.copy(folder.file(content), folder / "copy")
    assert fsio.stat(folder / "copy").size == len(content)
    assert_same(fsio.read_bytes(folder / "copy"), content)


def test_a_stream_of_exactly_one_part_and_then_an_append(folder: Folder, content: bytes) -> None:
    part = folder.tuning.part_size
    for mode, data in ("wb", content[:part]), ("ab", content[part : part + 9]):
        with fsio.open(folder / "file", mode) as file:
            for start in range(0, len(data), 300_007):
                file.write(data[start : start + 300_007])
    assert_same(fsio.read_bytes(folder / "file"), content[: part + 9])


def test_parts_come_in_any_order(folder: Folder, content: bytes) -> None:
    part = folder.tuning.part_size
    with store.uploading(folder / "file", WriteOptions()) as upload:
        for index in 2, 0, 1:
            upload.write(index, index * part, [content[index * part : (index + 1) * part]])
    assert_same(fsio.read_bytes(folder / "file"), content)


def test_a_large_write_that_fails_leaves_nothing(folder: Folder, content: bytes) -> None:
    with pytest.raises(KeyboardInterrupt), fsio.open(folder.file(b"old"), "wb") as file:
        file.write(content)
        raise KeyboardInterrupt
    assert folder.contents() == {"file": b"old"}
