"""The one path of every eager op: run or trace it, and tell the tapes."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias

import numpy as np

from fsio.runtime.eager.tensor import Tensor, wrap
from fsio.runtime.executor import Executor
from fsio.runtime.steps import Step
from fsio.runtime.values import VariableCell

Input: TypeAlias = Tensor | VariableCell
"""A variable reaches the ops that read or change it as its cell."""


class Recorder(Protocol):
    """A tape."""

    def record(self, step: Step, inputs: Sequence[Input], outputs: Sequence[Input]) -> None:
        """Learns of an op that has run."""


class Tracer(Protocol):
    """A graph that is being built."""

    def add(self, step: Step, inputs: Sequence[Input]) -> Sequence[Input] | None:
        """Returns an op's symbolic outputs, or None if it should simply be run."""


tapes: ContextVar[tuple[Recorder, ...]] = ContextVar("fsio tapes", default=())
tracer: ContextVar[Tracer | None] = ContextVar("fsio tracer", default=None)
_executor = Executor()


@np.errstate(all="ignore")  # Overflow and NaN are results, as in TensorFlow.
def run(step: Step, values: list[Any]) -> Sequence[Any]:
    """Returns a kernel's outputs for bare values."""
    return _executor.apply(step, values)


def apply(step: Step, inputs: Sequence[Input]) -> Sequence[Any]:
    """Returns the outputs of one op."""
    trace = tracer.get()
    outputs = trace.add(step, inputs) if trace else None
    if outputs is None:
        values = run(step, [x if type(x) is VariableCell else x.value for x in inputs])
        outputs = list(map(as_input if step.stateful else wrap, values))
    for tape in tapes.get():
        tape.record(step, inputs, outputs)
    return outputs


def as_input(value: Any) -> Input:
    """Wraps a bare value."""
    return value if isinstance(value, (Tensor, VariableCell)) else wrap(value)
