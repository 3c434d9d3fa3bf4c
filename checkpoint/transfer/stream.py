"""Stored tensors as sources, so that a checkpoint of any size is scanned in bounded memory."""

import math
import threading
from collections.abc import Callable, Iterable
from functools import partial

from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.grid import Grid
from fsio.checkpoint.schema.table import Encoded, Range, Sliced, Stored, Unreadable, View
from fsio.checkpoint.transfer import bands, grids, memory, orders, ranges, read
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.sources import ArraySource, PiecedSource, Source
from fsio.errors import DataLossError
from fsio.plugin import MIB

_BATCH_BYTES = 4 * MIB


def sources(files: FileSet, tensors: Iterable[Stored]) -> dict[Stored, Source]:
    """Returns a source for each tensor. Read in this order, small ones share their requests."""
    return _Streams(files).sources(tensors)


class _Streams:
    def __init__(self, files: FileSet) -> None:
        self._files = files
        self._damage: dict[Range, DataLossError] = {}
        self._lock = threading.Lock()

    def sources(self, tensors: Iterable[Stored]) -> dict[Stored, Source]:
        found: dict[Stored, Source] = {}
        batch = _Batch(self._load)
        for stored in dict.fromkeys(tensors):
            if isinstance(stored, Unreadable):
                stored.refuse()
            if not math.prod(stored.shape):  # Nobody will read it, so a batch would be kept for it.
                found[stored] = ArraySource(stored.dtype, read.empty(stored, stored.shape))
            elif _streams(stored):
                found[stored] = self._streaming(stored)
            else:
                if batch.nbytes + stored.nbytes > _BATCH_BYTES:
                    batch = _Batch(self._load)
                found[stored] = batch.add(stored)
        return found

    def _alone(self, stored: Stored) -> Source:
        return self.sources([stored])[stored]

    def _streaming(self, stored: Stored) -> Source:
        if isinstance(stored, Range):
            return _RangeSource(self._files, stored)
        if isinstance(stored, Sliced) and not orders.is_in_thin_columns(stored):
            by_piece = self.sources(stored.pieces)
            pieces = zip(stored.extents, map(by_piece.__getitem__, stored.pieces), strict=True)
            return PiecedSource(stored.dtype, stored.shape, list(pieces))
        return bands.BandedSource(stored.dtype, stored.shape, partial(self._bands, stored))

    def _bands(self, stored: Sliced | View | Grid | Encoded) -> bands.Bands:
        if isinstance(stored, Sliced):
            return orders.by_slice(stored, self._fetch, self._alone)
        if isinstance(stored, View) and stored.strides.permutes(math.prod(stored.storage.shape)):
            return orders.permuted(stored, self._alone(stored.storage))
        if isinstance(stored, Encoded) and stored.scan:
            return bands.ready(ranges.scanned(stored))
        if isinstance(stored, Grid) and grids.has_huge_chunks(stored):
            return orders.by_chunk(stored, self._files)
        return orders.by_grain(stored, self._fetch)

    def _load(self, tensors: list[Stored]) -> dict[Stored, Array]:
        self._prepare_views(tensors)
        return read.load(self._files, tensors)

    def _fetch(self, wanted: list[tuple[Stored, Box | None, Array]]) -> None:
        self._prepare_views([stored for stored, _, _ in wanted])
        transfer = read.Transfer(self._files)
        for stored, box, out in wanted:
            transfer.fill(stored, out, box)
        transfer.run()

    def _prepare_views(self, tensors: list[Stored]) -> None:
        for stored in tensors:
            for piece in stored.pieces if isinstance(stored, Sliced) else [stored]:
                if isinstance(piece, View) and isinstance(piece.storage, Range):
                    self._divide_checksum(piece.storage)

    def _divide_checksum(self, storage: Range) -> None:
        """Verifies a storage once, and notes a checksum for each part, which can then be read."""
        if storage.crc is None or storage.size <= CHUNK_SIZE:
            return
        with self._lock:
            if not storage.chunk_size and storage not in self._damage:
                try:
                    storage.chunk_crcs = ranges.verify(self._files, storage).sums().chunk_crcs
                    storage.chunk_size = CHUNK_SIZE
                except DataLossError as error:
                    self._damage[storage] = error
            if storage in self._damage:
                raise self._damage[storage].with_traceback(None)


def _streams(stored: Stored) -> bool:
    if isinstance(stored, Encoded) and stored.scan:
        return True
    if stored.nbytes <= CHUNK_SIZE or not stored.dtype.itemsize:
        return False
    return not (isinstance(stored, Range) and stored.decode)


class _RangeSource(Source):
    """Reads exactly what is asked for. The read that completes a pass verifies all of it."""

    def __init__(self, files: FileSet, stored: Range) -> None:
        super().__init__(stored.dtype, stored.shape)
        self._files = files
        self._stored = stored
        self._tally = ranges.new_tally(stored)
        self._pass = _Countdown(stored)

    def read(self, start: int, stop: int) -> Array:
        itemsize, tally = self.dtype.itemsize, self._tally
        offset = self._stored.offset + start * itemsize
        buffer = memory.allocate((stop - start) * itemsize, 0 if offset % itemsize else offset).data
        flat = ranges.read_elements(self._files, self._stored, start * itemsize, buffer, tally)
        if self._pass.completed_by(stop - start):
            self._tally = ranges.new_tally(self._stored)
            ranges.check(self._stored, tally, complete=True)
        return flat


class _Batch:
    """Tensors that are read whole and together when one is first needed, and dropped once used."""

    def __init__(self, read: Callable[[list[Stored]], dict[Stored, Array]]) -> None:
        self.nbytes = 0
        self._read = read
        self._members: list[Stored] = []
        self._arrays: dict[Stored, Array] = {}
        self._lock = threading.Lock()

    def add(self, stored: Stored) -> Source:
        self._members.append(stored)
        self.nbytes += stored.nbytes
        return _BatchedSource(self, stored)

    def array(self, stored: Stored) -> Array:
        with self._lock:
            if not self._arrays:
                try:
                    self._arrays = self._read(self._members)
                except DataLossError:  # Go one by one, so that only the damaged tensor fails.
                    self._members = []
            if stored not in self._arrays:
                self._arrays |= self._read([stored])
            return self._arrays[stored]

    def drop(self, stored: Stored) -> None:
        with self._lock:
            self._arrays.pop(stored, None)


class _BatchedSource(Source):
    def __init__(self, batch: _Batch, stored: Stored) -> None:
        super().__init__(stored.dtype, stored.shape)
        self._batch = batch
        self._stored = stored
        self._pass = _Countdown(stored)

    def read(self, start: int, stop: int) -> Array:
        flat = self._batch.array(self._stored).reshape(-1)[start:stop]
        if self._pass.completed_by(stop - start):
            self._batch.drop(self._stored)
        return flat


class _Countdown:
    """Tells when every element of a tensor has been read once more."""

    def __init__(self, stored: Stored) -> None:
        self._count = self._left = math.prod(stored.shape)
        self._lock = threading.Lock()

    def completed_by(self, count: int) -> bool:
        with self._lock:
            self._left -= count
            if self._left > 0:
                return False
            self._left = self._count
            return True
