"""Small things that several families of kernels need."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import wraps
from itertools import chain, islice
from types import ModuleType
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import FailedPreconditionError, InvalidArgumentError
from fsio.runtime.core import budgets
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import Kernel

DType: TypeAlias = np.dtype[Any]
Item = TypeVar("Item")

INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
COMPLEX64 = np.dtype(np.complex64)
STRING = np.dtype(object)

CACHED_ELEMENTS = 1 << 15
"""How many floats to work on at a time, for several passes over them to stay in cache."""

_NEGLIGIBLE = 1 << 12
_OBJECT_BYTES = 64
_WIDENED_COPIES = 3
_LONGEST_LIST = 1 << 20
_BETWEEN_CLOCK_CHECKS = 256


def require(condition: object, message: str) -> None:
    """Refuses the op's inputs unless `condition` holds."""
    if not condition:
        raise InvalidArgumentError(message)


def library(name: str, extra: str) -> ModuleType:
    """Imports a module that only one of the package's extras installs."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        advice = f"run: pip install 'fsio-checkpoint[{extra}]'"
        raise FailedPreconditionError(f"this op needs a package: {error}; {advice}") from error


def reserve_objects(count: int, total_bytes: int = 0) -> None:
    """Refuses `count` new Python objects, holding `total_bytes`, if they exceed the budget."""
    if count > _NEGLIGIBLE or total_bytes > _NEGLIGIBLE:
        reserve([count * _OBJECT_BYTES + total_bytes])


def check_indices(indices: Array, limit: int, what: str = "index") -> None:
    """Refuses any index outside [0, limit); numpy would count a negative one from the end."""
    if indices.size and (indices.min() < 0 or indices.max() >= limit):
        outside = indices[(indices < 0) | (indices >= limit)].flat[0]
        raise InvalidArgumentError(f"{what} {outside} is not in [0, {limit})")


def integers(tensor: Array) -> list[int]:
    """Returns the elements of a scalar or a short vector, such as a shape."""
    require(tensor.size <= _LONGEST_LIST, "a list of sizes or axes is too long")
    values: list[int] = tensor.tolist() if tensor.ndim == 1 else [tensor.item()]
    return values


def axis_index(axis: int, rank: int) -> int:
    """Returns an axis as counted from the front."""
    if not -rank <= axis < rank:
        raise InvalidArgumentError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def along(axis: int, index: slice | int | Array) -> tuple[Any, ...]:
    """Returns the subscript that applies `index` to one axis, counted from the front."""
    return (*[slice(None)] * axis, index, ...)


def filled(shape: Sequence[int], value: object, dtype: DType) -> Array:
    """Returns a new array of one value, within the budget."""
    reserve(shape, dtype)
    result = np.empty(shape, dtype)
    result[...] = value
    return result


def zeros(shape: Sequence[int], dtype: DType) -> Array:
    """Returns a new array of zeros or of empty strings, within the budget."""
    return filled(shape, b"" if dtype.hasobject else 0, dtype)


def lowest(dtype: DType) -> float:
    """Returns the least finite value of a real type."""
    return np.iinfo(dtype).min if dtype.kind in "iu" else -highest(dtype)


def highest(dtype: DType) -> float:
    """Returns the greatest finite value of a real type."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).max
    return float(np.nextafter(dtype.type(np.inf), dtype.type(0)))


def is_half(dtype: DType) -> bool:
    """Returns whether a type is float16 or bfloat16."""
    return dtype.itemsize == 2 and dtype.kind in "fV"


def widen(x: Array) -> Array:
    """Returns a 16-bit float tensor as float32, and any other as it is."""
    if not is_half(x.dtype):
        return x
    budgets.reserve_scratch(_WIDENED_COPIES * FLOAT32.itemsize * x.size)
    return x.astype(np.float32)


def widened(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """Makes a kernel compute in float32 when its first input is a 16-bit float."""

    @wraps(kernel)
    def run(x: Array, *others: Array, **attributes: object) -> Array:
        if not is_half(x.dtype):
            return kernel(x, *others, **attributes)
        return kernel(widen(x), *map(widen, others), **attributes).astype(x.dtype)

    return run


def with_attributes_of(other: Callable[..., object]) -> Callable[[Kernel], Kernel]:
    """Makes a kernel that takes `**attributes` declare those of another."""
    return cast(Any, wraps(other, (), ()))


def round_half_away(x: Array) -> Array:
    """Rounds as C does, and not to even as numpy does."""
    whole = np.trunc(x)
    return whole + np.trunc(2 * (x - whole))


def strings(items: Iterable[bytes], shape: Shape = (-1,)) -> Array:
    """Returns a string tensor."""
    return np.fromiter(items, object).reshape(shape)


def elements(x: Array) -> Iterable[Any]:
    """Returns a tensor's elements as Python values, for a loop that must keep to the budgets."""
    if x.size <= _BETWEEN_CLOCK_CHECKS:
        return x.ravel().tolist()
    reserve_objects(x.size)
    return chain.from_iterable(_batches(x.ravel()))


def _batches(vector: Array) -> Iterator[list[Any]]:
    for start in range(0, len(vector), _BETWEEN_CLOCK_CHECKS):
        budgets.check_time()
        yield vector[start : start + _BETWEEN_CLOCK_CHECKS].tolist()


def map_elements(function: Callable[[Any], object], x: Array, dtype: DType = STRING) -> Array:
    """Returns the tensor of `function`'s result for each element, passed as a Python value."""
    return np.fromiter(map(function, elements(x)), dtype, x.size).reshape(x.shape)


def total_length(x: Array) -> int:
    """Returns how many bytes a string tensor holds."""
    return sum(map(len, x.flat))


def groups(items: Sequence[Item], *sizes: int) -> list[list[Item]]:
    """Cuts a kernel's flattened inputs back into lists of the given sizes."""
    require(sum(sizes) == len(items), "the number of inputs does not match the attributes")
    remaining = iter(items)
    return [list(islice(remaining, size)) for size in sizes]


def splits_of(lengths: Array | Sequence[int], dtype: DType = INT64) -> Array:
    """Returns the offsets at which rows of these lengths start, and then their total."""
    splits = np.zeros(len(lengths) + 1, dtype)
    np.cumsum(lengths, dtype=dtype, out=splits[1:])
    return splits


def lengths_of(splits: Array, total: int) -> Array:
    """Returns the row lengths that `splits` describes, having checked that it is sound."""
    require(splits.ndim == 1 and splits.size and splits[0] == 0, "row splits must start with 0")
    require((splits[1:] >= splits[:-1]).all(), "row splits must be sorted")
    require(splits[-1] == total, "row splits must end at the number of values")
    return np.diff(splits).astype(np.int64)


def rows_and_columns(lengths: Array) -> tuple[Array, Array]:
    """Returns, for each value in rows of these lengths, its row and its place in that row."""
    reserve([int(lengths.sum(dtype=np.float64)), 2], INT64)
    rows = np.repeat(np.arange(len(lengths), dtype=np.int64), lengths)
    return rows, np.arange(len(rows), dtype=np.int64) - splits_of(lengths)[rows]


def sparse_rows(lengths: Array | Sequence[int], values: Array) -> tuple[Array, Array, Array]:
    """Returns the indices, values and shape of the sparse matrix with these rows."""
    lengths = np.asarray(lengths, np.int64)
    shape = np.array([len(lengths), lengths.max(initial=0)], np.int64)
    return np.stack(rows_and_columns(lengths), axis=1), values, shape
