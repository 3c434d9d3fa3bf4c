import numpy as np

from tests.support.op_cases import FLOATS, INDICES, bools, case, floats, ints, refused, words

X = floats(2, 3, 4)
SCALAR = np.int32([])
TENSORS = [X, words(2, 2), floats(), ints(0, 3), bools(2), floats(2, dtype=FLOATS[3])]

CASES = [
    *(
        case(name, x)
        for name in ["Shape", "Size", "Rank", "ZerosLike", "GuaranteeConst"]
        for x in TENSORS
    ),
    *(case(name, X, out_type=np.int64) for name in ["Shape", "Size"]),
    *(case(name, x) for name in ["OnesLike", "DeepCopy"] for x in [X, bools(2), ints(0)]),
    case("ShapeN", [X, floats(), floats(0)]),
    case("EnsureShape", X, shape=[2, None, 4]),
    *(refused("EnsureShape", X, shape=shape) for shape in [[2, 3], [2, 3, 5]]),
    *(case("Reshape", X, shape) for shape in [[-1], [4, -1, 2], np.int64([24, 1])]),
    *(case("Reshape", floats(0, 6), shape) for shape in [[-1, 3], [0, -1], [2, -1, 0]]),
    case("Reshape", words(1, 1), SCALAR),
    *(refused("Reshape", X, shape) for shape in [[5, -1], [-1, -1], [-2, 12], [0, -1]]),
    *(case("ExpandDims", X, axis) for axis in [0, 3, -1, -4, [1]]),
    refused("ExpandDims", X, 4),
    *(case("Squeeze", floats(1, 2, 1), squeeze_dims=axes) for axes in [[], [0], [-1, 2]]),
    refused("Squeeze", X, squeeze_dims=[0]),
    case("Transpose", X, [2, 0, 1]),
    case("Transpose", words(2, 3), np.int64([1, 0])),
    refused("Transpose", X, [0, 0, 1]),
    case("ConjugateTranspose", floats(2, 3, dtype=np.complex64), [1, 0]),
    *(case("BroadcastTo", floats(3, 1), shape) for shape in [[2, 3, 4], [3, 0]]),
    refused("BroadcastTo", floats(3), [2]),
    case("BroadcastArgs", [2, 1, 3], [4, 1]),
    refused("BroadcastArgs", [2], [3]),
    *(
        case("Fill", shape, value)
        for shape in [[2, 3], SCALAR, [0]]
        for value in [1.5, b"a\0", True]
    ),
    refused("Fill", [-1], 0),
    case("Empty", [2, 3], dtype=np.float32, init=True),
    *(
        case("Range", *np.array(bounds, dtype))
        for bounds in [(0, 5, 1), (7, -3, -3), (2, 2, 1)]
        for dtype in INDICES + FLOATS[:2]
    ),
    case("Range", 0.0, 1.0, 0.1),
    case("Range", 0.3, 100.0, 0.7),
    *(refused("Range", *bounds) for bounds in [(0, 5, 0), (5, 0, 1)]),
    *(case("LinSpace", -1.0, 2.5, count) for count in [1, 7]),
    *(case("OneHot", [[0, 2], [-1, 3]], 3, 5.0, -1.0, axis=axis) for axis in [-1, 0, 1]),
    case("OneHot", np.uint8(1), 300, b"on", b"off"),
    case("OneHot", ints(0), 2, True, False),
    *(case("Where", x) for x in [bools(3, 4), ints(5, low=0, high=2), bools(0, 2)]),
    *(case("UnravelIndex", indices, [3, 4]) for indices in [7, [0, 11]]),
    refused("UnravelIndex", 12, [3, 4]),
    case("DataFormatDimMap", [0, 1, -1, 3]),
    *(case("DataFormatVecPermute", x) for x in [[1, 2, 3, 4], ints(4, 2), [5, 6]]),
]
