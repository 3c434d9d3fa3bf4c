"""A SavedModel takes the checkpoints that training wrote, whose keys are not its own."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import fsio
from fsio import checkpoint, runtime

X = np.array([[1, 2], [3, -4]], np.float32)


class Net(tf_keras.Model):
    def __init__(self, units=3):
        super().__init__()
        self.dense, self.norm = tf_keras.layers.Dense(units), tf_keras.layers.BatchNormalization()
        self(X)

    def call(self, x):
        return self.norm(self.dense(x))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = Net()
    model.compile("adam", "mse", run_eagerly=True)
    model.train_on_batch(X, np.ones((2, 3)))
    model.save(folder := str(tmp_path_factory.mktemp("net")))
    return folder


@pytest.mark.parametrize("is_held", [False, True])
def test_weights_are_matched_by_their_objects(saved, is_held, tmp_path):
    other, prefix = Net(), str(tmp_path / "weights")
    other.norm.moving_mean.assign([1, 2, 3])
    if is_held:
        tf.train.Checkpoint(critic=Net(5), net=other, step=tf.Variable(1)).write(prefix)
    else:
        other.save_weights(prefix)
    model = runtime.load(saved, checkpoint=prefix)
    np.testing.assert_allclose(model(X), other(X), 1e-5)
    model.save(tmp_path / "again")
    np.testing.assert_allclose(tf.saved_model.load(str(tmp_path / "again"))(X), other(X), 1e-5)


def test_weights_that_leave_a_doubt_are_refused(saved, tmp_path):
    def load(**objects):
        runtime.load(saved, checkpoint=tf.train.Checkpoint(**objects).write(str(tmp_path / "w")))

    net = Net()
    with pytest.raises(fsio.InvalidArgumentError, match="fit the model alike"):
        load(net=net, average=Net())
    with pytest.raises(fsio.NotFoundError, match="no tensor matches"):
        load(dense=net.dense, norm=tf.train.Checkpoint(gamma=net.norm.gamma, beta=net.norm.beta))
    with pytest.raises(fsio.InvalidArgumentError, match="shape"):
        load(dense=(wide := Net(5)).dense, norm=wide.norm)


def test_statistics_that_keras_made_constants_cannot_be_swapped(tmp_path):
    def adapted(data):
        (norm := tf_keras.layers.Normalization()).adapt(data)
        model = tf_keras.Sequential([tf_keras.Input([2]), norm, tf_keras.layers.Dense(1)])
        model.save_weights(weights)
        return model

    folder, weights = str(tmp_path / "model"), str(tmp_path / "weights")
    adapted(X).save(folder)
    alike = adapted(X)
    np.testing.assert_allclose(runtime.load(folder, checkpoint=weights)(X), alike(X), 1e-5)
    adapted(X + 1)
    with pytest.raises(fsio.InvalidArgumentError, match="a constant of the graph"):
        runtime.load(folder, checkpoint=weights)


def test_a_checkpoint_with_nothing_of_the_model_is_refused(saved, tmp_path):
    table = tf.lookup.experimental.MutableHashTable("int64", "float32", 0)
    tf.saved_model.save(tf.train.Checkpoint(table=table), str(tmp_path))
    with pytest.raises(fsio.NotFoundError, match="no tensor matches"):
        runtime.load(tmp_path, checkpoint=saved)


def test_variables_alone_leave_the_tables_as_they_were_saved(tmp_path):
    module = tf.Module()
    module.scale = tf.Variable(2.0)
    module.table = tf.lookup.experimental.MutableHashTable("int64", "float32", 0)
    module.table.insert(np.int64(1), 5.0)
    spec = tf.TensorSpec([], "int64")
    module.f = tf.function(lambda x: module.table.lookup(x) * module.scale, input_signature=[spec])
    tf.saved_model.save(module, folder := str(tmp_path / "model"))
    variables = runtime.load(folder).variables
    variables["scale/.ATTRIBUTES/VARIABLE_VALUE"].assign(3)
    checkpoint.save(tuned := tmp_path / "tuned.safetensors", variables)
    assert runtime.load(folder, checkpoint=tuned).functions["f"](1) == 15


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_bare_graph_with_a_checkpoint_is_saved_with_a_saver(use_resource, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default() as graph:
        tf.identity(v1.get_variable("w", [2], use_resource=use_resource) * 2, "y")
    tf.io.write_graph(graph, str(tmp_path), "graph.pbtxt")
    checkpoint.save(weights := tmp_path / "w.npz", {"w": X[1]})
    runtime.load(tmp_path / "graph.pbtxt", checkpoint=weights).save(folder := tmp_path / "model")
    with tf.Graph().as_default(), v1.Session() as session:
        v1.saved_model.load(session, ["serve"], str(folder))
        assert session.run("y:0").tolist() == runtime.load(folder).run("y").tolist() == [6, -8]
