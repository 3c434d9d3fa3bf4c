"""The differences between two checkpoints, as text or JSON."""

import re
import shlex

from fsio.checkpoint import Change, Diff
from fsio.cli import terminal
from fsio.cli.terminal import Style
from fsio.cli.views import figures, layout
from fsio.cli.views.layout import Column


def lines(found: Diff) -> list[str]:
    """Returns the differences of structure, then those of values, then the verdict."""
    advice = layout.wrapped(text) if (text := hint(found)) else []
    return terminal.spaced([_structure(found), _changes(found), _verdict(found) + advice])


def hint(found: Diff) -> str | None:
    """Says how to compare two checkpoints whose names differ by a prefix."""
    if (prefixes := found.prefixes) is None:
        return None
    old = re.escape(prefixes[0]).replace("=", r"\=")
    new = prefixes[1].replace("\\", r"\\").replace("=", r"\075")
    return f"The names differ by a prefix. Try --rename {shlex.quote(f'^{old}={new}')}"


def as_json(found: Diff) -> dict[str, object]:
    """Returns a list for each kind of difference."""

    def listed(changes: dict[str, Change]) -> list[dict[str, object]]:
        return [
            {"name": n, **c._asdict(), "rel_l2": found.rel_l2.get(n)} for n, c in changes.items()
        ]

    return {
        "equal": found.equal,
        "added": found.added,
        "removed": found.removed,
        "reshaped": [{"name": name, "a": a, "b": b} for name, (a, b) in found.reshaped.items()],
        "retyped": [{"name": name, "a": a, "b": b} for name, (a, b) in found.retyped.items()],
        "changed": listed(found.changed),
        "tolerated": listed(found.tolerated),
        "identical": len(found.identical),
        "hint": hint(found),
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


def _changes(found: Diff) -> list[str]:
    columns = [
        Column("changed", elastic=True),
        Column("max abs", "yellow", right=True),
        Column("max rel", right=True, spare=1),
        Column("rel L2", right=True),
        Column("differing", right=True, spare=1),
        Column("of", right=True, spare=3),
        Column("", "blue", spare=2),
    ]
    rows = [
        (
            name,
            figures.number(change.max_abs),
            figures.number(change.max_rel),
            figures.number(found.rel_l2.get(name)),
            f"{change.differing:,}",
            f"{change.size:,}",
            figures.bar(change.differing, change.size, 8),
        )
        for name, change in found.changed.items()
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
        largest = max(change.max_abs or 0.0 for change in found.tolerated.values())
        facts.append(f"largest error {figures.number(largest)}")
    mark = terminal.paint("✓", "green") if found.equal else terminal.paint("✗", "red")
    return [f"{mark} {layout.heading('equal' if found.equal else 'different', *facts)}"]
