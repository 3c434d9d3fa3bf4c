"""What reading gives, whatever the kind of file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef
from fsio.errors import DataLossError
from fsio.runtime.planning.functions import Variant

Kind = Literal["saved-model", "meta-graph", "graph-def", "keras"]
CustomObjects = Mapping[str, Callable[..., Any]]


class NotAGraphError(DataLossError):
    """Nothing in the file suggests a graph."""


class KerasOptions(NamedTuple):
    """What a Keras model needs from the caller before it can become a graph."""

    checkpoint: str | None
    custom_objects: CustomObjects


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
    unsupported: Sequence[str] = ()
    """The layers for want of which a Keras model, read only to be described, has no graph."""
