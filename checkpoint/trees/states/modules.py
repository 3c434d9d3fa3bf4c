"""A torch module's state, read straight into the tensors that `load_state_dict` would copy to."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fsio.checkpoint.trees import containers, frameworks, notes
from fsio.checkpoint.trees.frameworks import torch_tensors
from fsio.checkpoint.trees.leaves import ARRAY
from fsio.checkpoint.trees.states import wrappers
from fsio.checkpoint.trees.states.holdings import is_of_torch, loading_code
from fsio.checkpoint.trees.states.state import ABSENT, Make, State, rekeyed
from fsio.checkpoint.trees.states.stored import AsStored, Cast, children_of
from fsio.checkpoint.trees.structures import child_names


class ModuleState(State):
    """A mismatch is found before anything changes, unless the module has code that may mend it."""

    takes_flat_files = True

    def plan_state(self) -> Make:
        self.is_torchs = True
        self._unfilled: dict[object, tuple[str, Any]] = {}
        """The key and the dtype of each meta tensor, by identity."""
        own = self.ask()
        node = self.node or self.stored.flat_node(self.name)
        if not (isinstance(own, Mapping) and isinstance(node, dict) and "keys" in node):
            return self.visit(self.name, node, own)
        self._find_own_code()
        children, renamed = children_of(self.name, node), rekeyed(node, list(own))
        others = set[str]().union(*notes.own_names(self.name, node))
        makers: dict[Any, Make] = {}
        for key, (label, (name, item)) in zip(renamed["keys"], children.items(), strict=True):
            mine = own.get(key, ABSENT)
            if mine is ABSENT and (name in others or not _is_under(key, self._mending)):
                continue
            if item != ARRAY or not _is_weight(key, mine):
                makers[key] = self.visit(name, item, mine, notes.owner(node, label))
            elif self.stored.is_chosen(name):
                makers[key] = self.want(name, self._weight(key, name, mine))
        versions = renamed.get("versions")
        if versions is None and node["kind"] == "OrderedDict" and not self.is_noted:
            versions = containers.versions_of(own)  # The first release kept none.
        self._plan_missing(own, makers)

        def make(leaves: Mapping[str, object]) -> object:
            made = ((key, make(leaves)) for key, make in makers.items())
            state = OrderedDict(entry for entry in made if entry[1] is not ABSENT)
            containers.note_versions(state, versions)
            return state

        return make

    def _find_own_code(self) -> None:
        """Notes the modules that may accept what does not match, or change what does."""
        self._mending: set[str] = set()
        self._changing: set[str] = set()
        for path, module in self.owner.named_modules(remove_duplicate=False):
            code = loading_code(module, is_root=not path)
            if code or module._load_state_dict_post_hooks:
                prefix = ".".join(part for part in path.split(".") if part not in wrappers.HIDDEN)
                self._mending.add(prefix)
                if not all(map(is_of_torch, code)):  # torch's own only renames and resizes.
                    self._changing.add(prefix)

    def _weight(self, key: str, name: str, mine: Any) -> object:
        stored, own = self.stored.tensors[name], frameworks.adapt_if_possible(mine)
        if own is None:
            return AsStored("torch")
        if own.shape != stored.shape:
            is_boxed_scalar = (own.shape, stored.shape) == ((), (1,))
            if not (is_boxed_scalar or _is_under(key, self._mending)):
                self.problems.append(f"{name!r} is stored as {stored.shape}, not {own.shape}")
            return AsStored("torch")
        if mine.is_meta and own.boxes is None:
            self._unfilled[own.identity()] = key, mine.dtype
            return AsStored("torch")
        if _is_under(key, self._changing):
            return AsStored("torch") if own.boxes is None else self.room(name, mine, False)
        if own.dtype != stored.dtype.numpy and torch_tensors.dtype_of(stored.dtype):
            return Cast(own, is_checked=False)
        return own

    def _plan_missing(self, own: Mapping[Any, Any], makers: dict[Any, Make]) -> None:
        missing = {key: value for key, value in own.items() if key not in makers}
        tied = frameworks.twins(missing, {key: own[key] for key in makers if key in own})
        for (key, value), name in zip(
            missing.items(), child_names(self.name, missing), strict=True
        ):
            if key in tied:
                makers[key] = makers[tied[key]]
            elif not self.stored.is_chosen(name):
                makers[key] = self.keep(name, value)
            elif not _is_under(key, self._mending):
                self.want(name, value)

    def load(self, state: Any) -> None:
        values, taken = {}, set()
        for identity, (key, dtype) in self._unfilled.items():
            is_taken = state[key].data_ptr() in taken  # The file ties it, and the model not.
            values[identity] = state[key].detach().to(dtype, copy=is_taken)
            taken.add(values[identity].data_ptr())
        if values:
            self.holdings.leave_meta(values)
        self.owner.load_state_dict(state)


def _is_weight(key: object, value: object) -> bool:
    return isinstance(value, torch.Tensor) and not str(key).endswith("_extra_state")


def _is_under(key: object, prefixes: Iterable[str]) -> bool:
    path = str(key)
    while prefixes and path:
        if (path := path.rpartition(".")[0]) in prefixes:
            return True
    return False
