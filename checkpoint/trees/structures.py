"""A tree's stored structure, and the tree that it and its named tensors make.

The structure is JSON. A container is `{"kind": ..., "keys": [...], "items": [...]}`, None is
"none", and any other leaf is described as in `leaves`. A tensor's name is its path joined by "/".
A container may also have "versions" and traits, as in `containers`, and "spelled", as in `keys`.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.trees import containers
from fsio.checkpoint.trees.keys import true_keys
from fsio.checkpoint.trees.leaves import ARRAY
from fsio.checkpoint.trees.opaque import OPAQUE
from fsio.errors import DataLossError

ROOT_NAME = "value"
"""The name of the tensor when the whole tree is one leaf."""

NONE = "none"
LEFT_OUT = object()
"""Stands for a leaf that was not selected."""

_MALFORMED = (LookupError, OverflowError, TypeError, ValueError)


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
Build = Callable[[dict[str, Any], list[Any], list[Any]], object]
"""Given a container's node, its keys and its children, returns the container."""


def unflatten(
    structure: Structure,
    take: Callable[[str], object],
    decode: Decode,
    policy: Policy,
    pruning: bool,
    build: Build = containers.build,
) -> object:
    """Builds the tree of an untrusted structure, with `take(name)` for each tensor.

    Those that are more than plain arrays then go through `decode`. When `pruning`, a dict drops
    what is `LEFT_OUT` or holds no tensor, and a list or tuple keeps its positions with None.
    """
    return _Builder(take, decode, policy, pruning, build).visit(structure, None, 0)


def descriptions(structure: Structure, policy: Policy) -> list[tuple[str, Structure]]:
    """Returns the name and the description of each leaf that has a tensor, in order."""
    found: list[tuple[str, Structure]] = []

    def describe(name: str, description: Structure, _: object) -> None:
        found[-1] = name, description

    unflatten(structure, lambda name: found.append((name, ARRAY)), describe, policy, pruning=False)
    return found


def assembled(node: dict[str, Any], values: list[Any]) -> object:
    """Makes the container that a node describes, around other children."""
    try:
        return containers.build(node, true_keys(node, parts_of(node)[1]), values)
    except _MALFORMED:
        raise _malformed() from None


class _Builder(NamedTuple):
    """Not a closure: one that calls itself is a cycle, which would keep every array alive."""

    take: Callable[[str], object]
    decode: Decode
    policy: Policy
    pruning: bool
    build: Build

    def visit(self, node: Structure, name: str | None, depth: int) -> object:
        take, decode, policy, pruning, build = self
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
            keys = true_keys(node, keys)
            tree = build(node, keys, values)
            if not pruning:
                return tree
            kept = _pruned(kind, keys, values)
            return LEFT_OUT if kept is None else build(node, *kept)
        except _MALFORMED:
            raise _malformed() from None


def _pruned(kind: str, keys: list[Any], values: list[Any]) -> tuple[list[Any], list[Any]] | None:
    is_kept = [value is not LEFT_OUT for value in values]
    if not any(is_kept):
        return None
    if keeps_positions(kind):
        return keys, [None if value is LEFT_OUT else value for value in values]
    return list(itertools.compress(keys, is_kept)), list(itertools.compress(values, is_kept))


def keeps_positions(kind: str) -> bool:
    """Whether a child that is left out of such a container leaves None in its place."""
    return kind in containers.SEQUENCES and kind not in containers.SETS


def parts_of(node: dict[str, Any]) -> tuple[str, list[object], list[Structure]]:
    """Returns a container's kind, the keys that name its items, and those."""
    try:
        kind, items = node["kind"], node["items"]
        if kind not in containers.KINDS and not str.startswith(kind, OPAQUE):
            raise _malformed()
        keys = node["keys"] if "keys" in node else list(range(len(items)))
        if type(keys) is type(items) is list and len(keys) == len(items):
            return kind, keys, items
    except (KeyError, TypeError):
        pass
    raise _malformed()


def _malformed() -> DataLossError:
    return DataLossError("the stored tree is malformed")
