"""Makes repeated calls cheap, by recording stretches of a plan and replaying them.

A stretch is recorded the second time that it meets inputs of the same shapes. A replay makes the
same numpy calls as the kernels did, so it gives the same bits. A stretch has no effects, so a
replay that finds the data taking another path is simply dropped.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets
from fsio.runtime.planning.executor import KERNEL_ERRORS, Executor
from fsio.runtime.planning.program import CACHE_LINE, Program
from fsio.runtime.planning.recording import MAX_CALLS, DivergedError, Recorder
from fsio.runtime.planning.simplify import count_reads, results_of
from fsio.runtime.planning.steps import Block, Branch, Loop, Runner, Slot, Step

_MIN_STEPS = 3
_MAX_SHAPES = 256
_MAX_WORKSPACE_BYTES = 1 << 30
_MAX_CONSTANT_BYTES = 256 << 20
_MAX_CALLS_KEPT = 4 * MAX_CALLS


class _Workspace:
    """The memory in which one thread replays, whichever the program."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._bound: WeakKeyDictionary[Program, Callable[[Sequence[Array]], list[Array]]]
        self._bound = WeakKeyDictionary()

    def run(self, program: Program, inputs: Sequence[Array]) -> list[Array]:
        bound = self._bound.get(program)
        if bound is None:
            if program.nbytes > len(self._memory):
                self._bound.clear()
                self._memory = np.empty(0, np.uint8)  # Frees the old one first.
                memory = np.empty(program.nbytes + CACHE_LINE, np.uint8)
                self._memory = memory[-memory.ctypes.data % CACHE_LINE :]
            bound = self._bound[program] = program.bind(self._memory)
        return bound(inputs)


class Memory:
    """All that a model's replays hold: a workspace for each thread at once, and their programs."""

    def __init__(self) -> None:
        self._idle: list[_Workspace] = []
        self._programs: WeakSet[Program] = WeakSet()
        self._constants: WeakValueDictionary[int, Array] = WeakValueDictionary()
        self._lock = threading.Lock()

    def admit(self, program: Program) -> bool:
        """Returns whether there is room for a program. Its constants may be the model's own."""
        run = budgets.current()
        share = run.policy.max_run_bytes // 4
        with self._lock:
            constants = {id(array): array for array in program.constants()}
            held = sum(array.nbytes for array in (dict(self._constants) | constants).values())
            if (
                program.nbytes > min(_MAX_WORKSPACE_BYTES, share)
                or held > min(_MAX_CONSTANT_BYTES, share) + 2 * run.given_bytes
                or sum(len(other.calls) for other in self._programs) > _MAX_CALLS_KEPT
            ):
                return False
            self._programs.add(program)
            self._constants.update(constants)
        return True

    def run(self, program: Program, inputs: list[Array]) -> list[Array]:
        """Replays a program in a workspace that no other thread is using."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace()
        try:
            outputs = workspace.run(program, inputs)
        except Exception:  # After an interrupt it is dropped, as a helper may still be writing.
            self._idle.append(workspace)
            raise
        self._idle.append(workspace)
        return outputs


@dataclass(eq=False, slots=True)
class Replay(Step):
    """A stretch of steps, in its one block, with the programs that have been recorded from it."""

    memory: Memory = field(kw_only=True)
    _programs: dict[Hashable, Program | None] = field(default_factory=dict)
    """By the inputs' shapes. None stands for a stretch that does not replay."""
    _seen: set[Hashable] = field(default_factory=set)

    def execute(self, executor: Runner, inputs: list[Any]) -> Sequence[Any]:
        if type(executor) is Executor and all(type(value) is np.ndarray for value in inputs):
            shapes = tuple([(value.shape, value.dtype) for value in inputs])
            if program := self._programs.get(shapes):
                try:
                    return self.memory.run(program, inputs)
                except DivergedError:
                    self._programs[shapes] = None
                except KERNEL_ERRORS:
                    pass  # The steps will fail too, and say where.
            elif self._is_due(shapes):
                return self._record(shapes, inputs)
        return executor.run(self.blocks[0], ())

    def _is_due(self, shapes: Hashable) -> bool:
        if shapes in self._programs or len(self._programs) >= _MAX_SHAPES:
            return False
        if shapes in self._seen:
            return True
        if len(self._seen) >= _MAX_SHAPES:
            self._seen.clear()
        self._seen.add(shapes)
        return False

    def _record(self, shapes: Hashable, inputs: list[Array]) -> list[Any]:
        outputs, program = Recorder().record(self.blocks[0], self.inputs, inputs)
        is_kept = program and program.is_worthwhile() and self.memory.admit(program)
        self._programs[shapes] = program if is_kept else None
        return outputs


def group(block: Block, memory: Memory) -> None:
    """Gathers each stretch of steps that could be replayed into a `Replay`."""
    _group(block, count_reads(block), memory, in_loop=False)


def _group(block: Block, reads: Counter[Slot], memory: Memory, in_loop: bool) -> None:
    """A loop's body has stretches of its own, for when the whole loop does not replay."""
    steps, block.steps = block.steps, []
    for replayable, members in groupby(steps, lambda step: _is_replayable(step, in_loop)):
        stretch = Block([], list(members), [])
        if replayable and sum(1 for _ in stretch.walk()) >= _MIN_STEPS:
            block.steps.append(_as_replay(stretch, reads, memory))
        else:
            block.steps += stretch.steps
    for step in steps:
        for inner in step.blocks if isinstance(step, Loop | Branch) else ():
            _group(inner, reads, memory, in_loop or isinstance(step, Loop))


def _is_replayable(step: Step, in_loop: bool) -> bool:
    if step.blocks:
        return all(_is_replayable(inner, in_loop) for block in step.blocks for inner in block.steps)
    traits = step.traits
    if not step.built_in or (in_loop and traits.container):
        return False
    if step.stateful:
        return traits.container or traits.only_checks
    return type(step) is not Step or not (step.on_strings or traits.sized_by_data)


def _as_replay(stretch: Block, reads: Counter[Slot], memory: Memory) -> Replay:
    own = {slot for step in stretch.walk() for slot in step.outputs}
    own.update(slot for step in stretch.walk() for b in step.blocks for slot in b.parameters)
    inputs = [slot for slot in count_reads(stretch) if slot not in own and slot.constant is None]
    stretch.results = results_of(stretch.steps, reads)
    return Replay("Replay", "", inputs, stretch.results, blocks=[stretch], memory=memory)
