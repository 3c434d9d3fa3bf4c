"""Tensor names as a tree, with repeated layers folded into one."""

import enum
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from fsio.checkpoint import TensorInfo

_MAX_DEPTH = 32
_LEAST_FOLDED = 4
_BETWEEN_PARTS = re.compile(r"(?=[/.][^/.])(?<=[^/.])")  # A part keeps the "/" or "." before it.
_LAYER_NUMBER = re.compile(r"(.*(?<![0-9:])|)(0|[1-9][0-9]{0,17})(?![0-9A-Za-z])(.*)", re.DOTALL)
_DIGITS = re.compile(r"[0-9]+")


class Order(enum.StrEnum):
    """How tensors are sorted."""

    NAME = "name"
    SIZE = "size"
    STORED = "stored"


class Row(NamedTuple):
    """One line of a listing. Its totals take in all that is under it, in every folded copy."""

    label: str
    name: str | None
    """The tensor on this line, if there is one."""
    tensors: int
    parameters: int
    nbytes: int
    is_open: bool = False
    """Whether the lines below show what is under it."""


def parameters(info: TensorInfo) -> int:
    """Returns how many numbers a tensor holds."""
    return math.prod(info.shape) if info.type.itemsize else 0


def natural(name: str) -> str:
    """Returns a key that sorts `layer_2` before `layer_10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name)


def flat_rows(tensors: Mapping[str, TensorInfo], order: Order) -> list[Row]:
    """Returns a row for each tensor, under its full name."""
    names = list(tensors) if order == "stored" else sorted(tensors, key=natural)
    rows = [
        Row(name, name, 1, parameters(tensors[name]), tensors[name].stored_nbytes) for name in names
    ]
    return sorted(rows, key=lambda row: -row.nbytes) if order == "size" else rows


def tree_rows(
    tensors: Mapping[str, TensorInfo],
    shown: Mapping[str, str],
    order: Order,
    depth: int | None,
    fold: bool,
) -> list[Row]:
    """Returns the rows of the tree of the `shown` names, down to `depth` levels."""
    root = _Node("")
    for name in tensors:
        node = root
        for part in _BETWEEN_PARTS.split(shown[name], _MAX_DEPTH):
            node = node.children.get(part) or node.children.setdefault(part, _Node(part))
        node.name = name
    root.settle(tensors, {})
    drawing = _Drawing(tensors, order, fold)
    return list(drawing.rows(drawing.groups(root), None, 1, depth or math.inf))


class _Node:
    __slots__ = ("children", "form", "name", "nbytes", "parameters", "parts", "tensors")

    def __init__(self, part: str) -> None:
        self.parts = [part]
        self.children: dict[str, _Node] = {}
        self.name: str | None = None
        self.tensors = self.parameters = self.nbytes = 0
        self.form = 0
        """Equal for nodes that hold the same names, types and shapes, in any order."""

    def settle(self, tensors: Mapping[str, TensorInfo], forms: dict[object, int]) -> None:
        """Adds up the totals, and joins each folder that has one thing in it to that thing."""
        contents: list[object] = []
        if self.name is not None:
            info = tensors[self.name]
            self.tensors, self.parameters, self.nbytes = 1, parameters(info), info.stored_nbytes
            contents.append((info.stored_type, info.shape))
        for child in self.children.values():
            while child.name is None and len(child.children) == 1:
                (only,) = child.children.values()
                child.parts += only.parts
                child.name, child.children = only.name, only.children
            child.settle(tensors, forms)
            self.tensors += child.tensors
            self.parameters += child.parameters
            self.nbytes += child.nbytes
            contents.append((*child.parts, child.form))
        self.form = forms.setdefault(frozenset(contents), len(forms))


class _Group(NamedTuple):
    """A node, standing for itself or for several like it."""

    key: str
    label: str
    node: _Node
    copies: int = 1
    nbytes: int = 0


class _Drawing(NamedTuple):
    tensors: Mapping[str, TensorInfo]
    order: Order
    fold: bool

    def rows(
        self, groups: list[_Group], indent: str | None, copies: int, depth: float
    ) -> Iterator[Row]:
        """Draws siblings, and all below them. The top level has no indent and no branches."""
        for group in groups:
            is_last = group is groups[-1]
            node, inner = group.node, self.groups(group.node) if depth > 1 else []
            if len(inner) == 1 and node.name is None and group.copies == 1:  # It is all one fold.
                group = inner[0]._replace(label=group.label + inner[0].label)
                node, inner = group.node, self.groups(group.node)
            branch, further = ("└─ ", "   ") if is_last else ("├─ ", "│  ")
            label = group.label if indent is None else indent + branch + group.label[1:]
            yield self._row(label, group, copies, is_open=bool(inner))
            if inner:
                below = "" if indent is None else indent + further
                yield from self.rows(inner, below, copies * group.copies, depth - 1)

    def _row(self, label: str, group: _Group, copies: int, is_open: bool) -> Row:
        node, times = group.node, copies * group.copies
        if node.name is not None and is_open:  # A variable, with its slots to follow.
            own = self.tensors[node.name]
            return Row(label, node.name, times, parameters(own) * times, own.stored_nbytes * times)
        totals = node.tensors * times, node.parameters * times, group.nbytes * copies
        return Row(label, None if node.children else node.name, *totals, is_open)

    def groups(self, parent: _Node) -> list[_Group]:
        """Returns a node's children, folded and sorted."""
        nodes = parent.children.values()
        if not nodes:
            return []
        folded: dict[_Node, _Group | None] = {}
        if self.fold and len(nodes) >= _LEAST_FOLDED:
            for layers in _repeats(nodes):
                first = layers[min(layers)]
                label = f"{_numbered(first.parts, _ranges(layers))} ×{len(layers):,}"  # noqa: RUF001
                nbytes = sum(node.nbytes for node in layers.values())
                folded |= dict.fromkeys(layers.values())
                folded[first] = _Group(first.parts[0], label, first, len(layers), nbytes)
        found = (
            folded[node]
            if node in folded
            else _Group(node.parts[0], "".join(node.parts), node, 1, node.nbytes)
            for node in nodes
        )
        groups = list(filter(None, found))
        if self.order != "stored":
            groups.sort(key=lambda group: natural(group.key))
        if self.order == "size":
            groups.sort(key=lambda group: -group.nbytes)
        return groups


def _repeats(nodes: Iterable[_Node]) -> list[dict[int, _Node]]:
    """Finds the runs of siblings that differ only in a number, and gives them by that number."""
    alike: dict[object, dict[int, _Node]] = {}
    for node in nodes:
        if match := _LAYER_NUMBER.fullmatch(node.parts[0]):
            alike.setdefault((_numbered(node.parts, "\0"), node.form), {})[int(match[2])] = node
    return [layers for layers in alike.values() if len(layers) >= _LEAST_FOLDED]


def _numbered(parts: list[str], number: str) -> str:
    """Replaces a layer's number. Keras repeats the layer's name inside it, so there too."""
    match = _LAYER_NUMBER.fullmatch(parts[0])
    assert match
    old, new = parts[0].lstrip("/."), match[1] + number + match[3]
    return new + "".join(p[0] + new.lstrip("/.") if p[1:] == old else p for p in parts[1:])


def _ranges(numbers: Iterable[int]) -> str:
    """Returns "{0..3,7}"."""
    spans = []
    for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda item: item[1] - item[0]):
        first, *others = (number for _, number in run)
        spans.append(f"{first}..{others[-1]}" if others else str(first))
    return "{" + ",".join(spans) + "}"
