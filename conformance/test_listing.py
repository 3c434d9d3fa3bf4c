"""Glob, walk, and listings longer than a page."""

import re

import pytest

import fsio
from fsio import parallel, store
from fsio.conformance.folder import Folder

FILES = [".dot", "a", "ab", "abc", "b", "x[1]", "x1", "d/a", "d/b.txt", "d/s/a", "d2/c.txt"]
GLOBS = {
    "a*": "a ab abc",
    "*": ".dot a ab abc b d d2 hollow x1 x[1]",
    "?": "a b d",
    "a?": "ab",
    "[ab]": "a b",
    "[a-c]b*": "ab abc",
    "[^a]": "b d",
    "[!a]": "b d",
    "x[1]": "x1",
    r"x\[1\]": "x[1]",
    "*/a": "d/a",
    "d*/*.txt": "d/b.txt d2/c.txt",
    "**/a": "d/a",
    "*/*/*": "d/s/a",
    "ab": "ab",
    "d": "d",
    "z*": "",
    "hollow/*": "",
    "gone/*": "",
    "a/*": "",
    "a[": "",
}
MORE_THAN_A_PAGE = 1005


@pytest.fixture(scope="session")
def tree(root: Folder) -> Folder:
    tree = Folder(root / "tree")
    tree.build(dict.fromkeys(["d", "d/s", "d2", "hollow"]) | dict.fromkeys(FILES, b"x"))
    return tree


def escaped(uri: str) -> str:
    return re.sub(r"[*?[\\]", r"\\\g<0>", uri)


@pytest.mark.parametrize("pattern", GLOBS)
def test_glob(tree: Folder, pattern: str) -> None:
    found = fsio.glob(f"{escaped(tree.uri)}/{pattern}")
    assert found == [tree / name for name in GLOBS[pattern].split()]


@pytest.mark.parametrize(("prefix", "names"), [("ab", "ab abc"), ("d", "d d2"), ("x[", "x[1]")])
def test_the_plugin_lists_by_prefix(tree: Folder, prefix: str, names: str) -> None:
    assert sorted(entry.name for entry in store.entries(tree.uri, prefix)) == names.split()


def test_a_listing_agrees_with_stat(tree: Folder) -> None:
    for entry in store.entries(tree / "d"):
        found = store.stat(tree / f"d/{entry.name}")
        assert entry.is_dir == found.is_dir == (entry.name == "s")
        assert entry.is_dir or entry.stat is None or entry.stat.size == found.size


@pytest.mark.parametrize("topdown", [True, False])
def test_walk(tree: Folder, topdown: bool) -> None:
    levels = [(tree / "d", ["s"], ["a", "b.txt"]), (tree / "d/s", [], ["a"])]
    assert list(fsio.walk(tree / "d", topdown)) == levels[:: 1 if topdown else -1]


def test_a_listing_is_never_stale(folder: Folder) -> None:
    assert fsio.listdir(folder.uri) == []
    folder.file(b"x")
    assert fsio.listdir(folder.uri) == ["file"]
    fsio.remove(folder / "file")
    assert fsio.listdir(folder.uri) == []


def test_paging(folder: Folder) -> None:
    names = [f"{number:04}" for number in range(MORE_THAN_A_PAGE)]
    fsio.mkdir(folder / "many")
    parallel.for_each(lambda n: folder.file(b"", f"many/{n}"), names, folder.tuning.concurrency)
    assert fsio.listdir(folder / "many") == names
    last = fsio.glob(f"{escaped(folder.uri)}/many/?00[4]")
    assert last == [folder / "many/0004", folder / "many/1004"]
    fsio.rmtree(folder / "many")
    assert folder.contents() == {}
