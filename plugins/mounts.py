"""What each mounted filesystem can do, found out from its name and by the first write to it."""

import contextlib
import io
import os
import re
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fsio.plugin import TEMPORARY, Stat
from fsio.plugins import syscalls

# One host cannot see whether its locks and caches agree with another's, so those go by name.
_COHERENT = re.compile(
    "apfs|bcachefs|btrfs|ceph|erofs|ext[234]|f2fs|hfs|jfs|overlay|ramfs|rootfs|tmpfs|ufs|xfs|zfs"
)
_ESCAPE = re.compile(r"\\([0-7]{3})")


class Mount(NamedTuple):
    """The defaults suit any filesystem that can rename."""

    has_conditions: bool = False
    """Hard links and locks work, and hold between all the hosts that have it mounted."""
    in_order: bool = False
    """A write that is not at the end of its file fails, or costs a local copy of the file."""
    renames: bool = True
    appends: bool = True
    links: bool = True
    needs_sync: bool = True
    """On gcsfuse a close is durable, and a sync would cost one of its few turns at streaming."""


class Row(NamedTuple):
    """A line of the system's table of mounts."""

    folder: str = ""
    source: str = ""
    kind: str = ""
    options: str = ""

    @property
    def is_fuse(self) -> bool:
        return self.kind.partition(".")[0] in ("fuse", "macfuse")


_rows: dict[int, Row] = {}
_by_device: dict[int, Mount] = {}


def row_of(path: str, device: int) -> Row:
    """Names the mount that has `path`, which is on that device. It writes nothing."""
    if device not in _rows:
        real = Path(os.path.realpath(path))
        above = [row for row in _table() if real.is_relative_to(row.folder)]
        _rows[device] = max(reversed(above), key=lambda row: len(row.folder), default=Row())
    return _rows[device]


def describe(path: str, found: os.stat_result) -> Stat:
    """Converts the system's record of a file."""
    is_dir = stat.S_ISDIR(found.st_mode)
    # FUSE's inode numbers can change under a file, so they count only where the clock is coarse.
    is_timed = found.st_mtime_ns % 10**9 and fuse_kind(path, found)
    version = f"{0 if is_timed else found.st_ino}-{found.st_mtime_ns}-{found.st_size}"
    mode = found.st_mode & 0o777 if stat.S_ISREG(found.st_mode) else None
    return Stat(0 if is_dir else found.st_size, is_dir, found.st_mtime_ns, version, mode)


def fuse_kind(path: str, found: os.stat_result) -> str | None:
    """Returns a name such as `fuse.rclone` if a file is on FUSE. A disk costs no look-up."""
    is_stored = stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode)
    if sys.platform != "linux" or os.major(found.st_dev) or not is_stored:
        return None
    row = row_of(path, found.st_dev)
    return row.kind if row.is_fuse else None


def of(path: str) -> Mount:
    """Describes the mount that has the file `path`, or would have it. It may write beside it."""
    folder = os.path.dirname(path) or os.curdir
    try:
        device = os.stat(folder).st_dev
        if device not in _by_device:
            _by_device[device] = _examine(folder, row_of(folder, device))
    except OSError:  # The write that is to follow will say why.
        return Mount()
    return _by_device[device]


def _examine(folder: str, row: Row) -> Mount:
    if row.source == "mountpoint-s3":  # By default it would not let a trial file be deleted.
        return Mount(in_order=True, renames=False, appends=False)
    if row.kind == "fuse.gcsfuse":
        return Mount(in_order=True, needs_sync=False)
    has_flock = row.kind == "lustre" and "flock" in row.options.split(",")
    return _try_out(folder, bool(has_flock or _COHERENT.fullmatch(row.kind)), row.is_fuse)


def _try_out(folder: str, is_coherent: bool, is_fuse: bool) -> Mount:
    """FUSE is written in order without asking, as it may take any order only by a local copy."""
    name = os.path.join(folder, TEMPORARY + os.urandom(6).hex())
    linked, moved = f"{name}l", f"{name}m"
    try:
        with io.FileIO(name, "x") as file:
            file.write(b".")
            in_order = is_fuse or not _works(lambda: syscalls.write_at(file, 0, [b"."]))
        links = not is_fuse and _works(lambda: os.link(name, linked))
        is_sound = is_coherent and links and _locks(name)
        appends = _works(lambda: _append(name))
        renames = _works(lambda: os.replace(name, moved))
        return Mount(is_sound and renames and not in_order, in_order, renames, appends, links)
    finally:
        for made in (name, linked, moved):
            with contextlib.suppress(OSError):
                os.unlink(made)


def _works(action: Callable[[], object]) -> bool:
    """Any error but a refusal says nothing about the mount, so it is raised."""
    try:
        action()
    except OSError as error:
        if error.errno not in syscalls.REFUSALS:
            raise
        return False
    return True


def _locks(path: str) -> bool:
    with io.FileIO(path, "r") as one, io.FileIO(path, "r") as other:
        return syscalls.try_lock(one) and not syscalls.try_lock(other)


def _append(path: str) -> None:
    with io.FileIO(path, "a") as file:
        file.write(b".")


def _table() -> list[Row]:
    """Later rows hide earlier ones."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            return _parse_linux(os.fsdecode(Path("/proc/self/mounts").read_bytes()))
        if sys.platform != "win32":
            import subprocess

            listed = subprocess.run("/sbin/mount", capture_output=True)
            return _parse_bsd(os.fsdecode(listed.stdout))
    return []


def _parse_linux(text: str) -> list[Row]:
    return [
        Row(_ESCAPE.sub(lambda code: chr(int(code[1], 8)), folder), source, kind, options)
        for source, folder, kind, options in re.findall(r"^(\S*) (\S+) (\S+) (\S+)", text, re.M)
    ]


def _parse_bsd(text: str) -> list[Row]:
    found = re.findall(r"^(.*?) on (.*) \((\w+)[^(]*$", text, re.M)
    return [Row(folder, source, kind) for source, folder, kind in found]
