"""Where output goes: colour, width, JSON and the progress bar."""

import contextlib
import io
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TextIO

Style = Literal["", "bold", "dim", "red", "green", "yellow", "blue", "cyan"]

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "cyan": 36}
_IN_ASCII = str.maketrans("│├└─…×·→✓✗▁▂▃▄▅▆▇█▏▎▍▌▋▊▉", "||`-~x->+x_.:-=+*#||||###")  # noqa: RUF001
_PATIENCE_SECONDS = 0.3


def prepare() -> None:
    """Lets any text be printed, whatever the encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def width() -> int | None:
    """Returns the terminal's columns, or None for a pipe or a file, where nothing is ever cut."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def has_colour(stream: TextIO | None = None) -> bool:
    """Whether stdout, or `stream`, is a terminal whose user has not turned colour off."""
    wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return wanted and (stream or sys.stdout).isatty()


def coloured(text: str, style: Style) -> str:
    """Wraps text, which must already be printable, in a style's escapes."""
    return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if style and text else text


def paint(text: str, style: Style) -> str:
    """Styles text for stdout, if that has colour."""
    return coloured(text, style) if has_colour() else text


def write(lines: Iterable[str]) -> None:
    """Prints lines. Text from files must have been through `printable`."""
    text = "\n".join([*lines, ""])
    is_unicode = (sys.stdout.encoding or "utf-8").lower().startswith("utf")
    sys.stdout.write(text if is_unicode else text.translate(_IN_ASCII))


def spaced(paragraphs: Iterable[list[str]]) -> list[str]:
    """Joins paragraphs, with a blank line between those that are not empty."""
    return [line for paragraph in paragraphs if paragraph for line in ["", *paragraph]][1:]


def complain(message: str) -> None:
    """Prints an error on stderr, after whatever stdout holds."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    print(coloured("fsio:", "red" if has_colour(sys.stderr) else ""), message, file=sys.stderr)


def write_json(value: object) -> None:
    """Prints ASCII JSON, with "NaN", "Infinity" and "-Infinity" as strings."""
    indent = 2 if sys.stdout.isatty() else None
    try:
        print(json.dumps(value, allow_nan=False, indent=indent))
    except ValueError:
        print(json.dumps(_spelled(value), indent=indent))


def _spelled(value: object) -> object:
    if isinstance(value, dict):
        return {key: _spelled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_spelled, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None] | None]:
    """Gives a callback for the library, which draws a bar once the work proves long."""
    if not (sys.stdout.isatty() and sys.stderr.isatty()):
        yield None
        return
    due = time.monotonic() + _PATIENCE_SECONDS
    update: Callable[[int, int], None] | None = None

    def advance(done: int, total: int) -> None:
        nonlocal update
        if update is None and done < total and time.monotonic() > due:
            update = shown.enter_context(_bar(label, done, total))
        if update is not None:
            update(done, total)

    with contextlib.ExitStack() as shown:
        yield advance


@contextlib.contextmanager
def _bar(label: str, done: int, total: int) -> Iterator[Callable[[int, int], None]]:
    from rich import console, progress

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(compact=True),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda done, total: bar.update(task, completed=done, total=total)
