"""Writes an open checkpoint anew, in any format and on any scheme, a stretch at a time."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fsio import links, store, uris
from fsio.checkpoint.access import renaming
from fsio.checkpoint.access.reader import Reader, tied_groups
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.format import Contents
from fsio.checkpoint.formats.locate import require_direct
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.audit import Audit
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.manifest import Manifest, Structure, checked_metadata
from fsio.checkpoint.schema.names import Filter
from fsio.checkpoint.schema.table import TensorInfo
from fsio.checkpoint.tools import casting
from fsio.checkpoint.tools.casting import Cast, CastSource
from fsio.checkpoint.transfer.sources import Source
from fsio.checkpoint.trees import editing, leaves
from fsio.errors import InvalidArgumentError, naming
from fsio.progress import Progress

_FREE_COPIES = 4 << 30  # Beyond this, the copies that undo ties count against `max_expansion`.


Sources = Callable[[list[str]], dict[str, Source]]
"""Gives the values of some tensors. Tied ones are one source."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What changes on the way, and how the result is written. `convert` describes each."""

    wanted: Filter
    renames: list[tuple[str, str]]
    cast: Cast | None
    metadata: Mapping[str, Any] | None
    format: str | None
    max_shard_size: int | None
    overwrite: bool
    dry_run: bool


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
    copied: Sequence[str] = ()
    """Of a model's folder, the files that came along."""
    left_behind: Sequence[str] = ()
    """And those that did not, other than the weights that were read."""


def rewrite(
    reader: Reader, target: str, recipe: Recipe, progress: Progress | None, read: Sources
) -> Conversion:
    """Writes the tree of `reader`, with the values that `read` gives."""
    writer = registry.for_saving(target, recipe.format)
    destination = registry.destination(target, recipe.overwrite)
    check_files(reader, target)
    reader.tabulate_literals()
    kinds = reader.descriptions()
    is_chosen = recipe.wanted.among(kinds, reader.uri)
    kinds = {name: kind for name, kind in kinds.items() if is_chosen(name)}
    names = renaming.new_names(kinds, recipe.renames)
    casts = {} if recipe.cast is None else casting.targets(recipe.cast, reader, kinds)
    kinds |= {name: casting.described(kinds[name]) for name in casts}
    sources = _sources(read, list(names), casts)
    if not writer.keeps_ties:
        _check_untying(reader, kinds)
    spares = is_chosen if recipe.wanted.select is None else lambda name: False
    with naming(target):
        tensors = {new: sources[old] for old, new in names.items()}
        scaffold = None if recipe.renames else reader.table.scaffold  # It lists the old names.
        metadata = reader.metadata | checked_metadata(recipe.metadata)
        manifest = Manifest(_structure(reader, names, kinds, spares), metadata)
        contents = Contents(tensors, manifest, recipe.max_shard_size, scaffold)
        registry.check_writable(writer, contents)
        if recipe.dry_run:
            destination.check(writer.head_end or "")
        else:
            writer.write(destination, contents, progress)
    converted = {new: _converted(reader, old, casts.get(old)) for old, new in names.items()}
    left_out = [name for name in reader.table.tensors if name not in names]
    return Conversion(reader.uri, target, writer.name, converted, left_out)


def check_files(reader: Reader, target: str) -> None:
    """Replacing one shard would ruin the source. A shard's link could pass on any other file."""
    require_direct(reader.asked, reader.location)
    files, head_end = reader.table.files, reader.location.format.head_end
    if files[0].startswith(uris.join(reader.asked, "")):  # The caller named a folder, not a link.
        links.require_inside(files[0], reader.asked)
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


@gc_pause.paused()
def _sources(read: Sources, names: list[str], casts: Mapping[str, DType]) -> dict[str, Source]:
    """Tied tensors stay tied where they are cast alike, and are read separately where not."""
    found = read([name for name in names if name not in casts])
    for dtype in set(casts.values()):
        made: dict[Source, Source] = {}
        for name, source in read([n for n in names if casts.get(n) is dtype]).items():
            found[name] = made.setdefault(source, CastSource(name, source, dtype))
    return found


def audited(reader: Reader, names: list[str]) -> dict[str, Source]:
    """Returns stored tensors as sources that keep to the policy's rules."""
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


@gc_pause.paused()
def _structure(
    reader: Reader,
    names: dict[str, str],
    kinds: dict[str, Structure],
    spares: Callable[[str], bool],
) -> Structure | None:
    structure = reader.table.manifest.structure
    if structure is None:
        return None
    special = (name for name, kind in kinds.items() if kind != leaves.ARRAY)
    kinds = kinds | {name: leaves.padded(kinds[name], reader.stored[name]) for name in special}
    return editing.edited(structure, names, kinds, spares, reader.policy)


def _converted(reader: Reader, name: str, cast: DType | None) -> Converted:
    old = reader.tensors[name]
    if cast is None:
        return Converted(name, old, old)
    nbytes = old.nbytes // old.type.itemsize * cast.itemsize
    return Converted(name, old, TensorInfo(cast, old.shape, nbytes))
