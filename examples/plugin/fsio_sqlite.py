"""`sqlite://`: an object store in one SQLite table. A row named `name/` marks a directory."""

import os
import sqlite3
import threading

import fsio
from fsio.plugin import Capabilities, Entry, FileSystem, Reader, Stat, Upload


class SQLiteFileSystem(FileSystem):
    capabilities = Capabilities(conditional_writes=True)

    def __init__(self, database=":memory:"):
        self._db = sqlite3.connect(database, isolation_level=None, check_same_thread=False)
        self._lock = threading.Lock()
        self.run("CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, version, data)")

    def run(self, statement, *values):
        with self._lock:
            return self._db.execute(statement, values).fetchall()

    def _names_from(self, start):
        query = "SELECT name FROM files WHERE name >= ?1 AND name < ?1 || x'ff'"
        return [name for (name,) in self.run(query, start)]

    def stat(self, path):
        query = "SELECT length(data), version FROM files WHERE name = ? AND name NOT LIKE '%/'"
        for size, version in self.run(query, path):
            return Stat(size, version=version)
        if not path or self._names_from(_folder(path)):
            return Stat(0, is_dir=True)
        raise fsio.NotFoundError("no such file or directory")

    def list(self, path, prefix=""):
        folder = _folder(path)
        parts = (name[len(folder) :].partition("/") for name in self._names_from(folder + prefix))
        yield from {Entry(child, is_dir=bool(slash)) for child, slash, _ in parts if child}

    def open(self, path):
        for data, version in self.run("SELECT data, version FROM files WHERE name = ?", path):
            return Snapshot(data, version)
        raise fsio.NotFoundError("no such file")

    def upload(self, path, options):
        return Row(self, path, options)

    def delete(self, paths):
        for path in paths:
            self.run("DELETE FROM files WHERE name = ?", path)
        return {}

    def mkdir(self, path):
        self.run("INSERT OR IGNORE INTO files VALUES (?, '', x'')", _folder(path))

    def rmdir(self, path):
        self.delete([_folder(path)])


class Snapshot(Reader):
    def __init__(self, data, version):
        self._data = data
        self.stat = Stat(len(data), version=version)

    def readinto(self, offset, buffer):
        piece = self._data[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        return len(piece)


class Row(Upload):
    def __init__(self, filesystem, path, options):
        self._run, self._path, self._options = filesystem.run, path, options
        self._parts = {}

    def write(self, index, offset, data):
        self._parts[index] = b"".join(data)

    def commit(self):
        data = b"".join(part for _, part in sorted(self._parts.items()))
        row = self._path, os.urandom(8).hex(), data
        if self._options.if_version is not None:
            swap = "UPDATE files SET version = ?2, data = ?3 WHERE name = ?1 AND version = ?4"
            if not self._run(f"{swap} RETURNING 1", *row, self._options.if_version):
                raise fsio.AbortedError("another writer changed the file first")
        else:
            clash = "IGNORE" if self._options.create_only else "REPLACE"
            if not self._run(f"INSERT OR {clash} INTO files VALUES (?, ?, ?) RETURNING 1", *row):
                raise fsio.AlreadyExistsError("the file exists")

    def abort(self):
        self._parts.clear()


def _folder(path):
    return path and path.rstrip("/") + "/"
