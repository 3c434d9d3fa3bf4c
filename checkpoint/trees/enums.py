"""A member of an `Enum` as text: `module:Class.NAME`, with a flag's number for its name."""

import enum
import sys
import types

from fsio.checkpoint.trees.opaque import StandIn

KIND = "Enum"


def spell(member: enum.Enum) -> str:
    """Returns a member's text."""
    owner, name = type(member), member._value_ if isinstance(member, enum.Flag) else member._name_
    return f"{owner.__module__}:{owner.__qualname__}.{name}"


def parse(text: str, owner: type[enum.Enum] | None = None) -> object:
    """Returns the member of `owner`, by default the class that the text names, or a stand-in."""
    module, _, path = text.partition(":")
    qualified, name = path.rsplit(".", 1)
    if owner is None:
        owner = imported(module, qualified)
    member = None if owner is None else _member(owner, name)
    if member is None:
        return StandIn(f"{module}.{qualified}", (name,), stored=(KIND, text))
    return member


def imported(module: str, qualified: str) -> type[enum.Enum] | None:
    """Finds a class only in dicts, as `getattr` makes some modules import others."""
    found: object = sys.modules.get(module)
    for name in qualified.split("."):
        if not issubclass(type(found), types.ModuleType | type):
            return None
        found = object.__getattribute__(found, "__dict__").get(name)
    return found if issubclass(type(found), enum.EnumType) else None  # type: ignore[return-value]


def _member(owner: type[enum.Enum], name: str) -> object:
    if name in owner.__members__ or not issubclass(owner, enum.Flag):
        return owner.__members__.get(name)
    try:
        return with_value(owner, int(name))
    except ValueError:
        return None


def with_value(owner: type[enum.Enum], value: object) -> object:
    """Does `owner(value)` without the class's own `_missing_`. Returns None if it has no such."""
    for member in owner.__members__.values():
        if type(member._value_) is type(value) and member._value_ == value:
            return member
    if issubclass(owner, enum.Flag) and type(value) is int and value.bit_length() <= 1024:
        return vars(enum.Flag)["_missing_"].__func__(owner, value)
    return None
