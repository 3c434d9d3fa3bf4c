"""Deflate, with the size of its output fixed beforehand."""

import zlib

from fsio.errors import DataLossError
from fsio.plugin import Bytes

RAW, ZLIB = -zlib.MAX_WBITS, zlib.MAX_WBITS
"""A bare stream, as in a zip archive; and one with a header and a checksum, as in HDF5."""


def inflate(data: Bytes, size: int, framing: int) -> bytes:
    """Returns the `size` bytes that `data` holds, never producing more."""
    inflater = zlib.decompressobj(framing)
    try:
        content = inflater.decompress(data, size + 1)
    except zlib.error as error:
        raise _malformed(error) from None
    if len(content) != size or not inflater.eof:
        raise DataLossError("its compressed data does not have the size that it claims")
    return content


def inflate_start(data: Bytes, size: int) -> bytes:
    """Returns up to `size` bytes from the start of a bare stream."""
    try:
        return zlib.decompressobj(RAW).decompress(data, size)
    except zlib.error as error:
        raise _malformed(error) from None


def _malformed(error: zlib.error) -> DataLossError:
    return DataLossError(f"its compressed data is malformed ({error})")
