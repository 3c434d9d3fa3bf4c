"""Lays tensors out in a bundle's shards, and builds its index."""

from collections.abc import Mapping
from functools import cache
from operator import itemgetter

from fsio.checkpoint.formats.bundle.read import BUNDLE_VERSION
from fsio.checkpoint.formats.common import slice_keys, sstable, strings
from fsio.checkpoint.formats.common.destination import Terms
from fsio.checkpoint.formats.common.sstable_builder import build_table
from fsio.checkpoint.schema import dtypes, tf_types
from fsio.checkpoint.schema.dtypes import Shape
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleEntryProto, BundleHeaderProto
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorShapeProto, VersionDef
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE, Sums, mask
from fsio.checkpoint.transfer.memory import PAGE
from fsio.checkpoint.transfer.sources import Source, bytes_source
from fsio.checkpoint.transfer.write import Layout, write_file
from fsio.errors import InvalidArgumentError
from fsio.progress import Progress

_LEAST_PAGE_ALIGNED = 64 * 1024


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

    def __init__(self, tensors: Mapping[bytes, Source]) -> None:
        self._tensors = tensors
        self._distinct = list(dict.fromkeys(tensors.values()))
        self._layout = Layout()
        self._encoded_crcs: dict[int, int] = {}
        for i, source in enumerate(self._distinct):
            if not source.dtype.itemsize:
                is_string = source.dtype is dtypes.STRING
                encode = strings.encode_strings if is_string else strings.encode_variants
                data, self._encoded_crcs[i] = encode(source.read_all())
                source = bytes_source(data)
            large = source.size >= _LEAST_PAGE_ALIGNED
            self._layout.add(source, PAGE if large else source.dtype.itemsize)

    def write(
        self, file: str, shard: int, terms: Terms, progress: Progress | None
    ) -> list[sstable.Record]:
        """Creates the file, exclusively and durably, and returns its records for the index."""
        sums = write_file(file, self._layout, terms.creating(), progress=progress)
        for i, crc in self._encoded_crcs.items():
            sums[i] = Sums(crc)
        entries = dict(zip(self._distinct, self._entries(shard, sums), strict=True))
        return [(key, entries[source]) for key, source in self._tensors.items()]

    def _entries(self, shard: int, sums: list[Sums]) -> list[bytes]:
        # Messages merge when they are joined, so the fields that tensors share are encoded once.
        @cache
        def common(code: int, shape: Shape, size: int) -> bytes:
            entry = BundleEntryProto(
                dtype=code, shape=encode_shape(shape), shard_id=shard, size=size
            )
            return entry.SerializeToString()

        entries = []
        own = BundleEntryProto()
        placed = zip(self._distinct, self._layout.sources, self._layout.offsets, sums, strict=True)
        for source, payload, offset, (crc, chunk_crcs) in placed:
            own.offset, own.crc32c = offset, mask(crc)
            entry = (
                common(tf_types.CODES[source.dtype], source.shape, payload.size)
                + own.SerializeToString()
            )
            if chunk_crcs:
                chunks = BundleEntryProto(chunk_size=CHUNK_SIZE, chunk_crc32c=chunk_crcs)
                entry += chunks.SerializeToString()
            entries.append(entry)
        return entries


def encode_shape(shape: Shape) -> bytes:
    """Returns an entry's `shape` field."""
    dims = [TensorShapeProto.Dim(size=size) for size in shape]
    return TensorShapeProto(dim=dims).SerializeToString()


def build_index(
    records: list[sstable.Record], count: int, manifest: Manifest, variable_keys: bool = False
) -> bytes:
    """Returns the index of a bundle whose shards are named as `count` of them."""
    header = BundleHeaderProto(
        num_shards=count,
        version=VersionDef(producer=BUNDLE_VERSION),
        manifest=manifest.encode().encode(),
        variable_keys=variable_keys,
    )
    return build_table([(b"", header.SerializeToString()), *sorted(records, key=itemgetter(0))])
