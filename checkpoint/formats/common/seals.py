"""Seals: what tells a file as fsio wrote it from one that another tool has since saved.

A seal vouches for fsio's checksums and tree, and sits in bytes that no other tool carries over. A
file with a seal must match it. A file with none is an ordinary file, whatever metadata it kept.
A mark that is nearly right is a damaged seal, so that no flipped bit can make one vanish.
"""

import json
import operator
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from fsio.checkpoint.formats.common import strict_json
from fsio.checkpoint.schema.columns import Columns, Ints, clipped
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE, crc32c
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.write import FileSums
from fsio.errors import DataLossError

MARK = b"\x93fsio seal\r\n\x1a\xf5\x10\xa7"

_SIZES = struct.Struct("<3Q")  # The record's, the checksums', and the offset where the seal ends.
FOOTER_SIZE = _SIZES.size + 4 + len(MARK)
_BLANK_MARK = b"\t \t\t  \t \t\t\t   \t }"
_BLANK_BITS = str.maketrans("01", " \t")
_BLANK_SIZE = 32 + len(_BLANK_MARK)


def broken() -> DataLossError:
    """Returns the error for metadata that does not match its seal."""
    return DataLossError("the file's metadata is damaged: its checksum does not match")


def forged(evidence: str) -> DataLossError:
    """Returns the error for a seal that disagrees with what the format's own library reads."""
    return DataLossError(f"fsio's seal is forged: {evidence}; get the file from a trusted source")


def _resembles(found: bytes, mark: bytes) -> bool:
    return sum(map(operator.eq, found, mark)) >= len(mark) - len(mark) // 4


def seal_json(text: bytes, size: int) -> bytes:
    """Pads a JSON object to `size` bytes, with its CRC in the white space before the last brace."""
    body = text.removesuffix(b"}").ljust(size - _BLANK_SIZE)
    return body + f"{crc32c(body, 0):032b}".translate(_BLANK_BITS).encode() + _BLANK_MARK


def sealed_json_size(size: int) -> int:
    """Returns the least size that `seal_json` needs for a text of `size` bytes."""
    return size + _BLANK_SIZE


def is_sealed_json(text: bytes) -> bool:
    """Whether `text` came from `seal_json`. Raises if it did and has changed."""
    if not _resembles(text[-len(_BLANK_MARK) :], _BLANK_MARK):
        return False
    if seal_json(text[:-_BLANK_SIZE] + b"}", len(text)) != text:
        raise broken()
    return True


class Block:
    """A seal for bytes that a format skips: a JSON record, checksums, sizes, a CRC and the mark."""

    def __init__(self, record: dict[str, Any], sums_size: int) -> None:
        self._record = json.dumps(record, separators=(",", ":")).encode()
        self.size = len(self._record) + sums_size + FOOTER_SIZE

    def encode(self, sums: bytes, offset: int) -> bytes:
        """Returns the block that goes at `offset`."""
        body = self._record + sums + _SIZES.pack(len(self._record), len(sums), offset + self.size)
        return body + struct.pack("<I", crc32c(body, 0)) + MARK


def read_block(
    uri: str, files: FileSet, end: int, policy: Policy
) -> tuple[dict[str, Any], bytes] | None:
    """Returns the record and checksums of the `Block` that ends at `end`, if there is one."""
    footer = files.read(uri, end - FOOTER_SIZE, FOOTER_SIZE) if end >= FOOTER_SIZE else b""
    if not _resembles(footer[-len(MARK) :], MARK):
        return None
    record_size, sums_size, own_end = _SIZES.unpack_from(footer)
    size = record_size + sums_size
    if size > end - FOOTER_SIZE:
        raise broken()
    if size > policy.max_header_bytes:
        raise policy.exceeded("max_header_bytes", f"metadata of {size:,} bytes")
    body = files.read(uri, end - FOOTER_SIZE - size, size)
    crc = crc32c(footer[: _SIZES.size], crc32c(body, 0))
    if footer[_SIZES.size :] != struct.pack("<I", crc) + MARK:
        raise broken()
    if own_end != end:  # It seals another file, which this one holds as data.
        return None
    policy.check_json(record := body[:record_size], "fsio's metadata")
    return strict_json.parse(record, "fsio's metadata"), body[record_size:]


def sums_size(sizes: Iterable[int]) -> int:
    """Returns how long `pack_sums` makes the checksums of tensors of those sizes."""
    return 4 * sum([-(-size // CHUNK_SIZE) or 1 for size in sizes])


def pack_sums(sums: FileSums, rows: Iterable[int]) -> bytes:
    """Returns a little-endian CRC for each of those rows, or each chunk of one that has several."""
    crcs, chunks = sums.crcs.data, sums.chunk_crcs
    return np.array([c for row in rows for c in chunks.get(row) or (crcs[row],)], "<u4").tobytes()


def attach_sums(ranges: list[Range], packed: bytes) -> None:
    """Gives each range its part of what `pack_sums` returned."""
    crcs, firsts, counts = _split_sums(
        np.array([clipped(r.size) for r in ranges], np.int64), packed
    )
    for stored, first, count in zip(ranges, firsts.tolist(), counts.tolist(), strict=True):
        if count == 1:
            stored.crc = int(crcs[first])
        else:
            stored.chunk_size, stored.chunk_crcs = CHUNK_SIZE, crcs[first : first + count].tolist()


def attach_to_rows(columns: Columns, packed: bytes) -> None:
    """Does `attach_sums` for every row, before any has an object."""
    rows = columns.rows
    columns.chunk_crcs, rows["first_chunk"], counts = _split_sums(rows["size"], packed)
    is_chunked = counts > 1
    rows["crc"] = np.where(is_chunked, rows["crc"], columns.chunk_crcs[rows["first_chunk"]])
    rows["chunk_size"], rows["chunk_count"] = CHUNK_SIZE * is_chunked, counts * is_chunked
    rows["checksummed"] = True


def _split_sums(sizes: Ints, packed: bytes) -> tuple[Array, Ints, Ints]:
    """Returns the checksums, and for each size its first among them and their count."""
    counts = np.maximum(-(-sizes // CHUNK_SIZE), 1)
    if sizes.min(initial=0) < 0 or len(packed) != 4 * counts.sum(dtype=np.float64):
        raise DataLossError("fsio's checksums do not match the file's tensors")
    return np.frombuffer(packed, "<u4"), np.cumsum(counts) - counts, counts
