"""TensorArrays and stacks, in which TensorFlow 1's loops keep values. Each run makes its own.

Elements are touched only through views and `calls`, so that a recording can see through an array.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import InvalidArgumentError
from fsio.runtime.core import calls
from fsio.runtime.core.registry import op
from fsio.runtime.core.traits import THIRD
from fsio.runtime.core.values import Resource
from fsio.runtime.kernels.common import DType, integers, require, zeros
from fsio.runtime.kernels.lists import joined, merged_shape, pieces, reserve_views, unstacked

_HINTS = ("clear_after_read", "identical_element_shapes", "tensor_array_name")
_FLOW = np.zeros((), np.float32)
"""The value that ops on a TensorArray hand each other, only to fix their order."""


@dataclass(eq=False)
class TensorArray(Resource):
    """Elements that are written once each, or else, for gradients, added up."""

    dtype: DType
    size: int
    element_shape: Shape | None
    can_grow: bool = False
    forward: "TensorArray | None" = None
    """The array of which this is the gradient."""
    elements: dict[int, Array] = field(default_factory=dict)
    gradients: dict[str, "TensorArray"] = field(default_factory=dict)

    def write(self, items: Iterable[tuple[int, Array]]) -> Array:
        """Sets elements by index, and returns the flow."""
        for index, item in items:
            self.size = max(self.size, index + 1) if self.can_grow else self.size
            self._check(index)
            if index in self.elements:
                require(self.forward, f"element {index} has already been written")
                item = calls.run(np.add, self.elements[index], item)
            self.elements[index] = item
            self.nbytes += item.nbytes
        return _FLOW

    def read(self, index: int) -> Array:
        """Returns an element, or zeros if it was never written."""
        self._check(index)
        if index in self.elements:
            return self.elements[index]
        if self.forward and index in self.forward.elements:
            return zeros(self.forward.elements[index].shape, self.dtype)
        return zeros(self.known_shape(None), self.dtype)

    def known_shape(self, hint: Shape | None) -> Shape:
        """Returns the shape of an element, from whatever tells it."""
        shape = merged_shape(self.element_shape, hint)
        if shape is not None and -1 not in shape:
            return shape
        require(self.elements, "the shape of the array's elements is not known")
        return next(iter(self.elements.values())).shape

    def _check(self, index: int) -> None:
        if not 0 <= index < self.size:
            raise InvalidArgumentError(f"an array of {self.size} has no element {index}")


def _generations(name: str) -> list[str]:
    """Returns the three names that an op on TensorArrays has had."""
    return [f"TensorArray{name}{version}" for version in ("", "V2", "V3")]


@op("TensorArrayV3", outputs=["handle", "flow"], stateful=True, ignore=_HINTS, container=True)
def _create(
    size: Array, *, dtype: DType, element_shape: Shape | None = None, dynamic_size: bool = False
) -> tuple[TensorArray, Array]:
    require(size.item() >= 0, "an array's size must not be negative")
    return TensorArray(dtype, size.item(), element_shape, dynamic_size), _FLOW


@op("TensorArray", "TensorArrayV2", stateful=True, ignore=_HINTS, container=True)
def _create_without_flow(
    size: Array, *, dtype: DType, element_shape: Shape | None = None, dynamic_size: bool = False
) -> TensorArray:
    return _create(size, dtype=dtype, element_shape=element_shape, dynamic_size=dynamic_size)[0]


@op("TensorArrayGradV3", outputs=["grad_handle", "flow_out"], stateful=True, container=True)
def _gradient(array: TensorArray, flow: Array, *, source: str) -> tuple[TensorArray, Array]:
    if source not in array.gradients:
        gradient = TensorArray(array.dtype, array.size, array.element_shape, forward=array)
        array.gradients[source] = gradient
    array.gradients[source].size = array.size  # It may have grown since.
    return array.gradients[source], _FLOW


@op("TensorArrayGrad", "TensorArrayGradV2", stateful=True, container=True)
def _gradient_without_flow(array: TensorArray, flow: Array, *, source: str) -> TensorArray:
    return _gradient(array, flow, source=source)[0]


@op(*_generations("Size"), stateful=True, container=True)
def _size(array: TensorArray, flow: Array) -> Array:
    return np.array(array.size, np.int32)


@op(*_generations("Write"), stateful=True, container=True, replays=THIRD)
def _write(array: TensorArray, index: Array, item: Array, flow: Array) -> Array:
    return array.write([(index.item(), item)])


@op(*_generations("Scatter"), stateful=True, container=True, replays=THIRD)
def _scatter(array: TensorArray, indices: Array, x: Array, flow: Array) -> Array:
    return array.write(zip(integers(indices), unstacked(x), strict=True))


@op("TensorArrayUnpack", stateful=True, container=True)
def _unpack(array: TensorArray, x: Array, flow: Array) -> Array:
    return array.write(enumerate(unstacked(x)))


@op(*_generations("Split"), stateful=True, container=True)
def _split(array: TensorArray, x: Array, lengths: Array, flow: Array) -> Array:
    return array.write(enumerate(pieces(x, lengths)))


@op(*_generations("Read"), stateful=True, ignore=["dtype"], container=True)
def _read(array: TensorArray, index: Array, flow: Array) -> Array:
    return array.read(index.item())


@op(*_generations("Gather"), stateful=True, ignore=["dtype"], container=True)
def _gather(
    array: TensorArray, indices: Array, flow: Array, *, element_shape: Shape | None = None
) -> Array:
    if not indices.size:
        return zeros((0, *array.known_shape(element_shape)), array.dtype)
    reserve_views(indices.size)
    return joined([array.read(index)[None] for index in integers(indices)])


@op("TensorArrayPack", stateful=True, ignore=["dtype"], container=True)
def _pack(array: TensorArray, flow: Array, *, element_shape: Shape | None = None) -> Array:
    reserve_views(array.size)
    return _gather(array, np.arange(array.size), flow, element_shape=element_shape)


@op(
    *_generations("Concat"),
    outputs=["value", "lengths"],
    stateful=True,
    ignore=["dtype"],
    container=True,
)
def _concatenate(
    array: TensorArray, flow: Array, *, element_shape_except0: Shape | None = None
) -> tuple[Array, Array]:
    reserve_views(array.size)
    parts = [array.read(index) for index in range(array.size)]
    whole = joined(parts) if parts else zeros((0, *(element_shape_except0 or ())), array.dtype)
    return whole, np.array([len(part) for part in parts], np.int64)


@op(*_generations("Close"), "StackClose", "StackCloseV2", outputs=[], container=True)
def _close(handle: Resource) -> None:
    """The memory is freed when the last step that could use it is over."""


@dataclass(eq=False)
class _Stack(Resource):
    max_size: int
    items: list[Array] = field(default_factory=list)


@op("Stack", "StackV2", stateful=True, ignore=["elem_type", "stack_name"], scratch=0)
def _stack(max_size: Array | None = None) -> _Stack:
    return _Stack(-1 if max_size is None else max_size.item())


@op("StackPush", "StackPushV2", stateful=True, ignore=["swap_memory"], scratch=0)
def _push(stack: _Stack, item: Array) -> Array:
    require(len(stack.items) != stack.max_size, "the stack is full")
    stack.items.append(item)
    stack.nbytes += item.nbytes
    return item


@op("StackPop", "StackPopV2", stateful=True, ignore=["elem_type"], scratch=0)
def _pop(stack: _Stack) -> Array:
    require(stack.items, "the stack is empty")
    stack.nbytes -= stack.items[-1].nbytes
    return stack.items.pop()
