import numpy as np

from tests.support.op_cases import FLOATS, INDICES, case, floats, ints, refused, words

X = floats(3, 4, 5)
CELLS = [[0, 1], [2, 3], [0, 1]]
SCATTERS = ["Add", "Sub", "Max", "Min", "Update"]

CASES = [
    *(
        case("GatherV2", X, indices, axis)
        for indices in [2, [[0, 2], [1, 1]], np.int64([])]
        for axis in [0, 1, -1]
    ),
    *(
        case("GatherV2", X, ints(*shape, low=0, high=4), axis, batch_dims=batch)
        for shape, axis, batch in [
            ((3, 2), 1, 1),
            ((3,), 2, 1),
            ((3, 4, 2), 2, 2),
            ((3, 4, 2), 2, -1),
        ]
    ),
    case("GatherV2", words(4), 1, 0),
    *(refused("GatherV2", X, [index], 0) for index in [3, -1]),
    refused("GatherV2", X, ints(2, 2, low=0, high=2), 1, batch_dims=1),
    case("Gather", X, [2, 0]),
    *(case("GatherNd", X, np.int32(i)) for i in [CELLS, [1, 2, 3], [[[2]]], [[], []], ints(0, 2)]),
    case("GatherNd", words(3, 4), CELLS),
    case("GatherNd", X, [[0, 1], [3, 0]], bad_indices_policy="IGNORE"),
    *(refused("GatherNd", X, [index]) for index in [[0, 4], [-1, 0], [0, 0, 0, 0]]),
    *(case("ScatterNd", CELLS, ints(3, 5, dtype=t), [3, 4, 5]) for t in FLOATS + INDICES),
    case("ScatterNd", ints(0, 1), floats(0), [3]),
    case("ScatterNd", [[0], [7]], floats(2), [3], bad_indices_policy="IGNORE"),
    refused("ScatterNd", [[3]], floats(1), [3]),
    refused("ScatterNd", [[0]], floats(2), [3]),
    *(case(f"TensorScatter{kind}", X, CELLS, floats(3, 5)) for kind in SCATTERS),
    case("TensorScatterUpdate", words(4), [[[1]], [[3]]], words(2, 1)),
    case("ScatterNdNonAliasingAdd", X, CELLS, floats(3, 5)),
    *(case(f"Inplace{kind}", X, [2, 0], floats(2, 4, 5)) for kind in ["Update", "Add", "Sub"]),
    case("DynamicPartition", X, [2, 0, 2], num_partitions=4),
    case("DynamicPartition", words(2, 3), [[1, 0, 1], [0, 0, 1]], num_partitions=2),
    case("DynamicPartition", floats(2), 1, num_partitions=2),
    refused("DynamicPartition", X, [0, 1, 2], num_partitions=2),
    *(
        case(name, [[[2], [0]], 1, ints(0)], [floats(2, 1, 3), floats(3), floats(0, 3)])
        for name in ["DynamicStitch", "ParallelDynamicStitch"]
    ),
    case("DynamicStitch", [[0, 1], [1]], [words(2), [b"last"]]),
    refused("DynamicStitch", [[0, -1]], [floats(2)]),
]
