"""Reading raw bytes, serialized tensors, base64 and CSV records."""

import base64
import re

import numpy as np
from google.protobuf.message import DecodeError

from fsio.checkpoint.schema import tensor_proto
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorProto
from fsio.errors import InvalidArgumentError
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import (
    DType,
    elements,
    map_elements,
    require,
    reserve_objects,
    strings,
    total_length,
)
from fsio.runtime.kernels.strings import parse_numbers


@op("DecodeRaw")
def _decode_raw(x: Array, *, out_type: DType, little_endian: bool = True) -> Array:
    texts = x.ravel().tolist()
    size = len(texts[0]) if texts else 0
    require(all(len(text) == size for text in texts), "the strings must all have one length")
    require(size % out_type.itemsize == 0, "the length is not a whole number of elements")
    shape = (*x.shape, size // out_type.itemsize)
    reserve(shape, out_type)
    values = np.frombuffer(b"".join(texts), out_type).reshape(shape)
    return values if little_endian else values.byteswap()


@op("DecodePaddedRaw")
def _decode_padded(
    x: Array, length: Array, *, out_type: DType, little_endian: bool = True
) -> Array:
    size = length.item()
    require(size > 0 and size % out_type.itemsize == 0, "the length must be whole elements")
    reserve_objects(x.size, x.size * size)
    padded = map_elements(lambda text: text[:size].ljust(size, b"\0"), x)
    values = _decode_raw(padded, out_type=out_type, little_endian=little_endian)
    return values.reshape(*x.shape, size // out_type.itemsize)


@op("ParseTensor")
def parse_tensor(serialized: Array, *, out_type: DType) -> Array:
    """Returns the tensor in a serialized TensorProto."""
    try:
        message = TensorProto.FromString(serialized.item())
    except DecodeError as error:
        raise InvalidArgumentError("the input is not a serialized tensor") from error
    tensor = tensor_proto.decode(message, lambda size: reserve([size]))
    require(tensor.dtype == out_type, f"the serialized tensor is not of type {out_type}")
    return tensor


@op("SerializeTensor")
def serialize_tensor(x: Array) -> bytes:
    """Returns a tensor as a serialized TensorProto."""
    reserve_objects(1, total_length(x) if x.dtype.hasobject else x.nbytes)
    return tensor_proto.encode(x).SerializeToString()


@op("EncodeBase64")
def _encode_base64(x: Array, *, pad: bool = False) -> Array:
    reserve_objects(x.size, total_length(x) * 4 // 3)
    return map_elements(lambda data: base64.urlsafe_b64encode(data).rstrip(b"" if pad else b"="), x)


@op("DecodeBase64")
def _decode_base64(x: Array) -> Array:
    """Takes the alphabet that is safe in URLs, with or without padding."""

    def decode(text: bytes) -> bytes:
        require(b"+" not in text and b"/" not in text, "base64 must use - and _, not + and /")
        return base64.b64decode(text + b"=" * (-len(text) % 4), b"-_", validate=True)

    return map_elements(decode, x)


def _fields(record: bytes, delimiter: bytes, quoting: bool) -> list[bytes]:
    """Splits a line as RFC 4180 says. Nothing may follow a closing quote."""
    if not record:
        return []
    if not quoting or b'"' not in record:
        return record.rstrip(b"\r\n").split(delimiter)
    mark = re.escape(delimiter)
    field = re.compile(rb'(?:"((?:[^"]|"")*+)"|([^"%s]*+))(%s|\Z)' % (mark, mark))
    fields, position = [], 0
    while match := field.match(record, position):
        fields.append(match[2] if match[1] is None else match[1].replace(b'""', b'"'))
        if not match[3]:
            return fields
        position = match.end()
    raise ValueError("a CSV record has a quote in the wrong place")


@op("DecodeCSV", outputs=["output*OUT_TYPE"])
def _decode_csv(
    records: Array,
    *defaults: Array,
    field_delim: bytes = b",",
    use_quote_delim: bool = True,
    na_value: bytes = b"",
    select_cols: tuple[int, ...] = (),
) -> list[Array]:
    """An empty field takes its column's default, and is an error if the column has none."""
    require(len(field_delim) == 1, "the delimiter must be one byte")
    reserve_objects(records.size * len(defaults) + total_length(records) // 8)
    rows = [_fields(record, field_delim, use_quote_delim) for record in elements(records)]
    if select_cols:
        rows = [[row[column] for column in select_cols if column < len(row)] for row in rows]
    require(all(len(row) == len(defaults) for row in rows), f"expected {len(defaults)} CSV fields")
    columns = []
    for number, default in enumerate(defaults):
        given = np.array([row[number] not in (b"", na_value) for row in rows], bool)
        texts = strings(row[number] for row in rows)[given]
        column = np.empty(len(rows), default.dtype)
        column[given] = texts if default.dtype.hasobject else parse_numbers(texts, default.dtype)
        if not given.all():
            require(default.size == 1, f"CSV field {number} is required, but is missing")
            column[~given] = default
        columns.append(column.reshape(records.shape))
    return columns
