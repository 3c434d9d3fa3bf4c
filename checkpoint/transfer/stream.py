"""Stored tensors as sources, so that a checkpoint of any size is scanned in bounded memory."""

import math
import threading
from collections.abc import Iterable

import numpy as np

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.table import Encoded, Range, Sliced, Stored, Unreadable
from fsio.checkpoint.transfer import ranges, read
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.sources import ArraySource, PiecedSource, Source
from fsio.errors import DataLossError
from fsio.plugin import MIB

_BATCH_BYTES = 4 * MIB


def sources(files: FileSet, tensors: Iterable[Stored]) -> dict[Stored, Source]:
    """Returns a source for each tensor. Read in this order, small ones share their requests."""
    found: dict[Stored, Source] = {}
    batch = _Batch(files)
    for stored in dict.fromkeys(tensors):
        if isinstance(stored, Unreadable):
            stored.refuse()
        if not math.prod(stored.shape):  # Nobody will read it, so a batch would be kept for it.
            found[stored] = ArraySource(stored.dtype, read.empty(stored, stored.shape))
            continue
        if _streams(stored):
            found[stored] = _streaming_source(files, stored)
            continue
        if batch.nbytes + stored.nbytes > _BATCH_BYTES:
            batch = _Batch(files)
        found[stored] = batch.add(stored)
    return found


def _streams(stored: Stored) -> bool:
    if stored.nbytes <= CHUNK_SIZE or not stored.dtype.itemsize:
        return False
    if isinstance(stored, Range):
        return stored.decode is None
    return not _is_in_thin_columns(stored) if isinstance(stored, Sliced) else stored.seekable


def _is_in_thin_columns(stored: Sliced) -> bool:
    """Every stretch would visit all such pieces, and they would all be held until the last."""
    return all(
        piece.nbytes <= CHUNK_SIZE and len(extent[0]) == stored.shape[0] > 1
        for extent, piece in zip(stored.extents, stored.pieces, strict=True)
    )


def _streaming_source(files: FileSet, stored: Stored) -> Source:
    if isinstance(stored, Range):
        return _RangeSource(files, stored)
    if isinstance(stored, Encoded):
        return _EncodedSource(stored)
    by_piece = sources(files, stored.pieces)
    pieces = [
        (extent, by_piece[piece])
        for extent, piece in zip(stored.extents, stored.pieces, strict=True)
    ]
    return PiecedSource(stored.dtype, stored.shape, pieces)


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
        buffer = np.empty((stop - start) * itemsize, np.uint8).data
        flat = ranges.read_elements(self._files, self._stored, start * itemsize, buffer, tally)
        if self._pass.completed_by(stop - start):
            self._tally = ranges.new_tally(self._stored)
            ranges.check(self._stored, tally, complete=True)
        return flat


class _EncodedSource(Source):
    def __init__(self, stored: Encoded) -> None:
        super().__init__(stored.dtype, stored.shape)
        self._stored = stored

    def read(self, start: int, stop: int) -> Array:
        flat = np.empty(stop - start, self.dtype.numpy)
        for block, part in boxes.split(flat, self.shape, start):
            part[...] = self._stored.decode(block)
        return flat


class _Batch:
    """Tensors that are read whole and together when one is first needed, and dropped once used."""

    def __init__(self, files: FileSet) -> None:
        self.nbytes = 0
        self._files = files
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

    def _read(self, members: list[Stored]) -> dict[Stored, Array]:
        transfer = read.Transfer(self._files)
        transfer.load(members)
        return transfer.run()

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
