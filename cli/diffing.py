"""`fsio diff`."""

from typing import Annotated

import typer

from fsio import checkpoint
from fsio.checkpoint import Change, Diff
from fsio.cli import failures, options, terminal
from fsio.cli.terminal import Style
from fsio.cli.views import figures, layout
from fsio.cli.views.layout import Column


def diff(
    a: Annotated[str, typer.Argument(metavar="A", help="A checkpoint.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Another, in any format.")],
    atol: Annotated[float, typer.Option(metavar="X", help="Absolute tolerance.")] = 0.0,
    rtol: Annotated[float, typer.Option(metavar="X", help="Tolerance relative to B.")] = 0.0,
    select: options.Select = None,
    policy: options.PolicyFile = None,
    json: options.Json = False,
) -> int:
    """Compare two checkpoints' tensors, worst first."""
    limits = options.policy(policy)
    with failures.damage_as_finding([a, b], limits), terminal.progress("Comparing") as progress:
        found = checkpoint.diff(
            a, b, atol=atol, rtol=rtol, select=select or None, policy=limits, progress=progress
        )
    if json:
        terminal.write_json(_as_json(found))
    else:
        terminal.write(
            terminal.spaced([_structure(found), _changes(found.changed), _verdict(found)])
        )
    return failures.FINE if found.equal else failures.FINDING


def _as_json(found: Diff) -> dict[str, object]:
    return {
        "equal": found.equal,
        "added": found.added,
        "removed": found.removed,
        "reshaped": [{"name": name, "a": a, "b": b} for name, (a, b) in found.reshaped.items()],
        "retyped": [{"name": name, "a": a, "b": b} for name, (a, b) in found.retyped.items()],
        "changed": [{"name": name, **c._asdict()} for name, c in found.changed.items()],
        "tolerated": [{"name": name, **c._asdict()} for name, c in found.tolerated.items()],
        "identical": len(found.identical),
    }


def _structure(found: Diff) -> list[str]:
    rows = [
        *(("removed", name, "") for name in found.removed),
        *(("added", name, "") for name in found.added),
        *(
            ("reshaped", name, " → ".join(map(figures.shape, shapes)))
            for name, shapes in found.reshaped.items()
        ),
        *(("retyped", name, " → ".join(types)) for name, types in found.retyped.items()),
    ]
    styles: dict[str, Style] = {"removed": "red", "added": "green"}
    columns = [Column(style="yellow"), Column(elastic=True), Column(elastic=True)]
    return layout.table(columns, rows, [styles.get(row[0], "") for row in rows])


def _changes(changes: dict[str, Change]) -> list[str]:
    columns = [
        Column("changed", elastic=True),
        Column("max abs", "yellow", right=True),
        Column("max rel", right=True, spare=1),
        Column("differing", right=True),
        Column("of", right=True, spare=3),
        Column("", "blue", spare=2),
    ]
    rows = [
        (
            name,
            figures.number(change.max_abs),
            figures.number(change.max_rel),
            f"{change.differing:,}",
            f"{change.size:,}",
            figures.bar(change.differing, change.size, 8),
        )
        for name, change in changes.items()
    ]
    return layout.table(columns, rows)


def _verdict(found: Diff) -> list[str]:
    groups = {
        "changed": found.changed,
        "removed": found.removed,
        "added": found.added,
        "reshaped": found.reshaped,
        "retyped": found.retyped,
        "within tolerance": found.tolerated,
        "identical": found.identical,
    }
    facts = [f"{len(names):,} {label}" for label, names in groups.items() if names]
    if found.equal and found.tolerated:
        largest = next(iter(found.tolerated.values())).max_abs
        facts.append(f"largest error {figures.number(largest)}")
    mark = terminal.paint("✓", "green") if found.equal else terminal.paint("✗", "red")
    return [f"{mark} {layout.heading('equal' if found.equal else 'different', *facts)}"]
