"""Counting how often each value occurs."""

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import (
    INT32,
    INT64,
    DType,
    check_indices,
    lengths_of,
    require,
    rows_and_columns,
    zeros,
)
from fsio.runtime.kernels.segments import reduce_segments

_COUNT_OUTPUTS = ["output_indices", "output_values", "output_dense_shape"]


def _count(rows: Array, values: Array, weights: Array, shape: Shape, binary: bool) -> Array:
    """Returns a matrix with a histogram in each row. Values beyond its width are left out."""
    require(not values.size or values.min() >= 0, "values to count must not be negative")
    require(weights.size in (0, values.size), "there must be one weight for each value, or none")
    check_indices(rows, shape[0], "row")
    counts = zeros(shape, weights.dtype)
    kept = values < shape[1]
    bins = rows[kept] * shape[1] + values[kept]
    if binary:
        counts.ravel()[bins] = 1
    else:
        amounts = weights.ravel()[kept] if weights.size else weights.dtype.type(1)
        np.add.at(counts.ravel(), bins, amounts)
    return counts


def _row_of_each(values: Array) -> Array:
    require(values.ndim <= 2, "values to count must be a vector or a matrix")
    if values.ndim < 2 or not values.size:
        return np.zeros(values.size, np.int64)
    return np.arange(values.size) // values.shape[1]


@op("Bincount")
def _bincount(values: Array, size: Array, weights: Array) -> Array:
    return _dense_bincount(values.ravel(), size, weights)


@op("DenseBincount")
def _dense_bincount(
    values: Array, size: Array, weights: Array, *, binary_output: bool = False
) -> Array:
    shape = (len(values) if values.ndim == 2 else 1, size.item())
    counts = _count(_row_of_each(values), values.ravel(), weights, shape, binary_output)
    return counts if values.ndim == 2 else counts[0]


@op("SparseBincount")
def _sparse_bincount(
    indices: Array,
    values: Array,
    shape: Array,
    size: Array,
    weights: Array,
    *,
    binary_output: bool = False,
) -> Array:
    if shape.size == 1:
        return _dense_bincount(values, size, weights, binary_output=binary_output)
    return _count(indices[:, 0], values, weights, (int(shape[0]), size.item()), binary_output)


@op("RaggedBincount")
def _ragged_bincount(
    splits: Array, values: Array, size: Array, weights: Array, *, binary_output: bool = False
) -> Array:
    rows, _ = rows_and_columns(lengths_of(splits, values.size))
    return _count(rows, values.ravel(), weights, (len(splits) - 1, size.item()), binary_output)


def _count_sparsely(
    rows: Array, values: Array, weights: Array, batch: Shape, limits: tuple[int, int], binary: bool
) -> tuple[Array, Array, Array]:
    """Returns the histograms as a sparse tensor. `batch` is the number of rows, or () for one."""
    least, most = limits
    require(not values.size or values.min() >= 0, "values to count must not be negative")
    kept = values < most if most >= 0 else np.ones(len(values), bool)
    cells = np.stack([rows[kept], values[kept]], axis=1).astype(np.int64)
    indices, ids = np.unique(cells, axis=0, return_inverse=True)
    amounts = weights.ravel()[kept] if weights.size else np.ones(len(cells), weights.dtype)
    counts = reduce_segments(np.add, amounts, ids.ravel(), len(indices), 0)
    width = most if most >= 0 else max(int(values.max(initial=0)) + 1, least)
    shape = np.array([*batch, width], np.int64)
    return indices[:, -len(shape) :], np.ones_like(counts) if binary else counts, shape


@op("DenseCountSparseOutput", outputs=_COUNT_OUTPUTS, ignore=["output_type"])
def _dense_count(
    values: Array, weights: Array, *, binary_output: bool, minlength: int = -1, maxlength: int = -1
) -> tuple[Array, Array, Array]:
    rows, limits = _row_of_each(values), (minlength, maxlength)
    return _count_sparsely(rows, values.ravel(), weights, values.shape[:-1], limits, binary_output)


@op("SparseCountSparseOutput", outputs=_COUNT_OUTPUTS, ignore=["output_type"])
def _sparse_count(
    indices: Array,
    values: Array,
    shape: Array,
    weights: Array,
    *,
    binary_output: bool,
    minlength: int = -1,
    maxlength: int = -1,
) -> tuple[Array, Array, Array]:
    batch = (int(shape[0]),) if shape.size > 1 else ()
    rows = indices[:, 0] if batch else _row_of_each(values)
    return _count_sparsely(rows, values, weights, batch, (minlength, maxlength), binary_output)


@op("RaggedCountSparseOutput", outputs=_COUNT_OUTPUTS, ignore=["output_type"])
def _ragged_count(
    splits: Array,
    values: Array,
    weights: Array,
    *,
    binary_output: bool,
    minlength: int = -1,
    maxlength: int = -1,
) -> tuple[Array, Array, Array]:
    rows, _ = rows_and_columns(lengths_of(splits, values.size))
    batch, limits = (len(splits) - 1,), (minlength, maxlength)
    return _count_sparsely(rows, values, weights, batch, limits, binary_output)


@op("HistogramFixedWidth", sized_by_data=False)
def _histogram(values: Array, limits: Array, count: Array, *, dtype: DType = INT32) -> Array:
    """Values outside the limits fall into the first or the last bin."""
    (low, high), size = limits.tolist(), count.item()
    require(low < high and size > 0, "a histogram needs a range and at least one bin")
    require(not np.isnan(values).any(), "a histogram's values must not be NaN")
    reserve([size], INT64)
    bins = (values.ravel().clip(low, high) - limits[0]).astype(np.float64) / ((high - low) / size)
    return np.bincount(bins.astype(np.int64).clip(max=size - 1), minlength=size).astype(dtype)
