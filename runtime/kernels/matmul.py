"""Matrix products and einsum, all of them on BLAS."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_letters
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.runtime.core import budgets, calls, threads
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import Known, Sizes, broadcast
from fsio.runtime.core.traits import ALL
from fsio.runtime.kernels.common import DType, along, is_half, require, widen, widened

_SMALL_WORK = 1 << 21
"""Below this, it counts that `dot` is quicker to call than `matmul`."""
_FEW_ROWS = 4
_LARGE_MATRIX = 1 << 17
_PACKING = 16
"""BLAS rearranges the right matrix first, which costs as much as this many more rows."""
_WORK = {"f": 1, "d": 2, "F": 4, "D": 8}
"""What a multiply-add of each type costs, in those of float32."""
_WORK_WITHOUT_BLAS = 100
_UNINTERRUPTED_WORK = 50_000_000_000
_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_PRODUCT: dict[str, Any] = {"multiplies": True, "replays": ALL}


def multiply(x: Array, y: Array, out: Array | None = None) -> Array:
    """Does `np.matmul` on as many threads as pay, each with some matrices, rows or columns."""
    rows, columns = x.shape[-2], y.shape[-1]
    work = max(x.size * columns, y.size * (rows + _PACKING))
    count = threads.count_for(work)
    if count == 1:
        is_small = out is None and x.ndim == y.ndim == 2 and len(y) > 1 and work < _SMALL_WORK
        return calls.run(np.ndarray.dot if is_small else np.matmul, x, y, out=out)
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    result = calls.empty((*batch, rows, columns), np.result_type(x, y)) if out is None else out
    x, y = (np.broadcast_to(matrix, batch + matrix.shape[-2:]) for matrix in (x, y))
    even = (i for i, size in enumerate(batch) if size > 4 * count or not size % count)
    axis = next(even, len(batch))
    if axis == len(batch) and columns > 2 * rows:  # Rows are better for the ops that follow.
        axis += 1

    def multiply_share(share: slice) -> None:
        part = along(axis, share)
        left, right = x if axis > len(batch) else x[part], y if axis == len(batch) else y[part]
        calls.run(np.matmul, left, right, out=result[part])

    threads.spread(multiply_share, result.shape[axis], work)
    return result


def _product(x: Array, y: Array) -> Array:
    if is_half(x.dtype):
        return _product(widen(x), widen(y)).astype(x.dtype)
    batch = x.shape[:-2]
    if y.ndim > 2 and y.shape[:-2] != batch:
        batch = np.broadcast_shapes(batch, y.shape[:-2])
    shape = (*batch, x.shape[-2], y.shape[-1])
    reserve(shape, x.dtype)
    work_per_row = y.shape[-1] * x.shape[-1] * _WORK.get(x.dtype.char, _WORK_WITHOUT_BLAS)
    work = math.prod(shape[:-1]) * work_per_row
    budgets.reserve_work(work)
    if work > _UNINTERRUPTED_WORK:
        return _in_bands(x, y, shape, max(1, _UNINTERRUPTED_WORK // work_per_row))
    if batch and y.ndim == 2:  # One tall product is faster than a loop of short ones.
        rows = calls.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
        return _product(rows, y).reshape(shape)
    if not batch and 1 < len(x) <= _FEW_ROWS and y.size >= _LARGE_MATRIX:
        # BLAS repacks all of `y` for a matrix product, and only reads it for a vector's.
        return multiply(x[:, None], y).reshape(shape)
    return multiply(x, y)


def _in_bands(x: Array, y: Array, shape: Shape, rows: int) -> Array:
    """Multiplies so many rows at a time, so that the run's clock is read in between."""
    x, y = (np.broadcast_to(matrix, shape[:-2] + matrix.shape[-2:]) for matrix in (x, y))
    out = calls.empty(shape, np.result_type(x, y))
    for band in budgets.chunks(shape[:-1], rows):
        multiply(x[band], y[band[: len(shape) - 2]], out[band])
    return out


def _multiplied(a: Known, b: Known, **flags: object) -> Sizes:
    rows = a.shape[-1 if flags.get("transpose_a") or flags.get("adj_x") else -2]
    columns = b.shape[-2 if flags.get("transpose_b") or flags.get("adj_y") else -1]
    return *broadcast(a.shape[:-2], b.shape[:-2]), rows, columns


@op("MatMul", ignore=["grad_a", "grad_b"], sizes=_multiplied, **_PRODUCT)
def _matmul(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    require(a.ndim == b.ndim == 2, "both inputs must be matrices")
    return _product(a.T if transpose_a else a, b.T if transpose_b else b)


@op("SparseMatMul", ignore=["Ta", "Tb", "a_is_sparse", "b_is_sparse"], sizes=_multiplied, scratch=0)
def _matmul_in_float32(
    a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False
) -> Array:
    return _matmul(widen(a), widen(b), transpose_a=transpose_a, transpose_b=transpose_b)


def adjoint_of(x: Array) -> Array:
    """Returns the conjugate transpose of each matrix."""
    return calls.run(np.conjugate, x.mT) if x.dtype.kind == "c" else x.mT


@op("BatchMatMul", "BatchMatMulV2", ignore=["grad_x", "grad_y"], sizes=_multiplied, **_PRODUCT)
def _batch_matmul(x: Array, y: Array, *, adj_x: bool = False, adj_y: bool = False) -> Array:
    require(x.ndim >= 2 and y.ndim >= 2, "both inputs must have at least two axes")
    return _product(adjoint_of(x) if adj_x else x, adjoint_of(y) if adj_y else y)


@op("BatchMatMulV3", ignore=["Ta", "Tb", "grad_x", "grad_y"], sizes=_multiplied, scratch=16)
def _batch_matmul_as(
    x: Array, y: Array, *, Tout: DType, adj_x: bool = False, adj_y: bool = False
) -> Array:
    x, y = x.astype(Tout, copy=False), y.astype(Tout, copy=False)
    return _batch_matmul(x, y, adj_x=adj_x, adj_y=adj_y)


@dataclass(frozen=True)
class _Contraction:
    """An einsum of two operands, as one matrix product with rearrangements on either side."""

    arrange: tuple[str, str]
    """For each operand, a one-operand einsum that orders its axes and sums those it alone has."""
    matrices: tuple[Shape, Shape]
    unfolded: Shape
    order: tuple[int, ...]


def einsum_labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Returns a letter for each axis of each operand and of the result, ellipses spelled out."""
    equation = equation.replace(" ", "")
    require(re.fullmatch(f"{_TERM}(,{_TERM})?->{_TERM}", equation), "malformed einsum equation")
    left, result = equation.split("->")
    terms = left.split(",")
    spans = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)[: max(spans)]
    operands = [
        term.replace("...", spare[len(spare) - span :])
        for term, span in zip(terms, spans, strict=True)
    ]
    require(list(map(len, operands)) == ranks, "an operand's rank does not match the equation")
    require("..." in result or not spare, "the result needs an ellipsis")
    return operands, result.replace("...", spare)


@lru_cache(maxsize=1024)
def _plan_contraction(equation: str, x_shape: Shape, y_shape: Shape) -> _Contraction:
    (x_labels, y_labels), result = einsum_labels(equation, [len(x_shape), len(y_shape)])
    x, y = dict(zip(x_labels, x_shape, strict=True)), dict(zip(y_labels, y_shape, strict=True))
    batch = [label for label in result if label in x and label in y]
    rows = [label for label in x if label in result and label not in y]
    columns = [label for label in y if label in result and label not in x]
    inner = [label for label in x if label in y and label not in result]
    require(all(x[label] == y[label] for label in inner), "contracted axes differ in size")

    def matrix(sizes: dict[str, int], *sides: list[str]) -> Shape:
        folded = (math.prod(sizes[label] for label in side) for side in sides)
        return (*(sizes[label] for label in batch), *folded)

    left, right = matrix(x, rows, inner), matrix(y, inner, columns)
    free = [x[label] for label in rows] + [y[label] for label in columns]
    return _Contraction(
        arrange=(
            f"{x_labels}->{''.join(batch + rows + inner)}",
            f"{y_labels}->{''.join(batch + inner + columns)}",
        ),
        matrices=(left, right),
        unfolded=(*np.broadcast_shapes(left[:-2], right[:-2]), *free),
        order=tuple(map((batch + rows + columns).index, result)),
    )


def _contracted(*operands: Known, equation: str, **_: object) -> Sizes:
    terms, result = einsum_labels(equation, [len(x.shape) for x in operands])
    axes = list(zip("".join(terms), (size for x in operands for size in x.shape), strict=True))
    return [broadcast(*([size] for own, size in axes if own == label))[0] for label in result]


@op("Einsum", sizes=_contracted, **_PRODUCT)
@widened
def _einsum(x: Array, y: Array | None = None, *, equation: str) -> Array:
    if y is None:
        return _einsum_of_one(x, equation)
    plan = _plan_contraction(equation, x.shape, y.shape)
    left = calls.reshape(_arranged(x, plan.arrange[0]), plan.matrices[0])
    right = calls.reshape(_arranged(y, plan.arrange[1]), plan.matrices[1])
    return calls.reshape(_product(left, right), plan.unfolded).transpose(plan.order)


def _arranged(x: Array, equation: str) -> Array:
    before, after = equation.split("->")
    if len(before) == len(after):
        return x.transpose([before.index(label) for label in after])
    shape = tuple(x.shape[before.index(label)] for label in after)
    return calls.run(np.einsum, equation, x, out=calls.empty(shape, x.dtype))


def _einsum_of_one(x: Array, equation: str) -> Array:
    """A label that the result repeats, as gradients of traces do, makes a diagonal."""
    (labels,), result = einsum_labels(equation, [x.ndim])
    distinct = "".join(dict.fromkeys(result))
    values = np.einsum(f"{labels}->{distinct}", x)
    if distinct == result:
        return values
    shape = [values.shape[distinct.index(label)] for label in result]
    reserve(shape, x.dtype)
    inflated = np.zeros(shape, x.dtype)
    np.einsum(f"{result}->{distinct}", inflated)[...] = values
    return inflated
