"""A folder's checkpoints as text or JSON."""

from fsio import uris
from fsio.checkpoint.manager.listing import Described
from fsio.cli.terminal import Style
from fsio.cli.views import figures, layout
from fsio.cli.views.layout import Column
from fsio.errors import redacted


def paragraphs(folder: str, found: list[Described]) -> list[list[str]]:
    """Returns a heading, a row for each checkpoint, and what is wrong with any."""
    metrics = list(dict.fromkeys(name for item in found for name in item.metrics))
    columns = [
        Column("checkpoint", elastic=True),
        Column("step", right=True, spare=2),
        Column("saved", spare=1),
        Column("size", right=True),
        *(Column(name, right=True, spare=0 if i < 2 else i + 1) for i, name in enumerate(metrics)),
        Column(),
    ]
    rows = [
        (
            item.uri.removeprefix(uris.join(folder, "")),
            figures.number(item.step),
            figures.moment(item.time),
            "" if item.problem else figures.size(item.size),
            *(figures.number(item.metrics.get(name), 5) for name in metrics),
            ", ".join(["latest"] * item.latest + ["unreadable"] * bool(item.problem)),
        )
        for item in found
    ]
    styles: list[Style] = ["red" if i.problem else "green" if i.latest else "" for i in found]
    total = figures.size(sum(item.size for item in found))
    heading = layout.heading(redacted(folder), figures.counted(len(found), "checkpoint"), total)
    problems = [line for item in found if item.problem for line in layout.wrapped(item.problem)]
    return [[heading, *layout.table(columns, rows, styles)], problems]


def as_json(found: list[Described]) -> list[dict[str, object]]:
    """Returns an object for each checkpoint."""
    return [item._asdict() | {"uri": redacted(item.uri)} for item in found]
