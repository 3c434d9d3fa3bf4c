import numpy as np

from tests.support.op_cases import (
    COMPLEX,
    EXTREMES,
    FLOATS,
    INTEGERS,
    bools,
    case,
    floats,
    ints,
    refused,
)

NUMERIC = ["Sum", "Mean", "Prod", "Max", "Min"]
AXES = [0, -1, [0, 2], [2, 1], np.int64([0, 1, 2]), np.int32([])]

CASES = [
    *(case(name, floats(2, 3, 4), axes) for name in [*NUMERIC, "EuclideanNorm"] for axes in AXES),
    *(case(name, floats(2, 3, 4), [1], keep_dims=True) for name in NUMERIC),
    *(case(name, floats(3, 5, dtype=dtype), 1) for name in NUMERIC for dtype in FLOATS),
    *(case(name, ints(3, 5, dtype=dtype), 1) for name in NUMERIC for dtype in INTEGERS),
    *(case(name, floats(3, 4, dtype=COMPLEX[0]), 0) for name in ["Sum", "Mean", "EuclideanNorm"]),
    *(case(name, floats(0, 3), axis) for name in NUMERIC for axis in [0, 1]),
    *(case(name, ints(0, 3), 0) for name in NUMERIC),
    *(case(name, 2.0, np.int32([])) for name in NUMERIC),
    *(case(name, EXTREMES, 0) for name in NUMERIC),
    *(refused(name, floats(2, 3), axes) for name in NUMERIC for axes in [2, [0, 0]]),
    *(
        case(name, floats(4, 30, 40), axes, keep_dims=keep).within(1e-4)
        for name in ["Sum", "Mean"]
        for axes in [*AXES, 1]
        for keep in [False, True]
    ),
    case("Mean", [2**31 - 1, 2**31 - 3], 0),
    case("Mean", floats(5000, dtype=FLOATS[3], low=1), 0),
    *(case(name, bools(2, 3, 2), axes) for name in ["All", "Any"] for axes in AXES),
    *(case(name, bools(0, 2), 0, keep_dims=True) for name in ["All", "Any"]),
    *(case("L2Loss", floats(3, 4, dtype=dtype)) for dtype in FLOATS),
    *(
        entry
        for name in ["ArgMax", "ArgMin"]
        for entry in [
            *(case(name, ints(4, 9, dtype=dtype, high=-6), -1) for dtype in FLOATS + INTEGERS),
            case(name, floats(2, 3, 4), 1, output_type=np.int32),
            case(name, bools(5), 0),
            case(name, [[1, np.nan, 3, 0], [np.nan, 2, 1, 5], [np.nan] * 4], 1),
            case(name, floats(0, 3), 1),
            refused(name, floats(0, 3), 0),
        ]
    ),
    *(
        case(name, floats(3, 4), axis, exclusive=exclusive, reverse=reverse)
        for name in ["Cumsum", "Cumprod", "CumulativeLogsumexp"]
        for axis, exclusive, reverse in [(0, False, False), (-1, True, False), (1, True, True)]
    ),
    *(
        case(name, ints(*shape, dtype=dtype, low=-2, high=4), 0, exclusive=True)
        for name in ["Cumsum", "Cumprod"]
        for dtype in FLOATS + INTEGERS
        for shape in [(5,), (0, 2)]
    ),
]
