"""Making, reading and replacing the diagonals and bands of matrices."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import like
from fsio.runtime.kernels.common import filled, integers, require, zeros

Alignment = Literal["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"]
"""Which side short diagonals are packed against: those above the main one, then those below."""

_MAIN = np.array(0)


@op("Diag", sized_by_data=False)
def _diagonal_tensor(x: Array) -> Array:
    reserve(x.shape * 2, x.dtype)
    return np.diagflat(x).reshape(x.shape * 2)


@op("DiagPart", sized_by_data=False)
def _tensor_diagonal(x: Array) -> Array:
    half = x.shape[: x.ndim // 2]
    require(x.ndim and x.shape == half * 2, "the shape must be one shape twice over")
    return x.reshape([math.prod(half)] * 2).diagonal().reshape(half)


@op("MatrixBandPart", "BatchMatrixBandPart", ignore=["Tindex"], sizes=like(0))
def _band(x: Array, below: Array, above: Array) -> Array:
    """A negative count keeps that whole triangle."""
    (rows, columns), lower, upper = x.shape[-2:], below.item(), above.item()
    require(lower <= rows and upper <= columns, "the band is wider than the matrix")
    if not x.size:
        return x
    keep = np.tri(rows, columns, upper if upper >= 0 else columns, bool)
    if lower >= 0:
        keep &= ~np.tri(rows, columns, -lower - 1, bool)
    return np.where(keep, x, zeros((), x.dtype))


class _Band:
    """Diagonals `k[0]` to `k[-1]` of a matrix, packed as rows with the highest first."""

    def __init__(self, k: Array, rows: int, columns: int, align: Alignment) -> None:
        self.lowest, self.highest = integers(k)[0], integers(k)[-1]
        self.rows, self.columns, self.align = rows, columns, align
        inside = all(not d or -rows < d < columns for d in (self.lowest, self.highest))
        require(inside and self.lowest <= self.highest, "the diagonals are not in the matrix")
        self.width = min(rows + min(self.highest, 0), columns - max(self.lowest, 0))
        count = self.highest - self.lowest + 1
        self.shape = (count, self.width) if count > 1 else (self.width,)

    def places(self) -> Iterator[tuple[tuple[int | slice, ...], tuple[Array, Array]]]:
        """Yields, for each diagonal, its subscript when packed and its subscript in the matrix."""
        for number, d in enumerate(range(self.highest, self.lowest - 1, -1)):
            length = min(self.rows + min(d, 0), self.columns - max(d, 0))
            start = self.width - length if self.align.split("_")[d < 0] == "RIGHT" else 0
            steps = np.arange(length)
            packed = (number, slice(start, start + length))[-len(self.shape) :]
            yield packed, (steps - min(d, 0), steps + max(d, 0))


@op("MatrixDiagPartV3", sized_by_data=False)
def _read(x: Array, k: Array, padding: Array, *, align: Alignment = "RIGHT_LEFT") -> Array:
    band = _Band(k, x.shape[-2], x.shape[-1], align)
    result = filled(x.shape[:-2] + band.shape, padding, x.dtype)
    for packed, cells in band.places() if x.size else ():
        result[..., *packed] = x[..., *cells]
    return result


@op("MatrixSetDiagV3", sizes=like(0))
def _write(x: Array, diagonals: Array, k: Array, *, align: Alignment = "RIGHT_LEFT") -> Array:
    band = _Band(k, x.shape[-2], x.shape[-1], align)
    require(diagonals.shape == x.shape[:-2] + band.shape, "the diagonals do not fit the matrix")
    result = x.copy()
    for packed, cells in band.places() if x.size else ():
        result[..., *cells] = diagonals[..., *packed]
    return result


@op("MatrixDiagV3", sized_by_data=False)
def _make(
    diagonals: Array,
    k: Array,
    rows: Array,
    columns: Array,
    padding: Array,
    *,
    align: Alignment = "RIGHT_LEFT",
) -> Array:
    """A size of -1 is the least that fits; if both are -1, the matrix is square."""
    lowest, highest = integers(k)[0], integers(k)[-1]
    least = (diagonals.shape[-1] - min(highest, 0), diagonals.shape[-1] + max(lowest, 0))
    given = (rows.item(), columns.item())
    shape = [fit if size == -1 else size for size, fit in zip(given, least, strict=True)]
    shape = [max(least)] * 2 if given == (-1, -1) else shape
    batch = diagonals.shape[: -1 if lowest == highest else -2]
    return _write(filled((*batch, *shape), padding, diagonals.dtype), diagonals, k, align=align)


@op("MatrixDiagPart", "BatchMatrixDiagPart", "MatrixDiagPartV2", sized_by_data=False)
def _read_left_aligned(x: Array, k: Array = _MAIN, padding: Array = _MAIN) -> Array:
    return _read(x, k, padding, align="LEFT_LEFT")


@op("MatrixSetDiag", "BatchMatrixSetDiag", "MatrixSetDiagV2", sizes=like(0))
def _write_left_aligned(x: Array, diagonals: Array, k: Array = _MAIN) -> Array:
    return _write(x, diagonals, k, align="LEFT_LEFT")


@op("MatrixDiagV2", sized_by_data=False)
def _make_left_aligned(
    diagonals: Array, k: Array, rows: Array, columns: Array, padding: Array
) -> Array:
    return _make(diagonals, k, rows, columns, padding, align="LEFT_LEFT")


@op("MatrixDiag", "BatchMatrixDiag", sized_by_data=False)
def _make_square(diagonal: Array) -> Array:
    return _write(zeros((*diagonal.shape, diagonal.shape[-1]), diagonal.dtype), diagonal, _MAIN)
