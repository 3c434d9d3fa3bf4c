"""Lays tensors out as the stored members of an `.npz` archive."""

from typing import NamedTuple

import numpy as np

from fsio.checkpoint.formats.common import npy, relabeling, zip_writer, zips
from fsio.checkpoint.formats.common.destination import Destination
from fsio.checkpoint.formats.common.format import Contents
from fsio.checkpoint.formats.common.zip_writer import Item
from fsio.checkpoint.formats.npz.read import SUFFIX, carrier, headers_crc
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE
from fsio.checkpoint.transfer.sources import Source, bytes_source
from fsio.errors import InvalidArgumentError
from fsio.progress import Progress

_MOST_PADDING = 16  # Times the strings' own size, before fixed width is too wasteful.


class _Array(NamedTuple):
    header: bytes
    source: Source
    label: tuple[str, Shape] | None = None


def write(destination: Destination, contents: Contents, progress: Progress | None) -> None:
    """Saves `contents` as an archive that `numpy.load` reads with no pickle."""
    _check_names(list(contents.tensors))
    arrays = {name: _array(source) for name, source in contents.tensors.items()}
    items = [Item(name + SUFFIX, a.header, a.source, name) for name, a in arrays.items()]
    record = {
        "manifest": contents.manifest.encode(),
        "types": {name: array.label for name, array in arrays.items() if array.label},
        "headers": headers_crc(list(arrays), [array.header for array in arrays.values()]),
    }
    zip_writer.publish(destination, items, record, progress)


def _check_names(names: list[str]) -> None:
    relabeling.check_names(names)
    for name in names:
        if "\0" in name or len(name.encode()) > zips.MAX_NAME_BYTES - len(SUFFIX):
            raise InvalidArgumentError(f"a zip archive cannot hold the name {name[:200]!r}")


def _array(source: Source) -> _Array:
    if not source.dtype.itemsize:
        return _strings(source)
    dtype, shape = carrier(source.dtype, source.shape)
    label = None if dtype is source.dtype else relabeling.label(source)
    return _Array(npy.build_header(dtype.numpy.str, shape), source, label)


def _strings(source: Source) -> _Array:
    array = source.read_all()
    if source.dtype is dtypes.STRING and (fixed := _fixed_width(array)) is not None:
        return _Array(
            npy.build_header(fixed.dtype.str, source.shape), bytes_source(fixed.tobytes())
        )
    encoded = relabeling.string_bytes(array)
    return _Array(npy.build_header("|u1", encoded.shape), encoded, relabeling.label(source))


def _fixed_width(array: Array) -> Array | None:
    """Returns numpy's own strings, unless they would drop a final NUL or waste too much."""
    items = array.reshape(-1).tolist()
    lengths = list(map(len, items))
    width = max([1, *lengths])
    is_wasteful = width * len(items) > _MOST_PADDING * sum(lengths) + CHUNK_SIZE
    if is_wasteful or width >= 2**31 or any(item.endswith(b"\0") for item in items):
        return None
    return np.array(items, f"S{width}")
