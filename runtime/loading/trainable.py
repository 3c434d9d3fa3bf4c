"""Which of a model's variables were trainable when it was saved."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef
from fsio.checkpoint.schema.protos.variables_pb2 import SavedObjectGraph, VariableDef
from fsio.errors import DataLossError
from fsio.runtime.core.graph import endpoint
from fsio.runtime.core.values import Stored

_OBJECT_GRAPH_FIELD = 7
_VARIABLE_KEY_END = "/.ATTRIBUTES/VARIABLE_VALUE"


def mark(meta_graph: MetaGraphDef, variables: Mapping[str, Stored]) -> None:
    """Tells the others that tapes are not to watch them."""
    try:
        frozen = _frozen_objects(meta_graph, variables) + _frozen_nodes(meta_graph, variables)
    except (DecodeError, IndexError, TypeError):
        raise DataLossError("the model's description of its variables is damaged") from None
    for variable in frozen:
        for cell in variable.parts:
            cell.trainable = False


def _frozen_nodes(meta_graph: MetaGraphDef, variables: Mapping[str, Stored]) -> list[Stored]:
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
    return [v for v in variables.values() if next(iter(v.parts)).name not in trainable]


def _frozen_objects(meta_graph: MetaGraphDef, variables: Mapping[str, Stored]) -> list[Stored]:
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
