"""`Tensor` and `ops`, which each give the other, and the one path of every eager op."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, TypeAlias

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.names import suggestion
from fsio.errors import InvalidArgumentError, UnimplementedError
from fsio.runtime.core import registry
from fsio.runtime.core.operands import watchers
from fsio.runtime.core.ports import Port, convert
from fsio.runtime.core.values import Value, VariableCell
from fsio.runtime.eager import conversion
from fsio.runtime.eager.binding import OpFunction, step_of
from fsio.runtime.eager.operators import Operators
from fsio.runtime.kernels.common import STRING, DType
from fsio.runtime.planning.executor import Executor
from fsio.runtime.planning.lowering import supported_ops
from fsio.runtime.planning.steps import Step

_ALIASES = {"Identity": "Snapshot"}  # In a graph, Identity is only an edge.
_executor = Executor()


class NoSuchOpError(UnimplementedError, AttributeError):
    """No kernel has that name."""


class Ops:
    """TensorFlow's raw ops: `ops.MatMul(a, b, transpose_b=True)`, `ops.ConcatV2([a, b], axis=0)`.

    Inputs go by position or by TensorFlow's names for them, and attributes by name.
    """

    # An op with several outputs gives a list of them, or a named tuple. One with none gives None.
    DynamicPartition: Callable[..., list[Tensor]]
    Split: Callable[..., list[Tensor]]
    SplitV: Callable[..., list[Tensor]]
    Unpack: Callable[..., list[Tensor]]

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        known = registry.OPS
        if _ALIASES.get(name, name) not in known:
            if name in supported_ops():
                raise NoSuchOpError(f"{name} only structures a graph; use plain Python instead")
            raise NoSuchOpError(f"there is no op {name!r}{suggestion(name, list(known))}")
        function = self.__dict__[name] = OpFunction(_ALIASES.get(name, name), as_tensor, apply)
        return function

    def __getitem__(self, name: str) -> Callable[..., Tensor]:
        function: Callable[..., Tensor] = getattr(self, name)
        return function

    def __dir__(self) -> list[str]:
        return [*registry.OPS, *_ALIASES]


ops = Ops()


class Operand(Operators["Tensor"]):
    """A tensor or a variable."""

    __slots__ = ()
    ops = ops

    def _array(self) -> Array:
        return self.read_value().array

    def fed_to(self, port: Port, name: str) -> Tensor:
        tensor = self.read_value().converted(name, port.dtype)
        declared = port.shape if port.shape and len(port.shape) == tensor.ndim else repeat(-1)
        sizes = zip(tensor.shape, declared, strict=False)
        port.check_shape(name, tuple(wanted if size is None else size for size, wanted in sizes))
        return tensor

    @staticmethod
    def stacked(items: Sequence[Any]) -> Tensor:
        return Tensor(items)

    @staticmethod
    def holding(array: Array) -> Tensor:
        return wrap(array)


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

    def __new__(cls, value: Any, dtype: Any = None, shape: Sequence[int] | None = None) -> Tensor:
        dtype = None if dtype is None else conversion.as_dtype(dtype)
        if any(isinstance(leaf, Operand) for leaf in conversion.leaves(value)):
            tensor = ops.Identity(value).converted("value", dtype)
            return tensor if shape is None else ops.Reshape(tensor, list(shape))
        if shape is None:
            return wrap(conversion.as_array(value, dtype))
        return wrap(conversion.with_shape(value, dtype, tuple(shape)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.array,)

    def converted(self, name: str, dtype: DType | None) -> Tensor:
        """Returns it as `dtype`, if that loses no more than rounding. `name` is for the error."""
        if dtype is None or dtype == self.dtype:
            return self
        if conversion.is_float(self.dtype) and conversion.is_float(dtype):
            return ops.Cast(self, DstT=dtype)
        return wrap(convert(name, self.array, dtype))

    @staticmethod
    def from_dlpack(producer: object) -> Tensor:
        """Returns a tensor that shares another library's memory, which must then not change."""
        return wrap(conversion.unpack(producer))

    def read_value(self) -> Tensor:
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

    def __fsio_like__(self, array: Array) -> Tensor:
        return Tensor(array)

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype}{list(self.shape)}: {self.value}>"


def wrap(value: Value) -> Tensor:
    """Returns a tensor on a value that nobody will change, without copying it."""
    tensor = object.__new__(Tensor)
    tensor.value = value
    return tensor


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """Returns a tensor as it is, and anything else as `dtype`. Lists of tensors are stacked."""
    if isinstance(value, Operand):
        return value.read_value()
    if isinstance(value, (list, tuple)):
        items = conversion.leaves(value)
        if any(item is None for item in items):
            raise InvalidArgumentError(
                "None is not a number; for a size that varies, use ops.Shape"
            )
        example = next((item for item in items if isinstance(item, Operand)), None)
        if example is not None:
            return ops.Pack([as_tensor(item, example.dtype) for item in value])
    return wrap(conversion.as_array(value, dtype))


Input: TypeAlias = Tensor | VariableCell
"""A variable reaches the ops that read or change it as its cell."""


def as_input(value: Any) -> Input:
    """Wraps a bare value."""
    return value if isinstance(value, (Tensor, VariableCell)) else wrap(value)


@np.errstate(all="ignore")  # Overflow and NaN are results, as in TensorFlow.
def run(step: Step, values: list[Any]) -> Sequence[Any]:
    """Returns a kernel's outputs for bare values."""
    return _executor.apply(step, values)


def apply(step: Step, inputs: Sequence[Input]) -> Sequence[Any]:
    """Runs or traces one op, tells those who are watching, and returns its outputs."""
    watching: Sequence[Any] = watchers.get()
    outputs: Sequence[Any] | None = watching[0].stand_in(step, inputs) if watching else None
    if outputs is None:
        values = run(step, [x if type(x) is VariableCell else x.value for x in inputs])
        outputs = list(map(as_input if step.stateful else wrap, values))
    for watcher in watching:
        watcher.record(step, inputs, outputs)
    return outputs


def on_cell(name: str, cell: VariableCell, *inputs: Tensor) -> Sequence[Tensor]:
    """Reads or changes a variable, with inputs that need no conversion."""
    return apply(step_of(registry.OPS[name]), (cell, *inputs))
