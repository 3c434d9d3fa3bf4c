"""What reading gives, whatever the kind of file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef
from fsio.runtime.planning.functions import Variant

Kind = Literal["saved-model", "meta-graph", "graph-def"]


@dataclass(frozen=True)
class ModelFile:
    """A parsed graph file. A bare GraphDef comes wrapped in a meta graph of its own."""

    uri: str
    kind: Kind
    meta_graph: MetaGraphDef
    tag_sets: list[list[str]]
    """The tags of each meta graph in the file."""
    size: int
    weights: Mapping[str, Array] = field(default_factory=dict)
    """The values of variables, by the names of their nodes, where the file itself holds them."""
    functions: Mapping[str, Sequence[Variant]] = field(default_factory=dict)
    """For a graph with no objects, its functions by name. `__call__` makes the model callable."""
