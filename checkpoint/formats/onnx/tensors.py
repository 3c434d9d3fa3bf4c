"""One TensorProto: its type, its shape and the place of its values."""

import functools
import math
from typing import NamedTuple

import numpy as np

from fsio import uris
from fsio.checkpoint.formats.common import varints
from fsio.checkpoint.formats.common.window import Window
from fsio.checkpoint.formats.onnx import wire
from fsio.checkpoint.schema.dtypes import BY_NAME, STRING, Array, DType, Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Range, Unreadable
from fsio.errors import DataLossError

_DIMS, _TYPE, _SEGMENT, _NAME, _RAW, _EXTERNAL, _LOCATION = 1, 2, 3, 8, 9, 13, 14
_FLOATS, _INT32S, _STRINGS, _INT64S, _DOUBLES, _UINT64S = _VALUES = 4, 5, 6, 7, 10, 11
_LONGEST_NUMBER = 20
_MOST_FIELDS = 1024  # Other than values.


class Type(NamedTuple):
    """An element type, with the field that holds it where there is no `raw_data`."""

    dtype: DType
    field: int
    bits: int

    def size(self, count: int) -> int:
        return -(-count * self.bits // 8)

    @property
    def is_packed(self) -> bool:
        return 0 < self.bits < 8


def _type(name: str, field: int = _INT32S, bits: int = 0) -> Type:
    return Type(BY_NAME[name], field, bits or 8 * BY_NAME[name].itemsize)


TYPES = {
    1: _type("float32", _FLOATS),
    **dict(enumerate(map(_type, ["uint8", "int8", "uint16", "int16", "int32"]), 2)),
    7: _type("int64", _INT64S),
    8: _type("string", _STRINGS),
    9: _type("bool"),
    10: _type("float16"),
    11: _type("float64", _DOUBLES),
    12: _type("uint32", _UINT64S),
    13: _type("uint64", _UINT64S),
    14: _type("complex64", _FLOATS),
    15: _type("complex128", _DOUBLES),
    16: _type("bfloat16"),
    17: _type("float8_e4m3fn"),
    18: _type("float8_e4m3fnuz"),
    19: _type("float8_e5m2"),
    20: _type("float8_e5m2fnuz"),
    21: _type("uint4", bits=4),
    22: _type("int4", bits=4),
    23: _type("float4_e2m1fn", bits=4),
    24: _type("float8_e8m0fnu"),
    25: _type("uint2", bits=2),
    26: _type("int2", bits=2),
    27: _type("float6_e2m3fn", bits=6),
    28: _type("float6_e3m2fn", bits=6),
}


def text(window: Window, start: int, stop: int, policy: Policy) -> str:
    """Returns a name or a path."""
    if stop - start > 4 * policy.max_name_length:
        raise policy.exceeded("max_name_length", f"a name of {stop - start:,} bytes", window.uri)
    return window.read(start, stop - start).decode(errors="backslashreplace")


def sizes(window: Window, start: int, stop: int, policy: Policy, known: Shape = ()) -> Shape:
    """Adds to a shape the sizes in one field, packed or not."""
    while start < stop:
        if len(known) >= policy.max_rank:
            raise policy.exceeded("max_rank", "the rank of a tensor", window.uri)
        size, length = varints.decode(window.read(start, min(stop - start, 10)), 0)
        known, start = (*known, size), start + length
    return known


class Tensor:
    """All of the message but its values."""

    def __init__(self, window: Window, start: int, stop: int, policy: Policy) -> None:
        self.name, self.type_number = "", 0
        self.shape: Shape = ()
        self._uri = window.uri
        self._external: dict[str, str] = {}
        self._spans: dict[int, tuple[int, int]] = {}
        self._only: dict[int, tuple[int, int] | None] = {}
        self.is_external = False
        self.fields = 0
        """How many it has, other than values."""
        for number, kind, first, end in wire.fields(window, start, stop):
            self.fields += number not in _VALUES
            if number in _VALUES:
                self._only[number] = None if number in self._only else (first, end)
                self._spans[number] = self._spans.get(number, (start,))[0], end
            elif self.fields > _MOST_FIELDS:
                raise wire.malformed()
            elif number == _DIMS:
                self.shape = sizes(window, first, end, policy, self.shape)
            elif kind == wire.VARINT and number in (_TYPE, _LOCATION):
                value = varints.decode(window.read(first, end - first), 0)[0]
                if number == _TYPE:
                    self.type_number = value
                else:
                    self.is_external = value == 1
            elif number == _NAME:
                self.name = text(window, first, end, policy)
            elif number in (_RAW, _SEGMENT):
                self._only[number] = first, end
            elif number == _EXTERNAL:
                pair = {n: (a, b) for n, _, a, b in wire.fields(window, first, end) if n < 3}
                key, entry = (text(window, *pair.get(n, (first, first)), policy) for n in (1, 2))
                self._external[key] = entry
            start = end

    @functools.cached_property
    def place(self) -> tuple[str, int, int]:
        """Returns the file, offset and size of external data."""
        parts = self._external.get("location", "").split("/")
        location = "/".join(p for at, p in enumerate(parts) if p != "." and (p or not at))
        uris.safe_join(uris.split(self._uri)[0] or ".", location)
        known = TYPES.get(self.type_number)
        needed = known.size(math.prod(self.shape)) if known else 0
        numbers = [self._external.get("offset") or "0", self._external.get("length") or "0"]
        if not all(n.isascii() and n.isdigit() and len(n) <= _LONGEST_NUMBER for n in numbers):
            raise DataLossError(f"the external data of {self.name!r} has no sound place", self._uri)
        return uris.beside(self._uri, location), int(numbers[0]), int(numbers[1]) or needed

    def stored(self) -> Range | Unreadable:
        """Describes it for a table."""
        known, shape, count = TYPES.get(self.type_number), self.shape, math.prod(self.shape)
        if not self.type_number:
            raise DataLossError(f"the initializer {self.name!r} has no type", self._uri)
        if known is None:
            return Unreadable(self.name, f"fsio does not know the ONNX type {self.type_number}")
        if _SEGMENT in self._only:
            return Unreadable(self.name, "it is a segment of a larger tensor")
        raw = self._only.get(_RAW)
        if known.field in (_FLOATS, _DOUBLES):
            raw = raw or self._only.get(known.field)
        if known.dtype is not STRING and (self.is_external or raw):
            file, offset, size = self.place if self.is_external else _within(self._uri, raw)
            stored = Range(known.dtype, shape, file, offset, size)
            decode = _unpacked if known.is_packed else None
        else:
            stored = Range(known.dtype, shape, *_within(self._uri, self._spans.get(known.field)))
            decode = _from_fields
        if decode:
            stored.decode = functools.partial(decode, known)
            if known.bits and stored.size >= count // 4:  # Or else it is refused as too short.
                stored.unpacked_size = count * known.dtype.itemsize
        return stored


def _within(uri: str, span: tuple[int, int] | None) -> tuple[str, int, int]:
    start, stop = span or (0, 0)
    return uri, start, stop - start


def _unpacked(known: Type, stored: Range, data: memoryview) -> Array:
    """Elements narrower than a byte follow one another from its lowest bit."""
    count, bits = math.prod(stored.shape), known.bits
    if len(data) != known.size(count):
        raise DataLossError("its values do not match its shape")
    if not known.is_packed:
        return np.frombuffer(data, known.dtype.numpy).reshape(stored.shape).copy()
    group, content = math.lcm(bits, 8), np.frombuffer(data, np.uint8)
    rows = np.pad(content, (0, -len(content) % (group // 8))).reshape(-1, group // 8)
    codes = np.empty((len(rows), group // bits), np.uint8)
    for column in range(group // bits):
        byte, shift = divmod(column * bits, 8)
        codes[:, column] = rows[:, byte] >> shift
        if shift + bits > 8:
            codes[:, column] |= rows[:, byte + 1] << 8 - shift
    codes &= (1 << bits) - 1
    return codes.reshape(-1)[:count].view(known.dtype.numpy).reshape(stored.shape)


def _from_fields(known: Type, stored: Range, data: memoryview) -> Array:
    """A repeated field may come packed, an element at a time, or both."""
    count, content = math.prod(stored.shape), bytes(data)
    found = wire.fields(wire.Held(content), 0, len(content))
    parts = (content[start:stop] for number, _, start, stop in found if number == known.field)
    if known.dtype is STRING:
        strings = np.empty(count, object)
        try:
            for at, string in zip(range(count), parts, strict=True):
                strings[at] = string
        except ValueError:
            raise DataLossError("its values do not match its shape") from None
        return strings.reshape(stored.shape)
    joined = bytearray()
    for part in parts:
        joined += part
    if known.field in (_FLOATS, _DOUBLES):
        return _unpacked(known, stored, memoryview(joined))
    if known.bits in (2, 4):
        return _unpacked(known, stored, wire.integers(joined, known.size(count)).astype("u1").data)
    codes = wire.integers(joined, count) & np.uint64(2**known.bits - 1)
    return codes.astype(f"u{known.dtype.itemsize}").view(known.dtype.numpy).reshape(stored.shape)
