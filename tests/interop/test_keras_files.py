"""Models that Keras 3 and tf_keras save give their answers, here and once saved for TensorFlow."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import fsio
from fsio import checkpoint, runtime
from tests.support.keras_cases import CASES, feed, randomize
from tests.support.keras_files import first, normal, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
LIBRARIES = {2: tf_keras, 3: keras}


def built(name):
    build, major, _ = CASES[name]
    made = build(LIBRARIES[major])
    model = LIBRARIES[major].Model(*made) if isinstance(made, tuple) else made
    randomize(model)
    return model, [feed(tuple(x.shape), tf.as_dtype(x.dtype).name) for x in model.inputs]


def answers(model, inputs):
    tensors = [tf.constant(x) for x in inputs]
    nest = tf.nest.pack_sequence_as(model.input, tensors) if len(inputs) > 1 else tensors[0]
    return model(nest, training=False)


def assert_same(actual, expected, tolerance=1e-4):
    pairs = zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True)
    problems = []
    for index, (ours, theirs) in enumerate(pairs):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            problems.append((index, ours.dtype, ours.shape, theirs.dtype, theirs.shape))
        elif ours.dtype == object:
            assert ours.tolist() == theirs.tolist()
        elif not np.allclose(ours.astype(float), theirs.astype(float), tolerance, tolerance, True):
            problems.append((index, abs(ours.astype(float) - theirs.astype(float)).max()))
    assert not problems


@pytest.mark.parametrize("name", CASES)
def test_saved_models_give_the_answers_of_keras(name, tmp_path):
    model, inputs = built(name)
    tolerance = 2e-2 if "mixed" in name else 1e-4
    paths = [str(tmp_path / f"model.{suffix}") for suffix in CASES[name][2]]
    for path in paths:
        model.save(path)
    expected = [answers(model, inputs) for _ in range(1 + ("stateful" in name))]
    for path in paths:
        ours = runtime.load(path)
        ours.save(f"{path}-saved")
        for each in expected:
            assert_same(ours(*inputs), each, tolerance)

    variant = ours.functions["__call__"].variants[0]
    for port, y in zip(variant.outputs.values(), tf.nest.flatten(each), strict=True):
        assert all(stated in (size, -1) for stated, size in zip(port.shape, y.shape, strict=True))
    named = dict(zip(variant.inputs, inputs, strict=True))
    served = tf.saved_model.load(f"{path}-saved")
    theirs = served.signatures["serving_default"](**{k: tf.constant(x) for k, x in named.items()})
    assert_same(
        runtime.load(f"{path}-saved").signatures["serving_default"](named), theirs, tolerance
    )


@pytest.mark.parametrize("name", ["recurrent-3", "attention-3"])
def test_gradients_are_those_of_keras(name, tmp_path):
    model, inputs = built(name)
    model.save(tmp_path / "model.keras")
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in answers(model, inputs))
    expected = map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))

    ours = runtime.load(tmp_path / "model.keras")
    variables = [variable for variable in ours.variables.values() if variable.trainable]
    with runtime.GradientTape() as tape:
        loss = sum(
            runtime.ops.Sum(input=runtime.ops.Sin(x=y), axis=list(range(y.ndim)))
            for y in ours(*inputs)
        )
    by_value = {
        np.asarray(v).tobytes(): g
        for v, g in zip(variables, tape.gradient(loss, variables), strict=True)
    }
    assert len(variables) == len(model.trainable_weights)
    actual = [by_value[weight.numpy().tobytes()] for weight in model.trainable_weights]
    assert_same(actual, list(expected), 1e-3)


@pytest.mark.parametrize("major", LIBRARIES)
def test_json_with_weights_and_folders(major, tmp_path):
    model, inputs = built(f"nested-{major}")
    (tmp_path / "model.json").write_text(model.to_json())
    weights = tmp_path / ("model.weights.h5" if major == 3 else "weights.h5")
    model.save_weights(weights)
    expected = answers(model, inputs)
    ours = runtime.load(tmp_path / "model.json", checkpoint=weights)
    assert_same(ours({"a": inputs[0], "b": inputs[1]}), expected)
    assert_same(ours(inputs), expected)
    if major == 3:
        model.save(tmp_path / "folder", zipped=False)
        assert_same(runtime.load(tmp_path / "folder")(b=inputs[1], a=inputs[0]), expected)


@pytest.mark.parametrize("name", ["nested-2", "videos-2"])
def test_json_with_a_checkpoint_of_tensorflows(name, tmp_path):
    model, inputs = built(name)
    (tmp_path / "model.json").write_text(model.to_json())
    model.save_weights(str(tmp_path / "own"))
    tf.train.Checkpoint(net=model, step=tf.Variable(1)).write(str(tmp_path / "held"))
    expected = answers(model, inputs)
    for prefix in "own", "held":
        ours = runtime.load(tmp_path / "model.json", checkpoint=tmp_path / prefix)
        assert_same(ours(*inputs), expected)
    shorter = tf_keras.Sequential([tf_keras.layers.Dense(4, input_shape=[4])])
    (tmp_path / "model.json").write_text(shorter.to_json())
    with pytest.raises(fsio.InvalidArgumentError, match="1 layers that need weights"):
        runtime.load(tmp_path / "model.json", checkpoint=tmp_path / "own")


def test_the_resize_of_tensorflow_1_is_not_taken_for_todays(tmp_path):
    x = tf_keras.Input((3, 3, 1))
    tf_keras.Model(x, tf.compat.v1.image.resize(x, (5, 5))).save(path := str(tmp_path / "model.h5"))
    with pytest.raises(fsio.UnimplementedError, match=r"compat\.v1\.image\.resize"):
        runtime.load(path)


@pytest.mark.parametrize("is_functional", [False, True])
def test_json_with_no_version_passes_masks_as_its_keras_does(is_functional, tmp_path):
    layers = keras.layers
    stack = [layers.Masking(), layers.GRU(3, return_sequences=True), layers.GRU(2)]
    model = keras.Sequential([keras.Input((5, 4)), *stack])
    model = keras.Model(model.inputs[0], model.outputs[0]) if is_functional else model
    (tmp_path / "model.json").write_text(model.to_json())
    model.save_weights(weights := tmp_path / "model.weights.h5")
    x = feed((None, 5, 4), "float32")
    assert_same(runtime.load(tmp_path / "model.json", checkpoint=weights)(x), model(x))


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_what_keras_2_keeps_as_weights_of_preprocessing_layers(suffix, tmp_path):
    layers, x = tf_keras.layers, tf_keras.Input((4,), dtype="int64")
    bins = layers.Discretization(num_bins=3)
    bins.adapt(np.arange(40.0) / 4)
    idf = layers.IntegerLookup(vocabulary=[3, 5], idf_weights=[0.2, 0.7], output_mode="tf_idf")
    model = tf_keras.Model(x, [bins(x), idf(x)])
    model.save(path := str(tmp_path / f"model.{suffix}"))
    ids = np.arange(12).reshape(3, 4)
    assert_same((ours := runtime.load(path))(ids), model(ids))
    checkpoint.save(tuned := tmp_path / "tuned.safetensors", ours.variables)
    assert_same(runtime.load(path, checkpoint=tuned)(ids), model(ids))


@pytest.mark.parametrize("suffix", ["keras", "h5"])
@pytest.mark.parametrize("major", LIBRARIES)
def test_functions_stand_in_for_code(major, suffix, tmp_path):
    k = LIBRARIES[major]

    class Gain(k.layers.Layer):
        def __init__(self, power=2, **settings):
            super().__init__(**settings)
            self.power = power

        def build(self, shape):
            self.gain, self.shift = (self.add_weight(name=n, shape=shape[-1:]) for n in "gs")

        def call(self, x):
            return x**self.power * self.gain + self.shift

        def get_config(self):
            return super().get_config() | {"power": self.power}

    def cube(x):
        return x**3

    centre = k.layers.Lambda(
        lambda x, by: x - by * tf.reduce_mean(x, 1, True), arguments={"by": 2}, name="centre"
    )
    inner = k.Sequential(
        [k.layers.BatchNormalization(), Gain(name="gain"), k.layers.Dense(2, cube)]
    )
    model = k.Sequential([k.Input((4,)), centre, Gain(3), inner])
    randomize(model)
    model.save(path := str(tmp_path / f"model.{suffix}"))
    assert len(runtime.summarize(path).unsupported) == 4
    functions = {
        "centre": lambda x, by: x - by * np.mean(x, axis=1, keepdims=True),
        "Gain": lambda x, weights, config: x ** config["power"] * weights[0] + weights[1],
        "cube": cube,
    }
    x = feed((None, 4), "float32") / 3
    assert_same((ours := runtime.load(path, custom_objects=functions))(x), model(x))
    checkpoint.save(tuned := tmp_path / "tuned.safetensors", ours.variables)
    assert_same(runtime.load(path, custom_objects=functions, checkpoint=tuned)(x), model(x))


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_cudnn_layers_match_the_conversion_that_keras_makes(kind, gates, tmp_path):
    stored = normal(5, 3 * gates), normal(3, 3 * gates), normal(6 * gates)
    cudnn = first(f"CuDNN{kind}", "rnn", (4, 5), *stored, units=3, return_sequences=True)
    path = write(tmp_path / "model.h5", [cudnn])
    plain = getattr(tf_keras.layers, kind)(3, return_sequences=True, input_shape=(4, 5))
    model = tf_keras.Sequential([plain])
    model.load_weights(path)
    x = normal(2, 4, 5)
    assert_same(runtime.load(path)(x), model(x))


def reloaded(model, tmp_path, **options):
    model.save(path := str(tmp_path / "model.keras"))
    return runtime.load(path, **options)


def test_weights_in_shards(tmp_path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.Dense(4)])
    index = tmp_path / "w.weights.json"
    model.save_weights(index, max_shard_size=70 / 2**30)
    x = normal(2, 4)
    expected = model(x)
    randomize(model)
    assert_same(reloaded(model, tmp_path, checkpoint=index)(x), expected)
    (tmp_path / "w_00001.weights.h5").unlink()
    with pytest.raises(fsio.NotFoundError, match="w_00001"):
        runtime.load(tmp_path / "model.keras", checkpoint=index)
    index.write_text('{"weight_map": {"/a": "../w_00000.weights.h5"}}')
    with pytest.raises(fsio.InvalidArgumentError):
        runtime.load(tmp_path / "model.keras", checkpoint=index)


@pytest.mark.parametrize("is_functional", [False, True])
def test_an_output_padding_that_the_config_lacks_is_found_from_the_next_layer(
    is_functional, tmp_path
):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((3, 4, 1)),
            layers.Conv2DTranspose(2, 3, 2, output_padding=(1, 0)),
            layers.ReLU(),
            keras.Sequential([layers.Conv2DTranspose(2, 4, 3, "same", output_padding=1)]),
            layers.Conv2DTranspose(1, 4, 2, "same"),
            layers.Conv2D(1, 1),
        ]
    )
    model = keras.Model(model.inputs[0], model.outputs[0]) if is_functional else model
    without = json.loads(
        model.to_json(), object_hook=lambda d: {k: d[k] for k in d if k != "output_padding"}
    )
    (tmp_path / "model.json").write_text(json.dumps(without))
    model.save_weights(weights := tmp_path / "model.weights.h5")
    x = normal(2, 3, 4, 1)
    assert_same(runtime.load(tmp_path / "model.json", checkpoint=weights)(x), model(x))


@pytest.mark.parametrize("k", LIBRARIES.values())
def test_inputs_come_in_the_nest_that_the_model_has(k, tmp_path):
    a, b, c = (k.Input((2,)) for _ in range(3))
    model = k.Model({"pair": [a, b], "alone": c}, k.layers.Concatenate()([a, b, c]))
    x = normal(3, 2)
    nest = {"pair": [x, x + 1], "alone": x + 2}
    assert_same(reloaded(model, tmp_path)(nest), model(nest))
    assert_same(reloaded(k.Model([a], k.layers.ReLU()(a)), tmp_path)([x]), np.maximum(x, 0))


@pytest.mark.parametrize("k", LIBRARIES.values())
def test_a_layer_that_nested_models_share_is_one_variable(k, tmp_path):
    shared, x, y = k.layers.Dense(2), k.Input((2,)), k.Input((2,))
    inner = k.Model(y, k.layers.Dense(2)(shared(y)))
    model = k.Model(x, k.layers.Dense(2)(shared(inner(shared(x)))))
    ours = reloaded(model, tmp_path)
    assert_same(ours(normal(3, 2)), model(normal(3, 2)))
    assert len(ours.variables) == 6


@pytest.mark.parametrize("k", LIBRARIES.values())
def test_nested_models_that_only_share_a_name_stay_apart(k, tmp_path):
    def wrapped(layer, name):
        return k.Sequential([k.Input((2,)), k.Sequential([layer], name="block")], name=name)

    model = k.Sequential([wrapped(k.layers.Dense(2), "a"), wrapped(k.layers.ReLU(), "b")])
    expected = model(x := normal(3, 2))
    assert_same(reloaded(model, tmp_path)(x), expected)


@pytest.mark.parametrize("k", LIBRARIES.values())
def test_what_trains_inside_frozen_layers(k, tmp_path):
    both = k.layers.Bidirectional(k.layers.SimpleRNN(2))
    base = k.Model(x := k.Input((4,)), k.layers.Dense(4)(k.layers.Dense(3)(x)))
    model = k.Sequential([k.Input((2, 2)), both, base, k.layers.Dense(1)])
    both.trainable = base.trainable = False
    base.layers[2].trainable = True
    ours = [v.shape for v in reloaded(model, tmp_path).variables.values() if v.trainable]
    assert sorted(ours) == sorted(tuple(w.shape) for w in model.trainable_weights)


def test_keras_2_has_a_gradient_where_a_row_is_all_masked(tmp_path):
    x, mask = tf_keras.Input((2,)), tf_keras.Input((2,), dtype="bool")
    model = tf_keras.Model([x, mask], tf_keras.layers.Softmax()(x, mask=mask))
    x, mask = normal(2, 2), np.array([[False, False], [True, True]])
    slopes = []
    for library, each in (tf, model), (runtime, reloaded(model, tmp_path)):
        with library.GradientTape() as tape:
            y = each([(variable := library.Variable(x)) * 1, mask])[:, 0]
        slopes.append(tape.gradient(y, variable))
    assert_same(*slopes)


@pytest.mark.parametrize("last", ["", "\n", "\r", "\x0c"])
def test_a_vocabulary_keeps_tokens_that_look_like_the_ends_of_lines(last, tmp_path):
    words = np.array([["b"], ["b"], ["a"], [last], ["c"]], object)
    lookup = keras.layers.StringLookup()
    lookup.adapt(tf.constant(words[:4]))
    model = keras.Sequential([keras.Input((1,), dtype="string"), lookup])
    assert_same(reloaded(model, tmp_path)(words), model(tf.constant(words)))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("cat\nnaïve\n".encode(), None),
        ("cat\r\nnaïve\r\n\r\n".encode("utf-8-sig"), None),
        ("cat\nnaïve".encode("cp1252"), "not in UTF-8"),
        ("word\ncat\nnaïve".encode(), "3 lines"),
    ],
)
def test_a_vocabulary_that_keras_2_left_in_a_file_of_its_own(content, problem, tmp_path):
    (file := tmp_path / "words.txt").write_bytes("cat\nnaïve\n".encode())
    lookup = tf_keras.layers.StringLookup(vocabulary=str(file))
    model = tf_keras.Sequential([tf_keras.Input((), dtype="string"), lookup])
    with pytest.raises(fsio.UnimplementedError, match=r"words\.txt.*readable"):
        reloaded(model, tmp_path)
    (tmp_path / "moved").mkdir()
    (tmp_path / "moved/words.txt").write_bytes(content)
    policy, words = checkpoint.Policy(readable=[tmp_path / "moved"]), ["naïve", "dog", "cat"]
    if problem:
        with pytest.raises(fsio.DataLossError, match=problem):
            reloaded(model, tmp_path, policy=policy)
    else:
        assert_same(reloaded(model, tmp_path, policy=policy)(words), model(tf.constant(words)))
