"""Reads many tensors at once: large ones in parallel ranges, small neighbours in one request."""

import contextlib
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fsio import parallel, store
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.columns import DECODED, PLAIN, Columns, Ints, Rows
from fsio.checkpoint.schema.damage import cut_short
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.grid import Grid
from fsio.checkpoint.schema.strides import Strides
from fsio.checkpoint.schema.table import Encoded, Range, Sliced, Stored, Unreadable, View
from fsio.checkpoint.transfer import grids, memory, requests, views
from fsio.checkpoint.transfer.batches import Batch, Batches, Room
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE, Tally
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.ranges import check, decode_range, new_tally, read_elements, scanned
from fsio.plugin import MIB, Tuning
from fsio.progress import Meter, Progress

_DECODING = Tuning()  # For tensors that name no file: their format fetches them.
_LEAST_FRESH = 16 * MIB  # A smaller load is best served by what the process has freed.

_Deliver = Callable[[Ints, list[Array]], None]
"""Takes the arrays of those rows."""


class Transfer:
    """A set of reads from a validated table. Ask for them all, then `run`."""

    def __init__(self, files: FileSet, mmap: bool = False, progress: Progress | None = None):
        self._files = files
        self._mmap = mmap
        self._is_fresh = False
        self._mappings: dict[str, Array | None] = {}
        self._meter = Meter(progress)
        self._jobs: list[requests.Job] = []
        self._tuning = _DECODING
        self._scratch = memory.Scratch()
        self._arrays: dict[Stored, Array] = {}
        self._small: dict[Range, None] = {}
        self._copies: dict[Range, list[tuple[Box | None, Array]]] = {}
        self._selections: list[grids.GridSelection] = []
        self._targets: dict[Range | Encoded, views.Targets] = {}
        self._finders: dict[int, boxes.Finder] = {}
        self._tallies: list[tuple[Range, Tally, bool]] = []

    def load(self, tensors: Sequence[Stored]) -> None:
        """Asks for new arrays, which `run` returns."""
        self._is_fresh |= len(tensors) > 1 and sum(t.nbytes for t in tensors) >= _LEAST_FRESH
        for stored in tensors:
            if isinstance(stored, Range) and _is_small(stored):
                self._small[stored] = None
            elif stored not in self._arrays:
                self._load_large(stored)

    def _load_large(self, stored: Stored) -> None:
        if isinstance(stored, Unreadable):
            stored.refuse()
        if isinstance(stored, Encoded) and stored.decode:
            self._arrays[stored] = np.empty(0)
            self._add(partial(self._decode, stored, boxes.whole(stored.shape), None), stored.nbytes)
            return
        phase = 0
        if isinstance(stored, Range) and stored.offset % stored.dtype.itemsize == 0:
            phase = stored.offset
            if not stored.big_endian and (mapped := self._mapped(stored.file, phase, stored.size)):
                self._arrays[stored] = np.ndarray(stored.shape, stored.dtype.numpy, mapped)
                self._check_mapped(stored, mapped)
                return
        self._arrays[stored] = out = empty(stored, stored.shape, phase, self._is_fresh)
        self.fill(stored, out)

    def fill(self, stored: Stored, out: Array, box: Box | None = None) -> None:
        """Asks for the elements in `box`, by default all, to be put in `out`."""
        if isinstance(stored, Range) and _is_small(stored):
            if out.size:
                self._copies.setdefault(stored, []).append((box, out))
            return
        box = boxes.whole(stored.shape) if box is None else box
        if isinstance(stored, Sliced):
            if id(stored.extents) not in self._finders:
                self._finders[id(stored.extents)] = boxes.Finder(stored.extents)
            for number in self._finders[id(stored.extents)].touching(box) if out.size else ():
                if common := boxes.overlap(box, stored.extents[number]):
                    self.fill(stored.pieces[number], boxes.view(out, common[0]), common[1])
        elif isinstance(stored, Unreadable):
            stored.refuse()
        elif not out.size:
            return
        elif isinstance(stored, Range):
            self._fill_large(stored, box, out)
        elif isinstance(stored, Grid):
            self._fill_grid(grids.GridSelection(stored, box, out))
        elif isinstance(stored, View):
            self._fill_strided(stored.storage, stored.strides.sliced(box), out)
        elif stored.decode:
            self._add(partial(self._decode, stored, box, out), out.nbytes)
        else:
            self._fill_strided(stored, Strides.row_major(stored.shape).sliced(box), out)

    def _fill_grid(self, selection: grids.GridSelection) -> None:
        if selection.grid.is_raw and selection.grid.chunk_nbytes > CHUNK_SIZE:
            for chunk, out, box in selection.ranges():
                self.fill(chunk, out, box)
        else:
            self._selections.append(selection)

    def _fill_strided(self, storage: Range | Grid | Encoded, strides: Strides, out: Array) -> None:
        if isinstance(storage, Grid):
            self._selections.append(grids.StridedSelection(storage, strides, out))
        else:
            self._targets.setdefault(storage, []).append((strides, out))

    def _add_gathered(self) -> None:
        """Adds the reads that several requests may share: those of storages, and of chunks."""
        jobs = [*grids.jobs(self._files, self._selections, self._scratch)]
        for storage, targets in self._targets.items():
            if isinstance(storage, Encoded):
                scan = partial(views.scatter_all, scanned(storage), targets)
                self._add(scan, storage.nbytes)
            elif _is_small(storage):
                self._copies.setdefault(storage, [])
            else:
                tally = new_tally(storage)
                reads = [*views.range_jobs(self._files, storage, targets, tally, self._scratch)]
                self._tallies.append((storage, tally, sum(r.size for r in reads) == storage.size))
                jobs += reads
        for job in jobs:
            self._add(*job)

    def run_with(self, rows: Rows) -> list[Array]:
        """Does `load` and `run` for those rows, and makes no object for a small one."""
        table = rows.columns.rows
        is_wanted = np.zeros(len(table), bool)
        is_wanted[rows.numbers] = True
        self._is_fresh = bool(table["nbytes"][is_wanted].sum(dtype=float) >= _LEAST_FRESH)
        form = table["form"]
        is_small = (form == DECODED) | (form == PLAIN) & (table["size"] <= CHUNK_SIZE)
        arrays = np.empty(len(table), object)

        def deliver(numbers: Ints, found: list[Array]) -> None:
            arrays[numbers] = np.fromiter(found, object, len(found))

        self._add_batches(rows.columns, np.flatnonzero(is_wanted & is_small), is_wanted, deliver)
        others = np.flatnonzero(is_wanted & ~is_small)
        self.load(large := rows.columns.stored(others.tolist()))
        deliver(others, list(map(self.run().__getitem__, large)))
        found: list[Array] = arrays[rows.numbers].tolist()
        return found

    def run(self) -> dict[Stored, Array]:
        """Reads and verifies everything that was asked for."""
        self._add_gathered()
        self._add_small(list(self._small | self._copies))
        try:
            streams = requests.streams(self._jobs, self._tuning)
            parallel.for_each(self._do, streams, self._tuning.workers(self._meter.total))
        finally:
            self._jobs.clear()  # They refer back to this object, and a cycle would delay freeing.
        for stored, tally, complete in self._tallies:
            check(stored, tally, complete)
        return self._arrays

    def _do(self, jobs: list[requests.Job]) -> None:
        _, size, file, start = jobs[-1]
        with self._files.streaming(file, start + size) if jobs[1:] else contextlib.nullcontext():
            for job in jobs:
                job.run()
                self._meter.advance(job.size)

    def _add(self, work: Callable[[], None], size: int, file: str = "", start: int = -1) -> None:
        self._jobs.append(requests.Job(work, size, file, start))
        self._meter.total += size
        if file:
            self._tuning = store.tuning(file)

    def _decode(self, stored: Encoded, box: Box, out: Array | None) -> None:
        assert stored.decode
        array = stored.decode(box)
        if out is None:
            self._arrays[stored] = array
        else:
            out[...] = array

    def _mapped(self, file: str, offset: int, size: int) -> memoryview | None:
        if not self._mmap:
            return None
        if file not in self._mappings:
            with self._files.reading(file) as reader:
                mapping = reader.map()
            self._mappings[file] = None if mapping is None else np.frombuffer(mapping, np.uint8)
        content = self._mappings[file]
        if content is not None and offset + size > content.size:
            raise cut_short(file, content.size, offset + size)
        return None if content is None else content[offset : offset + size].data

    def _check_mapped(self, stored: Range, mapped: memoryview) -> None:
        if stored.checksummed:
            tally = new_tally(stored)
            self._tallies.append((stored, tally, True))
            step = store.tuning(stored.file).read_size
            for start in range(0, stored.size, step):
                data = mapped[start : start + step]
                self._add(partial(tally.add, start, data), len(data), stored.file)

    def _fill_large(self, stored: Range, box: Box, out: Array) -> None:
        itemsize = stored.dtype.itemsize
        first, last = (count * itemsize for count in boxes.bounds(box, stored.shape))
        is_dense = last - first == out.size * itemsize
        in_place = is_dense and out.flags.c_contiguous and out.dtype == stored.dtype.numpy
        target = memory.flat_bytes(out) if in_place else None
        tally = new_tally(stored)

        def read(start: int, stop: int) -> None:
            if target is not None and first <= start and stop <= last:
                read_elements(
                    self._files, stored, start, target[start - first : stop - first], tally
                )
            else:
                scratch = self._scratch.take(stop - start)
                flat = read_elements(self._files, stored, start, scratch, tally)
                for block, part in boxes.split(flat, stored.shape, start // itemsize):
                    if common := boxes.overlap(box, block):
                        boxes.view(out, common[0])[...] = boxes.view(part, common[1])

        spans = requests.covering_spans(stored, box, first, last, is_dense)
        step = store.tuning(stored.file).read_size
        for begin, end in spans:
            for start in range(begin, end, step):
                stop = min(start + step, end)
                work = partial(read, start, stop)
                self._add(work, stop - start, stored.file, stored.offset + start)
        self._tallies.append((stored, tally, spans == [(0, stored.size)]))

    def _add_small(self, small: list[Range]) -> None:
        def hand_out(stored: Range, array: Array) -> None:
            for box, out in self._copies.get(stored, ()):
                out[...] = array if box is None else boxes.view(array, box)
            if stored in self._targets:
                views.scatter_all([array.reshape(-1)], self._targets[stored])
            if stored in self._small:
                self._arrays[stored] = array

        def deliver(numbers: Ints, arrays: list[Array]) -> None:
            for number, array in zip(numbers.tolist(), arrays, strict=True):
                hand_out(small[number], array)

        def read_alone(stored: Range) -> None:
            data = np.empty(stored.size, np.uint8).data
            self._files.readinto(stored.file, stored.offset, data)
            hand_out(stored, decode_range(stored, data))

        if len(small) == 1 and not self._mmap:  # Columns would cost more than the read.
            self._add(partial(read_alone, small[0]), small[0].size, small[0].file, small[0].offset)
        elif small:
            is_kept = np.fromiter(map(self._small.__contains__, small), bool, len(small))
            self._add_batches(Columns.of(small), np.arange(len(small)), is_kept, deliver)

    def _add_batches(
        self, columns: Columns, numbers: Ints, is_kept: Array, deliver: _Deliver
    ) -> None:
        batches = Batches(columns, numbers)
        is_kept = is_kept[batches.numbers]

        def read(batch: Batch, room: Room | None) -> None:
            data = room.data if room else self._scratch.take(batch.size, batch.start)
            self._files.readinto(batch.file, batch.start, data)
            outlives_scratch = not room and bool(is_kept[batch.members].any())
            unpack(batch, room or Room.whole(batch, data), copies=outlives_scratch)

        def unpack(batch: Batch, room: Room, copies: bool) -> None:
            deliver(batches.numbers[batch.members], batches.arrays(batch, room, copies))

        for batch in batches:
            # A mapping holds a descriptor, which slices in a thousand shards must not each take.
            if not is_kept[batch.members].any():
                job = partial(read, batch, None)
            elif mapped := self._mapped(batch.file, batch.start, batch.size):
                job = partial(unpack, batch, Room.whole(batch, mapped), batches.overlap(batch))
            else:
                job = partial(read, batch, batches.shared_room(batch, self._is_fresh))
            self._add(job, batch.size, batch.file, batch.start)


def _is_small(stored: Range) -> bool:
    """Whether it is read whole, with its neighbours."""
    return stored.size <= CHUNK_SIZE or stored.decode is not None


def load(files: FileSet, tensors: Sequence[Stored]) -> dict[Stored, Array]:
    """Reads those tensors whole, in one transfer."""
    transfer = Transfer(files)
    transfer.load(tensors)
    return transfer.run()


def empty(stored: Stored, shape: tuple[int, ...], phase: int = 0, fresh: bool = False) -> Array:
    """Returns an uninitialised array of `stored`'s type."""
    if isinstance(stored, Unreadable):
        stored.refuse()
    if not stored.dtype.itemsize:
        return np.empty(shape, stored.dtype.numpy)
    allocate = memory.allocate_fresh if fresh else memory.allocate
    block = allocate(math.prod(shape) * stored.dtype.itemsize, phase)
    return np.ndarray(shape, stored.dtype.numpy, block)
