"""Turns the arguments of a call to an op into a step and its inputs."""

from collections import namedtuple
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fsio.errors import InvalidArgumentError
from fsio.runtime.core import op_defs, registry
from fsio.runtime.core.op_defs import Argument
from fsio.runtime.core.values import VariableCell
from fsio.runtime.eager.conversion import as_dtype
from fsio.runtime.eager.operators import Operators
from fsio.runtime.kernels.common import INT32, DType
from fsio.runtime.planning.steps import Slot, Step

_Plan = tuple[Step, list[DType | None]]
"""What to run, and the type of each input."""


class OpFunction:
    """One op as a function, given the means to make a tensor and to apply a step to tensors."""

    def __init__(
        self,
        name: str,
        as_tensor: Callable[[Any, DType | None], Any],
        apply: Callable[[Step, Sequence[Any]], Sequence[Any]],
    ) -> None:
        self._as_tensor, self._apply = as_tensor, apply
        self.__name__ = name
        self._definition = op_defs.find(name)
        self._arguments = self._definition.inputs if self._definition else ()
        self._kinds = self._definition.attributes if self._definition else {}
        self._renamed = self._definition.renamed if self._definition else {}
        self._has_lists = any(argument.sized_by for argument in self._arguments)
        outputs = self._definition.outputs if self._definition else ()
        are_single = len(outputs) > 1 and not any(output.sized_by for output in outputs)
        names = [output.name for output in outputs]
        named: Any = namedtuple(name, names, rename=True) if are_single else None
        self._pack = named._make if named else list
        self._plans: dict[tuple[Any, ...], _Plan] = {}

    def __call__(self, *given: Any, **attributes: Any) -> Any:
        op = registry.OPS[self.__name__]
        key = _plan_key(op, given, attributes)
        try:
            if plan := self._plans.get(key):
                step, types = plan
                inputs: Sequence[Any] = list(map(self._as_tensor, given, types))
            else:
                inputs = self._inputs(op, given, attributes)
                kinds = self._kinds
                step = step_of(
                    op, *((k, _attribute(kinds.get(k), v)) for k, v in attributes.items())
                )
                if key and not op.variable_inputs and len(inputs) == len(given):
                    self._plans[key] = step, [x.dtype for x in inputs]
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{op.name}: {error.message}") from None
        outputs = self._apply(step, inputs)
        if op.outputs is None:
            return outputs[0]
        return self._pack(outputs) if op.outputs else None

    def _inputs(
        self, op: registry.Op, given: Sequence[Any], attributes: dict[str, Any]
    ) -> list[Any]:
        """Returns the flattened inputs, and leaves exactly the op's attributes in `attributes`."""
        attributes.pop("name", None)
        for python_name, own_name in self._renamed.items():
            if python_name in attributes:
                attributes[own_name] = attributes.pop(python_name)
        arguments = self._arguments
        if self._definition is None:
            arguments = tuple(Argument("", str(index)) for index in range(len(given)))
        elif len(given) < len(arguments):
            later = (argument.name for argument in arguments[len(given) :])
            given = [*given, *(attributes.pop(name) for name in later if name in attributes)]
        if self._has_lists:
            return self._list_inputs(op, given, attributes)
        self._check_count(given, arguments)
        return self._converted(op, given, arguments, attributes)

    def _list_inputs(
        self, op: registry.Op, given: Sequence[Any], attributes: dict[str, Any]
    ) -> list[Any]:
        arguments = self._arguments
        pairs = list(zip(arguments, given, strict=False))
        if all(isinstance(value, list | tuple) for a, value in pairs if a.sized_by):
            self._check_count(given, arguments)
            groups = [list(value) if a.sized_by else [value] for a, value in pairs]
        else:
            groups = op_defs.regroup(arguments, given, attributes)
        spread = [a for a, group in zip(arguments, groups, strict=True) for _ in group]
        spread = [a._replace(type=str(i)) if a.is_mixed else a for i, a in enumerate(spread)]
        inputs = self._converted(op, [x for group in groups for x in group], spread, attributes)
        types = (x.dtype for x in inputs)
        implied = op_defs.implied(arguments, [[next(types) for _ in group] for group in groups])
        attributes.update({key: value for key, value in implied.items() if op.knows(key)})
        return inputs

    def _check_count(self, given: Sequence[Any], arguments: Sequence[Argument]) -> None:
        if len(given) != len(arguments):
            names = ", ".join(argument.name for argument in arguments)
            raise InvalidArgumentError(f"it takes the inputs ({names}), but got {len(given)}")

    def _converted(
        self,
        op: registry.Op,
        given: Sequence[Any],
        arguments: Sequence[Argument],
        attributes: dict[str, Any],
    ) -> list[Any]:
        """Inputs that must share a type take that of a tensor among them, or else of an array."""
        inputs = list(given)
        for index in op.variable_inputs:
            inputs[index] = _cell(inputs[index])
        types: dict[str, DType] = {}
        loose = []
        for index, (value, argument) in enumerate(zip(inputs, arguments, strict=True)):
            if isinstance(value, Operators):
                value = inputs[index] = value.read_value()
                if types.setdefault(argument.type, value.dtype) != value.dtype:
                    problem = f"{types[argument.type]} and {value.dtype}"
                    raise InvalidArgumentError(f"its inputs mix {problem}; use ops.Cast")
            elif not isinstance(value, VariableCell):
                loose.append(index)
        for index in sorted(loose, key=lambda index: _looseness(inputs[index])):
            value, argument = inputs[index], arguments[index]
            dtype = types.get(argument.type) or self._wanted_type(argument, value, attributes)
            tensor = inputs[index] = self._as_tensor(value, dtype)
            types[argument.type] = tensor.dtype
        return inputs

    def _wanted_type(
        self, argument: Argument, value: Any, attributes: dict[str, Any]
    ) -> DType | None:
        if fixed := argument.fixed_type:
            return fixed.numpy
        if argument.type in attributes:
            return as_dtype(attributes[argument.type])
        is_empty = isinstance(value, list | tuple) and not value
        return INT32 if is_empty and self._kinds.get(argument.type) == "index" else None

    def __repr__(self) -> str:
        return f"<op {self.__name__}({', '.join(a.name for a in self._arguments)})>"


def _plan_key(op: registry.Op, given: Sequence[Any], flags: dict[str, Any]) -> tuple[Any, ...]:
    """Returns all that decides how a plain call is converted, or nothing for any other call.

    The calls that matter for speed take tensors, floats and flags, of which there are few kinds.
    """
    key: list[Any] = [op]
    for value in given:
        if type(value) is float:
            key.append("float")
        elif isinstance(value, Operators):
            key.append(value.dtype)
        else:
            return ()
    for name, value in flags.items():
        if type(value) is not bool:
            return ()
        key += name, value
    return tuple(key)


def _looseness(value: Any) -> int:
    """An array has a type, and a float's is a better guess than an int's."""
    return 0 if hasattr(value, "dtype") else 2 if isinstance(value, int) else 1


def _cell(variable: Any) -> VariableCell:
    cell = getattr(variable, "handle", variable)
    if not isinstance(cell, VariableCell):
        raise InvalidArgumentError(f"it needs a Variable, not a {type(variable).__name__}")
    return cell


def _attribute(kind: str | None, value: Any) -> Any:
    """Returns an attribute in the form that kernels take, which is hashable."""
    if type(value) is bool:
        return value
    if kind in ("type", "index"):
        return as_dtype(value)
    if kind == "shape":
        return None if value is None else tuple(-1 if size is None else size for size in value)
    if isinstance(value, np.ndarray | np.generic | Operators):
        value = np.asarray(value).tolist()
    if isinstance(value, list | tuple):
        return tuple(_attribute(kind and kind[len("list(") : -1], item) for item in value)
    return value.encode() if isinstance(value, str) else value


@lru_cache(maxsize=4096)
def step_of(op: registry.Op, *items: tuple[str, Any]) -> Step:
    """Calls with equal attributes share a step, so that a seeded random op continues its stream."""
    attributes = dict(items)
    kernel = op.bind(attributes)
    return Step(
        op.name,
        "eager",
        inputs=[],
        outputs=[Slot() for _ in range(sum(op.output_counts(attributes).values()))],
        kernel=kernel,
        attributes=attributes | (kernel.keywords if isinstance(kernel, partial) else {}),
        returns_sequence=op.outputs is not None,
        stateful=op.stateful,
        traits=op.traits,
        built_in=op.built_in,
    )
