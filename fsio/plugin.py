"""What a filesystem plugin supplies.

A plugin moves bytes. It makes one attempt at each call and raises an `fsio.Error` or an `OSError`;
`UnavailableError` and `DeadlineExceededError` ask for a retry. A `path` is the URI without its
`scheme://`. Every object here may be called from several threads at once.
"""

import abc
import contextlib
import mmap
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from fsio.counters import Counters
from fsio.errors import Error, InvalidArgumentError, UnimplementedError

Bytes = bytes | bytearray | memoryview
"""Flat bytes. A memoryview is one-dimensional, contiguous and of format `B`."""

MIB = 1 << 20

TEMPORARY = ".fsio-tmp-"
"""A plugin that must stage a write names its scratch files `path + TEMPORARY + anything`."""


@dataclass(frozen=True)
class Capabilities:
    """What the store can do. The conformance suite asserts the behaviour that these select.

    Where they differ from place to place, `FileSystem.capabilities_at` has the last word.
    """

    directories: bool = False
    """Directories are real: a write needs its parent, and a name is a file or a directory."""
    atomic_rename: bool = False
    """`rename` moves a file or a directory in one step."""
    append: bool = False
    """`append` extends a file in place."""
    conditional_writes: bool = False
    """`create_only` and `if_version` hold against racing writers."""
    writable: bool = True
    hashes: bool = False
    """`Stat.sha256` may be given, and `verify` then checks it."""
    local: bool = False
    """This machine's system serves and caches the files, so fsio adds no cache or large buffer."""


@dataclass(frozen=True)
class Tuning:
    """How to cut large transfers for this store."""

    concurrency: int = 8
    """Requests worth having in flight."""
    read_size: int = 8 * MIB
    read_gap: int = MIB
    """Unwanted bytes that cost less to read than a second request. Read-ahead is 16 times this."""
    part_size: int = 8 * MIB
    """The least size of every part of an upload but the last."""
    max_parts: int = 10_000
    stream_part_size: int = 0
    """A larger `part_size` for files of unknown size, on a store where parts cannot grow."""
    bytes_per_thread: int = 1
    """The least work that is worth a thread beyond one for each core."""
    rewrite_seconds: float = 0.0
    """The least time that the store wants between two writes of one name."""
    stream_size: int = 0
    """About the most bytes that neighbouring reads should take in one `Reader.streaming`."""

    def __post_init__(self) -> None:
        if self.concurrency < 1:
            raise InvalidArgumentError("`concurrency` must be at least 1")

    def workers(self, size: int) -> int:
        """Returns how many threads to move `size` bytes on."""
        return min(self.concurrency, max(os.cpu_count() or 1, size // self.bytes_per_thread))


class Stat(NamedTuple):
    """Facts about one file or directory."""

    size: int
    is_dir: bool = False
    mtime_ns: int = 0
    version: str = ""
    """Changes whenever the content does."""
    mode: int | None = None
    """The permission bits, where the store has them."""
    sha256: str | None = None
    """The content's hash in hexadecimal, where the store publishes one."""


class Entry(NamedTuple):
    """One name in a listing, relative to the listed directory and with no trailing slash."""

    name: str
    is_dir: bool
    is_link: bool = False
    stat: Stat | None = None
    """Given where the listing holds it anyway."""


@dataclass(frozen=True)
class WriteOptions:
    """The terms of one write."""

    create_only: bool = False
    """Fail with `AlreadyExistsError` if the name is taken."""
    if_version: str | None = None
    """Fail with `AbortedError` unless the file exists and has this version."""
    durable: bool = False
    """Do not return until the content and the name would survive a power cut."""
    size: int | None = None
    """The final size, if it is known."""
    mode: int | None = None
    """The permission bits for a new file, so that a copy is as private as its source."""
    heir_of: str | None = None
    """A file in the same folder, whose owner and access list the new one takes, with `mode`."""
    replace_link: bool = False
    """Take the place of a symbolic link at this name, and leave what it leads to alone."""
    unwatched: bool = False
    """Nobody else looks at this new name until the write has ended, so it need not be staged."""
    token: str = field(default_factory=lambda: os.urandom(16).hex(), compare=False, repr=False)
    """The same in every attempt at this write, which tells it from others after a lost reply."""


class Reader(abc.ABC):
    """One version of one file. It has no cursor."""

    stat: Stat

    @abc.abstractmethod
    def readinto(self, offset: int, buffer: memoryview) -> int:
        """Fills `buffer` from `offset`. The count is short only where the file ends.

        Raises `AbortedError` if this version can no longer be read.
        """

    def streaming(self, stop: int) -> contextlib.AbstractContextManager[object]:
        """A hint: inside the block, this thread reads on to `stop`, so one request may serve."""
        return contextlib.nullcontext()

    def map(self) -> mmap.mmap | None:
        """Maps the whole file copy-on-write, if the store can. The mapping outlives `close`."""
        return None

    def close(self) -> None:  # noqa: B027
        """Releases what the reader holds."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Upload(abc.ABC):
    """A file under construction. Nothing shows at its name until `commit`."""

    in_order = False
    """Whether a part that comes before its turn costs a copy, in memory or on the local disk."""

    def wait_for_turn(self, index: int) -> None:  # noqa: B027
        """With `in_order`, waits for the parts before `index`, which other threads have in hand."""

    def takes_larger_parts(self) -> bool:
        """Whether parts may be larger than those before. It is asked only of a long stream."""
        return True

    @abc.abstractmethod
    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        """Stores part `index` (from 0), which is `data` joined and starts at byte `offset`.

        Parts come in any order and may be sent again. `data` is not kept after the call.
        """

    @abc.abstractmethod
    def commit(self) -> None:
        """Publishes the parts as one file, if the `WriteOptions` allow."""

    @abc.abstractmethod
    def abort(self) -> None:
        """Discards whatever was not published. Safe to repeat, and after a failed `commit`."""


class FileSystem(abc.ABC):
    """One URI scheme: seven required primitives, and five that a store may do better itself."""

    capabilities = Capabilities()
    tuning = Tuning()
    counters = Counters()
    """The figures of `fsio.metrics`. fsio sets this to the scheme's own before the first call."""
    retry_deadline: float | None = None
    """The user's limit on retries, in seconds. fsio sets this too."""
    counts_requests = False
    """Whether the plugin calls `counters.add("requests")`. If not, each primitive counts as one."""

    @abc.abstractmethod
    def stat(self, path: str) -> Stat:
        """Describes a file or directory."""

    @abc.abstractmethod
    def list(self, path: str, prefix: str = "") -> Iterator[Entry]:
        """Yields the children of a directory whose names start with `prefix`, in any order."""

    @abc.abstractmethod
    def open(self, path: str) -> Reader:
        """Pins the current version of a file for reading."""

    @abc.abstractmethod
    def upload(self, path: str, options: WriteOptions) -> Upload:
        """Starts writing a file in parts."""

    @abc.abstractmethod
    def delete(self, paths: Sequence[str]) -> dict[str, Error]:
        """Deletes files, and returns the failures by path.

        Only a store with real directories must report a missing file, or a directory, as one.
        """

    @abc.abstractmethod
    def mkdir(self, path: str) -> None:
        """Creates one directory."""

    @abc.abstractmethod
    def rmdir(self, path: str) -> None:
        """Removes one empty directory."""

    def pin(self, path: str) -> str:
        """In a store that has revisions, returns a path that stays on the current one."""
        return path

    def capabilities_at(self, path: str) -> Capabilities:
        """Returns those of `capabilities` that are known to hold for the file `path`.

        It is asked only before a write, so it may try things out in the folder of `path`, once.
        """
        return self.capabilities

    def put(self, path: str, data: Sequence[Bytes], options: WriteOptions) -> None:
        """Writes a whole file of at most one part."""
        upload = self.upload(path, options)
        try:
            upload.write(0, 0, data)
            upload.commit()
        except BaseException:
            upload.abort()
            raise

    def list_tree(self, path: str, prefix: str = "") -> Iterator[Entry]:
        """Yields the files and directory markers at any depth, with names such as `a/b`.

        Without it, fsio lists one directory after another.
        """
        raise UnimplementedError("this store has no flat listing")

    def rename(self, source: str, target: str, overwrite: bool) -> None:
        """Moves a file or directory in one step. Without it, fsio copies and deletes."""
        raise UnimplementedError("this store cannot rename")

    def copy(self, source: str, target: str, options: WriteOptions, share: bool = False) -> None:
        """Copies a file inside the store. Without it, fsio reads and writes.

        With `share`, neither file will ever change in place, so a hard link will do.
        """
        raise UnimplementedError("this store cannot copy")

    def append(self, path: str, data: Bytes) -> None:
        """Extends a file in place, creating it if need be. Without it, fsio rewrites the file."""
        raise UnimplementedError("this store cannot append")
