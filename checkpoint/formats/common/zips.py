"""Zip archives, as `.npz`, `.keras` and `.pt` use them.

    archive   = members, directory, [zip64 end, its locator], end, comment
    member    = local header, name, extra fields, data
    directory = for each member: entry, name, extra fields, comment

`zipfile` takes a failed read for a bad archive, and cannot fetch or write members in parallel.
"""

import collections
import functools
import itertools
import operator
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fsio import store
from fsio.checkpoint.schema.checksums import CRC32
from fsio.checkpoint.schema.dtypes import BY_NAME
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer import deflate, memory, ranges
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError
from fsio.plugin import MIB, Bytes

LOCAL_HEADER, END = b"PK\3\4", b"PK\5\6"
_ENTRY, _END64, _LOCATOR = b"PK\1\2", b"PK\6\6", b"PK\6\7"

# signature, version, flags, method, time, CRC, stored size, size, name and extra lengths
_LOCAL_FIELDS = struct.Struct("<4s3H4I2H")
# signature, two versions, then as above; comment length, disk, attributes, the header's offset
_ENTRY_FIELDS = struct.Struct("<4s4H4I3H8xI")
_END_FIELDS = struct.Struct("<4s4x2H2IH")  # signature, count twice, size, offset, comment length
_END64_FIELDS = struct.Struct("<4sQ2H8x4Q")
_LOCATOR_FIELDS = struct.Struct("<4s4xQI")

_STORED, _DEFLATED = 0, zlib.DEFLATED
_ENCRYPTED, _DESCRIPTOR, _UTF8 = 1, 1 << 3, 1 << 11
_ZIP64_FIELD, _PADDING_FIELD = 1, 0xD935
_ZIP64_VERSION = 45
_MAX_SHORT, _MAX_LONG = 0xFFFF, 0xFFFFFFFF
_JANUARY_1980 = 0x210000
_USUAL_EXTRA_BYTES = 128
_PARSED_MEMBER = 512  # About the memory that each takes, with its header.

MAX_NAME_BYTES = _MAX_SHORT


@dataclass(slots=True)
class Member:
    """One file in an archive."""

    name: str
    header_offset: int
    size: int
    stored_size: int
    crc: int
    is_deflated: bool = False
    obstacle: str = ""
    """Why it cannot be unpacked, if it cannot."""
    has_descriptor: bool = False
    """Whether its checksum and sizes follow its data, and are not in its header."""
    offset: int = -1
    """Where its data starts, once `read_starts` has found that."""


class Directory(NamedTuple):
    """The members, and the offset of the directory that lists them."""

    members: list[Member]
    offset: int


def first_name(head: bytes) -> bytes:
    """Returns the name of the first member, given the start of an archive."""
    start = _LOCAL_FIELDS.size
    return head[start : start + int.from_bytes(head[start - 4 : start - 2], "little")]


def read_directory(uri: str, files: FileSet, policy: Policy = DEFAULT) -> Directory:
    """Lists an archive."""
    try:
        count, size, offset = _read_end(uri, files)
        if size > policy.max_header_bytes:
            raise policy.exceeded("max_header_bytes", f"a directory of {size:,} bytes")
        if count > policy.max_tensors:
            raise policy.exceeded("max_tensors", f"a count of {count:,} members")
        policy.check_metadata(size + _PARSED_MEMBER * min(count, size), "its directory")
        members = list(_parse_entries(files.read(uri, offset, size), count))
    except (struct.error, UnicodeDecodeError):
        raise DataLossError("the archive's directory is damaged; copy it again", uri) from None
    return Directory(members, offset)


def _read_end(uri: str, files: FileSet) -> tuple[int, int, int]:
    file_size = files.size(uri)
    for reach in (256, 256 + _MAX_SHORT):  # Few archives have a comment.
        start = max(file_size - reach, 0)
        tail = files.read(uri, start, file_size - start)
        position = tail.rfind(END, 0, max(len(tail) - _END_FIELDS.size + len(END), 0))
        if position >= (_END64_FIELDS.size + _LOCATOR_FIELDS.size if start else 0):
            break
    else:
        raise DataLossError("the archive is cut short or damaged; copy it again", uri)
    count, size, offset = _END_FIELDS.unpack_from(tail, position)[2:5]
    locator = position - _LOCATOR_FIELDS.size
    if locator >= _END64_FIELDS.size and tail.startswith(_LOCATOR, locator):
        position = locator - _END64_FIELDS.size
        signature, *_, wide_count, wide_size, wide_offset = _END64_FIELDS.unpack_from(
            tail, position
        )
        if (  # Readers differ in which of these they believe.
            (signature, start + position) != (_END64, _LOCATOR_FIELDS.unpack_from(tail, locator)[1])
            or count not in (wide_count, _MAX_SHORT)
            or size not in (wide_size, _MAX_LONG)
            or offset not in (wide_offset, _MAX_LONG)
        ):
            raise struct.error
        count, size, offset = wide_count, wide_size, wide_offset
    if offset + size != start + position:
        raise struct.error
    return count, size, offset


def _parse_entries(content: bytes, count: int) -> Iterator[Member]:
    position, unpack, fixed = 0, _ENTRY_FIELDS.unpack_from, _ENTRY_FIELDS.size
    for _ in range(count):
        signature, _, _, flags, method, _, crc, stored, size, named, extra, comment, offset = (
            unpack(content, position)
        )
        if signature != _ENTRY:
            raise struct.error
        position += fixed + named
        is_deflated, obstacle, has_descriptor, encoding = _traits(flags, method)
        raw = content[position - named : position]
        name = raw.decode("ascii" if raw.isascii() else encoding)  # cp437 is slow.
        if _MAX_LONG in (size, stored, offset):
            fields = content[position : position + extra]
            size, stored, offset = _widened([size, stored, offset], fields)
        position += extra + comment
        yield Member(name, offset, size, stored, crc, is_deflated, obstacle, has_descriptor)
    if position != len(content):
        raise struct.error


@functools.lru_cache(64)
def _traits(flags: int, method: int) -> tuple[bool, str, bool, str]:
    """Returns a member's `is_deflated`, `obstacle` and `has_descriptor`, and its name's codec."""
    obstacle = ""
    if flags & _ENCRYPTED:
        obstacle = "it is encrypted, so unpack the archive first"
    elif method not in (_STORED, _DEFLATED):
        obstacle = f"its compression (method {method}) is not deflate, so unpack the archive first"
    encoding = "utf-8" if flags & _UTF8 else "cp437"
    return method == _DEFLATED, obstacle, bool(flags & _DESCRIPTOR), encoding


def _widened(values: list[int], fields: bytes) -> list[int]:
    """Replaces the values that did not fit in 32 bits with those in the zip64 field."""
    position = 0
    while (field := struct.unpack_from("<2H", fields, position))[0] != _ZIP64_FIELD:
        position += 4 + field[1]
    wide = iter(struct.unpack_from(f"<{values.count(_MAX_LONG)}Q", fields, position + 4))
    return [next(wide) if value == _MAX_LONG else value for value in values]


def read_starts(
    uri: str, files: FileSet, directory: Directory, wanted: int, strict: bool = False
) -> list[bytes]:
    """Sets each member's `offset`, and returns `wanted` stored bytes from there, or all it has.

    With `strict`, a header's method, sizes and checksum must be the directory's too.
    """
    reach = _LOCAL_FIELDS.size + _USUAL_EXTRA_BYTES + wanted
    members, end = directory
    ordered = sorted(members, key=operator.attrgetter("header_offset"))
    if ordered and ordered[-1].header_offset >= end:
        raise DataLossError("a member lies outside the archive", uri)
    spans = [
        (m.header_offset, min(reach + 4 * len(m.name), end - m.header_offset)) for m in members
    ]
    starts = []
    for member, content in zip(members, files.read_spans(uri, spans), strict=True):
        skip = _check_header(member, content, strict)
        member.offset = member.header_offset + skip
        if wanted:
            start = content[skip : skip + (size := min(wanted, member.stored_size))]
            starts.append(start if len(start) == size else files.read(uri, member.offset, size))
    for member in reversed(ordered):
        if member.offset + member.stored_size > end:
            raise DataLossError("the archive's members overlap", uri)
        end = member.header_offset
    return starts


def _check_header(member: Member, content: bytes, strict: bool) -> int:
    """Returns the header's size. No checksum covers a name, but each is stored twice."""
    try:
        signature, _, flags, method, _, crc, stored, size, named, extra = _LOCAL_FIELDS.unpack_from(
            content
        )
        is_deflated, obstacle, has_descriptor, encoding = _traits(flags, method)
        name_end: int = _LOCAL_FIELDS.size + named
        raw = content[_LOCAL_FIELDS.size : name_end]
        agrees = raw.decode("ascii" if raw.isascii() else encoding) == member.name
        if strict and not has_descriptor:
            agrees &= stored in (member.stored_size, _MAX_LONG) and size in (member.size, _MAX_LONG)
            agrees &= crc == member.crc
        if (
            agrees
            and (signature, obstacle) == (LOCAL_HEADER, member.obstacle)
            and (is_deflated == member.is_deflated or not strict)
            and (member.size == member.stored_size or member.is_deflated or obstacle)
        ):
            return name_end + int(extra)
    except (struct.error, UnicodeDecodeError):
        pass
    raise DataLossError(f"the header of {member.name!r} does not match the archive's directory")


def is_clutter(member: Member) -> bool:
    """Whether a member is one that archivers add: a folder, or a side file from macOS."""
    return member.name.endswith("/") or (
        member.name.startswith("__MACOSX/") and "/._" in member.name
    )


def is_torch_pickle(name: str) -> bool:
    """Whether `torch.load` might unpickle a member of that name."""
    return name.partition("/")[2].lower() == "data.pkl"


def unpack(member: Member, data: Bytes) -> bytes:
    """Returns a member's content, verified, given its stored bytes."""
    content = deflate.inflate(data, member.size, deflate.RAW) if member.is_deflated else bytes(data)
    if CRC32.update(content, 0) != member.crc:
        raise DataLossError("its checksum does not match")
    return content


def stream(uri: str, files: FileSet, member: Member, skip: int, step: int) -> Iterator[bytes]:
    """Yields a member's content after `skip` bytes, `step` at a time, and then verifies it."""
    end = member.offset + member.stored_size
    pieces = files.stream(uri, member.offset, end, store.tuning(uri).read_size)
    if member.is_deflated:
        pieces = deflate.inflating(pieces, member.size, deflate.RAW)
    sizes = itertools.chain([skip], itertools.repeat(step))
    content = memory.recut(ranges.checked(pieces, CRC32, member.crc), sizes)
    return itertools.islice(content, bool(skip), None)


def verify(uri: str, files: FileSet, member: Member) -> None:
    """Checks a member's checksum, in bounded memory."""
    try:
        if member.is_deflated:
            collections.deque(stream(uri, files, member, 0, MIB), 0)
        else:
            content = Range(BY_NAME["uint8"], (member.size,), uri, member.offset, member.size)
            content.crc, content.checksum = member.crc, CRC32
            ranges.verify(files, content)
    except DataLossError as error:
        raise DataLossError(f"{member.name} is damaged: {error.message}", uri) from None


def local_header(member: Member, alignment: int) -> bytes:
    """Returns the header of a stored member, padded so that its data is aligned."""
    name = member.name.encode()
    extra = _zip64_field([member.size, member.size])
    unpadded = member.header_offset + _LOCAL_FIELDS.size + len(name) + len(extra) + 6
    padding = -unpadded % alignment
    extra += struct.pack("<3H", _PADDING_FIELD, 2 + padding, alignment) + bytes(padding)
    fields = _common_fields(member, name, extra)
    return _LOCAL_FIELDS.pack(LOCAL_HEADER, *fields) + name + extra


def build_directory(members: list[Member], offset: int) -> bytes:
    """Returns all that follows the members of an archive, from `offset`."""
    entries = []
    for member in members:
        name = member.name.encode()
        extra = _zip64_field([member.size, member.size, member.header_offset])
        fields = (*_common_fields(member, name, extra), 0, min(member.header_offset, _MAX_LONG))
        entries.append(_ENTRY_FIELDS.pack(_ENTRY, _ZIP64_VERSION, *fields) + name + extra)
    count, size = len(members), sum(map(len, entries))
    if count >= _MAX_SHORT or offset + size >= _MAX_LONG:
        rest, versions = _END64_FIELDS.size - 12, (_ZIP64_VERSION, _ZIP64_VERSION)
        entries.append(_END64_FIELDS.pack(_END64, rest, *versions, count, count, size, offset))
        entries.append(_LOCATOR_FIELDS.pack(_LOCATOR, offset + size, 1))
    count, size, offset = min(count, _MAX_SHORT), min(size, _MAX_LONG), min(offset, _MAX_LONG)
    return b"".join([*entries, _END_FIELDS.pack(END, count, count, size, offset, 0)])


def _common_fields(member: Member, name: bytes, extra: bytes) -> tuple[int, ...]:
    size = min(member.size, _MAX_LONG)
    fixed = _ZIP64_VERSION, _UTF8, _STORED, _JANUARY_1980
    return *fixed, member.crc, size, size, len(name), len(extra)


def _zip64_field(values: list[int]) -> bytes:
    wide = [value for value in values if value >= _MAX_LONG]
    return struct.pack(f"<2H{len(wide)}Q", _ZIP64_FIELD, 8 * len(wide), *wide) if wide else b""
