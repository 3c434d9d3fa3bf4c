"""The table of layers, and what the function of each is given.

A layer's function takes a `Site`, then the arguments of the layer's call, and then its settings as
keyword-only parameters. Their defaults are what an absent setting meant, and their annotations say
which values are implemented. Any other setting or value is refused.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import UnionType
from typing import Any, Literal, Protocol, TypeVar, Union, get_args, get_origin

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.runtime.core.values import VariableCell
from fsio.runtime.kernels.common import DType
from fsio.runtime.loading.keras import activations
from fsio.runtime.loading.keras.config import Era, Layer, Weight
from fsio.runtime.loading.keras.symbols import FLOAT32, Builder, Symbol, dtype_named, is_float

F = TypeVar("F", bound=Callable[..., Any])
Sizes = int | list[int]
Format = Literal["channels_last", "channels_first", None]

# These say how to train a layer, or repeat what its inputs say.
_WITHOUT_EFFECT = re.compile(
    r"name|trainable|dtype|seed|dynamic|autocast|batch_(input_)?shape|input_(dim|length|shape)"
    r"|(recurrent_)?dropout|lora_(rank|alpha)|bounding_box_format"
    r"|\w+_(initializer|regularizer|constraint)"
)


@dataclass(frozen=True)
class Kind:
    """One class of layer."""

    function: Callable[..., Any]
    keeps_mask_since: int | None
    """The first Keras in which its output has its input's mask."""
    casts: bool
    """Whether floats are brought to the type of its policy."""
    ignore: re.Pattern[str]

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def settings(self) -> dict[str, Any]:
        found = self.parameters.items()
        return {name: p.annotation for name, p in found if p.kind is p.KEYWORD_ONLY}

    def refusals(self, config: Mapping[str, Any]) -> Iterator[str]:
        """Yields the settings that are not implemented, and those that are missing."""
        for name in self.settings.keys() - config.keys():
            if self.parameters[name].default is inspect.Parameter.empty:
                yield f"no {name}"
        for name, value in config.items():
            if name in self.settings:
                is_known = _fits(value, self.settings[name])
            else:
                is_known = bool(_WITHOUT_EFFECT.fullmatch(name) or self.ignore.fullmatch(name))
            if not is_known:
                yield f"{name[:80]}={repr(value)[:80]}"


def _fits(value: Any, annotation: Any) -> bool:
    origin, options = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return not isinstance(value, np.ndarray) and value in options
    if origin in (Union, UnionType):
        return any(_fits(value, option) for option in options)
    if origin is list:
        return isinstance(value, list) and all(_fits(item, options[0]) for item in value)
    if annotation in (int, bool):
        return isinstance(value, int) and abs(value) < 1 << 31
    if annotation is float:
        return isinstance(value, int | float) or (isinstance(value, np.ndarray) and not value.ndim)
    return annotation is Any or isinstance(value, annotation or type(None))


KINDS: dict[str, Kind] = {}
"""By the name of the class. Importing `layers` fills it."""


def layer(
    names: str, *, keeps_mask: bool = False, since: int = 1, casts: bool = True, ignore: str = ""
) -> Callable[[F], F]:
    """Makes a function that of some classes. `#` in a name stands for 1, 2 and 3.

    `since` is the first Keras in which it keeps a mask. `ignore` is a pattern for the settings that
    cannot change the result.
    """

    def register(function: F) -> F:
        kind = Kind(function, since if keeps_mask else None, casts, re.compile(ignore))
        KINDS.update({n.replace("#", rank): kind for n in names.split() for rank in "123"})
        return function

    return register


class Construction(Protocol):
    """What layers need of the model that is being built."""

    graph: Builder
    era: Era
    custom: Mapping[str, Callable[..., Any]]

    def apply(self, layer: Layer, /, *arguments: Any, **keywords: Any) -> Any: ...
    def asset(self, layer: Layer, name: str) -> bytes | None: ...
    def stored_values(self, layer: Layer) -> list[Array]: ...
    def state(self, layer: Layer, name: str, shape: Any, dtype: DType) -> tuple[Symbol, Symbol]: ...


class Site:
    """One layer, in the model that is being built."""

    def __init__(self, model: Construction, layer: Layer) -> None:
        self.model, self.graph, self.era, self.layer = model, model.graph, model.era, layer
        self.compute_dtype, self._variable_dtype = _policy(layer.config.get("dtype"))
        self.dtype = np.promote_types(self.compute_dtype, FLOAT32)
        """What it works in. Narrow floats are only for what goes in and what comes out."""

    @property
    def rank(self) -> int:
        """The number in a name such as `Conv2D`."""
        return int(re.findall(r"(\d)D", self.layer.kind)[0])

    def sizes(self, value: Any) -> list[Any]:
        """Returns a setting for each spatial axis."""
        sizes = value if isinstance(value, list) else [value] * self.rank
        if len(sizes) != self.rank:
            raise ValueError(f"{value} is not {self.rank} sizes")
        return sizes

    def weight(
        self, name: str, shape: Sequence[Any], *, trainable: bool = True, holder: str = ""
    ) -> Symbol:
        """Returns a weight. Ask for them in the order in which Keras makes them."""
        weights, name = self.layer.weights, f"{holder}/{name}".lstrip("/")
        if name not in weights:
            cell = VariableCell(self.graph.scope + name)
            cell.trainable = trainable and bool(self.layer.config.get("trainable", True))
            _, symbol = self.graph.variable(cell, self._variable_dtype, tuple(shape))
            weights[name] = Weight(tuple(shape), trainable, holder, symbol.astype(self.dtype), cell)
        weight = weights[name]
        assert weight.symbol is not None
        return weight.symbol

    def skip(self, *names: str) -> None:
        """Passes over weights that only training uses."""
        self.layer.weights.update({name: Weight((), False, "") for name in names})

    def activation(self, described: Any) -> Callable[[Symbol], Symbol]:
        """Returns the function that a setting names."""
        if isinstance(described, Layer):
            return lambda x: self.model.apply(described, x).astype(x.dtype)
        function = activation_named(described, self.era, self.model.custom)
        if function is None:
            raise NotImplementedError(f"activation={repr(described)[:80]}")
        return function


def activation_named(
    described: Any, era: Era, custom: Mapping[str, Callable[..., Any]]
) -> Callable[..., Any] | None:
    if isinstance(described, dict) and described.get("class_name") == "function":
        name, module = described["config"], described.get("module") or "keras"
        own = custom.get(name) or custom.get(name.rpartition(">")[2])
        if own or not module.startswith(("keras", "tf_keras", "tensorflow", "builtins")):
            return own
        described = name
    if not isinstance(described, str | None):
        return None
    old = activations.BEFORE_KERAS_3 if era.major < 3 else {}
    name = described or "linear"
    return custom.get(name) or old.get(name) or activations.ACTIVATIONS.get(name)


def _policy(described: Any) -> tuple[DType, DType]:
    """Returns the types of a layer's results and of its variables."""
    name = described["config"]["name"] if isinstance(described, dict) else described or "float32"
    if name.startswith("mixed_"):
        return dtype_named(name.removeprefix("mixed_")), FLOAT32
    dtype = dtype_named(name)
    return (dtype, dtype) if is_float(dtype) else (FLOAT32, FLOAT32)
