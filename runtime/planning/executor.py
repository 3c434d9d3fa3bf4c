"""Runs a block, step by step."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from fsio.errors import Error, InvalidArgumentError, ResourceExhaustedError
from fsio.runtime.core import budgets
from fsio.runtime.core.registry import OPS
from fsio.runtime.core.values import as_value
from fsio.runtime.planning.steps import DEAD, Block, Slot, Step

KERNEL_ERRORS = (
    Error,
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)
"""What is raised when a graph hands a kernel the wrong things."""


class Executor:
    """Holds the values of one run.

    To watch or change what happens, override `apply`, which sees every kernel call in order, inside
    loops and branches too. Nothing else looks inside a value, apart from `decide`, so a subclass
    may wrap the arrays in objects of its own that have `nbytes` and `__array__`.
    """

    def __init__(self) -> None:
        self.values: dict[Slot, Any] = {}

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """Returns the results of a block."""
        values = self.values
        budget = budgets.current()
        outer, budget.live = budget.live, values
        values.update(zip(block.parameters, arguments, strict=True))
        for step in block.steps:
            if step.gates and any(values[gate] is DEAD for gate in step.gates):
                outputs: Sequence[Any] = [DEAD] * len(step.outputs)
            else:
                outputs = step.execute(self, [values.get(s, s.constant) for s in step.inputs])
            for index, slot in enumerate(step.outputs):
                value = values[slot] = outputs[index]
                budget.headroom -= value.nbytes
            for slot in step.releases:
                del values[slot]
            if budget.headroom < 0 or time.monotonic() > budget.next_audit:
                budget.audit()
        results = [values.get(slot, slot.constant) for slot in block.results]
        for slot in block.releases:
            del values[slot]
        budget.live = outer
        return results

    def apply(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        """Returns the outputs of one kernel."""
        try:
            result = step.kernel(*inputs)
            if not step.returns_sequence:
                return (result if type(result) is np.ndarray else as_value(result),)
            if not step.outputs:
                return ()
            return [as_value(value) for value, _ in zip(result, step.outputs, strict=True)]
        except AttributeError as error:
            raise _blame(step, _wrong_kind(step, inputs) or error) from error
        except KERNEL_ERRORS as error:
            raise _blame(step, error) from error

    def between_steps(self) -> AbstractContextManager[object]:
        """Returns the context in which a step that has blocks may work on arrays itself."""
        return nullcontext()

    def decide(self, step: Step, predicate: Any) -> int:
        """Returns which way a loop, a branch or a gate goes."""
        try:
            return int(step.kernel(np.asarray(predicate)))
        except KERNEL_ERRORS as error:
            raise _blame(step, error) from error


def _wrong_kind(step: Step, inputs: list[Any]) -> Error | None:
    """A built-in kernel misses an attribute only if it is given a handle for a tensor, or so."""
    if not step.built_in:
        return None
    wanted = OPS[step.op].variable_inputs if step.op in OPS else ()
    for index, value in enumerate(inputs):
        if index in wanted and isinstance(value, np.ndarray):
            return InvalidArgumentError(
                f"input {index} must be a variable, but is a plain tensor; in a frozen graph "
                "the training ops cannot run, so fetch or switch on only those for inference"
            )
    kinds = ", ".join("tensor" if isinstance(x, np.ndarray) else type(x).__name__ for x in inputs)
    return InvalidArgumentError(f"it cannot take inputs of these kinds: {kinds}")


def _blame(step: Step, error: Exception) -> Error:
    where = f"{step.op} node {step.node!r}"
    if isinstance(error, Error):
        return type(error)(f"{where}: {error.message}", error.uri)
    if isinstance(error, MemoryError):
        return ResourceExhaustedError(f"{where}: out of memory")
    return InvalidArgumentError(f"{where}: {error}")


class OpTime(NamedTuple):
    """What one type of op cost in a profiled run."""

    op: str
    calls: int
    seconds: float


class Profiler(Executor):
    """Times each kernel."""

    def __init__(self) -> None:
        super().__init__()
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)

    def apply(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        start = time.perf_counter()
        outputs = super().apply(step, inputs)
        self._seconds[step.op].append(time.perf_counter() - start)
        return outputs

    def times(self) -> list[OpTime]:
        """Returns the time of each type of op, the slowest first."""
        totals = [OpTime(op, len(times), sum(times)) for op, times in self._seconds.items()]
        return sorted(totals, key=lambda total: -total.seconds)
