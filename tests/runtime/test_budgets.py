"""Budgets count what no tensor shows: temporaries, replay's buffers and other threads."""

import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fsio
from fsio.checkpoint import Policy
from fsio.runtime.core import budgets
from fsio.runtime.core.sandbox import Sandbox
from tests.support.graphs import FLOAT, const, function, model_of, node, placeholder

MIB = 1 << 20


def traced_memory(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()


def test_an_elementwise_op_needs_little_more_than_its_result():
    nodes = placeholder("x", np.dtype("float16")), node("y", "BesselI0e", "x")
    model = model_of(*nodes, policy=Policy(max_run_bytes=10 * MIB))
    x = np.zeros(2 * MIB, np.float16)
    _, peak = traced_memory(lambda: np.testing.assert_equal(model.run("y", {"x": x}).min(), 1))
    assert peak < 4 * x.nbytes


def test_an_op_whose_temporaries_do_not_fit_is_refused():
    nodes = placeholder("x"), const("k", MIB), node("y", "TopKV2", "x", "k")
    with pytest.raises(fsio.ResourceExhaustedError, match="max_run_bytes"):
        model_of(*nodes, policy=Policy(max_run_bytes=10 * MIB)).run("y", {"x": np.zeros(MIB)})


@pytest.mark.parametrize(("limit", "most"), [(1 << 30, 10 * MIB), (10 * MIB, MIB)])
def test_the_stretches_of_a_model_share_one_workspace_within_its_budget(limit, most):
    nodes = [placeholder("v0"), const("times", [MIB - 99]), const("axis", [0])]
    for i in range(8):
        nodes += node(f"wide{i}", "Tile", f"v{i}", "times"), node(f"minus{i}", "Neg", f"wide{i}")
        nodes.append(node(f"top{i}", "Max", f"minus{i}", "axis", keep_dims=True))
        nodes.append(node(f"v{i + 1}", "Unique", f"top{i}"))
    model = model_of(*nodes, policy=Policy(max_run_bytes=limit))
    held, _ = traced_memory(lambda: [model.run("v8", {"v0": [1.0]}) for _ in range(3)])
    assert held < most
    assert model.run("v8", {"v0": [3.0]}) == 3


def test_a_long_loop_earns_time_unless_the_limit_is_set(monkeypatch):
    """The clock starts with nearly all the time spent, and a turn takes 0.11 ms."""
    steps = [node(f"n{i + 1}", "Neg", f"n{i}") for i in range(20)]
    count = const("one", 1), node("y", "AddV2", "n20", "one")
    body = function("turn", ["n0"], ["y"], *steps, *count)
    below = function("below", ["x"], ["y"], const("n", 3000), node("y", "Less", "x", "n"))
    loop = node("y", "While", "x", cond=below, body=body)
    nodes = const("x", 0), loop, below, body
    monkeypatch.setattr(budgets, "_SECONDS_BETWEEN_AUDITS", 0)
    monkeypatch.setattr(
        time,
        "thread_time",
        lambda: 1.1e-4 * (turns := budgets.current().iterations) + 9.99 * (turns > 0),
    )
    assert model_of(*nodes).run("y") == 3000
    with pytest.raises(fsio.ResourceExhaustedError, match=r"a run of 10 s .*max_run_seconds = 10;"):
        model_of(*nodes, policy=Policy(max_run_seconds=10)).run("y")


def test_work_on_other_threads_is_charged_to_the_run(monkeypatch):
    clock = iter(range(1000))
    monkeypatch.setattr(time, "thread_time", lambda: next(clock))
    policy = Policy(max_run_seconds=5, max_tensor_bytes=MIB)
    with budgets.Run(policy, Sandbox()) as run, ThreadPoolExecutor(1) as pool:
        with pytest.raises(fsio.ResourceExhaustedError, match="max_tensor_bytes"):
            pool.submit(run.share(budgets.reserve), [2 * MIB]).result()
        with pytest.raises(fsio.ResourceExhaustedError, match="max_run_seconds"):
            list(pool.map(run.share(abs), range(10)))


def test_a_long_product_is_done_in_bands(monkeypatch):
    monkeypatch.setattr("fsio.runtime.kernels.matmul._UNINTERRUPTED_WORK", 50)
    a, b = np.arange(120, dtype=np.float32).reshape(2, 1, 15, 4), np.ones((3, 4, 2), np.float32)
    model = model_of(placeholder("a"), placeholder("b"), node("y", "BatchMatMulV2", "a", "b"))
    for scale in range(1, 4):
        np.testing.assert_array_equal(model.run("y", {"a": a * scale, "b": b}), a * scale @ b)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([const("v", 3.0), node("y", "AssignSub", "v", "x")], "must be a variable.*frozen"),
        ([const("v", 3.0), node("y", "ReadVariableOp", "v")], "must be a variable"),
        ([node("v", "VarHandleOp", dtype=FLOAT, shape=()), node("y", "MatMul", "v", "x")], "kinds"),
        ([node("y", "TensorListLength", "x")], "kinds: tensor"),
    ],
)
def test_an_input_of_the_wrong_kind_is_named(nodes, message):
    with pytest.raises(fsio.InvalidArgumentError, match=message):
        model_of(placeholder("x"), *nodes).run("y", {"x": 1})
