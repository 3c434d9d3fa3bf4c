"""The one retry policy: exponential backoff with jitter, up to a count and a deadline."""

import contextlib
import contextvars
import errno
import os
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from fsio import parallel
from fsio.errors import DeadlineExceededError, UnavailableError

T = TypeVar("T")

ATTEMPTS = 12
FIRST_WAIT = 0.05
LONGEST_WAIT = 8.0
DEADLINE = 120.0
"""Seconds after the first failure past which no attempt starts."""
REFUSED_DEADLINE = 3.0
"""The same where nothing listens, which is more often a wrong address than a passing fault."""
HURRIED_DEADLINE = 2.0
"""The same inside `hurried`, where it is also the longest silence."""

_is_hurried = contextvars.ContextVar("hurried", default=False)
_GAVE_UP = "Retrying did not help."


def call(attempt: Callable[[], T], on_retry: Callable[[], None]) -> T:
    """Returns `attempt()`, trying again after passing failures and calling `on_retry` each time.

    Calls may nest without multiplying: what an inner one gave up on, the outer ones do too.
    """
    failures, first_failure = 0, None
    while True:
        try:
            return attempt()
        except (UnavailableError, DeadlineExceededError) as error:
            if _GAVE_UP in getattr(error, "__notes__", ()):
                raise
            failures += 1
            first_failure = first_failure or time.monotonic()
            wait = _backoff(failures)
            deadline = _deadline(error)
            if failures == ATTEMPTS or time.monotonic() + wait > first_failure + deadline:
                error.message += f" (gave up after {failures} attempts)"
                error.add_note(_GAVE_UP)
                raise
        parallel.sleep(wait)
        on_retry()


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


def _deadline(error: OSError) -> float:
    return patience(REFUSED_DEADLINE if error.errno == errno.ECONNREFUSED else DEADLINE)


def _backoff(failures: int) -> float:
    # Not `random`: seeded ranks would all wait alike, and a retry would shift the caller's stream.
    jitter = 0.5 + os.urandom(1)[0] / 510
    return min(FIRST_WAIT * (1 << failures - 1), LONGEST_WAIT) * jitter
