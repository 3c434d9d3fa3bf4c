"""Layers that normalize, as they do once training is over."""

from typing import Any, Literal

from fsio.runtime.loading.keras import functions as f
from fsio.runtime.loading.keras.shapes import axes_of, replaced
from fsio.runtime.loading.keras.symbols import FLOAT32, Symbol
from fsio.runtime.loading.keras.table import Site, Sizes, layer

_OF_TRAINING = r"(renorm_)?momentum|renorm_clipping|synchronized|fused"


def weight_along(at: Site, name: str, x: Symbol, axes: list[int], trainable: bool = True) -> Symbol:
    """Returns a weight with a value for each place on some of x's axes, ready to broadcast."""
    weight = at.weight(name, [x.shape[axis] for axis in axes], trainable=trainable)
    return spread(weight, x, axes)


def spread(values: Symbol, x: Symbol, axes: list[int]) -> Symbol:
    shape = [x.size(a) if a in axes else 1 for a in range(min(axes, default=x.ndim), x.ndim)]
    is_ready = len(shape) == values.ndim and axes == sorted(axes)
    return values if is_ready else f.reshape(values, shape)


def _affine(at: Site, x: Symbol, axes: list[int], scale: bool, center: bool) -> Symbol:
    y = x * weight_along(at, "gamma", x, axes) if scale else x
    return y + weight_along(at, "beta", x, axes) if center else y


def _standardized(x: Symbol, axes: list[int], epsilon: float) -> Any:
    centred = x - f.reduction("Mean", x, axes, True)
    return centred * (f.reduction("Mean", centred.op("Square"), axes, True) + epsilon).op("Rsqrt")


@layer("BatchNormalization SyncBatchNormalization", keeps_mask=True, ignore=_OF_TRAINING)
@layer("BatchNormalizationV1 BatchNormalizationV2", keeps_mask=True, ignore=_OF_TRAINING)
def _batch_normalization(
    at: Site,
    x: Symbol,
    mask: Symbol | None = None,
    *,
    axis: Sizes = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    renorm: bool = False,
    virtual_batch_size: Literal[None] = None,
    mode: Literal[0, 1, 2] = 0,
) -> Any:
    x, axes = x.astype(at.dtype), sorted(axes_of(axis, x.ndim))

    def weight(name: str, trainable: bool = True) -> Symbol:
        if len(axes) == 1:
            return weight_along(at, name, x, axes, trainable)
        shape = [size if each in axes else 1 for each, size in enumerate(x.shape)]
        return at.weight(name, shape, trainable=trainable)

    gamma, beta = weight("gamma") if scale else None, weight("beta") if center else None
    mean, variance = weight("moving_mean", False), weight("moving_variance", False)
    if mode == 1:  # Keras 1 can take its statistics from each sample, or from the batch at hand.
        deviation = (f.var(x, -1, True) + epsilon).op("Sqrt") + epsilon
        return gamma * ((x - f.reduction("Mean", x, -1, True)) / deviation) + beta
    if mode == 2:
        others = [each for each in range(x.ndim) if each not in axes]
        return gamma * _standardized(x, others, epsilon) + beta
    if renorm:
        at.skip("moving_stddev", "renorm_mean", "renorm_stddev")
    gamma = mean.op("OnesLike") if gamma is None else gamma
    beta = mean.op("ZerosLike") if beta is None else beta
    if axes == [3] and x.ndim == 4 and x.dtype == FLOAT32 and epsilon >= 1.001e-5:
        settings = {"gives": x.shape, "epsilon": epsilon, "is_training": False}
        return x.op("FusedBatchNormV3", gamma, beta, mean, variance, **settings)
    factor = gamma * (variance + epsilon).op("Rsqrt")
    return x * factor + (beta - mean * factor)


@layer("LayerNormalization", keeps_mask=True)
def _layer_normalization(
    at: Site,
    x: Symbol,
    *,
    axis: Sizes = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    rms_scaling: bool = False,
) -> Symbol:
    x, axes = x.astype(at.dtype), axes_of(axis, x.ndim)
    if rms_scaling:
        return _affine(at, x * (f.var(x, axes, True) + epsilon).op("Rsqrt"), axes, True, False)
    return _affine(at, _standardized(x, axes, epsilon), axes, scale, center)


@layer("RMSNormalization")
def _rms_normalization(at: Site, x: Symbol, *, axis: Sizes = -1, epsilon: float = 1e-6) -> Any:
    axes = sorted(axes_of(axis, x.ndim))
    factor = (f.reduction("Mean", x.op("Square"), axes, True) + epsilon).op("Rsqrt")
    return x * factor * weight_along(at, "scale", x, axes)


@layer("GroupNormalization", keeps_mask=True)
def _group_normalization(
    at: Site,
    x: Symbol,
    *,
    groups: int = 32,
    axis: int = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
) -> Symbol:
    if x.mask is not None and at.era.major < 3:
        raise NotImplementedError("a mask")
    [axis] = axes_of(axis, x.ndim)
    groups = x.shape[axis] if groups == -1 else groups
    grouped = f.reshape(x, replaced(x.sizes(), axis, groups, x.shape[axis] // groups))
    others = [each for each in range(1, grouped.ndim) if each != axis]
    y = f.reshape(_standardized(grouped, others, epsilon), x.sizes())
    return _affine(at, y, [axis], scale, center)


@layer("UnitNormalization", keeps_mask=True)
def _unit_normalization(at: Site, x: Symbol, *, axis: Sizes = -1) -> Any:
    return f.l2_normalize(x.astype(at.dtype), axis, 1e-24 if at.era.major > 2 else 1e-12)
