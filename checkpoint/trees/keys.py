"""The keys that cannot name their own values.

In a stored container's "keys", a tuple or bytes is its text, and a key whose name was taken is
another text. Its "spelled" then maps that text to the true key, with a list for a tuple and
`{"bytes": latin-1}` for bytes.
"""

from collections.abc import Iterable
from typing import Any

PLAIN = frozenset({str, int, bool, float, type(None)})
"""The types of key that JSON holds as they are."""

_DEEPEST = 32


def spell(key: object, depth: int = 0) -> object:
    """Returns a key as JSON, or raises `TypeError` with the name of a type that has none."""
    if type(key) is tuple and depth < _DEEPEST:
        return [spell(part, depth + 1) for part in key]
    if type(key) is bytes:
        return {"bytes": key.decode("latin1")}
    if type(key) not in PLAIN:
        raise TypeError(type(key).__name__)
    return key


def _parse(spelling: Any, depth: int = 0) -> object:
    if type(spelling) is list and depth < _DEEPEST:
        return tuple(_parse(part, depth + 1) for part in spelling)
    return str.encode(spelling["bytes"], "latin1") if type(spelling) is dict else spelling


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
    spelled, taken = {}, set(labels)
    for position, key in enumerate(labels):
        if type(key) not in PLAIN:
            spelling, label = spell(key), str(key)
            while label in taken:
                label += f"#{position}"
            taken.add(label)
            labels[position], spelled[label] = label, spelling
    return {"keys": labels, "spelled": spelled} if spelled else {"keys": labels}
