"""Each operation on one path, against each thing that the path can be.

Every case checks the status, the result, and all that the folder holds afterwards.
"""

from collections.abc import Callable

import pytest

import fsio
from fsio import Code, store
from fsio.conformance.folder import Folder, Layout, outcome

OK, NF, AE, FP = Code.OK, Code.NOT_FOUND, Code.ALREADY_EXISTS, Code.FAILED_PRECONDITION

SITUATIONS: dict[str, tuple[str, Layout]] = {
    "file": ("it", {"it": b"old"}),
    "empty_file": ("it", {"it": b""}),
    "nested_file": ("up/it", {"up": None, "up/it": b"old"}),
    "empty_directory": ("it", {"it": None}),
    "nested_directory": ("up/it", {"up": None, "up/it": None}),
    "full_directory": ("it", {"it": None, "it/a": b"a", "it/sub": None, "it/sub/b": b"b"}),
    "missing": ("it", {"item": b"shares a prefix"}),
    "missing_parent": ("up/it", {}),
    "under_a_file": ("up/it", {"up": b"file"}),
}

# fmt: off
STATUSES = {  #      file  empty dir  full dir  missing  no parent  under a file
    "write":         (OK,     FP,       FP,       OK,       NF,        FP),
    "append":        (OK,     FP,       FP,       OK,       NF,        FP),
    "create":        (AE,     AE,       AE,       OK,       NF,        FP),
    "read":          (OK,     FP,       FP,       NF,       NF,        FP),
    "region":        (OK,     FP,       FP,       NF,       NF,        FP),
    "mkdir":         (AE,     AE,       AE,       OK,       NF,        FP),
    "makedirs":      (FP,     OK,       OK,       OK,       OK,        FP),
    "remove":        (OK,     FP,       FP,       NF,       NF,        FP),
    "rmdir":         (FP,     OK,       FP,       NF,       NF,        FP),
    "rmtree":        (OK,     OK,       OK,       NF,       NF,        FP),
    "stat":          (OK,     OK,       OK,       NF,       NF,        FP),
    "exists":        (OK,     OK,       OK,       OK,       OK,        OK),
    "listdir":       (FP,     OK,       OK,       NF,       NF,        FP),
}
# fmt: on
COLUMNS = dict(zip(SITUATIONS, (0, 0, 0, 1, 1, 2, 3, 4, 5), strict=True))
CREATING = ("write", "append", "create", "mkdir", "makedirs")


def expected_statuses(operation: str, situation: str, directories: bool) -> set[Code]:
    status = STATUSES[operation][COLUMNS[situation]]
    if directories:
        return {status}
    if situation in ("missing_parent", "under_a_file"):  # An object store checks no parents.
        return {STATUSES[operation][COLUMNS["missing"]]}
    if situation.endswith("directory") and operation in ("read", "region"):
        return {FP, NF}
    if situation.endswith("directory") and operation in ("write", "append"):
        return {FP, OK}
    return {status}


def write(uri: str, mode: str) -> None:
    with fsio.open(uri, mode) as file:
        file.write(b"new")


def region(uri: str) -> bytes:
    """Reads by mapping the file, where the store can."""
    with store.open_reader(uri) as reader:
        content = bytearray(reader.stat.size)
        assert reader.readinto(0, memoryview(content)) == len(content)
        mapped = reader.map()
    assert mapped is None or mapped[:] == content
    return bytes(content)


def size(uri: str) -> int | None:
    found = fsio.stat(uri)
    return None if found.is_dir else found.size


OPERATIONS: dict[str, Callable[[str], object]] = {
    "write": lambda uri: write(uri, "wb"),
    "append": lambda uri: write(uri, "ab"),
    "create": lambda uri: write(uri, "xb"),
    "read": fsio.read_bytes,
    "region": region,
    "mkdir": fsio.mkdir,
    "makedirs": fsio.makedirs,
    "remove": fsio.remove,
    "rmdir": fsio.rmdir,
    "rmtree": fsio.rmtree,
    "stat": size,
    "exists": lambda uri: (fsio.exists(uri), fsio.isdir(uri)),
    "listdir": fsio.listdir,
}


def expected_result(operation: str, name: str, before: Layout) -> object:
    content = before.get(name)
    return {
        "read": content,
        "region": content,
        "stat": None if content is None else len(content),
        "exists": (name in before, name in before and content is None),
        "listdir": ["a", "sub"] if "it/a" in before else [],
    }.get(operation)


def expected_layout(operation: str, name: str, before: Layout) -> Layout:
    if operation in ("remove", "rmdir", "rmtree"):
        return {key: value for key, value in before.items() if not key.startswith(name)}
    if operation not in CREATING:
        return before
    old = (before.get(name) or b"") if operation == "append" else b""
    parents: Layout = {"up": None} if "/" in name else {}
    return {**parents, **before, name: None if operation.startswith("m") else old + b"new"}


@pytest.mark.parametrize("situation", SITUATIONS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_operation(folder: Folder, operation: str, situation: str) -> None:
    name, before = SITUATIONS[situation]
    folder.build(before)
    results = []
    status = outcome(lambda: results.append(OPERATIONS[operation](folder / name)))
    assert status in expected_statuses(operation, situation, folder.capabilities.directories)
    if status != OK:
        assert folder.contents() == before
        return
    assert results == [expected_result(operation, name, before)]
    after = expected_layout(operation, name, before)
    clash = next((key for key in after if after[key] and any(is_in(key, k) for k in after)), None)
    if clash or (after.get(name) and situation.endswith("directory")):
        assert_object_beside_prefix(folder, clash or name, after)
    else:
        assert folder.contents() == after


def is_in(directory: str, name: str) -> bool:
    return name.startswith(f"{directory}/")


def assert_object_beside_prefix(folder: Folder, name: str, layout: Layout) -> None:
    """Object stores differ on how they list such a name, but none may lose either side."""
    for key, content in layout.items():
        assert content is None or fsio.read_bytes(folder / key) == content
    assert not store.delete([folder / name])


def test_makedirs_extends_and_branches_a_tree(folder: Folder) -> None:
    for name in "a/b", "a/b/c/d", "a/x/y":
        fsio.makedirs(folder / name)
    assert folder.contents() == dict.fromkeys(["a", "a/b", "a/b/c", "a/b/c/d", "a/x", "a/x/y"])


@pytest.mark.needs("directories")
def test_makedirs_with_a_file_deep_in_the_chain(folder: Folder) -> None:
    layout = {"a": None, "a/file": b"x"}
    folder.build(layout)
    assert outcome(lambda: fsio.makedirs(folder / "a/file/b/c")) == FP
    assert folder.contents() == layout


@pytest.mark.parametrize("names", [[], ["a", "d"], ["a", "gone", "d", "a/x"]], ids=len)
def test_exists_for_many_paths(folder: Folder, names: list[str]) -> None:
    folder.build({"a": b"a", "d": None})
    assert [fsio.exists(folder / name) for name in names] == [name in ("a", "d") for name in names]
    assert fsio.exists(folder.uri)


def test_rmtree_spares_names_that_share_its_prefix(folder: Folder) -> None:
    spared = {"step_10": None, "step_10/a": b"ten", "step_1.txt": b"note"}
    folder.build({"step_1": None, "step_1/a": b"one", **spared})
    fsio.rmtree(folder / "step_1")
    assert folder.contents() == spared


def test_a_batch_delete_goes_on_past_a_missing_file(folder: Folder) -> None:
    folder.build({"a": b"a", "b": b"b", "kept": b"kept"})
    assert store.delete([folder / name for name in ("a", "missing", "b")]) == {}
    assert folder.contents() == {"kept": b"kept"}


def test_an_error_names_the_file_and_is_the_built_in_too(folder: Folder) -> None:
    with pytest.raises(FileNotFoundError, match="absent"):
        fsio.read_bytes(folder / "absent")
