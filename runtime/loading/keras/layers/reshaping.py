"""Layers that move, repeat, add or drop elements."""

from typing import Any

from fsio.runtime.loading.keras import functions as f
from fsio.runtime.loading.keras.layers.convolution import channels_last, in_format
from fsio.runtime.loading.keras.shapes import product
from fsio.runtime.loading.keras.symbols import BOOL, Symbol
from fsio.runtime.loading.keras.table import Format, Site, Sizes, layer

Margins = int | list[int] | list[list[int]]


@layer("Reshape")
def _reshape(at: Site, x: Symbol, *, target_shape: list[int]) -> Symbol:
    total, rest = product(x.shape[1:]), product([n for n in target_shape if n != -1])
    sizes = [total // rest if n == -1 and total else n for n in target_shape]
    if total and product(sizes) != total:
        raise ValueError(f"it cannot give {x.shape[1:]} the shape {target_shape}")
    return f.reshape(x, [x.size(0), *sizes])


@layer("Flatten")
def _flatten(at: Site, x: Symbol, *, data_format: Format = None) -> Symbol:
    return _reshape(at, channels_last(x, data_format) if x.ndim > 1 else x, target_shape=[-1])


@layer("Permute")
def _permute(at: Site, x: Symbol, *, dims: list[int]) -> Symbol:
    return f.transpose(x, [0, *dims])


@layer("RepeatVector")
def _repeat_vector(at: Site, x: Symbol, *, n: int) -> Symbol:
    return f.tile(f.expand_dims(x, 1), [1, n, 1])


def _margins(at: Site, margins: Any, data_format: Format) -> list[list[int]]:
    """Returns the amounts before and after each axis."""
    if at.rank == 1 and isinstance(margins, list) and len(margins) == 2:
        margins = [margins]
    pairs = [pair if isinstance(pair, list) else [pair, pair] for pair in at.sizes(margins)]
    return [[0, 0], [0, 0], *pairs] if data_format == "channels_first" else [[0, 0], *pairs, [0, 0]]


@layer("ZeroPadding#D")
def _zero_padding(at: Site, x: Symbol, *, padding: Margins, data_format: Format = None) -> Symbol:
    return f.pad(x, _margins(at, padding, data_format))


@layer("Cropping#D")
def _cropping(at: Site, x: Symbol, *, cropping: Margins, data_format: Format = None) -> Symbol:
    return x[tuple(slice(a, -b or None) for a, b in _margins(at, cropping, data_format))]


@layer("UpSampling#D")
def _up_sampling(
    at: Site,
    x: Symbol,
    *,
    size: Sizes = 2,
    data_format: Format = None,
    interpolation: str = "nearest",
) -> Symbol:
    x, factors = channels_last(x, data_format), list(enumerate(at.sizes(size), 1))
    if interpolation == "nearest":
        for axis, factor in factors:
            x = f.repeat(x, factor, axis)
        return in_format(x, data_format)
    image = [x.size(axis) * factor for axis, factor in factors]
    if interpolation == "bilinear" and not at.era.is_tensorflows:
        return in_format(x.op("ResizeBilinear", image), data_format)  # Pixels had no centres yet.
    return in_format(f.resize(x, image, interpolation), data_format)


@layer("TimeDistributed", casts=False)
def _time_distributed(at: Site, x: Symbol, mask: Symbol | None = None) -> Symbol:
    """Takes all the steps as one batch."""

    def merged(steps: Symbol) -> Symbol:
        return f.reshape(steps, [-1, *steps.sizes()[2:]])

    def parted(batch: Symbol) -> Symbol:
        return f.reshape(batch, [x.size(0), x.size(1), *batch.sizes()[1:]])

    mask = x.mask if mask is None else mask.astype(BOOL)
    inner_mask = merged(mask) if mask is not None and mask.ndim > 2 else None
    y = at.model.apply(at.layer.inner["layer"], merged(x).masked(inner_mask))
    if at.era.major < 3 and y.mask is not None:
        mask = parted(y.mask)
    elif at.era.major < 3 and mask is not None and mask.ndim > 2:
        mask = f.reduction("Any", mask, list(range(2, mask.ndim)))
    return parted(y).masked(None if at.era.has_masks_end else mask)
