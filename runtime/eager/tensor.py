"""`Tensor`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import InvalidArgumentError
from fsio.runtime.eager import conversion
from fsio.runtime.eager.operators import Operand
from fsio.runtime.feeds import convert
from fsio.runtime.kernels.common import STRING, DType
from fsio.runtime.values import Value


class Tensor(Operand):
    """An array that never changes, and that a `GradientTape` can follow.

    Args:
        value: An array of any library, or Python's numbers, strings and lists. It is copied.
            A tape follows a tensor or a variable through this.
        dtype: The type to convert to. Rounding a float is the only loss allowed.
        shape: The shape to arrange it in. With this, `value` may also be raw bytes.
    """

    __slots__ = ("__weakref__", "value")

    value: Value
    """What kernels get: an array, or something opaque such as a list. Do not change it."""

    def __new__(cls, value: Any, dtype: Any = None, shape: Sequence[int] | None = None) -> "Tensor":
        dtype = None if dtype is None else conversion.as_dtype(dtype)
        if any(isinstance(leaf, Operand) for leaf in conversion.leaves(value)):
            tensor = cls.ops.Identity(value).converted("value", dtype)
            return tensor if shape is None else cls.ops.Reshape(tensor, list(shape))
        if shape is None:
            return wrap(conversion.as_array(value, dtype))
        return wrap(conversion.with_shape(value, dtype, tuple(shape)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.array,)

    def converted(self, name: str, dtype: DType | None) -> "Tensor":
        """Returns it as `dtype`, if that loses no more than rounding. `name` is for the error."""
        if dtype is None or dtype == self.dtype:
            return self
        if conversion.is_float(self.dtype) and conversion.is_float(dtype):
            return self.ops.Cast(self, DstT=dtype)
        return wrap(convert(name, self.array, dtype))

    @staticmethod
    def from_dlpack(producer: object) -> "Tensor":
        """Returns a tensor that shares another library's memory, which must then not change."""
        return wrap(conversion.unpack(producer))

    def read_value(self) -> "Tensor":
        return self

    @property
    def array(self) -> Array:
        """The value, which must not be a handle or a list."""
        if not isinstance(self.value, np.ndarray):
            raise InvalidArgumentError("this tensor is a handle or a variant, and has no elements")
        return self.value

    @property
    def dtype(self) -> DType:
        return self.value.dtype if isinstance(self.value, np.ndarray) else STRING

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.value.shape if isinstance(self.value, np.ndarray) else ()

    @property
    def nbytes(self) -> int:
        """The memory that its elements take."""
        return self.value.nbytes

    @property
    def is_opaque(self) -> bool:
        """Whether it is a handle or a variant, such as a list."""
        return not isinstance(self.value, np.ndarray)

    def __dlpack__(self, **options: Any) -> Any:
        return np.require(self.array, requirements=["C", "W"]).__dlpack__(**options)

    def __fsio_like__(self, array: Array) -> "Tensor":
        return Tensor(array)

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)}: {self.value}>"


def wrap(value: Value) -> Tensor:
    """Returns a tensor on a value that nobody will change, without copying it."""
    tensor = object.__new__(Tensor)
    tensor.value = value
    return tensor
