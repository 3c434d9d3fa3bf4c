"""What `show` read, as text or JSON."""

import itertools
import math

from fsio.checkpoint.tools.statistics import Statistics
from fsio.cli import terminal
from fsio.cli.records.contents import Leaf, Tensor
from fsio.cli.views import figures, layout, tensor_view, values
from fsio.cli.views.layout import Column

_BINS = 12


def tensor_lines(shown: Tensor, in_full: bool) -> list[str]:
    """Returns the values, their statistics and their histogram."""
    name, info, part, array, stats = shown
    facts = info.type.name, figures.shape(info.shape), figures.size(info.nbytes)
    lines = [layout.heading(name, *facts), ""]
    if part is not None:
        lines.append(layout.heading(f"[{part.strip('[] ')}]", figures.shape(array.shape)))
    lines += values.lines(array, in_full)
    if stats is not None and stats.size > 1:
        lines += ["", *_statistics(stats, is_whole=stats.size == math.prod(info.shape))]
    return lines


def tensor_json(shown: Tensor) -> dict[str, object]:
    """Returns all but the values."""
    stats = shown.stats and tensor_view.statistics_json(shown.stats)
    return tensor_view.tensor_json(shown.name, shown.info) | {"slice": shown.part, "stats": stats}


def subtree_lines(path: str, leaves: list[Leaf]) -> list[str]:
    """Returns a line for each leaf, named from `path` on."""
    rows = [
        (
            leaf.name.removeprefix(path.rstrip("/.")).lstrip("/.") or leaf.name,
            leaf.info.type.name if leaf.info and not leaf.text else "",
            figures.shape(leaf.info.shape) if leaf.info and not leaf.text else "",
            leaf.text or _on_one_line(leaf),
        )
        for leaf in leaves
    ]
    columns = [Column(elastic=True), Column(style="cyan", spare=1), Column(), Column(elastic=True)]
    count = f"{len(leaves):,} {'leaf' if len(leaves) == 1 else 'leaves'}"
    size = figures.size(sum(leaf.info.nbytes for leaf in leaves if leaf.info))
    return [layout.heading(path or "(root)", count, size), *layout.table(columns, rows)]


def _on_one_line(leaf: Leaf) -> str:
    return "…" if leaf.array is None else " ".join(map(str.strip, values.lines(leaf.array, True)))


def subtree_json(path: str, leaves: list[Leaf]) -> dict[str, object]:
    """Returns each leaf, with its values if they were read."""
    listed = [
        (tensor_view.tensor_json(name, info) if info else {"name": name})
        | ({} if array is None else {"values": values.as_json(array)})
        | ({} if text is None else {"python": text})
        for name, info, array, text in leaves
    ]
    return {"name": path, "leaves": listed}


def _statistics(stats: Statistics, is_whole: bool) -> list[str]:
    measures = {"min": stats.min, "max": stats.max, "mean": stats.mean, "std": stats.std}
    counts = {"zero": stats.zeros, "NaN": stats.nans, "infinite": stats.infinities}
    lines = layout.labelled(
        {
            "tensor" if is_whole else "slice": [
                " · ".join(
                    f"{k} {figures.number(v, 6)}" for k, v in measures.items() if v is not None
                ),
                " · ".join(
                    [
                        figures.counted(stats.size, "value"),
                        *(f"{n:,} {k}" for k, n in counts.items()),
                    ]
                ),
            ]
        }
    )
    if stats.histogram is None or stats.min == stats.max or stats.size < _BINS:
        return lines
    return [*lines, "", *_histogram(*stats.histogram.grouped(_BINS))]


def _histogram(edges: list[float], counts: list[int]) -> list[str]:
    digits = next(
        (n for n in range(3, 17) if len({figures.number(e, n) for e in edges}) == len(edges)), 17
    )
    width = min((terminal.width() or 80) // 2, 60)
    rows = [
        (
            figures.number(low, digits),
            figures.number(high, digits),
            f"{count:,}",
            figures.bar(count, max(counts), width),
        )
        for (low, high), count in zip(itertools.pairwise(edges), counts, strict=True)
    ]
    columns = [Column(title, right=True) for title in ("from", "below", "count")]
    return layout.table([*columns, Column("", "blue", spare=1)], rows)
