"""Named tuples and dataclasses in an object's state, where the object has none to show the class.

A file chooses only among those that the program has defined, and none of their code is run.
"""

import dataclasses
from typing import Any

from fsio.checkpoint.trees import enums


def name_of(node: object) -> str:
    """Returns `module:Class`."""
    return f"{type(node).__module__}:{type(node).__qualname__}"


def remade(name: object, keys: list[Any] | None, plain: Any) -> object:
    """Returns a tuple or a dict as the class of that untrusted name, if it has just those keys."""
    module, _, qualified = str(name).partition(":")
    kind: Any = enums.imported(module, qualified, type)
    if kind is None or hasattr(kind, "__del__"):
        return plain
    if name == "torch:Size" and type(plain) is tuple and {int}.issuperset(map(type, plain)):
        return kind(plain)
    if type(plain) is tuple and issubclass(kind, tuple):
        is_alike = hasattr(kind, "_make") and list(getattr(kind, "_fields", ())) == keys
        return tuple.__new__(kind, plain) if is_alike else plain
    if type(plain) is not dict or not hasattr(kind, "__dataclass_fields__"):
        return plain
    if issubclass(kind, dict) or plain.keys() != {f.name for f in dataclasses.fields(kind)}:
        return plain
    try:
        record = object.__new__(kind)
        for key, value in plain.items():
            object.__setattr__(record, key, value)
    except (AttributeError, TypeError):
        return plain
    return record
