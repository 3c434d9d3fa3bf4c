"""Reads metadata whose end is known only once it has been parsed.

Where it lies between the tensors, each piece tells where the next one is. But a model's layers
repeat, so on a far store the next pieces are guessed from the last ones, and fetched together.
"""

import itertools
from collections import deque
from collections.abc import Iterator

from fsio import parallel, store
from fsio.checkpoint.schema.damage import cut_short
from fsio.checkpoint.transfer.files import FileSet
from fsio.plugin import MIB

_LEAST_BYTES = 4096
_MOST_GUESSED = 64 * 1024
_GROWTH = 4
_SLACK = 128  # How much two layers' names may differ in length.
_MOST_REMEMBERED = 96

_Move = tuple[int, int]
"""How far the window went on, and its size there."""


class Window:
    """The bytes of a file from `start`. It widens while its reader skips little."""

    def __init__(self, uri: str, files: FileSet) -> None:
        self.uri = uri
        self.size = files.size(uri)
        self.start = 0
        self.data = b""
        self._files = files
        self._tuning = store.tuning(uri)
        self._moves: deque[_Move] = deque(maxlen=_MOST_REMEMBERED)
        self._fetched: dict[int, bytes] = {}
        self._hits = 0

    def seek(self, offset: int, count: int) -> int:
        """Returns where `offset` is in `data`, with `count` bytes after it if the file has them."""
        at = offset - self.start
        if at >= 0 and min(count, self.size - offset) <= len(self.data) - at:
            return at
        gap = self._tuning.read_gap
        ahead = max(_LEAST_BYTES, min(gap // 16, _MOST_GUESSED))
        if 0 <= at <= len(self.data) + min(gap, _GROWTH * _MOST_GUESSED):
            ahead = max(ahead, min(_GROWTH * len(self.data), self._tuning.read_size))
        size = min(max(count, ahead), self.size - offset)
        self._moves.append((at, size))
        read = self._read_with_guesses if gap >= MIB else self._read
        self.start, self.data = offset, read(offset, size)
        return 0

    def read(self, offset: int, count: int) -> bytes:
        """Returns exactly those bytes."""
        if offset + count > self.size:
            raise cut_short(self.uri, self.size, offset + count)
        at = self.seek(offset, count)
        return self.data[at : at + count]

    def _read(self, offset: int, size: int) -> bytes:
        return self._files.read(self.uri, offset, size)

    def _read_with_guesses(self, offset: int, size: int) -> bytes:
        """The more of the last guesses were right, the more are made."""
        for start, data in self._fetched.items():
            if start <= offset and offset + size <= start + len(data):
                self._hits += 1
                return data[offset - start : offset - start + size]
        most = min(4 * self._hits + 2, self._tuning.concurrency)
        spans = [(offset, size), *itertools.islice(self._guesses(offset), most)]
        self._fetched, self._hits = {}, 0

        def fetch(span: tuple[int, int]) -> None:
            self._fetched[span[0]] = self._read(*span)

        parallel.for_each(fetch, list(dict(reversed(spans)).items()), len(spans))
        return self._fetched.pop(offset)

    def _guesses(self, offset: int) -> Iterator[tuple[int, int]]:
        """Repeats the moves that followed the last time that the latest ones were made."""
        moves = list(self._moves)[::-1]

        def likeness(period: int) -> int:
            pairs = zip(moves, moves[period:], strict=False)
            alike = (abs(a[0] - b[0]) <= _SLACK and a[1] == b[1] for a, b in pairs)
            return sum(itertools.takewhile(bool, alike))

        period = max(range(1, len(moves)), key=likeness, default=0)
        if period and likeness(period):
            margin = 0
            for distance, size in itertools.cycle(moves[period - 1 :: -1]):
                offset, margin = offset + distance, margin + _SLACK
                if distance <= 0 or size > MIB or not margin <= offset < self.size:
                    return
                yield offset - margin, min(size + margin, self.size - offset) + margin
