"""Turns a safetensors header into a table.

file   = uint64 size of the header, header, the tensors' bytes with no gaps
header = JSON: {name: {"dtype", "shape", "data_offsets"}, "__metadata__": {key: text}}
"""

import contextlib
import math
import re
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.formats.common import relabeling, seals, strict_json
from fsio.checkpoint.schema import blocks, dtypes, gc_pause
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Range, Stored, Table, Unreadable
from fsio.checkpoint.transfer.files import FileSet, cut_short
from fsio.errors import DataLossError, Error

METADATA = "__metadata__"
OWN_PREFIX = "fsio."
MANIFEST, LABELS, SUMS = "fsio.manifest", "fsio.types", "fsio.crc32c"
MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

TYPE_NAMES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_TYPE_NAME = re.compile(r"[ -~]{1,64}")
_TYPES = {
    **{theirs: dtypes.BY_NAME[ours] for ours, theirs in TYPE_NAMES.items()},
    "F4": dtypes.FLOAT4,
}


class Header(NamedTuple):
    """One file's table, and its `__metadata__` if the file is sealed."""

    table: Table
    sealed: dict[str, str] | None


def read_header(uri: str, files: FileSet, policy: Policy) -> Header:
    """Reads the header of one file, which may be a shard."""
    try:
        size = int.from_bytes(files.read(uri, 0, 8), "little")
        if size > MAX_HEADER_BYTES:
            raise DataLossError(f"a safetensors header cannot have {size:,} bytes")
        if size > policy.max_header_bytes:
            raise policy.exceeded("max_header_bytes", f"a header of {size:,} bytes")
        return _parse(uri, files.read(uri, 8, size), files.size(uri), policy)
    except Error as error:
        error.uri = error.uri or uri
        raise


@gc_pause.paused()
def _parse(uri: str, text: bytes, file_size: int, policy: Policy) -> Header:
    is_sealed = seals.is_sealed_json(text)
    entries = strict_json.parse(text, "the header")
    notes = entries.pop(METADATA, None) or {}
    if not isinstance(notes, dict) or set(map(type, notes.values())) - {str}:
        raise DataLossError(f"the header's {METADATA} must map text to text")
    tensors = _ranges(uri, entries, 8 + len(text))
    _check_coverage(uri, list(tensors.values()), 8 + len(text), file_size)
    if not is_sealed:
        ordinary = Manifest(None, _ordinary_metadata(notes, policy))
        return Header(Table(_listed(tensors), [uri], ordinary), None)
    try:
        manifest, labels, sums = notes[MANIFEST], notes[LABELS], bytes.fromhex(notes[SUMS])
    except (KeyError, ValueError):
        raise DataLossError("fsio's metadata is malformed") from None
    seals.attach_sums(list(tensors.values()), sums)
    types = strict_json.parse(labels.encode(errors="replace"), LABELS)
    relabeling.relabel_all(tensors, types, carrier)
    return Header(Table(_listed(tensors), [uri], Manifest.decode(manifest, policy)), notes)


def carrier(dtype: DType, shape: Shape) -> tuple[DType, Shape]:
    """Returns the type and shape under which fsio stores such numbers."""
    if dtype.name in TYPE_NAMES:
        return dtype, shape
    if dtype is dtypes.BY_NAME["complex128"]:
        return dtypes.BY_NAME["float64"], (*shape, 2)
    return dtypes.BY_NAME[dtype.held_as or "uint8"], shape


def _ranges(uri: str, entries: dict[str, Any], base: int) -> dict[str, Range]:
    tensors = {}
    for name, entry in entries.items():
        try:
            dtype, sizes, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
            if type(sizes) is not list or {type(start), type(stop), *map(type, sizes)} != {int}:
                raise TypeError
            dtype = _TYPES.get(dtype) or _unknown(dtype)
        except (KeyError, TypeError, ValueError):
            raise DataLossError(f"the header's entry for {name!r} is malformed") from None
        stored = tensors[name] = Range(dtype, tuple(sizes), uri, base + start, stop - start)
        if stored.dtype is dtypes.FLOAT4:
            stored.decode, stored.unpacked_size = _unpack_float4, 2 * stored.size
    return tensors


def _unknown(name: object) -> DType:
    if not isinstance(name, str) or not _TYPE_NAME.fullmatch(name):
        raise ValueError
    return dtypes.placeholder(name)


def _listed(tensors: dict[str, Range]) -> dict[str, Stored]:
    listed: dict[str, Stored] = {**tensors}
    for name, stored in tensors.items():
        if not (stored.dtype.itemsize or stored.decode):
            reason = f"fsio lacks its dtype {stored.dtype}"
            listed[name] = Unreadable(name, reason, stored.dtype, stored.shape, stored.size)
    return listed


def _check_coverage(uri: str, ranges: list[Range], position: int, file_size: int) -> None:
    """The format allows no overlap and no spare bytes, so that a file cannot be two things."""
    for offset, size in sorted([(stored.offset, stored.size) for stored in ranges]):
        if offset != position or size < 0:
            raise DataLossError("the header's tensors overlap or leave holes")
        position += size
    if position > file_size:
        raise cut_short(uri, file_size, position)
    if position < file_size:
        raise DataLossError(f"the file has {file_size - position:,} bytes after its last tensor")


def _unpack_float4(stored: Range, data: memoryview) -> Array:
    shape = stored.shape
    if math.prod(shape) != 2 * len(data):
        raise DataLossError(f"{len(data):,} bytes do not match the shape {shape}")
    return blocks.unpack_float4(np.frombuffer(data, np.uint8)).reshape(shape)


def _ordinary_metadata(notes: dict[str, str], policy: Policy) -> dict[str, Any]:
    """Returns another tool's entries, over any that it copied from a file of ours."""
    copied: dict[str, Any] = {}
    with contextlib.suppress(KeyError, Error):
        copied = Manifest.decode(notes[MANIFEST], policy).metadata
    return copied | {key: text for key, text in notes.items() if not key.startswith(OWN_PREFIX)}
