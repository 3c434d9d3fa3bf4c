"""Turns an HDF5 file into a table, alone or inside a `.keras` archive.

libhdf5 says where each dataset is, and the engine reads it. libhdf5 itself reads only the values
that need its conversions or filters. A file just as fsio built it loads without it.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fsio import store
from fsio.checkpoint.formats.common import strict_json, zips
from fsio.checkpoint.formats.hdf5 import elements, seal
from fsio.checkpoint.formats.hdf5.links import Paths
from fsio.checkpoint.formats.hdf5.names import KERAS_WEIGHTS
from fsio.checkpoint.formats.hdf5.process import Hdf5File
from fsio.checkpoint.formats.hdf5.tiles import Tiling
from fsio.checkpoint.schema import boxes, dtypes, numeric
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.budget import TextBudget
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.grid import Grid, chunk_rows
from fsio.checkpoint.schema.manifest import Manifest, checked_metadata
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Encoded, Range, Scaffold, Table, Unreadable
from fsio.checkpoint.transfer.codecs import FLETCHER32, ZLIB, byte_order, shuffled
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.read import load
from fsio.checkpoint.transfer.spill import Spill
from fsio.errors import DataLossError, Error, UnimplementedError
from fsio.plugin import MIB

_DEFLATE, _SHUFFLE, _FLETCHER32 = 1, 2, 3
_USUAL_ROUND_TRIPS = 6
_LARGEST_FETCHED_WHOLE = 256 * MIB
_BYTES_PER_STRING = 256


def read_table(uri: str, files: FileSet, policy: Policy) -> Table:
    """Reads the metadata of an HDF5 file."""
    content = _Content(uri, files, 0, files.size(uri))
    survey = functools.partial(_Survey, content, policy)
    table = seal.read_table(uri, files, policy, lambda: survey().table())
    if table is None:
        return survey().table()
    table.scaffold = lambda: survey().scaffold()
    return table


def read_keras_table(uri: str, files: FileSet, policy: Policy) -> Table:
    """Reads the metadata of the weights in a `.keras` archive."""
    members, end = zips.read_directory(uri, files, policy)
    weights = [m for m in members if m.name.rpartition("/")[2] == KERAS_WEIGHTS]
    if len(weights) != 1:
        raise UnimplementedError(f"this archive has {len(weights)} files called {KERAS_WEIGHTS}")
    [member] = weights
    zips.read_starts(uri, files, zips.Directory(weights, end), 0)
    if member.obstacle:
        raise UnimplementedError(f"{KERAS_WEIGHTS} cannot be read: {member.obstacle}")
    content = _Content(uri, files, member.offset, member.size)
    if member.is_deflated:
        policy.check_expansion(member.size, member.stored_size, KERAS_WEIGHTS)
        content.unpacked = Spill.of(zips.stream(uri, files, member, 0, MIB), member.size)
    table = _Survey(content, policy).table()
    for stored in table.tensors.values():
        if isinstance(stored, Range):
            stored.decoder_verifies = True
        elif isinstance(stored, Encoded):
            stored.checksummed = True
        elif isinstance(stored, Grid):
            stored.is_verified = True
    if not member.is_deflated:  # One checksum covers all the weights.
        table.verify = functools.partial(zips.verify, uri, files, member)
    return table


class _Content:
    """The bytes of an HDF5 file: a stretch of a stored file, or else `unpacked` from it."""

    def __init__(self, uri: str, files: FileSet, offset: int, size: int) -> None:
        self.uri = uri
        self.files = files
        self.offset = offset
        self.size = size
        self.unpacked: Spill | None = None
        self._whole: memoryview | None = None
        self._round_trips = 0

    def read_spans(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        if self.unpacked:
            return [self.unpacked.read(*span) for span in spans]
        if self._whole is None:
            self._whole = self._whole_if_cheaper()
        if self._whole is not None:
            return [bytes(self._whole[offset : offset + size]) for offset, size in spans]
        self._round_trips += 1
        return self.files.read_spans(self.uri, [(self.offset + at, size) for at, size in spans])

    def _whole_if_cheaper(self) -> memoryview | None:
        """Metadata can be strewn so widely that asking for each scrap costs more than the file."""
        tuning = store.tuning(self.uri)
        per_trip = tuning.read_gap * 8 if self.files.will_read else tuning.read_gap // 8
        wasted = (self._round_trips - _USUAL_ROUND_TRIPS) * per_trip
        if self.size > min(wasted, _LARGEST_FETCHED_WHOLE):
            return None
        whole = Range(dtypes.BY_NAME["uint8"], (self.size,), self.uri, self.offset, self.size)
        return load(self.files, [whole])[whole].data

    def located(self, offset: int, size: int) -> int:
        """Returns the offset in the stored file of a span of this one."""
        if offset + size > self.size:
            raise DataLossError("its data lies beyond the end of the file")
        return self.offset + offset


class _Survey:
    """What libhdf5 finds in a file."""

    def __init__(self, content: _Content, policy: Policy) -> None:
        self._content = content
        self._policy = policy
        self._file = Hdf5File(content.uri, content.size, content.read_spans, policy)
        answer, _ = self._file.ask("survey", policy.max_depth, policy.max_name_length)
        root, groups, datasets, self._metadata = answer
        self._paths = Paths(root, dict(groups), policy, content.size)
        self._datasets: dict[int, dict[str, Any]] = dict(datasets)
        self._text = TextBudget(policy)

    def table(self) -> Table:
        by_address = {}
        for address, facts in self._datasets.items():
            try:
                by_address[address] = self._stored(facts)
            except Error as error:
                raise type(error)(f"tensor {facts['path']!r}: {error.message}") from None
        places = self._paths.others.items()
        tensors = {name: by_address[at] for name, at in places if at in by_address}
        for path in self._paths.cycles:
            tensors[path] = Unreadable(path, "it is a link that makes a cycle")
        table = Table(tensors, [self._file.uri])
        with contextlib.suppress(Error):
            text = self._metadata.encode(errors="replace")
            table.manifest = Manifest(None, checked_metadata(strict_json.parse(text, "metadata")))
        table.scaffold = self.scaffold
        return table

    def _stored(self, facts: dict[str, Any]) -> Range | Encoded | Grid:
        path, shape = facts["path"], tuple(facts["shape"])
        if not facts.get("dtype"):
            dtype = dtypes.placeholder(facts.get("label", "unknown"))
            return Unreadable(path, facts["unreadable"], dtype, shape, facts.get("size", 0))
        try:
            element = elements.stored_type(facts["dtype"])
        except (TypeError, ValueError):
            return Unreadable(path, "numpy has no such type", shape=shape)
        stored_as, inner = element.base, element.shape  # A sub-array's axes become the last ones.
        dtype, shape = elements.loaded_type(stored_as, facts.get("label")), shape + inner
        if "unreadable" in facts:
            return Unreadable(path, facts["unreadable"], dtype, shape, facts["size"])
        if not stored_as.itemsize:
            return Unreadable(path, "its elements have no width", shape=shape)
        is_stored = self._content.unpacked is None
        if is_stored and numeric.is_plain(dtype) and "offset" in facts:
            offset, size = self._content.located(facts["offset"], facts["size"]), facts["size"]
            return Range(dtype, shape, self._file.uri, offset, size, None, not stored_as.isnative)

        chunk_shape, filters = tuple(facts.get("chunk_shape", ())), facts.get("filters", [])
        chunk_shape += inner if chunk_shape else ()
        chunk_size = math.prod(chunk_shape) * stored_as.itemsize
        self._policy.check_expansion(chunk_size, self._content.size, "a chunk")
        if chunk_shape and (len(chunk_shape) != len(shape) or not all(chunk_shape)):
            raise DataLossError(f"chunks of the shape {chunk_shape} cannot make up {shape}")
        cost = stored_as.itemsize + (0 if dtype.itemsize else _BYTES_PER_STRING)
        tiling = Tiling(shape, chunk_shape, len(inner), cost)
        decode = functools.partial(self._read, path, dtype, stored_as, tiling)
        stored = Encoded(dtype, shape, math.prod(shape) * stored_as.itemsize, decode)
        stored.checksummed = _DEFLATE in filters or _FLETCHER32 in filters
        stored.grain = tiling.grain
        if is_stored and dtype.itemsize and "chunks" in facts and not inner:
            return self._grid(facts, dtype, stored_as)
        self._policy.check_chunk(chunk_size)
        return stored

    def _grid(self, facts: dict[str, Any], dtype: DType, stored_as: np.dtype[Any]) -> Grid:
        numbers, offsets, sizes = facts["chunks"]
        start = self._content.located(0, max(map(operator.add, offsets, sizes), default=0))
        chunks = chunk_rows(numbers, offsets, sizes)
        chunks["offset"] += start
        known = {_DEFLATE: ZLIB, _SHUFFLE: shuffled(dtype.itemsize), _FLETCHER32: FLETCHER32}
        codecs = [known[number] for number in facts["filters"]]
        fill = np.frombuffer(bytes.fromhex(facts.get("fill", "")), stored_as)
        if stored_as != (native := stored_as.newbyteorder("=")):
            codecs, fill = [byte_order(stored_as), *codecs], fill.astype(native)
        shapes = tuple(facts["shape"]), tuple(facts["chunk_shape"])
        return Grid(dtype, *shapes, [self._file.uri], chunks, codecs=codecs, fill=fill.tobytes())

    def _read(
        self, path: str, dtype: DType, stored_as: np.dtype[Any], tiling: Tiling, box: Box
    ) -> Array:
        out = np.zeros(boxes.shape_of(box), dtype.numpy)
        if out.size:
            what = f"the work of reading {path!r}"
            self._policy.check_expansion(tiling.work(box) // 4, self._content.size, what)
            text_bytes = 0
            for tile, in_box, in_tile in tiling.tiles(box):
                shape = boxes.shape_of(tile)
                place = [span.start for span in tile[: tiling.rank]], shape[: tiling.rank]
                texts, data = self._file.ask("values", path, *place, work=tiling.work(tile))
                with elements.distrusting(self._file.uri):
                    text_bytes += sum(sum(map(len, field)) for field in texts)
                    self._count_text(path, text_bytes)
                    values = elements.decode(texts, data, stored_as, dtype, shape)
                boxes.view(out, in_box)[...] = boxes.view(values, in_tile)
        return out

    def _count_text(self, path: str, size: int) -> None:
        """Many strings can refer to the same stored bytes, so they are budgeted as they come."""
        self._text.charge(path, size)
        self._policy.check_expansion(self._text.total, self._content.size, "its text")

    def scaffold(self) -> Scaffold:
        opened = {at for at, facts in self._datasets.items() if "dtype" in facts}
        datasets = [path for path, at in self._paths.others.items() if at in opened]
        found, _ = self._file.ask("attributes", self._paths.groups + datasets)
        with elements.distrusting(self._file.uri):
            return {path: dict(map(elements.attribute, items)) for path, items in found.items()}
