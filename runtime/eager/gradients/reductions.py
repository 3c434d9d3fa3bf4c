"""Sums, extremes and scans along axes or over segments."""

import numpy as np

from fsio.runtime.eager.gradients.common import Gradients, axes_of, reshaped_as, shape_of, where
from fsio.runtime.eager.rules import Operation, rule
from fsio.runtime.eager.symbols import Symbol
from fsio.runtime.eager.tensor import Tensor, ops


def _kept(op: Operation, reduced: Tensor) -> Tensor:
    """Returns something of the output's shape with the reduced axes back in place, at size 1."""
    if op.attributes["keep_dims"] or not reduced.ndim:
        return reduced
    x, axes = op.inputs
    gone = axes_of(axes, x.ndim)
    return reduced[tuple(None if axis in gone else slice(None) for axis in range(x.ndim))]


@rule("Sum")
def _sum(op: Operation, g: Tensor) -> Tensor:
    return ops.BroadcastTo(_kept(op, g), shape_of(op.inputs[0]))


@rule("Mean")
def _mean(op: Operation, g: Tensor) -> Tensor:
    x = op.inputs[0]
    if not isinstance(x, Symbol):
        return _sum(op, g * (op.outputs[0].array.size / max(x.array.size, 1)))
    count, kept = (ops.Cast(ops.Size(y, out_type=np.int64), DstT=np.float64) for y in (x, g))
    return _sum(op, g * ops.Cast(kept / count, DstT=g.dtype))


@rule("Max", "Min")
def _extreme(op: Operation, g: Tensor) -> Tensor:
    """Equal extremes share the gradient."""
    x, axes = op.inputs
    chosen = ops.Cast(ops.Equal(x, _kept(op, op.outputs[0])), DstT=g.dtype)
    return chosen / ops.Sum(chosen, axes, keep_dims=True) * _kept(op, g)


@rule("Prod")
def _product(op: Operation, g: Tensor) -> Tensor:
    """Multiplies all the other elements, and does not divide by this one, which may be zero."""
    x, axes = op.inputs
    gone = list(dict.fromkeys(axes_of(axes, x.ndim))) if x.ndim else []
    order = [*gone, *(axis for axis in range(x.ndim) if axis not in gone)]
    arranged = ops.Transpose(x, order)
    sizes = shape_of(arranged)
    rows = ops.Reshape(arranged, [ops.Prod(sizes[: len(gone)], 0), ops.Prod(sizes[len(gone) :], 0)])
    before = ops.Cumprod(rows, 0, exclusive=True)
    others = before * ops.Cumprod(rows, 0, exclusive=True, reverse=True)
    return _kept(op, g) * ops.Transpose(reshaped_as(others, arranged), ops.InvertPermutation(order))


@rule("EuclideanNorm")
def _norm(op: Operation, g: Tensor) -> Tensor:
    return ops.Mul(op.inputs[0], _kept(op, g / op.outputs[0]))


@rule("L2Loss")
def _half_sum_of_squares(op: Operation, g: Tensor) -> Tensor:
    return ops.Mul(op.inputs[0], g)


@rule("Cumsum")
def _running_sum(op: Operation, g: Tensor) -> Tensor:
    exclusive, reverse = op.attributes["exclusive"], op.attributes["reverse"]
    return ops.Cumsum(g, op.inputs[1], exclusive=exclusive, reverse=not reverse)


@rule("Cumprod")
def _running_product(op: Operation, g: Tensor) -> Tensor:
    """Division fails at zeros. Only the first of them matters, and it is worked out as a one."""
    x, axis = op.inputs
    is_zero = x == 0
    zeros_so_far = ops.Cumsum(
        ops.Cast(is_zero, DstT=np.int32), axis, reverse=op.get_attr("reverse")
    )
    is_first = is_zero & (zeros_so_far == 1)
    without_first = ops.Cumprod(ops.SelectV2(is_first, 1, x), axis, **op.attributes)
    elsewhere = ops.DivNoNan(_running_sum(op, g * op.outputs[0]), x)
    return ops.SelectV2(is_first, _running_sum(op, g * without_first), elsewhere)


def _by_segment(values: Tensor, ids: Tensor) -> Tensor:
    """Returns each element's row of `values`, or zeros where a negative id dropped it."""
    is_kept = (ids >= 0)[(..., *[None] * (values.ndim - 1))]
    return where(is_kept, ops.GatherV2(values, ops.Maximum(ids, 0), 0))


def _segment_sums(data: Tensor, ids: Tensor, like: Tensor) -> Tensor:
    return ops.UnsortedSegmentSum(data, ids, shape_of(like)[0])


def _segment_sizes(ids: Tensor, like: Tensor) -> Tensor:
    sizes = _segment_sums(ops.Cast(ops.OnesLike(ids), DstT=like.dtype), ids, like)
    return ops.Maximum(sizes, 1)[(..., *[None] * (like.ndim - 1))]


@rule("SegmentSum", "UnsortedSegmentSum")
def _segment_sum(op: Operation, g: Tensor) -> Tensor:
    return _by_segment(g, op.inputs[1])


@rule("SegmentMean")
def _segment_mean(op: Operation, g: Tensor) -> Tensor:
    return _segment_sum(op, g / _segment_sizes(op.inputs[1], g))


@rule("SegmentMax", "SegmentMin", "UnsortedSegmentMax", "UnsortedSegmentMin")
def _segment_extreme(op: Operation, g: Tensor) -> Tensor:
    data, ids = op.inputs[:2]
    chosen = ops.Cast(data == _by_segment(op.outputs[0], ids), DstT=g.dtype)
    return chosen * _by_segment(ops.DivNoNan(g, _segment_sums(chosen, ids, g)), ids)


@rule("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN")
@rule(*(f"SparseSegment{kind}WithNumSegments" for kind in ("Sum", "Mean", "SqrtN")))
def _embedding_bag(op: Operation, g: Tensor) -> Gradients:
    table, rows, ids = op.inputs[:3]
    if "Sum" not in op.type:
        sizes = _segment_sizes(ids, g)
        g = g / (sizes if "Mean" in op.type else ops.Sqrt(sizes))
    return [_segment_sums(ops.GatherV2(g, ids, 0), rows, table)]
