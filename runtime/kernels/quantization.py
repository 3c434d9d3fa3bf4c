"""Quantizing, dequantizing, and the ops that imitate both in floating point."""

from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import like
from fsio.runtime.kernels.common import FLOAT32, DType, require, round_half_away, widen

Mode = Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"]


def _per_channel(limit: Array, x: Array, axis: int) -> Array:
    """Shapes a limit to broadcast against `x`. Axis -1 means one limit for the whole tensor."""
    if axis == -1:
        return limit.reshape(())
    return limit.reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


@op("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel", sizes=like(0), scratch=32)
def _fake_quantize(
    x: Array, low: Array, high: Array, *, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    """Nudges the range so that zero is one of the levels."""
    require(2 <= num_bits <= 16, "num_bits must be from 2 to 16")
    require(low.shape == high.shape and low.shape in ((), x.shape[-1:]), "bad shape of limits")
    first, last = int(narrow_range), 2**num_bits - 1
    step, per_unit = (high - low) / (last - first), (last - first) / (high - low)
    zero = round_half_away(np.clip(first - low / step, first, last))
    nudged_low, nudged_high = (first - zero) * step, (last - zero) * step
    offset = np.floor(-nudged_low * per_unit + 0.5)
    levels = np.floor((np.clip(x, nudged_low, nudged_high) - nudged_low) * per_unit - offset + 0.5)
    return np.where((low == 0) & (high == 0), np.float32(0), levels * step)


@op("FakeQuantWithMinMaxArgs", sizes=like(0), scratch=32)
def _fake_quantize_fixed(
    x: Array, *, min: float = -6.0, max: float = 6.0, num_bits: int = 8, narrow_range: bool = False
) -> Array:
    require(min < max, "min must be below max")
    low, high = np.array(min, np.float32), np.array(max, np.float32)
    return _fake_quantize(x, low, high, num_bits=num_bits, narrow_range=narrow_range)


@op("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4", sizes=like(0), scratch=32)
def _round_trip(
    x: Array,
    low: Array,
    high: Array,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: Literal["HALF_TO_EVEN", "HALF_UP"] = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Array:
    """Scales symmetrically about zero, as far as the tighter side of the range allows."""
    require(0 < num_bits < 63, "num_bits is out of range")
    if not x.size:
        return x
    values = widen(x)
    if range_given:
        low, high = _per_channel(widen(low), x, axis), _per_channel(widen(high), x, axis)
        require((low <= high).all(), "the range is reversed")
    else:
        others = tuple(i for i in range(x.ndim) if i != axis)
        low, high = values.min(others, keepdims=True), values.max(others, keepdims=True)
    first = -(2 ** (num_bits - 1)) + narrow_range if signed_input else 0
    last = 2 ** (num_bits - signed_input) - 1
    largest = np.finfo(values.dtype).max
    from_low = np.where(first * low > 0, first / low, largest)
    from_high = np.where(last * high > 0, last / high, largest)
    step = np.where(from_low < from_high, low / first, high / last)
    if range_given:
        values = np.clip(values, first * step, last * step)
    scaled = values * np.minimum(from_low, from_high)
    levels = np.rint(scaled) if round_mode == "HALF_TO_EVEN" else np.floor(scaled + 0.5)
    return (levels * step).astype(x.dtype)


@op("QuantizeAndDequantizeV3", sizes=like(0), scratch=32)
def _round_trip_with_bits(
    x: Array,
    low: Array,
    high: Array,
    bits: Array,
    *,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
) -> Array:
    return _round_trip(
        x,
        low,
        high,
        signed_input=signed_input,
        num_bits=bits.item(),
        range_given=range_given,
        narrow_range=narrow_range,
        axis=axis,
    )


@op("QuantizeV2", outputs=["output", "output_min", "output_max"], sized_by_data=False)
def _quantize(
    x: Array,
    lows: Array,
    highs: Array,
    *,
    T: DType,
    mode: Mode = "MIN_COMBINED",
    round_mode: Literal["HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN"] = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
) -> tuple[Array, Array, Array]:
    require((lows <= highs).all(), "the range is reversed")
    low, high = _per_channel(lows, x, axis), _per_channel(highs, x, axis)
    least_width = np.maximum(np.maximum(abs(low), abs(high)), 1) * ensure_minimum_range
    low = np.minimum(low, 0)
    high = np.maximum(np.maximum(high, low + least_width), 0)
    first, last = np.iinfo(T).min + (narrow_range and mode == "SCALED"), np.iinfo(T).max
    scale = (last - first) / (high - low)
    if mode == "MIN_COMBINED":
        levels = round_half_away((np.clip(x, low, high) - low) * scale + first)
    elif mode == "MIN_FIRST":
        levels = round_half_away(x * scale) - round_half_away(low * scale) + first
    else:
        scale = np.fmin(np.where(first * low > 0, first / low, np.inf), last / high)
        low, high = first / scale, last / scale
        scaled = np.clip(x, low, high) * scale
        levels = np.rint(scaled) if round_mode == "HALF_TO_EVEN" else round_half_away(scaled)
    shape = () if axis == -1 else lows.shape
    quantized = np.clip(levels.astype(np.float64), first, last).astype(T)
    return quantized, low.reshape(shape), high.reshape(shape)


@op("Dequantize", sizes=like(0), scratch=32)
def _dequantize(
    x: Array,
    low: Array,
    high: Array,
    *,
    mode: Mode = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: DType = FLOAT32,
) -> Array:
    low, high = _per_channel(low, x, axis), _per_channel(high, x, axis)
    first, last = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    if mode == "SCALED":
        step = np.maximum(low / (first + narrow_range), high / last) if first else high / last
        return (x.astype(np.float32) * step).astype(dtype)
    step = (high - low) / (last - first)
    if mode == "MIN_FIRST":
        low = np.where(step == 0, low, round_half_away(low / step) * step)
    return ((x.astype(np.float32) - first) * step + low).astype(dtype)
