"""TensorFlow's V1 checkpoint: table files whose records are `TensorProto`s.

The first record of each file lists its tensors and their slices. Every other is one slice.
"""

import bisect
import functools
import math
import threading
from collections.abc import Iterator

from google.protobuf.message import DecodeError

from fsio import parallel, store
from fsio.checkpoint.formats.common import slice_keys, sstable, varints
from fsio.checkpoint.formats.v1 import large, records
from fsio.checkpoint.formats.v1.large import LargeBlock
from fsio.checkpoint.schema import boxes, dtypes, tensor_proto, tf_types
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.budget import TextBudget
from fsio.checkpoint.schema.damage import missing_shard
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.protos.v1_pb2 import SavedSliceMeta, SavedTensorSlices
from fsio.checkpoint.schema.table import Encoded, Sliced, Stored, Table, Unreadable
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, UnimplementedError, naming
from fsio.plugin import MIB

_VERSION = 1
_LARGEST_READ_ON_OPENING = MIB
_RECORD_HEADER_BYTES = 30
_PARSED_BYTE = 64  # About the memory that a byte of the list becomes.


def read_table(names: list[str], files: FileSet, policy: Policy) -> Table:
    """Reads the lists of tensors in those files."""
    text = TextBudget(policy)
    shards = [_File(name, files, policy, text) for name in names]
    parallel.for_each(_File.open, shards, store.tuning(names[0]).concurrency)

    tensors: dict[str, Sliced] = {}
    for shard in shards:
        for name, part in shard.tensors():
            whole = tensors.setdefault(name, Sliced(part.dtype, part.shape, [], []))
            if (whole.dtype, whole.shape) != (part.dtype, part.shape):
                raise DataLossError(f"tensor {name!r} is listed with two types or shapes")
            whole.extents = [*whole.extents, *part.extents]
            whole.pieces = [*whole.pieces, *part.pieces]

    def verify_lists() -> None:
        for shard in shards:
            shard.verify_list()

    simplified = {name: _simplified(name, sliced) for name, sliced in sorted(tensors.items())}
    return Table(simplified, names, verify=verify_lists)


def _simplified(name: str, sliced: Sliced) -> Stored:
    if not sliced.dtype.itemsize and sliced.dtype is not dtypes.STRING:
        reason = f"fsio has no array for TensorFlow's {sliced.dtype}"
        return Unreadable(name, reason, sliced.dtype, sliced.shape)
    is_whole = sliced.extents == [boxes.whole(sliced.shape)]
    return sliced.pieces[0] if is_whole else sliced


class _File:
    def __init__(self, uri: str, files: FileSet, policy: Policy, text: TextBudget) -> None:
        self._text = text
        self._uri = uri
        self._files = files
        self._policy = policy
        self._read = functools.partial(files.read, uri)
        self._keys: list[bytes] = []
        self._handles: list[sstable.Handle] = []
        self._listing = b""
        self._is_verified = False
        self._large: dict[int, LargeBlock] = {}
        self._recent: dict[sstable.Handle, _Block] = {}
        self._lock = threading.Lock()

    def open(self) -> None:
        if not self._files.is_file(self._uri):
            raise missing_shard(self._uri)
        with naming(self._uri):
            for key, handle in sstable.data_blocks(self._read, self._files.size(self._uri)):
                self._keys.append(key)
                self._handles.append(handle)
            self._listing = self._read_list()
            self._check_list(len(self._listing))

    def _check_list(self, size: int) -> None:
        if size > self._policy.max_header_bytes:
            raise self._policy.exceeded("max_header_bytes", "the list of tensors")
        self._policy.check_metadata(_PARSED_BYTE * size, "the list of tensors")

    def _read_list(self) -> bytes:
        """The list shares its block with a tensor of any size, which opening must not fetch."""
        if self._handles and self._handles[0].size > _LARGEST_READ_ON_OPENING:
            offset, size = self._handles[0]
            start = self._read(offset, _RECORD_HEADER_BYTES)
            if start[:2] == b"\0\0" and self._read(offset + size, 1) == b"\0":  # No key, no Snappy.
                length, position = varints.decode(start, 2)
                self._check_list(length)
                return self._read(offset + position, length)
        self._is_verified = True
        return bytes(self._record(b""))

    def verify_list(self) -> None:
        if self._is_verified:
            return
        with naming(self._uri):
            block = self._large_block(b"")
            if ((block and block.record(b"")) or self._record(b"")) != self._listing:
                raise DataLossError("its list of tensors is malformed")

    def tensors(self) -> Iterator[tuple[str, Sliced]]:
        try:
            record = SavedTensorSlices.FromString(self._listing)
        except DecodeError:
            record = SavedTensorSlices()
        if not record.HasField("meta"):
            message = "this is not a V1 checkpoint; if it is a bundle's index, name it *.index"
            raise DataLossError(message, self._uri)
        if record.meta.versions.min_consumer > _VERSION:
            raise UnimplementedError("written in a newer version of the V1 format", self._uri)
        for listed in record.meta.tensor:
            yield listed.name.decode(errors="surrogateescape"), self._tensor(listed)

    def _tensor(self, listed: SavedSliceMeta) -> Sliced:
        dtype, shape = tf_types.listed(listed.type), tensor_proto.decode_shape(listed.shape)
        if shape is None or min(shape, default=0) < 0:
            raise DataLossError(f"the shape of {listed.name!r} is unknown", self._uri)
        if len(shape) > self._policy.max_rank:
            raise self._policy.exceeded("max_rank", f"a rank of {len(shape)}", self._uri)
        extents, pieces = [], []
        for extent in listed.slice:
            box = slice_keys.box(extent, shape)
            own = boxes.shape_of(box)
            key = slice_keys.key(listed.name, extent)
            decode = functools.partial(self._decode, key, dtype, own)
            nbytes = math.prod(own) * dtype.numpy.itemsize
            piece = Encoded(dtype, own, nbytes, decode, checksummed=True)
            if dtype.itemsize and all(own) and (block := self._large_block(key)):
                piece.scan = functools.partial(self._scan, block, key, dtype, own)
            extents.append(box)
            pieces.append(piece)
        return Sliced(dtype, shape, extents, pieces)

    def _decode(self, key: bytes, dtype: DType, shape: Shape, box: Box) -> Array:
        try:
            record = self._record(key)
            if not dtype.itemsize:
                self._text.charge(key, len(record))
            return boxes.view(records.values(record, dtype, shape), box)
        except (DecodeError, DataLossError) as error:
            name = key[1:].partition(b"\0\x01")[0].decode(errors="replace")
            cause = error.message if isinstance(error, DataLossError) else "its record is malformed"
            raise DataLossError(f"tensor {name!r}: {cause}", self._uri) from None

    def _scan(self, block: LargeBlock, key: bytes, dtype: DType, shape: Shape) -> Iterator[Array]:
        try:
            if stretches := block.values(key, dtype, math.prod(shape)):
                yield from stretches
            else:
                yield records.values(block.record(key) or self._record(key), dtype, shape)
        except DecodeError:
            raise DataLossError("its record is malformed", self._uri) from None

    def _large_block(self, key: bytes) -> LargeBlock | None:
        number = bisect.bisect_left(self._keys, key)
        if number == len(self._keys) or self._handles[number].size < large.LEAST_SIZE:
            return None
        listed = 0 if number else len(self._listing)
        block = LargeBlock(self._files, self._uri, self._handles[number], listed)
        return self._large.setdefault(number, block)

    def _record(self, key: bytes) -> memoryview:
        number = bisect.bisect_left(self._keys, key)
        value = self._block(self._handles[number]).take(key) if number < len(self._keys) else None
        if value is None:
            raise DataLossError("a record is missing from the table", self._uri)
        return value

    def _block(self, handle: sstable.Handle) -> "_Block":
        """Neighbouring tensors share a block, and are asked for at about the same time."""
        with self._lock:
            block = self._recent.get(handle) or _Block(self._files, self._uri, handle)
            self._recent = dict([*self._recent.items(), (handle, block)][-2:])
        return block


class _Block:
    """Read by whichever thread comes first. A record is handed out once, so it can be an array."""

    def __init__(self, files: FileSet, uri: str, handle: sstable.Handle) -> None:
        self._readinto = functools.partial(files.readinto, uri, handle.offset)
        self._size = handle.size
        self._records: dict[bytes, memoryview] = {}
        self._keys: set[bytes] | None = None
        self._lock = threading.Lock()

    def take(self, key: bytes) -> memoryview | None:
        with self._lock:
            if self._keys is None or (key in self._keys and key not in self._records):
                self._records = self._read()
                self._keys = set(self._records)
            return self._records.pop(key, None)

    def _read(self) -> dict[bytes, memoryview]:
        padding = -self._size % 8  # A large tensor ends its block, so this aligns its values.
        stored = memory.allocate(padding + self._size + sstable.TRAILER_SIZE).data[padding:]
        self._readinto(stored)
        listed = sstable.view_block(stored)
        if len(by_key := dict(listed)) < len(listed):
            raise DataLossError("the table has two records of one name")
        return by_key
