"""The fused LSTM and GRU cells of TensorFlow 1's `LSTMBlockCell` and its relatives."""

from collections.abc import Callable

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import require, zeros
from fsio.runtime.kernels.special import sigmoid

_LSTM_OUTPUTS = ["i", "cs", "f", "o", "ci", "co", "h"]


def _dense(x: Array, state: Array, weights: Array, bias: Array) -> Array:
    reserve([len(x), weights.shape[1]], x.dtype)
    budgets.reserve_work(len(x) * weights.size)
    result: Array = np.concatenate([x, state], 1) @ weights + bias
    return result


def _lstm_step(
    inputs: tuple[Array, ...], order: str, forget_bias: float, clip: float, use_peephole: bool
) -> list[Array]:
    """`order` names the gates' columns: input, candidate, forget and output."""
    x, cell, hidden, weights, peep_input, peep_forget, peep_output, bias = inputs
    gates = dict(zip(order, np.split(_dense(x, hidden, weights, bias), 4, 1), strict=True))

    def gate(name: str, peephole: Array, state: Array, offset: float = 0) -> Array:
        return sigmoid(gates[name] + offset + (state * peephole if use_peephole else 0))

    admit, forget = gate("i", peep_input, cell), gate("f", peep_forget, cell, forget_bias)
    candidate = np.tanh(gates["c"])
    cell = candidate * admit + cell * forget
    if clip > 0:
        cell = cell.clip(-clip, clip)
    emit, squashed = gate("o", peep_output, cell), np.tanh(cell)
    return [admit, cell, forget, emit, candidate, squashed, squashed * emit]


def _lstm_sequence(
    step: Callable[[tuple[Array, ...]], list[Array]], inputs: tuple[Array, ...]
) -> list[Array]:
    length, x, cell, hidden, *parameters = inputs
    require(0 <= length.item() <= len(x), "the sequence is shorter than seq_len_max")
    outputs = [zeros((len(x), *cell.shape), x.dtype) for _ in _LSTM_OUTPUTS]
    for time in range(length.item()):
        budgets.check_time()
        results = step((x[time], cell, hidden, *parameters))
        cell, hidden = results[1], results[-1]
        for output, result in zip(outputs, results, strict=True):
            output[time] = result
    return outputs


@op("LSTMBlockCell", outputs=_LSTM_OUTPUTS, sized_by_data=False)
def _lstm_cell(
    *inputs: Array, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False
) -> list[Array]:
    return _lstm_step(inputs, "icfo", forget_bias, cell_clip, use_peephole)


@op("BlockLSTM", outputs=_LSTM_OUTPUTS, sized_by_data=False)
def _lstm(
    *inputs: Array, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False
) -> list[Array]:
    return _lstm_sequence(
        lambda step: _lstm_step(step, "icfo", forget_bias, cell_clip, use_peephole), inputs
    )


@op("BlockLSTMV2", outputs=_LSTM_OUTPUTS, sized_by_data=False)
def _keras_lstm(*inputs: Array, cell_clip: float = 0.0, use_peephole: bool = False) -> list[Array]:
    return _lstm_sequence(lambda step: _lstm_step(step, "ifco", 0, cell_clip, use_peephole), inputs)


@op("GRUBlockCell", outputs=["r", "u", "c", "h"], sized_by_data=False)
def _gru_cell(
    x: Array, hidden: Array, gate_weights: Array, weights: Array, gate_bias: Array, bias: Array
) -> list[Array]:
    reset, update = np.split(sigmoid(_dense(x, hidden, gate_weights, gate_bias)), 2, 1)
    candidate = np.tanh(_dense(x, hidden * reset, weights, bias))
    return [reset, update, candidate, update * (hidden - candidate) + candidate]
