"""The index of a sharded safetensors set, and the names of its shards."""

import contextlib
import re

from fsio import store, uris
from fsio.checkpoint.formats import SET_INDEX
from fsio.checkpoint.formats.common import strict_json
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, NotFoundError
from fsio.plugin import TEMPORARY

SUFFIX = ".safetensors"
SHARD = re.compile(r"-[0-9]{5,}-of-[0-9]{5,}(-[0-9a-f]{12})?(?=\.safetensors\Z)")
"""What a shard adds to the name of its set."""


def shard_file(uri: str, number: int, count: int, tag: str) -> str:
    """Returns the file of shard `number`, from 1, of the set called `uri`."""
    return f"{uri.removesuffix(SUFFIX)}-{number:05d}-of-{count:05d}{tag}{SUFFIX}"


def read(index: str, files: FileSet, policy: Policy) -> bytes:
    """Returns the content of an index."""
    size = files.size(index)
    if size > policy.max_header_bytes:
        raise policy.exceeded("max_header_bytes", f"an index of {size:,} bytes", index)
    return files.read(index, 0, size)


def parse(content: bytes) -> tuple[dict[str, str], dict[str, object]]:
    """Returns the shard of each tensor, and the index's own metadata."""
    index = strict_json.parse(content, "the index")
    places, metadata = index.get("weight_map"), index.get("metadata")
    if not isinstance(places, dict) or set(map(type, places.values())) - {str}:
        raise DataLossError("this is not the index of a sharded set: it has no valid weight_map")
    return places, metadata if isinstance(metadata, dict) else {}


def listed_in(index: str) -> set[str]:
    """Returns the shards' names, or none if the index is absent or damaged."""
    with contextlib.closing(FileSet()) as files, contextlib.suppress(NotFoundError, DataLossError):
        return set(parse(read(index, files, DEFAULT))[0].values())
    return set()


def shards_of(uri: str) -> list[str]:
    """Returns the shards of the set called `uri`: those named after it, and those in its index.

    An index is untrusted, so of the files that it lists only safetensors beside it count.
    """
    folder, stem = uris.split(uri.removesuffix(SUFFIX))
    listed = listed_in(uri + SET_INDEX)

    def belongs(name: str) -> bool:
        name = name.partition(TEMPORARY)[0]
        return bool(SHARD.search(name)) and (name in listed or SHARD.sub("", name) == stem + SUFFIX)

    prefix = stem if all(name.startswith(stem) for name in listed) else ""
    names = (entry.name for entry in store.entries(folder, prefix) if not entry.is_dir)
    return [uris.join(folder, name) for name in sorted(filter(belongs, names))]
