"""Tensors of any library, by what they offer: `__array__` with a way back, or DLPack."""

import ctypes
from typing import Any

import numpy as np

from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.trees.frameworks.foreign import Foreign
from fsio.errors import InvalidArgumentError

_CPU = 1
_UNSIGNED = 1
_NOT_IN_NUMPY = {
    4: "bfloat16",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_TYPE_CODE_AT = {b"dltensor": 20, b"dltensor_versioned": 52}  # In dlpack.h's structs, on 64 bits.


def adapt_by_protocol(leaf: Any) -> Foreign | None:
    """`__array__` alone is not enough: a labelled table has that too, and would lose its labels."""
    if isinstance(leaf, np.ndarray | np.generic | type):
        return None
    has_way_back = hasattr(leaf, "assign") or hasattr(leaf, "__fsio_like__")
    if has_way_back and all(hasattr(leaf, name) for name in ("__array__", "dtype", "shape")):
        return _ArrayLike(leaf)
    return _Packed(leaf) if hasattr(leaf, "__dlpack__") else None


class _ArrayLike(Foreign):
    """`assign(array)` fills it, and `__fsio_like__(array)` makes another."""

    def __init__(self, leaf: Any) -> None:
        self._leaf = leaf
        self.dtype = np.dtype(getattr(leaf.dtype, "as_numpy_dtype", leaf.dtype))
        self.shape = tuple(leaf.shape)

    def identity(self) -> object:
        return id(self._leaf)

    def read(self) -> list[Array]:
        return [np.asarray(self._leaf)]

    def like(self, arrays: list[Array]) -> object:
        return getattr(self._leaf, "__fsio_like__", np.asarray)(arrays[0])

    def fill(self, arrays: list[Array]) -> object:
        if not hasattr(self._leaf, "assign"):
            return self.like(arrays)
        self._leaf.assign(arrays[0])
        return self._leaf


class _Packed(Foreign):
    """Anything with DLPack. Nothing tells how to make another, so `like` gives numpy's array."""

    def __init__(self, leaf: Any) -> None:
        self._leaf = leaf
        export = _Export(leaf)
        try:
            self._on_host = not hasattr(leaf, "__dlpack_device__") or (
                leaf.__dlpack_device__()[0] == _CPU
            )
            array = np.from_dlpack(export, **{} if self._on_host else {"device": "cpu"})  # type: ignore[arg-type]
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"DLPack cannot bring it to numpy: {error}") from None
        self._array = (
            array.view(dtypes.BY_NAME[export.disguised].numpy) if export.disguised else array
        )
        self.dtype, self.shape = self._array.dtype, self._array.shape

    def identity(self) -> object:
        return id(self._leaf)

    def read(self) -> list[Array]:
        return [self._array]

    def memory(self) -> Array:
        if not (self._on_host and self._array.flags.writeable):
            raise InvalidArgumentError("DLPack gives no way to fill it; use like=")
        return self._array

    def like(self, arrays: list[Array]) -> Array:
        return arrays[0]

    def fill(self, arrays: list[Array]) -> object:
        return self._leaf  # It has been filled as `memory`.


class _Export:
    """Passes on a DLPack export, with a type that numpy would refuse disguised as unsigned."""

    def __init__(self, leaf: Any) -> None:
        self._leaf = leaf
        self.disguised: str | None = None

    def __dlpack__(self, **options: object) -> object:
        capsule = self._leaf.__dlpack__(**options)
        name = _python_api("PyCapsule_GetName", ctypes.c_char_p)(capsule)
        address = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)
        if name in _TYPE_CODE_AT and ctypes.sizeof(ctypes.c_void_p) == 8:
            code = ctypes.c_uint8.from_address(address(capsule, name) + _TYPE_CODE_AT[name])
            self.disguised = _NOT_IN_NUMPY.get(code.value)
            if self.disguised:
                code.value = _UNSIGNED
        return capsule


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))
