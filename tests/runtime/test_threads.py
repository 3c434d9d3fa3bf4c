"""Work that is spread over threads keeps to the budgets, and leaves BLAS and the process sound."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import fsio
from fsio import runtime
from fsio.checkpoint import Policy
from fsio.runtime.core import budgets, threads
from fsio.runtime.core.registry import OPS
from fsio.runtime.core.sandbox import Sandbox
from tests.support.graphs import const, model_of, node, placeholder

MUCH = 1 << 30


def blas_threads():
    return {info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"}


pytestmark = pytest.mark.skipif(not blas_threads(), reason="this BLAS cannot be limited")


@contextmanager
def team_of_two(**limits):
    with threadpool_limits(2, "blas"), budgets.Run(Policy(**limits), Sandbox()), threads.Team():
        yield


def on_both(mine, helpers):
    """Calls one function on this thread and the other on a helper, at the same time."""
    barrier = threading.Barrier(2, timeout=60)

    def job(share):
        barrier.wait()
        (helpers if share.start else mine)()

    threads.spread(job, 2, MUCH)


def test_blas_is_held_only_from_the_first_spread_until_the_end():
    seen = []
    with threadpool_limits(2, "blas"):
        with threads.Team():
            threads.spread(lambda _: seen.append(blas_threads()), 2, 1000)
            on_both(*[lambda: seen.append(blas_threads())] * 2)
        seen.append(blas_threads())
    assert seen == [{2}, {1}, {1}, {2}]


def test_without_threadpoolctl_work_stays_on_the_calling_thread(monkeypatch):
    monkeypatch.setitem(sys.modules, "threadpoolctl", None)
    monkeypatch.setattr(threads, "_blas", threads._blas.__wrapped__)
    shares = []
    with threads.Team():
        threads.spread(shares.append, 8, MUCH)
    assert shares == [slice(0, 8)]


@pytest.mark.parametrize(("width", "expected"), [(8, 2), (512, 1)])
def test_a_heavy_model_holds_blas_before_its_first_layer(width, expected, monkeypatch):
    monkeypatch.setitem(OPS, "Probe", None)
    runtime.register_op("Probe", lambda x: x * blas_threads().pop())
    weights = const("w", np.eye(width, dtype=np.float32))
    model = model_of(
        placeholder("x"), weights, node("p", "Probe", "x"), node("y", "MatMul", "p", "w")
    )
    with threadpool_limits(2, "blas"):
        assert model.run("y", {"x": np.ones((1, width))}).max() == expected


def test_a_limit_of_one_keeps_work_on_the_calling_thread():
    shares = []
    with threadpool_limits(1, "blas"), threads.Team():
        threads.spread(shares.append, 8, MUCH)
    assert shares == [slice(0, 8)]


def test_a_helper_keeps_to_the_budget_for_memory():
    with team_of_two(max_tensor_bytes=1 << 20):
        with pytest.raises(fsio.ResourceExhaustedError, match="max_tensor_bytes"):
            on_both(list, lambda: budgets.reserve([2 << 20]))
        on_both(list, list)


def test_the_time_of_a_helper_is_charged(monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(time, "thread_time", lambda: getattr(clock, "now", 0))
    with pytest.raises(fsio.ResourceExhaustedError, match="max_run_seconds"), team_of_two():
        on_both(list, lambda: setattr(clock, "now", 99))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_failure_waits_for_the_job_in_hand_and_puts_blas_back(error):
    failed, finished = threading.Event(), []

    def fail():
        failed.set()
        raise error

    with threadpool_limits(2, "blas"):
        with pytest.raises(error), threads.Team():
            on_both(fail, lambda: finished.append(failed.wait(60) and not time.sleep(0.02)))
        assert (finished, blas_threads()) == ([True], {2})


def test_a_helper_that_left_when_idle_is_replaced(monkeypatch):
    monkeypatch.setattr(threads, "_IDLE_SECONDS", 0.2)
    names = []
    with team_of_two():
        threads.spread(repr, 2, MUCH)
        threads._team.get()._helpers[0].result(60)
        monkeypatch.setattr(threads, "_IDLE_SECONDS", 60)
        on_both(list, lambda: names.append(threading.current_thread().name))
    assert names[0].startswith("fsio-runtime")


def test_calls_that_overlap_get_their_own_answers():
    steps = node("p", "MatMul", "x", "x"), node("n", "Neg", "p"), node("y", "MatMul", "n", "x")
    model, before = model_of(placeholder("x"), *steps), blas_threads()

    def is_right(seed):
        x = np.random.default_rng(seed).integers(-2, 3, (200, 200)).astype(np.float32)
        return np.array_equal(model.run("y", {"x": x}), -(x @ x) @ x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(40)))
    assert blas_threads() == before


FORK_AND_EXIT = """
import atexit, os, threading
from threadpoolctl import threadpool_limits
from fsio.runtime.core import threads

def meet(where):
    barrier = threading.Barrier(2, timeout=60)
    with threads.Team():
        threads.spread(lambda _: barrier.wait(), 2, 1 << 30)
    print(where, flush=True)

def hold():
    with threads.Team():
        threads.spread(repr, 2, 1 << 30)
        holding.set()
        forked.wait()

def last():
    with threads.Team():
        threads.spread(lambda share: print("exit", share.start), 2, 1 << 30)

with threadpool_limits(2, "blas"):
    meet("parent")
holding, forked = threading.Event(), threading.Event()
threading.Thread(target=hold).start()
holding.wait()
if not os.fork():
    meet("child")
    os._exit(0)
os.wait()
forked.set()
atexit.register(last)
"""


@pytest.mark.skipif(sys.platform != "linux" or max(blas_threads(), default=1) < 2, reason="forks")
def test_a_child_forked_during_a_call_has_helpers_and_an_exiting_process_needs_none():
    done = subprocess.run([sys.executable, "-c", FORK_AND_EXIT], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["parent", "child", "exit 0", "exit 1"], done.stderr
