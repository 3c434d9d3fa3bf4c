"""How two stored trees differ in what their tensors do not show."""

from collections.abc import Iterator
from typing import NamedTuple

from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.trees import structures
from fsio.checkpoint.trees.keys import true_keys

ROOT = "(root)"


class Difference(NamedTuple):
    """What a node is on each side, or None where it is absent."""

    name: str
    a: str | None
    b: str | None


def differences(
    a: Structure | None, b: Structure | None, name: str | None = None
) -> Iterator[Difference]:
    """Yields the containers and keys of another type, and each side's own Nones and empty ones.

    Both trees must have been validated. As in Python, a dict equals an OrderedDict in any order.
    """
    if a == b:
        return
    old, new = _children(a), _children(b)
    kinds = _kind(a), _kind(b)
    is_shown_by_leaves = None in kinds and (old or new or "tensor" in kinds)
    if kinds[0] != kinds[1] and not is_shown_by_leaves:
        yield Difference(ROOT if name is None else name, *kinds)
    for text in old | new:
        (old_key, x), (new_key, y) = old.get(text, (None, None)), new.get(text, (None, None))
        [child] = structures.child_names(name, text if isinstance(text, tuple) else [text])
        if kinds[0] == kinds[1] and text in old and text in new:
            types = [f"{type(key).__name__} key" for key in (old_key, new_key)]
            if types[0] != types[1]:
                yield Difference(child, *types)
        yield from differences(x, y, child)


def _kind(node: Structure | None) -> str | None:
    if isinstance(node, dict) and "items" in node:
        traits = [f"({node[name]})" for name in ("maxlen", "factory") if node.get(name) is not None]
        return str(node["kind"]).replace("OrderedDict", "dict") + "".join(traits)
    return None if node is None else "None" if node == structures.NONE else "tensor"


def _children(node: Structure | None) -> dict[object, tuple[object, Structure]]:
    """Returns each key and child by the key's text, which is what names go by."""
    found: dict[object, tuple[object, Structure]] = {}
    if isinstance(node, dict) and "items" in node:
        _, keys, items = structures.parts_of(node)
        for label, key, item in zip(keys, true_keys(node, keys), items, strict=True):
            found[(label,) if str(label) in found else str(label)] = key, item
    return found
