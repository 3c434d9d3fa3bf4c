"""Judges a table once, whatever its format, before anything is allocated."""

import functools
import math
import operator
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.budget import Budget
from fsio.checkpoint.schema.columns import (
    DECODED,
    OTHER,
    PLAIN,
    Columns,
    Ints,
    Tensors,
    clipped,
    numbered,
    numbering,
    slice_rows,
)
from fsio.checkpoint.schema.damage import cut_short, missing_shard
from fsio.checkpoint.schema.dtypes import Shape
from fsio.checkpoint.schema.grid import Grid
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Sliced, Stored, Table, View
from fsio.errors import DataLossError, Error, ResourceExhaustedError

MAX_ELEMENTS = 2**58  # Even empty, numpy needs the product of the other sizes to fit in 63 bits.
NUMPY_MAX_RANK = 64
_CHUNK_UNIT = 4096  # No element straddles two chunks.


def validate(table: Table, sizes: dict[str, int], policy: Policy) -> dict[str, Error]:
    """Returns what is wrong with each unsound tensor. Raises for a table that is over a budget.

    `sizes` has the real size of each file that exists.
    """
    if len(table.tensors) > policy.max_tensors:
        raise policy.exceeded("max_tensors", f"a count of {len(table.tensors):,} tensors")
    longest = max(table.tensors, key=len, default="")
    if len(longest) > policy.max_name_length:
        raise policy.exceeded("max_name_length", f"the name {longest[:40]!r}...")

    table.tensors = tensors = Tensors.of(table.tensors)
    faults = _Judge(tensors.columns, sizes, policy).faults()
    unsound = np.flatnonzero(np.isin(tensors.rows.numbers, list(faults))).tolist() if faults else []
    problems = {tensors.names[at]: faults[tensors.rows.numbers[at]] for at in unsound}
    for name, error in problems.items():
        if isinstance(error, ResourceExhaustedError):  # It is no damage, for a report to list.
            raise ResourceExhaustedError(f"tensor {name!r}: {error.message}")
    Budget(table, problems, sizes, policy)
    return problems


class _Judge:
    """Puts each question to a whole column."""

    def __init__(self, columns: Columns, sizes: dict[str, int], policy: Policy) -> None:
        self._columns = columns
        self._sizes = sizes
        self._policy = policy
        self._shape_faults = functools.cache(self._shape_fault)
        self._cuts: dict[tuple[Shape, int], Ints] = {}
        self._shapes = numbering()

    def faults(self) -> dict[int, Error]:
        """Returns what is wrong with each unsound row."""
        columns, rows = self._columns, self._columns.rows
        form, offset, size, nbytes = rows["form"], rows["offset"], rows["size"], rows["nbytes"]
        counts = [0 if self._shape_faults(k.shape) else math.prod(k.shape) for k in columns.kinds]
        itemsizes = [kind.dtype.itemsize for kind in columns.kinds]
        count = columns.by_kind(counts)
        needed = columns.by_kind(map(clipped, map(operator.mul, counts, itemsizes)))
        file_size = np.array([self._sizes.get(file, -1) for file in columns.files], np.int64)
        is_inside = (offset >= 0) & (size >= 0) & (offset <= file_size[rows["file"]] - size)
        chunk = rows["chunk_size"]
        chunks_fit = (chunk > 0) & (chunk % _CHUNK_UNIT == 0)
        chunks_fit &= rows["chunk_count"] == -(-size // np.maximum(chunk, 1))
        is_missized = np.where(form == PLAIN, size != needed, (form == DECODED) & (nbytes < count))
        is_misshapen = columns.by_kind(
            (bool(self._shape_faults(k.shape)) for k in columns.kinds), bool
        )
        tests = [  # A row that fails several is given the last.
            ((chunk != 0) & ~chunks_fit, _wrong_chunks),
            ((form <= DECODED) & ~is_inside, self._outside_file),
            (is_missized, _wrong_size),
            ((form == OTHER) & (nbytes < np.maximum(needed, count)), _too_few_bytes),
            (is_misshapen, self._wrong_shape),
        ]
        faults: dict[int, Error] = {}
        for fails, describe in tests:
            numbers = np.flatnonzero(fails).tolist()
            faults.update(zip(numbers, map(describe, columns.stored(numbers)), strict=True))
        self._check_grids_and_views(faults)
        self._check_sliced(faults)
        return faults

    def _check_grids_and_views(self, faults: dict[int, Error]) -> None:
        objects = {n: t for n, t in self._columns.objects.items() if isinstance(t, Grid | View)}
        storages = list({t.storage: None for t in objects.values() if isinstance(t, View)})
        found = _Judge(Columns.of(storages), self._sizes, self._policy).faults() if storages else {}
        unsound = {storages[number]: fault for number, fault in found.items()}
        for number in objects.keys() - faults.keys():
            try:
                if isinstance(stored := objects[number], Grid):
                    stored.check(self._sizes)
                elif stored.storage in unsound:
                    faults[number] = unsound[stored.storage]
                else:
                    stored.check()
            except Error as error:
                faults[number] = error

    def _check_sliced(self, faults: dict[int, Error]) -> None:
        columns = self._columns
        others = np.flatnonzero(columns.rows["form"] == OTHER).tolist()
        sliced = {n: t for n in others if isinstance(t := columns.objects[n], Sliced)}
        if not sliced:
            return
        shapes = columns.by_kind(self._shapes[kind.shape] for kind in columns.kinds)
        dtypes = columns.by_kind(id(kind.dtype) for kind in columns.kinds)
        is_unsound = np.isin(np.arange(len(shapes)), list(faults))
        for number, stored in sliced.items():
            pieces = slice_rows(stored)
            try:
                if self._shape_faults(stored.shape):
                    continue
                expected = self._slice_shapes(stored)
                for piece in pieces[is_unsound[pieces]][:1].tolist():
                    raise faults[piece]
                if (shapes[pieces] != expected).any() or (dtypes[pieces] != id(stored.dtype)).any():
                    raise DataLossError("a slice's dtype or shape is not what the tensor lists")
            except Error as error:
                faults[number] = error

    def _slice_shapes(self, stored: Sliced) -> Ints:
        key = stored.shape, id(stored.extents)
        if key not in self._cuts:
            shapes = _piece_shapes(stored.shape, stored.extents)
            self._cuts[key] = numbered(shapes, self._shapes, len(shapes))
        return self._cuts[key]

    def _shape_fault(self, shape: Shape) -> Error | None:
        if len(shape) > self._policy.max_rank:
            return self._policy.exceeded("max_rank", f"a rank of {len(shape)}")
        if (
            len(shape) > NUMPY_MAX_RANK
            or min(shape, default=0) < 0
            or math.prod(filter(None, shape)) > MAX_ELEMENTS
        ):
            return DataLossError(f"no array can have the shape {shape}")
        return None

    def _wrong_shape(self, stored: Stored) -> Any:
        return self._shape_faults(stored.shape)

    def _outside_file(self, stored: Any) -> DataLossError:
        if stored.file not in self._sizes:
            return missing_shard(stored.file)
        if stored.offset < 0:
            return DataLossError(f"its offset {stored.offset} is negative")
        return cut_short(stored.file, self._sizes[stored.file], stored.offset + stored.size)


def _wrong_chunks(_: Stored) -> Error:
    return DataLossError("its chunk checksums do not match its size")


def _wrong_size(stored: Any) -> Error:
    return DataLossError(
        f"{stored.size:,} bytes do not match {stored.dtype} of shape {stored.shape}"
    )


def _too_few_bytes(stored: Stored) -> Error:
    return DataLossError(f"{stored.nbytes:,} bytes cannot hold the shape {stored.shape}")


def _piece_shapes(shape: Shape, extents: Sequence[boxes.Box]) -> list[Shape]:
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
