import numpy as np
import tensorflow as tf

from tests.support.op_cases import FLOATS, case, floats, ints, refused, words

X = floats(2, 4, 6, 3)
MARGINS = [[0, 0], [1, 3], [2, 0], [0, 1]]


def channels_first(function):
    return lambda x: tf.transpose(function(tf.transpose(x, [0, 2, 3, 1]), 2), [0, 3, 1, 2])


CASES = [
    *(
        case(name, floats(2, 8, 4, 6), block_size=2, data_format="NCHW").same_as(
            channels_first(nhwc)
        )
        for name, nhwc in [
            ("SpaceToDepth", tf.nn.space_to_depth),
            ("DepthToSpace", tf.nn.depth_to_space),
        ]
    ),
    *(case("Pad", X.astype(dtype), MARGINS) for dtype in [*FLOATS, np.int32, bool]),
    case("Pad", X, np.zeros((4, 2), np.int64)),
    case("Pad", floats(0, 2), [[1, 1], [0, 1]]),
    case("Pad", words(2), [[1, 1]]),
    *(refused("Pad", ints(2), margins) for margins in [[[-1, 0]], [[1, 1], [1, 1]]]),
    case("PadV2", X, MARGINS, -np.inf),
    case("PadV2", words(2), [[2, 1]], b"pad"),
    *(case("MirrorPad", X, MARGINS, mode=mode) for mode in ["REFLECT", "SYMMETRIC"]),
    case("MirrorPad", ints(2), [[2, 2]], mode="SYMMETRIC"),
    refused("MirrorPad", ints(2), [[2, 0]], mode="REFLECT"),
    case("SpaceToBatchND", X, [2, 3], [[1, 1], [0, 3]]),
    case("SpaceToBatchND", X, [4], [[0, 0]]),
    case("BatchToSpaceND", floats(12, 2, 3, 2), [2, 3], [[1, 0], [2, 3]]),
    case("BatchToSpaceND", floats(4, 2, 3), [2], [[0, 0]]),
    case("SpaceToBatch", X, [[1, 1], [0, 2]], block_size=2),
    case("BatchToSpace", floats(8, 2, 3, 2), [[0, 1], [1, 1]], block_size=2),
    *(case("SpaceToDepth", x, block_size=2) for x in [X, floats(0, 2, 2, 1)]),
    case("DepthToSpace", floats(2, 2, 3, 18), block_size=3),
    refused("SpaceToDepth", X, block_size=4),
    refused("DepthToSpace", X, block_size=2),
]
