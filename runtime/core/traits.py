"""What planning, replay, batching, tracing and budgets may assume of an op."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets
from fsio.runtime.core.sizes import Rule, of_all

NONE, FIRST, SECOND, THIRD, ALL = slice(0), slice(1), slice(1, 2), slice(2, 3), slice(None)
ALL_BUT_LAST, ALL_BUT_FIRST = slice(-1), slice(1, None)

RowRule = Callable[[Sequence[Array | None], Mapping[str, Any]], bool]
"""Takes the constant inputs, with None for each batch of images, and the attributes."""

_PIECE = 1 << 15
_SCRATCH_AT_ONCE = 128 << 20


class Traits(NamedTuple):
    """An op declares these beside its kernel. Each default assumes the worst."""

    elementwise: bool = False
    """Each element of its one result comes from the same element of the broadcast inputs."""
    sized_by_data: bool = True
    """Its results' shapes depend on more than shapes and the integer or scalar inputs."""
    sizes: Rule | None = None
    """Which sizes are fixed when only some of the inputs' are."""
    moves: slice = NONE
    """The inputs whose elements it only rearranges."""
    measures: bool = False
    """It looks at nothing but its inputs' shapes."""
    rowwise: RowRule | None = None
    """Whether it makes each image of a batch from the same image of its inputs."""
    convolves: bool = False
    """It is worth cutting a batch for, with the row-wise ops after it."""
    multiplies: bool = False
    """It is a matrix product."""
    replays: slice = NONE
    """The inputs that it touches only through views and `calls`."""
    ufunc: np.ufunc | None = None
    """What the kernel comes to, once it has checked its inputs. For `np.divide`, on floats."""
    on_strings: bool = False
    """It takes or gives strings, though no attribute may say so."""
    container: bool = False
    """It works on a list that belongs to one run, and only keeps or rearranges elements."""
    only_checks: bool = False
    """Its one effect is to fail, so it may be repeated."""
    reads_variable: bool = False
    """It reads the variable in its first input, and has no other effect."""
    cost: Callable[..., float] | None = None
    """Gives, from the inputs, the multiply-adds that take as long, if it cannot be interrupted."""
    scratch: int = 64
    """The bytes of temporaries for each element of its largest input, beyond those it reserves."""

    @staticmethod
    def of(**declared: Any) -> "Traits":
        """Returns the declared traits, with those that they imply."""
        implied: dict[str, Any] = {}
        if declared.get("elementwise") or "ufunc" in declared:
            implied |= {"elementwise": True, "sizes": of_all, "rowwise": _no_rows_in_constants}
        if implied or declared.keys() & {"sizes", "container"}:
            implied["sized_by_data"] = False
        if declared.keys() & {
            "ufunc",
            "moves",
            "measures",
            "replays",
            "container",
            "reads_variable",
        }:
            implied["scratch"] = 0
        return Traits(**implied | declared)


def _no_rows_in_constants(inputs: Sequence[Array | None], _: Mapping[str, Any]) -> bool:
    return all(x is None or x.ndim < 4 or x.shape[:-3] == (1,) for x in inputs)


def only_first(inputs: Sequence[Array | None], _: Mapping[str, Any]) -> bool:
    """The `RowRule` of an op that takes images and then constants."""
    return inputs[0] is None and all(x is not None for x in inputs[1:])


def budgeted(kernel: Callable[..., Any], traits: Traits, /, *inputs: Any, **attributes: Any) -> Any:
    """Calls a kernel if the run has the time and the room, in pieces if that spares the room."""
    largest, product = 0, 1
    for x in inputs:
        if type(x) is np.ndarray:
            size = x.size
            largest, product = size if size > largest else largest, product * size
    if traits.cost:
        budgets.reserve_work(traits.cost(*inputs, **attributes))
    if product > _PIECE and traits.elementwise:
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        if math.prod(shape) * traits.scratch > min(_SCRATCH_AT_ONCE, budgets.current().headroom):
            return _in_pieces(kernel, shape, inputs, attributes)
    elif largest > _PIECE:
        budgets.reserve_scratch(largest * traits.scratch)
    return kernel(*inputs, **attributes)


def unbudgeted(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a bound kernel without `budgeted`, for repeating a call on small tensors."""
    if isinstance(kernel, partial) and kernel.func is budgeted:
        return partial(kernel.args[0], **kernel.keywords)
    return kernel


def _in_pieces(
    kernel: Callable[..., Array],
    shape: tuple[int, ...],
    inputs: Sequence[Array],
    attributes: Mapping[str, Any],
) -> Array | None:
    spread, result = [np.broadcast_to(x, shape) if x.ndim else x for x in inputs], None
    for chunk in budgets.chunks(shape, _PIECE):
        piece = kernel(*(x[chunk] if x.ndim else x for x in spread), **attributes)
        if result is None:
            budgets.reserve(shape, piece.dtype)
            result = np.empty(shape, piece.dtype)
        result[chunk] = piece
    return result
