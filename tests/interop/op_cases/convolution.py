from functools import partial
from itertools import product

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from tests.support.op_cases import HALVES, case, floats, ints, refused

ONES = [1, 1, 1, 1]
WINDOWS = [
    {"strides": [1, s, t, 1], "padding": padding}
    for (s, t), padding in product([(1, 1), (2, 2), (3, 3)], ["SAME", "VALID"])
]
EXPLICIT = {"strides": ONES, "padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 3, 0, 0]}
DILATED = {"strides": ONES, "padding": "SAME", "dilations": [1, 2, 3, 1]}


def output_shape(forward, x, filters, window):
    return getattr(tf.raw_ops, forward)(input=x, filter=filters, **window).shape.as_list()


def with_gradients(forward, x, filters, window):
    """Returns the cases of a convolution and of its two gradients."""
    y, version = floats(*output_shape(forward, x, filters, window)), "V2" * ("3D" in forward)
    calls = [
        case(forward, x, filters, **window),
        case(f"{forward}BackpropInput{version}", list(x.shape), filters, y, **window),
        case(f"{forward}BackpropFilter{version}", x, list(filters.shape), y, **window),
    ]
    return [call.within(1e-4) for call in calls]


def channels_first(name, images, *inputs, **window):
    """Returns a case in NCHW, which TensorFlow answers in NHWC. `images` are input positions."""
    to_first = [0, inputs[images[0]].ndim - 1, *range(1, inputs[images[0]].ndim - 1)]
    to_last = np.argsort(to_first)
    layout = "NCHW" if len(to_first) == 4 else "NCDHW"
    moved = {k: [v[i] for i in to_first] if isinstance(v, list) else v for k, v in window.items()}
    arguments = [np.transpose(x, to_first) if i in images else x for i, x in enumerate(inputs)]

    def reference(*tensors):
        given = [tf.transpose(x, to_last) if i in images else x for i, x in enumerate(tensors)]
        names = [argument.name for argument in op_def_registry.get(name).input_arg]
        result = getattr(tf.raw_ops, name)(**dict(zip(names, given, strict=True)), **window)
        return tf.transpose(result, to_first)

    return case(name, *arguments, data_format=layout, **moved).same_as(reference).within(1e-4)


IMAGE, VOLUME = floats(2, 7, 8, 4), floats(2, 5, 6, 4, 3)
UNEVEN = {"strides": [1, 2, 1, 1], "padding": "SAME"}
WINDOW_3D = {"strides": [1, 1, 2, 3, 1], "padding": "SAME"}
conv = partial(case, "Conv2D", strides=ONES, padding="SAME")

CASES = [
    *(
        case("_FusedMatMul", floats(2, 3), floats(3, 4), [floats(4)], fused_ops=["BiasAdd", name])
        for name in ["Relu6", "LeakyRelu"]
    ),
    *(
        case(
            "_FusedConv2D",
            floats(2, 5, 5, 3),
            floats(3, 3, 3, 4),
            [floats(4, low=0.5, seed=seed) for seed in range(count)],
            [],
            num_args=count,
            strides=[1, 2, 2, 1],
            padding="SAME",
            fused_ops=stages,
        )
        for count, stages in [(1, ["BiasAdd"]), (4, ["FusedBatchNorm", "Relu"])]
    ),
    *(
        call
        for window, taps in product([*WINDOWS, EXPLICIT], [(3, 3), (1, 1), (2, 5)])
        for name, filters in [("Conv2D", (4, 3)), ("DepthwiseConv2dNative", (4, 1 + taps[0] % 2))]
        for call in with_gradients(name, IMAGE, floats(*taps, *filters), window)
    ),
    *with_gradients("Conv2D", IMAGE, floats(3, 2, 4, 5), UNEVEN),
    *with_gradients("Conv2D", IMAGE, floats(3, 2, 4, 5), DILATED),
    *with_gradients("Conv3D", VOLUME, floats(2, 3, 2, 3, 4), WINDOW_3D),
    *with_gradients(
        "Conv3D", VOLUME, floats(3, 3, 3, 3, 2), {"strides": [1] * 5, "padding": "VALID"}
    ),
    case("DepthwiseConv2dNative", IMAGE, floats(3, 2, 4, 2), **DILATED)
    .same_as(
        lambda x, w: tf.nn.depthwise_conv2d(
            tf.ensure_shape(x, IMAGE.shape),
            tf.ensure_shape(w, (3, 2, 4, 2)),
            ONES,
            "SAME",
            dilations=[2, 3],
        )
    )
    .within(1e-4),
    case("Conv2DBackpropInput", [7, 8], floats(3, 3, 4, 2), floats(2, 4, 8, 2), **UNEVEN).within(
        1e-4
    ),
    conv(IMAGE, floats(3, 3, 2, 6)).within(1e-4),
    conv(IMAGE, floats(3, 3, 1, 8)).within(1e-4),
    conv(floats(3, 40, 50, 32), floats(3, 3, 32, 8)).within(1e-3),
    conv(floats(1, 90, 100, 16), floats(3, 3, 16, 16)).within(1e-3),
    conv(floats(1, 1, 9000, 8), floats(1, 9, 8, 4)).within(1e-3),
    conv(floats(2, 30, 97, 8), floats(3, 39, 8, 2)).within(1e-3),
    case(
        "Conv2D", floats(2, 30, 197, 1), floats(7, 7, 1, 4), strides=[1, 1, 3, 1], padding="VALID"
    ).within(1e-3),
    conv(floats(2, 14, 13, 128), floats(3, 3, 128, 128, low=-0.1, high=0.1)).within(1e-3),
    conv(floats(0, 5, 5, 2), floats(3, 3, 2, 2)),
    conv(ints(1, 5, 5, 2), ints(3, 3, 2, 4)),
    conv(floats(1, 5, 5, 2, dtype=np.float64), floats(3, 3, 2, 4, dtype=np.float64)),
    *(conv(floats(1, 4, 4, 2, dtype=t), floats(2, 2, 2, 3, dtype=t)).within(0.1) for t in HALVES),
    channels_first("Conv2D", [0], IMAGE, floats(3, 2, 4, 5), **UNEVEN),
    channels_first("Conv3D", [0], VOLUME, floats(2, 3, 2, 3, 4), **WINDOW_3D),
    channels_first("DepthwiseConv2dNative", [0], IMAGE, floats(3, 3, 4, 2), **WINDOWS[2]),
    channels_first(
        "Conv2DBackpropInput", [2], [7, 8], floats(3, 3, 4, 2), floats(2, 4, 8, 2), **UNEVEN
    ),
    channels_first("MaxPool", [0], IMAGE, ksize=[1, 3, 2, 1], **UNEVEN),
    channels_first("AvgPool", [0], IMAGE, ksize=[1, 3, 2, 1], **UNEVEN),
    channels_first("AvgPool3D", [0], VOLUME, ksize=[1, 3, 2, 2, 1], **WINDOW_3D),
    refused("Conv2D", IMAGE, floats(3, 3, 3, 2), strides=ONES, padding="SAME"),
    refused("Conv2D", IMAGE, floats(11, 3, 4, 2), strides=ONES, padding="VALID"),
    refused("Conv2D", floats(7, 8, 4), floats(3, 3, 4, 2), strides=ONES, padding="SAME"),
    refused("Conv2DBackpropInput", [2, 9, 9, 4], floats(3, 3, 4, 2), floats(2, 4, 8, 2), **UNEVEN),
]
