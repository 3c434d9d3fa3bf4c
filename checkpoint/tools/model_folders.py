"""Converts a model's folder, as on the Hugging Face Hub, to one in which nothing can run."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from fsio import directories, links, store, uris
from fsio.checkpoint.access import renaming
from fsio.checkpoint.access.reader import Reader, restarting
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.destination import already_exists
from fsio.checkpoint.formats.common.format import suffix_of
from fsio.checkpoint.formats.common.impostors import refuse_stand_in
from fsio.checkpoint.formats.common.polyglots import hides_pickle
from fsio.checkpoint.schema.names import Filter, Patterns
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.tools.rewriting import Conversion, Recipe, audited, rewrite
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import InvalidArgumentError
from fsio.plugin import WriteOptions
from fsio.progress import Progress

T = TypeVar("T")

_FORMAT, _SUFFIX = "safetensors", ".safetensors"
_SHARD_SIZE = 5 * 10**9
_WEIGHTS = re.compile(
    r"(?P<stem>(?:pytorch_|diffusion_pytorch_|adapter_|open_clip_(?:pytorch_)?)?model)"
    r"(?:(?P<variant>\.\w+)?\.(?:safetensors|bin)(?:\.index\.json)?"
    r"|\.(?:safetensors|bin)\.index(?P<set_variant>\.\w+)\.json)"
)
_SAFE_STEMS = {"pytorch_model": "model", "open_clip_pytorch_model": "open_clip_model"}
_WITH_TORCH_NAMES = {"safetensors", "torch", "dcp", registry.DEFAULT.name}
# What is not known to be inert stays behind. That includes Python files and YAML.
_INERT = re.compile(
    r"[^.]*|.*\.(?:jsonl?|txt|md|[ct]sv|jinja|model|spm|tiktoken|vocab|bpe|codes|ms|safetensors"
    r"|png|jpe?g|gif|webp|model\.v[0-9]+)",
    re.IGNORECASE | re.DOTALL,
)
_OTHER_INDEX = re.compile(r".*\.(?:bin|h5|msgpack)\.index(?:\.\w+)?\.json")
_WORD_LISTS = (".txt", ".vocab", ".csv", ".tsv")  # Their lines can spell opcodes by chance.
_RUNNABLE_STARTS = (*(bytes([0x80, protocol]) for protocol in range(2, 6)), b"PK\3\4", b"\x7fELF")


def convert(
    source: str, target: str, recipe: Recipe, policy: Policy | None, progress: Progress | None
) -> Conversion:
    """Nothing is written until all is known to be possible. The configs go last."""
    source, target = uris.strip_slashes(source), uris.strip_slashes(target)
    if recipe.format not in (None, _FORMAT):
        raise InvalidArgumentError(f"a model's folder becomes {_FORMAT}; name a file", target)
    if links.is_inside(target, source):
        raise InvalidArgumentError("give the new model a folder outside the old one's", target)
    listing = directories.descendants(source)
    files = sorted(e.name for e in listing if not e.is_dir and "/." not in f"/{e.name}")
    weights = dict(_weights(files)) or {"model" + _SUFFIX: ""}
    if recipe.max_shard_size is None:
        recipe = dataclasses.replace(recipe, max_shard_size=_SHARD_SIZE)

    def attempt() -> Conversion:
        with contextlib.ExitStack() as stack:
            opening = partial(Reader, policy=policy or DEFAULT, will_read=True)
            readers = {
                new: stack.enter_context(opening(uris.join(source, old)))
                for new, old in weights.items()
            }
            return _convert(source, target, files, readers, recipe, progress)

    return restarting(attempt)


def _convert(
    source: str,
    target: str,
    files: list[str],
    readers: dict[str, Reader],
    recipe: Recipe,
    progress: Progress | None,
) -> Conversion:
    read: set[str] = set()
    for reader in readers.values():
        if reader.format not in _WITH_TORCH_NAMES:
            problem = f"its only weights are {reader.format}, which transformers names otherwise"
            raise InvalidArgumentError(
                f"{problem}; to keep those names, convert it to a file", source
            )
        for file in reader.files:
            links.require_inside(file, source)
            read.add(file.removeprefix(uris.join(source, "")))
        reader.tabulate_literals()

    def write(new: str, dry_run: bool) -> Conversion:
        reader, uri = readers[new], uris.safe_join(target, new)
        own = dataclasses.replace(_recipe_for(reader, readers.values(), recipe), dry_run=dry_run)
        with reader.explaining():
            return rewrite(reader, uri, own, progress, partial(audited, reader))

    done = {new: write(new, dry_run=True) for new in readers}
    others = [name for name in files if name not in read]
    copied = [name for name in others if _comes_along(source, name, readers)]
    copies = {uris.join(source, name): uris.safe_join(target, name) for name in copied}
    for copy in filter(store.find, () if recipe.overwrite else copies.values()):
        raise already_exists(copy)
    if not recipe.dry_run:
        for new in readers:
            write(new, dry_run=False)
        options = WriteOptions(create_only=not recipe.overwrite, durable=True, replace_link=True)
        for file in sorted(copies, key=lambda file: file.endswith(("config.json", "index.json"))):
            store.make_parents(copies[file])
            store.copy(file, copies[file], options)
    prefixes = {new: f"{new}/" if len(done) > 1 else "" for new in done}
    tensors = {
        prefixes[new] + name: tensor._replace(old_name=prefixes[new] + tensor.old_name)
        for new in done
        for name, tensor in done[new].tensors.items()
    }
    left_out = [prefixes[new] + name for new in done for name in done[new].left_out]
    left_behind = sorted({*others} - {*copied})
    return Conversion(source, target, _FORMAT, tensors, left_out, copied, left_behind)


def _recipe_for(reader: Reader, readers: Collection[Reader], recipe: Recipe) -> Recipe:
    """Leaves out the patterns that match only in other models. One that matches in none fails."""

    def own(terms: Iterable[T], matches: Callable[[Reader, T], bool]) -> list[T]:
        return [t for t in terms if matches(reader, t) or not any(matches(r, t) for r in readers)]

    select, cast = recipe.wanted.select, recipe.cast
    if isinstance(cast, Mapping):
        by_term: Mapping[str, Any] = {**cast}
        cast = {term: by_term[term] for term in own(by_term, _has)}
    label = {} if "format" in reader.metadata else {"format": "pt"}
    return dataclasses.replace(
        recipe,
        wanted=Filter(own(select or (), _has) or select, own(recipe.wanted.exclude, _has)),
        renames=own(recipe.renames, lambda r, rename: renaming.matches_any(r.stored, [rename])),
        cast=cast,
        metadata={**label, **(recipe.metadata or {})},
    )


def _has(reader: Reader, term: str) -> bool:
    return bool(Patterns([term]).matches(reader.stored)[term])


def _weights(files: list[str]) -> Iterator[tuple[str, str]]:
    """Yields the new name and the old of each part's weights. Safetensors come last, and win."""
    for path in sorted(files, key=lambda path: _SUFFIX in uris.split(path)[1]):
        if match := _WEIGHTS.fullmatch(uris.split(path)[1]):
            stem = _SAFE_STEMS.get(match["stem"], match["stem"])
            variant = match["variant"] or match["set_variant"] or ""
            yield uris.beside(path, stem + variant + _SUFFIX), path


def _comes_along(folder: str, name: str, weights: Collection[str]) -> bool:
    uri, base = uris.join(folder, name), uris.split(name)[1]
    if not _INERT.fullmatch(base) or _OTHER_INDEX.fullmatch(base):
        return False
    if registry.owner_of(name) in weights:  # It would be taken for a part of the new weights.
        return False
    links.require_inside(uri, folder)
    with FileSet() as files:
        if suffix_of(uri) != ".md":  # A model card may start as a page of HTML does.
            refuse_stand_in(uri, files)
        if suffix_of(uri) not in _WORD_LISTS and hides_pickle(uri, files):
            return False
        start = files.read(uri, 0, min(files.size(uri), 4))
    return suffix_of(uri) == _SUFFIX or not start.startswith(_RUNNABLE_STARTS)
