"""Statistics of tensors, gathered in one pass and in bounded memory."""

import functools
import math
import threading
from typing import NamedTuple

import numpy as np

from fsio.checkpoint.access.reader import Reader, tied_groups
from fsio.checkpoint.schema import numeric
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.names import Select, Selection
from fsio.checkpoint.schema.table import Unreadable
from fsio.checkpoint.transfer.scanning import scan
from fsio.progress import Progress

_BIN_BITS = 8
_LEAST_EXPONENT = -1000
_SAMPLE_STEP = 31  # A prime, so that a sample takes every column of a matrix in turn.
_LEAST_SAMPLED = 1 << 16
_SAFE_TO_SQUARE = 1e15  # In float32, and so is one over it.


class Histogram(NamedTuple):
    """Exact counts: bin `i` starts at `(first + i) * 2**exponent`.

    Widths that are powers of two let the histograms of parts be added, whatever their ranges.
    """

    exponent: int
    first: int
    counts: Array

    def grouped(self, most: int) -> tuple[list[float], list[int]]:
        """Returns the edges and counts of at most `most` bins of equal width."""
        step = -(-self.counts.size // most)
        starts = range(0, self.counts.size, step)
        edges = [(self.first + i) * 2.0**self.exponent for i in (*starts, starts[-1] + step)]
        return edges, np.add.reduceat(self.counts, starts).tolist()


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
    reader: Reader, select: Select = "*", progress: Progress | None = None, *, rough: bool = False
) -> dict[str, Statistics]:
    """Returns the statistics of each selected tensor that holds numbers. Damage raises.

    `rough` is quicker and good enough to look at: in a large tensor, the mean and the deviation
    have float32's precision, and the histogram is estimated from a sample and the two extremes.
    """
    tensors = reader.table.tensors
    chosen = Selection(select, tensors, reader.uri) if tensors else ()
    names = [
        name for name in tensors if name in chosen and numeric.holds_numbers(tensors[name].dtype)
    ]
    groups = tied_groups(reader, (n for n in names if not isinstance(tensors[n], Unreadable)))
    sources = reader.sources(groups)
    found = dict.fromkeys(groups, Statistics())
    lock = threading.Lock()

    def visit(name: str, start: int, stop: int) -> None:
        part = of_array(sources[name].read(start, stop), sources[name].dtype, rough)
        with lock:
            found[name] = _joined(found[name], part)

    with reader.explaining():
        scan([reader.uri], sources, visit, progress)
    return {name: found[first] for first, group in groups.items() for name in group}


def of_array(array: Array, dtype: DType, rough: bool = False) -> Statistics:
    """Returns the statistics of numbers in memory."""
    parts = (
        _of_block(block, inner, rough)
        for column, inner in numeric.columns(array.reshape(-1), dtype)
        if numeric.is_number(inner)
        for block in ([column] if rough else numeric.blocks(column))
    )
    with np.errstate(all="ignore"):
        return functools.reduce(_joined, parts, Statistics())


def _of_block(block: Array, dtype: DType, rough: bool) -> Statistics:
    values = numeric.computable(block, dtype)
    if values.dtype.kind == "c" or values.itemsize > 8:
        values = _as_float64(values)
    low, high = values.min().item(), values.max().item()
    nans = infinities = 0
    if not (math.isfinite(low) and math.isfinite(high)):
        nans, infinities = numeric.count_non_finite(block, dtype)
        values = values[np.isfinite(values)]
        if not values.size:
            return Statistics(block.size, 0, nans, infinities)
        low, high = values.min().item(), values.max().item()
    zeros = 0 if low > 0 or high < 0 else int(np.count_nonzero(values == 0))
    is_tame = high - low > 1 / _SAFE_TO_SQUARE and max(-low, high) < _SAFE_TO_SQUARE
    is_estimated = rough and is_tame and values.dtype == np.float32 and values.size > _LEAST_SAMPLED
    spread = (_estimated if is_estimated else _measured)(values, low, high)
    return Statistics(block.size, zeros, nans, infinities, low, high, *spread)


def _measured(values: Array, low: float, high: float) -> tuple[float, float, Histogram]:
    """In units of a bin's width, no value is large or small enough to spoil a sum of squares."""
    exponent = _exponent(low, high)
    scaled = np.multiply(values, 2.0**-exponent, dtype=np.float64)
    bins = np.floor(scaled).astype(np.intp)
    first = int(bins.min())
    bins -= first
    mean = float(scaled.sum()) / scaled.size
    scaled -= mean
    std = math.sqrt(np.square(scaled, out=scaled).sum() / scaled.size)
    width = 2.0**exponent
    return mean * width, std * width, Histogram(exponent, first, np.bincount(bins))


def _estimated(values: Array, low: float, high: float) -> tuple[float, float, Histogram]:
    """Sums of squares are taken about the sample's mean, unless zero is near enough to that."""
    centre, std, histogram = _measured(np.append(values[::_SAMPLE_STEP], (low, high)), low, high)
    centre = float(np.float32(centre)) if abs(centre) > std else 0.0
    shifted = values - centre if centre else values
    mean = float(np.einsum("i->", shifted)) / values.size
    squares = sum(float(block @ block) for block in numeric.blocks(shifted))
    counts = histogram.counts * _SAMPLE_STEP
    counts[[0, -1]] -= _SAMPLE_STEP - 1
    std = math.sqrt(max(squares / values.size - mean * mean, 0))
    return centre + mean, std, histogram._replace(counts=counts)


def _as_float64(values: Array) -> Array:
    """Returns long doubles, or the magnitudes of complex numbers, with the same ones finite."""
    wide = values.astype(np.result_type(values, np.float64), copy=False)
    real = np.abs(wide) if wide.dtype.kind == "c" else wide
    largest = np.finfo(np.float64).max
    return np.where(np.isfinite(values), real.clip(-largest, largest), real).astype(np.float64)


def _exponent(low: float, high: float) -> int:
    """Returns the width of bin, as a power of two, that cuts this range into 128 to 257 bins."""
    span = (high / 2 - low / 2) or math.ulp(high)
    least = 0 if isinstance(high, int) else _LEAST_EXPONENT
    return max(math.frexp(span)[1] + 1 - _BIN_BITS, least)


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
    histogram = _added([a.histogram, b.histogram], _exponent(low, high))
    return Statistics(*counts, low, high, a.mean * p + b.mean * q, std, histogram)


def _added(parts: list[Histogram], exponent: int) -> Histogram:
    exponent = max(exponent, *(part.exponent for part in parts))
    bins = np.concatenate(
        [(p.first + np.arange(p.counts.size)) >> min(exponent - p.exponent, 63) for p in parts]
    )
    first = int(bins.min())
    counts = np.bincount(bins - first, np.concatenate([part.counts for part in parts]))
    return Histogram(exponent, first, counts.astype(np.int64))
