"""Copies of the Trainer's step folders at a URI, each of which is there whole or not at all.

    checkpoint-500/                 a step's files, and last of all `fsio.json`: their checksums
    .checkpoint-500.TIME/           the same, on its way to that name
    NAME.unfinished                 says that the folder NAME is being written or deleted

A bucket cannot rename, so there a step takes the second form only to replace another.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

import fsio
from fsio import checkpoint
from fsio.integrations import paths

MANIFEST = "fsio.json"

_UNFINISHED = ".unfinished"
_NAME = re.compile(r"checkpoint-([0-9]{1,18})|\.checkpoint-([0-9]{1,18})\.([0-9]{1,20})")
_STEP = 64 << 20


class Copy(NamedTuple):
    """A step's folder in the mirror. Newer ones sort later."""

    step: int
    time: int
    name: str


class Manifest(NamedTuple):
    """The checksum of each of a step's files, and the step that was the best one then."""

    files: dict[str, str]
    best: int | None


def step_name(step: int) -> str:
    """Returns the Trainer's name for a step's folder."""
    return f"checkpoint-{step}"


class Mirror:
    """The folder of one run's steps."""

    def __init__(self, uri: str) -> None:
        self.uri = uri

    def _inside(self, name: str) -> str:
        return fsio.safe_join(self.uri, name)

    def _names(self) -> set[str]:
        try:
            return set(fsio.listdir(self.uri))
        except fsio.NotFoundError:
            with contextlib.suppress(fsio.NotFoundError):  # It tells of a missing bucket or disk.
                checkpoint.open(self.uri).close()
            return set()

    def copies(self) -> list[Copy]:
        """Returns the finished copies, newest first."""
        return _finished(self._names())

    def begin(self, step: int) -> str:
        """Returns the name of an empty folder for `upload`, and then `commit` or `discard`."""
        names, name = self._names(), step_name(step)
        for leftover in [n.removesuffix(_UNFINISHED) for n in names if n.endswith(_UNFINISHED)]:
            if _NAME.fullmatch(leftover):
                self.discard(leftover)
                names.discard(leftover)
        if name in names or paths.local_path(self.uri):
            name = f".{name}.{time.time_ns()}"
        self._write(name + _UNFINISHED, b"")
        return name

    def upload(self, name: str, file: str, source: IO[bytes]) -> str:
        """Copies one file, and returns its checksum."""
        uri = fsio.safe_join(self._inside(name), file)
        with paths.creating(uri, lambda: fsio.open(uri, "wb", durable=True)) as target:
            return _relay(source, target.write)

    def commit(self, name: str, step: int, manifest: Manifest) -> None:
        """Makes the folder a step of the mirror, in place of any other with its number."""
        self._write(f"{name}/{MANIFEST}", json.dumps(manifest._asdict()).encode())
        fsio.remove(self._inside(name + _UNFINISHED))
        if name != (final := step_name(step)):
            for old in self.copies():
                if old.step == step and old.name != name:
                    self.discard(old.name)
            fsio.rename(self._inside(name), self._inside(final))

    def discard(self, name: str) -> None:
        """Deletes a folder, which stops being a step at once."""
        self._write(name + _UNFINISHED, b"")
        with contextlib.suppress(fsio.NotFoundError):
            fsio.rmtree(self._inside(name))
        fsio.remove(self._inside(name + _UNFINISHED))

    def trim(self, newest: int, keep_last: int, best: int | None) -> None:
        """Deletes older steps. Those with no manifest are another program's, and stay."""
        older = (copy for copy in self.copies() if copy.step <= newest)
        ours = [copy for copy in older if fsio.exists(self._inside(f"{copy.name}/{MANIFEST}"))]
        kept = {best, *sorted({copy.step for copy in ours})[-keep_last:]}
        for copy in ours:
            if copy.step not in kept:
                self.discard(copy.name)

    def _write(self, name: str, data: bytes) -> None:
        uri = self._inside(name)
        paths.creating(uri, lambda: fsio.write_bytes(uri, data, durable=True))

    def download(self, copy: Copy, folder: str) -> Manifest:
        """Puts a verified step in a local folder, unless it is there. Raises `DataLossError`."""
        source, target = self._inside(copy.name), os.path.join(folder, step_name(copy.step))
        manifest = _read_manifest(f"{source}/{MANIFEST}")
        with contextlib.suppress(fsio.DataLossError):
            for file, checksum in manifest.files.items():
                _fetch(fsio.safe_join(target, file), checksum, len)
            return manifest
        staging = os.path.join(folder, ".fsio-download")
        try:
            _clear(staging)
            for file, checksum in manifest.files.items():
                fsio.makedirs(os.path.dirname(path := fsio.safe_join(staging, file)))
                with fsio.open(path, "wb", durable=True) as local:
                    _fetch(fsio.safe_join(source, file), checksum, local.write)
            _clear(target)
            fsio.rename(staging, target)
        finally:
            _clear(staging)
        return manifest


def _finished(names: set[str]) -> list[Copy]:
    matches = (_NAME.fullmatch(name) for name in names if name + _UNFINISHED not in names)
    return sorted(
        (Copy(int(m[1] or m[2]), int(m[3] or 0), m[0]) for m in matches if m), reverse=True
    )


def _clear(folder: str) -> None:
    with contextlib.suppress(fsio.NotFoundError):
        fsio.rmtree(folder)


def _relay(source: Any, write: Callable[[memoryview], object]) -> str:
    digest, buffer = xxhash.xxh3_128(), np.empty(_STEP, np.uint8).data
    while count := source.readinto(buffer):
        digest.update(buffer[:count])
        write(buffer[:count])
    return digest.hexdigest()


def _fetch(uri: str, checksum: str, write: Callable[[memoryview], object]) -> None:
    with _opened(uri) as source:
        if _relay(source, write) != checksum:
            raise fsio.DataLossError("this file is damaged", uri)


def _opened(uri: str) -> IO[bytes]:
    try:
        return fsio.open(uri, "rb")
    except (fsio.NotFoundError, fsio.NotDirectoryError):
        raise fsio.DataLossError("this file is missing", uri) from None


def _read_manifest(uri: str) -> Manifest:
    with _opened(uri) as file:
        data = file.read()
    with contextlib.suppress(ValueError, RecursionError):  # An unsafe name is a ValueError too.
        match json.loads(data):
            case {"files": dict(files), "best": int() | None as best} if files:
                for name in files:
                    fsio.safe_join(uri, name)
                return Manifest(files, best)
    raise fsio.DataLossError("this file is damaged", uri)
