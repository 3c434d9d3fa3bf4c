"""What an object holds, as far as its nearest attributes show. Looking at those runs no code."""

import itertools
import sys
from collections import deque
from collections.abc import Mapping
from functools import cached_property
from types import ModuleType
from typing import Any

from fsio.checkpoint.trees import containers, frameworks
from fsio.checkpoint.trees.frameworks.shards import Shard

_MOST_SEARCHED = 2000
_MOST_MEMBERS = 50


class Holdings:
    """The search does not enter torch's modules and optimizers."""

    def __init__(self, owner: object) -> None:
        self.frameworks: set[str | None] = set()
        """Those whose tensors or models it has. None stands for any other."""
        self.has_iterable = False
        """Whether it is, or has, something like a data loader."""
        self._owner = owner
        self._models: list[Any] = []
        self._tensors: list[object] = []
        torch, waiting, seen = sys.modules.get("torch"), deque([owner]), set[int]()
        while waiting and len(seen) < _MOST_SEARCHED:
            if id(value := waiting.popleft()) in seen:
                continue
            seen.add(id(value))
            if torch and isinstance(value, torch.nn.Module | torch.optim.Optimizer):
                self.frameworks.add("torch")
                self._models.append(value)
            elif framework := frameworks.owner(type(value)):
                self.frameworks.add(framework)
                self._tensors.append(value)
            elif hasattr(type(value), "assign") or isinstance(value, Shard):
                self.frameworks.add(None)
            elif isinstance(value, dict | list | tuple):
                members = value.values() if isinstance(value, dict) else value
                waiting += itertools.islice(members, _MOST_MEMBERS)
            elif not isinstance(value, type | ModuleType):
                self.has_iterable |= containers.is_stateful(value) and _is_iterable(value)
                waiting += getattr(value, "__dict__", {}).values()

    @cached_property
    def _in_models(self) -> dict[object, list[tuple[Any, bool]]]:
        """Their tensors by identity, each with whether only torch's own loading code sees it."""
        found: dict[object, list[tuple[Any, bool]]] = {}
        pending = [(model, True) for model in self._models]
        while pending:
            model, is_safe = pending.pop()
            if hasattr(model, "named_modules"):
                code = *loading_code(model, True), *model._load_state_dict_post_hooks.values()
                is_safe = is_safe and all(map(is_of_torch, code))
                pending += ((child, is_safe) for child in model.children())
                tensors = [*model.parameters(recurse=False), *model.buffers(recurse=False)]
            else:
                moments = getattr(model, "state", {}).values()
                tensors = [t for own in moments if isinstance(own, dict) for t in own.values()]
            for tensor in tensors:
                found.setdefault(frameworks.torch_identity(tensor), []).append((tensor, is_safe))
        for tensor in self._tensors:
            found.setdefault(frameworks.torch_identity(tensor), []).append((tensor, False))
        return found

    def exposes(self, leaf: Any) -> bool:
        """Whether it is a torch tensor with values that any but torch's own loading code may see.

        Such code may change it, clear it before it reads the state, or drop one that is shared.
        """
        if not (identity := frameworks.torch_identity(leaf)) or leaf.is_meta:
            return False
        return not all(is_safe for _, is_safe in self._in_models.get(identity, [(leaf, False)]))

    def behind(self, name: str, leaf: object) -> object:
        """Returns the leaf, or the module's own tensor if its state dict has only a copy."""
        found: Any = self._owner
        for part in name.rpartition("/")[2].split("."):
            found = getattr(found, part, None)
        is_copy = frameworks.torch_identity(leaf) not in self._in_models
        return found if is_copy and frameworks.torch_identity(found) else leaf

    def leave_meta(self, values: Mapping[object, Any]) -> None:
        """Gives memory to the meta tensors with those identities, which torch would skip.

        Each stays the same object, for ties and optimizers.
        """
        from fsio.checkpoint.trees.frameworks import torch_tensors

        for identity, value in values.items():
            holders = self._in_models.get(identity, [])
            if olds := {id(old): old for old, _ in holders if old.is_meta}:
                new = value if all(is_safe for _, is_safe in holders) else value.clone()
                for old in olds.values():
                    torch_tensors.swap_in(old, new)


def _is_iterable(value: object) -> bool:
    return hasattr(type(value), "__iter__") or hasattr(type(value), "__next__")


def is_of_torch(code: object) -> bool:
    """Whether a function or a class is one of torch's own."""
    return str(getattr(code, "__module__", "")).startswith("torch.")


def loading_code(module: Any, is_root: bool) -> list[object]:
    """Returns the hooks and the replaced methods that see a module's state before it is copied."""
    base = sys.modules["torch"].nn.Module
    code = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    for method in ["_load_from_state_dict"] + ["load_state_dict"] * is_root:
        found = vars(module).get(method) or getattr(type(module), method)
        if found is not getattr(base, method):
            code.append(found)
    return code
