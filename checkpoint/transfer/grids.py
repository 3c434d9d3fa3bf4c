"""Reads the chunks that slices of grids touch, with neighbours in one request."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from fsio import parallel, store
from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.columns import numbered, numbering
from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.checkpoint.schema.grid import HELD, Codec, Grid
from fsio.checkpoint.schema.strides import Strides
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer import memory, requests, views
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.ranges import checked, damaged
from fsio.errors import DataLossError
from fsio.plugin import MIB, Bytes

_MOST_STACKED = 256 * 1024  # Bytes of small chunks that are put in place together.
_MOST_STACKED_AXES = 16
_LARGEST_HELD = 16 * MIB


def has_huge_chunks(grid: Grid) -> bool:
    """Whether its chunks are too large to hold, and can be decoded as streams."""
    return grid.streams and grid.chunk_nbytes > _LARGEST_HELD


class GridSelection:
    """The stored `chunks` that hold elements of `box`. `out` has the missing ones already."""

    def __init__(self, grid: Grid, box: Box, out: Array) -> None:
        self.grid = grid
        self._box = box
        self._out = out
        self.is_streamed = has_huge_chunks(grid) and grid.chunk_nbytes > out.nbytes
        self._choose()
        if len(self.chunks) < self._count_touched():
            out[...] = np.frombuffer(grid.fill or b"", grid.dtype.numpy)[0]

    def _choose(self) -> None:
        grid = self.grid
        axes = list(zip(self._box, grid.chunk_shape, strict=True))
        reached = tuple(range(span[0] // n, span[-1] // n + 1) for span, n in axes)
        find = partial(bisect.bisect_left, grid.chunks["number"])  # numpy's would copy the column.
        first, stop = map(find, boxes.bounds(reached, grid.counts))
        self.chunks = grid.chunks[first:stop]
        self._corners = grid.corners(self.chunks["number"])
        if self._out.shape != grid.shape:
            is_touched = np.ones(len(self.chunks), bool)
            for corner, (span, size) in zip(self._corners.T, axes, strict=True):
                taken = np.maximum(span.start, corner + (span.start - corner) % _step(span))
                is_touched &= (taken < corner + size) & (taken <= span[-1])
            self.chunks, self._corners = self.chunks[is_touched], self._corners[is_touched]

    def _count_touched(self) -> int:
        axes = zip(self._box, self.grid.chunk_shape, strict=True)
        return math.prod(min(len(span), span[-1] // n - span[0] // n + 1) for span, n in axes)

    def ranges(self) -> Iterator[tuple[Range, Array, Box]]:
        """Yields each chunk of a raw grid, with its part of `out` and that part of itself."""
        grid, shapes = self.grid, self.grid.shapes(self._corners).tolist()
        places = zip(self.chunks.tolist(), self._corners.tolist(), shapes, strict=True)
        for (_, file, offset, size, _), corner, shape in places:
            chunk = Range(grid.dtype, tuple(shape), grid.files[file], offset, size)
            if common := self._overlap(corner, shape):
                yield chunk, *common

    def _overlap(self, corner: list[int], shape: Sequence[int]) -> tuple[Array, Box] | None:
        extent = tuple([range(at, at + size) for at, size in zip(corner, shape, strict=True)])
        common = boxes.overlap(self._box, extent)
        return common and (boxes.view(self._out, common[0]), common[1])

    def stream(self, files: FileSet, member: int) -> None:
        """Decodes one of `chunks` into `out`, a slab at a time."""
        corner = self._corners[member]
        shape = tuple(self.grid.shapes(corner).tolist())
        most = MIB // self.grid.dtype.itemsize
        for part, slab in _chunk_slabs(files, self.grid, self.chunks[member].item(), shape, most):
            parallel.check_cancelled()
            self._put((corner + [span.start for span in part]).tolist(), slab)

    def deliver(self, members: Array, data: memoryview, base: int) -> None:
        """Decodes those of `chunks` into `out`, given their file's bytes from `base`."""
        grid = self.grid
        if len(members) > 2 and len(grid.shape) <= _MOST_STACKED_AXES:
            members = self._deliver_whole(members, data, base)
        if not len(members):
            return
        corners = self._corners[members]
        chunks, shapes = self.chunks[members].tolist(), grid.shapes(corners).tolist()
        for chunk, corner, shape in zip(chunks, corners.tolist(), shapes, strict=True):
            place = self._place_of(corner, shape)
            packed = _decoded(grid, chunk, data, base, math.prod(shape), place)
            if place is None:
                self._put(corner, _elements(grid, packed, shape))

    def _place_of(self, corner: list[int], shape: list[int]) -> memoryview | None:
        """Returns the memory of `out` that a chunk can be decoded straight into, if any."""
        grid = self.grid
        if grid.codecs and grid.codecs[0].decode_into and not grid.blocks:
            common = self._overlap(corner, shape)
            if common and common[0].size == math.prod(shape) and common[0].flags.c_contiguous:
                return memory.flat_bytes(common[0]) if common[0].dtype == grid.dtype.numpy else None
        return None

    def _put(self, corner: list[int], chunk: Array) -> None:
        if common := self._overlap(corner, chunk.shape):
            common[0][...] = boxes.view(chunk, common[1])

    def _deliver_whole(self, members: Array, data: memoryview, base: int) -> Array:
        """Puts in place, many at a time, the chunks that are wanted whole. Returns the others."""
        grid, (origin, cells) = self.grid, self._cells
        places = (self._corners[members] - origin) // grid.chunk_shape
        is_whole = ((places >= 0) & (places < cells.shape[: len(origin)])).all(axis=1)
        chunks, places = self.chunks[members[is_whole]], places[is_whole]
        count = math.prod(grid.chunk_shape)
        size = int(grid.packed_size(count))
        if grid.is_raw:  # Those that follow one another are a stack already.
            firsts = np.flatnonzero(np.diff(chunks["offset"], prepend=-size - 1) != size).tolist()
        else:
            firsts = list(range(0, len(chunks), max(_MOST_STACKED // size, 1)))
        for first, stop in itertools.pairwise([*firsts, len(chunks)]):
            some = chunks[first:stop]
            if grid.is_raw:
                packed = data[some["offset"][0] - base :][: len(some) * size]
            else:
                parts = [_decoded(grid, chunk, data, base, count) for chunk in some.tolist()]
                packed = memoryview(b"".join(parts)) if len(parts) > 1 else parts[0]
            stack = _elements(grid, packed, (len(some), *grid.chunk_shape))
            cells[tuple(places[first:stop].T)] = stack
        others: Array = members[~is_whole]
        return others

    @cached_property
    def _cells(self) -> tuple[list[int], Array]:
        """The corner of the first chunk that `out` has all of, and all such by their place."""
        origin, inner, shape = [], [], list[int]()
        for span, size in zip(self._box, self.grid.chunk_shape, strict=True):
            skipped = -span.start % size
            count = max(len(span) - skipped, 0) // size if _step(span) == 1 else 0
            origin.append(span.start + skipped)
            inner.append(range(skipped, skipped + count * size))
            shape += count, size
        cells = boxes.view(self._out, tuple(inner)).reshape(shape)  # Splitting axes never copies.
        return origin, cells.transpose(*range(0, cells.ndim, 2), *range(1, cells.ndim, 2))


def _step(span: range) -> int:
    return span.step if len(span) > 1 else 1


class StridedSelection(GridSelection):
    """Those that hold elements of a view, whose storage is a grid with one axis."""

    def __init__(self, grid: Grid, strides: Strides, out: Array) -> None:
        self._strides = strides
        self._touched = list(strides.units(grid.chunk_shape[0]))
        super().__init__(grid, (range(0),), out)

    def _choose(self) -> None:
        self.chunks = self.grid.chunks[np.isin(self.grid.chunks["number"], self._touched)]
        self._corners = self.grid.corners(self.chunks["number"])

    def _count_touched(self) -> int:
        return len(self._touched)

    def _put(self, corner: list[int], chunk: Array) -> None:
        views.scatter(chunk, corner[0], self._strides, self._out)

    def _deliver_whole(self, members: Array, data: memoryview, base: int) -> Array:
        return members

    def _place_of(self, corner: list[int], shape: list[int]) -> None:
        return None


def _decoded(
    grid: Grid,
    chunk: tuple[int, ...],
    data: memoryview,
    base: int,
    count: int,
    out: memoryview | None = None,
) -> memoryview:
    _, file, offset, size, crc = chunk
    data = data[offset - base : offset - base + size]
    if grid.checksum and grid.checksum.update(data, grid.checksum.initial) != crc:
        raise damaged(grid, file=grid.files[file])
    try:
        return decode(grid.codecs, data, int(grid.packed_size(count)), out)
    except DataLossError as error:
        raise damaged(grid, error.message, grid.files[file]) from None


def decode(
    codecs: Sequence[Codec], data: memoryview, size: int, out: memoryview | None = None
) -> memoryview:
    """Returns the `size` bytes of a chunk, in `out` if that is given."""
    for codec, decoded_size in _stages(codecs, len(data), size):
        if out is not None and codec is codecs[0] and codec.decode_into:
            codec.decode_into(data, out)
            return out
        data = codec.decode(data, decoded_size)
    if out is not None:
        out[:] = data
    return data


def _stages(codecs: Sequence[Codec], stored_size: int, size: int) -> list[tuple[Codec, int]]:
    """Returns the codecs in the order of decoding, each with the size that it must give.

    That is known from the elements up to the compression, and from the file down to it.
    """
    stages = []
    for number, codec in enumerate(codecs):
        stages.append((codec, size))
        if codec.overhead is None:
            outer = sum([later.overhead or 0 for later in codecs[number + 1 :]])
            size = max(stored_size - outer, 0)
        else:
            size += codec.overhead
    return stages[::-1]


def slabs(files: FileSet, grid: Grid, most: int) -> Iterator[tuple[Box, Array]]:
    """Yields the tensor in boxes of at most that many elements, decoding each chunk as a stream."""
    stored = {chunk[0]: chunk for chunk in grid.chunks.tolist()}
    for number, extent in enumerate(boxes.tiles(grid.shape, grid.chunk_shape)):
        inside = boxes.shape_of(extent)
        shape = inside if grid.cuts_edges or number not in stored else grid.chunk_shape
        for part, slab in _chunk_slabs(files, grid, stored.get(number), shape, most):
            if common := boxes.overlap(boxes.whole(inside), part):
                yield boxes.within(extent, common[0]), boxes.view(slab, common[1])


def _chunk_slabs(
    files: FileSet, grid: Grid, chunk: tuple[int, ...] | None, shape: Shape, most: int
) -> Iterator[tuple[Box, Array]]:
    parts = list(boxes.tiles(shape, boxes.block_within(shape, most)))
    counts = [math.prod(boxes.shape_of(part)) for part in parts]
    if chunk:
        flats = _streamed(files, grid, chunk, counts)
    else:
        flats = (np.frombuffer((grid.fill or b"") * n, grid.dtype.numpy) for n in counts)
    for flat, part in zip(flats, parts, strict=True):
        yield part, flat.reshape(boxes.shape_of(part))


def _streamed(
    files: FileSet, grid: Grid, chunk: tuple[int, ...], counts: list[int]
) -> Iterator[Array]:
    _, file, offset, size, crc = chunk
    uri = grid.files[file]
    pieces: Iterator[Bytes] = files.stream(uri, offset, offset + size, store.tuning(uri).read_size)
    if file == HELD:
        pieces = iter([grid.held[offset : offset + size]])
    if grid.checksum:
        pieces = checked(pieces, grid.checksum, crc)
    for codec, decoded_size in _stages(grid.codecs, size, int(grid.packed_size(sum(counts)))):
        assert codec.stream
        pieces = codec.stream(pieces, decoded_size)
    try:
        for data in memory.recut(pieces, [count * grid.dtype.itemsize for count in counts]):
            yield np.frombuffer(data, grid.dtype.numpy)
    except DataLossError as error:
        raise damaged(grid, error.message, uri) from None


def _elements(grid: Grid, packed: memoryview, shape: Shape) -> Array:
    if grid.blocks:
        rows = np.frombuffer(packed, np.uint8).reshape(-1, grid.blocks.size)
        return grid.blocks.decode(rows).reshape(shape)
    return np.ndarray(shape, grid.dtype.numpy, packed)


def jobs(
    files: FileSet, selections: list[GridSelection], scratch: memory.Scratch
) -> Iterator[requests.Job]:
    """Yields the requests that fill the selections, whichever of them their chunks belong to."""
    for selection in (s for s in selections if s.is_streamed):
        for member, (_, number, _, size, _) in enumerate(selection.chunks.tolist()):
            stream = partial(selection.stream, files, member)
            yield requests.Job(stream, size, selection.grid.files[number])
    selections = [s for s in selections if not s.is_streamed]
    if not selections:
        return
    for selection in (s for s in selections if s.grid.held):
        held, own = (
            memoryview(selection.grid.held),
            np.flatnonzero(selection.chunks["file"] == HELD),
        )
        size = int(selection.chunks["size"][own].sum())
        yield requests.Job(
            partial(selection.deliver, own, held, 0), size, selection.grid.files[HELD]
        )
    uris = numbering()
    own_files = [
        numbered(s.grid.files, uris, len(s.grid.files))[s.chunks["file"]] for s in selections
    ]
    file = np.concatenate(own_files)
    starts = np.concatenate([selection.chunks["offset"] for selection in selections])
    stops = starts + np.concatenate([selection.chunks["size"] for selection in selections])
    owners = np.repeat(np.arange(len(selections)), list(map(len, own_files)))
    firsts = np.searchsorted(owners, np.arange(len(selections)))

    def read(uri: str, start: int, stop: int, members: Array) -> None:
        data = scratch.take(stop - start, start)
        files.readinto(uri, start, data)
        for own in _groups(members[np.argsort(owners[members], kind="stable")], owners):
            owner = owners[own[0]]
            selections[owner].deliver(own - firsts[owner], data, start)

    names = list(uris)
    is_compressed = any(codec.overhead is None for s in selections for codec in s.grid.codecs)
    order = np.lexsort((starts, file))
    is_stored = np.concatenate([selection.chunks["file"] for selection in selections]) != HELD
    for members in _groups(order[is_stored[order]], file):
        uri = names[file[members[0]]]
        gap, most = store.tuning(uri).read_gap, store.tuning(uri).read_size
        if gap < MIB and is_compressed:  # Requests are cheap, so more threads can share the work.
            most = MIB
        for start, stop, run in requests.runs(starts[members], stops[members], gap, most):
            work = partial(read, uri, start, stop, members[run])
            yield requests.Job(work, stop - start, uri, start)


def _groups(members: Array, keys: Array) -> list[Array]:
    """Cuts `members` wherever their key changes."""
    return np.split(members, np.flatnonzero(np.diff(keys[members])) + 1) if len(members) else []
