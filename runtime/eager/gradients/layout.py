"""Ops that move elements about: reshaping, slicing, joining and padding."""

from fsio.runtime.eager.gradients.common import (
    Gradients,
    as_int32,
    each,
    reshaped_as,
    shape_of,
    unbroadcast,
)
from fsio.runtime.eager.rules import Operation, rule
from fsio.runtime.eager.tensor import Tensor, ops

_INVERSES = {
    "BatchToSpace": "SpaceToBatch",
    "BatchToSpaceND": "SpaceToBatchND",
    "DepthToSpace": "SpaceToDepth",
    "Diag": "DiagPart",
    "MatrixBandPart": "MatrixBandPart",
    "ReverseSequence": "ReverseSequence",
    "ReverseV2": "ReverseV2",
}
_INVERSES |= {inverse: name for name, inverse in _INVERSES.items()}


@rule(*_INVERSES)
def _undo(op: Operation, g: Tensor) -> Tensor:
    return ops[_INVERSES[op.type]](g, *op.inputs[1:], **op.attributes)


@rule("Reshape", "ExpandDims", "Squeeze")
def _reshape(op: Operation, g: Tensor) -> Tensor:
    return reshaped_as(g, op.inputs[0])


@rule("Transpose")
def _transpose(op: Operation, g: Tensor) -> Tensor:
    return ops.Transpose(g, ops.InvertPermutation(op.inputs[1] % max(g.ndim, 1)))


@rule("Roll")
def _roll(op: Operation, g: Tensor) -> Tensor:
    return ops.Roll(g, -op.inputs[1], op.inputs[2])


@rule("BroadcastTo")
def _broadcast(op: Operation, g: Tensor) -> Tensor:
    return unbroadcast(g, op.inputs[0])


@rule("Fill")
def _fill(op: Operation, g: Tensor) -> Gradients:
    return None, unbroadcast(g, op.inputs[1])


@rule("Tile")
def _tile(op: Operation, g: Tensor) -> Tensor:
    x, multiples = op.inputs
    paired = ops.Reshape(ops.Pack([as_int32(multiples), shape_of(x)], axis=1), [-1])
    return ops.Sum(ops.Reshape(g, paired), list(range(0, 2 * x.ndim, 2)))


@rule("Pack")
def _pack(op: Operation, g: Tensor) -> Gradients:
    return ops.Unpack(g, num=len(op.inputs), axis=op.attributes["axis"])


@rule("Unpack")
def _unpack(op: Operation, *gradients: Tensor) -> Tensor:
    return ops.Pack(gradients, axis=op.attributes["axis"])


@rule("Concat", "ConcatV2")
def _concatenate(op: Operation, g: Tensor) -> Gradients:
    if op.type == "Concat":
        return [None, *_split_as(g, op.inputs[1:], op.inputs[0])]
    return _split_as(g, op.inputs[:-1], op.inputs[-1])


def _split_as(whole: Tensor, parts: Gradients, axis: Tensor) -> Gradients:
    lengths = [shape_of(part)[int(axis)] for part in parts]
    return ops.SplitV(whole, lengths, int(axis), num_split=len(parts))


@rule("Split")
def _split(op: Operation, *gradients: Tensor) -> Gradients:
    return None, ops.ConcatV2(gradients, op.inputs[0])


@rule("SplitV")
def _split_unevenly(op: Operation, *gradients: Tensor) -> Tensor:
    return ops.ConcatV2(gradients, op.inputs[2])


@rule("Slice")
def _slice(op: Operation, g: Tensor) -> Tensor:
    before = as_int32(op.inputs[1])
    return ops.Pad(g, ops.Pack([before, shape_of(op.inputs[0]) - shape_of(g) - before], axis=1))


@rule("StridedSlice")
def _strided_slice(op: Operation, g: Tensor) -> Tensor:
    x, *bounds = op.inputs
    return ops.StridedSliceGrad(shape_of(x), *map(as_int32, bounds), g, **op.attributes)


@rule("StridedSliceGrad")
def _strided_slice_gradient(op: Operation, g: Tensor) -> Gradients:
    return None, None, None, None, ops.StridedSlice(g, *op.inputs[1:4], **op.attributes)


@rule("TensorStridedSliceUpdate")
def _strided_update(op: Operation, g: Tensor) -> Gradients:
    _, *bounds, value = op.inputs
    covered = ops.StridedSlice(g, *bounds, **op.attributes)
    rest = ops.TensorStridedSliceUpdate(g, *bounds, ops.ZerosLike(covered), **op.attributes)
    return rest, None, None, None, unbroadcast(covered, value)


@rule("Pad", "PadV2")
def _pad(op: Operation, g: Tensor) -> Gradients:
    x, paddings = op.inputs[:2]
    inner = ops.Slice(g, as_int32(paddings)[:, 0], shape_of(x))
    axes = list(range(g.ndim))
    return each(op, lambda: inner, None, lambda: ops.Sum(g, axes) - ops.Sum(inner, axes))


@rule("MirrorPad")
def _mirror_pad(op: Operation, g: Tensor) -> Tensor:
    """Padding the elements' numbers shows where each one went."""
    x, paddings = op.inputs
    numbers = reshaped_as(ops.Range(0, ops.Size(x), 1), x)
    origins = ops.MirrorPad(numbers, paddings, **op.attributes)
    return reshaped_as(ops.UnsortedSegmentSum(g, origins, ops.Size(x)), x)


@rule("MatrixDiagV3")
def _to_diagonals(op: Operation, g: Tensor) -> Tensor:
    return ops.MatrixDiagPartV3(g, op.inputs[1], 0, **op.attributes)


@rule("MatrixDiagPartV3")
def _from_diagonals(op: Operation, g: Tensor) -> Tensor:
    x, band, _ = op.inputs
    return ops.MatrixSetDiagV3(ops.ZerosLike(x), g, band, **op.attributes)


@rule("MatrixSetDiagV3")
def _set_diagonals(op: Operation, g: Tensor) -> Gradients:
    _, diagonals, band = op.inputs
    rest = ops.MatrixSetDiagV3(g, ops.ZerosLike(diagonals), band, **op.attributes)
    return rest, ops.MatrixDiagPartV3(g, band, 0, **op.attributes)
