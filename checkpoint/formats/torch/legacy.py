"""Reads the files from before torch 1.6, which have no checksums.

    file = pickles of: a magic number, a version, the system, the tree, the storages' keys;
           then each storage, as a count of 8 bytes and its elements

The oldest are tar archives, whose members `storages`, `tensors` and `pickle` hold the same.
"""

import struct
import tarfile
from typing import Any

from fsio.checkpoint.formats.common.pickles import CutShortError
from fsio.checkpoint.formats.torch import rebuilding, tensors
from fsio.checkpoint.formats.torch.placing import Placer
from fsio.checkpoint.formats.torch.tabling import table_of
from fsio.checkpoint.formats.torch.tensors import Storage, Storages
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.damage import cut_short
from fsio.checkpoint.schema.dtypes import DType, Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Range, Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, Error

_MAGIC, _VERSION = 0x1950A86A20F9469CFC6C, 1001
_FIRST_READ = 64 * 1024
_COUNT_BYTES = 8
_TAR_MEMBERS = {"storages", "tensors", "pickle"}
_MOST_TAR_HEADERS = 16


@gc_pause.paused()
def read_table(uri: str, files: FileSet, policy: Policy) -> Table:
    """Reads the pickles. Like torch, it takes for a tar archive whatever can be one."""
    members = _tar_members(uri, files)
    try:
        file = _File(uri, files, policy)
        return file.table(file.read_tar(members) if members else file.read())
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, struct.error):
        raise DataLossError("this PyTorch file is malformed; copy it again") from None


def is_torch_tar(uri: str, files: FileSet) -> bool:
    """Whether a file is a tar archive with torch's members."""
    return _tar_members(uri, files).keys() >= _TAR_MEMBERS


def _tar_members(uri: str, files: FileSet) -> dict[str, int]:
    """Returns where each starts."""
    found: dict[str, int] = {}
    at = 0
    for _ in range(_MOST_TAR_HEADERS):
        header = files.read(uri, at, 512) if at + 512 <= files.size(uri) else b""
        try:
            info = tarfile.TarInfo.frombuf(header, "utf-8", "replace")
        except tarfile.HeaderError:
            return found
        if info.type == tarfile.XHDTYPE:
            notes = files.read(uri, at + 512, min(info.size, 1024))
            if info.size > 1024 or b"path=" in notes or b"size=" in notes or b"GNU." in notes:
                return {"": at}  # These would change the next header.
        elif info.name in found or not info.isreg() or info.size < 0:
            return {"": at}
        else:
            found[info.name] = at + 512
        at += 512 + info.size + -info.size % 512
    return {"": at}


class _File:
    def __init__(self, uri: str, files: FileSet, policy: Policy) -> None:
        self._uri = uri
        self._files = files
        self._policy = policy
        self._size = files.size(uri)
        self._storages = Storages()
        self._offsets: dict[Storage, int] = {}
        self._by_id: dict[object, object] = {}
        """The storages and tensors of a tar archive."""
        self._interpreter = rebuilding.interpreter(policy, self._persistent)
        self._at = self._start = 0
        self._window = b""

    def _next(self) -> Any:
        """Nothing says how long a pickle is, so more is read until it ends."""
        reach = _FIRST_READ
        while True:
            if self._start <= self._at < (end := self._start + len(self._window)):
                try:
                    value, stop = self._interpreter.load(self._window, self._at - self._start)
                except CutShortError:
                    if end >= self._size:
                        raise
                    reach = max(reach, 8 * (end - self._at))
                else:
                    self._at = self._start + stop
                    return value
                if end - self._at >= self._policy.max_header_bytes:
                    raise self._policy.exceeded("max_header_bytes", "its pickle")
            size = max(1, min(reach, self._size - self._at, self._policy.max_header_bytes))
            self._start, self._window = self._at, self._files.read(self._uri, self._at, size)

    def _numbers(self, layout: str) -> tuple[int, ...]:
        at, size = self._at, struct.calcsize(layout)
        self._at += size
        if self._start <= at <= self._start + len(self._window) - size:
            return struct.unpack_from(layout, self._window, at - self._start)
        return struct.unpack(layout, self._files.read(self._uri, at, size))

    def _persistent(self, key: Any) -> object:
        if not isinstance(key, tuple):
            return self._by_id[str(int(key))]
        if key[0] != "storage":  # A module's class, with its source.
            return key[1] if key[0] == "module" else key[0]
        _, kind, name, _, count, part = key
        storage = self._storages.named(kind, name, count)
        return storage if part is None else tensors.view(storage, part[1], (part[2],), (1,))

    def _skip(self, storage: Storage) -> None:
        if storage in self._offsets:
            raise DataLossError(f"the storage {storage.key!r:.40} is stored twice")
        self._offsets[storage] = self._at + _COUNT_BYTES
        self._at += _COUNT_BYTES + storage.nbytes
        if self._at > self._size:
            raise cut_short(self._uri, self._size, self._at)

    def read(self) -> object:
        if (self._next(), self._next()) != (_MAGIC, _VERSION):
            raise ValueError
        self._next()  # Whatever the system, the elements are little-endian.
        value = self._next()
        for key in self._next():
            self._skip(self._storages[_simple(key)])
        return value

    def read_tar(self, members: dict[str, int]) -> object:
        self._at = members["storages"]
        for _ in range(self._next()):
            key, _, kind = self._next()
            storage = self._storages.named(kind, key, *self._numbers("<q"))
            self._by_id[str(key)] = storage
            self._at -= _COUNT_BYTES
            self._skip(storage)
        for key, root, offset, count in self._next():
            part = tensors.view(self._storages[_simple(root)], offset, (count,), (1,))
            self._by_id[str(_simple(key))] = part
        self._at = members["tensors"]
        for _ in range(self._next()):
            key, root, _ = self._next()
            [rank] = self._numbers("<B7x")
            *sizes, offset = self._numbers(f"<{2 * rank + 1}q")
            shape, steps = (tuple(sizes[:rank]), tuple(sizes[rank:])) if rank else ((0,), (1,))
            base: Any = self._by_id[str(_simple(root))]
            self._by_id[str(_simple(key))] = tensors.view(base, offset, shape, steps)
        self._at = members["pickle"]
        return self._next()

    def table(self, value: object) -> Table:
        placer = Placer(self._uri, self._files, self._policy, self._locate)
        table = table_of(
            value, self._interpreter, placer, {}, checksummed=False, stored_bytes=self._size
        )
        table.verify, self._window = self._check_counts, b""
        return table

    def _locate(self, storage: Storage, dtype: DType, shape: Shape) -> Range:
        if storage.nbytes % dtype.itemsize:
            raise ValueError
        offset = self._offsets[storage] if storage.nbytes else 0
        return Range(dtype, shape, self._uri, offset, storage.nbytes)

    def _check_counts(self) -> None:
        spans = [(offset - _COUNT_BYTES, _COUNT_BYTES) for offset in self._offsets.values()]
        counts = self._files.read_spans(self._uri, spans)
        for storage, count in zip(self._offsets, counts, strict=True):
            if int.from_bytes(count, "little") * tensors.itemsize(storage) != storage.nbytes:
                message = f"the storage {storage.key!r:.40} is not where or what the pickle says"
                raise DataLossError(f"{message}; copy the file again", self._uri)


def _simple(key: object) -> object:
    if type(key) not in (str, int):
        raise ValueError
    return key
