"""Writes one file in parallel parts, checksumming each stretch while it is in cache."""

import bisect
import dataclasses
from collections.abc import Callable

from fsio import parallel, store
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.transfer import Meter, Progress, memory
from fsio.checkpoint.transfer.checksums import CRC32C, Checksum, Sums, Tally
from fsio.checkpoint.transfer.sources import Source
from fsio.plugin import MIB, Bytes, WriteOptions

_LEAST_SENT_ALONE = 32 * 1024  # Smaller tensors cost less to join than to hand over one by one.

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
    workers = store.tuning(uri).workers(layout.size)
    part_size = -(-store.part_size(uri, layout.size) // MIB) * MIB  # No element straddles two.
    options = dataclasses.replace(options, size=layout.size)
    parts = _Parts(layout, checksum)
    meter = Meter(progress, layout.size)
    end = layout.size - layout.tail_size

    if layout.size <= part_size:
        body = parts.gather(layout.head_size, end)
        sums = parts.sums()
        store.put(uri, [head(sums), *body, tail(sums)], options)
        meter.advance(layout.size)
        return sums

    with store.uploading(uri, options) as upload:
        held: dict[int, list[Bytes]] = {}
        scratch = memory.Scratch()

        def send(start: int) -> None:
            stop = min(start + part_size, layout.size)
            first, last = max(start, layout.head_size), min(stop, end)
            body = parts.gather(min(first, last), last)
            if start < layout.head_size or stop > end:
                held[start] = body
            else:
                if len(body) == 1 and isinstance(body[0], bytes):  # Nothing but small tensors.
                    body = [scratch.holding(body[0])]
                upload.write(start // part_size, start, body)
            meter.advance(stop - start)

        parallel.for_each(send, range(0, layout.size, part_size), workers)
        sums = parts.sums()
        header, trailer = head(sums), tail(sums)
        for start, body in held.items():
            stop = start + part_size
            late = trailer[max(start - end, 0) : max(stop - end, 0)]
            upload.write(start // part_size, start, [header[start:stop], *body, late])
    return sums


class _Parts:
    """Assembles any stretch of a layout, and keeps the checksums of what has gone by."""

    def __init__(self, layout: Layout, checksum: Checksum) -> None:
        self._layout = layout
        self._checksum = checksum
        self._crcs = [0] * len(layout.sources)
        self._tallies: dict[int, Tally] = {}

    def gather(self, start: int, stop: int) -> list[Bytes]:
        sources, offsets = self._layout.sources, self._layout.offsets
        update, crcs = self._checksum.update, self._crcs
        pieces: list[Bytes] = []
        small: list[Array | Bytes] = []
        position = start
        first = max(bisect.bisect_left(offsets, start) - 1, 0)
        for i in range(first, bisect.bisect_left(offsets, stop)):
            source, offset = sources[i], offsets[i]
            end = offset + source.size
            if end <= position:
                continue
            if offset > position:
                small.append(bytes(offset - position))
            if offset >= start and end <= stop and source.size < _LEAST_SENT_ALONE:
                array = source.read_all()
                crcs[i] = update(array, 0)
                small.append(array)
            else:
                end = min(end, stop)
                stretch = self._stretch(i, max(start - offset, 0), end - offset)
                if len(stretch) < _LEAST_SENT_ALONE:
                    small.append(stretch)
                else:
                    pieces += [_join(small), stretch]
                    small = []
            position = end
        pieces.append(_join([*small, bytes(stop - position)]))
        return [piece for piece in pieces if len(piece)]

    def _stretch(self, i: int, start: int, stop: int) -> memoryview:
        source = self._layout.sources[i]
        itemsize = source.dtype.itemsize
        data = memory.flat_bytes(source.read(start // itemsize, stop // itemsize))
        self._tallies.setdefault(i, Tally(source.size, self._checksum)).add(start, data)
        return data

    def sums(self) -> list[Sums]:
        found = list(map(Sums, self._crcs))
        for i, tally in self._tallies.items():
            found[i] = tally.sums()
        return found


def _join(pieces: list[Array | Bytes]) -> bytes:
    return b"".join(pieces)  # type: ignore[arg-type]  # Arrays are buffers; the stubs say so from 3.12.
