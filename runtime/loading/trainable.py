"""Which of a model's variables were trainable when it was saved."""

from collections.abc import Mapping

from google.protobuf.message import DecodeError

from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef
from fsio.checkpoint.schema.protos.variables_pb2 import VariableDef
from fsio.errors import DataLossError
from fsio.runtime.core.graph import endpoint
from fsio.runtime.core.values import Stored
from fsio.runtime.loading.objects import SLOT, Objects


def mark(meta_graph: MetaGraphDef, objects: Objects) -> None:
    """Tells the others that tapes are not to watch them."""
    variables = objects.stored
    try:
        frozen = _frozen_objects(objects, variables) + _frozen_nodes(meta_graph, variables)
    except DecodeError:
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


def _frozen_objects(objects: Objects, variables: Mapping[str, Stored]) -> list[Stored]:
    """In TensorFlow 2 a variable's object tells. An optimizer's slots are never trainable."""

    def is_frozen(key: str) -> bool:
        if SLOT in key or (index := objects.of_key(key)) is None:
            return SLOT in key
        node = objects.nodes[index]
        return node.HasField("variable") and not node.variable.trainable

    return [variable for key, variable in variables.items() if objects.nodes and is_frozen(key)]
