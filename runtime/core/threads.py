"""Spreads the work of a model's call over as many threads as BLAS would use.

BLAS's idle threads spin, and would take the cores from ours. So from the first product that a call
spreads until it returns, BLAS is held to one thread. Work is measured in multiply-adds.
"""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from itertools import pairwise
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from fsio.runtime.core import budgets, calls

Job = Callable[[], object]
Part = TypeVar("Part")
Result = TypeVar("Result")

_HANDOVER = 1 << 20
"""The work that takes as long as giving a job to another thread."""
_IDLE_SECONDS = 1.0


@cache
def _blas() -> Any:
    """Controls BLAS's threads, or is None without the extra `threads`."""
    try:
        from threadpoolctl import ThreadpoolController
    except ImportError:
        return None
    return ThreadpoolController().select(user_api="blas")


def _limit_blas() -> None:
    for library in _blas().lib_controllers:
        library.set_num_threads(1)


class _Cores:
    """What all calls share: BLAS, and the helpers, which sleep between calls."""

    def __init__(self) -> None:
        self._holder: Team | None = None
        self._found: Any = None
        """The context whose exit puts back the limits that the holder found."""
        self.start_afresh()

    def start_afresh(self) -> None:
        """A forked child has none of its parent's threads, nor the calls that they were in."""
        self.release(self._holder)
        self._lock = threading.Lock()
        self._count = 1
        self.helpers = ThreadPoolExecutor(max(1, (os.cpu_count() or 1) - 1), "fsio-runtime")

    def count(self) -> int:
        """Returns how many threads BLAS has when it is not held, or 1 if it cannot be held."""
        with self._lock:
            if not self._holder:
                libraries = _blas().lib_controllers if _blas() else ()
                self._count = min((library.num_threads or 1 for library in libraries), default=1)
            return self._count

    def hold(self, team: "Team") -> bool:
        """Returns whether the team holds BLAS. One does at a time, to put back what it found."""
        if not self._holder:
            with self._lock:
                if not self._holder:
                    self._holder = team
                    self._found = _blas().limit().__enter__()
                    _limit_blas()
        return self._holder is team

    def release(self, team: "Team | None") -> None:
        """Undoes as much of `hold` as was done. It may be repeated."""
        if self._holder is team:
            if self._found:
                self._found.__exit__(None, None, None)
            self._found = self._holder = None


_cores = _Cores()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cores.start_afresh)


class Team:
    """The context in which work is spread. Outside it, as in eager ops, BLAS has the threads.

    The caller does whichever jobs no helper has taken, so a call never waits for another's helpers.
    """

    _helpers: Sequence[Future[None]] = ()
    _size = 0
    _holds_blas = _is_short = False

    def __enter__(self) -> None:
        self._token = _team.set(self)

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            self._holds_blas = False
            _team.reset(self._token)
            errors = self._dismiss() if self._helpers else ()
            _cores.release(self)
        except BaseException:  # Ctrl-C may land here too.
            _cores.release(self)
            raise
        if errors and not kind:
            raise errors[0]

    @property
    def size(self) -> int:
        """How many threads may work at once."""
        self._size = self._size or _cores.count()
        return self._size

    def hold_blas(self) -> None:
        """Keeps BLAS to one thread until the context ends."""
        self._holds_blas = self.size > 1 and _cores.hold(self)

    def run(self, jobs: Sequence[Job]) -> None:
        """Does the jobs at once. If some fail, it raises when all have ended."""
        if len(self._helpers) < len(jobs) - 1 or self._is_short:
            self._recruit(min(len(jobs), self.size) - 1)
        for job in jobs[1:]:
            self._waiting.put(job)
        outcomes = [_alone(_attempt, jobs[0])]
        with suppress(Empty):
            while own := self._waiting.get_nowait():
                outcomes.append(_alone(_attempt, own))
        outcomes += [self._outcomes.get() for _ in range(len(jobs) - len(outcomes))]
        for error in filter(None, outcomes):
            raise error

    def _recruit(self, count: int) -> None:
        if not self._helpers:
            self._waiting: SimpleQueue[Job | None] = SimpleQueue()
            self._outcomes: SimpleQueue[Exception | None] = SimpleQueue()
        self._is_short = False
        self._helpers = helpers = [h for h in self._helpers if not h.done()]
        with suppress(RuntimeError):  # Python is exiting, or can start no more threads.
            while len(helpers) < count:
                helpers.append(_cores.helpers.submit(budgets.current().share(self._help)))

    def _help(self) -> None:
        """Leaves when idle too, so that an interrupted dismissal cannot hang Python's exit."""
        is_held = False
        try:
            while job := self._waiting.get(timeout=_IDLE_SECONDS):
                if self._holds_blas and not is_held:  # Some libraries have a limit for each thread.
                    is_held = True
                    _limit_blas()
                self._outcomes.put(_attempt(job))
        except Empty:
            self._is_short = True

    def _dismiss(self) -> list[BaseException]:
        """Waits for the jobs that have begun, and returns how the helpers broke the budgets."""
        with suppress(Empty):
            while True:
                self._waiting.get_nowait()
        started = [helper for helper in self._helpers if not helper.cancel()]
        for _ in started:
            self._waiting.put(None)
        return [error for helper in started if (error := helper.exception())]


_team: ContextVar[Team | None] = ContextVar("fsio team", default=None)


def _attempt(job: Job) -> Exception | None:
    try:
        job()
        budgets.check_time()
    except Exception as error:
        return error
    return None


def count_for(work: float) -> int:
    """Returns how many threads do this work soonest, given that jobs are handed over in turn."""
    if work < 4 * _HANDOVER or not (team := _team.get()):
        return 1
    return min(math.isqrt(int(work // _HANDOVER)), team.size)


def shares(size: int, count: int) -> list[slice]:
    """Cuts `range(size)` into `count` runs of like length, or fewer if some would be empty."""
    count = min(size, count)
    return [slice(*ends) for ends in pairwise(size * i // count for i in range(count + 1))]


def hold_blas() -> None:
    """Keeps BLAS to one thread until the model's call returns."""
    if team := _team.get():
        team.hold_blas()


def run(jobs: Sequence[Job]) -> None:
    """Does jobs that do not depend on each other. They spread their own work no further."""
    if team := _team.get():
        team.run(jobs)
    else:
        for job in jobs:
            job()


def spread(job: Callable[[slice], object], size: int, work: float) -> None:
    """Calls `job` on shares of `range(size)`, on as many threads as pay. A recording can follow.

    No share may write what another touches, and the arrays that `job` makes must end with it.
    """
    count = count_for(work)
    if count == 1 or size < 2:
        job(slice(0, size))
        return
    hold_blas()
    if recording := calls.listener.get():
        recording.side_by_side([partial(_alone, job, share) for share in shares(size, count)])
    else:
        run([partial(job, share) for share in shares(size, count)])


def _alone(work: Callable[[Part], Result], part: Part) -> Result:
    token = _team.set(None)
    try:
        return work(part)
    finally:
        _team.reset(token)
