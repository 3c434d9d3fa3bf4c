"""Shares the data files of the step before, for the tensors that have not changed since.

Each entry of an incremental step's index carries its tensor's fingerprint. A file is linked, or
copied inside its bucket, when at least half of it is still wanted and it is known to be sound.
Other unchanged tensors are written once more, in a file of their own, to be shared from then on.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping

from google.protobuf.message import DecodeError

from fsio import store
from fsio.checkpoint.formats.bundle.fingerprints import fingerprints
from fsio.checkpoint.formats.bundle.names import INDEX, data_file
from fsio.checkpoint.formats.bundle.read import parse_header
from fsio.checkpoint.formats.bundle.write import DataFile
from fsio.checkpoint.formats.common import sstable
from fsio.checkpoint.formats.common.destination import Terms
from fsio.checkpoint.formats.common.sstable import Record
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.checksums import CRC32C
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleEntryProto
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer import stream
from fsio.checkpoint.transfer.checksums import Tally, unmask
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.scanning import scan
from fsio.checkpoint.transfer.sources import Source
from fsio.errors import AbortedError, DataLossError, NotFoundError, printable, redacted
from fsio.progress import Progress

_MOST_SHARED_FILES = 256  # A file with a smaller share of the bytes is not worth its requests.

_Tensors = Mapping[bytes, Source]
_Hashes = Mapping[Source, bytes]
_Entries = dict[Source, BundleEntryProto]

_log = logging.getLogger("fsio")


def arrange(before: str | None, tensors: _Tensors) -> list[DataFile]:
    """Sorts the tensors of a step that follows the bundle `before` into files."""
    tallies = {s: Tally(s.size, CRC32C, s.size) for s in tensors.values() if s.size}
    hashes = fingerprints(tallies, tallies if before else {})
    unchanged = _unchanged(before, tensors, hashes, tallies) if before else {}
    least = sum(source.size for source in hashes) // _MOST_SHARED_FILES

    files: list[DataFile] = []
    left = dict(tensors)
    settled: dict[bytes, Source] = {}
    for file, entries in unchanged.items():
        members = {key: left.pop(key) for key, source in tensors.items() if source in entries}
        if _can_share(file, list(entries.values()), least):
            files.append(_SharedFile(members, hashes, file, entries))
        else:
            settled |= members
    return [_NewFile(members, hashes) for members in (left, settled) if members] + files


def _unchanged(
    before: str, tensors: _Tensors, hashes: _Hashes, tallies: Mapping[Source, Tally]
) -> dict[str, _Entries]:
    """Returns, by file, the entries of `before` that hold what these tensors hold now.

    An array may have changed between its fingerprint and its write. Its checksum is of what went.
    """
    found: dict[str, _Entries] = defaultdict(dict)
    unmatched = dict(hashes)
    try:
        with FileSet() as files:
            index = files.read_index(before + INDEX, DEFAULT)
        count = parse_header(index).num_shards
        taken = set()  # Tensors that shared bytes would load tied, even if they no longer are.
        for key, value in (record for block in sstable.parse(index) for record in block):
            if (source := tensors.get(key)) in unmatched and value not in taken:
                entry = BundleEntryProto.FromString(value)
                is_same = entry.fingerprint == unmatched[source] and entry.size == source.size
                if is_same and unmask(entry.crc32c) == tallies[source].sums().crc:
                    found[data_file(before, entry.shard_id, count)][source] = entry
                    taken.add(value)
                    del unmatched[source]
    except (NotFoundError, DataLossError, DecodeError):
        return {}
    return found


def _can_share(file: str, entries: list[BundleEntryProto], least: int) -> bool:
    stat = store.find(file)
    wanted = sum(entry.size for entry in entries)
    if stat is not None:
        if wanted < least or 2 * wanted < stat.size:
            return False
        is_untouched = _keeps_objects_intact(file) and stat.version == entries[0].file_version
        if is_untouched or _checksums_match(file, entries):
            return True
    _log.warning("%s is damaged, so the next step does not share it.", printable(redacted(file)))
    return False


def _keeps_objects_intact(uri: str) -> bool:
    """An object store guards its bytes, and changes the version with them. A disk does neither."""
    capabilities = store.capabilities(uri)
    return capabilities.conditional_writes and not capabilities.directories


def _checksums_match(file: str, entries: list[BundleEntryProto]) -> bool:
    byte = dtypes.BY_NAME["uint8"]
    ranges = [Range(byte, (e.size,), file, e.offset, e.size, unmask(e.crc32c)) for e in entries]
    with FileSet() as files:
        found = stream.sources(files, sorted(ranges, key=lambda stored: stored.offset))
        sources = {str(i): source for i, source in enumerate(found.values())}
        try:
            scan([file], sources, lambda name, start, stop: sources[name].read(start, stop))
        except DataLossError:
            return False
    return True


def _version(file: str) -> str:
    return store.stat(file).version if _keeps_objects_intact(file) else ""


class _NewFile(DataFile):
    def __init__(self, tensors: _Tensors, hashes: _Hashes) -> None:
        super().__init__(tensors, tensors.values())
        self._tensors = tensors
        self._hashes = hashes

    def write(self, file: str, shard: int, terms: Terms, progress: Progress | None) -> list[Record]:
        records = super().write(file, shard, terms, progress)
        version = _version(file)

        def labels(key: bytes) -> bytes:
            fingerprint = self._hashes.get(self._tensors[key], b"")
            added = BundleEntryProto(fingerprint=fingerprint, file_version=version)
            return added.SerializeToString()

        return [(key, entry + labels(key)) for key, entry in records]


class _SharedFile(_NewFile):
    """A file of the step before. If that goes away at the last moment, it is written anew."""

    def __init__(self, tensors: _Tensors, hashes: _Hashes, file: str, entries: _Entries) -> None:
        super().__init__(tensors, hashes)
        self._file = file
        self._old = entries

    def write(self, file: str, shard: int, terms: Terms, progress: Progress | None) -> list[Record]:
        try:
            store.copy(self._file, file, terms.creating(), share=True)
        except (NotFoundError, AbortedError):
            return super().write(file, shard, terms, progress)
        version = _version(file)
        for entry in self._old.values():
            entry.shard_id, entry.file_version = shard, version
        entries = self._old
        return [(key, entries[source].SerializeToString()) for key, source in self._tensors.items()]
