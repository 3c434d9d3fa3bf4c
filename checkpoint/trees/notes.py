"""What a stored container says of its children, beyond what a plain `load` needs.

    "arrays"    whose tensors they were: a framework's name, or such names by key
    "typed"     the class of its own that it had, such as a dataclass; or just True
    "grads"     by key, "Parameter" or "Tensor" for those of torch's that required a gradient
    "own"       after a group's save, each rank's keys among those that not every rank had
    "buffers"   in a group's save, the keys whose value is rank 0's, whatever the others hold

Notes are untrusted, and one that is malformed is passed over.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.trees import containers, frameworks, records
from fsio.checkpoint.trees.containers import Parts
from fsio.checkpoint.trees.structures import child_names, parts_of

Node = dict[str, Any]

_NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def of_container(node: object, parts: Parts, in_group: bool) -> Node:
    """Returns the notes of a container that is being saved."""
    notes: Node = {}
    if containers.is_stateful(node):
        notes["arrays"] = {}  # Even this tells the object's arrays from those of an older file.
    if type(held := node if parts.state is None else parts.state).__name__ != parts.kind:
        notes["typed"] = records.name_of(held)
    owners = {kind: frameworks.owner(kind) for kind in set(map(type, parts.values))}
    found = set(filter(None, owners.values()))
    labels = map(str, parts.keys or range(len(parts.values)))
    if len(found) == 1 and not any(issubclass(kind, np.ndarray) for kind in owners):
        [notes["arrays"]] = found
    elif found:
        children = zip(labels, map(type, parts.values), strict=True)
        notes["arrays"] = {label: owners[kind] for label, kind in children if owners[kind]}
    if "torch" in found and (grads := _grads(parts)):
        notes["grads"] = grads
    if in_group and "torch" in found and (buffers := _buffers(node, parts)):
        notes["buffers"] = buffers
    return notes


def _grads(parts: Parts) -> dict[str, str]:
    torch = sys.modules["torch"]
    return {
        str(key): "Parameter" if isinstance(value, torch.nn.Parameter) else "Tensor"
        for key, value in zip(parts.keys or range(len(parts.values)), parts.values, strict=True)
        if isinstance(value, torch.Tensor) and value.requires_grad
    }


def with_grad(node: Node, key: object, value: Any) -> object:
    """Returns a container's new tensor, which requires a gradient if the saved one did."""
    kind = node["grads"].get(str(key)) if isinstance(node.get("grads"), dict) else None
    if not kind or frameworks.owner(type(value)) != "torch" or value.requires_grad:
        return value
    if not (value.is_floating_point() or value.is_complex()):
        return value
    new = value.detach().requires_grad_()
    return sys.modules["torch"].nn.Parameter(new) if kind == "Parameter" else new


def _buffers(node: Any, parts: Parts) -> list[str]:
    """Each rank's statistics are of its own batches. DDP overwrites all buffers with rank 0's."""
    torch, broadcast = sys.modules["torch"], set[int]()
    buffers = {}
    if isinstance(node, torch.nn.Module):
        buffers = dict(node.named_buffers(remove_duplicate=False))
        for module in node.modules():
            is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
            if is_ddp and module.broadcast_buffers:
                inner, ignored = module.module.named_buffers(), module.parameters_to_ignore
                broadcast.update(id(buffer) for key, buffer in inner if key not in ignored)
    return [
        key
        for key in parts.keys or ()
        if type(key) is str
        and (key.rpartition(".")[2] in _NORM_STATISTICS or id(buffers.get(key)) in broadcast)
    ]


def of_merge(nodes: list[Any]) -> Node:
    """Returns the notes of the container that joins those of several ranks."""
    notes: Node = {}
    held = [list(map(str, parts_of(node)[1])) for node in nodes]
    common = set(held[0]).intersection(*held)
    own = dict.fromkeys(tuple(key for key in keys if key not in common) for keys in held)
    if any(own):
        notes["own"] = list(map(list, own))
    if any(node.get("arrays") != nodes[0].get("arrays") for node in nodes):
        owners = ((key, owner(n, key)) for n, keys in zip(nodes, held, strict=True) for key in keys)
        notes["arrays"] = {key: name for key, name in owners if name}
    if buffers := dict.fromkeys(key for node in nodes for key in node.get("buffers", ())):
        notes["buffers"] = list(buffers)
    return notes


def owner(node: Node, key: object) -> str | None:
    """Returns the framework that a container's array came from."""
    noted = node.get("arrays")
    found = noted.get(str(key)) if isinstance(noted, dict) else noted
    return found if found in ("torch", "jax") else None


def own_names(name: str | None, node: Node) -> list[set[str]]:
    """Returns the names of each rank's own children."""
    noted = node.get("own")
    ranks = noted if isinstance(noted, list) else []
    return [set(child_names(name, keys)) for keys in ranks if isinstance(keys, list)]


def walk(node: Structure | None, name: str | None = None) -> Iterator[tuple[str | None, Node]]:
    """Yields each container of a structure that is known to be sound, with its name."""
    if isinstance(node, dict) and "items" in node:
        yield name, node
        _, keys, items = parts_of(node)
        if dict in set(map(type, items)):
            for child, item in zip(child_names(name, keys), items, strict=True):
                yield from walk(item, child)


def buffer_names(structure: Structure) -> set[str]:
    """Returns the tensors of a group's save that need not be equal on all ranks."""
    noted = (child_names(name, node.get("buffers", ())) for name, node in walk(structure))
    return set[str]().union(*noted)


def has_torch_tensors(structure: Structure | None) -> bool:
    """Whether any of its arrays came from torch."""
    noted = (node.get("arrays") for _, node in walk(structure))
    return any("torch" in (n.values() if isinstance(n, dict) else [n]) for n in noted)
