"""How the values of two checkpoints' tensors differ, measured in bounded memory."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fsio.checkpoint.schema import numeric
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.tools.stacks import Stack
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.scanning import scan
from fsio.checkpoint.transfer.sources import Source
from fsio.progress import Progress

_LEAST_EXACT_NORM = 1e-12  # Below this, float32's squares may have been flushed to zero.


class Change(NamedTuple):
    """How a tensor's values differ. An error is infinite where only one side is finite."""

    differing: int
    """The elements that are not within the tolerances."""
    size: int
    max_abs: float | None
    """The largest `|a - b|`, or None for what is not a number, such as a string."""
    max_rel: float | None
    """The largest `|a - b| / |b|`, likewise."""


class Measured(NamedTuple):
    change: Change
    rel_l2: float | None = None


class Tolerance(NamedTuple):
    absolute: float
    relative: float


class Pair(NamedTuple):
    """Two tensors of one shape, each with the type of its values."""

    a: Source
    a_type: DType
    b: Source
    b_type: DType


class _Part(NamedTuple):
    """The differences among some elements, with the L2 norms of `a - b` and of `a` there."""

    differing: int = 0
    size: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0
    distance: float = 0.0
    norm: float = 0.0
    are_numbers: bool = True


def measure(
    pairs: Mapping[str, Pair],
    places: Sequence[str],
    tolerance: Tolerance,
    progress: Progress | None,
) -> dict[str, Measured]:
    """Returns a change for each pair that is not the same in type and value."""
    found: dict[str, _Part] = {}
    sizes: dict[str, int] = {}
    lock = threading.Lock()

    def note(name: str, part: _Part) -> None:
        with lock:
            found[name] = _joined(found.get(name, _Part()), part)

    def compare(name: str, start: int, stop: int) -> None:
        pair = pairs[name]
        a = numeric.columns(pair.a.read(start, stop), pair.a_type)
        b = numeric.columns(pair.b.read(start, stop), pair.b_type)
        per_element = sum(column.size for column, _ in a) // (stop - start)
        sizes[name] = math.prod(pair.a.shape) * per_element
        for x, y in zip(a, b, strict=True):
            for part in _parts(*x, *y, tolerance):
                note(name, part)

    def add_norm(name: str, start: int, stop: int) -> None:
        pair = pairs[name]
        for column, dtype in numeric.columns(pair.a.read(start, stop), pair.a_type):
            for block in numeric.blocks(column) if numeric.is_number(dtype) else ():
                [norm] = _norms(numeric.computable(block, dtype)[None]).tolist()
                note(name, _Part(norm=norm))

    scan(places, {name: pair.a for name, pair in pairs.items()}, compare, progress)
    # Equal blocks were only compared as bytes, so a tensor that has some is read again.
    again = [name for name, part in found.items() if part.are_numbers and part.size < sizes[name]]
    found |= {name: found[name]._replace(norm=0.0) for name in again}
    scan(places, {name: pairs[name].a for name in again}, add_norm)
    return {name: _measured(part, sizes[name]) for name, part in found.items()}


def measure_stacks(a: Stack, b: Stack, tolerance: Tolerance) -> dict[int, Measured]:
    """Does `measure` for the rows of two stacks, and goes by their numbers."""
    (x, a_type), (y, b_type) = a, b
    rows = np.arange(len(x))
    if a_type is b_type:
        rows = rows[(x.view(np.uint8) != y.view(np.uint8)).any(axis=1)]
    parts = _of_rows(x[rows], a_type, y[rows], b_type, tolerance)
    return {n: _measured(p, p.size) for n, p in zip(rows.tolist(), parts, strict=True) if p}


def _joined(a: _Part, b: _Part) -> _Part:
    return _Part(
        a.differing + b.differing,
        a.size + b.size,
        max(a.max_abs, b.max_abs),
        max(a.max_rel, b.max_rel),
        math.hypot(a.distance, b.distance),
        math.hypot(a.norm, b.norm),
        a.are_numbers and b.are_numbers,
    )


def _measured(part: _Part, size: int) -> Measured:
    if not part.are_numbers:
        return Measured(Change(part.differing, size, None, None))
    is_unbounded = part.distance == math.inf or (part.distance and not part.norm)
    rel_l2 = math.inf if is_unbounded else part.distance and part.distance / part.norm
    return Measured(Change(part.differing, size, part.max_abs, part.max_rel), rel_l2)


def _norms(rows: Array) -> Array:
    """Returns the L2 norm of each row's finite values, however large or small they are."""
    values = rows if rows.dtype.kind in "fc" else rows.astype(np.float64)
    with np.errstate(all="ignore"):
        norms: Array = np.sqrt(
            np.vecdot(values, values).real, dtype=np.result_type(values.real, float)
        )
        if (is_odd := ~((norms > _LEAST_EXACT_NORM) & (norms < math.inf))).any():
            odd = values[is_odd].astype(np.result_type(values, np.float64))
            sizes = np.where(np.isfinite(odd), np.abs(odd), 0)
            largest = sizes.max(axis=1)
            units = np.where(largest, largest, 1)[:, None]
            norms[is_odd] = largest * np.linalg.norm(sizes / units, axis=1)
        return norms.astype(np.float64)


def _parts(
    a: Array, a_type: DType, b: Array, b_type: DType, tolerance: Tolerance
) -> Iterator[_Part]:
    """Yields a part for each block of two stretches that is not the same in type and value."""
    if not numeric.is_number(a_type):
        held_as = object if a.dtype.hasobject else f"V{a.itemsize}"  # Dates go by their bytes.
        if a.itemsize and (differing := int(np.count_nonzero(a.view(held_as) != b.view(held_as)))):
            yield _Part(differing, are_numbers=False)
        return
    for x, y in zip(numeric.blocks(a), numeric.blocks(b), strict=True):
        if a_type is not b_type or not _same_bytes(x, y):
            yield from filter(None, _of_rows(x[None], a_type, y[None], b_type, tolerance))


def _signs_differ(a: Array, b: Array) -> bool:
    """Zeros of either sign are equal, yet not the same: one over each shows it."""
    if a.dtype.kind == "c":
        return _signs_differ(a.real, b.real) or _signs_differ(a.imag, b.imag)
    return a.dtype.kind == "f" and bool(((np.signbit(a) != np.signbit(b)) & (a == b)).any())


def _same_bytes(a: Array, b: Array) -> bool:
    word = np.uint8 if a.nbytes % 8 else np.uint64
    x, y = np.frombuffer(memory.flat_bytes(a), word), np.frombuffer(memory.flat_bytes(b), word)
    return bool(x[0] == y[0] and (x == y).all())


@np.errstate(all="ignore")
def _of_rows(
    x: Array, a_type: DType, y: Array, b_type: DType, tolerance: Tolerance
) -> list[_Part | None]:
    """Returns a part for each row, or None if it is the same in type and value."""
    a, b = numeric.computable(x, a_type), numeric.computable(y, b_type)
    errors, scale = _distances(a, b), np.abs(b if b.dtype.kind in "fc" else b.astype(np.float64))
    largest = errors.max(axis=1)
    if not np.isfinite(largest).all():
        if len(a) > 1:  # So that no row's precision depends on its neighbours.
            rows = zip(x[:, None], y[:, None], strict=True)
            return [_of_rows(p, a_type, q, b_type, tolerance)[0] for p, q in rows]
        errors, scale = _with_non_finite(a, b)
        largest = errors.max(axis=1)
    allowed = tolerance.absolute + (tolerance.relative * scale if tolerance.relative else 0.0)
    counts = map(int, map(np.count_nonzero, errors > allowed))
    ratios = np.divide(errors, scale, out=scale if scale.dtype == errors.dtype else None)
    relative = np.fmax.reduce(ratios, axis=1, initial=0.0)  # It skips 0 / 0.
    distances = np.where(largest < math.inf, _norms(errors), math.inf)
    columns = np.array([largest, relative, distances, _norms(a)], np.float64).T.tolist()
    parts = (_Part(count, a.shape[1], *row) for count, row in zip(counts, columns, strict=True))
    return [
        p if p.differing or p.max_abs or a_type is not b_type or _signs_differ(a[i], b[i]) else None
        for i, p in enumerate(parts)
    ]


def _distances(a: Array, b: Array) -> Array:
    """Returns `|a - b|`, which is 0 only for equal values, even for integers beyond 2**53."""
    if a.dtype.kind in "fc" and b.dtype.kind in "fc":
        difference: Array = a - b
    else:
        (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
        difference = (a_high - b_high) + (a_low - b_low)
    return np.abs(difference, out=None if difference.dtype.kind == "c" else difference)


def _split(values: Array) -> tuple[Array, Array | float]:
    """Returns two parts that float64 holds exactly, and whose sum is `values`."""
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        return values.astype(np.result_type(values, np.float64)), 0.0
    low = np.fmod(values, 2048)
    return (values - low).astype(np.float64), low.astype(np.float64)


def _with_non_finite(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the errors and their scale, given NaN, infinity or an overflow of `a - b`."""
    a, b = (x.astype(np.result_type(x, np.float64)) if x.dtype.kind in "fc" else x for x in (a, b))
    errors = _distances(a, b)
    odd = ~np.isfinite(errors)
    real, imaginary = (
        (x == y) | (np.isnan(x) & np.isnan(y)) for x, y in ((a.real, b.real), (a.imag, b.imag))
    )
    alike = real & imaginary
    errors[odd] = np.where(alike[odd], 0.0, np.inf)
    return errors, np.where(odd, 0.0, np.abs(b.astype(np.result_type(b, np.float64))))
