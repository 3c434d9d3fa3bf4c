"""The stand-ins for tensors in a traced function, and what is known of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from fsio.errors import FailedPreconditionError, InvalidArgumentError
from fsio.runtime.core.operands import watchers
from fsio.runtime.core.sizes import Each, IfRankHolds, Known, Sizes, UnknownError, Varying, derived
from fsio.runtime.core.values import VariableCell
from fsio.runtime.eager.conversion import as_dtype
from fsio.runtime.eager.tensor import Input, Tensor, ops, run
from fsio.runtime.kernels.common import STRING, DType
from fsio.runtime.planning.steps import Step

PartialShape = tuple[int | None, ...]

_SHORT = 128
"""The most elements that are followed one by one, as those of a shape are."""


@dataclass(init=False)
class TensorSpec:
    """The shape and type of a traced function's input. None stands for any size."""

    shape: PartialShape
    dtype: DType

    def __init__(self, shape: Sequence[int | None], dtype: Any = "float32") -> None:
        try:
            self.shape = tuple(None if size in (None, -1) else int(size or 0) for size in shape)
        except (TypeError, ValueError):
            raise InvalidArgumentError("a TensorSpec needs a size or None for each axis") from None
        if any(size is not None and size < 0 for size in self.shape):
            raise InvalidArgumentError(f"a TensorSpec cannot have the shape {self.shape}")
        self.dtype = as_dtype(dtype)


class Symbol(Tensor):
    """Stands for a tensor while a function is traced."""

    __slots__ = ("_dtype", "known")

    _dtype: DType | None
    known: Known

    def __new__(cls, dtype: DType | None, known: Known) -> Self:
        """A handle or a variant has no type."""
        symbol = object.__new__(cls)
        symbol._dtype, symbol.known = dtype, known
        return symbol

    @property
    def dtype(self) -> DType:
        return STRING if self._dtype is None else self._dtype

    @property
    def shape(self) -> PartialShape:
        """If the rank could vary, what asks for it relies on this one, so the graph checks it."""
        known = self.known
        if not known.is_ranked and not self.is_opaque and watchers.get():
            rank = len(known.sizes)
            message = f"the function was traced for a tensor of rank {rank}, but it has another"
            ops.Assert(ops.Rank(self) == rank, [message])
            known.is_ranked = True
        return tuple(size if isinstance(size, int) else None for size in known.sizes)

    @property
    def is_opaque(self) -> bool:
        return self._dtype is None

    @property
    def nbytes(self) -> int:
        return 0

    def __getattr__(self, name: str) -> NoReturn:
        if name != "value":
            raise AttributeError(name)
        raise FailedPreconditionError(
            "a tensor of a traced function has no value, so it cannot steer an `if` or a loop, "
            "become an array or outlive the trace; use ops, such as ops.SelectV2 for a choice"
        )

    def __repr__(self) -> str:
        sizes = [size if isinstance(size, int) else None for size in self.known.sizes]
        return f"<Tensor {self.dtype}{sizes}, traced>"


def of_shape(sizes: Sizes, is_ranked: bool = True) -> Known:
    """Returns what is known of a tensor of which only some sizes are."""
    known = Known(tuple(Varying() if size is None else size for size in sizes), is_ranked)
    fixed = [size for size in sizes if isinstance(size, int)]
    if known.is_fixed and math.prod(fixed) <= _SHORT:
        known.elements = np.full(fixed, None)
    return known


def _constant(value: Any) -> Known:
    if not isinstance(value, np.ndarray):
        return Known(())
    return Known(value.shape, elements=value, is_constant=True)


def _known(x: Input) -> Known:
    if isinstance(x, VariableCell):  # A graph may assign any shape that it has declared.
        declared = (-1,) * np.ndim(x.value) if x.shape is None else x.shape  # type: ignore[arg-type]
        return of_shape([None if size < 0 else size for size in declared], x.shape is not None)
    return x.known if isinstance(x, Symbol) else _constant(x.value)


def outputs_of(step: Step, inputs: Sequence[Input], samples: Sequence[Any]) -> list[Symbol]:
    """Returns an op's outputs. Its traits say what is fixed, and `samples` what it is fixed at."""
    traits, given = step.traits, list(map(_known, inputs))
    if not step.stateful and all(x.is_constant or (traits.measures and x.is_fixed) for x in given):
        results = list(map(_constant, samples))
    else:
        proposed = [*_proposed(step, inputs, given, samples), *[None] * len(samples)]
        results = list(map(_settled, proposed, samples))
        if samples and all(y.elements is not None for y in results):
            _follow_elements(step, given, results, samples)
    return [Symbol(getattr(y, "dtype", None), k) for y, k in zip(samples, results, strict=True)]


def _proposed(
    step: Step, inputs: Sequence[Input], given: list[Known], samples: Sequence[Any]
) -> Sequence[Sizes]:
    if step.traits.sizes:
        try:
            sizes = step.traits.sizes(*given, **step.attributes)
        except UnknownError:
            return []
        return sizes if isinstance(sizes, Each) else [sizes] * len(samples)
    if step.traits.sized_by_data:
        return []
    for x, known in zip(inputs, given, strict=True):
        is_array = isinstance(x, Tensor) and not x.is_opaque
        may_size = is_array and (not known.sizes or np.dtype(x.dtype).kind in "iu")
        if not known.is_fixed or (may_size and not known.is_constant):
            return []
    return [getattr(sample, "shape", ()) for sample in samples]


def _settled(sizes: Sizes | None, sample: Any) -> Known:
    actual = getattr(sample, "shape", ())
    if sizes is None or len(sizes) != len(actual):
        return of_shape([None] * len(actual), is_ranked=False)
    pairs = zip(sizes, actual, strict=True)
    settled = [real if isinstance(size, int) else size for size, real in pairs]
    return of_shape(settled, not isinstance(sizes, IfRankHolds))


def _follow_elements(
    step: Step, given: list[Known], results: list[Known], samples: Sequence[Any]
) -> None:
    """Keeps what is known of a shape's elements while it is cut up, joined and computed with."""
    if step.op == "Shape":
        results[0].elements = np.array(given[0].sizes, object)
        return
    parts = [x.elements for x in given if x.elements is not None and x.elements.size <= _SHORT]
    if len(parts) < len(given) or getattr(samples[0], "dtype", STRING).kind not in "iu":
        return
    moved = range(len(given))[step.traits.moves]
    if step.traits.elementwise:
        columns = zip(*(part.flat for part in np.broadcast_arrays(*parts)), strict=True)
        is_known = np.reshape(
            [derived(*column) is not None for column in columns], samples[0].shape
        )
        results[0].elements = np.where(is_known, samples[0].astype(object), np.array(None))
    elif moved and all(x.is_constant for index, x in enumerate(given) if index not in moved):
        arrays = [part.astype(object) if i in moved else part for i, part in enumerate(parts)]
        items = np.concatenate([arrays[index].ravel() for index in moved])
        start = 0
        for index in moved:  # The kernel moves the items' numbers.
            arrays[index] = np.arange(start, start + parts[index].size).reshape(parts[index].shape)
            start += parts[index].size
        for result, numbers in zip(results, run(step, arrays), strict=True):
            result.elements = items[numbers.ravel()].reshape(numbers.shape)
    for result, sample in zip(results, samples, strict=True):
        if result.elements is not None and derived(*result.elements.flat) is not None:
            result.elements, result.is_constant = sample, True
