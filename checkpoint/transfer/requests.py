"""Decides which stretches of a file to ask for."""

import bisect
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.columns import Ints
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE
from fsio.plugin import Tuning

_MOST_PADDING = 64 * 1024
_MOST_SPANS = 8192  # In one stretch, so that the objects made for them stay in cache.


class Job(NamedTuple):
    """One read, with whatever is done with its bytes. It has a `start` if it reads just those."""

    run: Callable[[], None]
    size: int
    file: str = ""
    start: int = -1


def streams(jobs: list[Job], tuning: Tuning) -> list[list[Job]]:
    """Groups the jobs that follow each other in a file, and leaves work for every thread."""
    if not tuning.stream_size:
        return [[job] for job in jobs]
    share = sum(job.size for job in jobs) // tuning.concurrency + 1
    size = min(max(share, tuning.read_gap), tuning.stream_size)
    groups: list[list[Job]] = []
    done, last = 0, None
    for job in sorted(jobs, key=lambda job: (job.file, job.start)):
        if (
            last is None
            or last.start < 0
            or last.file != job.file
            or not 0 <= job.start - last.start - last.size <= _MOST_PADDING
            or done // size > (done - last.size) // size
        ):
            groups.append([])
        groups[-1].append(job)
        done, last = done + job.size, job
    return groups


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


def runs(starts: Ints, stops: Ints, gap: int, most: int) -> Iterator[tuple[int, int, slice]]:
    """Joins spans, sorted by their starts, into stretches of `most` bytes with no wider `gap`.

    Yields each stretch's start and stop, and which of the spans it holds: at least one.
    """
    reach = np.maximum.accumulate(stops)
    breaks = [*((starts[1:] > reach[:-1] + gap).nonzero()[0] + 1).tolist(), len(starts)]
    first = 0
    while first < len(starts):
        start = int(starts[first])
        fitting = int(reach.searchsorted(start + most, "right"))
        unbroken = breaks[bisect.bisect_right(breaks, first)]
        last = max(first + 1, min(fitting, unbroken, first + _MOST_SPANS))
        yield start, int(stops[first:last].max()), slice(first, last)
        first = last
