"""The order in which nodes run, and the shape of TensorFlow 1's loops.

Such a loop is a cycle. Each of its variables comes in through an Enter to a Merge, and on to a
Switch that the loop's LoopCond controls. From there it leaves through an Exit, or passes through
the loop's body and a NextIteration back to the Merge. What the loop only reads has an Enter alone.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from fsio.errors import DataLossError, InvalidArgumentError
from fsio.runtime.core import budgets
from fsio.runtime.core.graph import Body, Endpoint, Node

ENTER = ("Enter", "RefEnter")
EXIT = ("Exit", "RefExit")
MERGE = ("Merge", "RefMerge")
SWITCH = ("Switch", "RefSwitch")
_NEXT_ITERATION = ("NextIteration", "RefNextIteration")


@dataclass
class Frame:
    """The parts of one loop that a plan needs. The dicts' keys are the names of its Merges."""

    condition: Endpoint
    initial: dict[str, Node] = field(default_factory=dict)
    following: dict[str, Endpoint] = field(default_factory=dict)
    enters: list[Node] = field(default_factory=list)
    switches: list[Node] = field(default_factory=list)
    exits: list[Node] = field(default_factory=list)


class Traversal:
    """The nodes of a body that `roots` need, when the tensors in `given` need no computing."""

    def __init__(self, body: Body, roots: list[str], given: Container[Endpoint]) -> None:
        self._body = body
        self._roots = roots
        self._given = given
        self._frames: dict[str, Frame] = {}
        self._depth = 0
        self._waived: set[tuple[str, str]] = set()

    def order(self, roots: Iterable[str], done: Container[str]) -> Iterator[Node]:
        """Yields each needed node after those it depends on, with a whole loop for an Exit.

        Otherwise the order is the file's, which is the order in which the author wrote the ops.
        """
        roots = list(roots)
        budgets.check_time()
        needed = self._reach(roots, self._outside_dependencies, done)
        finished: dict[str, bool] = {}
        for start in sorted(needed.values(), key=lambda item: item[0].position):
            stack = [start[0].name]
            while stack:
                name = stack.pop()
                if name not in finished:
                    finished[name] = False
                    waiting = [n for n in needed[name][1] if n in needed and not finished.get(n)]
                    if again := [other for other in waiting if other in finished]:
                        path = [other for other, is_over in finished.items() if not is_over]
                        if self._waive(path[path.index(again[0]) :]):
                            yield from self.order(roots, done)
                            return
                        raise InvalidArgumentError(
                            f"node {name!r} depends on itself: it is inside a loop, where nothing "
                            "can be fed or fetched, or the graph is malformed"
                        )
                    stack += [name, *reversed(waiting)]
                elif not finished[name]:
                    finished[name] = True
                    yield needed[name][0]

    def _waive(self, cycle: list[str]) -> bool:
        """Lets a loop start without waiting for a node that needs its result, if that is the cycle.

        TensorFlow's loop variables run apart, so those added for a gradient may wait for the rest.
        Ours run together, and the wait is not for data, so it can go.
        """
        start = next((i for i, name in enumerate(cycle) if self._body[name].op in EXIT), None)
        if start is None:
            return False
        exit_node, *others = (self._body[name] for name in cycle[start:] + cycle[:start])
        enters, before = self.frame(exit_node).enters, len(self._waived)
        # Inside a loop, a wait for an outer node is one for an Identity of an Enter of that node.
        carriers = {e.name for e in enters if others and Endpoint(others[0].name) in e.inputs}
        for node, _ in self._reach(self._roots, self._dependencies).values():
            for awaited in (self._body[name] for name in node.controls if name in self._body):
                if awaited.op == "Identity" and any(s.node in carriers for s in awaited.inputs):
                    self._waived.add((node.name, awaited.name))
        if len(self._waived) == before:
            early = self._reach([enter.name for enter in enters], self._dependencies)
            waits = ((node.name, name) for node, _ in early.values() for name in node.controls)
            self._waived.update(wait for wait in waits if wait[1] in cycle)
        self._frames.clear()
        return len(self._waived) > before

    def frame(self, exit_node: Node) -> Frame:
        """Returns the loop that an Exit leaves."""
        condition = self._loop_condition(exit_node)
        if condition.name not in self._frames:
            self._depth += 1
            policy = budgets.current().policy
            if self._depth > policy.max_call_depth:
                raise policy.exceeded("max_call_depth", "the nesting of loops")
            self._frames[condition.name] = self._find_frame(condition)
            self._depth -= 1
        return self._frames[condition.name]

    def switch_before(self, exit_node: Node) -> Node:
        """Returns the Switch that an Exit follows. An optimizer puts an Identity between them."""
        node = exit_node
        for _ in range(2):
            if len(node.inputs) == 1 and (node is exit_node or node.op == "Identity"):
                node = self._body[node.inputs[0].node]
        is_switch = node.op in SWITCH and len(node.inputs) == 2
        if not is_switch or self._body[node.inputs[1].node].op != "LoopCond":
            raise DataLossError(f"Exit node {exit_node.name!r} does not follow a loop's Switch")
        return node

    def _find_frame(self, condition: Node) -> Frame:
        frame = Frame(Endpoint(condition.name), exits=self._exits[condition.name])
        roots = [condition.name, *(self.switch_before(node).name for node in frame.exits)]
        members = self._reach(
            roots, lambda node: [] if node.op in ENTER else self._outside_dependencies(node)
        )
        for node, _ in members.values():
            if node.op in ENTER:
                frame.enters.append(node)
            elif node.op in SWITCH and node.inputs[1:] == [frame.condition]:
                frame.switches.append(node)
            elif node.op in MERGE and len(node.inputs) == 2:
                sources = [self._body[source.node] for source in node.inputs]
                enter, following = sorted(sources, key=lambda source: source.op in _NEXT_ITERATION)
                if enter.op in ENTER and following.op in _NEXT_ITERATION:
                    frame.initial[node.name] = enter
                    frame.following[node.name] = Endpoint(following.name)
        if any(switch.inputs[0].node not in frame.initial for switch in frame.switches):
            raise DataLossError(f"loop {condition.name!r} is malformed")
        return frame

    @cached_property
    def _exits(self) -> dict[str, list[Node]]:
        """The Exits that are needed, by the name of their LoopCond."""
        exits = defaultdict(list)
        for node, _ in self._reach(self._roots, self._dependencies).values():
            if node.op in EXIT:
                exits[self._loop_condition(node).name].append(node)
        return exits

    def _loop_condition(self, exit_node: Node) -> Node:
        return self._body[self.switch_before(exit_node).inputs[1].node]

    def _dependencies(self, node: Node) -> list[str]:
        computed = [source.node for source in node.inputs if source not in self._given]
        controls = (name for name in node.controls if (node.name, name) not in self._waived)
        return computed + [name for name in controls if not self._is_input(name)]

    def _is_input(self, name: str) -> bool:
        """A fed placeholder or a parameter is ready. Any other node runs even if it is fed."""
        return Endpoint(name) in self._given and (
            name not in self._body or self._body[name].op.startswith("Placeholder")
        )

    def _outside_dependencies(self, node: Node) -> list[str]:
        if node.op in EXIT:
            return [name for enter in self.frame(node).enters for name in self._dependencies(enter)]
        return self._dependencies(node)

    def _reach(
        self,
        roots: Iterable[str],
        dependencies: Callable[[Node], list[str]],
        stop: Container[str] = (),
    ) -> dict[str, tuple[Node, list[str]]]:
        found = {}
        pending = list(roots)
        while pending:
            name = pending.pop()
            if name not in found and name not in stop:
                node = self._body[name]
                found[name] = node, dependencies(node)
                pending += found[name][1]
        return found
