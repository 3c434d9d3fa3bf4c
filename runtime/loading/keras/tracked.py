"""Finds a model's weights in a checkpoint of TensorFlow's, which has them as a graph of objects."""

from collections.abc import Iterator

from fsio.checkpoint import ObjectGraph
from fsio.errors import InvalidArgumentError
from fsio.runtime.loading.keras.config import MODELS, Layer

_WITH_WEIGHTS = "layer_with_weights-"


def models(graph: ObjectGraph) -> set[int]:
    """Returns the root if it is a model, or else the models that it holds."""
    return {0} if _layers(graph, 0) else {n for _, n in graph.edges(0) if _layers(graph, n)}


def keys(model: Layer, graph: ObjectGraph) -> dict[Layer, list[str]]:
    """Returns each layer's tensors."""
    nodes = models(graph)
    if len(nodes) != 1:
        raise InvalidArgumentError(f"the checkpoint holds {len(nodes)} Keras models, and not one")
    return dict(_matched(model, graph, nodes.pop()))


def _layers(graph: ObjectGraph, node: int) -> list[int]:
    return [child for label, child in graph.edges(node) if label.startswith(_WITH_WEIGHTS)]


def _matched(layer: Layer, graph: ObjectGraph, node: int) -> Iterator[tuple[Layer, list[str]]]:
    def child(path: str) -> int:
        found = node
        for label in path.split("/"):
            children = {name.lstrip("_"): each for name, each in graph.edges(found)}
            if label not in children:
                raise InvalidArgumentError(f"the checkpoint has no {path} for {layer}")
            found = children[label]
        return found

    def key(name: str) -> str:
        return next(stored for _, stored in graph.values(child(name)))

    yield layer, [key(name) if weight.cell else "" for name, weight in layer.weights.items()]
    inner = {role: x for role, x in layer.inner.items() if any(y.weights for y in x.walk())}
    if layer.kind in MODELS:
        nodes = _layers(graph, node)
    else:
        nodes = [child(f"cells/{r}" if layer.kind == "StackedRNNCells" else r) for r in inner]
    if len(nodes) != len(inner):
        counts = f"{len(inner)} layers that need weights, and the checkpoint has {len(nodes)}"
        raise InvalidArgumentError(f"{layer} has {counts}")
    for each, its_node in zip(inner.values(), nodes, strict=True):
        yield from _matched(each, graph, its_node)
