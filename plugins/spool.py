"""A temporary file for stores that can only send or receive a whole object, in order."""

import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import BinaryIO

from fsio.plugin import Bytes


class Spool:
    """Scratch space on the local disk with no cursor. Safe across threads."""

    def __init__(self) -> None:
        # Not a NamedTemporaryFile, which Windows lets nobody else open.
        descriptor, self.path = tempfile.mkstemp(prefix="fsio-spool-")
        self._file = os.fdopen(descriptor, "r+b")
        self._lock = threading.Lock()
        self._delete = weakref.finalize(self, _delete, self._file, self.path, os.getpid())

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
        self._delete()


def _delete(file: BinaryIO, path: str, owner: int) -> None:
    with contextlib.suppress(OSError):
        file.close()
    if os.getpid() == owner:  # A forked child leaves its parent's file alone.
        with contextlib.suppress(OSError):
            os.unlink(path)
