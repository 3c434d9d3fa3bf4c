"""TensorFlow's element types and their numpy counterparts."""

import importlib
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import numpy.typing as npt

from fsio.errors import UnimplementedError

Array = npt.NDArray[Any]
Shape = tuple[int, ...]

_REFERENCE_OFFSET = 100


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. Only `numpy` imports ml_dtypes, which is slow to load."""

    name: str
    code: int
    """Its number in TensorFlow's `DataType`."""
    itemsize: int
    """Stored bytes per element, or 0 where that varies. Sub-byte types take a whole byte."""
    held_as: str = ""
    """The numpy type that holds it, where numpy has none of that name."""

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """The dtype of arrays of this type."""
        name = self.held_as or self.name
        home = np if hasattr(np, name) else importlib.import_module("ml_dtypes")
        dtype: np.dtype[Any] = np.dtype(getattr(home, name))
        return dtype

    def __repr__(self) -> str:
        return self.name


STRING = DType("string", 7, 0, "object_")
RESOURCE = DType("resource", 20, 0, "object_")
VARIANT = DType("variant", 21, 0, "object_")

ALL = (
    DType("float32", 1, 4),
    DType("float64", 2, 8),
    DType("int32", 3, 4),
    DType("uint8", 4, 1),
    DType("int16", 5, 2),
    DType("int8", 6, 1),
    STRING,
    DType("complex64", 8, 8),
    DType("int64", 9, 8),
    DType("bool", 10, 1),
    DType("qint8", 11, 1, "int8"),
    DType("quint8", 12, 1, "uint8"),
    DType("qint32", 13, 4, "int32"),
    DType("bfloat16", 14, 2),
    DType("qint16", 15, 2, "int16"),
    DType("quint16", 16, 2, "uint16"),
    DType("uint16", 17, 2),
    DType("complex128", 18, 16),
    DType("float16", 19, 2),
    RESOURCE,
    VARIANT,
    DType("uint32", 22, 4),
    DType("uint64", 23, 8),
    DType("float8_e5m2", 24, 1),
    DType("float8_e4m3fn", 25, 1),
    DType("float8_e4m3fnuz", 26, 1),
    DType("float8_e4m3b11fnuz", 27, 1),
    DType("float8_e5m2fnuz", 28, 1),
    DType("int4", 29, 1),
    DType("uint4", 30, 1),
    DType("int2", 31, 1),
    DType("uint2", 32, 1),
    DType("float4_e2m1fn", 33, 1),
)
BY_CODE = {dtype.code: dtype for dtype in ALL}
BY_NAME = {dtype.name: dtype for dtype in ALL}


@cache
def for_reading(dtype: np.dtype[Any]) -> DType:
    """Returns the type of another tool's array. One that TensorFlow lacks has the code 0."""
    known = None if dtype.kind == "V" and not dtype.names else from_numpy(dtype)
    native = dtype.newbyteorder("=")
    if known is None and dtype != native:
        return for_reading(native)
    if known is None:
        known = DType(str(native), 0, 0 if native.hasobject else native.itemsize)
        known.__dict__["numpy"] = native
    return known


@lru_cache(1024)
def placeholder(name: str) -> DType:
    """Returns what is listed for a type that no array can hold."""
    return DType(name, 0, 0, "object_")


def from_code(code: int) -> DType:
    """Returns the type with TensorFlow's number `code`. A reference type gives its base type."""
    dtype = _base_type(code)
    if dtype is None:
        raise UnimplementedError(f"TensorFlow's dtype number {code} is not supported")
    return dtype


def listed(code: int) -> DType:
    """Returns the type that a checkpoint lists as `code`, or a placeholder."""
    return _base_type(code) or placeholder(f"dtype {code}")


def _base_type(code: int) -> DType | None:
    return BY_CODE.get(code) or BY_CODE.get(code - _REFERENCE_OFFSET)


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """Returns the type that stores `dtype`, in either byte order, or None if there is none."""
    if dtype.kind in "OSUT":
        return STRING
    if dtype.names:  # TensorFlow spells qint8 as a record with one field of that name.
        quantized = BY_NAME.get(dtype.names[0])
        if quantized and quantized.held_as and dtype == [(quantized.name, quantized.numpy)]:
            return quantized
        return None
    return BY_NAME.get(dtype.name)
