"""The encodings that a grid's chunks can have."""

from typing import Any

import numpy as np

from fsio.checkpoint.schema.grid import Codec
from fsio.checkpoint.transfer import deflate
from fsio.errors import DataLossError

_MODULUS = 0xFFFF
_ROW_LENGTH = 512  # A square of words stays in the cache, and none of its sums overflows.


def shuffled(width: int) -> Codec:
    """The first bytes of all the elements, then the second ones; and last, any odd bytes."""

    def unshuffle(data: memoryview, size: int) -> memoryview:
        lanes, out = np.frombuffer(data, np.uint8), np.empty(size, np.uint8)
        count = size // width
        end = count * width
        if count < 16 * width:
            out[:end].reshape(count, width)[...] = lanes[:end].reshape(width, count).T
        else:  # numpy is slow along a short last axis.
            for lane in range(width):
                out[lane:end:width] = lanes[lane * count : (lane + 1) * count]
        out[end:] = lanes[end:]
        return out.data

    return Codec(unshuffle)


def byte_order(stored_as: np.dtype[Any]) -> Codec:
    """Elements, or fields of records, that are not in the machine's order."""
    native = stored_as.newbyteorder("=")
    return Codec(lambda data, _: np.frombuffer(data, stored_as).astype(native).view(np.uint8).data)


def _without_fletcher32(data: memoryview, size: int) -> memoryview:
    """HDF5 sums big-endian words. Swapping the words swaps the sums, as its old releases did."""
    if len(data) != size + 4:
        raise DataLossError("a chunk does not have the size that it claims")
    sums = np.array(_fletcher32(data[:size]), "<u2")
    if data[size:] not in (sums.byteswap().tobytes(), sums.tobytes()):
        raise DataLossError("its checksum does not match")
    return data[:size]


def _fletcher32(data: memoryview) -> tuple[int, int]:
    """Returns the sum of the little-endian words, and the sum of its running values."""
    words = np.frombuffer(data, "<u2", len(data) // 2)
    total = running = 0
    while words.size:  # A table's row and column sums give both in two quick passes.
        width = min(words.size, _ROW_LENGTH)
        height = min(words.size // width, _ROW_LENGTH)
        table, words = words[: height * width].reshape(height, width), words[height * width :]
        table = table.astype(np.uint32)
        rows, columns = np.einsum("ij->i", table), np.einsum("ij->j", table)
        running += table.size * total + width * int(rows @ np.arange(height - 1, -1, -1))
        running += int(columns @ np.arange(width, 0, -1))
        total += int(rows.sum(dtype=np.int64))
    if len(data) % 2:
        total += data[-1]
        running += total
    return ((total - 1) % _MODULUS + 1, (running - 1) % _MODULUS + 1) if total else (0, 0)


ZLIB = Codec(lambda data, size: memoryview(deflate.inflate(data, size, deflate.ZLIB)), None, True)
FLETCHER32 = Codec(_without_fletcher32, 4, True)
