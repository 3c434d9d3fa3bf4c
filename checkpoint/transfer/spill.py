"""A temporary file, for what is stored in one order and needed in another."""

import contextlib
import io
import math
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from fsio import parallel
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.bands import Bands
from fsio.errors import ResourceExhaustedError
from fsio.plugin import MIB, Bytes

_LEAST_SLAB = 4 * MIB
_LEAST_PART = 32 * 1024


class Spill:
    """It has no name, and goes with the last reference to it. Safe across threads."""

    def __init__(self, size: int) -> None:
        """Memory stands in for a small file, and where no folder can be written."""
        self._size = size
        self._file: Any = io.BytesIO()
        if size > _LEAST_SLAB:
            with contextlib.suppress(OSError):
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, _discard, self._file)

    @classmethod
    def of(cls, pieces: Iterable[Bytes], size: int) -> "Spill":
        """Returns one that holds those pieces, which have that size in all."""
        spill, offset = cls(size), 0
        for piece in pieces:
            parallel.check_cancelled()
            spill.write(offset, piece)
            offset += len(piece)
        return spill

    def write(self, offset: int, data: Bytes) -> None:
        with self._at(offset):
            self._file.write(data)
            self._file.flush()

    def read(self, offset: int, size: int) -> bytes:
        with self._at(offset):
            return bytes(self._file.read(size))

    @contextlib.contextmanager
    def _at(self, offset: int) -> Iterator[None]:
        try:
            with self._lock:
                self._file.seek(offset)
                yield
        except OSError as error:
            raise ResourceExhaustedError(
                f"cannot keep {self._size:,} bytes in {tempfile.gettempdir()} while reading "
                f"({error.strerror}); set TMPDIR to a folder with more room"
            ) from None


def _discard(file: Any) -> None:
    with contextlib.suppress(OSError):  # A write that failed is tried again.
        file.close()


def slab_length(dtype: DType, shape: Shape) -> int:
    """Returns how many elements to move at a time, such that time stays linear in the size.

    Every slab may have a part in every band, and those parts must not get small.
    """
    size = math.prod(shape) * dtype.itemsize
    return max(max(_LEAST_SLAB, math.isqrt(size * _LEAST_PART)) // dtype.itemsize, 1)


def reordered(dtype: DType, shape: Shape, slabs: Iterable[tuple[Box, Array]]) -> Bands:
    """Yields a tensor's bands, given boxes that make it up in any order.

    Each band has its own stretch of the file, where its parts of the slabs follow one another.
    """
    bands = list(boxes.tiles(shape, boxes.block_within(shape, slab_length(dtype, shape))))
    starts = [boxes.bounds(band, shape)[0] * dtype.itemsize for band in bands]
    spill, ends, extents = Spill(math.prod(shape) * dtype.itemsize), starts.copy(), []
    band_finder = boxes.Finder(bands)
    for extent, slab in slabs:
        parallel.check_cancelled()
        extents.append(extent)
        for number in band_finder.touching(extent):
            if common := boxes.overlap(bands[number], extent):
                part = np.empty(boxes.shape_of(common[1]), dtype.numpy)
                memory.copy(part, boxes.view(slab, common[1]))
                spill.write(ends[number], memory.flat_bytes(part))
                ends[number] += part.nbytes
    slab_finder = boxes.Finder(extents)

    def assemble(band: Box, start: int) -> Array:
        out = np.empty(boxes.shape_of(band), dtype.numpy)
        data, position = spill.read(start, out.nbytes), 0
        for number in slab_finder.touching(band):
            if common := boxes.overlap(band, extents[number]):
                part = boxes.view(out, common[0])
                part[...] = np.ndarray(part.shape, out.dtype, data, position)
                position += part.nbytes
        return out

    for band, start in zip(bands, starts, strict=True):
        yield math.prod(boxes.shape_of(band)), partial(assemble, band, start)
