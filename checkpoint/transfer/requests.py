"""Decides which stretches of a file to ask for."""

from collections.abc import Iterator
from operator import attrgetter

from fsio import store
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE

MAX_SHARED = 512 * 1024
"""The largest block that several arrays may share, and so the most that a small one keeps alive."""


def covering_spans(
    stored: Range, box: Box, first: int, last: int, dense: bool
) -> list[tuple[int, int]]:
    """Returns the byte spans of the checksum units that hold an element of `box`."""
    if stored.checksummed and not stored.chunk_size:
        return [(0, stored.size)]
    unit, itemsize = stored.chunk_size or CHUNK_SIZE, stored.dtype.itemsize
    if stored.checksummed:
        first, last = first - first % unit, min(last + -last % unit, stored.size)
    if dense:
        return [(first, last)]
    spans: list[tuple[int, int]] = []
    for start in range(first, last, unit):
        stop = min(start + unit, last)
        blocks = boxes.blocks(stored.shape, start // itemsize, stop // itemsize)
        if any(boxes.overlap(box, block) for block in blocks):
            joined = spans and spans[-1][1] == start
            spans.append((spans.pop()[0] if joined else start, stop))
    return spans


def batches(tensors: list[Range]) -> Iterator[list[Range]]:
    """Groups tensors that are close together in a file, and do not overlap."""
    by_file: dict[str, list[Range]] = {file: [] for file in {stored.file for stored in tensors}}
    for stored in tensors:
        by_file[stored.file].append(stored)
    for file, neighbours in by_file.items():
        tuning = store.tuning(file)
        # Where requests are cheap, each is small enough for its arrays to stay where they land.
        gap = tuning.read_gap
        read_size = min(tuning.read_size, MAX_SHARED) if gap < MAX_SHARED else tuning.read_size
        neighbours.sort(key=attrgetter("offset"))
        first, end, limit = 0, neighbours[0].offset, neighbours[0].offset + read_size
        for i, stored in enumerate(neighbours):
            offset = stored.offset
            if i and (not end <= offset <= end + gap or offset + stored.size > limit):
                yield neighbours[first:i]
                first, limit = i, offset + read_size
            end = offset + stored.size
        yield neighbours[first:]
