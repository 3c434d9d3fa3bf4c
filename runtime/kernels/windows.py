"""The sliding windows that convolution and pooling share. Images here have their channels last."""

import cmath
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.runtime.core import budgets, calls, threads
from fsio.runtime.kernels.common import require
from fsio.runtime.kernels.padding import pad

Padding = Literal["SAME", "VALID", "EXPLICIT"]
Layout = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]


class Axis(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    size: int
    after: int

    @property
    def padded_size(self) -> int:
        """The axis's size with its padding."""
        return self.before + self.size + self.after

    @property
    def positions(self) -> int:
        """How many places the window stops at."""
        return max(0, (self.padded_size - (self.taps - 1) * self.dilation - 1) // self.stride + 1)

    def tap(self, index: int) -> slice:
        """Returns where one tap falls, in the padded axis, at each of the window's places."""
        start = index * self.dilation
        return slice(start, start + self.positions * self.stride, self.stride)

    def within(self, places: slice) -> tuple[slice, "Axis"]:
        """Returns what the window meets at some of its places, and how it moves over that."""
        start = places.start * self.stride - self.before
        span = (places.stop - places.start - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        before = min(max(-start, 0), span)
        size = max(0, min(start + span, self.size) - max(start, 0))
        met = slice(max(start, 0), max(start, 0) + size)
        return met, self._replace(before=before, size=size, after=span - before - size)


@lru_cache(maxsize=4096)
def axes_of(
    sizes: Shape, taps: Shape, strides: Shape, dilations: Shape, padding: Padding, explicit: Shape
) -> tuple[Axis, ...]:
    """Returns the window's movement along each axis. `explicit` has two paddings for each."""
    axes = []
    for index, parts in enumerate(zip(sizes, taps, strides, dilations, strict=True)):
        size, count, stride, dilation = parts
        require(min(count, stride, dilation) > 0, "windows, strides and dilations must be positive")
        span = (count - 1) * dilation + 1
        before, after = explicit[2 * index : 2 * index + 2] if padding == "EXPLICIT" else (0, 0)
        if padding == "SAME" and size:
            total = max(0, (size - 1) // stride * stride + span - size)
            before, after = total // 2, total - total // 2
        require(min(before, after) >= 0, "paddings must not be negative")
        fits = before + size + after + 2 * stride > span or not size
        require(fits, "the window is larger than the input")
        axes.append(Axis(count, stride, dilation, before, size, after))
    return tuple(axes)


def positions(axes: Sequence[Axis]) -> Shape:
    """Returns the spatial shape of the result."""
    return tuple(axis.positions for axis in axes)


def spatial(values: Shape, layout: Layout, per_axis: int = 1) -> Shape:
    """Returns the entries of an attribute that belong to the spatial axes."""
    return values[2 * per_axis :] if layout[1] == "C" else values[per_axis:-per_axis]


def channels_last(x: Array, layout: Layout) -> Array:
    """Returns a view of an image with its channels last."""
    require(x.ndim == len(layout), f"the input must have the axes {layout}")
    return np.moveaxis(x, 1, -1) if layout[1] == "C" else x


def in_layout(x: Array, layout: Layout) -> Array:
    """Undoes `channels_last`."""
    return np.moveaxis(x, -1, 1) if layout[1] == "C" else x


def interior(axes: Sequence[Axis]) -> tuple[slice, ...]:
    """Returns the subscript of a padded image that leaves out the padding."""
    return (slice(None), *(slice(axis.before, axis.before + axis.size) for axis in axes))


def padded(x: Array, axes: Sequence[Axis], value: float = 0) -> Array:
    """Returns an image with its padding."""
    margins = [(0, 0), *((axis.before, axis.after) for axis in axes), (0, 0)]
    return pad(x, np.array(margins), np.array(value, x.dtype)) if any(map(any, margins)) else x


def patches(x: Array, axes: Sequence[Axis]) -> Array:
    """Returns a view of a padded image with the axes (batch, *positions, *taps, channels)."""
    steps = list(zip(axes, x.strides[1:-1], strict=True))
    moves = [axis.stride * step if axis.positions > 1 else 0 for axis, step in steps]
    gaps = [axis.dilation * step if axis.taps > 1 else 0 for axis, step in steps]
    shape = (len(x), *positions(axes), *(axis.taps for axis in axes), x.shape[-1])
    return as_strided(x, shape, (x.strides[0], *moves, *gaps, x.strides[-1]), writeable=False)


def each_tap(axes: Sequence[Axis]) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
    """Yields each tap's index, and the subscript of what it meets in a padded image."""
    for index in np.ndindex(*(axis.taps for axis in axes)):
        budgets.check_time()
        yield index, (slice(None), *map(Axis.tap, axes, index))


def each_band(
    compute: Callable[[Array, Sequence[Axis], tuple[slice, slice]], object],
    x: Array,
    axes: Sequence[Axis],
    most_rows: int,
    work: int,
) -> None:
    """Spreads the rows of a result over threads, which each take a few at a time to stay in cache.

    `compute` gets the padded part of `x` for a band, the window's movement over that, and the
    band's subscript in the result. A band is some whole images, or some rows of one.
    """
    height = axes[0].positions

    def compute_share(share: slice) -> None:
        for images, rows in _bands(share, height, max(1, most_rows)):
            budgets.check_time()
            met, axis = axes[0].within(rows)
            own = (axis, *axes[1:])
            compute(padded(x[images, met], own), own, (images, rows))

    threads.spread(compute_share, len(x) * height, work)


def _bands(share: slice, height: int, most_rows: int) -> Iterator[tuple[slice, slice]]:
    start = share.start
    while start < share.stop:
        image, row = divmod(start, height)
        if not row and (images := min(most_rows, share.stop - start) // height):
            yield slice(image, image + images), slice(0, height)
            start += images * height
        else:
            left = min(height - row, share.stop - start)
            rows = left // -(-left // most_rows)
            yield slice(image, image + 1), slice(row, row + rows)
            start += rows


def require_finite(x: Array) -> None:
    """Raises `FloatingPointError`, in a replay too, unless the squares of `x` have a finite sum.

    It guards the methods that would carry a NaN or an overflow to windows that do not hold it.
    """
    calls.run(_check_finite, x)


def _check_finite(x: Array, out: object) -> object:
    total = np.vdot(x, x)
    if not cmath.isfinite(total):
        raise FloatingPointError
    return total
