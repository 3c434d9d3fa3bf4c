"""Zstandard, with a limit on its output fixed beforehand.

cramjam decodes into a buffer in one call, but only Python's own module can stop midway.
"""

import collections
import importlib
import sys
from collections.abc import Iterator

from fsio.errors import DataLossError
from fsio.plugin import MIB, Bytes

_STREAMING = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_STEP = 256 * 1024


def decode_into(data: Bytes, out: memoryview) -> None:
    """Fills `out` with just what `data` holds."""
    import cramjam

    try:
        size = cramjam.zstd.decompress_into(data, out)
    except cramjam.DecompressionError as error:
        raise DataLossError(f"its compressed data is malformed or too long ({error})") from None
    if size != len(out):
        raise _wrong_size()


def decoding(pieces: Iterator[Bytes], size: int) -> Iterator[bytes]:
    """Yields the `size` bytes that the pieces hold."""
    for content in frame(pieces):
        if (size := size - len(content)) < 0:
            break
        yield content
    if size:
        raise _wrong_size()


def frame(pieces: Iterator[Bytes]) -> Iterator[bytes]:
    """Yields a frame of unknown size, at most a MiB at a time."""
    zstd = importlib.import_module(_STREAMING)
    decoder = zstd.ZstdDecompressor()
    steps = (memoryview(p)[at : at + _STEP] for p in pieces for at in range(0, len(p), _STEP))
    while not decoder.eof:
        if (data := next(steps, None) if decoder.needs_input else b"") is None:
            raise _wrong_size()
        try:
            yield decoder.decompress(data, MIB)
        except zstd.ZstdError as error:
            raise DataLossError(f"its compressed data is malformed ({error})") from None
    collections.deque(steps, 0)


def _wrong_size() -> DataLossError:
    return DataLossError("its compressed data does not have the size that it claims")
