"""TensorProto's encodings, with the values that TensorFlow gives them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fsio
from fsio.checkpoint.schema import tensor_proto
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorProto


def decode(dtype, shape, **fields):
    tensor = TensorProto(dtype=dtype, tensor_shape=tensor_proto.encode_shape(shape), **fields)
    return tensor_proto.decode(tensor, lambda size: None)


@pytest.mark.parametrize(
    ("dtype", "fields", "expected"),
    [
        ("DT_FLOAT", {"float_val": [1, 2]}, [1, 2, 2]),
        ("DT_INT8", {"int_val": [-1, 2, 3, 4]}, [-1, 2, 3]),
        ("DT_BOOL", {}, [False] * 3),
        ("DT_STRING", {}, [b""] * 3),
        ("DT_STRING", {"tensor_content": b"\2\0\1abc"}, [b"ab", b"", b"c"]),
        ("DT_HALF", {"half_val": [15360]}, [1, 1, 1]),
        ("DT_BFLOAT16", {"half_val": [0, 16256]}, [0, 1, 1]),
        ("DT_COMPLEX64", {"scomplex_val": [1, 2]}, [1 + 2j] * 3),
    ],
)
def test_listed_values(dtype, fields, expected):
    assert decode(dtype, (3,), **fields).tolist() == expected


@given(
    arrays.arrays(
        st.sampled_from(["f2", ">f4", "i8", "u2", "c16", "?"]),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_round_trip(array):
    np.testing.assert_array_equal(tensor_proto.decode(tensor_proto.encode(array), int), array)


@pytest.mark.parametrize(
    ("dtype", "shape", "content"),
    [
        ("DT_FLOAT", (2,), b"abcd"),
        ("DT_FLOAT", (-1,), b""),
        ("DT_STRING", (1,), b"\5a"),
        ("DT_FLOAT", (0, 2**62, 4), b""),
    ],
)
def test_malformed_tensors_are_refused(dtype, shape, content):
    with pytest.raises(fsio.DataLossError):
        decode(dtype, shape, tensor_content=content)
