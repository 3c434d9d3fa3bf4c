"""Judges a table once, whatever its format, before anything is allocated."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Iterable

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.budget import Budget
from fsio.checkpoint.schema.dtypes import Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Range, Sliced, Stored, Table, Unreadable
from fsio.checkpoint.transfer.files import cut_short, missing_shard
from fsio.checkpoint.transfer.memory import PAGE
from fsio.errors import DataLossError, Error

MAX_ELEMENTS = 2**58  # Even empty, numpy needs the product of the other sizes to fit in 63 bits.
_NUMPY_MAX_RANK = 64


def validate(table: Table, sizes: dict[str, int], policy: Policy) -> dict[str, Error]:
    """Returns what is wrong with each unsound tensor. Raises for a table that is over a budget.

    `sizes` has the real size of each file that exists.
    """
    if len(table.tensors) > policy.max_tensors:
        raise policy.exceeded("max_tensors", f"a count of {len(table.tensors):,} tensors")
    longest = max(table.tensors, key=len, default="")
    if len(longest) > policy.max_name_length:
        raise policy.exceeded("max_name_length", f"the name {longest[:40]!r}...")

    judge = _Judge(sizes, policy)
    problems: dict[str, Error] = {}
    for name, stored in table.tensors.items():
        try:
            judge.check(stored)
        except Error as error:
            problems[name] = error
    Budget(table, problems, sizes, policy)
    return problems


class _Judge:
    def __init__(self, sizes: dict[str, int], policy: Policy) -> None:
        self._sizes = sizes
        self._policy = policy
        self._counts: dict[Shape, int] = {}
        self._piece_shapes = functools.cache(_piece_shapes)  # Tensors are usually cut alike.

    def check(self, stored: Stored) -> None:
        count = self._counts.get(stored.shape)
        if count is None:
            count = self._counts[stored.shape] = self._count(stored.shape)
        if type(stored) is not Range:
            if isinstance(stored, Sliced):
                self._check_slices(stored)
            elif isinstance(stored, Unreadable):
                return
            elif stored.nbytes < count * (stored.dtype.itemsize or 1):
                raise DataLossError(f"{stored.nbytes:,} bytes cannot hold the shape {stored.shape}")
            return

        size = stored.size
        if stored.nbytes < count if stored.decode else size != count * stored.dtype.itemsize:
            raise DataLossError(
                f"{size:,} bytes do not match {stored.dtype} of shape {stored.shape}"
            )
        if not 0 <= stored.offset <= self._sizes.get(stored.file, -1) - size:
            raise self._outside_file(stored)
        if stored.chunk_size and (
            stored.chunk_size < 0
            or stored.chunk_size % PAGE
            or len(stored.chunk_crcs) != -(-size // stored.chunk_size)
        ):
            raise DataLossError("its chunk checksums do not match its size")

    def _count(self, shape: Shape) -> int:
        if len(shape) > self._policy.max_rank:
            raise self._policy.exceeded("max_rank", f"a rank of {len(shape)}")
        if (
            len(shape) > _NUMPY_MAX_RANK
            or min(shape, default=0) < 0
            or math.prod(filter(None, shape)) > MAX_ELEMENTS
        ):
            raise DataLossError(f"no array can have the shape {shape}")
        return math.prod(shape)

    def _outside_file(self, stored: Range) -> DataLossError:
        if stored.file not in self._sizes:
            return missing_shard(stored.file)
        if stored.offset < 0:
            return DataLossError(f"its offset {stored.offset} is negative")
        return cut_short(stored.file, self._sizes[stored.file], stored.offset + stored.size)

    def _check_slices(self, stored: Sliced) -> None:
        shapes = self._piece_shapes(stored.shape, tuple([extent for extent, _ in stored.pieces]))
        for (_, piece), shape in zip(stored.pieces, shapes, strict=True):
            self.check(piece)
            if piece.dtype is not stored.dtype or piece.shape != shape:
                raise DataLossError("a slice's dtype or shape is not what the tensor lists")


def _piece_shapes(shape: Shape, extents: tuple[boxes.Box, ...]) -> list[Shape]:
    """Returns the shape of each box, having checked that together they make up `shape`."""
    for extent in extents:
        if len(extent) != len(shape) or not all(
            0 <= span.start <= span.stop <= size for span, size in zip(extent, shape, strict=True)
        ):
            raise DataLossError(f"a slice lies outside the shape {shape}")
    if not tiles(extents, shape):
        raise DataLossError("its slices overlap or leave holes")
    return list(map(boxes.shape_of, extents))


def tiles(extents: Iterable[boxes.Box], shape: Shape) -> bool:
    """Whether the boxes cover every element exactly once, in time linear in their number.

    Give each boundary of each axis a random number, and call the difference of two a length. The
    boxes' volumes are then polynomials, whose sum is the whole's only for an exact tiling. The
    chance of a false yes is under 2**-120, and a file cannot know the numbers.
    """
    marks: list[dict[int, int]] = [
        defaultdict(lambda: int.from_bytes(os.urandom(16))) for _ in shape
    ]

    def volume(box: boxes.Box) -> int:
        lengths = (at[span.stop] - at[span.start] for at, span in zip(marks, box, strict=True))
        return math.prod(lengths)

    return sum(map(volume, extents)) == volume(boxes.whole(shape))
