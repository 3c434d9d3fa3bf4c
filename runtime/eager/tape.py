"""`GradientTape`: records ops as they run, and then walks back through them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from fsio.errors import FailedPreconditionError, InvalidArgumentError
from fsio.runtime.core.values import VariableCell
from fsio.runtime.eager.conversion import is_float, leaves, map_leaves
from fsio.runtime.eager.rules import STOPS, Operation, backward
from fsio.runtime.eager.tensor import Input, Operand, Tensor, as_tensor, ops
from fsio.runtime.eager.variable import Variable, tensor_fits
from fsio.runtime.eager.watching import Watcher
from fsio.runtime.planning.steps import Step

_log = logging.getLogger("fsio.runtime")

# Tensors are told apart by `id`. Whatever holds an id here also holds, or outlives, its tensor.
Gradients = dict[int, Any]


class GradientTape(Watcher):
    """Records what is computed, inside its `with` block and on this thread, from what it watches.

    Args:
        persistent: Whether `gradient` may be called more than once.
        watch_accessed_variables: Whether to watch each trainable variable that is read.
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._persistent = persistent
        self._watches_variables = watch_accessed_variables
        self.reset()

    def reset(self) -> None:
        """Forgets all that has been watched and recorded."""
        self._is_spent = False
        self._operations: list[Operation] = []
        self._followed: dict[int, Input] = {}
        self._cells: dict[VariableCell, None] = {}

    def watch(self, sources: Any) -> None:
        """Follows a tensor or a variable, or lists and dicts of them, from now on."""
        for source in leaves(sources):
            inputs = inputs_of(source)
            if not is_float(source.dtype):
                _log.warning("A tape follows only floats, so it ignores this %s", source.dtype)
                continue
            for item in inputs:
                self._follow(item)

    def watched_variables(self) -> tuple[Variable, ...]:
        """Returns the variables that are being watched, in order of first use."""
        return tuple({id(found): found for found in map(Variable.owning, self._cells)}.values())

    def follows(self, tensor: Tensor) -> bool:
        """Returns whether a tensor is watched, or was computed from one that is."""
        return id(tensor) in self._followed

    def _follow(self, item: Input) -> None:
        self._followed[id(item)] = item
        if isinstance(item, VariableCell):
            self._cells[item] = None

    def record(self, step: Step, inputs: Sequence[Input], outputs: Sequence[Input]) -> None:
        """Keeps an op if a gradient could flow through it."""
        followed = self._followed
        if self._is_spent or not outputs or step.op in STOPS:
            return
        if step.stateful and self._watches_variables:
            for x in inputs:
                if isinstance(x, VariableCell) and x.trainable and _holds_floats(x):
                    self._follow(x)
        if not followed.keys().isdisjoint(map(id, inputs)):
            carriers = {id(y): y for y in outputs if can_carry(y)}
            if carriers:
                followed.update(carriers)
                self._operations.append(Operation(step, inputs, outputs, list(carriers)))

    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        unconnected_gradients: Literal["none", "zero"] = "none",
    ) -> Any:
        """Returns the gradient of the sum of `target` for each source, in the same structure.

        Args:
            target: A tensor, or lists and dicts of them.
            sources: A tensor or a variable, or lists and dicts of them.
            output_gradients: Weights for the target's elements, in its structure. By default, ones.
            unconnected_gradients: What a source gets if the target does not depend on it.
        """
        if self._is_spent:
            raise FailedPreconditionError(
                "this tape has given its gradients; for more, use GradientTape(persistent=True)"
            )
        zero = wants_zeros(unconnected_gradients)
        wanted = {id(x) for source in leaves(sources) for x in inputs_of(source)}
        seeds = list(_seeds(target, output_gradients))
        wanted &= self._followed.keys()
        operations = list(self._operations)
        if not self._persistent:
            self._is_spent, self._operations, self._followed = True, [], {}
        gradients = _unwind(operations, seeds, wanted)
        return map_leaves(lambda x: result_for(x, gradients, zero), sources)


def wants_zeros(unconnected_gradients: str) -> bool:
    """Reads the argument that tapes and accumulators share."""
    if unconnected_gradients not in ("none", "zero"):
        raise InvalidArgumentError('unconnected_gradients must be "none" or "zero"')
    return unconnected_gradients == "zero"


def inputs_of(source: object) -> Sequence[Input]:
    """Returns what ops are given for a tensor or a variable."""
    if not isinstance(source, Tensor | Variable):
        kind = type(source).__name__
        raise InvalidArgumentError(f"a tape follows a Tensor or a Variable, not a {kind}")
    return source.cells if isinstance(source, Variable) else [source]


def _holds_floats(cell: VariableCell) -> bool:
    return cell.value is not None and is_float(cell.value.dtype)


def can_carry(output: Input) -> bool:
    """Lists count, and so do complex numbers: a path through those must not pass for no path."""
    if isinstance(output, VariableCell):
        return False
    return output.dtype.kind in "fcV" or output.is_opaque


def _seeds(target: Any, weights: Any) -> Iterator[tuple[Input, Tensor]]:
    """Yields each target with the gradient to start from."""
    if isinstance(target, Mapping) and isinstance(weights, Mapping):
        for key, item in target.items():
            yield from _seeds(item, weights.get(key))
    elif isinstance(target, Mapping | list | tuple):
        items = list(target.values() if isinstance(target, Mapping) else target)
        weights = [None] * len(items) if weights is None else weights
        if len(weights) != len(items):
            raise InvalidArgumentError("output_gradients must have the structure of the target")
        for item, weight in zip(items, weights, strict=True):
            yield from _seeds(item, weight)
    elif not isinstance(target, Tensor | Variable) or target.dtype.kind == "c":
        raise InvalidArgumentError(
            "the target of a gradient must be a real Tensor; a tape does not follow numpy"
        )
    elif is_float(target.dtype):
        seed = _seed(target, weights)
        yield from target.split(seed) if isinstance(target, Variable) else [(target, seed)]


def _seed(target: Operand, weights: Any) -> Tensor:
    if weights is None:
        return ops.OnesLike(target)
    seed = as_tensor(weights, target.dtype)
    if seed.dtype != target.dtype or not tensor_fits(seed, target.shape):
        wanted = f"{target.dtype}{list(target.shape)}"
        raise InvalidArgumentError(f"output_gradients must be {wanted}, as the target is")
    return seed


def _unwind(
    operations: list[Operation], seeds: list[tuple[Input, Tensor]], sources: set[int]
) -> Gradients:
    """Empties `operations`, so that each value is freed once its last gradient is known."""
    affected = set(sources)
    for operation in operations:
        operation.needs = [id(x) in affected for x in operation.inputs]
        if any(operation.needs):
            affected.update(operation.carriers)
    gradients: Gradients = {}
    for target, seed in seeds:
        if id(target) in affected:
            _accumulate(gradients, target, seed)
    while operations:
        operation = operations.pop()
        keys = list(map(id, operation.outputs))
        incoming = [gradients.get(k) if k in sources else gradients.pop(k, None) for k in keys]
        operation.reached = [gradient is not None for gradient in incoming]
        if any(operation.reached) and any(operation.needs):
            for item, gradient in backward(operation, incoming):
                _accumulate(gradients, item, gradient)
    return gradients


def _accumulate(gradients: Gradients, item: Input, gradient: Any) -> None:
    earlier = gradients.get(id(item))
    gradients[id(item)] = gradient if earlier is None else earlier + gradient


def result_for(source: Tensor | Variable, gradients: Gradients, zero: bool) -> Tensor | None:
    """Returns the gradient of a tensor or of a whole variable."""
    if isinstance(source, Variable):
        pieces = {cell: gradients[id(cell)] for cell in source.cells if id(cell) in gradients}
        gradient = source.join(pieces) if pieces else None
    else:
        gradient = gradients.get(id(source))
    return ops.ZerosLike(source) if gradient is None and zero else gradient
