"""TensorLists, in which TensorFlow 2's loops gather their results.

Elements are touched only through views and `calls`, so that a recording can see through a list.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import InvalidArgumentError
from fsio.runtime.core import calls
from fsio.runtime.core.budgets import check_time, reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.traits import FIRST, SECOND, THIRD
from fsio.runtime.core.values import Opaque
from fsio.runtime.kernels.common import DType, integers, require, zeros

_PAGE = 256
_BYTES_PER_VIEW = 160
_TYPES = ("element_dtype", "shape_type")


@dataclass(eq=False)
class TensorList(Opaque):
    """A list that never changes. Its versions share pages, so that making the next one is cheap."""

    element_shape: Shape | None
    length: int = 0
    max_length: int = -1
    pages: dict[int, dict[int, Array]] = field(default_factory=dict)
    nbytes: int = 0

    def get(self, index: int) -> Array | None:
        """Returns an element, or None if it was never set."""
        if not 0 <= index < self.length:
            raise InvalidArgumentError(f"a list of {self.length} has no element {index}")
        return self.pages.get(index // _PAGE, {}).get(index)

    def updated(self, items: Iterable[tuple[int, Array | None]], length: int) -> "TensorList":
        """Returns a list of `length` with these elements set, or unset where they are None."""
        require(self.max_length < 0 or length <= self.max_length, "the list is full")
        pages, nbytes = dict(self.pages), self.nbytes
        for index, item in items:
            require(index >= 0, "list indices must not be negative")
            number = index // _PAGE
            if pages.get(number) is self.pages.get(number):
                pages[number] = dict(self.pages.get(number, {}))
            if (old := pages[number].pop(index, None)) is not None:
                nbytes -= old.nbytes
            if item is not None:
                pages[number][index] = item
                nbytes += item.nbytes
        return TensorList(self.element_shape, length, self.max_length, pages, nbytes)

    def elements(self, indices: Sequence[int], dtype: DType, hint: Shape | None) -> list[Array]:
        """Returns elements, with zeros for those that were never set."""
        reserve_views(len(indices))
        found = [self.get(index) for index in indices]
        if all(item is not None for item in found):
            return [item for item in found if item is not None]
        blank = zeros(self.known_shape(hint), dtype)
        return [blank if item is None else item for item in found]

    def zeroed(self) -> "TensorList":
        """Returns a list like this one, with zeros for its elements."""
        reserve([self.nbytes])
        blanks = ((index, zeroed(item)) for index, item in self._items())
        return self.updated(blanks, self.length)

    def plus(self, other: "TensorList") -> "TensorList":
        """Returns the sum of two lists, element by element."""
        require(self.length == other.length, "lists to add must have the same length")
        sums = []
        for index, item in other._items():
            own = self.get(index)
            sums.append((index, item if own is None else added(own, item)))
        return self.updated(sums, self.length)

    def _items(self) -> Iterator[tuple[int, Array]]:
        return (item for page in self.pages.values() for item in page.items())

    def known_shape(self, hint: Shape | None) -> Shape:
        """Returns the shape of an element, from whatever tells it."""
        shape = merged_shape(self.element_shape, hint)
        if shape is None or -1 in shape:
            example = next((item for _, item in self._items()), None)
            if example is None:
                raise InvalidArgumentError("the shape of the list's elements is not known")
            return example.shape
        return shape


def zeroed(x: Any) -> Any:
    """Returns zeros like a tensor, a list or an optional. Nested loops and branches nest them."""
    check_time()
    return zeros(x.shape, x.dtype) if isinstance(x, np.ndarray) else x.zeroed()


def added(a: Any, b: Any) -> Any:
    """Returns the sum of two tensors, lists or optionals."""
    check_time()
    if isinstance(a, np.ndarray):
        require(a.shape == b.shape, "elements to add must have one shape")
        return np.asarray(a + b)
    return a.plus(b)


def merged_shape(a: Shape | None, b: Shape | None) -> Shape | None:
    """Returns all that two partly known shapes say of the same tensor."""
    if a is None or b is None:
        return b if a is None else a
    return tuple(max(sizes) for sizes in zip(a, b, strict=True))


def reserve_views(count: int) -> None:
    """Refuses too many elements, which take memory even when they are empty."""
    reserve([count, _BYTES_PER_VIEW])


def unstacked(x: Array) -> list[Array]:
    """Returns views of the rows of `x`."""
    reserve_views(len(x))
    return [x[index, ...] for index in range(len(x))]


def pieces(x: Array, lengths: Array) -> list[Array]:
    """Returns views of consecutive runs of rows."""
    sizes = integers(lengths)
    require(min(sizes, default=0) >= 0 and sum(sizes) == len(x), "lengths must add up to the rows")
    return [x[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def joined(parts: list[Array]) -> Array:
    """Returns the concatenation of at least one tensor."""
    reserve([sum(part.size for part in parts)], parts[0].dtype)
    return calls.run(np.concatenate, parts)


def _shape(tensor: Array) -> Shape | None:
    return tuple(tensor.tolist()) if tensor.ndim else None


@op("EmptyTensorList", ignore=_TYPES, container=True)
def _empty(element_shape: Array, max_length: Array) -> TensorList:
    return TensorList(_shape(element_shape), max_length=max_length.item())


@op("TensorListReserve", ignore=_TYPES, container=True)
def _reserve(element_shape: Array, length: Array) -> TensorList:
    require(length.item() >= 0, "a list's length must not be negative")
    return TensorList(_shape(element_shape), length.item())


@op("TensorListFromTensor", ignore=_TYPES, container=True, replays=FIRST)
def _from_tensor(x: Array, element_shape: Array) -> TensorList:
    return TensorList(_shape(element_shape)).updated(enumerate(unstacked(x)), len(x))


@op("TensorListSplit", ignore=_TYPES, container=True)
def _split(x: Array, element_shape: Array, lengths: Array) -> TensorList:
    return TensorList(_shape(element_shape)).updated(enumerate(pieces(x, lengths)), lengths.size)


@op("TensorListScatterIntoExistingList", ignore=_TYPES, container=True)
def _scatter_into(items: TensorList, x: Array, indices: Array) -> TensorList:
    length = max(items.length, int(indices.max(initial=-1)) + 1)
    return items.updated(zip(integers(indices), unstacked(x), strict=True), length)


@op("TensorListScatter", "TensorListScatterV2", ignore=_TYPES, container=True, replays=FIRST)
def _scatter(x: Array, indices: Array, shape: Array, length: Array | None = None) -> TensorList:
    blank = TensorList(_shape(shape), 0 if length is None else length.item())
    return _scatter_into(blank, x, indices)


@op("TensorListLength", container=True)
def _length(items: TensorList) -> Array:
    return np.array(items.length, np.int32)


@op("TensorListElementShape", container=True)
def _element_shape(items: TensorList, *, shape_type: DType) -> Array:
    return np.array(-1 if items.element_shape is None else items.element_shape, shape_type)


@op("TensorListGetItem", container=True)
def _get(items: TensorList, index: Array, shape: Array, *, element_dtype: DType) -> Array:
    item = items.get(index.item())
    return zeros(items.known_shape(_shape(shape)), element_dtype) if item is None else item


@op("TensorListSetItem", ignore=_TYPES, container=True, replays=THIRD)
def _set(
    items: TensorList, index: Array, item: Array, *, resize_if_index_out_of_bounds: bool = False
) -> TensorList:
    position = index.item()
    if not resize_if_index_out_of_bounds:
        items.get(position)
    return items.updated([(position, item)], max(items.length, position + 1))


@op("TensorListPushBack", ignore=_TYPES, container=True, replays=SECOND)
def _push(items: TensorList, item: Array) -> TensorList:
    return items.updated([(items.length, item)], items.length + 1)


@op("TensorListPopBack", outputs=["output_handle", "tensor"], container=True)
def _pop(items: TensorList, shape: Array, *, element_dtype: DType) -> tuple[TensorList, Array]:
    last = items.length - 1
    item = _get(items, np.array(last), shape, element_dtype=element_dtype)
    return items.updated([(last, None)], last), item


@op("TensorListResize", container=True)
def _resize(items: TensorList, length: Array) -> TensorList:
    size = length.item()
    require(size >= 0, "a list's length must not be negative")
    dropped = [(index, None) for page in items.pages.values() for index in page if index >= size]
    return replace(items, max_length=-1).updated(dropped, size)


def _stacked(items: TensorList, indices: Sequence[int], shape: Array, dtype: DType) -> Array:
    if not indices:
        return zeros((0, *items.known_shape(_shape(shape))), dtype)
    return joined([item[None] for item in items.elements(indices, dtype, _shape(shape))])


@op("TensorListGather", container=True)
def _gather(items: TensorList, indices: Array, shape: Array, *, element_dtype: DType) -> Array:
    return _stacked(items, integers(indices), shape, element_dtype)


@op("TensorListStack", container=True)
def _stack(
    items: TensorList, shape: Array, *, element_dtype: DType, num_elements: int = -1
) -> Array:
    require(num_elements in (-1, items.length), f"the list does not have {num_elements} elements")
    return _stacked(items, range(items.length), shape, element_dtype)


@op("TensorListConcatV2", outputs=["tensor", "lengths"], ignore=["shape_type"], container=True)
def _concatenate(
    items: TensorList, shape: Array, leading_sizes: Array, *, element_dtype: DType
) -> tuple[Array, Array]:
    """`leading_sizes` gives the number of rows in the elements that were never set."""
    declared = merged_shape(items.element_shape, _shape(shape))
    reserve_views(items.length)
    parts = []
    for index in range(items.length):
        item = items.get(index)
        if item is None:
            hint = declared and (1, *declared[1:])
            row = replace(items, element_shape=None).known_shape(hint)[1:]
            rows = declared[0] if declared and declared[0] >= 0 else int(leading_sizes[index])
            item = zeros((rows, *row), element_dtype)
        parts.append(item)
    lengths = np.array([len(part) for part in parts], np.int64)
    return joined(parts) if parts else zeros((0, *(declared or ())[1:]), element_dtype), lengths
