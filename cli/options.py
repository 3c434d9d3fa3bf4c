"""The arguments and options that several commands share."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

import fsio
from fsio import uris
from fsio.cli import terminal
from fsio.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    printable,
    redacted,
)

if TYPE_CHECKING:
    from fsio.checkpoint import Policy

Json = Annotated[bool, typer.Option("--json", help="Print JSON only.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace what is already there.")]
Select = Annotated[
    list[str] | None,
    typer.Option(
        "--select",
        "-s",
        metavar="GLOB",
        help="Only these names, or what is under them. Repeatable.",
    ),
]
Exclude = Annotated[
    list[str] | None,
    typer.Option("--exclude", "-x", metavar="GLOB", help="All but these, likewise. Repeatable."),
]
Rename = Annotated[
    list[str] | None, typer.Option(metavar="REGEX=NEW", help="Rename, as re.sub does. Repeatable.")
]
Metadata = Annotated[
    list[str] | None,
    typer.Option("--metadata", metavar="KEY=TEXT", help="Add to the metadata. Repeatable."),
]
Format = Annotated[
    str | None,
    typer.Option("--format", metavar="NAME", help="Overrules the suffix: tf-object, for one."),
]
MaxShardSize = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Shard safetensors, at 5GB for example.")
]
Html = Annotated[
    str | None,
    typer.Option("--html", metavar="[PAGE]", help="Write a report to this URI, or to stdout."),
]
Tags = Annotated[
    str | None, typer.Option("--tags", metavar="A,B", help="Which of a SavedModel's graphs.")
]
PolicyFile = Annotated[
    str | None, typer.Option("--policy", metavar="TOML", help="A file of limits and value rules.")
]

_RENAME = re.compile(r"(.+)(?<!\(\?)(?<!\(\?<)(?<!\(\?P)(?<!\\)=(.*)", re.DOTALL)
_SIZE = re.compile(r"([0-9]+\.?[0-9]*) ?(?:([KMGT])(I?))?B?")


def policy(uri: str | None) -> "Policy | None":
    """Reads the file that `--policy` names."""
    from fsio.checkpoint import Policy

    return None if uri is None else Policy.from_toml(uri)


def latest(uri: str) -> str:
    """Lets another tool's run stand for its newest step, as one of ours does."""
    if fsio.isdir(uri):
        from fsio.checkpoint import list_steps
        from fsio.checkpoint.formats.locate import locate
        from fsio.checkpoint.transfer.files import FileSet

        try:
            with FileSet() as files:
                locate(uris.expanded(uri), files)
        except (FailedPreconditionError, InvalidArgumentError, NotFoundError):
            for step in [step for step in list_steps(uri) if not step.problem][-1:]:
                terminal.complain(f"taking the run's latest step, {printable(redacted(step.uri))}")
                return step.uri
    return uri


def split_tags(tags: str | None) -> list[str] | None:
    """Returns the tags that `--tags` gives."""
    return None if tags is None else [tag.strip() for tag in tags.split(",")]


def renames(texts: list[str] | None) -> list[tuple[str, str]]:
    """Splits each at the last "=" that is not escaped or part of a group such as "(?=...)"."""
    found = []
    for text in texts or ():
        if (match := _RENAME.fullmatch(text)) is None:
            raise InvalidArgumentError(
                f"--rename takes REGEX=NEW, such as '^model/=', not {text!r}"
            )
        found.append((match[1], match[2]))
    return found


def metadata(texts: list[str] | None) -> dict[str, str]:
    """Returns the pairs that `--metadata` gives."""
    for text in texts or ():
        if text.find("=") < 1:
            raise InvalidArgumentError(f"--metadata takes KEY=TEXT, such as by=me, not {text!r}")
    return dict(text.split("=", 1) for text in texts or ())


def size(text: str | None) -> int | None:
    """Returns the bytes in a size such as 500MB."""
    if text is None:
        return None
    match = _SIZE.fullmatch(text.upper())
    if match is None:
        raise InvalidArgumentError(f"{text!r} is not a size, such as 500MB or 2GiB")
    power = " KMGT".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
