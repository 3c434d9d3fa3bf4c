"""A checkpoint's tree before it is read, and the leaves that ask for more than a template's do."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.names import Selection
from fsio.checkpoint.schema.table import Stored
from fsio.checkpoint.trees import notes, structures
from fsio.checkpoint.trees.frameworks.foreign import Foreign
from fsio.checkpoint.trees.leaves import ARRAY
from fsio.checkpoint.trees.notes import Node
from fsio.checkpoint.trees.structures import ROOT_NAME, child_names


class AsStored(NamedTuple):
    """Takes whatever is stored. An array comes as that framework's tensor, or else as numpy's."""

    framework: str | None = None


class Cast(NamedTuple):
    """A tensor that is to be filled from one of another type."""

    leaf: Foreign
    is_checked: bool
    """Whether a value that overflows is an error, or else left to the framework."""


@dataclass
class StoredTree:
    """A structure that is known to be sound, with its tensors."""

    structure: Structure | None
    tensors: Mapping[str, Stored]
    chosen: Selection | None
    read: Callable[[list[str]], Mapping[str, object]]
    """Returns those leaves at once."""
    check_room: Callable[[int], None]
    """Raises unless the file may ask for that many bytes of new tensors in all."""
    _admitted: int = 0

    def admit(self, nbytes: int) -> None:
        """Comes before a new tensor of that size is made."""
        self._admitted += nbytes
        self.check_room(self._admitted)

    def is_chosen(self, name: str) -> bool:
        return self.chosen is None or name in self.chosen

    @cached_property
    def _containers(self) -> dict[str | None, Node]:
        return dict(notes.walk(self.structure))

    @cached_property
    def _nodes(self) -> dict[str | None, Structure]:
        nodes: dict[str | None, Structure] = {None: self.structure} if self.structure else {}
        for name, node in self._containers.items():
            _, labels, items = structures.parts_of(node)
            nodes.update(zip(child_names(name, labels), items, strict=True))
        return nodes

    @cached_property
    def _names_under(self) -> dict[str | None, list[str]]:
        found: dict[str | None, list[str]] = {None: list(self.tensors)}
        for name in self.tensors:
            for folder in _path_to(name):
                found.setdefault(folder, []).append(name)
        return found

    def node(self, name: str | None) -> Structure | None:
        """Returns what is stored at a name. There is nothing in a flat file, but for its leaves."""
        return self._containers.get(name) or self._nodes.get(name)

    def parent(self, name: str) -> tuple[Node, str]:
        """Returns the container that holds a leaf, and its key there."""
        folder = next((above for above in _path_to(name) if above in self._containers), None)
        return self._containers.get(folder, {}), name[len(folder) + 1 :] if folder else name

    def names_under(self, name: str | None) -> list[str]:
        """Returns the tensors at a name or below it."""
        return self._names_under.get(name, [])

    def flat_node(self, name: str | None) -> Node:
        """Returns the tensors below a name as one dict."""
        names = [own for own in self.names_under(name) if own != name]
        keys = [own if name is None else own[len(name) + 1 :] for own in names]
        return {"kind": "dict", "keys": keys, "items": [ARRAY] * len(keys)}

    def others_own(self, wanted: Iterable[str]) -> set[str]:
        """Returns the tensors that were other ranks' own, where those `wanted` were one rank's."""
        split = [(name, node) for name, node in self._containers.items() if "own" in node]
        taken = {folder for name in wanted for folder in _path_to(name)} if split else set()
        found: set[str] = set()
        for name, node in split:
            ranks = [own & self._names_under.keys() for own in notes.own_names(name, node)]
            anyones = set[str]().union(*ranks)
            if anyones & taken in ranks:
                found.update(*map(self.names_under, anyones - taken))
        return found


def _path_to(name: str) -> list[str]:
    """Returns the name, and each that is above it."""
    path = [name]
    while "/" in path[-1]:
        path.append(path[-1].rpartition("/")[0])
    return path


def is_container(node: Structure | None) -> bool:
    """Whether a node has children, if only none."""
    return isinstance(node, dict) and "items" in node


def children_of(name: str | None, node: Any) -> dict[Any, tuple[str, Structure]]:
    """Returns the name and the node of each child, by key. A leaf has none."""
    if not is_container(node):
        return {}
    _, labels, items = structures.parts_of(node)
    return dict(zip(labels, zip(child_names(name, labels), items, strict=True), strict=True))


def leaf_name(name: str | None) -> str:
    """Returns the name of the tensor of a leaf at `name`."""
    return ROOT_NAME if name is None else name
