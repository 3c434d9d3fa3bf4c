"""Safetensors as a whole: one file, or shards with an index.

New shards never take the names of old ones, so replacing the index is the one commit point. The
index stays plain JSON that anyone may rewrite. The tree is in the first shard, under its seal.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterator

from fsio import parallel, store, uris
from fsio.checkpoint.formats import SET_INDEX, Contents, already_exists
from fsio.checkpoint.formats.bundle import files as bundle_files
from fsio.checkpoint.formats.bundle.names import INDEX
from fsio.checkpoint.formats.common import publishing
from fsio.checkpoint.formats.recognition import recognise
from fsio.checkpoint.formats.safetensors import set_index
from fsio.checkpoint.formats.safetensors import write as safetensors_write
from fsio.checkpoint.formats.safetensors.read import Header, read_header
from fsio.checkpoint.formats.safetensors.write import Declaration
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Stored, Table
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
        try:
            headers[name] = read_header(shards[name], files, policy)
        except DataLossError:
            recognise(shards[name], files)  # It may say what this is instead, such as a pickle.
            raise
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
        _write_set(uri.removesuffix(SET_INDEX), shards, contents.manifest, overwrite, progress)
        return
    uri = uri.removesuffix(SET_INDEX)
    with publishing.replacing(uri, overwrite) as options:
        safetensors_write.write(uri, entries, contents.manifest, {}, options, progress)


def _split(entries: dict[str, Declaration], limit: int | None) -> Iterator[dict[str, Declaration]]:
    if limit is None:
        yield entries
        return
    if type(limit) is not int or limit <= 0:
        raise InvalidArgumentError(f"max_shard_size must be a number of bytes, not {limit!r}")
    shard: dict[str, Declaration] = {}
    size = 0
    for name, entry in entries.items():
        if shard and size + entry.source.size > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = entry
        size += entry.source.size
    yield shard


def _write_set(
    uri: str,
    shards: list[dict[str, Declaration]],
    manifest: Manifest,
    overwrite: bool,
    progress: Progress | None,
) -> None:
    sizes = [sum(entry.source.size for entry in shard.values()) for shard in shards]
    save = os.urandom(6).hex()

    def write_shard(number: int, file: str) -> None:
        def report(done: int, size: int) -> None:
            if progress:
                progress(sum(sizes[:number]) + done * sizes[number] // size, sum(sizes))

        notes = {_SAVE: save, _COUNT: str(len(shards))}
        if number == 0:
            notes[_TREE] = manifest.encode()
        options = WriteOptions(create_only=True, durable=True)
        own = Manifest(None, manifest.metadata)
        safetensors_write.write(file, shards[number], own, notes, options, report)

    places = {name: number for number, shard in enumerate(shards) for name in shard}
    commit(uri, places, {"total_size": sum(sizes), _SAVE: save}, write_shard, overwrite)


def commit(
    uri: str,
    places: dict[str, int],
    metadata: dict[str, object],
    write_shard: Callable[[int, str], None],
    overwrite: bool,
) -> None:
    """Publishes the set called `uri`, given the number of each tensor's shard.

    `write_shard(number, file)` creates one shard, exclusively and durably.
    """
    ends = publishing.check_target(uri, overwrite)
    single, old_index = store.find(uri), store.find(uri + SET_INDEX)
    if old_index and not overwrite:
        raise already_exists(uri)
    # Whoever wrote these saw an index no newer than ours, so cannot commit once we have.
    older = set_index.shards_of(uri)
    count = max(places.values()) + 1
    files = _write_shards(uri, count, write_shard, is_fresh=not (old_index or older))

    weight_map = {name: uris.split(files[number])[1] for name, number in places.items()}
    index = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2) + "\n"
    version = old_index.version if old_index else None
    options = WriteOptions(create_only=version is None, if_version=version, durable=True)
    try:
        store.put(uri + SET_INDEX, [index.encode()], options)
    except (AlreadyExistsError, AbortedError):
        _give_back(files)
        if not overwrite:
            raise already_exists(uri) from None
        raise AbortedError("another writer replaced this checkpoint first", uri) from None

    if INDEX in ends:
        publishing.delete(bundle_files.members(uri))
    if single and store.find(uri) == single:
        publishing.delete([uri])
    publishing.discard(older)


def _write_shards(
    uri: str, count: int, write_shard: Callable[[int, str], None], is_fresh: bool
) -> list[str]:
    """A fresh set gets the usual names, unless a rival takes them first. Others get a tag."""
    tag = "" if is_fresh else f"-{os.urandom(6).hex()}"
    files: list[str] = []
    try:
        for number in range(count):
            write_shard(number, file := set_index.shard_file(uri, number + 1, count, tag))
            files.append(file)
    except BaseException as error:
        _give_back(files)
        if is_fresh and isinstance(error, AlreadyExistsError):
            return _write_shards(uri, count, write_shard, is_fresh=False)
        raise
    return files


def _give_back(files: list[str]) -> None:
    with contextlib.suppress(Error), parallel.uncancellable():
        store.delete(files)
