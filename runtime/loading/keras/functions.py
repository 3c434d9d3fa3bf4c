"""The array functions that layers are written in, named and called as in numpy."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from fsio.runtime.core.subscripts import strided
from fsio.runtime.kernels.common import DType
from fsio.runtime.loading.keras.shapes import axes_of, replaced
from fsio.runtime.loading.keras.symbols import (
    BOOL,
    FLOAT32,
    FUNCTIONS,
    INT32,
    Symbol,
    dtype_named,
    first_symbol,
    is_float,
)

F = TypeVar("F", bound=Callable[..., Any])

_KERNELS = {"bilinear": "triangle", "bicubic": "keyscubic"} | {
    name: name for name in ("lanczos3", "lanczos5", "gaussian", "mitchellcubic")
}


def function(*names: str) -> Callable[[F], F]:
    """Adds a function to the table, under its own name if none is given."""

    def register(body: F) -> F:
        FUNCTIONS.update(dict.fromkeys(names or [body.__name__.lstrip("_")], body))
        return body

    return register


def floating(x: Symbol) -> Symbol:
    return x if is_float(x.dtype) else x.astype(FLOAT32)


def alike(values: Sequence[Any], dtype: DType | None = None) -> list[Symbol]:
    """Gives values one type. Floats win over integers, and tensors over constants."""
    found = first_symbol(values)
    if found is None:
        raise NotImplementedError("a function of constants alone")
    if dtype is None:
        types = [x.dtype for x in values if isinstance(x, Symbol)] or [found.dtype]
        floats = list(filter(is_float, types))
        constants = (np.asarray(x).dtype for x in values if first_symbol(x) is None)
        if not floats and any(map(is_float, constants)):
            floats = [FLOAT32]
        dtype = reduce(np.promote_types, floats or types)
    return [found.graph.tensor(x, dtype).astype(dtype) for x in values]


def binary(op: str, x: Any, y: Any) -> Symbol:
    x, y = alike([x, y], BOOL if op.startswith("Logical") else None)
    return floating(x).op(op, floating(y)) if op == "RealDiv" else Symbol.op(x, op, y)


def reduction(op: str, x: Symbol, axis: Any = None, keepdims: bool = False) -> Symbol:
    if op in ("All", "Any"):
        x = x.astype(BOOL)
    elif x.dtype == BOOL or op == "Mean":
        x = floating(x) if op == "Mean" else x.astype(INT32)
    return x.op(op, axes_of(axis, x.ndim), keep_dims=bool(keepdims))


@function()
def var(x: Symbol, axis: Any = None, keepdims: bool = False) -> Symbol:
    return reduction("Mean", (x - reduction("Mean", x, axis, True)).op("Square"), axis, keepdims)


@function()
def logsumexp(x: Symbol, axis: Any = None, keepdims: bool = False) -> Any:
    top = reduction("Max", x, axis, True).op("StopGradient")
    top = where(top.op("IsFinite"), top, 0)
    total = reduction("Sum", (x - top).op("Exp"), axis, True).op("Log") + top
    return total if keepdims else squeeze(total, axes_of(axis, x.ndim))


@function()
def l2_normalize(x: Symbol, axis: Any = None, epsilon: float = 1e-12) -> Any:
    return x * binary("Maximum", reduction("Sum", x * x, axis, True), epsilon).op("Rsqrt")


@function()
def clip(x: Symbol, x_min: Any, x_max: Any) -> Symbol:
    x = x if x_min is None else binary("Maximum", x, x_min)
    return x if x_max is None else binary("Minimum", x, x_max)


@function()
def saturate_cast(x: Symbol, dtype: Any) -> Symbol:
    dtype = dtype_named(dtype)
    if dtype.kind in "iu" and not np.can_cast(x.dtype, dtype):
        x = clip(x.astype("float64"), float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
    return x.astype(dtype)


@function()
def where(condition: Symbol, x: Any, y: Any) -> Symbol:
    if first_symbol([x, y]) is None:
        x = condition.graph.tensor(x)
    return condition.astype(BOOL).op("SelectV2", *alike([x, y]))


@function()
def reshape(x: Symbol, shape: Any) -> Symbol:
    """One size that only the run knows becomes -1, so that the shape is a constant."""
    if isinstance(shape, Symbol):
        return x.op("Reshape", shape)
    sizes = list(shape) if isinstance(shape, list | tuple) else [shape]
    sizes = [(n.items[0] or n) if isinstance(n, Symbol) and n.items else n for n in sizes]
    if sum(not isinstance(size, int) or size < 1 for size in sizes) == 1:
        sizes = [size if isinstance(size, int) else -1 for size in sizes]
    return x.op("Reshape", sizes)


@function()
def transpose(x: Symbol, axes: Any = None) -> Symbol:
    order = axes_of(axes, x.ndim)[:: -1 if axes is None else 1]
    return x if order == list(range(x.ndim)) else x.op("Transpose", order)


@function()
def moveaxis(x: Symbol, source: Any, destination: Any) -> Symbol:
    sources = axes_of(source, x.ndim)
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(axes_of(destination, x.ndim), sources, strict=True)):
        order.insert(place, axis)
    return transpose(x, order)


@function()
def expand_dims(x: Symbol, axis: Any) -> Symbol:
    for each in sorted(axes_of(axis, x.ndim + np.size(axis))):
        x = x.op("ExpandDims", each)
    return x


@function()
def squeeze(x: Symbol, axis: Any = None) -> Symbol:
    ones = [index for index, size in enumerate(x.shape) if size == 1]
    axes = axes_of(ones if axis is None else axis, x.ndim)
    return x.op("Squeeze", squeeze_dims=axes) if axes else x


@function()
def concatenate(xs: Sequence[Any], axis: int = 0) -> Symbol:
    parts = alike(xs)
    return parts[0].graph.op("ConcatV2", parts, axis) if len(parts) > 1 else parts[0]


@function("tf.split")
def split(x: Symbol, sections: Any, axis: int = 0) -> list[Symbol]:
    """Cuts into a number of equal parts, or into parts of these sizes."""
    if isinstance(sections, int):
        return x.graph.ops("Split", axis, x, num_split=sections)
    return x.graph.ops("SplitV", x, sections, axis, num_split=len(sections))


@function()
def tile(x: Symbol, repeats: Any) -> Symbol:
    if isinstance(repeats, Symbol):
        return x.op("Tile", repeats)
    repeats = repeats if isinstance(repeats, list | tuple) else [repeats]
    x = expand_dims(x, list(range(len(repeats) - x.ndim)))
    return x.op("Tile", [*[1] * (x.ndim - len(repeats)), *repeats])


@function()
def repeat(x: Symbol, repeats: Any, axis: int | None = None) -> Symbol:
    if not isinstance(repeats, int):
        raise NotImplementedError("repeats that are not one number")
    x = reshape(x, [-1]) if axis is None else x
    [at] = axes_of(axis or 0, x.ndim)
    tiled = tile(expand_dims(x, at + 1), replaced([1] * x.ndim, at, 1, repeats))
    return reshape(tiled, replaced(x.sizes(), at, x.size(at) * repeats))


@function()
def pad(x: Symbol, pad_width: Any, mode: str = "constant", constant_values: Any = None) -> Symbol:
    if first_symbol(pad_width) is None:
        pad_width = np.broadcast_to(pad_width, (x.ndim, 2)).astype(INT32)
    if mode.lower() in ("reflect", "symmetric"):
        return x.op("MirrorPad", pad_width, mode=mode.upper())
    if mode.lower() != "constant":
        raise NotImplementedError(f"mode={mode!r}")
    return x.op("PadV2", pad_width, constant_values) if constant_values else x.op("Pad", pad_width)


@function()
def get_item(x: Symbol, key: Any) -> Symbol:
    """A tensor as the whole key takes rows. Anything else is a basic subscript."""
    if isinstance(key, np.ndarray) or (isinstance(key, Symbol) and key.ndim):
        return take(x, key, 0)
    parts = key if isinstance(key, list | tuple) else [key]
    parts = [slice(p["start"], p["stop"], p["step"]) if isinstance(p, dict) else p for p in parts]
    if any(isinstance(part, list | tuple | float) or getattr(part, "ndim", 0) for part in parts):
        raise NotImplementedError("a subscript that holds an array")
    bounds, masks = strided(parts)
    return x.op("StridedSlice", *bounds, **masks)


def along(x: Symbol, axis: int, part: Any) -> Symbol:
    """Subscripts one axis."""
    return x[(*[slice(None)] * axes_of(axis, x.ndim)[0], part)]


@function("tf.gather")
def gather(x: Any, indices: Any, axis: int | None = None, batch_dims: int = 0) -> Symbol:
    graph = (x if isinstance(x, Symbol) else indices).graph
    axis = batch_dims if axis is None else axis
    result: Symbol = graph.op("GatherV2", x, indices, axis, batch_dims=batch_dims)
    return result


@function()
def take(x: Symbol, indices: Any, axis: int | None = None) -> Symbol:
    x, indices = reshape(x, [-1]) if axis is None else x, x.graph.tensor(indices)
    if indices.dtype == BOOL:
        raise NotImplementedError("a boolean subscript")
    indices = indices.astype(INT32)
    return gather(x, where(indices < 0, indices + x.size(axis or 0), indices), axis or 0)


@function()
def one_hot(
    x: Symbol,
    depth: Any,
    on_value: Any = 1,
    off_value: Any = 0,
    axis: int = -1,
    dtype: Any = None,
    sparse: bool = False,
) -> Symbol:
    if sparse:
        raise NotImplementedError("sparse=True")
    on, off = (x.graph.tensor(v, dtype_named(dtype or "float32")) for v in (on_value, off_value))
    x = x if x.dtype.kind == "i" else x.astype(INT32)
    return x.op("OneHot", depth, on, off, axis=axis)


@function()
def matmul(x: Any, y: Any, transpose_a: bool = False, transpose_b: bool = False) -> Symbol:
    left, right = alike([x, y])
    if left.ndim == 1 or right.ndim == 1:
        return tensordot(left, right, [-1, max(right.ndim - 2, 0)])
    if left.ndim == right.ndim == 2:
        return left.op("MatMul", right, transpose_a=transpose_a, transpose_b=transpose_b)
    return left.op("BatchMatMulV2", right, adj_x=transpose_a, adj_y=transpose_b)


@function()
def einsum(subscripts: str, *operands: Any) -> Symbol:
    if "->" not in subscripts or len(operands) > 2:
        raise NotImplementedError(f"the equation {subscripts!r}")
    parts = alike(operands)
    return parts[0].graph.op("Einsum", parts, equation=subscripts.replace(" ", ""))


@function()
def tensordot(x: Any, y: Any, axes: Any = 2) -> Symbol:
    x, y = alike([x, y])
    if isinstance(axes, int):
        axes = list(range(x.ndim))[x.ndim - axes :], list(range(y.ndim))[:axes]
    left, right = letters(x.ndim), letters(y.ndim, x.ndim)
    for own, other in zip(axes_of(axes[0], x.ndim), axes_of(axes[1], y.ndim), strict=True):
        right = right.replace(right[other], left[own])
    kept = "".join(letter for letter in left + right if (letter in left) != (letter in right))
    return einsum(f"{left},{right}->{kept}", x, y)


def letters(count: int, start: int = 0) -> str:
    return "abcdefghijklmnopqrstuvwxyz"[start : start + count]


@function("tf.image.resize", "image.resize")
def resize(x: Symbol, size: Any, method: str = "bilinear", antialias: bool = False) -> Symbol:
    if x.ndim == 3:
        return squeeze(resize(expand_dims(x, 0), size, method, antialias), 0)
    if method == "nearest":
        return x.op("ResizeNearestNeighbor", size, half_pixel_centers=True)
    if method in ("bilinear", "bicubic") and not antialias:
        return x.op(f"Resize{method.title()}", size, half_pixel_centers=True)
    if method == "area":
        return x.op("ResizeArea", size)
    if method not in _KERNELS:
        raise NotImplementedError(f"interpolation={method!r}")
    scale = x.graph.tensor(size) / x.graph.tensor(x.sizes()[1:3])
    settings = {"kernel_type": _KERNELS[method], "antialias": antialias}
    return x.op("ScaleAndTranslate", size, scale, [0, 0], **settings)
