"""What the planner merges or rearranges still gives TensorFlow's answers, and is indeed merged."""

import operator

import numpy as np
import pytest
import tensorflow as tf
from threadpoolctl import threadpool_limits

from fsio import runtime
from fsio.runtime.core import threads
from fsio.runtime.kernels import winograd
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


def load(build, folder, shape=SHAPE):
    with tf.Graph().as_default() as graph:
        tf.identity(build(v1.placeholder(tf.float32, shape, "x")), "y")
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


@pytest.mark.parametrize("odd", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("channels", [4, 16])
def test_a_nan_reaches_only_the_windows_that_hold_it(channels, odd, tmp_path):
    def build(x):
        return tf.square(-(conv(x, channels) + 1))

    x = floats(*SHAPE[:3], channels)
    model = load(build, tmp_path, x.shape)
    for _ in range(3):
        model.run("y", {"x": x})
    for row in (0, 7, 8, 9, 10, 23):
        spoilt = x.copy()
        spoilt[1, row, 9, 0] = odd
        np.testing.assert_allclose(model.run("y", {"x": spoilt}), build(spoilt), 1e-4, 1e-4)


@pytest.mark.parametrize("seed", range(24))
def test_winograd_is_accurate_for_any_size_and_padding(seed, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(winograd, "_FEW_PATCHES", 0)
    monkeypatch.setattr(winograd, "_BAND_BYTES", 0)
    monkeypatch.setattr(winograd, "_MIN_ROWS", random.choice([1, 40, 400]))
    x = floats(*random.integers([1, 3, 5], [4, 23, 12]), random.choice([16, 17, 70]), seed=seed)
    filters = floats(3, random.choice([1, 2, 3, 3, 5]), x.shape[-1], 19)
    explicit = [[0, 0], *random.integers(0, 7, (2, 2)).tolist(), [0, 0]]
    padding = ["SAME", "VALID", explicit][seed % 3]
    model = load(lambda x: tf.nn.conv2d(x, filters, 1, padding) + 1, tmp_path, x.shape)
    exact = tf.nn.conv2d(x.astype(float), filters.astype(float), 1, padding).numpy() + 1
    monkeypatch.delattr("fsio.runtime.kernels.convolution._multiply_patches")
    assert np.abs(model.run("y", {"x": x}) - exact).max() < 2e-6 * np.abs(exact).max()


@pytest.mark.parametrize("shape", [(1, 14, 14, 96), (1, 9, 23, 70), (3, 5, 17, 80)])
def test_threads_divide_the_mixtures_of_a_small_image(shape, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_HANDOVER", 1)
    monkeypatch.delattr("fsio.runtime.kernels.convolution._multiply_patches")

    def build(x):
        return tf.square(-(conv(x, 24) + 1))

    model = load(build, tmp_path, shape)
    for seed in range(4):
        x = floats(*shape, seed=seed)
        np.testing.assert_allclose(model.run("y", {"x": x}), build(x), 1e-3, 1e-2)


def mixed_network(x):
    """Has each kind of call that threads divide."""
    y = tf.nn.relu(conv(conv(x, 16) + 1, 16) + floats(16))
    down = tf.nn.elu(tf.nn.depthwise_conv2d(y, floats(3, 3, 16, 1), [1, 2, 2, 1], "SAME"))
    down += tf.nn.max_pool2d(y, 3, 2, "SAME")
    up = tf.nn.conv2d_transpose(down, floats(3, 3, 16, 16) / 9, y.shape, 2)
    y = tf.nn.depthwise_conv2d(tf.concat([up, y], -1), floats(5, 3, 32, 1) / 9, [1] * 4, "SAME")
    y = tf.nn.conv2d(y, floats(2, 3, 16, 8) / 9, 1, "VALID", dilations=[2, 1])
    y = tf.reshape(tf.image.resize(y, [10, 32]), [y.shape[0], -1, 256])
    y = tf.nn.gelu(y - tf.reduce_mean(y, -1, keepdims=True))
    return tf.nn.softmax(y @ tf.transpose(y, [0, 2, 1]) / 99) @ y @ floats(256, 99) / 16


@pytest.mark.parametrize(("count", "batch"), [(1, 2), (2, 1), (2, 3), (3, 1), (5, 5)])
def test_threads_give_the_same_answer_in_any_order(count, batch, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "_HANDOVER", 1)
    monkeypatch.setattr("fsio.runtime.planning.stages._LEAST_BYTES", 0)
    monkeypatch.setattr("fsio.runtime.kernels.slices._WORTH_THREADS", 0)
    monkeypatch.setattr("fsio.runtime.kernels.convolution._BAND_BYTES", 1 << 13)
    x = floats(batch, 29, 31, 4)
    model, real, widths = load(mixed_network, tmp_path, x.shape), threads.Team.run, {1}

    def in_turn(order):
        def run(team, jobs):
            widths.add(len(jobs))
            for job in jobs[::order]:
                threads._alone(operator.call, job)

        return run

    with threadpool_limits(count, "blas"):
        first = model.run("y", {"x": x})
        np.testing.assert_allclose(first, mixed_network(x), 1e-3, 1e-3)
        for run in (real, in_turn(1), in_turn(-1)):
            monkeypatch.setattr(threads.Team, "run", run)
            model.run("y", {"x": -x})
            np.testing.assert_array_equal(model.run("y", {"x": x}), first)
    assert max(widths) == count
