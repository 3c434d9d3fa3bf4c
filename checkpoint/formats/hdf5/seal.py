"""The seal on an HDF5 file, which holds its whole table of tensors.

    file = what libhdf5 knows of, mark, the strings again as a bundle encodes them, seal

Whenever libhdf5 has a file open for writing, it cuts off all that follows the end that it knows. So
an edit in place removes the seal, even one that changes a single bit of one value.
"""

import math
import operator
from typing import Any

from fsio.checkpoint.formats.common import relabeling, seals
from fsio.checkpoint.formats.hdf5.names import dataset_paths
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Range, Stored, Table
from fsio.checkpoint.schema.validation import validate
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.ranges import DamagedTensorError
from fsio.checkpoint.transfer.read import Transfer
from fsio.errors import DataLossError

_BYTES = dtypes.BY_NAME["uint8"]
_END_ADDRESS = slice(40, 48)  # In a superblock of version 0, which is what fsio writes.


def read_table(uri: str, files: FileSet, policy: Policy) -> Table | None:
    """Returns the table in the seal, having verified all of HDF5's own metadata; or None."""
    seal = seals.read_block(uri, files, files.size(uri), policy)
    if seal is None:
        _check_not_cut(uri, files)
        return None
    record, sums = seal
    try:
        tensors, metadata = _ranges(uri, record)
    except (KeyError, TypeError, ValueError):
        raise DataLossError("fsio's table of tensors is malformed") from None
    seals.attach_sums([*tensors.values(), *metadata], sums)
    _verify(uri, files, metadata, policy)
    return Table({**tensors}, [uri], Manifest.decode(str(record.get("manifest"))))


def check_truth(sealed: dict[str, Stored], surveyed: dict[str, Stored], files: FileSet) -> None:
    """Raises unless libhdf5 found just the tensors that the seal lists: anyone can forge one."""
    unlisted = dict(surveyed)
    for name, path in dataset_paths(sealed).items():
        if path not in unlisted or not _is_same(sealed[name], unlisted.pop(path), files):
            raise DataLossError(f"fsio's seal is forged: other programs see another {name!r}")
    if unlisted:
        raise DataLossError(f"fsio's seal is forged: it hides {min(unlisted)!r}")


def _is_same(ours: Stored, theirs: Stored, files: FileSet) -> bool:
    if (ours.dtype.numpy, ours.shape) != (theirs.dtype.numpy, theirs.shape):
        return False
    if not math.prod(ours.shape):
        return True
    if ours.dtype is dtypes.STRING:  # The seal has its own copy of these.
        transfer = Transfer(files)
        transfer.load([ours, theirs])
        arrays = transfer.run()
        return bool((arrays[ours] == arrays[theirs]).all())
    place = operator.attrgetter("offset", "size", "big_endian")
    return isinstance(theirs, Range) and place(ours) == place(theirs)


def _ranges(uri: str, record: dict[str, Any]) -> tuple[dict[str, Range], list[Range]]:
    def span(offset: int, size: int) -> Range:
        if type(offset) is not int or type(size) is not int:
            raise TypeError
        return Range(_BYTES, (size,), uri, offset, size)

    tensors = {}
    for name, (offset, size, label) in dict(record["tensors"]).items():
        tensors[str(name)] = stored = span(offset, size)
        relabeling.relabel(stored, label)
    return tensors, [span(offset, size) for offset, size in record["metadata"]]


def _verify(uri: str, files: FileSet, metadata: list[Range], policy: Policy) -> None:
    table = Table({str(number): stored for number, stored in enumerate(metadata)}, [uri])
    for problem in validate(table, {uri: files.size(uri)}, policy).values():
        raise problem
    if (size := sum(stored.size for stored in metadata)) > policy.max_header_bytes:
        raise policy.exceeded("max_header_bytes", f"metadata of {size:,} bytes")
    transfer = Transfer(files)
    transfer.load([*metadata])
    try:
        transfer.run()
    except DamagedTensorError:
        raise seals.broken() from None


def _check_not_cut(uri: str, files: FileSet) -> None:
    size = files.size(uri)
    head = files.read(uri, 0, min(size, _END_ADDRESS.stop))
    end = int.from_bytes(head[_END_ADDRESS], "little")
    if end < size and seals.MARK.startswith(files.read(uri, end, min(size - end, len(seals.MARK)))):
        raise DataLossError("the file is cut short, or its end is damaged; copy it again")
