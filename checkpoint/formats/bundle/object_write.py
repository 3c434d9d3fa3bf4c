"""Writes a bundle with the object graph that `tf.train.Checkpoint.restore` follows."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from fsio.checkpoint.formats.bundle import group_write
from fsio.checkpoint.formats.bundle.names import OBJECT_GRAPH, VARIABLE
from fsio.checkpoint.formats.common import relabeling
from fsio.checkpoint.formats.common.destination import Destination
from fsio.checkpoint.formats.common.format import Contents
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.protos.objects_pb2 import TrackableObjectGraph
from fsio.checkpoint.transfer.sources import ArraySource
from fsio.errors import InvalidArgumentError
from fsio.progress import Progress

_Path = tuple[str, ...]


def write(destination: Destination, contents: Contents, progress: Progress | None) -> None:
    """Saves each tensor as a variable at its path. Tensors that bring a graph keep it."""
    if OBJECT_GRAPH in contents.tensors:
        group_write.write(destination, contents, progress)
        return
    relabeling.check_names(contents.tensors)
    graph = _build_graph(contents.tensors, contents.manifest.structure)
    tensors = {name + VARIABLE: source for name, source in contents.tensors.items()}
    tensors[OBJECT_GRAPH] = ArraySource(dtypes.STRING, np.array(graph, object))
    as_variables = dataclasses.replace(contents, tensors=tensors)
    group_write.write(destination, as_variables, progress, variable_keys=True)


def _build_graph(names: Iterable[str], structure: Structure | None) -> bytes:
    graph = TrackableObjectGraph(nodes=[TrackableObjectGraph.Node()])
    edges: dict[tuple[int, str], int] = {}

    def link(parent: int, label: str, child: int | None = None) -> int:
        if (parent, label) not in edges:
            if child is None:
                child = len(graph.nodes)
                graph.nodes.add()
            edges[parent, label] = child
            graph.nodes[parent].children.add(node_id=child, local_name=label)
        return edges[parent, label]

    def node_at(path: str, node: int = 0) -> int:
        for label in path.split("/"):
            node = link(node, label)
        return node

    for name in names:
        attributes = graph.nodes[node_at(name.removesuffix(VARIABLE))].attributes
        if attributes:
            raise InvalidArgumentError(f"{name!r} and another tensor would be the same variable")
        attributes.add(name="VARIABLE_VALUE", full_name=name, checkpoint_key=name + VARIABLE)
    for path, label, key in _other_labels(structure, ()):
        parent = node_at("/".join(path)) if path else 0
        link(parent, label, node_at(key, parent))
    # With no value, this satisfies `restore`, which wants one, and `read`, which wants none.
    graph.nodes[link(0, "save_counter")].has_checkpoint_values.value = True
    return graph.SerializeToString()


def _other_labels(node: Structure | None, path: _Path) -> Iterator[tuple[_Path, str, str]]:
    """Yields the edges that names do not show: keys with slashes, and named tuples' positions."""
    if not isinstance(node, dict) or "items" not in node:
        return
    keys = map(str, node.get("keys", range(len(node["items"]))))
    for position, (key, item) in enumerate(zip(keys, node["items"], strict=True)):
        if "/" in key:
            yield path, key, key
        if node["kind"] == "tuple" and "keys" in node:
            yield path, str(position), key
        yield from _other_labels(item, (*path, key))
