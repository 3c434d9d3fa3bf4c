"""Changes some of an object's tensors through its `load_state_dict`, and none of the others."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fsio.checkpoint.trees import frameworks
from fsio.checkpoint.trees.states.holdings import Holdings


@contextlib.contextmanager
def unchanged(tensors: Iterable[Any]) -> Iterator[None]:
    """Undoes whatever is done to those torch tensors meanwhile."""
    copies = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, copy in copies:
            with sys.modules["torch"].inference_mode():
                tensor.detach().copy_(copy)


class Patch:
    """A template's `leaves`, where the objects that are their `owners` take only some anew."""

    def __init__(self, leaves: Mapping[str, Any], owners: Mapping[str, object]) -> None:
        self._leaves = leaves
        distinct = {id(owner): owner for owner in owners.values()}
        holdings = {key: Holdings(owner) for key, owner in distinct.items()}
        self._holdings = {name: holdings[id(owner)] for name, owner in owners.items()}
        self._stand_ins: dict[object, Any] = {}

    def target(self, name: str) -> object:
        """Returns what to fill: the leaf, unless it has no memory or loading code may change it."""
        leaf, holdings = self._leaves[name], self._holdings.get(name)
        if not (holdings and (identity := frameworks.torch_identity(leaf))):
            return leaf
        if type(leaf) is sys.modules["torch"].Tensor and leaf.is_meta:
            new = leaf.new_empty(leaf.shape, device="cpu")
        elif holdings.exposes(leaf):
            new = sys.modules["torch"].empty_like(leaf)
        else:
            return leaf
        return self._stand_ins.setdefault(identity, new)

    @contextlib.contextmanager
    def applying(self, values: Mapping[str, object]) -> Iterator[dict[str, object]]:
        """Gives the leaves to rebuild the template with, and sees that just `values` change."""
        filled = {frameworks.torch_identity(self._leaves[name]) for name in values}
        touched = {self._holdings[name] for name in values if name in self._holdings}
        kept = {
            name: leaf
            for name, leaf in self._leaves.items()
            if self._holdings.get(name) in touched
            and self._holdings[name].exposes(leaf)
            and frameworks.torch_identity(leaf) not in filled
        }
        for holdings in touched if self._stand_ins else ():
            holdings.leave_meta({k: new for k, new in self._stand_ins.items() if k in filled})
        with unchanged(self._holdings[name].behind(name, leaf) for name, leaf in kept.items()):
            yield {name: leaf.detach().clone() for name, leaf in kept.items()} | dict(values)
