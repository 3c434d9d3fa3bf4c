"""Reads small neighbours in one request, with no Python of its own for each tensor."""

import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fsio import parallel, store
from fsio.checkpoint.schema.columns import NO_CRC, PLAIN, Columns, Ints
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.table import Range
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
        self._dtypes = [kind.dtype for kind in kinds]
        self._shapes = [kind.shape for kind in kinds]
        self._held_as = [kind.dtype.numpy for kind in kinds]
        self._checksums = [kind.checksum for kind in kinds]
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
            yield from self.cut(
                Batch(file, 0, 0, slice(first, last)), tuning.read_gap, tuning.read_size
            )

    def cut(self, batch: Batch, gap: int, most: int) -> Iterator[Batch]:
        """Yields parts that have at most `most` bytes, or one tensor, and no wider gap."""
        first = batch.members.start
        for start, stop, run in runs(
            self._starts[batch.members], self._stops[batch.members], gap, most
        ):
            members = slice(first + run.start, first + run.stop)
            yield Batch(batch.file, start - start % _ALIGNMENT, stop, members)

    def fill_share(self, batch: Batch) -> float:
        """Returns how much of the stretch its tensors fill, or -1 if any of them overlap."""
        starts, stops = self._starts[batch.members], self._stops[batch.members]
        if (starts[1:] < stops[:-1]).any():
            return -1
        return float((stops - starts).sum()) / max(batch.size, 1)

    def _verified(self, batch: Batch, data: memoryview) -> list[memoryview]:
        """Returns each member's bytes, having compared those that have a checksum with it."""
        starts = (self._starts[batch.members] - batch.start).tolist()
        stops = (self._stops[batch.members] - batch.start).tolist()
        pieces = [data[start:stop] for start, stop in zip(starts, stops, strict=True)]
        expected = self._crcs[batch.members]
        if (is_checked := expected != NO_CRC).any():
            sums = list(map(self._checksums.__getitem__, self._kinds[batch.members].tolist()))
            updates, initials = map(operator.itemgetter(0), sums), map(operator.itemgetter(2), sums)
            found = np.fromiter(map(operator.call, updates, pieces, initials), np.int64, len(sums))
            for member in np.flatnonzero(is_checked & (found != expected)).tolist():
                raise damaged(self._range(batch, member))
        return pieces

    def arrays(self, batch: Batch, content: Array, as_views: bool) -> list[Array]:
        """Returns each member's array, verified, given the batch's bytes."""
        data, members = content.data, batch.members
        if self._crcs[members].max() != NO_CRC:
            self._verified(batch, data)
        is_decoded = self._is_decoded[members]
        plain = np.flatnonzero(~is_decoded) + members.start
        kinds = self._kinds[plain].tolist()
        shapes, dtypes = map(self._shapes.__getitem__, kinds), map(self._held_as.__getitem__, kinds)
        starts = (self._starts[plain] - batch.start).tolist()
        view: Callable[..., Array] = np.ndarray
        views = map(view, shapes, dtypes, itertools.repeat(content), starts)
        if as_views and not self._is_misaligned[members].any():
            found = views
        else:
            found = map(np.ndarray.copy, views)
        if len(plain) == len(is_decoded):
            return list(found)
        return [
            self._decode(batch, member, data) if decodes else next(found)
            for member, decodes in enumerate(is_decoded.tolist())
        ]

    def passes(self, batch: Batch, data: memoryview, test: Test) -> bool:
        """Whether the members are sound, and their values pass, tested a type at a time."""
        if self._is_decoded[batch.members].any():
            return False
        pieces = self._verified(batch, data)
        dtypes = list(map(self._dtypes.__getitem__, self._kinds[batch.members].tolist()))
        for dtype in set(dtypes):
            own = itertools.compress(pieces, map(operator.is_, dtypes, itertools.repeat(dtype)))
            if not test(np.frombuffer(b"".join(own), dtype.numpy), dtype):
                return False
        return True

    def _decode(self, batch: Batch, member: int, data: memoryview) -> Array:
        stored = self._range(batch, member)
        return decode_range(stored, data[stored.offset - batch.start :][: stored.size])

    def _range(self, batch: Batch, member: int) -> Range:
        [stored] = self._columns.stored([int(self.numbers[batch.members.start + member])])
        assert isinstance(stored, Range)
        return stored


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
