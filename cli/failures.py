"""Exit statuses, and errors as a line or two on stderr."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, ParamSpec

from fsio.cli import terminal
from fsio.errors import DataLossError, Error, printable, redacted

if TYPE_CHECKING:
    from fsio.checkpoint import Policy

P = ParamSpec("P")

FINE = 0
FINDING = 1
CANNOT = 2
INTERRUPTED = 130
PIPE_CLOSED = 141

# The library's advice names its own arguments.
_AS_FLAGS = {
    r"overwrite=True": "--overwrite",
    r"\b(select|exclude|last|format|signature|checkpoint|tags)= ?": r"--\1 ",
    r"Policy\.(\w+) = ([\d,.]+); raise it": r"\1 = \2; raise it in a --policy file",
    r"use fsio\.runtime": "try `fsio inspect` or `fsio run`",
    r"call fsio\.configure\('\w+', anon=True\)": "use `fsio --anonymous`",
    r"\bmax_shard_size\b": "--max-shard-size",
}


class FindingError(Exception):
    """Damage or a broken rule, met while reading a checkpoint that did open."""


def guarded(command: Callable[P, int | None]) -> Callable[P, int]:
    """Reports a command's errors before typer can take them for its own."""

    @functools.wraps(command)
    def run(*arguments: P.args, **options: P.kwargs) -> int:
        try:
            status = command(*arguments, **options)
            sys.stdout.flush()
        except Exception as error:
            return report(error)
        return status or FINE

    return run


@contextlib.contextmanager
def damage_as_finding(opened: Iterable[str] = (), policy: "Policy | None" = None) -> Iterator[None]:
    """Makes damage and broken rules findings, unless what the block `opened` cannot be opened."""
    from fsio import checkpoint

    try:
        yield
    except (DataLossError, checkpoint.RuleError) as error:
        for uri in opened:
            checkpoint.open(uri, policy).close()
        raise FindingError(str(error)) from error


def report(error: BaseException, command: str = "fsio") -> int:
    """Tells the user, and returns the exit status. FSIO_DEBUG=1 asks for the traceback instead."""
    if os.environ.get("FSIO_DEBUG"):
        raise error
    if isinstance(error, KeyboardInterrupt):
        return INTERRUPTED
    if isinstance(error, BrokenPipeError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        return PIPE_CLOSED
    terminal.complain(describe(error, command))
    return FINDING if isinstance(error, FindingError) else CANNOT


def describe(error: BaseException, command: str = "fsio") -> str:
    """Returns an error's message, safe to print and in the command line's terms."""
    if isinstance(error, Error | FindingError):
        text = str(error)
        for pattern, flag in _AS_FLAGS.items():
            text = re.sub(pattern, flag, text)
        return text
    if usage := getattr(error, "format_message", None):  # Typer's releases differ in its class.
        return f"{printable(usage())}\nSee `{command} --help`."
    if isinstance(error, OSError | MemoryError):
        return printable(redacted(str(error))) or "out of memory"
    return f"a bug in fsio: {printable(redacted(repr(error)))}\nFSIO_DEBUG=1 shows where."
