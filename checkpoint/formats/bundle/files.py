"""Finds the files of a bundle by their names, without reading its index."""

from fsio import store, uris
from fsio.checkpoint.formats.bundle.names import DATA, INDEX
from fsio.errors import (
    NotFoundError,
)
from fsio.plugin import TEMPORARY, Entry


def members(prefix: str) -> list[str]:
    """Returns every file of the bundle, and whatever dead writers left, with the index first."""
    listing = list_prefix(prefix)
    name = uris.split(prefix)[1]
    named = [prefix + end for end in (INDEX, ".meta") if any(e.name == name + end for e in listing)]
    return [*named, *data_files(prefix, listing), *staged_indexes(prefix, listing)]


def list_prefix(prefix: str) -> list[Entry]:
    """Returns what in its folder starts with the name of `prefix`."""
    try:
        return store.entries(*uris.split(prefix))
    except NotFoundError:
        return []


def data_files(prefix: str, listing: list[Entry]) -> dict[str, int]:
    """Returns the shard count of each data file, finished or staged."""
    skip = len(uris.split(prefix)[1])
    matches = (
        (entry, DATA.fullmatch(entry.name[skip:].partition(TEMPORARY)[0])) for entry in listing
    )
    return {prefix + entry.name[skip:]: int(match["count"]) for entry, match in matches if match}


def staged_indexes(prefix: str, listing: list[Entry]) -> list[str]:
    """Returns the indexes that were never committed."""
    skip = len(uris.split(prefix)[1])
    suffixes = (entry.name[skip:] for entry in listing)
    return [prefix + suffix for suffix in suffixes if suffix.startswith(INDEX + TEMPORARY)]
