"""Where gfile keeps data that TensorFlow loses, and how it behaves away from the local disk."""

import io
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


PRELUDE = """
import asyncio, concurrent.futures, gc, json, os, signal, sys, threading, time
from fsio import gfile

def begin():
    file = gfile.GFile("f", "w")
    file.write("new")
    return file

def work(ending=lambda: None):
    file = begin()
    ending()

def crash():
    raise RuntimeError

def caught(function, *arguments):
    try:
        function(*arguments)
    except BaseException:
        pass

def in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    thread.join()

async def task(ending=lambda: None):
    file = begin()
    await asyncio.sleep(0)
    ending()

def generator(ending=lambda: None):
    file = begin()
    yield
    ending()

def spoil(file):
    file.write("half")
    crash()

def retry():
    file = begin()
    try:
        crash()
    except RuntimeError as error:
        kept = error

started = threading.Event()

def linger():
    file = begin()
    started.set()
    time.sleep(60)

def suspended():
    with gfile.GFile("f", "w") as file:
        file.write("new")
        yield

def now():
    os._exit(0)
"""
FINISHED = [
    "work(); now()",
    "in_thread(work); now()",
    "asyncio.run(task()); now()",
    "list(generator()); now()",
    "concurrent.futures.ThreadPoolExecutor().submit(work).result(); now()",
    "files = [begin()]; caught(crash); files.clear(); now()",
    "work(lambda: in_thread(crash)); now()",
    "work(lambda: caught(sys.exit, 1)); now()",
    "retry(); gc.collect(); now()",
    "gc.disable(); retry()",
    "try: crash()\nexcept RuntimeError: work(); now()",
    "file = begin(); in_thread(crash)",
    "file = begin(); sys.exit(0)",
    "file = begin(); exit()",
    "work(lambda: sys.exit())",
    "files = []; sys.exit(files.append(begin()))",
]
UNFINISHED = [
    "work(crash)",
    "caught(work, crash)",
    "in_thread(work, crash)",
    "concurrent.futures.ThreadPoolExecutor().submit(work, crash).exception()",
    "kept = concurrent.futures.ThreadPoolExecutor().submit(work, crash)",
    "caught(asyncio.run, task(crash)); gc.collect()",
    "caught(list, generator(crash))",
    "next(generator())",
    "for _ in generator(): break",
    "kept = suspended(); next(kept)",
    "caught(lambda: json.dump([1, crash], gfile.GFile('f', 'w')))",
    "file = begin(); in_thread(spoil, file)",
    "file = begin(); caught(spoil, file); del file",
    "signal.signal(2, signal.default_int_handler); work(lambda: signal.raise_signal(2))",
    "threading.Thread(target=linger, daemon=True).start(); started.wait()",
    "file = begin(); sys.exit(1)",
    "file = begin(); sys.exit('failed')",
    "file = gfile.GFile('f', 'w'); file.write('new'); raise SystemExit(1)",
    "work(lambda: sys.exit(1))",
]


@pytest.mark.parametrize("program", FINISHED + UNFINISHED)
def test_an_unclosed_file_is_published_if_its_writer_finished(tmp_path, program):
    (tmp_path / "f").write_text("old")
    command = [sys.executable, "-c", PRELUDE + program]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert (tmp_path / "f").read_text() == ("new" if program in FINISHED else "old"), errors
    assert program in FINISHED or "did not finish" in errors or "suspended" in program
    assert "Exception ignored" not in errors


def test_a_debugger_still_follows_the_writer(old):
    lines = []

    def trace(frame, event, _):
        if frame.f_code is write.__code__:
            lines.append(event)
        return trace

    def write():
        file = gfile.GFile(old, "w")
        file.write("new")
        file.write("er")

    previous = sys.gettrace()
    sys.settrace(trace)
    write()
    sys.settrace(previous)
    assert (lines, fsio.read_bytes(old)) == (["call", "line", "line", "line", "return"], b"newer")


@pytest.mark.parametrize("opener", [fsio.open, gfile.GFile])
@pytest.mark.parametrize("mode", ["w", "wb", "a", "ab"])
@pytest.mark.parametrize("status", [None, 0, False, 1, "failed", "", 0.0])
def test_only_a_successful_exit_inside_with_publishes(old, opener, mode, status):
    with pytest.raises(SystemExit), opener(old, mode) as file:
        file.write(b"new" if "b" in mode else "new")
        sys.exit(status)
    published = b"oldnew" if "a" in mode else b"new"
    assert fsio.read_bytes(old) == (published if repr(status) in "None 0 False" else b"old")


TEXT = "añ\u0a0a€\n\U0001f600\u010a\u0d0a\n\nend"
ENCODED = [
    *((name, TEXT) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "gb18030")),
    *((name, "日本\na語\n") for name in ("shift_jis", "iso2022_jp")),
    ("cp500", "añ\nb\x8e\n"),
]


@pytest.mark.parametrize(("encoding", "text"), ENCODED)
def test_text_is_read_by_whole_characters(old, encoding, text):
    fsio.write_bytes(old, text.encode(encoding))
    for size in range(1, 6):
        file = gfile.GFile(old, encoding=encoding)
        assert file.read(0) == ""
        assert "".join(iter(lambda: file.read(size), "")) == text  # noqa: B023
    assert gfile.GFile(old, encoding=encoding).readlines() == io.StringIO(text).readlines()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_text_resumes_at_a_told_position(old, encoding):
    with gfile.GFile(old, "w", encoding) as file:
        file.write(TEXT[:3])
        file.flush()
        file.write(TEXT[3:])
    assert fsio.read_bytes(old) == TEXT.encode(encoding)
    first, second = gfile.GFile(old, "r", encoding), gfile.GFile(old, "r", encoding)
    start = first.read(5)
    second.seek(first.tell())
    assert start + second.read() == TEXT
    second.seek(0)
    assert second.read() == TEXT


def test_a_file_that_ends_inside_a_character_raises(old):
    fsio.write_bytes(old, "a€".encode()[:-1])
    with pytest.raises(UnicodeDecodeError):
        gfile.GFile(old).read(2)


@pytest.mark.parametrize("opener", ["fsio.open(p, 'w')", "gfile.GFile(p, 'w')"])
def test_a_forked_childs_exit_publishes_nothing(tmp_path, opener):
    script = f"""
import os, sys, fsio
from fsio import gfile
fsio.write_bytes(p := sys.argv[1], b"old")
with {opener} as file:
    file.write("half")
    if not os.fork():
        sys.exit(0)
    os.wait()
    assert fsio.read_bytes(p) == b"old"
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "f"], check=True)
    assert (tmp_path / "f").read_text() == "half"
