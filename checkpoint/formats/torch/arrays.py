"""The numpy arrays and scalars that a pickle holds."""

import math
import re
from typing import Any

import numpy as np

from fsio.checkpoint.formats.torch.rebuilding import BFLOAT16
from fsio.checkpoint.formats.torch.tensors import checked_shape
from fsio.checkpoint.schema.dtypes import BY_NAME, Array
from fsio.checkpoint.trees.opaque import Opaque

_CORES = ("numpy.core", "numpy._core")
SCALARS = frozenset(f"{core}.multiarray.scalar" for core in _CORES)
_ARRAYS = frozenset(f"{core}.multiarray._reconstruct" for core in _CORES)
_BUFFERS = frozenset(f"{core}.numeric._frombuffer" for core in _CORES)
NAMES = SCALARS | _ARRAYS | _BUFFERS

_CODE = re.compile(r"[biufcSUMm][0-9]{1,9}")
_UNIT = re.compile(r"[a-zA-Z]{1,2}")


def array_of(value: Opaque) -> Array | None:
    """Returns the array that a call makes, or None unless it is a sound one of a plain type."""
    args: Any = value.args
    try:
        if value.name == BFLOAT16 and args[0].name in NAMES:
            wide = array_of(args[0])
            return None if wide is None else wide.astype(BY_NAME["bfloat16"].numpy)
        if value.name in SCALARS:
            return _array(args[1], args[0], (), "C")
        if value.name in _BUFFERS:
            return _array(*args) if len(args) == 4 else _permuted(*args)
        if value.name in _ARRAYS:
            shape, dtype, is_fortran, data = value.state[-4:]
            return _array(data, dtype, shape, "F" if is_fortran else "C")
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        pass
    return None


def _permuted(data: object, dtype: Opaque, shape: object, _: object, axes: object) -> Array:
    return _array(data, dtype, shape, "C").transpose(checked_shape(axes))


def _array(data: Any, kind: Opaque, shape: Any, order: Any) -> Array:
    shape = checked_shape(shape)
    if type(data) is list:  # Of objects, only text and bytes make a tensor.
        if set(map(type, data)) not in ({str}, {bytes}):
            raise ValueError
        return np.fromiter(data, object, len(data)).reshape(shape)
    dtype = _dtype(kind)
    if type(data) is str:  # Python 2's bytes, which happened to be UTF-8.
        data = data.encode()
    if type(data) is not bytes or len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError
    array = np.frombuffer(data, dtype).reshape(shape, order=order)
    if dtype.kind == "U" and np.frombuffer(data, f"{dtype.str[0]}u4").max(initial=0) > 0x10FFFF:
        raise ValueError
    return array.astype(dtype.newbyteorder("="), copy=False)


def _dtype(kind: Any) -> np.dtype[Any]:
    if kind.name != "numpy.dtype":
        raise ValueError
    code, order = kind.args[0], kind.state[1]
    if isinstance(code, Opaque) and code.name.startswith("ml_dtypes."):
        return BY_NAME[code.name.removeprefix("ml_dtypes.")].numpy
    if not _CODE.fullmatch(code) or order not in ("<", ">", "|", "="):
        raise ValueError
    if code[0] in "Mm":
        unit, count = kind.state[8][1][:2]
        unit = unit.decode() if type(unit) is bytes else unit
        if not _UNIT.fullmatch(unit) or type(count) is not int:
            raise ValueError
        code += f"[{count}{unit}]"
    dtype: np.dtype[Any] = np.dtype(order + code)
    return dtype
