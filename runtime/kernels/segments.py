"""Reductions over groups of rows."""

from collections.abc import Callable

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import Known, Sizes
from fsio.runtime.kernels.common import (
    DType,
    check_indices,
    filled,
    highest,
    lowest,
    require,
    widen,
)
from fsio.runtime.kernels.elementwise import divide
from fsio.runtime.kernels.gather import gather

_MANY_ELEMENTS = 1 << 16
_WIDE_ROW = 8


def reduce_segments(function: np.ufunc, rows: Array, ids: Array, count: int, empty: float) -> Array:
    """Returns `count` rows: each reduces the rows with its id, or is `empty` if there are none."""
    require(ids.shape == rows.shape[:1], "there must be one segment id for each row")
    check_indices(ids, count, "segment id")
    result = filled((count, *rows.shape[1:]), empty, rows.dtype)
    if not rows.size:
        return result
    budgets.reserve_scratch(2 * rows.nbytes + 32 * len(ids))
    order = np.arange(len(ids))
    if (ids[1:] < ids[:-1]).any():  # Narrow integers are sorted by radix, which is far quicker.
        order = np.argsort(ids.astype(np.min_scalar_type(count)), kind="stable")
        ids = ids[order]
    starts = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))
    if rows.size < _MANY_ELEMENTS or rows[0].size < _WIDE_ROW:
        result[ids[starts]] = function.reduceat(widen(rows.take(order, 0)), starts)
        return result
    # `reduceat` goes down each column alone. Segments of one length stack, and reduce row by row.
    lengths = np.diff(starts, append=len(ids))
    for length in np.unique(lengths).tolist():
        firsts = starts[lengths == length]
        stacked = rows.take(order[firsts + np.arange(length)[:, None]], 0)
        result[ids[firsts]] = function.reduce(widen(stacked))
    return result


def _identity(function: np.ufunc, dtype: DType) -> float:
    if function is np.maximum:
        return lowest(dtype)
    return highest(dtype) if function is np.minimum else function.identity


def _sorted_count(ids: Array, count: Array | None) -> int:
    require(ids.ndim == 1 and (ids[1:] >= ids[:-1]).all(), "segment ids must be a sorted vector")
    if count is None:
        return int(ids[-1]) + 1 if ids.size else 0
    return int(count.item())


def _sorted(function: np.ufunc) -> Callable[..., Array]:
    def kernel(data: Array, ids: Array) -> Array:
        empty = function.identity or 0  # Here the maximum and the minimum of nothing are 0.
        return reduce_segments(function, data, ids, _sorted_count(ids, None), empty)

    return kernel


def _unsorted(function: np.ufunc) -> Callable[..., Array]:
    def kernel(data: Array, ids: Array, count: Array) -> Array:
        require(data.shape[: ids.ndim] == ids.shape, "the ids' shape must begin the data's")
        rows, ids = data.reshape(ids.size, *data.shape[ids.ndim :]), ids.ravel()
        if not (kept := ids >= 0).all():
            rows, ids = rows[kept], ids[kept]
        return reduce_segments(function, rows, ids, count.item(), _identity(function, data.dtype))

    return kernel


def _by_segment(data: Known, *_inputs: Known, **_: object) -> Sizes:
    return None, *data.shape[1:]


def _by_count(data: Known, ids: Known, count: Known, **_: object) -> Sizes:
    return *count.items, *data.shape[len(ids.shape) :]


for _name, _function in {
    "Sum": np.add,
    "Prod": np.multiply,
    "Max": np.maximum,
    "Min": np.minimum,
}.items():
    op(f"Segment{_name}", sizes=_by_segment, sized_by_data=True, scratch=32)(_sorted(_function))
    op(f"UnsortedSegment{_name}", ignore=["Tnumsegments"], sizes=_by_count, scratch=32)(
        _unsorted(_function)
    )


def _segment_sum(data: Array, ids: Array, count: Array | None = None) -> Array:
    return reduce_segments(np.add, data, ids, _sorted_count(ids, count), 0)


def _segment_sizes(ids: Array, total: Array) -> Array:
    sizes = np.bincount(ids, minlength=len(total)).clip(min=1)
    return sizes.astype(total.dtype).reshape((-1,) + (1,) * (total.ndim - 1))


@op("SegmentMean", sizes=_by_segment, sized_by_data=True, scratch=32)
def _segment_mean(data: Array, ids: Array, count: Array | None = None) -> Array:
    total = _segment_sum(data, ids, count)
    return divide(total, _segment_sizes(ids, total))


def _segment_sqrt_n(data: Array, ids: Array, count: Array | None = None) -> Array:
    total = _segment_sum(data, ids, count)
    return total / np.sqrt(_segment_sizes(ids, total))


def _of_gathered_rows(
    combine: Callable[[Array, Array, Array | None], Array],
) -> Callable[..., Array]:
    def kernel(data: Array, indices: Array, ids: Array, count: Array | None = None) -> Array:
        return combine(gather(data, indices), ids, count)

    return kernel


def _register_gradients(name: str, power: float) -> None:
    """The forward op divides each segment's sum by its size to this power."""

    @op(f"{name}Grad", ignore=["Tsegmentids"])
    def dense(gradient: Array, indices: Array, ids: Array, count: Array) -> Array:
        check_indices(ids, len(gradient), "segment id")
        shares = (gradient / _segment_sizes(ids, gradient) ** power).astype(gradient.dtype)
        return reduce_segments(np.add, gather(shares, ids), indices, count.item(), 0)

    @op(f"{name}GradV2", outputs=["output", "sorted_unique_indices"], ignore=["Tsegmentids"])
    def sparse(gradient: Array, indices: Array, ids: Array, count: Array) -> list[Array]:
        check_indices(indices, count.item())
        distinct, places = np.unique(indices, return_inverse=True)
        return [dense(gradient, places, ids, np.array(len(distinct))), distinct]


for _name, _combine, _power in [
    ("SparseSegmentSum", _segment_sum, 0.0),
    ("SparseSegmentMean", _segment_mean, 1.0),
    ("SparseSegmentSqrtN", _segment_sqrt_n, 0.5),
]:
    _unused = ["Tnumsegments", "Tsegmentids", "sparse_gradient"]
    op(
        _name,
        f"{_name}WithNumSegments",
        ignore=_unused,
        sizes=_by_segment,
        sized_by_data=True,
        scratch=0,
    )(_of_gathered_rows(_combine))
    _register_gradients(_name, _power)
