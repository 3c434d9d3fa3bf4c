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


@pytest.mark.parametrize("uri", [None, 3, "a\0b", Path("s3://bucket/key")])
def test_what_is_not_a_uri(uri):
    with pytest.raises(fsio.InvalidArgumentError):
        fsio.exists(uri)


@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", " ", "C:", "s3://"])).map("".join))
def test_safe_join_stays_inside(name):
    try:
        joined = fsio.safe_join("/root", name)
    except fsio.InvalidArgumentError:
        assert name.strip("a") or not name
    else:
        assert posixpath.normpath(joined.replace("\\", "/")).startswith("/root/")


def test_an_error_survives_pickling_and_prints_safely():
    error = fsio.OutOfRangeError("see https://h/p?sig=1: \x1b[2J", "sftp://ann:p@ss@h/a:b@c", b"x")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.data, copy.uri) == (fsio.OutOfRangeError, b"x", error.uri)
    assert str(copy) == r"sftp://ann:***@h/a:b@c: see https://h/p?***: \x1b[2J"
