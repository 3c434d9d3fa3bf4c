"""Chunked HDF5 datasets, read through the engine: plain, deflated, or shuffled and deflated."""

import itertools
import math
from typing import Any

import numpy as np

from fsio.checkpoint import boxes
from fsio.checkpoint.boxes import Box
from fsio.checkpoint.dtypes import Array, DType, Shape
from fsio.checkpoint.formats import deflate
from fsio.checkpoint.table import Range
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.read import DamagedTensorError, Transfer, empty
from fsio.errors import DataLossError

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3


class Chunks:
    """A grid of equal chunks. Those at the far edges are stored in full too."""

    def __init__(
        self,
        files: FileSet,
        dtype: DType,
        stored_as: np.dtype[Any],
        shape: Shape,
        filters: list[int],
    ) -> None:
        self._files = files
        self._dtype = dtype
        self._stored_as = stored_as
        self._shape = shape
        self._size = math.prod(shape) * stored_as.itemsize
        self._filters = filters
        self._ranges: dict[Shape, Range] = {}

    def add(self, corner: Shape, file: str, offset: int, size: int) -> None:
        """Notes where the chunk that starts at element `corner` is."""
        if not self._filters and size != self._size:
            raise DataLossError(f"a chunk has {size:,} bytes, not {self._size:,}")
        stored = self._ranges[corner] = Range(self._dtype, self._shape, file, offset, size)
        if self._filters or not self._stored_as.isnative:
            stored.decode = self._unpack

    def covers(self, shape: Shape) -> bool:
        """Whether every chunk of a dataset of that shape is there."""
        counts = (-(-size // step) for size, step in zip(shape, self._shape, strict=True))
        return math.prod(counts) == len(self._ranges) and all(
            corner in self._ranges for corner in self._corners(boxes.whole(shape))
        )

    def read(self, name: str, box: Box) -> Array:
        """Returns those elements of the dataset, which errors call `name`."""
        out = empty(next(iter(self._ranges.values())), boxes.shape_of(box))
        transfer = Transfer(self._files)
        for corner in self._corners(box):
            extent = tuple(range(at, at + n) for at, n in zip(corner, self._shape, strict=True))
            if common := boxes.overlap(box, extent):
                transfer.fill(self._ranges[corner], boxes.view(out, common[0]), common[1])
        try:
            transfer.run()
        except DamagedTensorError as error:
            raise DataLossError(f"tensor {name!r} is damaged: {error.message}", error.uri) from None
        return out

    def _corners(self, box: Box) -> "itertools.product[Shape]":
        starts = (
            range(span.start - span.start % step, span.stop, step)
            for span, step in zip(box, self._shape, strict=True)
        )
        return itertools.product(*starts)

    def _unpack(self, stored: Range, data: memoryview) -> Array:
        content = deflate.inflate(data, self._size, deflate.ZLIB) if self._filters else data
        flat = np.frombuffer(content, np.uint8)
        if SHUFFLE in self._filters:
            flat = np.stack(list(flat.reshape(self._stored_as.itemsize, -1)), axis=1)
        array = np.ndarray(self._shape, self._stored_as, flat)
        return array.astype(self._stored_as.newbyteorder("="), copy=False).view(stored.dtype.numpy)
