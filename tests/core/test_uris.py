import pickle
import posixpath
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fsio
from fsio import uris


@pytest.mark.parametrize(
    ("uri", "parts"),
    [
        ("a/b", ("file", "a/b")),
        ("C://a", ("file", "C://a")),
        ("file://localhost/p%20", ("file", "/p%20")),
        ("S3://Bucket/a//b?c#d", ("s3", "Bucket/a//b?c#d")),
    ],
)
def test_parse(uri, parts):
    assert uris.parse(uri) == parts


@pytest.mark.parametrize(
    "uri", [None, 3, "a\0b", Path("s3://bucket/key"), "file://out", "file://./out"]
)
def test_what_is_not_a_uri(uri):
    with pytest.raises(fsio.InvalidArgumentError):
        fsio.exists(uri)


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", " ", "C:", "s3://"])).map("".join))
def test_safe_join_stays_inside(name):
    try:
        joined = fsio.safe_join("/base", name)
    except fsio.InvalidArgumentError:
        assert name.strip("a") or not name
    else:
        assert posixpath.normpath(joined.replace("\\", "/")).startswith("/base/")


def test_an_error_survives_pickling_and_prints_safely():
    error = fsio.OutOfRangeError("see https://h/p?sig=1: \x1b[2J", "sftp://ann:p@ss@h/a:b@c", b"x")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.data, copy.uri) == (fsio.OutOfRangeError, b"x", error.uri)
    assert str(copy) == r"sftp://ann:***@h/a:b@c: see https://h/p?***: \x1b[2J"


@pytest.mark.parametrize("uri", ["https://secret@host/f", "sftp://ann:secret@host/f"])
def test_no_view_of_an_error_holds_a_login(uri):
    error = fsio.AbortedError(f"it changed while being copied to {uri}", uri)
    assert "secret" not in f"{error} {error!r} {error.strerror}"


def test_an_error_has_the_fields_of_the_built_in_one(tmp_path):
    with pytest.raises(FileNotFoundError) as ours:
        fsio.open(tmp_path / "absent")
    with pytest.raises(FileNotFoundError) as theirs:
        (tmp_path / "absent").read_text()
    for field in "errno", "strerror", "filename":
        assert getattr(ours.value, field) == getattr(theirs.value, field)
