"""Writes one file in parallel parts.

Each part is copied first, and the copy is both checksummed and sent. So the checksums hold even if
another thread changes an array meanwhile, and a disk can take the part with no page cache.
"""

import bisect
import dataclasses
from collections.abc import Callable

import numpy as np

from fsio import parallel, store
from fsio.checkpoint.schema.checksums import CRC32C, Checksum
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.checksums import Sums, Tally
from fsio.checkpoint.transfer.sources import Source
from fsio.plugin import MIB, Bytes, WriteOptions
from fsio.progress import Meter, Progress

_LEAST_COPIED_ALONE = 32 * 1024  # Smaller tensors cost less to join than to copy one by one.
_LEAST_IN_FLIGHT = 96 * MIB

Head = Callable[[list[Sums]], bytes]


class Layout:
    """Where each source goes in a file. The gaps between them are zeros."""

    def __init__(self, head_size: int = 0) -> None:
        """Reserves `head_size` bytes for a header that is made last, as it holds the checksums."""
        self.head_size = self.size = head_size
        self.tail_size = 0
        self.sources: list[Source] = []
        self.offsets: list[int] = []

    def add(self, source: Source, alignment: int) -> int:
        """Places `source` next and returns its offset. The item size must divide `alignment`."""
        offset = self.size + -self.size % alignment
        self.sources.append(source)
        self.offsets.append(offset)
        self.size = offset + source.size
        return offset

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
) -> list[Sums]:
    """Publishes the file whole or not at all, and returns each source's checksums, in order."""
    part_size = -(-store.part_size(uri, layout.size) // MIB) * MIB  # No element straddles two.
    room = max(_LEAST_IN_FLIGHT, layout.size // 32) // part_size
    workers = min(store.tuning(uri).workers(layout.size), max(room, 2))
    options = dataclasses.replace(options, size=layout.size)
    parts = _Parts(layout, checksum)
    meter = Meter(progress, layout.size)
    end = layout.size - layout.tail_size

    if layout.size <= part_size:
        body = parts.gather(layout.head_size, memory.allocate(end - layout.head_size).data)
        sums = parts.sums()
        store.put(uri, [head(sums), body, tail(sums)], options)
        meter.advance(layout.size)
        return sums

    with store.uploading(uri, options) as upload:
        held: dict[int, memoryview] = {}
        scratch = memory.Scratch()

        def send(start: int) -> None:
            stop = min(start + part_size, layout.size)
            first, last = max(start, layout.head_size), min(stop, end)
            if start < layout.head_size or stop > end:
                held[start] = parts.gather(first, memory.allocate(max(last - first, 0)).data)
            else:
                body = parts.gather(start, scratch.take(stop - start))
                upload.write(start // part_size, start, [body])
            meter.advance(stop - start)

        parallel.for_each(send, range(0, layout.size, part_size), workers)
        sums = parts.sums()
        header, trailer = head(sums), tail(sums)
        for start, body in held.items():
            stop = start + part_size
            late = trailer[max(start - end, 0) : max(stop - end, 0)]
            upload.write(start // part_size, start, [header[start:stop], body, late])
    return sums


class _Parts:
    """Assembles any stretch of a layout, and keeps the checksums of what has gone by."""

    def __init__(self, layout: Layout, checksum: Checksum) -> None:
        self._layout = layout
        self._checksum = checksum
        self._crcs = [0] * len(layout.sources)
        self._tallies: dict[int, Tally] = {}

    def gather(self, start: int, part: memoryview) -> memoryview:
        """Fills `part` with the bytes from `start`, and returns it."""
        sources, offsets, stop = self._layout.sources, self._layout.offsets, start + len(part)
        small: list[Array | Bytes] = []
        whole: list[int] = []
        position = filled = start
        first = max(bisect.bisect_left(offsets, start) - 1, 0)
        for i in range(first, bisect.bisect_left(offsets, stop) if part else 0):
            source, offset = sources[i], offsets[i]
            end = offset + source.size
            if end <= position:
                continue
            if offset > position:
                small.append(bytes(offset - position))
            if offset >= start and end <= stop and source.size < _LEAST_COPIED_ALONE:
                small.append(source.read_all())
                whole.append(i)
            else:
                begin, end = max(offset, start), min(end, stop)
                part[filled - start : begin - start] = _join(small)
                self._copy_stretch(i, begin - offset, part[begin - start : end - start])
                small, filled = [], end
            position = end
        part[filled - start :] = _join([*small, bytes(stop - position)])
        for i in whole:
            at = offsets[i] - start
            self._crcs[i] = self._checksum.update(part[at : at + sources[i].size], 0)
        return part

    def _copy_stretch(self, i: int, start: int, target: memoryview) -> None:
        source = self._layout.sources[i]
        itemsize = source.dtype.itemsize
        elements = source.read(start // itemsize, (start + len(target)) // itemsize)
        np.frombuffer(target, np.uint8)[:] = elements.view(np.uint8)
        self._tallies.setdefault(i, Tally(source.size, self._checksum)).add(start, target)

    def sums(self) -> list[Sums]:
        found = list(map(Sums, self._crcs))
        for i, tally in self._tallies.items():
            found[i] = tally.sums()
        return found


def _join(pieces: list[Array | Bytes]) -> bytes:
    return b"".join(pieces)  # type: ignore[arg-type]  # Arrays are buffers; the stubs say so from 3.12.
