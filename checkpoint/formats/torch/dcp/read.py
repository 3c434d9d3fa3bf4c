"""Joins a folder's items into its tree, in which each tensor is made of the ranks' slices."""

from typing import Any

from fsio.checkpoint.formats.common.impostors import refuse_stand_in
from fsio.checkpoint.formats.torch import names, rebuilding
from fsio.checkpoint.formats.torch.dcp import items, metadata
from fsio.checkpoint.formats.torch.dcp.metadata import Entry, Item
from fsio.checkpoint.formats.torch.placing import Placer
from fsio.checkpoint.formats.torch.tabling import table_of
from fsio.checkpoint.formats.torch.tensors import TYPES, Derived, Storage, Storages, Tensor
from fsio.checkpoint.schema import boxes, gc_pause
from fsio.checkpoint.schema.dtypes import DType, Shape, placeholder
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Encoded, Range, Sliced, Stored, Table, Unreadable
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError


@gc_pause.paused()
def read_table(folder: str, head: str, files: FileSet, policy: Policy) -> Table:
    """Reads `.metadata`, and the two ends of each item."""
    try:
        entries, imported = metadata.parse(files.read_index(head, policy), folder, policy)
    except DataLossError as error:
        refuse_stand_in(head, files)
        raise DataLossError(error.message, head) from None
    data_files = sorted({item.file for entry in entries for item in entry.items})
    contents = _Contents(entries, files, policy)
    stand_ins: dict[Derived, Stored] = {}
    values = []
    for entry in entries:
        if entry.shape is None and not entry.transforms:
            values.append((entry.path, contents.found[entry.items[0]]))
        else:
            stored = _joined(entry, contents.found)
            stand_ins[stand_in := Derived(stored.dtype, stored.shape, (), None)] = stored
            values.append((entry.path, stand_in))
    placer = contents.placer(max(contents.sizes, key=contents.sizes.__getitem__, default=head))
    placer.know(stand_ins)
    table = table_of(metadata.nested(values, policy), contents.interpreter, placer, {}, True)
    table.files = [head, *data_files]
    table.foreign = {**names.foreign(imported), **table.foreign}
    return table


class _Contents:
    """What each item holds: a stored slice, or else a pickle's value."""

    def __init__(self, entries: list[Entry], files: FileSet, policy: Policy) -> None:
        self._files, self._policy = files, policy
        self.interpreter = rebuilding.interpreter(policy, self._storage)
        self.found: dict[Item, Any] = {}
        self.sizes: dict[str, int] = {}
        self._homes: dict[Storage, items.Archive] = {}
        self._wholes: dict[bytes, Tensor] = {}
        self._placers: dict[str, Placer] = {}
        readable = [entry for entry in entries if not entry.transforms]
        owners = {item: entry for entry in readable for item in entry.items}
        wanted = [item for entry in readable for item in entry.items]
        for item, archive in items.archives(wanted, files, policy):
            self.sizes[item.file] = item.offset + item.size
            if owners[item].shape is None:
                self.found[item] = self._value(archive)
            else:
                self.found[item] = self._slice(owners[item], item, archive)

    def placer(self, file: str) -> Placer:
        if file not in self._placers:
            self._placers[file] = Placer(file, self._files, self._policy, self._locate)
        return self._placers[file]

    def _locate(self, storage: Storage, dtype: DType, shape: Shape) -> Range:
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


def _joined(entry: Entry, found: dict[Item, Any]) -> Stored:
    name, shape = entry.type_name.removeprefix("torch."), entry.shape or ()
    dtype = TYPES.get(name) or placeholder(name or "unknown")
    if entry.transforms:
        size = sum(item.size for item in entry.items)
        return Unreadable(entry.name, f"it went through {entry.transforms}", dtype, shape, size)
    pieces: list[Range | Encoded] = [found[item] for item in entry.items]
    for piece, extent in zip(pieces, entry.extents, strict=True):
        if isinstance(piece, Unreadable):
            return piece
        if len(pieces) == 1 and extent == boxes.whole(shape) and piece.shape == shape:
            return piece
    return Sliced(pieces[0].dtype if pieces else dtype, shape, entry.extents, pieces)
