"""Sets, deques, counters and namespaces, which a new run has not yet filled as the old one had."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.trees import containers, leaves, objects
from fsio.checkpoint.trees.states.state import Make, State
from fsio.checkpoint.trees.states.stored import StoredTree, leaf_name

_CLASSES = {"builtins.set", "builtins.frozenset", *containers.NAMESPACES}
_CLASSES |= {"collections.deque", "collections.Counter", "collections.defaultdict"}
_MAPPINGS = ("dict", "OrderedDict", "Counter", "defaultdict", *containers.NAMESPACES.values())
_TAKES = {"set": containers.SETS, "frozenset": containers.SETS, "deque": ("deque", "list")}
"""The stored kinds that each can take. The others take any of the `_MAPPINGS`."""


def takes_whole(node: object, name: str | None, stored: StoredTree) -> bool:
    """Whether a template's node is replaced as a leaf is, whatever it holds now.

    A mapping or a namespace that holds arrays or models is a container like any other.
    """
    kind = type(node)
    if f"{kind.__module__}.{kind.__name__}" not in _CLASSES:
        return False
    found = stored.node(name)
    if not (isinstance(found, dict) and "items" in found) or "own" in found:
        return False
    return kind.__name__ in _TAKES or _has_only_values(node, 0)


def _has_only_values(node: object, depth: int) -> bool:
    if node is None or type(node) in leaves.NUMBERS or isinstance(node, (str, bytes, np.generic)):
        return True
    if kind := objects.kind_of(node):
        return kind in objects.TEXT_KINDS and not objects.has_state(kind)
    if depth >= DEFAULT.max_depth or containers.is_stateful(node):
        return False
    parts = containers.take_apart(node)
    return parts is not None and all(_has_only_values(value, depth + 1) for value in parts.values)


class CollectionState(State):
    """The owner is the template's own collection."""

    def plan_state(self) -> Make:
        assert isinstance(self.node, dict)
        kind = type(self.owner).__name__
        if self.node["kind"] not in _TAKES.get(kind, _MAPPINGS):
            stored = self.node["kind"]
            self.problems.append(f"{leaf_name(self.name)!r} is stored as {stored:.60}, not {kind}")
        return self.visit(self.name, self.node, self.owner)

    def finish(self, leaves: Mapping[str, object], in_place: bool) -> object:
        made: Any = self._make(leaves)
        own = self.owner
        if type(own) is frozenset:
            return frozenset(made)
        if type(made) is deque and made.maxlen != own.maxlen:
            return made
        own = own if in_place else copy.copy(own)
        content = own if isinstance(own, set | deque | dict) else vars(own)
        content.clear()
        if isinstance(content, dict):
            dict.update(content, made if isinstance(made, dict) else vars(made))
        else:
            (content.update if isinstance(content, set) else content.extend)(made)
        return own
