"""TensorFlow's `TensorProto`, to and from arrays."""

import math
from collections.abc import Callable

import numpy as np

from fsio.checkpoint.schema import dtypes, tf_types
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.protos.tensor_pb2 import DataType, TensorProto, TensorShapeProto
from fsio.errors import DataLossError, InvalidArgumentError, UnimplementedError

_MAX_RANK = 64
_MAX_REPEATED = 1024
"""Beyond this many elements, a single value is broadcast and not copied."""

# The field that lists a type's values, and the numpy type that reads it. Other types use int_val.
_LISTS = {
    "float32": ("float_val", "float32"),
    "float64": ("double_val", "float64"),
    "complex64": ("scomplex_val", "float32"),
    "complex128": ("dcomplex_val", "float64"),
    "float16": ("half_val", "int32"),
    "bfloat16": ("half_val", "int32"),
    "int64": ("int64_val", "int64"),
    "uint32": ("uint32_val", "uint32"),
    "uint64": ("uint64_val", "uint64"),
    "bool": ("bool_val", "bool"),
    "string": ("string_val", "object"),
}


def decode_shape(shape: TensorShapeProto) -> Shape | None:
    """Returns the sizes, with -1 for an unknown one, or None if even the rank is unknown."""
    return None if shape.unknown_rank else tuple(dim.size for dim in shape.dim)


def encode_shape(shape: Shape | None) -> TensorShapeProto:
    """Undoes `decode_shape`."""
    if shape is None:
        return TensorShapeProto(unknown_rank=True)
    return TensorShapeProto(dim=[TensorShapeProto.Dim(size=size) for size in shape])


def decode(tensor: TensorProto, check_size: Callable[[int], object]) -> Array:
    """Returns a tensor's values, in an array that may be read-only.

    A tiny message can declare a huge tensor, so `check_size` gets the number of bytes before any
    are allocated, and raises to refuse them.
    """
    dtype, shape = tf_types.from_code(tensor.dtype), decode_shape(tensor.tensor_shape)
    if dtype in (dtypes.RESOURCE, dtypes.VARIANT):
        raise UnimplementedError(f"stored tensors of type {dtype} are not supported")
    if shape is None or len(shape) > _MAX_RANK or min(shape, default=0) < 0:
        raise DataLossError(f"a stored tensor cannot have the shape {shape}")
    count = math.prod(shape)
    check_size(count * dtype.numpy.itemsize)
    content = tensor.tensor_content
    values = _unpack(content, dtype, count) if content else listed_values(tensor, dtype)[:count]
    try:
        return _extended(values, shape, count)
    except ValueError:  # An empty tensor's other sizes can overflow.
        raise DataLossError(f"a stored tensor cannot have the shape {shape}") from None


def decode_in_full(tensor: TensorProto, dtype: DType, shape: Shape) -> Array:
    """Returns the values of a message that must list every one, as in a V1 checkpoint."""
    content, count = tensor.tensor_content, math.prod(shape)
    values = _unpack(content, dtype, count).copy() if content else listed_values(tensor, dtype)
    if len(values) != count:
        raise DataLossError(f"{len(values):,} values are stored for the shape {shape}")
    return values.reshape(shape)


def encode(array: Array) -> TensorProto:
    """Returns the message that holds `array`. Strings must be `bytes`."""
    dtype = dtypes.from_numpy(array.dtype)
    if dtype not in tf_types.CODES:
        raise InvalidArgumentError(f"TensorFlow has no type for {array.dtype}")
    code = DataType.Name(tf_types.CODES[dtype])
    tensor = TensorProto(dtype=code, tensor_shape=encode_shape(array.shape))
    if dtype is dtypes.STRING:
        tensor.string_val.extend(array.flat)
    else:
        tensor.tensor_content = array.astype(dtype.numpy, copy=False).tobytes()
    return tensor


def _unpack(content: bytes, dtype: DType, count: int) -> Array:
    if dtype is dtypes.STRING:
        return _unpack_strings(content, count)
    if len(content) != count * dtype.itemsize:
        raise DataLossError(f"{len(content)} bytes are stored for {count} values of type {dtype}")
    return np.frombuffer(content, dtype.numpy)


def _unpack_strings(content: bytes, count: int) -> Array:
    """The layout is a varint length for each string, and then all the strings."""
    lengths: list[int] = []
    length = shift = position = 0
    while len(lengths) < count and position < len(content) and shift < 64:
        length |= (content[position] & 0x7F) << shift
        shift += 7
        if content[position] < 0x80:
            lengths.append(length)
            length = shift = 0
        position += 1
    if len(lengths) != count or position + sum(lengths) != len(content):
        raise DataLossError("the lengths of a stored tensor's strings do not match its size")
    strings = np.empty(count, object)
    for index, length in enumerate(lengths):
        strings[index] = content[position : position + length]
        position += length
    return strings


def listed_values(tensor: TensorProto, dtype: DType) -> Array:
    """Returns the values in the field that lists those of such a type."""
    if dtype.family == "floating-point" and dtype.itemsize == 1:
        return np.frombuffer(tensor.float8_val, dtype.numpy)
    field, held_as = _LISTS.get(dtype.name, ("int_val", "int32"))
    listed = getattr(tensor, field)
    values = np.fromiter(listed, held_as, len(listed))
    if field == "half_val":
        return values.astype(np.uint16).view(dtype.numpy)
    if dtype.numpy.kind == "c":
        return values[: len(values) // 2 * 2].view(dtype.numpy)
    return values.astype(dtype.numpy, copy=False)


def _extended(values: Array, shape: Shape, count: int) -> Array:
    """A short list repeats its last value, and an empty one means zeros or empty strings."""
    if len(values) == count:
        return values.reshape(shape)
    if not len(values):
        values = np.array([b""], object) if values.dtype.hasobject else np.zeros(1, values.dtype)
    if len(values) == 1 and count > _MAX_REPEATED:
        return np.broadcast_to(values, shape)
    result = np.empty(count, values.dtype)
    result[: len(values)] = values
    result[len(values) :] = values[-1:]
    return result.reshape(shape)
