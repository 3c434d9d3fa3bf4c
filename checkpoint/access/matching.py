"""Whether one leaf of a template can take a stored tensor."""

from typing import Any

import numpy as np

from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.table import Stored
from fsio.checkpoint.trees import leaves, objects

_SCALAR_KINDS = {bool: "b", int: "iu", float: "f", complex: "c"}
_SCALAR_KINDS |= dict.fromkeys((str, bytes, bytearray), "O")


def stands_for_python_number(leaf: Any) -> bool:
    """JAX turns a Python number into a weakly typed scalar, as in `eval_shape` of a new state."""
    return bool(getattr(leaf, "weak_type", False)) and leaf.shape == ()


def mismatch(leaf: Any, stored: Stored, description: Structure, fills: bool) -> str | None:
    """Returns why the leaf cannot stand for the tensor. `fills` says that it is to hold it."""
    if description != leaves.ARRAY and objects.is_kind(description):
        return objects.mismatch(objects.kind_of(leaf) or type(leaf).__name__, str(description))
    has = leaves.numpy_dtype(description, stored.dtype)
    if type(leaf) in _SCALAR_KINDS:
        kind = "i" if description == "bigint" else has.kind
        fits = not stored.shape and kind in _SCALAR_KINDS[type(leaf)]
        expected = f"a Python {type(leaf).__name__}"
    elif hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        try:
            dtype, shape = np.dtype(leaf.dtype), tuple(leaf.shape)
        except TypeError:
            return f"has the dtype {leaf.dtype!r} and the shape {leaf.shape!r}, unknown to numpy"
        fits = shape == stored.shape and _same_dtype(dtype, has, fills)
        expected = "" if fits else f"{dtype} {shape}"  # Printing a dtype is slow.
    elif own := objects.kind_of(leaf):
        return objects.mismatch(own, leaves.form(description).kind)
    else:
        return f"is a {type(leaf).__name__}, which no checkpoint can hold"
    return None if fits else f"is stored as {stored.dtype} {stored.shape}, not {expected}"


def _same_dtype(wanted: np.dtype[Any], has: np.dtype[Any], fills: bool) -> bool:
    if dtypes.from_numpy(has) is dtypes.STRING:  # Filling a narrower array would cut strings.
        return wanted in (has, object) if fills else dtypes.from_numpy(wanted) is dtypes.STRING
    return wanted == has or wanted.newbyteorder() == has


def as_type_of(leaf: object, value: Any) -> object:
    """Gives a value that matched `leaf` the same Python type."""
    if type(value) is type(leaf):
        return value
    if type(leaf) in _SCALAR_KINDS or isinstance(leaf, np.generic):
        value = value[()] if isinstance(value, np.ndarray) else value
        if isinstance(leaf, str) and isinstance(value, bytes | bytearray):
            value = value.decode(errors="surrogateescape")
        elif isinstance(leaf, bytes | bytearray) and isinstance(value, str):
            value = value.encode(errors="surrogatepass")
        return value if type(value) is type(leaf) else type(leaf)(value)  # type: ignore[call-arg]
    value = bytes(value) if type(value) is bytearray else value
    array: Array = np.asarray(value, object if isinstance(value, str | bytes) else None)
    return array
