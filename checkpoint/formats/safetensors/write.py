"""Lays tensors out in one safetensors file, under a sealed header."""

import functools
import json
from collections.abc import Mapping
from typing import NamedTuple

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
from fsio.checkpoint.schema import blocks, dtypes
from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.transfer.checksums import Sums
from fsio.checkpoint.transfer.sources import Source
from fsio.checkpoint.transfer.write import Layout, write_file
from fsio.errors import InvalidArgumentError
from fsio.plugin import WriteOptions
from fsio.progress import Progress

_DATA_ALIGNMENT = 64
_BEFORE_SUMS = len(f'{{"{METADATA}":{{"{SUMS}":"')
_compact = json.JSONEncoder(separators=(",", ":")).encode


class Declaration(NamedTuple):
    """A tensor as the header shows it, and its true type and shape if those differ."""

    source: Source
    dtype: str
    shape: Shape
    label: tuple[str, Shape] | None = None


def entries_of(tensors: Mapping[str, Source]) -> dict[str, Declaration]:
    """Returns how each tensor will be stored."""
    if METADATA in tensors:
        raise InvalidArgumentError(f"safetensors reserves the name {METADATA!r}; rename it")
    relabeling.check_names(tensors)
    converted = functools.cache(_converted)  # Tied tensors must stay one source.
    return {
        name: Declaration(source, TYPE_NAMES[source.dtype.name], source.shape)
        if source.dtype.name in TYPE_NAMES
        else converted(source)
        for name, source in tensors.items()
    }


class _Float4Pairs(Source):
    def __init__(self, source: Source) -> None:
        super().__init__(dtypes.BY_NAME["uint8"], (source.size // 2,))
        self._source = source

    def read(self, start: int, stop: int) -> Array:
        return blocks.pack_float4(self._source.read(2 * start, 2 * stop))


def _converted(source: Source) -> Declaration:
    """The library reads packed float4 only where each row is a whole number of bytes."""
    if source.dtype is dtypes.FLOAT4 and source.shape and source.shape[-1] % 2 == 0:
        return Declaration(_Float4Pairs(source), "F4", source.shape)
    label = relabeling.label(source)
    if not source.dtype.itemsize:
        encoded = relabeling.string_bytes(source.read_all())
        return Declaration(encoded, "U8", encoded.shape, label)
    dtype, shape = carrier(source.dtype, source.shape)
    return Declaration(source, TYPE_NAMES[dtype.name], shape, label)


def write(
    uri: str,
    entries: dict[str, Declaration],
    manifest: Manifest,
    notes: dict[str, str],
    options: WriteOptions,
    progress: Progress | None,
) -> None:
    """Publishes one file, with `notes` added to its `__metadata__`."""
    sources = relabeling.untied({name: entry.source for name, entry in entries.items()})
    order = _aligned_order(sources)
    spans, position = {}, 0
    for name in order:
        spans[name] = position, (position := position + sources[name].size)
    text = _header(entries, spans, _notes(entries, manifest) | notes)

    sums_size = 2 * seals.sums_size(source.size for source in sources.values())
    size = seals.sealed_json_size(len(text) + sums_size)
    size += -(8 + size) % _DATA_ALIGNMENT
    if size > MAX_HEADER_BYTES:
        limit = f"safetensors allows {MAX_HEADER_BYTES:,}; use max_shard_size, or a bundle"
        raise InvalidArgumentError(f"the header would have {size:,} bytes, and {limit}")

    def head(sums: list[Sums]) -> bytes:
        by_name = dict(zip(order, sums, strict=True))
        packed = seals.pack_sums(map(by_name.__getitem__, entries)).hex().encode()
        filled = text[:_BEFORE_SUMS] + packed + text[_BEFORE_SUMS:]
        return size.to_bytes(8, "little") + seals.seal_json(filled, size)

    layout = Layout(8 + size)
    for name in order:
        layout.add(sources[name], 1)
    write_file(uri, layout, options, head, progress=progress)


def _aligned_order(sources: dict[str, Source]) -> list[str]:
    """With no gaps allowed, a tensor that would misalign the next goes last, widest first."""
    widest = max([source.dtype.itemsize for source in sources.values()], default=1)
    odd = [name for name, source in sources.items() if source.size % widest]
    odd.sort(key=lambda name: -sources[name].dtype.itemsize)
    return [name for name, source in sources.items() if not source.size % widest] + odd


def _notes(entries: dict[str, Declaration], manifest: Manifest) -> dict[str, str]:
    """Text in the user's metadata is also put where other programs look for it."""
    plain = {
        key: value
        for key, value in manifest.metadata.items()
        if isinstance(value, str) and not key.startswith(OWN_PREFIX) and _is_unicode(key + value)
    }
    labels = {name: entry.label for name, entry in entries.items() if entry.label}
    return {SUMS: "", MANIFEST: manifest.encode(), LABELS: json.dumps(labels), **plain}


def _is_unicode(text: str) -> bool:
    return text.encode(errors="ignore").decode() == text


def _header(
    entries: dict[str, Declaration], spans: dict[str, tuple[int, int]], notes: dict[str, str]
) -> bytes:
    """Filling in text is much faster than building and dumping a dict for each tensor."""
    members = [f'"{METADATA}":{_compact(notes)}']
    shape_text = functools.cache(_compact)
    for name, (_, dtype, shape, _) in entries.items():
        start, stop = spans[name]
        facts = f'"dtype":"{dtype}","shape":{shape_text(shape)},"data_offsets":[{start},{stop}]'
        members.append(f"{_compact(name)}:{{{facts}}}")
    return f"{{{','.join(members)}}}".encode()
