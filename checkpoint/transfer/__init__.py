"""The one engine that moves and checksums byte ranges, for every format and scheme."""

import threading
from collections.abc import Callable

Progress = Callable[[int, int], object]
"""Called with the bytes done and the bytes in all, from any thread but one at a time."""


class Meter:
    """Adds up the work of several threads for a `Progress` callback."""

    def __init__(self, progress: Progress | None, total: int = 0) -> None:
        self.total = total
        self._progress = progress
        self._done = 0
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        """Reports `count` more bytes."""
        if self._progress is not None:
            with self._lock:
                self._done += count
                self._progress(self._done, self.total)
