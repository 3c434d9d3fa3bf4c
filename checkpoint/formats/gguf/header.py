"""The start of a GGUF file.

    "GGUF", version: uint32, tensors: count, keys: count
    each key:    name: string, type: uint32, value
    each tensor: name: string, rank: uint32, sizes: count[rank], type: uint32, offset: uint64
    padding up to `general.alignment`, from where the offsets count

A count is a uint64, or a uint32 in version 1. A string is a count and UTF-8. An array is a type, a
count and the values. The version shows the byte order.
"""

import struct
from typing import Any, NamedTuple

from fsio.checkpoint.formats.common.window import Window
from fsio.checkpoint.schema.damage import cut_short
from fsio.checkpoint.schema.dtypes import Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.errors import DataLossError, UnimplementedError

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_VERSIONS = (1, 2, 3)
_ALIGNMENT = 32
_BYTES_PER_VALUE = 64


class Listed(NamedTuple):
    """A tensor as the header has it, but for the order of its sizes, which is numpy's."""

    shape: Shape
    type: int
    offset: int


class Header:
    """Parses and holds one file's header."""

    def __init__(self, window: Window, policy: Policy) -> None:
        self._window, self._policy = window, policy
        self._at = self.footprint = 0
        self.uri, self.file_size = window.uri, window.size
        start = self._take(8)
        if not start.startswith(b"GGUF"):
            raise DataLossError("this is not a GGUF file; copy it again", self.uri)
        self.big_endian = start[4:6] == b"\0\0"
        self._order = ">" if self.big_endian else "<"
        (version,) = struct.unpack(self._order + "4xI", start)
        if version not in _VERSIONS:
            raise UnimplementedError(f"fsio does not read GGUF version {version}", self.uri)
        self._count = "I" if version == 1 else "Q"
        self._length = struct.Struct(self._order + self._count)
        tensors, keys = self._numbers(2 * self._count)
        self._reserve(tensors + keys, 13)
        if tensors > policy.max_tensors:
            raise policy.exceeded("max_tensors", f"a count of {tensors:,} tensors", self.uri)
        self.metadata: dict[str, Any] = {}
        for _ in range(keys):
            key = self._new_name(self.metadata)
            self.metadata[key] = self._values(self._numbers("I")[0], 1, 0)[0]
        self.tensors: dict[str, Listed] = {}
        for _ in range(tensors):
            name = self._new_name(self.tensors)
            self.tensors[name] = self._tensor()
        alignment = self.metadata.get("general.alignment", _ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise DataLossError("its general.alignment is not a positive integer", self.uri)
        self.data_start = self._at + -self._at % alignment
        del self._window

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._policy.max_header_bytes < self._at <= self.file_size:
            raise self._policy.exceeded("max_header_bytes", "its header", self.uri)
        return self._window.read(self._at - size, size)

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        layout = self._order + layout
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _reserve(self, count: int, least_size: int) -> None:
        """Refuses a count of values that the file cannot hold, or the policy does not admit."""
        if (end := self._at + count * least_size) > self.file_size:
            raise cut_short(self.uri, self.file_size, end)
        self.footprint += count * _BYTES_PER_VALUE
        if self.footprint > self._policy.max_header_bytes:
            what = f"its header, about {self.footprint:,} bytes once parsed,"
            raise self._policy.exceeded("max_header_bytes", what, self.uri)
        self._policy.check_metadata(self.footprint + self._at, "its header")

    def _string(self) -> str:
        """Some vocabularies have tokens that are not UTF-8."""
        (size,) = self._length.unpack(self._take(self._length.size))
        if size > self._policy.max_name_length:
            self._reserve(size // _BYTES_PER_VALUE, _BYTES_PER_VALUE)
        return self._take(size).decode(errors="backslashreplace")

    def _new_name(self, taken: dict[str, Any]) -> str:
        if (name := self._string()) in taken:
            raise DataLossError(f"the name {name[:80]!r} has a duplicate", self.uri)
        return name

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        if code := _NUMBERS.get(kind):
            self._reserve(count, struct.calcsize(code))
            return list(self._numbers(f"{count}{code}"))
        if kind not in (_STRING, _ARRAY):
            raise DataLossError(f"its metadata has a value of the unknown type {kind}", self.uri)
        self._reserve(count, self._length.size)
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if depth >= self._policy.max_depth - 1:
            raise self._policy.exceeded("max_depth", "the nesting of its metadata", self.uri)
        heads = (self._numbers("I" + self._count) for _ in range(count))
        return [self._values(inner, length, depth + 1) for inner, length in heads]

    def _tensor(self) -> Listed:
        (rank,) = self._numbers("I")
        if rank > self._policy.max_rank:
            raise self._policy.exceeded("max_rank", f"a rank of {rank}", self.uri)
        *sizes, kind, offset = self._numbers(f"{rank}{self._count}IQ")
        return Listed(tuple(sizes[::-1]), kind, offset)
