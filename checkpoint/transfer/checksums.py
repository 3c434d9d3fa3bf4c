"""CRCs of data that is seen in pieces, in any order, on several threads."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from fsio.checkpoint.schema.checksums import CRC32C, Checksum
from fsio.checkpoint.schema.dtypes import Array
from fsio.plugin import MIB, Bytes

CHUNK_SIZE = MIB
"""fsio stores a checksum for each such stretch of a larger tensor."""

_MASK_DELTA = 0xA282EAD8
_WORD = 0xFFFFFFFF

_Crcs = TypeVar("_Crcs", int, Array)


def crc32c(data: Bytes | Array, crc: int = 0) -> int:
    """Continues `crc`."""
    return CRC32C.update(data, crc)


def mask(crc: _Crcs) -> _Crcs:
    """Returns a CRC, or an array of them, as TensorFlow stores it."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _WORD


def unmask(masked: Any) -> Any:
    """Undoes `mask`, for an int or a column of int64s."""
    rotated = (masked - _MASK_DELTA) & _WORD
    return (rotated >> 17 | rotated << 15) & _WORD


class Sums(NamedTuple):
    """The checksum of a tensor, and of each `CHUNK_SIZE` bytes if it has more than that."""

    crc: int
    chunk_crcs: Sequence[int] = ()


class Tally:
    """The running checksums of one tensor. Each byte is added once."""

    def __init__(self, size: int, checksum: Checksum, chunk_size: int = CHUNK_SIZE) -> None:
        self._size = size
        self._checksum = checksum
        self._chunk_size = chunk_size
        self._fragments: list[tuple[int, int, int]] = []

    def add(self, offset: int, data: memoryview) -> None:
        """Takes in the bytes at `offset`."""
        done = 0
        while done < len(data):
            piece = data[done : done + self._chunk_size - (offset + done) % self._chunk_size]
            self._fragments.append((offset + done, len(piece), self._checksum.update(piece, 0)))
            done += len(piece)

    def chunks(self) -> dict[int, int]:
        """Returns the checksums of the chunks that were added, by chunk number."""
        found: dict[int, int] = {}
        for offset, size, crc in sorted(self._fragments):
            number = offset // self._chunk_size
            found[number] = self._checksum.combine(found.get(number, 0), crc, size)
        return found

    def sums(self) -> Sums:
        """Returns the checksums of the completed tensor."""
        total = self._checksum.initial
        for _, size, crc in sorted(self._fragments):
            total = self._checksum.combine(total, crc, size)
        return Sums(total, list(self.chunks().values()) if self._size > self._chunk_size else ())
