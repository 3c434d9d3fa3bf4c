"""Turns a bundle's index into a table."""

import bisect
import contextlib
import itertools
import operator
from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from fsio.checkpoint.formats.bundle import bulk
from fsio.checkpoint.formats.bundle.names import INDEX, OBJECT_GRAPH, VARIABLE, data_file
from fsio.checkpoint.formats.bundle.objects import ObjectGraph
from fsio.checkpoint.formats.common import slice_keys, sstable, strings
from fsio.checkpoint.schema import dtypes, gc_pause, tensor_proto, tf_types
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.columns import (
    ROW,
    Columns,
    Ints,
    Kind,
    Rows,
    Tensors,
    numbered,
    numbering,
)
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleEntryProto, BundleHeaderProto
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorShapeProto
from fsio.checkpoint.schema.table import Range, Sliced, Stored, Table, Unreadable
from fsio.checkpoint.transfer.checksums import unmask
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, Error, UnimplementedError, naming
from fsio.plugin import MIB, Bytes

BUNDLE_VERSION = 1

_PARSED_RECORD = 256  # About the memory that a sound one takes.
_PARSED_TOGETHER = MIB  # Of blocks, so that their columns stay in the processor's cache.
_FIRST_NAME = b"\x01"
_NUMBERS = ("dtype", "shard_id", "offset", "size", "crc32c", "chunk_size")


def read_table(uri: str, files: FileSet, policy: Policy) -> Table:
    """Reads the index of the bundle whose prefix is `uri`."""
    with naming(uri + INDEX):
        return parse_index(uri, files.read_index(uri + INDEX, policy), policy)


def parse_header(content: bytes) -> BundleHeaderProto:
    """Returns the header of an index, reading no further than its first block."""
    return _header(bulk.records(list(itertools.islice(sstable.blocks(content), 1))))


def _header(first: bulk.Records) -> BundleHeaderProto:
    if first.keys[:1] != [b""]:
        raise DataLossError("the index has no header")
    try:
        header = BundleHeaderProto.FromString(first.value(0))
    except DecodeError:
        raise DataLossError("the index's header is malformed") from None
    if header.endianness not in (0, 1):
        raise DataLossError("the index's header names an unknown byte order")
    return header


@gc_pause.paused()
def parse_index(prefix: str, content: bytes, policy: Policy) -> Table:
    """Returns what the index `content` says of the bundle at `prefix`."""
    groups = _within_budget(sstable.blocks(content, policy), policy)
    header = _header(first := next(groups, None) or bulk.records([]))
    version = header.version
    if version.min_consumer > BUNDLE_VERSION or BUNDLE_VERSION in version.bad_consumers:
        raise UnimplementedError("written in a newer version of TensorFlow's bundle format")
    manifest = Manifest.decode(header.manifest, policy) if header.manifest else Manifest()
    index = _Index(prefix, header)
    for records in itertools.chain([first.without_first()], groups):
        index.add(records)
    tensors = index.tensors()
    format = "tf-object" if OBJECT_GRAPH in tensors.names else None
    if header.variable_keys:
        tensors = tensors.only([name for name in tensors.names if name != OBJECT_GRAPH])
        tensors = Tensors([name.removesuffix(VARIABLE) for name in tensors.names], tensors.rows)
        if len(tensors.positions) < len(tensors):
            raise DataLossError("the index has two variables of one name")
    table = Table(tensors, [prefix + INDEX, *index.data_files], manifest, format=format)
    if format and not header.variable_keys:
        table.internal = {OBJECT_GRAPH: partial(_check_graph, tensors, policy)}
    return table


def _check_graph(tensors: Tensors, policy: Policy, graph: Array) -> None:
    if graph.dtype == object and not graph.ndim:
        ObjectGraph(graph.item(), tensors, policy)


def _within_budget(blocks: Iterator[Bytes], policy: Policy) -> Iterator[bulk.Records]:
    count = size = 0
    for block in blocks:
        group, unpacked = [block], len(block)
        while unpacked < _PARSED_TOGETHER and (following := next(blocks, None)) is not None:
            group.append(following)
            unpacked += len(following)
        if size + unpacked > policy.max_header_bytes:
            raise policy.exceeded("max_header_bytes", "the unpacked index")
        records = bulk.records(group)
        count += len(records.keys)
        size += len(b"".join(records.keys)) + int((records.stops - records.starts).sum())
        if size > policy.max_header_bytes:
            raise policy.exceeded("max_header_bytes", "the unpacked index")
        if count > policy.max_tensors + 1:
            raise policy.exceeded("max_tensors", "the number of tensors and slices")
        policy.check_metadata(size + _PARSED_RECORD * count, "its index")
        yield records


class _Cut(NamedTuple):
    """How a tensor is sliced. The ends of the slices' keys are sorted, as the index is."""

    dtype: DType
    shape: Shape
    key_ends: list[bytes]
    extents: tuple[Box, ...]


class _Index:
    """Gives each entry a row. Those of slices come first, and their tensors' lead to them."""

    def __init__(self, prefix: str, header: BundleHeaderProto) -> None:
        self.data_files: list[str] = []
        self._prefix = prefix
        self._header = header
        self._keys: list[bytes] = []
        self._rows: list[Array] = []
        self._chunk_crcs: list[Array] = []
        self._chunk_count = 0
        self._shapes, self._kinds, self._shards = numbering(), numbering(), numbering()
        self._sliced: dict[int, _Cut] = {}
        self._cut = cache(_parse_cut)  # Tensors of one shape are usually cut alike.

    def add(self, records: bulk.Records) -> None:
        values, lengths, is_usual = bulk.fields(records)
        rows = np.zeros(len(records.keys), ROW)
        shapes = records.spans(values["shape"], values["shape"] + lengths["shape"] * is_usual)
        counts = rows["chunk_count"] = lengths["chunk_crc32c"] // 4 * is_usual
        rows["first_chunk"] = np.cumsum(counts) - counts + self._chunk_count
        self._add_chunks(bulk.uint32s(records.content, values["chunk_crc32c"], counts))
        for i in np.flatnonzero(~is_usual).tolist():
            with _blaming(records.keys[i]):
                entry = self._parse(len(self._keys) + i, records.value(i))
            for name in _NUMBERS:
                values[name][i] = getattr(entry, name)
            shapes[i] = entry.shape
            if crcs := list(entry.chunk_crc32c):
                rows["first_chunk"][i], rows["chunk_count"][i] = self._chunk_count, len(crcs)
                self._add_chunks(np.array(crcs, np.uint32))
        rows["offset"], rows["chunk_size"] = values["offset"], values["chunk_size"]
        rows["size"] = rows["nbytes"] = values["size"]
        rows["crc"], rows["checksummed"] = unmask(values["crc32c"]), True
        kinds = numbered(shapes, self._shapes, len(shapes)) << 32 | values["dtype"] & 0xFFFFFFFF
        rows["kind"] = _renumbered(kinds, self._kinds)
        rows["file"] = _renumbered(values["shard_id"], self._shards)
        self._keys += records.keys
        self._rows.append(rows)

    def _add_chunks(self, crcs: Array) -> None:
        self._chunk_crcs.append(crcs)
        self._chunk_count += len(crcs)

    def _parse(self, number: int, value: bytes) -> BundleEntryProto:
        if cut := self._cut(value):
            self._sliced[number] = cut
            return BundleEntryProto()
        return BundleEntryProto.FromString(value)

    def tensors(self) -> Tensors:
        keys, rows = self._keys, np.concatenate(self._rows)
        self._rows.clear()
        if not all(map(operator.lt, itertools.chain([b""], keys), keys)):
            raise DataLossError("the index has two tensors of one name, or has them out of order")
        slice_count = bisect.bisect_left(keys, _FIRST_NAME)
        slices, names = keys[:slice_count], _decoded(keys[slice_count:])
        files = [data_file(self._prefix, shard, self._header.num_shards) for shard in self._shards]
        columns = Columns(rows, self._parse_kinds(rows), files, np.concatenate(self._chunk_crcs))
        is_used = np.arange(len(rows)) >= slice_count
        sliced: dict[int, Stored] = {}
        for number, (dtype, shape, key_ends, extents) in self._sliced.items():
            with _blaming(keys[number]):
                pieces = self._find_slices(slices, slice_keys.key_start(keys[number]), key_ends)
            is_used[number], is_used[pieces] = False, True
            sliced[number] = Sliced(dtype, shape, extents, Rows(columns, pieces))
        self._note_files(columns, is_used)
        numbers = _with_ties(rows, np.arange(slice_count, len(rows)), is_used)
        is_varying = columns.by_kind((not kind.dtype.itemsize for kind in columns.kinds), bool)
        varying = np.flatnonzero(is_used & is_varying).tolist()
        objects = dict(zip(varying, map(_with_decoder, columns.stored(varying)), strict=True))
        for found in (objects, sliced):
            columns.put(list(found), [self._if_readable(*item) for item in found.items()])
        return Tensors(names, Rows(columns, numbers))

    def _parse_kinds(self, rows: Array) -> list[Kind]:
        shapes, kinds = list(self._shapes), []
        is_big_endian = self._header.endianness == 1
        for number, key in enumerate(self._kinds):
            try:
                shape = _parse_shape(shapes[key >> 32])
            except (DecodeError, Error):
                with _blaming(self._keys[int(np.argmax(rows["kind"] == number))]):
                    raise
            kinds.append(Kind(tf_types.listed(key & 0xFFFFFFFF), shape, big_endian=is_big_endian))
        return kinds

    def _find_slices(self, slices: list[bytes], key_start: bytes, key_ends: list[bytes]) -> Ints:
        wanted = [key_start + end for end in key_ends]
        first = bisect.bisect_left(slices, wanted[0])
        if slices[first : first + len(wanted)] == wanted:
            return np.arange(first, first + len(wanted))
        found = [bisect.bisect_left(slices, key) for key in wanted]
        if any(slices[at : at + 1] != [key] for at, key in zip(found, wanted, strict=True)):
            raise DataLossError("one of its slices is not in the index")
        return np.array(found)

    def _note_files(self, columns: Columns, is_used: Array) -> None:
        shards, files = list(self._shards), columns.rows["file"]
        used = np.flatnonzero(np.bincount(files[is_used])).tolist()
        for number in used:
            if not 0 <= shards[number] < self._header.num_shards:
                with _blaming(self._keys[int(np.argmax(is_used & (files == number)))]):
                    raise DataLossError(
                        f"it is in shard {shards[number]} of {self._header.num_shards}"
                    )
        self.data_files = sorted(columns.files[number] for number in used)

    def _if_readable(self, number: int, stored: Stored) -> Stored:
        if stored.dtype.itemsize or stored.dtype in (dtypes.STRING, dtypes.VARIANT):
            return stored
        [name] = _decoded([self._keys[number]])
        reason = f"fsio has no array for TensorFlow's {stored.dtype}"
        return Unreadable(name, reason, stored.dtype, stored.shape, max(stored.nbytes, 0))


@contextlib.contextmanager
def _blaming(key: bytes) -> Iterator[None]:
    try:
        yield
    except (DecodeError, Error) as error:
        cause = error.message if isinstance(error, Error) else "its entry is malformed"
        raise DataLossError(f"tensor {_decoded([key])[0]!r}: {cause}") from None


def _decoded(keys: list[bytes]) -> list[str]:
    names = b"\0".join(keys).decode("utf-8", "surrogateescape").split("\0")  # Twice as fast.
    return names if len(names) == len(keys) else [k.decode(errors="surrogateescape") for k in keys]


def _renumbered(keys: Ints, numbers: dict[int, int]) -> Ints:
    distinct, inverse = np.unique(keys, return_inverse=True)
    return np.array([numbers[key] for key in distinct.tolist()], np.int64)[inverse]


def _with_ties(rows: Array, numbers: Ints, is_range: Array) -> Ints:
    """Returns the rows of the tensors, with the first in place of each that says the same."""
    places = rows["offset"][numbers] + (rows["file"][numbers].astype(np.int64) << 48)
    in_order = np.sort(places)
    shared = np.isin(places, in_order[1:][in_order[1:] == in_order[:-1]]) & is_range[numbers]
    claims = rows[["file", "offset", "size", "kind", "crc"]][numbers[shared]].tolist()
    firsts: dict[object, int] = {}
    numbers[shared] = list(map(firsts.setdefault, claims, numbers[shared].tolist()))
    return numbers


def _with_decoder(stored: Stored) -> Stored:
    """The checksum of strings is not that of their stored bytes, so the decoder verifies it."""
    assert isinstance(stored, Range) and stored.crc is not None
    decode = strings.decode_strings if stored.dtype is dtypes.STRING else strings.decode_variants
    stored.decode, stored.decoder_verifies = partial(decode, stored.crc), True
    stored.crc, stored.chunk_size, stored.chunk_crcs = None, 0, ()
    return stored


def _parse_cut(value: bytes) -> _Cut | None:
    """Returns None for the entry of a tensor that is in one piece."""
    entry = BundleEntryProto.FromString(value)
    if entry.size or not entry.slices:
        return None
    shape = _parse_shape(entry.shape)
    cuts = [(slice_keys.key_end(listed), slice_keys.box(listed, shape)) for listed in entry.slices]
    ends, extents = zip(*sorted(cuts, key=operator.itemgetter(0)), strict=True)
    return _Cut(tf_types.listed(entry.dtype), shape, list(ends), extents)


def _parse_shape(encoded: bytes) -> Shape:
    shape = tensor_proto.decode_shape(TensorShapeProto.FromString(encoded))
    if shape is None:
        raise DataLossError("its rank is unknown")
    return shape
