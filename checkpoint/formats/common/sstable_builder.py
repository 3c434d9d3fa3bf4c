"""Builds the table file that `sstable` describes."""

import bisect
import functools
import itertools
import struct

from fsio.checkpoint.formats.common import varints
from fsio.checkpoint.formats.common.sstable import FOOTER_SIZE, MAGIC, PLAIN, Record
from fsio.checkpoint.transfer.checksums import crc32c, mask

_BLOCK_SIZE = 256 * 1024
_RESTART_INTERVAL = 16


def build_table(records: list[Record]) -> bytes:
    """Returns the table of `records`, whose keys are unique and sorted. No prefix is shared."""
    content = bytearray()

    def add_block(encoded: list[bytes], restart_interval: int) -> bytes:
        restarts = [0, *itertools.accumulate(map(len, encoded[:-1]))][::restart_interval]
        tail = struct.pack(f"<{len(restarts) + 1}IB", *restarts, len(restarts), PLAIN)
        block = b"".join([*encoded, tail])
        handle = varints.encode(len(content)) + varints.encode(len(block) - 1)
        content.extend(block + struct.pack("<I", mask(crc32c(block, 0))))
        return handle

    encoded = _encode(records)
    offsets = [0, *itertools.accumulate(map(len, encoded))]
    index = []
    first = 0
    while first < len(records):
        last = min(bisect.bisect_left(offsets, offsets[first] + _BLOCK_SIZE), len(records))
        index.append((records[last - 1][0], add_block(encoded[first:last], _RESTART_INTERVAL)))
        first = last
    handles = add_block([], 1) + add_block(_encode(index), 1)
    return bytes(content + handles.ljust(FOOTER_SIZE - len(MAGIC), b"\0") + MAGIC)


def _encode(records: list[Record]) -> list[bytes]:
    length = functools.cache(varints.encode)
    return [b"".join((b"\0", length(len(k)), length(len(v)), k, v)) for k, v in records]
