"""TensorFlow's tensors as leaves, its manager's folders, and its reading of ours."""

import dataclasses
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import fsio
from fsio import checkpoint
from fsio.checkpoint import Manager, Shard
from fsio.checkpoint.trees import flattening
from tests.support.runs import fill, on_ranks, tree_of

VALUE = "w/.ATTRIBUTES/VARIABLE_VALUE"


@pytest.mark.parametrize(
    "value",
    [
        tf.constant([1.5, 2], tf.bfloat16),
        tf.constant(3),
        tf.constant([b"a\0", b""]),
        tf.constant(b"a\0"),
        tf.constant([1, 2], tf.qint8),
    ],
    ids=lambda value: value.dtype.name,
)
def test_tensors_and_variables_come_back(tmp_path, value):
    checkpoint.save(tmp_path / "a", [value, tf.Variable(value)])
    blank = tf.zeros(value.shape, value.dtype)
    variable = tf.Variable(blank)

    liked = checkpoint.load(tmp_path / "a", like=[tf.TensorSpec.from_tensor(value), variable])
    filled = checkpoint.load(tmp_path / "a", into=[blank, variable])

    assert filled[1] is variable is not liked[1]
    assert isinstance(liked[1], tf.Variable)
    for found in [*liked, *filled]:
        assert found.dtype == value.dtype
        assert repr(found.numpy()) == repr(value.numpy())


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
def test_a_variable_is_not_copied_on_the_way_out(dtype):
    variable = tf.Variable(tf.ones(10_000, dtype))
    first, second = (flattening.flatten(variable)[1]["value"].array for _ in range(2))
    assert np.shares_memory(first, second)


def test_a_keras_models_variables_are_filled(tmp_path):
    first, second = (keras.Sequential([keras.Input([3]), keras.layers.Dense(2)]) for _ in range(2))
    checkpoint.save(tmp_path / "a", first.variables)
    checkpoint.load(tmp_path / "a", into=second.variables)
    np.testing.assert_equal(second.get_weights(), first.get_weights())


def test_tensors_with_a_structure_of_their_own_are_refused(tmp_path):
    for leaf in (tf.ragged.constant([[1], []]), tf.sparse.eye(2), tf.TensorSpec([2])):
        with pytest.raises(fsio.InvalidArgumentError, match="'w'"):
            checkpoint.save(tmp_path / "a", {"w": leaf})


@dataclasses.dataclass
class Masked:
    mask: object
    value: tf.Tensor

    def __tf_flatten__(self):
        return (self.mask,), (self.value,)

    @classmethod
    def __tf_unflatten__(cls, metadata, components):
        return cls(*metadata, *components)


def test_tensorflows_flatten_protocol_is_honoured(tmp_path):
    checkpoint.save(tmp_path / "a", {"m": Masked(print, tf.constant([1, 2]))})

    restored = checkpoint.load(tmp_path / "a", like={"m": Masked(len, tf.constant([0, 0]))})

    assert restored["m"].mask is len
    assert [leaf.numpy().tolist() for leaf in tf.nest.flatten(restored)] == [[1, 2]]
    assert checkpoint.load(tmp_path / "a")["m"][0].tolist() == [1, 2]


def test_tensorflow_finds_and_reads_each_incremental_step_of_a_moved_run(tmp_path):
    frozen = np.arange(50_000.0)
    with Manager(tmp_path / "old", keep_last=2, incremental=True) as manager:
        for step in (8, 9, 10):
            manager.save(step, tree_of(step) | {"frozen": frozen})
    folder = str(shutil.move(tmp_path / "old", tmp_path / "new"))

    assert tf.train.latest_checkpoint(folder) == f"{folder}/ckpt-10"
    adopted = tf.train.CheckpointManager(tf.train.Checkpoint(), folder, 5).checkpoints
    assert adopted == [f"{folder}/ckpt-9", f"{folder}/ckpt-10"]
    for step, prefix in zip((9, 10), adopted, strict=True):
        np.testing.assert_array_equal(tf.train.load_variable(prefix, "frozen"), frozen)
        np.testing.assert_array_equal(tf.train.load_variable(prefix, "w"), tree_of(step)["w"])


@pytest.mark.parametrize("name", ["ckpt", "model.ckpt"])
def test_a_run_goes_on_from_tensorflows_manager(tmp_path, name):
    weight = tf.Variable(0.0)
    root = tf.train.Checkpoint(w=weight)
    root.write(str(tmp_path / f"{name}-1"))  # As one that its manager has set aside for good.
    theirs = tf.train.CheckpointManager(root, str(tmp_path), 2, checkpoint_name=name)
    for step in (2, 3, 4):
        weight.assign(step)
        theirs.save(step)

    with Manager(tmp_path, keep_last=2) as manager:
        step, tree = manager.restore()
        assert (step, tree[VALUE]) == (4, 4.0)
        manager.save(5, tree)
        assert manager.steps() == [1, 4, 5]

    assert Manager(tmp_path).restore()[0] == 5
    assert tf.train.latest_checkpoint(str(tmp_path)) == str(tmp_path / f"{name}-5")
    root.read(str(tmp_path / f"{name}-5")).expect_partial()
    assert [step.number for step in checkpoint.list_steps(tmp_path)] == [1, 4, 5]


def test_tensorflow_follows_a_run_that_went_back_and_reads_what_it_left(tmp_path):
    fill(tmp_path, [1, 5, 9])
    with Manager(tmp_path) as manager:
        manager.restore(1)
        manager.save(2, tree_of(2))

    assert tf.train.latest_checkpoint(str(tmp_path)) == f"{tmp_path}/ckpt-2"
    left = tf.train.load_variable(f"{tmp_path}/ckpt-abandoned-1/ckpt-9", "w")
    np.testing.assert_array_equal(left, tree_of(9)["w"])


def test_convert_mends_slices_that_tensorflow_cannot_join(tmp_path):
    whole = np.arange(4, dtype=np.float16)

    def save(group):
        part = Shard(whole[2 * group.rank :][:2], [2 * group.rank], [4])
        checkpoint.save(tmp_path / "sliced", {"w": part}, group=group)

    assert on_ranks(2, save) == [None, None]
    with pytest.raises(ValueError, match="half"):
        tf.train.load_variable(str(tmp_path / "sliced"), "w")

    checkpoint.convert(tmp_path / "sliced", tmp_path / "whole")

    np.testing.assert_array_equal(tf.train.load_variable(str(tmp_path / "whole"), "w"), whole)


def test_tensors_that_only_happen_to_share_a_buffer_are_not_tied(tmp_path):
    start = tf.ones(10_000)
    checkpoint.save(tmp_path / "m", [start, tf.Variable(start), tf.Variable(start)])
    a, b, c = checkpoint.load(tmp_path / "m")
    assert not (np.shares_memory(a, b) or np.shares_memory(b, c))


def test_a_run_that_tensorflow_took_back_resumes_where_tensorflow_would(tmp_path):
    theirs = tf.train.CheckpointManager(tf.train.Checkpoint(w=tf.Variable(0.0)), tmp_path, 5)
    for step in (10, 20, 30, 11):
        theirs.save(step)
    assert tf.train.latest_checkpoint(tmp_path).endswith(f"-{Manager(tmp_path).restore()[0]}")
    assert Manager(tmp_path).restore(30)[0] == 30
    assert fill(tmp_path, [12], keep_last=2) == [11, 12]
    assert [s.number for s in checkpoint.list_steps(tmp_path / "ckpt-abandoned-1")] == [20, 30]
