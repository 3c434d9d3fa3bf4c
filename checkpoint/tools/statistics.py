"""Statistics of tensors, gathered in one pass and in bounded memory."""

import functools
import math
import threading
from typing import NamedTuple

import numpy as np

from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.schema import gc_pause, numeric
from fsio.checkpoint.schema.columns import UNREADABLE
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.names import Filter, Select
from fsio.checkpoint.tools.stacks import Stack, Stacks
from fsio.checkpoint.transfer.scanning import scan
from fsio.progress import Meter, Progress

_BIN_BITS = 8
_LEAST_EXPONENT = -1000
_SAMPLE_STEP = 31  # A prime, so that a sample takes every column of a matrix in turn.
_LEAST_SAMPLED = 1 << 16
_COUNTED_TOGETHER = 1 << 18
_SAFE_TO_SQUARE = 1e15  # In float32, and so is one over it.


class Histogram(NamedTuple):
    """Exact counts: bin `i` starts at `(first + i) * 2**exponent`.

    Widths that are powers of two let the histograms of parts be added, whatever their ranges.
    """

    exponent: int
    first: int
    counts: Array
    """In the narrowest type that holds them, as a checkpoint may have a million histograms."""

    def grouped(self, most: int) -> tuple[list[float], list[int]]:
        """Returns the edges and counts of at most `most` bins of equal width."""
        size, width = self.counts.size, 2.0**self.exponent
        step = -(-size // most)
        edges = [edge * width for edge in range(self.first, self.first + size + step, step)]
        return edges, np.add.reduceat(self.counts, np.arange(0, size, step)).tolist()


class Statistics(NamedTuple):
    """Facts about numbers. From `min` on they are of the finite ones, and None if there are none.

    A complex number counts as its magnitude, and a record as all the numbers in it. A magnitude
    beyond the range of float64 counts as the end of that range.
    """

    size: int = 0
    zeros: int = 0
    nans: int = 0
    infinities: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    histogram: Histogram | None = None

    @property
    def finite(self) -> int:
        """How many of the values are finite."""
        return self.size - self.nans - self.infinities


def of_tensors(
    reader: Reader,
    select: Select | None = None,
    progress: Progress | None = None,
    *,
    rough: bool = False,
) -> dict[str, Statistics]:
    """Returns the statistics of each selected tensor that holds numbers. Damage raises.

    `rough` is quicker and good enough to look at: in a large float32 tensor, the mean and the
    deviation have that precision, and the histogram is estimated from a sample and the extremes.
    """
    tensors, is_chosen = reader.tensors, Filter(select).among(reader.tensors, reader.uri)
    readable = reader.stored.where(reader.stored.column("form") != UNREADABLE)
    names = [n for n in readable if is_chosen(n) and numeric.holds_numbers(tensors[n].type)]
    with gc_pause.paused():
        stacks = Stacks((reader, names))
        firsts = stacks.firsts()
        small, others = stacks.divided(firsts)
    sources = reader.sources(names[position] for position in others)
    found = dict.fromkeys(sources, Statistics())
    lock = threading.Lock()

    def visit_stack(positions: list[int], stack: list[Stack]) -> None:
        found.update(zip(map(names.__getitem__, positions), _of_stack(*stack[0]), strict=True))

    def visit(name: str, start: int, stop: int) -> None:
        part = of_array(sources[name].read(start, stop), sources[name].dtype, rough)
        with lock:
            found[name] = _joined(found[name], part)

    sizes = stacks.size(small), sum(source.size for source in sources.values())
    meter = Meter(progress, sum(sizes))
    stacks.visit(small, visit_stack, meter.share(sizes[0]))
    with reader.explaining():
        scan([reader.uri], sources, visit, meter.share(sizes[1]))
    return {name: found[names[first]] for name, first in zip(names, firsts, strict=True)}


def of_array(array: Array, dtype: DType, rough: bool = False) -> Statistics:
    """Returns the statistics of numbers in memory."""
    parts = []
    with np.errstate(all="ignore"):
        for column, inner in numeric.columns(array.reshape(-1), dtype):
            if not (numeric.is_number(inner) and column.size):
                continue
            is_large = column.size > _LEAST_SAMPLED
            if rough and is_large and inner.name == "float32":
                parts.append(_of_block(column, inner, rough))
            elif is_large and inner.itemsize <= 2:
                parts.append(_of_patterns(column, inner))
            else:
                parts += [_of_block(block, inner) for block in numeric.blocks(column)]
        return functools.reduce(_joined, parts, Statistics())


def _of_stack(rows: Array, dtype: DType) -> list[Statistics]:
    values = _real(rows, dtype)
    is_finite: Array = np.all(np.isfinite(values), axis=1)
    finite = iter(_measured(values[is_finite]))
    return [next(finite) if ok else _of_block(rows[i], dtype) for i, ok in enumerate(is_finite)]


def _of_patterns(flat: Array, dtype: DType) -> Statistics:
    """A narrow type has few patterns of bits, so it is quickest to count each."""
    bits, counts = flat.view(f"u{dtype.itemsize}"), np.zeros(256**dtype.itemsize, np.intp)
    for start in range(0, bits.size, _COUNTED_TOGETHER):
        some = np.bincount(bits[start : start + _COUNTED_TOGETHER])
        counts[: some.size] += some
    seen = np.flatnonzero(counts)
    values, counts = _real(seen.astype(bits.dtype).view(flat.dtype), dtype), counts[seen]
    nans, infinities = (int(counts[test(values)].sum()) for test in (np.isnan, np.isinf))
    is_finite = np.isfinite(values)
    [found] = _measured(values[None, is_finite], counts[is_finite]) or [Statistics()]
    return found._replace(size=flat.size, nans=nans, infinities=infinities)


def _of_block(block: Array, dtype: DType, rough: bool = False) -> Statistics:
    values, nans, infinities = _real(block, dtype), 0, 0
    low, high = values.min().item(), values.max().item()
    if not (math.isfinite(low) and math.isfinite(high)):
        nans, infinities = numeric.count_non_finite(block, dtype)
        values = values[np.isfinite(values)]
    elif rough and high - low > 1 / _SAFE_TO_SQUARE and max(-low, high) < _SAFE_TO_SQUARE:
        return _estimated(values, low, high)
    parts = (_measured(part[None])[0] for part in numeric.blocks(values))
    return functools.reduce(_joined, parts, Statistics(nans + infinities, 0, nans, infinities))


def _measured(rows: Array, weights: Array | None = None) -> list[Statistics]:
    """Returns the statistics of each row of finite values, which occur `weights` times each.

    In units of a bin's width, no value is large or small enough to spoil a sum of squares.
    """
    if not rows.size:
        return []
    size = rows.shape[1] if weights is None else int(weights.sum())
    ends = np.array([rows.min(axis=1), rows.max(axis=1)])
    exponents = _exponents(ends)
    scales = np.ldexp(1.0, -exponents)
    firsts, lasts = np.floor(ends * scales).astype(np.intp)
    stops = np.cumsum(lasts + 1 - firsts)  # The rows' bins lie end to end.
    starts = stops - (lasts + 1 - firsts)
    scaled = np.multiply(rows, scales[:, None], dtype=np.float64)
    bins = np.floor(scaled).astype(np.intp)
    bins += (starts - firsts)[:, None]
    counts = np.bincount(bins.reshape(-1), weights).astype(np.min_scalar_type(size))
    means = np.average(scaled, 1, weights)
    scaled -= means[:, None]
    stds = np.sqrt(np.average(np.square(scaled, out=scaled), 1, weights))
    zeros = np.count_nonzero(rows == 0, axis=1) if weights is None else (rows == 0) @ weights
    columns = zeros, *ends, means / scales, stds / scales, exponents, firsts, starts, stops
    return [
        Statistics(size, zero, 0, 0, low, high, mean, std, Histogram(exponent, first, counts[a:b]))
        for zero, low, high, mean, std, exponent, first, a, b in zip(
            *(column.tolist() for column in columns), strict=True
        )
    ]


def _estimated(values: Array, low: float, high: float) -> Statistics:
    """Sums of squares are taken about the sample's mean, unless zero is near enough to that."""
    [sample] = _measured(np.append(values[::_SAMPLE_STEP], np.array([low, high], np.float32))[None])
    assert sample.histogram and sample.mean is not None and sample.std is not None
    centre = float(np.float32(sample.mean)) if abs(sample.mean) > sample.std else 0.0
    shifted = values - centre if centre else values
    mean = float(np.einsum("i->", shifted)) / values.size
    squares = sum(float(block @ block) for block in numeric.blocks(shifted))
    counts = sample.histogram.counts.astype(np.int64) * _SAMPLE_STEP
    counts[[0, -1]] -= _SAMPLE_STEP - 1
    std = math.sqrt(max(squares / values.size - mean * mean, 0))
    zeros = 0 if low > 0 or high < 0 else int(np.count_nonzero(values == 0))
    histogram = sample.histogram._replace(counts=counts)
    return Statistics(values.size, zeros, 0, 0, low, high, centre + mean, std, histogram)


def _real(values: Array, dtype: DType) -> Array:
    """Long doubles, and the magnitudes of complex numbers, become float64 with the same finite."""
    values = numeric.computable(values, dtype)
    if values.dtype.kind != "c" and values.itemsize <= 8:
        return values
    wide = values.astype(np.result_type(values, np.float64), copy=False)
    real = np.abs(wide) if wide.dtype.kind == "c" else wide
    largest = np.finfo(np.float64).max
    return np.where(np.isfinite(values), real.clip(-largest, largest), real).astype(np.float64)


def _exponents(ends: Array) -> Array:
    """Returns the widths of bin, as powers of two, that cut those ranges into 128 to 257 bins."""
    low, high = ends.astype(np.float64) / 2
    spans = np.where(high > low, high - low, 2 * np.spacing(np.abs(high)))
    least = _LEAST_EXPONENT if ends.dtype.kind == "f" else 0
    exponents: Array = np.maximum(np.frexp(spans)[1] + 1 - _BIN_BITS, least)
    return exponents


def _joined(a: Statistics, b: Statistics) -> Statistics:
    counts = a.size + b.size, a.zeros + b.zeros, a.nans + b.nans, a.infinities + b.infinities
    if not (a.finite and b.finite):
        only = a if a.finite else b
        return Statistics(*counts, only.min, only.max, only.mean, only.std, only.histogram)
    assert a.min is not None and a.max is not None and a.mean is not None and a.std is not None
    assert b.min is not None and b.max is not None and b.mean is not None and b.std is not None
    assert a.histogram and b.histogram
    low, high = min(a.min, b.min), max(a.max, b.max)
    p, q = a.finite / (a.finite + b.finite), b.finite / (a.finite + b.finite)
    std = math.hypot(a.std * p**0.5, b.std * q**0.5, (a.mean - b.mean) * (p * q) ** 0.5)
    histogram = _added([a.histogram, b.histogram], int(_exponents(np.array([low, high]))))
    return Statistics(*counts, low, high, a.mean * p + b.mean * q, std, histogram)


def _added(parts: list[Histogram], exponent: int) -> Histogram:
    exponent = max(exponent, *(part.exponent for part in parts))
    bins = np.concatenate(
        [(p.first + np.arange(p.counts.size)) >> min(exponent - p.exponent, 63) for p in parts]
    )
    first = int(bins.min())
    counts = np.bincount(bins - first, np.concatenate([part.counts for part in parts]))
    return Histogram(exponent, first, counts.astype(np.int64))
