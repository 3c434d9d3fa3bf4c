"""Lowers calls, conditionals and loops.

Functions are inlined. Both generations of loops become a `Loop`, and `If` and `Case` a `Branch`.
TensorFlow 1's conditionals have no such outline, so a Switch leaves its data alone and puts
whatever uses it behind a gate, up to the matching Merge.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import DataLossError, InvalidArgumentError
from fsio.runtime.core.graph import Endpoint, Node
from fsio.runtime.kernels.control import is_true
from fsio.runtime.planning.scope import NO_GATES, Edge, Gates, Handler, Scope
from fsio.runtime.planning.steps import Block, Branch, Gate, Loop, Merge, Slot, Step
from fsio.runtime.planning.traversal import ENTER, EXIT, MERGE, SWITCH, Frame

CALLS = ("PartitionedCall", "StatefulPartitionedCall", "BatchFunction")


def call(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    """Inlines the function that a node names, as its op or in its attribute `f`."""
    name = node.op if node.op in scope.lowering.graph.library else node.attribute("f", str)
    arguments = [scope.read(edge, gates) for edge in inputs]
    results = _inline(scope, name, arguments, scope.steps, gates)
    return [edge._replace(gates=edge.gates | gates) for edge in results]


def _inline(
    scope: Scope, name: str, arguments: Sequence[Edge], steps: list[Step], gates: Gates = NO_GATES
) -> list[Edge]:
    lowering = scope.lowering
    lowering.inlined_size(name)
    lowering.count(len(arguments))
    function = lowering.graph.function(name)
    if len(arguments) != len(function.parameters):
        raise DataLossError(f"function {name!r} is called with the wrong number of arguments")
    given = dict(zip(map(Endpoint, function.parameters), arguments, strict=True))
    with lowering.nested(name):
        roots: list[Endpoint | str] = [*function.results, *function.targets]
        inner = Scope.of(lowering, function, given, roots, steps, gates)
    return [inner.read(inner.edge(result)) for result in function.results]


def _function_block(
    scope: Scope, name: str, arguments: list[Slot], parameters: list[Slot]
) -> Block:
    steps: list[Step] = []
    results = _inline(scope, name, [Edge(slot) for slot in arguments], steps)
    return Block(parameters, steps, [edge.slot for edge in results])


def _branch(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    if node.op.endswith("If"):
        names = [node.attribute("else_branch", str), node.attribute("then_branch", str)]
        choose: Callable[[Array], int] = is_true
    else:
        names = node.attribute("branches", tuple)
        choose = partial(_case_index, len(names))
    slots = [scope.read(edge, gates).slot for edge in inputs]
    blocks = [_function_block(scope, name, slots[1:], []) for name in names]
    if not slots or len({len(block.results) for block in blocks}) != 1:
        raise DataLossError(f"the branches of {node.name!r} do not match")
    outputs = [Slot() for _ in blocks[0].results]
    step = Branch(node.op, node.name, slots[:1], outputs, kernel=choose, blocks=blocks)
    return scope.add(step, gates)


def _case_index(count: int, index: Array) -> int:
    return int(index.item()) if 0 <= index.item() < count else count - 1


def _while(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    initial = [scope.read(edge, gates).slot for edge in inputs]
    blocks = []
    for role in ("cond", "body"):
        parameters = [Slot() for _ in initial]
        blocks.append(_function_block(scope, node.attribute(role, str), parameters, parameters))
    return _loop(scope, node, initial, blocks, gates)


def _loop(
    scope: Scope, node: Node, initial: list[Slot], blocks: list[Block], gates: Gates
) -> list[Edge]:
    """Adds a loop. What its body hands back unchanged, such as a weight, is read from outside."""
    condition, body = blocks
    if len(condition.results) != 1 or len(body.results) != len(initial):
        raise DataLossError(f"the condition or the body of loop {node.name!r} does not match it")
    finals = list(initial)
    carried = []
    for index, slot in enumerate(initial):
        if body.results[index] is body.parameters[index]:
            scope.lowering.aliases.update({block.parameters[index]: slot for block in blocks})
        else:
            carried.append(index)
            finals[index] = Slot()
    step = Loop("While", node.name, initial, finals, kernel=is_true, blocks=blocks)
    step.keep_variables(carried)
    scope.add(step, gates)
    return [Edge(slot, gates) for slot in finals]


def _exit(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    """Lowers the whole loop that an Exit belongs to."""
    frame = scope.traversal.frame(node)
    entering = {}
    for enter in frame.enters:
        sources, enter_gates = scope.inputs_of(enter)
        if len(sources) != 1:
            raise DataLossError(f"Enter node {enter.name!r} must have one input")
        gates |= enter_gates
        is_lazy = enter.op == "RefEnter" or enter.attributes.get("is_constant")
        edge = sources[0] if is_lazy else scope.read(sources[0], enter_gates)
        entering[enter.name] = edge._replace(gates=NO_GATES)
    initial = [entering[enter.name] for enter in frame.initial.values()]
    with scope.lowering.nested(node.name):
        blocks = [
            _frame_block(scope, frame, entering, results)
            for results in ([frame.condition], list(frame.following.values()))
        ]
    finals = _loop(scope, node, [edge.slot for edge in initial], blocks, gates)
    by_merge = {
        merge: final._replace(is_reference=first.is_reference)
        for merge, first, final in zip(frame.initial, initial, finals, strict=True)
    }
    by_switch = {switch.name: by_merge[switch.inputs[0].node] for switch in frame.switches}
    by_exit = {end: by_switch[scope.traversal.switch_before(end).name] for end in frame.exits}
    for end, edge in by_exit.items():
        scope.define(end.name, [edge], gates)
    return [by_exit[node]]


def _frame_block(
    scope: Scope, frame: Frame, entering: dict[str, Edge], results: list[Endpoint]
) -> Block:
    inner = Scope(scope.lowering, scope.traversal, [])
    variables = {
        merge: entering[enter.name]._replace(slot=Slot()) for merge, enter in frame.initial.items()
    }
    for name, edge in (entering | variables).items():
        inner.define(name, [edge])
    for switch in frame.switches:
        inner.define(switch.name, [variables[switch.inputs[0].node]] * 2)
    inner.emit(result.node for result in results)
    slots = [inner.alive_or_dead(inner.edge(result)) for result in results]
    return Block([edge.slot for edge in variables.values()], inner.steps, slots)


def _stray_enter(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    raise InvalidArgumentError(f"{node.name!r} leads into a loop, where nothing can be fetched")


def _switch(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    if len(inputs) != 2:
        raise DataLossError(f"Switch node {node.name!r} must have two inputs")
    data, predicate = inputs[0], scope.read(inputs[1], gates)
    if predicate not in scope.switches:
        closed, opened = scope.switches[predicate] = [Slot(), Slot()]
        scope.lowering.opposites.update({closed: opened, opened: closed})
        step = Gate(node.op, node.name, [predicate.slot], [closed, opened], kernel=is_true)
        scope.add(step, predicate.gates | scope.gates)
    return [data._replace(gates=gates | {gate}) for gate in scope.switches[predicate]]


def _merge(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    keeps_reference = node.op == "RefMerge"
    slots = [scope.alive_or_dead(edge if keeps_reference else scope.read(edge)) for edge in inputs]
    value, index = Slot(), Slot()
    as_index = partial(np.array, dtype=np.int32)
    scope.add(Merge(node.op, node.name, slots, [value, index], kernel=as_index), scope.gates)
    gates = frozenset([value])
    if len(inputs) == 2:
        first, second = inputs[0].gates, inputs[1].gates
        own = first - second
        if len(own) == 1 and second - first == {scope.lowering.opposites.get(*own)}:
            gates = first & second  # One of two opposite gates is open: the conditional is over.
    return [Edge(value, gates, keeps_reference), Edge(index, gates)]


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(CALLS, call),
    **dict.fromkeys(["If", "StatelessIf", "Case", "StatelessCase"], _branch),
    **dict.fromkeys(["While", "StatelessWhile"], _while),
    **dict.fromkeys(ENTER, _stray_enter),
    **dict.fromkeys(EXIT, _exit),
    **dict.fromkeys(MERGE, _merge),
    **dict.fromkeys(SWITCH, _switch),
}
