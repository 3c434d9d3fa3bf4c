"""The list of commands, and the entry point."""

import gc
import importlib
import logging
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated

import typer

import fsio
from fsio.cli import failures, terminal

# Each command's module. Only the one that is run is imported.
_COMMANDS = {
    "inspect": "inspecting",
    "show": "showing",
    "verify": "verifying",
    "diff": "diffing",
    "convert": "converting",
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
_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command line, by default the process's own, and returns its exit status."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    terminal.prepare()
    logging.basicConfig(format="fsio: %(message)s")
    needed = [name for name in _COMMANDS if [name] == given[:1]]
    try:
        if arguments is None and needed:
            _start_quickly(needed[0])
        if needed == ["inspect"] and len(given) == 2 and not given[1].startswith("-"):
            # There is nothing to parse, and building a parser would add a third to the time.
            return _command("inspect")(given[1])
        app = _build(needed or ([] if given == ["--version"] else _COMMANDS))
        command = typer.main.get_command(app)
        return command.main(given or ["--help"], "fsio", standalone_mode=False) or failures.FINE
    except (Exception, KeyboardInterrupt) as error:
        return failures.report(error, " ".join(["fsio", *needed]))


def _start_quickly(name: str) -> None:
    """Imports a command, with settings that suit a short process that is all ours."""
    if name != "run":  # No other multiplies matrices, and BLAS's idle threads spin as they start.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    _command(name)
    gc.freeze()  # Modules are never garbage, so no collection need look at them, even on exit.
    gc.enable()


def _build(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(rich_markup_mode=None, context_settings=_SETTINGS)
    app.callback()(_root)
    for name in names:
        settings = {"ignore_unknown_options": name == "show"}  # A slice may start with a minus.
        app.command(name, context_settings=settings)(_command(name))
    return app


def _command(name: str) -> Callable[..., int]:
    module = importlib.import_module(f"fsio.cli.{_COMMANDS[name]}")
    return failures.guarded(getattr(module, name))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fsio {fsio.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    anonymous: Annotated[
        bool, typer.Option("--anonymous", help="Use S3 and GCS without credentials.")
    ] = False,
) -> None:
    """Look at, check, compare and convert checkpoints, on disk or in a bucket.

    Exit status: 0 if all is well, 1 for a finding, 2 if the command could not be carried out.
    """
    for scheme in ("s3", "gs") if anonymous else ():
        fsio.configure(scheme, anon=True)
