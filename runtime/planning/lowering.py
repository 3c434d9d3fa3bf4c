"""Turns the nodes that a fetch needs into one block of steps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import InvalidArgumentError, PermissionDeniedError, UnimplementedError
from fsio.runtime.core import registry
from fsio.runtime.core.graph import Endpoint, Graph, Node
from fsio.runtime.core.sandbox import READS_FILES, outside_effect
from fsio.runtime.core.state import State
from fsio.runtime.planning import control_flow
from fsio.runtime.planning.scope import Edge, Gates, Handler, Lowering, Scope
from fsio.runtime.planning.steps import Block, Obstacle, Slot, Step

REFERENCE_VARIABLES = ("Variable", "VariableV2")
_KEEP_REFERENCES = ("RefIdentity", "RefNextIteration")


def lower(
    graph: Graph,
    state: State,
    feeds: Sequence[Endpoint],
    fetches: Sequence[Endpoint | str],
    constants: Mapping[Endpoint, Array],
    handler: Handler,
) -> tuple[Block, dict[Slot, Slot]]:
    """Returns the block that takes `feeds` and gives `fetches`, and its slots that mean others.

    A fetch that is a bare name runs that node, and has no result. `constants` replace tensors.
    """
    lowering = Lowering(graph, state, handler)
    parameters = [Slot() for _ in feeds]
    given = {name: Edge(Slot(value)) for name, value in constants.items()}
    given |= {name: Edge(slot) for name, slot in zip(feeds, parameters, strict=True)}
    scope = Scope.of(lowering, graph.main, given, fetches, [])
    edges = [scope.edge(fetch) for fetch in fetches if isinstance(fetch, Endpoint)]
    results = [scope.alive_or_dead(scope.read(edge)) for edge in edges]
    return Block(parameters, scope.steps, results), lowering.aliases


def lower_node(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    """The handler of any node."""
    if node.op in scope.lowering.graph.library:
        return control_flow.call(scope, node, inputs, gates)
    return HANDLERS.get(node.op, _kernel)(scope, node, inputs, gates)


def kernel_of(node: Node) -> registry.Op:
    """Returns the op that computes a node, or raises the reason that there is none."""
    op = registry.OPS.get(node.op)
    if op is not None:
        return op
    if (effect := outside_effect(node.op)) not in (None, READS_FILES):
        raise PermissionDeniedError(f"{node.op} ({effect})")
    raise UnimplementedError(node.op)


def _kernel(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    op, state = kernel_of(node), scope.lowering.state
    kernel = op.bind(node.attributes, state.private(node) if op.stateful else None)
    if op.resource:
        return [Edge(Slot(state.resource(node, kernel)), gates, node.op in REFERENCE_VARIABLES)]
    count = 1
    if op.outputs is not None:
        count = max(0, sum(op.output_counts(node.attributes).values()))
        scope.lowering.count(count)
    step = Step(
        node.op,
        node.name,
        inputs=[
            (edge if index in op.variable_inputs else scope.read(edge, gates)).slot
            for index, edge in enumerate(inputs)
        ],
        outputs=[Slot() for _ in range(count)],
        kernel=kernel,
        attributes=kernel.keywords if isinstance(kernel, partial) else {},
        returns_sequence=op.outputs is not None,
        stateful=op.stateful,
        traits=op.traits,
        built_in=op.built_in,
        on_strings=op.traits.on_strings or any(map(_is_string_type, node.attributes.values())),
    )
    outputs = scope.add(step, gates)
    if op.returns_variable:
        return [edge._replace(is_reference=True) for edge in outputs]
    return outputs


def _is_string_type(attribute: Any) -> bool:
    return isinstance(attribute, np.dtype) and attribute.hasobject


def _constant(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    return [Edge(Slot(node.attribute("value", np.ndarray)), gates)]


def _unfed(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    obstacle = Obstacle(f"{node.name}:0", node.name, [], [Slot()], error=InvalidArgumentError)
    return scope.add(obstacle, gates)


def _no_op(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    return []


def _identity(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
    """A variable's own `read` node shares its memory in TensorFlow, and so sees later updates."""
    edges = [edge._replace(gates=gates) if gates else edge for edge in inputs]
    if node.op in _KEEP_REFERENCES or node.name.endswith("/read"):
        return edges
    return [scope.read(edge) for edge in edges]


HANDLERS: dict[str, Handler] = {
    "Const": _constant,
    "HostConst": _constant,
    "NoOp": _no_op,
    "ControlTrigger": _no_op,
    "Placeholder": _unfed,
    "PlaceholderV2": _unfed,
    **dict.fromkeys(["Identity", "IdentityN", "PlaceholderWithDefault"], _identity),
    **dict.fromkeys(["LoopCond", "NextIteration", *_KEEP_REFERENCES], _identity),
    **control_flow.HANDLERS,
}
"""The ops that give a plan its structure, and have no kernel."""


def supported_ops() -> list[str]:
    """Returns the names of all the ops that a graph may use."""
    return sorted({*HANDLERS, *registry.OPS})


def register_op(
    name: str,
    kernel: Callable[..., Any] | None = None,
    *,
    outputs: Sequence[str] | None = None,
    ignore: Iterable[str] = (),
    stateful: bool = False,
    elementwise: bool = False,
) -> Any:
    """Makes a function the kernel of an op, for plans made from now on. Also works as a decorator.

    The function takes the op's inputs as arrays, which it must not change, and its attributes as
    keyword-only arguments. It returns one array, or a sequence of them if `outputs` names the op's
    output arguments. `ignore` names attributes that it can do without. An op that is not
    `stateful` may be run ahead of time, or not at all if nothing uses its result. Tracing knows
    the shape of a result only if the op is `elementwise`, and so broadcasts its inputs.
    """
    if name in HANDLERS:
        raise InvalidArgumentError(f"{name} is part of a graph's structure, and has no kernel")
    register = registry.op(
        name, outputs=outputs, ignore=ignore, stateful=stateful, elementwise=elementwise
    )
    return register if kernel is None else register(kernel)
