"""The form of a plan: blocks of steps in running order, which read and write slots.

Each slot is written in one place. A block nested in a step reads its ancestors' slots directly.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from fsio.errors import Error
from fsio.runtime.core import budgets
from fsio.runtime.core.traits import Traits
from fsio.runtime.core.values import Opaque


class Signal(Opaque):
    """The state of a gate."""


_CAUTIOUS = Traits()
OPEN = Signal()
DEAD = Signal()
"""A closed gate, and every output of the steps behind it."""


class Slot:
    """A place for one value. `constant` is that value, if it is known before running."""

    __slots__ = ("constant",)

    def __init__(self, constant: Any = None) -> None:
        self.constant = constant


@dataclass(eq=False, slots=True)
class Block:
    """Steps that compute results from parameters."""

    parameters: list[Slot]
    steps: list["Step"]
    results: list[Slot]
    releases: Sequence[Slot] = ()
    """The block's own slots that still hold a value when it ends."""

    def walk(self) -> Iterator["Step"]:
        """Yields every step, nested ones included."""
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.walk()


class Runner(Protocol):
    """What a step may ask of the executor."""

    def run(self, block: Block, arguments: Sequence[Any]) -> list[Any]: ...
    def apply(self, step: "Step", inputs: list[Any]) -> Sequence[Any]: ...
    def decide(self, step: "Step", predicate: Any) -> int: ...
    def between_steps(self) -> AbstractContextManager[object]: ...


def _no_kernel(*inputs: Any) -> Any:
    raise NotImplementedError


@dataclass(eq=False, slots=True)
class Step:
    """One call of a kernel. The subclasses direct the flow of values instead."""

    op: str
    node: str
    inputs: list[Slot]
    outputs: list[Slot]
    gates: Sequence[Slot] = ()
    """The step is skipped if any of these is `DEAD`."""
    kernel: Callable[..., Any] = _no_kernel
    """A function of the inputs alone."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """The values of the attributes that the kernel declares, defaults included."""
    returns_sequence: bool = False
    stateful: bool = False
    traits: Traits = _CAUTIOUS
    built_in: bool = True
    """False for a kernel from `register_op`, of which optimisations may assume nothing."""
    on_strings: bool = False
    blocks: Sequence[Block] = ()
    releases: Sequence[Slot] = ()
    """The slots that nothing reads after this step."""

    def execute(self, executor: Runner, inputs: list[Any]) -> Sequence[Any]:
        """Returns the step's outputs."""
        return executor.apply(self, inputs)


class Loop(Step):
    """Feeds its inputs through the second block for as long as the first block approves."""

    def execute(self, executor: Runner, inputs: list[Any]) -> Sequence[Any]:
        condition, body = self.blocks
        while executor.decide(self, executor.run(condition, inputs)[0]):
            budgets.count_iteration(self.node, self._size)
            inputs = executor.run(body, inputs)
        return inputs

    @cached_property
    def _size(self) -> int:
        return sum(1 for block in self.blocks for _ in block.walk())

    def keep_variables(self, indices: Sequence[int]) -> None:
        """Stops carrying all values but those at `indices`."""
        condition, body = self.blocks
        lists = self.inputs, self.outputs, condition.parameters, body.parameters, body.results
        self.inputs, self.outputs, condition.parameters, body.parameters, body.results = (
            [slots[index] for index in indices] for slots in lists
        )


class Branch(Step):
    """Runs the one block whose index the kernel derives from the input."""

    def execute(self, executor: Runner, inputs: list[Any]) -> Sequence[Any]:
        return executor.run(self.blocks[executor.decide(self, inputs[0])], ())


class Gate(Step):
    """Opens its first output if the input is false, and its second if it is true."""

    def execute(self, executor: Runner, inputs: list[Any]) -> Sequence[Any]:
        return (DEAD, OPEN) if executor.decide(self, inputs[0]) else (OPEN, DEAD)


class Forward(Step):
    """Hands on its input, so that the output is `DEAD` exactly when one of the gates is."""

    def execute(self, executor: Runner, inputs: list[Any]) -> Sequence[Any]:
        return inputs


class Merge(Step):
    """Gives the first input that is not `DEAD`, and its index."""

    def execute(self, executor: Runner, inputs: list[Any]) -> Sequence[Any]:
        for index, value in enumerate(inputs):
            if value is not DEAD:
                return value, self.kernel(index)
        return DEAD, DEAD


@dataclass(eq=False, slots=True)
class Obstacle(Step):
    """Stands for a node that cannot run. A plan that needs it is refused, and `op` says why."""

    error: type[Error] = Error
