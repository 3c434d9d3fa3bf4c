"""Streams a block that is too large to hold. TensorFlow ends a block at its first large record."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fsio.checkpoint.formats.common import sstable, varints
from fsio.checkpoint.formats.v1 import records
from fsio.checkpoint.schema import dtypes, tensor_proto
from fsio.checkpoint.schema.checksums import CRC32C
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorProto
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer import ranges
from fsio.checkpoint.transfer.checksums import crc32c, unmask
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError
from fsio.plugin import MIB

LEAST_SIZE = 8 * MIB

_STEP = 4 * MIB
_VARINT_STEP = MIB // 2  # Protobuf takes up to 16 bytes for each that it is given.
_LONGEST_VARINT = 10


class _Outline(NamedTuple):
    """What the start of a block says. None of it has been verified."""

    head: bytes
    values: dict[bytes, slice]
    """Where each record's value is. Only the last goes on beyond the head."""
    crc: int


class LargeBlock:
    """Its methods return None where it is not laid out as TensorFlow does, and must be held."""

    def __init__(self, files: FileSet, uri: str, handle: sstable.Handle, listed: int) -> None:
        """`listed` is the size of the list of tensors, if that is in this block."""
        self._files = files
        self._uri = uri
        self._offset, self._size = handle
        self._head_size = min(listed + MIB, self._size)
        self._verified_head: int | None = None

    def record(self, key: bytes) -> memoryview | None:
        """Returns a small record, verified."""
        outline = self._outline()
        if not outline or key not in outline.values or outline.values[key].stop > self._head_size:
            return None
        if (crc := crc32c(outline.head, 0)) != self._verified_head:
            self._verify_from(self._head_size, crc, outline)
            self._verified_head = crc
        return memoryview(outline.head)[outline.values[key]]

    def values(self, key: bytes, dtype: DType, count: int) -> Iterator[Array] | None:
        """Returns the values of the large record, which are verified after the last of them."""
        outline = self._outline()
        if not outline or key not in outline.values or outline.values[key].stop <= self._head_size:
            return None
        place = outline.values[key]
        packed = records.packed_field(memoryview(outline.head)[place], place.stop - place.start)
        if packed is None:
            return None
        return self._stream(outline, packed[0], place.start + packed[1], place.stop, dtype, count)

    def _stream(
        self, outline: _Outline, field: int, start: int, stop: int, dtype: DType, count: int
    ) -> Iterator[Array]:
        crc, is_raw = crc32c(outline.head[:start], 0), records.is_raw(field, dtype)
        while start < stop:
            data = self._read(start, min(_STEP if is_raw else _VARINT_STEP, stop - start))
            if is_raw:
                flat = np.frombuffer(data, dtype.numpy, len(data) // dtype.itemsize)
                used = flat.nbytes
            else:
                flat, used = _parse_varints(field, data, dtype)
            if not 0 < flat.size <= count:
                break
            crc = crc32c(memoryview(data)[:used], crc)
            start, count = start + used, count - flat.size
            yield flat
        self._verify_from(start, crc, outline)
        if count or start < stop:
            raise DataLossError("the values that are stored do not match its shape", self._uri)

    def _verify_from(self, start: int, crc: int, outline: _Outline) -> None:
        size = self._size + 1 - start  # The checksum covers the byte for the compression.
        rest = Range(dtypes.BY_NAME["uint8"], (size,), self._uri, self._offset + start, size)
        rest.crc, rest.checksum = outline.crc, CRC32C._replace(initial=crc)
        ranges.verify(self._files, rest)

    def _outline(self) -> _Outline | None:
        tail = self._read(self._size - 4, 4 + sstable.TRAILER_SIZE)
        if tail[4] != sstable.PLAIN:
            return None
        end = self._size - 4 * (1 + int.from_bytes(tail[:4], "little"))
        head, values, key, position = self._read(0, self._head_size), {}, b"", 0
        key_bytes = 0
        while position < min(end, len(head) - 3 * _LONGEST_VARINT):
            shared, position = varints.decode(head, position)
            fresh, position = varints.decode(head, position)
            size, position = varints.decode(head, position)
            key = key[:shared] + head[position : position + fresh]
            key_bytes += len(key)
            if len(key) != shared + fresh or key in values or key_bytes > LEAST_SIZE:
                return None
            values[key] = slice(position + fresh, position := position + fresh + size)
        crc = unmask(int.from_bytes(tail[5:], "little"))
        return _Outline(head, values, crc) if position == end else None

    def _read(self, start: int, size: int) -> bytes:
        return self._files.read(self._uri, self._offset + start, size)


def _parse_varints(field: int, data: bytes, dtype: DType) -> tuple[Array, int]:
    """Returns the values that end within `data`, and the bytes that they take."""
    whole = data.rstrip(bytes(range(0x80, 0x100)))
    message = varints.encode(field << 3 | records.DELIMITED) + varints.encode(len(whole)) + whole
    return tensor_proto.listed_values(TensorProto.FromString(message), dtype), len(whole)
