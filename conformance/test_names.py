"""Names are literal: nothing is decoded, expanded or normalised."""

import os

import pytest

import fsio
from fsio.conformance.folder import Folder, outcome

# Each odd name, and the name that a careless plugin would take it for.
NAMES = {
    "a b": "a+b",
    "a+b": "a b",
    "a#1": "a",
    "a?b=c": "a",
    "a?versionId=1": "a",
    "a%20b": "a b",
    "100%": "100%25",
    "a%2Fb": "a%2fc",
    "x[1]": "x1",
    "x*": "xy",
    "{a,b}": "a",
    "a::b": "b",
    "a&b<c>'\"": "a",
    "a;b=c@d": "a",
    " edge ": "edge",
    ".hidden": "hidden",
    "~": "-",
    "模型 модель": "__ ______",
    "größe-🙂": "grosse-",
    "n" * 200: "n" * 199,
}
NOT_ON_WINDOWS = [name for name in NAMES if set(name) & set("?*:<") or name.endswith(" ")]


@pytest.mark.parametrize("name", NAMES, ids=lambda name: name[:20])
def test_an_odd_name_is_not_its_lookalike(folder: Folder, name: str) -> None:
    other = NAMES[name]
    if os.name == "nt" and folder.capabilities.local and name in NOT_ON_WINDOWS:
        folder.file(b"other", other)
        assert outcome(lambda: folder.file(b"odd", name)) == fsio.Code.INVALID_ARGUMENT
        assert (fsio.exists(folder / name), folder.contents()) == (False, {other: b"other"})
        return
    folder.build({other: b"other", name: b"odd"})
    assert folder.contents() == {other: b"other", name: b"odd"}
    fsio.mkdir(folder / f"dir{name}")
    fsio.rename(folder / name, folder / f"dir{name}/{name}")
    assert fsio.listdir(folder / f"dir{name}") == [name]
    assert fsio.read_bytes(folder / f"dir{name}/{name}") == b"odd"
    fsio.rmtree(folder / f"dir{name}")
    assert folder.contents() == {other: b"other"}


def test_a_directory_may_end_in_a_slash(folder: Folder) -> None:
    fsio.mkdir(folder / "d/")
    folder.file(b"x", "d/file")
    assert fsio.isdir(folder / "d/")
    assert fsio.listdir(folder / "d/") == ["file"]
    fsio.rmtree(folder / "d/")
    assert folder.contents() == {}


@pytest.mark.needs("directories")
@pytest.mark.parametrize("spelling", ["d//file", "d/./file", "d/sub/../file"])
def test_real_directories_resolve_dots(folder: Folder, spelling: str) -> None:
    folder.build({"d": None, "d/sub": None, "d/file": b"content"})
    fsio.rename(folder / "d/file", folder / spelling, overwrite=True)
    assert fsio.read_bytes(folder / spelling) == fsio.read_bytes(folder / "d/file") == b"content"
