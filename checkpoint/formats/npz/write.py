"""Lays tensors out as the stored members of an `.npz` archive.

A member's checksum comes before its data, so there are two passes: one to sum, and one to write.
"""

from typing import NamedTuple

import numpy as np

from fsio.checkpoint.formats.common import npy, relabeling, seals, zips
from fsio.checkpoint.formats.common.destination import Destination
from fsio.checkpoint.formats.common.format import Contents
from fsio.checkpoint.formats.npz.read import SUFFIX, carrier, headers_crc
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.checksums import CRC32
from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE, Sums, Tally
from fsio.checkpoint.transfer.scanning import scan
from fsio.checkpoint.transfer.sources import Source, bytes_source
from fsio.checkpoint.transfer.write import FileSums, Layout, write_file
from fsio.errors import AbortedError, InvalidArgumentError
from fsio.plugin import WriteOptions
from fsio.progress import Progress

_MOST_PADDING = 16  # Times the strings' own size, before fixed width is too wasteful.


class _Array(NamedTuple):
    header: bytes
    source: Source
    label: tuple[str, Shape] | None = None


def write(destination: Destination, contents: Contents, progress: Progress | None) -> None:
    """Saves `contents` as an archive that `numpy.load` reads with no pickle."""
    _check_names(list(contents.tensors))
    destination.publish(
        "", lambda terms: _write(destination.uri, contents, terms.replacing(), progress)
    )


def _write(uri: str, contents: Contents, options: WriteOptions, progress: Progress | None) -> None:
    arrays = {name: _array(source) for name, source in contents.tensors.items()}
    sources = {name: array.source for name, array in arrays.items()}
    sums = _sum(uri, sources)
    layout = Layout()
    members = [
        _add_member(layout, name, arrays[name].header, source, sums[name])
        for name, source in relabeling.untied(sources).items()
    ]
    if not members:  # numpy knows an archive by its first bytes, which cannot be the seal's.
        layout.add(bytes_source(zips.build_directory([], 0)), 1)
    seal = _seal(arrays, sums, contents, layout.size)
    layout.add(bytes_source(seal + zips.build_directory(members, layout.size + len(seal))), 1)

    def check_unchanged(written: FileSums) -> bytes:
        for name, crc in zip(sums, written.crcs.data[1 : 2 * len(sums) : 2], strict=True):
            if crc != sums[name].crc:
                raise AbortedError(f"{name!r} changed while it was being saved", uri)
        return b""

    write_file(uri, layout, options, check_unchanged, CRC32, progress)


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


def _sum(uri: str, sources: dict[str, Source]) -> dict[str, Sums]:
    distinct = {source: name for name, source in sources.items()}
    sums = dict.fromkeys(distinct, Sums(0))
    tallies = {source: Tally(source.size, CRC32) for source in distinct if source.size > CHUNK_SIZE}

    def visit(name: str, start: int, stop: int) -> None:
        source = sources[name]
        data = memory.flat_bytes(source.read(start, stop))
        if source in tallies:
            tallies[source].add(start * source.dtype.itemsize, data)
        else:
            sums[source] = Sums(CRC32.update(data, 0))

    scan([uri], {name: source for source, name in distinct.items()}, visit)
    sums |= {source: tally.sums() for source, tally in tallies.items()}
    return {name: sums[source] for name, source in sources.items()}


def _add_member(
    layout: Layout, name: str, header: bytes, source: Source, sums: Sums
) -> zips.Member:
    size = len(header) + source.size
    crc = CRC32.combine(CRC32.update(header, 0), sums.crc, source.size)
    member = zips.Member(name + SUFFIX, layout.size, size, size, crc)
    layout.add(bytes_source(zips.local_header(member, npy.ALIGNMENT) + header), 1)
    layout.add(source, 1)
    return member


def _seal(arrays: dict[str, _Array], sums: dict[str, Sums], contents: Contents, at: int) -> bytes:
    record = {
        "manifest": contents.manifest.encode(),
        "types": {name: array.label for name, array in arrays.items() if array.label},
        "headers": headers_crc(list(arrays), [array.header for array in arrays.values()]),
    }
    packed = np.array([crc for found in sums.values() for crc in found.chunk_crcs], "<u4").tobytes()
    return seals.Block(record, len(packed)).encode(packed, at)
