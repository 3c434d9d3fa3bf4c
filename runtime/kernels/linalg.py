"""Factorizations, solvers and determinants of batches of matrices."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import like
from fsio.runtime.kernels.common import require, widened
from fsio.runtime.kernels.matmul import adjoint_of

_WORK_PER_ELEMENT = 500
"""Of a small matrix, for which calling LAPACK is the cost."""


def _factoring(weight: float) -> Callable[..., float]:
    """Returns the cost of an op that takes as long as `weight` matrix products."""

    def cost(x: Array, *, full_matrices: bool = False, **_: object) -> float:
        least, most = min(x.shape[-2:], default=0), max(x.shape[-2:], default=0)
        work = x.size * ((most if full_matrices else least) + _WORK_PER_ELEMENT)
        return weight * work * (4 if x.dtype.kind == "c" else 1)

    return cost


def _solving(weight: float) -> Callable[..., float]:
    def cost(matrix: Array, rhs: Array, *_inputs: Array, **_: object) -> float:
        batch = np.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
        matrices = np.broadcast_to(matrix, batch + matrix.shape[-2:])
        return _factoring(weight)(matrices) + 4 * matrices.size * math.prod(rhs.shape[-1:])

    return cost


def _svd_cost(x: Array, *, compute_uv: bool, full_matrices: bool) -> float:
    return _factoring(48 if compute_uv else 16)(x, full_matrices=full_matrices and compute_uv)


def _least_squares_cost(*inputs: Array, fast: bool) -> float:
    return _solving(6 if fast else 48)(*inputs)


def _reserve_square_factors(x: Array) -> None:
    reserve((*x.shape[:-2], max(x.shape[-2:]) ** 2), x.dtype)


@op("Cholesky", "BatchCholesky", sizes=like(0), cost=_factoring(1))
@widened
def _cholesky(x: Array) -> Array:
    """A matrix that is not positive definite gives NaN."""
    require(x.shape[-1] == x.shape[-2], "the matrices must be square")
    try:
        return np.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        if x.ndim > 2:
            return np.stack([_cholesky(matrix) for matrix in x])
        return np.tril(np.full_like(x, np.nan))


@op("MatrixInverse", "BatchMatrixInverse", sizes=like(0), cost=_factoring(6))
@widened
def _inverse(x: Array, *, adjoint: bool = False) -> Array:
    return np.linalg.inv(adjoint_of(x) if adjoint else x)


@op(
    "MatrixDeterminant",
    "BatchMatrixDeterminant",
    sizes=lambda x, **_: x.shape[:-2],
    cost=_factoring(2),
)
@widened
def _determinant(x: Array) -> Array:
    return np.linalg.det(x)


@op(
    "LogMatrixDeterminant",
    outputs=["sign", "log_abs_determinant"],
    sizes=lambda x, **_: x.shape[:-2],
    cost=_factoring(2),
)
def _log_determinant(x: Array) -> list[Array]:
    return [np.asarray(part, x.dtype) for part in np.linalg.slogdet(x)]


@op("MatrixSolve", "BatchMatrixSolve", sized_by_data=False, cost=_solving(2))
@widened
def _solve(matrix: Array, rhs: Array, *, adjoint: bool = False) -> Array:
    require(rhs.ndim >= 2, "the right-hand sides must be matrices")
    batch = np.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
    reserve(batch + rhs.shape[-2:], rhs.dtype)
    return np.linalg.solve(adjoint_of(matrix) if adjoint else matrix, rhs)


@op("MatrixTriangularSolve", "BatchMatrixTriangularSolve", sized_by_data=False, cost=_solving(2))
@widened
def _solve_triangular(
    matrix: Array, rhs: Array, *, lower: bool = True, adjoint: bool = False
) -> Array:
    require(matrix.shape[-1] == matrix.shape[-2], "the matrices must be square")
    triangle = np.tril(matrix) if lower else np.triu(matrix)
    triangle = adjoint_of(triangle) if adjoint else triangle
    if lower == adjoint:
        return _solve(triangle, rhs)
    # Reversed, it is upper triangular, and elimination has nothing to pivot or to round.
    return _solve(triangle[..., ::-1, ::-1], rhs[..., ::-1, :])[..., ::-1, :]


@op("MatrixSolveLs", "BatchMatrixSolveLs", sized_by_data=False, cost=_least_squares_cost)
def _least_squares(matrix: Array, rhs: Array, regularizer: Array, *, fast: bool = True) -> Array:
    """Only the fast method, which solves the normal equations, uses the regularizer."""
    require(matrix.shape[:-1] == rhs.shape[:-1], "both sides must have the same rows")
    reserve((*matrix.shape[:-2], matrix.shape[-1], rhs.shape[-1]), rhs.dtype)
    if not fast:
        return np.linalg.pinv(matrix) @ rhs
    rows, columns = matrix.shape[-2:]
    adjoint = adjoint_of(matrix)
    ridge = regularizer.item() * np.eye(min(rows, columns), dtype=matrix.dtype)
    if rows >= columns:
        return np.linalg.solve(adjoint @ matrix + ridge, adjoint @ rhs)
    return adjoint @ np.linalg.solve(matrix @ adjoint + ridge, rhs)


@op("Qr", outputs=["q", "r"], sized_by_data=False, cost=_factoring(10))
def _qr(x: Array, *, full_matrices: bool = False) -> tuple[Any, ...]:
    if full_matrices:
        _reserve_square_factors(x)
    return np.linalg.qr(x, "complete" if full_matrices else "reduced")


@op("Svd", "BatchSvd", outputs=["s", "u", "v"], sized_by_data=False, cost=_svd_cost, scratch=128)
def _svd(x: Array, *, compute_uv: bool = True, full_matrices: bool = False) -> list[Array]:
    if not compute_uv:
        return [np.linalg.svdvals(x).astype(x.dtype), *np.zeros(2, x.dtype)]
    if full_matrices:
        _reserve_square_factors(x)
    u, s, v = np.linalg.svd(x, full_matrices)
    return [s.astype(x.dtype), u, adjoint_of(v)]


@op(
    "SelfAdjointEigV2",
    "BatchSelfAdjointEigV2",
    outputs=["e", "v"],
    sized_by_data=False,
    cost=_factoring(16),
)
def _eigh(x: Array, *, compute_v: bool = True) -> list[Array]:
    values, vectors = np.linalg.eigh(x)
    return [values.astype(x.dtype), vectors if compute_v else np.zeros((), x.dtype)]


@op("Cross", sizes=like(0))
@widened
def _cross(a: Array, b: Array) -> Array:
    require(a.shape == b.shape and a.shape[-1:] == (3,), "inputs must be 3-vectors of one shape")
    return np.cross(a, b)
