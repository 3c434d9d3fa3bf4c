"""TensorLists and TensorArrays, which carry a loop's inputs and results.

A TensorArray's gradient travels along its flow, the scalar that orders the ops on it.
"""

from collections.abc import Iterable

from fsio.runtime.eager.gradients.common import Gradients
from fsio.runtime.eager.rules import Operation, rule
from fsio.runtime.eager.tensor import Tensor, ops


class _Items(dict[int, Tensor]):
    """A list's gradient: those of its elements, by index, without the zeros.

    Each has one holder at a time, who changes it in place. A long loop thus takes linear time.
    """

    def __add__(self, other: "_Items") -> "_Items":
        smaller, larger = sorted([self, other], key=len)
        return larger.plus(smaller.items())

    def plus(self, items: Iterable[tuple[int, Tensor]]) -> "_Items":
        for index, gradient in items:
            self[index] = self[index] + gradient if index in self else gradient
        return self

    def take(self, index: int, like: Tensor) -> Tensor:
        return self.pop(index) if index in self else ops.ZerosLike(like)

    def take_rows(self, indices: Iterable[int], like: Tensor) -> Tensor:
        if not len(like):
            return ops.ZerosLike(like)
        zeros = ops.ZerosLike(like[0])
        return ops.Pack([self.pop(index, zeros) for index in indices])


def _from_rows(indices: Iterable[int], g: Tensor) -> _Items:
    return _Items().plus(zip(indices, g, strict=True))


def _length(items: Tensor) -> int:
    return int(ops.TensorListLength(items))


@rule("TensorListFromTensor")
def _from_tensor(op: Operation, g: _Items) -> Tensor:
    return g.take_rows(range(len(op.inputs[0])), op.inputs[0])


@rule("TensorListScatter", "TensorListScatterV2")
def _scatter(op: Operation, g: _Items) -> Tensor:
    return g.take_rows(op.inputs[1].array.tolist(), op.inputs[0])


@rule("TensorListScatterIntoExistingList")
def _scatter_into(op: Operation, g: _Items) -> Gradients:
    return g, g.take_rows(op.inputs[2].array.tolist(), op.inputs[1])


@rule("TensorListStack")
def _stack(op: Operation, g: Tensor) -> _Items:
    return _from_rows(range(len(g)), g)


@rule("TensorListGather")
def _gather(op: Operation, g: Tensor) -> _Items:
    return _from_rows(op.inputs[1].array.tolist(), g)


def _from_pieces(op: Operation, g: Tensor) -> _Items:
    lengths = op.outputs[1]
    return _Items(enumerate(ops.SplitV(g, lengths, 0, num_split=len(lengths))))


@rule("TensorListConcatV2")
def _concatenate(op: Operation, g: Tensor, _: None) -> _Items:
    return _from_pieces(op, g)


@rule("TensorListGetItem")
def _get(op: Operation, g: Tensor) -> _Items:
    return _Items({int(op.inputs[1]): g})


@rule("TensorListSetItem")
def _set(op: Operation, g: _Items) -> Gradients:
    return g, None, g.take(int(op.inputs[1]), op.inputs[2])


@rule("TensorListPushBack")
def _push(op: Operation, g: _Items) -> Gradients:
    return g, g.take(_length(op.inputs[0]), op.inputs[1])


@rule("TensorListPopBack")
def _pop(op: Operation, rest: _Items | None, g: Tensor) -> _Items:
    return (rest or _Items()).plus([(_length(op.outputs[0]), g)])


@rule("TensorListResize")
def _resize(op: Operation, g: _Items) -> _Items:
    length = _length(op.inputs[0])
    return _Items({index: item for index, item in g.items() if index < length})


@rule("TensorArrayReadV3")
def _read(op: Operation, g: Tensor) -> Gradients:
    return None, None, _get(op, g)


@rule("TensorArrayGatherV3")
def _gather_array(op: Operation, g: Tensor) -> Gradients:
    return None, None, _gather(op, g)


@rule("TensorArrayConcatV3")
def _concatenate_array(op: Operation, g: Tensor, _: None) -> Gradients:
    return None, _from_pieces(op, g)


@rule("TensorArrayWriteV3")
def _write(op: Operation, g: _Items) -> Gradients:
    return None, None, g.take(int(op.inputs[1]), op.inputs[2]), g


@rule("TensorArrayScatterV3")
def _scatter_array(op: Operation, g: _Items) -> Gradients:
    return None, None, g.take_rows(op.inputs[1].array.tolist(), op.inputs[2]), g
