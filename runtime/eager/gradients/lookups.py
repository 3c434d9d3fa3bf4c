"""Reading variables, and gathering and scattering by index. Every gradient is dense."""

from fsio.runtime.eager.gradients.common import Gradients, as_int32, reshaped_as, shape_of
from fsio.runtime.eager.rules import Operation, rule
from fsio.runtime.eager.tensor import Tensor, ops


@rule("ReadVariableOp")
def _read(op: Operation, g: Tensor) -> Tensor:
    return g


def _scattered(g: Tensor, shape: Tensor, indices: Tensor, axis: int, batch_rank: int) -> Tensor:
    """Adds up the slices of `g` where a gather along `axis` found them."""
    if axis == 0:
        return ops.UnsortedSegmentSum(g, indices, shape[0])
    batches, outer, inner = (
        ops.Prod(sizes, 0)
        for sizes in (shape[:batch_rank], shape[batch_rank:axis], shape[axis + 1 :])
    )
    count = ops.Prod(shape_of(indices)[batch_rank:], 0)
    first_rows = ops.Reshape(ops.Range(0, batches * outer, 1), [batches, outer, 1]) * shape[axis]
    rows = first_rows + ops.Reshape(as_int32(indices), [batches, 1, count])
    slices = ops.Reshape(g, [batches, outer, count, inner])
    return ops.Reshape(ops.UnsortedSegmentSum(slices, rows, batches * outer * shape[axis]), shape)


@rule("Gather", "GatherV2", "ResourceGather")
def _gather(op: Operation, g: Tensor) -> Tensor:
    shape, indices = shape_of(op.inputs[0]), op.inputs[1]
    batch_rank = op.attributes.get("batch_dims", 0)
    batch_rank += indices.ndim if batch_rank < 0 else 0
    axis = int(op.inputs[2]) % op.inputs[0].ndim if op.type == "GatherV2" else batch_rank
    return _scattered(g, shape, indices, axis, batch_rank)


@rule("TopKV2")
def _top(op: Operation, g: Tensor, _: None) -> Tensor:
    last = g.ndim - 1
    return _scattered(g, shape_of(op.inputs[0]), op.outputs[1], last, last)


@rule("GatherNd", "ResourceGatherNd")
def _gather_points(op: Operation, g: Tensor) -> Tensor:
    return ops.ScatterNd(as_int32(op.inputs[1]), g, shape_of(op.inputs[0]))


@rule("ScatterNd")
def _scatter(op: Operation, g: Tensor) -> Gradients:
    return None, ops.GatherNd(g, op.inputs[0])


@rule("TensorScatterAdd", "TensorScatterSub", "TensorScatterUpdate")
def _scatter_into(op: Operation, g: Tensor) -> Gradients:
    _, indices, updates = op.inputs
    picked = ops.GatherNd(g, indices)
    if op.type == "TensorScatterUpdate":
        g = ops.TensorScatterUpdate(g, indices, ops.ZerosLike(updates))
    return g, None, -picked if op.type == "TensorScatterSub" else picked


@rule("DynamicStitch", "ParallelDynamicStitch")
def _stitch(op: Operation, g: Tensor) -> Gradients:
    places = op.inputs[: len(op.inputs) // 2]
    return [*[None] * len(places), *(ops.GatherV2(g, indices, 0) for indices in places)]


@rule("DynamicPartition")
def _partition(op: Operation, *gradients: Tensor) -> Tensor:
    data, partitions = op.inputs
    numbers = reshaped_as(ops.Range(0, ops.Size(partitions), 1), partitions)
    places = ops.DynamicPartition(numbers, partitions, num_partitions=len(gradients))
    return reshaped_as(ops.DynamicStitch(places, gradients), data)


@rule("SparseToDense")
def _densify(op: Operation, g: Tensor) -> Gradients:
    indices, _, values, _ = op.inputs
    picked = ops.GatherNd(g, indices if indices.ndim == 2 else ops.Reshape(indices, [-1, 1]))
    placed = ops.Sum(picked, 0)
    return None, None, picked if values.ndim else placed, ops.Sum(g, list(range(g.ndim))) - placed


@rule("SparseTensorDenseMatMul")
def _sparse_product(op: Operation, g: Tensor) -> Gradients:
    indices, values, shape, dense = op.inputs
    flip_a, flip_b = op.attributes["adjoint_a"], op.attributes["adjoint_b"]
    rows, columns = indices[:, int(flip_a)], indices[:, int(not flip_a)]
    matrix = ops.Transpose(dense, [1, 0]) if flip_b else dense
    for_values = ops.Sum(ops.GatherV2(g, rows, 0) * ops.GatherV2(matrix, columns, 0), 1)
    for_dense = ops.SparseTensorDenseMatMul(indices, values, shape, g, adjoint_a=not flip_a)
    return None, for_values, None, ops.Transpose(for_dense, [1, 0]) if flip_b else for_dense
