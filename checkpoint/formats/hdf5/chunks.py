"""Chunked HDF5 datasets, read through the engine: plain, deflated, or shuffled and deflated."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer import deflate
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.ranges import DamagedTensorError
from fsio.checkpoint.transfer.read import Transfer, empty
from fsio.errors import DataLossError

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3


class _Cut(NamedTuple):
    """What one chunk gives to a read, along one axis."""

    start: int
    in_result: range
    in_chunk: range


def _cuts(wanted: range, step: int) -> list[_Cut]:
    starts = range(wanted.start - wanted.start % step, wanted.stop, step)
    found = ((start, boxes.overlap((wanted,), (range(start, start + step),))) for start in starts)
    return [_Cut(start, common[0][0], common[1][0]) for start, common in found if common]


class Chunks:
    """A grid of equal chunks. Those at the far edges are stored in full too."""

    def __init__(
        self,
        files: FileSet,
        file: str,
        dtype: DType,
        stored_as: np.dtype[Any],
        shape: Shape,
        filters: list[int],
        places: dict[Shape, tuple[int, int]],
    ) -> None:
        """`places` has the offset and size of each chunk, by its first element."""
        self._files = files
        self._file = file
        self._dtype = dtype
        self._stored_as = stored_as
        self._shape = shape
        self._size = math.prod(shape) * stored_as.itemsize
        self._filters = filters
        self._is_plain = not filters and stored_as.isnative
        self._places = places
        if not filters and (wrong := {size for _, size in places.values()} - {self._size}):
            raise DataLossError(f"a chunk has {min(wrong):,} bytes, not {self._size:,}")

    def covers(self, shape: Shape) -> bool:
        """Whether every chunk of a dataset of that shape is there."""
        starts = [range(0, size, step) for size, step in zip(shape, self._shape, strict=True)]
        return math.prod(map(len, starts)) == len(self._places) and all(
            map(self._places.__contains__, itertools.product(*starts))
        )

    def read(self, name: str, box: Box) -> Array:
        """Returns those elements of the dataset, which errors call `name`."""
        out = empty(self._range(self._shape, 0, 0), boxes.shape_of(box))
        transfer = Transfer(self._files)
        *outer, last = map(_cuts, box, self._shape)
        for row in itertools.product(*outer):
            for first, count in self._runs(row, last):
                self._fill(transfer, out, [*row, first], count)
        try:
            transfer.run()
        except DamagedTensorError as error:
            raise DataLossError(f"tensor {name!r} is damaged: {error.message}", error.uri) from None
        return out

    def _runs(self, row: Sequence[_Cut], cuts: list[_Cut]) -> list[tuple[_Cut, int]]:
        """Counts the plain chunks that follow each other in the file too, to be read as one."""
        corner = tuple(cut.start for cut in row)
        runs: list[tuple[_Cut, int]] = []
        end = None
        for cut in cuts:
            offset, size = self._places[*corner, cut.start]
            is_whole = self._is_plain and len(cut.in_chunk) == self._shape[-1]
            first, count = runs.pop() if is_whole and offset == end else (cut, 0)
            runs.append((first, count + 1))
            end = offset + size if is_whole else None
        return runs

    def _fill(self, transfer: Transfer, out: Array, cuts: list[_Cut], count: int) -> None:
        """Asks for `count` chunks along the last axis, as one array with an axis in front."""
        corner, (*rows, columns), in_chunk = zip(*cuts, strict=True)
        offset, size = self._places[corner]
        part = boxes.view(out, (*rows, range(columns.start, columns.start + count * len(columns))))
        target = part.reshape(*part.shape[:-1], count, -1).transpose(-2, *range(len(rows)), -1)
        stored = self._range((count, *self._shape), offset, count * size)
        transfer.fill(stored, target, (range(count), *in_chunk))

    def _range(self, shape: Shape, offset: int, size: int) -> Range:
        decode = None if self._is_plain else self._unpack
        return Range(self._dtype, shape, self._file, offset, size, decode=decode)

    def _unpack(self, stored: Range, data: memoryview) -> Array:
        content = deflate.inflate(data, self._size, deflate.ZLIB) if self._filters else data
        flat = np.frombuffer(content, np.uint8)
        if SHUFFLE in self._filters:
            flat = np.stack(list(flat.reshape(self._stored_as.itemsize, -1)), axis=1)
        array = np.ndarray(stored.shape, self._stored_as, flat)
        return array.astype(self._stored_as.newbyteorder("="), copy=False).view(stored.dtype.numpy)
