"""Parsing tf.Example records into dense, sparse and ragged tensors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import InvalidArgumentError
from fsio.runtime.core import budgets
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import (
    INT64,
    DType,
    elements,
    filled,
    groups,
    require,
    reserve_objects,
    rows_and_columns,
    sparse_rows,
    splits_of,
    total_length,
)

if TYPE_CHECKING:
    from fsio.checkpoint.schema.protos.example_pb2 import Feature, SequenceExample

Types = tuple[DType, ...]
Shapes = tuple[Shape, ...]

_LISTS = {"O": "bytes_list", "f": "float_list", "i": "int64_list"}


def _records(serialized: Array) -> list["SequenceExample"]:
    """An Example is a SequenceExample with a context alone, so one message serves for both."""
    from google.protobuf.message import DecodeError

    from fsio.checkpoint.schema.protos.example_pb2 import SequenceExample

    require(serialized.ndim <= 1, "serialized examples must be a scalar or a vector")
    reserve_objects(total_length(serialized) // 8)
    try:
        return list(map(SequenceExample.FromString, elements(serialized)))
    except DecodeError as error:
        raise InvalidArgumentError("an input is not a serialized tf.train.Example") from error


def _names(keys: Iterable[Any]) -> list[str]:
    """Takes a tensor of keys, or a list of scalar tensors or of bytes."""
    return [np.asarray(key, object).item().decode() for key in keys]


def listed_values(feature: "Feature | None", key: str, dtype: DType) -> Sequence[Any] | None:
    """Returns what a feature lists, or None if it is absent or has no list."""
    if feature is None:
        return None
    wanted = _LISTS[dtype.kind]
    values: Sequence[Any] = getattr(feature, wanted).value[:]
    kind = wanted if values else feature.WhichOneof("kind")
    if kind and kind != wanted:
        raise InvalidArgumentError(f"feature {key!r} has a {kind} where the model needs {dtype}")
    return values if kind else None


def flatten(rows: Sequence[Sequence[Any] | None], dtype: DType) -> tuple[Array, Array]:
    """Returns the length of each row, and the values of them all."""
    budgets.check_time()
    lengths = np.array([len(row or ()) for row in rows], np.int64)
    reserve([int(lengths.sum()), 3], INT64)
    return lengths, np.fromiter(chain.from_iterable(filter(None, rows)), dtype)


def by_field(tensors: Iterable[Sequence[Array]]) -> list[Array]:
    """Orders outputs as the ops do: every feature's first tensor, then every second, and so on."""
    return [tensor for field in zip(*tensors, strict=True) for tensor in field]


class Batch:
    """Parsed records. If they came as a scalar, the results have no batch axis."""

    def __init__(self, serialized: Array) -> None:
        self.records = _records(serialized)
        self.shape = serialized.shape
        self.contexts: list[Mapping[str, Feature]] = [r.context.feature for r in self.records]

    def rows(self, key: str, dtype: DType) -> list[Sequence[Any] | None]:
        """Returns each record's values for a feature."""
        return [listed_values(features.get(key), key, dtype) for features in self.contexts]

    def sparse(self, key: str, dtype: DType) -> tuple[Array, Array, Array]:
        """Returns a feature's indices, values and shape."""
        return self.unbatched(*sparse_rows(*flatten(self.rows(key, dtype), dtype)))

    def ragged(self, key: str, dtype: DType, split_type: DType) -> tuple[Array, Array]:
        """Returns a feature's values and row splits."""
        lengths, values = flatten(self.rows(key, dtype), dtype)
        return values, splits_of(lengths, split_type) if self.shape else np.empty(0, split_type)

    def dense(self, key: str, shape: Shape, default: Array) -> Array:
        """Returns a feature of a fixed shape, or one padded along a first axis of size -1."""
        rows = self.rows(key, default.dtype)
        if shape[:1] == (-1,):
            return self._padded(key, *flatten(rows, default.dtype), shape[1:], default)
        reserve(self.shape + shape, default.dtype)
        size = math.prod(shape)
        if None in rows:
            require(default.size or not size, f"feature {key!r} is required, but is missing")
            fallback = default.ravel().tolist()
            rows = [fallback if row is None else row for row in rows]
        lengths, values = flatten(rows, default.dtype)
        require((lengths == size).all(), f"feature {key!r} must have {size} values")
        return values.reshape(self.shape + shape)

    def _padded(self, key: str, lengths: Array, values: Array, step: Shape, pad: Array) -> Array:
        size, longest = math.prod(step), int(lengths.max(initial=0))
        require(size and not (lengths % size).any(), f"feature {key!r} needs a multiple of {size}")
        result = filled((len(lengths), longest), pad.reshape(()), pad.dtype)
        result[rows_and_columns(lengths)] = values
        return result.reshape(*self.shape, longest // size, *step)

    def unbatched(self, indices: Array, values: Array, shape: Array) -> tuple[Array, Array, Array]:
        """Drops a sparse tensor's batch axis, if the records came as a scalar."""
        return (indices, values, shape) if self.shape else (indices[:, 1:], values, shape[1:])


def each_feature(method: Any, keys: Iterable[Any], *options: Iterable[Any]) -> list[Any]:
    """Calls a method of `Batch` for each key, with that key's options."""
    return [method(*arguments) for arguments in zip(_names(keys), *options, strict=True)]


def sparse_outputs(prefix: str, count: str) -> list[str]:
    """Returns the names of the three output lists that sparse features fill."""
    values = f"{prefix}sparse_values*{prefix}sparse_types"
    return [f"{prefix}sparse_indices*{count}", values, f"{prefix}sparse_shapes*{count}"]


@op(
    "ParseExampleV2",
    outputs=[
        *sparse_outputs("", "num_sparse"),
        "dense_values*Tdense",
        "ragged_values*ragged_value_types",
        "ragged_row_splits*ragged_split_types",
    ],
)
def _parse_examples(
    serialized: Array,
    _debug_names: Array,
    sparse_keys: Array,
    dense_keys: Array,
    ragged_keys: Array,
    *defaults: Array,
    sparse_types: Types,
    dense_shapes: Shapes,
    ragged_value_types: Types,
    ragged_split_types: Types,
) -> list[Array]:
    batch = Batch(serialized)
    return [
        *by_field(each_feature(batch.sparse, sparse_keys, sparse_types)),
        *each_feature(batch.dense, dense_keys, dense_shapes, defaults),
        *by_field(each_feature(batch.ragged, ragged_keys, ragged_value_types, ragged_split_types)),
    ]


@op("ParseSingleExample", outputs=[*sparse_outputs("", "num_sparse"), "dense_values*Tdense"])
def _parse_with_key_attributes(
    serialized: Array,
    *defaults: Array,
    sparse_keys: tuple[bytes, ...],
    dense_keys: tuple[bytes, ...],
    sparse_types: Types,
    dense_shapes: Shapes,
) -> list[Array]:
    batch = Batch(serialized)
    return [
        *by_field(each_feature(batch.sparse, sparse_keys, sparse_types)),
        *each_feature(batch.dense, dense_keys, dense_shapes, defaults),
    ]


@op(
    "ParseExample",
    outputs=[*sparse_outputs("", "Nsparse"), "dense_values*Tdense"],
    ignore=["Ndense"],
)
def _parse_with_key_inputs(
    serialized: Array,
    _debug_names: Array,
    *inputs: Array,
    sparse_types: Types,
    dense_shapes: Shapes,
) -> list[Array]:
    sparse, dense, defaults = groups(inputs, len(sparse_types), *[len(dense_shapes)] * 2)
    return _parse_with_key_attributes(
        serialized,
        *defaults,
        sparse_keys=tuple(key.item() for key in sparse),
        dense_keys=tuple(key.item() for key in dense),
        sparse_types=sparse_types,
        dense_shapes=dense_shapes,
    )
