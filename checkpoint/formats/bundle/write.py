"""Lays tensors out in a bundle's shards, and builds its index."""

from collections.abc import Collection, Mapping
from functools import cache
from operator import itemgetter

import numpy as np

from fsio.checkpoint.formats.bundle.read import BUNDLE_VERSION
from fsio.checkpoint.formats.common import slice_keys, sstable, strings, varints
from fsio.checkpoint.formats.common.destination import Terms
from fsio.checkpoint.schema import dtypes, gc_pause, tensor_proto, tf_types
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleEntryProto, BundleHeaderProto
from fsio.checkpoint.schema.protos.tensor_pb2 import VersionDef
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE, mask
from fsio.checkpoint.transfer.memory import PAGE
from fsio.checkpoint.transfer.sources import Source, bytes_source
from fsio.checkpoint.transfer.write import FileSums, Layout, write_file
from fsio.errors import InvalidArgumentError
from fsio.progress import Progress

_LEAST_PAGE_ALIGNED = 64 * 1024
_OFFSET_TAG = BundleEntryProto.OFFSET_FIELD_NUMBER << 3
_CRC_TAG = BundleEntryProto.CRC32C_FIELD_NUMBER << 3 | 5  # The wire type of 32 fixed bits.


def keys_of(names: Mapping[str, object]) -> list[bytes]:
    """Returns the index's keys for tensor names, refusing those that TensorFlow cannot list."""
    try:
        keys = list(map(str.encode, names))
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"the name {error.object!r} is not valid Unicode") from None
    if keys and min(keys)[:1] in (b"", slice_keys.PREFIX):
        raise InvalidArgumentError("a tensor's name cannot be empty or start with a NUL")
    return keys


class DataFile:
    """The tensors of one data file, by key."""

    def __init__(self, keys: Collection[bytes], sources: Collection[Source]) -> None:
        self._keys, self._sources = keys, sources
        self._distinct = list(dict.fromkeys(sources))
        self._encoded_crcs: dict[int, int] = {}
        payloads = [
            source if source.dtype.itemsize else self._encode(row, source)
            for row, source in enumerate(self._distinct)
        ]
        self._layout = Layout()
        self._layout.add_all(
            payloads, [p.dtype.itemsize if p.size < _LEAST_PAGE_ALIGNED else PAGE for p in payloads]
        )

    def _encode(self, row: int, source: Source) -> Source:
        is_string = source.dtype is dtypes.STRING
        encode = strings.encode_strings if is_string else strings.encode_variants
        data, self._encoded_crcs[row] = encode(source.read_all())
        return bytes_source(data)

    def write(
        self, file: str, shard: int, terms: Terms, progress: Progress | None
    ) -> list[sstable.Record]:
        """Creates the file, exclusively and durably, and returns its records for the index."""
        sums = write_file(file, self._layout, terms.creating(), progress=progress)
        for row, crc in self._encoded_crcs.items():
            sums.crcs[row] = crc
            sums.chunk_crcs.pop(row, None)
        entries = self._entries(shard, sums)
        if len(entries) < len(self._sources):
            by_source = dict(zip(self._distinct, entries, strict=True))
            entries = [by_source[source] for source in self._sources]
        with gc_pause.paused():
            return list(zip(self._keys, entries, strict=True))

    def _entries(self, shard: int, sums: FileSums) -> list[bytes]:
        # Messages merge when they are joined, so the fields that tensors share are encoded once.
        @cache
        def common(dtype: DType, shape: Shape, size: int) -> bytes:
            entry = BundleEntryProto(
                dtype=tf_types.CODES[dtype], shape=encode_shape(shape), shard_id=shard, size=size
            )
            return entry.SerializeToString()

        own, ends = _offsets_and_crcs(np.array(self._layout.offsets, np.int64), sums.crcs)
        rows = zip(self._distinct, self._layout.sources, ends[:-1], ends[1:], strict=True)
        entries = [
            common(source.dtype, source.shape, payload.size) + own[start:stop]
            for source, payload, start, stop in rows
        ]
        for row, crcs in sums.chunk_crcs.items():
            chunks = BundleEntryProto(chunk_size=CHUNK_SIZE, chunk_crc32c=crcs)
            entries[row] += chunks.SerializeToString()
        return entries


def _offsets_and_crcs(offsets: Array, crcs: Array) -> tuple[bytes, memoryview]:
    """Encodes those two fields of every entry. Returns them joined, and the bounds of each."""
    digits, is_digit = varints.encode_rows(offsets)
    fields = np.empty((len(offsets), digits.shape[1] + 6), np.uint8)
    fields[:, 0], fields[:, 1:-5], fields[:, -5] = _OFFSET_TAG, digits, _CRC_TAG
    fields[:, -4:] = mask(crcs).astype("<u4").view(np.uint8).reshape(-1, 4)
    used = np.ones(fields.shape, bool)
    used[:, 1:-5] = is_digit
    return fields[used].tobytes(), np.append(0, np.cumsum(6 + sum(is_digit.T))).data


def encode_shape(shape: Shape) -> bytes:
    """Returns an entry's `shape` field."""
    return tensor_proto.encode_shape(shape).SerializeToString()


def build_index(
    records: list[sstable.Record], count: int, manifest: Manifest, variable_keys: bool = False
) -> bytes:
    """Returns the index of a bundle whose shards are named as `count` of them."""
    header = BundleHeaderProto(
        num_shards=count,
        version=VersionDef(producer=BUNDLE_VERSION),
        manifest=manifest.encode().encode(),
        variable_keys=variable_keys,
    ).SerializeToString()
    return sstable.build_table([(b"", header), *sorted(records, key=itemgetter(0))])
