"""Turns another tool's tree of stored tensors and plain values into a table."""

from typing import Any, NamedTuple

from fsio.checkpoint.schema.manifest import Manifest, Structure
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Stored, Table
from fsio.checkpoint.trees import leaves, literals, structures
from fsio.errors import UnimplementedError

_BYTES_PER_NODE = 256
_KEY_TYPES = frozenset({str, int, float, bool, type(None)})


class Scalar(NamedTuple):
    """A tensor of rank 0 that loads as a number. `kind` is as in `leaves`."""

    kind: str
    stored: Stored


def table_of(
    tree: object, files: list[str], policy: Policy, metadata: dict[str, Any] | None = None
) -> Table:
    """`tree` is made of dicts, lists, tuples, None, numbers, strings, `Stored` and `Scalar`."""
    walk = _Walk(policy)
    structure = walk.visit(tree, None, 0)
    footprint = walk.count * _BYTES_PER_NODE
    return Table(walk.tensors, files, Manifest(structure, metadata or {}, footprint))


class _Walk:
    def __init__(self, policy: Policy) -> None:
        self.tensors: dict[str, Stored] = {}
        self.count = 0
        self._name_bytes = 0
        self._made: dict[int, tuple[Structure, Stored]] = {}
        self._policy = policy

    def visit(self, node: Any, name: str | None, depth: int) -> Structure:
        self.count += 1
        self._name_bytes += len(name or "")
        if self._name_bytes > self._policy.free_bytes + self.count * _BYTES_PER_NODE:
            raise self._policy.exceeded("free_bytes", "the length of all the names")
        if node is None:
            return structures.NONE
        if type(node) in (dict, list, tuple):
            return self._container(node, name, depth)
        name = structures.ROOT_NAME if name is None else name
        if name in self.tensors:
            raise literals.named_twice(name)
        if isinstance(node, Stored):
            self.tensors[name] = node
            return leaves.ARRAY
        if not isinstance(node, Scalar) and id(node) not in self._made:
            self._made[id(node)] = literals.tensor_of(node, checksummed=False)
        description, self.tensors[name] = self._made.get(id(node), node)
        return description

    def _container(self, node: Any, name: str | None, depth: int) -> Structure:
        if depth >= self._policy.max_depth:
            raise self._policy.exceeded("max_depth", "the nesting of the tree")
        structure: dict[str, Any] = {"kind": type(node).__name__}
        if type(node) is dict:
            if not _KEY_TYPES.issuperset(map(type, node)):
                raise UnimplementedError("a key in the tree is neither text nor a number")
            structure["keys"], node = list(node), node.values()
        names = structures.child_names(name, structure.get("keys", range(len(node))))
        children = zip(node, names, strict=True)
        structure["items"] = [self.visit(item, own, depth + 1) for item, own in children]
        return structure
