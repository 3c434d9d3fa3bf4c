"""Small tensors as the rows of matrices, so that one call of numpy serves thousands."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from fsio import parallel, store
from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.schema import gc_pause, numeric
from fsio.checkpoint.schema.columns import OTHER, Ints, Rows
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.grid import Grid
from fsio.checkpoint.schema.table import Encoded, Stored
from fsio.progress import Meter, Progress

_LONGEST_ROW = 8192
_LARGEST_STACK = 128 * 1024  # Elements, so that temporaries stay in the processor's cache.
_BATCH_BYTES = 8 << 20
_BYTES_PER_ROW = 2048  # Its array, and what is made of it, such as a histogram.
_MOST_WORKERS = 8

Stack = tuple[Array, DType]


class Stacks:
    """Lists of names, one for each reader, in which the tensors at one position have one shape."""

    def __init__(self, *lists: tuple[Reader, list[str]]) -> None:
        self._readers = [reader for reader, _ in lists]
        self._tensors = [reader.stored.only(names) for reader, names in lists]
        self._is_small = np.ones(len(lists[0][1]), bool)
        self._nbytes = np.zeros(len(self._is_small), np.int64)
        for tensors in self._tensors:
            kinds = tensors.columns.kinds
            fits = (
                numeric.is_plain(k.dtype) and 0 < math.prod(k.shape) <= _LONGEST_ROW for k in kinds
            )
            self._is_small &= tensors.columns.by_kind(fits, bool)[tensors.rows.numbers]
            for position in np.flatnonzero(self._is_small & (tensors.column("form") >= OTHER)):
                self._is_small[position] = _stands_alone(tensors.rows[position])
            self._nbytes += np.maximum(tensors.column("size"), tensors.column("nbytes"))

    def firsts(self, *traits: Iterable[object]) -> list[int]:
        """Returns, for each position, the first that has the same stored tensors and `traits`."""
        seen: dict[object, int] = {}
        keys = zip(*(t.rows.numbers.tolist() for t in self._tensors), *traits, strict=True)
        return [seen.setdefault(key, position) for position, key in enumerate(keys)]

    def divided(self, positions: list[int], most: float = math.inf) -> tuple[list[int], list[int]]:
        """Returns each position once: those that stack, up to `most` bytes, and the others."""
        distinct = np.flatnonzero(np.bincount(np.array(positions, np.int64)))
        is_small = self._is_small[distinct]
        is_small &= np.cumsum(self._nbytes[distinct] * is_small) <= most
        return distinct[is_small].tolist(), distinct[~is_small].tolist()

    def size(self, positions: list[int] | Ints) -> int:
        """Returns the bytes that `visit` reads for those."""
        return int(self._nbytes[positions].sum())

    @gc_pause.paused()
    def visit(
        self,
        positions: list[int],
        visit: Callable[[list[int], list[Stack]], object],
        progress: Progress | None = None,
    ) -> None:
        """Calls `visit` on any thread with some of those positions, and each reader's stack."""
        chosen = np.array(positions, np.int64)
        costs = self._nbytes[chosen].cumsum() + _BYTES_PER_ROW * np.arange(len(chosen))
        batches = np.split(chosen, np.flatnonzero(np.diff(costs // _BATCH_BYTES)) + 1)
        meter = Meter(progress, self.size(chosen))

        def work(batch: Ints) -> None:
            self._visit(batch, visit)
            meter.advance(self.size(batch))

        is_local = all(store.capabilities(reader.uri).local for reader in self._readers)
        parallel.for_each(work, batches if positions else [], 1 if is_local else _MOST_WORKERS)

    def _visit(self, batch: Ints, visit: Callable[[list[int], list[Stack]], object]) -> None:
        arrays, types = [], []
        for reader, tensors in zip(self._readers, self._tensors, strict=True):
            columns, numbers = tensors.columns, tensors.rows.numbers[batch]
            with reader.explaining():
                arrays.append(reader.transfer().run_with(Rows(columns, numbers)))
            types.append([columns.kinds[k].dtype for k in columns.rows["kind"][numbers].tolist()])
        alike = defaultdict(list)
        for member, key in enumerate(zip([a.size for a in arrays[0]], *types, strict=True)):
            alike[key].append(member)
        for (size, *dtypes), members in alike.items():
            for start in range(0, len(members), step := _LARGEST_STACK // size):
                some = members[start : start + step]
                flats = (np.concatenate([own[m] for m in some], axis=None) for own in arrays)
                stacks = zip((flat.reshape(-1, size) for flat in flats), dtypes, strict=True)
                with np.errstate(all="ignore"):
                    visit(batch[some].tolist(), list(stacks))


def _stands_alone(stored: Stored) -> bool:
    """A view may share a large storage, which each batch would have to verify again."""
    return type(stored) is Grid or (type(stored) is Encoded and not stored.scan)
