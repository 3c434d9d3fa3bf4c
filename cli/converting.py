"""`fsio convert`."""

import re
from typing import Annotated

import typer

from fsio import checkpoint
from fsio.checkpoint import Conversion
from fsio.checkpoint.tools.rewriting import Converted
from fsio.cli import failures, options, terminal
from fsio.cli.views import figures, layout, tensor_view
from fsio.cli.views.layout import Column
from fsio.errors import InvalidArgumentError, redacted

_RENAME = re.compile(r"(.+)(?<!\(\?)(?<!\(\?<)(?<!\(\?P)(?<!\\)=(.*)", re.DOTALL)
_SIZE = re.compile(r"([0-9]+\.?[0-9]*) ?(?:([KMGT])(I?))?B?")


def convert(
    src: Annotated[str, typer.Argument(metavar="SRC", help="A checkpoint.")],
    dst: Annotated[
        str, typer.Argument(metavar="DST", help="A .safetensors, .h5 or .npz file, or a prefix.")
    ],
    select: options.Select = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="REGEX=NEW", help="Rename, as re.sub does. Repeatable."),
    ] = None,
    cast: Annotated[
        list[str] | None,
        typer.Option(metavar="[GLOB=]DTYPE", help="Cast the arrays of that family. Repeatable."),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option("--format", metavar="NAME", help="Overrules the suffix: tf-object, for one."),
    ] = None,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Shard safetensors, at 5GB for example.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", "-n", help="List what would be written.")
    ] = False,
    overwrite: options.Overwrite = False,
    policy: options.PolicyFile = None,
    json: options.Json = False,
) -> None:
    """Write a checkpoint in another format, or with other names or dtypes."""
    rules = options.policy(policy)
    with failures.damage_as_finding([src], rules), terminal.progress("Converting") as progress:
        done = checkpoint.convert(
            src,
            dst,
            select=select or None,
            rename=[_parse_rename(text) for text in rename or ()],
            cast=dict(map(_parse_cast, cast)) if cast else None,
            format=format,
            max_shard_size=None if max_shard_size is None else _parse_size(max_shard_size),
            overwrite=overwrite,
            dry_run=dry_run,
            policy=rules,
            progress=progress,
        )
    if json:
        terminal.write_json(_as_json(done, dry_run))
    else:
        terminal.write(terminal.spaced([_plan(done) if dry_run else [], _summary(done, dry_run)]))


def _parse_rename(text: str) -> tuple[str, str]:
    """Splits at the last "=" that is not escaped or part of a group such as "(?=...)"."""
    match = _RENAME.fullmatch(text)
    if match is None:
        raise InvalidArgumentError(f"--rename takes REGEX=NEW, such as '^model/=', not {text!r}")
    return match[1], match[2]


def _parse_cast(text: str) -> tuple[str, str]:
    pattern, _, dtype = text.rpartition("=")
    return pattern or "*", dtype


def _parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text.upper())
    if match is None:
        raise InvalidArgumentError(f"{text!r} is not a size, such as 500MB or 2GiB")
    power = " KMGT".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def _as_json(done: Conversion, dry_run: bool) -> dict[str, object]:
    return {
        "source": redacted(done.source),
        "target": redacted(done.target),
        "format": done.format,
        "dry_run": dry_run,
        "tensors": [
            tensor_view.tensor_json(name, tensor.new)
            | {"old_name": tensor.old_name, "old_dtype": tensor.old.type.name}
            for name, tensor in done.tensors.items()
        ],
        "left_out": done.left_out,
    }


def _plan(done: Conversion) -> list[str]:
    columns = [
        Column("name", elastic=True),
        Column("new name", "green", elastic=True),
        Column("dtype", "cyan"),
        Column("shape", spare=1),
        Column("size", right=True, spare=2),
    ]
    return layout.table(columns, [_row(*item) for item in done.tensors.items()])


def _row(name: str, tensor: Converted) -> tuple[str, ...]:
    return (
        tensor.old_name,
        "" if name == tensor.old_name else name,
        " → ".join(dict.fromkeys([tensor.old.type.name, tensor.new.type.name])),
        figures.shape(tensor.new.shape),
        figures.size(tensor.new.nbytes),
    )


def _summary(done: Conversion, dry_run: bool) -> list[str]:
    tensors = done.tensors
    counts = {
        "renamed": sum(name != tensor.old_name for name, tensor in tensors.items()),
        "cast": sum(tensor.old.type is not tensor.new.type for tensor in tensors.values()),
        "left out": len(done.left_out),
    }
    heading = layout.heading(
        f"{'Would write' if dry_run else 'Wrote'} {redacted(done.target)}",
        done.format,
        figures.counted(len(tensors), "tensor"),
        figures.size(sum(tensor.new.nbytes for tensor in tensors.values())),
        *(f"{count:,} {label}" for label, count in counts.items() if count),
    )
    return [heading]
