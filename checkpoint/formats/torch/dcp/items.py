"""A data file is a row of items, each a whole archive as `torch.save` writes it."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence

from fsio import parallel, store
from fsio.checkpoint.formats.common import zips
from fsio.checkpoint.formats.common.impostors import refuse_stand_in
from fsio.checkpoint.formats.torch.archive import records_of
from fsio.checkpoint.formats.torch.dcp.metadata import Item
from fsio.checkpoint.formats.torch.dcp.packed import Unpacked
from fsio.checkpoint.formats.torch.tensors import Storage
from fsio.checkpoint.schema.checksums import CRC32
from fsio.checkpoint.schema.damage import cut_short, missing_shard
from fsio.checkpoint.schema.dtypes import DType, Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Encoded, Range
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError

_END_BYTES = 1024  # Enough for a tensor's pickle and headers, and for its directory.
_FETCHED_TOGETHER = 8192


class _Excerpt(FileSet):
    """Shows an item to the zip reader as a file. Its two ends have been fetched."""

    def __init__(self, files: FileSet, item: Item, head: bytes, tail: bytes) -> None:
        self._whole, self._item, self._head, self._tail = files, item, head, tail

    def size(self, uri: str) -> int:
        return self._item.size

    def read(self, uri: str, offset: int, size: int) -> bytes:
        if offset < 0 or size < 0 or offset + size > self._item.size:
            raise DataLossError("a part of it lies outside it")
        if offset + size <= len(self._head):
            return self._head[offset : offset + size]
        if (at := offset + len(self._tail) - self._item.size) >= 0:
            return self._tail[at : at + size]
        return self._whole.read(uri, self._item.offset + offset, size)

    def read_spans(self, uri: str, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        return [self.read(uri, *span) for span in spans]


class Archive:
    """One item's pickle, and the places of its storages."""

    def __init__(self, item: Item, excerpt: FileSet, policy: Policy) -> None:
        self._item, self._excerpt = item, excerpt
        members, end = zips.read_directory(item.file, excerpt, policy)
        records = records_of(members)
        if "constants.pkl" in records or excerpt.read(item.file, 0, 4) != zips.LOCAL_HEADER:
            raise DataLossError("torch would take it for TorchScript, or for a bare pickle")
        self._checksummed = any(member.crc for member in members)
        self._storages = {name[5:]: m for name, m in records.items() if name.startswith("data/")}
        pickle, order = records["data.pkl"], records.get("byteorder")
        used = [pickle, *self._storages.values()]
        if any(member.is_deflated or member.obstacle for member in used):
            raise DataLossError("a member of it is not stored as torch stores them")
        if pickle.size > policy.max_header_bytes:
            raise policy.exceeded("max_header_bytes", f"a pickle of {pickle.size:,} bytes")
        zips.read_starts(item.file, excerpt, zips.Directory(used, end), 0, strict=True)
        self.pickle = excerpt.read(item.file, pickle.offset, pickle.size)
        if self._checksummed:
            zips.unpack(pickle, self.pickle)
        self._is_big_endian = order is not None and order.size == len(b"big")

    @property
    def fingerprint(self) -> Hashable:
        """It is the same for items that hold the same value."""
        return self.pickle, *((key, member.crc) for key, member in self._storages.items())

    def locate(self, storage: Storage, dtype: DType, shape: Shape) -> Range | Encoded:
        """Returns all of a storage's bytes, as a tensor of that type and shape."""
        member, (file, start, *_) = self._storages.get(str(storage.key)), self._item
        if member is None or member.size != storage.nbytes or member.size % dtype.itemsize:
            raise DataLossError(f"a storage of the item at {start:,} is missing or damaged", file)
        crc = member.crc if self._checksummed else None
        place = file, start + member.offset, member.size
        stored = Range(dtype, shape, *place, crc, self._is_big_endian, 0, (), CRC32)
        return self._excerpt.detached(stored) if isinstance(self._excerpt, Unpacked) else stored


@contextlib.contextmanager
def naming(item: Item) -> Iterator[None]:
    """Makes damage name the item."""
    try:
        yield
    except DataLossError as error:
        message = f"the item at {item.offset:,} is damaged: {error.message}"
        raise DataLossError(message, item.file) from None


def archives(items: list[Item], files: FileSet, policy: Policy) -> Iterator[tuple[Item, Archive]]:
    """Opens the items in the order of their files, with neighbours in one request."""
    items = sorted(items)
    for first in range(0, len(items), _FETCHED_TOGETHER):
        for item, excerpt in _fetch(items[first : first + _FETCHED_TOGETHER], files):
            with naming(item):
                archive = Archive(item, excerpt, policy)
            yield item, archive


def check_places(items: list[Item], files: FileSet) -> None:
    """Raises unless the items lie apart, inside their files."""
    ends: dict[str, int] = {}
    for file, offset, size, _ in sorted(items):
        if offset < ends.get(file, 0) or not size:
            raise DataLossError("its .metadata lists items that overlap", file)
        ends[file] = offset + size
    sizes = files.sizes(ends)
    for file, end in ends.items():
        if file not in sizes:
            raise missing_shard(file)
        if sizes[file] < end:
            refuse_stand_in(file, files)
            raise cut_short(file, sizes[file], end)


def _fetch(items: list[Item], files: FileSet) -> list[tuple[Item, _Excerpt]]:
    by_file = {file: list(own) for file, own in itertools.groupby(items, lambda item: item.file)}
    ends: dict[str, list[bytes]] = {}

    def fetch(file: str) -> None:
        spans: list[tuple[int, int]] = []
        for _, offset, size, _ in by_file[file]:
            count = min(size, _END_BYTES)
            spans += (offset, count), (offset + size - count, count)
        ends[file] = files.read_spans(file, spans)

    parallel.for_each(fetch, list(by_file), store.tuning(items[0].file).concurrency)
    return [
        (item, _Excerpt(files, item, head, tail))
        for file, own in by_file.items()
        for item, head, tail in zip(own, ends[file][::2], ends[file][1::2], strict=True)
    ]
