"""Calls whose gradients are compared with TensorFlow's. Every float array is a source."""

import numpy as np

from tests.support.op_cases import bools, case, ints
from tests.support.op_cases import floats as any_floats


def floats(*shape, low=-2.0, high=2.0, seed=0):
    return any_floats(*shape, low=low, high=high, seed=seed)


def positive(*shape, seed=0):
    return floats(*shape, low=0.2, high=0.9, seed=seed)


def _elementwise():
    anywhere = "Abs Asinh Atan Cos Cosh Elu Erf Erfc Exp Expm1 Neg Relu Selu Sigmoid Sign Sin Sinh"
    for name in f"{anywhere} Snapshot Softplus Softsign Square Tanh".split():
        yield case(name, floats(3, 4))
    for name in [
        "Acos",
        "Asin",
        "Atanh",
        "Inv",
        "Log",
        "Log1p",
        "Reciprocal",
        "Rsqrt",
        "Sqrt",
        "Tan",
    ]:
        yield case(name, positive(3, 4))
    yield case("Lgamma", positive(3))
    yield case("Acosh", 1 + positive(5))
    yield case("Relu6", floats(20, high=9))
    yield case("Relu", np.float32([0, -0.0, 1]))
    yield case("LeakyRelu", floats(3, 4), alpha=0.3)
    yield case("CheckNumerics", floats(3), message="m")
    yield case("EnsureShape", floats(3), shape=[None])
    yield case("Cast", floats(3), DstT="float64")
    names = "Add AddV2 Atan2 Div DivNoNan FloorMod Maximum Minimum Mul MulNoNan Pow RealDiv"
    for name in f"{names} SquaredDifference Sub Xdivy Xlog1py Xlogy".split():
        yield case(name, positive(2, 1, 4), positive(3, 1, seed=1))
    yield case("Mul", floats(), floats(2, 3))
    yield case("Add", floats(0, 3), floats(1, 3))
    yield case("Maximum", np.float32([1, 2, 3]), np.float32([1, 3, 2]))
    yield case("DivNoNan", floats(3), np.float32([0, 1, 2]))
    yield case("Pow", np.float32([-2, 0, 3]), np.float32(3))
    for name in ["ReluGrad", "Relu6Grad", "SigmoidGrad", "TanhGrad"]:
        yield case(name, floats(3, 4), floats(3, 4, seed=1))
    yield case("AddN", [floats(3, seed=seed) for seed in range(3)])
    yield case("Select", bools(3), floats(3, 2), floats(3, 2, seed=1))
    yield case("SelectV2", bools(3, 1), floats(4), floats(2, 1, 1))
    yield case("ClipByValue", floats(9), -positive(9), positive(9, seed=1))


def _products():
    for a in False, True:
        for b in False, True:
            x, y = (4, 3) if a else (3, 4), (5, 4) if b else (4, 5)
            yield case("MatMul", floats(*x), floats(*y), transpose_a=a, transpose_b=b)
            yield case("BatchMatMulV2", floats(2, 1, *x), floats(3, *y), adj_x=a, adj_y=b)
        square = floats(2, 3, 3) + 4 * np.eye(3, dtype=np.float32)
        yield case("MatrixInverse", square, adjoint=a)
        yield case("MatrixSolve", square, floats(2, 3, 2), adjoint=a)
    yield case("MatrixDeterminant", square)
    yield case("BatchMatMul", floats(2, 3, 4), floats(2, 4, 5))
    yield case("BatchMatMulV3", floats(2, 3, 4), floats(4, 5), Tout="float32")
    for equation, *shapes in [
        ("abc,cde->abde", (2, 3, 4), (4, 2, 3)),
        ("aecd,abcd->acbe", (2, 3, 2, 4), (2, 5, 2, 4)),
        ("...ij,...jk->...ik", (2, 1, 3, 4), (5, 4, 2)),
        ("ab,bc->c", (2, 3), (3, 4)),
        ("aab,b->a", (3, 3, 2), (2,)),
        ("ii->", (3, 3)),
        ("abc->ca", (2, 3, 4)),
    ]:
        yield case("Einsum", [floats(*shape) for shape in shapes], equation=equation)


def _reductions():
    for name in ["Sum", "Mean", "Max", "Min", "Prod", "EuclideanNorm"]:
        yield case(name, floats(2, 3, 4), [0, -1])
        yield case(name, floats(2, 3, 4), 1, keep_dims=True)
        yield case(name, floats(2, 3), [0, 1])
    yield case("Max", np.float32([[1, 3, 3], [2, 2, 2]]), 1)
    yield case("Prod", np.float32([[0, 3, 4], [2, 0, 0]]), 1)
    yield case("L2Loss", floats(3, 2))
    for name in "Cumsum", "Cumprod":
        yield case(name, positive(3, 4), 1)
        yield case(name, positive(3, 4), 0, exclusive=True, reverse=True)
    yield case("Cumprod", np.float32([2, 0, 3, 4]), 0)
    for kind in ["Sum", "Mean", "Max", "Min"]:
        yield case(f"Segment{kind}", floats(4, 2), [0, 0, 2, 2])
    for kind in ["Sum", "Max", "Min"]:
        yield case(f"UnsortedSegment{kind}", floats(4, 2), [2, -1, 0, 2], 4)
    for kind in ["Sum", "Mean", "SqrtN"]:
        bag = floats(5, 2), [4, 0, 0, 2], [0, 0, 0, 2]
        yield case(f"SparseSegment{kind}", *bag)
        yield case(f"SparseSegment{kind}WithNumSegments", *bag, 4)


def _layout():
    x, image = floats(2, 3, 4), floats(4, 4, 4, 4)
    yield case("Reshape", x, [4, -1])
    yield case("ExpandDims", x, -1)
    yield case("Squeeze", floats(2, 1, 3), axis=[1])
    yield case("Transpose", x, [1, 2, 0])
    yield case("Roll", x, [1, -2], [1, 2])
    yield case("BroadcastTo", floats(3, 1), [2, 3, 4])
    yield case("Fill", [2, 3], floats())
    yield case("Tile", x, [2, 1, 3])
    yield case("Pack", [x, -x], axis=-2)
    yield case("Unpack", x, num=3, axis=1)
    yield case("ConcatV2", [x, floats(2, 3, 1)], -1)
    yield case("Concat", 1, [x, floats(2, 1, 4)])
    yield case("Split", -1, x, num_split=2)
    yield case("SplitV", x, [1, -1], 1, num_split=2)
    yield case("Slice", x, [0, 1, 1], [-1, 2, 2])
    bounds = [1, 0, 3], [2, 0, 0], [1, 1, -2]
    masks = {"shrink_axis_mask": 1, "ellipsis_mask": 2}
    yield case("StridedSlice", x, *bounds, **masks)
    yield case("StridedSliceGrad", [2, 3, 4], *bounds, floats(3, 2), **masks)
    yield case("TensorStridedSliceUpdate", x, *bounds, floats(3, 2), **masks)
    paddings = [[0, 1], [2, 0], [1, 3]]
    yield case("Pad", x, paddings)
    yield case("PadV2", x, paddings, 1.5)
    for mode in "REFLECT", "SYMMETRIC":
        yield case("MirrorPad", x, paddings, mode=mode)
    yield case("ReverseV2", x, [0, -1])
    yield case("ReverseSequence", x, [2, 3], seq_dim=1)
    for name in "DepthToSpace", "SpaceToDepth":
        yield case(name, image, block_size=2)
    for name in "BatchToSpace", "SpaceToBatch":
        yield case(name, image, [[1, 1], [0, 2]], block_size=2)
        yield case(f"{name}ND", image, [2, 2], [[1, 1], [0, 2]])
    yield case("Diag", floats(3))
    yield case("DiagPart", floats(3, 3))
    yield case("MatrixBandPart", x, 1, 0)
    yield case("MatrixDiagV3", floats(2, 3), 1, -1, -1, 0.0)
    yield case("MatrixDiagPartV3", x, 1, 0.0)


def _lookups():
    x = floats(3, 4, 2)
    yield case("Gather", x, [2, 0, 2])
    yield case("GatherV2", x, ints(2, 5, low=0, high=3, dtype=np.int64), 0)
    yield case("GatherV2", x, ints(2, 5, low=0, high=4), -2)
    yield case("GatherV2", x, 1, 2)
    yield case("GatherV2", x, ints(3, 5, low=0, high=4), 1, batch_dims=1)
    yield case("GatherV2", x, ints(3, 5, low=0, high=2), 2, batch_dims=1)
    yield case("GatherNd", x, [[0, 1], [2, 3], [0, 1]])
    yield case("TopKV2", floats(2, 3, 5), 2)
    yield case("ScatterNd", [[0], [2], [0]], floats(3, 2), [4, 2])
    for kind in ["Add", "Sub", "Update"]:
        yield case(f"TensorScatter{kind}", x, [[0, 1], [2, 3]], floats(2, 2))
    for name in "DynamicStitch", "ParallelDynamicStitch":
        yield case(name, [np.int32([2, 0]), np.int32([1])], [floats(2, 3), floats(1, 3)])
    yield case("DynamicPartition", x, [1, 0, 1], num_partitions=2)
    points, shape = np.int64([[0, 1], [1, 0], [2, 2]]), np.int64([3, 3])
    yield case("SparseToDense", points, shape, floats(3), floats())
    for flip in False, True:
        sparse = points, floats(3), shape
        yield case("SparseTensorDenseMatMul", *sparse, floats(3, 3), adjoint_a=flip, adjoint_b=flip)


def _images():
    image, volume = floats(2, 7, 6, 4), floats(1, 5, 4, 4, 2)
    for padding in "SAME", "VALID":
        moves = {"strides": [1, 2, 2, 1], "padding": padding}
        yield case("Conv2D", image, floats(3, 2, 4, 3), **moves)
        yield case("DepthwiseConv2dNative", image, floats(3, 2, 4, 2), **moves)
        yield case("MaxPool", image, ksize=[1, 3, 2, 1], **moves)
        yield case("AvgPool", image, ksize=[1, 3, 2, 1], **moves)
    flat, deep = {"strides": [1, 2, 2, 1], "padding": "SAME"}, {"strides": [1, 2, 1, 2, 1]}
    deep["padding"] = "SAME"
    for name, end, x, w, y, moves in [
        ("Conv2D", "", image, floats(3, 2, 4, 3), floats(2, 4, 3, 3), flat),
        ("DepthwiseConv2dNative", "", image, floats(3, 2, 4, 2), floats(2, 4, 3, 8), flat),
        ("Conv3D", "V2", volume, floats(2, 3, 2, 2, 3), floats(1, 3, 4, 2, 3), deep),
    ]:
        yield case(f"{name}BackpropInput{end}", list(x.shape), w, y, **moves)
        yield case(f"{name}BackpropFilter{end}", x, list(w.shape), y, **moves)
    yield case("Conv3D", volume, floats(2, 3, 2, 2, 3), **deep)
    for name in "MaxPool3D", "AvgPool3D":
        yield case(name, volume, ksize=[1, 2, 2, 2, 1], **deep)
    yield case("AvgPoolGrad", [2, 7, 6, 4], floats(2, 4, 3, 4), ksize=[1, 3, 2, 1], **flat)
    pooled = floats(1, 3, 4, 2, 2)
    yield case("AvgPool3DGrad", list(volume.shape), pooled, ksize=[1, 2, 2, 2, 1], **deep)
    yield case("MaxPoolV2", image, [1, 2, 2, 1], [1, 2, 1, 1], padding="SAME")
    even = floats(2, 4, 6, 3)
    maxima = even.reshape(2, 2, 2, 3, 2, 3).max((2, 4))
    yield case("MaxPoolGrad", even, maxima, floats(2, 2, 3, 3), ksize=[1, 2, 2, 1], **flat)
    for name in "ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor":
        for options in {}, {"align_corners": True}, {"half_pixel_centers": True}:
            yield case(name, image, [11, 4], **options)
    yield case("ScaleAndTranslate", image, [11, 4], [1.5, 0.7], [0.5, -0.2])


def _networks():
    image = floats(2, 3, 4, 5)
    yield case("BiasAdd", image, floats(5))
    yield case("BiasAdd", image, floats(3), data_format="NCHW")
    yield case("BiasAddV1", image, floats(5))
    yield case("BiasAddGrad", image)
    yield case("Softmax", floats(2, 3, 4))
    yield case("LogSoftmax", floats(3, 4))
    yield case("SoftmaxCrossEntropyWithLogits", floats(2, 2), np.float32([[0.3, 0.7], [1, 0]]))
    yield case("SoftmaxCrossEntropyWithLogits", floats(2, 2), [[0.3, 0.7], [1.0, 0.0]])
    yield case("SparseSoftmaxCrossEntropyWithLogits", floats(3, 4), [0, 3, 1])
    yield case("LRN", image, depth_radius=1, alpha=0.5, beta=0.75)
    vectors = floats(5), floats(5, seed=1), floats(5, seed=2), positive(5)
    for name in "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3":
        for is_training in False, True:
            yield case(name, image, *vectors, is_training=is_training, epsilon=0.01)
    state = floats(2, 3), floats(2, 3, seed=1)
    weights = floats(7, 12), *(floats(3, seed=seed) for seed in range(3)), floats(12)
    for name in "BlockLSTM", "BlockLSTMV2":
        yield case(name, 4, floats(4, 2, 4), *state, *weights, use_peephole=True, cell_clip=1.0)
    gates = floats(7, 6), floats(7, 3), floats(6), floats(3)
    yield case("LSTMBlockCell", floats(2, 4), *state, *weights, use_peephole=True)
    yield case("GRUBlockCell", floats(2, 4), state[0], *gates)


FAMILIES = _elementwise, _products, _reductions, _layout, _lookups, _images, _networks
CASES = [one for family in FAMILIES for one in family()]
