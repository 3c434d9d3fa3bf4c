"""What a model's call must know of eager tensors and of those who watch them."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from fsio.checkpoint.schema.dtypes import Array


class Operand:
    """An input that is not turned into an array, because a tape may be following it."""

    __slots__ = ()

    @property
    def dtype(self) -> np.dtype[Any]:
        """A numpy type. Strings are `object`."""
        raise NotImplementedError

    def fed_to(self, port: Any, name: str) -> Any:
        """Does `Port.accept`."""
        raise NotImplementedError

    @staticmethod
    def stacked(items: Sequence[Any]) -> "Operand":
        """Returns one operand for nested lists that hold some."""
        raise NotImplementedError

    @staticmethod
    def holding(array: Array) -> Any:
        """Returns a result in the form that the caller of operands expects."""
        raise NotImplementedError


def first_operand(items: Sequence[Any]) -> Operand | None:
    """Looks through nested lists, quickly where they hold only numbers."""
    if any(issubclass(kind, (Operand, list, tuple)) for kind in set(map(type, items))):
        for item in items:
            found = first_operand(item) if isinstance(item, list | tuple) else item
            if isinstance(found, Operand):
                return found
    return None


class Watcher(Protocol):
    """A tape, an accumulator or a trace, which must see a model's ops one by one."""

    def call(self, session: Any, request: Any, inputs: Sequence[Any]) -> list[Any]:
        """Does `Session.call`."""


watchers: ContextVar[tuple[Watcher, ...]] = ContextVar("fsio watchers", default=())
"""Those of this thread, the outermost first."""
