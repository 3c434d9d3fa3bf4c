"""Forward mode, against derivatives that are worked out by hand."""

import gc
import weakref

import numpy as np
import pytest

import fsio
from fsio import runtime
from fsio.runtime import ForwardAccumulator, GradientTape, Tensor, TensorSpec, Variable, ops
from tests.support.op_cases import floats

X, V, U = floats(3), floats(3, seed=1), floats(3, seed=2)


def test_tangents_follow_tensors_and_variables_in_any_structure():
    x, w = Tensor(X), Variable(U)
    with ForwardAccumulator({"x": x, "w": [w]}, {"x": V, "w": [[1.0, 0.0, 0.0]]}) as forward:
        y, apart = x * x * w, ops.Floor(x)
    later = x * 2
    found = forward.jvp({"y": y, "own": (x, w), "none": [apart, later]})
    np.testing.assert_allclose(found["y"], 2 * X * U * V + X * X * [1, 0, 0], 1e-5)
    np.testing.assert_allclose(found["own"], [V, [1, 0, 0]])
    assert found["none"] == [None, None]
    assert forward.jvp(apart, unconnected_gradients="zero").numpy().tolist() == [0, 0, 0]


def forward_over_back(x):
    with ForwardAccumulator(x, V) as forward:
        with GradientTape() as tape:
            tape.watch(x)
            y = x**3
        slope = tape.gradient(y, x)
    return forward.jvp(slope)


def back_over_forward(x):
    with GradientTape() as tape:
        tape.watch(x)
        with ForwardAccumulator(x, V) as forward:
            y = x**3
    return tape.gradient(forward.jvp(y), x)


def tape_inside(x):
    with ForwardAccumulator(x, V) as forward, GradientTape() as tape:
        tape.watch(x)
        y = x**3
    return tape.gradient(forward.jvp(y), x)


def forward_over_forward(x):
    with ForwardAccumulator(x, np.ones(3)) as outer, ForwardAccumulator(x, V) as inner:
        y = x**3
    assert inner.jvp(outer.jvp(y)) is None
    return outer.jvp(inner.jvp(y))


@pytest.mark.parametrize(
    "product", [forward_over_back, back_over_forward, tape_inside, forward_over_forward]
)
def test_hessian_vector_products(product):
    np.testing.assert_allclose(product(Tensor(X)), 6 * X * V, 1e-5)
    np.testing.assert_allclose(runtime.function(product, x=TensorSpec([None]))(X), 6 * X * V, 1e-5)


def test_it_holds_on_to_nothing():
    x = Tensor(X)
    with ForwardAccumulator(x, V) as forward:
        y = ops.Sin(x)
        values = weakref.ref(y), weakref.ref(forward.jvp(y))
        y = ops.Sin(y)
    gc.collect()
    assert [value() for value in values] == [None, None]


def test_a_missing_rule_matters_only_where_it_is_needed():
    x = Tensor(X)
    with ForwardAccumulator(x, V) as forward:
        spectrum, doubled = ops.ComplexAbs(ops.RFFT(x, [3])) + 1, x * 2
    np.testing.assert_allclose(forward.jvp(doubled), 2 * V)
    with pytest.raises(fsio.UnimplementedError, match="RFFT"):
        forward.jvp(spectrum)


def test_a_rule_that_works_in_numpy_is_refused(monkeypatch):
    monkeypatch.setitem(runtime.eager.rules.RULES, "Sin", lambda op, g: g.numpy() * np.cos(X))
    x = Tensor(X)
    with ForwardAccumulator(x, V) as forward:
        y = ops.Sin(x)
    with pytest.raises(fsio.UnimplementedError, match="written with ops"):
        forward.jvp(y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x: (x, [1.0]), "as its primal is"),
        (lambda x: ([x, x], [V, V]), "twice"),
        (lambda x: ([x], [V, V]), "one tangent for each"),
        (lambda x: ({"a": x}, {"b": V}), "keys"),
        (lambda x: (X, V), "Tensor or a Variable"),
        (lambda x: (Tensor(1), 1), "floats"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(fsio.InvalidArgumentError, match=message):
        ForwardAccumulator(*arguments(Tensor(X)))
