import numpy as np
import tensorflow as tf

from tests.support.op_cases import FLOATS, INDICES, INTEGERS, case, floats, ints, refused, words

ROWS = np.sort(ints(3, 6))


def quantile_buckets(first, second, first_edges, second_edges):
    return [tf.searchsorted(first_edges[:-1], first), tf.searchsorted(second_edges[:-1], second)]


CASES = [
    *(case("TopKV2", ints(2, 3, 9, dtype=dtype), 4) for dtype in FLOATS + INTEGERS),
    *(case("TopKV2", floats(3, 5), k) for k in [0, 1, 5]),
    *(case("TopKV2", x, k) for x in [floats(3, 900), ints(3, 900), ints(2000)] for k in [1, 70]),
    case("TopKV2", floats(0, 5), 2, index_type=np.int64),
    case("TopKV2", [-(2**31), 2**31 - 1, 0], 3),
    refused("TopKV2", floats(3), 4),
    case("TopK", floats(2, 5), k=2).same_as(lambda x: tf.math.top_k(x, 2)),
    *(case("NthElement", floats(3, 7), 2, reverse=reverse) for reverse in [False, True]),
    case("InTopKV2", ints(6, 4, dtype=np.float32, high=-6), [0, 1, 2, 3, 4, -1], 2),
    case("InTopK", [[1, np.nan], [1, np.inf], [2, 1]], [0, 1, 0], k=2),
    *(
        case(name, x, out_idx=index)
        for name in ["Unique", "UniqueWithCounts"]
        for x in [
            ints(30),
            ints(3000, high=900),
            words(20),
            ints(0),
            np.float32([0, np.nan, -0.0, np.nan, 1]),
        ]
        for index in INDICES
    ),
    *(
        case(name, x, np.int32(axis))
        for name in ["UniqueV2", "UniqueWithCountsV2"]
        for x, axis in [(ints(9, 2, high=-7), [0]), (ints(2, 9, high=-7), [-1]), (ints(9), [])]
    ),
    refused("Unique", ints(2, 2)),
    case("ListDiff", ints(12), ints(7)),
    case("ListDiff", words(9), words(2), out_idx=np.int64),
    case("InvertPermutation", [2, 0, 3, 1]),
    refused("InvertPermutation", [0, 0]),
    *(case(name, ROWS, ints(3, 5)) for name in ["LowerBound", "UpperBound"]),
    case("UpperBound", floats(1, 0), floats(1, 2), out_type=np.int64),
    *(
        case("Bucketize", ints(3, 4, dtype=t), boundaries=[-3, 0, 0.5, 4])
        for t in FLOATS[:2] + INDICES
    ),
    case("Bucketize", [0.1, np.nan, np.inf], boundaries=[0.1, 1]),
    case("Bucketize", 1.0, boundaries=[]),
    refused("Bucketize", [1.0], boundaries=[2, 1]),
    case(
        "BoostedTreesBucketize", [ints(9, dtype=np.float32), floats(9)], [[-3.0, 0, 4], [0.5]]
    ).same_as(quantile_buckets),
    case("ApproxTopK", floats(3, 6), k=2).same_as(lambda x: tf.math.top_k(x, 2)),
    case("ApproxTopK", floats(6, 3), k=2, reduction_dimension=0, is_max_k=False).same_as(
        lambda x: [tf.sort(x, 0)[:2], tf.argsort(x, 0)[:2]]
    ),
]
