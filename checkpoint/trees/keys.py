"""The keys that cannot name their own values.

In a stored container's "keys", a key that JSON lacks is its text, and a key whose name was taken is
another text. Its "spelled" then maps that text to the true key: a list for a tuple,
`{"bytes": latin-1}`, `{"numpy": type, "value": ...}`, or `{"kind": ..., "text": ...}` as in
`objects`.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fsio.checkpoint.trees import enums, objects

PLAIN = frozenset({str, int, bool, float, type(None)})
"""The types of key that JSON holds as they are."""

OBJECTS = (enums.KIND, *objects.PATHS, *objects.TORCH_TEXTS, "date")
"""The kinds of `objects` that can be keys."""

_NUMPY: dict[str, type] = {
    np.dtype(code).name: np.dtype(np.dtype(code).name).type for code in "?bhiqBHIQefdU"
}
_DEEPEST = 32


def spell(key: object, depth: int = 0) -> object:
    """Returns a key as JSON, or raises `TypeError` with the name of a type that has none."""
    if type(key) is tuple and depth < _DEEPEST:
        return [spell(part, depth + 1) for part in key]
    if type(key) is bytes:
        return {"bytes": key.decode("latin1")}
    if type(key) in PLAIN:
        return key
    if (kind := objects.kind_of(key)) in OBJECTS:
        return {"kind": kind, "text": objects.encode(str(kind), key)}
    if isinstance(key, np.generic) and (name := type(key).__name__.rstrip("_")) in _NUMPY:
        return {"numpy": name, "value": key.item()}
    raise TypeError(type(key).__name__)


def _parse(spelling: Any, depth: int = 0) -> object:
    if type(spelling) is list and depth < _DEEPEST:
        return tuple(_parse(part, depth + 1) for part in spelling)
    match spelling:
        case {"kind": kind, "text": str(text)} if kind in OBJECTS:
            return objects.parse(kind, text)
        case {"numpy": name, "value": value} if type(value) in PLAIN:
            return _NUMPY[name](value)
        case dict():
            return str.encode(spelling["bytes"], "latin1")
    return spelling


def is_builtin(key: object) -> bool:
    """Whether a key is made of the `PLAIN` types, bytes and tuples."""
    return all(map(is_builtin, key)) if type(key) is tuple else type(key) in {*PLAIN, bytes}


def true_keys(node: dict[str, Any], labels: list[Any]) -> list[Any]:
    """Returns the keys of a stored container, given those that name its children."""
    if "spelled" not in node:
        return labels
    spelled = dict.items(node["spelled"])
    found = {label: _parse(spelling) for label, spelling in spelled}
    return [found.get(label, label) for label in labels]


def stored(keys: Iterable[object]) -> dict[str, Any]:
    """Returns the "keys" and "spelled" of a container. Raises as `spell` does."""
    labels: list[object] = list(keys)
    spelled, taken = {}, {label for label in labels if type(label) in PLAIN}
    for position, key in enumerate(labels):
        if type(key) not in PLAIN:
            spelling, label = spell(key), str(key)
            while label in taken:
                label += f"#{position}"
            taken.add(label)
            labels[position], spelled[label] = label, spelling
    return {"keys": labels, "spelled": spelled} if spelled else {"keys": labels}
