"""Files at any URI. Checkpoints are in `fsio.checkpoint`, and models in `fsio.runtime`."""

from typing import TYPE_CHECKING

from fsio import lazy
from fsio.errors import (
    AbortedError,
    AlreadyExistsError,
    CancelledError,
    Code,
    DataLossError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    IsDirectoryError,
    NotDirectoryError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
    UnknownError,
)

if TYPE_CHECKING:
    from fsio.caches import clear_caches
    from fsio.counters import metrics
    from fsio.directories import (
        exists,
        isdir,
        listdir,
        makedirs,
        mkdir,
        remove,
        rmdir,
        rmtree,
        scandir,
        stat,
        walk,
    )
    from fsio.moving import copy, rename
    from fsio.patterns import glob
    from fsio.plugin import Entry, Stat
    from fsio.reading import RandomAccessFile, open_random_access, read_bytes
    from fsio.registry import configure, register, schemes
    from fsio.streams import open
    from fsio.uris import safe_join
    from fsio.writing import write_bytes

__version__ = "0.1.0"

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "CancelledError",
    "Code",
    "DataLossError",
    "DeadlineExceededError",
    "Entry",
    "Error",
    "FailedPreconditionError",
    "InternalError",
    "InvalidArgumentError",
    "IsDirectoryError",
    "NotDirectoryError",
    "NotFoundError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "RandomAccessFile",
    "ResourceExhaustedError",
    "Stat",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "clear_caches",
    "configure",
    "copy",
    "exists",
    "glob",
    "isdir",
    "listdir",
    "makedirs",
    "metrics",
    "mkdir",
    "open",
    "open_random_access",
    "read_bytes",
    "register",
    "remove",
    "rename",
    "rmdir",
    "rmtree",
    "safe_join",
    "scandir",
    "schemes",
    "stat",
    "walk",
    "write_bytes",
]

# Each of these is imported on first use, which keeps `import fsio` to a few milliseconds.
_NAMES_BY_MODULE = {
    "caches": "clear_caches",
    "counters": "metrics",
    "directories": "exists isdir listdir makedirs mkdir remove rmdir rmtree scandir stat walk",
    "moving": "copy rename",
    "patterns": "glob",
    "plugin": "Entry Stat",
    "reading": "RandomAccessFile open_random_access read_bytes",
    "registry": "configure register schemes",
    "streams": "open",
    "uris": "safe_join",
    "writing": "write_bytes",
}

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy.exports(globals(), _NAMES_BY_MODULE)
