"""Turns a bundle's index into a table."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cache, partial

from google.protobuf.message import DecodeError

from fsio.checkpoint.formats.bundle.names import INDEX, OBJECT_GRAPH, VARIABLE, data_file
from fsio.checkpoint.formats.common import slice_keys, sstable, strings
from fsio.checkpoint.formats.common.sstable import Record
from fsio.checkpoint.schema import dtypes, gc_pause, tf_types
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import DType, Shape
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleEntryProto, BundleHeaderProto
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorShapeProto
from fsio.checkpoint.schema.table import Range, Sliced, Stored, Table, Unreadable
from fsio.checkpoint.transfer.checksums import unmask
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, Error, UnimplementedError

BUNDLE_VERSION = 1

_FIRST_NAME = b"\x01"
_REPEATED = "the index has two tensors of one name"


def read_table(prefix: str, files: FileSet, policy: Policy) -> Table:
    """Reads the index at `prefix`."""
    index = prefix + INDEX
    try:
        return parse_index(prefix, files.read_index(index, policy), policy)
    except Error as error:
        error.uri = error.uri or index
        raise


def parse_header(content: bytes) -> BundleHeaderProto:
    """Returns the header of an index, reading no further than its first block."""
    return _header(next(itertools.chain.from_iterable(sstable.parse(content)), None))


@gc_pause.paused()
def parse_index(prefix: str, content: bytes, policy: Policy) -> Table:
    """Returns what the index `content` says of the bundle at `prefix`."""
    records = itertools.chain.from_iterable(_within_budget(sstable.parse(content, policy), policy))
    header = _header(next(records, None))
    version = header.version
    if version.min_consumer > BUNDLE_VERSION or BUNDLE_VERSION in version.bad_consumers:
        raise UnimplementedError("written in a newer version of TensorFlow's bundle format")
    manifest = Manifest.decode(header.manifest, policy) if header.manifest else Manifest()

    parser = _EntryParser(prefix, header)
    tensors = parser.tensors(records)
    format = "tf-object" if OBJECT_GRAPH in tensors else None
    if header.variable_keys:
        tensors = {k.removesuffix(VARIABLE): t for k, t in tensors.items() if k != OBJECT_GRAPH}
    files = [prefix + INDEX, *sorted(parser.shards.values())]
    return Table(tensors, files, manifest, format=format)


def _within_budget(blocks: Iterable[list[Record]], policy: Policy) -> Iterator[list[Record]]:
    count = size = 0
    for block in blocks:
        count += len(block)
        size += sum(map(len, itertools.chain.from_iterable(block)))
        if size > policy.max_header_bytes:
            raise policy.exceeded("max_header_bytes", "the unpacked index")
        policy.check_metadata(size, "the index")
        if count > policy.max_tensors + 1:
            raise policy.exceeded("max_tensors", "the number of tensors and slices")
        yield block


def _header(first: Record | None) -> BundleHeaderProto:
    if first is None or first[0]:
        raise DataLossError("the index has no header")
    try:
        header = BundleHeaderProto.FromString(first[1])
    except DecodeError:
        raise DataLossError("the index's header is malformed") from None
    if header.endianness not in (0, 1):
        raise DataLossError("the index's header names an unknown byte order")
    return header


class _EntryParser:
    def __init__(self, prefix: str, header: BundleHeaderProto) -> None:
        self.shards: dict[int, str] = {}
        self._prefix = prefix
        self._count = header.num_shards
        self._big_endian = header.endianness == 1
        self._slices: dict[bytes, bytes] = {}
        self._entry = BundleEntryProto()
        self._shape = cache(_parse_shape)
        self._cuts = cache(_parse_cuts)  # Tensors of one shape are usually cut alike.

    def tensors(self, records: Iterable[Record]) -> dict[str, Stored]:
        tensors: dict[str, Stored] = {}
        tied: dict[bytes, Stored] = {}
        for key, value in records:
            if key < _FIRST_NAME:  # Slices come first. Their tensors' entries lead to them.
                if not key or self._slices.setdefault(key, value) is not value:
                    raise DataLossError(_REPEATED)
                continue
            name = key.decode("utf-8", "surrogateescape")
            if name in tensors:
                raise DataLossError(_REPEATED)
            try:
                stored: Stored | None = tied.get(value) or self._range(value)
                if stored is None:
                    stored = self._sliced(key, value)
                else:
                    tied[value] = stored
                tensors[name] = stored if stored.dtype.itemsize else _if_readable(name, stored)
            except DecodeError:
                raise DataLossError(f"the entry of {name!r} is malformed") from None
            except Error as error:
                raise type(error)(f"tensor {name!r}: {error.message}") from None
        return tensors

    def _range(self, value: bytes) -> Range | None:
        """Returns None for the entry of a sliced tensor."""
        entry = self._entry
        entry.ParseFromString(value)
        size = entry.size
        if not size and entry.slices:
            return None
        dtype = tf_types.BY_CODE.get(entry.dtype) or tf_types.listed(entry.dtype)
        file = self.shards.get(entry.shard_id) or self._shard(entry.shard_id)
        shape, crc = self._shape(entry.shape), unmask(entry.crc32c)
        stored = Range(dtype, shape, file, entry.offset, size, crc, self._big_endian)
        if not dtype.itemsize:
            decode = strings.decode_strings if dtype is dtypes.STRING else strings.decode_variants
            stored.decode, stored.crc = partial(decode, crc), None
            stored.decoder_verifies = True
        elif entry.chunk_size:
            stored.chunk_size, stored.chunk_crcs = entry.chunk_size, list(entry.chunk_crc32c)
        return stored

    def _sliced(self, name: bytes, value: bytes) -> Sliced:
        dtype, shape, cuts = self._cuts(value)
        sliced, start = Sliced(dtype, shape, []), slice_keys.key_start(name)
        for end, box in cuts:
            entry = self._slices.get(start + end)
            piece = None if entry is None else self._range(entry)
            if piece is None:
                raise DataLossError("one of its slices is not in the index")
            sliced.pieces.append((box, piece))
        return sliced

    def _shard(self, shard: int) -> str:
        if not 0 <= shard < self._count:
            raise DataLossError(f"it is in shard {shard} of {self._count}")
        return self.shards.setdefault(shard, data_file(self._prefix, shard, self._count))


def _if_readable(name: str, stored: Stored) -> Stored:
    if stored.dtype in (dtypes.STRING, dtypes.VARIANT):
        return stored
    reason = f"fsio has no array for TensorFlow's {stored.dtype}"
    return Unreadable(name, reason, stored.dtype, stored.shape, max(stored.nbytes, 0))


def _parse_cuts(value: bytes) -> tuple[DType, Shape, list[tuple[bytes, Box]]]:
    """Returns a sliced tensor's type and shape, and for each slice its key's end and its box."""
    entry = BundleEntryProto.FromString(value)
    shape = _parse_shape(entry.shape)
    cuts = [(slice_keys.key_end(listed), slice_keys.box(listed, shape)) for listed in entry.slices]
    return tf_types.listed(entry.dtype), shape, cuts


def _parse_shape(encoded: bytes) -> Shape:
    shape = TensorShapeProto.FromString(encoded)
    if shape.unknown_rank:
        raise DataLossError("its rank is unknown")
    return tuple(dim.size for dim in shape.dim)
