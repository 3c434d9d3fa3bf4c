"""The types of elements, whatever the format, and their numpy counterparts."""

import importlib
import weakref
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Shape = tuple[int, ...]
Family = Literal["bool", "integer", "floating-point", "complex", "string", "opaque"]


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. Only `numpy` imports ml_dtypes, which is slow to load."""

    name: str
    family: Family
    """The kind of value that it holds. Variants count as strings; dates and records are opaque."""
    itemsize: int
    """Bytes per element of an array, or 0 where that varies. Sub-byte types take a whole byte."""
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


STRING = DType("string", "string", 0, "object_")
VARIANT = DType("variant", "string", 0, "object_")
RESOURCE = DType("resource", "opaque", 0, "object_")
FLOAT4 = DType("float4_e2m1fn", "floating-point", 1)

_INTEGERS = [(f"{u}int{bits}", -(-bits // 8)) for bits in (8, 16, 32, 64, 4, 2) for u in ("", "u")]
_QUANTIZED = [("int8", 1), ("uint8", 1), ("int16", 2), ("uint16", 2), ("int32", 4)]
_FLOAT8 = ["e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]

ALL = (
    *(DType(f"float{8 * size}", "floating-point", size) for size in (4, 8, 2)),
    DType("bfloat16", "floating-point", 2),
    *(DType(f"float8_{layout}", "floating-point", 1) for layout in _FLOAT8),
    *(DType(f"float6_{layout}", "floating-point", 1) for layout in ("e2m3fn", "e3m2fn")),
    FLOAT4,
    *(DType(f"complex{8 * size}", "complex", size) for size in (8, 16)),
    *(DType(name, "integer", size) for name, size in _INTEGERS),
    *(DType(f"q{name}", "integer", size, name) for name, size in _QUANTIZED),
    DType("bool", "bool", 1),
    STRING,
    VARIANT,
    RESOURCE,
)
BY_NAME = {dtype.name: dtype for dtype in ALL}
NAMED = frozenset(ALL)
"""The types that mean the same on every machine, and that a file can record by name."""

_FOREIGN_FAMILIES: dict[str, Family] = {"f": "floating-point", "c": "complex"}
_FOREIGN: weakref.WeakValueDictionary[np.dtype[Any], DType] = weakref.WeakValueDictionary()
"""Types are compared by identity, and a service must not keep those of every file it has seen."""


@lru_cache(256)
def for_reading(dtype: np.dtype[Any]) -> DType:
    """Returns the type of another tool's array, which for dates or records is not a `NAMED` one."""
    if known := from_numpy(dtype):
        return known
    native = dtype.newbyteorder("=")
    family = _FOREIGN_FAMILIES.get(native.kind, "opaque")
    foreign = DType(str(native), family, 0 if native.hasobject else native.itemsize)
    foreign.__dict__["numpy"] = native
    return _FOREIGN.setdefault(native, foreign)


@lru_cache(1024)
def placeholder(name: str) -> DType:
    """Returns what is listed for a type that no array can hold."""
    return DType(name, "opaque", 0, "object_")


@lru_cache(256)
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
