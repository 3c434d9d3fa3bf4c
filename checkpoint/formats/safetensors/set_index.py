"""The index of a sharded safetensors set, and which shards belong to it."""

import contextlib
import re

from fsio import store, uris
from fsio.checkpoint.formats.common import strict_json
from fsio.checkpoint.formats.common.members import Members, file_names
from fsio.checkpoint.formats.safetensors.read import read_header
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, InvalidArgumentError, NotFoundError, UnimplementedError
from fsio.plugin import TEMPORARY, Entry

SUFFIX = ".safetensors"
SUFFIXES = (SUFFIX, ".bin", ".msgpack")
"""With those of the sets that model hubs had before, whose shards are PyTorch's or Flax's."""
_ANY_SUFFIX = "|".join(map(re.escape, SUFFIXES))
INDEX = ".index.json"
SHARD = re.compile(rf"-[0-9]{{5,}}-of-[0-9]{{5,}}(?P<tag>-[0-9a-f]{{12}})?(?=({_ANY_SUFFIX})\Z)")
"""What a shard adds to the name of its set."""
SAVE = "fsio.save"
"""The key under which the files of one save hold the same random text."""

_UNREADABLE = (NotFoundError, DataLossError, InvalidArgumentError, UnimplementedError)


def shard_file(uri: str, number: int, count: int, tag: str) -> str:
    """Returns the file of shard `number`, from 1, of the set called `uri`."""
    return (
        f"{uri.removesuffix(suffix := shard_suffix(uri))}-{number:05d}-of-{count:05d}{tag}{suffix}"
    )


def shard_suffix(name: str) -> str:
    """Returns the suffix that the shards of a set of that name have."""
    return next(filter(name.endswith, SUFFIXES), SUFFIX)


def parse(content: bytes) -> tuple[dict[str, str], dict[str, object]]:
    """Returns the shard of each tensor, and the index's own metadata."""
    index = strict_json.parse(content, "the index")
    places, metadata = index.get("weight_map"), index.get("metadata")
    if not isinstance(places, dict) or set(map(type, places.values())) - {str}:
        raise DataLossError("this is not the index of a sharded set: it has no valid weight_map")
    return places, metadata if isinstance(metadata, dict) else {}


def members(uri: str, listing: list[Entry]) -> Members:
    """Returns the files of the set that has the name, or the index, `uri`.

    An index is untrusted, so of the files that it lists only shards beside it count. Beside an
    index, the shards that fsio left unlisted are staged, and another tool's are no members. The
    sets `model` and `model.safetensors` name their shards alike, and neither owns the other's.
    """
    index = uri if uri.lower().endswith(".json") else uri + INDEX
    head, names = uris.split(index)[1], file_names(listing)
    suffix = shard_suffix(head.removesuffix(INDEX))
    own_name = head.removesuffix(INDEX).removesuffix(suffix) + suffix

    def is_namesake(name: str) -> bool:
        return bool(SHARD.search(name)) and SHARD.sub("", name) == own_name

    def beside(found: list[str]) -> list[str]:
        return [uris.beside(index, name) for name in found]

    finals = {name: name.partition(TEMPORARY)[0] for name in names if TEMPORARY in name}
    staged = beside([name for name, final in finals.items() if final == head or is_namesake(final)])
    twins = {own_name + INDEX, own_name.removesuffix(suffix) + INDEX}.intersection(names) - {head}
    theirs = {name for twin in twins for name in _listed_in(uris.beside(index, twin))}
    namesakes = [name for name in names if is_namesake(name) and name not in theirs]
    listed = _listed_in(index) if head in names else set()
    if not listed:
        has_head = head in names and bool(namesakes or head == own_name + INDEX)
        return Members(index if has_head else None, beside(namesakes), [], staged)
    strangers = {name for name in listed if SHARD.search(name) and not is_namesake(name)}
    shards = [name for name in namesakes if name in listed] + _unshared(index, strangers)
    unlisted = beside([name for name in namesakes if name not in listed])
    staged += filter(is_ours, unlisted)
    return Members(index, beside(shards), [], staged, beside(sorted(listed.difference(shards))))


def is_ours(shard: str) -> bool:
    """Whether fsio wrote a shard, as its tag or its seal shows."""
    if (match := SHARD.search(shard)) and match["tag"]:
        return True
    with FileSet() as files, contextlib.suppress(*_UNREADABLE):
        return SAVE in (read_header(shard, files, DEFAULT).sealed or {})
    return False


def _unshared(index: str, shards: set[str]) -> list[str]:
    """Shards of another name are the set's own, unless its index is a copy of theirs or a link."""
    names = file_names(store.entries(uris.split(index)[0])) if shards else []
    for name in names:
        if ".index." in name and name.endswith(".json") and name != uris.split(index)[1]:
            shards = shards - _listed_in(uris.beside(index, name))
    return [name for name in names if name in shards]


def _listed_in(index: str) -> set[str]:
    """Returns the shards' names, or none if the index is absent or damaged."""
    with FileSet() as files, contextlib.suppress(*_UNREADABLE):
        return set(parse(files.read_index(index, DEFAULT))[0].values())
    return set()
