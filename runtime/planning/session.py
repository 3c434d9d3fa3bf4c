"""Runs a graph against its state, keeping a plan for each request."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import is_
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.policy import Policy
from fsio.errors import Error, InvalidArgumentError
from fsio.runtime.core import budgets, threads
from fsio.runtime.core.graph import Endpoint, Gradient, Graph
from fsio.runtime.core.operands import Operand, watchers
from fsio.runtime.core.sandbox import Sandbox
from fsio.runtime.core.state import State
from fsio.runtime.planning import overrides, planner, replay
from fsio.runtime.planning.executor import Executor
from fsio.runtime.planning.lowering import lower_node
from fsio.runtime.planning.planner import Level, Plan, Request
from fsio.runtime.planning.scope import Handler
from fsio.runtime.planning.steps import DEAD

_MAX_PLANS = 64
_CALLS_BEFORE_REFREEZING = 16


@dataclass(eq=False)
class Session:
    """A graph with all that running it takes."""

    graph: Graph
    policy: Policy
    sandbox: Sandbox
    uri: str | None = None
    size: int = 0
    """The bytes of the model's files."""
    constants: Mapping[Endpoint, Array] = field(default_factory=dict)
    """Tensors that replace the graph's own: the paths of its assets."""
    state: State = field(default_factory=State)
    saved_gradient: Callable[[str], Gradient | None] = lambda name: None
    """Finds a custom gradient by its name."""
    _memory: replay.Memory = field(default_factory=replay.Memory)
    _plans: dict[Request, Plan] = field(default_factory=dict)
    _unsettled: dict[Request, tuple[list[Any], int]] = field(default_factory=dict)
    _planning: threading.RLock = field(default_factory=threading.RLock)

    @contextmanager
    def running(self, input_bytes: int = 0, sandbox: Sandbox | None = None) -> Iterator[None]:
        """Starts a run's budgets, and makes its errors name the model."""
        sandbox = sandbox or self.sandbox
        try:
            with budgets.Run(self.policy, sandbox, self.size, input_bytes, self.state.resources):
                yield
        except Error as error:
            error.uri = error.uri or self.uri
            raise
        except RecursionError:
            what = "the nesting of this graph, which is more than Python's stack can take,"
            raise self.policy.exceeded("max_call_depth", what, self.uri) from None

    def call(
        self, request: Request, inputs: Sequence[Any], executor: Executor | None = None
    ) -> list[Array]:
        """Does `call_with_arrays`, but gives eager tensors if it gets any, or under a tape."""
        if executor is None and (watching := watchers.get()):
            return watching[-1].call(self, request, inputs)
        for value in inputs:
            if isinstance(value, Operand):
                arrays = [np.asarray(x, order="C") for x in inputs]
                return list(map(value.holding, self.call_with_arrays(request, arrays, executor)))
        return self.call_with_arrays(request, inputs, executor)

    def call_with_arrays(
        self, request: Request, inputs: Sequence[Array], executor: Executor | None = None
    ) -> list[Array]:
        """Returns the fetched tensors, in arrays that share nothing with the model or `inputs`."""
        with self.running(sum(map(budgets.size_of, inputs))):
            plan = self._current_plan(request)
            if plan.has_effects:  # A variable or a table may keep them.
                inputs = [array.copy() for array in inputs]
            with threads.Team():
                if plan.is_heavy:  # Or a small first layer would set BLAS's threads spinning.
                    threads.hold_blas()
                results = (executor or Executor()).run(plan.block, inputs)
            fetches = [fetch for fetch in request.fetches if isinstance(fetch, Endpoint)]
            return list(map(handed_out, fetches, results))

    def interpret(self, request: Request, inputs: Sequence[Any], executor: Executor) -> list[Any]:
        """Runs the graph's own ops one by one on `executor`. Values go in and out untouched."""
        with self.running(sum(value.nbytes for value in inputs)):
            return executor.run(self._plan(request._replace(level=Level.PLAIN)).block, inputs)

    def _current_plan(self, request: Request) -> Plan:
        """While variables keep changing, as in training, they are read and not planned around."""
        plan = self._plans.get(request) or self._plan(request)
        if plan.is_current():
            return plan
        with self._planning:
            values = [cell.value for cell in plan.frozen]
            before, calls = self._unsettled.get(request, ([], 0))
            calls = calls + 1 if all(map(is_, values, before)) else 0
            self._unsettled[request] = values, calls
            if calls < _CALLS_BEFORE_REFREEZING:
                return self._plan(request._replace(level=Level.FUSED))
            self._forget(request)
            return self._plan(request)

    def _plan(self, request: Request) -> Plan:
        with self._planning:
            if request not in self._plans:
                if len(self._plans) >= _MAX_PLANS:
                    self._forget(next(iter(self._plans)))
                handler: Handler = lower_node
                if request.level is Level.PLAIN:
                    handler = overrides.marking(handler, self.saved_gradient, self)
                self._plans[request] = planner.plan(
                    self.graph, self.state, request, self.constants, handler, self._memory
                )
            return self._plans[request]

    def _forget(self, request: Request) -> None:
        self._plans.pop(request, None)
        self._unsettled.pop(request, None)


def handed_out(fetch: Endpoint, value: Any) -> Array:
    """Returns a copy of a result, or says why it is not a tensor."""
    if value is DEAD:
        raise InvalidArgumentError(f"{str(fetch)!r} is in a branch that was not taken")
    if not isinstance(value, np.ndarray):
        raise InvalidArgumentError(f"{str(fetch)!r} is a handle or a variant, not a tensor")
    return value.copy()
