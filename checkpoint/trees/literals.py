"""Gives a stored tree's literals a tensor each, as the Python values in fsio's own files have."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Encoded, Stored, Table
from fsio.checkpoint.trees import containers, leaves, structures
from fsio.checkpoint.trees.structures import NONE, ROOT_NAME, Literal
from fsio.errors import UnimplementedError

_TENSOR_BYTES = 1024  # About what a tensor's place in a table takes.


def in_memory(dtype: DType, array: Array, checksummed: bool) -> Encoded:
    """Returns a tensor that came with the metadata."""
    nbytes = array.nbytes if dtype.itemsize else max(sum(map(len, array.flat)), array.size)
    return Encoded(
        dtype, array.shape, nbytes, lambda box: boxes.view(array, box).copy(), checksummed
    )


def tensor_of(value: object, checksummed: bool) -> tuple[Structure, Stored]:
    """Returns the description and the tensor of a Python value that came with the metadata."""
    description, dtype, array = leaves.encode(value)
    return description, in_memory(dtype, array, checksummed)


def named_twice(name: str) -> UnimplementedError:
    """Returns the error for a tree whose paths do not tell its leaves apart."""
    return UnimplementedError(
        f"two leaves would both be named {name!r}; rename one, and save again"
    )


def tabulated(table: Table, stored_bytes: int, policy: Policy) -> Table:
    """Returns the same checkpoint with no literals."""
    tabulator = _Tabulator(table.tensors, stored_bytes, policy)
    structure = tabulator.visit(table.manifest.structure, None)
    manifest = dataclasses.replace(table.manifest, structure=structure)
    return dataclasses.replace(
        table, tensors=tabulator.tensors, manifest=manifest, has_literals=False
    )


class _Tabulator:
    def __init__(self, tensors: Mapping[str, Stored], stored_bytes: int, policy: Policy) -> None:
        self.tensors = dict(tensors.items())
        self._stored_bytes = stored_bytes
        self._policy = policy
        self._used = 0
        self._made: dict[int, tuple[Structure, Stored]] = {}

    def visit(self, node: Any, name: str | None) -> Any:
        if isinstance(node, Literal):
            return self._value(node.value, name)
        if not isinstance(node, dict) or "items" not in node:
            return node
        names = structures.child_names(name, structures.parts_of(node)[1])
        return node | {"items": list(map(self.visit, node["items"], names))}

    def _value(self, value: Any, name: str | None) -> Structure:
        if value is None:
            return NONE
        if isinstance(value, list | tuple):
            return self._sequence(type(value).__name__, value, name)
        if isinstance(value, set | frozenset):
            return self._sequence(type(value).__name__, containers.in_order(value), name)
        name = ROOT_NAME if name is None else name
        if name in self.tensors:
            raise named_twice(name)
        self._used += _TENSOR_BYTES + len(name)
        self._policy.check_metadata(self._used, "its Python values")
        self._policy.check_expansion(self._used, self._stored_bytes, "its Python values")
        if id(value) not in self._made:
            self._made[id(value)] = tensor_of(value, checksummed=True)
        description, self.tensors[name] = self._made[id(value)]
        return description

    def _sequence(self, kind: str, values: Collection[object], name: str | None) -> Structure:
        names = structures.child_names(name, range(len(values)))
        return {"kind": kind, "items": list(map(self._value, values, names))}
