"""Finds a SavedModel's tensors in a checkpoint whose keys are not its own.

A key is one of the paths to an object, and TensorFlow 2 picks others when it saves a model than
when it saves weights. So, as it does, this walks both graphs of objects in step.
"""

from fsio.checkpoint import ObjectGraph, read_graph
from fsio.checkpoint.access.reader import Reader
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.names import listed
from fsio.errors import InvalidArgumentError
from fsio.runtime.core import budgets
from fsio.runtime.kernels.files import read_tensors


def values(own: Reader, given: Reader) -> dict[str, Array]:
    """Returns what `given` has for the keys of `own`. The model may be an attribute of its root."""
    ours, theirs = own.table.tensors, given.table.tensors
    keys = {key: key for key in ours if key in theirs}
    if (graph := read_graph(own)) and (other := read_graph(given)):
        roots = {node: label for label, node in other.edges(0)} | {0: ""}
        found = {root: _in_step(graph, other, root) for root in roots}
        fits = {
            root: sum(ours[key].shape == theirs[match].shape for key, match in pairs.items())
            for root, pairs in found.items()
        }
        most = max(fits.values())
        best = [0] if fits[0] == most else [root for root in roots if fits[root] == most]
        if len(best) > 1:
            names = listed([roots[root] for root in best])
            raise InvalidArgumentError(f"{names} fit the model alike; save one alone", given.uri)
        keys = found[best[0]]
    arrays = read_tensors(given, list(keys.values()))
    return {key: arrays[match] for key, match in keys.items()}


def _in_step(graph: ObjectGraph, other: ObjectGraph, root: int) -> dict[str, str]:
    keys: dict[str, str] = {}
    queue, seen = [(0, root)], {0}
    for node, twin in queue:  # The list grows as objects are found.
        budgets.check_time()
        stored, children = dict(other.values(twin)), dict(other.edges(twin))
        keys |= {key: stored[name] for name, key in graph.values(node) if name in stored}
        for label, child in graph.edges(node):
            if label in children and child not in seen:
                seen.add(child)
                queue.append((child, children[label]))
    return keys
