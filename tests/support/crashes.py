"""Plugins that cut the power at a chosen call."""

import contextlib
import dataclasses
import errno
import threading
from functools import partial

from fsio import registry, store
from fsio.plugin import FileSystem, Upload, WriteOptions
from fsio.plugins.local import LocalFileSystem


class PowerCut(BaseException):
    """Raised by the chosen call and every later one, so no clean-up can run."""


class CrashingFileSystem(FileSystem):
    """Serves `folder` until call number `at`, which fails before or after it takes effect."""

    def __init__(self, folder, at, after_effect=False, failure=None):
        self._inner, self._root = registry.resolve(folder)
        self.capabilities, self.tuning = self._inner.capabilities, self._inner.tuning
        self._folder = folder
        self._at, self._after_effect, self._failure = at, after_effect, failure
        self._lock = threading.Lock()
        self._uploads = []
        self._unsynced = {}
        self.calls = 0

    def call(self, action):
        """With a `failure`, that is raised once in place of the power cut."""
        with self._lock:
            number, self.calls = self.calls, self.calls + 1
        if number < self._at or (number > self._at and self._failure):
            return action()
        if number == self._at and self._after_effect:
            result = action()
            if hasattr(result, "close"):
                result.close()
        raise self._failure or PowerCut

    def reboot(self):
        """Drops unfinished uploads, and the content of files that were not written durably."""
        for upload in self._uploads:
            upload.abort()
        for name in self._unsynced:
            if store.find(f"{self._folder}/{name}"):
                store.put(f"{self._folder}/{name}", [], WriteOptions())

    def _path(self, path):
        return f"{self._root}/{path}".rstrip("/")

    def _published(self, path, options):
        if not options.durable:
            self._unsynced[path] = None

    def capabilities_at(self, path):
        return self._inner.capabilities_at(self._path(path))

    def rename(self, source, target, overwrite):
        self.call(lambda: self._inner.rename(self._path(source), self._path(target), overwrite))

    def stat(self, path):
        return self.call(lambda: self._inner.stat(self._path(path)))

    def list(self, path, prefix=""):
        return self.call(lambda: list(self._inner.list(self._path(path), prefix)))

    def open(self, path):
        return self.call(lambda: self._inner.open(self._path(path)))

    def upload(self, path, options):
        def start():
            self._uploads.append(self._inner.upload(self._path(path), options))
            return _Upload(self, self._uploads[-1], lambda: self._published(path, options))

        return self.call(start)

    def delete(self, paths):
        failures = {}
        for path in paths:
            failed = self.call(lambda path=path: self._inner.delete([self._path(path)]))
            failures.update((path, error) for error in failed.values())
        return failures

    def mkdir(self, path):
        self.call(lambda: self._inner.mkdir(self._path(path)))

    def rmdir(self, path):
        self.call(lambda: self._inner.rmdir(self._path(path)))


class _Upload(Upload):
    def __init__(self, filesystem, inner, published):
        self._call, self._inner, self._published = filesystem.call, inner, published

    def write(self, index, offset, data):
        self._call(lambda: self._inner.write(index, offset, data))

    def commit(self):
        self._call(lambda: (self._inner.commit(), self._published()))

    def abort(self):
        self._call(self._inner.abort)


class FaultyDisk(LocalFileSystem):
    """The real disk, which dies after `calls_left` calls, and takes no more bytes than `room()`."""

    tuning = dataclasses.replace(LocalFileSystem.tuning, concurrency=1)

    def __init__(self):
        self.changes = 0
        self._uploads = []
        self._lock = threading.Lock()
        self.reboot()

    def reboot(self):
        self.calls_left = self.room = None
        while self._uploads:
            self._uploads.pop().abort()

    def call(self, action, changes=1):
        with self._lock:
            if self.calls_left == 0:
                raise PowerCut
            if self.calls_left:
                self.calls_left -= 1
            self.changes += changes
        return action()

    def stat(self, path):
        return self.call(partial(super().stat, path), changes=0)

    def list(self, path, prefix=""):
        return self.call(partial(super().list, path, prefix), changes=0)

    def open(self, path):
        return self.call(partial(super().open, path), changes=0)

    def upload(self, path, options):
        inner = self.call(partial(super().upload, path, options))
        self._uploads.append(inner)
        write = inner.write

        def write_if_it_fits(index, offset, data):
            size = sum(map(len, data))
            if size and self.room and offset + size > self.room():
                raise OSError(errno.ENOSPC, "No space left on device")
            write(index, offset, data)

        inner.write = write_if_it_fits
        return _Upload(self, inner, lambda: None)

    def delete(self, paths):
        failures = {}
        for path in paths:
            failures |= self.call(partial(super().delete, [path]))
        return failures

    def mkdir(self, path):
        self.call(partial(super().mkdir, path))

    def copy(self, *arguments):
        self.call(partial(super().copy, *arguments))


def interrupted(folder, action, **how):
    """Runs `action(uri of folder)`, failing at each call in turn. Yields whether it returned."""
    at = 0
    while True:
        filesystem = CrashingFileSystem(folder, at, **how)
        registry.register("crashing", lambda filesystem=filesystem: filesystem)
        returned = False
        with contextlib.suppress(PowerCut, type(how.get("failure") or PowerCut())):
            action("crashing://")
            returned = True
        filesystem.reboot()
        yield returned
        if filesystem.calls <= at:
            return
        at += 1
