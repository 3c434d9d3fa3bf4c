"""Deflate, with the size of its output fixed beforehand."""

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING

from fsio.errors import DataLossError
from fsio.plugin import MIB, Bytes

if TYPE_CHECKING:  # zlib-ng has the same interface, and is up to twice as fast.
    import zlib
else:
    from zlib_ng import zlib_ng as zlib

RAW, ZLIB = -zlib.MAX_WBITS, zlib.MAX_WBITS
"""A bare stream, as in a zip archive; and one with a header and a checksum, as in HDF5."""
GZIP = 16 + ZLIB
_STEP = 128 * 1024


def inflate(data: Bytes, size: int, framing: int) -> bytes:
    """Returns the `size` bytes that `data` holds, never producing more."""
    inflater = zlib.decompressobj(framing)
    try:
        content = inflater.decompress(data, size + 1)
    except zlib.error as error:
        raise _malformed(error) from None
    if len(content) != size or not inflater.eof:
        raise _wrong_size()
    return content


def inflating(pieces: Iterator[Bytes], size: int, framing: int) -> Iterator[bytes]:
    """Does `inflate` a piece at a time."""
    inflater = zlib.decompressobj(framing)
    # zlib copies the input that it has not used, so it is given a little at a time.
    steps = (memoryview(p)[at : at + _STEP] for p in pieces for at in range(0, len(p), _STEP))
    while not inflater.eof:
        data = inflater.unconsumed_tail or next(steps, b"")
        try:
            content = inflater.decompress(data, MIB)
        except zlib.error as error:
            raise _malformed(error) from None
        if len(content) > size or not (data or content):
            raise _wrong_size()
        size -= len(content)
        yield content
    collections.deque(steps, 0)
    if size:
        raise _wrong_size()


def inflate_start(data: Bytes, size: int) -> bytes:
    """Returns up to `size` bytes from the start of a bare stream."""
    try:
        return zlib.decompressobj(RAW).decompress(data, size)
    except zlib.error as error:
        raise _malformed(error) from None


def _wrong_size() -> DataLossError:
    return DataLossError("its compressed data does not have the size that it claims")


def _malformed(error: zlib.error) -> DataLossError:
    return DataLossError(f"its compressed data is malformed ({error})")
