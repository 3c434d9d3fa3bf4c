"""Lookup tables: those filled once, from tensors or a vocabulary file, and those that change."""

import math
import threading
from collections.abc import Hashable, Iterable
from itertools import repeat

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from fsio.runtime.core import budgets
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.values import Resource
from fsio.runtime.kernels.common import (
    DType,
    elements,
    filled,
    require,
    reserve_objects,
    strings,
    zeros,
)
from fsio.runtime.kernels.hashing import murmur
from fsio.runtime.kernels.strings import parse_numbers

_WHOLE_LINE = -2
_LINE_NUMBER = -1


class Table(Resource):
    """A map from scalar keys to tensors of one shape, held as Python values."""

    def __init__(self, key_dtype: DType, value_dtype: DType, value_shape: Shape = ()) -> None:
        self.key_dtype = key_dtype
        self.value_dtype = value_dtype
        self.value_shape = value_shape
        self.entries: dict[Hashable, object] = {}
        self.lock = threading.RLock()

    def find(self, keys: Array, default: Array) -> Array:
        """Returns each key's value. `default` is one value, or one for each key."""
        shape = keys.shape + self.value_shape
        reserve(shape, self.value_dtype)
        if default.size == math.prod(self.value_shape):
            defaults: Iterable[object] = repeat(default.reshape(self.value_shape).tolist())
        else:
            defaults = self._values(default, keys.size)
        with self.lock:
            found = list(map(self.entries.get, self._keys(keys), defaults))
        return np.array(found, self.value_dtype).reshape(shape)

    def insert(self, keys: Array, values: Array) -> None:
        """Adds entries, or replaces those with the same keys."""
        with self.lock:
            reserve_objects((len(self.entries) + keys.size) * (values.size // (keys.size or 1)))
            self.entries.update(zip(self._keys(keys), self._values(values, keys.size), strict=True))

    def remove(self, keys: Array) -> None:
        """Drops those of `keys` that are there."""
        with self.lock:
            for key in self._keys(keys):
                self.entries.pop(key, None)

    def load(self, keys: Array, values: Array) -> None:
        """Replaces all of the contents."""
        with self.lock:
            self.entries = {}
            Table.insert(self, keys, values)

    def export(self) -> tuple[Array, Array]:
        """Returns all keys and their values."""
        with self.lock:
            keys, values = list(self.entries), list(self.entries.values())
        shape = (len(keys), *self.value_shape)
        return np.array(keys, self.key_dtype), np.array(values, self.value_dtype).reshape(shape)

    def _keys(self, keys: Array) -> list[Hashable]:
        require(keys.dtype == self.key_dtype, "the keys are not of the table's type")
        reserve_objects(keys.size)
        return keys.ravel().tolist()

    def _values(self, values: Array, count: int) -> list[object]:
        require(values.dtype == self.value_dtype, "the values are not of the table's type")
        reserve_objects(values.size)
        return values.reshape(count, *self.value_shape).tolist()


class StaticTable(Table):
    """A table that is filled once. Filling it again with the same contents does no harm."""

    is_filled = False

    def find(self, keys: Array, default: Array) -> Array:
        if not self.is_filled:
            raise FailedPreconditionError("a lookup table is empty: run its initializer")
        return super().find(keys, default)

    def insert(self, keys: Array, values: Array) -> None:
        raise UnimplementedError("a static lookup table cannot be changed")

    def remove(self, keys: Array) -> None:
        raise UnimplementedError("a static lookup table cannot be changed")

    def load(self, keys: Array, values: Array) -> None:
        names, contents = self._keys(keys), self._values(values, keys.size)
        entries = dict(zip(names, contents, strict=True))
        if len(entries) < len(names) and list(map(entries.get, names)) != contents:
            raise FailedPreconditionError("a lookup table is given two values for one key")
        with self.lock:
            if self.is_filled and entries != self.entries:
                raise FailedPreconditionError("a lookup table already has other contents")
            self.entries, self.is_filled = entries, True


class DenseTable(Table):
    """TensorFlow saves such a table as its buckets, with reserved keys marking the vacant ones."""

    def __init__(self, vacant: list[Array], value_dtype: DType, value_shape: Shape) -> None:
        if any(key.size != 1 for key in vacant):
            raise UnimplementedError("lookup tables whose keys are vectors are not supported")
        super().__init__(vacant[0].dtype, value_dtype, value_shape)
        self.vacant = np.concatenate([key.ravel() for key in vacant])

    def load(self, keys: Array, values: Array) -> None:
        used = (keys.reshape(-1, 1) != self.vacant).all(1)
        super().load(keys[used], values[used])

    def export(self) -> tuple[Array, Array]:
        """Lays the entries out where TensorFlow will probe for them, in half-empty buckets."""
        keys, values = super().export()
        count = max(4, 2 << len(keys).bit_length())
        places: dict[int, None] = {}
        for key in elements(keys):
            place, step = (murmur(key) if isinstance(key, bytes) else int(key)) % count, 0
            while place in places:
                step += 1
                place = (place + step) % count
            places[place] = None
        width = math.prod(self.value_shape)
        buckets = filled((count, 1), self.vacant[0], self.key_dtype)
        contents = zeros((count, width), self.value_dtype)
        buckets[list(places), 0], contents[list(places)] = keys, values.reshape(-1, width)
        return buckets, contents


@op("HashTable", "HashTableV2", resource=True)
@op("AnonymousHashTable", stateful=True)
def _static_table(*, key_dtype: DType, value_dtype: DType) -> Table:
    return StaticTable(key_dtype, value_dtype)


@op("MutableHashTable", "MutableHashTableV2", resource=True)
@op("MutableHashTableOfTensors", "MutableHashTableOfTensorsV2", resource=True)
@op("AnonymousMutableHashTable", "AnonymousMutableHashTableOfTensors", stateful=True)
def _mutable_table(*, key_dtype: DType, value_dtype: DType, value_shape: Shape = ()) -> Table:
    return Table(key_dtype, value_dtype, value_shape)


@op(
    "MutableDenseHashTableV2",
    stateful=True,
    ignore=[
        "container",
        "shared_name",
        "use_node_name_sharing",
        "key_dtype",
        "initial_num_buckets",
        "max_load_factor",
    ],
)
def _dense_table(
    *vacant: Array, value_dtype: DType, node_state: dict[str, Table], value_shape: Shape = ()
) -> Table:
    """Other resources are made while planning. This one needs its inputs, so its node keeps it."""
    return node_state.setdefault("table", DenseTable(list(vacant), value_dtype, value_shape))


def _table(handle: object) -> Table:
    if not isinstance(handle, Table):
        raise InvalidArgumentError("the handle is not that of a lookup table")
    return handle


@op("LookupTableFind", "LookupTableFindV2", stateful=True, ignore=["Tin", "Tout"])
def _find(table: Resource, keys: Array, default: Array) -> Array:
    return _table(table).find(keys, default)


@op("LookupTableSize", "LookupTableSizeV2", stateful=True)
def _size(table: Resource) -> Array:
    return np.array(len(_table(table).entries), np.int64)


@op("LookupTableInsert", "LookupTableInsertV2", outputs=[], stateful=True, ignore=["Tin", "Tout"])
def _insert(table: Resource, keys: Array, values: Array) -> None:
    _table(table).insert(keys, values)


@op("LookupTableRemoveV2", outputs=[], stateful=True, ignore=["Tin"])
def _remove(table: Resource, keys: Array) -> None:
    _table(table).remove(keys)


@op("InitializeTable", "InitializeTableV2", outputs=[], stateful=True, ignore=["Tkey", "Tval"])
@op("LookupTableImport", "LookupTableImportV2", outputs=[], stateful=True, ignore=["Tin", "Tout"])
def _load(table: Resource, keys: Array, values: Array) -> None:
    _table(table).load(keys, values)


@op(
    "LookupTableExport",
    "LookupTableExportV2",
    outputs=["keys", "values"],
    stateful=True,
    ignore=["Tkeys", "Tvalues"],
)
def _export(table: Resource) -> tuple[Array, Array]:
    return _table(table).export()


def _lines(path: bytes, count: int) -> list[bytes]:
    """Returns the first `count` lines of a vocabulary file, or all of them for -1."""
    text = budgets.read_file(path).replace(b"\r\n", b"\n").removesuffix(b"\r")
    reserve_objects(text.count(b"\n"), len(text))
    lines = text.removesuffix(b"\n").split(b"\n") if text else []
    name = path.decode(errors="backslashreplace")
    if len(lines) < count:
        raise InvalidArgumentError(f"has {len(lines)} lines, but the model expects {count}", name)
    lines = lines if count < 0 else lines[:count]
    if b"" in lines:
        raise InvalidArgumentError(f"line {lines.index(b'') + 1} is empty", name)
    return lines


@op("InitializeTableFromTextFile", "InitializeTableFromTextFileV2", outputs=[], stateful=True)
def _load_from_file(
    handle: Resource,
    path: Array,
    *,
    key_index: int,
    value_index: int,
    vocab_size: int = -1,
    delimiter: bytes = b"\t",
    offset: int = 0,
) -> None:
    table, lines = _table(handle), _lines(path.item(), vocab_size)

    def column(index: int, dtype: DType) -> Array:
        if index == _LINE_NUMBER:
            return np.arange(offset, offset + len(lines), dtype=np.int64)
        whole = index == _WHOLE_LINE
        texts = strings(lines if whole else (line.split(delimiter)[index] for line in lines))
        return texts if dtype.hasobject else parse_numbers(texts, dtype)

    table.load(column(key_index, table.key_dtype), column(value_index, table.value_dtype))
