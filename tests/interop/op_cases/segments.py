import numpy as np

from tests.support.op_cases import FLOATS, INDICES, case, floats, ints, refused

KINDS = ["Sum", "Prod", "Max", "Min"]
SORTED = [0, 0, 2, 2, 2, 5]
NONE = np.int32([])
UNWEIGHTED = np.float32([])
VALUES = ints(3, 4, low=0, high=6)
INDEX = np.int64([[0, 0], [0, 2], [2, 1], [2, 2]])

CASES = [
    *(
        case(f"UnsortedSegment{kind}", x, ints(5000, low=-1, high=300), 310)
        for kind in ["Sum", "Max"]
        for x in [floats(5000, 4, 4), ints(5000, 16, dtype=np.int8)]
    ),
    *(
        case(f"Segment{kind}", ints(6, 2, dtype=dtype, low=-3, high=4), SORTED)
        for kind in [*KINDS, "Mean"]
        for dtype in FLOATS + INDICES
    ),
    *(case(f"Segment{kind}", floats(0, 2), NONE) for kind in [*KINDS, "Mean"]),
    refused("SegmentSum", floats(3), [1, 0, 2]),
    refused("SegmentSum", floats(2), [-1, 0]),
    *(
        case(f"UnsortedSegment{kind}", ints(2, 3, 2, dtype=dtype), [[3, -1, 0], [3, 1, 0]], 5)
        for kind in KINDS
        for dtype in FLOATS + INDICES
    ),
    case("UnsortedSegmentSum", floats(0, 2), NONE, 2),
    case("UnsortedSegmentSum", floats(3), 1, 2),
    refused("UnsortedSegmentSum", floats(2), [0, 2], 2),
    *(
        entry
        for name in ["SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"]
        for entry in [
            *(
                case(name, floats(4, 3, dtype=dtype), [3, 0, 1, 1, 2, 0], SORTED)
                for dtype in FLOATS
            ),
            case(name, floats(4, 3), NONE, NONE),
            case(f"{name}WithNumSegments", floats(4), [3, 0, 1], np.int64([0, 2, 2]), 5),
            refused(name, floats(4, 3), [4], [0]),
        ]
    ),
    case("Bincount", VALUES, 5, NONE),
    case("Bincount", VALUES, 8, floats(3, 4)),
    case("Bincount", NONE, 0, UNWEIGHTED),
    refused("Bincount", [-1], 3, NONE),
    *(
        entry
        for binary in [False, True]
        for entry in [
            case("DenseBincount", VALUES, 5, UNWEIGHTED, binary_output=binary),
            case("DenseBincount", VALUES[0], 7, NONE, binary_output=binary),
            case(
                "SparseBincount", INDEX, [1, 1, 0, 9], [4, 3], 3, UNWEIGHTED, binary_output=binary
            ),
            case("RaggedBincount", [0, 2, 2, 4], [1, 1, 0, 9], 3, UNWEIGHTED, binary_output=binary),
            case("DenseCountSparseOutput", VALUES, UNWEIGHTED, binary_output=binary),
            case("DenseCountSparseOutput", VALUES[0], NONE, binary_output=binary, minlength=9),
            case(
                "SparseCountSparseOutput", INDEX, [1, 1, 0, 9], [4, 3], NONE, binary_output=binary
            ),
            case(
                "RaggedCountSparseOutput",
                [0, 2, 2, 4],
                [1, 1, 0, 9],
                NONE,
                binary_output=binary,
                maxlength=5,
            ),
        ]
    ),
    case("DenseBincount", VALUES, 5, floats(3, 4)),
    case("SparseBincount", INDEX[:, :1], [1, 1, 0, 2], [4], 3, floats(4)),
    case("DenseCountSparseOutput", VALUES, floats(3, 4), binary_output=False),
    case("HistogramFixedWidth", floats(50), [-2.0, 2.0], 7),
    case("HistogramFixedWidth", ints(5, 6), [-5, 5], 4, dtype=np.int64),
    refused("HistogramFixedWidth", floats(5), [1.0, 1.0], 3),
]
