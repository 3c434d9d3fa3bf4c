"""Convolutions, ordinary, depthwise and transposed, and their gradients for the filter."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.runtime.core import budgets, calls
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import Known, Sizes, derived, given_by
from fsio.runtime.core.traits import FIRST, THIRD, only_first
from fsio.runtime.kernels import windows
from fsio.runtime.kernels.common import integers, is_half, require, widen, zeros
from fsio.runtime.kernels.matmul import multiply
from fsio.runtime.kernels.windows import Axis, Layout, Padding

Axes = Sequence[Axis]

_BAND_BYTES = 1 << 20
_PATCH_BYTES = 512 << 10
_MIN_ROWS = 512
_MOST_AT_ONCE = 1 << 23
_COST_OF_A_TAP = 10
"""Of a depthwise convolution, in the multiply-adds of BLAS."""
_COST_OF_COPYING = 100
"""Of one element of a patch, in multiply-adds."""
_weighted_sum = partial(np.einsum, "nhwijc,ijc->nhwc")


def _new(shape: Shape, like: Array, work_per_element: int) -> Array:
    reserve(shape, like.dtype)
    budgets.reserve_work(math.prod(shape) * work_per_element)
    return calls.empty(shape, like.dtype)


def _groups(channels: int, filters: Shape) -> list[tuple[slice, slice]]:
    """Returns the input channels and the output channels of each group."""
    depth, features = filters[-2:]
    require(depth and channels and not channels % depth, "the filter does not match the channels")
    width, remainder = divmod(features, channels // depth)
    require(not remainder, "the filters do not divide among the groups")
    return [
        (slice(group * depth, (group + 1) * depth), slice(group * width, (group + 1) * width))
        for group in range(channels // depth)
    ]


def _convolve(x: Array, filters: Array, axes: Axes) -> Array:
    groups = _groups(x.shape[-1], filters.shape)
    if len(groups) > 1 and filters.shape[-2] == 1 and len(axes) == 2:
        return _depthwise(x, filters.reshape(*filters.shape[:2], len(groups), -1), axes)
    depth, features = math.prod(filters.shape[:-1]), filters.shape[-1]
    out = _new((len(x), *windows.positions(axes), features), x, depth)
    if not out.size:
        return out
    count = _outputs_per_row(axes[-1], features) if out.size > 16 * filters.size else 1
    if count > 1 and len(groups) == 1:
        with suppress(FloatingPointError):  # The zeros of a wider filter would spread a NaN.
            wide = out.reshape(*out.shape[:-2], -1, count * features)
            _multiply_patches(x, *_side_by_side(filters, axes, count), wide, if_finite=True)
            return out
    _multiply_patches(x, filters, axes, out)
    return out


def _outputs_per_row(axis: Axis, features: int) -> int:
    """With few features, copying patches is the cost, so neighbours do better to share one."""

    def cost(count: int) -> float:
        taps = axis.taps + (count - 1) * axis.stride
        return taps / count * (_COST_OF_COPYING + count * features) * (1 if count > 1 else 0.9)

    counts = range(1, 33 if axis.dilation == 1 else 2)
    return min((count for count in counts if not axis.positions % count), key=cost)


def _side_by_side(filters: Array, axes: Axes, count: int) -> tuple[Array, Axes]:
    """Returns the wider filter, and its movement, that gives `count` neighbours as features."""
    last = axes[-1]
    taps = last.taps + (count - 1) * last.stride
    shape = (*filters.shape[:-3], taps, filters.shape[-2], count, filters.shape[-1])
    wide = zeros(shape, filters.dtype)
    for index in range(count):
        wide[..., index * last.stride : index * last.stride + last.taps, :, index, :] = filters
    moved = last._replace(taps=taps, stride=count * last.stride)
    return wide.reshape(*shape[:-2], -1), (*axes[:-1], moved)


def _multiply_patches(
    x: Array, filters: Array, axes: Axes, out: Array, if_finite: bool = False
) -> None:
    """Copies patches into rows, as many at a time as stay in cache, and multiplies those."""
    groups, matrix = _groups(x.shape[-1], filters.shape), filters.reshape(-1, filters.shape[-1])
    depth, features = matrix.shape
    limit = max(_PATCH_BYTES // (depth * out.itemsize), _MIN_ROWS)

    def multiply_band(band: Array, own: Axes, where: tuple[slice, ...]) -> None:
        if if_finite:
            windows.require_finite(band)
        patches, results = windows.patches(band, own), out[where]
        most = results.size if patches.flags.c_contiguous else limit
        reserve([min(most, results.size // features), depth], out.dtype)
        for chunk in budgets.chunks(results.shape[:-1], most):
            for inputs, outputs in groups:
                rows = calls.contiguous(patches[chunk][..., inputs]).reshape(-1, depth)
                multiply(rows, matrix[:, outputs], results[chunk].reshape(-1, features)[:, outputs])

    # With few patches, threads do better to divide the filter. A single tap has nothing to copy.
    if out.size < features**2 or (depth == x.shape[-1] and out.shape[:-1] == x.shape[:-1]):
        multiply_band(windows.padded(x, axes), axes, ())
    else:
        most_rows = max(_rows_in_cache(x, axes), limit // math.prod(out.shape[2:-1]))
        windows.each_band(multiply_band, x, axes, most_rows, out.size * depth)


def _rows_in_cache(x: Array, axes: Axes) -> int:
    return _BAND_BYTES // max(1, x[:1, : axes[0].stride].nbytes)


def _depthwise(x: Array, filters: Array, axes: Axes) -> Array:
    height, width, channels, multiplier = filters.shape
    require(channels == x.shape[-1], "the filter does not match the channels")
    out = _new((len(x), *windows.positions(axes), channels * multiplier), x, 20 * height * width)
    if not out.size:
        return out
    if multiplier > 1:
        reserve((*x.shape, multiplier), x.dtype)
        x = calls.copy(np.broadcast_to(x[..., None], (*x.shape, multiplier)))
        x = x.reshape(*x.shape[:3], -1)
    weights, is_dense = filters.reshape(height, width, -1), axes[1].stride == 1
    if is_dense:  # A whole row of the image then serves as one long run of channels.
        reserve((weights.size, out.shape[2]), x.dtype)
        weights = np.tile(weights, out.shape[2])

    def sum_band(band: Array, own: Axes, where: tuple[slice, ...]) -> None:
        patches, results = windows.patches(calls.contiguous(band), own), out[where]
        if is_dense:
            results = results.reshape(*results.shape[:2], 1, -1)
            shape = (*results.shape[:3], height, width, -1)
            patches = calls.reshape(np.moveaxis(patches, 2, 4), shape)
        calls.run(_weighted_sum, patches, weights, out=results)

    work = out.size * height * width * _COST_OF_A_TAP
    windows.each_band(sum_band, x, axes, _rows_in_cache(x, axes), work)
    return out


def _spread(shape: Shape, like: Array, axes: Axes, share: Callable[[Shape], Array]) -> Array:
    """Returns the image in which each tap has added its `share` where it falls."""
    total = _new((shape[0], *(axis.padded_size for axis in axes), shape[-1]), like, 1)
    calls.copy(np.zeros((), like.dtype), total)
    for tap, where in windows.each_tap(axes) if like.size and total.size else ():
        calls.run(np.add, total[where], share(tap), out=total[where])
    return total[windows.interior(axes)]


def _transposed(shape: Shape, filters: Array, y: Array, axes: Axes) -> Array:
    groups = _groups(shape[-1], filters.shape)
    require(y.shape[-1] == filters.shape[-1], "the filter does not match the channels")
    rows = calls.reshape(y, (math.prod(y.shape[:-1]), y.shape[-1]))
    together = (len(rows), math.prod(filters.shape[:-1]))
    # With a stride, the shares of all the taps are not much larger than the result.
    if len(groups) == 1 and 0 < math.prod(together) <= min(4 * math.prod(shape), _MOST_AT_ONCE):
        shares = multiply(rows, filters.reshape(together[1], -1).T, _new(together, y, y.shape[-1]))
        shares = np.moveaxis(shares.reshape(len(rows), *filters.shape[:-1]), 0, -2)
        return _spread(shape, y, axes, lambda tap: shares[tap].reshape(*y.shape[:-1], -1))
    product = _new((len(rows), shape[-1]), y, y.shape[-1])

    def share(tap: Shape) -> Array:
        for inputs, outputs in groups:
            multiply(rows[:, outputs], filters[tap].T[outputs], product[:, inputs])
        return product.reshape(*y.shape[:-1], shape[-1])

    return _spread(shape, y, axes, share)


def _depthwise_transposed(shape: Shape, filters: Array, y: Array, axes: Axes) -> Array:
    y = y.reshape(*y.shape[:3], shape[-1], filters.shape[-1])
    return _spread(shape, y, axes, lambda tap: np.einsum("nhwcm,cm->nhwc", y, filters[tap]))


def _filter_gradient(x: Array, shape: Shape, y: Array, axes: Axes) -> Array:
    groups, x = _groups(x.shape[-1], shape), windows.padded(x, axes)
    count = math.prod(y.shape[:-1])
    gradient, rows = _new(shape, x, count), y.reshape(count, shape[-1])
    for tap, where in windows.each_tap(axes):
        met = x[where].reshape(count, x.shape[-1])
        for inputs, outputs in groups:
            gradient[tap][:, outputs] = multiply(met[:, inputs].T, rows[:, outputs])
    return gradient


def _depthwise_filter_gradient(x: Array, shape: Shape, y: Array, axes: Axes) -> Array:
    x, y = windows.padded(x, axes), y.reshape(*y.shape[:3], *shape[2:])
    gradient = _new(shape, x, math.prod(y.shape[:3]))
    for tap, where in windows.each_tap(axes):
        gradient[tap] = np.einsum("nhwc,nhwcm->cm", x[where], y)
    return gradient


Geometry = Callable[[Shape, Shape], Axes]
"""Gives the window's movement from the shapes of the image, channels last, and of the filter."""


def _forward(
    compute: Callable[..., Array], layout: Layout, geometry: Geometry, x: Array, filters: Array
) -> Array:
    x = windows.channels_last(x, layout)
    return windows.in_layout(compute(x, filters, geometry(x.shape, filters.shape)), layout)


def _backward_to_input(
    compute: Callable[..., Array],
    layout: Layout,
    geometry: Geometry,
    sizes: Array,
    filters: Array,
    y: Array,
) -> Array:
    y, given = windows.channels_last(y, layout), tuple(integers(sizes))
    shape = (len(y), *given, filters.shape[-2])
    if len(given) == y.ndim:
        shape = (given[0], *windows.spatial(given, layout), given[layout.index("C")])
    axes = geometry(shape, filters.shape)
    require(y.shape[:-1] == (shape[0], *windows.positions(axes)), "the sizes do not match")
    return windows.in_layout(compute(shape, filters, y, axes), layout)


def _backward_to_filter(
    compute: Callable[..., Array],
    layout: Layout,
    geometry: Geometry,
    x: Array,
    sizes: Array,
    y: Array,
) -> Array:
    x, y = windows.channels_last(x, layout), windows.channels_last(y, layout)
    shape = tuple(integers(sizes))
    axes = geometry(x.shape, shape)
    require(y.shape[:-1] == (len(x), *windows.positions(axes)), "the sizes do not match")
    return compute(x, shape, y, axes)


def _kernel(run: Callable[..., Array], default_layout: Layout) -> Callable[..., Array]:
    """Returns `run` as a kernel with the attributes that all convolutions have."""
    undilated = (1,) * len(default_layout)

    def kernel(
        *inputs: Array,
        strides: Shape,
        padding: Padding,
        explicit_paddings: Shape = (),
        data_format: Layout = default_layout,
        dilations: Shape = undilated,
    ) -> Array:
        def geometry(image: Shape, filters: Shape) -> Axes:
            moves = [windows.spatial(values, data_format) for values in (strides, dilations)]
            is_spatial = math.prod(strides + dilations) == math.prod(moves[0] + moves[1])
            require(is_spatial, "strides and dilations must be 1 on the batch and the channels")
            explicit = windows.spatial(explicit_paddings, data_format, 2)
            return windows.axes_of(image[1:-1], filters[:-2], *moves, padding, explicit)

        if is_half(inputs[-1].dtype):
            return run(data_format, geometry, *map(widen, inputs)).astype(inputs[-1].dtype)
        return run(data_format, geometry, *inputs)

    return kernel


def _convolved(
    is_depthwise: bool, x: Known, filters: Known, *, data_format: Layout, **_: object
) -> Sizes:
    own = x.shape[2:] if data_format[1] == "C" else x.shape[1:-1]
    sizes = [x.shape[0], *map(derived, own, filters.shape)]
    features = derived(*filters.shape[-2:]) if is_depthwise else filters.shape[-1]
    sizes.insert(data_format.index("C"), features)
    return sizes


def _traits(name: str) -> dict[str, Any]:
    is_depthwise = name.startswith("Depthwise")
    if "Filter" in name:
        return {"sizes": given_by(1), "scratch": 24}
    if "Input" in name:
        return {"sizes": given_by(0)} | ({"scratch": 24} if is_depthwise else {"replays": THIRD})
    batching = {} if "3D" in name else {"rowwise": only_first, "convolves": True}
    return {"sizes": partial(_convolved, is_depthwise), "replays": FIRST, **batching}


_OPS: dict[str, Callable[..., Array]] = {
    "Conv2D": partial(_forward, _convolve),
    "Conv2DBackpropInput": partial(_backward_to_input, _transposed),
    "Conv2DBackpropFilter": partial(_backward_to_filter, _filter_gradient),
    "Conv3D": partial(_forward, _convolve),
    "Conv3DBackpropInputV2": partial(_backward_to_input, _transposed),
    "Conv3DBackpropFilterV2": partial(_backward_to_filter, _filter_gradient),
    "DepthwiseConv2dNative": partial(_forward, _depthwise),
    "DepthwiseConv2dNativeBackpropInput": partial(_backward_to_input, _depthwise_transposed),
    "DepthwiseConv2dNativeBackpropFilter": partial(_backward_to_filter, _depthwise_filter_gradient),
}
for _name, _run in _OPS.items():
    op(_name, ignore=["use_cudnn_on_gpu"], **_traits(_name))(
        _kernel(_run, "NDHWC" if "3D" in _name else "NHWC")
    )
