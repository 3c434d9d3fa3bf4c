"""Records the ops of a traced function, and finds their types by running them on made-up inputs.

The run says nothing of which sizes are fixed: `symbols` takes that from each op's traits. A probe
that an op refuses, such as an image smaller than a filter, starts again with other inputs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import Error, InvalidArgumentError
from fsio.runtime.core import registry
from fsio.runtime.core.values import VariableCell
from fsio.runtime.eager.conversion import is_float
from fsio.runtime.eager.symbols import Symbol, TensorSpec, of_shape, outputs_of
from fsio.runtime.eager.tensor import Input, run
from fsio.runtime.eager.watching import Watcher
from fsio.runtime.planning.steps import Step

_SIZES = (*range(2, 17), 20, 24, 28, 30, 32, 40, 48, 50, 60, 64, 96, 100, 128, 224, 256, 512, 1024)
_MOST_ELEMENTS = 1 << 22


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

    def __init__(self, specs: Mapping[int, TensorSpec]) -> None:
        def elements(size: int) -> int:
            shapes = (spec.shape for spec in specs.values())
            return max(math.prod(size if s is None else s for s in shape) for shape in shapes)

        sizes = [0]
        if any(None in spec.shape for spec in specs.values()):
            sizes = [size for size in _SIZES if size <= 3 or elements(size) <= _MOST_ELEMENTS]
            sizes.append(1)  # It comes last, since it broadcasts and is squeezed out.
        self._specs = specs
        self._guesses = (_Guess(size, number) for size in sizes for number in (1, 0, 2))
        self._values: dict[int, Any] = {}
        self.restart([])

    def restart(self, nodes: Sequence[Node]) -> bool:
        """Moves on to the next guess that `nodes` accept, and returns whether there is one."""
        for guess in self._guesses:
            self._values = {key: guess.example(spec) for key, spec in self._specs.items()}
            try:
                for node in nodes:
                    self.keep(node.outputs, self.run(node.step, node.inputs))
            except Error:
                continue
            return True
        return False

    def run(self, step: Step, inputs: Sequence[Input]) -> Sequence[Any]:
        """Returns an op's outputs. No variable, table or random stream notices."""
        if not step.outputs:
            return ()
        if step.stateful and not step.traits.reads_variable:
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
            name: Symbol(spec.dtype, of_shape(spec.shape)) for name, spec in specs.items()
        }
        self.nodes: list[Node] = []
        self._probe = _Probe({id(self.parameters[name]): spec for name, spec in specs.items()})

    def stand_in(self, step: Step, inputs: Sequence[Input]) -> list[Symbol] | None:
        """Returns an op's outputs, or None if they are constants."""
        is_constant = not any(isinstance(x, Symbol) for x in inputs)
        if is_constant and not step.stateful and not step.traits.container:
            return None
        samples = self._samples(step, inputs)
        outputs = outputs_of(step, inputs, samples)
        self._probe.keep(outputs, samples)
        self.nodes.append(Node(step, inputs, outputs))
        return outputs

    def _samples(self, step: Step, inputs: Sequence[Input]) -> Sequence[Any]:
        first = None
        while True:
            try:
                return self._probe.run(step, inputs)
            except InvalidArgumentError as error:
                first = first or error.message
            if not self._probe.restart(self.nodes):
                raise InvalidArgumentError(f"no input of the given specs suits {first}")

    def close(self) -> None:
        """Frees the probe's values."""
        del self._probe
