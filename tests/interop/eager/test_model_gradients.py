"""Gradients through restored models, against those that TensorFlow takes through the same files."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from fsio import runtime
from tests.support import corpus
from tests.support.keras_models import example
from tests.support.op_cases import floats
from tests.support.tf1 import control_flow_v1

v1 = tf.compat.v1


def conv_net():
    image = keras.Input((12, 12, 3))
    x = layers.Conv2D(4, 3, padding="same", activation="relu")(layers.Rescaling(0.5)(image))
    skip = layers.BatchNormalization()(x)
    x = layers.DepthwiseConv2D(3, padding="same", activation="swish")(layers.MaxPooling2D()(skip))
    x = layers.SeparableConv2D(4, 3, padding="same", dilation_rate=2, activation="hard_swish")(x)
    x = layers.Conv2DTranspose(4, 3, strides=2, padding="same")(layers.AveragePooling2D(2)(x))
    x = layers.UpSampling2D(interpolation="bilinear")(layers.GroupNormalization(2)(x))
    x = layers.PReLU()(layers.ZeroPadding2D()(layers.concatenate([x, skip])))
    x = layers.GlobalAveragePooling2D()(layers.UpSampling2D()(layers.Cropping2D(2)(x)))
    return keras.Model(image, layers.Dense(3, activation="softmax")(layers.Dropout(0.5)(x)))


def lstm():
    recurrent = [layers.LSTM(6, return_sequences=True), layers.SimpleRNN(5)]
    return keras.Sequential([keras.Input((7, 4)), layers.Conv1D(4, 2), *recurrent, layers.Dense(2)])


def masked_gru():
    embed = [keras.Input((6,), dtype="int32"), layers.Embedding(20, 4, mask_zero=True)]
    return keras.Sequential([*embed, layers.Bidirectional(layers.GRU(3)), layers.Dense(2)])


def transformer_block():
    x = first = keras.Input((5, 8))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    x = layers.LayerNormalization()(x + layers.Dense(8)(layers.Dense(16, activation="gelu")(x)))
    return keras.Model(first, x)


def weights_for(y):
    return np.random.default_rng(0).standard_normal(y.shape).astype(y.dtype.name)


def gradients(library, function, inputs, variables):
    """Returns the gradients of a weighted sum of the outputs, for float inputs and variables."""
    sources = {name: x for name, x in inputs.items() if "float" in x.dtype.name} | variables
    with library.GradientTape() as tape:
        tape.watch([x for name, x in sources.items() if name in inputs])
        outputs = function(inputs)
    targets = [outputs[name] for name in sorted(outputs) if "float" in outputs[name].dtype.name]
    return tape.gradient(targets, sources, [library.constant(weights_for(y)) for y in targets])


class Ours:
    GradientTape, constant = runtime.GradientTape, runtime.Tensor


def dense(gradient):
    return tf.convert_to_tensor(gradient) if isinstance(gradient, tf.IndexedSlices) else gradient


def assert_agree(ours, theirs, tolerance=1e-3):
    assert ours.keys() == theirs.keys()
    assert any(gradient is not None for gradient in theirs.values())
    for name, expected in theirs.items():
        if expected is None or ours[name] is None:
            present = ours[name] if expected is None else dense(expected)
            assert present is None or not np.any(present), name
        else:
            expected = np.asarray(dense(expected))
            limit = tolerance * np.abs(expected).max() + 1e-6
            np.testing.assert_allclose(ours[name], expected, 1e-3, limit, err_msg=name)


def compare(folder, copy, signature, arrays, tolerance=1e-3):
    """Both sides load a copy in which variables all differ, and so can be matched by value."""
    model = runtime.load(folder)
    variables = {key: v for key, v in model.variables.items() if v.dtype.kind == "f"}
    for number, variable in enumerate(variables.values()):
        variable.assign_add(np.full(variable.shape, 1e-4 * (1 + number)))
    model.save(copy)
    loaded = tf.saved_model.load(str(copy))
    function = loaded.signatures[signature]
    keys = {variable.numpy().tobytes(): key for key, variable in variables.items()}
    used = {keys[v.numpy().tobytes()]: v for v in function.variables if v.dtype.is_floating}
    assert {key: variables[key].trainable for key in used} == {
        k: v.trainable for k, v in used.items()
    }
    inputs = {name: tf.constant(array) for name, array in arrays.items()}
    theirs = gradients(tf, lambda given: function(**given), inputs, used)
    inputs = {name: runtime.Tensor(array) for name, array in arrays.items()}
    sources = {key: variables[key] for key in used}
    assert_agree(gradients(Ours, model.signatures[signature], inputs, sources), theirs, tolerance)
    if tolerance <= 1e-3:
        assert_forward_agrees(model.signatures[signature], inputs, sources, theirs)


def assert_forward_agrees(function, inputs, variables, slopes):
    """Along TensorFlow's gradient, the weighted sum must grow by that gradient's squared length."""
    slopes = {name: np.asarray(dense(g)) for name, g in slopes.items() if g is not None}
    with runtime.ForwardAccumulator(
        {k: (inputs | variables)[k] for k in slopes}, slopes
    ) as forward:
        changes = forward.jvp(function(inputs))
    found = sum(np.vdot(y, weights_for(y)) for y in changes.values() if y is not None)
    np.testing.assert_allclose(found, sum(np.vdot(g, g) for g in slopes.values()), 2e-3)


@pytest.mark.parametrize("build", [conv_net, lstm, masked_gru, transformer_block])
def test_keras_exports(build, tmp_path):
    keras.utils.set_random_seed(0)
    network = build()
    network.export(tmp_path / "model", verbose=False)
    (name,) = runtime.load(tmp_path / "model").signatures["serving_default"].inputs
    x = example(network.input_shape, np.dtype(network.inputs[0].dtype), batch=3)
    if x.dtype == np.int32:
        x[0, 3:] = 0
    compare(tmp_path / "model", tmp_path / "copy", "serving_default", {name: x})


def is_differentiable(expected):
    ops = set(expected.get("ops", ()))
    return ops & {"MatMul", "Conv2D"} and "BoostedTreesBucketize" not in ops  # TensorFlow lost it.


def is_object_based(expected):
    return "StatefulPartitionedCall" in expected["ops"]


def first_run(folder, expected):
    arrays, run = np.load(folder / "io.npz"), expected["runs"][0]
    as_fed = {name: arrays[key] for name, key in run["inputs"].items()}
    return run, {name: x.astype(object) if x.dtype.kind == "S" else x for name, x in as_fed.items()}


@pytest.mark.parametrize(
    ("folder", "expected"),
    corpus.entries(lambda e: is_differentiable(e) and is_object_based(e)),
)
def test_corpus_models_against_a_tape(folder, expected, tmp_path, monkeypatch):
    def add_slot(optimizer, var, **_):  # Without Keras 2, TensorFlow cannot rebuild its optimizers.
        return tf.Variable(var, trainable=False)

    monkeypatch.setattr(tf.__internal__.tracking.AutoTrackable, "add_slot", add_slot, raising=False)
    run, arrays = first_run(folder, expected)
    # basic-pitch's gradient is not smooth: TensorFlow's own moves by percents when its input moves
    # by a millionth. A pure tone is worse still, for the logarithm of its empty bands.
    tolerance = 5e-2 if folder.name == "basic-pitch" else 1e-3
    noisy = {name: x + weights_for(x) if x.dtype.kind == "f" else x for name, x in arrays.items()}
    compare(folder, tmp_path, run["signature"], noisy, tolerance)


def compare_with_session(session, model, fetches, feeds):
    """`fetches` and `feeds` go by the names of tensors."""
    graph = session.graph
    by_node = {variable.op.name: variable for variable in v1.trainable_variables()}
    variables = {key: v for key, v in model.variables.items() if v.trainable}
    inputs = {name: runtime.Tensor(array) for name, array in feeds.items()}
    ours = gradients(
        Ours, lambda given: model.run({f: f for f in fetches}, given), inputs, variables
    )
    targets = [y for y in map(graph.get_tensor_by_name, sorted(fetches)) if y.dtype.is_floating]
    weights = [weights_for(y) for y in session.run(targets, feeds)]
    theirs = {}
    for name in ours:
        cells = variables[name].cells if name in variables else []
        sources = [by_node[cell.name] for cell in cells] or [graph.get_tensor_by_name(name)]
        parts = tf.gradients(targets, sources, weights)
        parts = [dense(part) for part in parts if part is not None]
        theirs[name] = tf.concat(parts, 0) if len(parts) > 1 else next(iter(parts), None)
    computed = session.run({k: g for k, g in theirs.items() if g is not None}, feeds)
    assert len(by_node) == sum(len(variable.cells) for variable in variables.values())
    assert_agree(ours, theirs | computed)


@pytest.mark.parametrize(
    ("folder", "expected"),
    corpus.entries(lambda e: is_differentiable(e) and not is_object_based(e)),
)
def test_corpus_models_against_a_session(folder, expected):
    run, feeds = first_run(folder, expected)
    fetches = list(run["outputs"])
    model = runtime.load(folder / expected.get("graph", expected["open"]))
    with v1.Session(graph=tf.Graph()) as session:
        if run["signature"]:
            v1.saved_model.load(session, expected["tags"], str(folder))
            signature = model.signatures[run["signature"]]
            feeds = {signature.inputs[name].tensor: array for name, array in feeds.items()}
            fetches = [signature.outputs[name].tensor for name in fetches]
        else:
            stored = v1.MetaGraphDef.FromString(model.meta_graph.SerializeToString())
            saver = v1.train.import_meta_graph(stored, clear_devices=True)
            if saver:
                saver.restore(session, model.checkpoint)
        compare_with_session(session, model, fetches, feeds)


def test_first_generation_loops_conditionals_and_partitions(tmp_path):
    v1.disable_control_flow_v2()
    try:
        with v1.Session(graph=tf.Graph()) as session:
            x = v1.placeholder(tf.float32, [None, 2, 4], name="x")
            w = v1.get_variable("w", [4, 4], partitioner=v1.fixed_size_partitioner(2))
            b = v1.get_variable("b", [4], use_resource=False)

            def step(state, row):
                state = tf.tanh(row + state @ w)
                return tf.cond(tf.reduce_sum(state) > 0, lambda: state * b, lambda: state - b)

            tf.identity(tf.scan(step, x, tf.zeros([2, 4])), name="y")
            session.run(v1.global_variables_initializer())
            prefix = v1.train.Saver().save(session, str(tmp_path / "model"))
            feeds = {"x:0": example((None, 2, 4), np.float32, batch=6)}
            compare_with_session(session, runtime.load(prefix), ["y:0"], feeds)
    finally:
        v1.enable_control_flow_v2()


@pytest.mark.parametrize("generation", [control_flow_v1, nullcontext], ids=["tf1", "tf2"])
def test_a_hessian_vector_product_through_a_restored_loop(generation, tmp_path):
    def loss(x):
        states = tf.scan(lambda state, row: tf.tanh(state * row + row), x, x[0])
        return tf.reduce_sum(tf.cond(x[0, 0] < 9, lambda: states**2, lambda: -states))

    x, direction = floats(4, 3), floats(4, 3, seed=1)
    with tf.Graph().as_default() as graph, generation():
        tf.identity(loss(v1.placeholder(tf.float32, [None, 3], "x")), "y")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model = runtime.load(tmp_path / "graph.pb")

    def product(library, accumulator, function):
        source = library.constant(x)
        with accumulator(source, library.constant(direction)) as forward:
            with library.GradientTape() as tape:
                tape.watch(source)
                y = function(source)
            slope = tape.gradient(y, source)
        return forward.jvp(slope), forward.jvp(y)

    ours = product(Ours, runtime.ForwardAccumulator, lambda x: model.run("y", {"x": x}))
    theirs = product(tf, tf.autodiff.ForwardAccumulator, loss)
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, 1e-3, 1e-4)
    source = runtime.Tensor(x)
    with runtime.GradientTape() as tape:
        tape.watch(source)
        with runtime.ForwardAccumulator(source, direction) as forward:
            y = model.run("y", {"x": source})
    np.testing.assert_allclose(tape.gradient(forward.jvp(y), source), theirs[0], 1e-3, 1e-4)
