"""Lays tensors out in one safetensors file, under a sealed header."""

import functools
import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fsio.checkpoint.formats.common import relabeling, seals
from fsio.checkpoint.formats.safetensors.read import (
    LABELS,
    MANIFEST,
    MAX_HEADER_BYTES,
    METADATA,
    OWN_PREFIX,
    SUMS,
    TYPE_NAMES,
    carrier,
)
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.transfer.sources import Source
from fsio.checkpoint.transfer.write import FileSums, Layout, write_file
from fsio.errors import InvalidArgumentError
from fsio.plugin import WriteOptions
from fsio.progress import Progress

_DATA_ALIGNMENT = 64
_BEFORE_SUMS = len(f'{{"{METADATA}":{{"{SUMS}":"')
_compact = json.JSONEncoder(separators=(",", ":")).encode


class Declaration(NamedTuple):
    """A tensor of a type that needs converting, as the header shows it, and any true type."""

    source: Source
    dtype: str
    shape: Shape
    label: tuple[str, Shape] | None = None


def convert(tensors: Mapping[str, Source]) -> tuple[dict[str, Source], dict[str, Declaration]]:
    """Returns the tensors as they will be stored, and how to declare those that had to change."""
    if METADATA in tensors:
        raise InvalidArgumentError(f"safetensors reserves the name {METADATA!r}; rename it")
    relabeling.check_names(tensors)
    converted = functools.cache(_converted)  # Tied tensors must stay one source.
    declared = {name: converted(s) for name, s in tensors.items() if s.dtype.name not in TYPE_NAMES}
    return dict(tensors) | {name: entry.source for name, entry in declared.items()}, declared


def _converted(source: Source) -> Declaration:
    """The library reads packed float4 only where each row is a whole number of bytes."""
    if source.dtype is dtypes.FLOAT4 and source.shape and source.shape[-1] % 2 == 0:
        return Declaration(relabeling.Float4Pairs(source), "F4", source.shape)
    label = relabeling.label(source)
    if not source.dtype.itemsize:
        encoded = relabeling.string_bytes(source.read_all())
        return Declaration(encoded, "U8", encoded.shape, label)
    dtype, shape = carrier(source.dtype, source.shape)
    return Declaration(source, TYPE_NAMES[dtype.name], shape, label)


def write(
    uri: str,
    tensors: Mapping[str, Source],
    declared: Mapping[str, Declaration],
    manifest: Manifest,
    notes: dict[str, str],
    options: WriteOptions,
    progress: Progress | None,
) -> None:
    """Publishes one file of what `convert` returned, with `notes` added to its `__metadata__`."""
    sources = list(relabeling.untied(tensors).values())
    sizes = np.array([source.size for source in sources], np.int64)
    order = _aligned_order(sizes, np.array([source.dtype.itemsize for source in sources], int))
    rows = np.argsort(order, kind="stable")
    stops = np.cumsum(sizes[order])[rows]
    declared = {name: declared[name] for name in filter(declared.__contains__, tensors)}
    text = _header(tensors, declared, stops - sizes, stops, _notes(declared, manifest) | notes)

    size = seals.sealed_json_size(len(text) + 2 * seals.sums_size(sizes.data))
    size += -(8 + size) % _DATA_ALIGNMENT
    if size > MAX_HEADER_BYTES:
        limit = f"safetensors allows {MAX_HEADER_BYTES:,}; use max_shard_size, or a bundle"
        raise InvalidArgumentError(f"the header would have {size:,} bytes, and {limit}")

    def head(sums: FileSums) -> bytes:
        packed = seals.pack_sums(sums, rows.data).hex().encode()
        filled = text[:_BEFORE_SUMS] + packed + text[_BEFORE_SUMS:]
        return size.to_bytes(8, "little") + seals.seal_json(filled, size)

    layout = Layout(8 + size)
    layout.add_all([sources[i] for i in order.data], [1] * len(sources))
    write_file(uri, layout, options, head, progress=progress)


def _aligned_order(sizes: Array, itemsizes: Array) -> Array:
    """With no gaps allowed, a tensor that would misalign the next goes last, widest first."""
    widest = itemsizes.max(initial=1)
    return np.argsort(np.where(sizes % widest, widest - itemsizes, 0), kind="stable")


def _notes(declared: Mapping[str, Declaration], manifest: Manifest) -> dict[str, str]:
    """Text in the user's metadata is also put where other programs look for it."""
    plain = {
        key: value
        for key, value in manifest.metadata.items()
        if isinstance(value, str) and not key.startswith(OWN_PREFIX) and _is_unicode(key + value)
    }
    labels = {name: entry.label for name, entry in declared.items() if entry.label}
    return {SUMS: "", MANIFEST: manifest.encode(), LABELS: json.dumps(labels), **plain}


def _is_unicode(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text


def _header(
    tensors: Mapping[str, Source],
    declared: Mapping[str, Declaration],
    starts: Array,
    stops: Array,
    notes: dict[str, str],
) -> bytes:
    """Filling in text is much faster than building and dumping a dict for each tensor."""

    @functools.cache
    def facts(dtype: str, shape: Shape) -> str:
        return f'"dtype":"{dtype}","shape":[{",".join(map(str, shape))}]'

    kinds = [
        facts(own.dtype, own.shape)
        if (own := declared.get(name))
        else facts(TYPE_NAMES[source.dtype.name], source.shape)
        for name, source in tensors.items()
    ]
    names = map(json.encoder.encode_basestring_ascii, tensors)
    members = [
        f',{name}:{{{kind},"data_offsets":[{start},{stop}]}}'
        for name, kind, start, stop in zip(names, kinds, starts.data, stops.data, strict=True)
    ]
    return "".join([f'{{"{METADATA}":{_compact(notes)}', *members, "}"]).encode()
