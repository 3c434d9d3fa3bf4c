"""What a model keeps between runs."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from fsio.runtime.core.graph import Node
from fsio.runtime.core.registry import OPS
from fsio.runtime.core.values import Resource, VariableCell

_ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""The `shared_name` with which TensorFlow marks a resource that is not shared."""


class State:
    """A model's variables and tables, and the private state of its nodes."""

    def __init__(self) -> None:
        self.resources: dict[Hashable, Resource] = {}
        self._private: defaultdict[Hashable, dict[str, Any]] = defaultdict(dict)
        self.unprepared: dict[Resource, set[str]] = {}
        """The resources that loading could not fill, with the unsupported ops that prevented it."""

    def private(self, node: Node) -> dict[str, Any]:
        """Returns what a stateful node keeps between runs."""
        return self._private[_key(node)]

    def find(self, node: Node) -> Resource | None:
        """Returns the resource that a node has created, if any."""
        op = OPS.get(node.op)
        return self.resources.get(_key(node)) if op and op.resource else None

    def resource(self, node: Node, create: Callable[[], Resource]) -> Resource:
        """Returns the resource that a node names, which is created the first time."""
        key = _key(node)
        if key not in self.resources:
            resource = self.resources[key] = create()
            if isinstance(resource, VariableCell):
                resource.name = node.name
        return self.resources[key]


def shared_name(node: Node) -> bytes:
    """Returns the name under which other nodes share a node's state, if they can."""
    name = _text(node, "shared_name")
    return b"" if name == _ANONYMOUS else name


def _text(node: Node, attribute: str) -> bytes:
    value = node.attributes.get(attribute)
    return value if isinstance(value, bytes) else b""


def _key(node: Node) -> Hashable:
    name = shared_name(node)
    if not name and (node.in_function or _text(node, "shared_name")):
        return node
    return node.op, _text(node, "container"), name or node.name.encode()
