"""A table's tensors as columns, so that a million are judged and batched by numpy.

Each stored tensor, and each slice of one, is a row. A plain range need be nothing more: its `Range`
is made when somebody asks for it. Every other row stands beside the object that it describes.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from fsio.checkpoint.schema.checksums import CRC32C, Checksum
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.table import Range, Sliced, Stored, Unreadable

K = TypeVar("K", bound=Hashable)
Ints = npt.NDArray[np.int64]

PLAIN, DECODED, OTHER, UNREADABLE = range(4)
"""A row's form: a range of elements, a range with a decoder, no range at all, or `Unreadable`."""
NO_CRC = -1
_LARGEST = 2**62

ROW = np.dtype(
    [
        *((name, np.int64) for name in ("offset", "size", "nbytes", "crc", "chunk_size")),
        *((name, np.int32) for name in ("first_chunk", "chunk_count", "kind", "file")),
        ("form", np.int8),
        ("checksummed", np.bool_),
    ],
    align=True,
)


class Kind(NamedTuple):
    """What many rows have in common."""

    dtype: DType
    shape: Shape
    checksum: Checksum = CRC32C
    big_endian: bool = False


def clipped(number: int) -> int:
    """Fits a number into a column. One that this changes is beyond any real file or array."""
    return max(-_LARGEST, min(number, _LARGEST))


def numbering() -> defaultdict[Any, int]:
    """Returns a dict that gives each new key the next number."""
    return defaultdict(itertools.count().__next__)


def numbered(keys: Iterable[K], numbers: defaultdict[K, int], count: int) -> Ints:
    """Returns the number of each key."""
    return np.fromiter(map(numbers.__getitem__, keys), np.int64, count)


class Columns:
    """`rows` refer to `kinds`, `files` and `chunk_crcs` by position."""

    def __init__(
        self,
        rows: Array,
        kinds: Iterable[Kind] = (),
        files: Iterable[str] = (),
        chunk_crcs: npt.ArrayLike = (),
    ) -> None:
        self.rows = rows
        self.kinds = list(kinds)
        self.files = list(files)
        self.chunk_crcs = np.asarray(chunk_crcs, np.uint32)
        self.objects: dict[int, Stored] = {}

    @classmethod
    def of(cls, objects: Sequence[Stored]) -> "Columns":
        """Returns a row for each object, in order, and then those of their slices."""
        columns = cls(np.zeros(0, ROW))
        columns.put(range(len(objects)), objects)
        return columns

    def put(self, numbers: Sequence[int], objects: Sequence[Stored]) -> None:
        """Makes those rows, which may be new, describe those objects."""
        if not objects:
            return
        numbers, objects = list(numbers), list(objects)
        count = max(len(self.rows), max(numbers, default=-1) + 1)
        for stored in objects:  # The list grows by the slices.
            if isinstance(stored, Sliced) and getattr(stored.pieces, "columns", None) is not self:
                objects += stored.pieces
                numbers += range(count, count := count + len(stored.pieces))
                stored.pieces = Rows(self, np.arange(count - len(stored.pieces), count))
        if count > len(self.rows):
            self.rows = np.concatenate([self.rows, np.zeros(count - len(self.rows), ROW)])
        self.objects.update(zip(numbers, objects, strict=True))
        kinds, files = numbering(), numbering()
        rows = [_row(stored, kinds, files) for stored in objects]
        try:
            new = np.array(rows, ROW)
        except OverflowError:
            new = np.array([(*map(clipped, row[:5]), *row[5:]) for row in rows], ROW)
        new["kind"] += len(self.kinds)
        new["file"] += len(self.files)
        self.rows[numbers] = new
        self.kinds += itertools.starmap(Kind, kinds)
        self.files += files
        for number, stored in zip(numbers, objects, strict=True):
            if isinstance(stored, Sliced):
                checksummed = self.rows["checksummed"]
                checksummed[number] = checksummed[slice_rows(stored)].all()

    def stored(self, numbers: Sequence[int]) -> list[Stored]:
        """Returns the objects of those rows. A row always gives the same one."""
        objects = self.objects
        if new := [number for number in numbers if number not in objects]:
            for number, row in zip(new, self.rows[new].tolist(), strict=True):
                offset, size, _, crc, chunk_size, first, count, kind, file, _, _ = row
                dtype, shape, checksum, big_endian = self.kinds[kind]
                crcs = self.chunk_crcs[first : first + count].tolist() if count else ()
                facts = None if crc == NO_CRC else crc, big_endian, chunk_size, crcs, checksum
                objects.setdefault(
                    number, Range(dtype, shape, self.files[file], offset, size, *facts)
                )
        return list(map(objects.__getitem__, numbers))

    def by_kind(self, values: Iterable[object], dtype: npt.DTypeLike = np.int64) -> Array:
        """Turns a value for each kind into one for each row."""
        column: Array = np.fromiter(values, dtype, len(self.kinds))[self.rows["kind"]]
        return column


def _row(stored: Stored, kinds: dict[object, int], files: dict[str, int]) -> tuple[int, ...]:
    if type(stored) is Range:
        return (
            *(stored.offset, stored.size, stored.nbytes),
            NO_CRC if stored.crc is None else stored.crc,
            *(stored.chunk_size, 0, len(stored.chunk_crcs)),
            kinds[stored.dtype, stored.shape, stored.checksum, stored.big_endian],
            files[stored.file],
            DECODED if stored.decode else PLAIN,
            stored.checksummed,
        )
    form = UNREADABLE if isinstance(stored, Unreadable) else OTHER
    kind = kinds[stored.dtype, stored.shape]
    checksummed = getattr(stored, "checksummed", False)
    return 0, 0, stored.nbytes, NO_CRC, 0, 0, 0, kind, files[""], form, checksummed


class Rows(Sequence[Any]):
    """Some rows, as a list of their objects."""

    def __init__(self, columns: Columns, numbers: Ints) -> None:
        self.columns = columns
        self.numbers = numbers

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, position: Any) -> Any:
        number = int(self.numbers[position])
        return self.columns.objects.get(number) or self.columns.stored([number])[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.columns.stored(self.numbers.tolist()))


def slice_rows(stored: Sliced) -> Ints:
    """Returns the rows of the slices of a tensor that is in columns."""
    assert isinstance(stored.pieces, Rows)
    return stored.pieces.numbers


class Tensors(Mapping[str, Stored]):
    """The row of each name. Tied tensors are one row under several names."""

    def __init__(self, names: list[str], rows: Rows) -> None:
        self.names = names
        self.rows = rows
        self.columns = rows.columns

    @classmethod
    def of(cls, tensors: Mapping[str, Stored]) -> "Tensors":
        """Returns `tensors` in columns, if they are not so already."""
        if isinstance(tensors, Tensors):
            return tensors
        distinct = numbering()
        numbers = numbered(tensors.values(), distinct, len(tensors))
        return cls(list(tensors), Rows(Columns.of(list(distinct)), numbers))

    @classmethod
    def joined(cls, parts: list["Tensors"]) -> "Tensors":
        """Returns the tensors of several tables, none of them sliced, as one."""
        whole = Columns(np.concatenate([np.zeros(0, ROW), *(p.columns.rows for p in parts)]))
        whole.chunk_crcs = np.concatenate(
            [whole.chunk_crcs, *(p.columns.chunk_crcs for p in parts)]
        )
        numbers, start, chunks = [np.zeros(0, np.int64)], 0, 0
        for part in parts:
            own = part.columns
            rows = whole.rows[start : start + len(own.rows)]
            rows["kind"] += len(whole.kinds)
            rows["file"] += len(whole.files)
            rows["first_chunk"] += chunks
            whole.kinds += own.kinds
            whole.files += own.files
            whole.objects |= {start + number: stored for number, stored in own.objects.items()}
            numbers.append(start + part.rows.numbers)
            start, chunks = start + len(rows), chunks + len(own.chunk_crcs)
        return cls([n for part in parts for n in part.names], Rows(whole, np.concatenate(numbers)))

    def only(self, names: list[str]) -> "Tensors":
        """Returns those tensors, in that order."""
        positions = np.fromiter(map(self.positions.__getitem__, names), np.int64, len(names))
        return Tensors(names, Rows(self.columns, self.rows.numbers[positions]))

    def column(self, field: str) -> Array:
        """Returns one field of `ROW` for each name."""
        values: Array = self.columns.rows[field][self.rows.numbers]
        return values

    def where(self, chosen: Array) -> list[str]:
        """Returns the names for which `chosen` is true."""
        return list(map(self.names.__getitem__, np.flatnonzero(chosen).tolist()))

    @cached_property
    def positions(self) -> dict[str, int]:
        return dict(zip(self.names, itertools.count()))

    @cached_property
    def _everything(self) -> dict[str, Stored]:
        return dict(zip(self.names, self.rows, strict=True))

    def __getitem__(self, name: str) -> Stored:
        stored: Stored = self.rows[self.positions[name]]
        return stored

    def __contains__(self, name: object) -> bool:
        return name in self.positions

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def items(self) -> ItemsView[str, Stored]:
        return self._everything.items()

    def values(self) -> ValuesView[Stored]:
        return self._everything.values()
