"""Factorizations, solvers and determinants of batches of matrices."""

from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import require, widened
from fsio.runtime.kernels.matmul import adjoint_of


def _reserve_factoring(x: Array) -> None:
    budgets.reserve_work(x.size * min(x.shape[-2:]))


def _reserve_square_factors(x: Array) -> None:
    reserve((*x.shape[:-2], max(x.shape[-2:]) ** 2), x.dtype)


@op("Cholesky", "BatchCholesky")
@widened
def _cholesky(x: Array) -> Array:
    """A matrix that is not positive definite gives NaN."""
    _reserve_factoring(x)
    require(x.shape[-1] == x.shape[-2], "the matrices must be square")
    try:
        return np.linalg.cholesky(x)
    except np.linalg.LinAlgError:
        if x.ndim > 2:
            return np.stack([_cholesky(matrix) for matrix in x])
        return np.tril(np.full_like(x, np.nan))


@op("MatrixInverse", "BatchMatrixInverse")
@widened
def _inverse(x: Array, *, adjoint: bool = False) -> Array:
    _reserve_factoring(x)
    return np.linalg.inv(adjoint_of(x) if adjoint else x)


@op("MatrixDeterminant", "BatchMatrixDeterminant")
@widened
def _determinant(x: Array) -> Array:
    _reserve_factoring(x)
    return np.linalg.det(x)


@op("LogMatrixDeterminant", outputs=["sign", "log_abs_determinant"])
def _log_determinant(x: Array) -> list[Array]:
    _reserve_factoring(x)
    return [np.asarray(part, x.dtype) for part in np.linalg.slogdet(x)]


@op("MatrixSolve", "BatchMatrixSolve")
@widened
def _solve(matrix: Array, rhs: Array, *, adjoint: bool = False) -> Array:
    require(rhs.ndim >= 2, "the right-hand sides must be matrices")
    batch = np.broadcast_shapes(matrix.shape[:-2], rhs.shape[:-2])
    reserve(batch + rhs.shape[-2:], rhs.dtype)
    _reserve_factoring(np.broadcast_to(matrix, batch + matrix.shape[-2:]))
    return np.linalg.solve(adjoint_of(matrix) if adjoint else matrix, rhs)


@op("MatrixTriangularSolve", "BatchMatrixTriangularSolve")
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


@op("MatrixSolveLs", "BatchMatrixSolveLs")
def _least_squares(matrix: Array, rhs: Array, regularizer: Array, *, fast: bool = True) -> Array:
    """Only the fast method, which solves the normal equations, uses the regularizer."""
    _reserve_factoring(matrix)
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


@op("Qr", outputs=["q", "r"])
def _qr(x: Array, *, full_matrices: bool = False) -> tuple[Any, ...]:
    _reserve_factoring(x)
    if full_matrices:
        _reserve_square_factors(x)
    return np.linalg.qr(x, "complete" if full_matrices else "reduced")


@op("Svd", "BatchSvd", outputs=["s", "u", "v"])
def _svd(x: Array, *, compute_uv: bool = True, full_matrices: bool = False) -> list[Array]:
    _reserve_factoring(x)
    if not compute_uv:
        return [np.linalg.svdvals(x).astype(x.dtype), *np.zeros(2, x.dtype)]
    if full_matrices:
        _reserve_square_factors(x)
    u, s, v = np.linalg.svd(x, full_matrices)
    return [s.astype(x.dtype), u, adjoint_of(v)]


@op("SelfAdjointEigV2", "BatchSelfAdjointEigV2", outputs=["e", "v"])
def _eigh(x: Array, *, compute_v: bool = True) -> list[Array]:
    _reserve_factoring(x)
    values, vectors = np.linalg.eigh(x)
    return [values.astype(x.dtype), vectors if compute_v else np.zeros((), x.dtype)]


@op("Cross")
@widened
def _cross(a: Array, b: Array) -> Array:
    require(a.shape == b.shape and a.shape[-1:] == (3,), "inputs must be 3-vectors of one shape")
    return np.cross(a, b)
