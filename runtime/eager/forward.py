"""`ForwardAccumulator`: carries a direction along with each value, as the ops run."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fsio.errors import Error, InvalidArgumentError, UnimplementedError
from fsio.runtime.core.operands import watchers
from fsio.runtime.core.values import VariableCell
from fsio.runtime.eager.conversion import is_float, map_leaves
from fsio.runtime.eager.rules import STOPS, Operation, backward
from fsio.runtime.eager.symbols import Symbol
from fsio.runtime.eager.tape import GradientTape, can_carry, inputs_of, result_for, wants_zeros
from fsio.runtime.eager.tensor import Input, Tensor, apply, as_tensor, ops
from fsio.runtime.eager.variable import Variable, tensor_fits
from fsio.runtime.eager.watching import Watcher
from fsio.runtime.kernels.tensor_arrays import TensorArray
from fsio.runtime.planning.overrides import MARK
from fsio.runtime.planning.steps import Step


class ForwardAccumulator(Watcher):
    """Computes Jacobian-vector products inside its `with` block, on this thread.

    Args:
        primals: A float tensor or variable, or lists and dicts of them.
        tangents: The direction in which each changes, in the same structure.
    """

    computes = True

    def __init__(self, primals: Any, tangents: Any) -> None:
        self._tangents: dict[int, Tensor | Error] = {}
        """By `id`, for as long as the value lives. An error waits there until it matters."""
        self._lives: dict[int, weakref.ref[Input]] = {}
        for primal, tangent in _pairs(primals, tangents):
            if id(primal) in self._tangents:
                raise InvalidArgumentError("a primal is given twice; add its tangents together")
            self._keep(primal, tangent)

    def _keep(self, value: Input, tangent: Tensor | Error) -> None:
        key, owner = id(value), weakref.ref(self)

        def forget(_: object) -> None:
            if accumulator := owner():
                del accumulator._tangents[key], accumulator._lives[key]

        self._tangents[key], self._lives[key] = tangent, weakref.ref(value, forget)

    def record(self, step: Step, inputs: Sequence[Input], outputs: Sequence[Input]) -> None:
        """Works out the tangents of an op's outputs, in sight of tapes and outer accumulators."""
        tangents: list[Any] = [self._tangents.get(id(x)) for x in inputs]
        if all(t is None for t in tangents) or step.op in STOPS or not any(map(can_carry, outputs)):
            return
        watching = watchers.get()
        token = watchers.set(watching[: watching.index(self)])
        try:
            failed = next((t for t in tangents if isinstance(t, Error)), None)
            found = (
                [failed] * len(outputs) if failed else self._push(step, inputs, outputs, tangents)
            )
        except (UnimplementedError, InvalidArgumentError) as error:
            found = [type(error)(error.message)] * len(outputs)
        finally:
            watchers.reset(token)
        for output, tangent in zip(outputs, found, strict=True):
            if tangent is not None and can_carry(output):
                self._keep(output, tangent)

    def _push(
        self, step: Step, inputs: Sequence[Any], outputs: Sequence[Any], tangents: list[Any]
    ) -> Sequence[Any]:
        is_pure = not step.stateful and step.op != MARK
        if step.traits.container or (is_pure and any(x.is_opaque for x in (*inputs, *outputs))):
            return apply(step, list(map(self._shadow, inputs, tangents)))
        return _transposed(step, inputs, outputs, tangents)

    def _shadow(self, x: Tensor, tangent: Tensor | None) -> Tensor:
        """A list only holds its elements, so its tangent is the list of theirs."""
        if not isinstance(x, Symbol) and isinstance(x.value, TensorArray):
            shadow: Tensor = ops.TensorArrayGradV3(x, 0.0, source=f"tangents {id(self)}")[0]
            return shadow
        if tangent is not None:
            return tangent
        return ops.ZerosLike(x) if can_carry(x) else x

    def jvp(self, primals: Any, unconnected_gradients: Literal["none", "zero"] = "none") -> Any:
        """Returns how each tensor changes in the accumulator's direction, in the same structure.

        Args:
            primals: A tensor that was computed inside the block, or lists and dicts of them.
            unconnected_gradients: What a tensor gets if it depends on no primal.
        """
        zero = wants_zeros(unconnected_gradients)

        def tangent_of(value: Tensor | Variable) -> Tensor | None:
            for x in inputs_of(value):
                if isinstance(error := self._tangents.get(id(x)), Error):
                    raise type(error)(error.message)
            return result_for(value, self._tangents, zero)

        return map_leaves(tangent_of, primals)


def _transposed(
    step: Step, inputs: Sequence[Input], outputs: Sequence[Any], tangents: list[Any]
) -> Sequence[Any]:
    """A gradient rule is linear in the gradient, so its own gradient is the forward product."""
    operation = Operation(step, inputs, outputs, [id(y) for y in outputs if can_carry(y)])
    operation.needs = [tangent is not None for tangent in tangents]
    operation.reached = [can_carry(y) and not y.is_opaque for y in outputs]
    pairs = zip(outputs, operation.reached, strict=True)
    probes = [ops.OnesLike(y) if is_reached else None for y, is_reached in pairs]
    by_input = {id(x): tangent for x, tangent in zip(inputs, tangents, strict=True)}
    with GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([probe for probe in probes if probe is not None and is_float(probe.dtype)])
        slopes = list(backward(operation, list(probes)))
    for _, slope in slopes:
        if not tape.follows(slope) and not isinstance(slope, Symbol) and np.any(slope.array):
            raise UnimplementedError(
                f"forward mode needs the gradient rule for {step.op} to be written with ops"
            )
    targets, weights = [slope for _, slope in slopes], [by_input[id(x)] for x, _ in slopes]
    found = iter(tape.gradient(targets, [p for p in probes if p is not None], weights))
    return [None if probe is None else next(found) for probe in probes]


def _pairs(primals: Any, tangents: Any) -> Iterator[tuple[Tensor | VariableCell, Tensor]]:
    if isinstance(primals, Mapping):
        if not isinstance(tangents, Mapping) or primals.keys() != tangents.keys():
            raise InvalidArgumentError("the tangents must have the keys of the primals")
        for key, primal in primals.items():
            yield from _pairs(primal, tangents[key])
    elif isinstance(primals, list | tuple):
        if not isinstance(tangents, list | tuple) or len(primals) != len(tangents):
            raise InvalidArgumentError("there must be one tangent for each primal")
        for pair in zip(primals, tangents, strict=True):
            yield from _pairs(*pair)
    elif not isinstance(primals, Tensor | Variable) or not is_float(primals.dtype):
        raise InvalidArgumentError("a primal must be a Tensor or a Variable of floats")
    else:
        tangent = as_tensor(tangents, primals.dtype)
        if tangent.dtype != primals.dtype or not tensor_fits(tangent, primals.shape):
            wanted = f"{primals.dtype}{list(primals.shape)}"
            raise InvalidArgumentError(f"a tangent must be {wanted}, as its primal is")
        yield from primals.split(tangent) if isinstance(primals, Variable) else [(primals, tangent)]
