"""Safetensors as a whole: one file, or shards with an index.

New shards never take the names of old ones, so replacing the index is the one commit point. The
index stays plain JSON that anyone may rewrite. The tree is in the first shard, under its seal.
"""

import functools
import json
import os
from collections import Counter
from collections.abc import Callable, Iterator

from fsio import directories, parallel, store, uris
from fsio.checkpoint.formats.common import claims, mixed_sets
from fsio.checkpoint.formats.common.destination import Destination, Terms, already_exists
from fsio.checkpoint.formats.common.format import Contents, Format, suffix_of
from fsio.checkpoint.formats.common.impostors import refuse_other_kind
from fsio.checkpoint.formats.common.members import tidying
from fsio.checkpoint.formats.safetensors import set_index
from fsio.checkpoint.formats.safetensors.read import Header, read_header
from fsio.checkpoint.formats.safetensors.set_index import INDEX, SAVE, SUFFIX
from fsio.checkpoint.formats.safetensors.write import Declaration, convert
from fsio.checkpoint.formats.safetensors.write import write as write_one
from fsio.checkpoint.schema.columns import Tensors
from fsio.checkpoint.schema.damage import missing_shard
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.sources import Source
from fsio.checkpoint.trees.notes import has_torch_tensors
from fsio.errors import AbortedError, AlreadyExistsError, DataLossError, InvalidArgumentError
from fsio.plugin import WriteOptions
from fsio.progress import Meter, Progress

_COUNT, _TREE = "fsio.shards", "fsio.set_manifest"

WriteShard = Callable[[int, str, WriteOptions], None]
"""Creates the shard of that number as that file."""


def read_table(uri: str, files: FileSet, policy: Policy, others: list[Format]) -> Table:
    """Reads an index and the header of each of its shards."""
    policy.check_json(index := files.read_index(uri, policy), "its index")
    places, metadata = set_index.parse(index)
    folder = uris.split(uri)[0]
    shards = {name: uris.safe_join(folder, name) for name in dict.fromkeys(places.values())}
    for other in others:
        if shards and all(suffix_of(shard) in other.suffixes for shard in shards.values()):
            return mixed_sets.read_table(uri, places, shards, other, files, policy)
    headers: dict[str, Header] = {}

    def read(name: str) -> None:
        if not files.is_file(shards[name]):
            raise missing_shard(shards[name])
        try:
            headers[name] = read_header(shards[name], files, policy)
        except DataLossError:
            refuse_other_kind(shards[name], files)
            raise
        sealed = headers[name].sealed
        if sealed and SAVE in metadata and sealed.get(SAVE, metadata[SAVE]) != metadata[SAVE]:
            raise DataLossError("this shard and its index are from different saves", shards[name])

    parallel.for_each(read, list(shards), store.tuning(uri).concurrency)
    in_order = {name: headers[name] for name in shards}
    manifest = _manifest(list(in_order.values()), policy)
    return Table(_tensors(places, in_order), [uri, *shards.values()], manifest)


def _tensors(places: dict[str, str], headers: dict[str, Header]) -> Tensors:
    """Returns the tensors that the index lists, in its order, and then any others."""
    parts = {shard: Tensors.of(header.table.tensors) for shard, header in headers.items()}
    homes = {name: shard for shard, part in parts.items() for name in part.names}
    tensors = Tensors.joined(list(parts.values()))
    if len(homes) < len(tensors):
        [(name, _)] = Counter(tensors.names).most_common(1)
        raise DataLossError(f"{name!r} has a duplicate in the shard {homes[name]!r}")
    for name, shard in places.items():
        if homes.get(name) != shard:
            raise DataLossError(f"the index puts {name!r} in {shard!r}, which does not have it")
    return tensors.only(list(places | homes))


def _manifest(headers: list[Header], policy: Policy) -> Manifest:
    """The tree holds only for all the shards of one save, as they were written."""
    notes = [header.sealed or {} for header in headers]
    if len({note.get(SAVE) for note in notes}) == 1:
        for note in notes:
            if _TREE in note and note.get(_COUNT) == str(len(notes)):
                return Manifest.decode(note[_TREE], policy)
    if len(headers) == 1:
        return headers[0].table.manifest
    items = (item for header in headers for item in header.table.manifest.metadata.items())
    return Manifest(None, dict(items))


def write(destination: Destination, contents: Contents, progress: Progress | None) -> None:
    """Saves one file, or a set if the tensors need several or the name is an index's."""
    (tensors, declared), manifest = convert(contents.tensors), contents.manifest
    shards = list(_split(tensors, contents.max_shard_size))
    named = destination._replace(uri=destination.uri.removesuffix(INDEX))
    notes = {}
    if "format" not in manifest.metadata and has_torch_tensors(manifest.structure):
        notes["format"] = "pt"  # Without it, transformers 4 refuses the file.
    if len(shards) > 1 or (tensors and named != destination):
        if (suffix := set_index.shard_suffix(named.uri)) != SUFFIX:
            message = f"a set of {suffix} files is another format's; use a name with {SUFFIX}"
            raise InvalidArgumentError(message, destination.uri)
        _write_set(named, shards, declared, manifest, notes, progress)
    else:
        write_file = functools.partial(write_one, named.uri, tensors, declared, manifest, notes)
        named.publish("", lambda terms: write_file(terms.replacing(), progress))


def _split(tensors: dict[str, Source], limit: int | None) -> Iterator[dict[str, Source]]:
    if limit is None:
        yield tensors
        return
    if type(limit) is not int or limit <= 0:
        raise InvalidArgumentError(f"max_shard_size must be a number of bytes, not {limit!r}")
    shard: dict[str, Source] = {}
    size = 0
    for name, source in tensors.items():
        if shard and size + source.size > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = source
        size += source.size
    yield shard


def _write_set(
    destination: Destination,
    shards: list[dict[str, Source]],
    declared: dict[str, Declaration],
    manifest: Manifest,
    common_notes: dict[str, str],
    progress: Progress | None,
) -> None:
    sizes = [sum(source.size for source in shard.values()) for shard in shards]
    save, meter = os.urandom(6).hex(), Meter(progress, sum(sizes))

    def write_shard(number: int, file: str, options: WriteOptions) -> None:
        notes = common_notes | {SAVE: save, _COUNT: str(len(shards))}
        if number == 0:
            notes[_TREE] = manifest.encode()
        own = Manifest(None, manifest.metadata)
        write_one(file, shards[number], declared, own, notes, options, meter.share(sizes[number]))

    places = {name: number for number, shard in enumerate(shards) for name in shard}
    commit(destination, places, {"total_size": sum(sizes), SAVE: save}, write_shard)


def commit(
    destination: Destination,
    places: dict[str, int],
    metadata: dict[str, object],
    write_shard: WriteShard,
) -> None:
    """Publishes a set, given the number of each tensor's shard."""
    uri, count = destination.uri, max(places.values(), default=-1) + 1
    stem = uri.removesuffix(set_index.shard_suffix(uri))
    if uris.path_problem(uris.split(stem)[1]) or uri.lower().endswith(".json"):
        raise InvalidArgumentError(f"shards cannot be named after this; use model{SUFFIX}", uri)

    def index_of(files: list[str]) -> bytes:
        weight_map = {name: uris.split(files[number])[1] for name, number in places.items()}
        text = json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2)
        return f"{text}\n".encode()

    def publish(terms: Terms) -> None:
        def under_claim(number: int) -> bytes:
            claimed = terms._replace(is_claimed=True)
            return index_of(_write_shards(uri, count, write_shard, claimed, f"-{number:012d}"))

        old_index = store.find(uri + INDEX)
        older, is_fresh = _to_replace(uri, terms, has_index=old_index is not None)
        if claims.are_needed(uri + INDEX, terms.listing):
            claims.commit(uri + INDEX, stem, terms.replacing(), older, under_claim)
            return
        files = _write_shards(uri, count, write_shard, terms, "" if is_fresh else _random_tag())
        options = terms.swapping(old_index.version if old_index else None)
        try:
            store.put(uri + INDEX, [index_of(files)], options)
        except (AlreadyExistsError, AbortedError):
            _discard(files)
            if not terms.overwrite:
                raise already_exists(uri) from None
            raise AbortedError("another writer replaced this checkpoint first", uri) from None
        _discard([file for file in older if file not in files])

    destination.publish(INDEX, publish)


def _to_replace(uri: str, terms: Terms, has_index: bool) -> tuple[list[str], bool]:
    """Returns the files that a commit outdates, and whether the usual names are free.

    Whoever wrote those files saw an index no newer than ours, so cannot commit once we have.
    """
    old = set_index.members(uri, terms.listing)
    if has_index and not terms.overwrite:
        raise already_exists(uri)
    if old.head:
        return old.data + old.staged, False
    ours = list(filter(set_index.is_ours, old.data))
    if len(ours) < len(old.data) and not (terms.overwrite or old.staged):
        raise already_exists(uri)
    return ours + old.staged if terms.overwrite or old.staged else [], not (old.data or has_index)


def _write_shards(
    uri: str, count: int, write_shard: WriteShard, terms: Terms, tag: str
) -> list[str]:
    """With no tag they get the usual names, unless a rival takes those first."""
    files: list[str] = []
    try:
        for number in range(count):
            file = set_index.shard_file(uri, number + 1, count, tag)
            write_shard(number, file, terms.creating())
            files.append(file)
    except BaseException as error:
        _discard(files)
        if not tag and isinstance(error, AlreadyExistsError):
            return _write_shards(uri, count, write_shard, terms, _random_tag())
        raise
    return files


def _random_tag() -> str:
    return f"-{os.urandom(6).hex()}"


def _discard(files: list[str]) -> None:
    with tidying():
        directories.remove_files(files)
