"""Reads small neighbours in one request, with no Python of its own for each tensor."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fsio import parallel, store
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.columns import NO_CRC, PLAIN, Columns, Ints
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.memory import Scratch
from fsio.checkpoint.transfer.ranges import damaged, decode_range
from fsio.checkpoint.transfer.requests import runs
from fsio.errors import DataLossError
from fsio.progress import Meter, Progress

_ALIGNMENT = 64  # So that what is aligned in the file is aligned in memory.

Test = Callable[[Array, DType], bool]
"""Says whether all of a flat array's values are acceptable."""


class Batch(NamedTuple):
    """A stretch of a file, and the part of `Batches.numbers` that lies in it."""

    file: str
    start: int
    stop: int
    members: slice

    @property
    def size(self) -> int:
        return self.stop - self.start


class Backing(NamedTuple):
    """A part of a batch, and the memory that holds it for its arrays to share."""

    part: Batch
    content: Array


class Batches:
    """The requests that read some rows, each a range, and the arrays that their bytes make."""

    def __init__(self, columns: Columns, numbers: Ints) -> None:
        rows = columns.rows
        numbers = self.numbers = numbers[
            np.lexsort((rows["offset"][numbers], rows["file"][numbers]))
        ]
        """The rows, in the order of their files."""
        self._columns = columns
        self._files, self._crcs = rows["file"][numbers], rows["crc"][numbers]
        self._starts = rows["offset"][numbers]
        self._stops = self._starts + rows["size"][numbers]
        used, self._kinds = np.unique(rows["kind"][numbers], return_inverse=True)
        kinds = [columns.kinds[number] for number in used.tolist()]
        self._dtypes = _objects(kind.dtype for kind in kinds)
        self._shapes = _objects(kind.shape for kind in kinds)
        self._held_as = _objects(kind.dtype.numpy for kind in kinds)
        self._updates = _objects(kind.checksum.update for kind in kinds)
        self._initials = _objects(kind.checksum.initial for kind in kinds)
        is_swapped = np.array([kind.big_endian for kind in kinds], bool)[self._kinds]
        itemsizes = np.array([dtype.itemsize or 1 for dtype in self._dtypes], np.int64)
        self._is_decoded = is_swapped | (rows["form"][numbers] != PLAIN)
        self._is_decoded |= rows["chunk_size"][numbers] != 0
        self._is_misaligned = self._starts % itemsizes[self._kinds] != 0

    def __iter__(self) -> Iterator[Batch]:
        firsts = np.flatnonzero(np.diff(self._files, prepend=-1)).tolist()
        for first, last in itertools.pairwise([*firsts, len(self._files)]):
            file = self._columns.files[self._files[first]]
            tuning = store.tuning(file)
            gap = min(tuning.read_gap, CHUNK_SIZE)  # A wider one may hold a tensor, read by itself.
            yield from self.cut(Batch(file, 0, 0, slice(first, last)), gap, tuning.read_size)

    def cut(self, batch: Batch, gap: int, most: int) -> Iterator[Batch]:
        """Yields parts that have at most `most` bytes, or one tensor, and no wider gap."""
        first = batch.members.start
        for start, stop, run in runs(
            self._starts[batch.members], self._stops[batch.members], gap, most
        ):
            members = slice(first + run.start, first + run.stop)
            yield Batch(batch.file, start - start % _ALIGNMENT, stop, members)

    def first_byte(self, batch: Batch) -> int:
        """Returns where its tensors begin. What lies before may be another read's."""
        return int(self._starts[batch.members.start])

    def density(self, batch: Batch) -> float:
        """Returns how much of the stretch its tensors fill, or -1 if any of them overlap."""
        starts, stops = self._starts[batch.members], self._stops[batch.members]
        if (starts[1:] < stops[:-1]).any():
            return -1
        return float((stops - starts).sum()) / max(batch.size, 1)

    def arrays(self, batch: Batch, data: memoryview, backings: list[Backing]) -> list[Array]:
        """Returns each member's array, verified, given the batch's bytes.

        It is a view of its backing, where it can be. With no backings, each has memory of its own.
        """
        members = batch.members
        if self._crcs[members].max() != NO_CRC:
            self._verified(batch, data)
        is_copied = self._is_misaligned[members] | (not backings)
        backings = backings or [Backing(batch, np.frombuffer(data, np.uint8))]
        counts = [part.members.stop - part.members.start for part, _ in backings]
        starts = self._starts[members] - np.repeat([part.start for part, _ in backings], counts)
        homes = _objects(content for _, content in backings).repeat(counts)
        is_plain = ~self._is_decoded[members]
        kinds = self._kinds[members][is_plain]
        facts = self._shapes[kinds], self._held_as[kinds], homes[is_plain], starts[is_plain]
        view: Callable[..., Array] = np.ndarray
        arrays = list(map(view, *(column.tolist() for column in facts)))
        for position in np.flatnonzero(is_copied[is_plain]).tolist():
            arrays[position] = arrays[position].copy()
        if is_plain.all():
            return arrays
        plain = iter(arrays)
        return [
            next(plain) if is_next else self._decode(batch, member, data)
            for member, is_next in enumerate(is_plain.tolist())
        ]

    def passes(self, batch: Batch, data: memoryview, test: Test) -> bool:
        """Whether the members are sound, and their values pass, tested a type at a time."""
        if self._is_decoded[batch.members].any():
            return False
        pieces = self._verified(batch, data)
        dtypes = self._dtypes[self._kinds[batch.members]].tolist()
        for dtype in set(dtypes):
            own = itertools.compress(pieces, map(operator.is_, dtypes, itertools.repeat(dtype)))
            if not test(np.frombuffer(b"".join(own), dtype.numpy), dtype):
                return False
        return True

    def _verified(self, batch: Batch, data: memoryview) -> list[memoryview]:
        """Returns each member's bytes, having compared those that have a checksum with it."""
        starts = (self._starts[batch.members] - batch.start).tolist()
        stops = (self._stops[batch.members] - batch.start).tolist()
        pieces = [data[start:stop] for start, stop in zip(starts, stops, strict=True)]
        expected, kinds = self._crcs[batch.members], self._kinds[batch.members]
        if (is_checked := expected != NO_CRC).any():
            updates, initials = self._updates[kinds].tolist(), self._initials[kinds].tolist()
            found = np.fromiter(map(operator.call, updates, pieces, initials), np.int64, len(kinds))
            for member in np.flatnonzero(is_checked & (found != expected)).tolist():
                raise damaged(self._range(batch, member))
        return pieces

    def _decode(self, batch: Batch, member: int, data: memoryview) -> Array:
        stored = self._range(batch, member)
        return decode_range(stored, data[stored.offset - batch.start :][: stored.size])

    def _range(self, batch: Batch, member: int) -> Range:
        [stored] = self._columns.stored([int(self.numbers[batch.members.start + member])])
        assert isinstance(stored, Range)
        return stored


def _objects(values: Iterable[object]) -> Array:
    return np.fromiter(values, object)


@gc_pause.paused()
def sift(
    files: FileSet, columns: Columns, numbers: Ints, test: Test, progress: Progress | None
) -> Ints:
    """Reads those rows, and returns the ones in each batch that does not pass."""
    batches, scratch = Batches(columns, numbers), Scratch()
    planned = list(batches)
    meter = Meter(progress, sum(batch.size for batch in planned))
    suspects = [numbers[:0]]

    def read(batch: Batch) -> None:
        data = scratch.take(batch.size, batch.start)
        try:
            files.readinto(batch.file, batch.start, data)
            if not batches.passes(batch, data, test):
                suspects.append(batches.numbers[batch.members])
        except DataLossError:
            suspects.append(batches.numbers[batch.members])
        meter.advance(batch.size)

    if planned:
        parallel.for_each(read, planned, store.tuning(planned[0].file).workers(meter.total))
    return np.concatenate(suspects)
