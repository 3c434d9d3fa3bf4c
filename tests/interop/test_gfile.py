"""`fsio.gfile` against TensorFlow's: the same operations, the same results, the same files."""

import inspect
import os
import tempfile
from pathlib import Path

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio import gfile

FUNCTIONS = [name for name in dir(tf.io.gfile) if name.islower() and not name.startswith("_")]

PATHS = st.sampled_from(["a", "b.txt", "d", "d/a", "d/e", "d/e/f", "a/x", "no/such", "d/"])
CONTENTS = st.sampled_from([b"", b"one\ntwo\r\n\nthr\ree", "é\n", "\r", b"\xff\x00", b"x" * 20_000])
NAME_PATTERNS = st.lists(
    st.sampled_from(["*", "?", "a", "d", "e", ".txt", "[a-d]", "[^a]", "[!d]", "**", "\\a"]),
    min_size=1,
    max_size=2,
).map("".join)
READS = st.one_of(
    st.tuples(st.sampled_from(["read", "readline", "readlines", "tell", "size", "next"])),
    st.tuples(st.just("read"), st.integers(-2, 30)),
    st.tuples(st.just("seek"), st.integers(-5, 20), st.integers(0, 3)),
    st.tuples(st.just("write"), CONTENTS),
)
WRITES = st.one_of(
    st.tuples(st.just("write"), CONTENTS), st.tuples(st.sampled_from(["flush", "tell", "read"]))
)
ONE_PATH = "exists isdir listdir makedirs mkdir remove rmtree stat walk".split()  # noqa: SIM905
STEPS = st.one_of(
    st.tuples(st.sampled_from(ONE_PATH), PATHS),
    st.tuples(st.sampled_from(["copy", "rename"]), PATHS, PATHS, st.booleans()),
    st.tuples(st.just("glob"), st.lists(NAME_PATTERNS, min_size=1, max_size=3).map("/".join)),
    st.tuples(st.just("GFile"), PATHS, st.sampled_from(["r", "rb", "x"]), st.lists(READS)),
    st.tuples(st.just("GFile"), PATHS, st.sampled_from(["w", "wb", "a", "ab"]), st.lists(WRITES)),
)


def result_of(function, *arguments):
    try:
        return function(*arguments)
    except tf.errors.OpError as error:
        return fsio.Code(error.error_code)
    except fsio.Error as error:
        return error.code
    except (StopIteration, UnicodeDecodeError) as error:
        return type(error)


def call(file, method, *given):
    """TensorFlow fails where a read ends inside a character, so it is asked for the whole one."""
    if method == "read" and given and file.mode == "r" and not isinstance(file, gfile.GFile):
        start, size = file.tell(), given[0]
        content = Path(file.name).read_bytes()[start:]
        if size > 0 and content[size - 1 : size + 1] == "é".encode() and content[0] != 0xA9:
            given = [size + (b"\xff" not in content[:size])]
    return getattr(file, method)(*given)


def perform(module, root, name, path, *rest):
    path = f"{root}/{path}"
    if name == "GFile":
        with module.GFile(path, rest[0]) as file:
            return [result_of(call, file, method, *given) for method, *given in rest[1]]
    if name in ("copy", "rename"):
        return getattr(module, name)(path, f"{root}/{rest[0]}", rest[1])
    result = getattr(module, name)(path)
    if name == "stat":
        return result.is_directory or result.length
    if name == "walk":
        return sorted((top.removeprefix(root), sorted(d), sorted(f)) for top, d, f in result)
    if name in ("glob", "listdir"):
        return sorted(found.removeprefix(root) for found in result)
    return result


def tree(root):
    return {p.relative_to(root): p.is_dir() or p.read_bytes() for p in Path(root).rglob("*")}


def misleads_tensorflow(root, name, path, *rest):
    """It empties a file copied onto itself, and takes a directory for an empty file."""
    reads = name == "copy" or (name == "GFile" and "r" in rest[0])
    return reads and (path == rest[0] or os.path.isdir(f"{root}/{path}"))


def misuses_a_slash(root, name, *arguments):
    """What a trailing slash means on anything but a directory varies with the system call."""
    return "d/" in arguments and (not os.path.isdir(f"{root}/d") or name == "rename")


def has_two_faults(root, name, path, *rest):
    """If a rename's target has no parent, and something else is wrong, either error is right."""
    if name != "rename" or Path(root, rest[0]).parent.is_dir():
        return False
    return not Path(root, path).exists() or rest[0].startswith(f"{path}/")


UNCOMPARED = misleads_tensorflow, misuses_a_slash, has_two_faults


@settings(max_examples=300)
@given(st.lists(STEPS, min_size=8, max_size=30))
def test_random_sequences(steps):
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        start = [("makedirs", "d/e"), ("GFile", "a", "w", [("write", "1\r\né\n\n3")])]
        for step in start + steps:
            if not any(applies(theirs, *step) for applies in UNCOMPARED):
                expected = result_of(perform, tf.io.gfile, theirs, *step)
                assert result_of(perform, gfile, ours, *step) == expected, step
                assert tree(ours) == tree(theirs), step


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in found]

    assert parameters(gfile) == parameters(tf.io.gfile)


def test_gfile_has_every_member():
    members = {name for name in dir(tf.io.gfile.GFile) if not name.startswith("_")}
    assert members <= set(dir(gfile.GFile("unopened")))


@pytest.mark.parametrize(
    "pattern", ["*", "d/*/", "./d/?", "d/", "", "*/f", "f", ["f", "d/*"], "f["]
)
def test_relative_globs(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    os.mkdir("d")
    for name in "f", "d/f":
        Path(name).touch()
    assert sorted(gfile.glob(pattern)) == sorted(tf.io.gfile.glob(pattern))


@pytest.mark.parametrize("pattern", ["*", "*/*", "*/a", "*/*/a", "shut/*", "shut/d/*"])
def test_glob_passes_unreadable_folders(pattern):
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as root:
        for folder in "open", "shut", "open/d", "shut/d":
            Path(root, folder).mkdir(0o755)
            Path(root, folder, "a").touch()
        assert gfile.glob(f"{root}/*/*/*") and tf.io.gfile.glob(f"{root}/*")
        os.chmod(root, 0o755)
        os.chmod(f"{root}/shut", 0)
        os.seteuid(user or 65534)
        try:
            ours, theirs = (module.glob(f"{root}/{pattern}") for module in (gfile, tf.io.gfile))
            with pytest.raises(fsio.PermissionDeniedError):
                fsio.glob(f"{root}/*/*/*")
        finally:
            os.seteuid(user)
            os.chmod(f"{root}/shut", 0o755)
        assert sorted(ours) == sorted(theirs)


@pytest.mark.parametrize("parts", [("a", "b"), ("gs://b", "x/", "y"), ("a", "/b"), ("gs://b/", "")])
def test_join(parts):
    assert gfile.join(*parts) == tf.io.gfile.join(*parts)
