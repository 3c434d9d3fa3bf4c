"""A temporary file for stores that can only send or receive a whole object, in order."""

import tempfile
import threading
from collections.abc import Sequence

from fsio.plugin import Bytes


class Spool:
    """Scratch space on the local disk with no cursor. Safe across threads."""

    def __init__(self) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="fsio-spool-")  # noqa: SIM115
        self._lock = threading.Lock()
        self.path = self._file.name

    def write(self, offset: int, data: Sequence[Bytes]) -> None:
        """Stores `data`, joined, at `offset`."""
        with self._lock:
            self._file.seek(offset)
            for piece in data:
                self._file.write(piece)
            self._file.flush()

    def readinto(self, offset: int, buffer: memoryview) -> int:
        """Fills `buffer` from `offset`, as far as the content goes."""
        with self._lock:
            self._file.seek(offset)
            count: int = self._file.readinto(buffer)
            return count

    def close(self) -> None:
        """Deletes the content."""
        self._file.close()
