"""Walks a ModelProto for its initializers, its metadata and the files that it names."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from fsio.checkpoint.formats.common import varints
from fsio.checkpoint.formats.common.window import Window
from fsio.checkpoint.formats.onnx import sparse, wire
from fsio.checkpoint.formats.onnx.tensors import TYPES, Tensor
from fsio.checkpoint.schema.columns import NO_CRC, ROW, Columns, Kind, Rows, Tensors
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Stored, Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError

_GRAPH, _OPSETS, _PROPERTIES = 7, 8, 14
_INITIALIZER, _SPARSE_INITIALIZER = 5, 15
_DESCRIPTIONS = {2: "producer_name", 3: "producer_version", 4: "domain", 6: "doc_string"}
_VARINT = rb"[\x80-\xff]{0,8}[\0-\x7f]"
_USUAL_START = re.compile(  # An initializer's sizes, its type and the length of its name.
    rb"\x2a(?P<length>%b)(?P<form>(?:\x08%b){0,8}\x10[\1-\x7f])\x42[\1-\x7f]" % (_VARINT, _VARINT)
)
_LONGEST_USUAL = 256
_CHILDREN = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_MOST_SEARCHED = 4096
_BYTES_PER_FIELD, _MOST_GROWTH = 512, 160

_Usual = tuple[int, int, int, bytes]
"""A kind, its size, the length of the name, and the bytes between that and the raw data."""


def read_table(uri: str, files: FileSet, policy: Policy) -> Table:
    """Lists the main graph's initializers."""
    window, has_graph = Window(uri, files), False
    found, metadata, footprint = _Initializers(window, files, policy), {}, 0
    for number, kind, start, stop in wire.fields(window, 0, window.size):
        if kind == wire.SIZED and number == _GRAPH:
            found.add_graph(start, stop)
            has_graph = True
        elif kind == wire.SIZED and (number in _DESCRIPTIONS or number == _PROPERTIES):
            footprint += stop - start + 128
            if footprint > policy.max_header_bytes:
                raise policy.exceeded("max_header_bytes", "its metadata", uri)
            policy.check_metadata(footprint, "its metadata")
            found.charge(2)
            data = window.read(start, stop - start)
            key, value = _pair(data) if number == _PROPERTIES else (_DESCRIPTIONS[number], data)
            if value or number == _PROPERTIES:
                metadata[key] = value.decode(errors="backslashreplace")
    if not has_graph:
        raise wire.malformed()
    return Table(found.tensors(), list(found.uris), Manifest(None, metadata, footprint))


def _pair(data: bytes) -> tuple[str, bytes]:
    parts = {n: data[a:b] for n, _, a, b in wire.fields(wire.Held(data), 0, len(data)) if n < 3}
    return parts.get(1, b"").decode(errors="backslashreplace"), parts.get(2, b"")


class _Initializers:
    """Most are just a shape, a type, a name and raw data. Those need no object of their own."""

    def __init__(self, window: Window, files: FileSet, policy: Policy) -> None:
        self._window, self._files, self._policy = window, files, policy
        self._left = policy.free_bytes // 4 + _MOST_GROWTH * window.size
        self.uris = {window.uri: None}
        self._names: list[str] = []
        self._plain: list[int] = []  # The offset, size and kind of each.
        self._others: dict[int, Stored] = {}
        self._unusual: set[str] = set()  # They are slow to parse, so a repeat is refused at once.
        self._kinds: list[Kind] = []
        self._usual: dict[bytes, _Usual] = {}

    def charge(self, fields: int) -> None:
        """A field can be two bytes in the file, and takes hundreds, and microseconds, to parse."""
        self._left -= fields * _BYTES_PER_FIELD
        if self._left < 0:
            raise self._policy.exceeded("free_bytes", "its count of tiny fields", self._window.uri)

    def add_graph(self, start: int, stop: int) -> None:
        while start < stop:
            for number, kind, first, end in wire.fields(self._window, start, stop):
                if kind == wire.SIZED and number in (_INITIALIZER, _SPARSE_INITIALIZER):
                    if len(self._names) >= self._policy.max_tensors:
                        raise self._policy.exceeded("max_tensors", "the count of its initializers")
                    if start < (start := self._add_usual(start, stop)):
                        break
                    self._add(number == _SPARSE_INITIALIZER, first, end)
                start = end

    def _add(self, is_sparse: bool, start: int, stop: int) -> None:
        window, policy = self._window, self._policy
        stored: Stored
        if is_sparse:
            name, stored, parts = sparse.describe(window, start, stop, self._files, policy)
        else:
            parts = [Tensor(window, start, stop, policy)]
            name, stored = parts[0].name, parts[0].stored()
        if not name:
            raise DataLossError("an initializer has no name", window.uri)
        if name in self._unusual:
            raise _duplicate(name, window.uri)
        self._unusual.add(name)
        for part in parts:
            self.charge(3 + part.fields + len(part.shape))
            if part.is_external and part.place[0] not in self.uris:
                self.uris[part.place[0]] = None
                self.charge(8)
        self._others[len(self._names)] = stored
        self._names.append(name)
        self._plain += 0, 0, 0

    def _add_usual(self, start: int, stop: int) -> int:
        """Takes the usual ones that come next in the window, and returns where they end."""
        at = self._window.seek(start, _LONGEST_USUAL)
        data, base, names, plain = self._window.data, start - at, self._names, self._plain
        while match := _USUAL_START.match(data, at):
            usual = self._usual.get(match[0]) or self._learn(match)
            kind, size, name_size, raw_tag = usual
            name_start = match.end()
            name_stop = name_start + name_size
            offset = base + name_stop + len(raw_tag)
            if kind < 0 or offset + size > stop or not data.startswith(raw_tag, name_stop):
                break
            names.append(data[name_start:name_stop].decode("utf-8", "backslashreplace"))
            plain += offset, size, kind
            at = offset + size - base
        return base + at

    def _learn(self, match: re.Match[bytes]) -> _Usual:
        """Returns a kind of -1 unless the rest of the message is as long as raw data would be."""
        self.charge(2 + len(form := match["form"]) // 2)
        values = wire.fields(wire.Held(form), 0, len(form))
        *shape, number = (varints.decode(form, start)[0] for _, _, start, _ in values)
        known, usual = TYPES.get(number), (-1, 0, 0, b"")
        if known and known.bits >= 8:
            size, name_size = known.size(math.prod(shape)), match[0][-1]
            raw_tag = b"\x4a" + varints.encode(size)
            length = len(form) + 2 + name_size + len(raw_tag) + size
            if match["length"] == varints.encode(length):
                usual = len(self._kinds), size, name_size, raw_tag
                self._kinds.append(Kind(known.dtype, tuple(shape)))
        self._usual[match[0]] = usual
        return usual

    def tensors(self) -> Tensors:
        count = len(self._names)
        if len(set(self._names)) < count:
            [(name, _)] = Counter(self._names).most_common(1)
            raise _duplicate(name, self._window.uri)
        rows = np.zeros(count, ROW)
        plain = np.array(self._plain, np.int64).reshape(-1, 3)
        rows["offset"], rows["size"], rows["kind"] = plain.T
        rows["nbytes"], rows["crc"] = rows["size"], NO_CRC
        columns = Columns(rows, self._kinds, [self._window.uri])
        columns.put(list(self._others), list(self._others.values()))
        return Tensors(self._names, Rows(columns, np.arange(count)))


def _duplicate(name: str, uri: str) -> DataLossError:
    return DataLossError(f"the initializer {name!r} has a duplicate", uri)


def external_places(uri: str, files: FileSet, policy: Policy) -> Iterator[tuple[str, int, int]]:
    """Yields the file, offset and size of all external data, in constants and subgraphs too."""
    window = Window(uri, files)
    walk = functools.partial(wire.fields, window)
    waiting = [("model", walk(0, window.size))]
    while waiting:
        parent, fields = waiting[-1]
        for number, kind, start, stop in fields:
            child = _CHILDREN[parent].get(number) if kind == wire.SIZED else None
            is_small = stop - start < _MOST_SEARCHED
            if not child or (is_small and b"location" not in window.read(start, stop - start)):
                continue
            if child != "tensor":
                if len(waiting) > 3 * policy.max_depth:
                    raise policy.exceeded("max_depth", "the nesting of its graphs", uri)
                waiting.append((child, walk(start, stop)))
                break
            if (tensor := Tensor(window, start, stop, policy)).is_external:
                yield tensor.place
        else:
            waiting.pop()
