"""Boxes of elements: the geometry of slices, pieces and byte ranges."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from types import EllipsisType

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import InvalidArgumentError

Box = tuple[range, ...]
"""The rising indices that are taken from each dimension."""

_Key = int | slice | EllipsisType | None
Index = _Key | tuple[_Key, ...]


def whole(shape: Shape) -> Box:
    """Returns the box of every element."""
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    """Returns the shape of the array that `box` selects."""
    return tuple(map(len, box))


def view(array: Array, box: Box) -> Array:
    """Returns that part of `array`, as an array even at rank 0."""
    index: tuple[_Key, ...] = (*[slice(span.start, span.stop, span.step) for span in box], ...)
    return array[index]


def from_index(index: Index, shape: Shape) -> tuple[Box, tuple[_Key, ...]]:
    """Splits numpy's basic indexing in two: the box to fetch, then an index into what came."""
    keys = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, key in enumerate(keys) if key is ...]
    spare = len(shape) - sum(key is not None and key is not ... for key in keys)
    if spare < 0 or len(ellipses) > 1:
        raise InvalidArgumentError(f"the index {index!r} does not fit the shape {shape}")
    at = ellipses[0] if ellipses else len(keys)
    keys[at : at + 1] = [slice(None)] * spare

    box: list[range] = []
    rest: list[_Key] = []
    for key in keys:
        if key is None:
            rest.append(None)
            continue
        taken = _take(range(shape[len(box)]), key)
        if isinstance(taken, int):
            box.append(range(taken, taken + 1))
            rest.append(0)
        else:
            direction = 1 if taken.step > 0 else -1
            box.append(taken[::direction] or range(0))
            rest.append(slice(None, None, direction))
    return tuple(box), (*rest, ...)


def _take(indices: range, key: object) -> int | range:
    try:
        if isinstance(key, bool):
            raise TypeError
        return indices[key] if isinstance(key, slice) else indices[operator.index(key)]  # type: ignore[arg-type]
    except IndexError:
        raise InvalidArgumentError(f"index {key} is outside a size of {len(indices)}") from None
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{key!r} is not an integer, a slice, None or ...") from None


def overlap(wanted: Box, block: Box) -> tuple[Box, Box] | None:
    """Finds the elements of `wanted` inside the unstrided `block`, as a box within each."""
    in_wanted, in_block = [], []
    for span, extent in zip(wanted, block, strict=True):
        first = len(range(span.start, min(extent.start, span.stop), span.step))
        last = len(range(span.start, min(extent.stop, span.stop), span.step))
        if first >= last:
            return None
        common = span[first:last]
        in_wanted.append(range(first, last))
        in_block.append(range(common[0] - extent.start, common[-1] + 1 - extent.start, span.step))
    return tuple(in_wanted), tuple(in_block)


def within(outer: Box, inner: Box) -> Box:
    """Returns the part of `outer` that `inner` selects from it."""
    return tuple(a[b.start : b.stop : b.step] for a, b in zip(outer, inner, strict=True))


class Finder:
    """Tells which of thousands of unstrided boxes another one touches, all in one comparison."""

    def __init__(self, extents: Sequence[Box]) -> None:
        self._starts = np.array([[span.start for span in box] for box in extents], np.int64)
        self._stops = np.array([[span.stop for span in box] for box in extents], np.int64)

    def touching(self, box: Box) -> list[int]:
        """Returns the numbers of the boxes that have an element in common with `box`."""
        starts, stops = [span.start for span in box], [span.stop for span in box]
        touches = (self._starts < stops) & (self._stops > starts)
        return [int(number) for number in np.flatnonzero(touches.all(axis=1))]


def blocks(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yields, in order, the few boxes that make up row-major elements `start` to `stop`."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    inner = shape[1:]
    row_size = math.prod(inner)
    while start < stop:
        row, within = divmod(start, row_size)
        rows = 0 if within else (stop - start) // row_size
        if rows:
            yield (range(row, row + rows), *whole(inner))
            start += rows * row_size
        else:
            end = min(row_size, within + stop - start)
            for block in blocks(inner, within, end):
                yield (range(row, row + 1), *block)
            start += end - within


def split(flat: Array, shape: Shape, start: int) -> Iterator[tuple[Box, Array]]:
    """Cuts `flat`, a tensor's row-major elements from `start`, into boxes with their views."""
    done = 0
    for block in blocks(shape, start, start + flat.size):
        part = flat[done : done + math.prod(shape_of(block))].reshape(shape_of(block))
        done += part.size
        yield block, part


def block_within(shape: Shape, most: int) -> Shape:
    """Returns the largest row-major block of `shape` with one to `most` cells."""
    block = []
    for size in reversed(shape):
        block.append(max(min(size, most), 1))
        most //= block[-1]
    return tuple(reversed(block))


def tiles(shape: Shape, tile: Shape) -> Iterator[Box]:
    """Cuts a shape into boxes of the shape `tile`, or less at its far edges, in row-major order."""
    axes = zip(whole(shape), tile, strict=True)
    return itertools.product(*([span[at : at + n] for at in span[::n]] for span, n in axes))


def bounds(box: Box, shape: Shape) -> tuple[int, int]:
    """Returns the row-major span from the first element of a non-empty box to after its last."""
    first = last = 0
    for span, size in zip(box, shape, strict=True):
        first, last = first * size + span[0], last * size + span[-1]
    return first, last + 1
