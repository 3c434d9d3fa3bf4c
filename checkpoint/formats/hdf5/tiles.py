"""Cuts a read by libhdf5 into tiles, each a small and known amount of work.

libhdf5 goes back to the file for every run of elements that it is asked for, and keeps some
kilobytes for every chunk. So it is asked for a few whole chunks at a time, and numpy slices those.
"""

import itertools
import math
from collections.abc import Iterator

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.boxes import Box
from fsio.checkpoint.schema.dtypes import Shape
from fsio.plugin import MIB

_TILE_BYTES = MIB
_RUN_BYTES = 64 * 1024
_CHUNK_OVERHEAD = 1024  # Finding a chunk takes as long as decoding this many bytes.


class Tiling:
    """The tiles of one dataset. Work is counted in bytes, of which an element takes `cost`."""

    def __init__(self, shape: Shape, chunk_shape: Shape, inner_rank: int, cost: int) -> None:
        """The last `inner_rank` axes are those of a sub-array, which is never cut."""
        self.rank = len(shape) - inner_rank
        self._shape = shape
        inner = shape[self.rank :]
        run = boxes.block_within(shape[: self.rank], _RUN_BYTES // (cost * math.prod(inner) or 1))
        self.grain = chunk_shape or run + inner  # With no chunks, runs of the file stand in.
        self._chunk_work = math.prod(self.grain) * cost + _CHUNK_OVERHEAD

    def work(self, box: Box) -> int:
        """Returns the work of decoding every chunk that `box` reaches over."""
        return math.prod(self._counts(box)) * self._chunk_work

    def tiles(self, box: Box) -> Iterator[tuple[Box, Box, Box]]:
        """Yields each tile with what it holds of `box`: as a part of that, and of the tile."""
        counts = boxes.block_within(self._counts(box), _TILE_BYTES // self._chunk_work)
        for tile in itertools.product(*map(_extents, box, self._shape, self.grain, counts)):
            if common := boxes.overlap(box, tile):
                yield tile, *common

    def _counts(self, box: Box) -> Shape:
        return tuple(s[-1] // n - s[0] // n + 1 for s, n in zip(box, self.grain, strict=True))


def _extents(span: range, size: int, chunk: int, count: int) -> list[range]:
    end = min((span[-1] // chunk + 1) * chunk, size)
    starts = range(span[0] - span[0] % chunk, end, chunk * count)
    return [range(start, min(start + chunk * count, end)) for start in starts]
