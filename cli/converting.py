"""`fsio convert`."""

from typing import Annotated

import typer

import fsio
from fsio import checkpoint
from fsio.cli import failures, options, terminal
from fsio.cli.views import conversion_view


def convert(
    src: Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint, or a model's folder.")],
    dst: Annotated[
        str,
        typer.Argument(
            metavar="DST", help="A .safetensors, .pt, .h5 or .npz file, a prefix, or FOLDER/."
        ),
    ],
    select: options.Select = None,
    exclude: options.Exclude = None,
    rename: options.Rename = None,
    cast: Annotated[
        list[str] | None,
        typer.Option(metavar="[GLOB=]DTYPE", help="Cast the arrays of that family. Repeatable."),
    ] = None,
    metadata: options.Metadata = None,
    format: options.Format = None,
    max_shard_size: options.MaxShardSize = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="List what would be written.")
    ] = False,
    overwrite: options.Overwrite = False,
    policy: options.PolicyFile = None,
    json: options.Json = False,
) -> None:
    """Write a checkpoint in another format, or with other names or dtypes."""
    rules = options.policy(policy)
    if not (dst.endswith("/") or fsio.isdir(dst)):  # A folder of models may hold steps too.
        src = options.latest(src)
    with failures.damage_as_finding([src], rules), terminal.progress("Converting") as progress:
        done = checkpoint.convert(
            src,
            dst,
            select=select or None,
            exclude=exclude,
            rename=options.renames(rename),
            cast=dict(map(_parse_cast, cast)) if cast else None,
            metadata=options.metadata(metadata),
            format=format,
            max_shard_size=options.size(max_shard_size),
            overwrite=overwrite,
            dry_run=dry_run,
            policy=rules,
            progress=progress,
        )
    if json:
        terminal.write_json(conversion_view.as_json(done, dry_run))
    else:
        terminal.write(conversion_view.lines(done, dry_run))


def _parse_cast(text: str) -> tuple[str, str]:
    pattern, _, dtype = text.rpartition("=")
    return pattern or "*", dtype
