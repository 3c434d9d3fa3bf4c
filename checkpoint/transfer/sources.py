"""Tensors that give their elements a stretch at a time, so that no copy of the whole is needed."""

import abc
import math

import numpy as np

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.dtypes import BY_NAME, Array, DType, Shape
from fsio.checkpoint.transfer import memory


class Source(abc.ABC):
    """A tensor on its way to a file or a report. Tied tensors are one source.

    A pass reads each element once, in any order and on any thread. A stretch may be unverified
    until the pass is complete, so nothing that was read may be published before then.
    """

    __slots__ = ("dtype", "shape", "size")

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = math.prod(shape) * dtype.itemsize
        """Its bytes; 0 for strings, which have no size until they are encoded."""

    @abc.abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Returns those row-major elements: flat, contiguous, and not to be changed."""

    def read_into(self, start: int, flat: Array) -> None:
        """Does `read` for as many elements as `flat` has room for."""
        flat.view(np.uint8)[:] = self.read(start, start + flat.size).view(np.uint8)

    def read_all(self) -> Array:
        """Makes a whole pass. The result is C-contiguous and has the tensor's shape."""
        return self.read(0, math.prod(self.shape)).reshape(self.shape)


class ArraySource(Source):
    """An array in memory, of any layout and byte order."""

    __slots__ = ("array",)

    def __init__(self, dtype: DType, array: Array) -> None:
        self.dtype = dtype
        self.shape = array.shape
        self.size = array.size * dtype.itemsize
        self.array = array

    def read(self, start: int, stop: int) -> Array:
        if self.array.flags.c_contiguous and self.array.dtype.isnative:
            return self.array.reshape(-1)[start:stop]
        flat = np.empty(stop - start, self.array.dtype.newbyteorder("="))
        for block, part in boxes.split(flat, self.shape, start):
            memory.copy(part, boxes.view(self.array, block))
        return flat

    def read_all(self) -> Array:
        array = self.array
        if not self.size:  # Strings are gone through more than once, and must not change between.
            return array.copy()
        return array if array.flags.c_contiguous and array.dtype.isnative else super().read_all()


class PiecedSource(Source):
    """A tensor in pieces, each with the box that it fills. It can be read if they cover it.

    A row-major stretch of a tensor is a row-major stretch of each piece that it crosses.
    """

    __slots__ = ("_finder", "pieces")

    def __init__(self, dtype: DType, shape: Shape, pieces: list[tuple[boxes.Box, Source]]) -> None:
        super().__init__(dtype, shape)
        self.pieces = pieces
        self._finder: boxes.Finder | None = None

    def read(self, start: int, stop: int) -> Array:
        finder = self._finder = self._finder or boxes.Finder([box for box, _ in self.pieces])
        flat = np.empty(stop - start, self.dtype.numpy)
        for block, part in boxes.split(flat, self.shape, start):
            for number in finder.touching(block):
                extent, piece = self.pieces[number]
                if common := boxes.overlap(block, extent):
                    target = boxes.view(part, common[0])
                    elements = piece.read(*boxes.bounds(common[1], piece.shape))
                    target[...] = elements.reshape(target.shape)
        return flat


def bytes_source(data: bytes | bytearray) -> ArraySource:
    """Returns a source of those bytes, for headers and encoded tensors."""
    return ArraySource(BY_NAME["uint8"], np.frombuffer(data, np.uint8))
