"""What a model keeps between runs."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from fsio.runtime.core.graph import Node
from fsio.runtime.core.values import Resource, VariableCell

_ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""The `shared_name` with which TensorFlow marks a resource that is not shared."""


class State:
    """A model's variables and tables, and the private state of its nodes."""

    def __init__(self) -> None:
        self.resources: dict[Hashable, Resource] = {}
        self.of_nodes: defaultdict[Node, dict[str, Any]] = defaultdict(dict)
        self.unprepared: dict[Resource, set[str]] = {}
        """The resources that loading could not fill, with the unsupported ops that prevented it."""

    def resource(self, node: Node, create: Callable[[], Resource]) -> Resource:
        """Returns the resource that a node names, which is created the first time."""
        shared_name = node.attributes.get("shared_name") or node.name.encode()
        key: Hashable = (node.op, node.attributes.get("container") or b"", shared_name)
        if shared_name == _ANONYMOUS or (
            node.in_function and not node.attributes.get("shared_name")
        ):
            key = node
        if key not in self.resources:
            resource = self.resources[key] = create()
            if isinstance(resource, VariableCell):
                resource.name = node.name
        return self.resources[key]
