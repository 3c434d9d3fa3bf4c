"""Reading local files: through the page cache when they are in it, and around it when not."""

import contextlib
import io
import mmap
import os
import sys
import threading

from fsio.errors import UnimplementedError
from fsio.plugin import MIB, Reader
from fsio.plugins import syscalls

_BLOCK = 4096
_LEAST_DIRECT_READ = MIB


class FileReader(Reader):
    """A regular file, pinned by its descriptor."""

    def __init__(self, path: str) -> None:
        self._file = io.FileIO(path)
        self._direct: io.FileIO | None = None
        self._may_go_direct = syscalls.LINUX
        self._lock = threading.Lock()
        self.stat = syscalls.describe(os.fstat(self._file.fileno()))

    def readinto(self, offset: int, buffer: memoryview) -> int:
        if len(buffer) >= _LEAST_DIRECT_READ and self._may_go_direct:
            try:
                if self._read_uncached(offset, buffer):
                    return len(buffer)
            except OSError:  # Not every filesystem can. A real fault will recur below.
                self._may_go_direct = False
        return syscalls.read_at(self._file, offset, buffer)

    def _read_uncached(self, offset: int, buffer: memoryview) -> bool:
        """Fills `buffer` with O_DIRECT, if the range is cold and lines up with it in memory."""
        import ctypes

        if sys.platform != "linux":
            return False
        address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        if (address - offset) % _BLOCK or offset + len(buffer) > self.stat.size:
            return False
        # The probe caches its page, so a file that is read again and again ends up cached.
        with contextlib.suppress(BlockingIOError):
            os.preadv(self._file.fileno(), [buffer[:1]], offset + len(buffer) // 2, os.RWF_NOWAIT)
            return False
        with self._lock:
            if self._direct is None:
                path = syscalls.descriptor_path(self._file)
                self._direct = io.FileIO(os.open(path, os.O_RDONLY | os.O_DIRECT))
        start = -offset % _BLOCK
        stop = len(buffer) - (offset + len(buffer)) % _BLOCK
        return len(buffer) == (
            syscalls.read_at(self._direct, offset + start, buffer[start:stop])
            + syscalls.read_at(self._file, offset, buffer[:start])
            + syscalls.read_at(self._file, offset + stop, buffer[stop:])
        )

    def map(self) -> mmap.mmap | None:
        if not self.stat.size:
            return None
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)

    def close(self) -> None:
        self._file.close()
        if self._direct is not None:
            self._direct.close()


class StreamReader(Reader):
    """A pipe or a device. Its size reads as 0, and a pipe can only be read in order."""

    def __init__(self, path: str, found: os.stat_result) -> None:
        self._path = path
        self._file: io.BufferedReader | None = None
        self._position = 0
        self._lock = threading.Lock()
        self.stat = syscalls.describe(found)._replace(size=0)

    def readinto(self, offset: int, buffer: memoryview) -> int:
        with self._lock:
            if self._file is None:  # Opening a pipe waits for its writer, so not before now.
                self._file = io.BufferedReader(io.FileIO(self._path))
            if offset != self._position:
                if not self._file.seekable():
                    raise UnimplementedError("a pipe can only be read from start to end")
                self._file.seek(offset)
            count = self._file.readinto(buffer)
            self._position = offset + count
            return count

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
