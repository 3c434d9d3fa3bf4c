"""Writes tensors as the stored members of a sealed zip archive.

A member's checksum comes before its data, so there are two passes: one to sum, and one to write.
Small tensors are spared that by being copied, with their headers, while there is room.
"""

from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.formats.common import relabeling, seals, zips
from fsio.checkpoint.formats.common.destination import Destination, Terms
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.checksums import CRC32
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE, Sums, Tally
from fsio.checkpoint.transfer.scanning import scan
from fsio.checkpoint.transfer.sources import Source, bytes_source
from fsio.checkpoint.transfer.write import FileSums, Layout, write_file
from fsio.errors import AbortedError
from fsio.progress import Progress

ALIGNMENT = 64

_LARGEST_COPIED = 64 * 1024
_ROOM_FOR_COPIES = 64 << 20


class Item(NamedTuple):
    """A member that holds `header` and then a tensor. It starts at a multiple of `ALIGNMENT`."""

    name: str
    header: bytes
    source: Source
    tensor_name: str


def publish(
    destination: Destination,
    items: list[Item],
    record: dict[str, Any],
    progress: Progress | None,
    sealed_bytes: bytes = b"",
) -> None:
    """Saves the archive. Its seal has `record`, `sealed_bytes`, and the checksums of chunks."""
    uri = destination.uri

    def write(terms: Terms) -> None:
        streamed = _streamed(items)
        body = _Body(relabeling.untied(streamed), _sum(uri, streamed))
        layout = body.lay_out(items, record, sealed_bytes)

        def check_unchanged(written: FileSums) -> bytes:
            for row, name, crc in body.summed:
                if crc != written.crcs[row]:
                    raise AbortedError(f"{name!r} changed while it was being saved", uri)
            return b""

        write_file(uri, layout, terms.replacing(), check_unchanged, CRC32, progress)

    destination.publish("", write)


def _streamed(items: list[Item]) -> dict[str, Source]:
    """Returns the tensors that are not to be copied, by member."""
    found, room = {}, _ROOM_FOR_COPIES
    for name, _, source, _ in items:
        if source.size > _LARGEST_COPIED or source.size > room:
            found[name] = source
        else:
            room -= source.size
    return found


def _sum(uri: str, sources: dict[str, Source]) -> dict[str, Sums]:
    distinct = {source: name for name, source in sources.items()}
    sums = dict.fromkeys(distinct, Sums(0))
    tallies = {source: Tally(source.size, CRC32) for source in distinct if source.size > CHUNK_SIZE}

    def visit(name: str, start: int, stop: int) -> None:
        source = sources[name]
        data = memory.flat_bytes(source.read(start, stop))
        if source in tallies:
            tallies[source].add(start * source.dtype.itemsize, data)
        else:
            sums[source] = Sums(CRC32.update(data, 0))

    scan([uri], {name: source for source, name in distinct.items()}, visit)
    sums |= {source: tally.sums() for source, tally in tallies.items()}
    return {name: sums[source] for name, source in sources.items()}


class _Body:
    """Places members in turn. All that lies between two streamed tensors becomes one source."""

    def __init__(self, streamed: dict[str, Source], sums: dict[str, Sums]) -> None:
        self.summed: list[tuple[int, str, int]] = []
        """Each streamed tensor's row in the layout, its name, and the CRC that it must have."""
        self._streamed = streamed
        self._sums = sums
        self._layout = Layout()
        self._pending = bytearray()

    @gc_pause.paused()
    def lay_out(self, items: list[Item], record: dict[str, Any], sealed_bytes: bytes) -> Layout:
        members = list(map(self._add, items))
        if not members:  # numpy knows an archive by its first bytes, which cannot be the seal's.
            self._pending += zips.build_directory([], 0)
        chunk_crcs = [crc for sums in self._sums.values() for crc in sums.chunk_crcs]
        tail = sealed_bytes + np.array(chunk_crcs, "<u4").tobytes()
        self._pending += seals.Block(record, len(tail)).encode(tail, self._end())
        self._pending += zips.build_directory(members, self._end())
        self._flush()
        return self._layout

    def _add(self, item: Item) -> zips.Member:
        name, start, source, tensor_name = item
        size, sums = len(start) + source.size, self._sums.get(name)
        if sums is None:
            start += source.read_all().tobytes()
        crc = CRC32.update(start, 0)
        crc = crc if sums is None else CRC32.combine(crc, sums.crc, source.size)
        member = zips.Member(name, self._end(), size, size, crc)
        self._pending += zips.local_header(member, ALIGNMENT)
        self._pending += start
        if sums is not None:
            self._flush()
            self.summed.append((len(self._layout.sources), tensor_name, sums.crc))
            self._layout.add(self._streamed[name], 1)
        return member

    def _end(self) -> int:
        return self._layout.size + len(self._pending)

    def _flush(self) -> None:
        self._layout.add(bytes_source(self._pending), 1)
        self._pending = bytearray()
