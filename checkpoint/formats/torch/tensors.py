"""What a pickle says of each tensor."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fsio.checkpoint.schema.dtypes import BY_NAME, Array, DType, Shape
from fsio.checkpoint.schema.strides import Strides
from fsio.checkpoint.schema.validation import NUMPY_MAX_RANK
from fsio.checkpoint.trees.opaque import Opaque
from fsio.checkpoint.trees.quantized import Codes
from fsio.errors import DataLossError

STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "QUInt4x2": "quint4x2",
    "QUInt2x4": "quint2x4",
    "Untyped": "uint8",
    "_Untyped": "uint8",
}
CARRIERS = {
    "qint8": "int8",
    "quint8": "uint8",
    "qint32": "int32",
    "complex32": "uint32",
    "bits16": "uint16",
    **dict.fromkeys(["quint4x2", "quint2x4", "float4_e2m1fn_x2"], "uint8"),
    **dict.fromkeys(["bits8", "bits1x8", "bits2x4", "bits4x2"], "uint8"),
}
"""The type of the same size as which each of these, which numpy lacks, is read."""

_STORAGE_CLASSES = {
    f"{module}.{kind}Storage": name
    for module in ("torch", "torch.cuda", "torch.storage")
    for kind, name in STORAGE_TYPES.items()
}
TYPES = {name: dtype for name, dtype in BY_NAME.items() if dtype.itemsize}
TYPES |= {name: BY_NAME[carrier] for name, carrier in CARRIERS.items()}


@dataclass(slots=True, eq=False)
class Storage:
    """Elements that the file keeps outside its pickle, under a key."""

    key: object
    type: str
    """As torch names it."""
    nbytes: int


@dataclass(slots=True, eq=False)
class Tensor:
    """Elements of a storage. The numbers are whole, and small enough to compute with."""

    storage: Storage
    dtype: DType
    offset: int
    shape: Shape
    steps: Shape
    is_whole: bool
    """Whether it is all of the storage, in order."""


@dataclass(slots=True, eq=False)
class Derived:
    """A tensor whose values are computed from those of others."""

    dtype: DType
    shape: Shape
    parts: Sequence["Tensor | Derived"]
    compute: Callable[..., Array] | None
    """Takes an array for each part. It is None for a type that fsio does not know."""
    stored_as: tuple[str, int, int] | None = None
    """The name of its stored type, and how many elements that has in how many bytes."""
    is_sparse: bool = False
    codes: Callable[..., Codes] | None = None
    """If it is quantized, takes what `compute` does."""


class Storages(dict[object, Storage]):
    """Those that a file's pickles have named, by key."""

    def named(self, kind: Opaque, key: object, count: int) -> Storage:
        """Returns the storage of `count` elements of the class `kind`."""
        if type(key) not in (str, int) or type(count) is not int or not 0 <= count < 2**62:
            raise ValueError
        name = _STORAGE_CLASSES[kind.name]
        storage = Storage(key, name, count * TYPES[name].itemsize)
        known = self.setdefault(key, storage)
        if known is storage:
            return storage
        if known.nbytes != storage.nbytes or (count and known.type != name):
            raise DataLossError(f"the storage {key!r:.40} is given two types or sizes")
        return known if count else storage


def itemsize(storage: Storage) -> int:
    """Returns the bytes in one of its elements."""
    return TYPES[storage.type].itemsize


def checked_shape(sizes: Any) -> Shape:
    """Returns a tuple of sizes or of steps, or raises `ValueError`."""
    if len(sizes) > NUMPY_MAX_RANK or not all(type(n) is int and 0 <= n < 2**63 for n in sizes):
        raise ValueError
    return tuple(sizes)


@functools.lru_cache(1024)
def viewer(offset: int, shape: Shape, steps: Shape, name: str = "") -> Callable[[Storage], Tensor]:
    """Does `view` for any storage. The numbers are checked once."""
    shape, steps, [offset] = checked_shape(shape), checked_shape(steps), checked_shape([offset])
    dense = Strides.row_major(shape).steps
    steps = tuple(s if n > 1 else d for n, s, d in zip(shape, steps, dense, strict=True))
    count = math.prod(shape) if steps == dense and not offset else -1

    def of(storage: Storage) -> Tensor:
        dtype = TYPES[name or storage.type]
        is_whole = count * dtype.itemsize == storage.nbytes
        return Tensor(storage, dtype, offset, shape, steps, is_whole)

    return of


def view(
    storage: Storage | Tensor, offset: int, shape: Shape, steps: Shape, name: str = ""
) -> Tensor:
    """Returns a tensor of the type `name`, by default its storage's, as that type's carrier."""
    if isinstance(storage, Tensor):  # Before torch 0.4, a storage could be a part of another.
        return view(storage.storage, storage.offset + offset, shape, steps, name)
    if type(sum(shape, sum(steps, offset))) is not int:
        raise ValueError  # Only now are they safe to hash.
    return viewer(offset, tuple(shape), tuple(steps), name)(storage)


def whole(storage: Storage) -> Tensor:
    """Returns a storage as a tensor with one axis."""
    return view(storage, 0, (storage.nbytes // itemsize(storage),), (1,))
