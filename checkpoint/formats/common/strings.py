"""A bundle's encodings of tensors whose elements vary in size.

    strings  = a varint length each, masked CRC32C of the lengths as uint32s, all the bytes
    variants = for each: varint length, message, masked CRC32C of everything so far

The entry's checksum covers the lengths as fixed-width integers, not as they are stored, so the
decoders verify it themselves.
"""

import io
import math
import struct
from typing import Literal

import numpy as np
import numpy.typing as npt

from fsio.checkpoint.formats.common import varints
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer.checksums import crc32c, mask
from fsio.errors import DataLossError, UnimplementedError

_RUN = 4096  # Strings handled together, so that they are still in cache when they are joined.
_MISMATCH = "its checksum does not match"


def encode_strings(array: Array) -> tuple[bytes, int]:
    """Returns the stored bytes of an object array of `bytes`, and its entry's checksum."""
    flat = array.reshape(-1)
    lengths = np.empty(flat.size, np.int64)
    runs = []
    for start in range(0, flat.size, _RUN):
        items = flat[start : start + _RUN].tolist()
        lengths[start : start + _RUN] = np.fromiter(map(len, items), np.int64, len(items))
        runs.append(b"".join(items))
    crc = _lengths_crc(lengths, "<")
    prefix = varints.encode_all(lengths)
    data = b"".join([prefix, struct.pack("<I", mask(crc)), *runs])
    return data, crc32c(memoryview(data)[len(prefix) :], crc)


def decode_strings(expected_crc: int | None, stored: Range, data: memoryview) -> Array:
    """Undoes `encode_strings`."""
    lengths, position = varints.decode_all(data, math.prod(stored.shape))
    start = position + 4
    if lengths.sum(dtype=np.float64) != len(data) - start:  # A float sum cannot wrap around.
        raise DataLossError("its string lengths do not add up to its size")
    order: Literal["<", ">"] = ">" if stored.big_endian else "<"
    crc = _lengths_crc(lengths, order)
    if data[position:start] != struct.pack(f"{order}I", mask(crc)):
        raise DataLossError(_MISMATCH)
    if expected_crc is not None and crc32c(data[position:], crc) != expected_crc:
        raise DataLossError(_MISMATCH)
    items = map(io.BytesIO(data[start:]).read, lengths.tolist())
    return np.fromiter(items, object, len(lengths)).reshape(stored.shape)


def _lengths_crc(lengths: npt.NDArray[np.int64], order: Literal["<", ">"]) -> int:
    if lengths.max(initial=0) < 2**32:
        return crc32c(lengths.astype(f"{order}u4"), 0)
    packed = (struct.pack(order + ("I" if n < 2**32 else "Q"), n) for n in lengths.tolist())
    return crc32c(b"".join(packed), 0)


def encode_variants(array: Array) -> tuple[bytes, int]:
    """Returns the stored bytes of an object array of messages, and its entry's checksum."""
    pieces = []
    crc = 0
    for message in array.flat:
        trailer, crc = _after_variant(message, crc)
        pieces += [varints.encode(len(message)), message, trailer]
    return b"".join(pieces), crc


def decode_variants(expected_crc: int, stored: Range, data: memoryview) -> Array:
    """Returns each element's `VariantTensorDataProto`, unparsed."""
    if stored.big_endian:
        raise UnimplementedError("a variant cannot be read in another byte order", stored.file)
    items = []
    position = crc = 0
    for _ in range(math.prod(stored.shape)):
        length, start = varints.decode(data, position)
        items.append(bytes(data[start : start + length]))
        trailer, crc = _after_variant(items[-1], crc)
        position = start + length + 4
        if data[position - 4 : position] != trailer:
            raise DataLossError(_MISMATCH)
    if position != len(data) or crc != expected_crc:
        raise DataLossError(_MISMATCH)
    return np.fromiter(items, object, len(items)).reshape(stored.shape)


def _after_variant(message: bytes, crc: int) -> tuple[bytes, int]:
    crc = crc32c(message, crc32c(struct.pack("<Q", len(message)), crc))
    trailer = struct.pack("<I", mask(crc))
    return trailer, crc32c(trailer, crc)
