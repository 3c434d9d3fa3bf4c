"""What flows along a graph's edges: arrays, and the opaque values that stand for state."""

import threading
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import FailedPreconditionError


class Opaque:
    """A resource or a variant. It travels as itself, not inside an array."""

    nbytes: int = 0


class Resource(Opaque):
    """State that ops share and change, such as a variable or a lookup table."""


Value: TypeAlias = Array | Opaque


class VariableCell(Resource):
    """A resource or reference variable.

    Its array is never changed in place, so a value once read stays as it was. An update assigns a
    new array, and holds `lock` from its read to its assignment.
    """

    trainable = True
    """Whether a gradient tape watches it without being asked."""
    key: str | None = None
    """Its name in the checkpoint that it was restored from."""
    whole: "Stored | None" = None
    """The tensor that it is a part of, if that is partitioned."""

    def __init__(
        self,
        name: str = "",
        value: Array | None = None,
        dtype: np.dtype[Any] | None = None,
        shape: Shape | None = None,
    ) -> None:
        self.name = name
        self.value = value
        self.dtype = dtype
        self.shape = shape
        """As the graph declares them, where it does."""
        self.lock = threading.RLock()

    def read(self) -> Array:
        """Returns the current value."""
        value = self.value
        if value is None:
            raise FailedPreconditionError(
                f"variable {self.name!r} has no value: restore it or run its initializer"
            )
        return value

    def assign(self, value: Array) -> None:
        """Takes `value`, which nobody may change afterwards, as the current value."""
        self.value = np.asarray(value)
        self.nbytes = self.value.nbytes


class Stored(NamedTuple):
    """One tensor of a checkpoint, and the variables that hold it: several, if it is partitioned."""

    shape: Shape
    parts: dict[VariableCell, tuple[slice, ...]]

    def read(self) -> Array:
        """Returns the tensor's present value."""
        first = next(iter(self.parts)).read()
        if len(self.parts) == 1:
            return first
        whole = np.zeros(self.shape, first.dtype)
        for cell, subscript in self.parts.items():
            whole[subscript] = cell.read()
        return whole


def fits(actual: Shape, pattern: Shape | None) -> bool:
    """Returns whether a shape is one of those that a partly known shape allows."""
    if pattern is None:
        return True
    return len(actual) == len(pattern) and all(
        wanted in (size, -1) for size, wanted in zip(actual, pattern, strict=True)
    )


def as_value(result: Any) -> Value:
    """Returns a kernel's result as a value: numpy hands back scalars where 0-d arrays are meant."""
    if isinstance(result, np.ndarray | Opaque):
        return result
    return np.asarray(result, dtype=object if isinstance(result, bytes) else None)


def owner(array: Array) -> Array:
    """Returns the array whose memory `array` is a view of, or `array` itself."""
    base: Any = array.base
    while base is not None:
        if isinstance(base, np.ndarray):
            array = base
        base = getattr(base, "base", None)
    return array
