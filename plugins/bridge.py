"""Any scheme that fsspec knows and no plugin claims.

Only fsspec's single-file calls are used: the others expand patterns, or publish a failed write.
"""

import contextlib
import datetime
import os
import posixpath
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fsio import errors, registry
from fsio.plugin import (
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
from fsio.plugins.spool import Spool

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_WITH_REAL_DIRECTORIES = {"adl", "dbfs", "file", "ftp", "hdfs", "sftp", "smb", "webdav", "webhdfs"}
# Each fsspec backend has its own names for these.
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "modificationTime", "updated", "created")
_VERSION_KEYS = ("ETag", "etag", "generation", "version_id", "ino", "sha", "modify", *_TIME_KEYS)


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
    return BridgeFileSystem(scheme, fsspec.get_filesystem_class(scheme), options)


class BridgeFileSystem(FileSystem):
    """One fsspec scheme. Conditions on a write are checked just before it, so a race can pass."""

    def __init__(
        self, scheme: str, backend: type["AbstractFileSystem"], options: Mapping[str, object]
    ) -> None:
        self._scheme = scheme
        self._backend = backend
        self._options = {"use_listings_cache": False, "skip_instance_cache": True, **options}
        self._clients: dict[str, AbstractFileSystem] = {}
        self._lock = threading.RLock()
        real = not _WITH_REAL_DIRECTORIES.isdisjoint(_protocols(backend))
        self.capabilities = Capabilities(directories=real, atomic_rename=real)

    @contextlib.contextmanager
    def client(self, path: str) -> Iterator[tuple["AbstractFileSystem", str]]:
        """Gives the client for the host in `path`, and its name for the file."""
        # fsspec parses only the host, because it would cut a name at `?` or `#`.
        host, _, rest = path.partition("/")
        url = f"{self._scheme}://{host}/"
        with _translated():
            settings = self._backend._get_kwargs_from_urls(url)
            with self._lock:
                if repr(settings) not in self._clients:
                    self._clients[repr(settings)] = self._backend(**settings | self._options)
                client = self._clients[repr(settings)]
            name = posixpath.join(self._backend._strip_protocol(url), rest.strip("/"))
            # A blocking client may have one connection for all its calls.
            with contextlib.nullcontext() if client.async_impl else self._lock:
                yield client, name

    def stat(self, path: str) -> Stat:
        with self.client(path) as (client, name):
            return _describe(client.info(name))

    def list(self, path: str, prefix: str = "") -> Iterator[Entry]:
        if not self.stat(path).is_dir:
            raise errors.NotDirectoryError("this is a file, not a directory")
        with self.client(path) as (client, name):
            listing = client.ls(name, detail=True)
        for info in listing:
            full_name = info["name"].strip("/")
            child = posixpath.basename(full_name)
            if full_name != name.strip("/") and child.startswith(prefix):
                yield Entry(child, info["type"] == "directory", _is_link(info))

    def open(self, path: str) -> Reader:
        return _BridgeReader(self, path)

    def upload(self, path: str, options: WriteOptions) -> Upload:
        if self.capabilities.directories:
            self.stat(posixpath.dirname(path))
            self.check(path, options)
        return _BridgeUpload(self, path, options)

    def check(self, path: str, options: WriteOptions) -> Stat | None:
        """Raises unless a file may be written at `path` on these terms. Describes the old one."""
        try:
            old = self.stat(path)
        except FileNotFoundError:
            old = None
        if old is not None and old.is_dir:
            raise errors.IsDirectoryError("this is a directory, and a file is needed")
        if old is not None and options.create_only:
            raise errors.AlreadyExistsError("this file already exists")
        if options.if_version is not None and (old is None or old.version != options.if_version):
            raise errors.AbortedError("another writer changed this file first")
        return old

    def delete(self, paths: Sequence[str]) -> dict[str, errors.Error]:
        failures = {}
        for path in paths:
            try:
                with self.client(path) as (client, name):
                    with contextlib.suppress(FileNotFoundError):  # A link may dangle.
                        info = client.info(name)
                        if info["type"] == "directory" and not _is_link(info):
                            raise errors.IsDirectoryError("this is a directory; use rmdir")
                    client.rm_file(name)
            except errors.Error as error:
                failures[path] = error
        return failures

    def mkdir(self, path: str) -> None:
        with self.client(path) as (client, name):
            client.mkdir(name, create_parents=not self.capabilities.directories)

    def rmdir(self, path: str) -> None:
        with self.client(path) as (client, name):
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
                client.rmdir(new)  # Or fsspec would move the source inside it.
            client.mv(old, new)


class _BridgeReader(Reader):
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
                data = client.cat_file(name, start=offset, end=offset + count)
            self._bridge.counters.add("requests")
            if self._bridge.stat(self._path) != self.stat:
                raise errors.AbortedError("the file was replaced while it was being read")
        except FileNotFoundError as error:
            raise errors.AbortedError("the file was removed while it was being read") from error
        if len(data) != count:
            raise errors.UnavailableError(f"got {len(data)} bytes in place of {count}")
        buffer[:count] = data
        return count


class _BridgeUpload(Upload):
    """Parts gather on the local disk, since they come in any order and fsspec needs one."""

    def __init__(self, bridge: BridgeFileSystem, path: str, options: WriteOptions) -> None:
        self._bridge = bridge
        self._path = path
        self._options = options
        self._spool = Spool()

    def write(self, index: int, offset: int, data: Sequence[Bytes]) -> None:
        self._spool.write(offset, data)

    def commit(self) -> None:
        with self._bridge.client(self._path) as (client, name):
            if self._bridge.capabilities.directories:
                self._stage_and_move(client, name)
            else:
                if self._options.create_only or self._options.if_version is not None:
                    self._bridge.check(self._path, self._options)
                client.put_file(self._spool.path, name)
        self._spool.close()

    def _stage_and_move(self, client: "AbstractFileSystem", name: str) -> None:
        staged = name + TEMPORARY + os.urandom(6).hex()
        try:
            client.put_file(self._spool.path, staged)
            self._bridge.check(self._path, self._options)
            client.mv(staged, name)
        except BaseException:
            with contextlib.suppress(Exception):
                client.rm_file(staged)
            raise

    def abort(self) -> None:
        self._spool.close()


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except errors.Error:
        raise
    except OSError as error:
        raise errors.from_os_error(error) from error
    except (ImportError, NotImplementedError) as error:
        raise errors.UnimplementedError(f"fsspec cannot do this here: {error!r}") from error
    except Exception as error:
        raise errors.UnknownError(f"{type(error).__name__}: {error}") from error


def _protocols(backend: type) -> Iterator[str]:
    """Yields the schemes of a backend and of those that it extends."""
    for base in backend.__mro__:
        protocol = getattr(base, "protocol", ())
        yield from [protocol] if isinstance(protocol, str) else protocol


def _is_link(info: Mapping[str, object]) -> bool:
    return bool(info.get("islink")) or info["type"] == "link"


def _describe(info: Mapping[str, Any]) -> Stat:
    if info["type"] == "directory":
        return Stat(0, is_dir=True)
    if info.get("size") is None:
        raise errors.UnimplementedError("the store does not say how large this file is")
    time = next((info[key] for key in _TIME_KEYS if info.get(key)), 0)
    seconds = time.timestamp() if isinstance(time, datetime.datetime) else time
    mtime_ns = int(seconds * 1e9) if isinstance(seconds, int | float) else 0
    marks = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
    version = " ".join([str(info["size"]), *marks]) if marks else ""
    return Stat(int(info["size"]), False, mtime_ns, version)
