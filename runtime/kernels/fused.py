"""The compound ops that TensorFlow's graph optimizers leave in frozen graphs."""

from typing import Literal

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import UnimplementedError
from fsio.runtime.core.registry import OPS, op
from fsio.runtime.kernels.common import require

Mirror = Literal["REFLECT", "SYMMETRIC"]
Padding = Literal["SAME", "VALID"]

_ACTIVATIONS = ("Relu", "Relu6", "Elu", "Tanh", "Sigmoid")


def _run(name: str, *inputs: Array, **attributes: object) -> Array:
    result: Array = OPS[name].bind(attributes)(*inputs)
    return result


@op("FusedPadConv2D", sized_by_data=False, scratch=16)
def _pad_and_convolve(
    x: Array,
    margins: Array,
    filters: Array,
    *,
    mode: Mirror,
    strides: tuple[int, ...],
    padding: Padding,
) -> Array:
    padded = _run("MirrorPad", x, margins, mode=mode)
    return _run("Conv2D", padded, filters, strides=strides, padding=padding)


@op("FusedResizeAndPadConv2D", sized_by_data=False, scratch=48)
def _resize_pad_and_convolve(
    x: Array,
    size: Array,
    margins: Array,
    filters: Array,
    *,
    mode: Mirror,
    strides: tuple[int, ...],
    padding: Padding,
    resize_align_corners: bool = False,
) -> Array:
    resized = _run("ResizeBilinear", x, size, align_corners=resize_align_corners).astype(x.dtype)
    return _pad_and_convolve(resized, margins, filters, mode=mode, strides=strides, padding=padding)


def _follow(
    y: Array, operands: tuple[Array, ...], stages: tuple[str, ...], epsilon: float, alpha: float
) -> Array:
    """Applies the ops that were merged into a layer. Each takes its operands from the front."""
    for stage in stages:
        if stage in ("BiasAdd", "Add"):
            y, operands = _run(stage, y, operands[0]), operands[1:]
        elif stage == "FusedBatchNorm":
            y = OPS[stage].kernel(y, *operands[:4], epsilon=epsilon, is_training=False)[0]
            operands = operands[4:]
        elif stage == "LeakyRelu":
            y = _run(stage, y, alpha=alpha)
        elif stage in _ACTIVATIONS:
            y = _run(stage, y)
        else:
            raise UnimplementedError(f"a layer that is fused with {stage} is not supported")
    require(not operands, "the layer has more inputs than its fused ops take")
    return y


@op("_FusedMatMul", ignore=["num_args"], sized_by_data=False, scratch=16)
def _dense_layer(
    x: Array,
    weights: Array,
    *operands: Array,
    transpose_a: bool = False,
    transpose_b: bool = False,
    fused_ops: tuple[str, ...] = (),
    epsilon: float = 1e-4,
    leakyrelu_alpha: float = 0.2,
) -> Array:
    y = _run("MatMul", x, weights, transpose_a=transpose_a, transpose_b=transpose_b)
    return _follow(y, operands, fused_ops, epsilon, leakyrelu_alpha)


@op(
    "_FusedConv2D",
    ignore=["TArgs", "num_args", "num_host_args", "use_cudnn_on_gpu"],
    sized_by_data=False,
    scratch=16,
)
def _convolution_layer(
    x: Array,
    filters: Array,
    *operands: Array,
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID", "EXPLICIT"],
    explicit_paddings: tuple[int, ...] = (),
    data_format: Literal["NHWC"] = "NHWC",
    filter_format: Literal["HWIO"] = "HWIO",
    dilations: tuple[int, ...] = (1, 1, 1, 1),
    fused_ops: tuple[str, ...] = (),
    epsilon: float = 1e-4,
    leakyrelu_alpha: float = 0.2,
) -> Array:
    window = {"strides": strides, "dilations": dilations, "explicit_paddings": explicit_paddings}
    y = _run("Conv2D", x, filters, padding=padding, **window)
    return _follow(y, operands, fused_ops, epsilon, leakyrelu_alpha)
