"""A caller's tree, taken apart once: its leaves by name, and the way back to its own types."""

import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.schema.table import TensorInfo
from fsio.checkpoint.trees import containers, structures
from fsio.checkpoint.trees.containers import Parts
from fsio.errors import InvalidArgumentError


class _Branch(NamedTuple):
    node: object
    parts: Parts
    children: list["_Branch | str | None"]
    """A leaf is known by its name."""


class Template:
    """The `leaves` of a template, and `rebuild`."""

    def __init__(
        self,
        template: object,
        stored_tree: Callable[[], object] = dict,
        admit: Callable[[list[TensorInfo]], object] = len,
    ) -> None:
        """`stored_tree()` gives the checkpoint as a template, with `TensorInfo`s for arrays.

        `admit` is shown those that an optimizer is to be given room for, and may raise.
        """
        self._admit = admit
        self.leaves: dict[str, object] = {}
        self._stored_tree = stored_tree
        self._root = self._visit(template, None, 0)

    def _visit(self, node: object, name: str | None, depth: int) -> _Branch | str | None:
        if node is None:
            return None
        parts = _parts_of(node)
        if parts is None:
            name = structures.ROOT_NAME if name is None else name
            if name in self.leaves:
                raise InvalidArgumentError(f"two leaves are both named {name!r}")
            self.leaves[name] = node
            return name
        if depth >= DEFAULT.max_depth:
            raise InvalidArgumentError(f"the tree holds itself, or is nested over {depth} deep")
        names = list(structures.child_names(name, parts.keys or range(len(parts.values))))
        values = parts.values
        if _is_unused_optimizer(parts):
            values = [self._optimizer_state(node, names[0]), *values[1:]]
        children = [self._visit(v, n, depth + 1) for n, v in zip(names, values, strict=True)]
        return _Branch(node, parts, children)

    def _optimizer_state(self, optimizer: object, name: str) -> object:
        """A torch optimizer has no state until its first step, so it takes whatever is stored."""
        from fsio.checkpoint.trees.frameworks import torch_tensors

        stored = _subtree(self._stored_tree(), None, name)
        if not isinstance(stored, dict):
            return {}
        self._admit([x for x in Template(stored).leaves.values() if isinstance(x, TensorInfo)])
        parameters = torch_tensors.parameters_of(optimizer)

        def with_blanks(state: object, parameter: object) -> object:
            template = Template(state)
            blanks = {
                name: torch_tensors.blank(leaf, parameter)
                for name, leaf in template.leaves.items()
                if isinstance(leaf, TensorInfo)
            }
            return template.rebuild(blanks, in_place=False)

        return {key: with_blanks(state, parameters.get(key)) for key, state in stored.items()}

    def rebuild(self, values: Mapping[str, object], in_place: bool) -> object:
        """Returns the template with `values` for those leaves. `in_place` changes what it can."""
        return _build(self._root, {**self.leaves, **values}, in_place)


def _build(item: _Branch | str | None, leaves: Mapping[str, object], in_place: bool) -> object:
    if not isinstance(item, _Branch):
        return None if item is None else leaves[item]
    children = [_build(child, leaves, in_place) for child in item.children]
    return containers.with_values(item.node, item.parts, children, in_place)


def _parts_of(node: object) -> Parts | None:
    if type(node) is SimpleNamespace and vars(node).keys() == {"shape", "dtype"}:
        return None
    return None if isinstance(node, (np.ndarray, TensorInfo)) else containers.take_apart(node)


def _is_unused_optimizer(parts: Parts) -> bool:
    if parts.keys != ["state", "param_groups"] or "torch" not in sys.modules:
        return False
    return isinstance(parts.values[0], dict) and not parts.values[0]


def _subtree(node: object, name: str | None, wanted: str) -> Any:
    if name == wanted:
        return node
    parts = _parts_of(node) if name is None or wanted.startswith(f"{name}/") else None
    if parts is None:
        return None
    names = structures.child_names(name, parts.keys or range(len(parts.values)))
    found = (_subtree(child, n, wanted) for n, child in zip(names, parts.values, strict=True))
    return next((subtree for subtree in found if subtree is not None), None)
