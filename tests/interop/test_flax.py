from unittest import mock

import ml_dtypes
import numpy as np
from flax import serialization
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fsio
from fsio import checkpoint

_TYPES = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", ml_dtypes.bfloat16, ml_dtypes.int4]
_ARRAYS = st.builds(
    lambda shape, dtype: np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype),
    arrays.array_shapes(min_dims=0, min_side=0, max_side=7),
    st.sampled_from(_TYPES),
)
_LEAVES = st.one_of(
    _ARRAYS,
    _ARRAYS.filter(np.size).map(lambda array: array.flat[0]),
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(),
    st.complex_numbers() | st.text() | st.binary(),
)
_KEYS = st.text("abé.", min_size=1)
_TREES = st.recursive(_LEAVES, lambda t: st.lists(t) | st.dictionaries(_KEYS, t), max_leaves=6)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.dictionaries(_KEYS, _TREES, max_size=4), st.sampled_from([24, 2**30]))
def test_a_tree_loads_as_flax_restores_it(tree, chunk_size):
    with mock.patch.object(serialization, "MAX_CHUNK_SIZE", chunk_size):
        content = serialization.msgpack_serialize(tree)
    fsio.write_bytes(uri := "memory://flax.msgpack", content)
    try:
        assert repr(checkpoint.load(uri)) == repr(serialization.msgpack_restore(content))
    finally:
        fsio.remove(uri)
