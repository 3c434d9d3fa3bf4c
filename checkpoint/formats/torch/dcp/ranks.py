"""With `use_collectives=False`, each rank writes metadata of its own, and all that it holds."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from fsio import uris
from fsio.checkpoint.formats.torch.dcp.metadata import Entry, Item
from fsio.checkpoint.schema.boxes import Box
from fsio.errors import DataLossError

_FILE = re.compile(r"__([0-9]{1,9})(?:\.metadata|_[0-9]+\.distcp)")


def heads(folder: str, names: Iterable[str]) -> list[str]:
    """Returns each rank's metadata file. Nothing but the files tells how many ranks there were."""
    names = set(names)
    last = max((int(match[1]) for match in map(_FILE.fullmatch, names) if match), default=0)
    for rank in range(last + 1):
        if (name := f"__{rank}.metadata") not in names:
            message = "this file is missing, or its rank did not finish the save; use another step"
            raise DataLossError(message, uris.join(folder, name))
    return [uris.join(folder, f"__{rank}.metadata") for rank in range(last + 1)]


def merged(by_rank: list[list[Entry]], content: Callable[[Item], Hashable]) -> Iterator[Entry]:
    """Joins the slices of each tensor, and takes one of each set of equal replicas.

    Where whole values differ, as random states do, each rank's goes under a key of its own.
    """
    groups: dict[object, list[tuple[int, Entry]]] = defaultdict(list)
    for rank, entries in enumerate(by_rank):
        for entry in entries:
            groups[entry.path].append((rank, entry))
    for group in groups.values():
        if joined := _joined([entry for _, entry in group], content):
            yield joined
        else:
            yield from (e._replace(path=(*e.path, f"rank_{rank}")) for rank, e in group)


def _joined(entries: list[Entry], content: Callable[[Item], Hashable]) -> Entry | None:
    first = entries[0]
    if any((entry.shape, entry.type_name) != (first.shape, first.type_name) for entry in entries):
        return None
    if first.shape is None:
        return first if len({content(entry.items[0]) for entry in entries}) == 1 else None
    slices: dict[Box, Item] = {}
    for entry in entries:
        for extent, item in zip(entry.extents, entry.items, strict=True):
            if (kept := slices.setdefault(extent, item)) != item and content(kept) != content(item):
                return None
    return first._replace(items=list(slices.values()), extents=list(slices))
