"""Turns what a caller gives into arrays, types and flat lists."""

import math
from collections.abc import Callable, Mapping, Sequence, ValuesView
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fsio.checkpoint.schema import dtypes, tf_types
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.trees.frameworks.protocols import adapt_by_protocol
from fsio.errors import InvalidArgumentError
from fsio.runtime.core.operands import Operand
from fsio.runtime.core.ports import convert
from fsio.runtime.core.values import owner
from fsio.runtime.kernels.common import COMPLEX64, FLOAT32, INT32, DType

_BUFFERS = (bytes, bytearray, memoryview)


def as_dtype(dtype: Any) -> DType:
    """Returns the numpy type for a name, a numpy type or one of TensorFlow's."""
    try:
        known = dtypes.BY_NAME.get(dtype) if isinstance(dtype, str) else None
        known = known or dtypes.from_numpy(np.dtype(getattr(dtype, "as_numpy_dtype", dtype)))
    except TypeError:
        known = None
    if known not in tf_types.CODES:
        raise InvalidArgumentError(f"{dtype!r} is not a type that a tensor can have")
    return known.numpy


def is_float(dtype: DType) -> bool:
    """Returns whether a type is a real floating-point one, bfloat16 and its relatives included."""
    return dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name)


def as_array(value: Any, dtype: DType | None = None) -> Array:
    """Returns a new array. Python's floats become float32, and its ints int32 if they fit."""
    if type(value) is float and dtype is FLOAT32 and abs(value) < 1e38:
        return np.array(value, dtype)
    if isinstance(value, np.ndarray):
        _check_bounds(value)
    elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        value = unpack(value)
    array = convert("value", value, dtype)
    if dtype is None:
        dtype = as_dtype(array.dtype) if hasattr(value, "dtype") else _default_type(array)
    with np.errstate(over="ignore"):
        return np.array(array, dtype, order="C")


def _default_type(array: Array) -> DType:
    if array.dtype.kind == "i" and np.array_equal(array.astype(INT32), array):
        return INT32
    return {"f": FLOAT32, "c": COMPLEX64}.get(array.dtype.kind, array.dtype)


def _check_bounds(array: Array) -> None:
    """numpy's stride tricks can make an array that reaches beyond its memory."""
    if array.base is not None and array.size:
        (start, stop), (first, last) = byte_bounds(array), byte_bounds(owner(array))
        if start < first or stop > last:
            raise InvalidArgumentError(f"the buffer is too small for the shape {array.shape}")


def with_shape(value: Any, dtype: DType | None, shape: Sequence[int]) -> Array:
    """Returns a new array from elements, or from their raw bytes, that fill `shape` exactly."""
    if isinstance(value, _BUFFERS) and dtype is not None and not dtype.hasobject:
        data = bytes(value)
        if len(data) != math.prod(shape) * dtype.itemsize:
            raise InvalidArgumentError(f"{len(data)} bytes do not fit {dtype} of shape {shape}")
        value = np.frombuffer(data, dtype)
    array = as_array(value, dtype)
    if array.size != math.prod(shape) or min(shape, default=0) < 0:
        raise InvalidArgumentError(f"{array.size} elements do not fit the shape {shape}")
    return array.reshape(shape)


def unpack(producer: object) -> Array:
    """Returns an array on the memory of any object with `__dlpack__`."""
    foreign = adapt_by_protocol(_OnlyDLPack(producer)) if hasattr(producer, "__dlpack__") else None
    if foreign is None:
        raise InvalidArgumentError(f"a {type(producer).__name__} does not support DLPack")
    return foreign.read()[0]


class _OnlyDLPack:
    """Hides an object's other protocols, which might copy it."""

    def __init__(self, producer: Any) -> None:
        self.__dlpack__ = producer.__dlpack__
        self.__dlpack_device__ = getattr(producer, "__dlpack_device__", lambda: (1, 0))


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Returns nested dicts, lists and tuples like `tree`, with `function` applied to each leaf."""
    if isinstance(tree, Operand):
        return function(tree)
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if not isinstance(tree, (list, tuple, ValuesView)):
        return function(tree)
    items = [map_leaves(function, item) for item in tree]
    return getattr(tree, "_make", tuple)(items) if isinstance(tree, tuple) else items


def leaves(tree: Any) -> list[Any]:
    """Returns the leaves in the order in which `map_leaves` meets them."""
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found
