"""Copies of tensors, in memory that is used again for the next copy."""

import os
from collections.abc import Iterator, Mapping

import numpy as np

from fsio import parallel
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.sources import ArraySource, PiecedSource, Source
from fsio.plugin import MIB

_ALIGNMENT = 64
_JOB_SIZE = 8 * MIB
_MOST_THREADS = 8  # More would only wait for memory.

_Copy = tuple[Array, Array]
"""A target and what to put in it."""


class Snapshots:
    """Holds one snapshot: taking the next overwrites it."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)

    def take(self, tensors: Mapping[str, Source]) -> dict[str, Source]:
        """Returns tensors that no longer depend on the caller's arrays. Ties are kept."""
        distinct = dict.fromkeys(tensors.values())
        originals = [piece for source in distinct for piece in _arrays_in(source)]
        copies = self._copy(list(dict.fromkeys(originals)))
        for source in distinct:
            if isinstance(source, PiecedSource):
                pieces = [(box, copies[piece]) for box, piece in source.pieces]
                copies[source] = PiecedSource(source.dtype, source.shape, pieces)
        return {name: copies[source] for name, source in tensors.items()}

    def _copy(self, originals: list[ArraySource]) -> dict[Source, Source]:
        needed = sum([source.size for source in originals]) + _ALIGNMENT * len(originals)
        if not needed <= self._memory.size <= 2 * needed:
            self._memory = np.empty(0, np.uint8)  # The old block goes before the new one comes.
            self._memory = memory.allocate(needed + needed // 16)

        copies: dict[Source, Source] = {}
        work: list[_Copy] = []
        offset = 0
        for source in originals:
            if source.dtype.itemsize:
                target = np.ndarray(source.shape, source.dtype.numpy, self._memory, offset)
                offset += source.size + -source.size % _ALIGNMENT
                work.append((target, source.array))
            else:
                target = source.array.copy()
            copies[source] = ArraySource(source.dtype, target)
        threads = min(_MOST_THREADS, os.cpu_count() or 1)
        parallel.for_each(_copy_all, list(_jobs(work)), threads)
        return copies


def _arrays_in(source: Source) -> list[ArraySource]:
    if isinstance(source, PiecedSource):
        return [array for _, piece in source.pieces for array in _arrays_in(piece)]
    assert isinstance(source, ArraySource)
    return [source]


def _jobs(work: list[_Copy]) -> Iterator[list[_Copy]]:
    """Cuts large copies up. Small ones make one job, as threads would only fight over them."""
    small = []
    for target, array in work:
        if target.nbytes < _JOB_SIZE // 32:
            small.append((target, array))
            continue
        step = _JOB_SIZE // target.itemsize
        for start in range(0, target.size, step):
            blocks = boxes.blocks(target.shape, start, min(start + step, target.size))
            yield [(boxes.view(target, block), boxes.view(array, block)) for block in blocks]
    yield small


def _copy_all(job: list[_Copy]) -> None:
    for target, array in job:
        target[...] = array
