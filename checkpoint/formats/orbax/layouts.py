"""What the metadata of a Zarr 2 or Zarr 3 array says."""

import math
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.formats.common import strict_json
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.checksums import CRC32C
from fsio.checkpoint.schema.dtypes import DType, Shape
from fsio.checkpoint.schema.grid import Codec
from fsio.checkpoint.schema.validation import MAX_ELEMENTS, NUMPY_MAX_RANK
from fsio.checkpoint.transfer import codecs
from fsio.errors import DataLossError, UnimplementedError
from fsio.plugin import Bytes

_COMPRESSIONS = {"zstd": codecs.ZSTD, "gzip": codecs.GZIP, "zlib": codecs.ZLIB}
_NUMPY_TYPE = re.compile(r"[<>|](b1|[iu][1248]|f[248]|c8|c16)")
_INDEX_CODECS = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
_LONE_INDEX_BYTES = 20


class Layout(NamedTuple):
    """A key holds a shard, which is one chunk or else several and their index."""

    dtype: DType
    shape: Shape
    shard_shape: Shape = ()
    chunk_shape: Shape = ()
    codecs: tuple[Codec, ...] = ()
    key_start: str = ""
    separator: str = "."
    is_sparse: bool = False
    """Whether a writer may have left out the chunks that are all zeros."""
    obstacle: str = ""
    """Why fsio cannot read it, if so."""

    def key(self, place: Shape) -> str:
        return self.separator.join(filter(None, [self.key_start, *map(str, place)])) or "0"


def parse(content: bytes) -> Layout:
    """Reads a `.zarray` or a `zarr.json`."""
    facts = strict_json.parse(content, "an array's metadata")
    try:
        spelling = str(facts["dtype" if facts["zarr_format"] == 2 else "data_type"])
        layout = Layout(_dtype(spelling), _shape(facts["shape"], 0))
        try:
            if layout.dtype.family == "opaque":
                raise UnimplementedError(f"its dtype is {layout.dtype}")
            if facts["fill_value"] not in (None, 0, [0, 0]):
                raise UnimplementedError("its fill value is not zero")
            layout = (_version_2 if facts["zarr_format"] == 2 else _version_3)(facts, layout)
        except UnimplementedError as error:
            return layout._replace(obstacle=error.message)
        axes = zip(layout.shard_shape, layout.chunk_shape, layout.shape, strict=True)
        if any(shard % chunk for shard, chunk, _ in list(axes)):
            raise ValueError
    except (KeyError, TypeError, ValueError, AttributeError):
        raise DataLossError("an array's metadata is malformed") from None
    return layout._replace(is_sparse=facts["fill_value"] is not None)


def _dtype(spelling: str) -> DType:
    found = dtypes.BY_NAME.get(
        np.dtype(spelling).name if _NUMPY_TYPE.fullmatch(spelling) else spelling
    )
    return found if found and not found.held_as else dtypes.placeholder(spelling[:100])


def _shape(sizes: list[int], least: int = 1) -> Shape:
    if len(sizes) > NUMPY_MAX_RANK or not all(type(n) is int and n >= least for n in sizes):
        raise ValueError
    if math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise ValueError
    return tuple(sizes)


def _separator(text: str) -> str:
    if text not in (".", "/"):
        raise ValueError
    return text


def _compression(name: str) -> Codec:
    if name not in _COMPRESSIONS:
        raise UnimplementedError(f"it needs the codec {name!r:.100}")
    return _COMPRESSIONS[name]


def _version_2(facts: dict[str, Any], layout: Layout) -> Layout:
    if facts["filters"] or facts["order"] != "C":
        raise UnimplementedError("it has filters, or is in Fortran's order")
    steps = [codecs.byte_order(np.dtype(facts["dtype"]))] if facts["dtype"][0] == ">" else []
    if facts["compressor"] is not None:
        steps.append(_compression(facts["compressor"]["id"]))
    chunk, separator = _shape(facts["chunks"]), _separator(facts.get("dimension_separator", "."))
    return Layout(layout.dtype, layout.shape, chunk, chunk, tuple(steps), "", separator)


def _version_3(facts: dict[str, Any], layout: Layout) -> Layout:
    grid, keys, listed = facts["chunk_grid"], facts["chunk_key_encoding"], facts["codecs"]
    if (facts["zarr_format"], grid["name"], keys["name"]) != (3, "regular", "default"):
        raise UnimplementedError("its chunks are arranged in a way that Orbax's are not")
    shard = chunk = _shape(grid["configuration"]["chunk_shape"])
    is_sharded = [codec["name"] for codec in listed] == ["sharding_indexed"]
    if is_sharded:
        inner = listed[0]["configuration"]
        if inner["index_codecs"] != _INDEX_CODECS or inner.get("index_location", "end") != "end":
            raise UnimplementedError("its shards have another kind of index")
        chunk, listed = _shape(inner["chunk_shape"]), inner["codecs"]
    first, *others = listed
    if first["name"] != "bytes" or len(others) > 1 or facts.get("storage_transformers"):
        raise UnimplementedError(f"it needs the codecs {[c['name'] for c in listed]!r:.100}")
    steps = [_compression(codec["name"]) for codec in others]
    if first.get("configuration", {}).get("endian") == "big":
        steps.insert(0, codecs.byte_order(layout.dtype.numpy.newbyteorder(">")))
    if is_sharded and shard == chunk:
        steps.append(_LONE_INDEX)
    separator = _separator(keys.get("configuration", {}).get("separator", "/"))
    return Layout(layout.dtype, layout.shape, shard, chunk, tuple(steps), "c", separator)


def _check_lone_index(index: Bytes, size: int) -> None:
    entry = struct.pack("<2Q", 0, size)
    if index != entry + CRC32C.update(entry, 0).to_bytes(4, "little"):
        raise DataLossError("its shard's index does not match")


def _without_lone_index(data: memoryview, size: int) -> memoryview:
    _check_lone_index(data[size:], size)
    return data[:size]


def _stream_without_lone_index(pieces: Iterator[Bytes], size: int) -> Iterator[Bytes]:
    index, left = b"", size
    for piece in pieces:
        data, index = memoryview(piece)[:left], index + piece[left:]
        left -= len(data)
        yield data
    _check_lone_index(index, size)


_LONE_INDEX = Codec(_without_lone_index, _stream_without_lone_index, overhead=_LONE_INDEX_BYTES)
"""The index of a shard with one chunk says nothing new, so opening need not fetch it."""
