"""What `convert` or `average` wrote, as text or JSON."""

from fsio.checkpoint import Conversion
from fsio.checkpoint.tools.rewriting import Converted
from fsio.cli import terminal
from fsio.cli.views import figures, layout, tensor_view
from fsio.cli.views.layout import Column
from fsio.errors import redacted

_MAX_FILES = 20


def lines(done: Conversion, dry_run: bool, origin: str = "") -> list[str]:
    """Returns a summary, after every tensor if nothing was written."""
    files = {"copied": done.copied, "left behind": done.left_behind}
    listed = {
        label: ", ".join(figures.first(list(names), _MAX_FILES)) for label, names in files.items()
    }
    summary = [_summary(done, dry_run, origin), *layout.labelled({**listed})]
    return terminal.spaced([_plan(done) if dry_run else [], summary])


def as_json(done: Conversion, dry_run: bool) -> dict[str, object]:
    """Returns every tensor and file."""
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
        "copied": done.copied,
        "left_behind": done.left_behind,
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


def _summary(done: Conversion, dry_run: bool, origin: str) -> str:
    tensors = done.tensors
    counts = {
        "renamed": sum(name != tensor.old_name for name, tensor in tensors.items()),
        "cast": sum(tensor.old.type is not tensor.new.type for tensor in tensors.values()),
        "left out": len(done.left_out),
    }
    return layout.heading(
        f"{'Would write' if dry_run else 'Wrote'} {redacted(done.target)}",
        done.format,
        origin,
        figures.counted(len(tensors), "tensor"),
        figures.size(sum(tensor.new.nbytes for tensor in tensors.values())),
        *(f"{count:,} {label}" for label, count in counts.items() if count),
    )
