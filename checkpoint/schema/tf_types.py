"""The numbers that TensorFlow's formats give to element types."""

from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import DType
from fsio.errors import UnimplementedError

_NAMES = (
    *("float32", "float64", "int32", "uint8", "int16", "int8", "string", "complex64", "int64"),
    *("bool", "qint8", "quint8", "qint32", "bfloat16", "qint16", "quint16", "uint16"),
    *("complex128", "float16", "resource", "variant", "uint32", "uint64", "float8_e5m2"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz", "float8_e5m2fnuz"),
    *("int4", "uint4", "int2", "uint2", "float4_e2m1fn"),
)
_REFERENCE_OFFSET = 100

BY_CODE = {code: dtypes.BY_NAME[name] for code, name in enumerate(_NAMES, 1)}
CODES = {dtype: code for code, dtype in BY_CODE.items()}


def from_code(code: int) -> DType:
    """Returns the type with the number `code`. A reference type gives its base type."""
    dtype = listed(code)
    if dtype not in CODES:
        raise UnimplementedError(f"TensorFlow's dtype number {code} is not supported")
    return dtype


def listed(code: int) -> DType:
    """Returns the type that a checkpoint lists as `code`, or a placeholder."""
    known = BY_CODE.get(code) or BY_CODE.get(code - _REFERENCE_OFFSET)
    return known or dtypes.placeholder(f"dtype {code}")
