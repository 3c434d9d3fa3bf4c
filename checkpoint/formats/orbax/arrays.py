"""The Zarr arrays of one tree, whose keys are files or else those of an OCDBT database."""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Collection, Iterator

import numpy as np

from fsio import uris
from fsio.checkpoint.formats.orbax import layouts, ocdbt
from fsio.checkpoint.formats.orbax.folders import ARRAY_FILES, MANIFEST, Folder, Value
from fsio.checkpoint.formats.orbax.layouts import Layout
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.checksums import CRC32C
from fsio.checkpoint.schema.columns import numbering
from fsio.checkpoint.schema.dtypes import BY_NAME, Array, Shape
from fsio.checkpoint.schema.grid import CHUNK, HELD, Grid
from fsio.checkpoint.schema.table import Encoded, Range, Stored, Unreadable
from fsio.checkpoint.transfer import grids
from fsio.checkpoint.transfer.ranges import damaged
from fsio.errors import DataLossError
from fsio.plugin import MIB, Bytes

_ABSENT = 2**64 - 1
_PLACE = re.compile(r"(?:0|[1-9][0-9]{0,17})(?:[./](?:0|[1-9][0-9]{0,17}))*")


class Arrays:
    def __init__(self, folder: Folder, is_dense: bool) -> None:
        """`is_dense` says that every chunk was written, even one of zeros."""
        self._folder = folder
        self._is_dense = is_dense
        if MANIFEST in folder.sizes:
            self._values = ocdbt.read(folder)
        else:
            sizes = folder.sizes.items()
            self._values = {path: Value(uris.join(folder.uri, path), 0, n) for path, n in sizes}

    @functools.cached_property
    def _keys(self) -> list[str]:
        return sorted(self._values)

    def read(self, names: Collection[str]) -> dict[str, Stored]:
        """Returns those of the named arrays that exist."""
        keys = ((name, _key(name, file)) for file in ARRAY_FILES for name in names)
        places = {name: self._values[key] for name, key in keys if key in self._values}
        parse, found = functools.cache(layouts.parse), {}
        for name, content in zip(places, self._folder.fetch(places.values()), strict=True):
            try:
                found[name] = self._array(name, parse(content))
            except DataLossError as error:
                message = f"array {name!r}: {error.message}"
                raise DataLossError(message, error.uri or places[name].file) from None
        return found

    def lost(self, name: str) -> Stored:
        """Returns a tensor that fails validation by itself, as its file is missing."""
        return Range(BY_NAME["uint8"], (), self._folder.file(_key(name, ARRAY_FILES[0])), 0, 1)

    def _array(self, name: str, layout: Layout) -> Stored:
        dtype, shape = layout.dtype, layout.shape
        if layout.obstacle:
            return Unreadable(name, layout.obstacle, dtype, shape)
        nbytes = math.prod(shape) * dtype.itemsize
        may_lack = layout.is_sparse and not self._is_dense
        if not shape or (shape == layout.shard_shape == layout.chunk_shape and nbytes <= MIB):
            if value := self._values.get(key := _key(name, layout.key((0,) * len(shape)))):
                self._folder.used[value.file] = None
                return _small(layout, value, nbytes)
            if not may_lack:
                return Range(dtype, shape, self._folder.file(key), 0, nbytes)
            if not shape:
                return Encoded(dtype, (), nbytes, lambda _: np.zeros((), dtype.numpy))
        grid = Grid(dtype, shape, layout.chunk_shape, [], np.zeros(0, CHUNK), codecs=layout.codecs)
        grid.fill = bytes(dtype.itemsize) if may_lack else None
        chunks = dict(self._shards(name, layout))
        self._folder.used.update((value.file, None) for value in chunks.values())
        if layout.shard_shape != layout.chunk_shape:
            chunks = dict(self._chunks(layout, chunks))
        self._place(grid, chunks)
        return grid

    def _shards(self, name: str, layout: Layout) -> Iterator[tuple[Shape, Value]]:
        """Goes by the keys that exist, as the shape may claim any number."""
        start, keys = _key(name, layout.key((0,))[:-1]), self._keys
        first, stop = (bisect.bisect_left(keys, start + bound) for bound in "0:")
        for key in keys[first:stop]:
            if _PLACE.fullmatch(key, len(start)):
                numbers = key[len(start) :].split(layout.separator)
                if len(numbers) == len(layout.shape) and all(map(str.isdigit, numbers)):
                    yield tuple(map(int, numbers)), self._values[key]

    def _chunks(self, layout: Layout, shards: dict[Shape, Value]) -> Iterator[tuple[Shape, Value]]:
        """Each shard ends with an offset and a size for each of its chunks, and their CRC32C."""
        counts = [a // b for a, b in zip(layout.shard_shape, layout.chunk_shape, strict=True)]
        length = 16 * math.prod(counts) + 4
        self._folder.charge(len(shards) * math.prod(counts), "chunks")
        ends = [_part(shard, shard.size - length, length) for shard in shards.values()]
        for (place, shard), index in zip(shards.items(), self._folder.fetch(ends), strict=True):
            if CRC32C.update(index[:-4], 0) != int.from_bytes(index[-4:], "little"):
                raise DataLossError("a shard's index does not match its checksum", shard.file)
            spans = (range(at * n, (at + 1) * n) for at, n in zip(place, counts, strict=True))
            entries = np.frombuffer(index[:-4], "<u8").reshape(-1, 2).tolist()
            left = shard.size
            for own, (offset, size) in zip(itertools.product(*spans), entries, strict=True):
                if not offset == size == _ABSENT:
                    if (left := left - size) < 0:
                        raise DataLossError("a shard's chunks overlap", shard.file)
                    yield own, _part(shard, offset, size)

    def _place(self, grid: Grid, chunks: dict[Shape, Value]) -> None:
        counts, files, held, rows = grid.counts, numbering(), bytearray(), []
        for place, value in sorted(chunks.items()):
            number = 0
            for at, count in zip(place, counts, strict=True):
                if at >= count:  # A shard at the edge reaches beyond the array.
                    break
                number = number * count + at
            else:
                if value.held is None:
                    rows.append((number, files[value.file], value.offset, value.size, 0))
                else:
                    rows.append((number, HELD, len(held), value.size, 0))
                    held += value.held
        grid.files = [*files, self._folder.file(MANIFEST)] if held or not files else list(files)
        grid.chunks, grid.held = np.array(rows, CHUNK), bytes(held)


def _key(name: str, file: str) -> str:
    return f"{name}/{file}" if name else file


def _part(value: Value, offset: int, size: int) -> Value:
    if offset < 0 or offset + size > value.size:
        raise DataLossError("a shard is cut short; copy it again", value.file)
    held = None if value.held is None else value.held[offset : offset + size]
    return Value(value.file, value.offset + offset, size, held)


def _small(layout: Layout, value: Value, nbytes: int) -> Stored:
    """An array that is one small chunk needs none of a grid's geometry."""
    dtype, shape, (file, offset, size, held) = layout.dtype, layout.shape, value
    verifies = any(codec.verifies for codec in layout.codecs)
    overheads = [codec.overhead for codec in layout.codecs]
    if None not in overheads and size != nbytes + sum(filter(None, overheads)):
        raise DataLossError(f"a chunk of {size:,} bytes does not match its shape", file)

    def decode(_: object, data: Bytes) -> Array:
        out = np.empty(nbytes, np.uint8)
        grids.decode(layout.codecs, memoryview(data), nbytes, out.data)
        return np.ndarray(shape, dtype.numpy, out)

    def decode_held(box: boxes.Box) -> Array:
        try:
            return boxes.view(decode(None, held or b""), box)
        except DataLossError as error:
            raise damaged(stored, error.message, file) from None

    if held is not None:
        stored = Encoded(dtype, shape, nbytes, decode_held, verifies)
        return stored
    if not layout.codecs:
        return Range(dtype, shape, file, offset, size)
    return Range(
        dtype,
        shape,
        file,
        offset,
        size,
        decode=decode,
        decoder_verifies=verifies,
        unpacked_size=nbytes,
    )
