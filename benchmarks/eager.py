"""Eager training steps on our tape and on TensorFlow's: forward, backward and update."""

from itertools import pairwise

import numpy as np

import tests.support.environment  # noqa: F401
from benchmarks.harness import race, report
from fsio import runtime

# The batch size, the widths of the layers, and the steps in one timed turn.
JOBS = [(32, (16, 32, 32, 4), 100), (64, (64, 128, 128, 10), 100), (128, (784, 256, 256, 10), 30)]


def trainer(library, relu, loss_of, batch, widths, steps):
    """Returns a function that takes `steps` steps of SGD, and returns the last loss."""
    random = np.random.default_rng(0)
    x = library.Variable(random.standard_normal((batch, widths[0]), np.float32)).read_value()
    labels = library.Variable(random.integers(0, widths[-1], batch)).read_value()
    layers = [
        (
            library.Variable(random.standard_normal((rows, columns), np.float32) / rows**0.5),
            library.Variable(np.zeros(columns, np.float32)),
        )
        for rows, columns in pairwise(widths)
    ]
    variables = [variable for layer in layers for variable in layer]

    def train():
        for _ in range(steps):
            with library.GradientTape() as tape:
                hidden = x
                for weights, bias in layers[:-1]:
                    hidden = relu(hidden @ weights + bias)
                loss = loss_of(hidden @ layers[-1][0] + layers[-1][1], labels)
            for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
                variable.assign_sub(0.01 * gradient)
        return float(loss)

    return train


def main():
    import tensorflow as tf

    ops = runtime.ops

    def our_loss(logits, labels):
        return ops.Mean(ops.SparseSoftmaxCrossEntropyWithLogits(logits, labels).loss, 0)

    def their_loss(logits, labels):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    for batch, widths, steps in JOBS:
        contenders = {
            "fsio": trainer(runtime, ops.Relu, our_loss, batch, widths, steps),
            "tensorflow": trainer(tf, tf.nn.relu, their_loss, batch, widths, steps),
        }
        np.testing.assert_allclose(*(train() for train in contenders.values()), rtol=1e-3)
        seconds = {name: total / steps for name, total in race(contenders).items()}
        report(f"MLP {'-'.join(map(str, widths))}, batch {batch}: one step", seconds)


if __name__ == "__main__":
    main()
