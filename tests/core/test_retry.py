import errno
import itertools
import random

import pytest

import fsio
from fsio import parallel, retry
from fsio.plugins.memory import MemoryFileSystem


@pytest.fixture
def waits(monkeypatch):
    """The waits that were asked for. They pass on a clock of their own."""
    asked = []
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: 1 + sum(asked))})
    monkeypatch.setattr(parallel, "sleep", asked.append)
    monkeypatch.setattr(retry, "time", clock)
    return asked


def failing(kind, times=10**9, number=None):
    def attempt():
        attempt.count += 1
        if attempt.count > times:
            return "done"
        error = kind("no luck")
        error.errno = number
        raise error

    attempt.count = 0
    return attempt


@pytest.mark.parametrize("kind", [fsio.UnavailableError, fsio.DeadlineExceededError])
def test_passing_failures_are_retried_and_counted(kind, waits):
    retries = []
    assert retry.call(failing(kind, times=3), lambda: retries.append(1)) == "done"
    assert len(retries) == len(waits) == 3


@pytest.mark.parametrize(
    "kind", [fsio.NotFoundError, fsio.PermissionDeniedError, fsio.AbortedError, KeyboardInterrupt]
)
def test_answers_are_not_retried(kind, waits):
    with pytest.raises(kind):
        retry.call(failing(kind), pytest.fail)
    assert waits == []


def test_waits_double_up_to_a_limit_and_then_it_gives_up(waits):
    with pytest.raises(fsio.UnavailableError, match=r"no luck \(gave up after 12 attempts\)"):
        retry.call(failing(fsio.UnavailableError), lambda: None)
    ceilings = [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 8, 8, 8]
    assert all(top / 2 <= wait <= top for wait, top in zip(waits, ceilings, strict=True))


def test_jitter_neither_follows_nor_moves_the_callers_random_numbers(waits):
    for _ in range(20):
        random.seed(0)
        state = random.getstate()
        retry.call(failing(fsio.UnavailableError, times=1), lambda: None)
        assert random.getstate() == state
    assert len(set(waits)) > 1


def test_slow_attempts_end_at_the_deadline(waits):
    attempt = failing(fsio.DeadlineExceededError)
    with pytest.raises(fsio.DeadlineExceededError):
        retry.call(attempt, lambda: waits.append(50))
    assert attempt.count == 4


def test_a_refused_connection_fails_in_seconds(waits):
    with pytest.raises(fsio.UnavailableError):
        retry.call(failing(fsio.UnavailableError, number=errno.ECONNREFUSED), lambda: None)
    assert 1 < sum(waits) <= 3


def test_a_clean_up_gives_up_sooner(waits):
    with retry.hurried(), pytest.raises(fsio.UnavailableError):
        retry.call(failing(fsio.UnavailableError), lambda: None)
    assert 0.5 < sum(waits) <= 2
    assert retry.patience(60) == 60


def test_nested_calls_do_not_multiply(waits):
    attempt = failing(fsio.UnavailableError)
    with pytest.raises(fsio.UnavailableError):
        retry.call(lambda: retry.call(attempt, lambda: None), pytest.fail)
    assert attempt.count == 12


def test_a_busy_store_gets_minutes_though_it_also_fails_in_other_ways(waits):
    numbers = itertools.cycle([errno.EBUSY, None, errno.ECONNREFUSED])
    with pytest.raises(fsio.UnavailableError):
        retry.call(lambda: failing(fsio.UnavailableError, number=next(numbers))(), lambda: None)
    assert 292 <= sum(waits) <= 300


@pytest.mark.parametrize("number", [None, errno.EBUSY, errno.ECONNREFUSED])
@pytest.mark.parametrize("deadline", [0, 20, 10_000])
def test_a_chosen_deadline_is_the_only_limit(waits, deadline, number):
    with pytest.raises(fsio.UnavailableError):
        retry.call(failing(fsio.UnavailableError, number=number), lambda: None, deadline)
    assert deadline - 8 <= sum(waits) <= deadline


def test_the_deadline_is_an_option_of_every_scheme_or_a_variable(waits, configure, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "stat", lambda *_: failing(fsio.UnavailableError)())
    monkeypatch.setenv("FSIO_RETRY_DEADLINE", "500")
    configure("memory://patient", retry_deadline=1000)
    for folder, deadline in ("other", 500), ("patient", 1000):
        waits.clear()
        with pytest.raises(fsio.UnavailableError):
            fsio.stat(f"memory://{folder}/file")
        assert deadline - 8 <= sum(waits) <= deadline


@pytest.mark.parametrize("deadline", [-1, "soon", float("nan"), True])
def test_a_deadline_that_is_no_time_is_refused(configure, deadline):
    configure("memory", retry_deadline=deadline)
    with pytest.raises(fsio.InvalidArgumentError, match="number of seconds"):
        fsio.exists("memory://file")
