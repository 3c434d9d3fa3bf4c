"""The seal on an HDF5 file, which holds its whole table of tensors.

    file = what libhdf5 knows of, mark, the strings again as a bundle encodes them, seal

Whenever libhdf5 has a file open for writing, it cuts off all that follows the end that it knows. So
an edit in place removes the seal, even one that changes a single bit of one value.

Anyone can forge a seal. It is believed at once only if HDF5's own metadata is, byte for byte, the
skeleton of the tensors that it lists. Otherwise libhdf5 must find those tensors.
"""

import contextlib
import dataclasses
import math
import operator
import struct
from collections.abc import Callable
from typing import Any

from fsio.checkpoint.formats.common import relabeling, seals
from fsio.checkpoint.formats.hdf5 import skeleton
from fsio.checkpoint.formats.hdf5.names import dataset_paths
from fsio.checkpoint.schema import dtypes, gc_pause
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Range, Stored, Table
from fsio.checkpoint.schema.validation import validate
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.ranges import DamagedTensorError
from fsio.checkpoint.transfer.read import load
from fsio.errors import DataLossError

_BYTES = dtypes.BY_NAME["uint8"]
_LEAST_PER_STRING = 16  # Bytes of the skeleton, beyond those of the seal's copy.
_END_ADDRESS = slice(40, 48)  # In a superblock of version 0, which is what fsio writes.


@gc_pause.paused()
def read_table(
    uri: str, files: FileSet, policy: Policy, survey: Callable[[], Table]
) -> Table | None:
    """Returns the table in the seal, if there is one. `survey` asks libhdf5 for its own."""
    seal = seals.read_block(uri, files, files.size(uri), policy)
    if seal is None:
        _check_not_cut(uri, files)
        return None
    record, sums = seal
    try:
        tensors, metadata = _ranges(uri, record)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise DataLossError("fsio's table of tensors is malformed") from None
    seals.attach_sums([*tensors.values(), *metadata], sums)
    spans = _read_metadata(uri, files, metadata, policy)
    table = Table({**tensors}, [uri], Manifest.decode(str(record.get("manifest")), policy))
    _validate(table, files, policy)
    if not _has_own_skeleton(tensors, table.manifest, spans, files):
        _check_truth(tensors, survey(), files, policy)
    return table


def _has_own_skeleton(
    tensors: dict[str, Range], manifest: Manifest, spans: dict[int, bytes], files: FileSet
) -> bool:
    room = sum(map(len, spans.values()))
    texts = {name: stored for name, stored in tensors.items() if not stored.dtype.itemsize}
    if sum(t.size + _LEAST_PER_STRING * math.prod(t.shape) for t in texts.values()) > room:
        return False
    try:
        arrays = load(files, [*texts.values()])
        strings = {name: arrays[stored] for name, stored in texts.items()}
        built = skeleton.build(tensors, strings, manifest.metadata, room)
    except (DataLossError, OverflowError, struct.error):
        return False
    is_in_place = all(tensors[name].offset == offset for name, offset in built.offsets.items())
    expected = {0: built.superblock, built.body_offset: built.body + seals.MARK}
    return is_in_place and spans == expected


def _check_truth(sealed: dict[str, Range], found: Table, files: FileSet, policy: Policy) -> None:
    """Raises unless libhdf5 found just the tensors that the seal lists."""
    _validate(found, files, policy)
    unlisted = dict(found.tensors)
    for name, path in dataset_paths(sealed).items():
        if path not in unlisted or not _is_same(sealed[name], unlisted.pop(path), files):
            raise seals.forged(f"other programs see another {name!r}")
    if unlisted:
        raise seals.forged(f"it hides {min(unlisted)!r}")


def _is_same(ours: Range, theirs: Stored, files: FileSet) -> bool:
    if (ours.dtype.numpy, ours.shape) != (theirs.dtype.numpy, theirs.shape):
        return False
    if not math.prod(ours.shape):
        return True
    if not ours.dtype.itemsize:  # The seal has its own copy of these.
        shown = load(files, [theirs])[theirs]
        with contextlib.suppress(DamagedTensorError):  # Then it can never load, and a read says so.
            return bool((load(files, [ours])[ours] == shown).all())
        return True
    place = operator.attrgetter("offset", "size", "big_endian")
    return isinstance(theirs, Range) and place(ours) == place(theirs)


def _validate(table: Table, files: FileSet, policy: Policy) -> None:
    sizes = {uri: files.size(uri) for uri in table.files}
    for name, problem in validate(table, sizes, policy).items():
        raise type(problem)(f"tensor {name!r}: {problem.message}")


def _ranges(uri: str, record: dict[str, Any]) -> tuple[dict[str, Range], list[Range]]:
    def span(offset: int, size: int) -> Range:
        if type(offset) is not int or type(size) is not int:
            raise TypeError
        return Range(_BYTES, (size,), uri, offset, size)

    tensors = {}
    for name, (offset, size, label) in dict(record["tensors"]).items():
        name.encode()
        tensors[name] = stored = span(offset, size)
        relabeling.relabel(stored, label)
    return tensors, [span(offset, size) for offset, size in record["metadata"]]


def _read_metadata(
    uri: str, files: FileSet, metadata: list[Range], policy: Policy
) -> dict[int, bytes]:
    """Returns the verified bytes of HDF5's own metadata, by offset."""
    table = Table({str(number): stored for number, stored in enumerate(metadata)}, [uri])
    _validate(table, files, dataclasses.replace(policy, max_total_bytes=None))  # None is kept.
    if (size := sum(stored.size for stored in metadata)) > policy.max_header_bytes:
        raise policy.exceeded("max_header_bytes", f"metadata of {size:,} bytes")
    try:
        arrays = load(files, metadata)
    except DamagedTensorError:
        raise seals.broken() from None
    return {span.offset: arrays[span].tobytes() for span in metadata}


def _check_not_cut(uri: str, files: FileSet) -> None:
    size = files.size(uri)
    head = files.read(uri, 0, min(size, _END_ADDRESS.stop))
    end = int.from_bytes(head[_END_ADDRESS], "little")
    if end < size and seals.MARK.startswith(files.read(uri, end, min(size - end, len(seals.MARK)))):
        raise DataLossError("the file is cut short, or its end is damaged; copy it again")
