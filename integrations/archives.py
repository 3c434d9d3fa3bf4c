"""Checks the checksums of a zip archive while torch reads it, which torch itself never does."""

import bisect
import contextlib
import io
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from zlib_ng import zlib_ng

import fsio

_HEADER = struct.Struct("<4s22x2H")  # signature, lengths of the name and the extra fields
_SIGNATURE = b"PK\3\4"
_FOLDER = 0x10  # torch leaves the memory of a member with this attribute unwritten.
_STEP = 32 << 20
_ZIPFILE_ERRORS = zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, ValueError


def is_archive(file: IO[bytes]) -> bool:
    """Whether a zip archive starts at the file's position, which stays as it is."""
    start = file.tell()
    signature = file.read(len(_SIGNATURE))
    file.seek(start)
    return signature == _SIGNATURE


class VerifiedArchive(io.RawIOBase):
    """A file that gives out no member's bytes unchecked. Read it inside `explaining`.

    A member that is read in one call, as torch's are, is checked in the caller's buffer.
    """

    def __init__(self, file: IO[bytes], uri: str | None) -> None:
        self._file, self._uri = file, uri
        self._origin = self._position = file.tell()
        self._failure: BaseException | None = None
        self._size = file.seek(0, os.SEEK_END) or file.tell()
        with self._unzipping():
            self._zip = zipfile.ZipFile(file)
        members = sorted(self._zip.infolist(), key=lambda member: member.header_offset)
        self._headers = [member.header_offset for member in members]
        if not members or self._headers[0] != self._origin or self._headers[-1] >= self._size:
            raise self._damaged("its directory")
        # torch can be told to leave every checksum at 0.
        self._unchecked = dict(enumerate(members)) if any(m.CRC for m in members) else {}
        self._starts: dict[int, int] = {}

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """Raises what made a read fail, in place of torch's guess."""
        try:
            yield
        except RuntimeError as error:
            if self._failure is None and "PytorchStreamReader" in str(error):
                raise self._damaged("the archive") from error
            if self._failure is None:
                raise
        finally:
            if self._failure is not None:
                raise self._failure from self._failure.__cause__

    def verify(self) -> None:
        """Checks every member, in bounded memory."""
        for number in list(self._unchecked):
            self._scan(number)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        """A failure reads as the end of the file, since torch's C code lets no exception by."""
        if self._failure is not None:
            return 0
        try:
            data = self._read(self._position, memoryview(buffer).cast("B"))
            self._check(self._position, data)
        except BaseException as failure:
            self._failure = failure
            return 0
        self._position += len(data)
        return len(data)

    def _read(self, offset: int, view: memoryview) -> memoryview:
        file: Any = self._file
        file.seek(offset)
        count = 0
        while count < len(view):
            if hasattr(file, "readinto"):
                got = file.readinto(view[count:])
            else:
                got = len(data := file.read(len(view) - count))
                view[count : count + got] = data
            if not got:
                break
            count += got
        return view[:count]

    def _check(self, offset: int, data: memoryview) -> None:
        stop = offset + len(data)
        first = max(bisect.bisect_right(self._headers, offset) - 1, 0)
        if stop == self._size and offset > self._origin:  # A search for the directory.
            first = bisect.bisect_left(self._headers, offset)
        for number in range(first, bisect.bisect_left(self._headers, stop)):
            if member := self._unchecked.get(number):
                begin = self._start(number) - offset
                end = begin + member.compress_size
                if begin >= 0 and end <= len(data) and member.compress_type == zipfile.ZIP_STORED:
                    self._accept(number, zlib_ng.crc32(data[begin:end]))
                elif begin < len(data) and end > 0:
                    self._scan(number)

    def _start(self, number: int) -> int:
        """Returns where a member's data starts, having checked what no checksum covers."""
        if number not in self._starts:
            member = self._unchecked[number]
            size = _HEADER.size + 4 * len(member.orig_filename)
            header = bytes(self._read(member.header_offset, memoryview(bytearray(size))))
            signature, named, extra = _HEADER.unpack_from(header.ljust(size))
            name = header[_HEADER.size : _HEADER.size + named]
            is_stored = member.compress_type == zipfile.ZIP_STORED
            if (
                signature != _SIGNATURE
                or member.orig_filename not in (name.decode(errors="replace"), name.decode("cp437"))
                or (is_stored and member.compress_size != member.file_size)
                or (member.file_size and member.external_attr & _FOLDER)
            ):
                raise self._damaged(f"the header of {member.filename!r}")
            self._starts[number] = member.header_offset + _HEADER.size + named + extra
        return self._starts[number]

    def _scan(self, number: int) -> None:
        member, start, crc = self._unchecked[number], self._start(number), 0
        if member.compress_type == zipfile.ZIP_STORED:
            buffer = np.empty(min(member.file_size, _STEP), np.uint8).data
            for done in range(0, min(member.file_size, self._size), _STEP):
                crc = zlib_ng.crc32(
                    self._read(start + done, buffer[: member.file_size - done]), crc
                )
        else:
            with self._unzipping(), self._zip.open(member) as content:
                while data := content.read(_STEP):
                    crc = zlib_ng.crc32(data, crc)
        self._accept(number, crc)

    def _accept(self, number: int, crc: int) -> None:
        member = self._unchecked.pop(number)
        if crc != member.CRC:
            raise self._damaged(repr(member.filename))

    @contextlib.contextmanager
    def _unzipping(self) -> Iterator[None]:
        """`zipfile` takes a failed request for a bad archive."""
        try:
            yield
        except fsio.InvalidArgumentError:  # A seek to before the start.
            raise self._damaged("its directory") from None
        except fsio.Error:
            raise
        except _ZIPFILE_ERRORS as error:
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise self._damaged("the archive") from None

    def _damaged(self, what: str) -> fsio.DataLossError:
        return fsio.DataLossError(f"{what} is damaged or cut short; use another copy", self._uri)
