"""A tree's stored structure, and the tree that it and its named tensors make.

The structure is JSON. A container is `{"kind": ..., "keys": [...], "items": [...]}`, None is
"none", and any other leaf is described as in `leaves`. A tensor's name is its path joined by "/".
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.trees import containers
from fsio.checkpoint.trees.leaves import ARRAY
from fsio.checkpoint.trees.opaque import OPAQUE, Opaque
from fsio.errors import DataLossError

ROOT_NAME = "value"
"""The name of the tensor when the whole tree is one leaf."""

NONE = "none"
LEFT_OUT = object()
"""Stands for a leaf that was not selected."""


@dataclass(slots=True)
class Literal:
    """A Python value, or a flat collection of them, that another tool's tree holds in place.

    It is never written: `literals` first makes leaves of it.
    """

    value: object


def child_names(name: str | None, keys: Iterable[object]) -> Iterator[str]:
    """Yields the names of a container's children. The root's own name is None."""
    return map(str, keys) if name is None else map(f"{name}/".__add__, map(str, keys))


Decode = Callable[[str, Structure, Any], object]
"""Given a leaf's name, its description and the value that was taken for it, returns the leaf."""


def unflatten(
    structure: Structure,
    take: Callable[[str], object],
    decode: Decode,
    policy: Policy,
    pruning: bool,
) -> object:
    """Builds the tree of an untrusted structure, with `take(name)` for each tensor.

    Those that are more than plain arrays then go through `decode`. When `pruning`, a dict drops
    what is `LEFT_OUT` or holds no tensor, and a list or tuple keeps its positions with None.
    """
    return _Builder(take, decode, policy, pruning).visit(structure, None, 0)


def descriptions(structure: Structure, policy: Policy) -> list[tuple[str, Structure]]:
    """Returns the name and the description of each leaf that has a tensor, in order."""
    found: list[tuple[str, Structure]] = []

    def describe(name: str, description: Structure, _: object) -> None:
        found[-1] = name, description

    unflatten(structure, lambda name: found.append((name, ARRAY)), describe, policy, pruning=False)
    return found


class _Builder(NamedTuple):
    """Not a closure: one that calls itself is a cycle, which would keep every array alive."""

    take: Callable[[str], object]
    decode: Decode
    policy: Policy
    pruning: bool

    def visit(self, node: Structure, name: str | None, depth: int) -> object:
        take, decode, policy, pruning = self
        if node == NONE:
            return LEFT_OUT if pruning else None
        if not isinstance(node, dict) or "items" not in node:
            if isinstance(node, Literal):
                return LEFT_OUT if pruning else node.value
            name = ROOT_NAME if name is None else name
            value = take(name)
            return value if node == ARRAY or value is LEFT_OUT else decode(name, node, value)
        if depth >= policy.max_depth:
            raise policy.exceeded("max_depth", "the nesting of the stored tree")
        kind, keys, items = parts_of(node)
        if name is not None and items and len(name) > policy.max_name_length:
            raise policy.exceeded("max_name_length", f"the name {name[:40]!r}...")
        names = child_names(name, keys)
        if items.count(ARRAY) == len(items):
            values = list(map(take, names))
        else:
            values = list(map(self.visit, items, names, itertools.repeat(depth + 1)))
        try:  # Of JSON's values, just those that can be keys can be hashed.
            tree = kind(values if kind in (list, tuple) else zip(keys, values, strict=False))
        except TypeError:
            raise _malformed() from None
        if isinstance(tree, dict) and len(tree) < len(keys):
            raise _malformed()
        tree = _pruned(kind, keys, values) if pruning else tree
        if "versions" in node:
            containers.note_versions(tree, node["versions"])
        return tree


def _pruned(kind: Any, keys: list[object], values: list[object]) -> object:
    if all(value is LEFT_OUT for value in values):
        return LEFT_OUT
    if kind not in (list, tuple):
        return kind(item for item in zip(keys, values, strict=True) if item[1] is not LEFT_OUT)
    return kind(None if value is LEFT_OUT else value for value in values)


def parts_of(node: dict[str, Any]) -> tuple[Any, list[object], list[Structure]]:
    """Returns a container's type, keys and items."""
    try:
        kind, items = containers.PLAIN.get(node["kind"]) or _opaque(node["kind"]), node["items"]
        keys = node["keys"] if "keys" in node else list(range(len(items)))
        if type(keys) is type(items) is list and len(keys) == len(items):
            return kind, keys, items
    except (KeyError, TypeError):
        pass
    raise _malformed()


def _opaque(kind: object) -> Callable[[Iterable[tuple[str, Any]]], Opaque]:
    if not (isinstance(kind, str) and kind.startswith(OPAQUE)):
        raise _malformed()
    return lambda fields: Opaque(kind.removeprefix(OPAQUE), **dict(fields))


def _malformed() -> DataLossError:
    return DataLossError("the stored tree is malformed")
