"""Small models that between them use each kind of layer, for Keras 3 and for tf_keras.

Each case takes the library and returns its inputs and outputs, or a model.
"""

import numpy as np
import tensorflow as tf

CASES = {}
WORDS = ["the", "a", "cat", "dog", "sat", "on", "mat", "naïve"]


def case(*majors, formats=("keras", "h5")):
    def register(build):
        for major in majors:
            CASES[f"{build.__name__}-{major}"] = build, major, formats
        return build

    return register


def feed(shape, dtype, batch=3):
    """Integers and sequences have zeros at their ends and inside, for masks to find."""
    random = np.random.default_rng(len(shape) + sum(filter(None, shape)))
    shape = [shape[0] or batch, *(size or 7 for size in shape[1:])]
    if dtype == "string":
        lines = [" ".join(random.choice([*WORDS, "Zebra!", "The,"], n % 5)) for n in range(1, 99)]
        return np.array(lines[: np.prod(shape)], object).reshape(shape)
    x = random.integers(1, 9, shape) if "int" in dtype else random.normal(size=shape)
    if len(shape) == (2 if "int" in dtype else 3) and shape[1] > 3:
        x[0, -2:], x[1, 0], x[1, 2] = 0, 0, 0
    return x.astype(dtype)


def randomize(model):
    random = np.random.default_rng(0)
    for weight in model.weights:
        if (
            hasattr(weight, "assign")
            and "float" in str(weight.dtype)
            and None not in weight.shape
            and "idf" not in weight.name
        ):
            values = random.normal(0, 0.4, weight.shape)
            weight.assign(abs(values) + 0.5 if "var" in weight.name else values)
    for layer in model.layers:
        getattr(layer, "finalize_state", list)()  # Normalization keeps a copy of its weights.


@case(2, 3)
def dense(k):
    L, x = k.layers, k.Input((5, 4))
    names = set(dir(k.activations)) - {"get", "serialize", "deserialize", "threshold"}
    ys = [L.Dense(4, name)(x) for name in sorted(names) if not name.startswith("_")]
    ys += [L.ReLU(1.0, 0.1, 0.2)(x), L.ReLU(6.0)(x), L.LeakyReLU(0.1)(x), L.ELU(0.5)(x)]
    ys += [L.PReLU(shared_axes=[1])(x), L.Softmax(1)(x), L.Softmax([1, 2])(x), L.Dropout(0.5)(x)]
    ys += [L.EinsumDense("abc,cde->abde", (None, 2, 3), "relu", "de")(x)]
    ys += [L.EinsumDense("...x,xy->...y", 3, bias_axes="y")(x), L.Dense(2, L.LeakyReLU())(x)]
    return x, ys


@case(2, 3)
def convolutions(k):
    L, xs = k.layers, [k.Input((None, 4)), k.Input((9, None, 4)), k.Input((5, 6, 4, 2))]
    ys = [L.Conv1D(3, 3, padding="causal", dilation_rate=2)(xs[0]), L.Conv2D(4, 2, groups=2)(xs[1])]
    for rank, x in enumerate(xs, 1):
        for kind in f"Conv{rank}D", f"Conv{rank}DTranspose":
            ys += [getattr(L, kind)(3, 2, strides=3, activation="relu")(x)]
            ys += [getattr(L, kind)(3, 3, strides=2, padding="same", activation="softmax")(x)]
        for kind in "Max", "Average":
            ys += [getattr(L, f"{kind}Pooling{rank}D")(3, 2, "same")(x)]
            ys += [getattr(L, f"Global{kind}Pooling{rank}D")(keepdims=rank == 2)(x)]
        ys += [
            getattr(L, f"{n}{rank}D")(2 - (n == "Cropping"))(x)
            for n in ("UpSampling", "ZeroPadding", "Cropping")
        ]
    for rank, x in enumerate(xs[:2], 1):
        ys += [getattr(L, f"DepthwiseConv{rank}D")(3, strides=2, depth_multiplier=2)(x)]
        ys += [getattr(L, f"SeparableConv{rank}D")(3, 3, padding="same", dilation_rate=2)(x)]
    ys += [L.UpSampling2D((2, 3), interpolation=how)(xs[1]) for how in ("bilinear", "lanczos3")]
    return xs, [*ys, L.Conv3D(2, 2, dilation_rate=2)(xs[2])]


@case(3)
def channels_first(k):
    L, x, first = k.layers, k.Input((3, 8, 6)), {"data_format": "channels_first"}
    y = L.BatchNormalization(1)(L.Conv2D(4, 3, activation="softmax", **first)(x))
    y = L.Cropping2D(((1, 0), (0, 2)), **first)(L.ZeroPadding2D((1, 2), **first)(y))
    y = L.UpSampling2D(**first)(L.Conv2DTranspose(2, 2, **first)(y))
    return x, [L.Flatten(**first)(y), L.GlobalAveragePooling2D(**first)(y)]


@case(2, 3)
def normalizations(k):
    L, x, image = k.layers, k.Input((5, 4)), k.Input((3, 3, 4))
    ys = [L.BatchNormalization(1, center=False)(x), L.BatchNormalization(scale=False)(image)]
    ys += [L.LayerNormalization()(x), L.LayerNormalization([1, 2])(image), L.UnitNormalization()(x)]
    ys += [L.GroupNormalization(2)(image), L.Permute((2, 1))(x), L.Reshape((-1, 2))(x)]
    return [x, image], [*ys, L.RepeatVector(2)(L.Flatten()(x))]


@case(2, 3)
def merges(k):
    L, a, b = k.layers, k.Input((5, 4)), k.Input((5, 4), dtype="float64")
    kinds = L.Add, L.Subtract, L.Multiply, L.Average, L.Maximum, L.Minimum, L.Concatenate
    masked, other = L.Masking()(a), L.Dense(4)(b)
    pairs = [masked, other], [masked, L.Masking()(L.Permute((1, 2))(L.ReLU(threshold=1.0)(b)))]
    ys = [L.GlobalAveragePooling1D()(kind()(pair)) for kind in kinds for pair in pairs]
    row = L.GlobalMaxPooling1D()(a)
    ys += [L.Dot(2)([a, other]), L.Dot((1, 2), True)([row, other]), L.Dot(1)([row, row])]
    return [a, b], [*ys, L.Add()([row, other])]


@case(2, 3)
def recurrent(k):
    L, x, state = k.layers, k.Input((None, 4)), k.Input((3,))
    masked, both = L.Masking()(x), {"return_sequences": True, "return_state": True}
    ys = L.LSTM(3, go_backwards=True, **both)(masked, initial_state=[state, L.Dense(3)(state)])
    ys = [*ys, *L.GRU(3, reset_after=False, recurrent_activation="hard_sigmoid", **both)(masked)]
    ys += [L.GRU(2)(L.SimpleRNN(3, "relu", False, return_sequences=True)(masked))]
    ys += L.Bidirectional(L.LSTM(2, **both))(masked)
    back = L.GRU(2, go_backwards=True)
    ys += [L.Bidirectional(L.SimpleRNN(2), "ave", backward_layer=back)(masked)]
    ys += tf.nest.flatten(L.RNN([L.LSTMCell(2), L.GRUCell(3)], **both)(masked))
    return [x, state], [*ys, L.GRU(2)(L.TimeDistributed(L.Dense(2))(masked))]


@case(2, 3)
def masks_and_cells(k):
    L, x = k.layers, k.Input((5, 4))
    between = L.Rescaling(2.0, 1.0), L.Normalization(mean=1.0, variance=2.0), L.Identity()
    ys = [L.GlobalAveragePooling1D()(layer(L.Masking()(x))) for layer in between]
    y, states = L.LSTMCell(4)(x[:, 0], [x[:, 1], x[:, 2]])
    return x, [*ys, y, states[1], L.GRUCell(4)(x[:, 3], [y])[0]]


@case(2, 3)
def videos(k):
    L, x = k.layers, k.Input((3, 5, 4, 2))
    frame = k.Sequential([k.Input((5, 4, 2)), L.Conv2D(2, 2), L.BatchNormalization(), L.Flatten()])
    ys = L.ConvLSTM2D(2, (3, 2), return_sequences=True, return_state=True)(x)
    rows = L.ConvLSTM1D(2, 2, strides=2, padding="same")(L.Reshape((3, 5, 8))(x))
    return x, [*ys, rows, L.TimeDistributed(frame)(x)]


@case(2, 3)
def stateful(k):
    return k.Sequential([k.Input((4, 2), batch_size=2), k.layers.LSTM(3, stateful=True)])


@case(2, 3)
def attention(k):
    L, ids, other, image = (
        k.layers,
        k.Input((6,), dtype="int32"),
        k.Input((None, 4)),
        k.Input((2, 3, 4)),
    )
    embed = L.Embedding(9, 4, mask_zero=True)
    x = embed(ids)
    for _ in range(2):
        x = L.LayerNormalization()(
            L.Add()([x, L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)])
        )
    ys = [x, L.GlobalAveragePooling1D()(x)]
    wide = L.MultiHeadAttention(2, 3, 5, output_shape=(2, 2))
    ys += wide(other, embed(ids), return_attention_scores=True)
    ys += [L.MultiHeadAttention(1, 2, dropout=0.1)(embed(ids), other)]
    x = embed(ids)
    ys += [L.MultiHeadAttention(2, 2, attention_axes=axes)(image, image) for axes in (None, 2)]
    ys += [L.Attention(True)([x, other]), L.Attention(True, "concat")([other, x])]
    return [ids, other, image], [*ys, L.AdditiveAttention()([x, x], use_causal_mask=True)]


@case(3)
def newer_layers(k):
    L, x = k.layers, k.Input((6, 4))
    ys = [L.GroupQueryAttention(2, 4, 2, use_gate=True, sliding_window=2)(x, x)]
    ys += [L.MultiHeadAttention(2, 2, use_gate=True)(x, x), L.RMSNormalization()(x)]
    ys += [L.Pipeline([L.Rescaling(2.0), L.Dense(2)])(x)]
    ys += [L.AdaptiveAveragePooling1D(3)(x), L.AdaptiveMaxPooling1D(2)(x)]
    image, padded = L.Reshape((6, 2, 2))(x), {"pad_to_aspect_ratio": True, "fill_value": 2.0}
    ys += [L.Resizing(*size, **padded)(image) for size in ((4, 5), (9, 1))]
    return x, [*ys, L.BatchNormalization(renorm=True)(x), L.SpectralNormalization(L.Dense(2))(x)]


@case(2)
def older_layers(k):
    L, x, image = k.layers, k.Input((6, 4)), k.Input((3, 5, 4))
    ys = [L.LocallyConnected1D(2, 3, 2)(x), L.LocallyConnected2D(2, 2)(image)]
    ys += [L.Conv2DTranspose(2, 3, dilation_rate=2, padding="same")(image)]
    ys += [L.LocallyConnected2D(2, 2, data_format="channels_first")(image)]
    ys += [L.Conv2DTranspose(2, 3, 2, "same", output_padding=1)(image), L.RandomCrop(2, 2)(image)]
    ys += [L.LayerNormalization([2, 1])(x), L.BatchNormalization([1, 2])(x)]
    return [x, image], [*ys, L.ThresholdedReLU(0.5)(x), L.GRU(2, time_major=True)(x)]


@case(2, 3)
def nested(k):
    L, a, b = k.layers, k.Input((4,), name="a"), k.Input((4,), name="b")
    shared, frozen = L.Dense(4), L.Dense(4, trainable=False)
    chain = k.Sequential([L.BatchNormalization(), frozen, L.Dense(4), L.BatchNormalization()])
    p, q = k.Input((4,)), k.Input((4,))
    inside = shared if k.__name__ == "keras" else L.Dense(4)  # tf_keras garbles such a config.
    twins = k.Model([p, q], [chain(p), L.BatchNormalization()(inside(q))])
    fixed = k.Sequential([k.Input((4,)), L.BatchNormalization(), L.Dense(4)])
    fixed.trainable = False
    first, second = twins([shared(a), fixed(shared(b))])
    return {"a": a, "b": b}, {"sum": L.Dense(2)(first), "twice": twins([second, first])[1]}


@case(2, 3)
def mixed_precision(k):
    L, half = k.layers, {"dtype": "mixed_float16"}
    x = k.Input((5, 4))
    y = L.LayerNormalization(**half)(L.Dense(4, "relu", **half)(x))
    ys = [L.Dense(2, dtype="mixed_bfloat16")(x), L.Dense(2, dtype="float64")(x)]
    return x, [y, L.Activation("softmax", dtype="float32")(y), *ys]


@case(2, 3)
def numbers(k):
    L, x, image, ids = k.layers, k.Input((3,)), k.Input((6, 9, 3)), k.Input((4,), dtype="int64")
    adapted = L.Normalization()
    adapted.adapt(np.arange(12.0).reshape(4, 3))
    ys = [adapted(x), L.Normalization(mean=[1, 2, 3], variance=[4, 5, 6], invert=True)(image)]
    ys += [L.Rescaling(0.5, 1)(image), L.CenterCrop(3, 4)(image), L.CenterCrop(8, 4)(image)]
    ys += [
        L.Resizing(4, 4, how, crop_to_aspect_ratio=True)(image) for how in ("nearest", "bicubic")
    ]
    ys += [L.RandomRotation(0.3)(L.RandomFlip()(image)), L.Discretization([-0.5, 0.5])(x)]
    ys += [L.CategoryEncoding(9, mode)(ids) for mode in ("count", "multi_hot")]
    return [x, image, ids], [*ys, L.Hashing(5, mask_value=0)(ids)]


@case(2, 3, formats=["keras"])
def text(k):
    L, line, ids = k.layers, k.Input((1,), dtype="string"), k.Input((4,), dtype="int64")
    ys = []
    for settings in (
        {"output_sequence_length": 3},
        {"split": "character", "standardize": "lower"},
        {"output_mode": "tf_idf", "ngrams": 2},
        {"output_mode": "count", "max_tokens": 20, "pad_to_max_tokens": True},
    ):
        ys.append(vectorize := L.TextVectorization(**settings))
        vectorize.adapt([" ".join(WORDS[n:]) for n in range(5)])
    ys += [L.StringLookup(vocabulary=WORDS, num_oov_indices=3), L.Hashing(7, salt=[1, 2])]
    ys += [L.StringLookup(vocabulary=WORDS, output_mode="one_hot")]
    ys = [layer(line) for layer in ys]
    ys += [L.IntegerLookup(vocabulary=[3, 5], mask_token=0, num_oov_indices=2)(ids)]
    ys += [L.IntegerLookup(vocabulary=[3, 5], mask_token=0, output_mode="multi_hot")(ids)]
    ys += [L.StringLookup(vocabulary=WORDS[:4], mask_token="", invert=True)(ids)]
    column = k.Input((1,), dtype="int64")
    return [line, ids, column], [*ys, L.HashedCrossing(5)((line, column))]


@case(2, 3)
def whole_pixels(k):
    x = k.Input((5, 6, 2), dtype="uint8")
    ys = [k.layers.Resizing(8, 4, method)(x) for method in ("bicubic", "lanczos3")]
    ys = [*ys, k.ops.image.resize(x, (8, 4), "bicubic")] if hasattr(k, "ops") else ys
    return x, [k.layers.Rescaling(1 / 4)(y) for y in ys]


@case(2, 3)
def stateful_both_ways(k):
    x = k.Input((3, 2), batch_size=2)
    return x, k.layers.Bidirectional(k.layers.GRU(2, stateful=True))(x)


@case(3)
def operations(k):
    o, x = k.ops, k.Input((4, 6))
    a, b = o.split(x, 2, -1)
    ys = [
        1 - a * b / 2 + np.ones(3, "float32"),
        x[:, 1:, ..., None],
        x[:, -1],
        o.mean(x, 1),
        -(x**2),
    ]
    ys += [o.concatenate([a, b], 1), o.stack([a, b], -1), o.reshape(x, (-1, 8, 3)), o.argmax(x, -1)]
    ys += [o.matmul(a, o.transpose(b, (0, 2, 1))), o.einsum("bij,bik->bjk", a, b), o.std(x, (1, 2))]
    ys += [o.where(x > 0, x, 0.5), o.clip(x, -1, 1), o.pad(x, ((0, 0), (1, 2), (0, 0)), "reflect")]
    ys += [
        o.softmax(x, 1),
        o.gelu(x),
        o.cast(x, "int32"),
        o.take(x, [0, -1], 2),
        o.tile(a, (1, 2, 1)),
    ]
    ys += [o.squeeze(o.expand_dims(x, 1), 1), o.cumsum(x, 1), o.flip(x, 2), o.normalize(x)]
    ys += [o.top_k(x, 2)[0], o.image.resize(x[..., None], (3, 5), "bicubic"), o.copy(x)]
    ys += [o.sort(x, 1), o.cumprod(x, 1), o.diff(x, 2), o.ptp(x, 1), o.hypot(a, b), o.fabs(x)]
    ys += [o.take_along_axis(x, o.argmax(x, 1, True), 1), o.deg2rad(x), o.rad2deg(x), o.fliplr(x)]
    ys += [*o.moments(x, [1]), o.average(x, 1), o.hstack([a, b]), o.flipud(x), o.full_like(x, 2)]
    ys += [o.saturate_cast(x * 200, "uint8"), o.image.rgb_to_grayscale(a[:, None])]
    ys += [o.outer(x[:, 0, 0], x[:, 1, 1])]
    return x, [*ys, o.repeat(x, 2, 1), o.one_hot(o.argmin(x, 1), 4), o.sqrt(o.abs(x)), o.relu(x)]


@case(2)
def functions(k):
    x = k.Input((4, 6))
    a, b = tf.split(x, [2, 4], axis=-1)
    flat = tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1] * 6])
    ys = [1 - a / 2 + tf.constant([1.0, 2.0]), x[:, 1:, None], k.layers.Dense(2)(flat), -(x**2)]
    ys += [tf.concat([a, b], -1), tf.stack([a, a], axis=1), tf.reduce_max(x, axis=1, keepdims=True)]
    ys += [
        tf.matmul(a, b, transpose_a=True),
        tf.argmax(x, axis=2),
        tf.nn.softmax(x),
        tf.nn.relu6(x),
    ]
    ys += [tf.where(x > 0, x, 0.5), tf.clip_by_value(x, -1, 1), tf.pad(x, [[0, 0], [1, 2], [0, 0]])]
    ys += [tf.squeeze(tf.expand_dims(x, 1), axis=1), tf.gather(x, [0, 2], axis=2), tf.nn.gelu(x)]
    ys += [tf.transpose(x, perm=[0, 2, 1]), tf.math.l2_normalize(x, axis=-1), tf.norm(x, axis=1)]
    ys += [tf.image.resize(tf.expand_dims(x, -1), (3, 3)), tf.nn.bias_add(a, [1.0, 2.0])]
    ys += [*tf.linalg.normalize(x), *tf.nn.moments(x, [1]), tf.math.cumprod(x), tf.sort(x)]
    ys += [tf.image.flip_left_right(x), tf.image.flip_up_down(x), tf.saturate_cast(x, tf.uint8)]
    whole = tf.cast(x * 4, tf.int32)
    ys += [tf.reduce_mean(whole, 1), whole / 2, tf.identity(x)]
    ys += [tf.nn.bias_add(a, [3.0, 4.0], data_format="NHWC")]
    return x, [*ys, tf.cast(x, tf.int32), tf.unstack(x, axis=1)[1], tf.tile(a, [1, 2, 1])]
