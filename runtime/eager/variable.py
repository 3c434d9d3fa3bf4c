"""`Variable`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self
from weakref import WeakValueDictionary

import numpy as np

from fsio.checkpoint.schema.dtypes import Array, Shape
from fsio.errors import InvalidArgumentError
from fsio.runtime.core.values import Stored, VariableCell
from fsio.runtime.eager.tensor import Operand, Tensor, as_tensor, on_cell, ops
from fsio.runtime.kernels.common import DType

_by_cell: WeakValueDictionary[VariableCell, "Variable"] = WeakValueDictionary()


class Variable(Operand):
    """A tensor that can be assigned. A tape watches it without being asked, if it is trainable."""

    __slots__ = ("__weakref__", "_stored", "cells", "name")

    cells: list[VariableCell]
    """Where its value is kept: in several places, if a restored model has partitioned it."""

    def __init__(
        self,
        initial_value: Any,
        trainable: bool = True,
        *,
        name: str = "Variable",
        dtype: Any = None,
    ) -> None:
        array = Tensor(initial_value, dtype).array
        cell = VariableCell(name, None, array.dtype, array.shape)
        cell.assign(array)
        cell.trainable = trainable
        self._adopt(name, Stored(array.shape, {cell: ()}))

    @classmethod
    def of(cls, name: str, stored: Stored) -> "Variable":
        """Returns the variable that one tensor of a model's checkpoint stands for."""
        variable = _by_cell.get(next(iter(stored.parts)))
        if variable is None:
            variable = cls.__new__(cls)
            variable._adopt(name, stored)
        return variable

    @classmethod
    def owning(cls, cell: VariableCell) -> "Variable":
        """Returns the variable that a cell is, or is a part of."""
        return cls.of(cell.key or cell.name, cell.whole or Stored((), {cell: ()}))

    def _adopt(self, name: str, stored: Stored) -> None:
        self.name = name
        self._stored = stored
        self.cells = list(stored.parts)
        _by_cell.update(dict.fromkeys(stored.parts, self))

    @property
    def handle(self) -> VariableCell:
        """What the ops that read or change a variable take."""
        first, *others = self.cells
        if others:
            raise InvalidArgumentError(f"variable {self.name!r} is partitioned; use its methods")
        return first

    @property
    def trainable(self) -> bool:
        """Whether tapes watch it by themselves. It may be set."""
        return self.cells[0].trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        for cell in self.cells:
            cell.trainable = trainable

    @property
    def dtype(self) -> DType:
        return self.cells[0].read().dtype

    @property
    def shape(self) -> Shape:
        return self._stored.shape if len(self.cells) > 1 else self.cells[0].read().shape

    @property
    def nbytes(self) -> int:
        """The memory that its elements take."""
        return math.prod(self.shape) * self.dtype.itemsize

    def read_value(self) -> Tensor:
        if len(self.cells) == 1:
            return on_cell("ReadVariableOp", self.cells[0])[0]
        return self.join({cell: on_cell("ReadVariableOp", cell)[0] for cell in self.cells})

    def join(self, pieces: Mapping[VariableCell, Tensor]) -> Tensor:
        """Returns a tensor of the variable's shape, from those for some of its cells."""
        if len(self.cells) == 1:
            return next(iter(pieces.values()))
        whole = ops.Fill(self.shape, Tensor(b"" if self.dtype.hasobject else 0, self.dtype))
        for cell, piece in pieces.items():
            whole = ops.TensorStridedSliceUpdate(whole, *_bounds(self._stored.parts[cell]), piece)
        return whole

    def split(self, whole: Tensor) -> list[tuple[VariableCell, Tensor]]:
        """Returns each cell with its piece of a tensor of the variable's shape."""
        if len(self.cells) == 1:
            return [(self.cells[0], whole)]
        return [(cell, whole[subscript]) for cell, subscript in self._stored.parts.items()]

    def assign(self, value: Any) -> Self:
        """Takes a new value of the same shape and type."""
        return self._update("AssignVariableOp", value)

    def assign_add(self, delta: Any) -> Self:
        """Adds to the value, atomically."""
        return self._update("AssignAddVariableOp", delta)

    def assign_sub(self, delta: Any) -> Self:
        """Subtracts from the value, atomically."""
        return self._update("AssignSubVariableOp", delta)

    def _update(self, op: str, value: Any) -> Self:
        dtype, shape = self.dtype, self.shape
        tensor = as_tensor(value, dtype)
        if tensor.dtype != dtype or not tensor_fits(tensor, shape):
            raise InvalidArgumentError(
                f"variable {self.name!r} is {dtype}{list(shape)}, "
                f"and cannot take {tensor.dtype}{list(tensor.shape)}"
            )
        for cell, piece in self.split(tensor):
            on_cell(op, cell, piece)
        return self

    def _refuse_in_place(self, _: object) -> NoReturn:
        """Python would bind the name to a tensor, and leave the variable as it was."""
        raise InvalidArgumentError(
            f"`+=` and the like do not change variable {self.name!r}; "
            "use assign, assign_add or assign_sub"
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse_in_place

    def __dlpack__(self, **options: Any) -> Any:
        return np.array(self).__dlpack__(**options)

    def __fsio_like__(self, array: Array) -> "Variable":
        return Variable(array, self.trainable, name=self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is an independent variable."""
        return Variable, (np.asarray(self), self.trainable), (None, {"name": self.name})

    def __repr__(self) -> str:
        return f"<Variable {self.name!r} {self.dtype}{list(self.shape)}: {self._stored.read()}>"


def tensor_fits(tensor: Tensor, shape: Sequence[int | None]) -> bool:
    """Returns whether a tensor can have this shape, as far as the sizes of both are known."""
    own = tensor.shape
    if own == shape:
        return True
    pairs = zip(own, shape, strict=False)
    return len(own) == len(shape) and all(a == b or None in (a, b) for a, b in pairs)


def _bounds(subscript: Sequence[slice]) -> list[list[int]]:
    return [[s.start for s in subscript], [s.stop for s in subscript], [1] * len(subscript)]
