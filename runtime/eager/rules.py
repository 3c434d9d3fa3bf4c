"""The table of gradient rules, and how one is applied."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from fsio.errors import InvalidArgumentError, UnimplementedError
from fsio.runtime.eager.conversion import is_float
from fsio.runtime.eager.symbols import Symbol
from fsio.runtime.eager.tensor import Input, Tensor, as_tensor, ops
from fsio.runtime.eager.variable import tensor_fits
from fsio.runtime.planning.steps import Step

Rule = TypeVar("Rule", bound=Callable[..., object])

STOPS = {
    *("StopGradient", "ZerosLike", "OnesLike", "OneHot", "Range", "LinSpace"),
    *("Ceil", "Floor", "FloorDiv", "Rint", "Round", "TruncateDiv"),
}
"""The ops with float results through which, as in TensorFlow, no gradient flows."""

RULES: dict[str, Callable[..., Any]] = {}
"""Every rule by its op's name. Importing `gradients` adds the built-in ones."""


class Operation:
    """One recorded op, as its gradient rule sees it."""

    __slots__ = ("attributes", "carriers", "inputs", "needs", "outputs", "reached", "type")

    needs: list[bool]
    """For each input, whether its gradient is wanted. A rule may give None for the others."""
    reached: list[bool]
    """For each output, whether it has a gradient. For a float that has none, a rule gets zeros."""

    def __init__(
        self, step: Step, inputs: Sequence[Any], outputs: Sequence[Any], carriers: list[int]
    ) -> None:
        self.type = step.op
        self.attributes = step.attributes
        self.inputs = inputs
        self.outputs = outputs
        self.carriers = carriers
        """The `id` of each output that could have a gradient."""

    def get_attr(self, name: str) -> Any:
        """Returns an attribute, or its default."""
        return self.attributes[name]


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Returns a decorator that makes a function the gradient rule of these ops."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def register_gradient(op: str, function: Callable[..., Any] | None = None) -> Any:
    """Makes a function the gradient rule of an op, in place of any other. Also a decorator.

    The function takes an `Operation` and the gradient of each of its outputs, and returns that of
    each input, or None where there is none. Written with `ops`, it has gradients of its own.
    """
    STOPS.discard(op)
    return rule(op) if function is None else rule(op)(function)


def backward(operation: Operation, incoming: list[Any]) -> Iterator[tuple[Input, Any]]:
    """Yields each wanted input that has a gradient, with that gradient."""
    function = RULES.get(operation.type)
    if function is None:
        raise missing_rule(operation.type)
    if not all(operation.reached):
        for index, output in enumerate(operation.outputs):
            if incoming[index] is None and is_float(output.dtype):
                incoming[index] = ops.ZerosLike(output)
    result = function(operation, *incoming)
    gradients = result if isinstance(result, (list, tuple)) else (result,)
    for index, item in enumerate(operation.inputs):
        if operation.needs[index]:
            if index >= len(gradients):
                raise missing_rule(f"input {index} of {operation.type}")
            if gradients[index] is not None:
                yield item, _checked(operation, item, gradients[index])


def missing_rule(what: str) -> UnimplementedError:
    """Returns the error for a gradient that we cannot compute."""
    return UnimplementedError(
        f"there is no gradient rule for {what}; add one with fsio.runtime.register_gradient"
    )


def _checked(operation: Operation, item: Input, gradient: Any) -> Any:
    if not isinstance(item, Tensor) or isinstance(gradient, dict):  # A variable's, or a list's.
        return gradient
    dtype = item.dtype
    gradient = as_tensor(gradient, dtype)
    is_ranked = all(x.known.is_ranked for x in (gradient, item) if isinstance(x, Symbol))
    if gradient.dtype != dtype or (is_ranked and not tensor_fits(gradient, item.shape)):
        raise InvalidArgumentError(
            f"the gradient rule for {operation.type} gave {gradient.dtype}{list(gradient.shape)} "
            f"for an input that is {item.dtype}{list(item.shape)}"
        )
    return gradient
