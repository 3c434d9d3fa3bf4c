import numpy as np

from tests.support.op_cases import case, ints, words

TEXTS = [bytes(range(200, 256)) * 5, *[b"x\xfe" * n for n in range(40)]]
TEXTS += [b"abcdefghijk"[:n] for n in range(11)]
INDICES = [np.int64([[0, 0], [0, 1], [2, 0]]), np.int64([[0, 0], [1, 0], [2, 0], [2, 1]])]
VALUES = [words(3), np.int64([5, -1, 2**40, 7])]
SHAPES = [np.int64([3, 2])] * 2
SPARSE = (INDICES, VALUES, SHAPES)
DENSE = [words(3, 2), ints(3, 1, dtype=np.int64)]
HASHED = {"hashed_output": True, "hash_key": 956888297470}
PLAIN = {"hashed_output": False, "hash_key": 0, "num_buckets": 0}
RAGGED = ([words(4)], [np.int64([0, 1, 1, 4])], *SPARSE, DENSE)

CASES = [
    *(
        case(name, x, num_buckets=buckets)
        for name in ["StringToHashBucketFast", "StringToHashBucket"]
        for x, buckets in [(TEXTS, 2**62 + 1), (words(2, 3), 10), (b"one", 7), (words(0), 3)]
    ),
    case("StringToHashBucketStrong", TEXTS, num_buckets=2**62 + 1, key=[123, -456]),
    *(case("Fingerprint", x, b"farmhash64") for x in [words(3), words(2, 3), ints(2, 3), words(0)]),
    *(
        case(
            "SparseCross",
            *SPARSE,
            DENSE,
            num_buckets=n,
            out_type=np.int64,
            internal_type=np.int64,
            **HASHED,
        )
        for n in [0, 1000]
    ),
    case(
        "SparseCross",
        INDICES,
        [words(3), words(4)],
        SHAPES,
        DENSE[:1],
        out_type="string",
        internal_type="string",
        **PLAIN,
    ),
    case("SparseCrossV2", *SPARSE, DENSE, b"+"),
    case("SparseCrossV2", [], [], [], DENSE, b""),
    case("SparseCrossHashed", *SPARSE, DENSE, 1000, False, [1, 2]),
    case("SparseCrossHashed", *SPARSE, DENSE[:1], 0, True, [1, 2]),
    case(
        "RaggedCross",
        *RAGGED,
        input_order="DSRSD",
        out_values_type="string",
        out_row_splits_type=np.int64,
        **PLAIN,
    ),
    case(
        "RaggedCross",
        *RAGGED,
        input_order="RSSDD",
        num_buckets=99,
        out_values_type=np.int64,
        out_row_splits_type=np.int64,
        **HASHED,
    ),
]
