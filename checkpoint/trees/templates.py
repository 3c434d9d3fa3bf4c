"""A caller's tree, taken apart once: its leaves by name, and the way back to its own types."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.schema.table import TensorInfo
from fsio.checkpoint.trees import containers, structures
from fsio.checkpoint.trees.containers import Parts
from fsio.checkpoint.trees.states import wrappers
from fsio.checkpoint.trees.states.collections import CollectionState, takes_whole
from fsio.checkpoint.trees.states.optimizers import OptimizerState
from fsio.checkpoint.trees.states.state import State, refusals
from fsio.checkpoint.trees.states.stored import (
    AsStored,
    StoredTree,
    children_of,
    is_container,
    leaf_name,
)
from fsio.errors import InvalidArgumentError


class _Branch(NamedTuple):
    node: object
    parts: Parts
    children: list["_Item"]


class _Kept(NamedTuple):
    """An object that the checkpoint has nothing for."""

    node: object


_Item = _Branch | State | _Kept | str | None
"""A leaf is known by its name."""


class Template:
    """The `leaves` of a template, any `problems` that its objects foresee, and `rebuild`."""

    def __init__(self, template: object, stored: StoredTree | None = None) -> None:
        """An object takes the state that is `stored`. With none, its own is the template."""
        self.leaves: dict[str, object] = {}
        self.problems: list[str] = []
        self.owners: dict[str, object] = {}
        """For each leaf of an object's present state, the object."""
        self._stored = stored
        self._root = self._visit(template, None, 0)

    def _visit(self, node: object, name: str | None, depth: int) -> _Item:
        if node is None:
            return None
        if type(node) is np.ndarray:
            return self._add(leaf_name(name), node)
        if self._stored and (item := self._visit_object(node, name, self._stored)):
            return item
        parts = None if self._is_array_spec(node, name) else _parts_of(node)
        if parts is None:
            return self._add(leaf_name(name), node)
        if depth >= DEFAULT.max_depth:
            raise InvalidArgumentError(f"the tree holds itself, or is nested over {depth} deep")
        keys: Sequence[Any] = parts.keys or range(len(parts.values))
        if parts.versions and self._stored:
            stored_keys = map(str, children_of(name, _node_at(name, self._stored)))
            moved = wrappers.rewrapped(list(stored_keys), list(map(str, keys)))
            back = {new: old for old, new in moved.items()}
            keys = [back.get(key, key) for key in keys]
        named = zip(structures.child_names(name, keys), parts.values, strict=True)
        before = len(self.leaves)
        branch = _Branch(node, parts, [self._visit(value, n, depth + 1) for n, value in named])
        if containers.is_stateful(node):
            added = itertools.islice(reversed(self.leaves), len(self.leaves) - before)
            self.owners |= dict.fromkeys(added, node)
        return branch

    def _is_array_spec(self, node: object, name: str | None) -> bool:
        """Anything with a shape and a dtype may stand for an array, a namespace included."""
        if type(node) is not SimpleNamespace or not vars(node).keys() >= {"shape", "dtype"}:
            return False
        return not (self._stored and is_container(self._stored.node(name)))

    def _add(self, name: str, leaf: object) -> str:
        if name in self.leaves:
            raise InvalidArgumentError(f"two leaves are both named {name!r}")
        self.leaves[name] = leaf
        return name

    def _visit_object(self, node: object, name: str | None, stored: StoredTree) -> _Item:
        """Returns None for a node that is to be taken apart as it is."""
        kind = _state_class(node)
        if not kind and takes_whole(node, name, stored):
            kind = CollectionState
        if not kind:
            return None
        names = stored.names_under(name)
        if not any(map(stored.is_chosen, names or [leaf_name(name)])):
            return _Kept(node)
        if stored.node(name) is None and not kind.takes_flat_files:
            if not names and not isinstance(node, dict):
                self._add(leaf_name(name), AsStored())
                return _Kept(node)
            return None  # Only its present state tells how a flat file's tensors nest.
        state = kind(node, name, stored)
        state.plan()
        for own, leaf in state.leaves.items():
            self._add(own, leaf)
        self.problems += state.problems
        return state

    def rebuild(self, values: Mapping[str, object], in_place: bool) -> object:
        """Returns the template with `values` for those leaves. `in_place` changes what it can."""
        leaves = {**self.leaves, **values}
        touched = {id(owner) for name, owner in self.owners.items() if name in values}
        spared = set(map(id, self.owners.values())) - touched if in_place else set()
        return _build(self._root, leaves, in_place, spared)


def _build(item: _Item, leaves: Mapping[str, object], in_place: bool, spared: set[int]) -> object:
    if item is None or isinstance(item, str):
        return None if item is None else leaves[item]
    if isinstance(item, State):
        return item.finish(leaves, in_place)
    if isinstance(item, _Kept) or id(item.node) in spared:
        return item.node
    children = [_build(child, leaves, in_place, spared) for child in item.children]
    with refusals(item.node, None) if containers.is_stateful(item.node) else nullcontext():
        return containers.with_values(item.node, item.parts, children, in_place)


def _node_at(name: str | None, stored: StoredTree) -> object:
    return stored.node(name) or stored.flat_node(name)


def _parts_of(node: object) -> Parts | None:
    return None if isinstance(node, (np.ndarray, TensorInfo)) else containers.take_apart(node)


def _state_class(node: object) -> type[State] | None:
    torch = sys.modules.get("torch")
    if type(node) is dict:  # An optimizer has no state until its first step.
        is_unused = (
            torch and node.keys() == {"state", "param_groups"} and _is_empty_dict(node["state"])
        )
        return OptimizerState if is_unused else None
    if not containers.is_stateful(node):
        return None
    if torch and isinstance(node, torch.nn.Module):
        from fsio.checkpoint.trees.states.modules import ModuleState

        return ModuleState
    return OptimizerState if torch and isinstance(node, torch.optim.Optimizer) else State


def _is_empty_dict(node: object) -> bool:
    return isinstance(node, dict) and not node
