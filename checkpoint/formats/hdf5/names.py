"""Where each tensor goes in an HDF5 file, whose paths cannot spell every name."""

from collections.abc import Collection, Iterator
from urllib.parse import quote

from fsio.checkpoint.schema.policy import DEFAULT


def dataset_paths(names: Collection[str]) -> dict[str, str]:
    """Returns each dataset's path. A name that cannot be one is percent-encoded, in the root."""
    groups = {parent for name in names for parent in parents(name)}
    taken = groups | set(names)
    clashes = groups.intersection(names)  # Such as "w" beside "w/Adam", in older checkpoints.
    paths = {}
    for name in names:
        parts = name.split("/")
        is_valid = "" not in parts and "." not in parts and "\0" not in name
        if (
            is_valid
            and len(parts) <= DEFAULT.max_depth
            and not (clashes and clashes & {*parents(name)})
        ):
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
