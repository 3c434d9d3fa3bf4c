"""Gives a name to a new checkpoint file, and clears away whatever had that name before.

One name can stand for a file, a sharded set (`NAME.index.json`) or a bundle (`NAME.index`). Readers
try them in a fixed order, so deleting the old ones after the new is durable changes what the name
means in one step.
"""

import contextlib
import logging
from collections.abc import Iterator

from fsio import store, uris
from fsio.checkpoint.formats import SET_INDEX, already_exists, is_directory
from fsio.checkpoint.formats.bundle import files as bundle_files
from fsio.checkpoint.formats.bundle.names import INDEX
from fsio.checkpoint.formats.safetensors import set_index
from fsio.errors import AlreadyExistsError, Error, NotDirectoryError, NotFoundError
from fsio.plugin import TEMPORARY, WriteOptions

_log = logging.getLogger("fsio")


@contextlib.contextmanager
def replacing(uri: str, overwrite: bool) -> Iterator[WriteOptions]:
    """Gives the terms on which to write the single file `uri`."""
    ends = check_target(uri, overwrite)
    older = _set_files(uri, ends)
    index = store.find(uri + SET_INDEX) if older else None
    try:
        yield WriteOptions(create_only=not overwrite, durable=True)
    except AlreadyExistsError:
        raise already_exists(uri) from None
    if INDEX in ends:
        delete(bundle_files.members(uri))
    if older and store.find(uri + SET_INDEX) == index:  # Or else another writer has been here.
        discard(older)


def check_target(uri: str, overwrite: bool) -> list[str]:
    """Refuses a name that may not be replaced. Returns the ends of the names that extend it."""
    store.make_parents(uri)
    found = _extensions(uri)
    if found.get(""):
        raise is_directory(uri)
    if not overwrite and found.keys() & {"", INDEX, SET_INDEX}:
        raise already_exists(uri)
    return list(found)


def discard(files: list[str]) -> None:
    """Deletes what a committed save has made unreachable. A failure is only logged."""
    try:
        delete(files)
    except Error as error:
        _log.warning("The checkpoint is saved, but an old file remains: %s", error)


def delete(files: list[str]) -> None:
    """Deletes the first file, which names the others, and then those."""
    for batch in (files[:1], files[1:]):
        for failure in store.delete(batch).values():
            raise failure


def members(uri: str) -> list[str]:
    """Returns the files of a single file or a sharded set, with what dead writers left."""
    uri = uri.removesuffix(SET_INDEX)
    ends = [end for end, is_dir in _extensions(uri).items() if not is_dir]
    staged = [uri + end for end in ends if end.startswith((TEMPORARY, SET_INDEX + TEMPORARY))]
    in_set = _set_files(uri, ends)
    if "" in ends:  # It hides the set, which must not show again part-way through a removal.
        return [*in_set[:1], uri, *in_set[1:], *staged]
    return (in_set or set_index.shards_of(uri)) + staged


def _set_files(uri: str, ends: list[str]) -> list[str]:
    return [uri + SET_INDEX, *set_index.shards_of(uri)] if SET_INDEX in ends else []


def _extensions(uri: str) -> dict[str, bool]:
    """Maps the end of each name that starts with that of `uri` to whether it is a directory."""
    folder, name = uris.split(uri)
    try:
        return {entry.name[len(name) :]: entry.is_dir for entry in store.entries(folder, name)}
    except (NotFoundError, NotDirectoryError):
        return {}
