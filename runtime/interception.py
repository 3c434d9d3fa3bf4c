"""The points at which `fsio.runtime.eager`, once imported, takes part in a model's calls."""

from collections.abc import Callable
from typing import Any


class Operand:
    """An input that is not turned into an array, because a tape may be following it."""

    __slots__ = ()

    def fed_to(self, port: Any, name: str) -> Any:
        """Does `Port.accept`."""
        raise NotImplementedError


stacker: Callable[[object], object] | None = None
"""Gets an input that is a list, and makes it one `Operand` if it holds any."""

interceptor: Callable[..., list[Any] | None] | None = None
"""Gets the arguments of `Session.call`, and returns its results, or None to leave it be."""
