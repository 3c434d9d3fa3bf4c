"""What several families of rules need.

Rules are written in ops, so that they can be differentiated and traced in turn. They take sizes
from `shape_of`, since a traced tensor's own may be unknown. Ranks are always known.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fsio.runtime.core.values import VariableCell
from fsio.runtime.eager.rules import Operation, rule
from fsio.runtime.eager.symbols import Symbol
from fsio.runtime.eager.tape import GradientTape
from fsio.runtime.eager.tensor import Tensor, ops, wrap

Gradients: TypeAlias = Sequence[Any]
"""One for each input, or None."""


def indices(values: int | Sequence[int]) -> Tensor:
    """Returns sizes or axes as an int32 tensor, more quickly than an op would convert them."""
    return wrap(np.array(values, np.int32))


def shape_of(x: Tensor | VariableCell) -> Tensor:
    """Returns a shape as an int32 vector."""
    if isinstance(x, Symbol):
        return ops.Shape(x)
    return indices(x.read().shape if isinstance(x, VariableCell) else x.shape)


def axes_of(axes: Tensor, rank: int) -> list[int]:
    """Returns constant axes, counted from the front."""
    return [axis % rank for axis in axes.array.ravel().tolist()]


def as_int32(x: Tensor) -> Tensor:
    """Returns sizes or indices in the type that shapes have."""
    return x if x.dtype == np.int32 else ops.Cast(x, DstT=np.int32)


def where(condition: Tensor, x: Tensor) -> Tensor:
    """Returns `x` where the condition holds, and zero elsewhere."""
    return ops.SelectV2(condition, x, 0)


def reshaped_as(x: Tensor, like: Tensor) -> Tensor:
    """Returns `x` in the shape of `like`."""
    return ops.Reshape(x, shape_of(like))


def unbroadcast(gradient: Tensor, x: Tensor) -> Tensor:
    """Sums a gradient over the axes along which `x` was broadcast."""
    if isinstance(gradient, Symbol) or isinstance(x, Symbol):
        axes = ops.BroadcastGradientArgs(shape_of(x), shape_of(gradient))[0]
        return reshaped_as(ops.Sum(gradient, axes, keep_dims=True), x)
    if gradient.shape == x.shape:
        return gradient
    added = gradient.ndim - x.ndim
    stretched = [added + axis for axis, size in enumerate(x.shape) if size == 1]
    total = ops.Sum(gradient, indices([*range(added), *stretched]))
    return reshaped_as(total, x) if stretched else total


def each(op: Operation, *formulas: Callable[[], Tensor] | None) -> Gradients:
    """Evaluates the formula of each input whose gradient is wanted."""
    pairs = zip(formulas, op.needs, strict=False)
    return [formula() if formula and is_wanted else None for formula, is_wanted in pairs]


def each_broadcast(op: Operation, *formulas: Callable[[], Tensor] | None) -> Gradients:
    """Does `each`, for an op that broadcasts its inputs."""
    rows = zip(formulas, op.needs, op.inputs, strict=False)
    return [
        unbroadcast(formula(), x) if formula and wanted else None for formula, wanted, x in rows
    ]


def fused(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Returns a decorator that differentiates ops by way of the same computation in simpler ones.

    The function takes the attributes and the inputs. It returns a list of the first outputs, with
    None for any that has no gradient.
    """

    def register(unfused: Callable[..., Sequence[Tensor | None]]) -> Callable[..., Any]:
        @rule(*names)
        def gradient(op: Operation, *incoming: Tensor) -> Gradients:
            inputs = [ops.Identity(x) for x in op.inputs]  # The same tensor may come twice.
            with GradientTape() as tape:
                tape.watch([x for x, is_wanted in zip(inputs, op.needs, strict=True) if is_wanted])
                outputs = unfused(op.attributes, *inputs)
            pairs = [(y, g) for y, g in zip(outputs, incoming, strict=False) if y is not None]
            found: Gradients = tape.gradient([y for y, _ in pairs], inputs, [g for _, g in pairs])
            return found

        return unfused

    return register
