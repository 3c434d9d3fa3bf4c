"""The encodings that a grid's chunks can have."""

import itertools
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from fsio.checkpoint.schema.grid import Codec
from fsio.checkpoint.transfer import deflate, memory, zstd
from fsio.checkpoint.transfer.spill import Spill
from fsio.errors import DataLossError
from fsio.plugin import MIB, Bytes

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

    def stream(pieces: Iterator[Bytes], size: int) -> Iterator[Bytes]:
        spill, count, step = Spill.of(pieces, size), size // width, MIB // width + 1
        for start in range(0, count, step):
            length = min(step, count - start)
            lanes = b"".join(spill.read(lane * count + start, length) for lane in range(width))
            yield unshuffle(memoryview(lanes), len(lanes))
        yield spill.read(count * width, size % width)

    return Codec(unshuffle, stream)


def byte_order(stored_as: np.dtype[Any]) -> Codec:
    """Elements, or fields of records, that are not in the machine's order."""
    native, step = stored_as.newbyteorder("="), MIB + -MIB % stored_as.itemsize

    def swap(data: Bytes, _: int = 0) -> memoryview:
        return np.frombuffer(data, stored_as).astype(native).view(np.uint8).data

    return Codec(swap, lambda pieces, _: map(swap, memory.recut(pieces, itertools.repeat(step))))


def _without_fletcher32(data: memoryview, size: int) -> memoryview:
    _compare(_fletcher32(data[:size]), data[size:])
    return data[:size]


def _stream_fletcher32(pieces: Iterator[Bytes], size: int) -> Iterator[Bytes]:
    sums, stored = (0, 0), b""
    for piece in memory.recut(pieces, itertools.repeat(MIB)):
        data, stored = memoryview(piece)[:size], stored + piece[size:]
        sums, size = _fletcher32(data, *sums), size - len(data)
        yield data
    _compare(sums, stored)


def _compare(sums: tuple[int, int], stored: Bytes) -> None:
    """HDF5 sums big-endian words. Swapping the words swaps the sums, as its old releases did."""
    if stored not in (struct.pack(">2H", *sums), struct.pack("<2H", *sums)):
        raise DataLossError("its checksum does not match")


def _fletcher32(data: memoryview, total: int = 0, running: int = 0) -> tuple[int, int]:
    """Adds to the sum of the little-endian words, and to the sum of its running values."""
    words = np.frombuffer(data, "<u2", len(data) // 2)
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


def _deflated(framing: int) -> Codec:
    return Codec(
        lambda data, size: memoryview(deflate.inflate(data, size, framing)),
        lambda pieces, size: deflate.inflating(pieces, size, framing),
        overhead=None,
        verifies=True,
    )


def _from_zstd(data: memoryview, size: int) -> memoryview:
    zstd.decode_into(data, out := memory.allocate(size).data)
    return out


ZLIB, GZIP = _deflated(deflate.ZLIB), _deflated(deflate.GZIP)
ZSTD = Codec(_from_zstd, zstd.decoding, overhead=None, decode_into=zstd.decode_into)
FLETCHER32 = Codec(_without_fletcher32, _stream_fletcher32, overhead=4, verifies=True)
