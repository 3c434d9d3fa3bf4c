"""Arithmetic, activations and choices, element by element."""

import math
from collections.abc import Callable
from functools import partial

from fsio.errors import InvalidArgumentError
from fsio.runtime.eager.gradients.common import Gradients, each, each_broadcast, where
from fsio.runtime.eager.rules import Operation, missing_rule, rule
from fsio.runtime.eager.tensor import Tensor, ops

_Unary = Callable[[Tensor, Tensor, Tensor], Tensor]
_Partial = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_SELU_SCALE = 1.0507009873554805
_SELU_FLOOR = -1.7580993408473768

# From the gradient g, the input x and the output y.
_UNARY: dict[str, _Unary] = {
    "Abs": lambda g, x, y: g * ops.Sign(x),
    "Acos": lambda g, x, y: -g * ops.Rsqrt(1 - x * x),
    "Acosh": lambda g, x, y: g / ops.Sinh(y),
    "Asin": lambda g, x, y: g * ops.Rsqrt(1 - x * x),
    "Asinh": lambda g, x, y: g / ops.Cosh(y),
    "Atan": lambda g, x, y: g / (1 + x * x),
    "Atanh": lambda g, x, y: g / (1 - x * x),
    "CheckNumerics": lambda g, x, y: ops.CheckNumerics(g, message="the gradient"),
    "Cos": lambda g, x, y: -g * ops.Sin(x),
    "Cosh": lambda g, x, y: g * ops.Sinh(x),
    "Elu": lambda g, x, y: g * ops.SelectV2(y < 0, y + 1, 1),
    "EnsureShape": lambda g, x, y: g,
    "Erf": lambda g, x, y: g * _ERF_SLOPE * ops.Exp(-x * x),
    "Erfc": lambda g, x, y: g * -_ERF_SLOPE * ops.Exp(-x * x),
    "Exp": lambda g, x, y: g * y,
    "Expm1": lambda g, x, y: g * ops.Exp(x),
    "Inv": lambda g, x, y: -g * y * y,
    "Lgamma": lambda g, x, y: g * ops.Digamma(x),
    "Log": lambda g, x, y: g / x,
    "Log1p": lambda g, x, y: g / (1 + x),
    "Neg": lambda g, x, y: -g,
    "Reciprocal": lambda g, x, y: -g * y * y,
    "Relu": lambda g, x, y: ops.ReluGrad(g, y),
    "Relu6": lambda g, x, y: ops.Relu6Grad(g, y),
    "Rsqrt": lambda g, x, y: -0.5 * g * y * y * y,
    "Selu": lambda g, x, y: g * ops.SelectV2(y < 0, y - _SELU_FLOOR, _SELU_SCALE),
    "Sigmoid": lambda g, x, y: ops.SigmoidGrad(y, g),
    "Sign": lambda g, x, y: ops.ZerosLike(x),
    "Sin": lambda g, x, y: g * ops.Cos(x),
    "Sinh": lambda g, x, y: g * ops.Cosh(x),
    "Snapshot": lambda g, x, y: g,
    "Softplus": lambda g, x, y: g * ops.Sigmoid(x),
    "Softsign": lambda g, x, y: g / ops.Square(1 + abs(x)),
    "Sqrt": lambda g, x, y: 0.5 * g / y,
    "Square": lambda g, x, y: g * (2 * x),
    "Tan": lambda g, x, y: g * (1 + y * y),
    "Tanh": lambda g, x, y: ops.TanhGrad(y, g),
}


def _is_nonzero(x: Tensor) -> Tensor:
    return ops.Cast(x != 0, DstT=x.dtype)


def _log_or_zero(x: Tensor) -> Tensor:
    return ops.Log(ops.SelectV2(x > 0, x, 1))


_SUM: tuple[_Partial, _Partial] = (lambda g, a, b, y: g, lambda g, a, b, y: g)
_QUOTIENT: tuple[_Partial, _Partial] = (lambda g, a, b, y: g / b, lambda g, a, b, y: -g * y / b)

# For each of the inputs a and b, from the gradient g and the output y.
_BINARY: dict[str, tuple[_Partial, _Partial]] = {
    "Add": _SUM,
    "AddV2": _SUM,
    "Atan2": (
        lambda g, a, b, y: g * b / (a * a + b * b),
        lambda g, a, b, y: -g * a / (a * a + b * b),
    ),
    "Div": _QUOTIENT,
    "DivNoNan": (lambda g, a, b, y: ops.DivNoNan(g, b), lambda g, a, b, y: -g * ops.DivNoNan(y, b)),
    "FloorMod": (lambda g, a, b, y: g, lambda g, a, b, y: -g * (a // b)),
    "Maximum": (lambda g, a, b, y: where(a >= b, g), lambda g, a, b, y: where(~(a >= b), g)),
    "Minimum": (lambda g, a, b, y: where(a <= b, g), lambda g, a, b, y: where(~(a <= b), g)),
    "Mul": (lambda g, a, b, y: g * b, lambda g, a, b, y: g * a),
    "MulNoNan": (lambda g, a, b, y: ops.MulNoNan(g, b), lambda g, a, b, y: ops.MulNoNan(a, g)),
    "Pow": (lambda g, a, b, y: g * b * a ** (b - 1), lambda g, a, b, y: g * y * _log_or_zero(a)),
    "RealDiv": _QUOTIENT,
    "Relu6Grad": (lambda g, a, b, y: ops.Relu6Grad(g, b), lambda g, a, b, y: ops.ZerosLike(b)),
    "ReluGrad": (lambda g, a, b, y: ops.ReluGrad(g, b), lambda g, a, b, y: ops.ZerosLike(b)),
    "SigmoidGrad": (
        lambda g, a, b, y: g * b * (1 - 2 * a),
        lambda g, a, b, y: ops.SigmoidGrad(a, g),
    ),
    "SquaredDifference": (lambda g, a, b, y: 2 * g * (a - b), lambda g, a, b, y: 2 * g * (b - a)),
    "Sub": (lambda g, a, b, y: g, lambda g, a, b, y: -g),
    "TanhGrad": (lambda g, a, b, y: -2 * g * b * a, lambda g, a, b, y: ops.TanhGrad(a, g)),
    "Xdivy": (
        lambda g, a, b, y: g * ops.Xdivy(_is_nonzero(a), b),
        lambda g, a, b, y: g * ops.Xdivy(-a, b * b),
    ),
    "Xlog1py": (
        lambda g, a, b, y: g * ops.Xlog1py(_is_nonzero(a), b),
        lambda g, a, b, y: g * ops.Xdivy(a, b + 1),
    ),
    "Xlogy": (
        lambda g, a, b, y: g * ops.Xlogy(_is_nonzero(a), b),
        lambda g, a, b, y: g * ops.Xdivy(a, b),
    ),
}


def _unary(formula: _Unary, op: Operation, g: Tensor) -> Tensor:
    return formula(g, op.inputs[0], op.outputs[0])


def _binary(formulas: tuple[_Partial, _Partial], op: Operation, g: Tensor) -> Gradients:
    return each_broadcast(op, *(partial(f, g, *op.inputs, *op.outputs) for f in formulas))


for _name, _formula in _UNARY.items():
    rule(_name)(partial(_unary, _formula))
for _name, _formulas in _BINARY.items():
    rule(_name)(partial(_binary, _formulas))


@rule("AddN")
def _add_n(op: Operation, g: Tensor) -> Gradients:
    return [g] * len(op.inputs)


@rule("LeakyRelu")
def _leaky_relu(op: Operation, g: Tensor) -> Tensor:
    return ops.SelectV2(op.inputs[0] > 0, g, g * op.attributes["alpha"])


@rule("Cast")
def _cast(op: Operation, g: Tensor) -> Tensor:
    if "c" in (g.dtype.kind, op.inputs[0].dtype.kind):
        raise missing_rule("Cast on complex numbers")
    return ops.Cast(g, DstT=op.inputs[0].dtype)


@rule("Select")
def _select_rows(op: Operation, g: Tensor) -> Gradients:
    choose, zeros = partial(ops.Select, op.inputs[0]), ops.ZerosLike(g)
    return each(op, None, lambda: choose(g, zeros), lambda: choose(zeros, g))


@rule("SelectV2")
def _select(op: Operation, g: Tensor) -> Gradients:
    condition = op.inputs[0]
    return each_broadcast(op, None, lambda: where(condition, g), lambda: where(~condition, g))


@rule("ClipByValue")
def _clip(op: Operation, g: Tensor) -> Gradients:
    x, low, high = op.inputs
    below, above = x < low, x > high
    return each_broadcast(
        op, lambda: where(~(below | above), g), lambda: where(below, g), lambda: where(above, g)
    )


@rule("PreventGradient")
def _prevented(op: Operation, g: Tensor) -> Tensor:
    raise InvalidArgumentError("the gradient passes through a PreventGradient op, which forbids it")
