"""Turns the headers of a GGUF model's files into a table."""

import math

from fsio import parallel, store
from fsio.checkpoint.formats.common.impostors import refuse_stand_in
from fsio.checkpoint.formats.common.window import Window
from fsio.checkpoint.formats.gguf.header import Header, Listed
from fsio.checkpoint.formats.gguf.quants import BLOCK_TYPES
from fsio.checkpoint.schema.damage import missing_shard
from fsio.checkpoint.schema.dtypes import BY_NAME
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Blockwise, Range, Stored, Table, Unreadable, View
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError

_PLAIN = {0: "float32", 1: "float16", 28: "float64", 30: "bfloat16"}
_PLAIN |= {24: "int8", 25: "int16", 26: "int32", 27: "int64"}
_NOT_DECODED = {9: "Q8_1", 15: "Q8_K", 41: "Q1_0"}
_MOST_DECODED_WHOLE = 32 * 1024
_FLOAT32 = BY_NAME["float32"]


def read_table(shards: list[str], files: FileSet, policy: Policy) -> Table:
    """Reads all the files of one model, which are given in order."""
    headers: dict[str, Header] = {}

    def read(uri: str) -> None:
        if not files.is_file(uri):
            raise missing_shard(uri)
        try:
            headers[uri] = Header(Window(uri, files), policy)
        except DataLossError:
            refuse_stand_in(uri, files)
            raise

    parallel.for_each(read, shards, store.tuning(shards[0]).concurrency)
    tensors: dict[str, Stored] = {}
    for number, uri in enumerate(shards):
        _check_place(headers[uri], number, len(shards))
        if twice := tensors.keys() & headers[uri].tensors.keys():
            raise DataLossError(f"{min(twice)!r} has a duplicate in another shard", uri)
        tensors |= _tensors(headers[uri])
    first = headers[shards[0]]
    if len(shards) > 1 and first.metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise DataLossError("its shards are not all of one model; copy them again", shards[0])
    return Table(tensors, shards, Manifest(None, first.metadata, first.footprint))


def _check_place(header: Header, number: int, count: int) -> None:
    """A file that was merged from a split has a count of 0."""
    said = header.metadata.get("split.no", number), header.metadata.get("split.count") or count
    if said != (number, count):
        raise DataLossError(
            "its name does not match its place in a split; keep all the files together, "
            "named as in NAME-00001-of-00003.gguf",
            header.uri,
        )


def _tensors(header: Header) -> dict[str, Stored]:
    """Large tensors of blocks that lie inside the file become views, which slice and stream."""
    tensors: dict[str, Stored] = {}
    room = header.file_size
    for name, listed in header.tensors.items():
        tensors[name] = stored = _as_stored(name, listed, header)
        if type(stored) is Range and 0 < stored.size <= header.file_size - stored.offset:
            if (room := room - stored.size) < 0:
                raise DataLossError("its tensors overlap", header.uri)
            if stored.size > _MOST_DECODED_WHOLE and (blocks := BLOCK_TYPES.get(listed.type)):
                tensors[name] = View.of_blocks(stored, blocks)
    return tensors


def _as_stored(name: str, listed: Listed, header: Header) -> Range | Unreadable:
    shape, kind, offset = listed
    count, offset = math.prod(shape), header.data_start + offset
    if kind in _PLAIN:
        dtype = BY_NAME[_PLAIN[kind]]
        offset = offset if count else 0  # A file may end before its padding.
        size = count * dtype.itemsize
        return Range(dtype, shape, header.uri, offset, size, big_endian=header.big_endian)
    if not (blocks := BLOCK_TYPES.get(kind)):
        reason = f"fsio does not decode the GGML type {_NOT_DECODED.get(kind, kind)}"
        return Unreadable(name, reason, shape=shape, nbytes=count)
    if not shape or shape[-1] % blocks.length:
        message = f"blocks of {blocks.name} cannot make up {name!r}, of shape {shape}"
        raise DataLossError(message, header.uri)
    size = count // blocks.length * blocks.size
    if header.big_endian:
        return Unreadable(name, f"its {blocks.name} blocks are big-endian", _FLOAT32, shape, size)
    if not count:
        return Range(_FLOAT32, shape, header.uri, 0, 0)
    decode = Blockwise(blocks)
    return Range(_FLOAT32, shape, header.uri, offset, size, decode=decode, unpacked_size=4 * count)
