"""Reading local files: through the page cache when they are in it, and around it when not."""

import contextlib
import errno
import io
import mmap
import os
import threading
from collections import defaultdict

from fsio import buffers
from fsio.errors import AbortedError, UnimplementedError
from fsio.plugin import MIB, TEMPORARY, Reader
from fsio.plugins import mounts, syscalls

_STEP = 4 * MIB
_scratch = threading.local()


class FileReader(Reader):
    """A regular file, pinned by its descriptor."""

    def __init__(self, path: str) -> None:
        self._file = syscalls.open_to_read(path)
        self._path = path
        self.stat = mounts.describe(path, os.fstat(self._file.fileno()))
        # By process: a forked child may inherit its parent's turns taken.
        self._turns: dict[int, threading.Semaphore] = defaultdict(syscalls.direct_turns)

    def readinto(self, offset: int, buffer: memoryview) -> int:
        if syscalls.is_worth_direct(buffer) and offset + len(buffer) <= self.stat.size:
            with contextlib.suppress(OSError):  # A real fault will recur below.
                if not self._is_cached(offset + len(buffer) // 2):
                    is_lined_up = syscalls.lines_up(buffer, offset)
                    return (self._read_direct if is_lined_up else self._read_via)(offset, buffer)
        try:
            return syscalls.read_at(self._file, offset, buffer)
        except OSError as error:
            if error.errno == errno.EIO:
                return self._read_afresh(offset, buffer)
            if error.errno not in (errno.ESTALE, errno.ENOENT):
                raise
        with contextlib.suppress(OSError):  # A listing tells a mount what another host has done.
            os.listdir(os.path.dirname(self._path) or os.curdir)
        raise _replaced()

    def _read_afresh(self, offset: int, buffer: memoryview) -> int:
        """On rclone and s3fs-fuse, a descriptor that a replacement has overlapped gives EIO."""
        with contextlib.suppress(FileNotFoundError), FileReader(self._path) as fresh:
            if fresh.stat.version == self.stat.version:
                return syscalls.read_at(fresh._file, offset, buffer)
        raise _replaced()

    def _is_cached(self, offset: int) -> bool:
        """The probe caches its page, so a file that is read again and again ends up cached."""
        try:
            os.preadv(self._file.fileno(), [bytearray(1)], offset, getattr(os, "RWF_NOWAIT", 0))
        except BlockingIOError:
            return False
        return True

    def _read_direct(self, offset: int, buffer: memoryview) -> int:
        start = -offset % syscalls.BLOCK
        stop = len(buffer) - (offset + len(buffer)) % syscalls.BLOCK
        with syscalls.reopen_direct(self._file) as direct, self._turns[os.getpid()]:
            return (
                syscalls.read_at(direct, offset + start, buffer[start:stop])
                + syscalls.read_at(self._file, offset, buffer[:start])
                + syscalls.read_at(self._file, offset + stop, buffer[stop:])
            )

    def _read_via(self, offset: int, buffer: memoryview) -> int:
        """Copying from memory that lines up costs far less than filling the page cache."""
        if not hasattr(_scratch, "pages"):
            _scratch.pages = buffers.allocate(_STEP + 2 * MIB)  # Whole huge pages.
        room, done = _scratch.pages[offset % syscalls.BLOCK :], 0
        for start in range(0, len(buffer), _STEP):
            part = room[: min(len(buffer) - start, _STEP)]
            if len(part) < 2 * syscalls.BLOCK:
                count = syscalls.read_at(self._file, offset + start, part)
            else:
                count = self._read_direct(offset + start, part)
            syscalls.copy(buffer[start:], part[:count])
            done += count
        return done

    def map(self) -> mmap.mmap | None:
        if not self.stat.size:
            return None
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # rclone repeats here the error of a read.
            self._file.close()


class UnpinnedReader(FileReader):
    """A file on rclone's mount, where a descriptor reads whatever has the file's name by then."""

    def __init__(self, path: str) -> None:
        super().__init__(os.path.abspath(path))

    def readinto(self, offset: int, buffer: memoryview) -> int:
        try:
            return super().readinto(offset, buffer)
        finally:
            os.path.lexists(self._path + TEMPORARY + os.urandom(6).hex())  # Waits for any rename.
            if not self._is_current():
                raise _replaced() from None

    def _is_current(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return mounts.describe(self._path, os.stat(self._path)).version == self.stat.version
        return False

    def map(self) -> None:
        """A mapping would show the next version too."""


def _replaced() -> AbortedError:
    """ESTALE has a load start again, even where the mount still shows the old index."""
    error = AbortedError("the file was replaced or deleted while being read")
    error.errno = errno.ESTALE
    return error


class StreamReader(Reader):
    """A pipe or a device. Its size reads as 0, and a pipe can only be read in order."""

    def __init__(self, path: str, found: os.stat_result) -> None:
        self._path = path
        self._file: io.BufferedReader | None = None
        self._position = 0
        self._lock = threading.Lock()
        self.stat = mounts.describe(path, found)._replace(size=0)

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
