"""The inner nodes of a tree: how each kind is taken apart and put together again."""

import copy
import dataclasses
from collections import OrderedDict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

PLAIN: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "list": list, "tuple": tuple}
"""The only containers that a file can ask for."""


class Parts(NamedTuple):
    """A container's plain kind and children. The keys are None where positions name them."""

    kind: str
    keys: list[Any] | None
    values: list[Any]


def take_apart(node: object) -> Parts | None:
    """Returns the parts of a container, or None for a leaf."""
    if isinstance(node, Mapping):
        kind = "OrderedDict" if isinstance(node, OrderedDict) else "dict"
        return Parts(kind, list(node.keys()), list(node.values()))
    if isinstance(node, list):
        return Parts("list", None, list(node))
    if isinstance(node, tuple):
        fields = getattr(node, "_fields", None)
        return Parts("tuple", None if fields is None else list(fields), list(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        return Parts("dict", names, [getattr(node, name) for name in names])
    return None


def with_values(node: Any, parts: Parts, values: Sequence[object], in_place: bool) -> object:
    """Returns a container of `node`'s own type that holds `values`.

    With `in_place`, a mutable container is changed and returned itself.
    """
    if in_place and all(new is old for new, old in zip(values, parts.values, strict=True)):
        return node
    if isinstance(node, tuple):
        return getattr(node, "_make", type(node))(values)
    items = zip(parts.keys or range(len(values)), values, strict=True)
    if isinstance(node, dict | list) or (in_place and isinstance(node, MutableMapping)):
        node = node if in_place else copy.copy(node)
        for key, value in items:
            node[key] = value
        return node
    if isinstance(node, Mapping):
        return type(node)(dict(items))  # type: ignore[call-arg]
    if not in_place or node.__dataclass_params__.frozen:
        node = copy.copy(node)
    for name, value in items:
        object.__setattr__(node, str(name), value)
    return node
