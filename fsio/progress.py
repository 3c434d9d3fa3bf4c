"""Telling a caller how far a transfer has come."""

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
                self._progress(self._done, max(self._done, self.total))

    def share(self, size: int) -> Progress:
        """Returns the callback for a part of the work that counts as `size` bytes."""
        told = 0

        def tell(done: int, total: int) -> None:
            nonlocal told
            reached = done * size // total if total else size
            self.advance(reached - told)
            told = reached

        return tell
