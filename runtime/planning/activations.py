"""Recognises GELU and swish, which graphs spell out in several ops, and computes each as one.

Both are `x` times a gate that runs from 0 to 1, and both gates are quickest to get from `exp`.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import calls
from fsio.runtime.core.traits import FIRST, Traits
from fsio.runtime.kernels.common import widened
from fsio.runtime.kernels.special import LOG_ODDS, of_odd_polynomial
from fsio.runtime.planning.steps import Block, Slot, Step

# Each of these is `offset + weight * tanh(x * P(x * x) / 2)`, given with the coefficients of P.
_AS_TANH = {
    "Erf": (0.0, 1.0, LOG_ODDS),
    "Erfc": (1.0, -1.0, LOG_ODDS),
    "Sigmoid": (0.5, 0.5, (1.0,)),
}
_TRAITS = Traits.of(elementwise=True, replays=FIRST)


class _Scaled(NamedTuple):
    slot: Slot
    factor: float


def fuse(block: Block, sole_reader: dict[Slot, Step]) -> None:
    """Rewrites the last step of each activation. The steps before it are left to be pruned."""
    producers = {step.outputs[0]: step for step in block.steps if len(step.outputs) == 1}
    for step in block.steps:
        if step.op in _AS_TANH and step.built_in and len(step.inputs) == 1:
            _follow(step, producers, sole_reader)


def _scalar_operand(step: Step) -> tuple[Slot, float] | None:
    """For a binary step with a constant float32 scalar, returns its other input and the scalar."""
    if step.built_in and len(step.inputs) == 2:
        for other, slot in (step.inputs, step.inputs[::-1]):
            value = slot.constant
            is_scalar = isinstance(value, np.ndarray) and not value.ndim
            if is_scalar and value.dtype == np.float32 and 1e-3 < abs(value) < 1e3:
                return other, float(value)
    return None


def _origin(slot: Slot, producers: dict[Slot, Step]) -> _Scaled:
    """Returns the slot of which this one is a constant multiple."""
    factor = 1.0
    for _ in range(3):
        step = producers.get(slot)
        operand = step and _scalar_operand(step)
        if step and step.op == "Neg" and step.built_in and step.inputs:
            slot, factor = step.inputs[0], -factor
        elif step and operand and step.op == "Mul":
            slot, factor = operand[0], factor * operand[1]
        elif step and operand and step.op == "RealDiv" and operand[0] is step.inputs[0]:
            slot, factor = operand[0], factor / operand[1]
    return _Scaled(slot, factor)


def _follow(start: Step, producers: dict[Slot, Step], sole_reader: dict[Slot, Step]) -> None:
    offset, weight, coefficients = _AS_TANH[start.op]
    x, slope = _origin(start.inputs[0], producers)
    if slope < 0:
        slope, weight = -slope, -weight
    output = start.outputs[0]
    while (step := sole_reader.get(output)) and (operand := _scalar_operand(step)):
        if step.op == "Mul":
            offset, weight = offset * operand[1], weight * operand[1]
        elif step.op in ("Add", "AddV2"):
            offset += operand[1]
        else:
            return
        output = step.outputs[0]
    if step and step.op == "Mul" and step.built_in and len(step.inputs) == 2 and offset == weight:
        source, factor = _origin(step.inputs[step.inputs[0] is output], producers)
        # The polynomial is only as good as float32, which a scalar of that type shows `x` to be.
        if source is x and (start.op == "Sigmoid" or abs(slope) != 1):
            powers = range(2 * len(coefficients) - 1, 0, -2)
            scaled = tuple(-c * slope**power for c, power in zip(coefficients, powers, strict=True))
            step.op, step.inputs = "FusedSwish" if start.op == "Sigmoid" else "FusedGelu", [x]
            step.traits = _TRAITS
            step.kernel = partial(_gated, coefficients=scaled, weight=2 * weight * factor)


@widened
def _gated(x: Array, coefficients: tuple[float, ...], weight: float) -> Array:
    """Returns weight * x / (1 + exp(x * P(x * x)))."""

    def finish(piece: Array, y: Array) -> None:
        calls.run(np.exp, y, out=y)
        calls.run(np.add, y, np.ones((), x.dtype), out=y)
        calls.run(np.divide, piece, y, out=y)
        if weight != 1:
            calls.run(np.multiply, y, np.array(weight, x.dtype), out=y)

    return of_odd_polynomial(x, coefficients, finish)
