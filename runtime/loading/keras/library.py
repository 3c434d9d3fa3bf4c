"""Completes the table of functions with those that only op layers and users' functions call.

Where TensorFlow's function means something else than numpy's of that name, it is `tf.name`.
"""

from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np

from fsio.runtime.loading.keras import functions as f
from fsio.runtime.loading.keras.shapes import axes_of
from fsio.runtime.loading.keras.symbols import BOOL, FUNCTIONS, INT32, Symbol, dtype_named, is_float

_UNARY = """
    absolute:Abs abs:Abs negative:Neg sign:Sign square:Square floor:Floor ceil:Ceil rint:Round
    tf.round:Round fabs:Abs isnan:IsNan isinf:IsInf isfinite:IsFinite stop_gradient:StopGradient
"""
_OF_FLOATS = """
    exp:Exp expm1:Expm1 log:Log log1p:Log1p sqrt:Sqrt rsqrt:Rsqrt reciprocal:Reciprocal erf:Erf
    erfc:Erfc sin:Sin cos:Cos tan:Tan sinh:Sinh cosh:Cosh arcsin:Asin arccos:Acos arctan:Atan
    arcsinh:Asinh arccosh:Acosh arctanh:Atanh
"""
_BINARY = """
    add:AddV2 subtract:Sub multiply:Mul divide:RealDiv true_divide:RealDiv divide_no_nan:DivNoNan
    floor_divide:FloorDiv mod:FloorMod remainder:FloorMod power:Pow maximum:Maximum minimum:Minimum
    arctan2:Atan2 squared_difference:SquaredDifference equal:Equal not_equal:NotEqual less:Less
    less_equal:LessEqual greater:Greater greater_equal:GreaterEqual logical_and:LogicalAnd
    logical_or:LogicalOr
"""
_REDUCTIONS = "sum:Sum mean:Mean max:Max amax:Max min:Min amin:Min prod:Prod all:All any:Any"


def _unary(op: str, needs_floats: bool, x: Symbol) -> Symbol:
    return (f.floating(x) if needs_floats else x).op(op)


def _bitwise(op: str, x: Any, y: Any) -> Symbol:
    if f.alike([x, y])[0].dtype != BOOL:
        raise NotImplementedError("a bitwise function of integers")
    return f.binary(op, x, y)


def _pairs(table: str) -> list[list[str]]:
    return [pair.split(":") for pair in table.split()]


def _diagonal(k: int) -> int:
    if k < 0:
        raise NotImplementedError("a triangle without its diagonal")
    return k


def _place(op: str, x: Symbol, axis: int | None, keepdims: bool) -> Symbol:
    place = (f.reshape(x, [-1]) if axis is None else x).op(op, axis or 0, output_type=INT32)
    return f.expand_dims(place, axes_of(axis, x.ndim)) if keepdims else place


@f.function()
def _normalize(x: Symbol, axis: Any = -1, order: int = 2, epsilon: float | None = None) -> Any:
    return x / f.binary("Maximum", _norm(x, order, axis, True), epsilon or 1e-7)


@f.function()
def _norm(x: Symbol, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Symbol:
    if ord in (None, "euclidean") or (ord == 2 and isinstance(axis, int)):
        return f.reduction("Sum", x * x, axis, keepdims).op("Sqrt")
    if ord == 1 and isinstance(axis, int):
        return f.reduction("Sum", x.op("Abs"), axis, keepdims)
    raise NotImplementedError(f"ord={ord!r}")


@f.function("tf.normalize")
def _tf_normalize(x: Symbol, ord: Any = None, axis: Any = None) -> list[Symbol]:
    return [x / (norm := _norm(x, ord, axis, True)), norm]


def _running(op: str, x: Symbol, axis: int | None = None, dtype: Any = None) -> Symbol:
    x = x.astype(dtype or (INT32 if x.dtype == BOOL else x.dtype))
    return (f.reshape(x, [-1]) if axis is None else x).op(op, axis or 0)


def _tf_running(
    op: str, x: Symbol, axis: int = 0, exclusive: bool = False, reverse: bool = False
) -> Symbol:
    return x.op(op, axis, exclusive=exclusive, reverse=reverse)


@f.function()
def _sort(x: Symbol, axis: int = -1) -> Symbol:
    ranked = f.moveaxis(x, axis, -1).op("TopKV2", x.size(axis), index_type=INT32)
    return f.moveaxis(ranked.op("ReverseV2", [-1]), -1, axis)


@f.function()
def _diff(x: Symbol, n: int = 1, axis: int = -1) -> Symbol:
    for _ in range(n):
        x = f.along(x, axis, slice(1, None)) - f.along(x, axis, slice(-1))
    return x


@f.function()
def _take_along_axis(x: Symbol, indices: Any, axis: int) -> Symbol:
    x, at = (f.moveaxis(x.graph.tensor(each), axis, -1) for each in (x, indices))
    at = f.where(at < 0, at + x.size(-1), at).op("BroadcastTo", [*x.sizes()[:-1], at.size(-1)])
    return f.moveaxis(f.gather(x, at, batch_dims=x.ndim - 1), -1, axis)


@f.function("image.rgb_to_grayscale")
def _grayscale(x: Symbol) -> Symbol:
    if not is_float(x.dtype) or x.shape[-1] != 3:
        raise NotImplementedError("an image that is not three floats a pixel")
    return f.reduction("Sum", x * [0.2989, 0.587, 0.114], -1, True)


@f.function("tf.reduce_mean")
def _tf_mean(x: Symbol, axis: Any = None, keepdims: bool = False) -> Symbol:
    return x.op("Mean", axes_of(axis, x.ndim), keep_dims=bool(keepdims))


@f.function("tf.truediv", "tf.divide")
def _tf_divide(x: Any, y: Any) -> Symbol:
    x, y = f.alike([x, y])
    is_wide = x.dtype.kind in "iu" and x.dtype.itemsize > 2
    return f.binary("RealDiv", x.astype("float64") if is_wide else x, y)


@f.function("swapaxes", "matrix_transpose")
def _swapaxes(x: Symbol, axis1: int = -1, axis2: int = -2) -> Symbol:
    order = list(range(x.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return f.transpose(x, order)


@f.function("split")
def _split_at(x: Symbol, sections: Any, axis: int = 0) -> list[Symbol]:
    if isinstance(sections, int):
        return f.split(x, sections, axis)
    return [f.along(x, axis, slice(*ends)) for ends in pairwise([None, *sections, None])]


@f.function()
def _unstack(x: Symbol, num: int | None = None, axis: int = 0) -> list[Symbol]:
    return x.graph.ops("Unpack", x, num=num or x.shape[axis], axis=axis)


@f.function()
def _dot(x: Any, y: Any) -> Symbol:
    x, y = f.alike([x, y])
    return f.tensordot(x, y, [-1, max(y.ndim - 2, 0)])


FUNCTIONS.update({name: partial(_unary, op, False) for name, op in _pairs(_UNARY)})
FUNCTIONS.update({name: partial(_unary, op, True) for name, op in _pairs(_OF_FLOATS)})
FUNCTIONS.update({name: partial(f.binary, op) for name, op in _pairs(_BINARY)})
FUNCTIONS.update({name: partial(f.reduction, op) for name, op in _pairs(_REDUCTIONS)})
FUNCTIONS.update(dict.fromkeys(["identity", "copy", "positive"], lambda x: x))
FUNCTIONS.update(
    bitwise_and=partial(_bitwise, "LogicalAnd"),
    bitwise_or=partial(_bitwise, "LogicalOr"),
    invert=lambda x: _bitwise("NotEqual", x, True),
    logical_not=lambda x: x.astype(BOOL).op("LogicalNot"),
    logical_xor=lambda x, y: f.binary("NotEqual", *f.alike([x, y], BOOL)),
    add_n=lambda xs: reduce(partial(f.binary, "AddV2"), xs),
    bias_add=lambda x, bias: x + bias,
    cast=lambda x, dtype: x.astype(dtype),
    convert_to_tensor=lambda x, dtype=None: x.astype(dtype or x.dtype),
    zeros_like=lambda x, dtype=None: x.astype(dtype or x.dtype).op("ZerosLike"),
    ones_like=lambda x, dtype=None: x.astype(dtype or x.dtype).op("OnesLike"),
    full_like=lambda x, fill_value, dtype=None: FUNCTIONS["zeros_like"](x, dtype) + fill_value,
    average=lambda x, axis=None: f.reduction("Mean", x, axis),
    moments=lambda x, axes, keepdims=False: [
        f.reduction("Mean", x, axes, keepdims),
        f.var(x, axes, keepdims),
    ],
    ptp=lambda x, axis=None, keepdims=False: (
        f.reduction("Max", x, axis, keepdims) - f.reduction("Min", x, axis, keepdims)
    ),
    hypot=lambda x, y: np.sqrt(x * x + y * y),
    deg2rad=lambda x: x * (np.pi / 180),
    rad2deg=lambda x: x * (180 / np.pi),
    outer=lambda x, y: f.einsum("i,j->ij", *(f.reshape(z, [-1]) for z in f.alike([x, y]))),
    hstack=lambda xs: f.concatenate(xs, min(f.alike(xs)[0].ndim - 1, 1)),
    fliplr=lambda x: x.op("ReverseV2", [1]),
    flipud=lambda x: x.op("ReverseV2", [0]),
    log2=lambda x: np.log(x) / float(np.log(2)),
    log10=lambda x: np.log(x) / float(np.log(10)),
    round=lambda x, decimals=0: (x * 10.0**decimals).op("Round") / 10.0**decimals,
    std=lambda x, axis=None, keepdims=False: np.sqrt(f.var(x, axis, keepdims)),
    shape=lambda x, out_type="int32": x.op("Shape", out_type=dtype_named(out_type)),
    broadcast_to=lambda x, shape: x.op("BroadcastTo", shape),
    flip=lambda x, axis=None: x.op("ReverseV2", axes_of(axis, x.ndim)),
    roll=lambda x, shift, axis: x.op("Roll", shift, axis),
    ravel=lambda x: f.reshape(x, [-1]),
    slice=lambda x, begin, shape: x.op("Slice", begin, shape),
    stack=lambda xs, axis=0: (parts := f.alike(xs))[0].graph.op("Pack", parts, axis=axis),
    tril=lambda x, k=0: x.op("MatrixBandPart", -1, _diagonal(k)),
    triu=lambda x, k=0: x.op("MatrixBandPart", _diagonal(-k), -1),
    band_part=lambda x, num_lower, num_upper: x.op("MatrixBandPart", num_lower, num_upper),
    depth_to_space=lambda x, block_size: x.op("DepthToSpace", block_size=block_size),
    space_to_depth=lambda x, block_size: x.op("SpaceToDepth", block_size=block_size),
    top_k=lambda x, k=1, sorted=True: x.graph.ops("TopKV2", x, k, index_type=INT32),
)
for _op in "Cumsum", "Cumprod":
    FUNCTIONS[_op.lower()] = partial(_running, _op)
    FUNCTIONS[f"tf.{_op.lower()}"] = partial(_tf_running, _op)
FUNCTIONS["image.flip_left_right"] = lambda x: x.op("ReverseV2", [-2])
FUNCTIONS["image.flip_up_down"] = lambda x: x.op("ReverseV2", [-3])
for _name, _op in ("argmax", "ArgMax"), ("argmin", "ArgMin"):
    FUNCTIONS[_name] = lambda x, axis=None, keepdims=False, *, op=_op: _place(op, x, axis, keepdims)
    FUNCTIONS[f"tf.{_name}"] = lambda x, axis=None, output_type="int64", *, op=_op: _place(
        op, x, axis or 0, False
    ).astype(output_type)
