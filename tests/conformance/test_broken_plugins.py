"""The suite bites: each plugin here has one fault that real plugins have had."""

import dataclasses
import fnmatch
import itertools
import threading
import urllib.parse

import pytest

import fsio
from fsio import conformance
from fsio.plugin import WriteOptions
from fsio.plugins.memory import MemoryFileSystem
from tests.support.depth import DEPTH

BROKEN = {}


def caught_in(area):
    def register(plugin):
        BROKEN[plugin] = area
        return plugin

    return register


def altered(target, **methods):
    vars(target).update(methods)
    return target


@caught_in("conditions")
class IgnoresCreateOnlyWhenEmpty(MemoryFileSystem):
    def put(self, path, data, options):
        super().put(path, data, options if any(data) else WriteOptions())


@caught_in("conditions")
class IgnoresVersions(MemoryFileSystem):
    def upload(self, path, options):
        return super().upload(path, dataclasses.replace(options, if_version=None))


@caught_in("conditions")
class IgnoresCreateOnlyWhenPartsAreJoined(MemoryFileSystem):
    def put(self, path, data, options):
        upload = super().upload(path, options)
        upload.write(0, 0, data)
        upload.commit()

    def upload(self, path, options):
        super().upload(path, options).abort()
        return super().upload(path, dataclasses.replace(options, create_only=False))


@caught_in("large")
class JoinsPartsAsTheyCome(MemoryFileSystem):
    def upload(self, path, options):
        upload, arrivals = super().upload(path, options), itertools.count()
        write = upload.write
        return altered(upload, write=lambda _, offset, data: write(next(arrivals), offset, data))


@caught_in("large")
class PublishesOnAbort(MemoryFileSystem):
    def upload(self, path, options):
        upload = super().upload(path, options)
        return upload if options != WriteOptions() else altered(upload, abort=upload.commit)


@caught_in("listing")
class ListsOnePage(MemoryFileSystem):
    def list(self, path, prefix=""):
        return itertools.islice(super().list(path, prefix), 1000)


@caught_in("listing")
class IgnoresThePrefix(MemoryFileSystem):
    def list(self, path, prefix=""):
        return super().list(path)


@caught_in("moving")
class RenameIsUnimplemented(MemoryFileSystem):
    def rename(self, source, target, overwrite):
        raise fsio.UnimplementedError("declared, but missing")


@caught_in("moving")
class CopiesOnlyTheSize(MemoryFileSystem):
    def copy(self, source, target, options, share=False):
        size = self.stat(source).size
        if not 0 < size < 6:
            raise fsio.UnimplementedError("left to fsio")
        self.put(target, [bytes(size)], options)


@caught_in("names")
class DecodesPercentSigns(MemoryFileSystem):
    def upload(self, path, options):
        return super().upload(urllib.parse.unquote(path), options)


@caught_in("names")
class ExpandsPatternsOnDelete(MemoryFileSystem):
    def delete(self, paths):
        for folder, _, name in (path.rpartition("/") for path in paths if "[" in path):
            names = fnmatch.filter([entry.name for entry in self.list(folder)], name)
            super().delete([f"{folder}/{match}" for match in names])
        return super().delete(paths)

    def rename(self, source, target, overwrite):
        super().rename(source, target, overwrite)
        self.delete([source])


@caught_in("paths")
class ListsAFileAsEmpty(MemoryFileSystem):
    def list(self, path, prefix=""):
        return super().list(path, prefix) if self.stat(path).is_dir else iter([])


@caught_in("reading")
class PadsShortReads(MemoryFileSystem):
    def open(self, path):
        reader = super().open(path)
        read = reader.readinto

        def readinto(offset, buffer):
            count = read(offset, buffer)
            buffer[count:] = bytes(len(buffer) - count)
            return count

        return altered(reader, readinto=readinto)


@caught_in("reading")
class DoesNotPinVersions(MemoryFileSystem):
    def open(self, path):
        reopen = super().open
        return altered(reopen(path), readinto=lambda *given: reopen(path).readinto(*given))


@caught_in("threads")
class ChecksThenWrites(MemoryFileSystem):
    def __init__(self):
        super().__init__()
        self._rivals = {}

    def put(self, path, data, options):
        self.upload(path, options).abort()
        if options.create_only and threading.current_thread() is not threading.main_thread():
            if (rival := self._rivals.setdefault(path, own := threading.Event())) is not own:
                rival.set()
            rival.wait(1)
        super().put(path, data, WriteOptions())


@caught_in("writing")
class StripsCarriageReturns(MemoryFileSystem):
    def put(self, path, data, options):
        content = b"".join(data)
        super().put(path, [content.replace(b"\r\n", b"\n", len(content) < 999)], options)


@pytest.mark.parametrize("plugin", BROKEN, ids=lambda plugin: plugin.__name__)
def test_a_broken_plugin_fails(plugin, memory_uri, capsys, monkeypatch):
    if DEPTH == 1:  # Deeper, the areas before it must pass too.
        main, area = pytest.main, f"/test_{BROKEN[plugin]}.py"
        monkeypatch.setattr(pytest, "main", lambda given: main([given[0] + area, *given[1:]]))
    fsio.register("broken", plugin)
    assert conformance.run([memory_uri.replace("memory", "broken")], stop_early=True) == 1
    assert f"FAILED test_{BROKEN[plugin]}.py" in capsys.readouterr().out
