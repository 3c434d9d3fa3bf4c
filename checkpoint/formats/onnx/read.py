"""Walks a ModelProto for its initializers, its metadata and the files that it names."""

import functools
import itertools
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
_USUAL_START = re.compile(rb"((?:\x08[\x80-\xff]{0,8}[\0-\x7f]){0,8}\x10[\1-\x7f])\x42([\0-\x7f])")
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
        self.uris = {window.uri: None}
        self._names: list[str] = []
        self._plain: list[tuple[int, int, int]] = []
        self._others: dict[int, Stored] = {}
        self._kinds: list[Kind] = []
        self._usual: dict[bytes, tuple[int, int, bytes] | None] = {}

    def add_graph(self, start: int, stop: int) -> None:
        window, policy = self._window, self._policy
        for number, kind, first, end in wire.fields(window, start, stop):
            if kind != wire.SIZED or number not in (_INITIALIZER, _SPARSE_INITIALIZER):
                continue
            if len(self._names) >= policy.max_tensors:
                raise policy.exceeded("max_tensors", "the count of its initializers", window.uri)
            if number == _SPARSE_INITIALIZER:
                name, stored, parts = sparse.describe(window, first, end, self._files, policy)
                self._add(name, stored, parts)
            elif not self._add_usual(first, end):
                tensor = Tensor(window, first, end, policy)
                self._add(tensor.name, tensor.stored(), [tensor])

    def _add(self, name: str, stored: Stored, parts: list[Tensor]) -> None:
        if not name:
            raise DataLossError("an initializer has no name", self._window.uri)
        self.uris.update({part.place()[0]: None for part in parts if part.is_external})
        self._others[len(self._names)] = stored
        self._names.append(name)
        self._plain.append((0, 0, 0))

    def _add_usual(self, start: int, stop: int) -> bool:
        at = self._window.seek(start, _LONGEST_USUAL)
        data = self._window.data
        if not (match := _USUAL_START.match(data, at)):
            return False
        form, length = match.groups()
        if form not in self._usual:
            self._usual[form] = self._learn(start, start + len(form), stop)
        if not (usual := self._usual[form]):
            return False
        kind, size, raw_tag = usual
        name_start = match.end()
        name_stop = name_start + length[0]
        offset = start + name_stop - at + len(raw_tag)
        if offset + size != stop or not length[0] or not data.startswith(raw_tag, name_stop):
            return False
        self._names.append(data[name_start:name_stop].decode(errors="backslashreplace"))
        self._plain.append((offset, size, kind))
        return True

    def _learn(self, start: int, stop: int, end: int) -> tuple[int, int, bytes] | None:
        """Returns the kind that a shape and a type make, its size, and the tag of its raw data."""
        if stop > end:
            raise wire.malformed()
        tensor = Tensor(self._window, start, stop, self._policy)
        known = TYPES.get(tensor.type_number)
        if known is None or known.bits < 8:
            return None
        size = known.size(math.prod(tensor.shape))
        self._kinds.append(Kind(known.dtype, tensor.shape))
        return len(self._kinds) - 1, size, b"\x4a" + varints.encode(size)

    def tensors(self) -> Tensors:
        count = len(self._names)
        if len(set(self._names)) < count:
            [(name, _)] = Counter(self._names).most_common(1)
            raise DataLossError(f"the initializer {name!r} has a duplicate", self._window.uri)
        rows = np.zeros(count, ROW)
        plain = np.fromiter(itertools.chain.from_iterable(self._plain), np.int64).reshape(-1, 3)
        rows["offset"], rows["size"], rows["kind"] = plain.T
        rows["nbytes"], rows["crc"] = rows["size"], NO_CRC
        columns = Columns(rows, self._kinds, [self._window.uri])
        columns.put(list(self._others), list(self._others.values()))
        return Tensors(self._names, Rows(columns, np.arange(count)))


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
                yield tensor.place()
        else:
            waiting.pop()
