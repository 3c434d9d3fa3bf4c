"""Makes repeated calls cheap, by recording stretches of a plan and replaying them.

A stretch is recorded the second time that it meets inputs of the same shapes. A replay makes the
same numpy calls as the kernels did, so it gives the same bits. A stretch has no effects, so a
replay that finds the data taking another path is simply dropped.
"""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.planning.executor import KERNEL_ERRORS, Executor
from fsio.runtime.planning.program import CACHE_LINE, Program
from fsio.runtime.planning.recording import CONTAINER_OPS, MAX_CALLS, DivergedError, Recorder
from fsio.runtime.planning.simplify import count_reads, results_of
from fsio.runtime.planning.steps import Block, Branch, Loop, Runner, Slot, Step

_MIN_STEPS = 3
_MAX_SHAPES = 256
_MAX_WORKSPACE_BYTES = 1 << 30

_HARMLESS_TO_REPEAT = ("Assert", "CheckNumerics", *CONTAINER_OPS)
_SIZED_BY_DATA = re.compile(
    "AsString|Decode|Dense(Bincount|To)|Bincount|Dynamic|Encode|ListDiff|NonMaxSuppression|Optional"
    "|Parse|Ragged|ReduceJoin|(Static)?Regex|Segment|Sparse|String|Substr|Unicode|Unique|Where"
)
"""The families of ops whose results rarely keep their shapes from one call to the next."""


class _Workspace:
    """The memory in which one thread replays, whichever the program."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._bound: dict[Program, Callable[[Sequence[Array]], list[Array]]] = {}

    def run(self, program: Program, inputs: Sequence[Array]) -> list[Array]:
        if program not in self._bound:
            if program.nbytes > len(self._memory):
                self._bound.clear()
                memory = np.empty(program.nbytes + CACHE_LINE, np.uint8)
                self._memory = memory[-memory.ctypes.data % CACHE_LINE :]
            self._bound[program] = program.bind(self._memory)
        return self._bound[program](inputs)


@dataclass(eq=False, slots=True)
class Replay(Step):
    """A stretch of steps, in its one block, with the programs that have been recorded from it."""

    _programs: dict[Hashable, Program | None] = field(default_factory=dict)
    """By the inputs' shapes. None stands for a stretch that does not replay."""
    _seen: set[Hashable] = field(default_factory=set)
    _idle: list[_Workspace] = field(default_factory=list)

    def execute(self, executor: Runner, inputs: list[Any]) -> Sequence[Any]:
        if type(executor) is Executor and all(type(value) is np.ndarray for value in inputs):
            shapes = tuple([(value.shape, value.dtype) for value in inputs])
            if program := self._programs.get(shapes):
                try:
                    return self._replay(program, inputs)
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
        kept = sum(len(other.calls) for other in list(self._programs.values()) if other)
        fits = program and program.nbytes <= _MAX_WORKSPACE_BYTES and kept <= MAX_CALLS
        self._programs[shapes] = program if program and fits and program.is_worthwhile() else None
        return outputs

    def _replay(self, program: Program, inputs: list[Array]) -> list[Array]:
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace()
        try:
            return workspace.run(program, inputs)
        finally:
            self._idle.append(workspace)


def group(block: Block) -> None:
    """Gathers each stretch of steps that could be replayed into a `Replay`."""
    _group(block, count_reads(block), in_loop=False)


def _group(block: Block, reads: Counter[Slot], in_loop: bool) -> None:
    """A loop's body has stretches of its own, for when the whole loop does not replay."""
    steps, block.steps = block.steps, []
    for replayable, members in groupby(steps, lambda step: _is_replayable(step, in_loop)):
        stretch = Block([], list(members), [])
        if replayable and sum(1 for _ in stretch.walk()) >= _MIN_STEPS:
            block.steps.append(_as_replay(stretch, reads))
        else:
            block.steps += stretch.steps
    for step in steps:
        for inner in step.blocks if isinstance(step, Loop | Branch) else ():
            _group(inner, reads, in_loop or isinstance(step, Loop))


def _is_replayable(step: Step, in_loop: bool) -> bool:
    if step.blocks:
        return all(_is_replayable(inner, in_loop) for block in step.blocks for inner in block.steps)
    if not step.built_in or (in_loop and step.op.startswith(CONTAINER_OPS)):
        return False
    if step.stateful:
        return step.op.startswith(_HARMLESS_TO_REPEAT)
    return not step.on_strings and not _SIZED_BY_DATA.match(step.op)


def _as_replay(stretch: Block, reads: Counter[Slot]) -> Replay:
    own = {slot for step in stretch.walk() for slot in step.outputs}
    own.update(slot for step in stretch.walk() for b in step.blocks for slot in b.parameters)
    inputs = [slot for slot in count_reads(stretch) if slot not in own and slot.constant is None]
    stretch.results = results_of(stretch.steps, reads)
    return Replay("Replay", "", inputs, stretch.results, blocks=[stretch])
