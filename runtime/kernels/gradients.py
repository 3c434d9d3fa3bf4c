"""The gradient ops that training signatures hold, apart from those of convolution and pooling."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import given_by, like
from fsio.runtime.kernels.common import (
    axis_index,
    integers,
    require,
    splits_of,
    widen,
    widened,
    with_attributes_of,
    zeros,
)
from fsio.runtime.kernels.nn import SELU_ALPHA, SELU_SCALE, nearby_sums
from fsio.runtime.kernels.slices import strided_slice
from fsio.runtime.kernels.special import sigmoid
from fsio.runtime.kernels.windows import Layout

_BACKPROPS = ["x_backprop", "scale_backprop", "offset_backprop"]

# These take the forward op's output y, and then the gradient g.
_OF_OUTPUT: dict[str, Callable[[Array, Array], Array]] = {
    "InvGrad": lambda y, g: -g * np.conj(y * y),
    "ReciprocalGrad": lambda y, g: -g * np.conj(y * y),
    "RsqrtGrad": lambda y, g: -0.5 * g * np.conj(y * y * y),
    "SigmoidGrad": lambda y, g: g * (y * (1 - y)),
    "SqrtGrad": lambda y, g: 0.5 * g / np.conj(y),
    "TanhGrad": lambda y, g: g * (1 - y * y),
}
# These take the gradient first, and then the activation's input x or output y.
_OF_ACTIVATION: dict[str, Callable[[Array, Array], Array]] = {
    "EluGrad": lambda g, y: np.where(y < 0, g * (y + 1), g),
    "Relu6Grad": lambda g, x: g * ((x > 0) & (x < 6)),
    "ReluGrad": lambda g, x: g * (x > 0),
    "SeluGrad": lambda g, y: g * np.where(y < 0, y + SELU_SCALE * SELU_ALPHA, SELU_SCALE),
    "SoftplusGrad": lambda g, x: g * sigmoid(x),
    "SoftsignGrad": lambda g, x: g / np.square(1 + np.abs(x)),
}


def _of_one_shape(formula: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    @widened
    def kernel(a: Array, b: Array) -> Array:
        require(a.shape == b.shape, "both inputs must have the same shape")
        return formula(a, b)

    return kernel


for _name, _formula in (_OF_OUTPUT | _OF_ACTIVATION).items():
    op(_name, sizes=like(0), scratch=24)(_of_one_shape(_formula))


@op("LeakyReluGrad", sizes=like(0), scratch=24)
@widened
def _leaky_relu_gradient(gradient: Array, x: Array, *, alpha: float = 0.2) -> Array:
    require(gradient.shape == x.shape, "both inputs must have the same shape")
    return np.where(x > 0, gradient, gradient * alpha)


@op(
    "BiasAddGrad",
    sizes=lambda g, *, data_format, **_: [g.shape[1 if data_format == "NCHW" else -1]],
    scratch=0,
)
@widened
def _bias_gradient(gradient: Array, *, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Array:
    channels = 1 if data_format == "NCHW" else gradient.ndim - 1
    if not gradient.size:
        return zeros([gradient.shape[channels]], gradient.dtype)
    others = tuple(axis for axis in range(gradient.ndim) if axis != channels)
    return gradient.sum(others, gradient.dtype)


@op("LRNGrad", sizes=like(0))
@widened
def _local_response_gradient(
    gradient: Array,
    x: Array,
    y: Array,
    *,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
) -> Array:
    require(gradient.shape == x.shape == y.shape, "all inputs must have the same shape")
    norm = bias + alpha * nearby_sums(np.square(x), depth_radius)
    shared = nearby_sums(gradient * y / norm, depth_radius)
    return gradient * norm**-beta - 2 * alpha * beta * x * shared


@op(
    "FusedBatchNormGrad",
    "FusedBatchNormGradV2",
    outputs=[*_BACKPROPS, "reserve_space_3", "reserve_space_4"],
    ignore=["U"],
    sized_by_data=False,
)
@op(
    "FusedBatchNormGradV3",
    outputs=[*_BACKPROPS, "reserve_space_4", "reserve_space_5"],
    ignore=["U"],
    sized_by_data=False,
)
def _batch_norm_gradient(
    gradient: Array,
    x: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    *_workspace: Array,
    epsilon: float = 1e-4,
    data_format: Layout = "NHWC",
    is_training: bool = True,
) -> list[Array]:
    axis = 1 if data_format[1] == "C" else -1
    require(gradient.shape == x.shape, "the gradient must have the input's shape")
    require(scale.shape == mean.shape == variance.shape == (x.shape[axis],), "bad statistics")
    slopes, rows = (np.moveaxis(widen(tensor), axis, -1) for tensor in (gradient, x))
    inverse_deviation, others = (variance + epsilon) ** -0.5, tuple(range(x.ndim - 1))
    normalized = (rows - mean) * inverse_deviation
    of_scale, of_offset = (slopes * normalized).sum(others), slopes.sum(others)
    if is_training:  # The statistics then depend on the input too.
        slopes = slopes - (of_offset + normalized * of_scale) / (x.size // scale.size)
    of_x = np.moveaxis(slopes * (scale * inverse_deviation), -1, axis)
    unused = zeros((), scale.dtype)
    return [of_x.astype(x.dtype, copy=False), of_scale, of_offset, unused, unused]


@op("BroadcastGradientArgs", outputs=["r0", "r1"], sizes=lambda a, b, **_: [None])
def _broadcast_axes(a: Array, b: Array) -> list[Array]:
    """Returns, for each of two shapes, the axes of their broadcast along which it has size 1."""
    shapes = integers(a), integers(b)
    rank = len(np.broadcast_shapes(*shapes))
    if shapes[0] == shapes[1]:
        return [a[:0], a[:0]]
    padded = (np.array([1] * (rank - len(shape)) + shape) for shape in shapes)
    return [np.flatnonzero(shape == 1).astype(a.dtype) for shape in padded]


@op("ConcatOffset", outputs=["offset*N"], ignore=["shape_type"], sized_by_data=False)
def _concatenation_offsets(axis: Array, *shapes: Array) -> list[Array]:
    sizes = np.stack(shapes)
    index = axis_index(axis.item(), sizes.shape[1])
    offsets = np.zeros_like(sizes)
    offsets[:, index] = splits_of(sizes[:-1, index])
    return list(offsets)


@op("StridedSliceGrad", ignore=["Index"], sizes=given_by(0), scratch=0)
@with_attributes_of(strided_slice)
def _strided_slice_gradient(
    shape: Array, begin: Array, end: Array, strides: Array, gradient: Array, **masks: int
) -> Array:
    result = zeros(integers(shape), gradient.dtype)
    strided_slice(result, begin, end, strides, **masks)[...] = gradient
    return result
