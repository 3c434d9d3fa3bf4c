"""Turns a safetensors header into a table.

file   = uint64 size of the header, header, the tensors' bytes with no gaps
header = JSON: {name: {"dtype", "shape", "data_offsets"}, "__metadata__": {key: text}}
"""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.formats.common import relabeling, seals, strict_json
from fsio.checkpoint.schema import blocks, dtypes, gc_pause
from fsio.checkpoint.schema.columns import (
    NO_CRC,
    ROW,
    Columns,
    Ints,
    Kind,
    Rows,
    Tensors,
    numbered,
    numbering,
)
from fsio.checkpoint.schema.damage import cut_short
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table, Unreadable, View
from fsio.checkpoint.schema.validation import NUMPY_MAX_RANK
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, Error, naming

METADATA = "__metadata__"
OWN_PREFIX = "fsio."
MANIFEST, LABELS, SUMS = "fsio.manifest", "fsio.types", "fsio.crc32c"
MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

TYPE_NAMES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_LARGEST_OFFSET = 2**60
_TYPE_NAME = re.compile(r"[ -~]{1,64}")
_NUMBER = "(?!0[0-9])[0-9]{1,18}+"
_USUAL_ENTRY = re.compile(
    r'"([^"]*+)":\{("dtype":"[0-9A-Z_]{1,64}+","shape":\[[0-9,]*+\]),'
    rf'"data_offsets":\[({_NUMBER},{_NUMBER})\]\}}'
)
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
    with naming(uri):
        size = int.from_bytes(files.read(uri, 0, 8), "little")
        if size > MAX_HEADER_BYTES:
            raise DataLossError(f"a safetensors header cannot have {size:,} bytes")
        if size > policy.max_header_bytes:
            raise policy.exceeded("max_header_bytes", f"a header of {size:,} bytes")
        return _parse(uri, files.read(uri, 8, size), files.size(uri), policy)


@gc_pause.paused()
def _parse(uri: str, text: bytes, file_size: int, policy: Policy) -> Header:
    policy.check_json(text, "its header")
    is_sealed = seals.is_sealed_json(text)
    tensors, notes = _read_usual(uri, text) or _read_any(uri, text)
    if not isinstance(notes := notes or {}, dict) or set(map(type, notes.values())) - {str}:
        raise DataLossError(f"the header's {METADATA} must map text to text")
    _check_coverage(uri, tensors.columns.rows, 8 + len(text), file_size)
    if not is_sealed:
        _put_objects(tensors, {})
        return Header(
            Table(tensors, [uri], Manifest(None, _ordinary_metadata(notes, policy))), None
        )
    try:
        manifest, labels, sums = notes[MANIFEST], notes[LABELS], bytes.fromhex(notes[SUMS])
    except (KeyError, ValueError):
        raise DataLossError("fsio's metadata is malformed") from None
    seals.attach_to_rows(tensors.columns, sums)
    _put_objects(tensors, strict_json.parse(labels.encode(errors="replace"), LABELS))
    return Header(Table(tensors, [uri], Manifest.decode(manifest, policy)), notes)


def carrier(dtype: DType, shape: Shape) -> tuple[DType, Shape]:
    """Returns the type and shape under which fsio stores such numbers."""
    if dtype.name in TYPE_NAMES:
        return dtype, shape
    if dtype is dtypes.BY_NAME["complex128"]:
        return dtypes.BY_NAME["float64"], (*shape, 2)
    return dtypes.BY_NAME[dtype.held_as or "uint8"], shape


def _read_usual(uri: str, text: bytes) -> tuple[Tensors, Any] | None:
    """Does `_read_any` with no dict for each tensor, if they are spelled as the library does it.

    That is, as members that follow one another with no space, after any metadata.
    """
    with contextlib.suppress(Error, ValueError, RecursionError):
        before = text[: text.rindex(b'"', 0, text.index(b'":{"dtype":"'))]
        pieces = _USUAL_ENTRY.split(text[len(before) :].decode())
        gaps, spelled, facts, spans = (pieces[start::4] for start in range(4))
        if gaps[0] or set(gaps[1:-1]) - {","} or gaps[-1].strip(" \t\r\n") != "}":
            return None
        if not (before == b"{" or before.endswith(b"},")):
            return None
        others = strict_json.parse(before.removesuffix(b",") + b"}", "the header")
        names = json.loads('["' + '","'.join(spelled) + '"]')  # An escaped quote fails here.
        if others.keys() - {METADATA} or len({METADATA, *names}) <= len(names):
            return None
        numbers = numbered(facts, distinct := numbering(), len(facts))
        kinds = [_kind(**json.loads(f"{{{own}}}")) for own in distinct]
        edges = np.fromstring(",".join(spans), np.int64, sep=",")
        return _tensors(uri, names, kinds, numbers, 8 + len(text) + edges), others.get(METADATA)
    return None


def _read_any(uri: str, text: bytes) -> tuple[Tensors, Any]:
    """Returns a header's tensors and its metadata."""
    entries = strict_json.parse(text, "the header")
    notes = entries.pop(METADATA, None)
    distinct, numbers, edges = numbering(), [], list[int]()
    for name, entry in entries.items():
        try:
            dtype, shape, (start, stop) = entry["dtype"], entry["shape"], entry["data_offsets"]
            if type(shape) is not list or set(map(type, [start, stop, *shape])) != {int}:
                raise TypeError
            if not _TYPE_NAME.fullmatch(dtype) or max(abs(start), abs(stop)) > _LARGEST_OFFSET:
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise DataLossError(f"the header's entry for {name!r} is malformed") from None
        numbers.append(distinct[dtype, tuple(shape)])
        edges += start, stop
    kinds, offsets = list(itertools.starmap(_kind, distinct)), np.array(edges, np.int64)
    return _tensors(uri, list(entries), kinds, numbers, 8 + len(text) + offsets), notes


def _tensors(
    uri: str, names: list[str], kinds: list[Kind], numbers: Ints | list[int], edges: Ints
) -> Tensors:
    """Each name has the number of its kind, and two `edges` in the file."""
    rows = np.zeros(len(names), ROW)
    rows["kind"], rows["offset"], rows["crc"] = numbers, edges[::2], NO_CRC
    rows["size"] = rows["nbytes"] = edges[1::2] - edges[::2]
    return Tensors(names, Rows(Columns(rows, kinds, [uri]), np.arange(len(names))))


def _kind(dtype: str, shape: Iterable[int]) -> Kind:
    return Kind(_TYPES.get(dtype) or dtypes.placeholder(dtype), tuple(shape))


def _put_objects(tensors: Tensors, labels: dict[str, Any]) -> None:
    """Gives an object to each tensor that is more than a plain range."""
    columns = tensors.columns
    is_odd = (kind.dtype is dtypes.FLOAT4 or not kind.dtype.itemsize for kind in columns.kinds)
    names = [*tensors.where(columns.by_kind(is_odd, bool)), *filter(tensors.__contains__, labels)]
    ranges: dict[str, Any] = {name: tensors[name] for name in names}
    packed = {name for name, stored in ranges.items() if stored.dtype is dtypes.FLOAT4}
    relabeling.relabel_all(ranges, labels, carrier)
    for name, stored in ranges.items():
        if name in packed and len(stored.shape) <= NUMPY_MAX_RANK:
            ranges[name] = View.of_blocks(stored, blocks.PACKED_FLOAT4)
        elif not (stored.dtype.itemsize or stored.decode):
            reason = f"fsio lacks its dtype {stored.dtype}"
            ranges[name] = Unreadable(name, reason, stored.dtype, stored.shape, stored.size)
    columns.put([tensors.positions[name] for name in ranges], list(ranges.values()))


def _check_coverage(uri: str, rows: Array, position: int, file_size: int) -> None:
    """The format allows no overlap and no spare bytes, so that a file cannot be two things."""
    order = np.lexsort((rows["size"], rows["offset"]))
    starts, sizes = rows["offset"][order], rows["size"][order]
    edges = np.concatenate([[position], starts + sizes])
    if (starts != edges[:-1]).any() or (sizes < 0).any():
        raise DataLossError("the header's tensors overlap or leave holes")
    position = int(edges[-1])
    if position > file_size:
        raise cut_short(uri, file_size, position)
    if position < file_size:
        raise DataLossError(f"the file has {file_size - position:,} bytes after its last tensor")


def _ordinary_metadata(notes: dict[str, str], policy: Policy) -> dict[str, Any]:
    """Returns another tool's entries, over any that it copied from a file of ours."""
    copied: dict[str, Any] = {}
    with contextlib.suppress(KeyError, Error):
        copied = Manifest.decode(notes[MANIFEST], policy).metadata
    return copied | {key: text for key, text in notes.items() if not key.startswith(OWN_PREFIX)}
