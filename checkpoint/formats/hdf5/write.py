"""Lays tensors out as contiguous HDF5 datasets.

The engine writes the numbers, the skeleton and then the seal. libhdf5 is needed only to add the
attributes and empty groups of a file that is being converted.
"""

import io
import struct
from typing import Any

import numpy as np

from fsio.checkpoint.formats.common import relabeling, seals
from fsio.checkpoint.formats.common.destination import Destination
from fsio.checkpoint.formats.common.format import Contents
from fsio.checkpoint.formats.hdf5 import skeleton
from fsio.checkpoint.formats.hdf5.names import dataset_paths, parents
from fsio.checkpoint.formats.hdf5.skeleton import MAX_RANK, METADATA_ATTRIBUTE, TYPE_ATTRIBUTE
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.table import Scaffold
from fsio.checkpoint.transfer.sources import bytes_source
from fsio.checkpoint.transfer.write import FileSums, Layout, write_file
from fsio.errors import InvalidArgumentError
from fsio.plugin import WriteOptions
from fsio.progress import Progress


def write(destination: Destination, contents: Contents, progress: Progress | None) -> None:
    """Saves `contents`, with the attributes and empty groups of any file that they came from."""
    relabeling.check_names(contents.tensors)
    for name, source in contents.tensors.items():
        if len(source.shape) > MAX_RANK:
            raise InvalidArgumentError(f"{name!r} has more than HDF5's {MAX_RANK} dimensions")
    destination.publish(
        "", lambda terms: _write(destination.uri, contents, terms.replacing(), progress)
    )


def _write(uri: str, contents: Contents, options: WriteOptions, progress: Progress | None) -> None:
    tensors = contents.tensors
    arrays = {name: t.read_all() for name, t in tensors.items() if not t.dtype.itemsize}
    strings = {name: relabeling.string_bytes(array) for name, array in arrays.items()}
    try:
        built = skeleton.build(tensors, arrays, contents.manifest.metadata)
    except struct.error:
        raise InvalidArgumentError("HDF5 cannot hold a string of 4 GiB; use a bundle") from None
    if contents.scaffold:
        built = _with_scaffold(built, contents.scaffold(), set(dataset_paths(tensors).values()))
    layout = Layout()
    layout.add(bytes_source(b""), 1)  # Its checksum is that of every empty tensor.
    layout.add(bytes_source(built.superblock), 1)
    numbers = relabeling.untied({name: tensors[name] for name in built.offsets})
    offsets = {name: layout.add(t, skeleton.ALIGNMENT) for name, t in numbers.items()}
    body = bytes_source(b"".join([built.body, seals.MARK]))
    metadata = [(0, len(built.superblock)), (layout.add(body, skeleton.ALIGNMENT), body.size)]
    offsets |= {name: layout.add(source, 1) for name, source in strings.items()}

    places = {n: (offsets.get(n, 0), source.size) for n, source in (tensors | strings).items()}
    record = {
        "manifest": contents.manifest.encode(),
        "tensors": {name: (*places[name], relabeling.label(tensors[name])) for name in tensors},
        "metadata": metadata,
    }
    spans = [*places.values(), *metadata]
    seal = seals.Block(record, seals.sums_size(size for _, size in spans))
    seal_offset = layout.reserve_tail(seal.size)

    def tail(sums: FileSums) -> bytes:
        rows = {offset: row for row, offset in enumerate(layout.offsets)}
        packed = seals.pack_sums(sums, (rows[offset] if size else 0 for offset, size in spans))
        return seal.encode(packed, seal_offset)

    write_file(uri, layout, options, progress=progress, tail=tail)


class _Sketch(io.RawIOBase):
    """A skeleton as a file that libhdf5 can add to. It never touches the numbers in between."""

    def __init__(self, built: skeleton.Skeleton) -> None:
        self.superblock, self.body = io.BytesIO(built.superblock), io.BytesIO(built.body)
        self._body_offset = built.body_offset
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        end = self._body_offset + self.body.seek(0, io.SEEK_END)
        self._position = offset + (0, self._position, end)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        self.body.write(bytes(max(0, size - self.seek(0, io.SEEK_END))))
        self.body.truncate(size - self._body_offset)
        return size

    def write(self, data: Any) -> int:
        return self._part().write(data)

    def readinto(self, buffer: Any) -> int:
        memoryview(buffer)[:] = self._part().read(len(buffer)).ljust(len(buffer), b"\0")
        return len(buffer)

    def _part(self) -> io.BytesIO:
        is_body = self._position >= self._body_offset
        part = self.body if is_body else self.superblock
        part.seek(self._position - is_body * self._body_offset)
        return part


def _with_scaffold(
    built: skeleton.Skeleton, scaffold: Scaffold, datasets: set[str]
) -> skeleton.Skeleton:
    import h5py

    sketch = _Sketch(built)
    with h5py.File(sketch, "r+") as file:
        _add_scaffold(file, scaffold, datasets)
    body = bytearray(sketch.body.getbuffer())
    return built._replace(superblock=sketch.superblock.getvalue(), body=body)


def _add_scaffold(file: Any, scaffold: Scaffold, datasets: set[str]) -> None:
    """A group stays if it still has tensors, or never had any."""
    import h5py

    had_tensors = {parent for path in scaffold if path[-1:] != "/" for parent in parents(path)}
    for key, attributes in scaffold.items():
        path = key.removesuffix("/")
        if key[-1:] == "/" and path not in had_tensors:
            if not datasets.isdisjoint([path, *parents(path)]):
                continue
            file.require_group(path)
        if not attributes or (path and path not in file):
            continue
        for name, value in attributes.items():
            if name == METADATA_ATTRIBUTE or (path in datasets and _is_type_label(name, value)):
                continue
            try:
                content = h5py.Empty(value) if isinstance(value, np.dtype) else value
                file["/" + path].attrs.create(name, content)
            except (OSError, RuntimeError, TypeError, ValueError) as error:
                message = f"the attribute {name!r} of {key!r} cannot be copied: {error}"
                raise InvalidArgumentError(message) from None


def _is_type_label(name: str, value: object) -> bool:
    """Such a label is written afresh, as the tensor may have been cast."""
    text = value.tolist() if name == TYPE_ATTRIBUTE and isinstance(value, np.ndarray) else None
    return isinstance(text, bytes) and text.decode("latin-1") in dtypes.BY_NAME
