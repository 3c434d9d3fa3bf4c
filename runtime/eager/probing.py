"""Finds the types and shapes in a traced function by running it on made-up inputs.

Kernels have no shape functions, so two probes run beside the trace, one with small unknown sizes
and one with large ones. A size on which they agree is known. A probe that an op refuses, such as an
image smaller than a filter, starts again with other inputs. Where the probes might agree by chance,
every size is unknown from there on: None is always true, but a wrong size would enter the graph.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import Error, FailedPreconditionError, InvalidArgumentError
from fsio.runtime.core import op_defs, registry
from fsio.runtime.core.values import VariableCell
from fsio.runtime.eager.conversion import as_dtype, is_float
from fsio.runtime.eager.tensor import Input, Tensor, run
from fsio.runtime.eager.watching import Watcher
from fsio.runtime.kernels.common import DType
from fsio.runtime.planning.simplify import VARIABLE_READS
from fsio.runtime.planning.steps import Step

PartialShape = tuple[int | None, ...]

_SIZES = (*range(1, 17), 20, 24, 28, 30, 32, 40, 48, 50, 60, 64, 96, 100, 128, 224, 256, 512, 1024)
_LARGE_SIZE = 48
_QUICK_ELEMENTS = 1 << 17
_MOST_ELEMENTS = 1 << 22
_SHAPED_BY_VALUES = (
    *("Where", "Unique", "ListDiff", "DynamicPartition", "DynamicStitch", "NonMax", "Bincount"),
    *("Segment", "SparseSegment", "SparseFill", "Ragged", "Decode", "Parse", "StringSplit", "CTC"),
)
_SIZE_ARGUMENTS = {
    *("shape", "dims", "size", "sizes", "size_splits", "multiples", "paddings", "crops", "k"),
    *("begin", "end", "strides", "start", "limit", "delta", "num", "depth", "num_segments"),
    *("output_shape", "input_sizes", "fft_length", "num_samples", "num_elements", "crop_size"),
    *("axis", "dim", "dimension", "split_dim", "concat_dim", "reduction_indices", "perm"),
}
_MEASURES = ("Shape", "ShapeN", "Size", "Rank", "TensorListLength")


@dataclass(init=False)
class TensorSpec:
    """The shape and type of a traced function's input. None stands for any size."""

    shape: PartialShape
    dtype: DType

    def __init__(self, shape: Sequence[int | None], dtype: Any = "float32") -> None:
        try:
            self.shape = tuple(None if size in (None, -1) else int(size or 0) for size in shape)
        except (TypeError, ValueError):
            raise InvalidArgumentError("a TensorSpec needs a size or None for each axis") from None
        if any(size is not None and size < 0 for size in self.shape):
            raise InvalidArgumentError(f"a TensorSpec cannot have the shape {self.shape}")
        self.dtype = as_dtype(dtype)


class Symbol(Tensor):
    """Stands for a tensor while a function is traced."""

    __slots__ = ("is_data", "is_erratic", "spec")

    spec: TensorSpec | None
    """None for a handle or a variant."""
    is_data: bool
    """Whether its elements depend on more than the shapes of the inputs."""
    is_erratic: bool
    """Whether its shape may vary in ways that the probes do not show."""

    def __new__(cls, spec: TensorSpec | None, is_data: bool, is_erratic: bool) -> Self:
        symbol = object.__new__(cls)
        symbol.spec, symbol.is_data, symbol.is_erratic = spec, is_data, is_erratic
        return symbol

    @property
    def dtype(self) -> DType:
        return self.spec.dtype if self.spec else np.dtype(object)

    @property
    def shape(self) -> PartialShape:
        return self.spec.shape if self.spec else ()

    @property
    def is_opaque(self) -> bool:
        return self.spec is None

    @property
    def nbytes(self) -> int:
        return 0

    def __getattr__(self, name: str) -> NoReturn:
        if name != "value":
            raise AttributeError(name)
        raise FailedPreconditionError(
            "a tensor of a traced function has no value, so it cannot steer an `if` or a loop, "
            "become an array or outlive the trace; use ops, such as ops.SelectV2 for a choice"
        )

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)}, traced>"


class Node(NamedTuple):
    """One traced op."""

    step: Step
    inputs: Sequence[Input]
    outputs: Sequence[Symbol]


class _Guess(NamedTuple):
    size: int
    """For every unknown axis."""
    number: int
    """For every element that is not a float."""

    def example(self, spec: TensorSpec) -> Array:
        shape = [self.size if size is None else size for size in spec.shape]
        if is_float(spec.dtype):
            return np.random.default_rng(self).uniform(0.1, 0.9, shape).astype(spec.dtype)
        return np.full(
            shape, b"%d" % self.number if spec.dtype.hasobject else self.number, spec.dtype
        )


class _Probe:
    """The values that a trace's symbols take for one guess at its inputs."""

    def __init__(self, parameters: Sequence[Symbol], guesses: Iterator[_Guess]) -> None:
        self._parameters = parameters
        self._guesses = guesses
        self._values: dict[int, Any] = {}
        self.guess: _Guess | None = None

    def restart(self, nodes: Sequence[Node], unlike: _Guess | None) -> None:
        """Moves on to the next guess that `nodes` accept, or to None."""
        for guess in self._guesses:
            if unlike and (guess == unlike or guess.size == unlike.size != 0):
                continue
            self.guess = guess
            self._values = {id(p): guess.example(p.spec) for p in self._parameters if p.spec}
            try:
                for node in nodes:
                    self.keep(node.outputs, self.run(node.step, node.inputs))
            except Error:
                continue
            return
        self.guess, self._values = None, {}

    def run(self, step: Step, inputs: Sequence[Input]) -> Sequence[Any]:
        """Returns an op's outputs. No variable, table or random stream notices."""
        if not step.outputs:
            return ()
        if step.stateful and step.op not in VARIABLE_READS:
            step = replace(step, kernel=_afresh(step))
        return run(step, [self._value(x) for x in inputs])

    def _value(self, x: Input) -> Any:
        if isinstance(x, VariableCell):
            return VariableCell(x.name, x.value, x.dtype, x.shape)
        value = self._values.get(id(x))
        return x.value if value is None else value

    def keep(self, symbols: Sequence[Symbol], values: Sequence[Any]) -> None:
        self._values.update(zip(map(id, symbols), values, strict=True))


def _afresh(step: Step) -> Any:
    return registry.OPS[step.op].bind(declared_attributes(step))


def declared_attributes(step: Step) -> dict[str, Any]:
    """Returns a step's attributes, without the private state that its kernel keeps among them."""
    return {name: value for name, value in step.attributes.items() if name != "node_state"}


class Trace(Watcher):
    """The ops that a function has called on its parameters, or on state, in order."""

    def __init__(self, specs: dict[str, TensorSpec]) -> None:
        self.parameters = {
            name: Symbol(spec, is_data=True, is_erratic=False) for name, spec in specs.items()
        }
        self.nodes: list[Node] = []
        self._is_static = all(None not in spec.shape for spec in specs.values())
        small, large = ([0], [0]) if self._is_static else _sizes(list(specs.values()))
        symbols = list(self.parameters.values())
        self._small = _Probe(symbols, (_Guess(size, n) for size in small for n in (1, 0)))
        self._large = _Probe(symbols, (_Guess(size, n) for size in large for n in (2, 0, 1)))
        self._small.restart([], None)
        self._large.restart([], self._small.guess)

    def stand_in(self, step: Step, inputs: Sequence[Input]) -> list[Symbol] | None:
        """Returns an op's outputs, or None if they are constants."""
        symbols = [x for x in inputs if isinstance(x, Symbol)]
        if not symbols and not step.stateful and not step.op.startswith(("TensorList", "Empty")):
            return None
        samples = self._samples(step, inputs)
        is_data = step.op not in _MEASURES and (step.stateful or any(x.is_data for x in symbols))
        is_tainted = _is_shaped_by_values(step, inputs) or any(x.is_erratic for x in symbols)
        is_alone = len(samples) == 1 and not self._is_static and step.op != "ReadVariableOp"
        outputs = []
        for seen in zip(*samples.values(), strict=True):
            is_erratic = is_tainted or _is_too_small(step, inputs, _spec(seen, is_alone))
            outputs.append(Symbol(_spec(seen, is_erratic or is_alone), is_data, is_erratic))
        for probe, values in samples.items():
            probe.keep(outputs, values)
        self.nodes.append(Node(step, inputs, outputs))
        return outputs

    def _samples(self, step: Step, inputs: Sequence[Input]) -> dict[_Probe, Sequence[Any]]:
        samples: dict[_Probe, Sequence[Any]] = {}
        errors = []
        for probe, other in (self._large, self._small), (self._small, self._large):
            while probe.guess and probe not in samples:
                try:
                    values = probe.run(step, inputs)
                    if other in samples and _ranks(values) != _ranks(samples[other]):
                        raise InvalidArgumentError("an axis of size 1 has been squeezed out")
                    samples[probe] = values
                except InvalidArgumentError as error:
                    errors.append(error)
                    probe.restart(self.nodes, other.guess if other in samples else None)
        if not samples:
            raise InvalidArgumentError(f"no input of the given specs suits {errors[0].message}")
        return samples

    def close(self) -> None:
        """Frees the probes' values."""
        del self._small, self._large


def _is_shaped_by_values(step: Step, inputs: Sequence[Input]) -> bool:
    """Returns whether an op counts elements, or takes a size or an axis that comes from data."""
    arguments = definition.inputs if (definition := op_defs.find(step.op)) else ()
    groups = zip(arguments, op_defs.regroup(arguments, inputs, step.attributes), strict=True)
    sizes = (x for argument, group in groups if argument.name in _SIZE_ARGUMENTS for x in group)
    counts = step.op.startswith(_SHAPED_BY_VALUES)
    return counts or any(isinstance(x, Symbol) and x.is_data for x in sizes)


def _is_too_small(step: Step, inputs: Sequence[Input], result: TensorSpec | None) -> bool:
    """Returns whether the probes may agree only because a stride or an offset exceeds them both."""
    source = inputs[0] if inputs else None
    if not result or not isinstance(source, Symbol):
        return False
    if source.shape.count(None) <= result.shape.count(None):
        return False
    if step.op == "StridedSlice":
        skips = isinstance(inputs[3], Symbol) or bool(np.any(abs(np.asarray(inputs[3])) > 1))
    else:
        skips = "strides" in step.attributes and not step.op.endswith(("Filter", "FilterV2"))
    return skips or 0 in result.shape


def _ranks(values: Sequence[Any]) -> list[int]:
    return [getattr(value, "ndim", 0) for value in values]


def _sizes(specs: list[TensorSpec]) -> tuple[list[int], list[int]]:
    """Returns the sizes for the small probe and for the large one, each in order of preference."""

    def elements(size: int) -> int:
        return max(math.prod(size if s is None else s for s in spec.shape) for spec in specs)

    sizes = [size for size in _SIZES if size <= 3 or elements(size) <= _MOST_ELEMENTS]
    quick = [s for s in sizes if s <= 2 or (s <= _LARGE_SIZE and elements(s) <= _QUICK_ELEMENTS)]
    return sizes, [*quick[:0:-1], *sizes[len(quick) :], 1]


def _spec(values: Sequence[Any], is_uncertain: bool) -> TensorSpec | None:
    first, last = values[0], values[-1]
    if not isinstance(first, np.ndarray):
        return None
    pairs = zip(first.shape, last.shape, strict=True)
    return TensorSpec([a if a == b and not is_uncertain else None for a, b in pairs], first.dtype)
