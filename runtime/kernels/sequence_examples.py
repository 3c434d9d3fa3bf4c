"""Parsing tf.SequenceExample records: a context, as in an Example, and lists of features."""

import math
from itertools import chain
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import (
    DType,
    groups,
    require,
    rows_and_columns,
    splits_of,
    strings,
    with_attributes_of,
    zeros,
)
from fsio.runtime.kernels.examples import (
    Batch,
    Shapes,
    Types,
    by_field,
    each_feature,
    flatten,
    listed_values,
    sparse_outputs,
)


class _Sequences(Batch):
    """Parsed records that also have feature lists."""

    def steps(self, key: str, dtype: DType) -> tuple[Array, Array, Array]:
        """Returns a feature list's steps per record, values per step, and values."""
        lists = [record.feature_lists.feature_list.get(key) for record in self.records]
        steps = [found.feature if found else () for found in lists]
        rows = [listed_values(feature, key, dtype) for feature in chain.from_iterable(steps)]
        return np.array(list(map(len, steps)), np.int64), *flatten(rows, dtype)

    def sparse_list(self, key: str, dtype: DType) -> tuple[Array, Array, Array]:
        """Returns a feature list's indices, values and shape."""
        counts, lengths, values = self.steps(key, dtype)
        step, column = rows_and_columns(lengths)
        record, place = rows_and_columns(counts)
        shape = np.array([len(counts), counts.max(initial=0), lengths.max(initial=0)], np.int64)
        return self.unbatched(np.stack([record[step], place[step], column], 1), values, shape)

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


_CONTEXT_OUTPUTS = [
    *sparse_outputs("context_", "Ncontext_sparse"),
    "context_dense_values*Tcontext_dense",
]
_LIST_OUTPUTS = [
    *sparse_outputs("feature_list_", "Nfeature_list_sparse"),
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
    batch = _Sequences(serialized)
    ragged_types = (context_ragged_value_types, context_ragged_split_types)
    dense_list_types = (feature_list_dense_types, feature_list_dense_shapes)
    ragged_list_types = (feature_list_ragged_value_types, feature_list_ragged_split_types)
    return [
        *by_field(each_feature(batch.sparse, sparse_keys, context_sparse_types)),
        *each_feature(batch.dense, dense_keys, context_dense_shapes, defaults),
        *by_field(each_feature(batch.ragged, ragged_keys, *ragged_types)),
        *by_field(each_feature(batch.sparse_list, sparse_lists, feature_list_sparse_types)),
        *by_field(each_feature(batch.dense_list, dense_lists, *dense_list_types, optional)),
        *by_field(each_feature(batch.ragged_list, ragged_lists, *ragged_list_types)),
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


@op(
    "ParseSingleSequenceExample",
    outputs=_CONTEXT_OUTPUTS + _LIST_OUTPUTS,
    ignore=["Ncontext_dense"],
)
@with_attributes_of(_parse_sequences)
def _parse_one_sequence(
    serialized: Array, optional_keys: Array, *inputs: Array, **attributes: Any
) -> list[Array]:
    sized_by = "context_sparse_types", "Tcontext_dense", "feature_list_sparse_types"
    counts = [len(attributes[name]) for name in (*sized_by, "feature_list_dense_types")]
    *keys, defaults = groups(inputs[:-1], *counts, counts[1])
    sparse, dense, sparse_lists, lists = (strings(key.item() for key in own) for own in keys)
    optional, none = np.array([key in optional_keys.tolist() for key in lists]), strings(())
    keys_by_kind = sparse, dense, none, sparse_lists, lists, none
    outputs = _parse_sequences(serialized, none, *keys_by_kind, optional, *defaults, **attributes)
    return outputs[: len(outputs) - len(lists)]  # It gives no lengths.
