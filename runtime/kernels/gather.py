"""Reading and writing tensors at indices that are themselves tensors."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import InvalidArgumentError
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import Known, Sizes, UnknownError, given_by, like
from fsio.runtime.core.traits import FIRST
from fsio.runtime.kernels.common import (
    axis_index,
    check_indices,
    integers,
    require,
    splits_of,
    zeros,
)

BadIndices = Literal["", "DEFAULT", "ERROR", "IGNORE"]


def gather(params: Array, indices: Array, axis: int = 0, batch_dims: int = 0) -> Array:
    """Returns the slices of `params` along `axis`, as `tf.gather` does."""
    axis = axis_index(axis, params.ndim)
    batch_dims += indices.ndim if batch_dims < 0 else 0
    before, size, after = params.shape[:axis], params.shape[axis], params.shape[axis + 1 :]
    shape = before + indices.shape[batch_dims:] + after
    reserve(shape, params.dtype)
    if 0 in shape:
        return np.empty(shape, params.dtype)
    check_indices(indices, size)
    if not batch_dims:
        return params.take(indices, axis)
    require(0 < batch_dims <= axis, "batch_dims must not exceed the axis")
    require(before[:batch_dims] == indices.shape[:batch_dims], "the batch shapes differ")
    batch, outer = math.prod(before[:batch_dims]), math.prod(before)
    starts = np.arange(0, outer * size, size).reshape(batch, -1, 1)
    rows = starts + indices.reshape(batch, 1, -1)
    return params.reshape(outer * size, *after).take(rows, 0).reshape(shape)


def gathered(
    params: Known, indices: Known, *axis: Known, batch_dims: int = 0, **_: object
) -> Sizes:
    """The rule for the sizes of a gather."""
    batch_dims += len(indices.shape) if batch_dims < 0 else 0
    index = axis_index((axis and axis[0].numbers[0]) or batch_dims, len(params.shape))
    return *params.shape[:index], *indices.shape[batch_dims:], *params.shape[index + 1 :]


@op("GatherV2", ignore=["Tparams"], sizes=gathered, moves=FIRST)
def _gather(params: Array, indices: Array, axis: Array, *, batch_dims: int = 0) -> Array:
    return gather(params, indices, axis.item() or batch_dims % (indices.ndim + 1), batch_dims)


@op("Gather", ignore=["Tparams", "validate_indices"], sizes=gathered, moves=FIRST)
def _gather_rows(params: Array, indices: Array) -> Array:
    return gather(params, indices)


def _as_rows(x: Array, depth: int) -> Array:
    return x.reshape(math.prod(x.shape[:depth]), *x.shape[depth:])


def flat_positions(indices: Array, shape: Shape, policy: BadIndices = "") -> Array:
    """Returns the row-major position of each index vector; -1 for a bad one that is ignored."""
    depth = indices.shape[-1]
    require(depth <= len(shape), "the indices have more coordinates than the tensor has axes")
    reserve(indices.shape[:-1], np.dtype(np.int64))
    vectors = _as_rows(indices, indices.ndim - 1)
    if depth and len(vectors):
        with suppress(ValueError):  # Bad indices are dealt with below.
            return np.asarray(np.ravel_multi_index(tuple(vectors.T), shape[:depth]), np.int64)
    inside = ((vectors >= 0) & (vectors < shape[:depth])).all(1)
    if policy != "IGNORE" and not inside.all():
        outside = vectors[~inside][0].tolist()
        raise InvalidArgumentError(f"index {outside} is outside the shape {list(shape)}")
    strides = np.array([math.prod(shape[axis + 1 : depth]) for axis in range(depth)], np.int64)
    return np.where(inside, vectors @ strides, -1)


def gathered_nd(params: Known, indices: Known, **_: object) -> Sizes:
    """The rule for the sizes of `gather_nd`."""
    *points, depth = indices.shape
    if not isinstance(depth, int):
        raise UnknownError
    return *points, *params.shape[depth:]


@op("GatherNd", ignore=["Tparams"], sizes=gathered_nd, scratch=0)
def gather_nd(params: Array, indices: Array, *, bad_indices_policy: BadIndices = "") -> Array:
    """Returns the slices of `params` that the vectors along the last axis of `indices` select."""
    positions = flat_positions(indices, params.shape, bad_indices_policy)
    rows = _as_rows(params, indices.shape[-1])
    if bad_indices_policy == "IGNORE":
        rows = np.concatenate([rows, zeros((1, *rows.shape[1:]), rows.dtype)])
    shape = indices.shape[:-1] + rows.shape[1:]
    reserve(shape, params.dtype)
    return rows.take(positions, 0).reshape(shape)


def scatter_nd(
    tensor: Array,
    indices: Array,
    updates: Array,
    combine: np.ufunc | None,
    bad_indices_policy: BadIndices = "",
) -> Array:
    """Returns a copy of `tensor` with `updates` combined into it, or assigned for None."""
    if indices.ndim == 1:
        indices = indices[:, None]
    result = tensor.copy()
    if not indices.size and not updates.size:
        return result
    positions = flat_positions(indices, tensor.shape, bad_indices_policy)
    rows = _as_rows(result, indices.shape[-1])
    require(
        updates.shape == indices.shape[:-1] + rows.shape[1:],
        "the shape of the updates does not match the indices and the tensor",
    )
    updates = _as_rows(updates, indices.ndim - 1)
    if bad_indices_policy == "IGNORE":
        positions, updates = positions[positions >= 0], updates[positions >= 0]
    if combine is None:
        rows[positions] = updates
    else:  # numpy's `at` is only fast on vectors.
        width = math.prod(rows.shape[1:])
        elements = positions[:, None] * width + np.arange(width)
        combine.at(result.ravel(), elements.ravel(), updates.ravel())
    return result


def _scatter(combine: np.ufunc | None) -> Callable[..., Array]:
    def kernel(
        tensor: Array, indices: Array, updates: Array, *, bad_indices_policy: BadIndices = ""
    ) -> Array:
        return scatter_nd(tensor, indices, updates, combine, bad_indices_policy)

    return kernel


op("TensorScatterUpdate", sizes=like(0), scratch=24)(_scatter(None))
op("TensorScatterAdd", "ScatterNdNonAliasingAdd", sizes=like(0), scratch=24)(_scatter(np.add))
op("TensorScatterSub", sizes=like(0), scratch=24)(_scatter(np.subtract))
op("TensorScatterMax", sizes=like(0), scratch=24)(_scatter(np.maximum))
op("TensorScatterMin", sizes=like(0), scratch=24)(_scatter(np.minimum))


@op("ScatterNd", sizes=given_by(2), scratch=24)
def _scatter_into_zeros(
    indices: Array, updates: Array, shape: Array, *, bad_indices_policy: BadIndices = ""
) -> Array:
    combine = None if updates.dtype.hasobject else np.add
    blank = zeros(integers(shape), updates.dtype)
    return scatter_nd(blank, indices, updates, combine, bad_indices_policy)


def _update_rows(combine: np.ufunc | None) -> Callable[..., Array]:
    def kernel(x: Array, rows: Array, updates: Array) -> Array:
        return scatter_nd(x, rows % len(x), updates, combine)

    return kernel


op("InplaceUpdate", sizes=like(0), scratch=24)(_update_rows(None))
op("InplaceAdd", sizes=like(0), scratch=24)(_update_rows(np.add))
op("InplaceSub", sizes=like(0), scratch=24)(_update_rows(np.subtract))


@op(
    "DynamicPartition",
    outputs=["outputs*num_partitions"],
    sizes=lambda data, ids, **_: [None, *data.shape[len(ids.shape) :]],
    sized_by_data=True,
)
def _partition(data: Array, partitions: Array, *, num_partitions: int) -> list[Array]:
    require(data.shape[: partitions.ndim] == partitions.shape, "the shapes do not match")
    check_indices(partitions, num_partitions, "partition")
    ids = partitions.ravel()
    rows = _as_rows(data, partitions.ndim)[ids.argsort(kind="stable")]
    return np.split(rows, splits_of(np.bincount(ids, minlength=num_partitions))[1:-1])


@op("DynamicStitch", "ParallelDynamicStitch")
def _stitch(*inputs: Array) -> Array:
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    count = 1 + max(int(rows.max(initial=-1)) for rows in indices)
    row_shape = parts[0].shape[indices[0].ndim :]
    result = zeros((count, *row_shape), parts[0].dtype)
    for rows, part in zip(indices, parts, strict=True):
        require(part.shape == rows.shape + row_shape, "each part must match its indices")
        check_indices(rows, count)
        result[rows.ravel()] = _as_rows(part, rows.ndim)
    return result
