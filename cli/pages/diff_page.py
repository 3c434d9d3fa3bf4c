"""The content of `diff --html`."""

from fsio.checkpoint import Diff
from fsio.cli.pages.page import Content, number
from fsio.cli.views import diff_view, figures
from fsio.errors import printable, redacted


def content(a: str, b: str, found: Diff) -> Content:
    """Each name is a row: what happened to it, a remark, and how far its values moved."""
    rows: dict[str, list[object]] = {}
    for status, changes in ("changed", found.changed), ("tolerated", found.tolerated):
        for name, (differing, size, max_abs, _) in changes.items():
            rows[name] = [
                status,
                "",
                number(found.rel_l2.get(name)),
                number(max_abs),
                differing,
                size,
                int(name in found.bookkeeping),
            ]
    for name, types in found.retyped.items():
        rows[name] = ["retyped", printable(" → ".join(types)), *rows.get(name, [])[2:]]
    for name, shapes in found.reshaped.items():
        rows[name] = ["reshaped", " → ".join(map(figures.shape, shapes))]
    rows |= {name: ["removed", ""] for name in found.removed}
    rows |= {name: ["added", ""] for name in found.added}
    rows |= {name: ["identical", "", 0] for name in found.identical}
    hint = diff_view.hint(found)
    return {
        "title": printable(f"{redacted(a)} → {redacted(b)}"),
        "problems": [printable(hint)] if hint else [],
        "diff": {"equal": found.equal, "rows": [[printable(n), *row] for n, row in rows.items()]},
    }
