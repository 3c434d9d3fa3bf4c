"""Sample trees, and the comparison that guarantee "exact or refused" calls for."""

import numpy as np

from fsio.checkpoint.schema import tf_types

FIXED_WIDTH = [dtype for dtype in tf_types.CODES if dtype.itemsize]
_BITS = {"bool": 1, "int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4}


def random_array(dtype, shape, seed=0):
    """Random bit patterns of an fsio `DType`, NaNs included."""
    size = int(np.prod(shape)) * dtype.itemsize
    limit = 1 << _BITS.get(dtype.name, 8)
    data = np.random.default_rng(seed).integers(0, limit, size, np.uint8)
    return np.ndarray(shape, dtype.numpy, data)


def fingerprint(tree):
    """Equal for trees that are equal in structure, type, dtype, shape and bits."""
    if isinstance(tree, dict):
        return type(tree), [(type(key), key, fingerprint(value)) for key, value in tree.items()]
    if isinstance(tree, list | tuple):
        return type(tree), [fingerprint(value) for value in tree]
    if isinstance(tree, str | bytes):
        return type(tree), tree
    if isinstance(tree, np.ndarray | np.generic | float | complex):
        array = np.asarray(tree)
        content = array.tolist() if array.dtype.kind in "OT" else array.tobytes()
        return type(tree), array.dtype, array.shape, content
    return type(tree), tree


def assert_same(actual, expected):
    same = fingerprint(actual) == fingerprint(expected)
    assert same, f"{actual!r}\nis not\n{expected!r}"
