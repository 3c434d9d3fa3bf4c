import copy
import operator
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fsio
from fsio import checkpoint, runtime
from fsio.runtime import Tensor, Variable, ops

X = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)
OPERATORS = "add sub mul truediv floordiv mod pow lt le gt ge eq ne"


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (1, np.int32),
        ([2**40], np.int64),
        ([1, 2.5], np.float32),
        (np.zeros(2), np.float64),
        (np.zeros(2, ">i2"), np.int16),
        (True, bool),
        (["a", b"b"], object),
    ],
)
def test_types_are_tensorflows(value, dtype):
    assert Tensor(value).dtype == dtype


@pytest.mark.parametrize("kind", [Tensor, Variable])
@pytest.mark.parametrize("name", OPERATORS.split())
@pytest.mark.parametrize("other", [2, 1.5, np.float32([1, 2, 3, 4])])
def test_operators_work_from_either_side(kind, name, other):
    apply, x = getattr(operator, name), X / 8
    for actual, expected in (
        (apply(kind(x), other), apply(x, other)),
        (apply(other, kind(x)), apply(other, x)),
    ):
        assert type(actual) is Tensor
        np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


def test_other_operators():
    np.testing.assert_array_equal(X[0].T @ Tensor(X[0]), X[0].T @ X[0])
    np.testing.assert_array_equal(Tensor(X) @ Variable(X[0].T), X @ X[0].T)
    np.testing.assert_array_equal(abs(-Tensor(X)), X)
    np.testing.assert_array_equal(~(Tensor(X) > 3) | (Tensor(X) > 9), (X <= 3) | (X > 9))
    np.testing.assert_array_equal(Tensor([1, 3]) / 2, [0.5, 1.5], strict=True)
    assert [int(y) for y in (+Tensor(6), Tensor(6) & 3, 3 | Tensor(6), Tensor(6) ^ 3)] == [
        6,
        2,
        7,
        5,
    ]
    assert (Tensor([True, False]) ^ True).numpy().tolist() == [False, True]
    assert "ab"[Variable(1)] == "b"
    assert [float(x) for x in Tensor([1.0, 2.0])] == [1, 2]
    assert f"{Tensor(0.25):.1e}" == "2.5e-01"


@given(st.data())
def test_indexing_is_numpys(data):
    subscript = data.draw(arrays.basic_indices(X.shape, allow_newaxis=True))
    np.testing.assert_array_equal(Tensor(X)[subscript], X[subscript], strict=True)


def test_indexing_by_tensors_masks_and_lists():
    x = Tensor(X)
    np.testing.assert_array_equal(x[Tensor(1), : Tensor(2)], X[1, :2])
    np.testing.assert_array_equal(x[x > 20], X[X > 20])
    np.testing.assert_array_equal(x[[1, 1, 0]], X[[1, 1, 0]])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: Tensor(b"\0" * 7, "float32", (2,)), "7 bytes"),
        (lambda: Tensor([1.0], shape=(3,)), "1 elements"),
        (lambda: Tensor(np.lib.stride_tricks.as_strided(np.zeros(2), (3,), (8,))), "too small"),
        (lambda: Tensor([[1], [2, 3]]), "not a tensor"),
        (lambda: Tensor(1, "float33"), "float33"),
        (lambda: Tensor([1]) * 1.5, "cannot hold"),
        (lambda: Tensor([1.0]) + Tensor([1]), "float32 and int32"),
        (lambda: Tensor(X) + Tensor([1.0, 2.0]), "Add"),
        (lambda: Tensor(X)[5], "out of bounds"),
        (lambda: Tensor(X)[:, [0, 1]], "GatherV2"),
        (lambda: Variable(X).assign(X[0]), r"cannot take float32\[3, 4\]"),
        (lambda: operator.isub(Variable(X), 1), "assign_sub"),
        (lambda: Tensor(Tensor(1.5), "int32"), "cannot hold"),
        (lambda: ops.MatMul(X[0]), r"MatMul.*\(a, b\)"),
        (lambda: ops.Relu(X, slope=2), "slope"),
        (lambda: ops.Matmul, "MatMul"),
        (lambda: ops.While, "plain Python"),
        (lambda: ops.AssignVariableOp(Tensor(X), X), "needs a Variable"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(fsio.Error, match=message):
        action()


@pytest.mark.parametrize("kind", [Tensor, Variable])
def test_nothing_outside_can_change_one(kind):
    source = X.copy()
    made = kind(source)
    source[...] = 0
    made.numpy()[...] = 0
    np.array(made)[...] = 0
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(made)[...] = 0
    np.testing.assert_array_equal(made, X)


def test_dlpack_shares_memory_both_ways():
    source = X.copy()
    assert np.shares_memory(runtime.from_dlpack(source), source)
    assert np.shares_memory(np.from_dlpack(own := Tensor(X)), own)
    np.testing.assert_array_equal(np.from_dlpack(Tensor(X)[::-1]), X[::-1])
    np.testing.assert_array_equal(np.from_dlpack(Variable(X)), X)


def test_ops_take_lists_names_and_python_values():
    x = Tensor(X)
    for joined in (
        ops.ConcatV2([x, X], 0),
        ops.ConcatV2(x, x, 0),
        ops.ConcatV2(values=[x, x], axis=0),
    ):
        np.testing.assert_array_equal(joined, np.concatenate([X, X]))
    assert ops.Sum(input=x, axis=[1, 2]).shape == (2,)
    assert ops.Reshape(x, [ops.Shape(x)[0], -1]).shape == (2, 12)
    assert ops.TopKV2(x[0, 0], 1).indices.numpy().tolist() == [3]
    assert ops.Cast(x, DstT="bfloat16").dtype.name == "bfloat16"
    assert ops.OneHot([1], 3, 1, 0.0).dtype == np.float32
    assert ops.Log(0.0).numpy() == -np.inf


def test_a_value_once_read_outlives_an_assignment():
    variable = Variable(initial_value=[1.0, 2.0])
    before, twin = variable.read_value(), copy.deepcopy(variable)
    variable.assign([5, 6]).assign_add([1, 1]).assign_sub(Tensor([2.0, 2.0]))
    assert [x.numpy().tolist() for x in (variable, before, twin)] == [[4, 5], [1, 2], [1, 2]]
    assert copy.deepcopy(before).numpy().tolist() == [1, 2]


def test_both_are_checkpoint_leaves(tmp_path):
    checkpoint.save(tmp_path / "c", {"v": Variable(X), "t": Tensor(2 * X)})
    blank = {"v": Variable(0 * X), "t": Tensor(0 * X)}
    made = checkpoint.load(tmp_path / "c", like=blank)
    assert [type(leaf) for leaf in made.values()] == [Variable, Tensor]
    np.testing.assert_array_equal(made["t"], 2 * X)
    np.testing.assert_array_equal(blank["v"], 0 * X)
    checkpoint.load(tmp_path / "c", into=blank)
    np.testing.assert_array_equal(blank["v"], X)


def test_inference_imports_none_of_it(tmp_path):
    w = Variable(2.0)
    runtime.export(tmp_path, runtime.function(lambda x: x * w, x=runtime.TensorSpec([])))
    script = (
        "import sys; from fsio import runtime;"
        "runtime.load(sys.argv[1]).signatures['serving_default'](x=1);"
        "sys.exit('fsio.runtime.eager' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
