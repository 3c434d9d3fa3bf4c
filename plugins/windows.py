"""The calls by which Windows lets a file be replaced or deleted while it is being read."""

import contextlib
import errno
import os
import stat
import struct
import sys

from fsio import parallel
from fsio.plugin import TEMPORARY

_SHARE_ALL = 7  # Reading, writing and deleting.
_DELETE = 0x10000
_RENAME_INFO_EX = 22
_REPLACE_AS_POSIX = 3
_BRIEF_WAITS = (0.001, 0.004, 0.016, 0.064)
_LONG_WAITS = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2)


def open_shared(path: str, flags: int) -> int:
    """An `opener` for reading. Python's own would keep everyone from renaming the file."""
    if sys.platform != "win32":
        return os.open(path, flags)
    import _winapi
    import msvcrt

    handle = _winapi.CreateFile(
        path, _winapi.GENERIC_READ, _SHARE_ALL, 0, _winapi.OPEN_EXISTING, 0, 0
    )
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)


def replace(source: str, target: str) -> None:
    """As `os.replace` on other systems. It waits for a program, such as a scanner, to let go."""
    if _is_folder(source) and _is_folder(target) and not os.path.samefile(source, target):
        os.rmdir(target)
    for pause in _BRIEF_WAITS:
        if _replace_in_one_step(source, target):
            return
        parallel.sleep(pause)
    for pause in _LONG_WAITS:
        if _replace_in_one_step(source, target) or _replace_in_two_steps(source, target):
            return
        parallel.sleep(pause)
    raise PermissionError(errno.EACCES, "it is protected, or another program holds it open")


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _replace_in_one_step(source: str, target: str) -> bool:
    try:
        os.replace(source, target)
    except PermissionError:
        if os.path.isdir(target):
            raise
        return _rename_as_posix(source, target)
    return True


def _rename_as_posix(source: str, target: str) -> bool:
    """Works over an open file, on NTFS since Windows 10."""
    if sys.platform != "win32":
        return False
    import _winapi
    import ctypes

    name = os.path.abspath(target).encode("utf-16-le", "surrogatepass")
    request = struct.pack("IPI", _REPLACE_AS_POSIX, 0, len(name)) + name + bytes(4)
    try:
        handle = _winapi.CreateFile(source, _DELETE, _SHARE_ALL, 0, _winapi.OPEN_EXISTING, 0, 0)
    except PermissionError:
        return False
    try:
        set_information = ctypes.WinDLL("kernel32").SetFileInformationByHandle
        return bool(
            set_information(ctypes.c_void_p(handle), _RENAME_INFO_EX, request, len(request))
        )
    finally:
        _winapi.CloseHandle(handle)


def _replace_in_two_steps(source: str, target: str) -> bool:
    """Elsewhere an open file can only be moved aside, and for an instant nothing has its name."""
    aside = target + TEMPORARY + os.urandom(6).hex()
    try:
        if not os.lstat(target).st_mode & stat.S_IWRITE:
            return False
        os.rename(target, aside)
    except (FileNotFoundError, PermissionError):
        return False
    try:
        os.rename(source, target)
    except (FileExistsError, PermissionError):
        return False
    finally:
        with contextlib.suppress(OSError):
            if os.path.lexists(target):
                os.unlink(aside)
            else:
                os.rename(aside, target)
    return True
