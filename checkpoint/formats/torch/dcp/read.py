"""Joins a folder's items into its tree, in which each tensor is made of the ranks' slices."""

import itertools
import math
from collections.abc import Hashable
from typing import Any

from fsio import parallel, store, uris
from fsio.checkpoint.formats.common.impostors import refuse_stand_in
from fsio.checkpoint.formats.common.members import file_names
from fsio.checkpoint.formats.torch import names, rebuilding
from fsio.checkpoint.formats.torch.dcp import items, metadata, ranks
from fsio.checkpoint.formats.torch.dcp.metadata import Entry, Item
from fsio.checkpoint.formats.torch.dcp.packed import ZSTD, Unpacked
from fsio.checkpoint.formats.torch.placing import Placer
from fsio.checkpoint.formats.torch.tabling import table_of
from fsio.checkpoint.formats.torch.tensors import TYPES, Derived, Storage, Storages, Tensor
from fsio.checkpoint.schema import boxes, gc_pause
from fsio.checkpoint.schema.checksums import CRC32
from fsio.checkpoint.schema.dtypes import Array, DType, Shape, placeholder
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Encoded, Range, Sliced, Stored, Table, Unreadable, View
from fsio.checkpoint.transfer import ranges
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, UnimplementedError
from fsio.plugin import MIB

_MOST_GROWTH = 16
_OTHER_HEADER = b'{"__metadata__":'
_PACKED_END_BYTES = 256 * 1024  # Two of Zstandard's blocks.
_ARCHIVE_BYTES = MIB  # The most that torch puts around a tensor's own.


@gc_pause.paused()
def read_table(folder: str, head: str | None, files: FileSet, policy: Policy) -> Table:
    """Reads the `head`, or else each rank's metadata, and the two ends of each item."""
    heads = [head] if head else ranks.heads(folder, file_names(store.entries(folder)))
    parsed = _parse_all(folder, heads, files, policy)
    by_rank = [entries for entries, _ in parsed]
    imported = [name for _, own in parsed for name in own]
    every = [entry for entries in by_rank for entry in entries]
    listed = [item for entry in every for item in entry.items]
    sizes = files.sizes(sorted({item.file for item in listed}))
    contents = _Contents(files, policy, sum(sizes.values()))
    try:
        items.check_places(listed, files)
        contents.add(every)
    except DataLossError:
        _refuse_other_serialization(every, files)
        raise
    entries = every if len(heads) == 1 else ranks.merged(by_rank, contents.fingerprint)
    stand_ins: dict[Derived, Stored] = {}
    values = []
    for entry in entries:
        if entry.shape is None and entry.items[0] in contents.found:
            values.append((entry.path, contents.found[entry.items[0]]))
        else:
            stored = _joined(entry, contents.found)
            stand_ins[stand_in := Derived(stored.dtype, stored.shape, (), None)] = stored
            values.append((entry.path, stand_in))
    placer = contents.placer(max(sizes, key=sizes.__getitem__, default=heads[0]))
    placer.know(stand_ins)
    tree = metadata.nested(values, policy)
    table = table_of(tree, contents.interpreter, placer, {}, True, sum(sizes.values()))
    table.files = [*heads, *sorted(sizes)]
    # A value that fsio cannot unpack may be any pickle, so its transforms count as foreign names.
    imported += (e.transforms for e in every if e.shape is None and e.transforms not in ("", ZSTD))
    table.foreign = foreign = {**names.foreign(imported), **table.foreign}

    def verify_spare_heads() -> None:
        """torch falls back on a rank's own metadata if it cannot unpickle the common one."""
        spare = (uris.join(folder, f"__{rank}.metadata") for rank in itertools.count())
        found = list(itertools.takewhile(files.is_file, spare))
        for _, own in _parse_all(folder, found, files, policy):
            foreign.update(names.foreign(own))

    table.verify_rest = verify_spare_heads if head else None
    return table


def _refuse_other_serialization(entries: list[Entry], files: FileSet) -> None:
    """Such a folder is not damaged, though its metadata gives the wrong place for each tensor."""
    item = next((item for entry in entries if entry.shape for item in entry.items), None)
    if item and files.is_file(item.file):
        start, size = item.offset + 8, len(_OTHER_HEADER)
        if (
            start + size <= files.size(item.file)
            and files.read(item.file, start, size) == _OTHER_HEADER
        ):
            raise UnimplementedError(
                "it was saved with SerializationFormat.SAFETENSORS, which neither fsio nor torch's "
                "FileSystemReader reads; save it with the default",
                item.file,
            ) from None


def _parse_all(
    folder: str, heads: list[str], files: FileSet, policy: Policy
) -> list[tuple[list[Entry], list[str]]]:
    parsed = {}

    def parse(head: str) -> None:
        try:
            parsed[head] = metadata.parse(files.read_index(head, policy), folder, policy)
        except DataLossError as error:
            refuse_stand_in(head, files)
            raise DataLossError(error.message, head) from None

    parallel.for_each(parse, heads, store.tuning(folder).concurrency)
    return [parsed[head] for head in heads]


class _Contents:
    """What each item holds: a stored slice, or else a pickle's value."""

    def __init__(self, files: FileSet, policy: Policy, stored_bytes: int) -> None:
        self._files, self._policy, self._stored_bytes = files, policy, stored_bytes
        self.interpreter = rebuilding.interpreter(policy, self._storage)
        self.found: dict[Item, Any] = {}
        self._fingerprints: dict[Item, Hashable] = {}
        self._unpacked_bytes = 0
        self._homes: dict[Storage, items.Archive] = {}
        self._wholes: dict[bytes, Tensor] = {}
        self._placers: dict[str, Placer] = {}

    def add(self, entries: list[Entry]) -> None:
        """Leaves out the items that went through a transform that fsio does not know."""
        owners = {item: entry for entry in entries for item in entry.items}
        plain = [item for item in owners if not item.transforms]
        for item, archive in items.archives(plain, self._files, self._policy):
            self._note(owners[item], item, archive)
        for item, entry in owners.items():
            if item.transforms == ZSTD and entry.shape is None:
                with items.naming(item):
                    self._note(entry, item, self._unpacked_value(item))
        for entry in (entry for entry in entries if entry.shape is not None):
            for item, extent in zip(entry.items, entry.extents, strict=True):
                if item.transforms == ZSTD:
                    self.found[item] = self._packed_slice(entry, item, boxes.shape_of(extent))

    def _note(self, entry: Entry, item: Item, archive: items.Archive) -> None:
        is_value = entry.shape is None
        self.found[item] = self._value(archive) if is_value else self._slice(entry, item, archive)
        self._fingerprints[item] = archive.fingerprint

    def fingerprint(self, item: Item) -> Hashable:
        """An item that is still packed ends with its directory, which has its checksums."""
        if item not in self._fingerprints:
            count = min(item.size, _PACKED_END_BYTES)
            end = self._files.read(item.file, item.offset + item.size - count, count)
            self._fingerprints[item] = item.size, CRC32.update(end, 0)
        return self._fingerprints[item]

    def _unpacked_value(self, item: Item) -> items.Archive:
        """Python values are metadata, and so are unpacked on opening."""
        policy, what = self._policy, "what its Python values unpack to"
        most = policy.free_bytes + _MOST_GROWTH * self._stored_bytes - self._unpacked_bytes
        unpacked = Unpacked(item, self._files, min(most, policy.max_header_bytes))
        if unpacked.item.size > most:
            raise policy.exceeded("free_bytes", what)
        self._unpacked_bytes += unpacked.item.size
        if self._unpacked_bytes > policy.max_header_bytes:
            raise policy.exceeded("max_header_bytes", what)
        policy.check_metadata(self._unpacked_bytes, "its Python values")
        return items.Archive(unpacked.item, unpacked, policy)

    def _packed_slice(self, entry: Entry, item: Item, shape: Shape) -> Encoded:
        """It is unpacked when it is read, and must then be what the metadata says."""
        files, policy, dtype = self._files, self._policy, _dtype(entry)
        nbytes = math.prod(shape) * dtype.itemsize
        if entry.type_name.removeprefix("torch.") not in TYPES:
            return Unreadable(entry.name, f"it is a compressed {dtype}", dtype, shape, item.size)

        def decode(box: boxes.Box) -> Array:
            try:
                unpacked = Unpacked(item, files, nbytes + _ARCHIVE_BYTES)
                inner = _Contents(unpacked, policy, unpacked.item.size)
                piece = inner._slice(entry, item, items.Archive(unpacked.item, unpacked, policy))
                if isinstance(piece, View):
                    piece.check()
                if isinstance(piece, Unreadable):
                    piece.refuse()
                if (piece.dtype, piece.shape) != (dtype, shape) or names.foreign(
                    inner.interpreter.names
                ):
                    raise DataLossError("its item is not the tensor that the metadata describes")
                if not isinstance(piece, View) and piece.nbytes != nbytes:
                    raise DataLossError("its item's size does not match its shape")
                return boxes.view(unpacked.load(piece), box)
            except DataLossError as error:
                raise ranges.damaged(stored, error.message, item.file) from None

        stored = Encoded(dtype, shape, nbytes, decode, checksummed=True)
        return stored

    def placer(self, file: str) -> Placer:
        if file not in self._placers:
            self._placers[file] = Placer(file, self._files, self._policy, self._locate)
        return self._placers[file]

    def _locate(self, storage: Storage, dtype: DType, shape: Shape) -> Range | Encoded:
        return self._homes[storage].locate(storage, dtype, shape)

    def _storage(self, key: Any) -> Storage:
        _, kind, name, _, count = key
        self._homes[storage := self._storages.named(kind, name, count)] = self._archive
        return storage

    def _value(self, archive: items.Archive) -> object:
        self._archive: items.Archive = archive
        self._storages: Storages = Storages()
        return self.interpreter.load(archive.pickle)[0]

    def _slice(self, entry: Entry, item: Item, archive: items.Archive) -> Stored:
        """Slices of one type and shape have the same pickle, which is interpreted once."""
        tensor = self._wholes.get(archive.pickle) or self._value(archive)
        if isinstance(tensor, Tensor) and tensor.is_whole:
            self._wholes[archive.pickle] = tensor
            return archive.locate(tensor.storage, tensor.dtype, tensor.shape)
        if isinstance(tensor, Tensor | Derived):
            return self.placer(item.file).place({entry.name: tensor})[entry.name]
        return Unreadable(entry.name, "it is a subclass of tensor with a layout of its own")


def _dtype(entry: Entry) -> DType:
    name = entry.type_name.removeprefix("torch.")
    return TYPES.get(name) or placeholder(name or "unknown")


def _joined(entry: Entry, found: dict[Item, Any]) -> Stored:
    dtype, shape = _dtype(entry), entry.shape or ()
    if not all(item in found for item in entry.items):
        size = sum(item.size for item in entry.items)
        return Unreadable(entry.name, f"it went through {entry.transforms}", dtype, shape, size)
    pieces: list[Range | Encoded] = [found[item] for item in entry.items]
    for piece, extent in zip(pieces, entry.extents, strict=True):
        if isinstance(piece, Unreadable):
            return piece
        if len(pieces) == 1 and extent == boxes.whole(shape) and piece.shape == shape:
            return piece
    return Sliced(pieces[0].dtype if pieces else dtype, shape, entry.extents, pieces)
