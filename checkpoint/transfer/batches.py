"""Reads small neighbours in one request, with no Python of its own for each tensor."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fsio import parallel, store
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.columns import NO_CRC, PLAIN, Columns, Ints
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.ranges import damaged, decode_range
from fsio.checkpoint.transfer.requests import runs
from fsio.errors import DataLossError
from fsio.progress import Meter, Progress

_MAX_SHARED = 512 * 1024  # The largest block that arrays share: the most that one keeps alive.
_LEAST_DENSE = 0.9  # Arrays that shared an emptier block would keep much else alive.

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


class Room(NamedTuple):
    """Memory for a batch's bytes, and the blocks of it that its arrays are views of."""

    data: memoryview
    blocks: list[tuple[Array, int, slice]]
    """Each with its offset in the file, and the batch's members that are in it."""

    @classmethod
    def whole(cls, batch: Batch, data: memoryview) -> "Room":
        """Returns `data` as one block."""
        return cls(data, [(np.frombuffer(data, np.uint8), batch.start, slice(None))])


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
        among_all = rows["kind"][numbers]
        used = np.bincount(among_all).nonzero()[0]
        self._kinds = used.searchsorted(among_all)
        kinds = [columns.kinds[number] for number in used.tolist()]
        self._dtypes = _objects(kind.dtype for kind in kinds)
        self._shapes = _objects(kind.shape for kind in kinds)
        self._held_as = _objects(kind.dtype.numpy for kind in kinds)
        self._checksums = _objects(kind.checksum for kind in kinds)
        self._has_one_checksum = len(set(self._checksums)) == 1
        is_swapped = np.array([kind.big_endian for kind in kinds], bool)[self._kinds]
        itemsizes = np.array([dtype.itemsize or 1 for dtype in self._dtypes], np.int64)
        self._is_decoded = is_swapped | (rows["form"][numbers] != PLAIN)
        self._is_decoded |= rows["chunk_size"][numbers] != 0
        self._is_misaligned = self._starts % itemsizes[self._kinds] != 0

    def __iter__(self) -> Iterator[Batch]:
        first = 0
        while first < len(self._files):
            last = int(self._files.searchsorted(self._files[first], "right"))
            file = self._columns.files[self._files[first]]
            tuning = store.tuning(file)
            starts, stops = self._starts[first:last], self._stops[first:last]
            gap = min(tuning.read_gap, CHUNK_SIZE)  # A wider one may hold a tensor, read by itself.
            for start, stop, run in runs(starts, stops, gap, tuning.read_size):
                yield Batch(file, start, stop, slice(first + run.start, first + run.stop))
            first = last

    def overlap(self, batch: Batch) -> bool:
        """Whether any of its tensors have bytes in common."""
        return bool((self._starts[batch.members][1:] < self._stops[batch.members][:-1]).any())

    def shared_room(self, batch: Batch, fresh: bool) -> Room | None:
        """Returns memory to read into and to keep, unless each array had better be a copy."""
        starts, stops = self._starts[batch.members], self._stops[batch.members]
        if self.overlap(batch) or (stops - starts).sum() < _LEAST_DENSE * batch.size:
            return None
        if batch.size <= _MAX_SHARED or len(starts) == 1:
            allocate = memory.allocate_fresh if fresh else memory.allocate
            return Room.whole(batch, allocate(batch.size, batch.start).data)
        parts = list(runs(starts, stops, batch.size, _MAX_SHARED)) if fresh else []
        if found := parts and memory.allocate_parts([part[:2] for part in parts]):
            data, blocks = found
            return Room(data, [(b, at, run) for b, (at, _, run) in zip(blocks, parts, strict=True)])
        return None

    def arrays(self, batch: Batch, room: Room, copies: bool) -> list[Array]:
        """Returns each member's array, verified: a view of its block where it can be, or a copy."""
        members = batch.members
        self._verify(batch, room.data)
        starts, homes = self._starts[members].copy(), np.empty(len(self._kinds[members]), object)
        for block, offset, run in room.blocks:
            starts[run] -= offset
            homes[run].fill(block.data)
        is_plain = ~self._is_decoded[members]
        kinds = self._kinds[members][is_plain]
        facts = self._shapes[kinds], self._held_as[kinds], homes[is_plain], starts[is_plain]
        view: Callable[..., Array] = np.ndarray
        arrays = list(map(view, *(column.tolist() for column in facts)))
        for position in (self._is_misaligned[members][is_plain] | copies).nonzero()[0].tolist():
            arrays[position] = arrays[position].copy()
        if len(arrays) == len(is_plain):
            return arrays
        plain = iter(arrays)
        return [
            next(plain) if is_next else self._decode(batch, member, room.data)
            for member, is_next in enumerate(is_plain.tolist())
        ]

    def passes(self, batch: Batch, data: memoryview, test: Test) -> bool:
        """Whether the members are sound, and their values pass, tested a type at a time."""
        if self._is_decoded[batch.members].any():
            return False
        self._verify(batch, data)
        starts, stops = self._bounds(batch)
        dtypes = self._dtypes[self._kinds[batch.members]]
        for dtype in set(dtypes.tolist()):
            own = dtypes == dtype
            firsts, lasts = starts[own], stops[own]
            is_seam = firsts[1:] != lasts[:-1]  # Those that follow one another are joined already.
            firsts, lasts = firsts[np.append(True, is_seam)], lasts[np.append(is_seam, True)]
            pieces = [data[a:b] for a, b in zip(firsts.tolist(), lasts.tolist(), strict=True)]
            if not test(np.frombuffer(b"".join(pieces), dtype.numpy), dtype):
                return False
        return True

    def _bounds(self, batch: Batch) -> tuple[Ints, Ints]:
        return self._starts[batch.members] - batch.start, self._stops[batch.members] - batch.start

    def _verify(self, batch: Batch, data: memoryview) -> None:
        """Compares the bytes of each member that has a checksum with it."""
        expected = self._crcs[batch.members]
        if not (is_checked := expected != NO_CRC).any():
            return
        spans = zip(*(bounds.tolist() for bounds in self._bounds(batch)), strict=True)
        if self._has_one_checksum:
            update, initial = self._checksums[0].update, self._checksums[0].initial
            found = [update(data[start:stop], initial) for start, stop in spans]
        else:
            checksums = self._checksums[self._kinds[batch.members]]
            pairs = zip(checksums, spans, strict=True)
            found = [own.update(data[start:stop], own.initial) for own, (start, stop) in pairs]
        for member in (is_checked & (np.array(found) != expected)).nonzero()[0].tolist():
            raise damaged(self._range(batch, member))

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
    batches, scratch = Batches(columns, numbers), memory.Scratch()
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
