"""Where gfile keeps data that TensorFlow loses, and how it behaves away from the local disk."""

import subprocess
import sys

import pytest

import fsio
from fsio import gfile


@pytest.fixture
def old(memory_uri):
    fsio.write_bytes(f"{memory_uri}/file", b"old")
    return f"{memory_uri}/file"


def test_each_flush_shows(any_uri):
    uri = f"{any_uri}/log"
    fsio.write_bytes(uri, b"old")
    with gfile.GFile(uri, "w") as file:
        for count in 1, 2:
            file.write("é")
            file.flush()
            assert (gfile.GFile(uri).read(), file.tell()) == ("é" * count, 2 * count)
        file.write("!")
    assert gfile.GFile(uri).read() == "éé!"


def test_an_exception_keeps_the_old_content(old):
    with pytest.raises(ZeroDivisionError), gfile.GFile(old, "w") as file:
        file.write("new")
        raise ZeroDivisionError
    assert fsio.read_bytes(old) == b"old"


def test_copying_onto_itself_keeps_the_content(old):
    gfile.copy(old, old, overwrite=True)
    assert fsio.read_bytes(old) == b"old"


def test_a_write_after_close_appends(old):
    with gfile.GFile(old, "w") as file:
        file.write("a")
    file.write("b")
    file.close()
    assert fsio.read_bytes(old) == b"ab"


def test_mode_r_plus_never_truncates(old):
    with gfile.GFile(old, "r+") as file, pytest.raises(fsio.UnimplementedError):
        file.write("x")
    assert fsio.read_bytes(old) == b"old"


def test_a_dropped_file_is_published(old):
    gfile.GFile(old, "w").write("new")
    assert fsio.read_bytes(old) == b"new"


@pytest.mark.parametrize(("ending", "content"), [("pass", "new"), ("1 / 0", "old")])
def test_a_file_open_at_exit_is_published_unless_the_program_crashed(tmp_path, ending, content):
    (tmp_path / "f").write_text("old")
    program = f"from fsio import gfile; f = gfile.GFile('f', 'w'); f.write('new'); {ending}"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (tmp_path / "f").read_text() == content
