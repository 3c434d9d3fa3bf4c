"""Loading what TensorFlow writes: every kind of file, with its variables, assets and init op."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import fsio
from fsio import checkpoint, runtime
from tests.support.op_cases import floats

v1 = tf.compat.v1
X = floats(2, 3)
WORDS = tf.TensorSpec([None], tf.string)


class Shop(tf.Module):
    def __init__(self, vocabulary):
        self.first = tf.Variable(floats(3, 2), name="dup")
        self.second = tf.Variable(floats(2), name="dup")
        self.sales = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
        self.sales.insert(["fig"], np.int64([9]))
        self.prices = tf.lookup.StaticHashTable(vocabulary_initializer(vocabulary), -1)
        self.notes = tf.saved_model.Asset(vocabulary)

    @tf.function(input_signature=[tf.TensorSpec([None, 3])])
    def predict(self, x):
        return {"y": tf.nn.relu(x @ self.first + self.second)}

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def learn(self, step):
        return {"bias": self.second.assign_add(step)}

    @tf.function(input_signature=[WORDS])
    def look_up(self, words):
        found = {"price": self.prices[words], "sold": self.sales[words]}
        return found | {"notes": tf.io.read_file(self.notes)}

    @tf.function(input_signature=[WORDS])
    def split(self, words):
        ragged = tf.strings.bytes_split(words)
        return {"ragged": ragged, "sparse": ragged.to_sparse()}


def vocabulary_initializer(path):
    index = tf.lookup.TextFileIndex
    return tf.lookup.TextFileInitializer(
        path, tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
    )


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A SavedModel that has been moved since its export, and the object that it came from."""
    old, new = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("new") / "shop"
    (old / "words.txt").write_text("pear\nfig\n")
    module = Shop(str(old / "words.txt"))
    names = ["predict", "learn", "look_up", "split"]
    tf.saved_model.save(module, old / "shop", {name: getattr(module, name) for name in names})
    shutil.move(old / "shop", new)
    shutil.rmtree(old)
    return new, module


def check_shop(model, module):
    np.testing.assert_allclose(model.signatures["predict"](x=X)["y"], module.predict(X)["y"], 1e-5)
    found = {k: v.tolist() for k, v in model.signatures["look_up"](words=["fig", "kiwi"]).items()}
    assert found == {"price": [1, -1], "sold": [9, 0], "notes": b"pear\nfig\n"}


def test_moved_model_finds_its_variables_tables_and_assets(shop):
    model = runtime.load(shop[0])
    check_shop(model, shop[1])
    for name in ("first", "second"):
        key = f"{name}/.ATTRIBUTES/VARIABLE_VALUE"
        np.testing.assert_array_equal(model.variables[key], getattr(shop[1], name))


def test_model_runs_from_a_bucket(shop, s3_uri):
    for path in filter(lambda path: path.is_file(), shop[0].rglob("*")):
        fsio.copy(path, f"{s3_uri}/shop/{path.relative_to(shop[0]).as_posix()}")
    check_shop(runtime.load(f"{s3_uri}/shop"), shop[1])


def as_text(folder):
    message = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    text = text_format.MessageToString(message).replace("\n", "\r\n")
    (folder / "saved_model.pbtxt").write_bytes(text.encode("utf-8-sig"))
    (folder / "saved_model.pb").unlink()
    return folder


def test_text_model_from_windows(shop, tmp_path):
    check_shop(runtime.load(as_text(shutil.copytree(shop[0], tmp_path / "text"))), shop[1])


@pytest.mark.parametrize("load", [checkpoint.load, runtime.load])
@pytest.mark.parametrize("encode", [as_text, lambda folder: folder])
def test_a_model_that_lost_its_variables_is_damaged(shop, tmp_path, load, encode):
    shutil.rmtree(shutil.copytree(shop[0], tmp_path / "m") / "variables")
    with pytest.raises(fsio.DataLossError, match="missing"):
        load(encode(tmp_path / "m"))


def test_one_signature_sees_what_another_has_learned(shop):
    loaded, ours = tf.saved_model.load(shop[0]), runtime.load(shop[0]).signatures
    for turn in range(40):
        if turn in (3, 4, 5, 35):
            step = floats(2, seed=turn)
            loaded.learn(step), ours["learn"](step=step)
        np.testing.assert_allclose(ours["predict"](x=X)["y"], loaded.predict(X)["y"], 1e-5, 1e-6)


def test_composite_outputs_come_in_parts(shop):
    parts = runtime.load(shop[0]).signatures["split"](words=["ab", "c"])
    assert {name: part.tolist() for name, part in parts.items()} == {
        "ragged/0": [b"a", b"b", b"c"],
        "ragged/1": [0, 2, 3],
        "sparse/indices": [[0, 0], [0, 1], [1, 0]],
        "sparse/values": [b"a", b"b", b"c"],
        "sparse/dense_shape": [2, 2],
    }


def test_variables_from_another_checkpoint(shop, tmp_path):
    loaded = tf.saved_model.load(shop[0])
    loaded.learn([5.0, 6.0])
    prefix = tf.train.Checkpoint(loaded).write(tmp_path / "later")
    check_shop(runtime.load(shop[0], checkpoint=prefix), loaded)
    tensors = checkpoint.load(prefix)
    checkpoint.save(
        tmp_path / "wrong.safetensors", {k: v for k, v in tensors.items() if v.dtype != object}
    )
    checkpoint.save(
        tmp_path / "misshapen", tensors | {"second/.ATTRIBUTES/VARIABLE_VALUE": floats(1)}
    )
    with pytest.raises(fsio.InvalidArgumentError, match=r"has shape \(2,\), not \(1,\)"):
        runtime.load(shop[0], checkpoint=tmp_path / "misshapen")
    with pytest.raises(fsio.NotFoundError, match="keys"):
        runtime.load(shop[0], checkpoint=tmp_path / "wrong.safetensors")


def linear_graph(**options):
    weights = v1.get_variable("w", [3, 2], **options)
    return tf.matmul(v1.placeholder(tf.float32, [None, 3], "x"), weights, name="y")


@pytest.mark.parametrize("rewrite", [lambda folder: folder, as_text], ids=["binary", "text"])
@pytest.mark.parametrize("init", ["main_op", "legacy_init_op"])
def test_first_generation_saved_model(init, rewrite, tmp_path):
    (tmp_path / "words.txt").write_text("pear\nfig\n")
    with tf.Graph().as_default(), v1.Session() as session:
        y = linear_graph(use_resource=False)
        table = tf.lookup.StaticHashTable(vocabulary_initializer(str(tmp_path / "words.txt")), -1)
        tf.identity(table[tf.constant("fig")], "price")
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        options = {init: v1.tables_initializer(), "strip_default_attrs": True}
        assets = v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS)
        builder.add_meta_graph_and_variables(session, ["train"], assets_collection=assets)
        builder.add_meta_graph(["serve"], assets_collection=assets, **options)
        builder.save()
        expected = session.run(y, {"x:0": X})
    (tmp_path / "words.txt").unlink()
    folder = rewrite(tmp_path / "model")
    actual, price = runtime.load(folder).run(["y:0", "price:0"], {"x:0": X})
    np.testing.assert_allclose(actual, expected, 1e-5)
    assert price == 1
    assert runtime.summarize(folder, tags="train").tags == ["train"]
    with pytest.raises(fsio.NotFoundError, match=r"\['train'\], \['serve'\]"):
        runtime.load(folder, tags=["serve", "gpu"])


@pytest.mark.parametrize("version", [v1.train.SaverDef.V1, v1.train.SaverDef.V2])
@pytest.mark.parametrize("sharded", [False, True])
def test_meta_graph_with_partitioned_variables(version, sharded, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        y = linear_graph(partitioner=v1.fixed_size_partitioner(2))
        session.run(v1.global_variables_initializer())
        saver = v1.train.Saver(write_version=version, sharded=sharded)
        (tmp_path / "run").mkdir()
        saver.save(session, str(tmp_path / "run" / "model"), 7)
        expected, weights = session.run([y, y.op.inputs[1]], {"x:0": X})
    folder = shutil.move(tmp_path / "run", tmp_path / "moved")
    for uri in (folder, folder / "model-7", folder / "model-7.meta", folder / "checkpoint"):
        model = runtime.load(uri)
        np.testing.assert_allclose(model.run("y:0", {"x:0": X}), expected, 1e-5)
        np.testing.assert_array_equal(model.variables["w"], weights)


def test_bare_graph_takes_variables_by_name(tmp_path):
    with tf.Graph().as_default() as graph:
        linear_graph()
    path = tf.io.write_graph(graph, str(tmp_path), "graph.pbtxt")
    with pytest.raises(fsio.FailedPreconditionError, match="'w' has no value"):
        runtime.load(path).run("y", {"x": X})
    checkpoint.save(tmp_path / "weights.npz", {"w": floats(3, 2)})
    model = runtime.load(path, checkpoint=tmp_path / "weights.npz")
    np.testing.assert_allclose(model.run("y", {"x": X}), X @ floats(3, 2), 1e-5)


def test_training_graph_keeps_training(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        loss = tf.reduce_mean(
            tf.square(tf.tanh(linear_graph(use_resource=False)) - 0.5), name="loss"
        )
        v1.train.AdamOptimizer(0.1).minimize(loss, name="train")
        session.run(v1.global_variables_initializer())
        model = runtime.load(v1.train.Saver().save(session, str(tmp_path / "model")))
        for _ in range(5):
            (nothing, ours), (_, theirs) = (
                s.run(["train", "loss:0"], {"x:0": X}) for s in (model, session)
            )
            assert (nothing, ours) == (None, pytest.approx(theirs, 1e-4))
