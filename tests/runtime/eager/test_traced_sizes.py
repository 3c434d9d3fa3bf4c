"""A traced function gives what the eager one does, in the shapes that it said it would."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fsio
from fsio import runtime
from fsio.runtime import Tensor, TensorSpec, ops
from tests.support.depth import trials
from tests.support.op_cases import floats


def rows(x):
    return ops.Shape(x)[0]


def pooled(x, k):
    window = {"ksize": [1, k, 1, 1], "strides": [1, k, 1, 1], "padding": "SAME"}
    return ops.MaxPool(x[None, :, :, None], **window)[0, :, :, 0]


# Each takes a matrix and a number from 1 to 70, and gives a matrix.
STEPS = [
    lambda x, k: ops.Pad(x, [[0 * rows(x), -rows(x) % k], [0, 0]]),
    lambda x, k: ops.Fill([rows(x) // k, ops.Shape(x)[1]], 1.0),
    lambda x, k: ops.Fill([ops.Minimum(rows(x), k), 2], 1.0),
    lambda x, k: ops.Tile(x, [1 + rows(x) // k % 2, 1]),
    lambda x, k: ops.Slice(x, [0, 0], [ops.Minimum(rows(x), k), -1]),
    lambda x, k: ops.Reshape(x, [rows(x), -1]),
    lambda x, k: ops.Reshape(x, [-1, 1]),
    lambda x, k: ops.Reshape(x, ops.ReverseV2(ops.Shape(x), [0])),
    lambda x, k: ops.Reshape(ops.Pack([x, x], axis=1), [rows(x), -1]),
    lambda x, k: ops.Reshape(ops.Squeeze(x), [-1, 1]),
    lambda x, k: ops.Transpose(x, [1, 0]),
    lambda x, k: ops.ConcatV2([x, x], k % 2),
    lambda x, k: ops.Sum(x, k % 2, keep_dims=True),
    lambda x, k: ops.MatMul(x, x, transpose_a=True),
    lambda x, k: ops.Einsum([x, x], equation="ij,ik->jk"),
    lambda x, k: ops.GatherV2(x, ops.Range(0, rows(x), k), 0),
    lambda x, k: ops.OneHot(ops.Range(0, rows(x), 1), 1 + rows(x) // k, 1.0, 0.0),
    lambda x, k: ops.TopKV2(x, ops.Shape(x)[1] // 2).values,
    lambda x, k: ops.SplitV(x, [rows(x) // k, -1], 0, num_split=2)[k % 2],
    lambda x, k: ops.Unique(ops.Reshape(ops.Floor(x), [-1]))[0][:, None],
    lambda x, k: x[ops.Sum(x, 1) > 0],
    lambda x, k: x + ops.Sum(x, 0),
    lambda x, k: x[:k],
    lambda x, k: x[k:],
    lambda x, k: x[-k:],
    lambda x, k: x[:, ::k],
    lambda x, k: x[: rows(x) % k],
    pooled,
]
SIZES = st.integers(0, 5) | st.integers(0, 140)


@settings(max_examples=trials(50), derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 70)), min_size=1, max_size=4),
    st.tuples(st.none() | st.integers(1, 5), st.none() | st.integers(1, 5)),
    st.lists(st.tuples(SIZES, st.integers(1, 7)), min_size=3, max_size=3),
)
def test_traced_against_eager(program, spec, trials):
    shapes = []

    def function(x):
        shapes.append([])
        for step, k in program:
            x = step(x, k)
            shapes[-1].append(x.shape)
        return x

    traced = runtime.function(function, x=TensorSpec(spec))
    for trial in trials:
        x = floats(*(size or free for size, free in zip(spec, trial, strict=True)))
        try:
            expected = function(Tensor(x))
        except fsio.InvalidArgumentError:
            assume(False)
        np.testing.assert_allclose(traced(x), expected, 1e-4, 1e-4, strict=True)
        for claimed, actual in zip(shapes[0], shapes[-1], strict=True):
            assert all(size in (None, real) for size, real in zip(claimed, actual, strict=True))
            assert (
                None in spec or None not in claimed or {STEPS[19], STEPS[20]} & dict(program).keys()
            )


def test_a_network_keeps_the_sizes_that_follow():
    def network(x):
        y = ops.Conv2D(x, floats(3, 3, 3, 8), strides=[1, 2, 2, 1], padding="SAME")
        y = ops.MaxPool(ops.Relu(y), ksize=[1, 2, 2, 1], strides=[1, 2, 2, 1], padding="VALID")
        flat = ops.Reshape(y, [rows(x), -1])
        return y, flat, ops.Softmax(flat @ floats(flat.shape[1], 10))

    outputs = runtime.function(network, x=TensorSpec((None, 28, 28, 3))).outputs
    assert [y.shape for y in outputs.values()] == [(None, 7, 7, 8), (None, 392), (None, 10)]


def test_a_rank_that_may_vary_is_checked_only_if_the_function_relies_on_it():
    spec = TensorSpec((None, 3))
    assert runtime.function(lambda x: ops.Squeeze(x), x=spec)(floats(1, 3)).shape == (3,)
    relying = runtime.function(lambda x: x * ops.Squeeze(x).ndim, x=spec)
    np.testing.assert_allclose(relying(floats(2, 3)), 2 * floats(2, 3))
    with pytest.raises(fsio.InvalidArgumentError, match="rank 2"):
        relying(floats(1, 3))
