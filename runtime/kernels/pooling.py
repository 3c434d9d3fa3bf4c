"""Pooling, its gradients, and morphological dilation."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.runtime.core import budgets, calls
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import Known, Sizes, axis_by_axis, derived, given_by, like
from fsio.runtime.core.traits import FIRST
from fsio.runtime.kernels import windows
from fsio.runtime.kernels.common import (
    INT64,
    DType,
    along,
    integers,
    is_half,
    lowest,
    require,
    widen,
    widened,
    zeros,
)
from fsio.runtime.kernels.windows import Axis, Layout, Padding

Axes = Sequence[Axis]

# Pooling treats every axis alike, whatever the layout. Each function here therefore works on the
# whole input as the spatial axes of one image with one channel, as `_image` makes it.


def _image(x: Array) -> Array:
    return x[None, ..., None]


def _axes(
    shape: Shape, taps: Shape, strides: Shape, padding: Padding, explicit: Shape = ()
) -> Axes:
    axes = windows.axes_of(shape, taps, strides, (1,) * len(shape), padding, explicit)
    budgets.reserve_work(100 * math.prod(axis.padded_size for axis in axes) * max(taps))
    return axes


def _pool(combine: np.ufunc, x: Array, axes: Axes, border: float) -> Array:
    """Combines along one axis after another, which takes fewer passes than tap after tap."""
    if 0 in windows.positions(axes):
        return zeros(windows.positions(axes), x.dtype)
    x = windows.padded(_image(x), axes, border)[0, ..., 0]
    for index, axis in enumerate(axes):
        if axis.positions == 1 and axis.taps > 1:
            whole = partial(combine.reduce, axis=index, keepdims=True)
            x = calls.run(whole, x[along(index, slice(axis.taps))])
            continue
        total = x[along(index, axis.tap(0))]
        for tap in range(1, axis.taps):
            budgets.check_time()
            out = total if tap > 1 else None
            total = calls.run(combine, total, x[along(index, axis.tap(tap))], out=out)
        x = total
    return x


def _least(dtype: DType) -> float:
    return -np.inf if dtype.kind == "f" else lowest(dtype)


def _max_pool(axes_for: Callable[[Shape], Axes], x: Array) -> Array:
    return _pool(np.maximum, x, axes_for(x.shape), _least(x.dtype))


def _counts(axes: Axes, dtype: DType) -> Array:
    """Returns how many elements each window holds, padding aside, in a shape that broadcasts."""
    counts = np.ones((), dtype)
    for axis in axes:
        starts = np.arange(axis.positions if axis.taps > 1 else 1) * axis.stride - axis.before
        inside = np.minimum(starts + axis.taps, axis.size) - np.maximum(starts, 0)
        counts = np.multiply.outer(counts, inside.astype(dtype))
    return counts


def _average_pool(axes_for: Callable[[Shape], Axes], x: Array) -> Array:
    axes = axes_for(x.shape)
    return calls.run(np.divide, _pool(np.add, x, axes, 0), _counts(axes, x.dtype))


def _average_pool_gradient(axes_for: Callable[[Shape], Axes], sizes: Array, y: Array) -> Array:
    axes = axes_for(tuple(integers(sizes)))
    require(y.shape == windows.positions(axes), "the gradient does not match the pooled shape")
    total = zeros([axis.padded_size for axis in axes], y.dtype)[None]
    share = y / _counts(axes, y.dtype)
    for _, where in windows.each_tap(axes):
        total[where] += share
    return total[windows.interior(axes)][0]


def _winners(x: Array, axes: Axes) -> Array:
    """Returns the flat index in `x` of the first maximum of each window."""
    values = windows.padded(_image(x), axes, _least(x.dtype))
    places = windows.padded(_image(np.arange(x.size).reshape(x.shape)), axes, -1)
    pooled = _image(_pool(np.maximum, x, axes, _least(x.dtype)))
    winners = np.full(pooled.shape, -1)
    for _, where in windows.each_tap(axes):
        is_best = (values[where] == pooled) | np.isnan(values[where])
        np.copyto(winners, places[where], where=(winners < 0) & is_best)
    return winners[0, ..., 0]


def _max_pool_gradient(
    axes_for: Callable[[Shape], Axes], x: Array, pooled: Array, y: Array
) -> Array:
    winners = _winners(x, axes_for(x.shape))
    require(y.shape == winners.shape, "the gradient does not match the pooled shape")
    return np.bincount(winners.ravel(), y.ravel(), x.size).astype(y.dtype).reshape(x.shape)


def _kernel(run: Callable[..., Array], default_layout: Layout) -> Callable[..., Array]:
    """Returns `run` as a kernel with the attributes that all pooling ops have."""

    def kernel(
        *inputs: Array,
        ksize: Shape,
        strides: Shape,
        padding: Padding,
        explicit_paddings: Shape = (),
        data_format: Layout = default_layout,
    ) -> Array:
        def axes_for(shape: Shape) -> Axes:
            return _axes(shape, ksize, strides, padding, explicit_paddings)

        if is_half(inputs[-1].dtype):
            return run(axes_for, *map(widen, inputs)).astype(inputs[-1].dtype)
        return run(axes_for, *inputs)

    return kernel


def _with_window_as_inputs(run: Callable[..., Array]) -> Callable[..., Array]:
    with_attributes = _kernel(run, "NHWC")

    def kernel(*inputs: Array, padding: Padding, data_format: Layout = "NHWC") -> Array:
        ksize, strides = (tuple(integers(sizes)) for sizes in inputs[-2:])
        return with_attributes(*inputs[:-2], ksize=ksize, strides=strides, padding=padding)

    return kernel


def _pooled(x: Known, *, ksize: Shape, strides: Shape, padding: Padding, **_: object) -> Sizes:
    axes = zip(x.shape, ksize, strides, strict=True)
    is_padded = padding == "EXPLICIT"
    return [size if window == [1, 1] and not is_padded else derived(size) for size, *window in axes]


def _keeps_rows(inputs: Sequence[Array | None], attributes: Mapping[str, Any]) -> bool:
    sizes = attributes["ksize"][:1], attributes["strides"][:1]
    return sizes == ((1,), (1,)) and not any(attributes["explicit_paddings"][:2])


_FORWARD = {"sizes": _pooled, "replays": FIRST, "rowwise": _keeps_rows}
_TRAITS: dict[Callable[..., Array], dict[str, Any]] = {
    _max_pool: _FORWARD,
    _max_pool_gradient: {"sizes": like(0)},
    _average_pool: _FORWARD,
    _average_pool_gradient: {"sizes": given_by(0), "scratch": 16},
}
_OPS: dict[str, Callable[..., Array]] = {
    "MaxPool{}": _max_pool,
    "MaxPool{}Grad": _max_pool_gradient,
    "AvgPool{}": _average_pool,
    "AvgPool{}Grad": _average_pool_gradient,
}
for _name, _run in _OPS.items():
    op(_name.format(""), **_TRAITS[_run])(_kernel(_run, "NHWC"))
    op(_name.format("3D"), ignore=["TInput"], **_TRAITS[_run])(_kernel(_run, "NDHWC"))
op("MaxPoolV2", sizes=axis_by_axis, scratch=16)(_with_window_as_inputs(_max_pool))
op("MaxPoolGradV2", sizes=like(0))(_with_window_as_inputs(_max_pool_gradient))


@op("MaxPoolWithArgmax", outputs=["output", "argmax"], sizes=axis_by_axis)
def _max_pool_with_places(
    x: Array,
    *,
    ksize: Shape,
    strides: Shape,
    padding: Literal["SAME", "VALID"],
    Targmax: DType = INT64,
    include_batch_in_index: bool = False,
) -> tuple[Array, Array]:
    winners = _winners(widen(x), _axes(x.shape, ksize, strides, padding))
    places = winners if include_batch_in_index else winners % max(math.prod(x.shape[1:]), 1)
    return x.take(winners), places.astype(Targmax)


@op("Dilation2D", sized_by_data=False)
@widened
def _dilate(
    x: Array, filters: Array, *, strides: Shape, rates: Shape, padding: Literal["SAME", "VALID"]
) -> Array:
    require(x.ndim == 4 and filters.shape[2:] == x.shape[3:], "the filter does not match the input")
    axes = windows.axes_of(x.shape[1:3], filters.shape[:2], strides[1:3], rates[1:3], padding, ())
    inside = windows.padded(np.ones((1, *x.shape[1:3], 1), bool), axes)
    x = windows.padded(x, axes)
    result = np.full((len(x), *windows.positions(axes), x.shape[3]), lowest(x.dtype), x.dtype)
    for tap, where in windows.each_tap(axes):
        np.maximum(result, x[where] + filters[tap], out=result, where=inside[where])
    return result
