"""Conditionals, loops and calls of both generations, against a TensorFlow session."""

from contextlib import nullcontext

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.function import Defun

from fsio import runtime
from tests.support.op_cases import floats
from tests.support.tf1 import control_flow_v1

v1 = tf.compat.v1


def nested_conditionals(x, n):
    def positive():
        return tf.cond(n > 3, lambda: (x * 2, n), lambda: (x - 1, tf.constant(7)))

    return tf.cond(n > 0, positive, lambda: (tf.zeros([2]), -n))


def constant_conditional(x, n):
    training = v1.placeholder_with_default(False, [])
    return tf.cond(training, lambda: tf.nn.dropout(x, 0.5), lambda: x + 1)


def switch_case(x, n):
    return tf.switch_case(n, [lambda: x, lambda: x * 3, lambda: tf.tanh(x)])


def nested_loops(x, n):
    def outer(i, total):
        _, inner = tf.while_loop(
            lambda j, _: j <= i,
            lambda j, y: (j + 1, tf.sin(y) + x * tf.cast(i, "float32")),
            (0, total),
        )
        return i + 1, inner

    return tf.while_loop(lambda i, _: i < n, outer, (0, x))


def gradient_through_nested_loops_and_branches(x, n):
    """TensorFlow 2 keeps lists and optionals inside lists for this, and makes zeros of them."""

    def turn(i, y):
        y = tf.cond(i > 0, lambda: tf.scan(lambda a, b: tf.tanh(a * b), y), lambda: tf.sin(y) * x)
        return i + 1, y

    return tf.gradients(tf.while_loop(lambda i, _: i < n, turn, (0, x))[1], x)


def second_gradient_through_a_conditional(x, n):
    y = tf.cond(n > 1, lambda: tf.sin(x) * x, lambda: tf.exp(x) * x)
    return tf.gradients(tf.gradients(y * y, x)[0] ** 2 + y, x)


def conditional_in_loop_in_conditional(x, n):
    def body(i, y):
        return i + 1, tf.cond(tf.equal(i % 2, 0), lambda: y + x, lambda: y * 0.5)

    return tf.cond(n > 1, lambda: tf.while_loop(lambda i, _: i < n, body, (0, x))[1], lambda: -x)


def loop_that_ends_on_the_data(x, n):
    return tf.while_loop(lambda y: tf.reduce_sum(y) < 900, lambda y: [y * 1.5], [tf.abs(x)])


def loop_that_grows_and_swaps(x, n):
    def body(i, rows, a, b):
        return i + 1, tf.concat([rows, a], 0), b, a

    shapes = (tf.TensorShape([]), tf.TensorShape(None), x.shape, x.shape)
    return tf.while_loop(lambda i, *_: i < n, body, (0, x, x, -x), shapes)


def loop_that_updates_variables(x, n):
    total = v1.Variable(0.0, use_resource=True)

    def body(i):
        with tf.control_dependencies([total.assign_add(tf.reduce_sum(x))]):
            return [i + 1]

    with tf.control_dependencies(tf.nest.flatten(tf.while_loop(lambda i: i < n, body, [0]))):
        return total.read_value()


def map_and_scan(x, n):
    return tf.map_fn(tf.nn.softmax, x), tf.scan(lambda a, row: a * 0.5 + row, x, reverse=True)


def dynamic_rnn(x, n):
    """An LSTM over sequences of different lengths, laid out as `tf.nn.dynamic_rnn` does it."""
    weights = v1.Variable(floats(9, 20, low=-1, high=1), use_resource=False)
    lengths = tf.minimum(tf.stack([3, tf.abs(n)]), 3)
    steps = tf.TensorArray(tf.float32, 3).unstack(tf.transpose(x, [1, 0, 2]))

    def step(time, outputs, cell, hidden):
        gates = tf.split(tf.concat([steps.read(time), hidden], 1) @ weights, 4, 1)
        next_cell = cell * tf.sigmoid(gates[2] + 1) + tf.sigmoid(gates[0]) * tf.tanh(gates[1])
        output = tf.tanh(next_cell) * tf.sigmoid(gates[3])
        over = time >= lengths
        kept = v1.where(over, cell, next_cell), v1.where(over, hidden, output)
        return time + 1, outputs.write(time, v1.where(over, zeros, output)), *kept

    zeros = tf.zeros([tf.shape(x)[0], 5])
    start = 0, tf.TensorArray(tf.float32, 3), zeros, zeros
    _, outputs, *state = tf.while_loop(lambda t, *_: t < tf.reduce_max(lengths), step, start)
    return outputs.stack(), state


def gradient_through_loops(x, n):
    return tf.gradients(tf.reduce_sum(nested_loops(x, n)[1]), x)


def gradient_that_waits_for_its_loss(x, n):
    loss = tf.identity(
        tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, tf.sin(y) * x), (0, x))[1]
    )
    with tf.control_dependencies([loss]):
        return tf.gradients(loss, x)


def gradient_through_a_conditional(x, n):
    return tf.gradients(tf.cond(n > 2, lambda: tf.sin(x) * x, lambda: tf.exp(x)), x)


def functions_with_several_outputs(x, n):
    @Defun(tf.float32)
    def pair(y):
        return y + 1, y * 2

    @Defun(tf.float32)
    def difference(y):
        first, second = pair(y)
        return second - 3 * first

    @tf.function
    def best(y):
        top = tf.math.top_k(tf.split(y, 2, axis=2)[1])
        return top.indices, top.values

    return difference(x), best(x)


def gated_gradient_of_a_first_state(x, n):
    def body(i, y):
        return i + 1, tf.scan(lambda state, row: tf.tanh(state + row), y, x[0])

    y = tf.while_loop(lambda i, _: i < n, body, (0, x))[1]
    return tf.gradients(y * y, x, gate_gradients=True)


def batched_function(x, n):
    return tf.nondifferentiable_batch_function(1, 2, 1)(lambda rows: tf.tanh(rows) * 2)(x)


GRAPHS = [
    nested_conditionals,
    constant_conditional,
    switch_case,
    nested_loops,
    conditional_in_loop_in_conditional,
    loop_that_ends_on_the_data,
    loop_that_grows_and_swaps,
    loop_that_updates_variables,
    map_and_scan,
    dynamic_rnn,
    gradient_through_loops,
    gradient_that_waits_for_its_loss,
    gradient_through_a_conditional,
    gradient_through_nested_loops_and_branches,
    second_gradient_through_a_conditional,
    gated_gradient_of_a_first_state,
    functions_with_several_outputs,
    batched_function,
]


@pytest.mark.parametrize("generation", [control_flow_v1, nullcontext], ids=["tf1", "tf2"])
@pytest.mark.parametrize("build", GRAPHS)
def test_graph_matches_a_session(build, generation, tmp_path):
    with tf.Graph().as_default() as graph, generation():
        x, n = v1.placeholder(tf.float32, [None, 3, 4], "x"), v1.placeholder(tf.int32, [], "n")
        fetches = [tensor.name for tensor in tf.nest.flatten(build(x, n))]
        initialize = v1.global_variables_initializer().name
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model = runtime.load(tmp_path / "graph.pb")
    with v1.Session(graph=graph) as session:
        session.run(initialize)
        model.run(initialize)
        # The repeats are recorded and replayed, and the calls after them leave the recorded path.
        for seed, count in enumerate([4, 4, 4, 4, 2, 0, -1, 1, 5]):
            feeds = {"x:0": floats(2, 3, 4, seed=seed) / (1 + seed), "n:0": count}
            for ours, theirs in zip(
                model.run(fetches, feeds), session.run(fetches, feeds), strict=True
            ):
                np.testing.assert_allclose(ours, np.asarray(theirs), 1e-4, 1e-5, strict=True)
