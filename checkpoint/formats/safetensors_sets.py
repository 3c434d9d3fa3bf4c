"""Safetensors as a whole: one file, or shards with an index.

New shards never take the names of old ones, so replacing the index is the one commit point. The
index stays plain JSON that anyone may rewrite. The tree is in the first shard, under its seal.
"""

import contextlib
import json
import os
from collections.abc import Iterator

from fsio import parallel, store, uris
from fsio.checkpoint.formats import (
    SET_INDEX,
    Contents,
    already_exists,
    bundle_commit,
    publishing,
    safetensors_write,
    set_index,
)
from fsio.checkpoint.formats.bundle_names import INDEX
from fsio.checkpoint.formats.safetensors_read import Header, read_header
from fsio.checkpoint.formats.safetensors_write import Entry
from fsio.checkpoint.manifest import Manifest
from fsio.checkpoint.policy import Policy
from fsio.checkpoint.table import Stored, Table
from fsio.checkpoint.transfer import Progress
from fsio.checkpoint.transfer.files import FileSet, missing_shard
from fsio.errors import (
    AbortedError,
    AlreadyExistsError,
    DataLossError,
    Error,
    InvalidArgumentError,
)
from fsio.plugin import WriteOptions

_SAVE, _COUNT, _TREE = "fsio.save", "fsio.shards", "fsio.set_manifest"


def read_table(index: str, files: FileSet, policy: Policy) -> Table:
    """Reads an index and the header of each of its shards."""
    places, metadata = set_index.parse(set_index.read(index, files, policy))
    folder = uris.split(index)[0]
    shards = {name: uris.safe_join(folder, name) for name in dict.fromkeys(places.values())}
    headers: dict[str, Header] = {}

    def read(name: str) -> None:
        if not files.is_file(shards[name]):
            raise missing_shard(shards[name])
        headers[name] = read_header(shards[name], files, policy)
        sealed = headers[name].sealed
        if sealed and _SAVE in metadata and sealed.get(_SAVE, metadata[_SAVE]) != metadata[_SAVE]:
            raise DataLossError("this shard and its index are from different saves", shards[name])

    parallel.for_each(read, list(shards), store.tuning(index).concurrency)
    in_order = {name: headers[name] for name in shards}
    manifest = _manifest(list(in_order.values()))
    return Table(_tensors(places, in_order), [index, *shards.values()], manifest)


def _tensors(places: dict[str, str], headers: dict[str, Header]) -> dict[str, Stored]:
    tensors = {}
    for name, shard in places.items():
        if name not in headers[shard].table.tensors:
            raise DataLossError(f"the index puts {name!r} in {shard!r}, which does not have it")
        tensors[name] = headers[shard].table.tensors[name]
    for shard, header in headers.items():
        for name, stored in header.table.tensors.items():
            if tensors.setdefault(name, stored) is not stored:
                raise DataLossError(f"{name!r} has a duplicate in the shard {shard!r}")
    return tensors


def _manifest(headers: list[Header]) -> Manifest:
    """The tree holds only for all the shards of one save, as they were written."""
    notes = [header.sealed or {} for header in headers]
    if len({note.get(_SAVE) for note in notes}) == 1:
        for note in notes:
            if _TREE in note and note.get(_COUNT) == str(len(notes)):
                return Manifest.decode(note[_TREE])
    return headers[0].table.manifest if len(headers) == 1 else _flat_manifest(headers)


def _flat_manifest(headers: list[Header]) -> Manifest:
    items = (item for header in headers for item in header.table.manifest.metadata.items())
    return Manifest(None, dict(items))


def write(uri: str, contents: Contents, overwrite: bool, progress: Progress | None) -> None:
    """Saves one file, or a set if the tensors need several or `uri` names an index."""
    entries = safetensors_write.entries_of(contents.tensors)
    shards = list(_split(entries, contents.max_shard_size))
    if len(shards) > 1 or (entries and uri.endswith(SET_INDEX)):
        _SetWriter(uri.removesuffix(SET_INDEX), shards, contents, progress).run(overwrite)
        return
    uri = uri.removesuffix(SET_INDEX)
    with publishing.replacing(uri, overwrite) as options:
        safetensors_write.write(uri, entries, contents.manifest, {}, options, progress)


def _split(entries: dict[str, Entry], limit: int | None) -> Iterator[dict[str, Entry]]:
    if limit is None:
        yield entries
        return
    if type(limit) is not int or limit <= 0:
        raise InvalidArgumentError(f"max_shard_size must be a number of bytes, not {limit!r}")
    shard: dict[str, Entry] = {}
    size = 0
    for name, entry in entries.items():
        if shard and size + entry.source.size > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = entry
        size += entry.source.size
    yield shard


class _SetWriter:
    def __init__(
        self,
        uri: str,
        shards: list[dict[str, Entry]],
        contents: Contents,
        progress: Progress | None,
    ) -> None:
        self._uri = uri
        self._index = uri + SET_INDEX
        self._shards = shards
        self._manifest = contents.manifest
        self._progress = progress
        self._sizes = [sum(entry.source.size for entry in shard.values()) for shard in shards]
        self._save = os.urandom(6).hex()
        self._written: list[str] = []

    def run(self, overwrite: bool) -> None:
        ends = publishing.check_target(self._uri, overwrite)
        single, index = store.find(self._uri), store.find(self._index)
        if index and not overwrite:
            raise already_exists(self._uri)
        # Whoever wrote these read an index no newer than ours, so cannot commit once we have.
        older = set_index.shards_of(self._uri)
        content = self._write_shards(is_fresh=not (index or older))
        self._commit(content, index.version if index else None, overwrite)
        if INDEX in ends:
            publishing.delete(bundle_commit.members(self._uri))
        if single and store.find(self._uri) == single:
            publishing.delete([self._uri])
        publishing.discard(older)

    def _write_shards(self, is_fresh: bool) -> bytes:
        """Returns the index. A fresh set gets the usual names, unless a rival takes them first."""
        count = len(self._shards)
        tag = "" if is_fresh else f"-{self._save}"
        names = [set_index.shard_name(self._uri, i + 1, count, tag) for i in range(count)]
        try:
            for number, name in enumerate(names):
                self._write_shard(number, name)
        except BaseException as error:
            self._give_back()
            if is_fresh and isinstance(error, AlreadyExistsError):
                return self._write_shards(is_fresh=False)
            raise
        places = {t: name for name, shard in zip(names, self._shards, strict=True) for t in shard}
        metadata = {"total_size": sum(self._sizes), _SAVE: self._save}
        return json.dumps({"metadata": metadata, "weight_map": places}, indent=2).encode() + b"\n"

    def _write_shard(self, number: int, name: str) -> None:
        def report(done: int, size: int) -> None:
            if self._progress:
                before = sum(self._sizes[:number])
                self._progress(before + done * self._sizes[number] // size, sum(self._sizes))

        notes = {_SAVE: self._save, _COUNT: str(len(self._shards))}
        if number == 0:
            notes[_TREE] = self._manifest.encode()
        file = uris.join(uris.split(self._uri)[0], name)
        own, options = Manifest(None, self._manifest.metadata), WriteOptions(True, durable=True)
        safetensors_write.write(file, self._shards[number], own, notes, options, report)
        self._written.append(file)

    def _commit(self, content: bytes, version: str | None, overwrite: bool) -> None:
        options = WriteOptions(create_only=version is None, if_version=version, durable=True)
        try:
            store.put(self._index, [content], options)
        except (AlreadyExistsError, AbortedError):
            self._give_back()
            if not overwrite:
                raise already_exists(self._uri) from None
            raise AbortedError("another writer replaced this checkpoint first", self._uri) from None

    def _give_back(self) -> None:
        with contextlib.suppress(Error), parallel.uncancellable():
            store.delete(self._written)
        self._written = []
