"""Whole Keras models give TensorFlow's answers, on the first call and when replayed."""

import numpy as np
import pytest
import tensorflow as tf

from fsio import runtime
from tests.support import keras_models


@pytest.mark.parametrize("name", keras_models.BUILDERS)
def test_export_matches_tensorflow(name, tmp_path):
    keras_models.export(name, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    ours = runtime.load(tmp_path).signatures["serving_default"]
    ((key, port),) = ours.inputs.items()
    x = keras_models.example(port.shape, port.dtype, batch=4)
    (expected,) = (y.numpy() for y in loaded.signatures[ours.name](**{key: x}).values())
    assert np.ptp(expected, axis=0).max() > 1e-3, "the model must depend on its input"

    def answer(rows):
        (y,) = ours({key: x[rows]}).values()
        return y

    one_by_one = np.concatenate([answer([row]) for row in range(4)])
    for actual in (answer(slice(None)), one_by_one):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * np.abs(expected).max())
    np.testing.assert_array_equal(answer([0]), one_by_one[:1])
