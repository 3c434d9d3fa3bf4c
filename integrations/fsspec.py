"""fsio as an fsspec filesystem: `fsspec.filesystem("fsio")`, or `fsio://` before any URI."""

import contextlib
import datetime
import functools
import io
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from glob import has_magic
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.implementations.local import make_path_posix
from fsspec.utils import isfilelike, stringify_path

import fsio
from fsio.integrations.fsspec_files import CompressedFile, ReadFile, TextWriteFile, WriteFile

T = TypeVar("T")
Info = dict[str, Any]
Paths = Any
"""One path or pattern, or a list of them."""

_FILES_AT_ONCE = 16
_ROOT = re.compile(r"[A-Za-z][\w+.-]+:///?|(?:[A-Za-z]:)?/")
_MISSING = (fsio.NotFoundError, fsio.NotDirectoryError)
# Libraries pass these to every filesystem. They mean nothing to one with no loop and no cache.
_IDLE_OPTIONS = {"asynchronous", "auto_mkdir", "loop", "use_listings_cache", "listings_expiry_time"}


class FsioFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Every scheme of fsio at once. Paths are whole URIs, and a write makes its parents."""

    protocol = "fsio"

    def __init__(self, **options: object) -> None:
        if "target_protocol" in options:
            raise fsio.InvalidArgumentError("write fsio://s3://bucket, not fsio::s3://bucket")
        if unknown := options.keys() - _IDLE_OPTIONS:
            advice = "set the store's options with fsio.configure"
            raise fsio.InvalidArgumentError(f"fsio takes no option {min(unknown)!r}; {advice}")
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path: Paths) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(one) for one in path]
        root, rest = _split_root(stringify_path(path).removeprefix("fsio://"))
        return root + rest.rstrip("/")

    @classmethod
    def _parent(cls, path: str) -> str:
        root, rest = _split_root(cls._strip_protocol(path))
        return root + rest.rpartition("/")[0]

    def info(self, path: str, **_: object) -> Info:
        uri = self._strip_protocol(path)
        return _describe(uri, fsio.stat(uri))

    # fsspec's own versions of these three take a denied request for a missing file.
    def exists(self, path: str, **_: object) -> bool:
        return fsio.exists(self._strip_protocol(path))

    def isdir(self, path: str) -> bool:
        return fsio.isdir(self._strip_protocol(path))

    def isfile(self, path: str) -> bool:
        with contextlib.suppress(*_MISSING):
            return not fsio.stat(self._strip_protocol(path)).is_dir
        return False

    def modified(self, path: str) -> datetime.datetime:
        return datetime.datetime.fromtimestamp(self.info(path)["mtime"], datetime.UTC)

    def ls(self, path: str, detail: bool = True, **_: object) -> list[Any]:
        uri = self._strip_protocol(path)
        try:
            found = _scan(uri, depth=1)
        except fsio.NotDirectoryError:
            found = [self.info(uri)]
        return found if detail else [info["name"] for info in found]

    def find(
        self,
        path: str,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        **_: object,
    ) -> list[str] | dict[str, Info]:
        if maxdepth is not None and maxdepth < 1:
            raise fsio.InvalidArgumentError("maxdepth must be at least 1")
        uri = self._strip_protocol(path)
        try:
            found = [_describe(uri, fsio.Stat(0, is_dir=True)), *_scan(uri, maxdepth)]
        except fsio.NotDirectoryError:
            found = [self.info(uri)] if self.exists(uri) else []
        except fsio.NotFoundError:
            found = []
        kept = {info["name"]: info for info in found if withdirs or info["type"] != "directory"}
        return dict(sorted(kept.items())) if detail else sorted(kept)

    def mkdir(self, path: str, create_parents: bool = True, **_: object) -> None:
        uri = self._strip_protocol(path)
        if create_parents:
            self._with_parents(uri, fsio.mkdir)
        else:
            fsio.mkdir(uri)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        try:
            self.mkdir(path)
        except FileExistsError:
            if not (exist_ok and self.isdir(path)):
                raise

    def rmdir(self, path: str) -> None:
        fsio.rmdir(self._strip_protocol(path))

    def rm_file(self, path: str) -> None:
        fsio.remove(self._strip_protocol(path))

    def rm(self, path: Paths, recursive: bool = False, maxdepth: int | None = None) -> None:
        if not recursive:
            _map(fsio.remove, self.expand_path(path))
        elif maxdepth is not None:
            _map(
                fsio.remove, [f for top in self.expand_path(path) for f in self.find(top, maxdepth)]
            )
        else:
            _map(fsio.rmtree, _outermost(self.expand_path(path)))

    def open(
        self,
        path: str,
        mode: str = "rb",
        block_size: int | None = None,
        cache_options: object = None,
        compression: str | None = None,
        **kwargs: Any,
    ) -> Any:
        if "r" in mode:
            return super().open(path, mode, compression=compression, **kwargs)
        # Bad arguments must not leave an empty file.
        compression = get_compression(stringify_path(path), compression)
        text = {key: kwargs.pop(key, None) for key in ("encoding", "errors", "newline")}
        io.TextIOWrapper(io.BytesIO(), **text)
        file = super().open(path, mode.replace("t", "").replace("b", "") + "b", **kwargs)
        if compression:
            file = CompressedFile(file, compr[compression](file, mode=mode[0]))
        return file if "b" in mode else TextWriteFile(file, **text)

    def _open(self, path: str, mode: str = "rb", autocommit: bool = True, **_: object) -> Any:
        if "r" in mode:
            file: Any = fsio.open(path, mode)
            return ReadFile(self, path, file.detach())
        file = self._with_parents(path, lambda uri: fsio.open(uri, mode))
        return WriteFile(self, path, file, autocommit)

    def cat_file(
        self, path: str, start: int | None = None, end: int | None = None, **_: object
    ) -> bytes:
        with fsio.open_random_access(self._strip_protocol(path)) as file:
            if not start and end is None:
                return file.read_up_to(0)
            wanted = range(file.size)[start:end]
            return file.read(wanted.start, len(wanted))

    def cat_ranges(
        self,
        paths: list[str],
        starts: Any,
        ends: Any,
        max_gap: int | None = None,
        on_error: str = "return",
        **_: object,
    ) -> list[Any]:
        def read(request: tuple[str, int | None, int | None]) -> bytes | Exception:
            try:
                return self.cat_file(*request)
            except fsio.Error as error:
                if on_error == "raise":
                    raise
                return error

        starts, ends = (x if isinstance(x, list) else [x] * len(paths) for x in (starts, ends))
        return _map(read, zip(paths, starts, ends, strict=True))

    def cat(self, path: Paths, recursive: bool = False, on_error: str = "raise", **kw: Any) -> Any:
        uris = self.find(path) if recursive and _is_plain(path) else None
        uris = uris or self.expand_path(path, recursive)
        if uris == [self._strip_protocol(path)]:
            return self.cat_file(path, **kw)
        contents = self.cat_ranges(list(uris), kw.get("start"), kw.get("end"), on_error=on_error)
        found = zip(uris, contents, strict=True)
        return {uri: data for uri, data in found if on_error != "omit" or isinstance(data, bytes)}

    def pipe_file(self, path: str, value: bytes, mode: str = "overwrite", **_: object) -> None:
        if mode == "create" or self._intrans:
            with self.open(path, "xb" if mode == "create" else "wb") as file:
                file.write(value)
        else:
            self._with_parents(self._strip_protocol(path), lambda uri: fsio.write_bytes(uri, value))

    def pipe(self, path: Any, value: Any = None, **kwargs: Any) -> None:
        files = path if isinstance(path, dict) else {path: value}
        _map(lambda uri: self.pipe_file(uri, files[uri], **kwargs), files)

    def cp_file(
        self,
        path1: str,
        path2: str,
        callback: Any = DEFAULT_CALLBACK,
        mode: str = "overwrite",
        **_: object,
    ) -> None:
        source, target = self._strip_protocol([path1, path2])
        found = fsio.stat(source)
        if found.is_dir:
            self.makedirs(target, exist_ok=True)
            return
        callback.set_size(found.size)
        copy = functools.partial(
            fsio.copy,
            source,
            overwrite=mode != "create",
            progress=lambda done, _: callback.absolute_update(done),
        )
        self._with_parents(target, copy)

    def put_file(self, lpath: str, rpath: str, *args: Any, **kwargs: Any) -> None:
        self.cp_file(lpath, rpath, *args, **kwargs)

    def get_file(
        self,
        rpath: str,
        lpath: Any = None,
        callback: Any = DEFAULT_CALLBACK,
        outfile: Any = None,
        **kwargs: Any,
    ) -> None:
        stream = lpath if isfilelike(lpath) else outfile
        if stream is None:
            self.cp_file(rpath, lpath, callback, **kwargs)
            return
        callback.set_size(self.size(rpath))
        with self.open(rpath) as source:  # In older releases, fsspec's own fails on a stream.
            while data := source.read(self.blocksize):
                stream.write(data)
                callback.relative_update(len(data))

    def copy(
        self,
        path1: Paths,
        path2: Paths,
        recursive: bool = False,
        maxdepth: int | None = None,
        on_error: str | None = None,
        callback: Any = DEFAULT_CALLBACK,
        **kwargs: Any,
    ) -> None:
        def copy_one(pair: tuple[str, str]) -> None:
            excused = [FileNotFoundError] if on_error == "ignore" else []
            with contextlib.suppress(*excused), callback.branched(*pair) as child:
                self.cp_file(*pair, callback=child, **kwargs)
            callback.relative_update(1)

        pairs = _plan_copy(stringify_path(path1), stringify_path(path2), recursive, maxdepth)
        callback.set_size(len(pairs))
        _map(copy_one, pairs)

    # A local path is a URI like any other, so these are copies too.
    def get(
        self,
        rpath: Paths,
        lpath: Paths,
        recursive: bool = False,
        callback: Any = DEFAULT_CALLBACK,
        maxdepth: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.copy(rpath, lpath, recursive, maxdepth, callback=callback, **kwargs)

    def put(self, lpath: Paths, rpath: Paths, *args: Any, **kwargs: Any) -> None:
        self.get(lpath, rpath, *args, **kwargs)

    def mv(
        self,
        path1: Paths,
        path2: Paths,
        recursive: bool = False,
        maxdepth: int | None = None,
        **_: object,
    ) -> None:
        """Renames. fsspec's copy and delete would lose a file that is moved onto itself."""
        path1, path2 = stringify_path(path1), stringify_path(path2)
        if path1 == path2:
            return
        if _is_plain(path1) and maxdepth is None and not (path2.endswith("/") or self.isdir(path2)):
            pairs, folders = [self._strip_protocol([path1, path2])], set()  # All in one rename.
        else:
            pairs = _plan_copy(path1, path2, recursive, maxdepth)
            folders = {source for source, _ in pairs if self.isdir(source)}
        for source, target in reversed(pairs):  # A folder comes after what it holds.
            if source not in folders:
                self._with_parents(target, functools.partial(fsio.rename, source, overwrite=True))
            elif source != target:
                self.makedirs(target, exist_ok=True)
                with contextlib.suppress(fsio.FailedPreconditionError, fsio.NotFoundError):
                    fsio.rmdir(source)

    def _with_parents(self, uri: str, write: Callable[[str], T]) -> T:
        """Tries first, so that a bucket is asked nothing and gets no markers."""
        try:
            return write(uri)
        except fsio.NotFoundError:
            fsio.makedirs(self._parent(uri))
            return write(uri)


def _plan_copy(
    sources: Paths, targets: Paths, recursive: bool, maxdepth: int | None
) -> list[tuple[str, str]]:
    """Has fsspec work out which file goes where, by letting it run a copy that moves nothing."""
    pairs: list[tuple[str, str]] = []
    planner: Any = FsioFileSystem(skip_instance_cache=True)
    planner.cp_file = lambda *pair: pairs.append(tuple(planner._strip_protocol([*pair])))
    AbstractFileSystem.copy(planner, sources, targets, recursive, maxdepth)
    if isinstance(targets, str):
        top = planner._strip_protocol(targets)
        for _, target in pairs:
            if target != top:  # An object's key may hold `..`.
                fsio.safe_join(top, target.removeprefix(top).lstrip("/"))
    return pairs


def _scan(uri: str, depth: int | None) -> list[Info]:
    """Describes what a directory holds, down to `depth`."""
    found = []
    for entry in fsio.scandir(uri, recursive=depth is None):
        child = f"{uri.removesuffix('/')}/{entry.name}"
        with contextlib.suppress(*_MISSING):  # It has just gone, or is a link that dangles.
            stat = entry.stat or (fsio.Stat(0, is_dir=True) if entry.is_dir else fsio.stat(child))
            found.append(_describe(child, stat) | {"islink": entry.is_link})
            if depth is not None and depth > 1 and entry.is_dir and not entry.is_link:
                found += _scan(child, depth - 1)
    return found


def _describe(uri: str, stat: fsio.Stat) -> Info:
    kind = "directory" if stat.is_dir else "file"
    mtime = stat.mtime_ns / 1e9
    return {"name": uri, "size": stat.size, "type": kind, "mtime": mtime, "version": stat.version}


def _split_root(path: str) -> tuple[str, str]:
    """Splits off `scheme://`, or the root of a local path, which is made absolute."""
    root = _ROOT.match(path) or _ROOT.match(make_path_posix(path))
    assert root is not None
    return root[0], root.string[root.end() :]


def _is_plain(path: Paths) -> bool:
    return isinstance(path, str) and not has_magic(path)


def _outermost(uris: Iterable[str]) -> list[str]:
    """Leaves out those that are inside another."""
    given = dict.fromkeys(uris)
    return [
        uri for uri in given if not any(uri[:end] in given for end, c in enumerate(uri) if c == "/")
    ]


def _map(work: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    items = list(items)
    if len(items) < 2:
        return [work(item) for item in items]
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return list(pool.map(work, items))
