"""`function`: a Python function as a graph."""

import contextvars
import inspect
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any, overload

from fsio.checkpoint.schema.policy import DEFAULT
from fsio.errors import InvalidArgumentError
from fsio.runtime.core.graph import Graph
from fsio.runtime.core.operands import watchers
from fsio.runtime.core.sandbox import Sandbox
from fsio.runtime.core.state import State
from fsio.runtime.eager.conversion import leaves, map_leaves
from fsio.runtime.eager.graphs import TraceWriter
from fsio.runtime.eager.probing import Trace
from fsio.runtime.eager.symbols import TensorSpec
from fsio.runtime.eager.tensor import Tensor, as_input, as_tensor
from fsio.runtime.eager.variable import Variable
from fsio.runtime.planning.session import Session
from fsio.runtime.planning.signatures import Signature


class Function:
    """A traced function. It shares its variables with the caller; all else is fixed."""

    trace: Trace
    outputs: dict[str, Tensor]
    """The results, by the names that they have in a signature."""
    variables: list[Variable]

    def __init__(self, f: Callable[..., Any], specs: dict[str, TensorSpec]) -> None:
        update_wrapper(self, f, updated=())
        self.trace = Trace(specs)
        self._results = contextvars.copy_context().run(self._traced, f)
        self.outputs = _named(self._results)
        name = getattr(f, "__name__", "function")
        writer = TraceWriter()
        writer.add_signature(name, self.trace, self.outputs)
        owners = map(Variable.owning, writer.variables.values())
        self.variables = list({id(variable): variable for variable in owners}.values())
        self._signature = Signature(name, writer.meta_graph.signature_def[name], _session(writer))

    def _traced(self, f: Callable[..., Any]) -> Any:
        watchers.set((self.trace,))
        results = map_leaves(lambda y: y if y is None else as_tensor(y), f(**self.trace.parameters))
        self.trace.close()
        return results

    def __call__(self, *positional: Any, **inputs: Any) -> Any:
        """Runs the graph, and returns tensors in the structure that the function returned."""
        names = list(self.trace.parameters)
        if len(positional) > len(names) or not inputs.keys().isdisjoint(names[: len(positional)]):
            raise InvalidArgumentError(f"the function takes each of {names} once")
        outputs = self._signature(dict(zip(names, positional, strict=False)) | inputs)
        ordered = (as_input(outputs[name]) for name in self.outputs)
        return map_leaves(lambda y: y if y is None else next(ordered), self._results)


def _named(results: Any) -> dict[str, Tensor]:
    """A dict of tensors keeps its keys. Anything else is numbered, as TensorFlow does it."""
    tensors = [leaf for leaf in leaves(results) if leaf is not None]
    if not tensors or any(tensor.is_opaque for tensor in tensors):
        raise InvalidArgumentError("a traced function must return tensors, and at least one")
    if isinstance(results, Mapping) and all(isinstance(y, Tensor) for y in results.values()):
        return {str(key): tensor for key, tensor in results.items()}
    return {f"output_{number}": tensor for number, tensor in enumerate(tensors)}


def _session(writer: TraceWriter) -> Session:
    state = State()
    for name, cell in writer.variables.items():
        state.resources["VarHandleOp", b"", name.encode()] = cell
    size = writer.meta_graph.ByteSize() + sum(cell.nbytes for cell in writer.variables.values())
    graph = Graph(writer.meta_graph.graph_def, DEFAULT)
    return Session(graph, DEFAULT, Sandbox(), size=size, state=state)


@overload
def function(f: Callable[..., Any], /, **specs: TensorSpec) -> Function: ...
@overload
def function(**specs: TensorSpec) -> Callable[[Callable[..., Any]], Function]: ...


def function(f: Callable[..., Any] | None = None, /, **specs: TensorSpec) -> Any:
    """Calls `f` once, with a stand-in for each parameter in `specs`. Also works as a decorator."""
    if f is None:
        return partial(function, **specs)
    for name, spec in specs.items():
        if not isinstance(spec, TensorSpec):
            raise InvalidArgumentError(f"{name} must be a TensorSpec, not a {type(spec).__name__}")
    try:
        signature = inspect.signature(f)
        signature.bind(**specs)
    except TypeError as error:
        raise InvalidArgumentError(f"give a TensorSpec for each parameter: {error}") from None
    in_order = [name for name in signature.parameters if name in specs]
    return Function(f, {name: specs[name] for name in [*in_order, *specs]})
