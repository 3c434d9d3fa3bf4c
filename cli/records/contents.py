"""The values that `show` prints: of one tensor, or of a subtree."""

import math
from typing import NamedTuple

from fsio.checkpoint import Reader, TensorInfo
from fsio.checkpoint.schema import boxes, numeric
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import Patterns, no_such_tensor
from fsio.checkpoint.tools import statistics
from fsio.checkpoint.tools.statistics import Statistics
from fsio.checkpoint.trees import comparing, leaves, objects
from fsio.cli.records.listing import shown_names
from fsio.errors import InvalidArgumentError
from fsio.progress import Progress

_LARGEST_READ_WHOLE = 64 << 20
_CORNER = 6
_MOST_VALUES_IN_A_TREE = 8
_MOST_BYTES_IN_A_TREE = 1 << 16


class Tensor(NamedTuple):
    """A tensor, or the slice `part` of it."""

    name: str
    info: TensorInfo
    part: str | None
    array: Array
    stats: Statistics | None


class Leaf(NamedTuple):
    """One leaf of a subtree. A None or an empty container has no `info`."""

    name: str
    info: TensorInfo | None
    array: Array | None = None
    """Its values, unless they are many."""
    text: str | None = None
    """How Python writes it, if it is no array."""


def full_name(name: str, reader: Reader) -> str | None:
    """Takes a tensor's name as it is stored, or as `inspect` shows it."""
    if name not in reader.table.tensors:
        reader.tabulate_literals()
    if name in reader.table.tensors:
        return name
    return next((full for full, short in shown_names(reader).items() if short == name), None)


def tensor(
    reader: Reader, name: str, part: str | None, in_full: bool, progress: Progress | None
) -> Tensor:
    """Of a large tensor, it streams the statistics and reads a corner, unless `in_full`."""
    info = reader.tensors[name]
    is_number = numeric.is_number(info.type)
    if is_number and info.nbytes > _LARGEST_READ_WHOLE and part is None and not in_full:
        stats = statistics.of_tensors(reader, name, progress).get(name)
        part = ", ".join([*["0"] * (len(info.shape) - 2), *[f":{_CORNER}"] * 2][-len(info.shape) :])
        return Tensor(name, info, part, reader.read(name, parse_slice(part)), stats)
    array = reader.read(name, ... if part is None else parse_slice(part))
    if array.dtype == "int64":
        array = _dated(array, reader.descriptions()[name])
    has_statistics = is_number and array.dtype.kind not in "mM"
    stats = statistics.of_array(array, info.type) if has_statistics else None
    return Tensor(name, info, part, array, stats)


def _dated(array: Array, description: Structure) -> Array:
    """Returns stored int64s as the dates or durations that they may stand for."""
    own = leaves.numpy_dtype(description, leaves.NUMBERS[int])
    return array.view(own.newbyteorder("=")) if own.kind in "mM" else array


def parse_slice(text: str) -> boxes.Index:
    """Reads a slice as numpy writes it."""
    try:
        return tuple(
            slice(*(int(n) if n.strip() else None for n in key.split(":")))
            if ":" in key
            else (... if key == "..." else int(key))
            for key in map(str.strip, text.strip().removeprefix("[").removesuffix("]").split(","))
        )
    except (ValueError, TypeError):
        what = "an option of show" if text.startswith("--") else "a slice, such as 0 or ':2,-8:'"
        raise InvalidArgumentError(f"{text!r} is not {what}") from None


def subtree(reader: Reader, path: str, in_full: bool) -> list[Leaf]:
    """Returns the leaves under a path or a glob, with the values of the small ones."""
    shown, kinds = shown_names(reader), reader.descriptions()
    blanks = {d.name: d.b for d in comparing.differences(None, reader.table.manifest.structure)}
    patterns = Patterns([path or "*"])
    names = [
        n for n in (*kinds, *blanks) if any(map(any, map(patterns.matching, {n, shown.get(n, n)})))
    ]
    if not names and path:
        raise no_such_tensor(path, list(shown.values()), reader.uri)
    wanted = [n for n in names if n in kinds and (in_full or _is_small(reader.tensors[n]))]
    with reader.explaining():
        transfer = reader.transfer()
        transfer.load([reader.stored[name] for name in wanted])
        loaded, decode = transfer.run(), reader.decoder()
        arrays = {name: loaded[reader.stored[name]] for name in wanted}
        reader.enforce(arrays)
        texts = {
            name: _spelled(decode(name, kinds[name], array), kinds[name])
            for name, array in arrays.items()
            if leaves.form(kinds[name]).kind not in (leaves.ARRAY, "scalar")
        }
        arrays |= {n: _dated(a, kinds[n]) for n, a in arrays.items() if a.dtype == "int64"}
    texts |= {name: "None" if kind == "None" else f"{kind}()" for name, kind in blanks.items()}
    return [
        Leaf(shown.get(name, name), reader.tensors.get(name), arrays.get(name), texts.get(name))
        for name in names
    ]


def _spelled(leaf: object, description: Structure) -> str:
    """A generator's `repr` is only its address."""
    return f"<the state of a {description}>" if objects.has_state(description) else repr(leaf)


def _is_small(info: TensorInfo) -> bool:
    return math.prod(info.shape) <= _MOST_VALUES_IN_A_TREE and info.nbytes <= _MOST_BYTES_IN_A_TREE
