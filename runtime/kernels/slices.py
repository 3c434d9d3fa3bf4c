"""Cutting tensors apart, joining them, and reordering them along axes."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, islice, pairwise
from types import EllipsisType
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import calls
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import Each, Known, Size, Sizes, agreed, derived, like
from fsio.runtime.core.traits import ALL, ALL_BUT_FIRST, ALL_BUT_LAST, FIRST, SECOND
from fsio.runtime.kernels.common import (
    along,
    axis_index,
    check_indices,
    integers,
    require,
    with_attributes_of,
)

Subscript = tuple[int | slice | EllipsisType | None, ...]

_WORTH_THREADS = 1 << 14
_SMALL = 1 << 15


@lru_cache(maxsize=4096)
def _subscript(bounds: tuple[tuple[int, int, int], ...], masks: tuple[int, ...]) -> Subscript:
    """Returns the Python subscript that a strided slice was compiled from."""
    subscript: list[int | slice | EllipsisType | None] = []
    for position, (begin, end, stride) in enumerate(bounds):
        no_begin, no_end, ellipsis, new_axis, shrink = (mask >> position & 1 for mask in masks)
        if ellipsis:
            subscript.append(...)
        elif new_axis:
            subscript.append(None)
        elif shrink:
            require(stride > 0, "a single index needs a positive stride")
            subscript.append(begin)
        else:
            subscript.append(slice(None if no_begin else begin, None if no_end else end, stride))
    return tuple(subscript) if ... in subscript else (*subscript, ...)


def _strided(x: Known, begin: Known, end: Known, strides: Known, **attributes: Any) -> Sizes:
    bounds = tuple(zip(begin.items, end.items, strides.numbers, strict=True))
    kinds = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    subscript = _subscript.__wrapped__(bounds, tuple(attributes[f"{kind}_mask"] for kind in kinds))
    skipped = len(x.shape) - sum(item is not None and item is not ... for item in subscript)
    remaining = iter(x.shape)
    sizes: list[Size] = []
    for item in subscript:
        if item is None or item is ...:
            sizes += [1] if item is None else islice(remaining, skipped)
            continue
        size = next(remaining)
        if isinstance(item, slice):
            ends = [end for end in (item.start, item.stop) if end is not None]
            sizes.append(size if not ends and abs(item.step) == 1 else derived(size, *ends))
    return sizes


@op("StridedSlice", ignore=["Index"], sizes=_strided, moves=FIRST, replays=FIRST)
def strided_slice(
    x: Array,
    begin: Array,
    end: Array,
    strides: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Array:
    """Returns a view of `x`."""
    bounds = tuple(zip(integers(begin), integers(end), integers(strides), strict=True))
    masks = (begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask)
    return x[_subscript(bounds, masks)]


@op("TensorStridedSliceUpdate", ignore=["Index"], sizes=like(0), scratch=0)
@with_attributes_of(strided_slice)
def strided_update(
    x: Array, begin: Array, end: Array, strides: Array, value: Array, **masks: int
) -> Array:
    """Returns a copy of `x` with a strided slice of it set to `value`."""
    result = x.copy()
    strided_slice(result, begin, end, strides, **masks)[...] = value
    return result


def _sliced(x: Known, begin: Known, size: Known, **_: object) -> Sizes:
    axes = zip(x.shape, begin.items, size.items, strict=True)
    return [derived(whole, start) if length == -1 else length for whole, start, length in axes]


@op("Slice", ignore=["Index"], sizes=_sliced, moves=FIRST, replays=FIRST)
def _slice(x: Array, begin: Array, size: Array) -> Array:
    subscript = []
    for start, length, limit in zip(integers(begin), integers(size), x.shape, strict=True):
        stop = limit if length == -1 else start + length
        require(0 <= start <= stop <= limit, "the slice reaches outside the tensor")
        subscript.append(slice(start, stop))
    return x[tuple(subscript)]


@op("ParallelConcat", ignore=["shape"], sized_by_data=False)
def _concatenate_rows(*parts: Array) -> Array:
    return _concatenate(*parts, np.array(0))


def _joined(*inputs: Known, **_: object) -> Sizes:
    *parts, axis = inputs
    axes = list(zip(*(part.shape for part in parts), strict=True))
    index = axis.numbers[0] % max(len(axes), 1)
    return [derived(*own) if i == index else agreed(*own) for i, own in enumerate(axes)]


def _not_along_rows(inputs: Sequence[Array | None], _: Mapping[str, Any]) -> bool:
    *parts, axis = inputs
    return all(x is None for x in parts) and axis is not None and axis.tolist() in (1, 3, -1)


@calls.AlongRows
def _join_rows(*parts: Array, out: Array | None) -> Array:
    return np.concatenate(parts, -1, out)


@op("ConcatV2", sizes=_joined, moves=ALL_BUT_LAST, replays=ALL_BUT_LAST, rowwise=_not_along_rows)
def _concatenate(*inputs: Array) -> Array:
    *parts, axis = inputs
    reserve([sum([part.size for part in parts])], parts[0].dtype)
    try:
        if parts[0].size > _WORTH_THREADS and axis.item() in (-1, parts[0].ndim - 1):
            return calls.run(_join_rows, *parts)
        return calls.run(np.concatenate, parts, axis.item())
    except ValueError:
        if any(part.ndim for part in parts):
            raise
        return np.stack(parts)  # Graphs from before 2017 join scalars as if they were vectors.


@op("Concat", sizes=lambda axis, *parts, **_: _joined(*parts, axis), moves=ALL_BUT_FIRST)
def _concatenate_axis_first(axis: Array, *parts: Array) -> Array:
    return _concatenate(*parts, axis)


def _packed(*parts: Known, axis: int, **_: object) -> Sizes:
    sizes = [agreed(*own) for own in zip(*(part.shape for part in parts), strict=True)]
    sizes.insert(axis_index(axis, len(sizes) + 1), len(parts))
    return sizes


@op("Pack", sizes=_packed, moves=ALL)
def _pack(*parts: Array, axis: int = 0) -> Array:
    first = parts[0]
    reserve([len(parts) * first.size], first.dtype)
    if axis == 0 and not first.dtype.hasobject:  # Several times quicker than np.stack.
        return np.array(parts)
    return np.stack(parts, axis)


def _unpacked(x: Known, *, axis: int, **_: object) -> Sizes:
    return [size for index, size in enumerate(x.shape) if index != axis % len(x.shape)]


@op("Unpack", outputs=["output*num"], sizes=_unpacked, moves=FIRST, replays=FIRST)
def _unpack(x: Array, *, num: int, axis: int = 0) -> list[Array]:
    index = axis_index(axis, x.ndim)
    require(x.shape[index] == num, "the axis to unpack has the wrong size")
    return [x[along(index, position)] for position in range(num)]


def _with_size(x: Known, axis: Known, size: Size) -> Sizes:
    sizes: list[Size] = list(x.shape)
    sizes[axis.numbers[0]] = size
    return sizes


def _split_evenly(axis: Known, x: Known, **_: object) -> Sizes:
    return _with_size(x, axis, derived(x.shape[axis.numbers[0]]))


@op("Split", outputs=["output*num_split"], sizes=_split_evenly, moves=SECOND, replays=SECOND)
def _split(axis: Array, x: Array, *, num_split: int) -> list[Array]:
    index = axis_index(axis.item(), x.ndim)
    size, remainder = divmod(x.shape[index], num_split)
    require(not remainder, "the axis does not split evenly")
    parts = x.reshape(*x.shape[:index], num_split, size, *x.shape[index + 1 :])
    parts = parts.transpose(index, *range(index), *range(index + 1, parts.ndim))
    # On a recurrent cell's gates, one copy costs less than each op's stepping over the gaps.
    return list(calls.contiguous(parts) if x.size <= _SMALL else parts)


def _split_by(x: Known, lengths: Known, axis: Known, **_: object) -> Each:
    rest = derived(x.shape[axis.numbers[0]], *lengths.items)
    return Each(_with_size(x, axis, rest if size == -1 else size) for size in lengths.items)


@op(
    "SplitV",
    outputs=["output*num_split"],
    ignore=["Tlen"],
    sizes=_split_by,
    moves=FIRST,
    replays=FIRST,
)
def _split_unevenly(x: Array, lengths: Array, axis: Array, *, num_split: int) -> list[Array]:
    index, sizes = axis_index(axis.item(), x.ndim), integers(lengths)
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[index] - (sum(sizes) + 1)
    require(len(sizes) == num_split, "there must be one size for each part")
    require(min(sizes) >= 0 and sum(sizes) == x.shape[index], "the sizes must add up to the axis")
    return [x[along(index, slice(*ends))] for ends in pairwise(accumulate(sizes, initial=0))]


def _tiled(x: Known, multiples: Known, **_: object) -> Sizes:
    pairs = zip(x.shape, multiples.items, strict=True)
    return [size if times == 1 else derived(size, times) for size, times in pairs]


@op("Tile", ignore=["Tmultiples"], sizes=_tiled, replays=FIRST)
def _tile(x: Array, multiples: Array) -> Array:
    pairs = list(zip(integers(multiples), x.shape, strict=True))
    require(all(times >= 0 for times, _ in pairs), "multiples must not be negative")
    shape = [math.prod(pair) for pair in pairs]
    reserve(shape, x.dtype)
    result = calls.empty(tuple(shape), x.dtype)
    copies = result.reshape([size for pair in pairs for size in pair])
    calls.copy(x.reshape([size for length in x.shape for size in (1, length)]), copies)
    return result


@op("ReverseV2", sizes=like(0), moves=FIRST, replays=FIRST)
def _reverse(x: Array, axes: Array) -> Array:
    return np.flip(x, tuple(integers(axes))) if x.ndim else x


@op("Reverse", sizes=like(0), scratch=0)
def _reverse_by_mask(x: Array, mask: Array) -> Array:
    require(mask.shape == (x.ndim,), "there must be one flag for each axis")
    return _reverse(x, np.flatnonzero(mask))


@op("ReverseSequence", ignore=["Tlen"], sizes=like(0), scratch=32)
def _reverse_sequences(x: Array, lengths: Array, *, seq_dim: int, batch_dim: int = 0) -> Array:
    rows = np.moveaxis(x, (batch_dim, seq_dim), (0, 1))
    require(lengths.shape == rows.shape[:1], "there must be one length for each sequence")
    check_indices(lengths, rows.shape[1] + 1, "length")
    if not x.size:
        return x
    steps, ends = np.arange(rows.shape[1]), lengths[:, None]
    sources = np.where(steps < ends, ends - 1 - steps, steps)
    return np.moveaxis(rows[np.arange(len(rows))[:, None], sources], (0, 1), (batch_dim, seq_dim))


@op("Roll", ignore=["Tshift"], sizes=like(0), scratch=0)
def _roll(x: Array, shifts: Array, axes: Array) -> Array:
    require(shifts.shape == axes.shape, "there must be one shift for each axis")
    return np.roll(x, integers(shifts), integers(axes))
