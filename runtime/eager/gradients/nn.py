"""Bias, softmax and its losses, normalization, and the fused recurrent cells."""

from collections.abc import Mapping
from typing import Any

from fsio.runtime.eager.gradients.common import (
    Gradients,
    each,
    each_broadcast,
    fused,
    indices,
    shape_of,
)
from fsio.runtime.eager.rules import Operation, rule
from fsio.runtime.eager.tensor import Tensor, ops

_Attributes = Mapping[str, Any]


@rule("BiasAdd", "BiasAddV1")
def _bias_add(op: Operation, g: Tensor) -> Gradients:
    return each(op, lambda: g, lambda: ops.BiasAddGrad(g, **op.attributes))


@rule("BiasAddGrad")
def _bias_gradient(op: Operation, g: Tensor) -> Tensor:
    return ops.BiasAdd(ops.ZerosLike(op.inputs[0]), g, **op.attributes)


def _through_softmax(g: Tensor, y: Tensor) -> Tensor:
    return (g - ops.Sum(g * y, -1, keep_dims=True)) * y


@rule("Softmax")
def _softmax(op: Operation, g: Tensor) -> Tensor:
    return _through_softmax(g, op.outputs[0])


@rule("LogSoftmax")
def _log_softmax(op: Operation, g: Tensor) -> Tensor:
    return g - ops.Sum(g, -1, keep_dims=True) * ops.Exp(op.outputs[0])


@rule("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(op: Operation, g: Tensor, of_slope: Tensor) -> Gradients:
    """The second output is the loss's slope, so its own gradient matters at the second order."""
    logits, g = op.inputs[0], ops.ExpandDims(g, indices(-1))
    for_logits = g * op.outputs[1]
    if op.reached[1]:
        for_logits += _through_softmax(of_slope, ops.Softmax(logits))
    return each_broadcast(op, lambda: for_logits, lambda: -g * ops.LogSoftmax(logits) - of_slope)


@fused("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm(attributes: _Attributes, given: Tensor, *vectors: Tensor) -> list[Tensor]:
    """As in TensorFlow, the stored statistics neither give nor get a gradient."""
    x = ops.Cast(given, DstT=vectors[0].dtype)
    channels = 1 if attributes["data_format"][1] == "C" else x.ndim - 1
    spread = [-1 if axis == channels else 1 for axis in range(x.ndim)]
    scale, offset = (ops.Reshape(vector, spread) for vector in vectors[:2])
    if attributes["is_training"]:
        axes = [axis for axis in range(x.ndim) if axis != channels]
        centred = x - ops.Mean(x, axes, keep_dims=True)
        variance = ops.Mean(ops.Square(centred), axes, keep_dims=True)
    else:
        mean, variance = (ops.Reshape(ops.StopGradient(vector), spread) for vector in vectors[2:])
        centred = x - mean
    y = centred * (scale * ops.Rsqrt(variance + attributes["epsilon"])) + offset
    return [ops.Cast(y, DstT=given.dtype)]


@fused("LRN")
def _local_response_norm(attributes: _Attributes, x: Tensor) -> list[Tensor]:
    depth, radius = shape_of(x)[3], attributes["depth_radius"]
    channels = ops.Range(0, depth, 1)
    window = ops.Cast(abs(channels[:, None] - channels) <= radius, DstT=x.dtype)
    total = ops.Square(x) @ window
    return [x * (attributes["bias"] + attributes["alpha"] * total) ** -attributes["beta"]]


def _dense(x: Tensor, state: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    return ops.ConcatV2([x, state], 1) @ weights + bias


def _lstm_step(attributes: _Attributes, order: str, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the new cell and output. As in TensorFlow, the gradient ignores the clipping."""
    x, cell, hidden, weights, *peepholes, bias = inputs
    columns = ops.Split(1, _dense(x, hidden, weights, bias), num_split=4)
    gates = dict(zip(order, columns, strict=True))

    def gate(name: str, state: Tensor, offset: float = 0.0) -> Tensor:
        peep = state * peepholes["ifo".index(name)] if attributes["use_peephole"] else 0.0
        return ops.Sigmoid(gates[name] + offset + peep)

    kept = cell * gate("f", cell, attributes.get("forget_bias", 0.0))
    cell = ops.Tanh(gates["c"]) * gate("i", cell) + kept
    if (limit := attributes["cell_clip"]) > 0:
        cell = cell + ops.StopGradient(ops.ClipByValue(cell, -limit, limit) - cell)
    return cell, ops.Tanh(cell) * gate("o", cell)


@fused("LSTMBlockCell")
def _lstm_cell(attributes: _Attributes, *inputs: Tensor) -> list[Tensor | None]:
    cell, hidden = _lstm_step(attributes, "icfo", *inputs)
    return [None, cell, None, None, None, None, hidden]


@fused("BlockLSTM", "BlockLSTMV2")
def _lstm(attributes: _Attributes, *inputs: Tensor) -> list[Tensor | None]:
    length, sequence, cell, hidden, *parameters = inputs
    order = "icfo" if "forget_bias" in attributes else "ifco"
    states = []
    for x in list(sequence)[: int(length)]:
        cell, hidden = _lstm_step(attributes, order, x, cell, hidden, *parameters)
        states.append((cell, hidden))
    states += [(ops.ZerosLike(cell),) * 2] * (len(sequence) - len(states))
    cells, hiddens = map(ops.Pack, zip(*states, strict=True))
    return [None, cells, None, None, None, None, hiddens]


@fused("GRUBlockCell")
def _gru_cell(attributes: _Attributes, *inputs: Tensor) -> list[Tensor | None]:
    x, hidden, gate_weights, weights, gate_bias, bias = inputs
    gates = ops.Sigmoid(_dense(x, hidden, gate_weights, gate_bias))
    reset, update = ops.Split(1, gates, num_split=2)
    candidate = ops.Tanh(_dense(x, hidden * reset, weights, bias))
    return [None, None, None, update * (hidden - candidate) + candidate]
