import numpy as np

from tests.support.op_cases import FLOATS, case, floats

ELEMENTWISE = (
    "Inv Reciprocal Rsqrt Sigmoid Sqrt Tanh Elu Relu Relu6 Selu Softplus Softsign LeakyRelu"
)

CASES = [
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
