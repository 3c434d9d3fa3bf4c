"""Arithmetic, comparisons, logic, bits and casts."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import calls
from fsio.runtime.core.budgets import reserve, reserve_broadcast
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import IfRankHolds, Known, Sizes, like, of_all
from fsio.runtime.core.traits import ALL, FIRST
from fsio.runtime.core.values import Opaque
from fsio.runtime.kernels.common import (
    COMPLEX64,
    FLOAT32,
    DType,
    require,
    reserve_objects,
    total_length,
    widened,
    zeros,
)
from fsio.runtime.kernels.lists import added

_WORTH_MASKING = 4096

_UNARY: dict[str, np.ufunc] = {
    "Abs": np.absolute,
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "Ceil": np.ceil,
    "Conj": np.conjugate,
    "Cos": np.cos,
    "Cosh": np.cosh,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Inv": np.reciprocal,
    "Invert": np.invert,
    "IsFinite": np.isfinite,
    "IsInf": np.isinf,
    "IsNan": np.isnan,
    "Log": np.log,
    "Log1p": np.log1p,
    "LogicalNot": np.logical_not,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Rint": np.rint,
    "Sign": np.sign,
    "Sin": np.sin,
    "Sinh": np.sinh,
    "Sqrt": np.sqrt,
    "Square": np.square,
    "Tan": np.tan,
    "Tanh": np.tanh,
}
_BINARY: dict[str, np.ufunc] = {
    "Atan2": np.arctan2,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "NextAfter": np.nextafter,
    "Sub": np.subtract,
}


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def kernel(x: Array) -> Array:
        return function(x)

    return kernel


def _binary(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def kernel(x: Array, y: Array) -> Array:
        reserve_broadcast(x, y)
        return function(x, y)

    return kernel


for _name, _function in _UNARY.items():
    op(_name, ufunc=_function)(_unary(_function))
for _name, _function in _BINARY.items():
    op(_name, ufunc=_function)(_binary(_function))


@op("Add", "AddV2", ufunc=np.add)
def _add(x: Array, y: Array) -> Array:
    reserve_broadcast(x, y)
    if x.dtype.hasobject:
        x, y = np.broadcast_arrays(x, y)
        reserve_objects(x.size, total_length(x) + total_length(y))
    return np.add(x, y)


@op("AddN", sizes=of_all, scratch=16)
def _add_n(*inputs: Any) -> Any:
    return reduce(added, inputs) if isinstance(inputs[0], Opaque) else _add_tensors(*inputs)


@op("AccumulateNV2", ignore=["shape"], sizes=of_all, scratch=16)
@widened
def _add_tensors(*inputs: Array) -> Array:
    require(len({x.shape for x in inputs}) == 1, "all inputs must have the same shape")
    return reduce(np.add, inputs)


@op("SquaredDifference", elementwise=True, replays=ALL)
def _squared_difference(x: Array, y: Array) -> Array:
    reserve_broadcast(x, y)
    difference = calls.run(np.subtract, x, y)
    conjugate = calls.run(np.conjugate, difference) if x.dtype.kind == "c" else difference
    return calls.run(np.multiply, difference, conjugate, out=difference)


@op("Rsqrt", elementwise=True, replays=FIRST)
def _rsqrt(x: Array) -> Array:
    return calls.run(np.reciprocal, calls.run(np.sqrt, x))


@op("Round", elementwise=True)
def _round(x: Array) -> Array:
    return x if x.dtype.kind in "iu" else np.rint(x)


@op("Pow", elementwise=True)
def _power(x: Array, y: Array) -> Array:
    if not y.ndim and y.item() in (2, 3):  # The general routine is far slower on negative bases.
        return x * x if y.item() == 2 else x * x * x
    reserve_broadcast(x, y)
    return np.power(x, y)


def _check_division(x: Array, y: Array) -> None:
    reserve_broadcast(x, y)
    if y.dtype.kind in "iu" and x.size:
        require(y.all(), "integer division by zero")


@op("Div", "RealDiv", ufunc=np.divide)
def divide(x: Array, y: Array) -> Array:
    """Divides as C does: a quotient of integers is rounded towards zero."""
    _check_division(x, y)
    return (x - np.fmod(x, y)) // y if x.dtype.kind in "iu" else np.divide(x, y)


@op("TruncateDiv", elementwise=True)
def _truncate_divide(x: Array, y: Array) -> Array:
    return divide(x, y) if x.dtype.kind in "iu" else np.trunc(divide(x, y))


@op("FloorDiv", elementwise=True)
def _floor_divide(x: Array, y: Array) -> Array:
    """Floors the rounded quotient of floats, so that 1 // 0.1 is 10 where numpy has 9."""
    _check_division(x, y)
    return x // y if x.dtype.kind in "iu" else np.floor(x / y)


@op("FloorMod", elementwise=True)
def _floor_mod(x: Array, y: Array) -> Array:
    _check_division(x, y)
    return np.mod(x, y)


@op("Mod", "TruncateMod", elementwise=True)
def _truncate_mod(x: Array, y: Array) -> Array:
    _check_division(x, y)
    return np.fmod(x, y)


def _zero_where(condition: Array, x: Array) -> Array:
    return np.where(condition, x.dtype.type(0), x)


op("DivNoNan", elementwise=True)(_binary(lambda x, y: _zero_where(y == 0, x / y)))
op("MulNoNan", elementwise=True)(_binary(lambda x, y: _zero_where(y == 0, x * y)))
op("Xdivy", elementwise=True)(_binary(lambda x, y: _zero_where(x == 0, x / y)))
op("Xlogy", elementwise=True)(_binary(lambda x, y: _zero_where(x == 0, x * np.log(y))))
op("Xlog1py", elementwise=True)(_binary(lambda x, y: _zero_where(x == 0, x * np.log1p(y))))


def _shift_count(y: Array) -> Array:
    return np.clip(y, 0, 8 * y.itemsize - 1)


op("LeftShift", elementwise=True)(_binary(lambda x, y: x << _shift_count(y)))
op("RightShift", elementwise=True)(_binary(lambda x, y: x >> _shift_count(y)))


@op("PopulationCount", elementwise=True)
def _population_count(x: Array) -> Array:
    return np.bitwise_count(x.view(f"u{x.itemsize}"))


def _broadcastable(x: Array, y: Array) -> bool:
    return all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False))


def _compared(x: Known, y: Known, *, incompatible_shape_error: bool, **_: object) -> Sizes:
    """Shapes that do not broadcast may be allowed, and then give a scalar."""
    is_sure = incompatible_shape_error or not x.shape or not y.shape
    return of_all(x, y) if is_sure else IfRankHolds(of_all(x, y))


@op("Equal", sizes=_compared, scratch=0)
def _equal(x: Array, y: Array, *, incompatible_shape_error: bool = True) -> Array:
    if not incompatible_shape_error and not _broadcastable(x, y):
        return np.array(False)
    reserve_broadcast(x, y)
    return np.equal(x, y)


@op("NotEqual", sizes=_compared, scratch=0)
def _not_equal(x: Array, y: Array, *, incompatible_shape_error: bool = True) -> Array:
    return ~_equal(x, y, incompatible_shape_error=incompatible_shape_error)


@op("ApproximateEqual", sizes=like(0))
def _approximately_equal(x: Array, y: Array, *, tolerance: float = 1e-5) -> Array:
    require(x.shape == y.shape, "both inputs must have the same shape")
    return np.abs(x - y) <= tolerance


@op("SelectV2", elementwise=True, scratch=0)
def _select(condition: Array, x: Array, y: Array) -> Array:
    shape = np.broadcast(condition, x, y).shape
    reserve(shape, x.dtype)
    if condition.size < _WORTH_MASKING or x.dtype.kind not in "fiu":
        return np.where(condition, x, y)
    # np.where branches on each element, which is ten times slower on an irregular mask.
    bits = np.dtype(f"u{x.itemsize}")
    result = np.bitwise_xor(x.view(bits), y.view(bits), out=np.empty(shape, bits))
    result *= condition
    result ^= y.view(bits)
    return result.view(x.dtype)


@op("Select", sizes=like(1), scratch=0)
def _select_rows(condition: Array, x: Array, y: Array) -> Array:
    """A vector of conditions picks whole rows."""
    require(x.shape == y.shape, "both branches must have the same shape")
    require(condition.shape in ((), x.shape[:1], x.shape), "the condition has the wrong shape")
    return np.where(condition.reshape(condition.shape + (1,) * (x.ndim - condition.ndim)), x, y)


@op("ClipByValue", sizes=like(0), scratch=8)
def _clip(x: Array, low: Array, high: Array) -> Array:
    require({low.shape, high.shape} <= {(), x.shape}, "bounds must be scalars or match the input")
    return np.maximum(np.minimum(x, high), low)


@op("Cast", ignore=["SrcT"], elementwise=True, replays=FIRST)
def _cast(x: Array, *, DstT: DType, Truncate: Literal[False] = False) -> Array:
    if x.dtype == DstT:
        return x
    require(not (x.dtype.hasobject or DstT.hasobject), "strings cannot be cast")
    reserve(x.shape, DstT)
    return (x.real if x.dtype.kind == "c" and DstT.kind not in "cb" else x).astype(DstT)


@op("Bitcast", sized_by_data=False, scratch=16)
def _bitcast(x: Array, *, type: DType) -> Array:
    """A narrower type adds a last axis, and a wider one consumes it."""
    if x.itemsize > type.itemsize:
        return np.ascontiguousarray(x[..., None]).view(type)
    if x.itemsize < type.itemsize:
        return np.ascontiguousarray(x).view(type).squeeze(-1)
    return x.view(type)


@op("Complex", elementwise=True)
def _complex(real: Array, imaginary: Array, *, Tout: DType = COMPLEX64) -> Array:
    result = zeros(np.broadcast_shapes(real.shape, imaginary.shape), Tout)
    result.real, result.imag = real, imaginary
    return result


def _real_valued(function: Callable[[Array], Array]) -> Callable[..., Array]:
    def kernel(x: Array, *, Tout: DType = FLOAT32) -> Array:
        return function(x).astype(Tout, copy=False)

    return kernel


op("Real", elementwise=True)(_real_valued(np.real))
op("Imag", elementwise=True)(_real_valued(np.imag))
op("Angle", elementwise=True)(_real_valued(np.angle))
op("ComplexAbs", elementwise=True)(_real_valued(np.absolute))
