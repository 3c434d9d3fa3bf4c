"""The objects that an object-based checkpoint was saved from, with readable paths to its tensors.

TensorFlow names a tensor after the first path that it happened to find, which may run through an
optimizer. The graph has every path.
"""

import heapq
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Protocol

from google.protobuf.message import DecodeError

from fsio.checkpoint.formats.bundle.names import OBJECT_GRAPH
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.names import no_such_tensor
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.protos.objects_pb2 import TrackableObjectGraph
from fsio.checkpoint.schema.table import Table
from fsio.errors import DataLossError, naming

ObjectTree = dict[str, "ObjectTree | str"]
_Path = tuple[str, ...]

_VALUE = "VARIABLE_VALUE"
_DETOUR = 1000
# Keras keeps these lists beside the attributes that say what each variable is.
_CATALOGUES = frozenset(
    {
        *("variables", "trainable_variables", "non_trainable_variables", "weights", "keras_api"),
        *("_variables", "_trainable_variables", "_non_trainable_variables", "_all_variables"),
        *("all_variables", "regularization_losses", "_trainable_weights"),
    }
)


class _Reader(Protocol):
    """What `read_graph` needs of a `checkpoint.Reader`."""

    uri: str
    table: Table
    policy: Policy

    def read(self, name: str) -> Array: ...


def read_graph(reader: _Reader) -> "ObjectGraph | None":
    """Returns the object graph, or None where the tensors' own names are all there is."""
    stored = reader.table.tensors.get(OBJECT_GRAPH)
    if stored is None:
        return None
    with naming(reader.uri):
        if stored.dtype is not dtypes.STRING or stored.shape:
            raise DataLossError("its object graph is not a string")
        return ObjectGraph(reader.read(OBJECT_GRAPH).item(), reader.table.tensors, reader.policy)


class ObjectGraph:
    """Objects often refer back to their owners, so the graph may have cycles. No view does."""

    def __init__(self, content: bytes, tensors: Collection[str], policy: Policy) -> None:
        try:
            self._nodes = list(TrackableObjectGraph.FromString(content).nodes)
        except DecodeError:
            raise DataLossError("its object graph is malformed") from None
        self._tensors = tensors
        self._policy = policy
        self._size = len(content)
        self._slots: dict[int, list[tuple[str, int]]] = {}
        if not self._nodes:
            raise DataLossError("its object graph has no root")
        for node in self._nodes:
            targets = [child.node_id for child in node.children]
            for slot in node.slot_variables:
                targets += [slot.original_variable_node_id, slot.slot_variable_node_id]
                slots = self._slots.setdefault(slot.original_variable_node_id, [])
                slots.append((slot.slot_name, slot.slot_variable_node_id))
            if not all(0 <= target < len(self._nodes) for target in targets):
                raise DataLossError("its object graph has an edge to a node that it lacks")
        self._paths = self._name_tensors()

    @cached_property
    def names(self) -> dict[str, str]:
        """A distinct, readable path for each tensor that the graph leads to, by its stored name."""
        return {name: "/".join(path) for name, path in self._paths.items()}

    def tree(self) -> ObjectTree:
        """Returns nested dicts whose leaves are stored names.

        A variable with slots is a dict of those, with its own tensor under "value".
        """
        root: ObjectTree = {}
        for name, path in sorted(self._paths.items(), key=lambda item: len(item[1])):
            branch = root
            for label in path[:-1]:
                inner = branch.setdefault(label, {})
                if isinstance(inner, str):
                    inner = branch[label] = {"value": inner}
                branch = inner
            label = path[-1]
            while label in branch:
                label += "'"
            branch[label] = name
        return root

    def find(self, path: str) -> str:
        """Returns the stored name of the tensor at `path`, by whichever edges and slots."""
        pending, seen = [(0, 0)], set()
        while pending:
            node, done = pending.pop()
            for label, name in self.values(node):
                if path[done:] == (label or "") and (label or done > len(path)):
                    return name
            for label, child in self.edges(node):
                step = child, done + len(label) + 1
                if (path + "/").startswith(label + "/", done) and step not in seen:
                    seen.add(step)
                    pending.append(step)
        by_path = {readable: name for name, readable in self.names.items()}
        if path not in by_path:
            raise no_such_tensor(path, by_path, "the object graph")
        return by_path[path]

    def edges(self, node: int) -> list[tuple[str, int]]:
        """Returns a node's children and slots, each with its label. The root is node 0."""
        children = [(child.local_name, child.node_id) for child in self._nodes[node].children]
        return children + self._slots.get(node, [])

    def values(self, node: int) -> Iterator[tuple[str | None, str]]:
        """Yields a node's tensors, each with a label unless it is the node's own value."""
        for attribute in self._nodes[node].attributes:
            for end in ("", "-keys", "-values"):  # A hash table is one attribute and two tensors.
                if (name := attribute.checkpoint_key + end) in self._tensors:
                    is_own = attribute.name == _VALUE and not end and node
                    yield None if is_own else attribute.name + end, name

    def _name_tensors(self) -> dict[str, _Path]:
        paths: dict[str, _Path] = {}
        taken: dict[str, int] = {}
        for node, path in self._best_paths():
            for label, name in self.values(node):
                if name not in paths:
                    own = path if label is None else (*path, label)
                    while count := taken.get(joined := "/".join(own), 0):
                        taken[joined] += 1
                        own = (*own[:-1], f"{own[-1]}#{count + 1}")
                    taken[joined], paths[name] = 1, own
        return paths

    def _best_paths(self) -> Iterator[tuple[int, _Path]]:
        """Yields each node once, with its shortest path that avoids catalogues if it can."""
        paths: dict[int, _Path] = {}
        pending = [(0, 0, 0, -1, "")]  # Cost, order found, node, parent, label.
        found = total = 0
        while pending:
            cost, _, node, parent, label = heapq.heappop(pending)
            if node in paths:
                continue
            path = paths[node] = (*paths[parent], label) if paths else ()
            length = sum(map(len, path))
            if len(path) > self._policy.max_depth:
                raise self._policy.exceeded("max_depth", "the nesting of the object graph")
            if length > self._policy.max_name_length:
                raise self._policy.exceeded("max_name_length", "a path in the object graph")
            total += length + 8 * len(path)
            self._policy.check_expansion(total, self._size, "the object graph's paths")
            yield node, path
            for label, child in self.edges(node):
                found += 1
                step = _DETOUR if label in _CATALOGUES else 1
                heapq.heappush(pending, (cost + step, found, child, node, label))
