"""The table of tensors: what every format's reader produces, and the engine consumes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.checksums import CRC32C, Checksum
from fsio.checkpoint.schema.dtypes import Array, DType, Shape, placeholder
from fsio.checkpoint.schema.manifest import Manifest
from fsio.errors import UnimplementedError, printable

_UNKNOWN = placeholder("unknown")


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


@dataclass(slots=True, eq=False)
class Encoded:
    """A tensor that only its format can read, such as a compressed one."""

    dtype: DType
    shape: Shape
    nbytes: int
    """The most that `decode` allocates for the whole tensor."""
    decode: Callable[[Box], Array]
    """Returns those elements, verified. It may be called from any thread."""
    checksummed: bool = False
    seekable: bool = True
    """Whether a part costs less to decode than the whole."""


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
class Sliced:
    """A tensor stored in pieces, each of which fills its extent."""

    dtype: DType
    shape: Shape
    extents: Sequence[Box]
    """Tensors that are cut alike may share this."""
    pieces: Sequence[Range | Encoded]

    @property
    def nbytes(self) -> int:
        if self.dtype.itemsize:
            return math.prod(self.shape) * self.dtype.itemsize
        return sum(piece.nbytes for piece in self.pieces)


Stored = Range | Encoded | Sliced


def pieces_of(stored: Stored) -> list[Range | Encoded]:
    """Returns the parts of a sliced tensor, or else the tensor itself."""
    return list(stored.pieces) if isinstance(stored, Sliced) else [stored]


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
    format: str | None = None
    """The format's name, where only the metadata tells it."""


@dataclass(frozen=True, slots=True, repr=False)
class TensorInfo:
    """A tensor's type and size. `type.name` names the type without importing ml_dtypes."""

    type: DType
    shape: Shape
    nbytes: int

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the loaded array: `object` for strings."""
        return self.type.numpy

    def __repr__(self) -> str:
        return f"TensorInfo(dtype={self.type.name}, shape={self.shape}, nbytes={self.nbytes})"
