"""Reads a command line with typer."""

from collections.abc import Callable, Mapping
from typing import Annotated

import typer

import fsio
from fsio.cli import failures

_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def run(commands: Mapping[str, Callable[..., int | None]], arguments: list[str]) -> int:
    """Calls the command that the arguments name, and returns its exit status."""
    app = typer.Typer(rich_markup_mode=None, context_settings=_SETTINGS)
    app.callback()(_root)
    for name, command in commands.items():
        settings = {"ignore_unknown_options": name == "show"}  # A slice may start with a minus.
        app.command(name, context_settings=settings)(failures.guarded(command))
    parser = typer.main.get_command(app)

    def call(is_page: Callable[[str], bool]) -> int:
        """Typer has no option whose value may be left out."""
        following = zip(arguments, [*arguments[1:], "--"], strict=False)
        given = ["--html=-" if a == "--html" and not is_page(b) else a for a, b in following]
        return parser.main(given or ["--help"], "fsio", standalone_mode=False) or failures.FINE

    try:
        return call(lambda word: word == "-" or not word.startswith("-"))
    except typer.BadParameter:  # In `inspect --html run`, the option has taken the argument.
        if "--html" not in arguments:
            raise
        return call(lambda word: word == "-" or word.lower().endswith((".html", ".htm")))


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
