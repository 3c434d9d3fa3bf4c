"""Reads many tensors at once: large ones in parallel ranges, small neighbours in one request."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fsio import parallel, store
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.table import Encoded, Range, Sliced, Stored, Unreadable
from fsio.checkpoint.transfer import memory, requests
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE, Tally
from fsio.checkpoint.transfer.files import FileSet, cut_short
from fsio.checkpoint.transfer.ranges import check, damaged, decode_range, new_tally, read_elements
from fsio.plugin import Tuning
from fsio.progress import Meter, Progress

_DECODING = Tuning()  # For tensors that name no file: their format fetches them.


class Transfer:
    """A set of reads from a validated table. Ask for them all, then `run`."""

    def __init__(self, files: FileSet, mmap: bool = False, progress: Progress | None = None):
        self._files = files
        self._mmap = mmap
        self._mappings: dict[str, Array | None] = {}
        self._meter = Meter(progress)
        self._jobs: list[Callable[[], None]] = []
        self._tuning = _DECODING
        self._scratch = memory.Scratch()
        self._arrays: dict[Stored, Array] = {}
        self._small: dict[Range, None] = {}
        self._copies: dict[Range, list[tuple[Box | None, Array]]] = {}
        self._tallies: list[tuple[Range, Tally, bool]] = []

    def load(self, tensors: list[Stored]) -> None:
        """Asks for new arrays, which `run` returns."""
        for stored in tensors:
            if type(stored) is Range and (stored.size <= CHUNK_SIZE or stored.decode):
                self._small[stored] = None
            elif stored not in self._arrays:
                self._load_large(stored)

    def _load_large(self, stored: Stored) -> None:
        if isinstance(stored, Unreadable):
            stored.refuse()
        if isinstance(stored, Encoded):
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
        self._arrays[stored] = out = empty(stored, stored.shape, phase)
        self.fill(stored, out)

    def fill(self, stored: Stored, out: Array, box: Box | None = None) -> None:
        """Asks for the elements in `box`, by default all, to be put in `out`."""
        if type(stored) is Range and (stored.size <= CHUNK_SIZE or stored.decode):
            if out.size:
                self._copies.setdefault(stored, []).append((box, out))
            return
        box = boxes.whole(stored.shape) if box is None else box
        if isinstance(stored, Sliced):
            for extent, piece in stored.pieces:
                if common := boxes.overlap(box, extent):
                    self.fill(piece, boxes.view(out, common[0]), common[1])
        elif isinstance(stored, Unreadable):
            stored.refuse()
        elif not out.size:
            return
        elif isinstance(stored, Encoded):
            self._add(partial(self._decode, stored, box, out), out.nbytes)
        else:
            self._fill_large(stored, box, out)

    def run(self) -> dict[Stored, Array]:
        """Reads and verifies everything that was asked for."""
        for batch in requests.batches([*self._small, *(self._copies.keys() - self._small.keys())]):
            self._add_batch(batch)
        try:
            parallel.for_each(
                lambda job: job(), self._jobs, self._tuning.workers(self._meter.total)
            )
        finally:
            self._jobs.clear()  # They refer back to this object, and a cycle would delay freeing.
        for stored, tally, complete in self._tallies:
            check(stored, tally, complete)
        return self._arrays

    def _add(self, job: Callable[[], None], size: int, file: str | None = None) -> None:
        self._jobs.append(job)
        self._meter.total += size
        if file is not None:
            self._tuning = store.tuning(file)

    def _decode(self, stored: Encoded, box: Box, out: Array | None) -> None:
        array = stored.decode(box)
        if out is None:
            self._arrays[stored] = array
        else:
            out[...] = array
        self._meter.advance(stored.nbytes if out is None else out.nbytes)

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
        def add_to_tally(start: int, data: memoryview) -> None:
            tally.add(start, data)
            self._meter.advance(len(data))

        if stored.checksummed:
            tally = new_tally(stored)
            self._tallies.append((stored, tally, True))
            step = store.tuning(stored.file).read_size
            for start in range(0, stored.size, step):
                data = mapped[start : start + step]
                self._add(partial(add_to_tally, start, data), len(data), stored.file)

    def _fill_large(self, stored: Range, box: Box, out: Array) -> None:
        itemsize = stored.dtype.itemsize
        first, last = (count * itemsize for count in boxes.bounds(box, stored.shape))
        in_place = (
            last - first == out.size * itemsize
            and out.flags.c_contiguous
            and out.dtype == stored.dtype.numpy
        )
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
            self._meter.advance(stop - start)

        spans = requests.covering_spans(
            stored, box, first, last, dense=last - first == out.size * itemsize
        )
        step = store.tuning(stored.file).read_size
        for begin, end in spans:
            for start in range(begin, end, step):
                stop = min(start + step, end)
                self._add(partial(read, start, stop), stop - start, stored.file)
        self._tallies.append((stored, tally, spans == [(0, stored.size)]))

    def _add_batch(self, batch: list[Range]) -> None:
        file = batch[0].file
        start, stop = batch[0].offset, batch[-1].offset + batch[-1].size
        start -= start % 64  # So that what is aligned in the file is aligned in memory.
        wanted = sum([stored.size for stored in batch if stored in self._small])
        # A mapping holds a descriptor, which slices in a thousand shards must not each take.
        mapped = self._mapped(file, start, stop - start) if wanted else None
        # Arrays share the batch's memory, unless that would keep much else alive.
        is_small = len(batch) == 1 or wanted <= requests.MAX_SHARED
        share = mapped is not None or (is_small and wanted >= 0.9 * (stop - start))
        kept = mapped or (memory.allocate(stop - start, start).data if share else None)

        def read() -> None:
            data = np.empty(stop - start, np.uint8).data if kept is None else kept
            if not mapped:
                self._files.readinto(file, start, data)
            self._unpack(batch, data, start, share)
            self._meter.advance(stop - start)

        self._add(read, stop - start, file)

    def _unpack(self, batch: list[Range], data: memoryview, base: int, share: bool) -> None:
        arrays, copies, loading = self._arrays, self._copies, self._small
        content = np.frombuffer(data, np.uint8)
        for stored in batch:
            start = stored.offset - base
            if stored.decode or stored.chunk_size or stored.big_endian:
                array = decode_range(stored, data[start : start + stored.size])
            else:
                dtype, checksum = stored.dtype, stored.checksum
                array = np.ndarray(stored.shape, dtype.numpy, content, start)
                if stored.crc is not None and stored.crc != checksum.update(
                    data[start : start + stored.size], checksum.initial
                ):
                    raise damaged(stored)
                if (not share or start % dtype.itemsize) and stored in loading:
                    array = array.copy()
            if copies:
                for box, out in copies.get(stored, ()):
                    out[...] = array if box is None else boxes.view(array, box)
                if stored not in loading:
                    continue
            arrays[stored] = array


def empty(stored: Stored, shape: tuple[int, ...], phase: int = 0) -> Array:
    """Returns an uninitialised array of `stored`'s type."""
    if isinstance(stored, Unreadable):
        stored.refuse()
    if not stored.dtype.itemsize:
        return np.empty(shape, stored.dtype.numpy)
    block = memory.allocate(math.prod(shape) * stored.dtype.itemsize, phase)
    return np.ndarray(shape, stored.dtype.numpy, block)
