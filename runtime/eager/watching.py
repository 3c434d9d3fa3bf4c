"""What tapes, accumulators and traces have in common: they see each op, a model's too."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Self

import numpy as np

from fsio.errors import FailedPreconditionError
from fsio.runtime.core.graph import Endpoint
from fsio.runtime.core.operands import watchers
from fsio.runtime.eager.tensor import Input, Tensor, apply, as_input, wrap
from fsio.runtime.planning.executor import Executor
from fsio.runtime.planning.planner import Request
from fsio.runtime.planning.session import Session, handed_out
from fsio.runtime.planning.steps import Step


class Watcher:
    """Sees the ops of its own thread, inside its `with` block."""

    computes = False
    """Whether it runs ops of its own on seeing one. The others must then have seen that one."""

    def __enter__(self) -> Self:
        if self in watchers.get():
            raise FailedPreconditionError(f"this {type(self).__name__} is already recording")
        watchers.set(tuple(sorted((*watchers.get(), self), key=attrgetter("computes"))))
        return self

    def __exit__(self, *_: object) -> None:
        watchers.set(tuple(watcher for watcher in watchers.get() if watcher is not self))

    @contextmanager
    def stop_recording(self) -> Iterator[None]:
        """Hides from it what is computed inside the block."""
        before = watchers.get()
        self.__exit__()
        try:
            yield
        finally:
            watchers.set(before)

    def stand_in(self, step: Step, inputs: Sequence[Input]) -> Sequence[Input] | None:
        """Returns an op's outputs, or None to have it run. Only the outermost watcher is asked."""
        return None

    def record(self, step: Step, inputs: Sequence[Input], outputs: Sequence[Input]) -> None:
        """Learns of an op that has run."""

    def call(self, session: Session, request: Request, inputs: Sequence[Any]) -> list[Any]:
        """Runs a model's ops as if they had been called one by one."""
        return interpret(
            session, request, [x.copy() if type(x) is np.ndarray else x for x in inputs]
        )


def interpret(session: Session, request: Request, inputs: Sequence[Any]) -> list[Any]:
    """Returns a request's results as tensors, in sight of all watchers."""
    results = session.interpret(request, list(map(as_input, inputs)), _EagerExecutor())
    fetches = [fetch for fetch in request.fetches if isinstance(fetch, Endpoint)]
    return list(map(_as_result, fetches, results))


class _EagerExecutor(Executor):
    def apply(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        return apply(step, [as_input(value) for value in inputs])


def _as_result(fetch: Endpoint, value: Any) -> Tensor:
    if isinstance(value, Tensor) and not value.is_opaque:
        return value
    return wrap(handed_out(fetch, value))
