"""The seal of a torch file, which gives the exact tree with no need to interpret the pickle.

    archive = data.pkl, byteorder, version, data/0, data/1, ..., seal, directory

Python's own numbers and strings are in the pickle, as torch would have them. So that they can be
read like any tensor, the seal holds them again, ahead of its checksums. Its record has:

    tensors   the dtype and shape of each `data/KEY`
    values    the dtype and size of each of those numbers and strings
    names     for each leaf, its KEY, or the complement of its place among the values
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fsio.checkpoint.formats.common import relabeling, seals, zips
from fsio.checkpoint.formats.torch import pickler, values
from fsio.checkpoint.formats.torch.pickler import Leaf
from fsio.checkpoint.formats.torch.tensors import checked_shape
from fsio.checkpoint.schema import blocks, dtypes, gc_pause
from fsio.checkpoint.schema.checksums import CRC32
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.manifest import Manifest, Structure
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Range, Stored, Table, View
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE, crc32c
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.trees import objects, structures
from fsio.errors import InvalidArgumentError

VALUE_KINDS = (
    *("bool", "int", "bigint", "float", "complex", "str", "str_", "bytes", "bytes_", "bytearray"),
    *objects.TEXT_KINDS,
)
"""The leaves that torch does not see as tensors."""

_BYTE = dtypes.BY_NAME["uint8"]


def storage_name(key: int) -> str:
    """Names the member that holds a tensor."""
    return f"archive/data/{key}"


def records(
    manifest: Manifest, found: Mapping[str, Leaf | Array], policy: Policy
) -> dict[str, bytes]:
    """Returns the members that come before the tensors. An array stands for a Python value."""
    made: dict[tuple[int, str], object] = {}

    def decode(name: str, description: Structure, leaf: Leaf | Array) -> object:
        if isinstance(leaf, Leaf) == (description in VALUE_KINDS):
            raise seals.forged(f"{name!r} is not what its tree says")
        if isinstance(leaf, Leaf):
            return leaf
        if (key := (id(leaf), str(description))) not in made:
            made[key] = values.leaf_for_torch(description, leaf)
        return made[key]

    tree: object = dict(found)
    if manifest.structure is not None:
        tree = structures.unflatten(
            manifest.structure, found.__getitem__, decode, policy, False, values.container_for_torch
        )
    return {
        "archive/data.pkl": pickler.dumps(tree),
        "archive/byteorder": b"little",
        "archive/version": b"3\n",
    }


@gc_pause.paused()
def read_table(uri: str, files: FileSet, directory: zips.Directory, policy: Policy) -> Table | None:
    """Returns the table of a file that is as fsio wrote it, or None if it has no seal.

    The offsets of its members must be known.
    """
    seal = seals.read_block(uri, files, directory.offset, policy)
    if seal is None:
        return None
    record, tail = seal
    manifest = Manifest.decode(str(record.get("manifest")), policy)
    if any(member.is_deflated or member.obstacle for member in directory.members):
        raise seals.broken()
    try:
        first = len(directory.members) - len(record["tensors"])
        ranges = _ranges(uri, directory.members[first:], record["tensors"])
        start = directory.offset - seals.FOOTER_SIZE - len(tail)
        scalars, arrays = _values(uri, start, tail, record["values"])
        found = [Leaf(key, r.dtype, r.shape, r.size) for key, r in enumerate(ranges)]
        places, by_place = record["names"].items(), [*found, *reversed(arrays)]
        expected = records(manifest, {name: by_place[place] for name, place in places}, policy)
    except (AttributeError, LookupError, TypeError, ValueError, InvalidArgumentError):
        raise seals.forged("its record does not fit the archive") from None
    _check_records(uri, files, directory.members[:first], expected)
    sums = tail[sum(value.size for value in scalars) :]
    seals.attach_sums([stored for stored in ranges if stored.size > CHUNK_SIZE], sums)
    stored = [*map(_unpaired, ranges), *reversed(scalars)]
    return Table({name: stored[place] for name, place in places}, [uri], manifest)


def _ranges(uri: str, members: list[zips.Member], labels: list[Any]) -> list[Range]:
    ranges = []
    for key, (member, label) in enumerate(zip(members, labels, strict=True)):
        stored = Range(_BYTE, (), uri, member.offset, member.size, member.crc, checksum=CRC32)
        relabeling.relabel(stored, label)
        checked_shape(stored.shape)
        if member.name != storage_name(key):
            raise ValueError
        ranges.append(stored)
    return ranges


def _values(uri: str, start: int, tail: bytes, rows: list[Any]) -> tuple[list[Range], list[Array]]:
    ranges, arrays, position = [], [], 0
    for dtype, size in rows:
        data = memoryview(tail)[position : position + size]
        stored = Range(_BYTE, (), uri, start + position, len(data), crc32c(data, 0))
        relabeling.relabel(stored, [dtype, []])
        if stored.decode:
            arrays.append(stored.decode(stored, data))
        else:
            arrays.append(np.frombuffer(data, stored.dtype.numpy).reshape(()))
        ranges.append(stored)
        position += len(data)
    return ranges, arrays


def _check_records(
    uri: str, files: FileSet, members: list[zips.Member], expected: dict[str, bytes]
) -> None:
    shown = [(member.name, member.size) for member in members]
    if shown != [(name, len(content)) for name, content in expected.items()]:
        raise seals.forged("torch would find other members")
    contents = files.read_spans(uri, [(member.offset, member.size) for member in members])
    for member, content in zip(members, contents, strict=True):
        if CRC32.update(content, 0) != member.crc:
            raise seals.broken()
        if content != expected[member.name]:
            raise seals.forged("torch would load something else")


def _unpaired(stored: Range) -> Stored:
    if not pickler.is_paired(stored.dtype, stored.shape):
        return stored
    if 2 * stored.size != math.prod(stored.shape):
        raise seals.forged(f"{stored.size:,} bytes do not match the shape {stored.shape}")
    if stored.chunk_size:
        stored.crc = None  # Or else it could only be read whole.
    return View.of_blocks(stored, blocks.PACKED_FLOAT4)
