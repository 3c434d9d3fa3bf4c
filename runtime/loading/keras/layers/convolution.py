"""Convolutions and pooling. They run with channels last, which is all that TensorFlow's CPU has."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from fsio.runtime.loading.keras import functions as f
from fsio.runtime.loading.keras.shapes import replaced
from fsio.runtime.loading.keras.symbols import Symbol
from fsio.runtime.loading.keras.table import Format, Site, Sizes, layer

Padding = Literal["valid", "same", "causal", "full"]


def channels_last(x: Symbol, data_format: Format, first: int = 1) -> Symbol:
    return f.moveaxis(x, first, -1) if data_format == "channels_first" else x


def in_format(x: Symbol, data_format: Format, first: int = 1) -> Symbol:
    return f.moveaxis(x, -1, first) if data_format == "channels_first" else x


class Window(NamedTuple):
    """How a kernel moves over an image. TensorFlow has none for one axis, so that gets a second."""

    taps: list[int]
    strides: list[int]
    dilations: list[int]
    padding: str

    @staticmethod
    def of(at: Site, taps: Any, strides: Any, dilations: Any, padding: str) -> "Window":
        parts = [[1] * (at.rank == 1) + at.sizes(part) for part in (taps, strides, dilations)]
        if min(map(min, parts)) < 1:
            raise ValueError("windows, strides and dilations must be positive")
        is_shifted = at.era.is_theano and padding == "same"
        return Window(parts[0], parts[1], parts[2], "theano" if is_shifted else padding)

    @property
    def spans(self) -> list[int]:
        return [(n - 1) * gap + 1 for n, gap in zip(self.taps, self.dilations, strict=True)]

    def padded(self, x: Symbol) -> tuple[Symbol, "Window"]:
        """Adds the kinds of padding that TensorFlow's ops lack."""
        if self.padding in ("valid", "same"):
            return x, self
        pairs = [
            {"causal": [n - 1, 0], "full": [n - 1] * 2, "theano": [n // 2, (n - 1) // 2]}
            for n in self.spans
        ]
        x = f.pad(x, [[0, 0], *(pair[self.padding] for pair in pairs), [0, 0]])
        return x, self._replace(padding="valid")

    def slide(self, op: str, x: Symbol, *kernel: Symbol, depth: Any, **attributes: Any) -> Symbol:
        spans = self.spans if self.padding == "valid" else [1] * len(self.taps)
        moves = zip(x.shape[1:-1], spans, self.strides, strict=True)
        image = [None if n is None else max((n - span) // step + 1, 0) for n, span, step in moves]
        attributes |= {"strides": [1, *self.strides, 1], "padding": self.padding.upper()}
        return x.op(op, *kernel, gives=(x.shape[0], *image, depth), **attributes)


def raised(at: Site, x: Symbol, axis: int = 1) -> Symbol:
    """Gives a sequence, or its kernel, the second axis that `Window` has."""
    return f.expand_dims(x, axis) if at.rank == 1 else x


def lowered(at: Site, x: Symbol, axis: int = 1) -> Symbol:
    return f.squeeze(x, axis) if at.rank == 1 else x


def convolve(x: Symbol, kernel: Symbol, window: Window, is_depthwise: bool = False) -> Symbol:
    x, window = window.padded(x.astype(kernel.dtype))
    depth = kernel.shape[-1] * (kernel.shape[-2] if is_depthwise else 1)
    op = "DepthwiseConv2dNative" if is_depthwise else f"Conv{len(window.taps)}D"
    if op == "Conv2D":
        return window.slide(op, x, kernel, depth=depth, dilations=[1, *window.dilations, 1])
    if max(window.dilations) > 1:
        return _dilated(x, kernel, window, is_depthwise)
    if is_depthwise and len(set(window.strides)) > 1 and x.shape[1] == window.taps[0] == 1:
        window = window._replace(strides=window.strides[1:] * 2)  # TensorFlow wants them equal.
    return window.slide(op, x, kernel, depth=depth)


def _dilated(x: Symbol, kernel: Symbol, window: Window, is_depthwise: bool) -> Symbol:
    """Moves the gaps into the batch, for the ops that TensorFlow's CPU cannot dilate."""
    if max(window.strides) > 1:
        raise NotImplementedError("both strides and dilation_rate")
    paddings, crops, image = [], [], []
    for axis, (span, gap) in enumerate(zip(window.spans, window.dilations, strict=True), 1):
        added = span - 1 if window.padding == "same" else 0
        extra = (0 - x.size(axis) - added) % gap
        paddings.append([added // 2, added - added // 2 + extra])
        crops.append([0, extra])
        image.append(x.shape[axis] and x.shape[axis] + added - span + 1)
    gives = (*[None] * (x.ndim - 1), x.shape[-1])
    blocks = x.op("SpaceToBatchND", window.dilations, paddings, gives=gives)
    plain = window._replace(dilations=[1] * len(image), padding="valid")
    y = convolve(blocks, kernel, plain, is_depthwise)
    return y.op("BatchToSpaceND", window.dilations, crops, gives=(x.shape[0], *image, y.shape[-1]))


def _finished(at: Site, y: Symbol, use_bias: bool, activation: Any, data_format: Format) -> Symbol:
    if use_bias:
        y = y.op("BiasAdd", at.weight("bias", y.shape[-1:]))
    if activation in ("relu", "relu6"):  # The planner merges these into the convolution.
        y, activation = at.activation(activation)(y), None
    return at.activation(activation)(in_format(lowered(at, y), data_format))


@layer("Conv#D DepthwiseConv1D DepthwiseConv2D SeparableConv1D SeparableConv2D")
def _convolution(
    at: Site,
    x: Symbol,
    *,
    kernel_size: Sizes,
    filters: int | None = None,
    strides: Sizes = 1,
    padding: Padding = "valid",
    data_format: Format = None,
    dilation_rate: Sizes = 1,
    groups: int = 1,
    depth_multiplier: int = 1,
    activation: Any = None,
    use_bias: bool = True,
    rank: int | None = None,
) -> Symbol:
    window = Window.of(at, kernel_size, strides, dilation_rate, padding)
    x = raised(at, channels_last(x, data_format))
    taps, depth = at.sizes(kernel_size), x.shape[-1]
    if at.layer.kind.startswith("Conv"):
        kernel = at.weight("kernel", [*taps, depth and depth // groups, filters])
        y = convolve(x, raised(at, kernel, 0), window)
    else:
        kernel = at.weight("depthwise_kernel", [*taps, depth, depth_multiplier])
        y = convolve(x, raised(at, kernel, 0), window, is_depthwise=True)
    if at.layer.kind.startswith("Separable"):
        kernel = at.weight("pointwise_kernel", [*[1] * at.rank, y.shape[-1], filters])
        y = convolve(y, raised(at, kernel, 0), Window.of(at, 1, 1, 1, "valid"))
    return _finished(at, y, use_bias, activation, data_format)


@layer("Conv#DTranspose")
def _transposed(
    at: Site,
    x: Symbol,
    *,
    filters: int,
    kernel_size: Sizes,
    strides: Sizes = 1,
    padding: Literal["valid", "same"] = "valid",
    output_padding: Sizes | None = None,
    output_shape: list[int | None] | None = None,
    data_format: Format = None,
    dilation_rate: Sizes = 1,
    groups: Literal[1] = 1,
    activation: Any = None,
    use_bias: bool = True,
) -> Symbol:
    if at.era.is_theano and padding == "same":
        raise NotImplementedError("Theano's padding='same'")
    window = Window.of(at, kernel_size, strides, dilation_rate, padding)
    x = raised(at, channels_last(x, data_format)).astype(at.dtype)
    kernel = raised(at, at.weight("kernel", [*at.sizes(kernel_size), filters, x.shape[-1]]), 0)
    extras = [None] * (at.rank == 1) + at.sizes(output_padding)
    image = []
    for axis, (span, step) in enumerate(zip(window.spans, window.strides, strict=True)):
        kernel = _with_gaps(kernel, axis, window.dilations[axis])
        start = (x.size(axis + 1) - 1) * step
        least = start + (span % 2 if padding == "same" else span)
        usual = start + (step if padding == "same" else max(span, step))
        if extras[axis] is not None:
            image.append(least + extras[axis])
        elif "output_padding" not in at.layer.config and isinstance(least, int) and step > 1:
            # Keras 3 long left that setting out of its files, but the next layer may tell.
            place = axis - len(extras) - (data_format != "channels_first")
            sizes = (shape[place] for shape in at.layer.output_shapes if shape)
            image.append(next((n for n in sizes if n and least <= n < least + step), usual))
        else:
            image.append(usual)
    if output_shape:  # Keras 1 states it.
        image = output_shape[-2:] if data_format == "channels_first" else output_shape[-3:-1]
    op = "Conv3DBackpropInputV2" if at.rank == 3 else "Conv2DBackpropInput"
    shape = [x.size(0), *image, filters]
    gives = tuple(size if isinstance(size, int) else None for size in shape)
    moves = {"strides": [1, *window.strides, 1], "padding": padding.upper()}
    y = at.graph.op(op, shape, kernel, x, gives=gives, **moves)
    return _finished(at, y, use_bias, activation, data_format)


def _with_gaps(kernel: Symbol, axis: int, dilation: int) -> Symbol:
    if dilation == 1:
        return kernel
    amounts = replaced([[0, 0]] * kernel.ndim, axis, [0, 0], [0, dilation - 1])
    spread = f.pad(f.expand_dims(kernel, axis + 1), amounts)
    merged = f.reshape(spread, replaced(kernel.sizes(), axis, kernel.shape[axis] * dilation))
    return f.along(merged, axis, slice(1 - dilation))


@layer("LocallyConnected1D LocallyConnected2D")
def _locally_connected(
    at: Site,
    x: Symbol,
    *,
    filters: int,
    kernel_size: Sizes,
    strides: Sizes = 1,
    padding: Literal["valid"] = "valid",
    data_format: Format = None,
    activation: Any = None,
    use_bias: bool = True,
    implementation: Literal[1] = 1,
) -> Symbol:
    window = Window.of(at, kernel_size, strides, 1, padding)
    x = raised(at, channels_last(x, data_format))
    taps, depth = math.prod(window.taps), x.shape[-1]
    settings = {"ksizes": [1, *window.taps, 1], "rates": [1] * 4, "depth": taps * depth}
    patches = window.slide("ExtractImagePatches", x, **settings)
    image = patches.shape[3 - at.rank : 3]
    patches = f.reshape(patches, [-1, math.prod(image), taps, depth])
    patches = f.reshape(in_format(patches, data_format, 2), [-1, math.prod(image), taps * depth])
    y = f.einsum("bpi,pio->bpo", patches, at.weight("kernel", [*patches.shape[1:], filters]))
    y = in_format(f.reshape(y, [-1, *image, filters]), data_format)
    if use_bias:  # Keras reshapes this for channels first, and does not transpose it.
        y = y + f.reshape(at.weight("bias", [*image, filters]), y.shape[1:])
    return at.activation(activation)(y)


@layer("MaxPooling#D AveragePooling#D")
def _pooling(
    at: Site,
    x: Symbol,
    *,
    pool_size: Sizes = 2,
    strides: Sizes | None = None,
    padding: Literal["valid", "same"] = "valid",
    data_format: Format = None,
) -> Symbol:
    window = Window.of(at, pool_size, strides or pool_size, 1, padding)
    if window.padding == "theano":
        if max(window.strides) > 1 or not {*window.taps} <= {1, 3}:
            raise NotImplementedError("Theano's padding='same'")
        window = window._replace(padding="same")
    x = raised(at, channels_last(x, data_format))
    op = ("MaxPool" if at.layer.kind.startswith("Max") else "AvgPool") + "3D" * (at.rank == 3)
    y = window.slide(op, x, depth=x.shape[-1], ksize=[1, *window.taps, 1])
    return in_format(lowered(at, y), data_format)


@layer("GlobalMaxPooling#D GlobalAveragePooling#D")
def _global_pooling(
    at: Site,
    x: Symbol,
    mask: Symbol | None = None,
    *,
    data_format: Format = None,
    keepdims: bool = False,
) -> Any:
    is_first, mask = data_format == "channels_first", x.mask if mask is None else mask
    axes: Sequence[int] = [axis + 1 + is_first for axis in range(at.rank)]
    if mask is None or at.layer.kind != "GlobalAveragePooling1D":
        return f.reduction("Max" if "Max" in at.layer.kind else "Mean", x, axes, keepdims)
    mask = f.expand_dims(mask, 2 - is_first)
    total = f.reduction("Sum", f.where(mask, x, 0), axes, keepdims)
    return total / f.reduction("Sum", mask.astype(x.dtype), axes, keepdims)


@layer("AdaptiveMaxPooling#D AdaptiveAveragePooling#D")
def _adaptive_pooling(
    at: Site, x: Symbol, *, output_size: Sizes, data_format: Format = None
) -> Symbol:
    x, op = channels_last(x, data_format), "Max" if "Max" in at.layer.kind else "Mean"
    for axis, count in enumerate(at.sizes(output_size), 1):
        size = x.size(axis)
        spans = (slice(i * size // count, -(-(i + 1) * size // count)) for i in range(count))
        x = f.concatenate([f.reduction(op, f.along(x, axis, s), axis, True) for s in spans], axis)
    return in_format(x, data_format)
