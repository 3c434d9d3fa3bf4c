"""Arithmetic on tensors of any stored type, in blocks that stay in the processor's cache."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from fsio.checkpoint.schema.dtypes import NAMED, Array, DType, for_reading

_BLOCK = 128 * 1024
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80}


def is_number(dtype: DType) -> bool:
    """Whether arithmetic means anything for this type."""
    return dtype.family not in ("string", "opaque")


def is_plain(dtype: DType) -> bool:
    """Whether this is a type of number that the engine can put in the machine's byte order."""
    return dtype in NAMED and is_number(dtype)


def columns(flat: Array, dtype: DType) -> list[tuple[Array, DType]]:
    """Returns a flat array with its type, or for records the values of each innermost field."""
    if dtype.family != "opaque" or flat.dtype.names is None:
        return [(flat, dtype)]
    fields = (np.ascontiguousarray(flat[name]).reshape(-1) for name in flat.dtype.names)
    return [column for field in fields for column in columns(field, for_reading(field.dtype))]


@lru_cache(256)
def holds_numbers(dtype: DType) -> bool:
    """Whether this is a type of number, or a record with one among its fields."""
    if dtype.family != "opaque":
        return is_number(dtype)
    return any(is_number(inner) for _, inner in columns(np.empty(0, dtype.numpy), dtype))


def blocks(flat: Array) -> Iterator[Array]:
    """Cuts a flat array so that temporaries stay small."""
    return (flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK))


def computable(values: Array, dtype: DType) -> Array:
    """Returns the same values in a type that numpy is quick with: int8 or float32 at least."""
    if dtype.name == "bfloat16" and values.ndim and values.dtype.isnative:  # Twice as quick.
        widened: Array = np.left_shift(values.view(np.uint16), 16, dtype=np.uint32)
        return widened.view(np.float32)
    if dtype.family == "floating-point" and dtype.itemsize < 4:
        return values.astype(np.float32)
    if dtype.family in ("bool", "integer") and values.dtype.kind not in "iu":
        return values.astype(np.int8)
    return values


def count_non_finite(flat: Array, dtype: DType) -> tuple[int, int]:
    """Returns how many numbers in a flat, contiguous array are NaN, and how many are infinite."""
    nans = infinities = 0
    for column, inner in columns(flat, dtype):
        if inner.family in ("floating-point", "complex") and not _all_finite(column, inner):
            for block in blocks(column):
                values = computable(block, inner)
                found = int(np.count_nonzero(np.isnan(values)))
                nans += found
                infinities += values.size - int(np.count_nonzero(np.isfinite(values))) - found
    return nans, infinities


def _all_finite(flat: Array, dtype: DType) -> bool:
    infinity = _INFINITY_BITS.get(dtype.name)
    if infinity is None or not flat.dtype.isnative:
        return bool(np.isfinite(flat).all())
    # numpy is slow with 16-bit floats. Their bits, as integers, rise with their magnitude.
    positive, negative = flat.view(np.int16).max(initial=0), flat.view(np.uint16).max(initial=0)
    return bool(positive < infinity and negative < 0x8000 | infinity)
