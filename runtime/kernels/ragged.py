"""Ragged tensors, which travel as flat values and a row partition for each ragged axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import InvalidArgumentError, UnimplementedError
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import (
    INT64,
    DType,
    check_indices,
    elements,
    filled,
    integers,
    lengths_of,
    require,
    reserve_objects,
    rows_and_columns,
    splits_of,
)
from fsio.runtime.kernels.gather import gather
from fsio.runtime.kernels.shapes import range_lengths


def _nested_lengths(splits: Sequence[Array], values: Array) -> list[Array]:
    totals = [*(len(inner) - 1 for inner in splits[1:]), len(values)]
    return [lengths_of(level, total) for level, total in zip(splits, totals, strict=True)]


def _coordinates(lengths: Sequence[Array]) -> list[Array]:
    """Returns, for the outer axis and each ragged one, the position of every flat value."""
    coordinates = [np.arange(len(lengths[0]))]
    for level in lengths:
        require(len(level) == len(coordinates[0]), "the row partitions do not fit each other")
        rows, columns = rows_and_columns(level)
        reserve((len(rows), len(coordinates)), INT64)
        coordinates = [*(outer[rows] for outer in coordinates), columns]
    return coordinates


def _partition_lengths(kinds: Sequence[str], partitions: Sequence[Array]) -> list[Array]:
    lengths: list[Array] = []
    count = 0
    for kind, partition in zip(kinds, partitions, strict=True):
        if kind == "FIRST_DIM_SIZE":
            count = partition.item()
            continue
        if kind == "ROW_SPLITS":
            lengths.append(lengths_of(partition, int(partition[-1])))
        elif kind == "VALUE_ROWIDS":
            reserve([count], INT64)
            check_indices(partition, count, "row")
            lengths.append(np.bincount(partition, minlength=count))
        else:
            raise UnimplementedError(f"a row partition of type {kind!r} is not supported")
        count = int(lengths[-1].sum())
    return lengths


@op("RaggedTensorToTensor", ignore=["Tindex", "num_row_partition_tensors"])
def _to_dense(
    shape: Array,
    values: Array,
    default: Array,
    *partitions: Array,
    row_partition_types: tuple[str, ...],
) -> Array:
    """Pads or cuts to `shape`. A size of -1, or a scalar shape, means just large enough."""
    lengths = _partition_lengths(row_partition_types, partitions)
    coordinates = _coordinates(lengths)
    require(len(coordinates[0]) == len(values), "the row partitions do not fit the values")
    bounds = [len(lengths[0]), *(int(level.max(initial=0)) for level in lengths), *values.shape[1:]]
    wanted = integers(shape) if shape.ndim else [-1] * len(bounds)
    sizes = [bound if size < 0 else size for size, bound in zip(wanted, bounds, strict=True)]
    result = filled(sizes, default, values.dtype)
    inside = np.all([axis < size for axis, size in zip(coordinates, sizes, strict=False)], 0)
    result[tuple(axis[inside] for axis in coordinates)] = values[inside]
    return result


@op(
    "RaggedTensorToSparse",
    outputs=["sparse_indices", "sparse_values", "sparse_dense_shape"],
    ignore=["RAGGED_RANK", "Tsplits"],
)
def _to_sparse(*inputs: Array) -> tuple[Array, Array, Array]:
    *splits, values = inputs
    lengths = _nested_lengths(splits, values)
    shape = [len(lengths[0]), *(level.max(initial=0) for level in lengths), *values.shape[1:]]
    count = len(values)
    for size in values.shape[1:]:
        lengths.append(filled([count], size, INT64))
        count *= size
    return np.stack(_coordinates(lengths), 1), values.ravel(), np.array(shape, np.int64)


def _take_rows(splits: Sequence[Array], values: Array, rows: Array) -> list[Array]:
    """Returns the nested splits, and then the values, of some rows of a ragged tensor."""
    taken = []
    for level in splits:
        lengths = level[rows + 1] - level[rows]
        owner, place = rows_and_columns(lengths)
        taken.append(splits_of(lengths, level.dtype))
        rows = level[rows][owner] + place
    return [*taken, gather(values, rows)]


@op(
    "RaggedGather",
    outputs=["output_nested_splits*OUTPUT_RAGGED_RANK", "output_dense_values"],
    ignore=["PARAMS_RAGGED_RANK", "Tsplits", "Tvalues"],
)
def _gather(*inputs: Array) -> list[Array]:
    *splits, values, indices = inputs
    check_indices(indices, len(_nested_lengths(splits, values)[0]))
    uniform, count = [], 1
    for outer, inner in pairwise(indices.shape):
        count *= outer
        uniform.append(splits_of(filled([count], inner, INT64), splits[0].dtype))
    return uniform + _take_rows(splits, values, indices.ravel())


@op("RaggedRange", outputs=["rt_nested_splits", "rt_dense_values"])
def _ranges(
    starts: Array, limits: Array, deltas: Array, *, Tsplits: DType = INT64
) -> tuple[Array, Array]:
    require(max(starts.ndim, limits.ndim, deltas.ndim) <= 1, "inputs must be scalars or vectors")
    starts, limits, deltas = np.broadcast_arrays(np.atleast_1d(starts), limits, deltas)
    steps = np.maximum(range_lengths(starts, limits, deltas), 0)
    reserve([int(steps.sum())], starts.dtype)
    lengths = steps.astype(np.int64)
    rows, places = rows_and_columns(lengths)
    return splits_of(lengths, Tsplits), starts[rows] + places.astype(starts.dtype) * deltas[rows]


@dataclass(frozen=True)
class _Boxed:
    """A ragged tensor as one element of a variant tensor, as `tf.map_fn` passes rows around."""

    splits: Sequence[Array]
    values: Array

    def __len__(self) -> int:
        """Returns the bytes held, which is what budgets ask of an object array's elements."""
        return self.values.nbytes + sum(level.nbytes for level in self.splits)


@op("RaggedTensorToVariant", ignore=["RAGGED_RANK", "Tsplits", "Tvalues"])
def _box(*inputs: Array, batched_input: bool) -> Array:
    *splits, values = inputs
    if not batched_input:
        return np.array(_Boxed(splits, values), object)
    if not splits:
        reserve_objects(4 * len(values))
        return np.fromiter((_Boxed([], row) for row in values), object)
    _nested_lengths(splits, values)
    rows = (np.arange(start, stop) for start, stop in pairwise(elements(splits[0])))
    parts = (_take_rows(splits[1:], values, row) for row in rows)
    return np.fromiter((_Boxed(part[:-1], part[-1]) for part in parts), object)


@op(
    "RaggedTensorFromVariant",
    outputs=["output_nested_splits*output_ragged_rank", "output_dense_values"],
    ignore=["input_ragged_rank"],
)
def _unbox(
    boxes: Array, *, output_ragged_rank: int, Tvalues: DType, Tsplits: DType = INT64
) -> list[Array]:
    items, rank = boxes.ravel().tolist(), output_ragged_rank - boxes.ndim
    if not all(isinstance(item, _Boxed) and len(item.splits) == rank for item in items):
        raise InvalidArgumentError(f"expected ragged tensors with {rank} ragged axes")
    if not boxes.ndim:
        return [*items[0].splits, items[0].values]
    reserve([sum(item.values.size + sum(map(len, item.splits)) for item in items)], INT64)
    lengths, count = [], 1
    for outer, inner in pairwise(boxes.shape):
        count *= outer
        lengths.append(filled([count], inner, INT64))
    outer_sizes = [len(item.splits[0]) - 1 if rank else len(item.values) for item in items]
    lengths.append(np.array(outer_sizes, np.int64))
    for level in range(rank):
        lengths.append(np.array([n for item in items for n in np.diff(item.splits[level])], int))
    values = np.concatenate([item.values for item in items] or [np.empty(0, Tvalues)])
    return [*(splits_of(level, Tsplits) for level in lengths), values]
