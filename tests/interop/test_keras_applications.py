"""Each family of `keras.applications`, from a `.keras` file. It takes minutes, so it is opt-in."""

import os

import keras
import numpy as np
import pytest

from fsio import runtime
from tests.support.keras_models import example, make_weights_matter

SMALLEST = {
    **dict.fromkeys(["ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0"], 32),
    **dict.fromkeys(["MobileNet", "MobileNetV2", "MobileNetV3Small", "NASNetMobile"], 32),
    **dict.fromkeys(["ResNet50", "ResNet50V2", "VGG16"], 32),
    "InceptionResNetV2": 75,
    "InceptionV3": 75,
    "Xception": 71,
}


@pytest.mark.skipif(not os.environ.get("FSIO_TEST_SLOW"), reason="FSIO_TEST_SLOW is not set")
@pytest.mark.parametrize(("name", "size"), SMALLEST.items())
def test_a_family_gives_the_answers_of_keras(name, size, tmp_path):
    keras.utils.set_random_seed(0)
    shape = (size, size, 3)
    settings = {"weights": None, "classes": 10, "classifier_activation": None}
    model = getattr(keras.applications, name)(input_shape=shape, **settings)
    scale = 100 if name.startswith(("ConvNeXt", "Efficient", "MobileNetV3")) else 1
    x = example((None, *shape), np.float32, batch=16) * scale
    for layer in model.layers:
        if type(layer).__name__ == "LayerScale":  # It starts near zero, which hides its branch.
            layer.gamma.assign(np.full(layer.gamma.shape, 0.5))
        if name == "VGG16" and hasattr(layer, "kernel"):  # It has no normalization.
            layer.kernel.assign(layer.kernel * 1.6)
    make_weights_matter(model, x)
    model.save(path := tmp_path / "model.keras")
    expected = np.asarray(model(x[:3], training=False))
    spread = expected.std(0).mean()
    assert spread > 1e-3 * abs(expected).max()  # The answer depends on the image.
    np.testing.assert_allclose(runtime.load(path)(x[:3]), expected, rtol=0, atol=0.01 * spread)
    path.unlink()
