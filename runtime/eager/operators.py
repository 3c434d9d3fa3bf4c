"""What tensors and variables have in common: Python's operators, indexing and array protocols."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import InvalidArgumentError
from fsio.runtime.core.operands import Operand
from fsio.runtime.core.subscripts import strided
from fsio.runtime.kernels.common import DType

Result = TypeVar("Result", covariant=True)
_CPU = (1, 0)


class _Ops(Protocol[Result]):
    def __getattr__(self, name: str) -> Callable[..., Result]: ...
    def __getitem__(self, name: str) -> Callable[..., Result]: ...


def _binary(op: str) -> Callable[[Operators[Result], Any], Result]:
    return lambda x, y: x.ops[op](x, y)


def _reflected(op: str) -> Callable[[Operators[Result], Any], Result]:
    return lambda y, x: y.ops[op](x, y)


def _logical(on_bools: str, on_integers: str) -> Callable[[Operators[Result], Any], Result]:
    return lambda x, y: x.ops[on_bools if x.dtype == bool else on_integers](x, y)


class Operators(Operand, Generic[Result]):
    """Subclasses supply `ops`, `read_value`, `dtype` and `shape`."""

    __slots__ = ()
    __array_priority__ = 100  # So that `array + tensor` is a tensor.

    ops: _Ops[Result]

    def read_value(self) -> Result:
        """Returns the present value, in a way that a tape follows."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis. While a function is traced, None stands for an unknown one."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def _array(self) -> Array:
        raise NotImplementedError

    def numpy(self) -> Any:
        """Returns a copy of the value: an array, or a numpy scalar."""
        return np.array(self)[()]

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        """Unless a copy is asked for, the array is a read-only view."""
        view = self._array().view()
        view.flags.writeable = False
        return np.array(view, dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU

    def __len__(self) -> int:
        if not self.shape or self.shape[0] is None:
            raise TypeError(f"a tensor of shape {self.shape} has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Result]:
        return iter(cast(list[Result], self.ops.Unpack(self, num=len(self))))

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(np.asarray(self).item())

    def __index__(self) -> int:
        return np.asarray(self).__index__()

    def __float__(self) -> float:
        return float(np.asarray(self).item())

    def __format__(self, specification: str) -> str:
        return format(self.numpy(), specification) if specification else str(self)

    __add__, __radd__ = _binary("Add"), _reflected("Add")
    __sub__, __rsub__ = _binary("Sub"), _reflected("Sub")
    __mul__, __rmul__ = _binary("Mul"), _reflected("Mul")
    __floordiv__, __rfloordiv__ = _binary("FloorDiv"), _reflected("FloorDiv")
    __mod__, __rmod__ = _binary("FloorMod"), _reflected("FloorMod")
    __pow__, __rpow__ = _binary("Pow"), _reflected("Pow")
    __and__ = __rand__ = _logical("LogicalAnd", "BitwiseAnd")
    __or__ = __ror__ = _logical("LogicalOr", "BitwiseOr")
    __xor__ = __rxor__ = _logical("NotEqual", "BitwiseXor")
    __lt__, __le__ = _binary("Less"), _binary("LessEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterEqual")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return False if other is None else self.ops.Equal(self, other)

    def __ne__(self, other: object) -> Any:
        return True if other is None else self.ops.NotEqual(self, other)

    def __pos__(self) -> Result:
        return self.read_value()

    def __neg__(self) -> Result:
        return self.ops.Neg(self)

    def __abs__(self) -> Result:
        return self.ops.Abs(self)

    def __invert__(self) -> Result:
        return self.ops.LogicalNot(self) if self.dtype == bool else self.ops.Invert(self)

    def __truediv__(self, other: Any) -> Result:
        return self._divide(self, other)

    def __rtruediv__(self, other: Any) -> Result:
        return self._divide(other, self)

    def _divide(self, *operands: Any) -> Result:
        """As in Python, a quotient of integers is a float."""
        if self.dtype.kind in "iu":
            wide = np.promote_types(self.dtype, np.float32)
            operands = tuple(
                self.ops.Cast(x, DstT=wide) if isinstance(x, Operand) else x for x in operands
            )
        return self.ops.RealDiv(*operands)

    def __matmul__(self, other: Any) -> Result:
        return self._product(other)(self, other)

    def __rmatmul__(self, other: Any) -> Result:
        return self._product(other)(other, self)

    def _product(self, other: Any) -> Callable[..., Result]:
        return self.ops.MatMul if self.ndim == np.ndim(other) == 2 else self.ops.BatchMatMulV2

    def __getitem__(self, subscript: Any) -> Result:
        """Takes what TensorFlow does: numbers, slices, `...` and None, or one mask or list."""
        if not isinstance(subscript, tuple) and np.ndim(subscript):
            if np.dtype(getattr(subscript, "dtype", None) or np.asarray(subscript).dtype) == bool:
                return self.ops.GatherNd(self, self.ops.Where(subscript))
            return self.ops.GatherV2(self, subscript, 0)
        items = subscript if isinstance(subscript, tuple) else (subscript,)
        for item in items:
            if np.ndim(item) or isinstance(item, bool | float):
                raise InvalidArgumentError(f"cannot index with {item!r} here; use ops.GatherV2")
        bounds, masks = strided(items)
        return self.ops.StridedSlice(self, *bounds, **masks)
