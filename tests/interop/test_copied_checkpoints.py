"""TensorFlow reads what `fsio cp` renamed and recounted."""

import os

import numpy as np
import pytest
import tensorflow as tf

import fsio
from fsio.checkpoint.tools import copying

VALUES = {"a": np.arange(6.0).reshape(3, 2), "b": np.arange(4)}


def save_in_two_shards(prefix, version):
    v1 = tf.compat.v1
    os.mkdir(os.path.dirname(prefix))
    with tf.Graph().as_default():
        for device, (name, value) in enumerate(VALUES.items()):
            with tf.device(f"/cpu:{device}"):
                v1.Variable(value, name=name)
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(v1.global_variables_initializer())
            v1.train.Saver(sharded=True, write_version=version).save(session, prefix)


def assert_readable(pattern):
    reader = tf.train.load_checkpoint(pattern)
    for name, value in VALUES.items():
        np.testing.assert_array_equal(reader.get_tensor(name), value)


def test_a_sharded_bundle_copied_over_another(tmp_path):
    save_in_two_shards(source := f"{tmp_path}/from/model", version=2)
    for _ in range(2):
        copying.copy(source, f"{tmp_path}/to/best", overwrite=True)
        assert_readable(f"{tmp_path}/to/best")
    shards = [f"best.data-0000{n}-of-00003" for n in range(2)]
    assert fsio.listdir(tmp_path / "to") == [*shards, "best.index", "best.meta"]


def test_v1_shards_move_together_and_are_never_replaced_piecemeal(tmp_path):
    save_in_two_shards(source := f"{tmp_path}/from/model", version=1)
    copying.copy(source, f"{tmp_path}/to/best")
    assert_readable(f"{tmp_path}/to/best-?????-of-00002")
    with pytest.raises(fsio.FailedPreconditionError, match="remove this first"):
        copying.move(source, f"{tmp_path}/to/best", overwrite=True)
    copying.move(source, f"{tmp_path}/to/other")
    assert fsio.listdir(tmp_path / "from") == ["checkpoint"]
