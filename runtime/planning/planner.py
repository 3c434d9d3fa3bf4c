"""Makes the plan for one choice of feeds and fetches."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter, is_
from typing import NamedTuple

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import InvalidArgumentError, PermissionDeniedError, UnimplementedError
from fsio.runtime.core.graph import Endpoint, Graph
from fsio.runtime.core.state import State
from fsio.runtime.core.values import Resource, VariableCell
from fsio.runtime.planning import batching, fusion, replay, simplify
from fsio.runtime.planning.lowering import lower, lower_node
from fsio.runtime.planning.scope import Handler
from fsio.runtime.planning.steps import Block, Obstacle, Slot

_MANY_CONVOLUTIONS = 3
_LARGE_MATRIX = 1 << 18
_value = attrgetter("value")


class Level(IntEnum):
    """How far a plan may depart from the graph."""

    PLAIN = 0
    """It has the graph's own ops, apart from those that only constants go into, and marks
    where it overrides their gradients."""
    FUSED = 1
    FROZEN = 2
    """It also treats the variables that it only reads as constants."""


class Request(NamedTuple):
    """What to plan. A fetch that is a bare name runs that node, and has no result."""

    feeds: tuple[Endpoint, ...]
    fetches: tuple[Endpoint | str, ...]
    level: Level = Level.FROZEN


@dataclass(frozen=True)
class Plan:
    """A block, and what must hold for it to be used."""

    block: Block
    frozen: Mapping[VariableCell, Array]
    """The variables whose values the block has absorbed."""
    has_effects: bool
    is_heavy: bool
    """Whether a call is likely to divide some op among threads."""

    def is_current(self) -> bool:
        """Returns whether no frozen variable has been assigned since."""
        return all(map(is_, map(_value, self.frozen), self.frozen.values()))


def plan(
    graph: Graph,
    state: State,
    request: Request,
    constants: Mapping[Endpoint, Array],
    handler: Handler,
    memory: replay.Memory,
) -> Plan:
    """Returns a plan, or refuses all that stands in its way."""
    block = _simplified(graph, state, request, constants, handler)
    frozen = {}
    if request.level >= Level.FROZEN:
        frozen = simplify.freeze(block)
        simplify.fold(block, {})
        simplify.prune(block)
    _refuse([step for step in block.walk() if isinstance(step, Obstacle)])
    _refuse_unprepared(block, state)
    has_effects = any(step.stateful for step in block.walk())
    is_heavy = _is_heavy(block)
    if request.level >= Level.FUSED:
        fusion.fuse(block)
        batching.split(block)
        replay.group(block, memory)
    simplify.schedule_releases(block)
    return Plan(block, frozen, has_effects, is_heavy)


def _is_heavy(block: Block) -> bool:
    factors = (slot for step in block.walk() if step.traits.multiplies for slot in step.inputs)
    return sum(step.traits.convolves for step in block.walk()) >= _MANY_CONVOLUTIONS or any(
        getattr(slot.constant, "size", 0) >= _LARGE_MATRIX for slot in factors
    )


def plan_setup(
    graph: Graph, state: State, request: Request, constants: Mapping[Endpoint, Array]
) -> Block:
    """Returns the block that restores or initializes all that our kernels can.

    What they cannot is noted in `state`, so that only the fetches that need it are refused.
    """
    block = _simplified(graph, state, request, constants, lower_node)
    obstacles = [step for step in block.walk() if isinstance(step, Obstacle)]
    _refuse([step for step in obstacles if step.error is not UnimplementedError])
    missing: dict[Slot, set[str]] = {}
    steps, block.steps = block.steps, []
    for step in steps:
        whole = Block([], [step], [])
        used = simplify.count_reads(whole)
        causes = {inner.op for inner in whole.walk() if isinstance(inner, Obstacle)}
        causes.update(*(missing[slot] for slot in used if slot in missing))
        if not causes:
            block.steps.append(step)
            continue
        missing.update(dict.fromkeys(step.outputs, causes))
        state.unprepared.update(dict.fromkeys(_resources(used), causes))
    simplify.schedule_releases(block)
    return block


def _simplified(
    graph: Graph,
    state: State,
    request: Request,
    constants: Mapping[Endpoint, Array],
    handler: Handler,
) -> Block:
    block, aliases = lower(graph, state, request.feeds, request.fetches, constants, handler)
    simplify.fold(block, aliases)
    simplify.prune(block)
    return block


def _resources(slots: Iterable[Slot]) -> list[Resource]:
    return [slot.constant for slot in slots if isinstance(slot.constant, Resource)]


def _refuse_unprepared(block: Block, state: State) -> None:
    if state.unprepared:
        used = _resources(simplify.count_reads(block))
        if causes := {op for resource in used for op in state.unprepared.get(resource, ())}:
            raise UnimplementedError(
                f"a variable or table could not be set up, for want of {', '.join(sorted(causes))}"
                ". Add kernels with fsio.runtime.register_op, and load the model again"
            )


def _refuse(obstacles: list[Obstacle]) -> None:
    by_error = defaultdict(set)
    for obstacle in obstacles:
        by_error[obstacle.error].add(obstacle.op)
    forbidden, unsupported, unfed = (
        "; ".join(sorted(by_error[error]))
        for error in (PermissionDeniedError, UnimplementedError, InvalidArgumentError)
    )
    if forbidden:
        also = f". It also needs unsupported ops: {unsupported}" if unsupported else ""
        raise PermissionDeniedError(f"the graph needs ops that are never run: {forbidden}{also}")
    if unsupported:
        raise UnimplementedError(
            f"the graph needs unsupported ops: {unsupported}. "
            "Feed their outputs, or add kernels with fsio.runtime.register_op"
        )
    if unfed:
        raise InvalidArgumentError(f"these placeholders need a value: {unfed}")
