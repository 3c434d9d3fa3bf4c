"""`.metadata`: a pickle of every value's place in the tree, its slices and their items."""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fsio import uris
from fsio.checkpoint.formats.common.pickles import Interpreter
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.errors import DataLossError, Error

_MOST_GAPS = 1 << 16
_USUAL_NAME = re.compile(
    r"torch\.distributed\.(checkpoint|_shard\.checkpoint|_shard\.sharded_tensor)"
    r"\.(metadata|filesystem)"
    r"\.(Metadata|MetadataIndex|(Tensor|Bytes|Chunk)StorageMetadata|StorageMeta|TensorProperties"
    r"|_?MEM_FORMAT_ENCODING|_StorageInfo)|pathlib(\._local)?\.(Posix|Windows)Path"
)


class Item(NamedTuple):
    """What one `torch.save` wrote into a data file."""

    file: str
    offset: int
    size: int
    transforms: str
    """The names of what it went through on its way, such as compression."""


class Entry(NamedTuple):
    """A tensor, with an item for each slice that has elements; or any other value, with one."""

    path: tuple[str | int, ...]
    items: list[Item]
    extents: list[Box]
    shape: Shape | None = None
    type_name: str = ""

    @property
    def name(self) -> str:
        return "/".join([str(key)[:200] for key in self.path])

    @property
    def transforms(self) -> str:
        return max([item.transforms for item in self.items], default="")


def parse(data: bytes, folder: str, policy: Policy) -> tuple[list[Entry], list[str]]:
    """Returns the entries, and the names that the pickle would import beside the usual ones."""
    interpreter = Interpreter(policy, {"torch.Size": lambda sizes: _integers(sizes, policy)})
    metadata, _ = interpreter.load(data)
    try:
        entries = list(_entries(metadata.state, folder, len(data), policy))
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        raise _malformed() from None
    return entries, [name for name in interpreter.names if not _USUAL_NAME.fullmatch(name)]


def _malformed() -> DataLossError:
    return DataLossError("its .metadata is damaged, or is not a distributed checkpoint's")


def _integers(values: Any, policy: Policy) -> Shape:
    if len(values) > policy.max_rank:
        raise policy.exceeded("max_rank", f"a rank of {len(values)}")
    if not all(type(value) is int and 0 <= value < 2**62 for value in values):
        raise ValueError
    return tuple(values)


def _text(value: object, policy: Policy) -> str:
    if type(value) is not str:
        raise ValueError
    if len(value) > policy.max_name_length:
        raise policy.exceeded("max_name_length", f"the name {value[:40]!r}...")
    return value


def _item(info: dict[str, Any], inside: Callable[[str], str], policy: Policy) -> Item:
    offset, size = _integers((info["offset"], info["length"]), policy)
    names = (info.get("transform_descriptors") or ())[:4]
    transforms = ", ".join([_text(name, policy)[:40] for name in names])
    return Item(inside(_text(info["relative_path"], policy)), offset, size, transforms)


def _entries(state: dict[str, Any], folder: str, allowance: int, policy: Policy) -> Iterator[Entry]:
    """A pickle can repeat a node for nothing, so each item is taken once, and paths are counted."""
    items, inside = {}, functools.cache(functools.partial(uris.safe_join, folder))
    for index, info in state["storage_data"].items():
        corner = index.state.get("offset")
        key = _text(index.state["fqn"], policy), corner and _integers(corner, policy)
        if key in items or index.args or info.args:  # torch could then find another item.
            raise ValueError
        items[key] = _item(info.state, inside, policy)
    paths = state.get("planner_data")
    paths = paths if isinstance(paths, dict) else {}
    for name, value in state["state_dict_metadata"].items():
        path = paths.get(_text(name, policy), (name,))
        chunks = value.state["chunks"] if value.name.endswith("TensorStorageMetadata") else None
        path = path if type(path) is tuple else ()
        if (allowance := allowance - len(path) - 8 * len(chunks or ())) < 0:
            raise policy.exceeded("free_bytes", "what its pickle repeats")
        if not path or not {str, int}.issuperset(map(type, path)):
            path = (name,)  # It is another planner's.
        if chunks is None:
            yield Entry(path, [items.pop((name, None))], [])
            continue
        extents: dict[Box, Shape] = {}
        for chunk in chunks:
            corner, sizes = (_integers(chunk.state[key], policy) for key in ("offsets", "sizes"))
            if all(sizes):
                box = tuple([range(a, a + n) for a, n in zip(corner, sizes, strict=True)])
                extents[box] = corner
        properties = value.state["properties"].state
        dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
        own = [items.pop((name, corner)) for corner in extents.values()]
        yield Entry(path, own, list(extents), _integers(value.state["size"], policy), dtype.name)


class _Branch(dict[Any, Any]):
    """A dict or a list that the planner took apart."""


def nested(values: list[tuple[tuple[str | int, ...], object]], policy: Policy) -> object:
    """Undoes the planner's flattening. A number in a path is a position in a list."""
    root, gaps = _Branch(), _MOST_GAPS
    branches: list[tuple[_Branch, _Branch, object]] = [(root, _Branch(), None)]
    for (*parents, last), value in values:
        if len(parents) >= policy.max_depth:
            raise policy.exceeded("max_depth", "the nesting of its tree")
        node = root
        for key in parents:
            if key not in node:
                node[key] = _Branch()
                branches.append((node[key], node, key))
            if type(node := node[key]) is not _Branch:
                raise _malformed()
        if last in node:
            raise _malformed()
        node[last] = value
    for node, parent, place in reversed(branches):
        is_list = node is not root and all(type(key) is int and key >= 0 for key in node)
        if is_list and (gaps := gaps - (max(node) + 1 - len(node))) < 0:
            raise _malformed()
        parent[place] = [node.get(at) for at in range(max(node) + 1)] if is_list else dict(node)
    return branches[0][1][None]
