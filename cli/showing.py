"""`fsio show`."""

import itertools
import math
from types import EllipsisType
from typing import Annotated

import numpy as np
import typer

from fsio import checkpoint, uris
from fsio.checkpoint import Reader
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.destination import Terms
from fsio.checkpoint.schema import boxes, numeric
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.names import no_such_tensor
from fsio.checkpoint.tools import statistics
from fsio.checkpoint.tools.statistics import Statistics
from fsio.cli import failures, options, terminal
from fsio.cli.views import figures, layout, tensor_view, values
from fsio.cli.views.layout import Column
from fsio.errors import InvalidArgumentError
from fsio.streams import FileWriter
from fsio.writing import Replacement

_LARGEST_READ_WHOLE = 64 << 20
_CORNER = 6
_BINS = 12


def show(
    uri: Annotated[str, typer.Argument(metavar="URI", help="A checkpoint.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="A tensor in it.")],
    part: Annotated[
        str | None, typer.Argument(metavar="[SLICE]", help="As in numpy: 0, or ':2,-8:'.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Print every value.")] = False,
    out: Annotated[
        str | None, typer.Option("--out", "-o", metavar="NPY", help="Save the values as .npy.")
    ] = None,
    overwrite: options.Overwrite = False,
    policy: options.PolicyFile = None,
    json: options.Json = False,
) -> None:
    """Print one tensor's values, statistics and histogram."""
    index = ... if part is None else _parse_slice(part)
    if out is not None:
        registry.destination(uris.expanded(out), overwrite).check()
    with checkpoint.open(uri, options.policy(policy)) as reader, failures.damage_as_finding():
        name = _full_name(name, reader)
        info = reader.tensors[name]
        is_number = numeric.is_number(info.type)
        is_large = is_number and info.nbytes > _LARGEST_READ_WHOLE
        if is_large and part is None and not (everything or out):
            with terminal.progress("Reading") as progress:
                stats = statistics.of_tensors(reader, name, progress).get(name)
            part = ", ".join(
                [*["0"] * (len(info.shape) - 2), *[f":{_CORNER}"] * 2][-len(info.shape) :]
            )
            array = reader.read(name, _parse_slice(part))
        else:
            array = reader.read(name, index)
            stats = statistics.of_array(array, info.type) if is_number else None
    if out is not None:
        _save(uris.expanded(out), array, overwrite)

    if json:
        report = tensor_view.tensor_json(name, info)
        report |= {"slice": part, "stats": stats and tensor_view.statistics_json(stats)}
        terminal.write_json(report | ({"out": out} if out else {"values": values.as_json(array)}))
        return
    facts = info.type.name, figures.shape(info.shape), figures.size(info.nbytes)
    lines = [layout.heading(name, *facts), ""]
    if part is not None:
        lines.append(layout.heading(f"[{part.strip('[] ')}]", figures.shape(array.shape)))
    lines += values.lines(array, everything)
    if stats is not None and stats.size > 1:
        lines += ["", *_statistics(stats, is_whole=stats.size == math.prod(info.shape))]
    if out is not None:
        lines += ["", layout.heading(out, "saved", _savable(array).dtype.name)]
    terminal.write(lines)


def _parse_slice(text: str) -> boxes.Index:
    keys: list[int | slice | EllipsisType] = []
    try:
        for key in map(str.strip, text.strip().removeprefix("[").removesuffix("]").split(",")):
            if ":" in key:
                keys.append(slice(*(int(n) if n.strip() else None for n in key.split(":"))))
            else:
                keys.append(... if key == "..." else int(key))
    except (ValueError, TypeError):
        what = "an option of show" if text.startswith("--") else "a slice, such as 0 or ':2,-8:'"
        raise InvalidArgumentError(f"{text!r} is not {what}") from None
    return tuple(keys)


def _full_name(name: str, reader: Reader) -> str:
    """Takes a name as it is stored, or as `inspect` shows it."""
    if name in reader.table.tensors:
        return name
    by_short = {short: full for full, short in tensor_view.shown_names(reader).items()}
    if name not in by_short:
        raise no_such_tensor(name, by_short, reader.uri)
    return by_short[name]


def _savable(array: Array) -> Array:
    if array.dtype != object:
        return values.plain(array)
    if any(item.endswith(b"\0") for item in array.flat):
        raise InvalidArgumentError(".npy would drop a string's last NUL; use convert --select")
    return array.astype(bytes)


def _save(uri: str, array: Array, overwrite: bool) -> None:
    savable = _savable(array)

    def write(terms: Terms) -> None:
        with FileWriter(uri, "wb", Replacement(uri, terms.replacing()), 0) as file:
            np.lib.format.write_array(file, savable, allow_pickle=False)

    registry.destination(uri, overwrite).publish("", write)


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
