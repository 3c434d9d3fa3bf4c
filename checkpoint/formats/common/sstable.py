"""LevelDB's table file: a bundle's index, and the whole of a V1 checkpoint.

    file    = data blocks, metaindex block, index block, footer
    block   = records, uint32 restart offsets, uint32 count; then a type byte and a masked CRC32C
    record  = varint bytes shared with the last key, new key bytes, value bytes; key; value
    footer  = metaindex handle, index handle, zeros to 40 bytes, magic
    handle  = varint offset, varint size

The index block has one record for each data block: a key at or above its last, and its handle.
"""

import bisect
import functools
import io
import itertools
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from fsio.checkpoint.formats.common import varints
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.transfer.checksums import crc32c, mask
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError
from fsio.plugin import Bytes

MAGIC = bytes.fromhex("57fb808b247547db")
FOOTER_SIZE = 48
TRAILER_SIZE = 5

PLAIN, _SNAPPY = 0, 1
_MAX_EXPANSION = 32  # Snappy cannot reach 22, and TensorFlow's shared prefixes stay under 16.
_MOST_PARSED = 80  # Bytes of keys and objects for each byte of a block.

_BLOCK_SIZE = 256 * 1024
_RESTART_INTERVAL = 16
_RECORDS_AT_ONCE = 4096

_Data = TypeVar("_Data", bytes, memoryview)

Record = tuple[bytes, bytes]
ReadRange = Callable[[int, int], bytes]
"""Returns the file's bytes for an offset and a size."""


class Handle(NamedTuple):
    """Where a block is. The size leaves out its trailer."""

    offset: int
    size: int


def is_table(uri: str, files: FileSet) -> bool:
    """Whether a file ends as a table does."""
    size = files.size(uri)
    return size > FOOTER_SIZE and files.read(uri, size - len(MAGIC), len(MAGIC)) == MAGIC


def data_blocks(read: ReadRange, file_size: int) -> list[tuple[bytes, Handle]]:
    """Returns each data block's handle, after a key that is at or above all of its own."""
    if file_size < FOOTER_SIZE:
        raise DataLossError("the file is empty" if not file_size else "the file is cut short")
    end = file_size - FOOTER_SIZE
    footer = read(end, FOOTER_SIZE)
    if not footer.endswith(MAGIC):
        raise DataLossError("the file is cut short, or is not a TensorFlow checkpoint index")
    metaindex, position = _handle(footer, 0, end)
    index, _ = _handle(footer, position, end)
    read_block(read, metaindex)

    blocks = []
    free_from = 0
    for key, value in read_block(read, index):
        handle, _ = _handle(value, 0, end)
        if handle.offset < free_from:
            raise DataLossError("the table's blocks overlap")
        free_from = handle.offset + handle.size + TRAILER_SIZE
        blocks.append((key, handle))
    return blocks


def _handle(data: bytes, position: int, end: int) -> tuple[Handle, int]:
    offset, position = varints.decode(data, position)
    size, position = varints.decode(data, position)
    if offset + size + TRAILER_SIZE > end:
        raise DataLossError("a block of the table lies outside the file")
    return Handle(offset, size), position


def read_block(read: ReadRange, handle: Handle) -> list[Record]:
    """Returns the records of one block, verified."""
    return parse_block(bytes(_unpacked(read(handle.offset, handle.size + TRAILER_SIZE))))


def view_block(stored: memoryview) -> list[tuple[bytes, memoryview]]:
    """Does `read_block` for a block with its trailer in memory, without copying the values."""
    return parse_block(memoryview(_unpacked(stored)))


def _unpacked(stored: Bytes) -> Bytes:
    if mask(crc32c(memoryview(stored)[:-4], 0)) != int.from_bytes(stored[-4:], "little"):
        raise DataLossError("a block's checksum does not match; the file is damaged")
    block, compression = stored[:-TRAILER_SIZE], stored[-TRAILER_SIZE]
    if compression not in (PLAIN, _SNAPPY):
        raise DataLossError(f"a block has the unknown compression {compression}")
    return _unsnappy(block) if compression == _SNAPPY else block


def _unsnappy(block: Bytes) -> bytes:
    import cramjam

    if varints.decode(block, 0)[0] > _MAX_EXPANSION * len(block):
        raise DataLossError("a Snappy block claims an impossible size")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise DataLossError(f"a Snappy block is malformed: {error}") from None


def parse_block(block: _Data) -> list[tuple[bytes, _Data]]:
    """Returns the records of an unpacked block."""
    end = len(block) - 4 * (1 + int.from_bytes(block[-4:], "little"))
    if end < 0:
        raise DataLossError("a block of the table is malformed")
    records = []
    key = b""
    position = 0
    may_share = _MAX_EXPANSION * len(block)
    while position < end:
        shared, fresh, size = block[position : position + 3]
        if shared | fresh | size < 0x80:
            position += 3
        else:
            shared, position = varints.decode(block, position)
            fresh, position = varints.decode(block, position)
            size, position = varints.decode(block, position)
        middle = position + fresh
        if shared:
            may_share -= shared
            if shared > len(key) or may_share < 0:
                raise DataLossError("a key of the table is malformed")
            key = key[:shared] + block[position:middle]
        else:
            key = b"" + block[position:middle]  # As bytes, even from a view.
        position = middle + size
        records.append((key, block[middle:position]))
    if position != end:
        raise DataLossError("a record runs past the end of its block")
    return records


def blocks(content: bytes, policy: Policy = DEFAULT) -> Iterator[Bytes]:
    """Yields the data blocks of a whole table, verified and unpacked."""
    view = memoryview(content)
    for _, (offset, size) in data_blocks(lambda at, n: content[at : at + n], len(content)):
        if content[offset + size] == _SNAPPY:  # It multiplies what keys can share.
            unpacked = min(varints.decode(content, offset)[0], _MAX_EXPANSION * size)
            policy.check_metadata(_MOST_PARSED * unpacked, "a compressed block of the index")
        yield _unpacked(view[offset : offset + size + TRAILER_SIZE])


def parse(content: bytes) -> Iterator[list[Record]]:
    """Yields the records of a whole table, a block at a time."""
    return (parse_block(bytes(block)) for block in blocks(content))


def build_table(records: list[Record]) -> bytes:
    """Returns the table of `records`, whose keys are unique and sorted. No prefix is shared."""
    content = io.BytesIO()

    def add_block(encoded: list[bytes], restarts: list[int]) -> bytes:
        tail = struct.pack(f"<{len(restarts) + 1}IB", *restarts, len(restarts), PLAIN)
        block = b"".join([*encoded, tail])
        handle = varints.encode(content.tell()) + varints.encode(len(block) - 1)
        content.writelines([block, struct.pack("<I", mask(crc32c(block, 0)))])
        return handle

    index = []
    for start in range(0, len(records), _RECORDS_AT_ONCE):
        batch = records[start : start + _RECORDS_AT_ONCE]
        encoded, offsets = _encode(batch)
        first = 0
        while first < len(batch):
            last = min(bisect.bisect_left(offsets, offsets[first] + _BLOCK_SIZE), len(batch))
            restarts = [at - offsets[first] for at in offsets[first:last:_RESTART_INTERVAL]]
            index.append((batch[last - 1][0], add_block(encoded[first:last], restarts)))
            first = last
    encoded, offsets = _encode(index)
    handles = add_block([], [0]) + add_block(encoded, offsets[:-1] or [0])
    content.write(handles.ljust(FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC)
    return content.getvalue()


def _encode(records: list[Record]) -> tuple[list[bytes], list[int]]:
    """Returns the records' bytes, and where each would start and the last end if joined."""
    encoded = [_lengths(len(key), len(value)) + key + value for key, value in records]
    return encoded, [0, *itertools.accumulate(map(len, encoded))]


@functools.lru_cache(4096)
def _lengths(key_size: int, value_size: int) -> bytes:
    return b"\0" + varints.encode(key_size) + varints.encode(value_size)
