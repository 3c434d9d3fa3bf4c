"""Protobuf's wire format, read in place, so that a large field is stepped over and never held."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from fsio.checkpoint.formats.common import varints
from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import DataLossError

VARINT, SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_LONGEST = 10

Field = tuple[int, int, int, int]
"""Its number, its wire type, and where its value starts and stops."""


class Message(Protocol):
    """Bytes as a `Window` has them."""

    data: bytes

    def seek(self, offset: int, count: int) -> int: ...


class Held:
    """A `Message` that is all in memory."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def seek(self, offset: int, count: int) -> int:
        return offset


def malformed() -> DataLossError:
    return DataLossError("this ONNX model is cut short or damaged; copy it again")


def fields(message: Message, start: int, stop: int) -> Iterator[Field]:
    """Yields the fields between two offsets, which must be inside the message."""
    while start < stop:
        at = message.seek(start, 2 * _LONGEST)
        data, base = message.data, start - at
        tag, at = (data[at], at + 1) if data[at] < 0x80 else varints.decode(data, at)
        wire = tag & 7
        if wire in _FIXED_SIZES:
            end = at + _FIXED_SIZES[wire]
        elif wire in (VARINT, SIZED) and at < len(data):
            value, end = (data[at], at + 1) if data[at] < 0x80 else varints.decode(data, at)
            if wire == SIZED:
                at, end = end, end + value
        else:
            raise malformed()
        if (start := base + end) > stop or tag < 8:
            raise malformed()
        yield tag >> 3, wire, base + at, start


def integers(data: bytearray, count: int) -> Array:
    """Decodes just that many varints, as uint64."""
    content = np.frombuffer(data, np.uint8)
    is_last = content < 0x80
    if np.count_nonzero(is_last) != count or not is_last[-1:].all():
        raise DataLossError("its values do not match its shape")
    at = np.flatnonzero(np.concatenate([[True], is_last]))[:-1]
    values, unfinished = np.zeros(count, np.uint64), np.arange(count)
    for place in range(_LONGEST):
        digits = content[at]
        values[unfinished] |= (digits & 0x7F).astype(np.uint64) << 7 * place
        at, unfinished = at[digits > 0x7F] + 1, unfinished[digits > 0x7F]
        if not len(at):
            return values
    raise DataLossError("one of its values is malformed")
