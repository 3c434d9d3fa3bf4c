"""The list of commands, and the entry point."""

import gc
import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from fsio.cli import failures, terminal

# Each command's module. Only the one that is run is imported.
_COMMANDS = {
    "inspect": "inspect_options",
    "show": "showing",
    "verify": "verifying",
    "diff": "diffing",
    "convert": "converting",
    "average": "averaging",
    "run": "running",
    "ls": "browsing",
    "cat": "browsing",
    "stat": "browsing",
    "cp": "moving",
    "mv": "moving",
    "rm": "moving",
    "schemes": "schemes",
    "conformance": "schemes",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command line, by default the process's own, and returns its exit status."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    terminal.prepare()
    logging.basicConfig(format="fsio: %(message)s")
    needed = [name for name in _COMMANDS if [name] == given[:1]]
    try:
        with _starting_quickly(needed[0]) if arguments is None and needed else nullcontext():
            job = _prepared(given, needed)
        return job()
    except (Exception, KeyboardInterrupt) as error:
        return failures.report(error, " ".join(["fsio", *needed]))


def _prepared(given: list[str], needed: list[str]) -> Callable[[], int]:
    """Imports what the command line needs, and returns the call that carries it out."""
    if needed == ["inspect"] and len(given) == 2 and not given[1].startswith("-"):
        # There is nothing to parse, and typer would add a third to the time.
        from fsio.cli import inspecting

        return partial(failures.guarded(inspecting.inspect), given[1])
    from fsio.cli import parsing

    names = needed or ([] if given == ["--version"] else _COMMANDS)
    modules = {name: importlib.import_module(f"fsio.cli.{_COMMANDS[name]}") for name in names}
    return partial(parsing.run, {name: getattr(m, name) for name, m in modules.items()}, given)


@contextmanager
def _starting_quickly(name: str) -> Iterator[None]:
    """Surrounds a command's imports with settings that suit a short process that is all ours."""
    if name != "run":  # No other multiplies matrices, and BLAS's idle threads spin as they start.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    bytes(
        10 << 20
    )  # Once it has freed this much, glibc keeps and reuses the blocks that stream by.
    gc.disable()
    yield
    gc.freeze()  # Modules are never garbage, so no collection need look at them, even on exit.
    gc.enable()
