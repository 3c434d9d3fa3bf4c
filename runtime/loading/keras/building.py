"""Calls a model's layers on symbols, which leaves its graph."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import DataLossError, Error, InvalidArgumentError, UnimplementedError
from fsio.runtime.core import budgets
from fsio.runtime.core.values import VariableCell
from fsio.runtime.kernels.common import DType
from fsio.runtime.loading.keras import weights
from fsio.runtime.loading.keras.config import (
    MODELS,
    Era,
    Layer,
    Reference,
    leaves,
    mapped,
    references,
)
from fsio.runtime.loading.keras.files import Bundle, Weights
from fsio.runtime.loading.keras.layers import operations
from fsio.runtime.loading.keras.shapes import Shape
from fsio.runtime.loading.keras.symbols import BOOL, Builder, Symbol, is_float
from fsio.runtime.loading.keras.table import KINDS, Kind, Site, activation_named
from fsio.runtime.loading.model_file import CustomObjects

_CHAINS = ("Sequential", "Pipeline")
_MISTAKES = (
    *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError, AssertionError),
    *(RecursionError, StopIteration),
)


@contextmanager
def blaming(what: object) -> Iterator[None]:
    """Nothing in JSON makes a config's parts agree, so Python's errors mean that they do not."""
    try:
        yield
    except Error:
        raise
    except NotImplementedError as error:
        raise UnimplementedError(f"{what} with {error}") from None
    except _MISTAKES as error:
        problem = f"{type(error).__name__}: {str(error)[:200]}"
        raise DataLossError(f"{what} makes no sense as it is described ({problem})") from error


def _kind(layer: Layer) -> Kind | None:
    if layer.kind.startswith("ops."):
        return KINDS["ops"] if operations.function_of(layer) else None
    return KINDS.get(layer.kind)


class Construction:
    """A model on its way to being a graph."""

    def __init__(
        self, era: Era, custom: CustomObjects, stored: Weights | None, bundle: Bundle | None
    ) -> None:
        self.graph, self.era, self.custom = Builder(), era, custom
        self._states: set[tuple[Layer, str]] = set()
        self._stored, self._bundle = stored, bundle

    def refusals(self, model: Layer) -> list[str]:
        """Returns all that can be seen to stand in the way, without building anything."""
        found = []
        for layer in model.walk():
            with blaming(layer):
                layer.is_custom = layer is not model and self._supplied(layer) is not None
                if not layer.is_custom:
                    found += self._refusals(layer)
        policy = budgets.current().policy
        if _calls_made(model, {}) > policy.max_graph_nodes:
            raise policy.exceeded("max_graph_nodes", "the number of calls of this model's layers")
        return found

    def _refusals(self, layer: Layer) -> list[str]:
        if layer.kind == "InputLayer":
            return [
                f"{layer} with {key}=True" for key in ("sparse", "ragged") if layer.config.get(key)
            ]
        if layer.kind in (*MODELS, *_CHAINS) and layer.inner:
            return []
        if (kind := _kind(layer)) is None:
            return [str(layer)]
        problems = [*kind.refusals(layer.config), operations.refusal(layer) or ""]
        for key in (
            kind.settings.keys() & layer.config.keys() & {"activation", "recurrent_activation"}
        ):
            value = layer.config[key]
            if not isinstance(value, Layer) and not activation_named(value, self.era, self.custom):
                problems.append(f"{key}={repr(value)[:80]}")
        return [f"{layer} with {problem}" for problem in problems if problem]

    def _supplied(self, layer: Layer) -> Callable[..., Any] | None:
        names: list[Any] = [
            layer.name,
            layer.kind,
            layer.kind.rpartition(".")[2].rpartition(">")[2],
        ]
        if layer.kind == "Lambda":
            function = layer.config.get("function")
            names.append(function.get("config") if isinstance(function, dict) else function)
        return next(
            (self.custom[n] for n in names if isinstance(n, str) and n in self.custom), None
        )

    def apply(self, layer: Layer, /, *arguments: Any, **keywords: Any) -> Any:
        """Adds one call of a layer, and returns its outputs."""
        self.graph.charge()
        outer = self.graph.scope
        self.graph.scope += f"{layer.name[:200]}/"
        with blaming(layer):
            if keywords.pop("training", None):
                self._refuse_training(layer)
            if layer.is_custom:
                outputs = self._custom(layer, arguments, keywords)
            elif layer.inner and layer.kind in (*MODELS, *_CHAINS):
                outputs = self.run(layer, *arguments, **keywords)
            else:
                outputs = self._built_in(layer, arguments, keywords)
        self.graph.scope = outer
        return outputs

    def _refuse_training(self, layer: Layer) -> None:
        """Keras stores `training=True` where a model insists on it, as for Monte Carlo dropout."""
        # Keras 3 also stores it for augmentations, whose default it is, and overrides it later.
        prefixes = ("Gaussian", "Stochastic", *["Random"] * (self.era.major < 3))
        for each in layer.walk():
            config = each.config
            is_random = any(config.get(key) for key in ("rate", "dropout", "recurrent_dropout"))
            uses_batch = "BatchNorm" in each.kind and config.get("trainable", True)
            if is_random or uses_batch or each.kind.startswith(prefixes):
                raise NotImplementedError("training=True")

    def _built_in(self, layer: Layer, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        kind = _kind(layer)
        assert kind
        site = Site(self, Layer("", "", {}) if kind is KINDS["ops"] else layer)
        site.layer = layer
        if "keywords" not in kind.parameters:
            given = {k: v for k, v in keywords.items() if any(x is not None for x in leaves(v))}
            if "mask" not in kind.parameters and kind.keeps_mask_since:
                given.pop("mask", None)
            if unknown := given.keys() - (kind.parameters.keys() - kind.settings.keys()):
                if not arguments and len(unknown) == 1:  # The inputs were passed by name.
                    arguments = [given.pop(unknown.pop())]
                else:
                    raise NotImplementedError(f"the argument {min(unknown)[:80]!r}")
            keywords = given
        if kind.casts and layer.config.get("autocast", True):
            arguments, keywords = _cast([arguments, keywords], site.compute_dtype, site.dtype)
        settings = {name: layer.config[name] for name in kind.settings.keys() & layer.config.keys()}
        outputs = kind.function(site, *arguments, **keywords, **settings)
        if kind.keeps_mask_since and isinstance(outputs, Symbol):
            is_kept = self.era.major >= kind.keeps_mask_since
            outputs = outputs.masked(arguments[0].mask if is_kept else None)
        elif "keywords" in kind.parameters:
            outputs = mapped(lambda y: y.masked(None), outputs)
        return _cast(outputs, site.compute_dtype) if kind.casts else outputs

    def _custom(self, layer: Layer, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        function, site = self._supplied(layer), Site(self, layer)
        assert function
        own = []
        if self._stored:
            layer.keys = layer.keys or weights.own_keys(layer, self._stored, self.graph.scope)
            shapes = (self._stored.tensors[key].shape for key in layer.keys)
            own = [site.weight(str(index), shape) for index, shape in enumerate(shapes)]
        keywords = {name: value for name, value in keywords.items() if value is not None}
        if layer.kind == "Lambda":
            keywords |= layer.config.get("arguments") or {}
        masks = keywords.pop("mask", mapped(lambda x: getattr(x, "mask", None), arguments[0]))
        offered = {"weights": own, "config": layer.config, "mask": masks}
        try:
            wanted = (
                {} if isinstance(function, np.ufunc) else inspect.signature(function).parameters
            )
            if own and "weights" not in wanted:
                raise TypeError(f"it must take the layer's {len(own)} weights, as `weights`")
            keywords |= {name: value for name, value in offered.items() if name in wanted}
            outputs = function(*mapped(_unmasked, list(arguments)), **keywords)
            return mapped(self.graph.tensor, outputs)
        except _MISTAKES as error:
            raise InvalidArgumentError(f"the function for {layer} failed: {error}") from error

    def run(self, model: Layer, inputs: Any, mask: Any = None) -> Any:
        """Adds the layers of a model."""
        if any(each is not None for each in leaves(mask)):
            masks = iter(leaves(mask))
            inputs = mapped(
                lambda x: x if (m := next(masks)) is None else x.masked(m.astype(BOOL)), inputs
            )
        if model.kind in _CHAINS:
            for layer in model.inner.values():
                is_input = layer.kind == "InputLayer"
                inputs = _as_input(layer, inputs) if is_input else self.apply(layer, inputs)
            return inputs
        entries = references(model.inputs)
        if isinstance(inputs, dict) and not isinstance(model.inputs, dict):
            inputs = [inputs[entry.layer] for entry in entries]
        pairs = zip(entries, leaves(inputs), strict=True)
        values = {(entry.layer, 0): [_as_input(model.inner[entry.layer], x)] for entry, x in pairs}

        def value(leaf: Any) -> Any:
            return values[leaf[:2]][leaf.output] if isinstance(leaf, Reference) else leaf

        for name, index in model.order:
            if (name, index) not in values:
                arguments, keywords = mapped(value, list(model.calls[name][index]))
                values[name, index] = leaves(self.apply(model.inner[name], *arguments, **keywords))
        outputs = mapped(value, model.outputs)
        return outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs

    def asset(self, layer: Layer, name: str) -> bytes | None:
        """Returns a file that Keras saved for a layer."""
        path = (layer.path or "").rstrip("/")
        for each in self._stored.spellings(path) if self._stored else [path]:
            if self._bundle and (content := self._bundle.read(f"assets/{each}/{name}")) is not None:
                return content
        return None

    def stored_values(self, layer: Layer) -> list[Array]:
        """Returns the weights of a layer whose graph depends on them."""
        if self._stored is None:
            return []
        keys = weights.own_keys(layer, self._stored, self.graph.scope)
        return list(self._stored.read(keys).values())

    def state(self, layer: Layer, name: str, shape: Shape, dtype: DType) -> tuple[Symbol, Symbol]:
        """Returns the handle and the value of a variable that starts as zeros."""
        if None in shape:
            raise NotImplementedError("stateful=True and no fixed batch size")
        if (layer, name) in self._states:
            raise NotImplementedError("stateful=True and several calls")
        budgets.reserve(shape, dtype)
        self._states.add((layer, name))
        cell = VariableCell(self.graph.scope + name)
        cell.trainable = False
        found = self.graph.variable(cell, dtype, shape)
        cell.assign(np.zeros(shape, dtype))
        budgets.current().keep(cell.nbytes)
        return found


def _unmasked(x: Any) -> Any:
    return x.masked(None) if isinstance(x, Symbol) else x


def _as_input(layer: Layer, x: Any) -> Any:
    """A nested model brings floats to the type of its own input."""
    is_wider = (
        isinstance(x, Symbol) and layer.config.get("dtype") == "float32" and not x.dtype.hasobject
    )
    return x.astype("float32").masked(x.mask) if is_wider else x


def _cast(nest: Any, *dtypes: DType) -> Any:
    def cast(x: Any) -> Any:
        for dtype in dtypes if isinstance(x, Symbol) and is_float(x.dtype) else ():
            x = x.astype(dtype).masked(x.mask)
        return x

    return mapped(cast, nest)


def _calls_made(layer: Layer, known: dict[Layer, int]) -> int:
    if layer not in known:
        times = Counter({name: len(calls) for name, calls in layer.calls.items()})
        inner = layer.inner.items()
        known[layer] = 1 + sum(
            max(times[name], 1) * _calls_made(each, known) for name, each in inner
        )
    return known[layer]
