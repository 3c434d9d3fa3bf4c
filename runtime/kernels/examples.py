"""Parsing tf.Example and tf.SequenceExample records into dense, sparse and ragged tensors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from fsio.checkpoint.dtypes import Array, Shape
from fsio.errors import InvalidArgumentError
from fsio.runtime import context
from fsio.runtime.kernels.common import (
    INT64,
    DType,
    elements,
    filled,
    groups,
    require,
    reserve,
    reserve_objects,
    rows_and_columns,
    sparse_rows,
    splits_of,
    strings,
    total_length,
    zeros,
)
from fsio.runtime.registry import op

if TYPE_CHECKING:
    from fsio.checkpoint.protos.example_pb2 import Feature, SequenceExample

Types = tuple[DType, ...]
Shapes = tuple[Shape, ...]

_LISTS = {"O": "bytes_list", "f": "float_list", "i": "int64_list"}


def _records(serialized: Array) -> list["SequenceExample"]:
    """An Example is a SequenceExample with a context alone, so one message serves for both."""
    from google.protobuf.message import DecodeError

    from fsio.checkpoint.protos.example_pb2 import SequenceExample

    require(serialized.ndim <= 1, "serialized examples must be a scalar or a vector")
    reserve_objects(total_length(serialized) // 8)
    try:
        return list(map(SequenceExample.FromString, elements(serialized)))
    except DecodeError as error:
        raise InvalidArgumentError("an input is not a serialized tf.train.Example") from error


def _names(keys: Iterable[Any]) -> list[str]:
    """Takes a tensor of keys, or a list of scalar tensors or of bytes."""
    return [np.asarray(key, object).item().decode() for key in keys]


def _values(feature: "Feature | None", key: str, dtype: DType) -> Sequence[Any] | None:
    """Returns what a feature lists, or None if it is absent or has no list."""
    if feature is None:
        return None
    wanted = _LISTS[dtype.kind]
    values: Sequence[Any] = getattr(feature, wanted).value[:]
    kind = wanted if values else feature.WhichOneof("kind")
    if kind and kind != wanted:
        raise InvalidArgumentError(f"feature {key!r} has a {kind} where the model needs {dtype}")
    return values if kind else None


def _flatten(rows: Sequence[Sequence[Any] | None], dtype: DType) -> tuple[Array, Array]:
    """Returns the length of each row, and the values of them all."""
    context.check_time()
    lengths = np.array([len(row or ()) for row in rows], np.int64)
    reserve([int(lengths.sum()), 3], INT64)
    return lengths, np.fromiter(chain.from_iterable(filter(None, rows)), dtype)


def _by_field(tensors: Iterable[Sequence[Array]]) -> list[Array]:
    """Orders outputs as the ops do: every feature's first tensor, then every second, and so on."""
    return [tensor for field in zip(*tensors, strict=True) for tensor in field]


class _Batch:
    """Parsed records. If they came as a scalar, the results have no batch axis."""

    def __init__(self, serialized: Array) -> None:
        self.records = _records(serialized)
        self.shape = serialized.shape
        self.contexts: list[Mapping[str, Feature]] = [r.context.feature for r in self.records]

    def rows(self, key: str, dtype: DType) -> list[Sequence[Any] | None]:
        """Returns each record's values for a feature."""
        return [_values(features.get(key), key, dtype) for features in self.contexts]

    def sparse(self, key: str, dtype: DType) -> tuple[Array, Array, Array]:
        """Returns a feature's indices, values and shape."""
        return self._unbatched(*sparse_rows(*_flatten(self.rows(key, dtype), dtype)))

    def ragged(self, key: str, dtype: DType, split_type: DType) -> tuple[Array, Array]:
        """Returns a feature's values and row splits."""
        lengths, values = _flatten(self.rows(key, dtype), dtype)
        return values, splits_of(lengths, split_type) if self.shape else np.empty(0, split_type)

    def dense(self, key: str, shape: Shape, default: Array) -> Array:
        """Returns a feature of a fixed shape, or one padded along a first axis of size -1."""
        rows = self.rows(key, default.dtype)
        if shape[:1] == (-1,):
            return self._padded(key, *_flatten(rows, default.dtype), shape[1:], default)
        reserve(self.shape + shape, default.dtype)
        size = math.prod(shape)
        if None in rows:
            require(default.size or not size, f"feature {key!r} is required, but is missing")
            fallback = default.ravel().tolist()
            rows = [fallback if row is None else row for row in rows]
        lengths, values = _flatten(rows, default.dtype)
        require((lengths == size).all(), f"feature {key!r} must have {size} values")
        return values.reshape(self.shape + shape)

    def _padded(self, key: str, lengths: Array, values: Array, step: Shape, pad: Array) -> Array:
        size, longest = math.prod(step), int(lengths.max(initial=0))
        require(size and not (lengths % size).any(), f"feature {key!r} needs a multiple of {size}")
        result = filled((len(lengths), longest), pad.reshape(()), pad.dtype)
        result[rows_and_columns(lengths)] = values
        return result.reshape(*self.shape, longest // size, *step)

    def _unbatched(self, indices: Array, values: Array, shape: Array) -> tuple[Array, Array, Array]:
        return (indices, values, shape) if self.shape else (indices[:, 1:], values, shape[1:])

    def steps(self, key: str, dtype: DType) -> tuple[Array, Array, Array]:
        """Returns a feature list's steps per record, values per step, and values."""
        lists = [record.feature_lists.feature_list.get(key) for record in self.records]
        steps = [found.feature if found else () for found in lists]
        rows = [_values(feature, key, dtype) for feature in chain.from_iterable(steps)]
        return np.array(list(map(len, steps)), np.int64), *_flatten(rows, dtype)

    def sparse_list(self, key: str, dtype: DType) -> tuple[Array, Array, Array]:
        """Returns a feature list's indices, values and shape."""
        counts, lengths, values = self.steps(key, dtype)
        step, column = rows_and_columns(lengths)
        record, place = rows_and_columns(counts)
        shape = np.array([len(counts), counts.max(initial=0), lengths.max(initial=0)], np.int64)
        return self._unbatched(np.stack([record[step], place[step], column], 1), values, shape)

    def ragged_list(self, key: str, dtype: DType, split_type: DType) -> tuple[Array, Array, Array]:
        """Returns a feature list's values, outer splits and inner splits."""
        counts, lengths, values = self.steps(key, dtype)
        return values, splits_of(counts, split_type), splits_of(lengths, split_type)

    def dense_list(self, key: str, dtype: DType, shape: Shape, optional: bool) -> list[Array]:
        """Returns a feature list padded with zeros, and each record's number of steps."""
        present = all(key in record.feature_lists.feature_list for record in self.records)
        require(optional or present, f"feature list {key!r} is required, but is missing")
        counts, lengths, values = self.steps(key, dtype)
        require((lengths == math.prod(shape)).all(), f"a step of {key!r} does not fit {shape}")
        result = zeros((len(counts), int(counts.max(initial=0)), *shape), dtype)
        result[rows_and_columns(counts)] = values.reshape(len(lengths), *shape)
        return [result.reshape(self.shape + result.shape[1:]), counts.reshape(self.shape)]


def _each(method: Any, keys: Iterable[Any], *options: Iterable[Any]) -> list[Any]:
    return [method(*arguments) for arguments in zip(_names(keys), *options, strict=True)]


def _sparse_outputs(prefix: str, count: str) -> list[str]:
    values = f"{prefix}sparse_values*{prefix}sparse_types"
    return [f"{prefix}sparse_indices*{count}", values, f"{prefix}sparse_shapes*{count}"]


@op(
    "ParseExampleV2",
    outputs=[
        *_sparse_outputs("", "num_sparse"),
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
    batch = _Batch(serialized)
    return [
        *_by_field(_each(batch.sparse, sparse_keys, sparse_types)),
        *_each(batch.dense, dense_keys, dense_shapes, defaults),
        *_by_field(_each(batch.ragged, ragged_keys, ragged_value_types, ragged_split_types)),
    ]


@op("ParseSingleExample", outputs=[*_sparse_outputs("", "num_sparse"), "dense_values*Tdense"])
def _parse_with_key_attributes(
    serialized: Array,
    *defaults: Array,
    sparse_keys: tuple[bytes, ...],
    dense_keys: tuple[bytes, ...],
    sparse_types: Types,
    dense_shapes: Shapes,
) -> list[Array]:
    batch = _Batch(serialized)
    return [
        *_by_field(_each(batch.sparse, sparse_keys, sparse_types)),
        *_each(batch.dense, dense_keys, dense_shapes, defaults),
    ]


@op(
    "ParseExample",
    outputs=[*_sparse_outputs("", "Nsparse"), "dense_values*Tdense"],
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


_CONTEXT_OUTPUTS = [
    *_sparse_outputs("context_", "Ncontext_sparse"),
    "context_dense_values*Tcontext_dense",
]
_LIST_OUTPUTS = [
    *_sparse_outputs("feature_list_", "Nfeature_list_sparse"),
    "feature_list_dense_values*feature_list_dense_types",
]


@op(
    "ParseSequenceExampleV2",
    outputs=[
        *_CONTEXT_OUTPUTS,
        "context_ragged_values*context_ragged_value_types",
        "context_ragged_row_splits*context_ragged_split_types",
        *_LIST_OUTPUTS,
        "feature_list_dense_lengths*Nfeature_list_dense",
        "feature_list_ragged_values*feature_list_ragged_value_types",
        "feature_list_ragged_outer_splits*feature_list_ragged_split_types",
        "feature_list_ragged_inner_splits*feature_list_ragged_split_types",
    ],
)
def _parse_sequences(
    serialized: Array,
    _debug_names: Array,
    sparse_keys: Array,
    dense_keys: Array,
    ragged_keys: Array,
    sparse_lists: Array,
    dense_lists: Array,
    ragged_lists: Array,
    optional: Array,
    *defaults: Array,
    Tcontext_dense: Types = (),
    Ncontext_sparse: int = 0,
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    context_sparse_types: Types = (),
    context_dense_shapes: Shapes = (),
    context_ragged_value_types: Types = (),
    context_ragged_split_types: Types = (),
    feature_list_sparse_types: Types = (),
    feature_list_dense_types: Types = (),
    feature_list_dense_shapes: Shapes = (),
    feature_list_ragged_value_types: Types = (),
    feature_list_ragged_split_types: Types = (),
) -> list[Array]:
    batch = _Batch(serialized)
    ragged_types = (context_ragged_value_types, context_ragged_split_types)
    dense_list_types = (feature_list_dense_types, feature_list_dense_shapes)
    ragged_list_types = (feature_list_ragged_value_types, feature_list_ragged_split_types)
    return [
        *_by_field(_each(batch.sparse, sparse_keys, context_sparse_types)),
        *_each(batch.dense, dense_keys, context_dense_shapes, defaults),
        *_by_field(_each(batch.ragged, ragged_keys, *ragged_types)),
        *_by_field(_each(batch.sparse_list, sparse_lists, feature_list_sparse_types)),
        *_by_field(_each(batch.dense_list, dense_lists, *dense_list_types, optional)),
        *_by_field(_each(batch.ragged_list, ragged_lists, *ragged_list_types)),
    ]


@op(
    "ParseSequenceExample",
    outputs=[*_CONTEXT_OUTPUTS, *_LIST_OUTPUTS, "feature_list_dense_lengths*Nfeature_list_dense"],
    ignore=["Ncontext_dense"],
)
def _parse_sequences_with_key_attributes(
    serialized: Array,
    debug_names: Array,
    *defaults: Array,
    feature_list_dense_missing_assumed_empty: tuple[bytes, ...],
    context_sparse_keys: tuple[bytes, ...],
    context_dense_keys: tuple[bytes, ...],
    feature_list_sparse_keys: tuple[bytes, ...],
    feature_list_dense_keys: tuple[bytes, ...],
    Tcontext_dense: Types = (),
    Ncontext_sparse: int = 0,
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    context_sparse_types: Types = (),
    context_dense_shapes: Shapes = (),
    feature_list_sparse_types: Types = (),
    feature_list_dense_types: Types = (),
    feature_list_dense_shapes: Shapes = (),
) -> list[Array]:
    optional = [key in feature_list_dense_missing_assumed_empty for key in feature_list_dense_keys]
    return _parse_sequences(
        serialized,
        debug_names,
        *map(strings, (context_sparse_keys, context_dense_keys, ())),
        *map(strings, (feature_list_sparse_keys, feature_list_dense_keys, ())),
        np.array(optional),
        *defaults,
        context_sparse_types=context_sparse_types,
        context_dense_shapes=context_dense_shapes,
        feature_list_sparse_types=feature_list_sparse_types,
        feature_list_dense_types=feature_list_dense_types,
        feature_list_dense_shapes=feature_list_dense_shapes,
    )


@op("ParseSingleSequenceExample", outputs=_CONTEXT_OUTPUTS + _LIST_OUTPUTS)
def _parse_one_sequence(
    serialized: Array,
    optional_keys: Array,
    *inputs: Array,
    Tcontext_dense: Types = (),
    Ncontext_sparse: int = 0,
    Ncontext_dense: int = 0,
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    context_sparse_types: Types = (),
    context_dense_shapes: Shapes = (),
    feature_list_sparse_types: Types = (),
    feature_list_dense_types: Types = (),
    feature_list_dense_shapes: Shapes = (),
) -> list[Array]:
    counts = (Ncontext_sparse, Ncontext_dense, Nfeature_list_sparse, Nfeature_list_dense)
    sparse, dense, sparse_lists, dense_lists, defaults = groups(inputs[:-1], *counts, counts[1])
    batch = _Batch(serialized)
    optional = [key.item() in optional_keys.tolist() for key in dense_lists]
    dense_list_types = (feature_list_dense_types, feature_list_dense_shapes)
    return [
        *_by_field(_each(batch.sparse, sparse, context_sparse_types)),
        *_each(batch.dense, dense, context_dense_shapes, defaults),
        *_by_field(_each(batch.sparse_list, sparse_lists, feature_list_sparse_types)),
        *(
            values
            for values, _ in _each(batch.dense_list, dense_lists, *dense_list_types, optional)
        ),
    ]
