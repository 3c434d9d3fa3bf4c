"""The command as a real process, in pipes and on a terminal."""

import contextlib
import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from rich.cells import cell_len

import fsio
from fsio import checkpoint

COMMAND = [sys.executable, "-m", "fsio"]
HOSTILE = "[red]a\x1b]0;title\x07\x1b[2J\x9b\r\n\u202e"
STYLE = re.compile(r"\x1b\[\d+m")


def start_on_terminal(command, columns, **variables):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))
    kept = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "NO_COLOR")}
    environment = kept | {"TERM": "xterm"} | variables
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    return process, os.fdopen(ours, "rb", buffering=0)


def rest_of(screen):
    seen = b""
    with screen, contextlib.suppress(OSError):  # Linux ends a terminal with an error.
        while piece := screen.read(65536):
            seen += piece
    return seen.decode(errors="replace")


def on_terminal(*arguments, columns=80, **variables):
    process, screen = start_on_terminal([*COMMAND, *map(str, arguments)], columns, **variables)
    with process:
        return rest_of(screen)


@pytest.fixture
def as_terminal(monkeypatch):
    """Makes this process take its captured output for a terminal of some width."""

    def pretend(columns):
        monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: True)
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.delenv("NO_COLOR", raising=False)

    return pretend


def test_colour_is_for_terminals_that_want_it(tmp_path, model):
    assert STYLE.search(on_terminal("inspect", tmp_path / model))
    assert "\x1b" not in on_terminal("inspect", tmp_path / model, NO_COLOR="1")


@pytest.mark.parametrize("columns", [40, 80, 160])
def test_a_terminal_is_not_overrun_and_a_pipe_cuts_no_name(fsio_, as_terminal, columns):
    names = ["long_" * 60, "重み" * 40]
    checkpoint.save("a", dict.fromkeys(names, np.arange(600.0)))
    checkpoint.save("b", dict.fromkeys(names, np.ones(600)))
    commands = [(["inspect", "a"], 0), (["diff", "a", "b"], 1), (["convert", "a", "c", "-n"], 0)]
    commands += [(["inspect", "a", "--stats"], 0)] if columns >= 80 else []
    for arguments, status in commands:
        assert all(name in fsio_(*arguments, status=status).out for name in names)
    as_terminal(columns)
    for arguments, status in commands:
        lines = STYLE.sub("", fsio_(*arguments, status=status).out).splitlines()
        assert max(map(cell_len, lines)) <= columns


@pytest.mark.parametrize("is_terminal", [False, True])
def test_text_from_a_file_stays_text(fsio_, as_terminal, is_terminal):
    tree = {HOSTILE: np.array([np.nan]), "text": HOSTILE}
    checkpoint.save(f"{HOSTILE}.npz", tree, metadata={HOSTILE: HOSTILE})
    checkpoint.save("other", {})
    Path("rules.toml").write_text("[[rules]]\npattern = 'text'\nsafe_path = true\n")
    Path("notes").write_text(HOSTILE)
    file = f"{HOSTILE}.npz"
    commands = [
        (["inspect", file, "--stats"], 0),
        (["inspect", "."], 0),
        (["show", file, "text"], 0),
        (["show", file, HOSTILE], 0),
        (["show", file, HOSTILE[:-1]], 2),
        (["verify", file, "--policy", "rules.toml"], 1),
        (["diff", file, "other"], 1),
        (["convert", file, "new", "-n"], 0),
        (["ls"], 0),
        (["stat", file], 0),
        ([HOSTILE], 2),
    ]
    if is_terminal:
        as_terminal(200)
        commands.append((["cat", "notes"], 0))
    for arguments, status in commands:
        result = fsio_(*arguments, status=status)
        shown = STYLE.sub("", result.out + result.err)
        assert shown.replace("\n", "").isprintable() and r"[red]a\x1b" in shown, arguments


SLOW_VERIFY = """
import sys, time
from fsio import checkpoint, cli
from fsio.checkpoint.tools.verification import Series

def verify(self, uri, progress, *_):
    for done in range(1, {turns}):
        time.sleep(0.05)
        if progress:
            progress(done << 20, 1 << 30)
    return checkpoint.Report("x", [])

Series.verify = verify
sys.exit(cli.main(["verify", "x"]))
"""


def test_long_work_has_a_bar_and_ctrl_c_ends_it_quietly():
    process, screen = start_on_terminal([sys.executable, "-c", SLOW_VERIFY.format(turns=600)], 80)
    seen = ""
    while not re.search(r"Verifying.*GiB.*B/s.*\d:\d\d", seen):
        seen += screen.read(65536).decode(errors="replace")
    process.send_signal(signal.SIGINT)
    seen += rest_of(screen)
    assert process.wait() == 130
    assert "Traceback" not in seen and seen.rfind("\x1b[?25h") > seen.rfind("\x1b[?25l")


def test_a_pipe_gets_no_bar():
    done = subprocess.run([sys.executable, "-c", SLOW_VERIFY.format(turns=10)], capture_output=True)
    assert (done.stdout.count(b"\n"), done.stderr) == (1, b"")


def test_a_closed_pipe_ends_it_quietly(tmp_path):
    checkpoint.save(tmp_path / "model", {f"tensor{n}": n for n in range(5000)})
    command = [*COMMAND, "inspect", "--flat", tmp_path / "model"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode in (0, 141)


def test_a_listing_imports_nothing_slow_and_prints_in_any_encoding(tmp_path):
    half = np.ones(2, ml_dtypes.bfloat16)
    checkpoint.save(tmp_path / "model", {"é": {"a": half, "b": half}})
    command = [sys.executable, "-X", "importtime", "-m", "fsio", "inspect", tmp_path / "model"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
    assert "`- b  bfloat16" in done.stdout and r"\xe9" in done.stdout
    assert not re.search(r"\| +(ml_dtypes|rich|h5py|fsspec|pydantic|fsio\.runtime)\b", done.stderr)


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_a_plain_listing_imports_only_what_its_format_needs(tmp_path, name):
    checkpoint.save(tmp_path / name, {"weight": np.ones(2), "epoch": 3})
    command = [sys.executable, "-X", "importtime", "-m", "fsio", "inspect", tmp_path / name]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "weight" in done.stdout
    assert not re.search(r"\| +(typer|google|fsio\.checkpoint\.manager)\b", done.stderr)


def test_version_help_and_misuse(fsio_):
    assert fsio_("--version").out == f"fsio {fsio.__version__}\n"
    assert "conformance" in fsio_().out and "--atol" in fsio_("diff", "-h").out
    for arguments in ["inspekt"], ["diff", "a"], ["ls", "--colour"], ["inspect", "a", "-d", "0"]:
        assert fsio_(*arguments, status=2).err.count("\n") == 2


@pytest.mark.parametrize(
    ("words", "offer"), [("fsio insp", "inspect"), ("fsio diff --at", "--atol")]
)
def test_the_shell_completes_commands_and_options(words, offer):
    asked = {"_FSIO_COMPLETE": "complete_bash", "COMP_WORDS": words}
    environment = os.environ | asked | {"COMP_CWORD": str(words.count(" "))}
    assert subprocess.check_output(COMMAND, env=environment, text=True).split() == [offer]


def test_conformance_reports_on_a_scheme():
    done = subprocess.run(
        [*COMMAND, "conformance", "unknown://x", "-x", "--json"], capture_output=True
    )
    assert done.returncode in (1, 2) and b'"ok": false' in done.stdout
