"""Turns a pickle's value, which may share nodes and hold cycles, into a stored tree."""

import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fsio.checkpoint.formats.torch import arrays, modules, tensors
from fsio.checkpoint.formats.torch.placing import Leaf
from fsio.checkpoint.formats.torch.tensors import Derived, Storage, Tensor
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.trees import containers, leaves, literals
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
_LARGEST_KEY = 2**256


class Walker:
    """Visits a node once for each path to it, and stops when that has grown beyond reason."""

    def __init__(self, policy: Policy, scripts: Mapping[str, modules.Script]) -> None:
        self.leaves: dict[str, Leaf] = {}
        self.has_literals = False
        self.footprint = 0
        self._policy = policy
        self._scripts = scripts
        self._allowance = policy.free_bytes
        self._seen: dict[int, object] = {}
        self._open: set[int] = set()
        self._owners: dict[int, bool] = {}
        """The objects that hold themselves: is each known to hold no tensor?"""
        self._arrays: dict[int, tuple[Any, Leaf | None]] = {}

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
            return NONE if node is None else self._literal(node)
        if depth >= self._policy.max_depth:
            raise self._policy.exceeded(
                "max_depth", "the nesting of a tree, which may hold itself,"
            )
        if kind is Opaque:
            return self._opaque(node, name, depth)
        if isinstance(node, dict):
            keys = self._keys(node)
            return self._container(node, _KINDS[kind], keys, list(node.values()), name, depth)
        if node and _SCALARS.issuperset(map(type, node)):
            self._charge(node, 32 * len(node))
            return self._literal(kind(node))
        if kind in _KINDS:
            return self._container(node, _KINDS[kind], None, node, name, depth)
        if not node:
            return self._literal(kind())
        return self._container(
            node, f"{OPAQUE}builtins.{kind.__name__}", ["items"], [list(node)], name, depth, node
        )

    def _literal(self, value: object) -> Literal:
        self.has_literals = True
        return Literal(value)

    def _leaf(self, name: str | None, description: Structure, leaf: Leaf) -> Structure:
        name = ROOT_NAME if name is None else name
        if name in self.leaves:
            raise literals.named_twice(name)
        self.leaves[name] = leaf
        return description

    def _container(
        self,
        node: object,
        kind: str,
        keys: list[Any] | None,
        values: Any,
        name: str | None,
        depth: int,
        hidden: Any = (),
    ) -> Structure:
        """`node` is what the pickle has. `hidden` are children that it has, but not as `values`."""
        prefix = len(name or "")
        if prefix > self._policy.max_name_length:
            raise self._policy.exceeded("max_name_length", f"the name {name!r:.40}...")
        text = sum(len(key) for key in keys or () if isinstance(key, str | bytes))
        self._charge(node, _NODE_BYTES * (len(values) + len(hidden)), prefix * len(values) + text)
        names = child_names(name, range(len(values)) if keys is None else keys)
        if operator.countOf(map(type, values), Tensor) == len(values):  # A state dict.
            items = list(map(self._leaf, names, itertools.repeat(ARRAY), values))
        else:
            items = list(map(self.visit, values, names, itertools.repeat(depth + 1)))
        if keys is None:
            return {"kind": kind, "items": items}
        structure: dict[str, Any] = {"kind": kind, "keys": keys, "items": items}
        if noted := getattr(node, "_metadata", None):
            self._charge(noted, _NODE_BYTES * len(noted) if isinstance(noted, dict) else 0)
            structure["versions"] = versions = containers.versions_of(node) or {}
            self._charge(None, 0, sum(map(len, versions)))
        return structure

    def _charge(self, node: object, nbytes: int, text: int = 0) -> None:
        """What the file holds once pays its way, and a little more. Names never do."""
        is_new = id(node) not in self._seen
        self._seen[id(node)] = node
        self._allowance += (nbytes // 2 if is_new else -nbytes) - text
        self.footprint += nbytes // 8 + text
        if self._allowance < 0:
            raise self._policy.exceeded("free_bytes", "what its tree repeats")
        self._policy.check_metadata(self.footprint, "its tree")

    def _keys(self, node: dict[Any, Any]) -> list[Any]:
        keys = list(node)
        if set(map(type, keys)) <= {str}:
            return keys
        plain: dict[object, None] = {}
        for position, key in enumerate(map(self._key, keys)):
            while key in plain:
                self._charge(node, _NODE_BYTES, len(str(key)))
                key = f"{key}#{position}"
            plain[key] = None
        return list(plain)

    def _key(self, key: Any, is_inner: bool = False) -> object:
        """A key must make a name, so an object is replaced by its description."""
        if type(key) is int and abs(key) > _LARGEST_KEY:
            raise DataLossError("a key in its tree is a number too large for a name")
        if is_inner:
            self._charge(None, 32, len(key) if isinstance(key, str | bytes) else 0)
        if type(key) in _SCALARS:
            return key
        if isinstance(key, tuple | frozenset):
            return type(key)(self._key(part, True) for part in key)
        if not isinstance(key, Opaque):
            return "tensor"
        if key.name in arrays.SCALARS and (array := arrays.array_of(key)) is not None:
            self._charge(None, array.nbytes)
            return array.item() if type(array.item()) in _SCALARS else str(array)
        shown = [arg for arg in (key.args or ())[:4] if type(arg) in (str, int)]
        self._charge(None, len(key.name))
        return key.name + "".join(f"({self._key(arg, True)})" for arg in shown)

    def _opaque(self, node: Opaque, name: str | None, depth: int) -> Any:
        if (tensor := _old_tensor(node)) is not None:
            return self.visit(tensor, name, depth + 1)
        if found := self._array(node):
            return self._leaf(name, found[0], found[1]) if found[1] else self._literal(found[0])
        if self._is_left_as_name(node):
            return {"kind": OPAQUE + node.name, "keys": [], "items": []}
        self._open.add(id(node))
        count = len(self.leaves)
        if modules.parts_of(node, self._scripts):
            kind, fields = "OrderedDict", dict(self._state_dict(node, "", depth))
        else:
            kind, fields = OPAQUE + node.name, node.fields()
        self._charge(None, 0, len(kind))
        structure = self._container(node, kind, list(fields), list(fields.values()), name, depth)
        self._open.remove(id(node))
        if id(node) in self._owners:
            self._owners[id(node)] = count == len(self.leaves)
        return structure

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
