"""Reads metadata whose end is known only once it has been parsed."""

from fsio import store
from fsio.checkpoint.schema.damage import cut_short
from fsio.checkpoint.transfer.files import FileSet

_LEAST_BYTES = 4096
_MOST_GUESSED = 64 * 1024
_GROWTH = 4


class Window:
    """The bytes of a file from `start`. It widens while its reader skips little."""

    def __init__(self, uri: str, files: FileSet) -> None:
        self.uri = uri
        self.size = files.size(uri)
        self.start = 0
        self.data = b""
        self._files = files
        self._tuning = store.tuning(uri)

    def seek(self, offset: int, count: int) -> int:
        """Returns where `offset` is in `data`, with `count` bytes after it if the file has them."""
        at = offset - self.start
        if at >= 0 and min(count, self.size - offset) <= len(self.data) - at:
            return at
        gap = self._tuning.read_gap
        ahead = max(_LEAST_BYTES, min(gap // 16, _MOST_GUESSED))
        if 0 <= at <= len(self.data) + gap:
            ahead = max(ahead, min(_GROWTH * len(self.data), self._tuning.read_size))
        size = min(max(count, ahead), self.size - offset)
        self.start, self.data = offset, self._files.read(self.uri, offset, size)
        return 0

    def read(self, offset: int, count: int) -> bytes:
        """Returns exactly those bytes."""
        if offset + count > self.size:
            raise cut_short(self.uri, self.size, offset + count)
        at = self.seek(offset, count)
        return self.data[at : at + count]
