"""How TensorFlow lists the slices of a tensor, and the table keys that it stores them under."""

from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Shape
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorSliceProto
from fsio.errors import DataLossError

PREFIX = b"\0"
_SPANNING = -1


def key(name: bytes, listed: TensorSliceProto) -> bytes:
    """Returns the key of one slice, in TensorFlow's OrderedCode."""
    return key_start(name) + key_end(listed)


def key_start(name: bytes) -> bytes:
    """Returns the part of a key that the slices of one tensor have in common."""
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    return PREFIX + escaped + b"\0\x01"


def key_end(listed: TensorSliceProto) -> bytes:
    """Returns the rest of a key."""
    rank = len(listed.extent)
    rank_bytes = rank.to_bytes(-(-rank.bit_length() // 8))
    numbers = b"".join(_signed(extent.start) + _signed(_length(extent)) for extent in listed.extent)
    return bytes([len(rank_bytes)]) + rank_bytes + numbers


def listed(box: Box, shape: Shape) -> TensorSliceProto:
    """Returns the slice that claims `box`. As in TensorFlow, a whole axis has no length."""
    extents = [
        TensorSliceProto.Extent(start=span.start, length=None if len(span) == size else len(span))
        for span, size in zip(box, shape, strict=True)
    ]
    return TensorSliceProto(extent=extents)


def box(listed: TensorSliceProto, shape: Shape) -> Box:
    """Returns the elements that a slice claims."""
    if len(listed.extent) != len(shape):
        raise DataLossError(f"a slice's rank does not match the shape {shape}")
    return tuple(
        range(size)
        if _length(extent) == _SPANNING
        else range(extent.start, extent.start + extent.length)
        for extent, size in zip(listed.extent, shape, strict=True)
    )


def _length(extent: TensorSliceProto.Extent) -> int:
    return extent.length if extent.HasField("length") else _SPANNING


def _signed(value: int) -> bytes:
    """Big-endian in as few bytes as fit, with one leading bit inverted for each byte."""
    size = (value if value >= 0 else ~value).bit_length() // 7 + 1
    header = (1 << size) - 1 << 7 * size
    return (value % (1 << 8 * size) ^ header).to_bytes(size)
