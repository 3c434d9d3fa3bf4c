"""Where each tensor goes in an HDF5 file, whose paths cannot spell every name."""

import functools
from collections.abc import Collection, Iterator
from urllib.parse import quote

from fsio.checkpoint.schema.policy import DEFAULT

KERAS_WEIGHTS = "model.weights.h5"


def dataset_paths(names: Collection[str]) -> dict[str, str]:
    """Returns each dataset's path. A name that cannot be one is percent-encoded, in the root."""
    known = set(names)
    taken = {name.partition("/")[0] for name in names}

    @functools.cache
    def is_group(path: str) -> bool:
        """One cannot share a tensor's name, as for "w/Adam" beside "w" in older checkpoints."""
        parts = path.split("/")
        is_valid = len(parts) < DEFAULT.max_depth and "" not in parts and "." not in parts
        return is_valid and known.isdisjoint([path, *parents(path)])

    paths = {}
    for name in names:
        parent, slash, last = name.rpartition("/")
        if last not in ("", ".") and "\0" not in name and (not slash or is_group(parent)):
            paths[name] = name
            continue
        path = quote(name, safe="")
        while path in taken:
            path += "%"
        taken.add(path)
        paths[name] = path
    return paths


def parents(path: str) -> Iterator[str]:
    """Yields the groups that hold `path`, innermost first."""
    while path := path.rpartition("/")[0]:
        yield path
