"""What cannot be run is named, and a hostile config ends quickly in one of our errors."""

import base64
import copy
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsio import errors, runtime
from fsio.checkpoint import Policy
from tests.support.keras_files import first, layer, normal, write

DENSE = first("Dense", "dense", [3], normal(3, 2), normal(2), units=2)


def functional(layers, output):
    entry = first("InputLayer", "x", [3]) | {"name": "x", "inbound_nodes": []}
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [output]}
    return {"class_name": "Model", "config": {"name": "m", "layers": [entry, *layers], **ends}}


def called(described, *sources):
    nodes = [[source] for source in sources]
    return described | {"name": described["config"]["name"], "inbound_nodes": nodes}


@pytest.mark.parametrize(
    ("added", "named"),
    [
        (layer("Capsule", "odd"), "Capsule 'odd'"),
        (layer("Attention", "odd"), "custom layer"),
        (layer("Dense", "odd", units=2, sparsity=0.5), "'odd' with sparsity=0.5"),
        (layer("Dense", "odd", units=2, activation="wobble"), "activation='wobble'"),
        (layer("Dense", "odd", units=2, dtype="int8_from_float32"), "int8_from_float32"),
        (layer("Conv1D", "odd", filters=1, kernel_size=1, padding="wrap"), "padding='wrap'"),
        (layer("TFOpLambda", "odd", function="io.read_file"), "io.read_file"),
        (layer("TensorFlowOpLayer", "odd", node_def={"op": "ReadFile"}), "ReadFile"),
        (layer("StringLookup", "odd", vocabulary="words.txt"), "not in the file"),
    ],
)
def test_what_is_not_known_is_named(tmp_path, added, named):
    path = write(tmp_path / "m.h5", [DENSE, added])
    with pytest.raises(errors.UnimplementedError, match=named) as caught:
        runtime.load(path)
    assert "m.h5" in str(caught.value)
    summary = runtime.summarize(path)
    assert named in summary.unsupported[0]
    assert summary.signatures["serving_default"].inputs["dense_input"].shape == (-1, 3)


def test_a_lambda_is_not_unpickled_and_can_be_supplied(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    code = base64.b64encode(pickle.dumps(Trap())).decode()
    path = write(tmp_path / "m.h5", [DENSE, layer("Lambda", "twice", function=[code, None, None])])
    with pytest.raises(errors.UnimplementedError, match=r"Lambda 'twice'.*custom_objects"):
        runtime.load(path)
    x = normal(4, 3)
    model = runtime.load(path, custom_objects={"twice": lambda y: np.tanh(y[:, ::-1]) * 2})
    np.testing.assert_allclose(model(x), np.tanh(x @ normal(3, 2) + normal(2))[:, ::-1] * 2, 1e-5)
    with pytest.raises(errors.InvalidArgumentError, match="function for Lambda 'twice'"):
        runtime.load(path, custom_objects={"twice": lambda y: y if y > 0 else -y})
    assert not (tmp_path / "sprung").exists()


def test_layers_that_only_a_loss_needs_do_no_harm(tmp_path):
    critic = layer("Critic", "critic", normal(3))
    layers = [called(each, ["x", 0, 0]) for each in (layer("ReLU", "r"), critic | {"weights": 0})]
    layers += [called(layer("AddLoss", "loss"), ["critic", 0, 0])]
    model = runtime.load(write(tmp_path / "m.h5", [critic], config=functional(layers, ["r", 0, 0])))
    assert model([[-1, 0, 2]]).tolist() == [[0, 0, 2]]


def test_a_column_may_lack_its_last_axis_and_nothing_else_may(tmp_path):
    model = runtime.load(write(tmp_path / "m.h5", [first("ReLU", "r", [1])]))
    assert model([-1, 2]).tolist() == [[0], [2]]
    with pytest.raises(errors.InvalidArgumentError, match="shape"):
        model([[1, 2]])


def test_dropout_that_stays_on_is_refused(tmp_path):
    dropout = called(layer("Dropout", "d", rate=0.5), ["x", 0, 0, {"training": True}])
    with pytest.raises(errors.UnimplementedError, match="'d' with training=True"):
        runtime.load(write(tmp_path / "m.h5", [], config=functional([dropout], ["d", 0, 0])))


def test_weights_must_be_there_and_fit(tmp_path):
    config = tmp_path / "m.json"
    config.write_text(json.dumps({"class_name": "Sequential", "config": [DENSE | {"weights": 0}]}))
    with pytest.raises(errors.NotFoundError, match="checkpoint"):
        runtime.load(config)
    for weights, problem in ([normal(3, 2)], "needs 2 weights"), ([normal(3, 3)] * 2, "shape"):
        other = write(tmp_path / "w.h5", [layer("Dense", "other", *weights)])
        with pytest.raises(errors.InvalidArgumentError, match=problem):
            runtime.load(config, checkpoint=other)


def test_a_saved_model_holds_the_present_values_and_nothing_from_beside_the_file(tmp_path):
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets" / "private.txt").write_text("not the model's")
    path, x = write(tmp_path / "m.h5", [DENSE]), normal(4, 3)
    model = runtime.load(path)
    model.variables["dense/bias"].assign([5, 6])
    model.save(tmp_path / "saved")
    assert not (tmp_path / "saved" / "assets").exists()
    served = runtime.load(tmp_path / "saved").signatures["serving_default"](dense_input=x)
    again = runtime.load(path, checkpoint=tmp_path / "saved" / "variables" / "variables")
    for y in served["output_0"], again(x):
        np.testing.assert_allclose(y, x @ normal(3, 2) + [5, 6], 1e-5)


def doubling(depth):
    model = functional([called(layer("ReLU", "m"), ["x", 0, 0])], ["m", 0, 0])
    for _ in range(depth):
        model = functional([called(model, ["x", 0, 0], ["m", 1, 0])], ["m", 2, 0])
    return model


def sequential(*layers):
    return {"class_name": "Sequential", "config": list(layers)}


def split_into(count):
    split = layer("TFOpLambda", "s", function="split")
    return functional([called(split, ["x", 0, 0, {"num_or_size_splits": count}])], ["s", 0, 0])


STATEFUL = layer("LSTM", "l", units=2**20, stateful=True, batch_input_shape=[2**20, 1, 1])


@pytest.mark.parametrize(
    ("config", "error", "words"),
    [
        (doubling(40), errors.ResourceExhaustedError, "max_graph_nodes"),
        (doubling(70), errors.ResourceExhaustedError, "max_call_depth"),
        (split_into(2**30), errors.ResourceExhaustedError, "max_graph_nodes"),
        (sequential(STATEFUL), errors.ResourceExhaustedError, "max_tensor_bytes"),
        (sequential(first("Reshape", "r", [1], target_shape=[1] * 99)), errors.Error, "max_rank"),
        (
            functional([called(layer("ReLU", "r"), ["r", 0, 0])], ["r", 0, 0]),
            errors.DataLossError,
            "cycle",
        ),
    ],
)
def test_hostile_configs(tmp_path, config, error, words):
    with pytest.raises(error, match=words):
        runtime.load(write(tmp_path / "m.h5", [], config=config))


SOUND = sequential(
    first("Conv1D", "c", [8, 2], filters=2, kernel_size=[2], strides=[1], dilation_rate=[1]),
    layer("Bidirectional", "b", layer=layer("GRU", "g", units=2, return_sequences=True)),
    layer("UpSampling1D", "u", size=2),
    layer("ZeroPadding1D", "z", padding=[1, 1]),
    layer("LayerNormalization", "n", axis=[2], epsilon=0.1),
    layer("Reshape", "r", target_shape=[-1, 2]),
)
ODD = [None, -1, 0, 2**31 - 1, 10**30, 1.5, "x", True, [], {}, [2**30] * 3, [[1]], {"config": 1}]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.data())
def test_any_one_odd_value_gives_a_summary_or_one_of_our_errors(tmp_path_factory, data):
    holder = config = copy.deepcopy(SOUND)
    for _ in range(data.draw(st.integers(1, 6))):
        if isinstance(holder, dict | list) and holder:
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            parent, key = holder, data.draw(st.sampled_from(keys))
            holder = parent[key]
    parent[key] = data.draw(st.sampled_from(ODD))
    path = tmp_path_factory.getbasetemp() / "odd.json"
    path.write_text(json.dumps(config))
    try:
        assert runtime.summarize(path, policy=Policy(max_run_seconds=1)).kind == "keras"
    except errors.Error as error:
        assert error.uri == str(path)
