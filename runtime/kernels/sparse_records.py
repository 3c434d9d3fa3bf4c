"""Sparse tensors packed as three serialized tensors, which is how loops hand their rows around.

A variant holds the same bytes as a string, since nothing but these ops looks inside.
"""

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import (
    INT64,
    DType,
    check_indices,
    require,
    reserve_objects,
    splits_of,
    strings,
)
from fsio.runtime.kernels.decoding import parse_tensor, serialize_tensor


@op("SerializeSparse", ignore=["out_type"])
def _pack(indices: Array, values: Array, shape: Array) -> Array:
    return strings(map(serialize_tensor, (indices, values, shape)))


@op("SerializeManySparse", ignore=["out_type"])
def _pack_rows(indices: Array, values: Array, shape: Array) -> Array:
    require(shape.size > 1, "a batch of sparse tensors needs two axes or more")
    rows, count = indices[:, 0], int(shape[0])
    check_indices(rows, count, "row")
    require((rows[1:] >= rows[:-1]).all(), "the indices are out of order")
    reserve_objects(3 * count, count * shape.nbytes)
    packed, splits = np.empty((count, 3), object), splits_of(np.bincount(rows, minlength=count))
    for row in range(count):
        budgets.check_time()
        span = slice(splits[row], splits[row + 1])
        packed[row] = _pack(indices[span, 1:], values[span], shape[1:])
    return packed


@op(
    "DeserializeSparse",
    "DeserializeManySparse",
    outputs=["sparse_indices", "sparse_values", "sparse_shape"],
    ignore=["Tserialized"],
)
def _unpack(packed: Array, *, dtype: DType) -> list[Array]:
    """Stacks the tensors, in a shape that holds the largest."""
    require(packed.size and packed.shape[-1:] == (3,), "each sparse tensor needs three parts")
    tensors, size = [], 0
    for place in np.ndindex(packed.shape[:-1]):
        indices, values, shape = (
            parse_tensor(packed[(*place, part, ...)], out_type=kind)
            for part, kind in enumerate((INT64, dtype, INT64))
        )
        size += (
            indices.nbytes
            + values.nbytes
            + shape.nbytes
            + INT64.itemsize * len(place) * len(indices)
        )
        reserve([size])
        budgets.check_time()
        prefix = np.broadcast_to(np.array(place, np.int64), (len(indices), len(place)))
        tensors.append((np.concatenate([prefix, indices], 1), values, shape))
    all_indices, all_values, shapes = zip(*tensors, strict=True)
    whole = np.array([*packed.shape[:-1], *np.max(shapes, 0)], np.int64)
    return [np.concatenate(all_indices), np.concatenate(all_values), whole]
