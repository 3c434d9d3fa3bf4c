"""Matrix products, einsum and linear systems."""

from functools import partial

from fsio.runtime.eager.gradients.common import (
    Gradients,
    each,
    each_broadcast,
    shape_of,
    unbroadcast,
)
from fsio.runtime.eager.rules import Operation, rule
from fsio.runtime.eager.tensor import Tensor, ops
from fsio.runtime.kernels.matmul import einsum_labels


def _product(x: Tensor, flip_x: bool, y: Tensor, flip_y: bool) -> Tensor:
    if x.ndim == y.ndim == 2:
        return ops.MatMul(x, y, transpose_a=flip_x, transpose_b=flip_y)
    return ops.BatchMatMulV2(x, y, adj_x=flip_x, adj_y=flip_y)


@rule("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(op: Operation, g: Tensor) -> Gradients:
    a, b = op.inputs
    is_plain = op.type == "MatMul"
    flags = ("transpose_a", "transpose_b") if is_plain else ("adj_x", "adj_y")
    flip_a, flip_b = map(op.get_attr, flags)
    return (each if is_plain else each_broadcast)(
        op,
        lambda: _product(b, flip_b, g, True) if flip_a else _product(g, False, b, not flip_b),
        lambda: _product(g, True, a, flip_a) if flip_b else _product(a, not flip_a, g, False),
    )


@rule("Einsum")
def _einsum(op: Operation, g: Tensor) -> Gradients:
    terms, result = einsum_labels(op.attributes["equation"], [x.ndim for x in op.inputs])

    def operand(index: int) -> Tensor:
        """TensorFlow broadcasts only under an ellipsis, and `terms` have none left."""
        x: Tensor = op.inputs[index]
        if "..." not in op.attributes["equation"]:
            return x
        places = [(result + terms[index]).index(label) for label in terms[index]]
        sizes = ops.ConcatV2([shape_of(g), shape_of(x)], 0)
        return ops.BroadcastTo(x, ops.GatherV2(sizes, places, 0))

    def gradient(index: int) -> Tensor:
        x, own = op.inputs[index], terms[index]
        others = [i for i in range(len(terms)) if i != index]
        given = ",".join([result, *(terms[i] for i in others)])
        distinct = "".join(dict.fromkeys(own))
        shared = "".join(label for label in distinct if label in given)
        total = ops.Einsum([g, *map(operand, others)], equation=f"{given}->{shared}")
        if shared != distinct:  # The axes that only `x` has were summed.
            total = total[tuple(slice(None) if label in shared else None for label in distinct)]
            sizes = ops.GatherV2(shape_of(x), [own.index(label) for label in distinct], 0)
            total = ops.BroadcastTo(total, ops.BroadcastArgs(sizes, shape_of(total)))
        if distinct != own:  # A repeated label took a diagonal.
            total = ops.Einsum([total], equation=f"{distinct}->{own}")
        return unbroadcast(total, x)

    return each(op, partial(gradient, 0), partial(gradient, 1))


@rule("MatrixInverse")
def _inverse(op: Operation, g: Tensor) -> Tensor:
    inverse = op.outputs[0]
    if op.attributes["adjoint"]:
        return -_product(inverse, False, _product(g, True, inverse, False), False)
    return -_product(inverse, True, _product(g, False, inverse, True), False)


@rule("MatrixDeterminant")
def _determinant(op: Operation, g: Tensor) -> Tensor:
    return ops.Mul(g, op.outputs[0])[..., None, None] * ops.MatrixInverse(
        op.inputs[0], adjoint=True
    )


@rule("MatrixSolve")
def _solve(op: Operation, g: Tensor) -> Gradients:
    adjoint, solution = op.attributes["adjoint"], op.outputs[0]
    right = ops.MatrixSolve(op.inputs[0], g, adjoint=not adjoint)
    first, second = (solution, right) if adjoint else (right, solution)
    return -_product(first, False, second, True), right
