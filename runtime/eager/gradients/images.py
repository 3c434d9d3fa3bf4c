"""Convolution, pooling and resizing."""

from functools import partial
from typing import Any

from fsio.runtime.eager.gradients.common import Gradients, each, shape_of
from fsio.runtime.eager.rules import Operation, missing_rule, rule
from fsio.runtime.eager.tensor import Tensor, ops

# A convolution and its two gradients are one trilinear form, so each is the others' gradient.
_CONVOLUTIONS = [
    ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"),
    ("Conv3D", "Conv3DBackpropInputV2", "Conv3DBackpropFilterV2"),
    (
        "DepthwiseConv2dNative",
        "DepthwiseConv2dNativeBackpropInput",
        "DepthwiseConv2dNativeBackpropFilter",
    ),
]


def _convolution(family: tuple[str, str, str], op: Operation, g: Tensor) -> Gradients:
    forward, to_image, to_filter = (partial(ops[name], **op.attributes) for name in family)
    if op.type == family[0]:
        x, w = op.inputs
        return each(op, lambda: to_image(shape_of(x), w, g), lambda: to_filter(x, shape_of(w), g))
    if op.type == family[1]:
        _, w, y = op.inputs
        return each(op, None, lambda: to_filter(g, shape_of(w), y), lambda: forward(g, w))
    x, _, y = op.inputs
    return each(op, lambda: to_image(shape_of(x), g, y), None, lambda: forward(x, g))


for _family in _CONVOLUTIONS:
    rule(*_family)(partial(_convolution, _family))


@rule("AvgPool", "AvgPool3D")
def _average_pool(op: Operation, g: Tensor) -> Tensor:
    return ops[f"{op.type}Grad"](shape_of(op.inputs[0]), g, **op.attributes)


@rule("AvgPoolGrad", "AvgPool3DGrad")
def _average_pool_gradient(op: Operation, g: Tensor) -> Gradients:
    return None, ops[op.type.removesuffix("Grad")](g, **op.attributes)


@rule("MaxPool", "MaxPool3D", "MaxPoolV2")
def _max_pool(op: Operation, g: Tensor) -> Tensor:
    name = "MaxPoolGradV2" if op.type == "MaxPoolV2" else f"{op.type}Grad"
    x, *window = op.inputs
    return ops[name](x, op.outputs[0], g, *window, **op.attributes)


@rule("MaxPoolGrad", "MaxPool3DGrad", "MaxPoolGradV2")
def _max_pool_gradient(op: Operation, g: Tensor) -> Gradients:
    x, y, _, *sizes = op.inputs
    if op.attributes["padding"] == "EXPLICIT":
        raise missing_rule("MaxPoolGrad with explicit padding")
    window: dict[str, Any] = dict(zip(("ksize", "strides"), sizes, strict=False))
    window = {name: window.get(name, op.attributes.get(name)) for name in ("ksize", "strides")}
    _, winners = ops.MaxPoolWithArgmax(
        x, include_batch_in_index=True, padding=op.attributes["padding"], **window
    )
    return ops.ZerosLike(x), ops.ZerosLike(y), ops.GatherV2(ops.Reshape(g, [-1]), winners, 0)


@rule("ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor", "ScaleAndTranslate")
def _resize(op: Operation, g: Tensor) -> Gradients:
    """Along each axis a resize is a matrix, which resizing the identity reveals."""
    images, size, *placement = op.inputs

    def matrix(axis: int) -> Tensor:
        old = shape_of(images)[1 + axis]
        identity = ops.OneHot(ops.Range(0, old, 1), old, 1.0, 0.0)[None, :, None, :]
        along = [[vector[axis], still] for vector, still in zip(placement, (1, 0), strict=False)]
        resized = ops[op.type](identity, [size[axis], 1], *along, **op.attributes)
        return ops.Cast(resized[0, :, 0], DstT=g.dtype)

    g = ops.Einsum([g, matrix(0)], equation="nhwc,hi->niwc")
    g = ops.Einsum([g, matrix(1)], equation="niwc,wj->nijc")
    return [ops.Cast(g, DstT=images.dtype)]
