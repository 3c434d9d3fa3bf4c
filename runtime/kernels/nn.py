"""Activations, bias, normalization and the losses built on softmax."""

import math
from typing import Any, Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets, calls
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import Each, Known, like, of_all
from fsio.runtime.core.traits import FIRST, only_first
from fsio.runtime.kernels.common import check_indices, require, widen, widened, with_attributes_of
from fsio.runtime.kernels.windows import Layout

SELU_ALPHA = 1.6732632423543772
SELU_SCALE = 1.0507009873554805
_SHORT_ROW = 512
_BUFFERED = 4096
"""numpy copies rows up to this long through a buffer."""
_row_max = calls.AlongRows(np.maximum.reduce, axis=-1, keepdims=True, initial=-np.inf)
_row_sum = calls.AlongRows(np.add.reduce, axis=-1, keepdims=True)


def rectify(x: Array, ceiling: float, out: Array | None = None) -> Array:
    """Clips to [0, ceiling]. On large arrays that is several times quicker than `np.maximum`."""
    if ceiling == np.inf and (x.size < 4096 or x.dtype.kind != "f"):
        return calls.run(np.maximum, x, np.zeros((), x.dtype), out=out)
    return calls.run(np.ndarray.clip, x, np.zeros((), x.dtype), x.dtype.type(ceiling), out=out)


@op("Relu", elementwise=True, replays=FIRST)
@widened
def _relu(x: Array) -> Array:
    return rectify(x, np.inf)


@op("Relu6", elementwise=True, replays=FIRST)
@widened
def _relu6(x: Array) -> Array:
    return rectify(x, 6)


@op("LeakyRelu", elementwise=True, replays=FIRST)
@widened
def _leaky_relu(x: Array, *, alpha: float = 0.2) -> Array:
    if alpha == 0:  # The product would turn an infinity into NaN.
        return rectify(x, np.inf)
    scaled = calls.run(np.multiply, x, np.array(alpha, x.dtype))
    return calls.run(np.maximum if alpha <= 1 else np.minimum, x, scaled, out=scaled)


@op("Elu", elementwise=True)
@widened
def _elu(x: Array) -> Array:
    return np.maximum(x, np.expm1(np.minimum(x, 0)))


@op("Selu", elementwise=True)
@widened
def _selu(x: Array) -> Array:
    return SELU_SCALE * (rectify(x, np.inf) + SELU_ALPHA * np.expm1(np.minimum(x, 0)))


@op("Softplus", elementwise=True)
@widened
def _softplus(x: Array) -> Array:
    return rectify(x, np.inf) + np.log1p(np.exp(-np.abs(x)))


@op("Softsign", elementwise=True)
@widened
def _softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


def per_channel(function: np.ufunc, x: Array, vector: Array, out: Array | None = None) -> Array:
    """Applies a ufunc to `x` and a constant vector that runs along its last axis.

    numpy pays for each row, so short ones are first joined into longer ones. `out` may be `x`.
    """
    if x.ndim < 3 or not 0 < x.shape[-1] < _SHORT_ROW < x.size or not x.flags.c_contiguous:
        return calls.run(function, x, vector, out=out)
    out = calls.empty(x.shape, x.dtype) if out is None else out
    lines = math.gcd(math.prod(x.shape[:-2]), 8) // 2 if math.prod(x.shape[-2:]) <= _BUFFERED else 1
    repeated = np.empty((lines or 1, *x.shape[-2:]), vector.dtype)
    repeated[...] = vector
    rows = (-1, repeated.size)
    calls.run(function, x.reshape(rows), repeated.ravel(), out=out.reshape(rows))
    return out


@op("BiasAdd", "BiasAddV1", sizes=like(0), replays=FIRST, rowwise=only_first)
def _bias_add(x: Array, bias: Array, *, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Array:
    axis = -1 if data_format == "NHWC" else 1
    require(x.ndim >= 2 and bias.shape == (x.shape[axis],), "there must be a bias for each channel")
    if axis == 1:
        return calls.run(np.add, x, bias.reshape(len(bias), *[1] * (x.ndim - 2)))
    return per_channel(np.add, x, bias)


def _centred(logits: Array) -> Array:
    require(logits.ndim, "logits must have at least one axis")
    return calls.run(np.subtract, logits, calls.run(_row_max, logits))


@op("Softmax", sizes=like(0), replays=FIRST)
@widened
def _softmax(logits: Array) -> Array:
    y = _centred(logits)
    calls.run(np.exp, y, out=y)
    return calls.run(np.divide, y, calls.run(_row_sum, y), out=y)


@op("LogSoftmax", sizes=like(0), scratch=16)
@widened
def _log_softmax(logits: Array) -> Array:
    y = _centred(logits)
    return y - np.log(_row_sum(np.exp(y)))


def _losses(logits: Known, labels: Known, **_: object) -> Each:
    sizes = of_all(logits, labels)
    return Each([sizes[:1], sizes])


@op("SoftmaxCrossEntropyWithLogits", outputs=["loss", "backprop"], sizes=_losses, scratch=32)
def _cross_entropy(logits: Array, labels: Array) -> list[Array]:
    budgets.reserve_broadcast(logits, labels)
    logits, labels = np.broadcast_arrays(logits, labels)
    require(logits.ndim == 2, "logits and labels must be matrices")
    logs = _log_softmax(widen(logits))
    results = -(widen(labels) * logs).sum(-1), np.exp(logs) - widen(labels)
    return [result.astype(logits.dtype, copy=False) for result in results]


@op(
    "SparseSoftmaxCrossEntropyWithLogits",
    outputs=["loss", "backprop"],
    ignore=["Tlabels"],
    sizes=lambda logits, labels, **_: _losses(logits, logits),
    scratch=32,
)
def _sparse_cross_entropy(logits: Array, labels: Array) -> list[Array]:
    require(logits.ndim == 2 and labels.shape == logits.shape[:1], "each row needs one label")
    check_indices(labels, logits.shape[1], "label")
    logs, chosen = _log_softmax(widen(logits)), (np.arange(len(labels)), labels)
    gradient = np.exp(logs)
    gradient[chosen] -= 1
    return [result.astype(logits.dtype, copy=False) for result in (-logs[chosen], gradient)]


def normalization_terms(
    scale: Array, offset: Array, mean: Array, variance: Array, *, epsilon: float
) -> tuple[Array, Array]:
    """Returns the factor and the shift that batch normalization amounts to."""
    factor = scale / np.sqrt(variance + epsilon)
    return factor, offset - mean * factor


_STATISTICS = ["y", "batch_mean", "batch_variance", "reserve_space_1", "reserve_space_2"]


@op(
    "FusedBatchNorm",
    "FusedBatchNormV2",
    outputs=_STATISTICS,
    ignore=["U"],
    sizes=lambda x, *_inputs, **_: Each([x.shape]),
    scratch=16,
)
def _batch_norm(
    x: Array,
    scale: Array,
    offset: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: Layout = "NHWC",
    is_training: bool = True,
) -> list[Array]:
    axis = 1 if data_format[1] == "C" else -1
    rows = np.moveaxis(widen(x), axis, -1)
    terms = [scale, offset] if is_training else [scale, offset, mean, variance]
    fits = x.ndim in (4, 5) and all(term.shape == rows.shape[-1:] for term in terms)
    require(fits, "each channel needs one scale, offset, mean and variance")
    used = running = [mean, variance]
    if is_training:
        axes, count = tuple(range(x.ndim - 1)), x.size // max(scale.size, 1)
        used = [
            statistic(rows, axes, np.float64).astype(scale.dtype) for statistic in (np.mean, np.var)
        ]
        running = [used[0], used[1] * (count / max(count - 1, 1))]
        if (weight := exponential_avg_factor) != 1:
            running = [
                (1 - weight) * old + weight * new
                for old, new in zip((mean, variance), running, strict=True)
            ]
    factor, shift = normalization_terms(scale, offset, *used, epsilon=epsilon)
    y = per_channel(np.multiply, rows, factor)
    per_channel(np.add, y, shift, out=y)
    return [np.moveaxis(y, -1, axis).astype(x.dtype, copy=False), *running, *used]


@op(
    "FusedBatchNormV3",
    outputs=[*_STATISTICS, "reserve_space_3"],
    ignore=["U"],
    sizes=lambda x, *_inputs, **_: Each([x.shape]),
    scratch=16,
)
@with_attributes_of(_batch_norm)
def _batch_norm_with_workspace(*inputs: Array, **attributes: Any) -> list[Array]:
    outputs = _batch_norm(*inputs, **attributes)
    return [*outputs, np.zeros(0, outputs[1].dtype)]


@op("BatchNormWithGlobalNormalization", sizes=like(0), scratch=24)
def _first_batch_norm(
    x: Array,
    mean: Array,
    variance: Array,
    offset: Array,
    scale: Array,
    *,
    variance_epsilon: float,
    scale_after_normalization: bool,
) -> Array:
    scale = scale if scale_after_normalization else np.ones_like(scale)
    return _batch_norm(
        x, scale, offset, mean, variance, is_training=False, epsilon=variance_epsilon
    )[0]


@op("LRN", sizes=like(0), scratch=24)
@widened
def _local_response_norm(
    x: Array, *, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5
) -> Array:
    require(x.ndim == 4 and depth_radius >= 0, "the input must have four axes")
    return x * (bias + alpha * nearby_sums(np.square(x), depth_radius)) ** -beta


def nearby_sums(x: Array, radius: int) -> Array:
    """Returns, for each channel, the sum of those within `radius` of it."""
    total = x.copy()
    for distance in range(1, min(radius, x.shape[-1]) + 1):
        total[..., distance:] += x[..., :-distance]
        total[..., :-distance] += x[..., distance:]
        budgets.check_time()
    return total
