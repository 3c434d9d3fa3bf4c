"""Selecting the largest values, finding distinct ones, and searching sorted ones."""

from collections.abc import Callable, Hashable
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import Known, Sizes, UnknownError, like
from fsio.runtime.kernels.common import (
    INT32,
    DType,
    axis_index,
    elements,
    integers,
    require,
    reserve_objects,
    widen,
    widened,
)

_SORT_OUTRIGHT = 1024
_WORK_PER_COMPARISON = 300


def _least_positions(keys: Array, k: int) -> Array:
    """Returns where the `k` least keys of each row are, in order; ties go to the earlier one."""
    if keys.size > _SORT_OUTRIGHT and 0 < 2 * k < keys.shape[-1]:
        limit = np.partition(keys, k - 1)[..., k - 1 : k]
        if not np.isnan(limit).any():
            chosen = keys <= limit
            if np.count_nonzero(chosen) > k * limit.size:
                tied = keys == limit
                room = k - np.count_nonzero(keys < limit, axis=-1, keepdims=True)
                chosen &= ~tied | (tied.cumsum(-1) <= room)
            positions = np.flatnonzero(chosen).reshape(*keys.shape[:-1], k) % keys.shape[-1]
            order = np.take_along_axis(keys, positions, -1).argsort(kind="stable")
            return np.take_along_axis(positions, order, -1)
    budgets.reserve_work(keys.size * keys.shape[-1].bit_length() * _WORK_PER_COMPARISON)
    return keys.argsort(kind="stable")[..., :k]


def _extremes(x: Array, k: int, largest: bool) -> tuple[Array, Array]:
    require(x.ndim and 0 <= k <= x.shape[-1], f"cannot take {k} values from shape {x.shape}")
    keys = widen(x)
    if largest:
        keys = ~keys if keys.dtype.kind in "iu" else -keys
    positions = _least_positions(keys, k)
    return np.take_along_axis(x, positions, -1), positions


@op(
    "TopKV2",
    outputs=["values", "indices"],
    ignore=["Tk", "sorted"],
    sizes=lambda x, k, **_: [*x.shape[:-1], *k.items],
)
def _top_k(x: Array, k: Array, *, index_type: DType = INT32) -> tuple[Array, Array]:
    """Always sorts: TensorFlow promises no order when it is told not to."""
    values, positions = _extremes(x, k.item(), largest=True)
    return values, positions.astype(index_type)


@op(
    "TopK",
    outputs=["values", "indices"],
    ignore=["sorted"],
    sizes=lambda x, **_: [*x.shape[:-1], 0],
)
def _top_k_of_attribute(x: Array, *, k: int) -> tuple[Array, Array]:
    return _top_k(x, np.array(k))


@op(
    "ApproxTopK",
    outputs=["values", "indices"],
    ignore=["recall_target", "reduction_input_size_override"],
    sized_by_data=False,
)
def _approximate_top_k(
    x: Array,
    *,
    k: int,
    reduction_dimension: int = -1,
    is_max_k: bool = True,
    aggregate_to_topk: Literal[True] = True,
) -> list[Array]:
    """Is exact, which meets any recall target."""
    values, positions = _extremes(np.moveaxis(x, reduction_dimension, -1), k, is_max_k)
    return [np.moveaxis(y, -1, reduction_dimension) for y in (values, positions.astype(np.int32))]


@op("NthElement", sized_by_data=False)
@widened
def _nth_element(x: Array, n: Array, *, reverse: bool = False) -> Array:
    require(0 <= n.item() < x.shape[-1], "n must be a position in the last axis")
    position = x.shape[-1] - 1 - n.item() if reverse else n.item()
    return np.partition(x, position)[..., position]


@op("InTopKV2", sizes=like(1))
def _in_top_k(predictions: Array, targets: Array, k: Array) -> Array:
    require(targets.shape == predictions.shape[:1], "there must be one target for each row")
    known = (targets >= 0) & (targets < predictions.shape[1])
    scores = np.take_along_axis(predictions, np.where(known, targets, 0)[:, None], 1)
    return known & np.isfinite(predictions).all(1) & ((predictions > scores).sum(1) < k)


@op("InTopK", sizes=like(1))
def _in_top_k_of_attribute(predictions: Array, targets: Array, *, k: int) -> Array:
    return _in_top_k(predictions, targets, np.array(k))


def _first_positions(items: Array) -> Array:
    """Returns, for each element or row, where it first appears. No NaN equals another."""
    if items.ndim == 1 and items.dtype.kind in "iu" and len(items) > _SORT_OUTRIGHT:
        distinct, ids = np.unique(items, return_inverse=True)
        first = np.full(len(distinct), len(items))
        np.minimum.at(first, ids, np.arange(len(items)))
        return first[ids]
    reserve_objects(items.size)
    keys = map(tuple, items.tolist()) if items.ndim > 1 else items.tolist()
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(key, position) for position, key in enumerate(keys)])


def _vectors(x: Known, *_inputs: Known, **_: object) -> Sizes:
    if len(x.shape) != 1:
        raise UnknownError
    return [None]


@op("Unique", "UniqueV2", outputs=["y", "idx"], sizes=_vectors, sized_by_data=True, scratch=96)
def _unique(x: Array, axis: Array | None = None, *, out_idx: DType = INT32) -> tuple[Array, Array]:
    """Keeps values in the order in which they first appear."""
    axes = [] if axis is None else integers(axis)
    require(len(axes) == 1 or (not axes and x.ndim == 1), "a vector or one axis is needed")
    index = axis_index(axes[0], x.ndim) if axes else 0
    if not x.size:
        count = x.shape[index]
        return x.take(range(min(count, 1)), index), np.broadcast_to(out_idx.type(0), count)
    items = np.moveaxis(x, index, 0).reshape(x.shape[index], -1) if x.ndim > 1 else x
    first = _first_positions(items)
    is_new = first == np.arange(len(first))
    return x.compress(is_new, index), (is_new.cumsum(dtype=out_idx) - 1)[first]


@op(
    "UniqueWithCounts",
    "UniqueWithCountsV2",
    outputs=["y", "idx", "count"],
    sizes=_vectors,
    sized_by_data=True,
    scratch=96,
)
def _unique_with_counts(
    x: Array, axis: Array | None = None, *, out_idx: DType = INT32
) -> tuple[Array, Array, Array]:
    values, ids = _unique(x, axis, out_idx=out_idx)
    return values, ids, np.bincount(ids).astype(out_idx)


@op("ListDiff", outputs=["out", "idx"], sizes=_vectors, sized_by_data=True, scratch=96)
def _list_difference(x: Array, y: Array, *, out_idx: DType = INT32) -> tuple[Array, Array]:
    require(x.ndim == y.ndim == 1, "both inputs must be vectors")
    removed = set(elements(y))
    kept = np.array([i for i, value in enumerate(elements(x)) if value not in removed], out_idx)
    return x[kept], kept


@op("InvertPermutation", sizes=like(0))
def _invert_permutation(x: Array) -> Array:
    inverse = x.argsort()
    require(x.ndim == 1 and (x[inverse] == np.arange(x.size)).all(), "this is not a permutation")
    return inverse.astype(x.dtype)


def _search(side: Literal["left", "right"]) -> Callable[..., Array]:
    def kernel(rows: Array, values: Array, *, out_type: DType = INT32) -> Array:
        require(rows.ndim == values.ndim == 2, "both inputs must be matrices")
        require(len(rows) == len(values), "both inputs must have the same number of rows")
        result = np.empty(values.shape, out_type)
        for i in range(len(rows) if values.size else 0):
            result[i] = rows[i].searchsorted(values[i], side)
        return result

    return kernel


op("LowerBound", sizes=like(1))(_search("left"))
op("UpperBound", sizes=like(1))(_search("right"))


@op("Bucketize", sizes=like(0))
def _bucketize(x: Array, *, boundaries: tuple[float, ...]) -> Array:
    edges = np.array(boundaries, np.float32)
    require((edges[1:] >= edges[:-1]).all(), "boundaries must be sorted")
    values = x.astype(np.float32) if x.dtype.kind == "i" else x
    return np.asarray(edges.searchsorted(values, "right"), np.int32)


@op("BoostedTreesBucketize", outputs=["buckets*num_features"], sized_by_data=False)
def _bucketize_by_quantiles(*inputs: Array, num_features: int) -> list[Array]:
    """A value belongs to the first boundary that is not below it, or else to the last."""
    return [
        np.minimum(edges.searchsorted(values), max(edges.size - 1, 0)).astype(np.int32)
        for values, edges in zip(inputs[:num_features], inputs[num_features:], strict=True)
    ]
