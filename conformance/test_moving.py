"""Copy and rename. Bytes are compared, and a failure must leave both paths as they were."""

from collections.abc import Callable

import pytest

import fsio
from fsio import Code, store
from fsio.conformance.folder import Folder, Layout, outcome, scratch
from fsio.plugin import WriteOptions

Move = Callable[[str, str, bool], None]
BOTH = pytest.mark.parametrize("move", [fsio.copy, fsio.rename], ids=["copy", "rename"])
START = {"a": b"first", "b": b"second one", "empty": b"", "d": None}
TREE = {"d": None, "d/a": b"a", "d/hollow": None, "d/sub": None, "d/sub/b": b"b"}


def moved(move: Move, source: str, target: str) -> Layout:
    kept = {name: value for name, value in START.items() if name != source or move is fsio.copy}
    return {**kept, target: START[source]}


@BOTH
@pytest.mark.parametrize(
    ("source", "target", "overwrite"),
    [
        ("a", "new", False),
        ("empty", "new", False),
        ("a", "d/new", False),
        ("a", "new", True),
        ("a", "b", True),
        ("empty", "b", True),
        ("a", "a", True),
    ],
)
def test_success(folder: Folder, move: Move, source: str, target: str, overwrite: bool) -> None:
    folder.build(START)
    move(folder / source, folder / target, overwrite)
    assert folder.contents() == moved(move, source, target)


@BOTH
@pytest.mark.parametrize(
    ("source", "target", "overwrite", "status"),
    [
        ("a", "b", False, Code.ALREADY_EXISTS),
        ("a", "a", False, Code.ALREADY_EXISTS),
        ("gone", "new", False, Code.NOT_FOUND),
        ("gone", "b", True, Code.NOT_FOUND),
        ("a", "d", True, Code.FAILED_PRECONDITION),
        ("d", "b", True, Code.FAILED_PRECONDITION),
    ],
)
def test_refusal(
    folder: Folder, move: Move, source: str, target: str, overwrite: bool, status: Code
) -> None:
    folder.build(START)
    assert outcome(lambda: move(folder / source, folder / target, overwrite)) == status
    assert folder.contents() == START


@BOTH
def test_missing_parent_of_the_target(folder: Folder, move: Move) -> None:
    folder.build(START)
    status = outcome(lambda: move(folder / "a", folder / "up/new", False))
    if folder.capabilities.directories:
        assert (status, folder.contents()) == (Code.NOT_FOUND, START)
    else:
        assert (status, folder.contents()) == (Code.OK, {"up": None, **moved(move, "a", "up/new")})


@BOTH
def test_source_under_a_file(folder: Folder, move: Move) -> None:
    source = f"{folder.file(b'content')}/x"
    expected = Code.FAILED_PRECONDITION if folder.capabilities.directories else Code.NOT_FOUND
    assert outcome(lambda: move(source, folder / "new", False)) == expected
    assert folder.contents() == {"file": b"content"}


@BOTH
@pytest.mark.needs("directories")
def test_target_under_a_file(folder: Folder, move: Move) -> None:
    folder.build(START)
    assert outcome(lambda: move(folder / "a", folder / "b/x", True)) == Code.FAILED_PRECONDITION
    assert folder.contents() == START


@BOTH
def test_to_another_scheme_and_back(folder: Folder, move: Move) -> None:
    with scratch("memory://") as other:
        move(folder.file(b"content"), other / "there", False)
        move(other / "there", folder / "back", False)
        assert fsio.read_bytes(folder / "back") == b"content"
        assert fsio.exists(folder / "file") == fsio.exists(other / "there") == (move is fsio.copy)


def test_a_copy_does_not_follow_its_source(folder: Folder) -> None:
    fsio.copy(folder.file(b"old"), folder / "copy")
    with fsio.open(folder / "file", "ab") as file:
        file.write(b"+")
    assert folder.contents() == {"file": b"old+", "copy": b"old"}


def test_a_shared_copy_outlives_its_source(folder: Folder) -> None:
    store.copy(folder.file(b"content"), folder / "copy", WriteOptions(create_only=True), share=True)
    fsio.remove(folder / "file")
    assert folder.contents() == {"copy": b"content"}


def test_copy_refuses_a_directory(folder: Folder) -> None:
    folder.build(TREE)
    assert outcome(lambda: fsio.copy(folder / "d", folder / "e")) == Code.FAILED_PRECONDITION
    assert folder.contents() == TREE


def test_rename_takes_a_directory_with_all_it_holds(folder: Folder) -> None:
    folder.build(TREE)
    fsio.rename(folder / "d", folder / "e")
    assert folder.contents() == {f"e{name[1:]}": content for name, content in TREE.items()}


@pytest.mark.parametrize(
    ("source", "target", "status"),
    [("d", "d/sub/in", Code.INVALID_ARGUMENT), ("d/hollow", "d/sub", Code.FAILED_PRECONDITION)],
)
def test_rename_loses_no_directory(folder: Folder, source: str, target: str, status: Code) -> None:
    folder.build(TREE)
    assert outcome(lambda: fsio.rename(folder / source, folder / target, True)) == status
    assert folder.contents() == TREE


@pytest.mark.needs("atomic_rename")
def test_the_store_renames_by_itself(folder: Folder) -> None:
    folder.build({"a": b"a", "b": b"b"})
    assert outcome(lambda: store.rename(folder / "a", folder / "b", False)) == Code.ALREADY_EXISTS
    store.rename(folder / "a", folder / "b", True)
    assert folder.contents() == {"b": b"a"}
