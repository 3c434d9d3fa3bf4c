"""Recurrent layers. Each is a cell in one loop, with its inputs multiplied beforehand."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from fsio.runtime.loading.keras import functions as f
from fsio.runtime.loading.keras.config import leaves
from fsio.runtime.loading.keras.layers.convolution import (
    Window,
    channels_last,
    convolve,
    in_format,
    lowered,
    raised,
)
from fsio.runtime.loading.keras.layers.core import project
from fsio.runtime.loading.keras.symbols import BOOL, Symbol
from fsio.runtime.loading.keras.table import Format, Site, Sizes, layer

_HOW = r"implementation|unroll|unit_forget_bias|use_cudnn|consume_less|enable_caching_device"
_MERGES: dict[str, Callable[[Symbol, Symbol], Symbol]] = {
    "concat": lambda x, y: f.concatenate([x, y], -1),
    "sum": lambda x, y: x + y,
    "ave": lambda x, y: (x + y) / 2,
    "mul": lambda x, y: x * y,
}
_GATES = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}


@dataclass(frozen=True)
class Cell:
    """`step` takes one step of `inputs` and the states, and gives the states, the output first."""

    inputs: Symbol
    """Time comes first."""
    step: Callable[..., list[Symbol]]
    state_count: int
    depth: int


def _lstm_step(z: Symbol, c: Symbol, activate: Any, gate: Any) -> list[Symbol]:
    admit, forget, candidate, emit = f.split(z, 4, -1)
    c = gate(forget) * c + gate(admit) * activate(candidate)
    return [gate(emit) * activate(c), c]


def _cell(at: Site, x: Symbol, holder: str, settings: dict[str, Any]) -> Cell:
    kind = at.layer.kind.removeprefix("CuDNN").removesuffix("Cell")
    is_cudnn, units = at.layer.kind.startswith("CuDNN"), settings["units"]
    resets_after = kind == "GRU" and (is_cudnn or settings.get("reset_after", False))
    activate = at.activation(settings.get("activation", "tanh"))
    gate = at.activation(settings.get("recurrent_activation", "sigmoid"))
    width = _GATES[kind] * units
    kernel = at.weight("kernel", [x.shape[-1], width], holder=holder)
    recurrent = at.weight("recurrent_kernel", [units, width], holder=holder)
    bias = recurrent_bias = None
    if settings.get("use_bias", True):
        bias = at.weight("bias", [2, width] if resets_after else [width], holder=holder)
        bias, recurrent_bias = (bias[0], bias[1]) if resets_after else (bias, None)
    if kind == "GRU" and not resets_after:
        recurrent, of_candidate = f.split(recurrent, [2 * units, units], 1)

    def step(z: Symbol, h: Symbol, *others: Symbol) -> list[Symbol]:
        inner = project(h, recurrent, recurrent_bias)
        if kind == "SimpleRNN":
            return [activate(z + inner)]
        if kind == "LSTM":
            return _lstm_step(z + inner, others[0], activate, gate)
        z, candidate = f.split(z, [2 * units, units], 1)
        if resets_after:
            inner, recalled = f.split(inner, [2 * units, units], 1)
        update, reset = map(gate, f.split(z + inner, 2, 1))
        recalled = reset * recalled if resets_after else project(reset * h, of_candidate, None)
        return [update * h + (1 - update) * activate(candidate + recalled)]

    return Cell(project(x, kernel, bias), step, 1 + (kind == "LSTM"), units)


@layer("SimpleRNNCell GRUCell LSTMCell", casts=False, ignore=_HOW)
def _lone_cell(
    at: Site,
    x: Symbol,
    states: Any = None,
    *,
    units: int,
    activation: Any = None,
    recurrent_activation: Any = None,
    use_bias: bool = True,
    reset_after: bool = False,
) -> list[Any]:
    """Given states, it takes one step. An `RNN` gives none, and takes the steps itself."""
    cell = _cell(at, x, "", at.layer.config)
    if states is None:
        return [cell]
    new = cell.step(cell.inputs, *leaves(states))
    return [new[0], *new]


@layer("StackedRNNCells", casts=False)
def _stacked_cells(at: Site, x: Symbol) -> None:
    raise NotImplementedError("no RNN around it")


def _run(
    at: Site, cell: Cell, given: list[Symbol], mask: Symbol | None, zeroes: bool, name: str
) -> tuple[Symbol, Symbol, list[Symbol]]:
    """Returns each step's output, the last output and the states."""
    graph, xs = at.graph, cell.inputs
    shape = (*xs.shape[1:-1], cell.depth)
    zeros = graph.op("Fill", [*xs.sizes()[1:-1], cell.depth], graph.tensor(0, xs.dtype))
    states = [state.astype(xs.dtype) for state in given] or [zeros] * cell.state_count
    kept = []
    if at.layer.config.get("stateful"):
        names = (f"{name}{index}" for index in range(cell.state_count))
        kept = [at.model.state(at.layer, each, shape, xs.dtype) for each in names]
        states = states if given else [value for _, value in kept]
    if len(states) != cell.state_count:
        raise ValueError(f"it has {cell.state_count} states, and is given {len(states)}")

    def listed(x: Symbol) -> Callable[[Symbol], Symbol]:
        items = x.op("TensorListFromTensor", -1, gives=())
        return lambda t: items.op(
            "TensorListGetItem", t, -1, gives=x.shape[1:], element_dtype=x.dtype
        )

    input_at = listed(xs)
    mask_at = None if mask is None else listed(f.expand_dims(mask, list(range(2, xs.ndim))))

    def turn(t: Symbol, outputs: Symbol, last: Symbol, *old: Symbol) -> list[Symbol]:
        new = cell.step(input_at(t), *old)
        output = new[0]
        if mask_at:
            is_real = mask_at(t)
            output = f.where(is_real, output, 0 if zeroes else last)
            new = [f.where(is_real, *pair) for pair in zip(new, old, strict=True)]
        return [outputs.op("TensorListSetItem", t, output, gives=()), output, *new]

    element = [-1 if size is None else size for size in shape]
    empty = graph.op("TensorListReserve", element, xs.size(0), gives=(), element_dtype=xs.dtype)
    before = (
        states[0] if at.era.has_states_for_gaps and not at.layer.config.get("unroll") else zeros
    )
    outputs, last, *states = graph.loop(xs.size(0), [empty, before, *states], turn)
    for (handle, _), state in zip(kept, states, strict=False):
        graph.ops("AssignVariableOp", handle, state, gives=[])
    gives = (xs.shape[0], *shape)
    steps = outputs.op("TensorListStack", element, gives=gives, element_dtype=xs.dtype)
    return steps, last, [replace(state, shape=shape) for state in states]


def _recur(
    at: Site,
    inputs: Any,
    initial_state: Any,
    mask: Any,
    makers: list[Callable[[Symbol], Cell]],
    data_format: Format = None,
) -> Any:
    """Runs each of a stack of cells over the whole sequence in turn."""
    config, (x, *given) = at.layer.config, leaves(inputs)
    given = given or [state for state in leaves(initial_state) if state is not None]
    given = [channels_last(state, data_format) for state in given]
    mask = leaves(mask)[0]
    passed_on = x.mask if mask is None else mask.astype(BOOL)
    # Keras 3 hands a layer its input's mask only if that is the one tensor among its arguments.
    mask = None if mask is None and given and at.era.major > 2 else passed_on

    def by_time(x: Symbol) -> Symbol:
        return x if config.get("time_major") else f.moveaxis(x, 0, 1)

    def ordered(x: Symbol) -> Symbol:
        return by_time(x).op("ReverseV2", [0]) if config.get("go_backwards") else by_time(x)

    steps = ordered(channels_last(x, data_format, 2))
    states: list[Symbol] = []
    steps_mask = None if mask is None else ordered(mask)
    if steps_mask is not None and steps_mask.ndim != 2:
        raise NotImplementedError(f"a mask of rank {steps_mask.ndim}")
    zeroes = bool(config.get("zero_output_for_mask"))
    for index, make in enumerate(makers):
        cell, start = make(steps), len(states)
        own = given[start : start + cell.state_count]
        name = f"state_{index}_" if index else "state_"
        steps, last, found = _run(at, cell, own, steps_mask, zeroes, name)
        states += found
    if given and len(given) != len(states):
        raise ValueError(f"it has {len(states)} states, and is given {len(given)}")
    y = in_format(last, data_format)
    if config.get("return_sequences"):
        y = in_format(by_time(steps), data_format, 2)
        y = y.masked(None if at.era.has_masks_end else passed_on)
    return [y, *(in_format(s, data_format) for s in states)] if config.get("return_state") else y


_SEQUENCE = r"|return_sequences|return_state|go_backwards|stateful|time_major|zero_output_for_mask"
"""The settings that `_recur` reads for itself."""


@layer("SimpleRNN GRU LSTM CuDNNGRU CuDNNLSTM", ignore=_HOW + _SEQUENCE)
def _recurrent(
    at: Site,
    x: Any,
    initial_state: Any = None,
    mask: Any = None,
    *,
    units: int,
    activation: Any = None,
    recurrent_activation: Any = None,
    use_bias: bool = True,
    reset_after: bool = False,
) -> Any:
    return _recur(at, x, initial_state, mask, [lambda x: _cell(at, x, "cell", at.layer.config)])


@layer("RNN", ignore=_HOW + _SEQUENCE)
def _rnn(at: Site, x: Any, initial_state: Any = None, mask: Any = None) -> Any:
    cell = at.layer.inner["cell"]
    cells = list(cell.inner.values()) if cell.kind == "StackedRNNCells" else [cell]
    has_states = at.layer.config.get("return_state") or len(leaves([x, initial_state])) > 2
    if has_states and len(cells) > 1 and at.era.version < (2, 2, 3):
        raise NotImplementedError("stacked states, which this Keras has in reverse")

    def maker(each: Any) -> Callable[[Symbol], Cell]:
        if each.is_custom:
            raise NotImplementedError(f"the custom cell {each}")
        return lambda x: at.model.apply(each, x)[0]

    return _recur(at, x, initial_state, mask, list(map(maker, cells)))


@layer("ConvLSTM#D", ignore=_HOW + _SEQUENCE)
def _convolutional_lstm(
    at: Site,
    x: Any,
    initial_state: Any = None,
    mask: Any = None,
    *,
    filters: int,
    kernel_size: Sizes,
    strides: Sizes = 1,
    padding: Literal["valid", "same"] = "valid",
    data_format: Format = None,
    dilation_rate: Sizes = 1,
    activation: Any = "tanh",
    recurrent_activation: Any = "hard_sigmoid",
    use_bias: bool = True,
) -> Any:
    def slide(x: Symbol, kernel: Symbol, window: Window) -> Symbol:
        return lowered(at, convolve(raised(at, x), raised(at, kernel, 0), window))

    def make(x: Symbol) -> Cell:
        taps, width = at.sizes(kernel_size), 4 * filters
        kernel = at.weight("kernel", [*taps, x.shape[-1], width], holder="cell")
        recurrent = at.weight("recurrent_kernel", [*taps, filters, width], holder="cell")
        window = Window.of(at, kernel_size, strides, dilation_rate, padding)
        z = slide(f.reshape(x, [-1, *x.sizes()[2:]]), kernel, window)
        z = z + at.weight("bias", [width], holder="cell") if use_bias else z
        functions = at.activation(activation), at.activation(recurrent_activation)
        same = Window.of(at, kernel_size, 1, 1, "same")

        def step(z: Symbol, h: Symbol, c: Symbol) -> list[Symbol]:
            return _lstm_step(z + slide(h, recurrent, same), c, *functions)

        return Cell(f.reshape(z, [*x.sizes()[:2], *z.sizes()[1:]]), step, 2, filters)

    return _recur(at, x, initial_state, mask, [make], data_format)


@layer("Bidirectional")
def _bidirectional(
    at: Site,
    inputs: Any,
    initial_state: Any = None,
    mask: Any = None,
    *,
    merge_mode: Literal["concat", "sum", "ave", "mul", None] = "concat",
) -> Any:
    x, *given = leaves(inputs)
    given = given or [state for state in leaves(initial_state) if state is not None]
    results, half = [], len(given) // 2
    for role, states in ("forward_layer", given[:half]), ("backward_layer", given[half:]):
        config = at.layer.inner[role].config
        if at.era.is_tensorflows and at.era.version >= (2, 2):
            config["zero_output_for_mask"] = config.get("return_sequences")
        results.append(leaves(at.model.apply(at.layer.inner[role], x, states, mask)))
    (ahead, *states), (back, *back_states) = results
    if config.get("return_sequences"):
        back = back.op("ReverseV2", [0 if config.get("time_major") else 1])
    merged = [ahead, back] if merge_mode is None else [_MERGES[merge_mode](ahead, back)]
    outputs = [y.masked(ahead.mask) for y in merged] + states + back_states
    return outputs if len(outputs) > 1 else outputs[0]
