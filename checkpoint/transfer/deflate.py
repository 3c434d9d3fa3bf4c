"""Deflate, with the size of its output fixed beforehand."""

import zlib
from collections.abc import Iterator

from fsio.errors import DataLossError
from fsio.plugin import Bytes

RAW, ZLIB = -zlib.MAX_WBITS, zlib.MAX_WBITS
"""A bare stream, as in a zip archive; and one with a header and a checksum, as in HDF5."""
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


class Inflater:
    """Inflates a bare stream of any length, which comes in pieces."""

    def __init__(self, pieces: Iterator[Bytes]) -> None:
        # zlib copies the input that it has not used, so it is given a little at a time.
        self._pieces = (
            memoryview(piece)[at : at + _STEP]
            for piece in pieces
            for at in range(0, len(piece), _STEP)
        )
        self._inflater = zlib.decompressobj(RAW)

    def read(self, size: int) -> bytes:
        """Returns the next `size` bytes."""
        if len(content := self._up_to(size)) < size:
            raise _wrong_size()
        return content

    def finish(self) -> None:
        """Raises unless the stream ends here."""
        if self._up_to(1) or not self._inflater.eof:
            raise _wrong_size()

    def _up_to(self, size: int) -> bytes:
        parts, inflater = [], self._inflater
        while size and not inflater.eof:
            data = inflater.unconsumed_tail or next(self._pieces, b"")
            try:
                parts.append(inflater.decompress(data, size))
            except zlib.error as error:
                raise _malformed(error) from None
            if not data and not parts[-1]:
                break
            size -= len(parts[-1])
        return b"".join(parts)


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
