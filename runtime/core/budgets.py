"""The budgets of the run in progress, and what a kernel may ask of it: memory, time and files."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
import numpy.typing as npt

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.errors import InvalidArgumentError
from fsio.runtime.core.sandbox import Sandbox
from fsio.runtime.core.values import Opaque, owner

_NEGLIGIBLE = 1 << 12
_SMALL = 1 << 16
_DEFAULT_SECONDS = 10.0
_MODEL_BYTES_PER_DEFAULT = 4 << 20
_INPUT_BYTES_PER_DEFAULT = 256 << 10
_SECONDS_BETWEEN_AUDITS = 0.1
# As much as a core can do in a second, so that an op is refused in advance only if it is hopeless.
_MULTIPLY_ADDS_PER_SECOND = 1e11
# A long loop spends its time between its ops, whatever their size, so its first turns earn some.
_TURNS_THAT_EARN = 1 << 17
_STEPS_THAT_EARN = 60
_SECONDS_PER_STEP = 5e-6
_CLOCK_LOCK = threading.Lock()

Result = TypeVar("Result")


class Run:
    """One use of a graph, as a context manager.

    Honest work grows with the model and its inputs. Unless the policy sets it, the time allowed
    therefore grows with both, and faster with the inputs: the caller chose those, and a small
    recurrent model takes a whole turn of its loop for a few bytes of them.
    """

    def __init__(
        self,
        policy: Policy,
        sandbox: Sandbox,
        model_bytes: int = 0,
        input_bytes: int = 0,
        resources: Mapping[Any, Opaque] | None = None,
    ) -> None:
        self.policy = policy
        self.sandbox = sandbox
        self.given_bytes = model_bytes + input_bytes
        extra = model_bytes / _MODEL_BYTES_PER_DEFAULT + input_bytes / _INPUT_BYTES_PER_DEFAULT
        limit = policy.max_run_seconds
        self.seconds = _DEFAULT_SECONDS * (1 + extra) if limit is None else limit
        """The CPU time that the run may take."""
        self.max_tensor_bytes = policy.max_tensor_bytes
        self.iterations = 0
        self.headroom = policy.max_run_bytes
        """Bytes that may be produced before those still in use must be counted."""
        self.next_audit = time.monotonic() + _SECONDS_BETWEEN_AUDITS
        self.live: Mapping[Any, Any] = {}
        """The values that the executor holds."""
        self.spent = 0.0
        self._readings: dict[int, float] = {}
        self._resources = {} if resources is None else resources
        self._kept = 0

    def audit(self) -> None:
        """Ends the run if it has taken too long on all its threads, or holds too much."""
        thread, now = threading.get_ident(), time.thread_time()
        with _CLOCK_LOCK:
            self.spent += now - self._readings.get(thread, now)
            self._readings[thread] = now
        if self.spent > self.seconds:
            raise self.out_of_time(f"a run of {self.spent:.3g} s of CPU time")
        self.make_room(0)
        self.next_audit = time.monotonic() + _SECONDS_BETWEEN_AUDITS

    def out_of_time(self, what: str) -> Exception:
        """Returns the error for `what` taking longer than the run may."""
        in_force = replace(self.policy, max_run_seconds=round(self.seconds, 3))
        return in_force.exceeded("max_run_seconds", what)

    def make_room(self, nbytes: int) -> None:
        """Ends the run if it could not hold this much more."""
        if nbytes > self.headroom:
            values = [*self.live.values(), *self._resources.values()]
            held = max(0, self._kept + _bytes_held(values) - self.given_bytes)
            self.headroom = self.policy.max_run_bytes - held
            if nbytes > self.headroom:
                raise self.policy.exceeded(
                    "max_run_bytes", f"holding {held + nbytes:,} bytes at once"
                )

    def keep(self, nbytes: int) -> None:
        """Charges the run for memory that the model will hold on to."""
        self._kept += nbytes
        self.headroom -= nbytes
        self.make_room(0)

    def share(self, work: Callable[..., Result]) -> Callable[..., Result]:
        """Returns `work` as a function that any thread may call under this run's budgets."""

        @np.errstate(all="ignore")
        def shared(*arguments: Any) -> Result:
            if _current.get(None) is self:
                return work(*arguments)
            token = _current.set(self)
            try:
                self.audit()
                result = work(*arguments)
                self.audit()
                return result
            finally:
                self._readings.pop(threading.get_ident(), None)
                _current.reset(token)

        return shared

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        self._quiet = np.errstate(all="ignore")  # Overflow and NaN are results, as in TensorFlow.
        self._quiet.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._quiet.__exit__(None, None, None)
        _current.reset(self._token)


def _bytes_held(values: Iterable[Any]) -> int:
    owners = (owner(value) if isinstance(value, np.ndarray) else value for value in values)
    return sum(map(size_of, {id(value): value for value in owners}.values()))


def size_of(value: Array | Opaque) -> int:
    """Returns the bytes that a value takes, with the text of its strings."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return value.nbytes + sum(map(len, value.flat))
    return value.nbytes


_current: ContextVar[Run] = ContextVar("fsio run")


def current() -> Run:
    """Returns the run in progress. A kernel called on its own has default budgets and no files."""
    return _current.get(None) or Run(DEFAULT, Sandbox())


def reserve(shape: Sequence[int], dtype: npt.DTypeLike = np.uint8) -> None:
    """Refuses an array that the policy does not allow. Call it before allocating one.

    An empty array pays for its other axes at the widest type, since kernels loop over those and
    reduce to them.
    """
    count = math.prod(map(int, shape))
    if 0 < count <= _NEGLIGIBLE:
        return
    sizes = [int(size) or 1 for size in shape]
    if min(sizes, default=0) < 0:
        raise InvalidArgumentError(f"a shape cannot have a negative size, as {sizes} has")
    nbytes = math.prod(sizes) * np.dtype(dtype if count else np.complex128).itemsize
    if nbytes > _SMALL:
        run = current()
        if nbytes > run.max_tensor_bytes:
            raise run.policy.exceeded("max_tensor_bytes", f"a tensor of {nbytes:,} bytes")
        run.make_room(nbytes)
        run.headroom -= nbytes


def reserve_scratch(nbytes: int) -> None:
    """Refuses an op whose temporaries the run has no room for."""
    if nbytes > _SMALL:
        current().make_room(nbytes)


def reserve_broadcast(x: Array, y: Array) -> None:
    """Does `reserve` for the broadcast of two arrays; nearly free unless they are large."""
    if x.size * y.size > _SMALL and x.shape != y.shape:
        reserve(np.broadcast(x, y).shape, x.dtype)


def reserve_work(multiply_adds: float) -> None:
    """Refuses one op that alone would outlast the run, since nothing could interrupt it."""
    if multiply_adds > 1e9:
        run = current()
        run.audit()
        if multiply_adds > (run.seconds - run.spent) * _MULTIPLY_ADDS_PER_SECOND:
            raise run.out_of_time(f"one op of {multiply_adds:.2g} operations")


def check_time() -> None:
    """Ends a run that has taken too long. For work that goes on between the executor's checks."""
    run = current()
    if time.monotonic() > run.next_audit:
        run.audit()


def chunks(shape: Shape, limit: int) -> Iterator[tuple[slice, ...]]:
    """Cuts a C-ordered shape into contiguous pieces of like size, with at most `limit` elements."""
    inner = math.prod(shape[1:])
    if inner > limit:
        for index in range(shape[0]):
            for rest in chunks(shape[1:], limit):
                yield slice(index, index + 1), *rest
    elif inner and shape[0]:
        pieces = -(-shape[0] // (limit // inner))
        step = -(-shape[0] // pieces)
        for start in range(0, shape[0], step):
            check_time()
            yield (slice(start, start + step),)


def count_iteration(loop: str, steps: int) -> None:
    """Charges the run for one more turn of a loop of so many steps."""
    run = current()
    run.iterations += 1
    if run.iterations <= _TURNS_THAT_EARN and run.policy.max_run_seconds is None:
        run.seconds += min(steps, _STEPS_THAT_EARN) * _SECONDS_PER_STEP
    if run.iterations > run.policy.max_loop_iterations:
        raise run.policy.exceeded("max_loop_iterations", f"another turn of loop {loop!r}")


def read_file(path: bytes) -> bytes:
    """Returns the contents of a file that the graph names, if the graph may read it."""
    run = current()
    return run.sandbox.read(path, lambda size: reserve([size]))
