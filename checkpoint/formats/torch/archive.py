"""Reads the zip archives of torch 1.6 and later, and of TorchScript.

    NAME/data.pkl    the tree, in which a storage is ("storage", class, KEY, device, count)
    NAME/data/KEY    a storage's bytes
    NAME/byteorder   "little" or "big"
    NAME/code/...    TorchScript's classes, as Python; with NAME/constants.pkl

`zips` finds where each member's bytes are. `rebuilding` interprets the pickle, `tree` names the
tensors in its value, and `placing` makes each a range of its member, or a view of one. The
engine then reads those ranges straight into arrays, and checks them with the members' CRCs.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from fsio import parallel, store
from fsio.checkpoint.formats.common import zips
from fsio.checkpoint.formats.common.zips import Member
from fsio.checkpoint.formats.torch import modules, rebuilding, seal
from fsio.checkpoint.formats.torch.placing import Placer
from fsio.checkpoint.formats.torch.tabling import table_of
from fsio.checkpoint.formats.torch.tensors import Storage, Storages
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.checksums import CRC32
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Encoded, Range, Table
from fsio.checkpoint.transfer import deflate, memory
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, UnimplementedError
from fsio.plugin import MIB

_ALIGNMENT = 64
_DESCRIPTOR_SIZES = (16, 24)
_HEADER_SIZES = range(30, 192)  # Without the name.
_FEW_MEMBERS = 32
_READ = ("data.pkl", "byteorder", "constants.pkl")
_CODE = re.compile(r"code/.*\.py", re.IGNORECASE | re.DOTALL)  # torch's reader ignores case.
_MOST_INFLATION = 32  # Of pickles and code, which cost far more than their size, to the archive.


@gc_pause.paused()
def read_table(uri: str, files: FileSet, policy: Policy) -> Table:
    """Reads the directory and the pickle."""
    files.keep_end(uri)
    return _Archive(uri, files, policy).table()


class _Archive:
    def __init__(self, uri: str, files: FileSet, policy: Policy) -> None:
        self._uri = uri
        self._files = files
        self._policy = policy
        self._directory = zips.read_directory(uri, files, policy)
        self._records = records_of(self._directory.members)
        self._unread = dict(self._records)
        self._is_big_endian = False
        # torch can be told to leave every checksum at 0.
        self._checksummed = any(member.crc for member in self._records.values())

    def table(self) -> Table:
        is_inferred = not self._files.will_read and self._infer_offsets()
        if not is_inferred:
            self._read_headers(self._directory.members)
        sealed = seal.read_table(self._uri, self._files, self._directory, self._policy)
        table = sealed or self._interpreted()
        table.verify = self._check_offsets if is_inferred else None
        return table

    def _interpreted(self) -> Table:
        is_script = "constants.pkl" in self._records
        code = list(filter(_CODE.fullmatch, self._records)) if is_script else []
        content = self._read([*_READ, *code])
        if content.get("byteorder", b"little") not in (b"little", b"big"):
            raise DataLossError("the archive's byte order is neither little nor big")
        self._is_big_endian = content.get("byteorder") == b"big"

        storages = Storages()

        def persistent(key: Any) -> Storage:
            tag, kind, name, _, count = key
            if tag != "storage":
                raise ValueError
            return storages.named(kind, name, count)

        interpreter = rebuilding.interpreter(self._policy, persistent)
        value, _ = interpreter.load(content["data.pkl"])
        scripts: dict[str, modules.Script] = {}
        if is_script:
            storages = Storages()  # The constants have keys of their own.
            interpreter.load(content["constants.pkl"])
            for name in code:
                scripts |= modules.scripts_in(name[5:], content[name].decode(errors="replace"))
        placer = Placer(self._uri, self._files, self._policy, self._locate)
        size = self._files.size(self._uri)
        table = table_of(value, interpreter, placer, scripts, self._checksummed, size)
        if is_script:
            table.format = "torchscript"
            # Loading compiles these classes, and runs just this method of theirs.
            if not any(b"__setstate__" in content[name] for name in code):
                own = {name: True for name in table.foreign if name.startswith("__torch__.")}
                table.foreign = {**table.foreign, **own}
        table.verify_rest = self._verify_rest
        return table

    def _read_headers(self, members: list[Member]) -> None:
        part = zips.Directory(members, self._directory.offset)
        zips.read_starts(self._uri, self._files, part, 0, strict=True)

    def _infer_offsets(self) -> bool:
        """Spares a listing a request for each header. torch aligns its data, and leaves no gaps."""
        members = sorted(self._directory.members, key=lambda member: member.header_offset)
        if len(members) <= _FEW_MEMBERS:
            return False
        ends = [member.header_offset for member in members[1:]]
        for member, end in zip(members, ends, strict=False):
            start = end - member.stored_size
            member.offset = start - start % _ALIGNMENT
            padding = member.offset - member.header_offset - len(member.name)
            trailers = _DESCRIPTOR_SIZES if member.has_descriptor else (0,)
            if start % _ALIGNMENT not in trailers or padding not in _HEADER_SIZES:
                return False
        self._read_headers(members[-1:])
        return True

    def _check_offsets(self) -> None:
        headers = [dataclasses.replace(member) for member in self._directory.members]
        self._read_headers(headers)
        if headers != self._directory.members:
            raise DataLossError("the archive's headers do not match its directory", self._uri)

    def _read(self, names: list[str]) -> dict[str, bytes]:
        """Returns those of these small members that exist, verified."""
        members = {name: self._member(name) for name in names if name in self._records}
        size, policy = sum(member.size for member in members.values()), self._policy
        if size > policy.max_header_bytes:
            raise policy.exceeded("max_header_bytes", f"a pickle of {size:,} bytes")
        if size > policy.free_bytes // 128 + _MOST_INFLATION * self._files.size(self._uri):
            raise policy.exceeded("free_bytes", f"a pickle that inflates to {size:,} bytes")
        policy.check_metadata(size, "its pickle")
        spans = [(member.offset, member.stored_size) for member in members.values()]
        found = {}
        for name, data in zip(members, self._files.read_spans(self._uri, spans), strict=True):
            try:
                found[name] = self._unpack(members[name], data)
            except DataLossError as error:
                raise DataLossError(f"{name} is damaged: {error.message}; copy it again") from None
        return found

    def _unpack(self, member: Member, data: bytes | memoryview) -> bytes:
        if self._checksummed:
            return zips.unpack(member, data)
        return (
            deflate.inflate(data, member.size, deflate.RAW) if member.is_deflated else bytes(data)
        )

    def _member(self, name: str) -> Member:
        member = self._records.get(name)
        if member is None:
            raise DataLossError(f"the archive lacks {name!r:.60}; copy it again")
        if member.obstacle:
            raise UnimplementedError(f"{name} cannot be read: {member.obstacle}")
        self._unread.pop(name, None)
        return member

    def _locate(self, storage: Storage, dtype: DType, shape: Shape) -> Range | Encoded:
        member = self._member(f"data/{storage.key}")
        if member.size != storage.nbytes or member.size % dtype.itemsize:
            raise DataLossError(f"{member.name} does not have the size that the pickle gives it")
        if member.is_deflated:
            return self._deflated(member, dtype, shape)
        crc = member.crc if self._checksummed else None
        place = self._uri, member.offset, member.size
        return Range(dtype, shape, *place, crc, self._is_big_endian, 0, (), CRC32)

    def _deflated(self, member: Member, dtype: DType, shape: Shape) -> Range | Encoded:
        def elements(data: bytes) -> Array:
            flat = np.frombuffer(data, dtype.numpy).copy()
            if self._is_big_endian:
                memory.swap_bytes(flat)
            return flat

        def scan() -> Iterator[Array]:
            return map(elements, zips.stream(self._uri, self._files, member, 0, MIB))

        if member.size > MIB:
            return Encoded(dtype, shape, member.size, None, checksummed=True, scan=scan)
        stored = Range(dtype, shape, self._uri, member.offset, member.stored_size)
        stored.decode = lambda _, data: elements(self._unpack(member, data)).reshape(shape)
        stored.decoder_verifies, stored.unpacked_size = self._checksummed, member.size
        return stored

    def _verify_rest(self) -> None:
        rest = [m for m in self._unread.values() if self._checksummed and not m.obstacle]
        check = functools.partial(zips.verify, self._uri, self._files)
        parallel.for_each(check, rest, store.tuning(self._uri).concurrency)


def records_of(members: list[Member]) -> dict[str, Member]:
    """Returns the members by torch's names, unless another reader might find other ones."""
    names = [member.name for member in members]
    lowered = set(map(str.lower, names))  # torch's reader ignores case.
    if len(lowered) < len(names):
        raise DataLossError("the archive has two members of one name")
    if not members or "\0" in "".join(names) or min(m.header_offset for m in members):
        raise DataLossError("the archive hides a name or a member from some readers")
    root = names[0].partition("/")[0] + "/"
    records = {m.name[len(root) :]: m for m in members if m.name.startswith(root)}
    odd = (m for m in members if not m.name.startswith(root) and not zips.is_clutter(m))
    miscased = (n for n in _READ if n not in records and root.lower() + n in lowered)
    if (len(records) < len(members) and any(odd)) or any(miscased):
        raise DataLossError(
            f"the archive has members that are not named as torch's in {root!r:.60}"
        )
    if "data.pkl" not in records:
        raise DataLossError("the archive has no data.pkl; copy it again")
    return records
