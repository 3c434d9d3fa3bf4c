"""Create-if-absent and compare-and-swap, on which checkpoints commit."""

from collections.abc import Callable

import pytest

import fsio
from fsio import Code, store
from fsio.conformance.folder import Folder, outcome
from fsio.plugin import WriteOptions

Write = Callable[[str, bytes, WriteOptions], None]


def whole(uri: str, content: bytes, options: WriteOptions) -> None:
    store.put(uri, [content], options)


def in_parts(uri: str, content: bytes, options: WriteOptions) -> None:
    with store.uploading(uri, options) as upload:
        upload.write(0, 0, [content])


EACH_WAY = pytest.mark.parametrize("write", [whole, in_parts])
SWAPS = pytest.mark.needs("conditional_writes")


@EACH_WAY
@pytest.mark.parametrize("content", [b"", b"first", b"second"], ids=["empty", "same", "other"])
def test_create_only(folder: Folder, write: Write, content: bytes) -> None:
    write(folder / "file", b"first", WriteOptions(create_only=True))
    status = outcome(lambda: write(folder / "file", content, WriteOptions(create_only=True)))
    assert (status, folder.contents()) == (Code.ALREADY_EXISTS, {"file": b"first"})


def test_a_copy_may_be_create_only(folder: Folder) -> None:
    folder.build({"a": b"a", "b": b"b"})
    status = outcome(lambda: store.copy(folder / "a", folder / "b", WriteOptions(create_only=True)))
    assert (status, folder.contents()) == (Code.ALREADY_EXISTS, {"a": b"a", "b": b"b"})


@SWAPS
def test_create_only_is_judged_at_commit(folder: Folder) -> None:
    """Ceph takes the condition on an upload in parts, and ignores it."""
    options = WriteOptions(create_only=True)
    with pytest.raises(fsio.AlreadyExistsError), store.uploading(folder / "file", options) as late:
        late.write(0, 0, [b"late"])
        folder.file(b"early")
    assert folder.contents() == {"file": b"early"}


def test_mode_x_loses_to_a_file_made_before_close(folder: Folder) -> None:
    with pytest.raises(fsio.AlreadyExistsError), fsio.open(folder / "file", "xb") as late:
        late.write(b"late")
        folder.file(b"early")
    assert folder.contents() == {"file": b"early"}


@SWAPS
def test_the_version_changes_with_the_content_alone(folder: Folder) -> None:
    versions = []
    for content in b"aaa", b"bbb":
        with store.open_reader(folder.file(content)) as reader:
            assert reader.stat.version == store.stat(folder / "file").version != ""
            versions.append(reader.stat.version)
    assert versions[0] != versions[1]


@SWAPS
@EACH_WAY
def test_a_version_can_be_swapped_once(folder: Folder, write: Write) -> None:
    uri = folder.file(b"one")
    version = store.stat(uri).version
    write(uri, b"two", WriteOptions(if_version=version))
    assert outcome(lambda: write(uri, b"six", WriteOptions(if_version=version))) == Code.ABORTED
    assert folder.contents() == {"file": b"two"}


@SWAPS
@EACH_WAY
def test_a_swap_does_not_revive_a_removed_file(folder: Folder, write: Write) -> None:
    options = WriteOptions(if_version=store.stat(folder.file(b"old")).version)
    fsio.remove(folder / "file")
    assert outcome(lambda: write(folder / "file", b"new", options)) == Code.ABORTED
    assert folder.contents() == {}


@SWAPS
def test_a_swap_is_judged_at_commit(folder: Folder) -> None:
    options = WriteOptions(if_version=store.stat(folder.file(b"old")).version)
    with pytest.raises(fsio.AbortedError), store.uploading(folder / "file", options) as upload:
        upload.write(0, 0, [b"late"])
        folder.file(b"early")
    assert folder.contents() == {"file": b"early"}
