"""What an object holds, as far as its nearest attributes show. Looking at those runs no code."""

import itertools
import sys
from collections import deque
from collections.abc import Iterable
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
    def weights(self) -> set[object]:
        """The identities of the tensors that only torch's own loading code will see.

        Other code may clear a tensor before it reads the state, or drop one that it shares.
        """
        found: list[object] = []
        for model in self._models:
            if not hasattr(model, "named_modules"):
                moments = getattr(model, "state", {}).values()
                found += (t for own in moments if isinstance(own, dict) for t in own.values())
            elif all(is_of_torch(code) for m in model.modules() for code in loading_code(m, True)):
                found += *model.parameters(), *model.buffers()
        return _identities(found) - _identities(self._tensors)


def _is_iterable(value: object) -> bool:
    return hasattr(type(value), "__iter__") or hasattr(type(value), "__next__")


def _identities(leaves: Iterable[object]) -> set[object]:
    tensors = (leaf for leaf in leaves if frameworks.owner(type(leaf)) == "torch")
    return {own.identity() for own in map(frameworks.adapt_if_possible, tensors) if own}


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
