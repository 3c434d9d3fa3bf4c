"""Keras models with random weights, exported as SavedModels, for tests and benchmarks."""

import numpy as np

import tests.support.environment  # noqa: F401

# isort: split
import keras
import tensorflow as tf
from keras import layers

WORDS = [
    "the",
    "quick",
    "brown",
    "fox",
    "jumps",
    "over",
    "a",
    "lazy",
    "dog",
    "while",
    "seven",
    "wizards",
    "box",
]


def mlp():
    hidden = [layers.Dense(128, activation="relu") for _ in range(3)]
    return keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, activation="softmax")])


def lstm():
    return keras.Sequential([keras.Input((50, 32)), layers.LSTM(64), layers.Dense(10)])


def bidirectional_gru():
    return keras.Sequential(
        [
            keras.Input((40,), dtype="int32"),
            layers.Embedding(1000, 48, mask_zero=True),
            layers.Bidirectional(layers.GRU(96, return_sequences=True)),
            layers.Bidirectional(layers.GRU(32)),
            layers.Dense(3, activation="softmax"),
        ]
    )


def encoder(depth=6, width=384, heads=6, length=128):
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(1000, width)(tokens)
    for _ in range(depth):
        attended = layers.MultiHeadAttention(heads, width // heads)(x, x)
        x = layers.LayerNormalization()(x + attended)
        expanded = layers.Dense(4 * width, activation="gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(width)(expanded))
    return keras.Model(tokens, x)


def unet():
    def block(x, filters):
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same")(x)
            x = layers.ReLU()(layers.BatchNormalization()(x))
        return x

    image = keras.Input((128, 128, 3))
    first = block(image, 16)
    second = block(layers.MaxPooling2D()(first), 32)
    x = block(layers.MaxPooling2D()(second), 64)
    x = layers.Conv2DTranspose(32, 3, strides=2, padding="same")(x)
    x = block(layers.concatenate([x, second]), 32)
    x = block(layers.concatenate([layers.UpSampling2D()(x), first]), 16)
    return keras.Model(image, layers.Conv2D(2, 1, activation="sigmoid")(x))


def text_classifier():
    vectorize = layers.TextVectorization(output_sequence_length=12, vocabulary=WORDS[:-2])
    return keras.Sequential(
        [
            keras.Input((1,), dtype="string"),
            vectorize,
            layers.Embedding(len(WORDS), 16),
            layers.Conv1D(16, 3, activation="relu"),
            layers.GlobalMaxPooling1D(),
            layers.Dense(2),
        ]
    )


def _application(name):
    return lambda: getattr(keras.applications, name)(weights=None, classifier_activation=None)


BUILDERS = {
    "mlp": mlp,
    "lstm": lstm,
    "encoder": encoder,
    "resnet50": _application("ResNet50"),
    "mobilenet_v2": _application("MobileNetV2"),
    "efficientnet_b0": _application("EfficientNetB0"),
    "unet": unet,
    "bidirectional_gru": bidirectional_gru,
    "text_classifier": text_classifier,
}


def example(shape, dtype, batch=1):
    """A seeded input for a model whose input has this shape and dtype."""
    random = np.random.default_rng(batch)
    shape = (batch, *shape[1:])
    if dtype == np.dtype(object):
        lines = [" ".join(random.choice(WORDS, 9)).title().encode() + b"!" for _ in range(batch)]
        return np.array(lines, dtype=object).reshape(shape)
    if dtype == np.int32:
        return random.integers(0, 20, shape, dtype=np.int32)
    return random.standard_normal(shape, dtype=np.float32)


def export(name, folder):
    """Builds the model called `name` and writes it to `folder`."""
    keras.utils.set_random_seed(0)
    model = BUILDERS[name]()
    make_weights_matter(model)
    model.export(folder, verbose=False)


def make_weights_matter(model, batch=None):
    """Fresh biases are zero, and a deep net's signal fades to nothing: either would hide faults."""
    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("bias", "beta", "gamma"):
            weight.assign(weight + random.normal(0, 0.1, weight.shape).astype("float32"))
    norms = [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
    if norms:
        batch = example(model.input_shape, np.float32, batch=2) if batch is None else batch
        model(tf.constant(batch), training=True)
