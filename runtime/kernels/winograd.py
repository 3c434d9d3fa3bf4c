"""Convolution by a constant filter of three rows, in half the multiplications.

This is Winograd's F(4, 3) down the image, and a plain convolution across it. Six mixtures of six
rows each meet one row of a transformed filter, and their results mix into four rows. Transforming
both axes would save more multiplications, but cost more passes and more accuracy.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets, calls
from fsio.runtime.core.budgets import reserve
from fsio.runtime.kernels import windows
from fsio.runtime.kernels.matmul import multiply
from fsio.runtime.kernels.windows import Axis

_ROWS, _MIXTURES = 4, 6
# With infinity, these points round less than the usual 0, 1, -1, 2 and -2.
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
_LEAST_CHANNELS = 16
_LEAST_PATCHES = 40
"""With fewer for each mixture, reading a filter of twice the size costs more than it saves."""
_FEW_PATCHES = 256
"""With fewer, threads do better to divide the mixtures than the image."""
_BAND_BYTES = 256 << 10
_MIN_ROWS = 800
_FEW_CHANNELS = 64


def _powers(count: int) -> Array:
    """Returns the matrix that evaluates a polynomial of `count` terms at each point."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _transforms(filters: Array) -> tuple[Array, Array, Array]:
    """Returns the matrix that mixes the input's rows, the filter's mixtures, and what unmixes."""
    windows.require_finite(filters)
    budgets.current().keep(2 * filters.nbytes)
    mixed = _powers(3).astype(np.float32) @ filters.reshape(3, -1)
    return (
        np.linalg.inv(_powers(_MIXTURES)).T.astype(np.float32, order="C"),
        mixed.reshape(_MIXTURES, -1, filters.shape[-1]),
        _powers(_ROWS).T.astype(np.float32, order="C"),
    )


def suits(filters: Array, attributes: Mapping[str, Any]) -> bool:
    """Returns whether `Convolution` can stand in for a Conv2D with its channels last."""
    return (
        filters.dtype == np.float32
        and len(filters) == 3
        and min(filters.shape[2:]) >= _LEAST_CHANNELS
        and attributes["strides"] == attributes["dilations"] == (1, 1, 1, 1)
    )


class Convolution:
    """Stands in for `kernel`, to which it leaves small images and all that is odd or not finite."""

    def __init__(
        self, kernel: Callable[[Array, Array], Array], filters: Array, attributes: Mapping[str, Any]
    ) -> None:
        self._kernel, self._transforms = kernel, cache(partial(_transforms, filters))
        explicit = windows.spatial(attributes["explicit_paddings"], "NHWC", 2)
        self._window = filters.shape[:2], (1, 1), (1, 1), attributes["padding"], explicit

    def __call__(self, x: Array, filters: Array) -> Array:
        if x.shape[3:] == filters.shape[2:3] and x.dtype == filters.dtype and x.size:
            down, across = windows.axes_of(x.shape[1:3], *self._window)
            patches = len(x) * (down.positions // _ROWS) * across.positions
            if patches >= _FEW_PATCHES or (
                patches >= _LEAST_PATCHES and x.shape[3] > _FEW_CHANNELS
            ):
                with suppress(FloatingPointError):
                    return self._convolve(x, down, across)
        return self._kernel(x, filters)

    def _convolve(self, x: Array, down: Axis, across: Axis) -> Array:
        mix, filters, unmix = self._transforms()
        _, depth, features = filters.shape
        shape = (len(x), down.positions, across.positions, features)
        reserve(shape, x.dtype)
        out = calls.empty(shape, x.dtype)
        work = out.size * depth * _MIXTURES // _ROWS
        budgets.reserve_work(work)

        def convolve_band(band: Array, _: Sequence[Axis], where: tuple[slice, slice]) -> None:
            band, (images, tiles) = calls.contiguous(band), where
            products = _products(band, across, mix, filters)[..., : across.positions * features]
            results = out[images, tiles.start * _ROWS : tiles.stop * _ROWS]
            whole, rest = divmod(results.shape[1], _ROWS)
            if whole:
                rows = results[:, : whole * _ROWS].reshape(len(band), whole, _ROWS, -1)
                calls.run(np.matmul, unmix, products[:, :whole], out=rows)
            if rest:
                last = results[:, -rest:].reshape(len(band), rest, -1)
                calls.run(np.matmul, unmix[:rest], products[:, whole], out=last)

        tiled = down._replace(taps=_MIXTURES, stride=_ROWS, after=down.after + _ROWS - 1)
        row_bytes = _MIXTURES * across.padded_size * x.shape[-1] * x.itemsize
        most = max(_BAND_BYTES // row_bytes, _MIN_ROWS // across.padded_size)
        unpadded = across._replace(before=0, after=0)  # It is cheaper to pad the mixtures.
        is_small = len(x) * tiled.positions * across.positions < _FEW_PATCHES
        windows.each_band(convolve_band, x, (tiled, unpadded), most, 0 if is_small else work)
        return out


def _products(band: Array, across: Axis, mix: Array, filters: Array) -> Array:
    """Mixes a band's rows, and convolves them across. Returns (image, tile, mixture, row).

    Each mixture's rows are laid end to end, with zeros between, and treated as one. So each row of
    the result may end in a few pixels of junk.
    """
    images, height, width, channels = band.shape
    (_, depth, features), tiles, taps = filters.shape, height // _ROWS, across.taps
    lines, gap = images * tiles, across.before + across.after
    pixels = lines * across.padded_size
    spare = -(-(gap + 2 * taps) // across.padded_size)
    reserve((_MIXTURES, lines + spare, across.padded_size, depth + features), band.dtype)
    mixed = calls.empty((_MIXTURES, lines + spare, across.padded_size, channels), band.dtype)

    def by_tile(mixtures: Array) -> Array:
        return np.moveaxis(mixtures.reshape(_MIXTURES, images, tiles, -1), 0, 2)

    image, row, _, size = band.strides
    shape = (images, tiles, _MIXTURES, width * channels)
    rows = as_strided(band, shape, (image, _ROWS * row, row, size))
    calls.copy(np.zeros((), band.dtype), mixed[:, :, :gap])
    calls.run(np.matmul, mix, rows, out=by_tile(mixed[:, :lines, gap:]))
    windows.require_finite(mixed[1, :lines])  # It has some of each row that feeds several results.

    count, end_to_end = -(-pixels // taps) * taps, mixed.reshape(_MIXTURES, -1, channels)
    patches = as_strided(
        end_to_end[:, across.after :], (_MIXTURES, count, depth), end_to_end.strides
    )
    if channels > _FEW_CHANNELS:
        by_line = patches[:, :pixels].reshape(_MIXTURES, lines, -1, depth)
        wanted = calls.copy(by_line[:, :, : across.positions])
        return by_tile(multiply(wanted.reshape(_MIXTURES, -1, depth), filters))
    # BLAS can read in place each set of patches that do not overlap.
    products = calls.empty((_MIXTURES, count, features), band.dtype)
    apart, results = (
        x.reshape(_MIXTURES, -1, taps, x.shape[-1]).swapaxes(1, 2) for x in (patches, products)
    )
    multiply(apart, filters[:, None], results)
    return by_tile(products[:, :pixels])
