"""Lays a tree out as the zip archive that `torch.save` makes. `seal` describes it."""

from typing import Any

from fsio.checkpoint.formats.common import relabeling, zip_writer
from fsio.checkpoint.formats.common.destination import Destination
from fsio.checkpoint.formats.common.format import Contents
from fsio.checkpoint.formats.common.zip_writer import Item
from fsio.checkpoint.formats.torch import pickler, seal
from fsio.checkpoint.formats.torch.pickler import Leaf
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.manifest import check_header_share
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.transfer.sources import Source, bytes_source
from fsio.checkpoint.trees import structures
from fsio.progress import Progress


def write(destination: Destination, contents: Contents, progress: Progress | None) -> None:
    """Saves `contents` as a file that `torch.load` reads with `weights_only` and `mmap`."""
    relabeling.check_names(contents.tensors)
    items, record, values = _archive(contents)
    zip_writer.publish(destination, items, record, progress, values)


@gc_pause.paused()
def _archive(contents: Contents) -> tuple[list[Item], dict[str, Any], bytes]:
    manifest = contents.manifest
    described = structures.descriptions(manifest.structure, DEFAULT) if manifest.structure else []
    value_names = {name for name, kind in described if kind in seal.VALUE_KINDS}
    tensors: dict[Source, tuple[int, Leaf]] = {}
    values: dict[Source, tuple[int, Array]] = {}
    found: dict[str, tuple[int, Leaf | Array]] = {}
    items = []
    for name, source in contents.tensors.items():
        if name in value_names:
            if source not in values:
                values[source] = ~len(values), source.read_all()
            found[name] = values[source]
            continue
        if source not in tensors:
            key, carried = len(tensors), _carried(source)
            tensors[source] = key, Leaf(key, source.dtype, source.shape, carried.size)
            items.append(Item(seal.storage_name(key), b"", carried, name))
        found[name] = tensors[source]

    encoded = [_value_bytes(array) for _, array in values.values()]
    check_header_share(sum(map(len, encoded)), "the Python strings and numbers of a torch file")
    records = seal.records(manifest, {name: leaf for name, (_, leaf) in found.items()}, DEFAULT)
    record = {
        "manifest": manifest.encode(),
        "tensors": list(map(relabeling.label, tensors)),
        "values": [(s.dtype.name, len(data)) for s, data in zip(values, encoded, strict=True)],
        "names": {name: place for name, (place, _) in found.items()},
    }
    first = [Item(name, content, bytes_source(b""), name) for name, content in records.items()]
    return first + items, record, b"".join(encoded)


def _carried(source: Source) -> Source:
    if not source.dtype.itemsize:
        return relabeling.string_bytes(source.read_all())
    is_paired = pickler.is_paired(source.dtype, source.shape)
    return relabeling.Float4Pairs(source) if is_paired else source


def _value_bytes(array: Array) -> bytes:
    return (relabeling.string_bytes(array).read_all() if array.dtype == object else array).tobytes()
