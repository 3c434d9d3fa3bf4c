"""Sparse tensors, which travel as indices, values and a shape."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import given_by
from fsio.runtime.kernels.common import (
    INT32,
    INT64,
    axis_index,
    check_indices,
    filled,
    groups,
    integers,
    require,
    reserve_objects,
    splits_of,
    widen,
    zeros,
)
from fsio.runtime.kernels.elementwise import divide
from fsio.runtime.kernels.gather import flat_positions, gather, gather_nd, scatter_nd
from fsio.runtime.kernels.matmul import adjoint_of
from fsio.runtime.kernels.segments import reduce_segments

Sparse = tuple[Array, Array, Array]
SetOperation = Literal["a-b", "b-a", "intersection", "union"]
Sets = dict[tuple[int, ...], set[Hashable]]

_SPARSE = ["output_indices", "output_values", "output_shape"]
_SET = ["result_indices", "result_values", "result_shape"]
_FILLED = ["output_values", "empty_row_indicator", "reverse_index_map"]


def _check(indices: Array, values: Array, shape: Array) -> None:
    require(values.ndim == shape.ndim == 1, "a sparse tensor's values and shape must be vectors")
    require(indices.shape == (values.size, shape.size), "a sparse tensor's parts do not match")


def _distinct(indices: Array) -> tuple[Array, Array]:
    """Returns the distinct index vectors in row-major order, and which of them each one is."""
    if not indices.size:
        return indices[:1], np.zeros(len(indices), np.int64)
    distinct, ids = np.unique(indices, axis=0, return_inverse=True)
    return distinct, ids.ravel()


@op("SparseToDense", sizes=given_by(1), sized_by_data=True)
def _to_dense(
    indices: Array, shape: Array, values: Array, default: Array, *, validate_indices: bool = True
) -> Array:
    sizes = tuple(integers(shape))
    vectors = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    require(vectors.shape[1] == len(sizes), "the indices do not match the shape")
    require(values.shape in ((), vectors.shape[:1]), "there must be one value for each index")
    result = filled(sizes, default.reshape(()), default.dtype)
    positions = flat_positions(vectors, sizes)
    if validate_indices:
        require((positions[1:] > positions[:-1]).all(), "indices are repeated or out of order")
    result.ravel()[positions] = values
    return result


@op("SparseReshape", outputs=["output_indices", "output_shape"])
def _reshape(indices: Array, shape: Array, new_shape: Array) -> tuple[Array, Array]:
    old, new = integers(shape), integers(new_shape)
    if -1 in new:
        known = -math.prod(new)
        require(known > 0, "the unknown size cannot be worked out")
        new[new.index(-1)] = math.prod(old) // known
    require(min(new, default=0) >= 0 and math.prod(new) == math.prod(old), "the sizes differ")
    if new == old:
        return indices, shape
    reserve((len(indices), len(new)), INT64)
    positions = flat_positions(indices, tuple(old))
    strides = np.array([math.prod(new[axis + 1 :]) for axis in range(len(new))], np.int64)
    sizes = np.array(new, np.int64)
    return positions[:, None] // strides % sizes, sizes


@op("SparseReorder", outputs=_SPARSE[:2])
def _reorder(indices: Array, values: Array, shape: Array) -> tuple[Array, Array]:
    _check(indices, values, shape)
    order = np.lexsort(indices.T[::-1])
    return indices[order], values[order]


@op("SparseFillEmptyRows", outputs=["output_indices", *_FILLED])
def _fill_empty_rows(indices: Array, values: Array, shape: Array, default: Array) -> list[Array]:
    _check(indices, values, shape)
    rows, count = indices[:, 0], int(shape[0])
    check_indices(rows, count, "row")
    reserve((count, shape.size), INT64)
    lengths = np.bincount(rows, minlength=count)
    empty = lengths == 0
    places = np.empty(len(rows), np.int64)
    order = rows.argsort(kind="stable")
    places[order] = np.arange(len(rows)) + splits_of(empty)[rows[order]]
    new_rows = np.repeat(np.arange(count), lengths + empty)
    new_indices = np.zeros((len(new_rows), shape.size), np.int64)
    new_indices[:, 0] = new_rows
    new_indices[places] = indices
    new_values = filled(new_rows.shape, default.reshape(()), values.dtype)
    new_values[places] = values
    return [new_indices, new_values, empty, places]


@op("RaggedFillEmptyRows", outputs=["output_value_rowids", *_FILLED])
def _fill_empty_ragged_rows(
    rows: Array, values: Array, count: Array, default: Array
) -> list[Array]:
    indices, *rest = _fill_empty_rows(rows[:, None], values, count.reshape(1), default)
    return [indices[:, 0], *rest]


@op("SparseConcat", outputs=_SPARSE)
def _concatenate(*inputs: Array, concat_dim: int) -> Sparse:
    indices, values, shapes = groups(inputs, *[len(inputs) // 3] * 3)
    sizes = np.stack(shapes)
    axis = axis_index(concat_dim, sizes.shape[1])
    on_axis = np.arange(sizes.shape[1]) == axis
    require(((sizes == sizes[0]) | on_axis).all(), "the shapes differ off the joined axis")
    reserve([sum(part.size for part in indices)], INT64)
    starts = splits_of(sizes[:, axis])
    moved = [part + start * on_axis for part, start in zip(indices, starts, strict=False)]
    shape = np.where(on_axis, starts[-1], sizes[0])
    return *_reorder(np.concatenate(moved), np.concatenate(values), shape), shape


@op("SparseSlice", outputs=_SPARSE)
def _slice(indices: Array, values: Array, shape: Array, start: Array, size: Array) -> Sparse:
    _check(indices, values, shape)
    inside = ((indices >= start) & (indices - start < size)).all(1)
    return indices[inside] - start, values[inside], np.minimum(size, shape - start).clip(min=0)


@op("SparseSplit", outputs=[f"{name}*num_split" for name in _SPARSE])
def _split(
    axis: Array, indices: Array, values: Array, shape: Array, *, num_split: int
) -> list[Array]:
    """If the axis does not split evenly, the first parts are one longer."""
    on_axis = np.arange(shape.size) == axis_index(axis.item(), shape.size)
    length, extra = divmod(shape[on_axis].item(), num_split)
    require(length > 0, "there are more parts than the axis is long")
    parts = []
    for part in range(num_split):
        start = on_axis * (part * length + min(part, extra))
        size = np.where(on_axis, length + (part < extra), shape)
        parts.append(_slice(indices, values, shape, start, size))
    return [tensor for field in zip(*parts, strict=True) for tensor in field]


def _aligned(*inputs: Array) -> tuple[Array, Array, Array, Array]:
    """Returns the indices that either tensor has, both values at each, and whether both have it."""
    a, b = inputs[:3], inputs[3:]
    _check(*a)
    _check(*b)
    require(np.array_equal(a[2], b[2]), "both sparse tensors must have the same shape")
    indices, ids = _distinct(np.concatenate([a[0], b[0]]))
    left, right = np.zeros((2, len(indices)), a[1].dtype)
    left[ids[: len(a[1])]], right[ids[len(a[1]) :]] = a[1], b[1]
    return indices, left, right, np.bincount(ids) > 1


@op("SparseAdd", outputs=["sum_indices", "sum_values", "sum_shape"], ignore=["Treal"])
def _add(*inputs: Array) -> Sparse:
    """Where two values meet, a sum smaller than the threshold is dropped."""
    indices, a, b, is_shared = _aligned(*inputs[:-1])
    kept = ~is_shared | (np.abs(a + b) >= inputs[-1])
    return indices[kept], (a + b)[kept], inputs[2]


def _with_sparse(function: np.ufunc) -> Callable[..., tuple[Array, Array]]:
    def kernel(*inputs: Array) -> tuple[Array, Array]:
        indices, a, b, _ = _aligned(*inputs)
        return indices, function(a, b)

    return kernel


op("SparseSparseMaximum", outputs=_SPARSE[:2])(_with_sparse(np.maximum))
op("SparseSparseMinimum", outputs=_SPARSE[:2])(_with_sparse(np.minimum))


def _with_dense(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def kernel(indices: Array, values: Array, shape: Array, dense: Array) -> Array:
        _check(indices, values, shape)
        np.broadcast_to(dense, integers(shape))
        coordinates = indices[:, shape.size - dense.ndim :] * (np.array(dense.shape) != 1)
        return function(values, gather_nd(dense, coordinates))

    return kernel


op("SparseDenseCwiseAdd")(_with_dense(np.add))
op("SparseDenseCwiseMul")(_with_dense(np.multiply))
op("SparseDenseCwiseDiv")(_with_dense(divide))


@op("SparseTensorDenseAdd")
def _add_to_dense(indices: Array, values: Array, shape: Array, dense: Array) -> Array:
    require(tuple(integers(shape)) == dense.shape, "both tensors must have the same shape")
    return scatter_nd(dense, indices, values, np.add)


@op("SparseTensorDenseMatMul", scratch=16)
def _matmul(
    indices: Array,
    values: Array,
    shape: Array,
    dense: Array,
    *,
    adjoint_a: bool = False,
    adjoint_b: bool = False,
) -> Array:
    _check(indices, values, shape)
    if adjoint_a:
        indices, values, shape = indices[:, ::-1], values.conj(), shape[::-1]
    (rows, inner), right = integers(shape), adjoint_of(dense) if adjoint_b else dense
    require(right.ndim == 2 and len(right) == inner, "the matrices' inner sizes differ")
    terms = widen(gather(right, indices[:, 1])) * widen(values)[:, None]
    return reduce_segments(np.add, terms, indices[:, 0], rows, 0).astype(values.dtype, copy=False)


def _reducer(function: np.ufunc, densely: bool) -> Callable[..., Array | Sparse]:
    def kernel(
        indices: Array, values: Array, shape: Array, axes: Array, *, keep_dims: bool = False
    ) -> Array | Sparse:
        _check(indices, values, shape)
        kept = np.ones(shape.size, bool)
        kept[integers(axes)] = False
        if keep_dims:
            indices, shape = indices * kept, np.where(kept, shape, 1)
        else:
            indices, shape = indices[:, kept], shape[kept]
        indices, ids = _distinct(indices)
        values = reduce_segments(function, values, ids, len(indices), 0)
        if densely:
            return _to_dense(indices, shape, values, zeros((), values.dtype))
        return indices, values, shape

    return kernel


op("SparseReduceSum")(_reducer(np.add, densely=True))
op("SparseReduceMax")(_reducer(np.maximum, densely=True))
op("SparseReduceSumSparse", outputs=_SPARSE)(_reducer(np.add, densely=False))
op("SparseReduceMaxSparse", outputs=_SPARSE)(_reducer(np.maximum, densely=False))


@op("SparseSoftmax")
def _softmax(indices: Array, values: Array, shape: Array) -> Array:
    indices, values = _reorder(indices, values, shape)
    rows, ids = _distinct(indices[:, :-1])
    weights = np.exp(values - reduce_segments(np.maximum, values, ids, len(rows), 0)[ids])
    return weights / reduce_segments(np.add, weights, ids, len(rows), 0)[ids]


def _sets(indices: Array, values: Array, shape: Array) -> Sets:
    """Returns the values along the last axis, for each index of the other axes that has some."""
    _check(indices, values, shape)
    require(shape.size >= 2, "sets need at least two axes")
    flat_positions(indices, tuple(integers(shape)))
    reserve_objects(8 * indices.size)
    sets: Sets = defaultdict(set)
    for index, value in zip(indices[:, :-1].tolist(), values.tolist(), strict=True):
        sets[tuple(index)].add(value)
    return sets


def _as_sparse(x: Array) -> Sparse:
    reserve((x.size, x.ndim), INT64)
    return np.argwhere(np.ones(x.shape, bool)), x.ravel(), np.array(x.shape, np.int64)


@op(
    "DenseToDenseSetOperation",
    "DenseToSparseSetOperation",
    "SparseToSparseSetOperation",
    outputs=_SET,
    ignore=["validate_indices"],
)
def _set_operation(*inputs: Array, set_operation: SetOperation) -> Sparse:
    """Each operand is one dense tensor, or the three parts of a sparse one."""
    a = inputs[:3] if len(inputs) == 6 else _as_sparse(inputs[0])
    b = inputs[-3:] if len(inputs) > 2 else _as_sparse(inputs[1])
    require(np.array_equal(a[2][:-1], b[2][:-1]), "the shapes must agree up to the last axis")
    left, right = (_sets(*b), _sets(*a)) if set_operation == "b-a" else (_sets(*a), _sets(*b))
    combine = {"intersection": operator.and_, "union": operator.or_}.get(
        set_operation, operator.sub
    )
    results = {key: sorted(combine(left[key], right[key])) for key in sorted({*left, *right})}
    indices = [(*key, place) for key, members in results.items() for place in range(len(members))]
    return (
        np.array(indices, np.int64).reshape(-1, a[2].size),
        np.array([member for members in results.values() for member in members], a[1].dtype),
        np.array([*a[2][:-1], max(map(len, results.values()), default=0)], np.int64),
    )


@op("SetSize", ignore=["validate_indices"])
def _set_size(indices: Array, values: Array, shape: Array) -> Array:
    sizes = zeros(integers(shape)[:-1], INT32)
    for index, members in _sets(indices, values, shape).items():
        sizes[index] = len(members)
    return sizes
