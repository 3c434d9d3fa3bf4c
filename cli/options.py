"""The arguments and options that several commands share."""

from typing import TYPE_CHECKING, Annotated

import typer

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
Tags = Annotated[
    str | None, typer.Option("--tags", metavar="A,B", help="Which of a SavedModel's graphs.")
]
PolicyFile = Annotated[
    str | None, typer.Option("--policy", metavar="TOML", help="A file of limits and value rules.")
]


def policy(uri: str | None) -> "Policy | None":
    """Reads the file that `--policy` names."""
    from fsio.checkpoint import Policy

    return None if uri is None else Policy.from_toml(uri)


def split_tags(tags: str | None) -> list[str] | None:
    """Returns the tags that `--tags` gives."""
    return None if tags is None else [tag.strip() for tag in tags.split(",")]
