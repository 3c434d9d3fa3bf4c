"""A tree's leaves as tensors, and back with their exact types.

A leaf is described by its kind: "array", "scalar" (numpy's), the name of a Python type, or one of
those in `objects`. Where the tensor's type does not tell the numpy dtype, it is
`{"kind": ..., "dtype": ...}`.

Strings of fixed width are stored without their trailing zeros. Where that makes them so small that
loading would look like a decompression bomb, their description has "padding" to make up for it.
"""

import math
import operator
import re
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.budget import footprint
from fsio.checkpoint.schema.dtypes import STRING, Array, DType
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.table import Stored
from fsio.checkpoint.trees import objects
from fsio.errors import DataLossError, InvalidArgumentError

ARRAY = "array"
NUMBERS: dict[type, DType] = {
    bool: dtypes.BY_NAME["bool"],
    int: dtypes.BY_NAME["int64"],
    float: dtypes.BY_NAME["float64"],
    complex: dtypes.BY_NAME["complex128"],
}

_INT64 = NUMBERS[int]
_NUMBER_KINDS = {kind.__name__: dtype for kind, dtype in NUMBERS.items()}
_FIXED_STRINGS = re.compile(r"[<>|][SU][0-9]{1,9}")
_TIMES = re.compile(r"[<>][mM]8(\[[0-9]{0,9}[a-zA-Z]{1,2}\])?")
_MOST_WIDENING = 900  # The rest of the default `max_expansion` pays for the strings' objects.
_TEXT_KINDS = ("str", "str_", *objects.TEXT_KINDS)
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_WIDEST_CHARACTER = 4


class Form(NamedTuple):
    """All that a description means. Tied tensors of one form decode to one leaf."""

    kind: str
    spelling: str | None = None


def form(description: Structure) -> Form:
    """Returns the form of an untrusted description."""
    if isinstance(description, dict):
        return Form(str(description.get("kind")), str(description.get("dtype")))
    return Form(str(description))


def encode(leaf: Any) -> tuple[Structure, DType, Array]:
    """Returns a leaf's description and its tensor, or raises `InvalidArgumentError`."""
    kind = type(leaf)
    if kind is int and not -(2**63) <= leaf < 2**63:
        return "bigint", STRING, _string(f"{leaf:#x}".encode())
    if kind in NUMBERS:
        return kind.__name__, NUMBERS[kind], np.array(leaf, NUMBERS[kind].numpy)
    if kind is bytes:
        return "bytes", STRING, _string(leaf)
    if kind in (str, bytearray, np.str_, np.bytes_):  # As arrays, numpy's would lose trailing NULs.
        plain = _utf8(leaf) if isinstance(leaf, str) else bytes(memoryview(leaf))
        return kind.__name__, STRING, _string(plain)
    if isinstance(leaf, np.generic):
        return _encode_array("scalar", np.asarray(leaf))
    if kind in (np.ndarray, np.memmap):
        return _encode_array(ARRAY, np.asarray(leaf))
    if name := objects.kind_of(leaf):
        stored = objects.encode(name, leaf)
        return name, *encode(stored)[1:]
    raise InvalidArgumentError(
        f"a {kind.__name__} cannot be stored exactly; convert it to arrays, numbers, strings, "
        "dicts, lists or tuples"
    )


def _encode_array(kind: str, array: Array) -> tuple[Structure, DType, Array]:
    own = array.dtype
    if own.kind in "mM":
        return {"kind": kind, "dtype": own.str}, _INT64, array.view(f"{own.str[0]}i8")
    dtype = dtypes.from_numpy(own)
    if dtype is None:
        raise InvalidArgumentError(f"no checkpoint format has the dtype {own}; convert it first")
    if dtype is STRING:
        spelling, array = _encode_strings(array)
        is_wide = own.itemsize > _MOST_WIDENING
        if is_wide and (padding := _padding(own, array.size, sum(map(len, array.flat)))):
            return {"kind": kind, "dtype": spelling, "padding": padding}, dtype, array
    elif own.names:
        spelling, array = dtype.name, array.view(dtype.numpy)
    else:
        spelling = None if own.isnative else "swapped"
    return {"kind": kind, "dtype": spelling} if spelling else kind, dtype, array


def _padding(own: np.dtype[Any], count: int, stored: int) -> str:
    return " " * (own.itemsize * count // _MOST_WIDENING - max(count, stored))


def padded(description: Structure, stored: Stored) -> Structure:
    """Returns a description that is fit to write without the rest of its checkpoint."""
    if stored.dtype.itemsize or not isinstance(description, dict) or "padding" in description:
        return description
    padding = _padding(numpy_dtype(description, stored.dtype), math.prod(stored.shape), 0)
    return description | {"padding": padding} if padding else description


def _encode_strings(array: Array) -> tuple[str | None, Array]:
    if array.dtype.kind == "O" and operator.countOf(map(type, array.flat), bytes) == array.size:
        return None, array
    items = array.reshape(-1).tolist()
    types = set(map(type, items))
    if array.dtype.kind in "SU":
        spelling = array.dtype.str
    elif array.dtype.kind == "T" and array.dtype == np.dtypes.StringDType():
        spelling = "StringDType"
    elif array.dtype.kind == "O" and types == {str}:
        spelling = "str"
    else:
        found = ", ".join(sorted(kind.__name__ for kind in types))
        raise InvalidArgumentError(
            f"an array of {array.dtype} must hold all bytes or all str: {found}"
        )
    if types == {str}:
        items = [item.encode(errors="surrogatepass") for item in items]
    return spelling, np.fromiter(items, object, len(items)).reshape(array.shape)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _string(value: object) -> Array:
    return np.array(value, object)


def decoded_size(description: Structure, stored: Stored) -> int:
    """Returns the most bytes that `decode` allocates, beside the tensor itself."""
    if description == ARRAY or (stored.dtype.itemsize and not isinstance(description, dict)):
        return 0
    try:
        own = numpy_dtype(description, stored.dtype)
    except DataLossError:  # `decode` says so, of this tensor alone.
        return 0
    if stored.dtype.itemsize:
        return 0 if own.isnative else stored.nbytes
    kind, spelling = form(description)
    is_text = kind in _TEXT_KINDS or (spelling is not None and own.kind != "S")
    array = own.itemsize * math.prod(stored.shape) if spelling else 0
    if is_text:
        return array + footprint(stored) + (_WIDEST_CHARACTER - 1) * stored.nbytes
    return array + (stored.nbytes if kind in ("bigint", "bytes_", "bytearray") else 0)


def decode(description: Structure, array: Array) -> object:
    """Undoes `encode`. The description is untrusted, so `decoded_size` is charged first."""
    try:
        if isinstance(description, dict):
            array = _with_dtype(array, description["dtype"])
            description = description["kind"]
        elif objects.is_kind(description):
            return objects.decode(description, array)
        return array if description == ARRAY else _decode_scalar(description, array)
    except _MALFORMED:
        raise DataLossError("its tensor is not what the stored tree says it is") from None


def _decode_scalar(kind: object, array: Array) -> object:
    if array.ndim:
        raise ValueError
    value: Any = array[()]
    match kind, value:
        case ("scalar", np.generic()) | ("bytes", bytes()):
            return value
        case "bytes_" | "bytearray", bytes():
            return np.bytes_(value) if kind == "bytes_" else bytearray(value)
        case "str" | "str_", bytes():
            text = value.decode(errors="surrogatepass")
            return text if kind == "str" else np.str_(text)
        case "bigint", bytes() if f"{int(value, 16):#x}".encode() == value:
            return int(value, 16)
        case str(), _ if array.dtype == _NUMBER_KINDS[kind].numpy:
            return value.item()
    raise ValueError


def numpy_dtype(description: Structure, dtype: DType) -> np.dtype[Any]:
    """Returns the dtype that `decode` gives an array of `dtype`."""
    spelling = description.get("dtype") if isinstance(description, dict) else None
    try:
        return dtype.numpy if spelling is None else _parse_dtype(spelling, dtype.numpy)
    except (TypeError, ValueError):
        raise DataLossError("the stored tree names a dtype that does not fit its tensor") from None


def _parse_dtype(spelling: str, stored: np.dtype[Any]) -> np.dtype[Any]:
    if stored.kind == "O":
        if spelling in ("str", "StringDType"):
            return stored if spelling == "str" else np.dtypes.StringDType()
        if _FIXED_STRINGS.fullmatch(spelling):
            return np.dtype(spelling)
    elif spelling == "swapped":
        return stored.newbyteorder()
    elif _TIMES.fullmatch(spelling) and stored == np.int64:
        return np.dtype(spelling)
    elif spelling in dtypes.BY_NAME and dtypes.BY_NAME[spelling].held_as == stored.name:
        return np.dtype([(spelling, stored)])
    raise ValueError


def _with_dtype(array: Array, spelling: str) -> Array:
    own = _parse_dtype(spelling, array.dtype)
    if array.dtype.kind != "O":
        return array.view(own) if own.isnative else array.byteswap().view(own)
    items = array.reshape(-1).tolist()
    if own.kind != "S":
        items = [item.decode(errors="surrogatepass") for item in items]
    if own.kind in "SU" and max(map(len, items), default=0) > own.itemsize // own.alignment:
        raise ValueError  # numpy would cut it, into a string that no rule has seen.
    if own.kind in "SU" and any(item.endswith(b"\0") for item in array.flat):
        raise ValueError  # And it would drop these.
    return np.array(items, own).reshape(array.shape)
