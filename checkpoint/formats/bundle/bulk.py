"""Parses a long index with numpy: a pass for each record of a run, and one for each field.

It knows only the usual shape of a block and of an entry, and says so when it meets another.
"""

from typing import NamedTuple

import numpy as np

from fsio.checkpoint.formats.common import sstable, varints
from fsio.checkpoint.schema.columns import Ints
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleEntryProto
from fsio.plugin import Bytes

# Below these, numpy's cost for each call outweighs its speed.
_LEAST_BYTES, _LEAST_ENTRIES = 16 * 1024, 24
_LONGEST_RUN = 16
_PADDING = bytes(32)
_VARINT, _BYTES, _FIXED32 = 0, 2, 5
_FIELDS = [
    *(("dtype", _VARINT), ("shape", _BYTES), ("shard_id", _VARINT)),
    *(("offset", _VARINT), ("size", _VARINT), ("offset", _VARINT), ("crc32c", _FIXED32)),
    *(("chunk_size", _VARINT), ("chunk_crc32c", _BYTES)),
    *(("fingerprint", _BYTES), ("file_version", _BYTES)),
]
"""In the order that writers use. Some put the offset before the size, and some after."""


class Records(NamedTuple):
    """The keys of some blocks, and where in `content` their values are."""

    content: bytes
    keys: list[bytes]
    starts: Ints
    stops: Ints

    def without_first(self) -> "Records":
        return Records(self.content, self.keys[1:], self.starts[1:], self.stops[1:])

    def value(self, number: int) -> bytes:
        return self.content[self.starts[number] : self.stops[number]]

    def spans(self, starts: Ints, stops: Ints) -> list[bytes]:
        """Cuts out all those of one length together."""
        found, lengths = np.full(len(starts), b"", object), stops - starts
        order = np.argsort(lengths.astype(np.uint16), kind="stable")  # A radix sort.
        for alike in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
            if len(alike) and (length := int(lengths[alike[0]])):
                windows = np.ndarray(
                    len(self.content) - length, f"V{length}", self.content, strides=1
                )
                found[alike] = windows[starts[alike]]
        spans: list[bytes] = found.tolist()
        return spans


class Fields(NamedTuple):
    """A column for each field: its number, or where its bytes start. An absent one is 0."""

    values: dict[str, Ints]
    lengths: dict[str, Ints]
    is_usual: Array


def records(blocks: list[Bytes]) -> Records:
    """Parses unpacked blocks."""
    if sum(map(len, blocks)) >= _LEAST_BYTES and (found := _usual_records(blocks)):
        return found
    listed = [record for block in blocks for record in sstable.parse_block(bytes(block))]
    edges = np.cumsum([0, *(len(value) for _, value in listed)], dtype=np.int64)
    content = b"".join([*(value for _, value in listed), _PADDING])
    return Records(content, [key for key, _ in listed], edges[:-1], edges[1:])


def _usual_records(blocks: list[Bytes]) -> Records | None:
    """Each block lists where its short runs of records start, so all runs advance together."""
    firsts, limits, base = [], [], 0
    for block in blocks:
        count = int.from_bytes(block[-4:], "little")
        if not count or (end := len(block) - 4 * (count + 1)) < 0:
            return None
        edges = np.append(np.frombuffer(block, "<u4", count, end).astype(np.int64), end) + base
        if edges[0] != base or (np.diff(edges) <= 0).any():
            return None
        firsts.append(edges[:-1])
        limits.append(edges[1:])
        base += len(block)
    content = b"".join([*blocks, _PADDING])
    words = _words(content)
    at, limit = np.concatenate(firsts), np.concatenate(limits)
    found = np.zeros((4, len(at), _LONGEST_RUN), np.int64)
    running = np.arange(len(at))
    for step in range(_LONGEST_RUN):
        word = words[at]
        if (word & 0x808080).any():
            shared, at = _varints(words, at)
            fresh, at = _varints(words, at)
            size, at = _varints(words, at)
        else:
            shared, fresh, size, at = word & 0x7F, word >> 8 & 0x7F, word >> 16 & 0x7F, at + 3
        stop = at + fresh + size
        if (stop > limit).any():
            return None
        found[:, running, step] = shared, at, at + fresh, stop
        goes_on = stop < limit
        running, at, limit = running[goes_on], stop[goes_on], limit[goes_on]
    shared, key_starts, starts, stops = found[:, found[3] > 0]
    key_lengths = shared + starts - key_starts
    if len(running) or shared[0] or (shared[1:] > key_lengths[:-1]).any() or found[0, :, 0].any():
        return None
    parsed = Records(content, [], starts, stops)
    keys = parsed.spans(key_starts, starts)
    if shared.any():
        key = b""
        keys = [key := key[:count] + end for count, end in zip(shared.tolist(), keys, strict=True)]
    return parsed._replace(keys=keys)


def fields(entries: Records) -> Fields:
    """Parses each value as a `BundleEntryProto` of a tensor that is in one piece."""
    at, stops = entries.starts, entries.stops
    values = {name: np.zeros(len(at), np.int64) for name, _ in _FIELDS}
    lengths = {name: np.zeros(len(at), np.int64) for name, wire in _FIELDS if wire == _BYTES}
    if len(at) < _LEAST_ENTRIES:
        return Fields(values, lengths, np.zeros(len(at), bool))
    words = _words(entries.content)
    word = words[at]
    for name, wire in _FIELDS:
        tag = varints.encode(BundleEntryProto.DESCRIPTOR.fields_by_name[name].number << 3 | wire)
        has = (word & (1 << 8 * len(tag)) - 1 == int.from_bytes(tag, "little")) & (at < stops)
        if not has.any():
            continue
        if wire == _FIXED32:
            value, after = word >> 8 & 0xFFFFFFFF, at + 5
        else:
            value, after = _varints(words, at + len(tag))
        if wire == _BYTES:
            lengths[name] = value * has
            value, after = after, after + value
        values[name] = np.where(has, value, values[name])
        at = np.where(has, np.minimum(after, stops + 1), at)
        if (at >= stops).all():
            break
        word = words[at]
    fits = (values["dtype"] | values["shard_id"] < 2**31) & (lengths["chunk_crc32c"] % 4 == 0)
    return Fields(values, lengths, (at == stops) & fits)


def uint32s(content: bytes, starts: Ints, counts: Ints) -> Array:
    """Returns all the little-endian numbers of some packed lists, one list after another."""
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    words: Ints = _words(content)[np.repeat(starts, counts) + 4 * within]
    return words.astype(np.uint32)


def _words(content: bytes) -> Ints:
    """Views the eight bytes from each position as a number."""
    return np.ndarray(len(content) - 7, "<i8", content, strides=1)


def _varints(words: Ints, at: Ints) -> tuple[Ints, Ints]:
    """Returns the number at each position, and the position after it.

    One of over seven bytes gives a position past the end, and so marks its record as unusual.
    """
    word = words[np.minimum(at, len(words) - 1)]
    if not (word & 0x80).any():
        return word & 0x7F, at + 1
    ends = ~word & 0x80808080808080
    own = (ends ^ ends - 1) & 0x7F7F7F7F7F7F7F  # The digits' bits, up to the first end.
    value = word & own
    value = value & 0x007F007F007F007F | (value & 0x7F007F007F007F00) >> 1
    value = value & 0x00003FFF00003FFF | (value & 0x3FFF00003FFF0000) >> 2
    value = value & 0x000000000FFFFFFF | (value & 0x0FFFFFFF00000000) >> 4
    return value, np.where(ends, at + np.bitwise_count(own) // 7, len(words) + at)
