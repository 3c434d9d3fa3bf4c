"""What the planner merges or rearranges still gives TensorFlow's answers, and is indeed merged."""

import numpy as np
import pytest
import tensorflow as tf

from fsio import runtime
from tests.support.op_cases import floats

v1 = tf.compat.v1
SHAPE = (3, 24, 32, 4)


def conv(x, features=4, seed=0):
    return tf.nn.conv2d(x, floats(3, 3, x.shape[-1], features, seed=seed) / 6, 1, "SAME")


def batch_norm(x):
    statistics = floats(4, seed=1), floats(4, seed=2), floats(4, seed=3), floats(4, low=0.5)
    return v1.nn.fused_batch_norm(x, *statistics, is_training=False)[0]


def network(x):
    y = tf.nn.relu(conv(x))
    pooled = tf.nn.max_pool2d(tf.pad(y + x, [[0, 0], [1, 0], [0, 1], [0, 0]]), 2, 1, "VALID")
    joined = conv(tf.concat([pooled, y], -1))
    return joined * floats(3, 1, 1, 1) + y - tf.reduce_mean(joined, 0)


GRAPHS = {
    "batch norm": (lambda x: tf.nn.relu6(batch_norm(conv(x) + floats(4))), {"FusedConv2D"}),
    "arithmetic": (lambda x: (1 - conv(x)) / floats(1, 1, 4, low=1) - 2, {"FusedConv2D"}),
    "not per channel": (lambda x: conv(x) * floats(32, 1), {"Conv2D", "Mul"}),
    "read twice": (lambda x: (y := conv(x)) * tf.nn.relu(y), {"Conv2D", "Relu", "Mul"}),
    "depthwise": (
        lambda x: tf.nn.depthwise_conv2d(x, floats(3, 3, 4, 2), [1] * 4, "SAME") * floats(8),
        {"FusedDepthwiseConv2dNative"},
    ),
    "large transposed weights": (
        lambda x: (
            tf.matmul(tf.reshape(x, [3, -1]), floats(99, 3072) / 99, False, True) * floats(99)
        ),
        {"Reshape", "FusedMatMul"},
    ),
    "gelu": (tf.nn.gelu, {"FusedGelu"}),
    "BERT's gelu": (lambda x: x * (0.5 * (1 + tf.math.erf(x / 2**0.5))), {"FusedGelu"}),
    "not gelu": (lambda x: x * (2 + tf.math.erf(x * 3)), {"Mul", "Erf", "AddV2"}),
    "swish": (tf.nn.silu, {"FusedSwish"}),
    "steep swish": (lambda x: tf.sigmoid(1.702 * x) * x, {"FusedSwish"}),
    "not swish": (lambda x: tf.sigmoid(-x) * x, {"Neg", "Sigmoid", "Mul"}),
    "network": (network, None),
}


def load(build, folder):
    with tf.Graph().as_default() as graph:
        tf.identity(build(v1.placeholder(tf.float32, SHAPE, "x")), "y")
    (folder / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    return runtime.load(folder)


@pytest.mark.parametrize("name", GRAPHS)
def test_plan_matches_tensorflow(name, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "fsio.runtime.planning.batching._BYTES_AT_A_TIME", 2 * floats(*SHAPE[1:]).nbytes
    )
    build, ops = GRAPHS[name]
    model = load(build, tmp_path)
    for seed in range(4):
        x = floats(*SHAPE, seed=seed)
        np.testing.assert_allclose(model.run("y", {"x": x}), build(tf.constant(x)), 1e-4, 1e-4)
    times = {time.op: time.calls for time in model.profile("y", {"x": x})[1]}
    assert set(times) == ops if ops else times["MaxPool"] == 2


def test_a_nan_reaches_only_the_windows_that_hold_it(tmp_path):
    def build(x):
        return tf.square(-conv(x))

    model, x = load(build, tmp_path), floats(*SHAPE)
    for _ in range(3):
        model.run("y", {"x": x})
    x[1, 9, 9, 0] = np.nan
    np.testing.assert_allclose(model.run("y", {"x": x}), build(tf.constant(x)), 1e-4, 1e-4)
