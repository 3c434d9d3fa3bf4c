import threading
import weakref

import numpy as np
import pytest

import fsio
from fsio import runtime
from fsio.runtime import GradientTape, Tensor, Variable, ops
from fsio.runtime.core import registry
from fsio.runtime.core.values import Stored, VariableCell
from fsio.runtime.eager.rules import RULES
from tests.support import corpus


@pytest.fixture
def cube():
    """A custom op, registered for one test."""
    runtime.register_op("Cube", lambda x: x**3)
    yield ops.Cube
    del registry.OPS["Cube"], ops.Cube
    RULES.pop("Cube", None)


def test_sources_keep_their_structure_and_unconnected_ones_get_none():
    w, frozen, count, x, unwatched = (
        Variable(2.0),
        Variable(5.0, False),
        Variable(3),
        Tensor(3.0),
        Tensor(7.0),
    )
    with GradientTape() as tape:
        tape.watch(x)
        middle = w * x
        y = middle * middle + frozen * unwatched * ops.Cast(count, DstT="float32")
    assert [v is w for v in tape.watched_variables()] == [True]
    found = tape.gradient(y, {"a": [w, x], "b": (middle, frozen, count, unwatched, Variable(1.0))})
    assert found == {"a": [36, 24], "b": (12, None, None, None, None)}


def test_only_floats_carry_a_gradient(caplog):
    x, n = Tensor(2.5), Tensor(2)
    with GradientTape(persistent=True) as tape:
        tape.watch([x, n])
        rounded, square = ops.Cast(ops.Cast(x, DstT="int32"), DstT="float32"), n * n
    assert (tape.gradient(rounded, x), tape.gradient(square, n)) == (None, None)
    assert tape.gradient(rounded, x, unconnected_gradients="zero") == 0
    assert "only floats" in caplog.text


def test_output_gradients_weigh_the_targets():
    x = Variable([1.0, 2.0])
    with GradientTape(persistent=True) as tape:
        targets = {"a": x * x, "b": 3 * x}
    weights = {"b": [1, 0], "a": [0, 10]}
    np.testing.assert_array_equal(tape.gradient(targets, x, weights), [3, 40])
    np.testing.assert_array_equal(tape.gradient([*targets.values()], x, [None, [0, 1]]), [2, 7])
    with pytest.raises(fsio.InvalidArgumentError, match=r"float32\[2\]"):
        tape.gradient(targets["a"], x, [1, 2, 3])


def test_a_partitioned_variable_can_be_a_target():
    parts = {VariableCell("", np.ones(2, np.float32)): (slice(i, i + 2),) for i in (0, 2)}
    w = Variable.of("w", Stored((4,), parts))
    with GradientTape() as tape:
        y = 2 * w
    np.testing.assert_array_equal(tape.gradient([y, w], w, [None, [1, 2, 3, 4]]), [3, 4, 5, 6])


def test_a_target_that_numpy_computed_is_refused():
    x = Variable([1.0, 2.0])
    with GradientTape() as tape:
        y = np.sum(x * x)
    with pytest.raises(fsio.InvalidArgumentError, match="numpy"):
        tape.gradient(y, x)


def test_a_tape_serves_once_unless_it_is_persistent():
    x = Variable(1.0)
    with GradientTape() as tape:
        y = x * x
    tape.gradient(y, x)
    with pytest.raises(fsio.FailedPreconditionError, match="persistent"):
        tape.gradient(y, x)
    tape.reset()
    with tape:
        y = 3 * x
    assert tape.gradient(y, x) == 3


@pytest.mark.parametrize(
    "convert",
    [Tensor, lambda x: Tensor([x]), lambda x: Tensor(Tensor(x, "float64", [1, 1]), "float32")],
)
def test_making_a_tensor_of_a_tensor_keeps_the_gradient(convert):
    x = Variable(3.0)
    with GradientTape() as tape:
        y = convert(x * 2) * x
    assert tape.gradient(y, x) == 12


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_an_input_that_a_signature_converts_keeps_its_gradient(dtype):
    square, x = (
        runtime.function(lambda x: x * x, x=runtime.TensorSpec([])),
        Variable(3, dtype=dtype),
    )
    with GradientTape() as tape:
        y = square(x)
    assert float(tape.gradient(y, x)) == 6


def test_a_model_that_has_served_gives_the_gradient_for_the_values_that_it_read(tmp_path):
    saved = Variable([1.0, 2.0], name="w")

    def f(x):
        return {"y": ops.StopGradient(x * saved) * x + x * saved}

    runtime.export(tmp_path, runtime.function(f, x=runtime.TensorSpec([2])))
    model, x = runtime.load(tmp_path), Tensor([1.0, 2.0])
    serve, w = model.signatures["serving_default"], model.variables["w"]
    serve(x=np.ones(2))
    w.assign([3, 4])
    with GradientTape() as tape:
        tape.watch(x)
        y = serve(x=x)["y"]
    w.assign([0, 0])
    np.testing.assert_array_equal(tape.gradient(y, [x, w]), [[6, 12], [1, 2]])


def test_nested_tapes_give_higher_orders():
    x = Variable(np.float64(0.5))

    def derivative(order):
        with GradientTape() as tape:
            y = derivative(order - 1) if order > 1 else ops.Tanh(x)
        return tape.gradient(y, x)

    t = np.tanh(0.5)
    assert float(derivative(3)) == pytest.approx((1 - t * t) * (6 * t * t - 2))


def test_the_gradient_is_for_the_value_that_was_read():
    x = Variable(3.0)
    with GradientTape() as tape:
        y = x * x
        x.assign(100)
    assert tape.gradient(y, x) == 6


def test_what_is_paused_stopped_or_on_another_thread_is_not_recorded():
    x, results = Variable(3.0), []
    with GradientTape() as tape:
        with tape.stop_recording():
            results.append(x * x)
        thread = threading.Thread(target=lambda: results.append(x * x))
        thread.start()
        thread.join()
        y = x + ops.StopGradient(x * x) + sum(results)
    assert tape.gradient(y, x) == 1


def test_variables_can_be_left_unwatched():
    a, b = Variable(2.0), Variable(3.0, trainable=False)
    with GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(b)
        y = a * b
    assert tape.gradient(y, [a, b]) == [None, 2]


def test_memory_is_released_while_unwinding(cube):
    x, alive = Variable(np.ones(4)), []

    @runtime.register_gradient("Cube")
    def rule(op, g):
        alive.append(later() is not None)
        return g

    with GradientTape() as tape:
        y = ops.Sin(cube(x))
        later = weakref.ref(y.value)
        y = ops.Cos(y)
    assert later() is not None
    tape.gradient(y, x)
    assert alive == [False]


def test_a_long_chain_needs_no_recursion():
    y = x = Variable(1.0)
    with GradientTape() as tape:
        for _ in range(5000):
            y = y + 1
    assert tape.gradient(y, x) == 1


def test_a_missing_rule_is_an_error_only_where_it_matters(cube):
    x, other = Variable(2.0), Variable(1.0)
    with GradientTape(persistent=True) as tape:
        y = cube(x) * other
    assert tape.gradient(y, other) == 8
    with pytest.raises(fsio.UnimplementedError, match="Cube"):
        tape.gradient(y, x)
    runtime.register_gradient("Cube", lambda op, g: np.ones(3))
    with pytest.raises(fsio.InvalidArgumentError, match=r"Cube gave float32\[3\]"):
        tape.gradient(y, x)
    runtime.register_gradient("Cube", lambda op, g: 3 * g * op.inputs[0] ** 2)
    assert tape.gradient(y, x) == 12


def test_a_path_through_complex_numbers_is_not_taken_for_none():
    x = Variable([1.0, 2.0])
    with GradientTape() as tape:
        y = ops.ComplexAbs(ops.RFFT(x, [2]))
    with pytest.raises(fsio.UnimplementedError, match="ComplexAbs"):
        tape.gradient(y, x)


def is_trainable(expected):
    return expected["kind"] == "saved-model" and {"MatMul", "Conv2D"} & {*expected["ops"]}


@pytest.mark.parametrize(("folder", "expected"), corpus.entries(is_trainable))
def test_a_small_step_changes_a_corpus_model_as_its_gradient_predicts(folder, expected):
    model, stored, run = runtime.load(folder), np.load(folder / "io.npz"), expected["runs"][0]
    inputs = {name: stored[key] for name, key in run["inputs"].items()}
    name = max(run["outputs"], key=lambda name: stored[run["outputs"][name]].dtype.kind == "f")
    signature = model.signatures[run["signature"]]
    with GradientTape() as tape:
        y = signature(inputs)[name]
    np.testing.assert_allclose(y, stored[run["outputs"][name]], 1e-3, 1e-4)
    weights = np.random.default_rng(0).standard_normal(y.shape)
    variables = tape.watched_variables()
    pairs = zip(variables, tape.gradient(y, variables, weights), strict=True)
    pairs = [(variable, gradient) for variable, gradient in pairs if gradient is not None]
    slope = np.sqrt(sum(np.square(gradient).sum() for _, gradient in pairs))

    def moved(distance):
        for variable, gradient in pairs:
            variable.assign_add(gradient * (distance / slope))
        return (signature(inputs)[name] * weights).sum()

    assert (moved(1e-3) - moved(-2e-3)) / 2e-3 == pytest.approx(slope, rel=0.05)
