"""Marks where a graph replaces an op's gradient, for a tape to see. Other plans have no marks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fsio.errors import UnimplementedError
from fsio.runtime.core.graph import OVERRIDE, Gradient, Node
from fsio.runtime.core.sizes import Each
from fsio.runtime.core.traits import Traits
from fsio.runtime.planning.control_flow import CALLS
from fsio.runtime.planning.scope import Edge, Gates, Handler, Scope
from fsio.runtime.planning.steps import Slot, Step

MARK = "IdentityN"
"""The op of a mark. It takes an op's outputs, inputs and captures, and hands on the outputs."""
_TRAITS = Traits.of(sizes=lambda *inputs, **_: Each(x.shape for x in inputs))


@dataclass(frozen=True)
class Override:
    """What a mark says."""

    name: str
    node: Node
    input_count: int
    gradient: Gradient | None
    """None if the file does not hold it, or if it needs what we cannot give it."""
    session: Any


def marking(handler: Handler, saved: Callable[[str], Gradient | None], session: Any) -> Handler:
    """Returns a handler that adds marks to what `handler` does."""

    def lower(scope: Scope, node: Node, inputs: list[Edge], gates: Gates) -> list[Edge]:
        outputs = handler(scope, node, inputs, gates)
        graph, captures = scope.lowering.graph, []
        if node.op in CALLS or node.op in graph.library:
            name = graph.callees(node)[0]
            gradient = graph.gradient_of(name)
            name, captures = name if gradient else "", inputs
        elif name := node.gradient_name:
            try:
                gradient = saved(name)
                captures = _captures(scope, gradient) if gradient else []
            except UnimplementedError:
                gradient = None
        if not name or not outputs:
            return outputs
        step = Step(
            MARK,
            node.name,
            [scope.read(edge, gates).slot for edge in (*outputs, *inputs, *captures)],
            [Slot() for _ in outputs],
            kernel=lambda *values: values[: len(outputs)],
            attributes={OVERRIDE: Override(name, node, len(inputs), gradient, session)},
            returns_sequence=True,
            traits=_TRAITS,
        )
        return scope.add(step, gates.union(*(edge.gates for edge in outputs)))

    return lower


def _captures(scope: Scope, gradient: Gradient) -> list[Edge]:
    around = dict(scope.lowering.scopes)
    if any(function not in around for function, _ in gradient.captures or ()):
        raise UnimplementedError("the gradient uses a tensor of another function")
    return [around[function].computed(tensor) for function, tensor in gradient.captures or ()]
