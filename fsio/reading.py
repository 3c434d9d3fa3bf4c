"""Random-access files, with a buffer that grows on sequential reads."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self

from fsio import caches, parallel, store, uris
from fsio.buffers import allocate, copy_from, filled_bytes, flat_view
from fsio.errors import AbortedError, InvalidArgumentError, OutOfRangeError
from fsio.plugin import MIB
from fsio.registry import resolve
from fsio.uris import UriLike

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_FIRST_FILL = 16 * 1024
_GROWTH = 8
_LEAST_PIECE = 4 * MIB


class _Window(NamedTuple):
    """The buffered bytes. Replaced whole, so that threads read it without a lock."""

    start: int = 0
    data: memoryview = memoryview(b"")
    at_end: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def is_being_scanned(self, offset: int) -> bool:
        """Says whether a read at `offset` is well into a buffer that has grown large."""
        return len(self.data) >= MIB and offset - self.start > len(self.data) // 8


class _Prefetch:
    """The bytes from `start`, on their way."""

    def __init__(self, start: int, fetch: Callable[[], memoryview]) -> None:
        self._start = start
        self._fetched: list[memoryview] = []
        self._work = parallel.Background()
        self._work.start(lambda: self._fetched.append(fetch()))

    def take(self, start: int) -> memoryview | None:
        """Returns the bytes, or None if the reader has since moved elsewhere."""
        if start != self._start:
            self.cancel()
            return None
        try:
            self._work.wait()
        finally:
            self.cancel()
        return self._fetched[0] if self._fetched else None

    def cancel(self) -> None:
        self._work.cancel()


class RandomAccessFile:
    """One version of one file, with no cursor. Safe across threads.

    If that version is replaced, reads either go on returning it or raise `AbortedError`.
    """

    def __init__(self, uri: str) -> None:
        filesystem, settings = resolve(uri)[0], caches.current()
        self.uri = uri
        self._reader = store.open_reader(uri)
        self.stat = self._reader.stat
        self.size = self.stat.size
        self.closed = False
        # Pipes and the like have no size, and an append adds to the version that is open.
        self._may_grow = filesystem.capabilities.append or not self.size
        self._limit = sys.maxsize if self._may_grow else self.size
        self._tuning = filesystem.tuning
        self._counters = filesystem.counters
        self._read_ahead = 16 * self._tuning.read_gap
        self._blocks = None
        if settings.block_size is not None and self.size and not filesystem.capabilities.local:
            self._read_ahead = settings.block_size
            self._blocks = settings.blocks if self.stat.version else None
        self._window = _Window()
        self._next: _Prefetch | None = None
        self._filling = threading.Lock()

    def read(self, offset: int, n: int) -> bytes:
        """Returns `n` bytes, or raises `OutOfRangeError` with the bytes that were there."""
        self._check(offset, n)
        data = self.read_up_to(offset, n)
        if len(data) < n:
            raise self._ended(offset, n, data)
        return data

    def readinto(self, offset: int, buffer: "WriteableBuffer") -> int:
        """Fills `buffer` and returns its size in bytes, or raises as `read` does."""
        view = flat_view(buffer)
        self._check(offset, len(view))
        if view.readonly:
            raise InvalidArgumentError("the buffer is read-only", self.uri)
        count = self.fill(offset, view)
        if count < len(view):
            raise self._ended(offset, len(view), bytes(view[:count]))
        return count

    def read_up_to(self, offset: int, n: int = sys.maxsize) -> bytes:
        """Returns `n` bytes, or fewer where the file ends."""
        pieces: list[bytes] = []
        # Memory follows the file and not `n`. The extra byte finds the end.
        step = max(self.size - offset + 1, _FIRST_FILL)
        while True:
            wanted = min(n, step)
            pieces.append(filled_bytes(wanted, functools.partial(self.fill, offset)))
            if len(pieces[-1]) < wanted or wanted == n:
                return b"".join(pieces)
            offset, n, step = offset + wanted, n - wanted, MIB

    def fill(self, offset: int, view: memoryview) -> int:
        """Fills `view` as far as the file goes, and returns the count."""
        view = view[: max(0, self._limit - offset)]
        if not view:
            return 0
        if self._blocks is not None and len(view) <= self._blocks.capacity:
            return self._fill_from_blocks(self._blocks, offset, view)
        window = self._window
        count = copy_from(window.data, offset - window.start, view)
        if count < len(view) and not (window.at_end and offset >= window.start):
            return count + self._fill_past(window, offset + count, view[count:])
        if count < len(view) and self._may_grow:
            self._window = window._replace(at_end=False)
        elif self._next is None and window.is_being_scanned(offset):
            self._fetch_ahead(window)
        self._counters.add("buffer_hits")
        return count

    def _fill_past(self, window: _Window, offset: int, view: memoryview) -> int:
        """Serves a read that starts outside the buffer."""
        gap = offset - window.end
        is_sequential = 0 <= gap <= min(len(window.data) // 2, self._tuning.read_gap)
        is_large = len(view) >= self._read_ahead
        if is_large and not (is_sequential and self._next):
            return self._fetch(offset, view)
        if not is_sequential:
            return self._refill(offset, view, _FIRST_FILL)
        with self._filling:  # Threads that read in step share one large fetch.
            if self._window is window:
                coming, self._next = self._next, None
                if coming is not None and (data := coming.take(window.end)):
                    self._window = _Window(window.end, data)
                elif not is_large:
                    return self._refill(offset, view, _GROWTH * len(window.data))
        return self.fill(offset, view)

    def _refill(self, offset: int, view: memoryview, ahead: int) -> int:
        size = max(len(view), min(max(ahead, _FIRST_FILL), self._read_ahead))
        size = min(size, self._limit - offset)
        data = self._fetch_new(offset, size)
        self._window = window = _Window(offset, data, len(view) <= len(data) < size)
        return copy_from(window.data, 0, view)

    def _fetch_ahead(self, window: _Window) -> None:
        """Fetches the next buffer while the caller works through this one."""
        size = min(_GROWTH * len(window.data), self._read_ahead, self.size - window.end)
        with self._filling:
            if size > 0 and self._next is None and self._window is window:
                self._next = _Prefetch(window.end, lambda: self._fetch_new(window.end, size))

    def _fetch_new(self, offset: int, size: int) -> memoryview:
        buffer = allocate(size)
        return buffer[: self._fetch(offset, buffer)]

    def _fill_from_blocks(
        self, blocks: caches.Cache[memoryview], offset: int, view: memoryview
    ) -> int:
        count, size = 0, self._read_ahead
        for start in range(offset - offset % size, min(offset + len(view), self.size), size):
            fetch = functools.partial(self._fetch_new, start, min(size, self.size - start))
            block, was_held = blocks.get((self.uri, self.stat.version, start), fetch)
            self._counters.add("buffer_hits", was_held)
            count += copy_from(block, offset + count - start, view[count:])
        return count

    def _fetch(self, offset: int, view: memoryview) -> int:
        """Reads from the store: in parallel pieces, if there is much and its size is known."""
        known = min(len(view), self.size - offset)
        if known < 2 * _LEAST_PIECE:
            return self._reader.readinto(offset, view)
        step = min(self._tuning.read_size, max(_LEAST_PIECE, -(-known // self._tuning.concurrency)))

        def fetch_piece(start: int) -> None:
            with view[start : min(start + step, known)] as piece:
                if self._reader.readinto(offset + start, piece) < len(piece):
                    raise AbortedError("the file shrank while it was being read", self.uri)

        parallel.for_each(fetch_piece, range(0, known, step), self._tuning.concurrency)
        rest = view[known:]
        return known + (self._reader.readinto(offset + known, rest) if rest else 0)

    def _check(self, offset: int, n: int) -> None:
        if self.closed:
            raise InvalidArgumentError("the file is closed", self.uri)
        if offset < 0 or n < 0:
            raise InvalidArgumentError(f"cannot read {n} bytes at offset {offset}", self.uri)

    def _ended(self, offset: int, n: int, data: bytes) -> OutOfRangeError:
        message = f"the file ends after {len(data)} of the {n} bytes at offset {offset}"
        return OutOfRangeError(message, self.uri, data)

    def close(self) -> None:
        """Releases the file and its buffer."""
        if not self.closed:
            self.closed = True
            if self._next is not None:
                self._next.cancel()
            self._window, self._next = _Window(), None
            self._reader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_random_access(uri: UriLike) -> RandomAccessFile:
    """Opens the current version of a file for reads at any offset, from any thread."""
    return RandomAccessFile(uris.text(uri))


def read_bytes(uri: UriLike) -> bytes:
    """Returns the whole content of a file."""
    with open_random_access(uri) as file:
        return file.read_up_to(0)
