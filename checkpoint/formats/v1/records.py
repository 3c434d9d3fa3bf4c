"""The values in a slice's record."""

import math

import numpy as np

from fsio.checkpoint.formats.common import varints
from fsio.checkpoint.schema import tensor_proto
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorProto
from fsio.checkpoint.schema.protos.v1_pb2 import SavedTensorSlices

DELIMITED = 2
"""Protobuf's wire type for what has a length."""

_TENSOR_FIELDS = (2, 3)  # From a record to its slice, and from that to its `TensorProto`.
_CONTENT_FIELD, _FLOAT8_FIELD = 4, 18
_FLOAT_FIELDS = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}


def values(record: memoryview, dtype: DType, shape: Shape) -> Array:
    """A packed list of floats is already the bytes of an array, so protobuf need not copy it."""
    if (found := packed_field(record, len(record))) and is_raw(found[0], dtype):
        packed = record[found[1] :]
        if packed and len(packed) == math.prod(shape) * dtype.itemsize:
            array = np.ndarray(shape, dtype.numpy, packed)
            fills_block = 2 * len(packed) > memoryview(packed.obj).nbytes
            return np.require(array, None, ["A", "W"]) if fills_block else array.copy()
    message = SavedTensorSlices.FromString(bytes(record)).data.data
    return tensor_proto.decode_in_full(TensorProto.FromString(message), dtype, shape)


def is_raw(field: int, dtype: DType) -> bool:
    """Whether that field of a `TensorProto` holds the bytes of such an array."""
    is_narrow = dtype.family == "floating-point" and dtype.itemsize == 1
    own = _FLOAT8_FIELD if is_narrow else _FLOAT_FIELDS.get(dtype.name)
    return field in (own, _CONTENT_FIELD)


def packed_field(start: memoryview, size: int) -> tuple[int, int] | None:
    """Returns the one field of a record's tensor, and where its content begins to fill the rest.

    `start` is the start of a record of `size` bytes. None: TensorFlow would not have written it.
    """
    position = 0
    for wanted in (*_TENSOR_FIELDS, None):
        while True:
            if position >= len(start):
                return None
            tag, position = varints.decode(start, position)
            if tag & 7 != DELIMITED:
                return None
            length, position = varints.decode(start, position)
            if wanted in (tag >> 3, None):
                break
            position += length
        if position + length != size:
            return None
    return tag >> 3, position
