"""Asking for shapes, changing them, and making tensors of a given shape."""

import math
from collections import Counter
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import InvalidArgumentError
from fsio.runtime.core import budgets, calls
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import (
    Each,
    IfRankHolds,
    Known,
    Sizes,
    Varying,
    derived,
    given_by,
    like,
    scalar,
)
from fsio.runtime.core.traits import FIRST
from fsio.runtime.core.values import Value, fits
from fsio.runtime.kernels.common import (
    INT32,
    INT64,
    DType,
    axis_index,
    filled,
    integers,
    require,
    widened,
    zeros,
)
from fsio.runtime.kernels.lists import zeroed


def _ranks(*inputs: Known, **_: object) -> Each:
    return Each([len(x.shape)] for x in inputs)


@op("Shape", measures=True, sizes=_ranks)
def _shape(x: Array, *, out_type: DType = INT32) -> Array:
    return np.array(x.shape, out_type)


@op("ShapeN", outputs=["output*N"], measures=True, sizes=_ranks)
def _shapes(*inputs: Array, out_type: DType = INT32) -> list[Array]:
    return [np.array(x.shape, out_type) for x in inputs]


@op("Size", measures=True, sizes=scalar)
def _size(x: Array, *, out_type: DType = INT32) -> Array:
    return np.array(x.size, out_type)


@op("Rank", measures=True, sizes=scalar)
def _rank(x: Array) -> Array:
    return np.array(x.ndim, np.int32)


def _ensured(x: Known, *, shape: Shape | None, **_: object) -> Sizes:
    if shape is None:
        return x.shape
    own = x.sizes if x.is_ranked else [None] * len(shape)
    return [size if size >= 0 else other for size, other in zip(shape, own, strict=True)]


@op("EnsureShape", sizes=_ensured, replays=FIRST)
def _ensure_shape(x: Array, *, shape: Shape | None) -> Array:
    if not fits(x.shape, shape):
        raise InvalidArgumentError(f"expected shape {shape}, but the tensor's is {x.shape}")
    return x


def _reshaped(x: Known, shape: Known, **_: object) -> Sizes:
    """The size that is left over is fixed if all that varies in `x` is among the others."""
    sizes = shape.items
    before, after = (Counter(s for s in own if isinstance(s, Varying)) for own in (x.sizes, sizes))
    is_fixed = x.is_ranked and before == after and not (before and 0 in x.sizes)
    return [size if size != -1 or is_fixed else None for size in sizes]


@op("Reshape", sizes=_reshaped, moves=FIRST, replays=FIRST)
def _reshape(x: Array, shape: Array) -> Array:
    sizes = integers(shape)
    require(min(sizes, default=0) >= -1, "a size must be -1 or more")
    if x.size:
        return calls.reshape(x, tuple(sizes))
    if 0 in sizes and -1 in sizes:  # The sizes that are not 0 settle the unknown.
        known = math.prod(size for size in sizes if size > 0)
        sizes[sizes.index(-1)] = math.prod(size for size in x.shape if size) // known
    reserve([max(size, 0) for size in sizes], x.dtype)
    return x.reshape(sizes)


def _expanded(x: Known, axis: Known, **_: object) -> Sizes:
    index = axis_index(axis.numbers[0], len(x.shape) + 1)
    return *x.shape[:index], 1, *x.shape[index:]


@op("ExpandDims", ignore=["Tdim"], sizes=_expanded, moves=FIRST, replays=FIRST)
def _expand_dims(x: Array, axis: Array) -> Array:
    index = axis_index(axis.item(), x.ndim + 1)
    return x.reshape((*x.shape[:index], 1, *x.shape[index:]))


def _squeezed(x: Known, *, squeeze_dims: tuple[int, ...], **_: object) -> Sizes:
    gone = {axis_index(axis, len(x.shape)) for axis in squeeze_dims}
    if gone:
        return [size for axis, size in enumerate(x.shape) if axis not in gone]
    kept = [size for size in x.shape if size != 1]
    return kept if x.is_fixed else IfRankHolds(kept)


@op("Squeeze", sizes=_squeezed, moves=FIRST, replays=FIRST)
def _squeeze(x: Array, *, squeeze_dims: tuple[int, ...] = ()) -> Array:
    return x.squeeze(tuple({axis_index(axis, x.ndim) for axis in squeeze_dims}) or None)


def _transposed(x: Known, order: Known, **_: object) -> Sizes:
    return [x.shape[axis] if isinstance(axis, int) else None for axis in order.items]


@op("Transpose", ignore=["Tperm"], sizes=_transposed, moves=FIRST, replays=FIRST)
def _transpose(x: Array, order: Array) -> Array:
    return x.transpose(integers(order))


@op("ConjugateTranspose", ignore=["Tperm"], sizes=_transposed, scratch=0)
def _conjugate_transpose(x: Array, order: Array) -> Array:
    return _transpose(x.conj() if x.dtype.kind == "c" else x, order)


@op("BroadcastTo", sizes=given_by(1), replays=FIRST)
def _broadcast_to(x: Array, shape: Array) -> Array:
    reserve(integers(shape), x.dtype)
    return np.broadcast_to(x, integers(shape))


@op("BroadcastArgs", sizes=lambda a, b, **_: [derived(*a.shape, *b.shape)])
def _broadcast_shapes(a: Array, b: Array) -> Array:
    return np.array(np.broadcast_shapes(integers(a), integers(b)), a.dtype)


@op("Fill", ignore=["index_type"], sizes=given_by(0), scratch=0)
def _fill(shape: Array, value: Array) -> Array:
    return filled(integers(shape), value.reshape(()), value.dtype)


@op("Empty", ignore=["init"], sizes=given_by(0), scratch=0)
def _empty(shape: Array, *, dtype: DType) -> Array:
    return zeros(integers(shape), dtype)


@op("ZerosLike", measures=True, sizes=like(0))
def _zeros_like(x: Value) -> Value:
    result: Value = zeroed(x)
    return result


@op("OnesLike", measures=True, sizes=like(0))
def _ones_like(x: Array) -> Array:
    return np.ones(x.shape, x.dtype)


def range_lengths(start: Array, limit: Array, delta: Array) -> Array:
    """Returns how many steps of `delta` fall short of `limit`; negative if they lead away."""
    require(delta.all(), "a range's step must not be 0")
    if start.dtype.kind in "iu":
        return np.asarray(-((start.astype(object) - limit.astype(object)) // delta.astype(object)))
    steps = np.ceil((limit - start) / delta)
    require(np.isfinite(steps).all(), "a range must be finite")
    return steps


def _counted(*bounds: Known, **_: object) -> Sizes:
    return [derived(*(bound.items[0] for bound in bounds))]


@op("Range", sizes=_counted, scratch=0)
def _range(start: Array, limit: Array, delta: Array) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    require(step and (first <= last if step > 0 else first >= last), "a range must reach its limit")
    if start.dtype.kind in "iu":
        reserve([-((first - last) // step)], start.dtype)
        return np.arange(first, last, step, dtype=start.dtype)
    count = int(range_lengths(start, limit, delta).item())
    reserve([count], start.dtype)
    budgets.reserve_scratch(count * (8 + 2 * start.itemsize))
    return start + np.arange(count).astype(start.dtype) * delta


@op("LinSpace", sizes=given_by(2))
@widened
def _linear_space(start: Array, stop: Array, count: Array) -> Array:
    require(count.item() > 0, "the number of points must be positive")
    reserve([count.item()], start.dtype)
    budgets.reserve_scratch(count.item() * 16)
    return np.linspace(start.item(), stop.item(), count.item(), dtype=start.dtype)


def _encoded(indices: Known, depth: Known, *_values: Known, axis: int, **_: object) -> Sizes:
    index = axis_index(axis, len(indices.shape) + 1)
    return *indices.shape[:index], depth.items[0], *indices.shape[index:]


@op("OneHot", ignore=["TI"], sizes=_encoded, scratch=24)
def _one_hot(indices: Array, depth: Array, on: Array, off: Array, *, axis: int = -1) -> Array:
    """An index that is out of range gives a row that is all `off`."""
    result = filled((indices.size, depth.item()), off, off.dtype)
    columns = indices.ravel()
    rows = np.flatnonzero((columns >= 0) & (columns < depth.item()))
    result[rows, columns[rows]] = on
    result = result.reshape(*indices.shape, depth.item())
    return result if axis == -1 else np.moveaxis(result, -1, axis)


@op("Where", sizes=lambda x, **_: [None, len(x.shape)], sized_by_data=True, scratch=0)
def _where(condition: Array) -> Array:
    count = int(np.count_nonzero(condition))
    reserve((count, condition.ndim), INT64)
    budgets.reserve_scratch(2 * INT64.itemsize * count * condition.ndim)
    return np.argwhere(condition).astype(np.int64, copy=False)


@op("UnravelIndex", sized_by_data=False)
def _unravel_index(indices: Array, shape: Array) -> Array:
    reserve((shape.size, indices.size), indices.dtype)
    return np.array(np.unravel_index(indices, integers(shape)), indices.dtype)


Layout = Literal["NHWC", "NCHW", "NDHWC", "NCDHW", "HWNC", "HWCN"]


@op("DataFormatDimMap", sized_by_data=False)
def _map_axes(axes: Array, *, src_format: Layout = "NHWC", dst_format: Layout = "NCHW") -> Array:
    return np.array([dst_format.index(letter) for letter in src_format], axes.dtype)[axes]


@op("DataFormatVecPermute", sized_by_data=False)
def _permute_sizes(x: Array, *, src_format: Layout = "NHWC", dst_format: Layout = "NCHW") -> Array:
    """Takes an entry for every axis, or for the spatial ones alone."""
    absent = "" if len(x) == len(src_format) else "NC"
    source = [letter for letter in src_format if letter not in absent]
    require(len(x) == len(source), f"the input does not fit the layout {src_format}")
    return x[[source.index(letter) for letter in dst_format if letter not in absent]]
