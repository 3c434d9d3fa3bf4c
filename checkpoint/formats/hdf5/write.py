"""Lays tensors out as contiguous HDF5 datasets.

libhdf5 builds the file's metadata in memory, and only reserves room for the numbers. The engine
then writes both, with the seal after them.
"""

import functools
import io
import json
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5p, h5s, h5t

from fsio.checkpoint.formats import Contents
from fsio.checkpoint.formats.common import publishing, relabeling, seals
from fsio.checkpoint.formats.hdf5.names import dataset_paths, parents
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.table import Scaffold
from fsio.checkpoint.transfer import Progress
from fsio.checkpoint.transfer.checksums import Sums
from fsio.checkpoint.transfer.memory import PAGE
from fsio.checkpoint.transfer.sources import Source, bytes_source
from fsio.checkpoint.transfer.write import Layout, write_file
from fsio.errors import InvalidArgumentError

_METADATA_ATTRIBUTE, _TYPE_ATTRIBUTE = "fsio.metadata", "dtype"
_MAX_RANK = 32
_ALIGNMENT = 16
_MOST_OPEN = 1000
_ZERO = np.zeros(_ALIGNMENT, np.uint8)


def write(uri: str, contents: Contents, overwrite: bool, progress: Progress | None) -> None:
    """Saves `contents`, with the attributes and empty groups of any file that they came from."""
    relabeling.check_names(contents.tensors)
    for name, source in contents.tensors.items():
        if len(source.shape) > _MAX_RANK:
            raise InvalidArgumentError(f"{name!r} has more than HDF5's {_MAX_RANK} dimensions")
    with publishing.replacing(uri, overwrite) as options:
        tensors = contents.tensors
        sketch = _Sketch()
        offsets, strings = _plan(sketch, tensors, contents)
        layout, metadata = _lay_out(sketch, tensors, offsets)
        metadata.append((layout.add(bytes_source(seals.MARK), 1), len(seals.MARK)))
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

        def tail(sums: list[Sums]) -> bytes:
            at = dict(zip(layout.offsets, sums, strict=True))
            packed = seals.pack_sums(at[offset] if size else Sums(0) for offset, size in spans)
            return seal.encode(packed, seal_offset)

        write_file(uri, layout, options, progress=progress, tail=tail)


class _Sketch(io.RawIOBase):
    """A sparse file in memory."""

    def __init__(self) -> None:
        self.size = 0
        self._position = 0
        self._pages: dict[int, bytearray] = {}

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        while rest:
            number, start = divmod(self._position, PAGE)
            part, rest = rest[: PAGE - start], rest[PAGE - start :]
            if number in self._pages or any(part):
                page = self._pages.get(number) or self._pages.setdefault(number, bytearray(PAGE))
                page[start : start + len(part)] = part
            self._position += len(part)
        self.size = max(self.size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        memoryview(buffer)[:] = self.content(self._position, self._position + len(buffer))
        self._position += len(buffer)
        return len(buffer)

    def content(self, start: int, stop: int) -> bytes:
        numbers = range(start // PAGE, -(-stop // PAGE))
        pages = b"".join([self._pages.get(number) or bytes(PAGE) for number in numbers])
        return pages[start % PAGE :][: stop - start]


def _plan(
    sketch: _Sketch, tensors: dict[str, Source], contents: Contents
) -> tuple[dict[str, int], dict[str, Source]]:
    """Has libhdf5 write all but the numbers. Returns where those go, and the encoded strings."""
    scaffold = contents.scaffold() if contents.scaffold else {}
    paths = dataset_paths(tensors)
    numbers = [name for name, source in tensors.items() if source.dtype.itemsize]
    offsets: dict[str, int] = {}
    strings = {}
    with h5py.File(sketch, "w", alignment_threshold=1, alignment_interval=_ALIGNMENT) as file:
        for name in (name for name, source in tensors.items() if not source.dtype.itemsize):
            array = tensors[name].read_all()
            _add_strings(file, paths[name], array)
            strings[name] = relabeling.string_bytes(array)
        # Datasets that are all made before any has room keep their metadata together.
        for first in range(0, len(numbers), _MOST_OPEN):
            batch = numbers[first : first + _MOST_OPEN]
            datasets = {name: _create(file, paths[name], tensors[name]) for name in batch}
            offsets |= {n: _reserve(datasets[n], tensors[n]) for n in batch if tensors[n].size}
        _add_scaffold(file, scaffold, set(paths.values()))
        if contents.manifest.metadata:
            file.attrs[_METADATA_ATTRIBUTE] = json.dumps(contents.manifest.metadata)
    return offsets, strings


@functools.cache
def _properties() -> tuple[Any, Any]:
    dataset = h5p.create(h5p.DATASET_CREATE)
    dataset.set_fill_time(h5d.FILL_TIME_NEVER)
    dataset.set_obj_track_times(False)
    link = h5p.create(h5p.LINK_CREATE)
    link.set_create_intermediate_group(True)
    link.set_char_encoding(h5t.CSET_UTF8)
    return dataset, link


@functools.cache
def _element_type(dtype: DType) -> tuple[Any, bool]:
    """Returns HDF5's type, and whether that is opaque because HDF5 lacks this one."""
    is_opaque = not hasattr(np, dtype.held_as or dtype.name)
    stored_as = np.dtype(f"V{dtype.itemsize}") if is_opaque else dtype.numpy
    return h5t.py_create(stored_as, logical=True), is_opaque


@functools.lru_cache(256)
def _first_element(shape: Shape) -> Any:
    """Returns a space of that shape, in which only the first element is selected."""
    space = h5s.create_simple(shape)
    if shape and all(shape):
        space.select_hyperslab((0,) * len(shape), (1,) * len(shape))
    return space


def _create(file: h5py.File, path: str, source: Source) -> Any:
    element_type, is_opaque = _element_type(source.dtype)
    creation, link = _properties()
    space = _first_element(source.shape)
    dataset = h5d.create(file.id, path.encode(), element_type, space, dcpl=creation, lcpl=link)
    if is_opaque:
        h5py.Dataset(dataset).attrs[_TYPE_ATTRIBUTE] = source.dtype.name  # As Keras does.
    return dataset


def _reserve(dataset: Any, source: Source) -> int:
    """Writing one element makes libhdf5 set aside room for all. Returns where that is."""
    element_type, _ = _element_type(source.dtype)
    dataset.write(_first_element(()), _first_element(source.shape), _ZERO, element_type)
    offset: int = dataset.get_offset()
    return offset


def _add_strings(file: h5py.File, path: str, array: Array) -> None:
    """HDF5's strings end at a NUL, so those that hold one are stored as sequences of bytes."""
    if not any(b"\0" in item for item in array.flat):
        file.create_dataset(path, data=array, dtype=h5py.string_dtype("ascii"))
        return
    sequences = np.empty(array.size, h5py.vlen_dtype(np.uint8))
    for i, item in enumerate(array.flat):
        sequences[i] = np.frombuffer(item, np.uint8)
    dataset = file.create_dataset(path, array.shape, sequences.dtype)
    dataset.id.write(h5s.ALL, h5s.ALL, sequences.reshape(array.shape))
    dataset.attrs[_TYPE_ATTRIBUTE] = dtypes.STRING.name


def _add_scaffold(file: h5py.File, scaffold: Scaffold, datasets: set[str]) -> None:
    """A group stays if it still has tensors, or never had any."""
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
            if name == _METADATA_ATTRIBUTE or (path in datasets and _is_type_label(name, value)):
                continue
            try:
                content = h5py.Empty(value) if isinstance(value, np.dtype) else value
                file["/" + path].attrs.create(name, content)
            except (OSError, RuntimeError, TypeError, ValueError) as error:
                message = f"the attribute {name!r} of {key!r} cannot be copied: {error}"
                raise InvalidArgumentError(message) from None


def _is_type_label(name: str, value: object) -> bool:
    """Such a label is written afresh, as the tensor may have been cast."""
    text = value.tolist() if name == _TYPE_ATTRIBUTE and isinstance(value, np.ndarray) else None
    return isinstance(text, bytes) and text.decode("latin-1") in dtypes.BY_NAME


def _lay_out(
    sketch: _Sketch, tensors: dict[str, Source], offsets: dict[str, int]
) -> tuple[Layout, list[tuple[int, int]]]:
    """Returns the layout of what libhdf5 knows of, and the spans of its metadata."""
    layout = Layout()
    metadata = []

    def fill(stop: int) -> None:
        gap = sketch.content(layout.size, stop) if stop > layout.size else b""
        if gap.strip(b"\0"):
            metadata.append((layout.add(bytes_source(gap), 1), len(gap)))
        layout.size = stop

    in_order = {name: tensors[name] for name in sorted(offsets, key=offsets.__getitem__)}
    for name, source in relabeling.untied(in_order).items():
        fill(offsets[name])
        layout.add(source, 1)
    fill(sketch.size)
    return layout, metadata
