"""Copies of tensors, in memory that is used again for the next copy."""

import operator
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial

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

_Copy = tuple[Array, Source]
"""A target and what to put in it."""


class Snapshots:
    """Holds one snapshot: taking the next overwrites it."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)

    def take(self, tensors: Mapping[str, Source]) -> dict[str, Source]:
        """Returns tensors that no longer depend on the caller's arrays. Ties are kept."""
        distinct = dict.fromkeys(tensors.values())
        originals = [piece for source in distinct for piece in _pieces_in(source)]
        copies = self._copy(list(dict.fromkeys(originals)))
        for source in distinct:
            if isinstance(source, PiecedSource):
                pieces = [(box, copies[piece]) for box, piece in source.pieces]
                copies[source] = PiecedSource(source.dtype, source.shape, pieces)
        return {name: copies[source] for name, source in tensors.items()}

    def _copy(self, originals: list[Source]) -> dict[Source, Source]:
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
                work.append((target, source))
            else:
                target = source.read_all()
            copies[source] = ArraySource(source.dtype, target)
        threads = min(_MOST_THREADS, os.cpu_count() or 1)
        parallel.for_each(operator.call, list(_jobs(work)), threads)
        return copies


def _pieces_in(source: Source) -> list[Source]:
    if isinstance(source, PiecedSource):
        return [piece for _, piece in source.pieces]
    return [source]


def _jobs(work: list[_Copy]) -> Iterator[Callable[[], None]]:
    """Cuts large copies up. Small ones make one job, as threads would only fight over them."""
    small = []
    for target, source in work:
        if isinstance(source, ArraySource) and target.nbytes < _JOB_SIZE // 32:
            small.append((target, source.array))
            continue
        flat, step = target.reshape(-1), _JOB_SIZE // target.itemsize
        for start in range(0, target.size, step):
            if isinstance(source, ArraySource):
                parts = boxes.split(flat[start : start + step], target.shape, start)
                yield partial(_copy_all, [(p, boxes.view(source.array, box)) for box, p in parts])
            else:
                yield partial(source.read_into, start, flat[start : start + step])
    yield partial(_copy_all, small)


def _copy_all(job: list[tuple[Array, Array]]) -> None:
    for target, array in job:
        target[...] = array
