"""Reductions and running totals along axes."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets, calls
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import Known, Sizes, like, scalar
from fsio.runtime.core.traits import FIRST
from fsio.runtime.kernels.common import (
    INT64,
    DType,
    along,
    axis_index,
    highest,
    integers,
    lowest,
    widen,
    widened,
)
from fsio.runtime.kernels.elementwise import divide

_WORTH_BLAS = 2048
_LONG_ROW = 128
_row_products = calls.AlongRows(np.vecdot, keepdims=True)


def _axes(indices: Array) -> tuple[int, ...]:
    return tuple(integers(indices.ravel()))


def _total(x: Array, axes: tuple[int, ...], keep_dims: bool) -> Array:
    """Sums. Over adjacent axes, a product with ones is several times faster than numpy's sum."""
    if x.size >= _WORTH_BLAS and axes and x.dtype.kind == "f" and x.flags.c_contiguous:
        ordered = sorted(axis_index(axis, x.ndim) for axis in axes)
        start, stop = ordered[0], ordered[-1] + 1
        before, count, after = x.shape[:start], math.prod(x.shape[start:stop]), x.shape[stop:]
        # Long sums stay with numpy, which adds pairwise and so loses less.
        if ordered == list(range(start, stop)) and (count <= _WORTH_BLAS or math.prod(after) > 1):
            ones = np.ones(count, x.dtype)
            if math.prod(after) == 1 and count >= _LONG_ROW:
                total = calls.run(_row_products, x.reshape(-1, count), ones)
            elif math.prod(after) == 1:
                total = calls.run(np.matmul, x.reshape(-1, count), ones)
            else:
                total = calls.run(np.matmul, ones, x.reshape(math.prod(before), count, -1))
            return total.reshape(before + (1,) * (len(axes) * keep_dims) + after)
    return calls.run(partial(np.add.reduce, keepdims=keep_dims), x, axes, x.dtype)


def _reduced(x: Known, axes: Known, *, keep_dims: bool = False, **_: object) -> Sizes:
    if keep_dims and not axes.is_constant:
        return [None] * len(x.shape)
    gone = {axis % max(len(x.shape), 1) for axis in axes.numbers}
    sizes = enumerate(x.shape)
    return [1 if axis in gone else size for axis, size in sizes if keep_dims or axis not in gone]


@op("Sum", sizes=_reduced, replays=FIRST)
@widened
def _sum(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    return _total(x, _axes(axes), keep_dims)


@op("Mean", sizes=_reduced, replays=FIRST)
@widened
def _mean(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    whole = x.dtype.kind in "iu"
    if whole:
        budgets.reserve_scratch(INT64.itemsize * x.size)
    total = _total(x.astype(f"{x.dtype.kind}8") if whole else x, _axes(axes), keep_dims)
    count = x.size // (total.size or 1)
    if whole:
        return divide(total, total.dtype.type(count or 1)).astype(x.dtype)
    return calls.run(np.divide, total, np.array(count, x.dtype), out=total)


@op("Prod", sizes=_reduced, scratch=0)
@widened
def _product(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    return x.prod(_axes(axes), x.dtype, keepdims=keep_dims)


@op("Max", sizes=_reduced, scratch=0)
@widened
def _max(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    initial = -np.inf if x.dtype.kind == "f" else lowest(x.dtype)
    return x.max(_axes(axes), keepdims=keep_dims, initial=initial)


@op("Min", sizes=_reduced, scratch=0)
@widened
def _min(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    initial = np.inf if x.dtype.kind == "f" else highest(x.dtype)
    return x.min(_axes(axes), keepdims=keep_dims, initial=initial)


@op("All", sizes=_reduced, scratch=0)
def _all(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    return np.asarray(x.all(_axes(axes), keepdims=keep_dims))


@op("Any", sizes=_reduced, scratch=0)
def _any(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    return np.asarray(x.any(_axes(axes), keepdims=keep_dims))


@op("EuclideanNorm", sizes=_reduced, scratch=32)
@widened
def _euclidean_norm(x: Array, axes: Array, *, keep_dims: bool = False) -> Array:
    return np.sqrt(_total(x * x.conj(), _axes(axes), keep_dims)).astype(x.dtype)


@op("L2Loss", sizes=scalar, scratch=8)
@widened
def _l2_loss(x: Array) -> Array:
    return np.square(x).sum() / 2


def _passing_over_nan(x: Array, stand_in: float) -> Array:
    x = widen(x)
    if x.dtype.kind == "f" and (missing := np.isnan(x)).any():
        return np.where(missing, stand_in, x)
    return x


@op("ArgMax", sizes=_reduced, scratch=16)
def _arg_max(x: Array, axis: Array, *, output_type: DType = INT64) -> Array:
    return _passing_over_nan(x, -np.inf).argmax(axis.item()).astype(output_type)


@op("ArgMin", sizes=_reduced, scratch=16)
def _arg_min(x: Array, axis: Array, *, output_type: DType = INT64) -> Array:
    return _passing_over_nan(x, np.inf).argmin(axis.item()).astype(output_type)


def _running(function: np.ufunc) -> Callable[..., Array]:
    @widened
    def kernel(x: Array, axis: Array, *, exclusive: bool = False, reverse: bool = False) -> Array:
        index = axis_index(axis.item(), x.ndim)
        result = function.accumulate(np.flip(x, index) if reverse else x, index, x.dtype)
        if exclusive:
            result = np.roll(result, 1, index)
            result[along(index, slice(1))] = function.identity
        return np.flip(result, index) if reverse else result

    return kernel


op("Cumsum", sizes=like(0), scratch=16)(_running(np.add))
op("Cumprod", sizes=like(0), scratch=16)(_running(np.multiply))
op("CumulativeLogsumexp", sizes=like(0), scratch=16)(_running(np.logaddexp))
