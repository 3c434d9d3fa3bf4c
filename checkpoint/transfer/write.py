"""Writes one file in parallel parts.

Each part is copied first, and the copy is both checksummed and sent. So the checksums hold even if
another thread changes an array meanwhile, and a disk can take the part with no page cache.
"""

import dataclasses
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fsio import parallel, store
from fsio.checkpoint.schema.checksums import CRC32C, Checksum
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.checksums import Tally
from fsio.checkpoint.transfer.sources import Source
from fsio.errors import AbortedError
from fsio.plugin import MIB, WriteOptions
from fsio.progress import Meter, Progress

_LEAST_TALLIED = 128 * 1024  # For a smaller tensor, a second copy costs less than a tally.
_LEAST_IN_FLIGHT = 96 * MIB


class FileSums(NamedTuple):
    """The checksum of each source in a layout, and by row, those of the chunks of large ones."""

    crcs: Array
    chunk_crcs: dict[int, Sequence[int]]


Head = Callable[[FileSums], bytes]


class Layout:
    """Where each source goes in a file. The gaps between them are zeros."""

    def __init__(self, head_size: int = 0) -> None:
        """Reserves `head_size` bytes for a header that is made last, as it holds the checksums."""
        self.head_size = self.size = head_size
        self.tail_size = 0
        self.sources: list[Source] = []
        self.offsets = array("q")

    def add(self, source: Source, alignment: int) -> int:
        """Places `source` next and returns its offset. The item size must divide `alignment`."""
        self.add_all([source], [alignment])
        return self.offsets[-1]

    def add_all(self, sources: list[Source], alignments: Iterable[int]) -> None:
        """Does `add` for each."""
        offset = self.size
        for source, alignment in zip(sources, alignments, strict=True):
            offset += -offset % alignment
            self.offsets.append(offset)
            offset += source.size
        self.sources += sources
        self.size = offset

    def reserve_tail(self, size: int) -> int:
        """Ends the file with `size` bytes that are made last too, and returns their offset."""
        self.tail_size = size
        self.size += size
        return self.size - size


def write_file(
    uri: str,
    layout: Layout,
    options: WriteOptions,
    head: Head = lambda sums: b"",
    checksum: Checksum = CRC32C,
    progress: Progress | None = None,
    tail: Head = lambda sums: b"",
) -> FileSums:
    """Publishes the file whole or not at all, and returns its sources' checksums."""
    part_size = -(-store.part_size(uri, layout.size) // MIB) * MIB  # No element straddles two.
    options = dataclasses.replace(options, size=layout.size)
    parts, meter = _Parts(layout, checksum, head, tail), Meter(progress, layout.size)
    if layout.size <= part_size:
        whole = parts.gather(0, memory.allocate(layout.size).data)
        sums = parts.finish()
        store.put(uri, [parts.with_ends(0, whole)], options)
        meter.advance(layout.size)
        return sums

    starts, scratch = range(0, layout.size, part_size), memory.Scratch()
    room = max(_LEAST_IN_FLIGHT, layout.size // 32) // part_size
    workers = min(store.tuning(uri).workers(layout.size), max(room, 2))
    held: dict[int, memoryview] = {}

    def gather(start: int) -> memoryview:
        return parts.gather(start, scratch.take(min(part_size, layout.size - start)))

    def send(start: int) -> None:
        size = min(part_size, layout.size - start)
        if parts.awaits_sums(start, size):
            held[start] = parts.gather(start, memory.allocate(size).data)
        else:
            part = parts.with_ends(start, gather(start))
            upload.wait_for_turn(start // part_size)
            upload.write(start // part_size, start, [part])
        meter.advance(size)

    with store.uploading(uri, options) as upload:
        if upload.in_order and layout.head_size:  # It cannot come last, so sum everything first.
            parallel.for_each(gather, starts, workers)
            parts.finish()
        sent_header = parts.header
        parallel.for_each(send, starts, workers)
        sums = parts.finish()
        if sent_header and sent_header != parts.header:
            raise AbortedError("an array changed while it was being saved", uri)
        for start, part in sorted(held.items()):
            upload.write(start // part_size, start, [parts.with_ends(start, part)])
    return sums


class _Parts:
    """Assembles any stretch of a layout, and keeps the checksums of what has gone by."""

    def __init__(self, layout: Layout, checksum: Checksum, head: Head, tail: Head) -> None:
        self.header = self._trailer = b""
        self._head, self._tail = head, tail
        self._head_size, self._tail_start = layout.head_size, layout.size - layout.tail_size
        self._sources = layout.sources
        self._starts = np.array(layout.offsets, np.int64)
        self._stops = self._starts + np.array([source.size for source in layout.sources], np.int64)
        self._checksum = checksum
        self._crcs = np.zeros(len(layout.sources), np.uint32)
        self._tallies: dict[int, Tally] = {}

    def gather(self, start: int, part: memoryview) -> memoryview:
        """Fills `part` with the bytes from `start`, and returns it. Sources are read in order."""
        first = int(self._stops.searchsorted(start, "right"))
        last = max(first, int(self._starts.searchsorted(start + len(part))))
        starts, stops = self._starts[first:last] - start, self._stops[first:last] - start
        gaps = np.array([np.append(0, stops), np.append(starts, len(part))])
        for begin, end in gaps[:, gaps[0] < gaps[1]].T.tolist():
            part[begin:end] = bytes(end - begin)
        is_tallied = (stops - starts >= _LEAST_TALLIED) | (starts < 0) | (stops > len(part))
        sources, crcs, update = self._sources, self._crcs.data, self._checksum.update
        rows = zip(range(first, last), starts.data, stops.data, is_tallied.data, strict=True)
        for row, begin, end, tallied in rows:
            if tallied:
                self._copy(row, max(-begin, 0), part[max(begin, 0) : end])
            else:
                part[begin:end] = data = sources[row].read_all().tobytes()
                crcs[row] = update(data, 0)
        return part

    def _copy(self, row: int, start: int, target: memoryview) -> None:
        """Fills `target` with one source's bytes from `start`."""
        source = self._sources[row]
        source.read_into(start // source.dtype.itemsize, np.frombuffer(target, source.dtype.numpy))
        self._tallies.setdefault(row, Tally(source.size, self._checksum)).add(start, target)

    def finish(self) -> FileSums:
        """Ends a pass over all the parts: returns its checksums, and makes the file's two ends."""
        chunk_crcs = {}
        for row, tally in self._tallies.items():
            self._crcs[row], chunk_crcs[row] = tally.sums()
        self._tallies = {}
        sums = FileSums(self._crcs, {row: crcs for row, crcs in chunk_crcs.items() if crcs})
        self.header, self._trailer = self._head(sums), self._tail(sums)
        return sums

    def awaits_sums(self, start: int, size: int) -> bool:
        """Whether that stretch has bytes that only `finish` can make."""
        return (start < self._head_size and not self.header) or start + size > self._tail_start

    def with_ends(self, start: int, part: memoryview) -> memoryview:
        """Puts in `part` its share of the header and the trailer, and returns it."""
        early, into_tail = self.header[start : start + len(part)], start - self._tail_start
        late = self._trailer[max(into_tail, 0) : max(into_tail + len(part), 0)]
        part[: len(early)], part[len(part) - len(late) :] = early, late
        return part
