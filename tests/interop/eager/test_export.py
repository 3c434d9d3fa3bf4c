"""TensorFlow loads and runs what `export` and `Model.save` write."""

import shutil

import numpy as np
import pytest
import tensorflow as tf

import fsio
from fsio import checkpoint, runtime
from fsio.runtime import TensorSpec, Variable, ops
from tests.support import corpus
from tests.support.op_cases import floats

v1 = tf.compat.v1


def run_in_tensorflow(folder, signature="serving_default", **inputs):
    loaded = tf.saved_model.load(str(folder))
    outputs = loaded.signatures[signature](**{k: tf.constant(x) for k, x in inputs.items()})
    return {name: y.numpy() for name, y in outputs.items()}


def test_an_export_has_real_variables_and_takes_any_size(tmp_path):
    filters = Variable(floats(3, 3, 2, 4), name="conv/kernel")
    table, offset = Variable(floats(9, 4)), Variable(floats(4), trainable=False)

    def model(image, word):
        x = ops.Relu(ops.Conv2D(image, filters, strides=[1, 2, 2, 1], padding="VALID"))
        x = ops.Mean(x, [1, 2]) * table[word] + offset
        return {"scores": ops.Softmax(x[:, ::-1] / 2), "best": ops.ArgMax(x, 1), "same": word}

    specs = {"image": TensorSpec((None, None, None, 2)), "word": TensorSpec([None], "int64")}
    runtime.export(tmp_path, {"serving_default": runtime.function(model, **specs)})
    inputs = {"image": floats(5, 9, 7, 2), "word": np.int64([0, 8, 3, 3, 1])}
    expected = model(**{name: runtime.Tensor(x) for name, x in inputs.items()})
    for name, y in run_in_tensorflow(tmp_path, **inputs).items():
        np.testing.assert_allclose(y, expected[name], atol=1e-5, strict=True)
    loaded = tf.saved_model.load(str(tmp_path))
    assert [v.trainable for v in loaded.variables] == [True, True, False]
    assert loaded.signatures["serving_default"].structured_outputs["scores"].shape == [None, 4]
    np.testing.assert_array_equal(loaded.variables[0], filters)
    tf.saved_model.save(loaded, str(tmp_path / "again"), signatures=loaded.signatures)
    again = runtime.load(tmp_path / "again").signatures["serving_default"](**inputs)
    np.testing.assert_allclose(again["scores"], expected["scores"], atol=1e-5)


def test_tensorflow_trains_with_an_exported_step(tmp_path):
    w = Variable(np.zeros((3, 1), np.float32))

    def step(x):
        with runtime.GradientTape() as tape:
            loss = ops.Mean(ops.Square(x @ w - x[:, :1]), [0, 1])
        w.assign_sub(0.1 * tape.gradient(loss, w))
        return loss, w

    runtime.export(tmp_path, runtime.function(step, x=TensorSpec((None, 3))))
    theirs = tf.saved_model.load(str(tmp_path))
    x = floats(7, 3)
    for _ in range(3):
        outputs = theirs.signatures["serving_default"](x=tf.constant(x))
        loss, _ = step(runtime.Tensor(x))
        np.testing.assert_allclose(outputs["output_0"], loss, rtol=1e-5)
        np.testing.assert_allclose(outputs["output_1"], w, rtol=1e-5)


def test_strings_and_no_variables(tmp_path):
    greet = runtime.function(
        lambda who: ops.StringUpper("hi " + who), who=TensorSpec([None], "string")
    )
    runtime.export(tmp_path, {"greet": greet})
    assert run_in_tensorflow(tmp_path, "greet", who=["a"])["output_0"].tolist() == [b"HI A"]


class Scorer(tf.Module):
    def __init__(self, vocabulary):
        self.weights = tf.Variable([1.0, 2.0, 3.0])
        self.table = tf.lookup.StaticHashTable(
            tf.lookup.TextFileInitializer(vocabulary, tf.string, -2, tf.int64, -1), 2
        )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def score(self, words):
        return {"y": tf.gather(self.weights, self.table.lookup(words))}


def save_second_generation(folder, vocabulary):
    module = Scorer(vocabulary)
    tf.saved_model.save(module, folder, signatures=module.score)


def save_first_generation(folder, vocabulary):
    with v1.Session(graph=tf.Graph()) as session:
        words = v1.placeholder(tf.string, [None])
        start, halves = v1.constant_initializer(1.0), v1.fixed_size_partitioner(2)
        weights = v1.get_variable("weights", [3], initializer=start, partitioner=halves)
        lines = tf.lookup.TextFileInitializer(vocabulary, tf.string, -2, tf.int64, -1)
        y = tf.gather(
            tf.convert_to_tensor(weights), tf.lookup.StaticHashTable(lines, 2).lookup(words)
        )
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(
            session, folder, {"words": words}, {"y": y}, v1.tables_initializer()
        )


@pytest.mark.parametrize("save", [save_first_generation, save_second_generation])
@pytest.mark.parametrize("place", ["elsewhere", "in memory", "over itself"])
def test_a_fine_tuned_model_with_assets(save, place, tmp_path):
    (tmp_path / "words.txt").write_text("cat\ndog\n")
    source, target = tmp_path / "source", tmp_path / "target"
    save(str(source), str(tmp_path / "words.txt"))
    (tmp_path / "words.txt").unlink()
    model = runtime.load(source)
    (weights,) = model.variables.values()
    expected = weights.numpy()[[1, 0]] - [2, 0]
    with runtime.GradientTape() as tape:
        scores = model.signatures["serving_default"](words=["dog", "dog"])["y"]
    weights.assign_sub(tape.gradient(scores, weights))
    if place == "over itself":
        model.save(source, overwrite=True)
        source.rename(target)
    else:
        uri = target if place == "elsewhere" else f"memory://{tmp_path}/tuned"
        model.save(uri)
        shutil.rmtree(source)
        if place == "in memory":
            fsio.rename(uri, target)
    np.testing.assert_array_equal(run_in_tensorflow(target, words=["dog", "cat"])["y"], expected)
    ours = runtime.load(target).signatures["serving_default"](words=["dog", "cat"])
    np.testing.assert_array_equal(ours["y"], expected)


def test_a_meta_graph_becomes_a_saved_model(tmp_path):
    with v1.Session(graph=tf.Graph()) as session:
        tf.identity(v1.Variable(2.0, name="w") * v1.placeholder(tf.float32, [], "x"), "y")
        session.run(v1.global_variables_initializer())
        model = runtime.load(v1.train.Saver().save(session, str(tmp_path / "model")))
    model.variables["w"].assign(5)
    model.save(tmp_path / "saved")
    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    assert loaded.prune("x:0", "y:0")(tf.constant(3.0)) == 15


@pytest.mark.parametrize(
    ("folder", "expected"),
    corpus.entries(
        lambda e: e["kind"] == "saved-model" and "BoostedTreesBucketize" not in e["ops"]
    ),
)
def test_corpus_models_saved_again(folder, expected, tmp_path):
    runtime.load(folder).save(tmp_path)
    if expected["tensors"]:
        assert checkpoint.diff(folder, tmp_path).equal
    arrays, run = np.load(folder / "io.npz"), expected["runs"][0]
    with v1.Session(graph=tf.Graph()) as session:
        graph = v1.saved_model.load(session, expected["tags"], str(tmp_path), clear_devices=True)
        signature = graph.signature_def[run["signature"]]
        feeds = {signature.inputs[name].name: arrays[key] for name, key in run["inputs"].items()}
        fetches = {key: signature.outputs[name].name for name, key in run["outputs"].items()}
        for key, y in session.run(fetches, feeds).items():
            if arrays[key].dtype.kind == "f":
                np.testing.assert_allclose(y, arrays[key], 1e-3, 1e-4)
            else:
                assert np.asarray(y).tolist() == arrays[key].tolist()
