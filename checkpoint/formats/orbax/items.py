"""One saved tree, which Orbax calls an item.

`_METADATA` lists the leaves. In older checkpoints the msgpack file `checkpoint` holds the tree,
with the small leaves in place and a placeholder for each of the others.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from fsio.checkpoint.formats.common import msgpack
from fsio.checkpoint.formats.common.plain_trees import Scalar
from fsio.checkpoint.formats.orbax.arrays import Arrays
from fsio.checkpoint.formats.orbax.folders import AGGREGATE, MANIFEST, STRINGS, TREE, Folder
from fsio.checkpoint.schema.table import Stored, Unreadable
from fsio.checkpoint.trees import leaves
from fsio.errors import DataLossError, Error

_PLACEHOLDER = "PLACEHOLDER://"
_SEQUENCE = 1
_EMPTY: dict[str, Callable[[], object]] = {
    "None": lambda: None,
    "NamedTuple": lambda: None,
    "Dict": dict,
    "List": list,
    "Tuple": tuple,
}
_KNOWN_TYPES = frozenset({"", "jax.Array", "np.ndarray", "scalar", "string", "Unknown"})
_NUMBER_KINDS = {dtype: kind.__name__ for kind, dtype in leaves.NUMBERS.items()}


class _Apart(NamedTuple):
    """A leaf that is stored under a name of its own."""

    name: str
    type: str = ""


class _Branch(dict[Any, Any]):
    """A container that `_METADATA` implies. A sequence has ints for keys."""


class Item:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.facts = folder.json(TREE) if TREE in folder.sizes else {}
        self.names: dict[str, None] = {}
        """Those of the leaves that are stored apart."""
        try:
            outline = self._outline() if TREE in folder.sizes else self._aggregate
        except Error:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise DataLossError("the tree is malformed; copy it again", folder.file(TREE)) from None
        self._tree = _mapped(outline, self._noted)

    @functools.cached_property
    def _aggregate(self) -> object:
        folder = self._folder
        if AGGREGATE not in folder.sizes:
            return None
        return msgpack.read_tree(folder.use(AGGREGATE), folder.files, folder.policy)

    def _outline(self) -> object:
        root, policy = _Branch(), self._folder.policy
        entries = self.facts["tree_metadata"].values()
        if len(entries) > policy.max_tensors:
            raise policy.exceeded("max_tensors", f"a count of {len(entries):,} leaves")
        for entry in entries:
            path, value = entry["key_metadata"], entry["value_metadata"]
            if len(path) > policy.max_depth:
                raise policy.exceeded("max_depth", "the nesting of the tree")
            node, last = root, None
            for step in path:
                if last not in node:
                    node[last] = _Branch()
                if type(node := node[last]) is not _Branch:
                    raise ValueError
                last = int(step["key"]) if step["key_type"] == _SEQUENCE else str(step["key"])
            if last in node:
                raise ValueError
            keys, kind = [str(step["key"]) for step in path], str(value["value_type"])
            if not value["skip_deserialize"]:
                node[last] = _Apart(".".join(keys), kind)
            elif kind in _EMPTY:
                node[last] = _EMPTY[kind]()
            else:
                node[last] = self._aggregated(keys)
        return root.get(None, {})

    def _aggregated(self, keys: list[str]) -> object:
        node: Any = self._aggregate
        try:
            for key in keys:
                node = node[key if isinstance(node, dict) and key in node else int(key)]
        except (LookupError, TypeError, ValueError):
            message = f"this file is missing, or lacks {'/'.join(keys)!r:.200}; copy it again"
            raise DataLossError(message, self._folder.file(AGGREGATE)) from None
        return node

    def _noted(self, leaf: object) -> object:
        if isinstance(leaf, str) and leaf.startswith(_PLACEHOLDER):
            leaf = _Apart(leaf.removeprefix(_PLACEHOLDER))
        if isinstance(leaf, _Apart):
            self.names[leaf.name] = None
        return leaf

    def tree(self) -> object:
        """Returns the tree, as `plain_trees` takes it."""
        folder = self._folder
        strings = folder.json(STRINGS) if STRINGS in folder.sizes else {}
        is_ocdbt = any(path.startswith("ocdbt.") for path in folder.sizes)
        if is_ocdbt and MANIFEST not in folder.sizes:
            raise DataLossError("this file is missing; copy it again", folder.file(MANIFEST))
        arrays = Arrays(folder, bool(self.facts.get("store_array_data_equal_to_fill_value")))
        found = arrays.read(self.names)

        def resolve(leaf: object) -> object:
            if not isinstance(leaf, _Apart):
                return leaf
            if stored := found.get(leaf.name):
                return _number(stored) if leaf.type == "scalar" else stored
            if isinstance(text := strings.get(leaf.name), str):
                return text
            if leaf.type not in _KNOWN_TYPES:
                return Unreadable(leaf.name, f"its own handler stores a {leaf.type:.100}")
            return arrays.lost(leaf.name)

        return _mapped(self._tree, resolve)


def _number(stored: Stored) -> object:
    return stored if stored.shape else Scalar(_NUMBER_KINDS.get(stored.dtype, "scalar"), stored)


def _mapped(node: Any, change: Callable[[object], object]) -> object:
    if type(node) is _Branch and node.keys() == set(range(len(node))):
        node = [node[number] for number in range(len(node))]
    if isinstance(node, dict):
        return {key: _mapped(child, change) for key, child in node.items()}
    if type(node) in (list, tuple):
        return type(node)([_mapped(child, change) for child in node])
    return change(node)
