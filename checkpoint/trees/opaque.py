"""What stands for a pickled object that fsio does not know."""

from dataclasses import dataclass, field
from typing import Any

OPAQUE = "Opaque "
"""In a stored tree, the kind of an `Opaque` is this and its name. Its keys are its fields."""


@dataclass(slots=True, eq=False)
class Opaque:
    """What a pickle says of an object. Nothing that it names has been imported or called."""

    name: str
    """The class or function, with its module."""
    args: tuple[Any, ...] | None = None
    """What it would be called with, and any keywords last. None for the class itself."""
    state: Any = None
    """What the result would be given, which is most often a dict of its attributes."""
    items: list[Any] | dict[Any, Any] | None = None
    """What would be put into it, if it is a kind of list or dict."""

    def fields(self) -> dict[str, Any]:
        """Returns those of `args`, `state` and `items` that it has."""
        every = {"args": self.args, "state": self.state, "items": self.items}
        return {name: value for name, value in every.items() if value is not None}


@dataclass(slots=True, eq=False)
class StandIn(Opaque):
    """A leaf that this process cannot make, such as a `torch.dtype` where torch is not imported.

    Saving it stores that leaf again.
    """

    stored: tuple[str, Any] = field(kw_only=True, repr=False)
    """The leaf's kind, and its text or its array."""
