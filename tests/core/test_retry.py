import errno
import random

import pytest

import fsio
from fsio import parallel, retry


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
