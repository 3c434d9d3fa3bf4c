"""The compound ops that TensorFlow's `optimize_for_inference` leaves in frozen graphs."""

from typing import Literal

from fsio.checkpoint.dtypes import Array
from fsio.runtime.registry import op, ops

Mirror = Literal["REFLECT", "SYMMETRIC"]
Padding = Literal["SAME", "VALID"]


def _run(name: str, *inputs: Array, **attributes: object) -> Array:
    result: Array = ops()[name].bind(attributes)(*inputs)
    return result


@op("FusedPadConv2D")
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


@op("FusedResizeAndPadConv2D")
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
