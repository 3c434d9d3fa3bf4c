"""Where DCP's items go in a bundle.

The tree is the one that the planner took apart. DCP hands over every value that is not a tensor as
bytes, and wants the same bytes back. So the tree has what those bytes show, and the bytes go in the
metadata, under `dcp`:

    save_id   what tells this save from any other
    paths     each item's path in the tree, by DCP's name for it
    values    pairs of packed bytes and the names that have them. Those that would make the index
              too large are leaves of the tree, under `dcp_values`
    planner   packed bytes of the planner's data, or True where that is just the paths
"""

import base64
import io
import os
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

import fsio
from fsio.integrations import paths

Path = tuple[str | int, ...]

PREFIX = "state"
STOCK_HEAD = ".metadata"
KEY = "dcp"
LARGE_VALUES = "dcp_values"

_ROOM_IN_INDEX = 4 << 20
_LARGEST_PACKED = 64 << 20


def folder_of(uri: paths.UriLike | None) -> str | None:
    """Resolves a writer's or a reader's URI."""
    return None if uri is None else paths.resolved(uri)


def inside(folder: str | None, name: str) -> str:
    """Returns the URI of one of a folder's files."""
    if folder is None:
        raise fsio.InvalidArgumentError("give the storage a URI, or DCP a checkpoint_id")
    return fsio.safe_join(folder, name)


def is_uri(checkpoint_id: object) -> bool:
    """Whether DCP's name for a checkpoint is of a kind that fsio takes."""
    return isinstance(checkpoint_id, str | os.PathLike)


def paths_of(names: Iterable[str], planner_data: object) -> dict[str, Path]:
    """The default planner notes each name's path. Under any other, the tree is flat."""
    noted = planner_data if isinstance(planner_data, dict) else {}
    flat: dict[str, Path] = {name: (name,) for name in names}
    found = flat | {name: noted[name] for name in flat if _is_path(noted.get(name))}
    leaves = set(map(tensor_name, found.values()))
    branches = {tensor_name(path[:n]) for path in found.values() for n in range(1, len(path))}
    return found if len(leaves) == len(found) and leaves.isdisjoint(branches) else flat


def _is_path(path: Any) -> bool:
    is_tuple = type(path) is tuple and bool(path)
    return is_tuple and all(type(key) is str or (type(key) is int and key >= 0) for key in path)


def tensor_name(path: Iterable[object]) -> str:
    """Returns the bundle's name for the leaf at a path."""
    return "/".join(map(str, path))


class _Branch(dict[str | int, object]):
    """A dict or a list that the planner took apart."""


def nested(leaves: Iterable[tuple[Path, object]]) -> Any:
    """Returns the tree that has those leaves. A number in a path is a position in a list."""
    root = _Branch()
    for (*parents, last), leaf in leaves:
        node: Any = root
        for key in parents:
            node = node.setdefault(key, _Branch())
        node[last] = leaf
    return {key: _finished(child) for key, child in root.items()}


def _finished(node: Any) -> object:
    if type(node) is not _Branch:
        return node
    children: dict[Any, object] = {key: _finished(child) for key, child in node.items()}
    if all(type(key) is int for key in children):
        return [children.get(position) for position in range(max(children) + 1)]
    return children


def describe(
    found: dict[str, Path], values: Mapping[str, bytes], planner_data: object, save_id: str
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns the metadata, and the values that it has no room for."""
    names = defaultdict(list)
    for name, data in values.items():
        names[data].append(name)
    large: dict[str, bytes] = {}
    packed, room = [], _ROOM_IN_INDEX
    for data in sorted(names, key=len):
        if (room := room - len(data)) >= 0:
            packed.append([_pack(data), names[data]])
        else:
            large |= dict.fromkeys(names[data], data)
    is_paths = type(planner_data) is dict and planner_data == found
    record = {
        "save_id": save_id,
        "paths": {name: list(path) for name, path in found.items()},
        "values": packed,
        "planner": is_paths or (None if planner_data is None else _pack(_pickled(planner_data))),
    }
    return {KEY: record}, large


def _pickled(value: object) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def _pack(data: bytes) -> str:
    if len(data) > _LARGEST_PACKED:
        raise fsio.InvalidArgumentError("the planner's data is over 64 MiB; put it in the state")
    return base64.b64encode(zlib.compress(data)).decode()


def unpack(text: str) -> bytes:
    """Undoes the packing of untrusted bytes, or raises `ValueError` or `zlib.error`."""
    inflater = zlib.decompressobj()
    data = inflater.decompress(base64.b64decode(text), _LARGEST_PACKED + 1)
    if not inflater.eof:
        raise ValueError
    return data
