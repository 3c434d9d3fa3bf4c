"""Hash buckets, fingerprints and feature crosses, bit for bit as TensorFlow computes them."""

import struct
from collections.abc import Callable, Sequence
from functools import cache, reduce

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core import budgets
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import like
from fsio.runtime.kernels.common import (
    DType,
    check_indices,
    groups,
    lengths_of,
    library,
    map_elements,
    require,
    reserve_objects,
    rows_and_columns,
    sparse_rows,
    splits_of,
    strings,
    total_length,
)
from fsio.runtime.kernels.strings import as_string

Hash = Callable[[bytes], int]
Column = tuple[Array, Array]
"""A feature to cross: how many values each example has, and all of the values."""

_UINT64 = np.dtype("<u8")
_MASK = (1 << 64) - 1
_MURMUR_MULTIPLIER = 0xC6A4A7935BD1E995
_MURMUR_WORK_PER_BYTE = 10_000
_MURMUR_SEED = 0xDECAFCAFFE
_SPARSE = ["output_indices", "output_values", "output_shape"]


@cache
def _farmhash() -> Hash:
    farmhash = library("farmhash", "text")
    # cityhash and pyfarmhash both install a module of this name; whichever came last is there.
    function: Hash = getattr(farmhash, "Fingerprint64", None) or farmhash.fingerprint64
    return function


def _siphash(key: Sequence[int]) -> Hash:
    siphash24 = library("siphash24", "text").siphash24
    require(len(key) == 2, "a hash key must have two parts")
    secret = struct.pack("<2q", *key)
    return lambda data: int.from_bytes(siphash24(data, key=secret).digest(), "little")


def murmur(data: bytes) -> int:
    """MurmurHash64A, which TensorFlow's first hashing op uses."""
    state = _MURMUR_SEED ^ len(data) * _MURMUR_MULTIPLIER & _MASK
    whole = len(data) - len(data) % 8
    for (word,) in struct.iter_unpack("<Q", data[:whole]):
        word = word * _MURMUR_MULTIPLIER & _MASK
        state = (state ^ (word ^ word >> 47) * _MURMUR_MULTIPLIER) * _MURMUR_MULTIPLIER & _MASK
    if whole < len(data):
        state = (state ^ int.from_bytes(data[whole:], "little")) * _MURMUR_MULTIPLIER & _MASK
    state = (state ^ state >> 47) * _MURMUR_MULTIPLIER & _MASK
    return state ^ state >> 47


def _buckets(x: Array, function: Hash, count: int) -> Array:
    require(count > 0, "the number of buckets must be positive")
    return (map_elements(function, x, _UINT64) % np.uint64(count)).astype(np.int64)


@op("StringToHashBucketFast", sizes=like(0), on_strings=True)
def _fast_buckets(x: Array, *, num_buckets: int) -> Array:
    return _buckets(x, _farmhash(), num_buckets)


@op("StringToHashBucketStrong", sizes=like(0), on_strings=True)
def _strong_buckets(x: Array, *, num_buckets: int, key: tuple[int, ...]) -> Array:
    return _buckets(x, _siphash(key), num_buckets)


@op("StringToHashBucket", sizes=like(0), on_strings=True)
def _murmur_buckets(x: Array, *, num_buckets: int) -> Array:
    budgets.reserve_work(total_length(x) * _MURMUR_WORK_PER_BYTE)
    return _buckets(x, murmur, num_buckets)


@op("Fingerprint")
def _fingerprint(data: Array, method: Array) -> Array:
    """Gives 8 bytes per row. A row of several strings is hashed as the list of their hashes."""
    require(method.item() == b"farmhash64", "the only fingerprint method is farmhash64")
    reserve_objects(len(data))
    hashes = map_elements(_farmhash(), data, _UINT64) if data.dtype.hasobject else data
    if not data.dtype.hasobject or data.size != len(data):
        hashes = map_elements(_farmhash(), strings(row.tobytes() for row in hashes), _UINT64)
    return hashes.reshape(len(data), 1).view(np.uint8)


def _mix_in(state: Array, value: Array) -> Array:
    """TensorFlow's FingerprintCat64."""
    multiplier = np.uint64(_MURMUR_MULTIPLIER)

    def fold(x: Array) -> Array:
        return x ^ x >> np.uint64(47)

    state = (state ^ multiplier ^ fold(value * multiplier) * multiplier) * multiplier
    return fold(fold(state) * multiplier)


def _sparse_column(indices: Array, values: Array, shape: Array) -> Column:
    check_indices(indices[:, 0], int(shape[0]), "row")
    require(values.shape == indices.shape[:1], "there must be one value for each index")
    reserve_objects(int(shape[0]))
    return np.bincount(indices[:, 0], minlength=int(shape[0])), values


def _dense_column(x: Array) -> Column:
    require(x.ndim == 2, "a dense feature must be a matrix")
    reserve_objects(len(x))
    return np.full(len(x), x.shape[1]), x.ravel()


def _columns(inputs: Sequence[Array], sparse: int) -> list[Column]:
    *parts, dense = groups(inputs, sparse, sparse, sparse, len(inputs) - 3 * sparse)
    return [*map(_sparse_column, *parts), *map(_dense_column, dense)]


def _combinations(columns: Sequence[Column]) -> tuple[Array, list[Array]]:
    """Returns how many crosses each example has, and each column's value in every cross."""
    counts = np.stack([lengths for lengths, _ in columns])
    reserve_objects(int(counts.prod(0, np.float64).sum()) * len(columns))
    rows, remaining = rows_and_columns(counts.prod(0))
    picked = []
    for lengths, values in reversed(columns):  # The last column varies fastest.
        remaining, place = np.divmod(remaining, lengths[rows])
        picked.append(values[splits_of(lengths)[rows] + place])
    return counts.prod(0), picked[::-1]


def _cross_as_text(columns: Sequence[Column], separator: bytes) -> tuple[Array, Array]:
    counts, parts = _combinations([(lengths, as_string(values)) for lengths, values in columns])
    size = sum(total_length(part) + part.size * len(separator) for part in parts)
    reserve_objects(parts[0].size, size)
    return counts, strings(map(separator.join, zip(*parts, strict=True)))


def _cross_as_hash(
    columns: Sequence[Column], function: Hash, buckets: int, key: int | None
) -> tuple[Array, Array]:
    def hashes(x: Array) -> Array:
        return map_elements(function, x, _UINT64) if x.dtype.hasobject else x.astype(np.uint64)

    counts, parts = _combinations([(lengths, hashes(values)) for lengths, values in columns])
    first = [] if key is None else [np.full(1, key & _MASK, np.uint64)]
    modulus = np.uint64(buckets if buckets > 0 else np.iinfo(np.int64).max)
    return counts, (reduce(_mix_in, first + parts) % modulus).astype(np.int64)


@op("SparseCross", outputs=_SPARSE, ignore=["dense_types", "out_type", "internal_type"])
def _cross(
    *inputs: Array,
    sparse_types: tuple[DType, ...],
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
) -> tuple[Array, Array, Array]:
    columns = _columns(inputs, len(sparse_types))
    if hashed_output:
        return sparse_rows(*_cross_as_hash(columns, _farmhash(), num_buckets, hash_key))
    return sparse_rows(*_cross_as_text(columns, b"_X_"))


@op("SparseCrossV2", outputs=_SPARSE, ignore=["dense_types"])
def _cross_with_separator(*inputs: Array, sparse_types: tuple[DType, ...]) -> tuple[Array, ...]:
    return sparse_rows(*_cross_as_text(_columns(inputs[:-1], len(sparse_types)), inputs[-1].item()))


@op("SparseCrossHashed", outputs=_SPARSE, ignore=["dense_types"])
def _cross_with_salt(*inputs: Array, sparse_types: tuple[DType, ...]) -> tuple[Array, ...]:
    *features, buckets, strong, salt = inputs
    columns = _columns(features, len(sparse_types))
    for i, (lengths, values) in enumerate(columns[: len(sparse_types)]):
        if not values.dtype.hasobject:  # TensorFlow hashes the low half of a sparse integer.
            columns[i] = lengths, strings(value.tobytes() for value in values.astype("<u4"))
    function = _siphash(salt.tolist()) if strong else _farmhash()
    return sparse_rows(*_cross_as_hash(columns, function, buckets.item(), None))


@op(
    "RaggedCross",
    outputs=["output_values", "output_row_splits"],
    ignore=[
        "Nsparse",
        "dense_types",
        "out_values_type",
        "ragged_splits_types",
        "ragged_values_types",
        "sparse_values_types",
    ],
)
def _ragged_cross(
    *inputs: Array,
    input_order: str,
    hashed_output: bool,
    num_buckets: int,
    hash_key: int,
    out_row_splits_type: DType,
) -> tuple[Array, Array]:
    """`input_order` has a letter for each feature: ragged, sparse or dense."""
    require(set(input_order) <= set("RSD"), "the input order must be made of R, S and D")
    ragged, sparse = input_order.count("R"), input_order.count("S")
    values, splits, rest = groups(inputs, ragged, ragged, 3 * sparse + input_order.count("D"))
    others = _columns(rest, sparse)
    by_kind = {
        "R": ((lengths_of(s, v.size), v) for v, s in zip(values, splits, strict=True)),
        "S": iter(others[:sparse]),
        "D": iter(others[sparse:]),
    }
    columns = [next(by_kind[kind]) for kind in input_order]
    if hashed_output:
        counts, crosses = _cross_as_hash(columns, _farmhash(), num_buckets, hash_key)
    else:
        counts, crosses = _cross_as_text(columns, b"_X_")
    return crosses, splits_of(counts, out_row_splits_type)
