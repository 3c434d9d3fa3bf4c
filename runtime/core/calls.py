"""Array operations that can be recorded, and later repeated on new data in the same buffers.

Outside a recording each one simply does its work. A kernel that touches the elements of its inputs
only through this module, and otherwise takes views, is replayed as the bare numpy calls that it
made. It says so with the trait `replays`.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape


class Listener(Protocol):
    """Whoever is recording."""

    def allocated(self, array: Array) -> None:
        """Learns of a new buffer."""

    def called(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], out: Array, is_new: bool
    ) -> None:
        """Learns that `function(*arguments, out=out)` gives what `out` now holds."""

    def side_by_side(self, jobs: Sequence[Callable[[], object]]) -> None:
        """Does jobs in turn that may be repeated all at once."""


class AlongRows(partial[Any]):
    """A function for `run` that broadcasts over all axes but the last, which its result keeps."""


listener: ContextVar[Listener | None] = ContextVar("fsio recording", default=None)


def empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Returns a new buffer for `run` and `copy` to fill."""
    array = np.empty(shape, dtype)
    if recording := listener.get():
        recording.allocated(array)
    return array


def run(function: Callable[..., Any], *arguments: Any, out: Array | None = None) -> Array:
    """Returns `function(*arguments, out=out)`, as for a ufunc. Bind options with `partial`."""
    result: Array = np.asarray(function(*arguments, out=out))
    if recording := listener.get():
        recording.called(function, arguments, result if out is None else out, out is None)
    return result


def assign(source: Any, out: Array) -> Array:
    """Copies as a function that `run` accepts."""
    out[...] = source
    return out


def copy(source: Array, out: Array | None = None) -> Array:
    """Copies into `out`, or else into a new C-contiguous array."""
    return run(assign, source, out=empty(source.shape, source.dtype) if out is None else out)


def contiguous(x: Array) -> Array:
    """Returns `x` in C order, copying it only if it is not."""
    return x if x.flags.c_contiguous else copy(x)


def reshape(x: Array, shape: Shape) -> Array:
    """Returns `x.reshape(shape)`, which for some layouts is a copy."""
    result = x.reshape(shape)
    if listener.get() and not np.may_share_memory(result, x):
        return copy(x).reshape(shape)
    return result
