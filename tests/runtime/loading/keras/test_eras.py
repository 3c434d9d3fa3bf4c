"""What only a Keras that can no longer be installed wrote, against formulas in numpy."""

import json
import zipfile

import h5py
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from fsio import checkpoint, runtime
from tests.support.keras_files import first, layer, normal, write


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def hard_sigmoid(x):
    return np.clip(0.2 * x + 0.5, 0, 1)


@pytest.mark.parametrize("backend", ["theano", "tensorflow"])
def test_keras_1_kernels_come_filters_first_and_theano_flips_them(tmp_path, backend):
    kernel, bias, x = normal(4, 3, 2, 3), normal(4), normal(2, 3, 5, 6)
    settings = {"nb_filter": 4, "nb_row": 2, "nb_col": 3, "border_mode": "same", "init": "uniform"}
    conv = first("Convolution2D", "c", x.shape[1:], kernel, bias, dim_ordering="th", **settings)
    model = runtime.load(write(tmp_path / "m.h5", [conv, layer("Flatten", "f")], "1.2.2", backend))
    rows = (1, 0) if backend == "theano" else (0, 1)
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), rows, (1, 1)]), (2, 3), (2, 3))
    kernel = kernel[..., ::-1, ::-1] if backend == "theano" else kernel
    expected = np.einsum("bchwij,fcij->bfhw", windows, kernel) + bias[:, None, None]
    close(model(x), expected.reshape(2, -1))
    checkpoint.save(tuned := tmp_path / "tuned.safetensors", model.variables)
    close(runtime.load(tmp_path / "m.h5", checkpoint=tuned)(x), expected.reshape(2, -1))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 0, 1)], ids=["1.2", "1.0"])
def test_keras_1_sequences(tmp_path, order):
    kernel, x = normal(2, 1, 3, 4), normal(2, 6, 3)
    settings = {"nb_filter": 4, "filter_length": 2, "bias": False, "subsample_length": 1}
    conv = first("Convolution1D", "c", (6, 3), kernel.transpose(order), **settings)
    pool = layer("MaxPooling1D", "p", pool_length=5, stride=5, border_mode="valid")
    model = runtime.load(write(tmp_path / "m.h5", [conv, pool], "1.1.0"))
    convolved = np.einsum("btck,kcf->btf", sliding_window_view(x, 2, 1), kernel[:, 0])
    close(model(x), convolved.max(1, keepdims=True))


def test_keras_1_pads_in_the_format_of_its_other_layers(tmp_path):
    pad = first("ZeroPadding2D", "z", (3, 2, 2), padding=[1, 1])
    pool = layer("MaxPooling2D", "p", pool_size=[4, 4], dim_ordering="th")
    x = normal(2, 3, 2, 2)
    y = runtime.load(write(tmp_path / "m.h5", [pad, pool], "1.1.0"))(x)
    close(y, np.maximum(x, 0).max((2, 3), keepdims=True))


def test_keras_1_stores_each_gate_apart(tmp_path):
    gates = {
        gate: (normal(3, 2) + n / 4, normal(2, 2) - n / 4, normal(2) * n)
        for n, gate in enumerate("icfo")
    }
    stored = [weight for weights in gates.values() for weight in weights]
    settings = {"output_dim": 2, "inner_activation": "hard_sigmoid", "consume_less": "cpu"}
    lstm = first("LSTM", "l", (4, 3), *stored, activation="tanh", dropout_W=0.1, **settings)
    x, h, c = normal(5, 4, 3), np.zeros((5, 2)), 0
    for step in x.swapaxes(0, 1):
        z = {gate: step @ w + h @ u + b for gate, (w, u, b) in gates.items()}
        c = hard_sigmoid(z["f"]) * c + hard_sigmoid(z["i"]) * np.tanh(z["c"])
        h = hard_sigmoid(z["o"]) * np.tanh(c)
    close(runtime.load(write(tmp_path / "m.h5", [lstm], "1.2.2"))(x), h)


def test_a_sequential_that_merges_others(tmp_path):
    left = first("Dense", "l", [3], normal(3, 2), output_dim=2, bias=False)
    right = first("Activation", "r", [2], activation="relu")
    branches = [{"class_name": "Sequential", "config": [b | {"weights": 0}]} for b in (left, right)]
    merge = layer("Merge", "m", layers=branches, mode="mul", mode_type="raw", output_shape=None)
    config = {"class_name": "Sequential", "config": [merge]}
    model = runtime.load(write(tmp_path / "m.h5", [left], "1.2.2", config=config))
    x, y = normal(4, 3), normal(4, 2)
    close(model(x, y), x @ normal(3, 2) * np.maximum(y, 0))


def test_merged_branches_may_share_layers_and_hold_models(tmp_path):
    def sequential(*items):
        return {"class_name": "Sequential", "config": [i | {"weights": 0} for i in items]}

    shared = first("Dense", "d", [3], normal(3, 3), output_dim=3, bias=False)
    relu = first("Activation", "r", [3], activation="relu")
    x = first("InputLayer", "x", [3]) | {"name": "x", "inbound_nodes": []}
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [["x", 0, 0]]}
    functional = {"class_name": "Model", "config": {"name": "f", "layers": [x], **ends}}
    branches = [sequential(shared), sequential(sequential(relu), shared), functional]
    config = sequential(layer("Merge", "m", layers=branches, mode="concat"))
    model = runtime.load(write(tmp_path / "m.h5", [shared], "1.2.2", config=config))
    a, b, c = normal(3, 4, 3)
    close(model(a, b, c), np.hstack([a @ normal(3, 3), np.maximum(b, 0) @ normal(3, 3), c]))


@pytest.mark.parametrize("version", ["1.2.2", "2.0.8"])
def test_highway_and_maxout(tmp_path, version):
    x, (w, carry), (b, carry_b) = normal(5, 3), normal(2, 3, 3), normal(2, 3)
    old = {"init": "uniform", "bias": True}
    highway = first("Highway", "h", [3], w, carry, b, carry_b, activation="tanh", **old)
    pieces = normal(4, 3, 2), normal(4, 2)
    maxout = layer("MaxoutDense", "m", *pieces, output_dim=2, nb_feature=4, **old)
    gate = 1 / (1 + np.exp(-x @ carry - carry_b))
    mixed = gate * np.tanh(x @ w + b) + (1 - gate) * x
    model = runtime.load(write(tmp_path / "m.h5", [highway, maxout], version))
    close(model(x), (np.dot(mixed, pieces[0]) + pieces[1]).max(1))


def test_keras_1_deconvolution(tmp_path):
    kernel, x = normal(4, 3, 2, 2), normal(1, 3, 2, 2)
    settings = {"nb_filter": 4, "nb_row": 2, "nb_col": 2, "subsample": [2, 2], "bias": False}
    settings |= {"output_shape": [None, 4, 4, 4], "dim_ordering": "th"}
    up = first("Deconvolution2D", "d", x.shape[1:], kernel, **settings)
    expected = np.einsum("bchw,fcij->bfhiwj", x, kernel).reshape(1, 4, 4, 4)
    close(runtime.load(write(tmp_path / "m.h5", [up], "1.2.2"))(x), expected)


def test_layers_and_settings_that_only_keras_1_has(tmp_path):
    def answer(kind, *weights, **settings):
        only = first(kind, "only", (4, 3), *weights, **settings)
        return runtime.load(write(tmp_path / f"{kind}.h5", [only], "1.2.2"))(x)

    x, (a, b, c, d), statistics = normal(5, 4, 3), normal(4, 4, 3), normal(4, 3)
    close(answer("ParametricSoftplus", a, b, alpha_init=0.2), a * np.log1p(np.exp(b * x)))
    end = a + abs(c)
    pieces = np.select([x < a, x > end], [a + b * (x - a), end + d * (x - end)], x)
    close(answer("SReLU", a, b, c, d, t_left_init="zero"), pieces)
    close(answer("ZeroPadding1D", padding={"right_pad": 2}), np.pad(x, [(0, 0), (0, 2), (0, 0)]))
    for mode, axes, added in (1, 2, 0.1), (2, (0, 1), 0):
        deviation = np.sqrt(x.var(axes, keepdims=True) + 0.1) + added
        expected = statistics[0] * (x - x.mean(axes, keepdims=True)) / deviation + statistics[1]
        close(answer("BatchNormalization", *statistics, mode=mode, epsilon=0.1), expected)


@pytest.mark.parametrize(("version", "repeats"), [("2.2.4", True), ("2.2.5", False)])
def test_what_a_stateful_layer_gives_before_its_first_real_step(tmp_path, version, repeats):
    ones, settings = np.ones((1, 1), "f"), {"return_sequences": True, "stateful": True}
    rnn = layer("SimpleRNN", "r", ones, ones, units=1, use_bias=False, **settings)
    masking = layer("Masking", "m", batch_input_shape=[1, 1, 1])
    model = runtime.load(write(tmp_path / "m.h5", [masking, rnn], version))
    close(model([[[1]]]), np.tanh(1))
    close(model([[[0]]]), np.tanh(1) * repeats)


def test_nodes_of_tensorflow_graphs(tmp_path):
    def node(name, op, sources, constants, **attributes):
        attributes["T"] = {"type": "DT_FLOAT"}
        config = {"node_def": {"op": op, "attr": attributes}, "constants": constants}
        inbound = [[[source, 0, 0, {}] for source in sources]]
        return layer("TensorFlowOpLayer", name, **config) | {"name": name, "inbound_nodes": inbound}

    masks = {"begin_mask": {"i": "1"}, "end_mask": {"i": "3"}}
    layers = [
        first("InputLayer", "x", [4]) | {"name": "x", "inbound_nodes": []},
        node("less", "Sub", ["x"], {"0": 1.0}),
        node("tail", "StridedSlice", ["x"], {"1": [0, 1], "2": [0, 0], "3": [1, 2]}, **masks),
        node("both", "ConcatV2", ["less", "tail"], {"2": -1}, N={"i": "2"}),
        node("mean", "Mean", ["both"], {"1": 0}, keep_dims={"b": True}),
    ]
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [["mean", 0, 0]]}
    config = {"class_name": "Model", "config": {"layers": layers, **ends}}
    model, x = runtime.load(write(tmp_path / "m.h5", [], "2.2.4-tf", config=config)), normal(3, 4)
    close(model(x), np.hstack([1 - x, x[:, 1::2]]).mean(0, keepdims=True))
    assert model.signatures["serving_default"].outputs["output_0"].shape == (1, 6)


@pytest.mark.parametrize(("version", "masked"), [("2.2.4", "repeated"), ("2.2.4-tf", "zero")])
def test_what_a_bidirectional_layer_gives_for_a_masked_step(tmp_path, version, masked):
    rnn = layer("SimpleRNN", "r", units=1, use_bias=False, return_sequences=True)
    both = layer("Bidirectional", "b", *[np.ones((1, 1), "f")] * 4, layer=rnn, merge_mode="concat")
    model = runtime.load(write(tmp_path / "m.h5", [first("Masking", "m", (2, 1)), both], version))
    close(model([[[1], [0]]])[0, :, 0], [np.tanh(1), np.tanh(1) * (masked == "repeated")])


@pytest.mark.parametrize(("version", "steps"), [("3.3.3", 2), ("3.4.1", 1)])
def test_which_steps_of_a_sum_are_masked(tmp_path, version, steps):
    def node(kind, name, *sources, **config):
        inbound = [[[source, 0, 0, {}] for source in sources]] * bool(sources)
        made = layer(kind, name, trainable=True, **config)
        return made | {"name": name, "inbound_nodes": inbound}

    layers = [node("InputLayer", "x", batch_shape=[None, 2, 1]), node("Masking", "m", "x")]
    layers += [node("Add", "sum", "m", "m"), node("GlobalAveragePooling1D", "y", "sum")]
    ends = {"input_layers": [["x", 0, 0]], "output_layers": [["y", 0, 0]]}
    config = {"class_name": "Functional", "config": {"layers": layers, **ends}}
    model = runtime.load(write(tmp_path / "m.h5", [], version, config=config))
    close(model([[[3], [0]]]), 6 / steps)


@pytest.mark.parametrize("slash", "/\\")
def test_archives_of_keras_2_12(tmp_path, slash):
    layers = [first("Dense", "a", [2], units=2, use_bias=False)]
    layers += [layer("Dense", "b", units=3, use_bias=False)]
    with h5py.File(tmp_path / "model.weights.h5", "w") as file:
        file[f"_layer_checkpoint_dependencies{slash}dense/vars/0"] = normal(2, 2)
        file[f"_layer_checkpoint_dependencies{slash}dense_2/vars/0"] = normal(2, 3)
    with zipfile.ZipFile(tmp_path / "m.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "model.weights.h5", "model.weights.h5")
        archive.writestr("metadata.json", '{"keras_version": "2.12.0"}')
        config = {"class_name": "Sequential", "config": {"layers": layers}}
        archive.writestr("config.json", json.dumps(config))
    x = normal(4, 2)
    close(runtime.load(tmp_path / "m.keras")(x), x @ normal(2, 2) @ normal(2, 3))
