"""HDF5's own structures for a set of contiguous datasets, in the format's first version.

    file = superblock, the numbers of each tensor, body
    body = heaps of strings, a header for each dataset, and a symbol table for each group

The same tensors always give the same bytes. So a reader that builds them again, and finds them in
the file, knows what libhdf5 would see there without parsing anything.
"""

import functools
import itertools
import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.formats.hdf5.names import dataset_paths
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import Array, DType, Shape
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer.sources import Source

METADATA_ATTRIBUTE, TYPE_ATTRIBUTE = "fsio.metadata", "dtype"
ALIGNMENT = 16
MAX_RANK = 32

_SUPERBLOCK = struct.Struct("<8s5x2Bx2H4x4Q40s")
_SYMBOL = struct.Struct("<2Q24x")  # Where its name is in the group's heap, and where its header is.
_TEXT = struct.Struct("<IQI")  # Its length, the address of its heap, and its number there.
_PAIR = struct.Struct("<2Q")
_PLACE = struct.Struct("<2Q6x")  # What ends a dataset's header: its data's address and size.
_NOWHERE = 2**64 - 1
_SYMBOLS_PER_LEAF, _CHILDREN_PER_NODE = 8, 32
_LEAF_SIZE = 8 + _SYMBOLS_PER_LEAF * _SYMBOL.size
_NODE_SIZE = 32 + _CHILDREN_PER_NODE * _PAIR.size
_LEAST_HEAP, _TEXTS_PER_HEAP = 4096, 4096
_SPACE, _TYPE, _FILL, _LAYOUT, _ATTRIBUTE, _SYMBOL_TABLE = 0x1, 0x3, 0x5, 0x8, 0xC, 0x11

Message = tuple[int, bytes]
_Folder = dict[str, "int | _Folder"]


class Skeleton(NamedTuple):
    """All of a file but its numbers."""

    superblock: bytes
    offsets: dict[str, int]
    """Where the numbers go, for each tensor that has any."""
    body_offset: int
    body: bytearray


def build(
    tensors: Mapping[str, Source | Range],
    strings: Mapping[str, Array],
    metadata: dict[str, Any],
    most_bytes: float = math.inf,
) -> Skeleton:
    """Raises `OverflowError` rather than make a body of much more than `most_bytes`."""
    offsets, sizes, end = {}, {}, _SUPERBLOCK.size
    for name, tensor in tensors.items():
        if size := math.prod(tensor.shape) * tensor.dtype.itemsize:
            offsets[name], sizes[name] = end, size
            end += size + -size % ALIGNMENT
    body = _Body(end, most_bytes)
    references = body.add_texts([item for array in strings.values() for item in array.flat])
    ends = itertools.accumulate(_TEXT.size * array.size for array in strings.values())
    first = body.add(references)
    text_ends = dict(zip(strings, ends, strict=True))
    root: _Folder = {}
    folders = {"": root}
    for name, path in dataset_paths(tensors).items():
        tensor = tensors[name]
        if tensor.dtype.itemsize:
            place = offsets.get(name, _NOWHERE), sizes.get(name, 0)
            address = body.add_numbers(tensor.dtype, tensor.shape, place)
        else:
            address = body.add_strings(strings[name], first + text_ends[name])
        parent, _, last = path.rpartition("/")
        if parent not in folders:
            folders[parent] = body.new_folder(root, parent)
        folders[parent][last] = address
    notes = [body.attribute(METADATA_ATTRIBUTE, json.dumps(metadata))] if metadata else []
    table = body.add_table(root)
    has_copy_of_table = 1
    root_address = body.add(_header([(_SYMBOL_TABLE, table), *notes]))
    root_symbol = struct.pack("<8x2Q", root_address, has_copy_of_table) + table
    fan_outs = _SYMBOLS_PER_LEAF // 2, _CHILDREN_PER_NODE // 2
    addresses = 0, _NOWHERE, body.end, _NOWHERE
    superblock = _SUPERBLOCK.pack(b"\x89HDF\r\n\x1a\n", 8, 8, *fan_outs, *addresses, root_symbol)
    return Skeleton(superblock, offsets, end, body.content)


class _Body:
    """Appends structures, each after those that it points to. `add` returns the address."""

    def __init__(self, offset: int, most_bytes: float) -> None:
        self.content = bytearray()
        self.end = offset
        self._most_bytes = most_bytes
        self._folders = 0
        self._labels: dict[str, Message] = {}

    def add_numbers(self, dtype: DType, shape: Shape, place: tuple[int, int]) -> int:
        labels = [self._label(dtype)] if _is_opaque(dtype) else []
        return self.add(_dataset(_number_type(dtype), shape, *labels) + _PLACE.pack(*place))

    def add_strings(self, array: Array, end: int) -> int:
        """HDF5's strings end at a NUL, so those that hold one are stored as sequences of bytes."""
        size = _TEXT.size * array.size
        place = _PLACE.pack(end - size if size else _NOWHERE, size)
        if any(b"\0" in item for item in array.flat):
            return self.add(_dataset(_BYTES, array.shape, self._label(dtypes.STRING)) + place)
        return self.add(_dataset(_ASCII, array.shape) + place)

    def new_folder(self, folder: Any, path: str) -> Any:
        for name in path.split("/"):
            if name not in folder:
                self._folders += 1
                folder[name] = {}
            folder = folder[name]
        if self._folders * _NODE_SIZE > self._most_bytes:
            raise OverflowError
        return folder

    def add_table(self, folder: _Folder) -> bytes:
        """Returns the addresses of a group's tree of members, and of its heap of names."""
        heap, symbols = bytearray(8), []
        for name, member in sorted([(name.encode(), member) for name, member in folder.items()]):
            if not isinstance(member, int):
                member = self.add(_header([(_SYMBOL_TABLE, self.add_table(member))]))
            symbols.append((len(heap), member))
            heap += name + bytes(8 - len(name) % 8)
        no_free_block = 1
        head = struct.pack("<4s4x3Q", b"HEAP", len(heap), no_free_block, self.end + 32)
        heap_address = self.add(head + heap)
        leaves = []
        for run in _runs(symbols, _SYMBOLS_PER_LEAF):
            entries = b"".join([_SYMBOL.pack(*symbol) for symbol in run])
            leaf = struct.pack("<4sBxH", b"SNOD", 1, len(run)) + entries
            leaves.append((self.add(leaf.ljust(_LEAF_SIZE, b"\0")), run[-1][0]))
        return _PAIR.pack(self._add_tree(leaves, 0), heap_address)

    def _add_tree(self, children: list[tuple[int, int]], level: int) -> int:
        """Each child is an address and the last name under it."""
        runs = list(_runs(children, _CHILDREN_PER_NODE)) or [[]]
        nodes, previous = [], 0
        for number, run in enumerate(runs):
            left = self.end - _NODE_SIZE if number else _NOWHERE
            right = self.end + _NODE_SIZE if number + 1 < len(runs) else _NOWHERE
            node = struct.pack("<4sxBH3Q", b"TREE", level, len(run), left, right, previous)
            node += b"".join([_PAIR.pack(*child) for child in run])
            previous = run[-1][1] if run else 0
            nodes.append((self.add(node.ljust(_NODE_SIZE, b"\0")), previous))
        return nodes[0][0] if len(nodes) == 1 else self._add_tree(nodes, level + 1)

    def attribute(self, name: str, text: str) -> Message:
        parts = name.encode() + b"\0", _UTF8, _space(())
        sizes = struct.pack("<Bx3H", 1, *map(len, parts))
        value = self.add_texts([text.encode()])
        return _ATTRIBUTE, b"".join([sizes, *map(_padded, parts), value])

    def _label(self, dtype: DType) -> Message:
        """Names a type that HDF5 lacks, as Keras does."""
        if dtype.name not in self._labels:
            self._labels[dtype.name] = self.attribute(TYPE_ATTRIBUTE, dtype.name)
        return self._labels[dtype.name]

    def add_texts(self, items: list[bytes]) -> bytes:
        """Puts them in global heaps, and returns a reference to each."""
        references = []
        for run in _runs(items, _TEXTS_PER_HEAP):
            heap = bytearray()
            for number, item in enumerate(run, 1):
                references.append(_TEXT.pack(len(item), self.end, number))
                heap += _PAIR.pack(number, len(item)) + _padded(item)
            free = max(_PAIR.size, _LEAST_HEAP - 16 - len(heap))
            heap += _PAIR.pack(0, free).ljust(free, b"\0")
            self.add(struct.pack("<4sB3xQ", b"GCOL", 1, 16 + len(heap)) + heap)
        return b"".join(references)

    def add(self, structure: bytes) -> int:
        self.content += structure
        self.end += len(structure)
        if len(self.content) > self._most_bytes:
            raise OverflowError
        return self.end - len(structure)


def _runs(items: list[Any], length: int) -> Iterator[list[Any]]:
    return (items[first : first + length] for first in range(0, len(items), length))


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def _header(messages: list[Message]) -> bytes:
    padded = [(kind, _padded(data)) for kind, data in messages]
    content = b"".join([struct.pack("<2H4x", kind, len(data)) + data for kind, data in padded])
    return struct.pack("<BxH2I4x", 1, len(messages), 1, len(content)) + content


@functools.lru_cache(1024)
def _dataset(element_type: bytes, shape: Shape, *attributes: Message) -> bytes:
    """Returns a dataset's header, up to its `_PLACE`."""
    default_fill, contiguous = b"\2\2\2\1" + bytes(4), b"\3\1" + bytes(_PLACE.size)
    messages = [(_SPACE, _space(shape)), (_TYPE, element_type), (_FILL, default_fill)]
    return _header([*messages, *attributes, (_LAYOUT, contiguous)])[: -_PLACE.size]


def _space(shape: Shape) -> bytes:
    if len(shape) > MAX_RANK:
        raise OverflowError
    return struct.pack(f"<2B6x{len(shape)}Q", 1, len(shape), *shape)


def _type(kind: int, flags: int, size: int, properties: bytes = b"") -> bytes:
    return struct.pack("<2I", flags << 8 | 0x10 | kind, size) + properties


def _integer(size: int, is_signed: bool) -> bytes:
    return _type(0, 8 * is_signed, size, struct.pack("<2H", 0, 8 * size))


def _float(size: int) -> bytes:
    facts = np.finfo(f"f{size}")
    fields = 0, 8 * size, facts.nmant, facts.nexp, 0, facts.nmant, facts.maxexp - 1
    implied_one, sign_bit = 0x20, 8 * size - 1
    return _type(1, sign_bit << 8 | implied_one, size, struct.pack("<2H4BI", *fields))


_BYTES, _ASCII, _UTF8 = (_type(9, flags, _TEXT.size, _integer(1, False)) for flags in (0, 1, 0x101))


@functools.cache
def _is_opaque(dtype: DType) -> bool:
    return not hasattr(np, dtype.held_as or dtype.name)


@functools.cache
def _number_type(dtype: DType) -> bytes:
    """Booleans are an enumeration and complex numbers a record, as in h5py."""
    size = dtype.itemsize
    match "V" if _is_opaque(dtype) else dtype.numpy.kind:
        case "V":
            return _type(5, 0, size)
        case "b":
            return _type(8, 2, 1, _integer(1, True) + b"FALSE\0\0\0TRUE\0\0\0\0" + b"\0\1")
        case "c":
            parts = (b"r", 0), (b"i", size // 2)
            fields = [struct.pack("<8sI28x", *part) + _float(size // 2) for part in parts]
            return _type(6, 2, size, b"".join(fields))
        case "f":
            return _float(size)
        case kind:
            return _integer(size, kind == "i")
