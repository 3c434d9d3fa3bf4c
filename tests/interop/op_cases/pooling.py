from itertools import product

import numpy as np
import tensorflow as tf

from tests.support.op_cases import HALVES, case, floats, ints, refused

IMAGE, VOLUME = floats(2, 7, 8, 3), floats(2, 5, 6, 4, 2)
WINDOWS = [
    {"ksize": [1, *taps, 1], "strides": [1, *strides, 1], "padding": padding}
    for taps, strides, padding in product(
        [(2, 2), (3, 4), (1, 1), (7, 8)], [(1, 1), (2, 3)], ["SAME", "VALID"]
    )
]
WINDOWS_3D = [
    {"ksize": [1, 2, 3, 2, 1], "strides": [1, 2, 1, 2, 1], "padding": padding}
    for padding in ("SAME", "VALID")
]
HALVING = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}


def with_gradients(suffix, x, window):
    pooled = getattr(tf.raw_ops, f"MaxPool{suffix}")(input=x, **window).numpy()
    y = floats(*pooled.shape)
    return [
        case(f"MaxPool{suffix}", x, **window),
        case(f"AvgPool{suffix}", x, **window),
        case(f"MaxPool{suffix}Grad", x, pooled, y, **window),
        case(f"AvgPool{suffix}Grad", list(x.shape), y, **window),
    ]


CASES = [
    *(call for window in WINDOWS for call in with_gradients("", IMAGE, window)),
    *(call for window in WINDOWS_3D for call in with_gradients("3D", VOLUME, window)),
    *with_gradients("", np.zeros((1, 4, 4, 1), np.float32), HALVING),
    *(case("MaxPool", floats(1, 4, 4, 2, dtype=t), **HALVING) for t in (*HALVES, np.float64)),
    case("AvgPool", floats(1, 4, 4, 2, dtype=np.float16), **HALVING),
    case("MaxPool", ints(1, 5, 5, 2), **HALVING | {"padding": "SAME"}),
    case("MaxPool", floats(0, 4, 4, 2), **HALVING),
    case(
        "MaxPool",
        IMAGE,
        **HALVING | {"padding": "EXPLICIT"},
        explicit_paddings=[0, 0, 1, 0, 1, 1, 0, 0],
    ),
    case("MaxPoolV2", IMAGE, [1, 3, 2, 1], [1, 2, 2, 1], padding="SAME"),
    case("MaxPoolV2", floats(1, 2, 2, 6), [1, 1, 1, 3], [1, 1, 1, 3], padding="VALID"),
    case(
        "MaxPoolGradV2",
        IMAGE,
        floats(2, 4, 4, 3),
        floats(2, 4, 4, 3),
        [1, 3, 2, 1],
        [1, 2, 2, 1],
        padding="SAME",
    ),
    *(case("MaxPoolWithArgmax", IMAGE, **window) for window in WINDOWS[:8]),
    case("MaxPoolWithArgmax", IMAGE, **HALVING, include_batch_in_index=True),
    case("MaxPoolWithArgmax", np.float32([1, 3, np.nan, 2]).reshape(1, 2, 2, 1), **HALVING).same_as(
        lambda x: [x[:, 1:, :1], tf.constant([[[[2]]]], tf.int64)]
    ),
    *(
        case(
            "Dilation2D", IMAGE, floats(2, 3, 3), strides=[1, 2, 1, 1], rates=rates, padding=padding
        )
        for rates, padding in product([[1, 1, 1, 1], [1, 2, 3, 1]], ["SAME", "VALID"])
    ),
    refused("MaxPool", floats(4, 4, 2), **HALVING),
]
