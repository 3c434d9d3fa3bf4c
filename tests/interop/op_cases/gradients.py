import numpy as np

from tests.support.op_cases import FLOATS, case, floats, ints

ELEMENTWISE = (
    "Inv Reciprocal Rsqrt Sigmoid Sqrt Tanh Elu Relu Relu6 Selu Softplus Softsign LeakyRelu"
)

CORNERS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]


def batch_norm(version, training):
    x = floats(2, 3, 3, 3)
    statistics = [x.mean((0, 1, 2)), x.var((0, 1, 2)), floats(0)][: 2 + (version == "V3")]
    inputs = floats(2, 3, 3, 3, seed=1), x, floats(3), *statistics
    return case(f"FusedBatchNormGrad{version}", *inputs, is_training=training)


CASES = [
    *(
        case(f"{name}Grad", *(floats(5, dtype=np.complex64, seed=seed) for seed in (0, 1)))
        for name in ["Inv", "Reciprocal", "Rsqrt", "Sigmoid", "Sqrt", "Tanh"]
    ),
    *(batch_norm(version, training) for version in ("", "V2", "V3") for training in (False, True)),
    case("LRNGrad", *(floats(1, 2, 2, 7, seed=i) for i in range(3)), depth_radius=2, alpha=0.3),
    *(
        case("MirrorPadGrad", floats(7, 6, 2), [[2, 1], [0, 2], [0, 0]], mode=mode)
        for mode in ("REFLECT", "SYMMETRIC")
    ),
    *(case("ResizeBilinearGrad", floats(2, 7, 3, 2), floats(2, 4, 5, 2), **c) for c in CORNERS),
    *(case("ResizeNearestNeighborGrad", floats(2, 7, 3, 2), [4, 5], **c) for c in CORNERS),
    *(
        case(f"SparseSegment{name}Grad{version}", floats(4, 2), ints(5, low=0), [0, 0, 0, 1, 3], 11)
        for name in ("Sum", "Mean", "SqrtN")
        for version in ("", "V2")
    ),
    *(
        case(f"{name}Grad", floats(3, 4, dtype=dtype), floats(3, 4, dtype=dtype, high=8, seed=1))
        for name in ELEMENTWISE.split()
        for dtype in FLOATS[:3]
    ),
    case("LeakyReluGrad", floats(5), floats(5, seed=1), alpha=0.5),
    *(case("BiasAddGrad", floats(2, 3, 4, 5), data_format=layout) for layout in ["NHWC", "NCHW"]),
    case("BiasAddGrad", floats(0, 3)),
    *(
        case("BroadcastGradientArgs", np.int32(a), np.int32(b))
        for a, b in [([2, 3], [3]), ([2, 1, 1], [1, 4]), ([1, 3], [1, 3]), ([], [1]), ([], [2, 0])]
    ),
    case("ConcatOffset", -1, [[2, 3], [2, 1], [2, 4]]),
]
