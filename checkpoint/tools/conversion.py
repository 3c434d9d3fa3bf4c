"""`convert`: from any format and scheme to any other, a stretch at a time."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fsio import links, store, uris
from fsio.checkpoint.access.reader import Reader, tied_groups, with_reader
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.format import Contents
from fsio.checkpoint.formats.locate import require_direct
from fsio.checkpoint.schema.audit import Audit
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.manifest import Manifest, Structure
from fsio.checkpoint.schema.names import Select, Selection, terms_of
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import TensorInfo
from fsio.checkpoint.tools import casting, renaming
from fsio.checkpoint.tools.casting import Cast, CastSource
from fsio.checkpoint.transfer.sources import Source
from fsio.checkpoint.trees import editing, leaves
from fsio.errors import InvalidArgumentError, naming
from fsio.progress import Progress
from fsio.uris import UriLike

Rename = Mapping[str, str] | Iterable[tuple[str, str]]

_FREE_COPIES = 4 << 30  # Beyond this, the copies that undo ties count against `max_expansion`.


class Converted(NamedTuple):
    """One tensor of a conversion, as it was and as it is written."""

    old_name: str
    old: TensorInfo
    new: TensorInfo


class Conversion(NamedTuple):
    """What `convert` wrote, or would write."""

    source: str
    target: str
    format: str
    tensors: dict[str, Converted]
    """By their new names."""
    left_out: list[str]


def convert(
    src: UriLike,
    dst: UriLike,
    *,
    select: Select | None = None,
    rename: Rename = (),
    cast: Cast | None = None,
    format: str | None = None,
    max_shard_size: int | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    policy: Policy | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Writes a checkpoint anew, verifying it on the way. `dst` may be `src` itself.

    Args:
        src: Any checkpoint that `load` takes.
        dst: The file or prefix to write. As in `save`, it ends up old or new, never neither.
        select: Names or glob patterns of the tensors to keep.
        rename: Regular expressions with their replacements, applied in order as by `re.sub`.
        cast: A dtype for every array of its family (floating-point, integer or complex), or
            dtypes by name or pattern. Like `select`, it goes by the names before renaming.
        format: The name of a format. By default the suffix of `dst` chooses.
        max_shard_size: For safetensors, the most bytes of tensors in one file.
        overwrite: Whether an existing checkpoint may be replaced.
        dry_run: Only work out what would be written, from the metadata.
        policy: The limits and rules that `src` must keep to.
        progress: Called with the bytes written so far and the bytes in all.
    """
    target = uris.expanded(dst)
    writer = registry.for_saving(target, format)
    destination = registry.destination(target, overwrite)
    terms = None if select is None else terms_of(select)
    renames = list(rename.items() if isinstance(rename, Mapping) else rename)

    def run(reader: Reader) -> Conversion:
        _check_files(reader, target)
        reader.tabulate_literals()
        kinds = reader.descriptions()
        if terms is not None:
            chosen = Selection(terms, kinds, reader.uri)
            kinds = {name: kind for name, kind in kinds.items() if name in chosen}
        names = renaming.new_names(kinds, renames)
        casts = {} if cast is None else casting.targets(cast, reader, kinds)
        kinds |= {name: casting.described(kinds[name]) for name in casts}
        sources = _sources(reader, list(names), casts)
        if not writer.keeps_ties:
            _check_untying(reader, kinds)
        with naming(target):
            tensors = {new: sources[old] for old, new in names.items()}
            scaffold = None if renames else reader.table.scaffold  # It lists the old names.
            contents = Contents(tensors, _manifest(reader, names, kinds), max_shard_size, scaffold)
            registry.check_writable(writer, contents)
            if dry_run:
                destination.check(writer.head_end or "")
            else:
                writer.write(destination, contents, progress)
        converted = {new: _converted(reader, old, casts.get(old)) for old, new in names.items()}
        left_out = [name for name in reader.table.tensors if name not in names]
        return Conversion(reader.uri, target, writer.name, converted, left_out)

    return with_reader(src, policy, run)


def _check_files(reader: Reader, target: str) -> None:
    """Replacing one shard would ruin the source. A shard's link could pass on any other file."""
    require_direct(reader.asked, reader.location)
    files, head_end = reader.table.files, reader.location.format.head_end
    for shard in files[head_end is not None :]:
        if store.is_same_name(shard, target):
            raise InvalidArgumentError("this is one of the source's own shards", target)
        if links.is_inside(files[0], folder := uris.split(files[0])[0]):  # Or else it is the link.
            links.require_inside(shard, folder)


def _check_untying(reader: Reader, kinds: Mapping[str, Structure]) -> None:
    """Copies of numbers stream by, but those of strings are all held until they are written."""
    copies = {
        name: kinds[name] for tied in tied_groups(reader, kinds).values() for name in tied[1:]
    }
    written = sum(reader.table.tensors[name].nbytes for name in copies)
    reader.check_untying(copies, chosen_by_caller=written <= _FREE_COPIES)
    strings = {n: leaves.ARRAY for n in copies if not reader.table.tensors[n].dtype.itemsize}
    reader.check_untying(strings, chosen_by_caller=False)


def _sources(reader: Reader, names: list[str], casts: Mapping[str, DType]) -> dict[str, Source]:
    """Tied tensors stay tied where they are cast alike, and are read separately where not."""
    found = _audited(reader, [name for name in names if name not in casts])
    for dtype in set(casts.values()):
        made: dict[Source, Source] = {}
        for name, source in _audited(reader, [n for n in names if casts.get(n) is dtype]).items():
            found[name] = made.setdefault(source, CastSource(name, source, dtype))
    return found


def _audited(reader: Reader, names: list[str]) -> dict[str, Source]:
    sources = reader.sources(names)
    if reader.policy.rules:
        audit = Audit(reader.rule_book)
        audit.enforce(names, reader.uri)
        for first, tied in tied_groups(reader, names).items():
            sources |= dict.fromkeys(tied, _AuditedSource(sources[first], tied, audit, reader.uri))
    return sources


class _AuditedSource(Source):
    """Fails at the first stretch that breaks a rule, so that nothing is published."""

    def __init__(self, source: Source, names: list[str], audit: Audit, uri: str) -> None:
        super().__init__(source.dtype, source.shape)
        self._source = source
        self._names = names
        self._audit = audit
        self._uri = uri

    def read(self, start: int, stop: int) -> Array:
        flat = self._source.read(start, stop)
        if not self._audit.examine(self._names, flat, start):
            self._audit.enforce(self._names, self._uri)
        return flat


def _manifest(reader: Reader, names: dict[str, str], kinds: dict[str, Structure]) -> Manifest:
    manifest = reader.table.manifest
    if manifest.structure is None:
        return manifest
    kinds = {name: leaves.padded(kind, reader.table.tensors[name]) for name, kind in kinds.items()}
    structure = editing.edited(manifest.structure, names, kinds, reader.policy)
    return dataclasses.replace(manifest, structure=structure)


def _converted(reader: Reader, name: str, cast: DType | None) -> Converted:
    old = reader.tensors[name]
    if cast is None:
        return Converted(name, old, old)
    nbytes = old.nbytes // old.type.itemsize * cast.itemsize
    return Converted(name, old, TensorInfo(cast, old.shape, nbytes))
