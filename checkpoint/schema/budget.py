"""The one account of the memory that a checkpoint takes once it is loaded.

    values   = each stored tensor once, however many names it has, with an object for each string
             + the leaves that are decoded from them, and the copies that undo ties
    metadata = the names and the parsed manifest

Everything is charged before it is allocated. The sum is held to `max_expansion` and, but for the
first `free_bytes` of metadata, to `max_total_bytes`.
"""

import math
import threading
from collections.abc import Collection, Hashable, Mapping

import numpy as np

from fsio.checkpoint.schema.columns import UNREADABLE, Columns, Tensors, clipped, slice_rows
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.grid import Grid
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Range, Sliced, Stored, Table, Unreadable, View, pieces_of

STRING_BYTES = 64
"""What Python needs for a string beside its text: an object's header, and pointers to it."""


def footprint(stored: Stored) -> int:
    """Returns the bytes of a tensor's array, with those of its strings."""
    if isinstance(stored, Unreadable):
        return 0
    if stored.dtype.itemsize:
        return stored.nbytes
    return stored.nbytes + STRING_BYTES * math.prod(stored.shape)


class Budget:
    """Starts with a table's tensors and metadata, and raises whenever the sum is over a limit."""

    def __init__(
        self, table: Table, unsound: Collection[str], sizes: Mapping[str, int], policy: Policy
    ) -> None:
        self._policy = policy
        self._stored = sum(sizes.values())
        self._charged: set[Hashable] = set()
        self._lock = threading.Lock()
        named = Tensors.of(table.tensors)
        columns = named.columns
        is_loaded = np.zeros(len(columns.rows), bool)
        is_loaded[named.rows.numbers] = True
        is_loaded[named.only(list(unsound)).rows.numbers if unsound else []] = False
        is_loaded &= columns.rows["form"] != UNREADABLE
        strings = (0 if k.dtype.itemsize else clipped(math.prod(k.shape)) for k in columns.kinds)
        values = _sum(columns.rows["nbytes"][is_loaded])
        values += STRING_BYTES * _sum(columns.by_kind(strings)[is_loaded])
        metadata = len("".join(named.names)) + table.manifest.footprint
        self._used = values + max(0, metadata - policy.free_bytes)
        self.check(0, "")
        if values > self._stored + policy.free_bytes:
            self._check_overlap(columns, is_loaded)
        self._check_work(columns, is_loaded)

    def _check_overlap(self, columns: Columns, is_loaded: Array) -> None:
        """Tied tensors load as one array. Ranges that merely overlap would each take memory."""
        sliced = [t for n, t in columns.objects.items() if isinstance(t, Sliced) and is_loaded[n]]
        sizes = columns.rows["size"]
        self._check_claim(_sum(sizes[is_loaded]) + sum(_sum(sizes[slice_rows(t)]) for t in sliced))

    def _check_work(self, columns: Columns, is_loaded: Array) -> None:
        """A small tensor can make a large storage be read, or large chunks be decoded."""
        if {Grid, View}.isdisjoint(map(type, columns.objects.values())):
            return
        tensors = [t for n, t in columns.objects.items() if type(t) is not Range and is_loaded[n]]
        claimed = decoded = 0
        for piece in {piece for stored in tensors for piece in pieces_of(stored)}:
            if isinstance(piece, Grid):
                if not (piece.is_raw or piece.streams or piece.cuts_edges):
                    self._policy.check_chunk(piece.chunk_nbytes)
                claimed += _sum(piece.chunks["size"])
                count = 0 if piece.cuts_edges else len(piece.chunks) * math.prod(piece.chunk_shape)
                decoded += max(count * piece.dtype.itemsize, piece.nbytes)
            else:
                claimed += piece.size if isinstance(piece, Range) else 0
                decoded += footprint(piece)
        self._check_claim(claimed)
        self._policy.check_expansion(decoded, self._stored, "its chunks and storages")

    def _check_claim(self, claimed: int) -> None:
        if claimed > self._stored + self._policy.free_bytes:
            what = f"the overlap of tensors that claim {claimed:,} bytes out of {self._stored:,}"
            raise self._policy.exceeded("free_bytes", what)

    def charge(self, key: Hashable, nbytes: int, what: str) -> None:
        """Adds something that the file asks for, once for each `key`."""
        with self._lock:
            if key not in self._charged:
                self.check(nbytes, what)
                self._charged.add(key)
                self._used += nbytes

    def check(self, nbytes: int, what: str, chosen_by_caller: bool = False) -> None:
        """Raises unless `nbytes` more would fit. What the caller chose is no file's expansion."""
        total, cause = self._used + nbytes, what and f", with {what},"
        self._policy.check_total(total, f"a total of {total:,} bytes{cause}")
        if not chosen_by_caller:
            self._policy.check_expansion(total, self._stored, f"this checkpoint{cause[:-1]}")


class TextBudget:
    """For a format that does not say how long its strings are, which are charged as they come."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._sizes: dict[Hashable, int] = {}
        self._lock = threading.Lock()
        self.total = 0

    def charge(self, tensor: Hashable, nbytes: int) -> None:
        """Notes how much text a tensor has been found to hold."""
        with self._lock:
            self.total += nbytes - self._sizes.get(tensor, 0)
            self._sizes[tensor] = nbytes
        self._policy.check_total(self.total, "its text")


def _sum(column: Array) -> int:
    """Adds up numbers that are 0 or more, in halves so that it cannot wrap around."""
    return (int((column >> 32).sum()) << 32) + int((column & 0xFFFFFFFF).sum())
