"""Block types, which store so many elements in so many bytes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fsio.checkpoint.schema.dtypes import FLOAT4, Array, DType


class BlockType(NamedTuple):
    """How a tensor is stored that loads as `dtype`."""

    name: str
    dtype: DType
    length: int
    """The elements in a block."""
    size: int
    """Its bytes."""
    decode: Callable[[Array], Array]
    """Turns bytes, a block to each row, into elements, a block to each row."""


def unpack_float4(pairs: Array) -> Array:
    """Doubles the last axis of an array of bytes. The low half of each comes first."""
    wide = pairs.astype("<u2", order="C")
    values: Array = ((wide | wide << 4) & 0x0F0F).astype("<u2", copy=False).view(FLOAT4.numpy)
    return values


def pack_float4(values: Array) -> Array:
    """Undoes `unpack_float4`."""
    codes = values.view(np.uint8)
    if codes.max(initial=0) > 0xF:  # ml_dtypes takes any of the spare bits for the sign.
        codes = np.where(codes > 0xF, codes & 0x7 | 0x8, codes)
    pairs: Array = codes[..., ::2] | codes[..., 1::2] << 4
    return pairs


PACKED_FLOAT4 = BlockType("float4_e2m1fn_x2", FLOAT4, 2, 1, unpack_float4)
