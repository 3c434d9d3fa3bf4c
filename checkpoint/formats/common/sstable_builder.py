"""Builds the table file that `sstable` describes."""

import bisect
import functools
import io
import itertools
import struct

from fsio.checkpoint.formats.common import varints
from fsio.checkpoint.formats.common.sstable import FOOTER_SIZE, MAGIC, PLAIN, Record
from fsio.checkpoint.transfer.checksums import crc32c, mask

_BLOCK_SIZE = 256 * 1024
_RESTART_INTERVAL = 16
_RECORDS_AT_ONCE = 4096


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
