"""Casts in which values may be rounded, but never overflow or wrap around."""

import numpy as np

from fsio.checkpoint.schema import numeric
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.errors import InvalidArgumentError

_SATURATING = {"float4_e2m1fn": 7, "float6_e2m3fn": 7.75, "float6_e3m2fn": 30}
"""The types with no NaN or infinity, and the least magnitude that rounds to beyond their range."""


def cast(name: str, flat: Array, old: DType, new: DType) -> Array:
    """Returns some elements of the tensor `name` in a new type."""
    result = np.empty(flat.size, new.numpy)
    with np.errstate(all="ignore"):
        for block, out in zip(numeric.blocks(flat), numeric.blocks(result), strict=True):
            values = numeric.computable(block, old)
            np.copyto(out, values, "unsafe")
            if (lost := _lost(values, out, new)).size:
                raise refusal(name, f"holds {lost[0]}, which {new} cannot")
    return result


def refusal(name: str, cause: str) -> InvalidArgumentError:
    """Returns the error for a cast that would do more than round."""
    return InvalidArgumentError(f"{name!r} {cause}; choose a wider type, or leave this tensor out")


def _lost(values: Array, out: Array, dtype: DType) -> Array:
    """Returns the values that the cast did more than round."""
    if dtype.family in ("bool", "integer"):
        lost = numeric.computable(out, dtype) != values
    elif dtype.name in _SATURATING:
        lost = ~(np.abs(values) < _SATURATING[dtype.name])
    elif any(numeric.count_non_finite(out, dtype)):
        new = numeric.computable(out, dtype)
        lost = _finiteness_differs(values.real, new.real)
        if new.dtype.kind == "c":
            lost |= _finiteness_differs(values.imag, new.imag)
    else:
        return values[:0]
    found: Array = values[lost]
    return found


def _finiteness_differs(old: Array, new: Array) -> Array:
    differs: Array = (np.isfinite(old) != np.isfinite(new)) | (np.isnan(old) != np.isnan(new))
    return differs
