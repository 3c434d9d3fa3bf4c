"""The table of kernels: plain functions that each compute one TensorFlow op.

Inputs are positional, with list inputs flattened. Each is an ndarray (0-d for a scalar, an object
array of `bytes` for strings), or an `Opaque` for a resource or a variant. A kernel never changes
an input, and may return it or a view of it.

Attributes are keyword-only, with TensorFlow's names and defaults. A type arrives as an `np.dtype`,
a list as a tuple, a shape as a tuple with -1 for an unknown size (None for an unknown rank), and a
string as `str`, or as `bytes` where the annotation says so. A `Literal` annotation lists the values
that the kernel implements; any other value, or an undeclared attribute, is refused before running.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, TypeVar, get_args, get_origin

from fsio.errors import InvalidArgumentError, UnimplementedError
from fsio.runtime.core.traits import Traits, budgeted
from fsio.runtime.core.values import VariableCell

Kernel = TypeVar("Kernel", bound=Callable[..., object])

# These repeat what the input arrays already say, so a kernel declares one only if it needs it.
_DESCRIBE_INPUTS = frozenset({"N", "T", "Taxis", "Tidx", "Tindices", "Tpaddings", "Tshape"})
_NODE_STATE = "node_state"
_KERNELS = "fsio.runtime.kernels"


@dataclass(frozen=True, eq=False)
class Op:
    """A kernel and what planning must know of it. `op` explains the fields."""

    name: str
    kernel: Callable[..., Any]
    outputs: tuple[str, ...] | None
    ignore: frozenset[str]
    stateful: bool
    resource: bool
    traits: Traits

    @cached_property
    def attributes(self) -> dict[str, inspect.Parameter]:
        """The attributes that the kernel declares."""
        return {p.name: p for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def variable_inputs(self) -> frozenset[int]:
        """The positions at which the kernel takes a variable itself, and not its value."""
        return frozenset(i for i, p in enumerate(self._parameters) if p.annotation is VariableCell)

    @property
    def returns_variable(self) -> bool:
        """Whether the output is a reference variable, and not its value."""
        return self._signature.return_annotation is VariableCell

    @property
    def built_in(self) -> bool:
        """Whether the kernel is one of ours."""
        return str(getattr(self.kernel, "__module__", "")).startswith(_KERNELS)

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.kernel, eval_str=True)

    @property
    def _parameters(self) -> Iterable[inspect.Parameter]:
        return self._signature.parameters.values()

    def output_counts(self, attributes: Mapping[str, Any]) -> dict[str, int]:
        """Returns how many tensors each output argument holds, in order."""
        counts = {}
        for output in ("output",) if self.outputs is None else self.outputs:
            name, _, sized_by = output.partition("*")
            size = self._value(sized_by, attributes) if sized_by else 1
            counts[name] = size if isinstance(size, int) else len(size)
        return counts

    def _value(self, name: str, attributes: Mapping[str, Any]) -> Any:
        if name in attributes:
            return attributes[name]
        if name in self.attributes and self.attributes[name].default is not inspect.Parameter.empty:
            return self.attributes[name].default
        raise InvalidArgumentError(f"{self.name} lacks its attribute {name!r}")

    def knows(self, attribute: str) -> bool:
        """Returns whether the kernel implements an attribute, or may leave it out."""
        return (
            attribute in self.attributes
            or attribute in self.ignore
            or attribute in _DESCRIBE_INPUTS
            or attribute.startswith("_")
        )

    def keywords(self, attributes: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the value of every declared attribute, given a node's own, or refuses them."""
        for name in attributes:
            if not self.knows(name):
                raise UnimplementedError(f"{self.name} with attribute {name!r}")
        return {
            name: self._accepted(parameter, self._value(name, attributes))
            for name, parameter in self.attributes.items()
            if name != _NODE_STATE
        }

    def _accepted(self, parameter: inspect.Parameter, value: Any) -> Any:
        annotation = parameter.annotation
        if annotation is not bytes and bytes not in get_args(annotation):
            value = _as_text(value)
        if get_origin(annotation) is Literal and value not in get_args(annotation):
            raise UnimplementedError(f"{self.name} with {parameter.name}={value!r}")
        return value

    def bind(
        self, attributes: Mapping[str, Any], node_state: dict[str, Any] | None = None
    ) -> Callable[..., Any]:
        """Returns the kernel as a function of its inputs alone."""
        keywords = self.keywords(attributes)
        if _NODE_STATE in self.attributes:
            keywords[_NODE_STATE] = {} if node_state is None else node_state
        if self.built_in and (self.traits.scratch or self.traits.cost) and not self.resource:
            return partial(budgeted, self.kernel, self.traits, **keywords)
        return partial(self.kernel, **keywords) if keywords else self.kernel


def _as_text(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_text, value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value


OPS: dict[str, Op] = {}
"""Every op by name. Importing `fsio.runtime.kernels` adds the built-in ones."""


def op(
    *names: str,
    outputs: Sequence[str] | None = None,
    ignore: Iterable[str] = (),
    stateful: bool = False,
    resource: bool = False,
    **traits: Any,
) -> Callable[[Kernel], Kernel]:
    """Returns a decorator that makes a function the kernel of the ops called `names`.

    Without `outputs` the kernel returns one value. With it, a sequence: `outputs` are TensorFlow's
    names for the output arguments, and `"name*attribute"` is a list, sized by that number or list.
    `ignore` names attributes that cannot change the result, such as `use_locking`.
    A `stateful` op is never folded or merged; if it declares the keyword `node_state`, it gets a
    dict that belongs to the node and lasts as long as the model.
    A `resource` kernel makes a `Resource`, once per model and `shared_name`.
    `traits` are the fields of `Traits`.
    """

    def register(kernel: Kernel) -> Kernel:
        declared = None if outputs is None else tuple(outputs)
        sizes = {output.partition("*")[2] for output in declared or () if "*" in output}
        naming = {"container", "shared_name", "use_node_name_sharing"} if resource else set()
        ignored = frozenset({*ignore, *sizes, *naming})
        for name in names:
            OPS[name] = Op(
                name, kernel, declared, ignored, stateful or resource, resource, Traits.of(**traits)
            )
        return kernel

    return register
