"""The stored state of one object: what to read for it, and how to hand it over.

The object's present state says nothing of what it accepts. It only gives hints: the classes of
containers, which a file cannot make, and the tensors that can be filled or show where to put one.
"""

import contextlib
import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.schema.table import Sliced
from fsio.checkpoint.trees import containers, enums, frameworks, notes, records, structures
from fsio.checkpoint.trees.frameworks.foreign import Foreign
from fsio.checkpoint.trees.leaves import ARRAY
from fsio.checkpoint.trees.notes import Node
from fsio.checkpoint.trees.opaque import OPAQUE, StandIn
from fsio.checkpoint.trees.states import patches, wrappers
from fsio.checkpoint.trees.states.holdings import Holdings, is_of_torch
from fsio.checkpoint.trees.states.stored import AsStored, StoredTree, children_of, leaf_name
from fsio.errors import InvalidArgumentError
from fsio.plugin import MIB

Make = Callable[[Mapping[str, object]], Any]
"""Given the restored leaves by name, returns a part of the state."""

ABSENT: Any = object()


class State:
    """Any object's. Call `plan`, restore the `leaves`, then call `finish`."""

    takes_flat_files = False

    def __init__(self, owner: Any, name: str | None, stored: StoredTree) -> None:
        self.owner = owner
        self.name = name
        self.stored = stored
        self.leaves: dict[str, object] = {}
        self.problems: list[str] = []
        self.node = stored.node(name)
        self.is_noted = any("arrays" in node for _, node in notes.walk(self.node))
        """Whether the file says whose each array was."""
        self.was_asked = False
        self.is_torchs = False
        self._kept: list[object] = []
        self._make: Make = lambda _: None

    @cached_property
    def holdings(self) -> Holdings:
        return Holdings(self.owner)

    def plan(self) -> None:
        """Chooses the `leaves`, and notes any `problems`."""
        self._make = self.plan_state()

    def plan_state(self) -> Make:
        assert self.node is not None
        hint = self.ask() if self._needs_asking() else ABSENT
        if self.node == ARRAY and self.name is not None:
            return self._visit_lone(self.name, hint)
        self.is_torchs |= not self.is_noted and "torch" in self.holdings.frameworks
        return self.visit(self.name, self.node, _attributes(self.owner) if hint is ABSENT else hint)

    def _visit_lone(self, name: str, hint: Any) -> Make:
        """A state that is one array has its notes in the container that the object is in."""
        parent, key = self.stored.parent(name)
        self.is_noted = "arrays" in parent
        make = self.visit(name, ARRAY, hint, notes.owner(parent, key))
        return lambda leaves: notes.with_grad(parent, key, make(leaves))

    def _needs_asking(self) -> bool:
        """Asking can start a data loader, so it is kept for where the file is not enough."""
        names = self.stored.names_under(self.name)
        if not all(map(self.stored.is_chosen, names)):
            return True
        tensors = [self.stored.tensors[name] for name in names]
        weights = [t for t in tensors if t.shape and t.dtype.family == "floating-point"]
        if self.is_torchs or Sliced in map(type, weights):
            return True
        if self.holdings.has_iterable:
            return False
        if is_of_torch(self.owner.state_dict) or Sliced in map(type, tensors):
            return True
        if any("typed" in node or "own" in node for _, node in notes.walk(self.node)):
            return True
        return sum(t.nbytes for t in weights) >= MIB or bool(weights and self.holdings.frameworks)

    def ask(self) -> Any:
        """Returns the present state, or `ABSENT`: an object that is new need not have any."""
        with contextlib.suppress(Exception):
            state = self.owner.state_dict()
            self.was_asked = True
            return state
        return ABSENT

    def visit(
        self, name: str | None, node: Structure, hint: Any, framework: str | None = None
    ) -> Make:
        """Plans one part of the state. `framework` is the one that its container names for it."""
        if node == structures.NONE:
            return lambda _: None
        if isinstance(node, dict) and "items" in node:
            return self._visit_container(name, node, hint)
        name = leaf_name(name)
        if not self.stored.is_chosen(name):
            return self.keep(name, hint)
        if node == enums.KIND:
            make = self.want(name, AsStored())
            return lambda leaves: enums.required(name, make(leaves), hint)
        if not (framework or self.is_noted or isinstance(hint, np.ndarray)):
            framework = frameworks.owner(type(hint)) or ("torch" if self.is_torchs else None)
        target = self.target(name, hint) if node == ARRAY else None
        return self.want(name, AsStored(framework) if target is None else target)

    def want(self, name: str, leaf: object) -> Make:
        """Asks for a tensor to be restored as it would be for `leaf` in a template."""
        self.leaves[name] = leaf
        return operator.itemgetter(name)

    def keep(self, name: str, hint: Any) -> Make:
        """Hands a leaf that is not to change back to the object."""
        if not (self.was_asked and self.holdings.exposes(hint)):
            return lambda _: hint
        self._kept.append(self.holdings.behind(name, hint))
        return lambda _: hint.detach().clone()

    def target(self, name: str, hint: Any) -> object:
        """Returns the leaf to fill, or None for a new one on the host.

        `load_state_dict` may clear or drop what it has, so only a model's weights are filled.
        """
        stored, own = self.stored.tensors[name], None
        is_tensor = frameworks.owner(type(hint)) == "torch"
        if (self.was_asked or is_tensor) and not isinstance(hint, np.ndarray):
            own = frameworks.adapt_if_possible(hint)
        if own is None:
            return None
        if self.was_asked and (own.shape, own.dtype) == (stored.shape, stored.dtype.numpy):
            if not is_tensor:
                return hint if own.is_placed or not own.takes_parts else None
            is_worth_it = own.is_placed or stored.nbytes >= MIB
            if is_worth_it and not self.holdings.exposes(hint) and _can_fill(own):
                return hint
        return self.room(name, hint, anywhere=False) if own.is_placed and is_tensor else None

    def room(self, name: str, neighbour: Any, anywhere: bool) -> object:
        """Returns a new torch tensor for a stored one, as `torch_tensors.blank` places it."""
        from fsio.checkpoint.trees.frameworks import torch_tensors

        stored = self.stored.tensors[name]
        self.stored.admit(stored.nbytes)
        return torch_tensors.blank(stored, neighbour, "cpu" if anywhere else neighbour.device)

    def _visit_container(self, name: str | None, node: Node, hint: Any) -> Make:
        if node["kind"].startswith(OPAQUE):
            pickled = node["kind"].removeprefix(OPAQUE)
            if pickled == "builtins.getattr" and self._is_owner(f"{name}/args/0"):
                self.leaves |= dict.fromkeys(self.stored.names_under(name), AsStored())
                return lambda _: hint if callable(hint) else ABSENT  # Its methods are its own.
            self.problems.append(f"{leaf_name(name)!r} is a pickled {pickled:.200}, never built")
        if containers.is_stateful(hint):
            hint = _attributes(hint)
        parts = None if hint is ABSENT else containers.take_apart(hint)
        hints = {} if parts is None else _by_label(parts)
        if "own" in node and "keys" in node:
            node = _of_one_rank(node, hints)
        children = children_of(name, node)
        if self.was_asked and "keys" in node and isinstance(hint, Mapping):
            node = rekeyed(node, list(hints))
        labels = structures.parts_of(node)[1]
        makers = [
            self.visit(child, item, hints.get(str(label), ABSENT), notes.owner(node, key))
            for label, (key, (child, item)) in zip(labels, children.items(), strict=True)
        ]
        is_retyped = parts is not None and (self.was_asked or "typed" in node)

        def make(leaves: Mapping[str, object]) -> object:
            values = [make(leaves) for make in makers]
            if "grads" in node:
                values = [
                    notes.with_grad(node, *pair) for pair in zip(children, values, strict=True)
                ]
            made: Any = structures.assembled(node, [None if v is ABSENT else v for v in values])
            if isinstance(made, dict):
                for key in itertools.compress(list(made), (v is ABSENT for v in values)):
                    del made[key]
            if "spelled" in node and isinstance(made, dict):
                _require_enums(leaf_name(name), made)
            by_label = dict(zip(map(str, labels), values, strict=True))
            if is_retyped and parts is not None and type(made) is not type(hint):
                made = _retyped(made, hint, parts, by_label)
            return (
                records.remade(node["typed"], node.get("keys"), made) if "typed" in node else made
            )

        return make

    def _is_owner(self, name: str) -> bool:
        node, own = self.stored.node(name), records.name_of(self.owner).replace(":", ".")
        return isinstance(node, dict) and node.get("kind") == OPAQUE + own

    def finish(self, leaves: Mapping[str, object], in_place: bool) -> object:
        """Returns the state, or with `in_place` the object that has loaded it."""
        state = self._make(leaves)
        if not in_place:
            return state
        with refusals(self.owner, self.name), patches.unchanged(self._kept):
            self.load(state)
        return self.owner

    def load(self, state: Any) -> None:
        self.owner.load_state_dict(state)


@contextlib.contextmanager
def refusals(owner: object, name: str | None) -> Iterator[None]:
    """Whatever an object raises is a mismatch. It must never read as damage, or as no file."""
    try:
        yield
    except Exception as error:
        who = type(owner).__name__ + ("" if name is None else f" at {name!r}")
        cause = f"{type(error).__name__}: {error}"
        advice = "checkpoint.warm_start fills what fits"
        raise InvalidArgumentError(f"the {who} refused its state ({advice}): {cause}") from error


def rekeyed(node: Node, own_keys: list[Any]) -> Node:
    """Returns a stored state dict with the wrappers that `own_keys` have, in place of its own."""
    labels = node["keys"]
    if not {str}.issuperset(map(type, [*labels, *own_keys])):
        return node
    if not (moved := wrappers.rewrapped(labels, own_keys)):
        return node
    node = node | {"keys": [moved.get(label, label) for label in labels]}
    if isinstance(versions := node.get("versions"), dict):
        in_order = sorted(versions, key=moved.__contains__)  # A module wins over its old wrapper.
        node["versions"] = {moved.get(prefix, prefix): versions[prefix] for prefix in in_order}
    return node


def _of_one_rank(node: Node, own: Mapping[str, object]) -> Node:
    """Leaves out the other ranks' own keys, if the object's are those of one rank."""
    ranks = notes.own_names(None, node)
    anyones = set[str]().union(*ranks)
    if not (mine := anyones & own.keys()) or mine not in ranks:
        return node
    is_kept = [str(key) in mine or str(key) not in anyones for key in node["keys"]]
    return node | {
        part: list(itertools.compress(node[part], is_kept)) for part in ("keys", "items")
    }


def _require_enums(name: str, made: dict[Any, Any]) -> None:
    """Puts members in place of the keys that stand for them."""
    entries = list(made.items())
    made.clear()
    for key, value in entries:
        is_member = isinstance(key, StandIn) and key.stored[0] == enums.KIND
        made[enums.required(name, key, None) if is_member else key] = value


def _can_fill(own: Foreign) -> bool:
    try:
        return own.memory() is not None or own.is_placed
    except InvalidArgumentError:
        return False


def _attributes(owner: object) -> dict[str, object]:
    """A state is mostly made of attributes, and looking at those runs no code."""
    found = getattr(owner, "__dict__", {})
    return {name.lstrip("_"): value for name, value in found.items()} | dict(found)


def _by_label(parts: containers.Parts) -> dict[str, object]:
    labels = map(str, parts.keys or range(len(parts.values)))
    return dict(zip(labels, parts.values, strict=True))


def _retyped(made: Any, hint: Any, parts: containers.Parts, values: dict[str, object]) -> object:
    """Gives a plain container the class of `hint`, if it could have been saved from one."""
    if type(made).__name__ not in containers.PLAIN or type(hint).__name__ in containers.PLAIN:
        return made
    if isinstance(hint, dict | list) and isinstance(made, dict if parts.keys is not None else list):
        own: Any = copy.copy(hint)
        own.clear()
        (own.update if isinstance(made, dict) else own.extend)(made)
        return own
    if parts.kind == type(made).__name__ and values.keys() == (labels := _by_label(parts)).keys():
        return containers.with_values(hint, parts, [values[k] for k in labels], in_place=False)
    return made
