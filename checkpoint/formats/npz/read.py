"""Turns an `.npz` archive into a table."""

import functools

import numpy as np

from fsio.checkpoint.formats.common import npy, relabeling, seals, zips
from fsio.checkpoint.formats.common.zips import Member
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.checksums import CRC32, Checksum
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Encoded, Range, Stored, Table, Unreadable
from fsio.checkpoint.transfer import deflate
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, Error, UnimplementedError

SUFFIX = ".npy"

_START_BYTES = 512  # Nearly always enough for an array's header, even deflated.
_PARSED_RECORD = 100  # The most memory that a record's types take, for each byte of its header.


def read_table(uri: str, files: FileSet, policy: Policy) -> Table:
    """Reads the directory and each array's header."""
    files.keep_end(uri)
    directory = zips.read_directory(uri, files, policy)
    starts = zips.read_starts(uri, files, directory, _START_BYTES)
    tensors: dict[str, Stored] = {}
    carriers = {}  # Those whose bytes are in the order that a label supposes.
    headers: list[bytes] = []
    records: set[bytes] = set()
    parsed = -policy.free_bytes
    for member, start in zip(directory.members, starts, strict=True):
        if zips.is_clutter(member):
            continue
        name = member.name.removesuffix(SUFFIX)
        if zips.is_torch_pickle(member.name):
            raise DataLossError("the archive is one of arrays to numpy, and a pickle to PyTorch")
        if name in tensors:
            raise DataLossError(f"the archive has the duplicate name {name!r}")
        try:
            header = _read_header(uri, files, member, start)
            stored = _storage(uri, files, member, header and header.storage)
            tensors[name] = header.arranged(stored) if header else stored
        except UnimplementedError as error:
            size = member.stored_size if member.obstacle else member.size
            tensors[name] = unreadable = Unreadable(name, error.message, nbytes=size)
            unreadable.verify = functools.partial(_verify_member, uri, files, member)
            continue
        except Error as error:
            raise type(error)(f"tensor {name!r}: {error.message}") from None
        is_in_order = header and not header.is_transposed
        if is_in_order and isinstance(stored, Range) and not stored.decoder_verifies:
            carriers[name] = stored
        headers.append(header.content if header else b"")
        if header and header.stored_as.names and header.content not in records:
            records.add(header.content)
            parsed += _PARSED_RECORD * len(header.content)
            policy.check_total(parsed, f"the types of {len(records):,} kinds of record")
            policy.check_expansion(parsed, files.size(uri), "the types of its records")

    seal = seals.read_block(uri, files, directory.offset, policy)
    if seal is None:
        return Table(tensors, [uri])
    record, sums = seal
    relabeling.relabel_all(carriers, record.get("types"), carrier)
    ranges = [stored for stored in tensors.values() if isinstance(stored, Range)]
    if len(ranges) < len(tensors) or record.get("headers") != headers_crc(list(tensors), headers):
        raise seals.broken()
    seals.attach_sums([stored for stored in ranges if stored.size > CHUNK_SIZE], sums)
    return Table(tensors, [uri], Manifest.decode(str(record.get("manifest")), policy))


def _verify_member(uri: str, files: FileSet, member: Member) -> None:
    """It may be damage that made a header ask for what fsio lacks."""
    if not member.obstacle:
        zips.verify(uri, files, member)


def carrier(dtype: DType, shape: Shape) -> tuple[DType, Shape]:
    """Returns the type and shape under which fsio stores such numbers."""
    is_known = hasattr(np, dtype.held_as or dtype.name)
    return dtypes.for_reading(dtype.numpy if is_known else np.dtype(f"V{dtype.itemsize}")), shape


def headers_crc(names: list[str], headers: list[bytes]) -> int:
    """Returns the checksum that lets names, types and shapes be trusted before any data is read."""
    return CRC32.update(b"".join(headers), CRC32.update("\0".join(names).encode(), 0))


def _read_header(uri: str, files: FileSet, member: Member, start: bytes) -> npy.Header | None:
    """Returns None for a member that is not an array."""
    if member.obstacle:
        raise UnimplementedError(member.obstacle)
    if member.is_deflated:
        start = deflate.inflate_start(start, npy.MAX_HEADER_BYTES)
    if npy.MAGIC.startswith(start[: len(npy.MAGIC)]) and len(start) < npy.header_size(start):
        start = files.read(uri, member.offset, min(member.stored_size, 2 * npy.MAX_HEADER_BYTES))
        if member.is_deflated:
            start = deflate.inflate_start(start, npy.MAX_HEADER_BYTES)
    return npy.parse_header(start, member.size) if start.startswith(npy.MAGIC) else None


def _storage(
    uri: str, files: FileSet, member: Member, header: npy.Header | None
) -> Range | Encoded:
    spare = member.size - len(header.content) - header.nbytes if header else 0
    if header and spare < 0:
        raise DataLossError(f"{member.size:,} bytes do not match the shape {header.shape}")
    if header and not spare and header.is_large and (member.is_deflated or not header.is_plain):
        stream = functools.partial(zips.stream, uri, files, member, len(header.content))
        return header.scanned(stream, checksummed=True)
    if header and not spare and not member.is_deflated:
        stored = header.range(uri, member.offset)
        stored.crc, stored.checksum = member.crc, _checksum_after(header.content)
        return stored
    dtype, shape = (header.dtype, header.shape) if header else (dtypes.STRING, ())
    stored = Range(dtype, shape, uri, member.offset, member.stored_size, decoder_verifies=True)
    stored.decode = functools.partial(_unpack, member, header)
    stored.unpacked_size = header.nbytes + spare if header else max(member.size, 1)
    return stored


@functools.lru_cache(1024)
def _checksum_after(header: bytes) -> Checksum:
    return CRC32._replace(initial=CRC32.update(header, 0))


def _unpack(member: Member, header: npy.Header | None, _: Range, data: memoryview) -> Array:
    """As in numpy, a member that is no array loads as its bytes, and spare bytes are dropped."""
    content = zips.unpack(member, data)
    if header is None:
        return np.array(content, object)
    return header.decode(memoryview(content)[len(header.content) :])
