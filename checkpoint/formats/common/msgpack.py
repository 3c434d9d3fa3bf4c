"""Reads the msgpack that Flax and Orbax write, stepping over the arrays' bytes.

An array is an extension that holds `[shape, dtype name, bytes]`. A large one is a map of its shape
and its flat chunks.
"""

import math
import re
import struct
from typing import Any

from fsio.checkpoint.formats.common.plain_trees import Scalar
from fsio.checkpoint.formats.common.window import Window
from fsio.checkpoint.schema import boxes, dtypes
from fsio.checkpoint.schema.damage import cut_short
from fsio.checkpoint.schema.dtypes import DType, Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Range, Sliced, Stored, Unreadable
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError

_ARRAY, _COMPLEX, _NUMPY_SCALAR, _TUPLE = 1, 2, 3, 4
_CHUNKED = "__msgpack_chunked_array__"

_NUMBER, _MAP, _LIST, _TEXT, _BYTES, _EXTENSION, _CONSTANT, _INVALID = range(8)
_SIZED = {
    0xC4: (_BYTES, "BHI"),
    0xC7: (_EXTENSION, "BHI"),
    0xCA: (_NUMBER, "fdBHIQbhiq"),
    0xD9: (_TEXT, "BHI"),
    0xDC: (_LIST, "HI"),
    0xDE: (_MAP, "HI"),
}
_TAGS: dict[int, tuple[int, Any]] = {
    **{n % 256: (_NUMBER, n) for n in range(-32, 128)},
    **{0x80 + n: (_MAP, n) for n in range(16)},
    **{0x90 + n: (_LIST, n) for n in range(16)},
    **{0xA0 + n: (_TEXT, n) for n in range(32)},
    **{0xD4 + n: (_EXTENSION, 1 << n) for n in range(5)},
    0xC0: (_CONSTANT, None),
    0xC1: (_INVALID, 0),
    0xC2: (_CONSTANT, False),
    0xC3: (_CONSTANT, True),
    **{
        first + n: (kind, struct.Struct(">" + code))
        for first, (kind, codes) in _SIZED.items()
        for n, code in enumerate(codes)
    },
}
"""What a first byte announces, with its value or length, or else the layout of that."""

_BYTES_PER_VALUE = 512  # With its name and its tensor.
_MOST_GROWTH = 64
_TELLING_BYTES = 10  # Of an array's header: its size, and the start of its shape.

_NAMED_MAP = re.compile(rb"(?:[\x81-\x8f]|\xde..|\xdf\0...)([\xa1-\xbf]|\xd9.)", re.DOTALL)
_ANY_START = re.compile(rb"[\x81-\x9f\xc7-\xc9\xd4-\xd8\xdc-\xdf]|\x80\Z")
_ARRAY_START = re.compile(rb"[\1\3]\x93[\x90-\x9f].{0,40}?[\xa4-\xb4][bcfiu][a-z]{2}", re.DOTALL)


def could_start(start: bytes) -> bool:
    """Whether a tree can begin with these bytes."""
    return bool(_ANY_START.match(start))


def looks_like_tree(start: bytes) -> bool:
    """Whether these first bytes show a map with a printable key, or an array in a tree."""
    if found := _NAMED_MAP.match(start):
        length = found[1][-1] if len(found[1]) > 1 else found[1][0] - 0xA0
        if re.fullmatch(rb"[ -~]+", start[found.end() :][:length]):
            return True
    return could_start(start) and bool(_ARRAY_START.search(start))


def read_tree(uri: str, files: FileSet, policy: Policy) -> object:
    """Returns the file's tree, as `plain_trees` takes it."""
    parser = _Parser(uri, files, policy)
    tree = parser.value(0)
    if parser.position != parser.size:
        raise parser.malformed("more bytes follow the tree")
    return tree


class _Parser:
    def __init__(self, uri: str, files: FileSet, policy: Policy) -> None:
        self.position = 0
        self.size = files.size(uri)
        self._uri, self._window, self._policy = uri, Window(uri, files), policy
        self._count = self._skipped = 0
        self._key: object = None
        self._headers: dict[bytes, tuple[bytes, DType, Shape, int]] = {}

    def malformed(self, cause: str) -> DataLossError:
        message = f"its msgpack is malformed at byte {self.position:,}: {cause}; copy it again"
        return DataLossError(message, self._uri)

    def _take(self, size: int) -> bytes:
        window, at = self._window, self.position - self._window.start
        self.position += size
        if at + size <= len(window.data):
            return window.data[at : at + size]
        if self.position <= self.size:
            if (header := self.position - self._skipped) > self._policy.max_header_bytes:
                raise self._policy.exceeded("max_header_bytes", f"a tree of {header:,} bytes")
            self._policy.check_metadata(header, "the tree")
        return window.read(self.position - size, size)

    def _tag(self) -> tuple[int, Any]:
        kind, value = _TAGS[self._take(1)[0]]
        if type(value) is struct.Struct:
            return kind, value.unpack(self._take(value.size))[0]
        return kind, value

    def _charge(self, count: int) -> None:
        """A value can be one byte in the file, and is hundreds in memory."""
        self._count += count
        nbytes, policy = self._count * _BYTES_PER_VALUE, self._policy
        if nbytes > policy.free_bytes:
            if nbytes > policy.free_bytes + _MOST_GROWTH * self.position:
                raise policy.exceeded("free_bytes", f"a tree of {self._count:,} values")
            policy.check_metadata(nbytes, "the tree")

    def value(self, depth: int) -> Any:
        kind, value = self._tag()
        if kind == _TEXT:
            try:
                return self._take(value).decode()
            except UnicodeDecodeError:
                raise self.malformed("its text is not UTF-8") from None
        if kind in (_NUMBER, _CONSTANT):
            return value
        if kind == _BYTES:
            return self._take(value)
        if kind == _INVALID:
            raise self.malformed("no value starts with 0xc1")
        if value > self.size - self.position:
            raise cut_short(self._uri, self.size, self.position + value)
        if depth > self._policy.max_depth + 2:  # A chunked array is a leaf with two levels.
            raise self._policy.exceeded("max_depth", "the nesting of the tree")
        if kind == _EXTENSION:
            return self._extension(value, depth)
        if kind == _MAP:
            return self._map(value, depth)
        items = []
        for _ in range(value):
            self._charge(1)
            items.append(self.value(depth + 1))
        return items

    def _map(self, count: int, depth: int) -> object:
        found: dict[Any, Any] = {}
        while len(found) < count:
            self._add_usual(found, count)
            if len(found) < count:
                self._charge(1)
                key = self._key = self.value(depth + 1)
                if not isinstance(key, str | int | float | bytes | None) or key in found:
                    raise self.malformed("a key occurs twice, or is no plain value")
                start, found[key] = self.position, self.value(depth + 1)
                if type(found[key]) is Range:
                    self._learn(start, found[key])
        return self._joined(found) if _CHUNKED in found else found

    def _learn(self, start: int, stored: Range) -> None:
        """Arrays of one size mostly have one header, which is then parsed once."""
        if (at := start - self._window.start) >= 0:
            header = self._window.data[at : at + stored.offset - start]
            self._headers[header[:_TELLING_BYTES]] = header, stored.dtype, stored.shape, stored.size

    def _add_usual(self, found: dict[Any, Any], count: int) -> None:
        """Takes the next entries in the window that are a short name and a known kind of array."""
        data, base, before = self._window.data, self._window.start, len(found)
        at, end, skipped = self.position - base, self.size - base, 0
        while len(found) < count and at < len(data) and 0xA0 < data[at] < 0xC0:
            start = at + 1 + data[at] - 0xA0
            known = self._headers.get(data[start : start + _TELLING_BYTES])
            if known is None:
                break
            header, dtype, shape, size = known
            name, first = data[at + 1 : start], start + len(header)
            if not (name.isascii() and data.startswith(header, start)) or first + size > end:
                break
            if (key := name.decode()) in found:
                break
            found[key] = Range(dtype, shape, self._uri, base + first, size)
            at, skipped = first + size, skipped + size
        if len(found) > before:
            self.position, self._skipped = base + at, self._skipped + skipped
            self._charge(len(found) - before)

    def _extension(self, size: int, depth: int) -> object:
        code = self._take(1)[0]
        stop = self.position + size
        if stop > self.size:
            raise cut_short(self._uri, self.size, stop)
        if code in (_ARRAY, _NUMPY_SCALAR):
            stored = self._array(size, depth)
            self._skip_to(stop)
            return stored if code == _ARRAY or stored.shape else Scalar("scalar", stored)
        if code not in (_COMPLEX, _TUPLE):
            self._skip_to(stop)
            return Unreadable(str(self._key), f"it is the msgpack extension {code}", nbytes=size)
        match self.value(depth + 1) if size else None:
            case [float(real), float(imaginary)] if code == _COMPLEX and self.position == stop:
                return complex(real, imaginary)
            case list(items) if code == _TUPLE and self.position == stop:
                return tuple(items)
        raise self.malformed("a tuple or a complex number does not fill its place")

    def _skip_to(self, stop: int) -> None:
        self._skipped += stop - self.position
        self.position = stop

    def _array(self, size: int, depth: int) -> Stored:
        start = self.position
        if self._tag() != (_LIST, 3):
            raise self.malformed("an array is not a shape, a dtype and bytes")
        shape, name = self._shape(self.value(depth + 1)), self.value(depth + 1)
        kind, nbytes = self._tag()
        if kind not in (_BYTES, _TEXT) or self.position + nbytes != start + size:
            raise self.malformed("an array does not fill its place")
        if not isinstance(name, str):
            raise self.malformed("an array's dtype is not a name")
        if not (found := dtypes.BY_NAME.get(name)) or found.held_as:
            listed = dtypes.placeholder(name[:100])
            return Unreadable(str(self._key), f"its dtype is {listed}", listed, shape, nbytes)
        return Range(found, shape, self._uri, self.position, nbytes)

    def _shape(self, sizes: object) -> Shape:
        if not isinstance(sizes, list) or not all(type(n) is int and n >= 0 for n in sizes):
            raise self.malformed("an array's shape is not a list of sizes")
        if len(sizes) > self._policy.max_rank:
            raise self._policy.exceeded("max_rank", f"a rank of {len(sizes)}")
        return tuple(sizes)

    def _joined(self, chunked: dict[Any, Any]) -> Stored:
        """Cuts each flat chunk into the few boxes that it covers."""
        shape, chunks = (
            self._shape(_in_order(chunked.get("shape"))),
            _in_order(chunked.get("chunks")),
        )
        if chunks and isinstance(chunks[0], Unreadable):
            return Unreadable(chunks[0].name, chunks[0].reason, chunks[0].dtype, shape)
        if not chunks or not all(type(c) is Range and c.dtype is chunks[0].dtype for c in chunks):
            raise self.malformed("an array's chunks are not arrays of one dtype")
        dtype, extents, pieces, first = chunks[0].dtype, [], [], 0
        counts = [math.prod(chunk.shape) for chunk in chunks]
        is_whole = [n * dtype.itemsize for n in counts] == [chunk.size for chunk in chunks]
        if not is_whole or sum(counts) != math.prod(shape) or not all(counts):
            raise self.malformed(f"an array's chunks do not make up its shape {shape}")
        for chunk, count in zip(chunks, counts, strict=True):
            offset = chunk.offset
            for box in boxes.blocks(shape, first, first + count):
                self._charge(1 + len(shape) // 4)
                size = math.prod(own := boxes.shape_of(box)) * dtype.itemsize
                extents.append(box)
                pieces.append(Range(dtype, own, self._uri, offset, size))
                offset += size
            first += count
        return Sliced(dtype, shape, extents, pieces)


def _in_order(numbered: object) -> list[Any] | None:
    """Flax writes a sequence as a map from "0", "1" and so on."""
    if not isinstance(numbered, dict):
        return None
    return [numbered.get(str(number)) for number in range(len(numbered))]
