"""The table of tensors: what every format's reader produces, and the engine consumes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from fsio.checkpoint.schema.blocks import BlockType
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.checksums import CRC32C, Checksum
from fsio.checkpoint.schema.dtypes import Array, DType, Shape, placeholder
from fsio.checkpoint.schema.grid import Grid, chunk_rows
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.strides import Strides
from fsio.errors import DataLossError, UnimplementedError, printable

_UNKNOWN = placeholder("unknown")
_BLOCKS_READ_TOGETHER = 1 << 20


@dataclass(slots=True, eq=False)
class Range:
    """Bytes in one file: the elements in row-major order, unless there is a `decode`."""

    dtype: DType
    shape: Shape
    file: str
    offset: int
    size: int
    crc: int | None = None
    """The checksum of all the bytes."""
    big_endian: bool = False
    chunk_size: int = 0
    chunk_crcs: Sequence[int] = ()
    """One checksum for each `chunk_size` bytes, so that a slice can be verified alone."""
    checksum: Checksum = CRC32C
    decode: "Callable[[Range, memoryview], Array] | None" = None
    """Turns the bytes into the array, or raises `DataLossError`."""
    decoder_verifies: bool = False
    unpacked_size: int | None = None
    """The bytes that `decode` expands these to, if they are compressed."""

    @property
    def nbytes(self) -> int:
        return self.size if self.unpacked_size is None else self.unpacked_size

    @property
    def checksummed(self) -> bool:
        return self.crc is not None or bool(self.chunk_size) or self.decoder_verifies


@dataclass(frozen=True, slots=True)
class Blockwise:
    """The `decode` of a range of blocks that is too small to be worth a view."""

    blocks: BlockType

    def __call__(self, stored: Range, data: memoryview) -> Array:
        rows = np.frombuffer(data, np.uint8).reshape(-1, self.blocks.size)
        return self.blocks.decode(rows).reshape(stored.shape)


@dataclass(slots=True, eq=False)
class Encoded:
    """A tensor that only its format can read, such as a compressed one."""

    dtype: DType
    shape: Shape
    nbytes: int
    """The most that `decode` allocates for the whole tensor."""
    decode: Callable[[Box], Array] | None
    """Returns those elements, verified. It may be called from any thread."""
    checksummed: bool = False
    grain: Shape | None = None
    """The shape of the tiles that `decode` can give at their own cost, if less than the whole."""
    scan: Callable[[], Iterator[Array]] | None = None
    """Yields all the elements in order, in small stretches, and then verifies them."""
    blocks: BlockType | None = None
    """What it is listed as stored in, if not `dtype`."""


class Unreadable(Encoded):
    """A tensor that may well be sound, but that fsio cannot read. It keeps no other from loading.

    It is listed with what is known of it: its `nbytes` are those that the file has for it.
    """

    __slots__ = ("name", "reason", "verify")

    def __init__(
        self, name: str, reason: str, dtype: DType = _UNKNOWN, shape: Shape = (), nbytes: int = 0
    ) -> None:
        super().__init__(dtype, shape, nbytes, lambda _: self.refuse())
        self.name = name
        self.reason = printable(reason)
        self.verify: Callable[[], None] = lambda: None
        """Raises `DataLossError` if a checksum shows that its bytes are wrong after all."""

    def refuse(self) -> NoReturn:
        """Raises the error for an attempt to read it."""
        self.verify()
        message = f"tensor {self.name!r} cannot be read: {self.reason}; select the other tensors"
        raise UnimplementedError(message)


@dataclass(slots=True, eq=False)
class View:
    """Elements of a storage with one axis, which other views may share."""

    storage: Range | Grid | Encoded
    """Its elements have a fixed size. An encoded one has a `scan`."""
    strides: Strides

    @classmethod
    def of_blocks(cls, stored: Range, blocks: BlockType) -> "View":
        """Returns the tensor whose blocks fill a range, which must lie inside its file."""
        count = math.prod(stored.shape)
        step = stored.chunk_size or _BLOCKS_READ_TOGETHER // blocks.size * blocks.size
        step = step if stored.crc is None else max(stored.size, blocks.size)
        starts = np.arange(0, stored.size, step)
        sizes = np.minimum(step, stored.size - starts)
        chunks = chunk_rows(starts // step, stored.offset + starts, sizes)
        length = step // blocks.size * blocks.length
        grid = Grid(blocks.dtype, (count,), (length,), [stored.file], chunks, blocks=blocks)
        grid.cuts_edges = True
        if stored.chunk_size or stored.crc is not None:
            grid.checksum, chunks["crc"] = stored.checksum, stored.chunk_crcs or stored.crc
        return cls(grid, Strides.row_major(stored.shape))

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def shape(self) -> Shape:
        return self.strides.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def checksummed(self) -> bool:
        return self.storage.checksummed

    def check(self) -> None:
        """Raises unless it lies inside its storage."""
        offset, shape, steps = self.strides
        if len(steps) != len(shape) or min((offset, *steps)) < 0 or not self.dtype.itemsize:
            raise DataLossError(f"no {self.dtype} of shape {shape} has the strides {steps}")
        if math.prod(shape) and self.strides.stop > (count := math.prod(self.storage.shape)):
            raise DataLossError(f"it reaches beyond the {count:,} elements of its storage")


Piece = Range | Encoded | Grid | View


@dataclass(slots=True, eq=False)
class Sliced:
    """A tensor stored in pieces, each of which fills its extent."""

    dtype: DType
    shape: Shape
    extents: Sequence[Box]
    """Tensors that are cut alike may share this."""
    pieces: Sequence[Piece]

    @property
    def nbytes(self) -> int:
        if self.dtype.itemsize:
            return math.prod(self.shape) * self.dtype.itemsize
        return sum(piece.nbytes for piece in self.pieces)


Stored = Piece | Sliced


def pieces_of(stored: Stored) -> list[Range | Encoded | Grid]:
    """Returns what holds a tensor's bytes: its slices, its storage, or else itself."""
    pieces = stored.pieces if isinstance(stored, Sliced) else [stored]
    return [piece.storage if isinstance(piece, View) else piece for piece in pieces]


Scaffold = dict[str, dict[str, Array | np.dtype[Any]]]
"""The attributes of each HDF5 group and dataset, by path. A group's path ends in a slash.

An attribute with no value is just its dtype.
"""


@dataclass
class Table:
    """What a checkpoint claims to hold. Nothing in it is trusted until it has been validated."""

    tensors: Mapping[str, Stored]
    """Tied tensors are one object under several names. A long table comes as `Tensors`."""
    files: list[str]
    """The files that hold the checkpoint, starting with the one that names the others."""
    manifest: Manifest = field(default_factory=Manifest)
    verify: Callable[[], object] | None = None
    """Checks what is too costly to check on opening. It is called before any tensor is read."""
    scaffold: Callable[[], Scaffold] | None = None
    """Reads what an HDF5 file holds beside its tensors, for a conversion to keep."""
    internal: Mapping[str, Callable[[Array], object]] = field(default_factory=dict)
    """The tensors that are the format's own records, each with a check of what it says."""
    format: str | None = None
    """The format's name, where only the metadata tells it."""
    verify_rest: Callable[[], object] | None = None
    """Checks the parts of the files that no read would."""
    foreign: Mapping[str, bool] = field(default_factory=dict)
    """The unknown classes and functions that its pickles name: is each known to be harmless?"""
    has_literals: bool = False
    """Whether its tree holds Python values that have no tensor."""


@dataclass(frozen=True, slots=True, repr=False)
class TensorInfo:
    """A tensor's type and size. `type.name` names the type without importing ml_dtypes."""

    type: DType
    shape: Shape
    nbytes: int
    blocks: BlockType | None = None
    """The block type that it is stored as, if it is not stored as `type`."""

    @property
    def stored_type(self) -> str:
        return (self.blocks or self.type).name

    @property
    def stored_nbytes(self) -> int:
        """Its size in `stored_type`, before any compression."""
        blocks = self.blocks
        return math.prod(self.shape) // blocks.length * blocks.size if blocks else self.nbytes

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the loaded array: `object` for strings."""
        return self.type.numpy

    def __repr__(self) -> str:
        return f"TensorInfo(dtype={self.type.name}, shape={self.shape}, nbytes={self.nbytes})"
