"""A tensor that is stored as a grid of chunks, each encoded by itself."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from fsio.checkpoint.schema.blocks import BlockType
from fsio.checkpoint.schema.checksums import Checksum
from fsio.checkpoint.schema.damage import cut_short, missing_shard
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.errors import DataLossError
from fsio.plugin import Bytes

CHUNK = np.dtype([(name, np.int64) for name in ("number", "file", "offset", "size", "crc")])
"""A chunk's row-major `number` in the grid, and its bytes in `Grid.files[file]`."""
HELD = -1
"""The `file` of a chunk whose bytes are in `Grid.held`."""

_LARGEST_CHUNK = 2**48


class Codec(NamedTuple):
    """One step from a chunk's stored bytes towards its elements."""

    decode: Callable[[memoryview, int], memoryview]
    """Returns just that many bytes, never having made more, or raises `DataLossError`."""
    stream: Callable[[Iterator[Bytes], int], Iterator[Bytes]] | None = None
    """Does the same in pieces, for a chunk that is too large to hold. It uses up its input."""
    overhead: int | None = 0
    """The bytes that encoding adds. It is None for compression, which a chunk has once at most."""
    verifies: bool = False
    decode_into: Callable[[memoryview, memoryview], None] | None = None
    """Does `decode` straight into a buffer of that size."""


@dataclass(slots=True, eq=False)
class Grid:
    """Chunks of one shape, whose elements are in row-major order once they are decoded."""

    dtype: DType
    shape: Shape
    chunk_shape: Shape
    files: Sequence[str]
    chunks: Array
    """A `CHUNK` for each that is stored, by rising number."""
    _: KW_ONLY
    codecs: Sequence[Codec] = ()
    """In the order of encoding."""
    blocks: BlockType | None = None
    """What the codecs give, if not elements. No block straddles two rows of a chunk."""
    checksum: Checksum | None = None
    """That of each chunk's `crc`, which covers its stored bytes."""
    cuts_edges: bool = False
    """Whether a chunk at a far edge is stored without the part that lies outside the tensor."""
    fill: bytes | None = None
    """The element that a missing chunk is made of. Without one, none may be missing."""
    is_verified: bool = False
    """Whether `Table.verify` covers it."""
    held: bytes = b""
    """The chunks that came with the metadata, for which the last of `files` answers."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def checksummed(self) -> bool:
        return bool(self.checksum) or self.is_verified or any(c.verifies for c in self.codecs)

    @property
    def is_raw(self) -> bool:
        """Whether any part of a chunk can be read alone."""
        return not (self.codecs or self.blocks or self.checksum or self.held)

    @property
    def streams(self) -> bool:
        """Whether a chunk must be decoded from its start, but need not be held."""
        return not (self.is_raw or self.blocks) and all(codec.stream for codec in self.codecs)

    @property
    def chunk_nbytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    @property
    def counts(self) -> Shape:
        """The number of chunks along each axis."""
        return tuple(-(-size // n) for size, n in zip(self.shape, self.chunk_shape, strict=True))

    def corners(self, numbers: Array) -> Array:
        """Returns a row for each of those chunks: the index of its first element."""
        return np.array(np.unravel_index(numbers, self.counts)).T * self.chunk_shape

    def shapes(self, corners: Array) -> Array:
        """Returns a row for each of those chunks: the shape in which it is stored."""
        if self.cuts_edges:
            return np.asarray(np.minimum(self.chunk_shape, self.shape - corners))
        return np.full(corners.shape, self.chunk_shape)

    def packed_size(self, count: int | Array) -> int | Array:
        """Returns the bytes that the codecs must give for that many elements."""
        if self.blocks:
            return count // self.blocks.length * self.blocks.size
        return count * self.dtype.itemsize

    def check(self, sizes: Mapping[str, int]) -> None:
        """Raises unless the chunks fit the shape, which must be sound, and files of those sizes."""
        self._check_geometry()
        numbers, count = self.chunks["number"], math.prod(self.counts)
        if len(numbers) < count and (self.fill is None or len(self.fill) != self.dtype.itemsize):
            raise DataLossError(f"{count - len(numbers):,} of its {count:,} chunks are missing")
        if len(numbers):
            if numbers[0] < 0 or numbers[-1] >= count or (numbers[1:] <= numbers[:-1]).any():
                raise DataLossError("a chunk is listed twice, or lies outside the tensor")
            self._check_places(sizes)
            self._check_sizes()

    def _check_geometry(self) -> None:
        shape, chunk = self.shape, self.chunk_shape
        if (
            len(chunk) != len(shape)
            or min(chunk, default=0) < 1
            or not 0 < self.chunk_nbytes < _LARGEST_CHUNK
        ):
            raise DataLossError(f"chunks of the shape {chunk} cannot make up {shape}")
        if self.blocks and (chunk[-1] % self.blocks.length or shape[-1] % self.blocks.length):
            raise DataLossError(f"blocks of {self.blocks.name} cannot make up {shape}")
        if [codec.overhead for codec in self.codecs].count(None) > 1:
            raise DataLossError("its chunks are compressed twice")

    def _check_places(self, sizes: Mapping[str, int]) -> None:
        file, offset, size = self.chunks["file"], self.chunks["offset"], self.chunks["size"]
        least = min(file.min() + bool(self.held), offset.min(), size.min())
        if least < 0 or file.max() >= len(self.files):
            raise DataLossError("a chunk lies outside the checkpoint")
        ends = np.array([*(sizes.get(uri, -1) for uri in self.files), len(self.held)])[file]
        for at in np.flatnonzero(offset > ends - size)[:1]:
            uri, end = self.files[file[at]], int(offset[at]) + int(size[at])
            raise cut_short(uri, sizes[uri], end) if uri in sizes else missing_shard(uri)

    def _check_sizes(self) -> None:
        if all(codec.overhead is not None for codec in self.codecs):
            counts = self.shapes(self.corners(self.chunks["number"])).prod(axis=1)
            needed = self.packed_size(counts) + sum(codec.overhead or 0 for codec in self.codecs)
            for size in self.chunks["size"][self.chunks["size"] != needed][:1]:
                raise DataLossError(f"a chunk of {size:,} bytes does not match its shape")


def chunk_rows(numbers: Array | list[int], offsets: npt.ArrayLike, sizes: npt.ArrayLike) -> Array:
    """Returns a `CHUNK` for each, in the first file and with no checksum."""
    chunks = np.zeros(len(numbers), CHUNK)
    chunks["number"], chunks["offset"], chunks["size"] = numbers, offsets, sizes
    return chunks
