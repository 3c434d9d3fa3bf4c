"""The local files of Windows, with the literal names and the errors of other systems."""

import contextlib
import ntpath
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from fsio.errors import Error, InvalidArgumentError, NotDirectoryError, NotFoundError
from fsio.plugin import Bytes, Entry, Reader, Stat, Upload, WriteOptions
from fsio.plugins.local import LocalFileSystem

# Windows refuses some of these. It takes `a:b` for a hidden part of `a`, and `a.` for `a` itself.
_UNFIT = re.compile(r'[<>:"|?*\x00-\x1f]|[ .]$')


class WindowsFileSystem(LocalFileSystem):
    """A name that Windows cannot hold is never found, and cannot be made."""

    def stat(self, path: str) -> Stat:
        with _looking_up(path):
            return super().stat(path)

    def list(self, path: str, prefix: str = "") -> Iterator[Entry]:
        with _looking_up(path):
            if os.path.isfile(path.rstrip("/")):
                raise NotDirectoryError("this is a file, not a directory")
            yield from super().list(path, prefix)

    def open(self, path: str) -> Reader:
        with _looking_up(path):
            return super().open(path)

    def upload(self, path: str, options: WriteOptions) -> Upload:
        with _looking_up(path, InvalidArgumentError):
            return super().upload(path, options)

    def delete(self, paths: Sequence[str]) -> dict[str, Error]:
        failures = {}
        for path in paths:
            try:
                with _looking_up(path):
                    for failure in super().delete([path]).values():
                        raise failure
            except Error as error:
                failures[path] = error
        return failures

    def mkdir(self, path: str) -> None:
        with _looking_up(path, InvalidArgumentError):
            super().mkdir(path)

    def rmdir(self, path: str) -> None:
        with _looking_up(path):
            super().rmdir(path)

    def rename(self, source: str, target: str, overwrite: bool) -> None:
        with _looking_up(source), _looking_up(target, InvalidArgumentError):
            super().rename(source, target, overwrite)

    def copy(self, source: str, target: str, options: WriteOptions, share: bool = False) -> None:
        with _looking_up(source), _looking_up(target, InvalidArgumentError):
            super().copy(source, target, options, share)

    def append(self, path: str, data: Bytes) -> None:
        with _looking_up(path, InvalidArgumentError):
            if os.path.isdir(path):
                raise IsADirectoryError("this is a directory, and a file is needed")
            super().append(path, data)


@contextlib.contextmanager
def _looking_up(path: str, if_unfit: type[Error] = NotFoundError) -> Iterator[None]:
    for name in re.split(r"[/\\]", ntpath.splitdrive(path)[1]):
        if name not in (".", "..") and _UNFIT.search(name):
            raise if_unfit(f"nothing on Windows can be named {name!r}")
    try:
        yield
    except FileNotFoundError:
        if any(map(os.path.isfile, Path(path).parents)):
            raise NotDirectoryError("one of its parents is a file") from None
        raise
