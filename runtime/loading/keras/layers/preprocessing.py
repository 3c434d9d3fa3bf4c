"""Layers that prepare numbers and images."""

from typing import Any, Literal

import numpy as np

from fsio.runtime.kernels.common import DType
from fsio.runtime.loading.keras import functions as f
from fsio.runtime.loading.keras.layers.convolution import channels_last, in_format
from fsio.runtime.loading.keras.layers.normalization import spread, weight_along
from fsio.runtime.loading.keras.shapes import axes_of
from fsio.runtime.loading.keras.symbols import FLOAT32, INT32, INT64, Symbol, dtype_named, is_float
from fsio.runtime.loading.keras.table import Format, Site, Sizes, layer

Mode = Literal["int", "one_hot", "multi_hot", "count", "binary"]
Dense = Literal[False]
_EPSILON = 1e-7


@layer("Rescaling", keeps_mask=True, since=3)
def _rescaling(at: Site, x: Symbol, *, scale: Any, offset: Any = 0.0) -> Any:
    return x.astype(at.dtype) * scale + offset


@layer("Normalization", keeps_mask=True, since=3)
def _normalization(
    at: Site,
    x: Symbol,
    *,
    axis: Sizes | None = -1,
    mean: Any = None,
    variance: Any = None,
    invert: bool = False,
) -> Any:
    x, axes = x.astype(at.dtype), sorted(axes_of([] if axis is None else axis, x.ndim))
    if mean is None:
        mean, variance = (weight_along(at, name, x, axes, False) for name in ("mean", "variance"))
        at.skip("count")
    else:
        mean, variance = (at.graph.tensor(given, at.dtype) for given in (mean, variance))
        if mean.ndim <= len(axes):
            sizes = [x.size(axis) for axis in axes]
            mean, variance = (spread(v.op("BroadcastTo", sizes), x, axes) for v in (mean, variance))
    deviation = f.clip(variance.op("Sqrt"), _EPSILON, None)
    return mean + x * deviation if invert else (x - mean) / deviation


def encoded(at: Site, ids: Symbol, mode: str, depth: int, dtype: DType) -> Symbol:
    """Returns ids as they are, or marked or counted in a vector. Those below 0 are left out."""
    if mode == "int":
        return ids.astype(dtype)
    if mode == "one_hot":
        is_column = ids.shape[-1] == 1 and (ids.ndim > 1 or at.era.major < 3)
        return f.one_hot(f.squeeze(ids, -1) if is_column else ids, depth, dtype=dtype)
    if ids.ndim > 2:
        raise NotImplementedError(f"output_mode={mode!r} on a tensor of rank {ids.ndim}")
    none = at.graph.tensor([], FLOAT32)
    settings = {"gives": (*ids.shape[:-1], depth + 1), "binary_output": mode != "count"}
    counts = at.graph.op("DenseBincount", ids.astype(INT64) + 1, depth + 1, none, **settings)
    return counts[..., 1:].astype(dtype)


def stated_dtype(at: Site, mode: str) -> DType:
    """Returns the type of a layer that gives ids or their encoding."""
    name = at.layer.config.get("dtype")
    name = name["config"]["name"] if isinstance(name, dict) else name
    dtype = dtype_named(name) if name and "int" in name else at.compute_dtype
    return INT64 if mode == "int" and dtype.kind != "i" else dtype


@layer("CategoryEncoding", casts=False)
def _category_encoding(
    at: Site,
    x: Symbol,
    *,
    num_tokens: int,
    output_mode: Mode = "multi_hot",
    sparse: Dense = False,
) -> Symbol:
    ids = x if x.dtype == INT64 else x.astype(INT32)
    if output_mode == "one_hot" and at.era.is_early_3:  # A column keeps its axis.
        ids = f.expand_dims(ids, -1)
    return encoded(at, ids, output_mode, num_tokens, stated_dtype(at, output_mode))


def _adapted_boundaries(at: Site, count: int) -> list[float]:
    """Before Keras 3 they are not saved, but a summary of the data is: values, and their shares."""
    at.weight("summary", [2, None], trainable=False)
    if len(stored := at.model.stored_values(at.layer)) != 1:
        raise NotImplementedError("boundaries that are not in the file")
    values, shares = stored[0]
    if len(values) >= count:
        quantiles, totals = 1 / count + np.arange(0, 1, 1 / count), shares.cumsum()
        values = np.interp(quantiles, totals / totals[-1], values).astype(FLOAT32)
    return list(map(float, values[:-1]))


@layer("Discretization", casts=False, ignore="epsilon")
def _discretization(
    at: Site,
    x: Symbol,
    *,
    bin_boundaries: list[float] | None,
    num_bins: int | None = None,
    output_mode: Mode = "int",
    sparse: Dense = False,
) -> Symbol:
    if bin_boundaries is None:
        bin_boundaries = _adapted_boundaries(at, num_bins or 0)
    ids = f.floating(x).op("Bucketize", boundaries=bin_boundaries)
    if output_mode == "int" and at.era.major > 2:
        return ids
    return encoded(at, ids, output_mode, len(bin_boundaries) + 1, stated_dtype(at, output_mode))


def _cropped_to_ratio(x: Symbol, height: int, width: int) -> Symbol:
    sizes = x.size(-3), x.size(-2)
    wanted = sizes[1] * height // width, sizes[0] * width // height
    spans = []
    for size, part in zip(sizes, wanted, strict=True):
        is_known = isinstance(size, int) and isinstance(part, int)
        part = (
            max(min(size, part), 1)
            if is_known
            else f.clip(f.binary("Minimum", size, part), 1, None)
        )
        spans.append(slice((size - part) // 2, (size - part) // 2 + part))
    return x[..., spans[0], spans[1], :]


def _padded_to_ratio(x: Symbol, height: int, width: int, value: float) -> Symbol:
    sizes = x.size(-3), x.size(-2)
    wanted = sizes[1] * height // width, sizes[0] * width // height
    margins = [(part - size) // 2 for size, part in zip(sizes, wanted, strict=True)]
    margins = [max(n, 0) if isinstance(n, int) else f.clip(n, 0, None) for n in margins]
    pairs = [[n, n] for n in (*[0] * (x.ndim - 3), *margins, 0)]
    return f.pad(x, pairs, "constant", value)


@layer("Resizing")
def _resizing(
    at: Site,
    x: Symbol,
    *,
    height: int,
    width: int,
    interpolation: str = "bilinear",
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    fill_mode: Literal["constant"] = "constant",
    fill_value: float = 0.0,
    antialias: bool = False,
    data_format: Format = None,
) -> Symbol:
    x = channels_last(x, data_format, -3)
    x = _cropped_to_ratio(x, height, width) if crop_to_aspect_ratio else x
    x = _padded_to_ratio(x, height, width, fill_value) if pad_to_aspect_ratio else x
    y = f.resize(x, [height, width], interpolation, antialias)
    return in_format(as_given(at, y.astype(at.dtype), x), data_format, -3)


def as_given(at: Site, resized: Symbol, x: Symbol) -> Symbol:
    """Keras 3 brings a resized image back to the type that it had. Since 3.6 it rounds."""
    if at.era.version < (3, 6):
        return resized if at.era.major < 3 else resized.astype(x.dtype)
    is_rounded = x.dtype.kind in "iu" and is_float(resized.dtype)
    return f.saturate_cast(resized.op("Round") if is_rounded else resized, x.dtype)


@layer("CenterCrop")
def _center_crop(
    at: Site, x: Symbol, *, height: int, width: int, data_format: Format = None
) -> Symbol:
    x = channels_last(x.astype(at.dtype), data_format, -3)
    top, left = (x.size(-3) - height) // 2, (x.size(-2) - width) // 2
    if any(isinstance(margin, int) and margin < 0 for margin in (top, left)):
        y = f.resize(_cropped_to_ratio(x, height, width), [height, width])
    else:  # Slice refuses an image that turns out to be too small.
        batch = x.ndim - 3
        y = x.op("Slice", [*[0] * batch, top, left, 0], [*[-1] * batch, height, width, -1])
    return in_format(y, data_format, -3)


@layer("RandomCrop", ignore="rng_type")
def _random_crop(
    at: Site, x: Symbol, *, height: int, width: int, data_format: Format = None
) -> Symbol:
    """Out of training, Keras 2 keeps the middle. What Keras 3 does depends on its version."""
    if channels_last(x, data_format, -3).shape[-3:-1] == (height, width):
        return x.astype(at.dtype)
    if at.era.major > 2:
        raise NotImplementedError("an image of another size")
    return _resizing(at, x, height=height, width=width, crop_to_aspect_ratio=True)
