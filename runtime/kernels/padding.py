"""Padding, and moving blocks between space and the batch or the channels."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import calls
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import Known, Sizes, axis_by_axis, derived
from fsio.runtime.core.traits import FIRST, only_first
from fsio.runtime.kernels.common import along, filled, integers, require, zeros

Layout = Literal["NHWC", "NCHW"]


def _frame(x: Array, paddings: Array) -> tuple[list[int], tuple[slice, ...]]:
    """Returns the padded shape, and where in it `x` goes."""
    require(paddings.shape == (x.ndim, 2), "paddings must have a pair for each axis")
    shape, inside = [], []
    for size, (before, after) in zip(x.shape, paddings.tolist(), strict=True):
        require(before >= 0 and after >= 0, "paddings must not be negative")
        shape.append(before + size + after)
        inside.append(slice(before, before + size))
    return shape, tuple(inside)


def _padded(x: Known, paddings: Known, *_value: Known, **_: object) -> Sizes:
    axes = zip(x.shape, paddings.items[::2], paddings.items[1::2], strict=True)
    return [size if margins == [0, 0] else derived(size, *margins) for size, *margins in axes]


def _adds_no_rows(inputs: Sequence[Array | None], attributes: Mapping[str, Any]) -> bool:
    paddings = inputs[1] if len(inputs) > 1 and only_first(inputs, attributes) else None
    return paddings is not None and paddings.shape == (4, 2) and not paddings[0].any()


@op("Pad", "PadV2", sizes=_padded, replays=FIRST, rowwise=_adds_no_rows)
def pad(x: Array, paddings: Array, value: Array | None = None) -> Array:
    """Surrounds `x` with `value`, or with zeros. Each element of the result is written once."""
    shape, inside = _frame(x, paddings)
    if tuple(shape) == x.shape:
        return x
    border = zeros((), x.dtype) if value is None else value.reshape(())
    if not x.size:
        return filled(shape, border, x.dtype)
    reserve(shape, x.dtype)
    result = calls.empty(tuple(shape), x.dtype)
    calls.copy(x, result[inside])
    for axis, span in enumerate(inside):
        if span.start:
            calls.copy(border, result[along(axis, slice(span.start))])
        if span.stop < shape[axis]:
            calls.copy(border, result[along(axis, slice(span.stop, None))])
    return result


@op("MirrorPad", sizes=_padded, scratch=0)
def _mirror_pad(x: Array, paddings: Array, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Array:
    shape, inside = _frame(x, paddings)
    reserve(shape, x.dtype)
    result = calls.empty(tuple(shape), x.dtype)
    calls.copy(x, result[inside])
    edge = int(mode == "REFLECT")
    for axis, span in enumerate(inside):
        before, after = span.start, shape[axis] - span.stop
        if before or after:
            require(max(before, after) <= x.shape[axis] - edge, "the padding exceeds the tensor")
            lines = result.swapaxes(0, axis)
            lines[:before] = lines[span][edge : edge + before][::-1]
            lines[span.stop :] = lines[span][::-1][edge : edge + after]
    return result


@op("SpaceToBatchND", ignore=["Tblock_shape"], sizes=axis_by_axis, scratch=16)
def _space_to_batch(x: Array, block_shape: Array, paddings: Array) -> Array:
    blocks = integers(block_shape)
    rank = len(blocks)
    require(min(blocks, default=1) > 0, "block sizes must be positive")
    require(paddings.shape == (rank, 2), "paddings must have a pair for each block size")
    x = pad(x, np.array([[0, 0], *paddings.tolist(), *[[0, 0]] * (x.ndim - rank - 1)]))
    space, rest = x.shape[1 : rank + 1], x.shape[rank + 1 :]
    counts = [size // block for size, block in zip(space, blocks, strict=True)]
    split = [size for pair in zip(counts, blocks, strict=True) for size in pair]
    x = np.moveaxis(x.reshape(len(x), *split, *rest), range(2, 2 * rank + 1, 2), range(rank))
    return x.reshape(math.prod(x.shape[: rank + 1]), *counts, *rest)


@op("BatchToSpaceND", ignore=["Tblock_shape", "Tcrops"], sizes=axis_by_axis, scratch=16)
def _batch_to_space(x: Array, block_shape: Array, crops: Array) -> Array:
    blocks = integers(block_shape)
    rank = len(blocks)
    require(min(blocks, default=1) > 0, "block sizes must be positive")
    require(crops.shape == (rank, 2), "crops must have a pair for each block size")
    batch, rest = len(x) // math.prod(blocks), x.shape[rank + 1 :]
    space = [size * block for size, block in zip(x.shape[1 : rank + 1], blocks, strict=True)]
    kept = []
    for size, (before, after) in zip(space, crops.tolist(), strict=True):
        require(0 <= before <= size - after <= size, "the crops do not fit the tensor")
        kept.append(slice(before, size - after))
    x = np.moveaxis(x.reshape(*blocks, batch, *x.shape[1:]), range(rank), range(2, 2 * rank + 1, 2))
    return x.reshape(batch, *space, *rest)[(slice(None), *kept)]


@op("SpaceToBatch", sizes=axis_by_axis, scratch=16)
def _space_to_batch_2d(x: Array, paddings: Array, *, block_size: int) -> Array:
    return _space_to_batch(x, np.array([block_size] * 2), paddings)


@op("BatchToSpace", sizes=axis_by_axis, scratch=16)
def _batch_to_space_2d(x: Array, crops: Array, *, block_size: int) -> Array:
    return _batch_to_space(x, np.array([block_size] * 2), crops)


@op("SpaceToDepth", sizes=axis_by_axis, scratch=16)
def _space_to_depth(x: Array, *, block_size: int, data_format: Layout = "NHWC") -> Array:
    if data_format == "NCHW":
        return np.moveaxis(_space_to_depth(np.moveaxis(x, 1, 3), block_size=block_size), 3, 1)
    batch, height, width, depth = x.shape
    rows, columns = height // block_size, width // block_size
    blocks = x.reshape(batch, rows, block_size, columns, block_size, depth).swapaxes(2, 3)
    return blocks.reshape(batch, rows, columns, depth * block_size**2)


@op("DepthToSpace", sizes=axis_by_axis, scratch=16)
def _depth_to_space(x: Array, *, block_size: int, data_format: Layout = "NHWC") -> Array:
    if data_format == "NCHW":
        return np.moveaxis(_depth_to_space(np.moveaxis(x, 1, 3), block_size=block_size), 3, 1)
    batch, rows, columns, channels = x.shape
    depth = channels // block_size**2
    blocks = x.reshape(batch, rows, columns, block_size, block_size, depth).swapaxes(2, 3)
    return blocks.reshape(batch, rows * block_size, columns * block_size, depth)


@op("MirrorPadGrad", sizes=axis_by_axis, scratch=16)
def _fold_margins(x: Array, paddings: Array, *, mode: Literal["REFLECT", "SYMMETRIC"]) -> Array:
    """Adds each margin back onto the lines that it mirrors."""
    require(paddings.shape == (x.ndim, 2) and (paddings >= 0).all(), "bad paddings")
    edge = int(mode == "REFLECT")
    for axis, (before, after) in enumerate(paddings.tolist()):
        lines, stop = x.swapaxes(0, axis), x.shape[axis] - after
        require(max(before, after) <= stop - before, "the padding exceeds the tensor")
        inside = lines[before:stop].copy()
        inside[edge : edge + before] += lines[:before][::-1]
        inside[::-1][edge : edge + after] += lines[stop:]
        x = inside.swapaxes(0, axis)
    return x
