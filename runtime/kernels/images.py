"""Sampling images at computed positions, cutting them into patches, and adjusting colour."""

import math
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets, threads
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import Known, Sizes, axis_by_axis, like
from fsio.runtime.kernels import windows
from fsio.runtime.kernels.common import (
    CACHED_ELEMENTS,
    FLOAT32,
    check_indices,
    integers,
    require,
    round_half_away,
    widened,
    zeros,
)

FillMode = Literal["CONSTANT", "REFLECT", "WRAP", "NEAREST"]

_WORK_PER_SAMPLE = 100
_MANY_CHANNELS = 64
_MOST_TERMS = 64


def _sample(images: Array, which: Array, y: Array, x: Array, linear: bool, fill: float) -> Array:
    """Returns the colours at fractional positions. Pixels beyond the edges count as `fill`."""
    _, height, width, depth = images.shape
    pixels = images.reshape(-1, depth)

    def at(row: Array, column: Array, which: Array = which) -> Array:
        inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        flat = (which * height + row.astype(np.int64)) * width + column.astype(np.int64)
        colours = pixels.take(flat, 0, mode="clip").astype(np.float32, copy=False)
        colours[~inside] = fill
        return colours

    def between(low: Array, high: Array, position: Array) -> Array:
        high -= low
        high *= (position - np.floor(position))[..., None]
        return np.add(low, high, out=high)

    if not linear:
        return at(round_half_away(y), round_half_away(x))
    left, right = np.floor(x), np.ceil(x)
    if depth >= _MANY_CHANNELS:  # A product for each pixel is then cheaper than nine passes.
        down, across = (
            np.stack([1 - part, part], -1)
            for part in np.broadcast_arrays(y - np.floor(y), x - left)
        )
        weights = (down[..., None] * across[..., None, :]).reshape(*down.shape[:-1], 1, 4)
        rows = np.stack([np.floor(y), np.floor(y), np.ceil(y), np.ceil(y)], -1)
        corners = at(rows, np.stack([left, right, left, right], -1), which[..., None])
        return np.matmul(weights, corners)[..., 0, :]
    above, below = (between(at(row, left), at(row, right), x) for row in (np.floor(y), np.ceil(y)))
    return between(above, below, y)


def _shares(positions: Array, size: int) -> list[tuple[slice, Array]]:
    """Returns, for each box, the lines that it meets, and how much of each its positions take."""
    firsts = np.floor(positions.min(1, initial=size - 1, where=positions >= 0))
    counts = np.maximum(np.ceil(positions.max(1)) - firsts, 0) + 1
    reserve((*positions.shape, int(counts.max())), FLOAT32)
    offsets = (positions - firsts[:, None])[..., None]
    weights = np.maximum(1 - abs(offsets - np.arange(counts.max(), dtype=np.float32)), 0)
    boxes = zip(map(int, firsts), map(int, counts), weights, strict=True)
    return [(slice(first, first + count), own[:, :count]) for first, count, own in boxes]


def _crop_by_products(images: Array, which: Array, y: Array, x: Array, crops: Array) -> Array:
    downs, acrosses = _shares(y, images.shape[1]), _shares(x, images.shape[2])

    def crop(share: slice) -> None:
        for box in range(share.start, share.stop):
            budgets.check_time()
            (rows, down), (columns, across) = downs[box], acrosses[box]
            part = images[which[box].item(), rows, columns].astype(np.float32, copy=False)
            blended = down @ part.reshape(len(part), -1)
            np.matmul(across, blended.reshape(len(down), *part.shape[1:]), out=crops[box])

    threads.spread(crop, len(crops), crops.size * _WORK_PER_SAMPLE)
    return crops


def _cropped(images: Known, boxes: Known, which: Known, size: Known, **_: object) -> Sizes:
    return boxes.shape[0], *size.items, images.shape[3]


@op("CropAndResize", sizes=_cropped, scratch=8)
def _crop_and_resize(
    images: Array,
    boxes: Array,
    which: Array,
    size: Array,
    *,
    method: Literal["bilinear", "nearest"] = "bilinear",
    extrapolation_value: float = 0.0,
) -> Array:
    (count, height, width, depth), (rows, columns) = images.shape, integers(size)
    require(min(rows, columns, height, width, depth) > 0, "sizes must be positive")
    if not boxes.size and not which.size:
        return zeros((0, rows, columns, depth), FLOAT32)
    require(boxes.shape == (which.size, 4), "there must be one box for each index")
    require(np.isfinite(boxes).all(), "boxes must be finite")
    check_indices(which, count, "image")
    reserve((len(boxes), rows, columns, depth + 2), FLOAT32)

    def positions(start: Array, stop: Array, old: int, new: int) -> Array:
        """A position outside the image moves well outside, so that it blends with nothing."""
        if new == 1:
            spread = 0.5 * (start + stop) * (old - 1)
        else:
            step = (stop - start) * (old - 1) / (new - 1)
            spread = start * (old - 1) + np.arange(new, dtype=np.float32) * step
        return np.where((spread < 0) | (spread > old - 1), np.float32(-2), spread)

    top, left, bottom, right = boxes.T[..., None]
    y, x = positions(top, bottom, height, rows), positions(left, right, width, columns)
    which = which.astype(np.int64).reshape(-1, 1, 1)
    images, linear = np.ascontiguousarray(images), method == "bilinear"
    crops = np.empty((len(boxes), rows, columns, depth), np.float32)
    # On a map of features, two products are quicker while boxes are small. They would spread a NaN.
    terms = (abs(right - left) * width + 2) * (1 + (abs(bottom - top) * height + 2) / columns)
    suits_products = linear and depth >= _MANY_CHANNELS and terms.mean() < _MOST_TERMS
    if suits_products and not extrapolation_value and np.isfinite(images).all():
        return _crop_by_products(images, which, y, x, crops)
    together = 1 + 2 * CACHED_ELEMENTS // crops[0].size

    def crop(share: slice) -> None:
        for first in range(share.start, share.stop, together):
            few = slice(first, min(first + together, share.stop))
            places = which[few], y[few, :, None], x[few, None]
            crops[few] = _sample(images, *places, linear, extrapolation_value)

    threads.spread(crop, len(boxes), crops.size * _WORK_PER_SAMPLE)
    return crops


def _folded(position: Array, size: int, mode: FillMode) -> Array:
    """Brings positions beyond the edges back inside."""
    if mode == "CONSTANT":
        return position
    below, above = position < 0, position > size - 1
    if mode == "REFLECT":
        phase = np.fmod(position, 2 * size)
        mirrored = np.where(phase < -size, phase + 2 * size, -phase - 1)
        beyond = np.where(phase >= size, 2 * size - phase - 1, phase)
        position = np.select([below, above], [mirrored, beyond], position)
    elif mode == "WRAP" and size > 1:
        laps = np.trunc(position / (size - 1))
        position = position - size * np.select([below, above], [laps - 1, laps], 0)
    return position.clip(0, size - 1)


@op(
    "ImageProjectiveTransformV2",
    "ImageProjectiveTransformV3",
    ignore=["dtype"],
    sized_by_data=False,
)
def _transform(
    images: Array,
    transforms: Array,
    size: Array,
    fill: Array | None = None,
    *,
    interpolation: Literal["NEAREST", "BILINEAR"],
    fill_mode: FillMode = "CONSTANT",
) -> Array:
    (count, height, width, depth), (rows, columns) = images.shape, integers(size)
    require(transforms.shape in ((1, 8), (count, 8)), "there must be 8 numbers for each image")
    require(min(rows, columns) > 0, "sizes must be positive")
    reserve((count or 1, rows, columns, depth + 2), FLOAT32)
    a0, a1, a2, b0, b1, b2, c0, c1 = transforms.T[..., None, None]
    y, x = np.arange(rows, dtype=np.float32)[:, None], np.arange(columns, dtype=np.float32)
    divisor = c0 * x + c1 * y + 1
    sources = ((b0 * x + b1 * y + b2) / divisor, height), ((a0 * x + a1 * y + a2) / divisor, width)
    y, x = (np.where(divisor == 0, np.float32(-2), _folded(*s, fill_mode)) for s in sources)
    which = np.arange(count).reshape(-1, 1, 1)
    y, x, which = np.broadcast_arrays(y, x, which)
    background = 0 if fill is None else fill.item()
    return _sample(images, which, y, x, interpolation == "BILINEAR", background).astype(
        images.dtype
    )


@op("ExtractImagePatches", "ExtractVolumePatches", sizes=axis_by_axis, scratch=16)
def _patches(
    x: Array,
    *,
    ksizes: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Literal["SAME", "VALID"],
    rates: tuple[int, ...] = (1, 1, 1, 1, 1),
) -> Array:
    require(len(ksizes) == len(strides) == x.ndim, "there must be a size and stride for each axis")
    require(min(ksizes + strides + rates) > 0, "sizes, strides and rates must be positive")
    space = slice(1, x.ndim - 1)
    axes = windows.axes_of(x.shape[space], ksizes[space], strides[space], rates[space], padding, ())
    shape = (len(x), *windows.positions(axes), math.prod(ksizes[1:-1]) * x.shape[-1])
    reserve(shape, x.dtype)
    return windows.patches(windows.padded(x, axes), axes).reshape(shape)


def _hue(rgb: Array) -> tuple[Array, Array, Array]:
    """Returns the hue in [0, 1), the largest channel, and its distance from the smallest."""
    red, green, blue = np.moveaxis(rgb, -1, 0)
    value = np.maximum(np.maximum(red, green), blue)
    chroma = value - np.minimum(np.minimum(red, green), blue)
    sixths = np.select(
        [chroma <= 0, red == value, green == value],
        [0, (green - blue) / chroma, (blue - red) / chroma + 2],
        (red - green) / chroma + 4,
    )
    return np.where(sixths < 0, sixths / 6 + 1, sixths / 6), value, chroma


def _colour(hue: Array, value: Array, chroma: Array) -> Array:
    sixths = hue * 6
    shares = np.stack([abs(sixths - 3) - 1, 2 - abs(sixths - 2), 2 - abs(sixths - 4)], -1)
    return (value - chroma)[..., None] + chroma[..., None] * shares.clip(0, 1)


@op("RGBToHSV", sizes=like(0))
@widened
def _rgb_to_hsv(rgb: Array) -> Array:
    hue, value, chroma = _hue(rgb)
    return np.stack([hue, np.where(value > 0, chroma / value, 0), value], -1)


@op("HSVToRGB", sizes=like(0))
@widened
def _hsv_to_rgb(hsv: Array) -> Array:
    hue, saturation, value = np.moveaxis(hsv, -1, 0)
    return _colour(hue, value, saturation * value)


@op("AdjustHue", sizes=like(0))
@widened
def _adjust_hue(rgb: Array, delta: Array) -> Array:
    hue, value, chroma = _hue(rgb)
    return _colour((hue + delta.item()) % 1, value, chroma)


@op("AdjustSaturation", sizes=like(0))
@widened
def _adjust_saturation(rgb: Array, scale: Array) -> Array:
    hue, saturation, value = np.moveaxis(_rgb_to_hsv(rgb), -1, 0)
    return _colour(hue, value, (saturation * scale.item()).clip(0, 1) * value)


@op("AdjustContrastv2", sizes=like(0))
@widened
def _adjust_contrast(images: Array, factor: Array) -> Array:
    if not images.size:
        return images
    mean = images.mean((-3, -2), np.float64, keepdims=True).astype(images.dtype)
    return (images - mean) * factor.item() + mean
