"""The bookkeeping of lowering: which slot holds each tensor, and how large the plan has grown."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from fsio.errors import InvalidArgumentError, PermissionDeniedError, UnimplementedError
from fsio.runtime.core import budgets
from fsio.runtime.core.graph import Body, Endpoint, Graph, Node
from fsio.runtime.core.registry import OPS
from fsio.runtime.core.state import State
from fsio.runtime.core.values import VariableCell
from fsio.runtime.planning.steps import Forward, Obstacle, Slot, Step
from fsio.runtime.planning.traversal import EXIT, MERGE, Traversal

Gates = frozenset[Slot]
NO_GATES: Gates = frozenset()


class Edge(NamedTuple):
    """A tensor of the graph: its slot, and the gates that must be open for it to exist."""

    slot: Slot
    gates: Gates = NO_GATES
    is_reference: bool = False
    """The slot holds a reference variable, which most ops want read for them."""


Handler = Callable[["Scope", Node, list[Edge], Gates], list[Edge]]
"""Emits the steps of one node, given its inputs and gates, and returns its outputs."""


class Lowering:
    """What all the scopes of one plan share."""

    def __init__(self, graph: Graph, state: State, handler: Handler) -> None:
        self.graph = graph
        self.state = state
        self.handler = handler
        self.aliases: dict[Slot, Slot] = {}
        """The parameters of loops that never change, with the slots that they stand for."""
        self.scopes: list[tuple[str, Scope]] = []
        """Those that are being lowered, the outermost first, each with its function's name."""
        self.opposites: dict[Slot, Slot] = {}
        """For each gate, the one that is open when it is closed."""
        self._policy = budgets.current().policy
        self._inlined_sizes: dict[str, int] = {}
        self._node_count = 0
        self._depth = 0

    def count(self, nodes: int) -> None:
        """Charges the plan for more nodes."""
        self._node_count += nodes
        if self._node_count > self._policy.max_graph_nodes:
            raise self._policy.exceeded("max_graph_nodes", "the number of nodes")
        budgets.check_time()

    @contextmanager
    def nested(self, name: str) -> Iterator[None]:
        """Charges the plan for going one level down, into a function or a loop."""
        if self._depth >= self._policy.max_call_depth:
            raise self._policy.exceeded("max_call_depth", f"the recursion or nesting at {name!r}")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def inlined_size(self, name: str) -> int:
        """Returns how many nodes a function expands to, and refuses too many without expanding."""
        if name not in self._inlined_sizes:
            function = self.graph.function(name)
            callees = [callee for node in function for callee in self.graph.callees(node)]
            with self.nested(name):
                size = len(function) + sum(map(self.inlined_size, callees))
            if size > self._policy.max_graph_nodes:
                what = f"function {name!r}, which expands to {size:,} nodes,"
                raise self._policy.exceeded("max_graph_nodes", what)
            self._inlined_sizes[name] = size
        return self._inlined_sizes[name]


class _Lowered(NamedTuple):
    outputs: Sequence[Edge]
    gates: Gates
    obstacle: Obstacle | None = None


class Scope:
    """One instance of a body, whose steps are appended to `steps` and are all behind `gates`."""

    def __init__(
        self, lowering: Lowering, traversal: Traversal, steps: list[Step], gates: Gates = NO_GATES
    ) -> None:
        self.lowering = lowering
        self.traversal = traversal
        self.steps = steps
        self.gates = gates
        self.switches: dict[Edge, list[Slot]] = {}
        """The two gates of each predicate."""
        self._given: dict[Endpoint, Edge] = {}
        self._done: dict[str, _Lowered] = {}

    @classmethod
    def of(
        cls,
        lowering: Lowering,
        body: Body,
        given: Mapping[Endpoint, Edge],
        roots: Sequence[Endpoint | str],
        steps: list[Step],
        gates: Gates = NO_GATES,
    ) -> "Scope":
        """Returns a scope that has computed the tensors and run the nodes in `roots`."""
        names = [root for root in roots if isinstance(root, str)]
        needed = [root.node for root in roots if not isinstance(root, str) and root not in given]
        scope = cls(lowering, Traversal(body, needed + names, given), steps, gates)
        scope._given.update(given)
        lowering.scopes.append((body.name, scope))
        try:
            scope.emit(needed + names)
        finally:
            lowering.scopes.pop()
        scope._insist_on(names)
        return scope

    def define(self, name: str, outputs: Sequence[Edge], gates: Gates = NO_GATES) -> None:
        """Sets the outputs of a node, which then counts as lowered."""
        self._done[name] = _Lowered(outputs, gates)

    def emit(self, roots: Iterable[str]) -> None:
        """Lowers the named nodes, after all that they depend on."""
        for node in self.traversal.order(roots, self._done):
            if node.name not in self._done:  # Lowering one Exit of a loop defines the others.
                self.lowering.count(1)
                self._done[node.name] = self._lower(node)

    def _lower(self, node: Node) -> _Lowered:
        inputs, gates = ([], self.gates) if node.op in EXIT else self.inputs_of(node)
        if node.op == "ControlTrigger":  # It waits for its controls, whether or not they are dead.
            gates = self.gates
        try:
            outputs = self.lowering.handler(self, node, inputs, gates)
        except (UnimplementedError, PermissionDeniedError) as error:
            slots = [edge.slot for edge in inputs]
            obstacle = Obstacle(error.message, node.name, slots, [Slot()], error=type(error))
            return _Lowered(self.add(obstacle, gates), gates, obstacle)
        return _Lowered(outputs, outputs[0].gates if node.op in MERGE + EXIT else gates)

    def inputs_of(self, node: Node) -> tuple[list[Edge], Gates]:
        """Returns a node's inputs, and the gates that it inherits from them and its controls."""
        inputs = [self.edge(source) for source in node.inputs]
        gates = self.gates
        for edge in inputs:
            if edge.gates:
                gates |= edge.gates
        for name in node.controls:
            if name in self._done:
                gates |= self._done[name].gates
        self._insist_on(node.controls)
        return inputs, gates

    def _insist_on(self, names: Iterable[str]) -> None:
        """An unknown op that is run for its effect must not be pruned as an unused value."""
        for name in names:
            if name in self._done and (obstacle := self._done[name].obstacle):
                obstacle.stateful = True

    def edge(self, source: Endpoint) -> Edge:
        """Returns a tensor that is given, or whose node has been lowered."""
        if source in self._given:
            return self._given[source]
        outputs, _, obstacle = self._done[source.node]
        if obstacle is None and source.output >= len(outputs):
            raise InvalidArgumentError(f"node {source.node!r} has no output {source.output}")
        return outputs[0 if obstacle else source.output]

    def computed(self, source: Endpoint) -> Edge:
        """Does `edge`, for a tensor that the roots may not have needed."""
        if source not in self._given:
            self.emit([source.node])
        return self.edge(source)

    def add(self, step: Step, gates: Gates) -> list[Edge]:
        """Appends a step behind `gates`, and returns its outputs."""
        step.gates = tuple(gates)
        self.steps.append(step)
        return [Edge(slot, gates) for slot in step.outputs]

    def read(self, edge: Edge, gates: Gates = NO_GATES) -> Edge:
        """Returns an edge's value, reading it now if it is a reference variable."""
        if not edge.is_reference:
            return edge
        step = Step("ReadVariableOp", "read", [edge.slot], [Slot()], kernel=VariableCell.read)
        step.stateful, step.traits = True, OPS[step.op].traits
        return self.add(step, gates | edge.gates)[0]

    def alive_or_dead(self, edge: Edge) -> Slot:
        """Returns a slot that holds the edge's value, or `DEAD` if one of its gates is closed."""
        if not edge.gates:
            return edge.slot
        return self.add(Forward("Identity", "", [edge.slot], [Slot()]), edge.gates)[0].slot
