"""Fills strided views from their storage, a stretch of it at a time."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from fsio import store
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.strides import Strides
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer import memory, requests
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE, Tally
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.ranges import read_elements

_MOST_PICKED = 4096

Targets = list[tuple[Strides, Array]]
"""The arrays to be filled from one storage."""


def scatter(flat: Array, start: int, strides: Strides, out: Array) -> None:
    """Gives `out` those of its elements that are in `flat`, the storage from `start`."""
    first, stop = strides.offset - start, strides.stop - start
    if stop <= 0 or first >= flat.size:
        return
    if first >= 0 and stop <= flat.size:
        steps = [step * flat.itemsize for step in strides.steps]
        memory.copy(out, np.ndarray(out.shape, flat.dtype, flat[first:].view(np.uint8), 0, steps))
    elif out.size <= _MOST_PICKED:
        indices = np.indices(out.shape, sparse=True)
        places = np.asarray(first + sum(map(np.multiply, indices, strides.steps)))
        is_inside = (places >= 0) & (places < flat.size)
        out[is_inside] = flat[places[is_inside]]
    else:
        for half in strides.halves():
            scatter(flat, start, strides.sliced(half), boxes.view(out, half))


def scatter_all(stretches: Iterable[Array], targets: Targets) -> None:
    """Fills the targets, given the whole storage in order."""
    start = 0
    for flat in stretches:
        for strides, out in targets:
            scatter(flat, start, strides, out)
        start += flat.size


def range_jobs(
    files: FileSet, storage: Range, targets: Targets, tally: Tally, scratch: memory.Scratch
) -> Iterator[requests.Job]:
    """Yields reads of the checksum units that the targets need, each unit once."""
    itemsize, unit = storage.dtype.itemsize, storage.chunk_size or CHUNK_SIZE
    finder = boxes.Finder([(range(strides.offset, strides.stop),) for strides, _ in targets])

    def read(start: int, stop: int) -> None:
        flat = read_elements(files, storage, start, scratch.take(stop - start), tally)
        for number in finder.touching((range(start // itemsize, stop // itemsize),)):
            scatter(flat, start // itemsize, *targets[number])

    if storage.checksummed and not storage.chunk_size:
        starts = np.arange(0, storage.size, unit)
    else:
        needed = set[int]().union(*(strides.units(unit // itemsize) for strides, _ in targets))
        starts = np.array(sorted(needed)) * unit
    stops = np.minimum(starts + unit, storage.size)
    for start, stop, _ in requests.runs(starts, stops, 0, store.tuning(storage.file).read_size):
        work = partial(read, start, stop)
        yield requests.Job(work, stop - start, storage.file, storage.offset + start)
