"""The inner nodes of a tree: how each kind is taken apart and put together again."""

import copy
import dataclasses
import enum
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from fsio.checkpoint.trees.opaque import OPAQUE, Opaque, StandIn

PLAIN: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "list": list, "tuple": tuple}
SETS = ("set", "frozenset")
SEQUENCES = ("list", "tuple", "deque", *SETS)
"""The kinds whose children have no keys."""
NAMESPACES = {"argparse.Namespace": "Namespace", "types.SimpleNamespace": "SimpleNamespace"}
KINDS = frozenset({*PLAIN, *SEQUENCES, *NAMESPACES.values(), "Counter", "defaultdict"})
"""The only containers that a file can ask for."""
FACTORIES: dict[str, type] = {
    kind.__name__: kind
    for kind in (bool, int, float, str, list, tuple, set, dict, OrderedDict, Counter, deque)
}
"""What a stored `defaultdict` may call for a missing key. One with any other is a plain dict."""

_MOST_COLLISIONS = 256


class Parts(NamedTuple):
    """A container's plain kind and children. The keys are None where positions name them."""

    kind: str
    keys: list[Any] | None
    values: list[Any]
    rebuild: Callable[[Sequence[object], bool], object] | None = None
    """Stands in for `with_values`, where a framework knows how."""
    versions: dict[str, int] | None = None
    """Of the modules in a torch state dict, by prefix. Without its own, one migrates its state."""
    traits: dict[str, Any] | None = None
    """What else is stored of it: a deque's "maxlen", or a defaultdict's "factory"."""
    state: object = None
    """The container that a stateful object gave."""


def take_apart(node: object) -> Parts | None:
    """Returns the parts of a container, or None for a leaf."""
    if type(node) is dict:
        return Parts("dict", list(node), list(node.values()))
    if isinstance(node, (enum.Enum, StandIn)):
        return None
    if hasattr(type(node), "__tf_flatten__"):
        return _tf_parts(node)
    if is_stateful(node):
        return _stateful_parts(node)
    if isinstance(node, Mapping):
        kind, traits = mapping_kind(node)
        return Parts(kind, list(node.keys()), list(node.values()), None, versions_of(node), traits)
    if isinstance(node, list):
        return Parts("list", None, list(node))
    if isinstance(node, tuple):
        fields = getattr(node, "_fields", None)
        return Parts("tuple", None if fields is None else list(fields), list(node))
    if type(node) is set or type(node) is frozenset:
        return Parts(type(node).__name__, None, in_order(node))
    if type(node) is deque:
        return Parts("deque", None, list(node), traits={"maxlen": node.maxlen})
    if space := NAMESPACES.get(f"{type(node).__module__}.{type(node).__name__}"):
        return Parts(space, list(vars(node)), list(vars(node).values()))
    if isinstance(node, Opaque):
        return Parts(OPAQUE + node.name, list(node.fields()), list(node.fields().values()))
    if (jax := sys.modules.get("jax")) and not jax.tree_util.all_leaves([node]):
        return _pytree_parts(node, jax.tree_util)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]
        return Parts("dict", names, [getattr(node, name) for name in names])
    return None


def mapping_kind(node: Mapping[Any, Any]) -> tuple[str, dict[str, Any] | None]:
    """Returns the kind and the traits of a mapping."""
    if type(node) is defaultdict:
        for name, factory in FACTORIES.items():
            if node.default_factory is factory:
                return "defaultdict", {"factory": name}
    if type(node) is Counter:
        return "Counter", None
    return "OrderedDict" if isinstance(node, OrderedDict) else "dict", None


def in_order(members: Iterable[object]) -> list[object]:
    """Returns a set's members in an order that is the same in every process."""
    return sorted(members, key=_sorting_key)


def _sorting_key(value: Any) -> tuple[str, object]:
    kind = type(value)
    if kind in (tuple, frozenset):
        parts = list(map(_sorting_key, value))
        return kind.__name__, parts if kind is tuple else sorted(parts)
    return kind.__name__, value if kind in (int, float, str, bytes) else repr(value)


def build(node: dict[str, Any], keys: list[Any], values: list[Any]) -> object:
    """Makes the container that an untrusted node of one of the `KINDS`, or an `Opaque`, describes.

    Raises `LookupError`, `OverflowError`, `TypeError` or `ValueError` if it is malformed.
    """
    kind = node["kind"]
    if kind in ("list", "tuple"):
        return PLAIN[kind](values)
    if kind in SETS:
        return (set if kind == "set" else frozenset)(without_collisions(values))
    if kind == "deque":
        if len(queue := deque(values, node["maxlen"])) < len(values):
            raise ValueError
        return queue
    if "spelled" in node:
        without_collisions(keys)
    entries = PLAIN.get(kind, dict)(zip(keys, values, strict=False))
    if len(entries) < len(keys):
        raise ValueError
    if "versions" in node:
        note_versions(entries, node["versions"])
    if kind in PLAIN:
        return entries
    if kind == "Counter":
        return Counter(entries)
    if kind == "defaultdict":
        return defaultdict(FACTORIES[node["factory"]], entries)
    if kind in NAMESPACES.values():
        import argparse

        space = argparse.Namespace() if kind == "Namespace" else types.SimpleNamespace()
        vars(space).update(entries)
        return space
    return Opaque(kind.removeprefix(OPAQUE), **entries)


def without_collisions(members: list[Any]) -> list[Any]:
    """Raises `ValueError` for members that were chosen to make a set take quadratic time."""
    alike: dict[int, set[object]] = defaultdict(set)
    for member in members if len(members) > _MOST_COLLISIONS else ():
        (bucket := alike[hash(member)]).add(member)
        if len(bucket) > _MOST_COLLISIONS:
            raise ValueError
    return members


def versions_of(node: object) -> dict[str, int] | None:
    """Returns the `Parts.versions` of a mapping, if it has any."""
    noted = vars(node).get("_metadata") if isinstance(node, OrderedDict) else None
    if not isinstance(noted, dict):
        return None
    found = ((key, own.get("version")) for key, own in noted.items() if isinstance(own, dict))
    return {key: n for key, n in found if type(key) is str and type(n) is int and 0 <= n < 2**31}


def is_stateful(node: object) -> bool:
    """Whether it stands in a tree for its `state_dict`."""
    kind = type(node)
    if not (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        return False
    return not (isinstance(node, Mapping) and hasattr(kind, "shape"))  # A TensorDict is data.


def note_versions(node: object, versions: object) -> None:
    """Undoes `versions_of`."""
    if isinstance(node, OrderedDict) and isinstance(versions, dict):
        vars(node)["_metadata"] = OrderedDict((key, {"version": n}) for key, n in versions.items())


def _tf_parts(node: Any) -> Parts:
    static, components = node.__tf_flatten__()

    def rebuild(values: Sequence[object], in_place: bool) -> object:
        if in_place and _unchanged(values, components):
            return node
        return type(node).__tf_unflatten__(static, tuple(values))

    return Parts("tuple", None, list(components), rebuild)


def _stateful_parts(node: Any) -> Parts | None:
    """A model, an optimizer or a scheduler stands for its `state_dict`, and loads one."""
    state = node.state_dict()
    parts = None if state is None else take_apart(state)
    if parts is None:
        return None

    def rebuild(values: Sequence[object], in_place: bool) -> object:
        restored = with_values(state, parts, values, in_place=False)
        if not in_place:
            return restored
        node.load_state_dict(restored)
        return node

    return parts._replace(rebuild=rebuild, state=state)


def _pytree_parts(node: Any, tree_util: Any) -> Parts:
    """A class that is registered with JAX. Its static fields are code, and come from `like`."""
    children, definition = tree_util.tree_flatten_with_path(node, lambda child: child is not node)
    keys = [tree_util.keystr(path, simple=True) for path, _ in children]

    def rebuild(values: Sequence[object], in_place: bool) -> object:
        if in_place and keys == ["value"] and hasattr(type(node), "set_raw_value"):
            node.set_raw_value(values[0])  # Flax's variable, which is a box for one array.
            return node
        return definition.unflatten(values)

    return Parts("dict", keys, [child for _, child in children], rebuild)


def _unchanged(values: Sequence[object], before: Sequence[object]) -> bool:
    return all(new is old for new, old in zip(values, before, strict=True))


def with_values(node: Any, parts: Parts, values: Sequence[object], in_place: bool) -> object:
    """Returns a container of `node`'s own type that holds `values`.

    With `in_place`, a mutable container is changed and returned itself.
    """
    if parts.rebuild is not None:
        return parts.rebuild(values, in_place)
    if in_place and _unchanged(values, parts.values):
        return node
    if isinstance(node, tuple):
        return getattr(node, "_make", type(node))(values)
    if parts.kind in (*SETS, "deque"):
        made = type(node)(values, *(parts.traits or {}).values())
        if not in_place or parts.kind == "frozenset":
            return made
        node.clear()
        (node.update if parts.kind == "set" else node.extend)(made)
        return node
    items = zip(parts.keys or range(len(values)), values, strict=True)
    if isinstance(node, dict | list) or (in_place and isinstance(node, MutableMapping)):
        node = node if in_place else copy.copy(node)
        for key, value in items:
            node[key] = value
        return node
    if isinstance(node, Mapping):
        return type(node)(dict(items))  # type: ignore[call-arg]
    if not in_place or (dataclasses.is_dataclass(node) and node.__dataclass_params__.frozen):  # type: ignore[union-attr]
        node = copy.copy(node)
    for name, value in items:
        object.__setattr__(node, str(name), value)
    return node
