import numpy as np
import tensorflow as tf

from tests.support.op_cases import FLOATS, bools, case, floats, ints, refused, words

X = floats(4, 5, 6)
PARTS = [floats(2, 3), floats(2, 3, seed=1)]


def encoded(subscript):
    """Returns a Python subscript as the inputs and masks of a strided slice."""
    parts = subscript if isinstance(subscript, tuple) else (subscript,)
    spans = [part if isinstance(part, slice) else slice(0, 0) for part in parts]
    begin = [p if isinstance(p, int) else s.start or 0 for p, s in zip(parts, spans, strict=True)]
    end = [p + 1 if isinstance(p, int) else s.stop or 0 for p, s in zip(parts, spans, strict=True)]
    flags = {
        "begin_mask": [span.start is None for span in spans],
        "end_mask": [span.stop is None for span in spans],
        "ellipsis_mask": [part is ... for part in parts],
        "new_axis_mask": [part is None for part in parts],
        "shrink_axis_mask": [isinstance(part, int) for part in parts],
    }
    masks = {name: sum(bit << i for i, bit in enumerate(bits)) for name, bits in flags.items()}
    return (begin, end, [span.step or 1 for span in spans]), masks


def strided(subscript):
    bounds, masks = encoded(subscript)
    part = floats(*X[subscript].shape, seed=1)
    yield case("StridedSlice", X, *bounds, **masks)
    yield case("TensorStridedSliceUpdate", X, *bounds, part, **masks)
    yield case("StridedSliceGrad", X.shape, *bounds, part, **masks)


SUBSCRIPTS = [
    np.s_[1],
    np.s_[-1, 2, -3],
    np.s_[1:3, ::2, -2:],
    np.s_[::-1, 4:0:-2, :-99:-1],
    np.s_[..., 1],
    np.s_[None, 1:, ..., None, 0],
    np.s_[3:1, -99:99],
    np.s_[:, None],
]

CASES = [
    case("ParallelConcat", [floats(1, 3), floats(1, 3, seed=1)], shape=[2, 3]).same_as(
        lambda *rows: tf.concat(rows, 0)
    ),
    *(entry for subscript in SUBSCRIPTS for entry in strided(subscript)),
    case("StridedSlice", words(3), [1], [2], [1], shrink_axis_mask=1),
    case("StridedSlice", X, *np.int64([[2], [0], [1]]), shrink_axis_mask=1, begin_mask=1),
    case(
        "StridedSlice",
        X,
        [1, 1],
        [2, 2],
        [1, 1],
        new_axis_mask=3,
        shrink_axis_mask=1,
        ellipsis_mask=2,
    ),
    refused("StridedSlice", X, [4], [5], [1], shrink_axis_mask=1),
    refused("StridedSlice", X, [0], [1], [0]),
    refused("StridedSlice", ints(3), [0, 0], [1, 1], [1, 1]),
    *(case("Slice", X, [1, 0, 6], size) for size in [[2, -1, 0], [-1, 3, -1]]),
    case("Slice", words(3, 2), np.int64([1, 0]), np.int64([2, 1])),
    *(refused("Slice", ints(3), *bounds) for bounds in [([2], [2]), ([-1], [1]), ([0, 0], [1, 1])]),
    *(case("ConcatV2", PARTS, axis) for axis in [0, -1]),
    case("ConcatV2", [words(2), words(0), words(3)], np.int64(0)),
    refused("ConcatV2", [floats(2, 3), floats(3, 2)], 0),
    case("Concat", 1, PARTS),
    *(case("Pack", PARTS, axis=axis) for axis in [0, 1, -1]),
    *(case("Pack", items) for items in [[1, 2], [b"a", b"b\0"], [floats(dtype=FLOATS[3])] * 2]),
    refused("Pack", [floats(2), floats(3)]),
    *(case("Unpack", X, num=X.shape[axis], axis=axis) for axis in [0, -1]),
    case("Unpack", words(2), num=2),
    refused("Unpack", X, num=3),
    *(case("Split", axis, X, num_split=2) for axis in [0, -1]),
    case("Split", 0, floats(0, 2), num_split=3),
    refused("Split", 1, X, num_split=2),
    *(case("SplitV", X, sizes, -1, num_split=3) for sizes in [[1, 0, 5], [2, -1, 1]]),
    refused("SplitV", X, [1, 1], 0, num_split=2),
    *(case("Tile", x, times) for x in [ints(2, 3), words(1, 2)] for times in [[2, 3], [0, 1]]),
    case("Tile", 1.0, np.int32([])),
    refused("Tile", ints(2), [1, 1]),
    *(case("ReverseV2", X, np.int32(axes)) for axes in [[0], [-1, 1], []]),
    refused("ReverseV2", X, [0, 0]),
    case("Reverse", X, [True, False, True]),
    case("ReverseSequence", X, [0, 5, 2, 1], seq_dim=1),
    case("ReverseSequence", bools(3, 2, 2), np.int64([3, 2]), seq_dim=0, batch_dim=2),
    refused("ReverseSequence", X, [0, 6, 2, 1], seq_dim=1),
    *(case("Roll", X, shift, axis) for shift, axis in [(2, 1), ([-1, 9, 1], [0, -1, 0])]),
]
