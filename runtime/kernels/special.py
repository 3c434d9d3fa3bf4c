"""The sigmoid, and the special functions that numpy lacks."""

import math
from collections.abc import Callable

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets, calls, threads
from fsio.runtime.core.registry import op
from fsio.runtime.core.traits import FIRST
from fsio.runtime.kernels.common import map_elements, widened

# erf(x) = tanh(g / 2) and erfc(x) = 2 / (1 + exp(g)), where g = x * P(x * x) and P is this minimax
# fit, highest power first. Both are within 1e-6. g only grows, so large inputs need no clamp.
LOG_ODDS = (
    2.25081363e-7,
    -1.00581742e-5,
    1.64893753e-4,
    -1.20287388e-3,
    -4.35993386e-4,
    0.205561269,
    2.25675716,
)
_PIECE = 1 << 16
_WORK_PER_ELEMENT = 100
_TAIL = 2.5


@op("Sigmoid", elementwise=True, replays=FIRST)
@widened
def sigmoid(x: Array) -> Array:
    """Returns 1 / (1 + exp(-x))."""
    y, one = calls.run(np.negative, x), np.ones((), x.dtype)
    calls.run(np.exp, y, out=y)
    calls.run(np.add, y, one, out=y)
    return calls.run(np.divide, one, y, out=y)


def of_odd_polynomial(
    x: Array, coefficients: tuple[float, ...], finish: Callable[[Array, Array], object]
) -> Array:
    """Returns y = x * P(x * x), once `finish(x, y)` has changed it in place.

    Threads work it out a piece at a time, so that the many passes stay in cache.
    """
    flat, result = calls.contiguous(x).ravel(), calls.empty(x.shape, x.dtype)
    *higher, constant = (np.array(coefficient, x.dtype) for coefficient in coefficients)

    def evaluate(share: slice) -> None:
        for piece in budgets.chunks(flat[share].shape, _PIECE):
            own, y, total = flat[share][piece], result.ravel()[share][piece], constant
            if higher:
                square = calls.run(np.square, own)
                calls.run(np.multiply, square, higher[0], out=y)
                for coefficient in higher[1:]:
                    calls.run(np.add, y, coefficient, out=y)
                    calls.run(np.multiply, y, square, out=y)
                total = calls.run(np.add, y, constant, out=y)
            finish(own, calls.run(np.multiply, total, own, out=y))

    threads.spread(evaluate, x.size, x.size * _WORK_PER_ELEMENT)
    return result


@op("Erf", elementwise=True)
@widened
def erf(x: Array) -> Array:
    """Returns the error function."""
    if x.dtype != np.float32:
        return map_elements(math.erf, x, x.dtype)
    return of_odd_polynomial(x, tuple(c / 2 for c in LOG_ODDS), lambda _, y: np.tanh(y, out=y))


@op("Erfc", elementwise=True)
@widened
def erfc(x: Array) -> Array:
    """Returns 1 - erf(x), keeping its relative accuracy where it is tiny."""
    if x.dtype != np.float32:
        return map_elements(math.erfc, x, x.dtype)
    y = of_odd_polynomial(x, LOG_ODDS, lambda _, y: np.divide(2, np.exp(y, out=y) + 1, out=y))
    tail = np.flatnonzero(x > _TAIL)
    if tail.size:
        y.ravel()[tail] = _erfc_tail(x.take(tail))
    return y


def _erfc_tail(x: Array) -> Array:
    """Laplace's continued fraction."""
    fraction = x
    for term in range(10, 0, -1):
        fraction = x + term / 2 / fraction
    return np.exp(-x * x) / (fraction * math.sqrt(math.pi))


def _in_float64(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def kernel(x: Array) -> Array:
        return function(x.astype(np.float64)).astype(x.dtype)

    return kernel


@op("Ndtri", elementwise=True)
@_in_float64
def _normal_quantile(p: Array) -> Array:
    from statistics import NormalDist

    inside = (p > 0) & (p < 1)
    quantiles = map_elements(NormalDist().inv_cdf, np.where(inside, p, 0.5), p.dtype)
    return np.select([inside, p == 0, p == 1], [quantiles, -np.inf, np.inf], np.nan)


@op("Erfinv", elementwise=True)
@_in_float64
def _inverse_erf(x: Array) -> Array:
    return _normal_quantile(np.asarray((x + 1) / 2)) / math.sqrt(2)


def _is_pole(x: Array) -> Array:
    return (x <= 0) & (x == np.floor(x))


@op("Lgamma", elementwise=True)
@_in_float64
def _log_gamma(x: Array) -> Array:
    too_large = _is_pole(x) | (x > 2e305)
    return map_elements(math.lgamma, np.where(too_large, np.inf, x), x.dtype)


@op("Digamma", elementwise=True)
@_in_float64
def _digamma(x: Array) -> Array:
    """Reflects negative inputs, steps up by 10, and then uses the asymptotic series."""
    positive = np.where(x > 0, x, 1 - x)
    far = positive + 10
    series = np.polyval([691 / 32760, -1 / 132, 1 / 240, -1 / 252, 1 / 120, -1 / 12, 0], far**-2)
    y = np.log(far) - 0.5 / far + series - sum(1 / (positive + step) for step in range(10))
    return np.select(
        [x > 0, x == 0, _is_pole(x)], [y, -np.inf, np.nan], y - np.pi / np.tan(np.pi * x)
    )


op("BesselI0", elementwise=True, scratch=128)(_in_float64(np.i0))


@op("BesselI0e", elementwise=True, scratch=128)
@_in_float64
def _scaled_bessel(x: Array) -> Array:
    size = np.abs(x)
    series = np.polyval([225 / 3072, 9 / 128, 1 / 8, 1], 1 / size) / np.sqrt(2 * np.pi * size)
    return np.where(size < 700, np.i0(size) * np.exp(-size), series)
