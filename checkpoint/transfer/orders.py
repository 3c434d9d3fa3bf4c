"""The order in which each form of large tensor is read once, and in bounded memory."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.grid import Grid
from fsio.checkpoint.schema.table import Encoded, Sliced, Stored, View
from fsio.checkpoint.transfer import grids, memory, spill
from fsio.checkpoint.transfer.bands import Bands, ready
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.sources import Source
from fsio.plugin import MIB

_USUAL_BAND = 4 * MIB
_WIDEST_BAND = 32 * MIB
_MOST_SIDE_BY_SIDE = 16

Fetch = Callable[[list[tuple[Stored, Box | None, Array]]], None]
"""Fills each array from that box of a tensor, or from all of it."""


def by_grain(stored: Grid | View | Encoded, fetch: Fetch) -> Bands:
    """Reads whole grains: a row of them at a time, or through a file if that is too much."""
    dtype, shape, grain = stored.dtype, stored.shape, tuple(map(min, _grain(stored), stored.shape))

    def read(box: Box) -> Array:
        out = _band(boxes.shape_of(box), dtype)
        # A format's own decoder allocates all that it is asked for, so it is asked for less.
        most = _USUAL_BAND // dtype.itemsize if isinstance(stored, Encoded) else 0
        for part in _tiles(out.shape, grain, most) if most else [boxes.whole(out.shape)]:
            fetch([(stored, boxes.within(box, part), boxes.view(out, part))])
        return out

    inner = _first_long_axis(grain) + 1
    row = grain[:inner] + shape[inner:]
    if row == grain or math.prod(row) * dtype.itemsize <= _WIDEST_BAND:
        bands = _tiles(shape, row, _USUAL_BAND // dtype.itemsize)
        return ((math.prod(boxes.shape_of(band)), partial(read, band)) for band in bands)
    slabs = _tiles(shape, grain, spill.slab_length(dtype, shape))
    return spill.reordered(dtype, shape, ((slab, read(slab)) for slab in slabs))


def _band(shape: Shape, dtype: DType) -> Array:
    """A wide one gets pages of its own, or else malloc would keep a few for every thread."""
    size = math.prod(shape) * dtype.itemsize
    if size <= _USUAL_BAND:
        return np.empty(shape, dtype.numpy)
    return np.ndarray(shape, dtype.numpy, memory.allocate_fresh(size))


def by_chunk(grid: Grid, files: FileSet) -> Bands:
    """Decodes one chunk after another, through a file if any lie side by side."""
    slabs = grids.slabs(files, grid, spill.slab_length(grid.dtype, grid.shape))
    if math.prod(grid.counts[1:]) == 1:
        return ready(np.ascontiguousarray(slab) for _, slab in slabs)
    return spill.reordered(grid.dtype, grid.shape, slabs)


def _grain(stored: Grid | View | Encoded) -> Shape:
    """Returns the shape of the boxes that cost little more to read alone than together."""
    length = MIB // stored.dtype.itemsize
    if isinstance(stored, Grid):
        chunk = stored.chunk_shape
        return boxes.block_within(chunk, length) if stored.is_raw else chunk
    if isinstance(stored, Encoded):
        return stored.grain or stored.shape
    if isinstance(stored.storage, Encoded):
        return stored.shape
    order = stored.strides.order
    return _restored(boxes.block_within(_taken(stored.shape, order), length), order)


def _first_long_axis(shape: Shape) -> int:
    return next((axis for axis, size in enumerate(shape) if size > 1), len(shape))


def _tiles(shape: Shape, unit: Shape, most: int) -> Iterator[Box]:
    """Cuts a shape into boxes of as many whole units as `most` elements allow, or of one."""
    counts = tuple(-(-size // step) for size, step in zip(shape, unit, strict=True))
    block = boxes.block_within(counts, most // math.prod(unit))
    return boxes.tiles(shape, tuple(map(operator.mul, block, unit)))


def _taken(shape: Shape, order: list[int]) -> Shape:
    return tuple(shape[axis] for axis in order)


def _restored(shape: Shape, order: list[int]) -> Shape:
    return _taken(shape, np.argsort(order).tolist())


def permuted(view: View, storage: Source) -> Bands:
    """Makes one pass over a storage of which the view takes each element once."""
    order = view.strides.order
    slabs = _slabs(storage, _taken(view.shape, order), spill.slab_length(view.dtype, view.shape))
    if (long := [axis for axis in order if view.shape[axis] > 1]) == sorted(long):
        return ready(slab for _, slab in slabs)
    back = np.argsort(order).tolist()
    turned = ((tuple(box[axis] for axis in back), slab.transpose(back)) for box, slab in slabs)
    return spill.reordered(view.dtype, view.shape, turned)


def _slabs(source: Source, shape: Shape, most: int) -> Iterator[tuple[Box, Array]]:
    for box in boxes.tiles(shape, boxes.block_within(shape, most)):
        yield box, source.read(*boxes.bounds(box, shape)).reshape(boxes.shape_of(box))


def is_in_thin_columns(stored: Sliced) -> bool:
    """Whether a row-major stretch would cross many slices, and take only a scrap of each."""
    for shape in set(map(boxes.shape_of, stored.extents)):
        inner = _first_long_axis(shape) + 1
        if 0 < _MOST_SIDE_BY_SIDE * math.prod(shape[inner:]) < math.prod(stored.shape[inner:]):
            return True
    return False


def by_slice(stored: Sliced, fetch: Fetch, source_of: Callable[[Stored], Source]) -> Bands:
    """Reads each slice once, through a file: small neighbours together, a large one in parts."""
    most = spill.slab_length(stored.dtype, stored.shape)

    def slabs() -> Iterator[tuple[Box, Array]]:
        for extent, numbers in _joined(stored, most):
            shape = boxes.shape_of(extent)
            if math.prod(shape) > most:
                for box, slab in _slabs(source_of(stored.pieces[numbers[0]]), shape, most):
                    yield boxes.within(extent, box), slab
                continue
            out = np.empty(shape, stored.dtype.numpy)
            parts = ((n, boxes.overlap(extent, stored.extents[n])) for n in numbers)
            fetch([(stored.pieces[n], None, boxes.view(out, at[0])) for n, at in parts if at])
            yield extent, out

    return spill.reordered(stored.dtype, stored.shape, slabs())


def _joined(stored: Sliced, most: int) -> list[tuple[Box, list[int]]]:
    """Joins slices that together make a box of at most that many elements, an axis at a time."""
    groups = [(extent, [n]) for n, extent in enumerate(stored.extents) if all(extent)]
    for axis in reversed(range(len(stored.shape))):
        joined: list[tuple[Box, list[int]]] = []
        ends: dict[tuple[int, Box], int] = {}
        for extent, numbers in sorted(groups, key=lambda group: group[0][axis].start):
            span, across = extent[axis], extent[:axis] + extent[axis + 1 :]
            at = ends.pop((span.start, across), None)
            longer = span if at is None else range(joined[at][0][axis].start, span.stop)
            if at is None or len(longer) * math.prod(boxes.shape_of(across)) > most:
                at = len(joined)
                joined.append((extent, numbers))
            else:
                joined[at][1].extend(numbers)
                joined[at] = (*across[:axis], longer, *across[axis:]), joined[at][1]
            ends[span.stop, across] = at
        groups = joined
    return groups
