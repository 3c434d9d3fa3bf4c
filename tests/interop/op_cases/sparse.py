import numpy as np
import tensorflow as tf

from tests.support.op_cases import case, floats, ints, program, refused, words

INDICES = np.int64([[0, 1], [0, 3], [2, 0], [2, 1], [3, 3]])
SHAPE = np.int64([5, 4])
A = (INDICES, floats(5), SHAPE)
B = (np.int64([[0, 1], [1, 1], [3, 3]]), floats(3), SHAPE)
SHUFFLED = (INDICES[[3, 0, 4, 2, 1]], words(5), SHAPE)
EMPTY = (INDICES[:0], floats(0), SHAPE)
SETS = (INDICES, ints(5, low=0, high=4), SHAPE)
OUTER, INNER = np.int64([0, 2, 2, 3]), np.int64([0, 3, 4, 6])
UNKNOWN = np.int64(-1)


@program
def ragged_tensors_travel_as_variants():
    results = []
    for splits, batched in [([OUTER, INNER], True), ([INNER], True), ([OUTER, INNER], False)]:
        boxes = tf.raw_ops.RaggedTensorToVariant(
            rt_nested_splits=splits, rt_dense_values=floats(6, 2), batched_input=batched
        )
        options = {
            "input_ragged_rank": -1,
            "output_ragged_rank": len(splits),
            "Tvalues": tf.float32,
        }
        results.append(tf.raw_ops.RaggedTensorFromVariant(encoded_ragged=boxes, **options))
    return [results]


@program
def map_over_ragged_rows():
    rows = tf.RaggedTensor.from_row_splits(floats(6), INNER)
    return [tf.map_fn(lambda row: tf.concat([row, row * 2], 0), rows).to_tensor()]


@program
def sparse_tensors_travel_packed():
    x, spec = (
        tf.sparse.from_dense(ints(4, 3, 2, low=0, high=2)),
        tf.SparseTensorSpec([3, 2], "int32"),
    )
    packed = tf.io.serialize_many_sparse(x)
    results = [
        tf.map_fn(lambda row: row * 3, x, fn_output_signature=spec),
        tf.io.deserialize_many_sparse(packed[::-1], tf.int32),
    ]
    return [packed, *([y.indices, y.values, y.dense_shape] for y in results)]


CASES = [
    sparse_tensors_travel_packed,
    ragged_tensors_travel_as_variants,
    map_over_ragged_rows,
    case("SparseToDense", INDICES, SHAPE, floats(5), -1.0),
    case("SparseToDense", SHUFFLED[0], SHAPE, words(5), b"-", validate_indices=False),
    *(case("SparseToDense", indices, [4], 1, 0) for indices in [2, [1, 3], ints(0)]),
    refused("SparseToDense", SHUFFLED[0], SHAPE, 1, 0),
    refused("SparseToDense", [4], [4], 1, 0, validate_indices=False),
    *(case("SparseReshape", INDICES, SHAPE, shape) for shape in [[-1], [2, -1, 5], [5, 4]]),
    case("SparseReshape", INDICES[:0], [3, 0], [-1, 2]),
    refused("SparseReshape", INDICES, SHAPE, [3, -1]),
    *(case("SparseReorder", *tensor) for tensor in [SHUFFLED, EMPTY]),
    *(case("SparseFillEmptyRows", *tensor, 9.0) for tensor in [A, EMPTY]),
    case("SparseFillEmptyRows", *SHUFFLED, b"fill"),
    case("SparseFillEmptyRows", INDICES[:0], floats(0), [0, 4], 9.0),
    refused("SparseFillEmptyRows", INDICES, floats(5), [2, 4], 9.0),
    case("RaggedFillEmptyRows", INDICES[:, 0], words(5), 5, b"fill"),
    *(
        case("SparseConcat", *map(list, zip(A, EMPTY, B, strict=True)), concat_dim=d)
        for d in [0, -1]
    ),
    *(case("SparseSlice", *A, start, size) for start, size in [([0, 1], [3, 9]), ([9, 0], [1, 1])]),
    *(case("SparseSplit", axis, *A, num_split=3) for axis in [0, -1]),
    *(case("SparseAdd", *A, *B, threshold) for threshold in [0.0, 2.0]),
    *(case(f"SparseSparse{name}", *A, *B) for name in ["Maximum", "Minimum"]),
    *(
        case(f"SparseDenseCwise{name}", *A, floats(*shape))
        for name in ["Add", "Mul", "Div"]
        for shape in [(5, 4), (5, 1), (4,)]
    ),
    case("SparseTensorDenseAdd", *A, floats(5, 4)),
    *(case("SparseTensorDenseMatMul", *tensor, floats(4, 3)) for tensor in [A, EMPTY]),
    case("SparseTensorDenseMatMul", *A, floats(3, 5), adjoint_a=True, adjoint_b=True),
    refused("SparseTensorDenseMatMul", *A, floats(5, 3)),
    *(
        case(f"SparseReduce{name}", *A, axes, keep_dims=keep)
        for name in ["Sum", "Max", "SumSparse", "MaxSparse"]
        for axes, keep in [(0, False), ([-1], True), ([0, 1], False)]
    ),
    case("SparseSoftmax", *A),
    *(
        entry
        for operation in ["a-b", "b-a", "intersection", "union"]
        for entry in [
            case(
                "DenseToDenseSetOperation", words(2, 2, 3), words(2, 2, 4), set_operation=operation
            ),
            case(
                "DenseToSparseSetOperation",
                ints(5, 2, low=0, high=4),
                *SETS,
                set_operation=operation,
            ),
            case(
                "SparseToSparseSetOperation", B[0], [1, 2, 3], SHAPE, *SETS, set_operation=operation
            ),
        ]
    ),
    case("SetSize", *SETS),
    *(
        case(
            "RaggedTensorToTensor",
            shape,
            words(6),
            b"-",
            [OUTER, INNER],
            row_partition_types=["ROW_SPLITS"] * 2,
        )
        for shape in [UNKNOWN, np.int64([-1, 1, 5]), np.int64([4, -1, 2]), np.int64([0, -1, -1])]
    ),
    *(
        case(
            "RaggedTensorToTensor",
            UNKNOWN,
            floats(5, 2),
            default,
            [np.int64(6), INDICES[:, 0]],
            row_partition_types=["FIRST_DIM_SIZE", "VALUE_ROWIDS"],
        )
        for default in [0.5, [1.0, 2.0]]
    ),
    case(
        "RaggedTensorToTensor",
        np.int64([-1, 3]),
        floats(0),
        1.0,
        [np.int32([0, 0, 0])],
        row_partition_types=["ROW_SPLITS"],
    ),
    *(case("RaggedTensorToSparse", [OUTER, INNER], values) for values in [words(6), floats(6, 2)]),
    refused("RaggedTensorToSparse", [INNER], floats(5)),
    *(
        case("RaggedGather", [OUTER, INNER], floats(6, 2), indices, OUTPUT_RAGGED_RANK=rank)
        for indices, rank in [([2, 0, 0, 1], 2), ([[0, 1], [2, 2]], 3), (ints(0), 2)]
    ),
    refused("RaggedGather", [INNER], floats(6), [3], OUTPUT_RAGGED_RANK=1),
    case("RaggedRange", [0, 5, 2, 9], [3, 5, 0, 0], [1, 1, 1, -4]),
    case("RaggedRange", 0.5, [2.0, 3.0], 0.5, Tsplits=np.int32),
    case("RaggedRange", 0, 3, 1),
    refused("RaggedRange", 0, [3], 0),
]
