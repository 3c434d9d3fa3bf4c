"""Turns a pickle's value, which may share nodes and hold cycles, into a stored tree."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fsio.checkpoint.formats.torch import arrays, modules, tensors, values
from fsio.checkpoint.formats.torch.placing import Leaf
from fsio.checkpoint.formats.torch.tensors import Derived, Storage, Tensor
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.trees import containers, keys, leaves, literals, objects
from fsio.checkpoint.trees.leaves import ARRAY
from fsio.checkpoint.trees.opaque import OPAQUE, Opaque
from fsio.checkpoint.trees.structures import NONE, ROOT_NAME, Literal, child_names
from fsio.errors import DataLossError, InvalidArgumentError

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_KINDS = {kind: name for name, kind in containers.PLAIN.items()}
_VARIABLES = frozenset(
    {"torch.nn.parameter.Parameter", "torch.autograd.variable.Variable", "torch.autograd.Variable"}
)
_NODE_BYTES = 1024  # What a node is charged: it also stands for the time that it takes.
_SMALLEST_NODE = 4  # The bytes of file for each node, beyond those that are free.
_LARGEST_KEY = 2**256
_DEEPEST_MEMBER = 16


class _NameTakenError(Exception):
    """Another leaf has this path, as with the keys 0 and "0"."""


class Walker:
    """Visits a node once for each path to it, and stops when that has grown beyond reason."""

    def __init__(
        self,
        policy: Policy,
        scripts: Mapping[str, modules.Script],
        stored_bytes: int,
        taken: Iterable[str] = (),
    ) -> None:
        """No leaf is given a name that is `taken`."""
        self.leaves: dict[str, Leaf] = {}
        self.has_literals = False
        self.footprint = 0
        self._policy = policy
        self._scripts = scripts
        self._allowance = policy.free_bytes
        self._room = policy.free_bytes + _NODE_BYTES * stored_bytes // _SMALLEST_NODE
        self._seen: dict[int, object] = {}
        self._open: set[int] = set()
        self._owners: dict[int, bool] = {}
        """The objects that hold themselves: is each known to hold no tensor?"""
        self._arrays: dict[int, tuple[Any, Leaf | None]] = {}
        self._objects: dict[int, object] = {}
        self._literals: set[str | None] = set(taken)
        self._lengths: dict[str | None, int] = {}
        """Those of the literals that are collections."""
        self._renamed = 0
        self._texts: set[str] = set()
        """The keys that look like those of renamed leaves."""

    def visit(self, node: Any, name: str | None = None, depth: int = 0) -> Any:
        """Returns the node's structure, and notes its tensors in `leaves`."""
        kind = type(node)
        if kind is Tensor or kind is Derived:
            return self._leaf(name, ARRAY, node)
        if kind is Storage:
            return self._leaf(name, ARRAY, tensors.whole(node))
        if kind is np.ndarray:
            return self._leaf(name, ARRAY, literals.in_memory(*leaves.encode(node)[1:], True))
        if kind in _SCALARS:
            return NONE if node is None else self._literal(name, node)
        if depth >= self._policy.max_depth:
            raise self._policy.exceeded(
                "max_depth", "the nesting of a tree, which may hold itself,"
            )
        if kind is Opaque:
            return self._opaque(node, name, depth)
        if isinstance(node, dict):
            label, traits = containers.mapping_kind(node)
            head = {"kind": label, **self._keys(node), **(traits or {})}
            return self._container(node, head, list(node.values()), name, depth)
        if node and _SCALARS.issuperset(map(type, node)):
            self._charge(node, 32 * len(node))
            return self._literal(name, kind(node))
        if kind in _KINDS:
            return self._container(node, {"kind": _KINDS[kind]}, node, name, depth)
        try:
            members = self._member(node)
        except ValueError:
            head = {"kind": f"{OPAQUE}builtins.{kind.__name__}", "keys": ["items"]}
            return self._container(node, head, [list(node)], name, depth, node)
        return self._literal(name, members)

    def clashes(self) -> set[str]:
        """Returns the names of the literals with a member whose path is another leaf's too."""
        names = (*self.leaves, *self._literals) if self._lengths else ()
        ends = (name.rpartition("/") for name in names if name and "/" in name)
        return {
            parent
            for parent, _, end in ends
            if parent in self._lengths and _is_index(end, self._lengths[parent])
        }

    def _member(self, node: Any, depth: int = 0) -> object:
        """Returns a set, or a member of one. Raises `ValueError` unless it is made of values."""
        if type(node) in _SCALARS:
            return node
        if type(node) in (tuple, set, frozenset) and depth < _DEEPEST_MEMBER:
            self._charge(node, _NODE_BYTES // 4 * len(node))
            parts = [self._member(part, depth + 1) for part in node]
            return type(node)(
                parts if type(node) is tuple else containers.without_collisions(parts)
            )
        if type(node) is Opaque and (found := self._object(node)) is not None:
            return found
        if type(node) is Opaque and (array := self._array(node)) and not array[1]:
            return array[0]
        raise ValueError

    def _literal(self, name: str | None, value: object) -> Literal:
        if name in self.leaves or name in self._literals:
            raise _NameTakenError
        self._literals.add(name)
        if isinstance(value, list | tuple | set | frozenset):
            self._lengths[name] = len(value)
        self.has_literals = True
        return Literal(value)

    def _leaf(self, name: str | None, description: Structure, leaf: Leaf) -> Structure:
        name = ROOT_NAME if name is None else name
        if name in self.leaves or name in self._literals:
            raise _NameTakenError
        self.leaves[name] = leaf
        return description

    def _container(
        self,
        node: object,
        head: dict[str, Any],
        children: Any,
        name: str | None,
        depth: int,
        hidden: Any = (),
    ) -> Structure:
        """Adds the items to `head`. `hidden` are what the pickle's `node` has beside `children`."""
        prefix = len(name or "")
        if prefix > self._policy.max_name_length:
            raise self._policy.exceeded("max_name_length", f"the name {name!r:.40}...")
        if not (count := len(children)) and not hasattr(node, "_metadata"):
            return head | {"items": []}
        text = sum(len(key) for key in head.get("keys", ()) if isinstance(key, str))
        self._charge(node, _NODE_BYTES * (count + len(hidden)), prefix * count + text)
        items = head["items"] = []
        names = list(child_names(name, head.get("keys", range(count))))
        for child, own in zip(children, names, strict=True):
            try:
                is_tensor = type(child) is Tensor
                item = (
                    self._leaf(own, ARRAY, child)
                    if is_tensor
                    else self.visit(child, own, depth + 1)
                )
            except _NameTakenError:
                item = self._under_another_name(head, len(items), count, child, name, depth)
            items.append(item)
        if Tensor in (kinds := set(map(type, children))):
            labels = zip(head.get("keys", range(count)), children, strict=True)
            is_mixed = not kinds.isdisjoint((np.ndarray, Opaque))
            torchs = (str(label) for label, child in labels if type(child) is Tensor)
            head["arrays"] = dict.fromkeys(torchs, "torch") if is_mixed else "torch"
        if noted := getattr(node, "_metadata", None):
            self._charge(noted, _NODE_BYTES * len(noted) if isinstance(noted, dict) else 0)
            head["versions"] = versions = containers.versions_of(node) or {}
            self._charge(None, 0, sum(map(len, versions)))
        return head

    def _under_another_name(
        self, head: dict[str, Any], at: int, count: int, leaf: object, name: str | None, depth: int
    ) -> Any:
        """Names a leaf `KEY#NUMBER`. It still loads under its own key."""
        if "keys" not in head:
            head["keys"] = list(range(count))
        labels, spelled = head["keys"], head.setdefault("spelled", {})
        key = spelled.pop(labels[at], labels[at])
        stem = str(labels[at])
        while True:
            self._renamed += 1
            label = f"{stem}#{self._renamed}"
            self._charge(None, 0, len(name or "") + len(label))
            if label not in self._texts:
                with contextlib.suppress(_NameTakenError):
                    item = self.visit(leaf, next(child_names(name, [label])), depth + 1)
                    labels[at], spelled[label] = label, key
                    return item

    def _charge(self, node: object, nbytes: int, text: int = 0) -> None:
        """What the file holds once pays its way, and a little more. Names never do."""
        is_new = id(node) not in self._seen
        self._seen[id(node)] = node
        self._allowance += (nbytes // 2 if is_new else -nbytes) - text
        self._room -= nbytes if is_new else 0
        self.footprint += nbytes // 8 + text
        if self._room < 0:
            raise self._policy.exceeded("free_bytes", "a tree so much larger than its file")
        if self._allowance < 0:
            raise self._policy.exceeded("free_bytes", "what its tree repeats")
        self._policy.check_metadata(self.footprint, "its tree")

    def _keys(self, node: dict[Any, Any]) -> dict[str, Any]:
        """Returns the "keys" of a dict, and its "spelled" if it needs any."""
        stored: dict[str, Any] = {"keys": list(node)}
        if not set(map(type, node)) <= {str}:
            plain: dict[object, None] = {}
            for position, key in enumerate(map(self._key, node)):
                while key in plain:
                    self._charge(node, _NODE_BYTES, len(str(key)))
                    key = f"{key}#{position}"
                plain[key] = None
            stored = keys.stored(plain)
        self._texts.update(key for key in stored["keys"] if type(key) is str and "#" in key)
        return stored

    def _key(self, key: Any, depth: int = 0) -> object:
        """A key must make a name, so an object that no tree takes becomes its description."""
        if type(key) is int and abs(key) > _LARGEST_KEY:
            raise DataLossError("a key in its tree is a number too large for a name")
        if depth or type(key) is bytes:
            self._charge(None, 32, len(key) if isinstance(key, str | bytes) else 0)
        if type(key) in _SCALARS:
            return str(key) if type(key) is complex else key
        if isinstance(key, tuple | frozenset):
            parts = tuple(self._key(part, depth + 1) for part in key)
            if type(key) is frozenset:
                return f"frozenset({{{', '.join(map(repr, containers.in_order(parts)))}}})"
            return parts if depth < _DEEPEST_MEMBER else str(parts)
        if not isinstance(key, Opaque):
            return "tensor"
        if key.name in arrays.SCALARS and (array := arrays.array_of(key)) is not None:
            self._charge(None, array.nbytes)
            return array.item() if type(array.item()) in {*keys.PLAIN, bytes} else str(array)
        found = self._object(key)
        if objects.kind_of(found) in keys.OBJECTS and not isinstance(found, Opaque):
            self._charge(None, 0, len(str(found)))
            return found
        shown = [arg for arg in (key.args or ())[:4] if type(arg) in (str, int)]
        self._charge(None, len(key.name))
        return key.name + "".join(f"({self._key(arg, 1)})" for arg in shown)

    def _opaque(self, node: Opaque, name: str | None, depth: int) -> Any:
        if (tensor := _old_tensor(node)) is not None:
            return self.visit(tensor, name, depth + 1)
        if found := self._array(node):
            return (
                self._leaf(name, found[0], found[1]) if found[1] else self._literal(name, found[0])
            )
        if (value := self._object(node)) is not None:
            return self._literal(name, value)
        if generator := values.generator(node):
            return self._leaf(name, *generator)
        if self._is_left_as_name(node):
            return {"kind": OPAQUE + node.name, "keys": [], "items": []}
        self._open.add(id(node))
        count = len(self.leaves)
        head: dict[str, Any]
        if container := values.container(node):
            head, held = container
        elif modules.parts_of(node, self._scripts):
            head, held = {"kind": "OrderedDict"}, dict(self._state_dict(node, "", depth))
        else:
            head, held = {"kind": OPAQUE + node.name}, node.fields()
        self._charge(None, 0, len(head["kind"]))
        if isinstance(held, dict):
            head |= self._keys(held)
        children = list(held.values()) if isinstance(held, dict) else held
        # Many objects can share one state, which must then be charged as a repeat.
        structure = self._container(held if container else node, head, children, name, depth)
        self._open.remove(id(node))
        if id(node) in self._owners:
            self._owners[id(node)] = count == len(self.leaves)
        return structure

    def _object(self, node: Opaque) -> object:
        """Returns the path, time, enum or torch's constant that a call makes, or else None."""
        if id(node) not in self._objects:
            found = values.object_of(node, lambda text: self._charge(None, 0, text))
            self._objects[id(node)] = found
        return self._objects[id(node)]

    def _is_left_as_name(self, node: Opaque) -> bool:
        """Objects often know their owners, so that each part of a configuration leads to all of it.

        One is not shown inside itself; nor once more, if it has no tensors and room runs short.
        """
        if id(node) in self._open:
            self._owners[id(node)] = False
            return True
        is_short = self._allowance < self._policy.free_bytes // 2
        return is_short and self._owners.get(id(node), False)

    def _state_dict(self, module: Any, prefix: str, depth: int) -> Iterable[tuple[str, object]]:
        if depth >= self._policy.max_depth:
            raise self._policy.exceeded("max_depth", "the nesting of modules, or a cycle of them,")
        parts = modules.parts_of(module, self._scripts)
        if parts is None:  # It saves itself in a way of its own.
            return [(prefix[:-1], module)]
        named = [*parts.tensors, *parts.children]
        self._charge(module.state or module.args, _NODE_BYTES * (1 + parts.size))
        self._charge(None, 0, sum(len(prefix) + len(key) for key, _ in named))
        found = [(prefix + key, tensor) for key, tensor in parts.tensors]
        for key, child in parts.children:
            found += self._state_dict(child, f"{prefix}{key}.", depth + 1)
        return found

    def _array(self, node: Opaque) -> tuple[Any, Leaf | None] | None:
        """Returns a description and a tensor for an array, and just the value for a scalar."""
        if id(node) not in self._arrays and (array := arrays.array_of(node)) is not None:
            is_text = array.dtype.kind in "OSU"
            text = sum(map(len, array.flat)) if array.dtype == object else array.nbytes
            if is_text or array.flags.writeable:  # These are copies.
                source = node.state[-1] if isinstance(node.state, tuple) else node.args
                self._charge(source, 32 * array.size if is_text else array.nbytes, text // 4)
            try:
                description, dtype, encoded = leaves.encode(array)
            except InvalidArgumentError:
                return None
            if node.name in arrays.SCALARS:
                self._arrays[id(node)] = np.asarray(array)[()], None
            else:
                self._arrays[id(node)] = description, literals.in_memory(dtype, encoded, True)
        return self._arrays.get(id(node))


def _is_index(text: str, length: int) -> bool:
    return text.isdecimal() and len(text) <= len(str(length)) and int(text) < length


def _old_tensor(node: Opaque) -> Tensor | Derived | None:
    """Before torch 0.4, a tensor or a variable was an object with a state."""
    state, args = node.state if isinstance(node.state, tuple) else (), node.args or ()
    if node.name in _VARIABLES:
        return next((t for t in (*state[:1], *args[:1]) if isinstance(t, Tensor | Derived)), None)
    if node.name.startswith("torch.") and len(state) == 4 and isinstance(state[0], Storage):
        try:
            return tensors.view(*state)
        except (OverflowError, TypeError, ValueError):
            raise DataLossError("a tensor in its pickle is malformed") from None
    return None
