"""The system calls of the local plugin. Each has a plain path for systems that lack it."""

import contextlib
import errno
import io
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from fsio.plugin import MIB, Bytes
from fsio.plugins import windows

if sys.platform != "win32":
    import fcntl

LINUX = sys.platform == "linux" and os.path.isdir("/proc/self/fd")
WINDOWS = sys.platform == "win32"
HAS_FLOCK = sys.platform != "win32"
HAS_VECTORED_IO = hasattr(os, "preadv")

BLOCK = 4096
THREADS = min(16, max(12, os.cpu_count() or 1))

_LEAST_DIRECT = MIB
_MAX_VECTORS = 1024
_KERNEL_ENOTSUPP = 524  # Not meant to leave Linux, but Cray DVS and NFS let it.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, _KERNEL_ENOTSUPP}
_NO_LINK = _UNSUPPORTED | {errno.EPERM, errno.EACCES, errno.EMLINK, errno.EXDEV}
REFUSALS = _NO_LINK | {errno.ESPIPE}
"""The ways in which a mount says that it does not do what was asked."""
_SYNC_FILE_RANGE_WRITE = 2
_ACCESS_LIST = "system.posix_acl_access"

_cursor_lock = threading.Lock()


def open_to_read(path: str) -> io.FileIO:
    """Opens a file, which others may still replace or delete."""
    return io.FileIO(path, opener=windows.open_shared if WINDOWS else None)


def replace(source: str, target: str) -> None:
    """Renames over whatever has the name, even if that is being read."""
    (windows.replace if WINDOWS else os.replace)(source, target)


def read_at(file: io.FileIO, offset: int, buffer: memoryview) -> int:
    """Fills `buffer` from `offset`, stopping short only at the end of the file."""
    done = 0
    while done < len(buffer):
        if HAS_VECTORED_IO:
            count = os.preadv(file.fileno(), [buffer[done:]], offset + done)
        else:
            with _cursor_lock:
                file.seek(offset + done)
                count = file.readinto(buffer[done:]) or 0
        if not count:
            break
        done += count
    return done


def write_at(file: io.FileIO, offset: int, data: Sequence[Bytes]) -> None:
    """Writes all of `data`, joined, at `offset`."""
    pending = [piece for piece in data if len(piece)]
    first = 0
    while first < len(pending):
        if HAS_VECTORED_IO:
            count = os.pwritev(file.fileno(), pending[first : first + _MAX_VECTORS], offset)
        else:
            with _cursor_lock:
                file.seek(offset)
                count = file.write(pending[first])
        offset += count
        while count and count >= len(pending[first]):
            count -= len(pending[first])
            first += 1
        if count:
            pending[first] = memoryview(pending[first])[count:]


def inherit(file: io.FileIO, path: str, mode: int) -> None:
    """Gives `file` that mode, and the owner and access list of `path`, as far as it can."""
    if not hasattr(os, "fchown"):
        return
    with contextlib.suppress(OSError):  # Some mounts have no modes, and `path` may have gone.
        old = os.stat(path)
        for owner in (old.st_uid, -1):
            with contextlib.suppress(OSError):
                os.fchown(file.fileno(), owner, old.st_gid)
                break
        if os.fstat(file.fileno()).st_gid != old.st_gid:  # Its group gets no more than all do.
            mode &= ~0o070 | mode << 3
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                os.removexattr(file.fileno(), _ACCESS_LIST)
            with contextlib.suppress(OSError):
                os.setxattr(file.fileno(), _ACCESS_LIST, os.getxattr(path, _ACCESS_LIST))
        os.fchmod(file.fileno(), mode)


def reserve(file: io.FileIO, size: int) -> None:
    """Allocates the file's blocks ahead, which speeds up write-back. Only a hint."""
    if LINUX:
        _libc("fallocate64")(file.fileno(), 0, 0, size)


def start_writeback(file: io.FileIO, offset: int, size: int) -> None:
    """Starts sending a range to the disk, so that the final sync has little left. Only a hint."""
    if LINUX:
        _libc("sync_file_range")(file.fileno(), offset, size, _SYNC_FILE_RANGE_WRITE)


@cache
def _libc(name: str) -> Callable[[int, int, int, int], object]:
    import ctypes

    function = getattr(ctypes.CDLL(None), name, None)
    if function is None:
        return lambda *_: None
    function.argtypes = [ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64]
    return function  # type: ignore[no-any-return]


def sync_file(file: io.FileIO) -> None:
    """Makes the content durable, unless the mount says that it has no way to."""
    if sys.platform == "darwin":  # There, fsync stops at the drive's cache.
        with _unless_unsupported():
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
    with _unless_unsupported():
        os.fsync(file.fileno())


def sync_directory(path: str) -> None:
    """Makes the names in a directory durable, where the system lets us open and sync one."""
    try:
        descriptor = os.open(path or ".", os.O_RDONLY)
    except PermissionError:
        return
    try:
        with _unless_unsupported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_nameless(directory: str, mode: int) -> io.FileIO | None:
    """Creates a file that vanishes with this process unless it is linked, if the system can."""
    if sys.platform == "linux" and LINUX:
        with _unless_unsupported(errno.EISDIR):
            return io.FileIO(os.open(directory, os.O_TMPFILE | os.O_WRONLY, mode), "w")
    return None


def link_nameless(file: io.FileIO, target: str) -> None:
    """Gives a file from `open_nameless` a name that must be free."""
    # Any src_dir_fd selects linkat, the only form that follows the /proc link.
    os.link(_descriptor_path(file), target, src_dir_fd=file.fileno(), follow_symlinks=True)


def is_worth_direct(buffer: Bytes) -> bool:
    """Whether so many bytes are best moved around the page cache, and may be."""
    return LINUX and len(buffer) >= _LEAST_DIRECT and not memoryview(buffer).readonly


def lines_up(buffer: Bytes, offset: int) -> bool:
    """Whether the disk could move `buffer` to or from `offset` itself, with no page cache."""
    return is_worth_direct(buffer) and (_address(buffer) - offset) % BLOCK == 0


def copy(target: memoryview, source: memoryview) -> None:
    """Puts `source` at the start of `target`, while other threads run."""
    import ctypes

    if source:
        ctypes.memmove(_address(target), _address(source), min(len(source), len(target)))


def _address(buffer: Bytes) -> int:
    import ctypes

    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def reopen_direct(file: io.FileIO) -> io.FileIO:
    """Opens the same file for whole blocks that line up. Not every filesystem can."""
    direct = getattr(os, "O_DIRECT", 0)
    flags = direct | (os.O_WRONLY if file.writable() else os.O_RDONLY)
    return io.FileIO(os.open(_descriptor_path(file), flags), file.mode)


def direct_turns() -> threading.Semaphore:
    """Admits half of a transfer's threads to the disk, so that the rest are ready to follow.

    A virtual disk reports its requests done in batches, and would idle while every thread computed.
    """
    return threading.Semaphore(THREADS // 2)


def _descriptor_path(file: io.FileIO) -> str:
    """A path to the very file that is open, whatever has become of its name. Linux only."""
    return f"/proc/self/fd/{file.fileno()}"


def link(source: str, target: str) -> bool:
    """Makes a hard link at a name that must be free. False where that cannot be done."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno in _NO_LINK:
            return False
        raise
    return True


def rename_new(source: str, target: str) -> None:
    """Renames, unless `target` exists. Safe against races wherever hard links are."""
    if stat.S_ISREG(os.lstat(source).st_mode) and link(source, target):
        try:
            os.unlink(source)
        except PermissionError:
            os.unlink(target)
            raise
    elif os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    else:
        os.rename(source, target)


def try_lock(file: io.FileIO) -> bool:
    """Takes the exclusive lock of `file` until that is closed, if there is one and it is free."""
    if HAS_FLOCK:
        with contextlib.suppress(BlockingIOError), _unless_unsupported(errno.ENOLCK):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    """Holds the exclusive lock of the file that is at `path`, on filesystems that have locks."""
    if not HAS_FLOCK:
        yield
        return
    while True:
        # NFS gives exclusive locks only on files that are open for writing.
        with io.FileIO(path, "r+" if os.access(path, os.W_OK) else "r") as file:
            with _unless_unsupported(errno.ENOLCK):
                fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    yield
                    return
            finally:
                with _unless_unsupported(errno.ENOLCK):  # A forked child would keep it otherwise.
                    fcntl.flock(file, fcntl.LOCK_UN)


@contextlib.contextmanager
def _unless_unsupported(*also: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED and error.errno not in also:
            raise
