"""The one retry policy: exponential backoff with jitter, up to a count and a deadline."""

import contextlib
import contextvars
import errno
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from fsio import parallel
from fsio.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError

T = TypeVar("T")

FIRST_WAIT = 0.05
LONGEST_WAIT = 8.0
HURRIED_DEADLINE = 2.0
"""The deadline inside `hurried`, where it is also the longest silence."""


class _Limits(NamedTuple):
    attempts: float
    deadline: float
    """Seconds after the first failure past which no attempt starts."""


_USUAL = _Limits(12, 120)
_BY_ERRNO: dict[int | None, _Limits] = {
    errno.ECONNREFUSED: _Limits(12, 3),  # More often a wrong address than a passing fault.
    errno.EBUSY: _Limits(64, 300),  # A store that asks for a slower pace takes minutes to scale up.
}

_is_hurried = contextvars.ContextVar("hurried", default=False)
_GAVE_UP = "Retrying did not help. `retry_deadline` or FSIO_RETRY_DEADLINE sets how long to try."


def call(
    attempt: Callable[[], T], on_retry: Callable[[], None], deadline: float | None = None
) -> T:
    """Returns `attempt()`, trying again after passing failures and calling `on_retry` each time.

    A `deadline` in seconds takes the place of the limits for each kind of failure.
    Calls may nest without multiplying: what an inner one gave up on, the outer ones do too.
    """
    failures, first_failure, most = 0, None, _Limits(0, 0)
    while True:
        try:
            return attempt()
        except (UnavailableError, DeadlineExceededError) as error:
            if _GAVE_UP in getattr(error, "__notes__", ()):
                raise
            failures += 1
            first_failure = first_failure or time.monotonic()
            wait = _backoff(failures)
            most = max(most, _BY_ERRNO.get(error.errno, _USUAL))
            attempts, seconds = most if deadline is None else (math.inf, deadline)
            if failures >= attempts or time.monotonic() + wait > first_failure + patience(seconds):
                error.message += f" (gave up after {failures} attempts)"
                error.add_note(_GAVE_UP)
                raise
        parallel.sleep(wait)
        on_retry()


def chosen_deadline(option: object) -> float | None:
    """Returns the seconds that the `retry_deadline` option or else the environment asks for."""
    chosen = (os.environ.get("FSIO_RETRY_DEADLINE") or None) if option is None else option
    if chosen is None:
        return None
    with contextlib.suppress(ValueError):
        if (seconds := float(str(chosen))) >= 0:
            return seconds
    raise InvalidArgumentError(f"the retry deadline must be a number of seconds, not {chosen!r}")


@contextlib.contextmanager
def hurried() -> Iterator[None]:
    """Shortens this thread's waits, so that cleaning up does not hold back an error or a Ctrl-C."""
    before = _is_hurried.set(True)
    try:
        yield
    finally:
        _is_hurried.reset(before)


def patience(seconds: float) -> float:
    """Returns how much of a wait of `seconds` this thread can afford."""
    return min(seconds, HURRIED_DEADLINE) if _is_hurried.get() else seconds


def _backoff(failures: int) -> float:
    # Not `random`: seeded ranks would all wait alike, and a retry would shift the caller's stream.
    jitter = 0.5 + os.urandom(1)[0] / 510
    return min(FIRST_WAIT * (1 << min(failures - 1, 32)), LONGEST_WAIT) * jitter
