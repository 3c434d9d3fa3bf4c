"""A member of an `Enum` as text: `module:Class.NAME`, with a flag's number for its name."""

import enum
import sys
import types
from typing import Any

from fsio.checkpoint.trees.opaque import StandIn
from fsio.errors import InvalidArgumentError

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


def required(name: str, value: object, hint: object) -> object:
    """Returns a loaded member, or the one that a stand-in means. An object would take either.

    Its class is that of `hint`, or else the last of its name that a function has defined.
    """
    if not isinstance(value, StandIn) or isinstance(hint, StandIn):
        return value
    text = value.stored[1]
    owners = [type(hint)] if isinstance(hint, enum.Enum) else _defined(enum.Enum, value.name)
    if not owners or isinstance(member := parse(text, owners[-1]), StandIn):
        raise InvalidArgumentError(
            f"{name!r} is {text!r:.200}, which this program has not defined; import it first"
        )
    return member


def _defined(base: type[enum.Enum], name: str) -> list[type[enum.Enum]]:
    found = [base] if f"{base.__module__}.{base.__qualname__}" == name else []
    return found + [kind for child in base.__subclasses__() for kind in _defined(child, name)]


def imported(module: str, qualified: str, metaclass: type = enum.EnumType) -> Any:
    """Finds a class only in dicts, as `getattr` makes some modules import others."""
    found: object = sys.modules.get(module)
    for name in qualified.split("."):
        if not issubclass(type(found), types.ModuleType | type):
            return None
        found = object.__getattribute__(found, "__dict__").get(name)
    return found if issubclass(type(found), metaclass) else None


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
