from itertools import product

import numpy as np
import tensorflow as tf

from tests.support.op_cases import EXTREMES, FLOATS, case, floats, ints, refused

ACTIVATIONS = ["Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign"]
IMAGE = floats(2, 3, 4, 5)
STATISTICS = [floats(5, seed=1), floats(5, seed=2), floats(5, seed=3), floats(5, low=0.1)]
NOTHING = np.zeros(0, np.float32)


def batch_norm(name, *inputs, **attributes):
    """The outputs after the first three are workspace, and so are two more outside training."""
    count = 3 if attributes.get("is_training", True) else 1
    return case(name, *inputs, **attributes).seen_as(lambda *outputs: outputs[:count]).within(1e-4)


def as_images(x, scale, offset, mean, variance):
    statistics = {"scale": scale, "offset": offset, "mean": mean, "variance": variance}
    y, *others = tf.raw_ops.FusedBatchNormV3(x=tf.reshape(x, [-1, *x.shape[2:]]), **statistics)
    return tf.reshape(y, x.shape), *others


def lstm_inputs(*x_shape):
    peepholes = [floats(4, seed=seed) for seed in range(3)]
    states = floats(2, 4, seed=1), floats(2, 4, seed=2)
    return floats(*x_shape), *states, floats(7, 16, low=-1, high=1), *peepholes, floats(16)


LSTM_OPTIONS = [{}, {"use_peephole": True, "cell_clip": 0.5}]

CASES = [
    *(
        case(name, floats(3, 4, dtype=t, low=-8, high=8))
        for name, t in product(ACTIVATIONS, FLOATS)
    ),
    *(
        case(name, x)
        for name, x in product(ACTIVATIONS, [EXTREMES[:-3], floats(0, 2), floats(), floats(5000)])
    ),
    *(case(name, ints(9)) for name in ("Relu", "Relu6")),
    *(case("LeakyRelu", floats(9), alpha=alpha) for alpha in (0.0, -0.5, 2.0)),
    *(
        case(name, x)
        for name in ("Softmax", "LogSoftmax")
        for x in [
            *(floats(3, 4, dtype=t) for t in FLOATS),
            floats(5),
            IMAGE * 50,
            floats(0, 3),
            floats(700, 40),
        ]
    ),
    case("Softmax", np.float32([[0, -np.inf, 1]])),
    *(
        case("BiasAdd", x, floats(5, dtype=x.dtype))
        for x in (IMAGE, floats(3, 5, dtype=np.float16))
    ),
    case("BiasAdd", floats(2, 30, 30, 5), floats(5)),
    case("BiasAdd", ints(0, 5), ints(5)),
    case("BiasAdd", IMAGE, floats(3), data_format="NCHW"),
    case("BiasAddV1", IMAGE, floats(5)),
    refused("BiasAdd", IMAGE, floats(1)),
    case("SoftmaxCrossEntropyWithLogits", floats(3, 4), floats(3, 4, low=0, high=1)),
    case("SoftmaxCrossEntropyWithLogits", floats(3, 4), floats(1, 4, low=0, high=1)),
    case("SparseSoftmaxCrossEntropyWithLogits", floats(3, 4), np.int64([3, 0, 1])),
    refused("SparseSoftmaxCrossEntropyWithLogits", floats(2, 4), np.int64([4, 0])),
    *(
        batch_norm(f"FusedBatchNorm{version}", IMAGE, *STATISTICS, **options)
        for version in ("", "V2", "V3")
        for options in ({"is_training": False, "epsilon": 0.01}, {"exponential_avg_factor": 0.3})
    ),
    batch_norm("FusedBatchNormV3", IMAGE, *STATISTICS[:2], NOTHING, NOTHING),
    batch_norm("FusedBatchNormV3", floats(2, 5, 3, 4), *STATISTICS, data_format="NCHW"),
    batch_norm("FusedBatchNormV3", floats(2, 2, 3, 4, 5), *STATISTICS, data_format="NDHWC").same_as(
        as_images
    ),
    *(
        case(
            "BatchNormWithGlobalNormalization",
            IMAGE,
            *STATISTICS[2:],
            *STATISTICS[:2],
            variance_epsilon=0.01,
            scale_after_normalization=scaled,
        )
        for scaled in (False, True)
    ),
    case("LRN", IMAGE),
    case("LRN", IMAGE, depth_radius=1, bias=2.0, alpha=0.1, beta=0.75),
    *(case("LSTMBlockCell", *lstm_inputs(2, 3), **options) for options in LSTM_OPTIONS),
    *(
        case(name, np.int64(5), *lstm_inputs(5, 2, 3), **options)
        for name, options in product(["BlockLSTM", "BlockLSTMV2"], LSTM_OPTIONS)
    ),
    case(
        "GRUBlockCell", floats(2, 3), floats(2, 4), floats(7, 8), floats(7, 4), floats(8), floats(4)
    ),
]
