import itertools

import numpy as np
import pytest

import fsio
from fsio import checkpoint, runtime, store
from fsio.runtime import GradientTape, Tensor, TensorSpec, Variable, ops
from tests.support.gradient_cases import CASES
from tests.support.op_cases import floats

ROWS = TensorSpec((None, 3), "float32")


def linear(w):
    return runtime.function(lambda x: {"y": x @ w}, x=ROWS)


def run(uri, x):
    return runtime.load(uri).signatures["serving_default"](x=x)["y"]


def test_a_function_is_traced_once_and_shares_its_variables():
    w, calls = Variable(floats(3, 2)), []

    @runtime.function(x=ROWS)
    def model(x, scale=2):
        calls.append(x.shape)
        return {"pair": (x @ w * scale, None), "rows": ops.Shape(x)[0]}

    for rows in 1, 5, 0:
        w.assign(w + 1)
        outputs = model(floats(rows, 3))
        np.testing.assert_allclose(outputs["pair"][0], floats(rows, 3) @ w.numpy() * 2, rtol=1e-5)
        assert (outputs["pair"][1], outputs["rows"]) == (None, rows)
    assert calls == [(None, 3)]
    assert [variable is w for variable in model.variables] == [True]
    with pytest.raises(fsio.InvalidArgumentError, match=r"\[\?, 3\]"):
        model(x=floats(2, 4))


@pytest.mark.parametrize(
    ("shape", "function", "expected"),
    [
        ((None, 6), lambda x: ops.Reshape(x, [-1, 2, 3]), (None, 2, 3)),
        ((None,), lambda x: ops.Reshape(x, [-1, 7]), (None, 7)),
        ((None, 3), lambda x: ops.Sum(x, 0), (3,)),
        ((None, 3), lambda x: x[:2], (None, 3)),
        ((None, 3), lambda x: x[20], (3,)),
        ((None, 1, 3), lambda x: ops.Squeeze(x), (None, 3)),
        ((4,), lambda x: x[x > 0], (None,)),
        ((4,), lambda x: x[: ops.Sum(ops.Cast(x > 0, DstT="int32"), 0)], (None,)),
        ((), lambda x: ops.Range(0, ops.Cast(x, DstT="int32"), 1), (None,)),
        ((None, 3), lambda x: ops.Fill(ops.Shape(x), 1.0), (None, 3)),
        ((None, 3), lambda x: x[-1], (3,)),
        ((None,), lambda x: x[100:], (None,)),
        ((None,), lambda x: x[::100] + 1, (None,)),
        (
            (None, None, None, 3),
            lambda x: ops.MaxPool(x, ksize=[1, 2, 2, 1], strides=[1, 64, 64, 1], padding="SAME"),
            (None, None, None, 3),
        ),
        (
            (None, None, None, 2),
            lambda x: ops.MaxPool(x, ksize=[1, 9, 9, 1], strides=[1, 4, 4, 1], padding="VALID"),
            (None, None, None, 2),
        ),
    ],
)
def test_known_and_unknown_sizes(shape, function, expected):
    assert runtime.function(function, x=TensorSpec(shape)).outputs["output_0"].shape == expected


def test_effects_happen_in_order_on_each_call_and_not_while_tracing():
    total = Variable(0.0)

    def add(x):
        before = total.read_value()
        total.assign_add(x)
        return before, total * 1, ops.RandomUniform([], dtype="float32")

    traced = runtime.function(add, x=TensorSpec([]))
    assert total == 0
    first, second = traced(2), traced(3)
    assert (first[:2], second[:2]) == ((0, 2), (2, 5))
    assert first[2] != second[2]


def test_a_tape_follows_tensors_that_are_fed_in_a_list():
    square = runtime.function(lambda x: x * x, x=TensorSpec((2,), "float32"))
    a = Variable(3.0)
    with GradientTape() as tape:
        y = square(x=[a, a * 2])
    assert float(tape.gradient(y, a)) == 2 * 3 + 8 * 3


def test_a_tape_sees_through_a_traced_function():
    w, x = Variable(floats(3, 2)), floats(4, 3)
    traced = linear(w)
    with GradientTape() as tape:
        y = traced(x)["y"]
    np.testing.assert_allclose(tape.gradient(y, w), x.T @ np.ones((4, 2)), rtol=1e-5)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_traced_gradient_does_not_depend_on_knowing_the_first_size(case):
    flat = (x for value in case.inputs for x in (value if isinstance(value, list) else [value]))
    first = next(x for x in flat if getattr(x, "dtype", None) == np.float32)

    def gradient(x):
        def given(value):
            return x if value is first else value

        with GradientTape() as tape:
            tape.watch(x)
            filled = [[*map(given, v)] if isinstance(v, list) else given(v) for v in case.inputs]
            outputs = getattr(ops, case.name)(*filled, **case.attributes)
        return tape.gradient(outputs, x, unconnected_gradients="zero")

    x = first
    is_fixed = not x.ndim or not len(x) or case.name.startswith("BlockLSTM")
    spec = TensorSpec(x.shape if is_fixed else (None, *x.shape[1:]))
    np.testing.assert_allclose(
        runtime.function(gradient, x=spec)(x), gradient(Tensor(x)), 1e-4, 1e-5
    )


def test_a_new_head_on_a_restored_model(tmp_path):
    runtime.export(tmp_path / "base", linear(Variable(floats(3, 2))))
    base, head = runtime.load(tmp_path / "base"), Variable(floats(2, 1))

    def model(x):
        return {"y": base.signatures["serving_default"](x=x)["y"] @ head}

    runtime.export(tmp_path / "whole", runtime.function(model, x=ROWS))
    x = floats(5, 3)
    np.testing.assert_allclose(run(tmp_path / "whole", x), x @ floats(3, 2) @ floats(2, 1), 1e-5)
    assert len(runtime.load(tmp_path / "whole").variables) == 2


@pytest.mark.parametrize(
    ("function", "specs", "message"),
    [
        (lambda x: x if ops.Sum(x, [0, 1]) > 0 else -x, {"x": ROWS}, "no value"),
        (lambda x: np.exp(x), {"x": ROWS}, "no value"),
        (lambda x: x @ floats(4, 2), {"x": ROWS}, "MatMul"),
        (lambda x, y: x, {"x": ROWS}, "'y'"),
        (lambda x: x, {"x": (None, 3)}, "TensorSpec"),
        (lambda x: ops.Reshape(x, [x.shape[0], -1]), {"x": ROWS}, "ops.Shape"),
        (lambda x: None, {"x": ROWS}, "must return"),
    ],
)
def test_refusals(function, specs, message):
    with pytest.raises(fsio.Error, match=message):
        runtime.function(function, **specs)
    assert (Tensor(1) + 1).numpy() == 2


def test_signatures_share_variables_under_distinct_names(tmp_path):
    uri = f"memory://{tmp_path}/model"
    a, b = Variable(1.0, name="a b"), Variable(2.0, False, name="a b")
    signatures = {
        "add": runtime.function(lambda: a.assign_add(b)),
        "get": runtime.function(lambda: a),
    }
    runtime.export(uri, signatures)
    model = runtime.load(uri)
    model.signatures["add"]()
    assert model.signatures["get"]() == {"output_0": 3}
    assert {key: v.trainable for key, v in model.variables.items()} == {"a_b": False, "a_b_1": True}
    assert a == 1


def test_a_models_variables_are_live_and_can_be_restored_into(tmp_path):
    runtime.export(tmp_path / "model", linear(Variable(floats(3, 2), name="w")))
    model, x = runtime.load(tmp_path / "model"), floats(1, 3)
    checkpoint.save(tmp_path / "before", model.variables)
    model.variables["w"].assign(np.zeros((3, 2)))
    assert not model.signatures["serving_default"](x=x)["y"].any()
    checkpoint.load(tmp_path / "before", into=model.variables)
    y = model.signatures["serving_default"](x=Tensor(x))["y"]
    np.testing.assert_allclose(y.numpy(), x @ floats(3, 2), rtol=1e-5)


def test_a_model_is_exported_tuned_and_saved_again_in_any_store(any_uri):
    first, second, x = f"{any_uri}/first", f"{any_uri}/second", floats(4, 3)
    runtime.export(first, {"serving_default": linear(Variable(floats(3, 2), name="w"))})
    model = runtime.load(first)
    model.variables["w"].assign(np.ones((3, 2)))
    model.save(second)
    np.testing.assert_allclose(run(first, x), x @ floats(3, 2), rtol=1e-5)
    model.save(first, overwrite=True)
    for uri in first, second:
        np.testing.assert_allclose(run(uri, x), x @ np.ones((3, 2)), rtol=1e-5)


def test_a_model_is_replaced_only_on_request_and_only_where_that_is_safe(tmp_path):
    runtime.export(tmp_path / "a", linear(Variable(floats(3, 2))))
    runtime.export(tmp_path / "b", linear(Variable(floats(3, 5))))
    model = runtime.load(tmp_path / "a")
    with pytest.raises(fsio.AlreadyExistsError, match="overwrite"):
        model.save(tmp_path / "a")
    with pytest.raises(fsio.FailedPreconditionError, match="another model"):
        model.save(tmp_path / "b", overwrite=True)
    runtime.export(tmp_path / "a", linear(Variable(floats(3, 7))), overwrite=True)
    with pytest.raises(fsio.FailedPreconditionError, match="changed"):
        model.save(tmp_path / "c")


def test_saving_again_follows_no_link_out_of_the_model(tmp_path):
    runtime.export(tmp_path / "model", linear(Variable(floats(3, 2))))
    (tmp_path / "private").write_text("mine")
    (tmp_path / "model" / "assets").mkdir()
    (tmp_path / "model" / "assets" / "words").symlink_to(tmp_path / "private")
    with pytest.raises(fsio.PermissionDeniedError):
        runtime.load(tmp_path / "model").save(tmp_path / "copy")


@pytest.mark.parametrize("columns", [2, 4], ids=["same graph", "another graph"])
def test_an_interrupted_overwrite_leaves_the_old_model_or_the_new(columns, tmp_path, monkeypatch):
    old, new, x = floats(3, 2), floats(3, columns, seed=1), floats(1, 3)
    put = store.put
    for allowed in itertools.count():
        folder, calls = tmp_path / str(allowed), itertools.count()
        runtime.export(folder, linear(Variable(old)))

        def failing(*arguments, calls=calls, allowed=allowed):
            if next(calls) >= allowed:
                raise KeyboardInterrupt
            put(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(store, "put", failing)
            try:
                runtime.export(folder, linear(Variable(new)), overwrite=True)
                break
            except KeyboardInterrupt:
                pass
        y = run(folder, x)
        assert any(y.shape[1] == w.shape[1] and np.allclose(y, x @ w) for w in (old, new))
    assert allowed
    np.testing.assert_allclose(run(folder, x), x @ new, rtol=1e-5)
    assert list(checkpoint.load(folder)) == ["Variable"]
