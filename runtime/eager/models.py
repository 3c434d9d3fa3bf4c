"""Lets a tape or a trace see inside a model, and gives a model's variables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef
from fsio.checkpoint.schema.protos.variables_pb2 import SavedObjectGraph, VariableDef
from fsio.errors import DataLossError
from fsio.runtime.eager import conversion, dispatch
from fsio.runtime.eager.tensor import Tensor, wrap
from fsio.runtime.eager.variable import Variable
from fsio.runtime.executor import Executor
from fsio.runtime.graph import Endpoint, endpoint
from fsio.runtime.interception import Operand
from fsio.runtime.planner import Request
from fsio.runtime.restoring import Stored
from fsio.runtime.session import Session, handed_out
from fsio.runtime.steps import Step

_OBJECT_GRAPH_FIELD = 7
_VARIABLE_KEY_END = "/.ATTRIBUTES/VARIABLE_VALUE"


class _EagerExecutor(Executor):
    """Runs a graph's ops as if they had been called one by one."""

    def apply(self, step: Step, inputs: list[Any]) -> Sequence[Any]:
        return dispatch.apply(step, [dispatch.as_input(value) for value in inputs])


def stack(value: object) -> object:
    """Keeps a tape's hold on the tensors in a list, which numpy would read as plain numbers."""
    holds_tensors = any(isinstance(leaf, Operand) for leaf in conversion.leaves(value))
    return Tensor(value) if holds_tensors else value


def intercept(
    session: Session, request: Request, inputs: Sequence[Any], executor: Executor | None
) -> list[Any] | None:
    """Returns a call's results as tensors, or None if the call has nothing to do with them."""
    if executor is None and (dispatch.tapes.get() or dispatch.tracer.get()):
        session.variables()  # Finds out which of them are trainable.
        tensors = [x if isinstance(x, Tensor) else wrap(x.copy()) for x in inputs]
        results = session.interpret(request, tensors, _EagerExecutor())
        fetches = [fetch for fetch in request.fetches if isinstance(fetch, Endpoint)]
        return list(map(_as_result, fetches, results))
    if any(isinstance(x, Tensor) for x in inputs):
        arrays = [np.asarray(x, order="C") for x in inputs]
        return list(map(wrap, session.call_with_arrays(request, arrays, executor)))
    return None


def _as_result(fetch: Endpoint, value: Any) -> Tensor:
    if isinstance(value, Tensor) and not value.is_opaque:
        return value
    return wrap(handed_out(fetch, value))


def variables_of(meta_graph: MetaGraphDef, stored: Mapping[str, Stored]) -> dict[str, Variable]:
    """Returns a model's variables by key, as trainable as they were when it was saved."""
    variables = {key: Variable.restored(key, stored[key]) for key in sorted(stored)}
    try:
        frozen = _frozen_objects(meta_graph, variables) + _frozen_nodes(meta_graph, variables)
    except (DecodeError, IndexError, TypeError):
        raise DataLossError("the model's description of its variables is damaged") from None
    for variable in frozen:
        variable.trainable = False
    return variables


def _frozen_nodes(meta_graph: MetaGraphDef, variables: Mapping[str, Variable]) -> list[Variable]:
    """TensorFlow 1 lists all variables in one collection, and the trainable ones in another."""
    collections = meta_graph.collection_def
    if "variables" not in collections:
        return []
    trainable = set()
    if "trainable_variables" in collections:
        listed = collections["trainable_variables"]
        described = map(VariableDef.FromString, listed.bytes_list.value)
        names = [*listed.node_list.value, *(variable.variable_name for variable in described)]
        trainable = {endpoint(name).node for name in names}
    return [v for v in variables.values() if v.cells[0].name not in trainable]


def _frozen_objects(meta_graph: MetaGraphDef, variables: Mapping[str, Variable]) -> list[Variable]:
    """In TensorFlow 2 a key is a path through a graph of objects. Optimizers' slots are off it."""
    unknown: Any = UnknownFieldSet(meta_graph)
    fields = [f.data for f in unknown if f.field_number == _OBJECT_GRAPH_FIELD]
    nodes = SavedObjectGraph.FromString(b"".join(fields)).nodes
    edges = {
        (parent, child.local_name.replace(".", "..").replace("/", ".S")): child.node_id
        for parent, node in enumerate(nodes)
        for child in node.children
    }

    def is_frozen(key: str) -> bool:
        node = 0
        for label in key.removesuffix(_VARIABLE_KEY_END).split("/"):
            if (node, label) not in edges:
                return label == ".OPTIMIZER_SLOT"
            node = edges[node, label]
        return nodes[node].HasField("variable") and not nodes[node].variable.trainable

    return [variable for key, variable in variables.items() if nodes and is_frozen(key)]
