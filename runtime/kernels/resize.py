"""Resizing images. Every method is separable: each output line blends a few input lines.

Positions are worked out in float32, as TensorFlow does, since rounding decides which line is used.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets, threads
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import resized
from fsio.runtime.kernels.common import (
    CACHED_ELEMENTS,
    FLOAT32,
    INT64,
    integers,
    require,
    round_half_away,
    widen,
)
from fsio.runtime.kernels.segments import reduce_segments

Taps = tuple[Array, Array]
"""For each output line, the input lines that it blends and their weights."""
Method = Callable[[int, int, bool, bool], Taps]

_CUBIC_TABLE_SIZE = 1024
_WORK_PER_TERM = 20
_LONG_LINE = 32
_WORTH_BLAS = 4096


def _output_size(images: Array, size: Array) -> tuple[int, int]:
    require(images.ndim == 4 and 0 not in images.shape[1:], "images must be 4-D and not empty")
    height, width = integers(size)
    require(height > 0 and width > 0, "the new size must be positive")
    reserve((len(images) or 1, height, width, images.shape[3]), FLOAT32)
    return height, width


def _scale(old: int, new: int, align_corners: bool) -> np.float32:
    ends = int(align_corners and new > 1)
    return np.float32(old - ends) / np.float32(new - ends)


def _positions(old: int, new: int, align_corners: bool, half_pixel: bool) -> Array:
    require(not (align_corners and half_pixel), "corners and pixel centers cannot both be aligned")
    shift = 0.5 * half_pixel
    return (np.arange(new, dtype=np.float32) + shift) * _scale(old, new, align_corners) - shift


def _blend(images: Array, axis: int, taps: Taps) -> Array:
    lines, weights = taps
    shape = (*images.shape[:axis], len(lines), *images.shape[axis + 1 :])
    reserve(shape, FLOAT32)
    budgets.reserve_work(lines.size * images.size // images.shape[axis])
    lines = lines.clip(0, images.shape[axis] - 1)
    starts = np.flatnonzero(np.diff(lines, axis=0, prepend=-1).any(1)).tolist()
    if math.prod(shape[axis + 1 :]) >= _LONG_LINE and math.prod(shape) > len(starts) * _WORTH_BLAS:
        return _blend_runs(images, axis, (lines, weights), starts).reshape(shape)
    # Along the width, weights are repeated per channel: a short innermost loop would be slow.
    weights = weights.T[..., None] if axis == 1 else weights.T.repeat(shape[3], 1)
    result = np.empty((*shape[:2], shape[2] * shape[3]), np.float32)
    limit = max(1, 2 * CACHED_ELEMENTS // result.shape[2])
    bands = [(*chunk, slice(None))[:2] for chunk in budgets.chunks(shape[:2], limit)]

    def blend(share: slice) -> None:
        for batch, rows in bands[share]:
            band, part = result[batch, rows], rows if axis == 1 else slice(None)
            source = images[batch] if axis == 1 else images[batch, rows]
            for tap, (line, weight) in enumerate(zip(lines.T, weights, strict=True)):
                term = source.take(line[part], axis).astype(np.float32, copy=False)
                term = term.reshape(band.shape)
                np.multiply(term, weight[part], out=term if tap else band)
                if tap:
                    band += term

    threads.spread(blend, len(bands), result.size * len(weights) * _WORK_PER_TERM)
    return result.reshape(shape)


def _blend_runs(images: Array, axis: int, taps: Taps, starts: list[int]) -> Array:
    """Each run of output lines that blend the same input lines is one matrix product."""
    (lines, weights), runs = taps, list(pairwise([*starts, len(taps[0])]))
    images = images.reshape(math.prod(images.shape[:axis]), images.shape[axis], -1)
    result = np.empty((len(images), len(lines), images.shape[2]), np.float32)

    def blend(share: slice) -> None:
        for start, stop in runs[share]:
            sources = images.take(lines[start], 1).astype(np.float32, copy=False)
            np.matmul(weights[start:stop], sources, out=result[:, start:stop])

    threads.spread(blend, len(runs), result.size * _WORK_PER_TERM)
    return result


def _resample(images: Array, rows: Taps, columns: Taps) -> Array:
    """Picking columns is the slower step, so it is done while there are fewer rows."""
    if len(rows[0]) < images.shape[1]:
        return _blend(_blend(images, 1, rows), 2, columns)
    return _blend(_blend(images, 2, columns), 1, rows)


def _linear(old: int, new: int, align_corners: bool, half_pixel: bool) -> Taps:
    positions = _positions(old, new, align_corners, half_pixel)
    below = np.floor(positions)
    lines = np.stack([below, np.ceil(positions)], 1).astype(np.int64)
    return lines, np.stack([1 - (positions - below), positions - below], 1)


def _keys_cubic(x: Array, a: float = -0.5) -> Array:
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a
    return np.where(x < 1, near, far) * (x < 2)


def _cubic(old: int, new: int, align_corners: bool, half_pixel: bool) -> Taps:
    """With half-pixel centers, lines beyond the edge are left out; otherwise the edge repeats."""
    positions = _positions(old, new, align_corners, half_pixel)[:, None]
    below, steps = np.floor(positions), np.arange(-1, 3, dtype=np.float32)
    fraction = np.rint((positions - below) * _CUBIC_TABLE_SIZE) / _CUBIC_TABLE_SIZE
    lines = (below + steps).astype(np.int64)
    if not half_pixel:
        return lines, _keys_cubic(np.abs(steps - fraction), -0.75)
    weights = _keys_cubic(np.abs(steps - fraction)) * ((lines >= 0) & (lines < old))
    return lines, weights / weights.sum(1, keepdims=True)


def _area(old: int, new: int, align_corners: bool, _half_pixel: bool) -> Taps:
    scale = _scale(old, new, align_corners)
    edges = np.arange(new + 1, dtype=np.float32)[:, None] * scale
    lines = np.floor(edges[:-1]) + np.arange(np.ceil(scale) + 1, dtype=np.float32)
    overlap = np.minimum(lines + 1, edges[1:]) - np.maximum(lines, edges[:-1])
    lines = np.minimum(lines, np.ceil(edges[1:]) - 1)  # A weight of 0 would not stop a NaN.
    return lines.astype(np.int64), overlap.clip(min=0) / scale


def _resizer(method: Method) -> Callable[..., Array]:
    def kernel(
        images: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
    ) -> Array:
        height, width = _output_size(images, size)
        if (height, width) == images.shape[1:3] and method is not _area:
            return images.astype(np.float32, copy=False)
        rows = method(images.shape[1], height, align_corners, half_pixel_centers)
        columns = method(images.shape[2], width, align_corners, half_pixel_centers)
        return _resample(images, rows, columns)

    return kernel


op("ResizeBilinear", sizes=resized, scratch=16)(_resizer(_linear))
op("ResizeBicubic", sizes=resized, scratch=16)(_resizer(_cubic))
op("ResizeArea", sizes=resized, scratch=16)(_resizer(_area))


def _nearest_lines(old: int, new: int, align_corners: bool, half_pixel: bool) -> Array:
    require(not (align_corners and half_pixel), "corners and pixel centers cannot both be aligned")
    centers = np.arange(new, dtype=np.float32) + 0.5 * half_pixel
    positions = centers * _scale(old, new, align_corners)
    nearest = round_half_away(positions) if align_corners else positions
    return np.minimum(nearest.astype(np.int64), old - 1)


@op("ResizeNearestNeighbor", sizes=resized, scratch=16)
def _nearest(
    images: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    lines = partial(_nearest_lines, align_corners=align_corners, half_pixel=half_pixel_centers)
    rows, columns = map(lines, images.shape[1:3], _output_size(images, size))
    if len(rows) < images.shape[1]:
        return images.take(rows, 1).take(columns, 2)
    return images.take(columns, 2).take(rows, 1)


def _spread(gradient: Array, size: Array, taps_of: Callable[[int, int], Taps]) -> Array:
    """Undoes the blending: each line's gradient goes back to the lines that it came from."""
    for axis, old in enumerate(_output_size(gradient, size), 1):
        lines, weights = taps_of(old, gradient.shape[axis])
        shares = widen(gradient).swapaxes(0, axis)[:, None] * weights[..., None, None, None]
        rows = shares.reshape(lines.size, *shares.shape[2:])
        gradient = reduce_segments(np.add, rows, lines.clip(0, old - 1).ravel(), old, 0)
        gradient = gradient.swapaxes(0, axis)
    return gradient


@op("ResizeBilinearGrad", sized_by_data=False)
def _linear_gradient(
    gradient: Array, images: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    def taps(old: int, new: int) -> Taps:
        return _linear(old, new, align_corners, half_pixel_centers)

    return _spread(gradient, np.array(images.shape[1:3]), taps).astype(images.dtype)


@op("ResizeNearestNeighborGrad", sizes=resized)
def _nearest_gradient(
    gradient: Array, size: Array, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Array:
    def taps(old: int, new: int) -> Taps:
        lines = _nearest_lines(old, new, align_corners, half_pixel_centers)
        return lines[:, None], np.ones((new, 1), np.float32)

    return _spread(gradient, size, taps).astype(gradient.dtype)


def _lanczos(radius: int) -> Callable[[Array], Array]:
    return lambda x: np.sinc(x) * np.sinc(x / radius) * (x <= radius)


def _mitchell(x: Array) -> Array:
    near, far = (7 / 6 * x - 2) * x * x + 8 / 9, ((-7 / 18 * x + 2) * x - 10 / 3) * x + 16 / 9
    return np.where(x < 1, near, far) * (x < 2)


Filter = Literal[
    "lanczos1", "lanczos3", "lanczos5", "gaussian", "box", "triangle", "keyscubic", "mitchellcubic"
]
# Each filter's radius, and its weight at a distance.
_FILTERS: dict[Filter, tuple[float, Callable[[Array], Array]]] = {
    "lanczos1": (1, _lanczos(1)),
    "lanczos3": (3, _lanczos(3)),
    "lanczos5": (5, _lanczos(5)),
    "gaussian": (1.5, lambda x: np.exp(-2 * x * x) * (x < 1.5)),
    "box": (1, lambda x: np.heaviside(0.5 - x, 0.5)),
    "triangle": (1, lambda x: np.maximum(1 - x, 0)),
    "keyscubic": (2, _keys_cubic),
    "mitchellcubic": (2, _mitchell),
}


def _filtered(old: int, new: int, scale: Array, shift: Array, name: Filter, smooth: bool) -> Taps:
    require(scale > 0, "the scale must be positive")
    radius, weight_at = _FILTERS[name]
    stretch = np.maximum(1 / scale, 1) if smooth else np.float32(1)
    count = int(min(2 * np.ceil(radius * stretch) + 1, old))
    reserve((new, count), INT64)
    centers = (np.arange(new, dtype=np.float32)[:, None] + 0.5) * (1 / scale) - 1 / scale * shift
    first = np.ceil(centers - radius * stretch - 0.5).clip(0, old - 1)
    lines = first + np.arange(count, dtype=np.float32)
    weights = weight_at(np.abs((lines + 0.5 - centers) * (1 / stretch))) * (lines < old)
    total = weights.sum(1, keepdims=True)
    usable = (centers >= 0) & (centers <= old) & (np.abs(total) > 1e-35)
    return lines.astype(np.int64), np.where(usable, weights / total, 0).astype(np.float32)


@op("ScaleAndTranslate", sizes=resized, scratch=16)
def _scale_and_translate(
    images: Array,
    size: Array,
    scale: Array,
    translation: Array,
    *,
    kernel_type: Filter = "lanczos3",
    antialias: bool = True,
) -> Array:
    axes = zip(images.shape[1:3], _output_size(images, size), scale, translation, strict=True)
    return _resample(images, *(_filtered(*axis, kernel_type, antialias) for axis in axes))
