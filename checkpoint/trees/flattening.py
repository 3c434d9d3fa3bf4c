"""Takes a tree apart into named tensors and the structure that `structures` describes."""

import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from fsio.checkpoint.schema import dtypes, gc_pause
from fsio.checkpoint.schema.boxes import Box, whole
from fsio.checkpoint.schema.dtypes import DType, Shape
from fsio.checkpoint.schema.manifest import Structure, check_digits, check_header_share
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.schema.validation import MAX_ELEMENTS, tiles
from fsio.checkpoint.transfer import memory
from fsio.checkpoint.transfer.sources import ArraySource, PiecedSource, Source
from fsio.checkpoint.trees import containers, frameworks, keys, leaves, notes, objects, random_state
from fsio.checkpoint.trees.frameworks.foreign import Foreign
from fsio.checkpoint.trees.leaves import ARRAY
from fsio.checkpoint.trees.structures import NONE, ROOT_NAME, child_names, descriptions, parts_of
from fsio.errors import InvalidArgumentError


@gc_pause.paused()
def flatten(tree: object, partial: bool = False) -> tuple[Structure, dict[str, Source]]:
    """Returns a tree's structure and tensors. Refuses, by path, whatever would not come back.

    With `partial`, other processes may hold the rest of a sharded tensor.
    """
    flattener = _Flattener(partial)
    structure = flattener.visit(tree, None, 0)
    names, sources = flattener.names, flattener.sources
    if ties := _ties(flattener.from_numpy):
        sources = [ties.get(source, source) for source in sources]
    tensors = dict(zip(names, sources, strict=True))
    if len(tensors) < len(names):
        raise _named_twice(names)
    check_names(names)
    return structure, tensors


def _ties(sources: list[ArraySource]) -> dict[Source, Source]:
    """Maps each source that is the same view of memory as others to the first of them."""
    identities = map(memory.identity, [source.array for source in sources])
    hashes = np.fromiter(map(hash, identities), np.int64, len(sources))
    ordered = np.sort(hashes)  # Far cheaper than a set of them all.
    may_be_tied = np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])
    firsts: dict[object, Source] = {}
    return {
        source: firsts.setdefault((source.dtype, memory.identity(source.array)), source)
        for source in itertools.compress(sources, may_be_tied.data)
    }


def check_names(names: Collection[str]) -> None:
    """Refuses to write names that the default policy would not load."""
    if len(names) > DEFAULT.max_tensors:
        limit = f"{DEFAULT.max_tensors:,} tensors"
        raise InvalidArgumentError(f"a checkpoint holds at most {limit}; stack the small ones")
    _check_length(max(names, key=len, default=""))
    check_header_share(len("".join(names).encode(errors="replace")), "the tensors' names")


def _check_length(name: str) -> None:
    if len(name) > DEFAULT.max_name_length:
        limit = f"{DEFAULT.max_name_length:,} characters"
        raise InvalidArgumentError(f"the name {name[:40]!r}... is longer than {limit}")


class _Flattener:
    def __init__(self, partial: bool) -> None:
        self._partial = partial
        self.names: list[str] = []
        self.sources: list[Source] = []
        self.from_numpy: list[ArraySource] = []
        """The sources whose ties their memory tells."""
        self._seen: dict[object, tuple[Structure, Source, object]] = {}
        """By identity, with the leaf itself so that nothing else can take its place in memory."""
        self._plain: dict[np.dtype[Any], DType] = {}
        """The dtypes met so far whose arrays are stored as they are."""
        self._leaf_types: set[type] = set()
        self._lone: dict[int, object] = {}
        """The states that are one array, by the identity of their owners."""
        self._shapes: dict[Shape, Shape] = {}

    def visit(self, node: object, name: str | None, depth: int) -> Structure:
        if node is None:
            return NONE
        parts = None if type(node) in self._leaf_types else containers.take_apart(node)
        if parts is None and containers.is_stateful(node):
            return self._lone_value(node, name, depth)
        if parts is None:
            return self._leaf(node, ROOT_NAME if name is None else name)
        labels, values = parts.keys, parts.values
        if depth >= DEFAULT.max_depth:
            message = f"{_place(name)} holds itself, or is nested over {depth} deep"
            raise InvalidArgumentError(message)
        _check_length(name or "")
        structure: dict[str, Any] = {"kind": parts.kind}
        if labels and operator.countOf(map(type, labels), str) < len(labels):
            structure |= _stored_keys(labels, _place(name))
        elif labels is not None:
            structure["keys"] = labels

        items: list[Structure] = [ARRAY] * len(values)
        for i, child in enumerate(child_names(name, structure.get("keys", range(len(values))))):
            value = values[i]
            if type(value) is np.ndarray and (dtype := self._plain.get(value.dtype)) and value.size:
                source = ArraySource(dtype, value)
                source.shape = self._shapes.setdefault(source.shape, source.shape)
                self.names.append(child)
                self.sources.append(source)
                self.from_numpy.append(source)
            else:
                items[i] = self.visit(value, child, depth + 1)
        if parts.kind in containers.SETS and not all(map(_is_hashable, items)):
            message = f"{_place(name)} has a member that no set could hold once loaded; use a list"
            raise InvalidArgumentError(message)
        structure["items"] = items
        if self._lone and not self._lone.keys().isdisjoint(map(id, values)):
            structure["arrays"] = {}
            parts = parts._replace(values=[self._lone.get(id(value), value) for value in values])
        structure |= notes.of_container(node, parts, self._partial)
        if parts.versions:
            structure["versions"] = parts.versions
        return structure | parts.traits if parts.traits else structure

    def _lone_value(self, owner: Any, name: str | None, depth: int) -> Structure:
        """Only the container that the owner is in can note whose an array was."""
        state = owner.state_dict()
        if (hasattr(state, "shape") and name is None) or containers.is_stateful(state):
            message = f"the state_dict of {_place(name)} is a lone {type(state).__name__}"
            raise InvalidArgumentError(f"{message}; put it, or the object, in a dict")
        if hasattr(state, "shape"):
            self._lone[id(owner)] = state
        return self.visit(state, name, depth)

    def _leaf(self, leaf: object, name: str) -> Structure:
        try:
            description, source = self._encoded(leaf)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"cannot save {name!r}: {error.message}") from None
        if not source.size and math.prod(filter(None, source.shape)) > MAX_ELEMENTS:
            raise InvalidArgumentError(f"cannot save {name!r}: {source.shape} is too large a shape")
        self.names.append(name)
        self.sources.append(source)
        self._leaf_types.add(type(leaf))
        return description

    def _encoded(self, leaf: object) -> tuple[Structure, Source]:
        """A framework says which of its tensors are tied: some share memory until it is written."""
        foreign = frameworks.adapt(leaf)
        identity = foreign.identity() if foreign else id(leaf)
        if seen := self._seen.get(identity):
            return seen[:2]
        if foreign is not None and foreign.boxes is not None:
            description, source = self._pieced(foreign, foreign.boxes)
        elif foreign is not None and foreign.is_remote:
            description, source = self._pieced(foreign, [whole(foreign.shape)])
        elif isinstance(leaf, random_state.RandomState) and leaf.rows is None:
            description, source = random_state.KIND, _row_of_rank()
        else:
            description, dtype, array = leaves.encode(foreign.read()[0] if foreign else leaf)
            source = ArraySource(dtype, array)
            if not foreign:
                self.from_numpy.append(source)
            if description == ARRAY and dtype is not dtypes.STRING:
                self._plain[array.dtype] = dtype
        if type(source) is not PiecedSource and (
            foreign or isinstance(leaf, np.ndarray) or objects.has_state(description)
        ):
            self._seen[identity] = description, source, foreign or leaf
        return description, source

    def _pieced(self, foreign: Foreign, extents: list[Box]) -> tuple[Structure, Source]:
        description, dtype, nothing = leaves.encode(np.empty(0, foreign.dtype))
        if not dtype.itemsize:
            raise InvalidArgumentError(f"a tensor of {foreign.dtype} cannot be stored in pieces")
        if not math.prod(foreign.shape):
            return description, ArraySource(dtype, nothing.reshape(foreign.shape))
        if foreign.is_remote:
            parts = foreign.sources(dtype)
        else:
            parts = [ArraySource(dtype, leaves.encode(part)[2]) for part in foreign.read()]
        pieces = [(box, part) for box, part in zip(extents, parts, strict=True) if part.size]
        if len(pieces) == 1 and pieces[0][1].shape == foreign.shape:
            return description, pieces[0][1]
        # Pieces are never tied: a reader takes slices that share bytes for an attack on its memory.
        if not self._partial and not tiles([box for box, _ in pieces], foreign.shape):
            raise InvalidArgumentError("this process holds only a part of it; pass group=")
        return description, PiecedSource(dtype, foreign.shape, pieces)


def _row_of_rank() -> Source:
    """In a group, each rank's generators are a slice of one tensor."""
    row = ArraySource(dtypes.BY_NAME["uint8"], random_state.own_row())
    if not (place := random_state.group_place()):
        return row
    box = range(place.rank, place.rank + 1), range(row.size)
    return PiecedSource(row.dtype, (place.size, row.size), [(box, row)])


def _place(name: str | None) -> str:
    return "the tree" if name is None else repr(name[:200])


def _is_hashable(node: Structure) -> bool:
    if isinstance(node, dict) and "items" in node:
        return node["kind"] in ("tuple", "frozenset") and all(map(_is_hashable, node["items"]))
    return leaves.form(node).kind != ARRAY


def _stored_keys(given: list[object], where: str) -> dict[str, Any]:
    largest = max((abs(key) for key in given if type(key) is int), default=0)
    check_digits(largest, f"a key of {where}")
    try:
        stored = keys.stored(given)
    except TypeError as kind:
        message = f"{where} has a key of type {kind}; use str or int keys"
        raise InvalidArgumentError(message) from None
    except ValueError:
        raise InvalidArgumentError(f"{where} has a key with too many digits") from None
    if sum(key != key for key in given) > 1:
        raise InvalidArgumentError(f"{where} has several keys that are NaN; use str or int keys")
    return stored


def _named_twice(names: list[str]) -> InvalidArgumentError:
    [(name, _)] = Counter(names).most_common(1)
    return InvalidArgumentError(f"two leaves would both be named {name!r}; rename one")


def merge(structures: list[Structure]) -> Structure:
    """Joins the trees of several ranks. Dicts may differ in their keys; all else must agree."""
    merged = _merge(structures, None)
    names = [name for name, _ in descriptions(merged, DEFAULT)]
    if len(set(names)) < len(names):
        raise _named_twice(names)
    check_names(names)
    return merged


def _merge(nodes: list[Structure], name: str | None) -> Structure:
    first = nodes[0]
    if nodes.count(first) == len(nodes):
        return first
    parts = [parts_of(node) for node in nodes if isinstance(node, dict) and "items" in node]
    if len(parts) < len(nodes) or not all(
        kind == parts[0][0] and (kind not in containers.SEQUENCES or labels == parts[0][1])
        for kind, labels, _ in parts
    ):
        raise InvalidArgumentError(f"the ranks disagree on what {name or 'the tree'!r} is")
    children: dict[object, list[Structure]] = defaultdict(list)
    for _, labels, items in parts:
        for key, item in zip(labels, items, strict=True):
            children[key].append(item)
    assert isinstance(first, dict)
    first = first | notes.of_merge(nodes)
    merged = first | {"items": list(map(_merge, children.values(), child_names(name, children)))}
    if spelled := [n["spelled"] for n in nodes if isinstance(n, dict) and "spelled" in n]:
        merged["spelled"] = {label: key for own in spelled for label, key in own.items()}
    return merged | {"keys": list(children)} if "keys" in first else merged
