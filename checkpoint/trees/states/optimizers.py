"""A torch optimizer's state, which torch itself would give to any parameter at that position."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from fsio.checkpoint.schema.dtypes import Shape
from fsio.checkpoint.schema.names import listed
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.trees import frameworks, notes
from fsio.checkpoint.trees.states import wrappers
from fsio.checkpoint.trees.states.holdings import is_of_torch
from fsio.checkpoint.trees.states.state import ABSENT, Make, State
from fsio.checkpoint.trees.states.stored import AsStored, children_of, is_container, leaf_name

_MOMENTS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"}
    | {"acc_delta", "grad_avg", "sum", "ax", "prev", "step_size", "variance"}
)
_LEAST_FILLED = 64 * 1024
_COPIED = AsStored("torch")
"""For a smaller tensor, which costs less to copy than to fill."""


class _Group(NamedTuple):
    """A stored group of parameters."""

    keys: list[Any]
    """Those of the parameters in the stored "state"."""
    names: list[str] | None
    is_scheduled: bool


class OptimizerState(State):
    """The owner may also be the state dict of an optimizer that has not taken a step."""

    def plan_state(self) -> Make:
        self.is_torchs = True
        self._parameters: dict[str, Any] = {}
        """The parameter that each stored tensor goes with, if that is known."""
        parts = children_of(self.name, self.node)
        is_dict = isinstance(self.owner, Mapping)
        live = [] if is_dict else getattr(self.owner, "param_groups", None)
        if live is None or not parts.keys() >= {"state", "param_groups"}:
            return super().plan_state()
        self._parameters = dict.fromkeys(self.stored.names_under(parts["state"][0]))
        groups = None if is_dict else self._read_groups(*parts["param_groups"])
        assert self.node is not None
        if groups is None or getattr(self.owner, "_optimizer_load_state_dict_pre_hooks", None):
            order = None
            pairs = dict(enumerate(parameter for group in live for parameter in group["params"]))
        else:
            order = self._order(groups, live)
            pairs = {
                groups[number].keys[place]: parameter
                for (number, places), group in zip(order, live, strict=False)
                for place, parameter in zip(places, group["params"], strict=False)
            }
        present = {}
        for key, (name, node) in children_of(*parts["state"]).items():
            if key in pairs and not _is_lazy(pairs[key]):
                present[key] = getattr(self.owner, "state", {}).get(pairs[key], {})
                self._parameters |= dict.fromkeys(self.stored.names_under(name), pairs[key])
                if order:
                    self._check_shapes(name, node, pairs[key])
        self.was_asked = True
        hint = self.owner if is_dict else {"state": present, "param_groups": live}
        make = self.visit(self.name, self.node, hint)

        def rearranged(leaves: Mapping[str, object]) -> object:
            state = make(leaves)
            if order and groups:
                state["param_groups"] = [
                    _reordered(state["param_groups"][number], groups[number], places, own)
                    for (number, places), own in zip(order, live, strict=True)
                ]
            return state

        return rearranged

    def _read_groups(self, name: str, node: Any) -> list[_Group] | None:
        """Returns None if they are not as torch lays them out."""
        found = [children_of(*child) for child in children_of(name, node).values()]
        if not found or node["kind"] != "list" or any("keys" not in n for n in node["items"]):
            return None
        lists = [[group.get(key, ("", "")) for key in ("params", "param_names")] for group in found]
        names = [[[n for n, _ in children_of(*part).values()] for part in pair] for pair in lists]
        wanted = [name for pair in names for part in pair for name in part]
        if not all(is_container(params[1]) for params, _ in lists):
            return None
        if not all(name in self.stored.tensors for name in wanted):
            return None
        values = self.stored.read(wanted)
        if not {int, str}.issuperset(map(type, values.values())):
            return None
        groups = []
        for group, (params, param_names) in zip(found, names, strict=True):
            keys = [values[name] for name in params]
            own = [values[name] for name in param_names] or keys  # DCP's keys are names.
            is_named = len(own) == len(keys) and {str}.issuperset(map(type, own))
            groups.append(
                _Group(keys, list(map(str, own)) if is_named else None, "initial_lr" in group)
            )
        return groups

    def _order(self, groups: list[_Group], live: list[Any]) -> list[tuple[int, list[int]]]:
        """Returns, for each live group, the stored one and each parameter's place in that."""
        where = repr(leaf_name(self.name))
        as_stored = [(number, list(range(len(group.keys)))) for number, group in enumerate(groups)]
        own = [list(group.get("param_names", ())) for group in live]
        sizes = [len(group["params"]) for group in live]
        if list(map(len, own)) == sizes and all(group.names is not None for group in groups):
            old, new = [n for g in groups for n in g.names or ()], [n for g in own for n in g]
            moved = wrappers.rewrapped(old, new)
            names = [[moved.get(name, name) for name in group.names or ()] for group in groups]
            if names != own:
                try:
                    return _by_name(names, own, any(group.is_scheduled for group in groups))
                except ValueError as error:
                    self.problems.append(f"{where} is an optimizer's state {error}")
                    return []
        if (counts := [len(group.keys) for group in groups]) != sizes:
            self.problems.append(f"{where} has groups of {counts} parameters, not {sizes}")
            return []
        return as_stored

    def _check_shapes(self, name: str, node: Any, parameter: Any) -> None:
        """Another library's moment may be projected, so it is wrong only if it is another's."""
        is_torchs = is_of_torch(type(self.owner).step)
        for key, (child, _) in children_of(name, node).items():
            stored = self.stored.tensors.get(child)
            shape = self._shape_of(key, tuple(parameter.shape))
            if stored is None or shape in (None, stored.shape) or not self.stored.is_chosen(child):
                continue
            if is_torchs or (key in _MOMENTS and any(p.shape == stored.shape for p in self._all())):
                self.problems.append(
                    f"{child!r} is stored as {stored.shape}, but its parameter needs {shape}"
                )

    def _all(self) -> list[Any]:
        every = (parameter for group in self.owner.param_groups for parameter in group["params"])
        return [parameter for parameter in every if not _is_lazy(parameter)]

    def _shape_of(self, key: object, shape: Shape) -> Shape | None:
        if key in ("d", "prev_flat_grad"):  # L-BFGS has one vector for all.
            return (sum(math.prod(p.shape) * (1 + p.is_complex()) for p in self._all()),)
        if key == "row_var":
            return (*shape[:-1], 1)
        if key == "col_var":
            return (*shape[:-2], 1, *shape[-1:])
        return shape if key in _MOMENTS else None

    def keep(self, name: str, hint: Any) -> Make:
        return lambda _: hint  # torch puts new tensors in place of its own.

    def want(self, name: str, leaf: object) -> Make:
        make = super().want(name, leaf)
        return (lambda leaves: _cloned(make(leaves))) if leaf is _COPIED else make

    def target(self, name: str, hint: Any) -> object:
        """Each tensor of the state gets memory of its own, as the next step writes to it."""
        if name not in self._parameters:
            return super().target(name, hint)
        folder, _, key = name.rpartition("/")
        node, stored = self.stored.node(folder), self.stored.tensors[name]
        if self.is_noted and not (isinstance(node, dict) and notes.owner(node, key)):
            return None
        own = None if hint is ABSENT else frameworks.adapt_if_possible(hint)
        if own and stored.shape and (own.shape, own.dtype) == (stored.shape, stored.dtype.numpy):
            return own
        parameter = self._parameters[name]
        if type(stored) is Range and stored.nbytes < _LEAST_FILLED and _is_plain(parameter):
            self.stored.admit(stored.nbytes)
            return _COPIED
        is_meta = parameter is not None and parameter.is_meta
        return self.room(name, None if is_meta else parameter, anywhere=True)

    def load(self, state: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner.update(state)
        elif any(p is not None and p.is_meta for p in self._parameters.values()):
            raise ValueError("its parameters are on the meta device; put their model before it")
        else:
            self.owner.load_state_dict(state)


def _is_plain(parameter: Any) -> bool:
    """Whether a new tensor on the host is placed and laid out as it is."""
    is_torchs = type(parameter) is sys.modules["torch"].nn.Parameter
    return is_torchs and parameter.is_cpu and not parameter.is_sparse and parameter.is_contiguous()


def _cloned(value: Any) -> object:
    return value.clone() if hasattr(value, "clone") else value


def _is_lazy(parameter: object) -> bool:
    """Such a parameter has no shape until its module is loaded."""
    return type(parameter).__name__ == "UninitializedParameter"


def _by_name(
    stored: list[list[str]], own: list[list[str]], is_scheduled: bool
) -> list[tuple[int, list[int]]]:
    """Does `_order` by name, or raises `ValueError` to say why that cannot be right."""
    old, new = ([name for group in side for name in group] for side in (stored, own))
    if unlike := sorted(set(old) ^ set(new)):
        raise ValueError(f"for other parameters; only one side has {listed(unlike)}")
    if not len(old) == len(new) == len(set(new)):
        raise ValueError("in another order, and its parameters' names repeat")
    numbers = {frozenset(group): number for number, group in enumerate(stored)}
    order = []
    for position, group in enumerate(own):
        number = position if stored[position : position + 1] == [group] else None
        if number is None and (number := numbers.get(frozenset(group))) is None:
            raise ValueError(f"with other groups; none has just {listed(group)}")
        if is_scheduled and number != position:
            raise ValueError("with its groups in another order, which its scheduler cannot follow")
        places = {name: place for place, name in enumerate(stored[number])}
        order.append((number, [places[name] for name in group]))
    return order


def _reordered(state: dict[str, Any], group: _Group, places: list[int], own: Any) -> object:
    names = {"param_names": own["param_names"]} if "param_names" in own else {}
    return state | {"params": [group.keys[place] for place in places]} | names
