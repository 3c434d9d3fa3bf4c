"""Carries a stored tree over to a checkpoint whose tensors were selected, renamed or cast."""

import contextlib
from collections.abc import Callable, Mapping

from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.trees import notes, structures
from fsio.errors import DataLossError


def edited(
    structure: Structure,
    names: Mapping[str, str],
    kinds: Mapping[str, Structure],
    spares: Callable[[str], bool],
    policy: Policy,
) -> Structure:
    """Returns the structure with only the leaves in `names`, which maps old names to new.

    `kinds` describes them, by old name, and `spares` says which Nones and empty containers stay.
    Where the new names do not fit the old nesting, the result is a flat dict, whose leaves still
    keep their types.
    """
    stored = [name for name, _ in structures.descriptions(structure, policy)]
    editor = _Editor(names, kinds, spares if len(names) < len(stored) else lambda name: True)
    candidate = editor.visit(structure, None)
    if candidate is not None:
        with contextlib.suppress(DataLossError):  # Two keys of one dict became the same.
            found = [name for name, _ in structures.descriptions(candidate, policy)]
            if found == [names[name] for name in stored if name in names]:
                return candidate
    flat = {"kind": "dict", "keys": list(names.values()), "items": [kinds[name] for name in names]}
    return flat | {"arrays": "torch"} if notes.has_torch_tensors(structure) else flat


class _Editor:
    """Prunes the tree, and renames keys where a name keeps its depth."""

    def __init__(
        self,
        names: Mapping[str, str],
        kinds: Mapping[str, Structure],
        spares: Callable[[str], bool],
    ) -> None:
        self._kinds = kinds
        self._spares = spares
        self._paths: dict[str, list[str]] = {}
        for old, new in names.items():
            if old != new and old.count("/") == new.count("/"):
                before, after = old.split("/"), new.split("/")
                for depth in range(1, len(before) + 1):
                    self._paths["/".join(before[:depth])] = after[:depth]

    def visit(self, node: Structure, name: str | None) -> Structure | None:
        """Returns None for a node that is left out."""
        if node == structures.NONE:
            return node if self._spares(name or "") else None
        if not isinstance(node, dict) or "items" not in node:
            return self._kinds.get(structures.ROOT_NAME if name is None else name)
        _, keys, items = structures.parts_of(node)
        names = list(structures.child_names(name, keys))
        children = [*zip(map(self._key, keys, names), map(self.visit, items, names), strict=True)]
        if all(item is None for _, item in children) and (children or not self._spares(name or "")):
            return None
        if not structures.keeps_positions(node["kind"]):
            children = [(key, item) for key, item in children if item is not None]
        new_keys = {"keys": [key for key, _ in children]} if "keys" in node else {}
        return node | new_keys | {"items": [item or structures.NONE for _, item in children]}

    def _key(self, key: object, name: str) -> object:
        if name not in self._paths:
            return key
        new = "/".join(self._paths[name][-1 - str(key).count("/") :])
        return key if new == str(key) else new
