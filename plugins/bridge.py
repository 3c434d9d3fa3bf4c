"""Any fsspec filesystem: one that was registered, or that of a scheme which no plugin claims.

Only fsspec's single-file calls are used: the others expand patterns, or publish a failed write.
"""

import contextlib
import datetime
import os
import posixpath
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fsio import errors, parallel, registry
from fsio.plugin import (
    MIB,
    TEMPORARY,
    Bytes,
    Capabilities,
    Entry,
    FileSystem,
    Reader,
    Stat,
    Upload,
    WriteOptions,
)
from fsio.plugins import syscalls
from fsio.plugins.spool import Spool

if TYPE_CHECKING:
    from fsio.plugins.bridge_clients import Client, Clients

_WITH_REAL_DIRECTORIES = {"adl", "dbfs", "file", "ftp", "hdfs", "sftp", "smb", "webdav", "webhdfs"}
# Each fsspec backend has its own names for these.
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "modificationTime", "updated", "created")
_TAG_KEYS = ("generation", "ETag", "etag", "version_id", "sha")
_HINT_KEYS = ("ino", "modify", *_TIME_KEYS)
_BY_STATUS: dict[object, type[errors.Error]] = {
    401: errors.UnauthenticatedError,
    403: errors.PermissionDeniedError,
    404: errors.NotFoundError,
    **dict.fromkeys([408, 429, 500, 502, 503, 504], errors.UnavailableError),
}


def for_scheme(scheme: str, /, **options: Any) -> FileSystem:
    """Returns the filesystem for a scheme that has no plugin."""
    if scheme in ("http", "https"):
        from fsio.plugins.http import HTTPFileSystem

        return HTTPFileSystem(scheme, **options)
    import fsspec

    if scheme not in fsspec.registry and scheme not in fsspec.available_protocols():
        ours = registry.schemes()
        others = sorted(set(fsspec.available_protocols()) - set(ours))
        known = f"{', '.join(ours)} and, through fsspec, {', '.join(others)}"
        raise errors.UnimplementedError(f"unknown scheme {scheme!r}; the schemes are {known}")
    return for_backend(scheme, fsspec.get_filesystem_class(scheme), **options)


def for_backend(scheme: str, backend: object, /, **options: Any) -> FileSystem:
    """Returns the filesystem that serves `scheme` with an fsspec class or object."""
    from fsio.plugins import bridge_buckets as buckets
    from fsio.plugins.bridge_clients import Clients

    clients = Clients(scheme, backend, options)
    if any(base.__module__ == "fsspec.implementations.sftp" for base in clients.kind.__mro__):
        from fsio.plugins.bridge_sftp import SFTPBridge

        return SFTPBridge(clients)
    libraries = {base.__module__.partition(".")[0] for base in clients.kind.__mro__}
    bridges = {
        "adlfs": buckets.AzureBridge,
        "gcsfs": buckets.GCSBridge,
        "s3fs": buckets.BucketBridge,
    }
    return next((bridges[name] for name in libraries & bridges.keys()), BridgeFileSystem)(clients)


class BridgeFileSystem(FileSystem):
    """One fsspec scheme. Conditions on a write are checked just before it, so a race can pass."""

    def __init__(self, clients: "Clients") -> None:
        self._clients = clients
        self._lock = threading.RLock()
        real = not _WITH_REAL_DIRECTORIES.isdisjoint(clients.protocols)
        self.capabilities = Capabilities(directories=real, atomic_rename=real)

    @contextlib.contextmanager
    def client(self, path: str) -> Iterator[tuple["Client", str]]:
        """Gives the client for `path`, and its name for the file. Raises only fsio's errors."""
        with _translated():
            with self._lock:
                client, name = self._clients.locate(path)
            # A blocking client may have one connection for all its calls.
            with contextlib.nullcontext() if client.async_impl else self._lock:
                yield client, name

    def stat(self, path: str) -> Stat:
        with self.client(path) as (client, name):
            return describe(client.info(name)) if name else Stat(0, is_dir=True)

    def find(self, path: str) -> Stat | None:
        """As `stat`, with None for a missing file."""
        try:
            return self.stat(path)
        except errors.NotFoundError:
            return None

    def list(self, path: str, prefix: str = "") -> Iterator[Entry]:
        if self.capabilities.directories and not self.stat(path).is_dir:
            raise errors.NotDirectoryError("this is a file, not a directory")
        try:
            with self.client(path) as (client, name):
                listing = self._children(client, name)
        except errors.NotFoundError:
            if self.capabilities.directories:
                raise
            return
        for info in listing:
            full_name = info["name"].strip("/")
            child = posixpath.basename(full_name)
            if full_name == name.strip("/") or not child.startswith(prefix):
                continue
            if _is_link(info):
                target = self.find(f"{path}/{child}")
                yield Entry(child, target is not None and target.is_dir, is_link=True)
            else:
                stat = None if info.get("size") is None else describe(info)
                yield Entry(child, info["type"] == "directory", stat=stat)

    def _children(self, client: "Client", name: str) -> Sequence[Mapping[str, Any]]:
        return [*client.ls(name, detail=True)]

    def open(self, path: str) -> Reader:
        return BridgeReader(self, path)

    def upload(self, path: str, options: WriteOptions) -> Upload:
        if path.endswith("/"):
            raise errors.IsDirectoryError("a file's name cannot end with a slash")
        if self.capabilities.directories:
            self.stat(posixpath.dirname(path))
            self.check(path, options)
        return _BridgeUpload(self, path, options)

    def check(self, path: str, options: WriteOptions) -> Stat | None:
        """Raises unless a file may be written at `path` on these terms. Describes the old one."""
        old = self.find(path)
        if old is not None and old.is_dir:
            raise errors.IsDirectoryError("this is a directory, and a file is needed")
        if old is not None and options.create_only:
            raise errors.AlreadyExistsError("this file already exists")
        if options.if_version is not None and (old is None or old.version != options.if_version):
            raise errors.AbortedError("another writer changed this file first")
        return old

    def stage(self, path: str, source: str, staged: str, options: WriteOptions) -> None:
        """Uploads the local file `source` as `staged`, which will take the place of `path`."""
        with self.client(path) as (client, _):
            self.send(client, source, staged)

    def send(self, client: "Client", source: str, name: str) -> None:
        """Uploads the local file `source`."""
        client.put_file(source, name)

    def delete(self, paths: Sequence[str]) -> dict[str, errors.Error]:
        failures = {}

        def delete_one(path: str) -> None:
            try:
                with self.client(path) as (client, name):
                    self._remove(client, name)
            except errors.Error as error:
                failures[path] = error

        workers = self.tuning.concurrency if self._clients.kind.async_impl else 1
        parallel.for_each(delete_one, paths, workers)
        return failures

    def _remove(self, client: "Client", name: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # A link may dangle.
            info = client.info(name)
            if info["type"] == "directory" and not _is_link(info):
                raise errors.IsDirectoryError("this is a directory; use rmdir")
        client.rm_file(name)

    def mkdir(self, path: str) -> None:
        excused = [] if self.capabilities.directories else [FileExistsError]
        with self.client(path) as (client, name), contextlib.suppress(*excused):
            client.mkdir(name, create_parents=not self.capabilities.directories)

    def rmdir(self, path: str) -> None:
        excused = [] if self.capabilities.directories else [FileNotFoundError]
        with self.client(path) as (client, name), contextlib.suppress(*excused):
            client.rmdir(name)

    def rename(self, source: str, target: str, overwrite: bool) -> None:
        with self.client(source) as (client, old), self.client(target) as (other, new):
            if client is not other:
                raise errors.UnimplementedError("a file cannot move between hosts in one step")
            moved = self.stat(source)
            if new.startswith(f"{old}/") and moved.is_dir:
                raise errors.InvalidArgumentError("a directory cannot be moved into itself")
            self.stat(posixpath.dirname(target))
            try:
                self.check(target, WriteOptions(create_only=not overwrite))
            except errors.IsDirectoryError:
                if not (moved.is_dir and overwrite):
                    raise
                self.rmdir(target)  # Or fsspec would move the source inside it.
            self.move(client, old, new)

    def move(self, client: "Client", old: str, new: str) -> None:
        """Renames over whatever has the name. fsspec would copy over a file on Windows."""
        is_on_windows = syscalls.WINDOWS and "file" in self._clients.protocols
        (syscalls.replace if is_on_windows else client.mv)(old, new)


class BridgeReader(Reader):
    """fsspec cannot pin a version, so each read is followed by a check that it has not changed."""

    def __init__(self, bridge: BridgeFileSystem, path: str) -> None:
        self._bridge = bridge
        self._path = path
        self.stat = bridge.stat(path)
        if self.stat.is_dir:
            raise errors.IsDirectoryError("this is a directory, and a file is needed")

    def readinto(self, offset: int, buffer: memoryview) -> int:
        count = min(len(buffer), self.stat.size - offset)
        if count <= 0:
            return 0
        try:
            with self._bridge.client(self._path) as (client, name):
                data = self._fetch(client, name, offset, offset + count)
        except (errors.InvalidArgumentError, errors.NotFoundError, errors.UnknownError):
            self._require_same()  # The range may lie outside a new version.
            raise
        self._require_same()
        if len(data) != count:
            raise errors.UnavailableError(f"got {len(data)} bytes in place of {count}")
        buffer[:count] = data
        return count

    def _fetch(self, client: "Client", name: str, start: int, end: int) -> Bytes:
        data: bytes = client.cat_file(name, start=start, end=end)
        return data

    def _require_same(self) -> None:
        self._bridge.counters.add("requests")
        if self._bridge.find(self._path) != self.stat:
            raise errors.AbortedError("the file was replaced or removed while it was being read")


class _BridgeUpload(Upload):
    """Parts gather on the local disk, since they come in any order and fsspec needs one."""

    def __init__(self, bridge: BridgeFileSystem, path: str, options: WriteOptions) -> None:
        self._bridge = bridge
        self._path = path
        self._options = options
        self._spool = Spool()
        self._suffix = TEMPORARY + os.urandom(6).hex()
        self._is_staged = self._may_have_landed = False

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        self._spool.write(offset, data)

    def commit(self) -> None:
        try:
            self._publish()
        except (errors.AbortedError, errors.AlreadyExistsError):
            if not (self._may_have_landed and self._has_landed()):
                raise
        self.abort()

    def _publish(self) -> None:
        bridge, options = self._bridge, self._options
        with bridge.client(self._path) as (client, name):
            if bridge.capabilities.directories:
                self._is_staged = True
                bridge.stage(self._path, self._spool.path, name + self._suffix, options)
                bridge.check(self._path, options)
                self._may_have_landed = True
                bridge.move(client, name + self._suffix, name)
                self._is_staged = False
            else:
                if options.create_only or options.if_version is not None:
                    bridge.check(self._path, options)
                self._may_have_landed = True
                bridge.send(client, self._spool.path, name)

    def _has_landed(self) -> bool:
        """Says whether the write that broke the condition was ours, with its reply lost."""
        size = os.path.getsize(self._spool.path)
        ours, theirs = bytearray(min(size, 8 * MIB)), bytearray(min(size, 8 * MIB))
        with contextlib.suppress(errors.NotFoundError), self._bridge.open(self._path) as reader:
            return reader.stat.size == size and all(
                reader.readinto(offset, memoryview(theirs))
                == self._spool.readinto(offset, memoryview(ours))
                and ours == theirs
                for offset in range(0, size, 8 * MIB)
            )
        return False

    def abort(self) -> None:
        self._spool.close()
        if self._is_staged:
            with contextlib.suppress(errors.Error), self._bridge.client(self._path) as (fs, name):
                fs.rm_file(name + self._suffix)


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except errors.Error:
        raise
    except OSError as error:
        is_denial = str(error).startswith("Forbidden")  # As gcsfs reports a 403.
        raise errors.from_os_error(PermissionError(error) if is_denial else error) from error
    except (ImportError, NotImplementedError) as error:
        raise errors.UnimplementedError(f"fsspec cannot do this here: {error!r}") from error
    except Exception as error:
        status = getattr(error, "status_code", None) or getattr(error, "code", None)
        kind = _BY_STATUS.get(status) if isinstance(status, int) else None
        raise (kind or errors.UnknownError)(f"{type(error).__name__}: {error}") from error


def _is_link(info: Mapping[str, object]) -> bool:
    return bool(info.get("islink")) or info["type"] == "link"


def describe(info: Mapping[str, Any]) -> Stat:
    """Converts fsspec's record of a file."""
    if info["type"] == "directory":
        return Stat(0, is_dir=True)
    if info.get("size") is None:
        raise errors.UnimplementedError("the store does not say how large this file is")
    time = _plain(next((info[key] for key in _TIME_KEYS if info.get(key)), 0))
    mtime_ns = int(time * 1e9) if isinstance(time, int | float) else 0
    tags = [info[key] for key in _TAG_KEYS if info.get(key)]
    marks = tags or [_plain(info[key]) for key in _HINT_KEYS if info.get(key)]
    version = " ".join(map(str, [info["size"], *marks])) if marks else ""
    return Stat(int(info["size"]), False, mtime_ns, version)


def _plain(value: object) -> object:
    """One backend may give a time as a number in a listing, and as a datetime elsewhere."""
    return value.timestamp() if isinstance(value, datetime.datetime) else value
