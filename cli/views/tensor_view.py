"""A checkpoint's listing as text or JSON: its summary, and the table of its tensors."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from fsio import uris
from fsio.checkpoint import TensorInfo
from fsio.checkpoint.tools.statistics import Statistics
from fsio.cli import terminal
from fsio.cli.records.listing import Listing
from fsio.cli.terminal import Style
from fsio.cli.views import figures, layout, tensor_tree
from fsio.cli.views.layout import Column
from fsio.cli.views.tensor_tree import Order, Row, parameters
from fsio.errors import printable, redacted

_MAX_FILES = 6
_MAX_METADATA = 20
_LONGEST_VALUE = 200
_HISTOGRAM_BINS = 32


class Arrangement(NamedTuple):
    """How to list tensors."""

    flat: bool = False
    depth: int | None = None
    order: Order = Order.NAME


def paragraphs(listing: Listing, arrangement: Arrangement) -> list[list[str]]:
    """Returns the summary, and then the table."""
    tensors, found, order = listing.tensors, listing.statistics, arrangement.order
    if arrangement.flat:
        rows = tensor_tree.flat_rows(tensors, order)
    else:
        rows = tensor_tree.tree_rows(
            tensors, listing.shown, order, arrangement.depth, found is None
        )
    table = (
        _sizes_table(rows, tensors) if found is None else _statistics_table(rows, tensors, found)
    )
    return [_summary(listing), table]


def _summary(listing: Listing) -> list[str]:
    tensors, total, by_dtype = listing.tensors, listing.count, bytes_by_dtype(listing.tensors)
    count = f"{total:,}" if len(tensors) == total else f"{len(tensors):,} selected of {total:,}"
    numbers = figures.counted(sum(map(parameters, tensors.values())), "parameter")
    files = file_names(listing)
    metadata = [f"{key} = {brief(value)}" for key, value in listing.metadata.items()]
    facts: dict[str, str | list[str]] = {
        "tensors": f"{count} · {numbers} · {figures.size(sum(by_dtype.values()))}",
        "dtypes": " · ".join(f"{name} {figures.size(n)}" for name, n in by_dtype.items()),
        "tied": _ties(listing),
        "files": figures.first(files, _MAX_FILES),
        "metadata": figures.first(metadata, _MAX_METADATA),
        "foreign": figures.first(list(map(printable, listing.foreign)), _MAX_METADATA),
    }
    return [layout.heading(redacted(listing.uri), listing.format), *layout.labelled(facts)]


def file_names(listing: Listing) -> list[str]:
    """Returns each file with its size: by its path inside a folder, or else by its name."""
    inside = uris.join(listing.uri, "")
    return [
        f"{file.removeprefix(inside) if file.startswith(inside) else uris.split(file)[1]} ({size})"
        for file, size in sorted(
            zip(listing.files, map(figures.size, listing.files.values()), strict=True)
        )
    ]


def _ties(listing: Listing) -> list[str]:
    """The totals count every name, and a framework counts a tied array once."""
    if not listing.tied:
        return []
    once = [info for name, info in listing.tensors.items() if name not in listing.tied]
    numbers = figures.counted(sum(map(parameters, once)), "parameter")
    size = figures.size(sum(info.stored_nbytes for info in once))
    pairs = [f"{listing.shown[n]} = {listing.shown[first]}" for n, first in listing.tied.items()]
    return [*figures.first(pairs, _MAX_FILES), f"counted once: {numbers} · {size}"]


def bytes_by_dtype(tensors: Mapping[str, TensorInfo]) -> dict[str, int]:
    """Returns the stored bytes of each type, the most first."""
    sizes: Counter[str] = Counter()
    for info in tensors.values():
        sizes[info.stored_type] += info.stored_nbytes
    return dict(sizes.most_common())


def brief(value: object) -> str:
    """Returns a value of the metadata, cut short if it is long."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "… (see --json)"


def _sizes_table(rows: list[Row], tensors: Mapping[str, TensorInfo]) -> list[str]:
    """Returns the tensors with their types, and bars for their sizes."""
    columns = [
        Column("name", elastic=True),
        Column("dtype", "cyan", spare=1),
        Column("shape", elastic=True),
        Column("params", right=True, spare=3),
        Column("size", right=True),
        Column("", "blue", spare=2),
    ]
    largest = max((row.nbytes for row in rows if not row.is_open), default=0)
    bar_width = 20 if (terminal.width() or 0) >= 120 else 8
    cells = [
        (
            row.label,
            *_type_and_shape(row, tensors),
            f"{row.parameters:,}" if row.parameters else "",
            figures.size(row.nbytes),
            "" if row.is_open else figures.bar(row.nbytes, largest, bar_width),
        )
        for row in rows
    ]
    return layout.table(columns, cells, ["bold" if row.is_open else "" for row in rows])


def _type_and_shape(row: Row, tensors: Mapping[str, TensorInfo]) -> tuple[str, str]:
    if row.name is None:
        return "", "" if row.is_open else figures.counted(row.tensors, "tensor")
    return tensors[row.name].stored_type, figures.shape(tensors[row.name].shape)


def _statistics_table(
    rows: list[Row], tensors: Mapping[str, TensorInfo], found: Mapping[str, Statistics]
) -> list[str]:
    """Returns the tensors with their statistics. Those with NaN or infinity stand out."""
    columns = [
        Column("name", elastic=True),
        Column("dtype", "cyan", spare=4),
        Column("shape", spare=3),
        Column("min", right=True),
        Column("max", right=True),
        Column("mean", right=True, spare=1),
        Column("std", right=True),
        Column("zeros", right=True, spare=2),
        Column("NaN", right=True),
        Column("inf", right=True),
        Column("histogram", "blue", spare=1),
    ]
    bins = 16 if (terminal.width() or 120) >= 120 else 9
    cells = []
    styles: list[Style] = []
    for row in rows:
        stats = Statistics() if row.name is None else found.get(row.name, Statistics())
        cells.append((row.label, *_type_and_shape(row, tensors), *_statistics_cells(stats, bins)))
        styles.append("bold" if row.is_open else "red" if stats.finite < stats.size else "")
    return layout.table(columns, cells, styles)


def _statistics_cells(stats: Statistics, bins: int) -> list[str]:
    histogram = stats.histogram if stats.min != stats.max else None
    return [
        *map(figures.number, (stats.min, stats.max, stats.mean, stats.std)),
        figures.share(stats.zeros, stats.size) if stats.size else "",
        *(f"{count:,}" if count else "" for count in (stats.nans, stats.infinities)),
        figures.sparkline(histogram.grouped(bins)[1]) if histogram else "",
    ]


def as_json(listing: Listing, arrangement: Arrangement) -> dict[str, object]:
    """Returns all that `inspect` knows of a checkpoint."""
    rows = tensor_tree.flat_rows(listing.tensors, arrangement.order)
    tensors, found = {row.label: listing.tensors[row.label] for row in rows}, listing.statistics
    listed = [tensor_json(name, info) for name, info in tensors.items()]
    if found is not None:
        for name, item in zip(tensors, listed, strict=True):
            item["stats"] = statistics_json(found[name]) if name in found else None
    by_dtype = bytes_by_dtype(tensors)
    return {
        "uri": redacted(listing.uri),
        "format": listing.format,
        "files": [{"uri": redacted(file), "size": size} for file, size in listing.files.items()],
        "parameters": sum(map(parameters, tensors.values())),
        "nbytes": sum(by_dtype.values()),
        "nbytes_by_dtype": by_dtype,
        "metadata": listing.metadata,
        **({"foreign": listing.foreign} if listing.foreign else {}),
        **({"tied": listing.tied} if listing.tied else {}),
        "tensors": listed,
    }


def tensor_json(name: str, info: TensorInfo) -> dict[str, object]:
    """Returns one tensor's name, type and size."""
    stored = {"stored_type": info.stored_type, "stored_nbytes": info.stored_nbytes}
    facts = {"name": name, "dtype": info.type.name, "shape": info.shape, "nbytes": info.nbytes}
    return {**facts, **(stored if info.blocks else {})}


def statistics_json(stats: Statistics) -> dict[str, object]:
    """Returns statistics, with the histogram as its edges and counts."""
    edges, counts = stats.histogram.grouped(_HISTOGRAM_BINS) if stats.histogram else ([], [])
    return stats._asdict() | {"histogram": {"edges": edges, "counts": counts}}
