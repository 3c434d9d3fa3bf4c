"""A model's JSON as layers, and the calls that join them, whichever Keras wrote it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

from fsio.runtime.core import budgets
from fsio.runtime.core.ports import convert
from fsio.runtime.core.values import VariableCell
from fsio.runtime.loading.keras import keras1
from fsio.runtime.loading.keras.shapes import Shape
from fsio.runtime.loading.keras.symbols import FUNCTIONS, Symbol, dtype_named

MODELS = ("Sequential", "Functional", "Model")
_INNER_LAYERS = ("layer", "backward_layer", "cell")
_KEEPS_SHAPE = re.compile("Activation|ReLU|ELU|Dropout|Normalization")
_CONSTANT = "_CONSTANT_VALUE"
_CLASSES = {"GroupQueryAttention": "GroupedQueryAttention"}
"""A config may have the public name of a class, where its weights have the real one."""


class Era(NamedTuple):
    """Which Keras wrote a model."""

    version: tuple[int, ...]
    is_tensorflows: bool
    """Whether it is `tf.keras` or later, and not the Keras of several back ends."""
    is_theano: bool = False

    @staticmethod
    def of(version: str, is_theano: bool = False) -> "Era":
        numbers = tuple(map(int, re.findall(r"\d{1,4}", version)[:3])) or (2,)
        return Era(numbers, "tf" in version or numbers >= (2, 4), is_theano)

    @property
    def major(self) -> int:
        return self.version[0]

    @property
    def has_masks_end(self) -> bool:
        """Whether a mask ends at a recurrent or a time-distributed layer."""
        return self.version >= (3, 16)

    @property
    def is_early_3(self) -> bool:
        return (3,) <= self.version < (3, 4)

    @property
    def has_softmax_zeroed(self) -> bool:
        """Whether the Softmax layer gives zeros for a row that is all masked."""
        return self.version >= (3, 10)

    @property
    def has_states_for_gaps(self) -> bool:
        """Whether a recurrent layer gives its initial state until its first real step."""
        return self.version < (2, 2, 5) and not self.is_tensorflows and not self.is_theano


class Reference(NamedTuple):
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int
    shape: Any = None
    """As Keras 3 saw it."""


class Call(NamedTuple):
    """The arguments of one call of a layer, with a `Reference` for each tensor."""

    arguments: list[Any]
    keywords: dict[str, Any]


@dataclass(eq=False)
class Weight:
    """A weight that a layer has asked for."""

    shape: Shape
    is_trainable: bool
    holder: str
    """The inner layer that Keras keeps it in, if any."""
    symbol: Symbol | None = None
    """None if inference has no use for it."""
    cell: VariableCell | None = None


@dataclass(eq=False)
class Layer:
    """A layer or a model."""

    kind: str
    """Its class. That of one of Keras 3's ops is `ops.` and the function's name."""
    name: str
    config: dict[str, Any]
    inner: dict[str, "Layer"] = field(default_factory=dict)
    """A model's layers by name, or a wrapper's by the attribute that holds them."""
    calls: dict[str, list[Call]] = field(default_factory=dict)
    """Of a functional model: those of each layer."""
    order: list[tuple[str, int]] = field(default_factory=list)
    """The calls that its outputs need, as Keras makes them: the furthest from those first."""
    inputs: Any = None
    outputs: Any = None
    weights: dict[str, Weight] = field(default_factory=dict)
    path: str | None = None
    """Its group in a `.weights.h5` file."""
    is_custom: bool = False
    keys: list[str] = field(default_factory=list)
    """Of a custom layer: its stored tensors."""
    output_shapes: list[Any] = field(default_factory=list)
    """What the layers that follow it have recorded of its output."""

    def walk(self, seen: set["Layer"] | None = None) -> Iterator["Layer"]:
        """Yields this and each layer that it uses, once."""
        seen = set() if seen is None else seen
        if self not in seen:
            seen.add(self)
            yield self
            for layer in self.used.values():
                yield from layer.walk(seen)

    @property
    def used(self) -> dict[str, "Layer"]:
        """Those of `inner` that are not there only for a loss or a metric."""
        needed = {name for name, _ in self.order}
        return {name: each for name, each in self.inner.items() if name in needed or not needed}

    def __str__(self) -> str:
        return f"{self.kind[:200]} {self.name[:200]!r}"


def snake_case(name: str) -> str:
    """As Keras does it."""
    return re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", name)).lower()


def leaves(nest: Any) -> list[Any]:
    """Flattens lists and dicts in the order that Keras does."""
    if isinstance(nest, dict):
        nest = [nest[key] for key in sorted(nest)]
    if type(nest) in (list, tuple):
        return [leaf for item in nest for leaf in leaves(item)]
    return [nest]


def mapped(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: mapped(function, nest[key]) for key in sorted(nest)}
    if type(nest) in (list, tuple):
        return [mapped(function, item) for item in nest]
    return function(nest)


def decoded(value: Any) -> Any:
    """Undoes the ways in which Keras writes values that JSON lacks. Nothing is imported or run."""
    if isinstance(value, list):
        return [decoded(item) if isinstance(item, list | dict) else item for item in value]
    if not isinstance(value, dict):
        return value
    inside: Any = value.get("config")
    match value.get("class_name"):
        case "__tuple__" | "TensorShape":
            items = value.get("items", inside)
            return decoded(items["value"] if isinstance(items, dict) else items)
        case "__keras_tensor__":
            return Reference(*inside["keras_history"])._replace(shape=decoded(inside.get("shape")))
        case "__numpy__" | "__tensor__":
            is_text = re.match("str|bytes|object", inside["dtype"])
            dtype = dtype_named("string" if is_text else inside["dtype"])
            return convert("a constant", decoded(inside["value"]), dtype)
        case "__bytes__":
            return inside["value"]
        case "__slice__":
            return {key: decoded(item) for key, item in inside.items()}
        case "__ellipsis__":
            return ...
    if value.get("type") == "ndarray" and "value" in value:
        return value["value"]
    return {key: decoded(item) for key, item in value.items()}


def parse(described: dict[str, Any], era: Era) -> Layer:
    """Returns the model that a config describes."""
    model = _Parser(era).layer(decoded(described), 0)
    if era.version < (2, 1):  # Some layers did not record the format that the user's Keras had.
        formats = (layer.config.get("data_format") for layer in model.walk())
        usual = next(filter(None, formats), None)
        for layer in model.walk():
            if re.fullmatch(r"(ZeroPadding|UpSampling|Cropping)[23]D", layer.kind):
                layer.config.setdefault("data_format", usual)
    return model


class _Parser:
    def __init__(self, era: Era) -> None:
        self._era = era
        self._policy = budgets.current().policy
        self._known: dict[tuple[str, str], tuple[Layer, Any]] = {}

    def layer(self, described: dict[str, Any], depth: int) -> Layer:
        budgets.check_time()
        if depth > self._policy.max_call_depth:
            raise self._policy.exceeded("max_call_depth", "the nesting of this model's layers")
        kind, config = described["class_name"], described["config"]
        config = {"layers": config} if isinstance(config, list) else dict(config)
        name = described.get("name") or config.get("name") or kind
        if max(len(str.strip(kind)), len(str.strip(name))) > self._policy.max_name_length:
            raise self._policy.exceeded("max_name_length", f"the name {name[:40]!r}...")
        identity = described.get("shared_object_id")
        earlier, its_identity = self._known.get((kind, name), (None, None))
        if earlier and identity is not None and its_identity in (None, identity):
            return earlier
        if self._era.major == 1 or (self._era.major == 2 and kind in keras1.LEFT_AS_THEY_WERE):
            kind, config = keras1.modernized(kind, config)
        layer = Layer(self._kind(kind, _module(described), config), name, config)
        if described.get("build_config") and kind == "Sequential":
            config.setdefault("build_input_shape", described["build_config"].get("input_shape"))
        if layer.kind in (*MODELS, "Pipeline") and "layers" in config:
            self._model(layer, depth + 1)
        else:
            self._wrapper(layer, depth + 1)
        self._known[kind, name] = layer, identity
        return layer

    def _kind(self, kind: str, module: str | None, config: dict[str, Any]) -> str:
        """A user's class may have the name of one of Keras's, and an op that of a layer."""
        if module is None:
            is_op = self._era.major > 2 and "trainable" not in config
            is_op &= any(module + snake_case(kind) in FUNCTIONS for module in ("", "image."))
        elif not re.match(r"(tf_)?keras(_core)?($|\.)|tensorflow\.", module):
            return f"{module}.{kind}"
        else:
            is_op = ".ops" in module
        return f"ops.{snake_case(kind)}" if is_op else _CLASSES.get(kind, kind)

    def _wrapper(self, layer: Layer, depth: int) -> None:
        config = layer.config
        if layer.kind == "Bidirectional":
            forward = config.pop("layer")
            is_reversed = not forward["config"].get("go_backwards")
            mirror = forward | {"config": forward["config"] | {"go_backwards": is_reversed}}
            backward = config.pop("backward_layer", None) or mirror
            for role, described in ("forward_layer", forward), ("backward_layer", backward):
                layer.inner[role] = self.layer(described | {"shared_object_id": None}, depth)
                self._check_size(layer.inner[role])
        elif layer.kind == "StackedRNNCells":
            layer.inner = {str(i): self.layer(c, depth) for i, c in enumerate(config.pop("cells"))}
        elif layer.kind in ("RNN", "TimeDistributed", "SpectralNormalization"):
            roles = [role for role in _INNER_LAYERS if role in config]
            layer.inner = {role: self.layer(config.pop(role), depth) for role in roles}
        activation = config.get("activation")
        if isinstance(activation, dict) and isinstance(activation.get("config"), dict):
            config["activation"] = layer.inner["activation"] = self.layer(activation, depth)

    def _check_size(self, direction: Layer) -> None:
        """Each direction is a copy, so nested ones would double at each level."""
        if any(layer.kind == "Bidirectional" for layer in direction.walk()):
            raise ValueError("a Bidirectional layer cannot hold another")

    def _model(self, model: Layer, depth: int) -> None:
        described = model.config.pop("layers")
        if described and described[0]["class_name"] == "Merge":
            described = keras1.without_merged_branches(described, model.config)
        if "input_layers" not in model.config:
            model.kind = "Sequential" if model.kind in MODELS else model.kind
            model.inner = {str(i): self.layer(item, depth) for i, item in enumerate(described)}
            source = None
            for item, layer in zip(described, model.inner.values(), strict=True):
                if source and (built := item.get("build_config")):
                    source.output_shapes.append(built.get("input_shape"))
                source = source if _KEEPS_SHAPE.search(layer.kind) else _last(layer)
            return
        model.kind, names = "Functional", {item["name"] for item in described}
        if len(names) < len(described):
            raise ValueError("two layers have the same name")
        for item in described:
            layer = model.inner[item["name"]] = self.layer(item, depth)
            model.calls[item["name"]] = [_call(n, layer, names) for n in item["inbound_nodes"]]
        model.inputs = _referring(model.config.pop("input_layers"), names)
        model.outputs = _referring(model.config.pop("output_layers"), names)
        _renumber(model, self._era)
        model.order = _order(model)
        for used in references([list(call) for calls in model.calls.values() for call in calls]):
            _last(model.inner[used.layer]).output_shapes.append(used.shape)


def _last(layer: Layer) -> Layer:
    """Returns the innermost layer that decides the shape of this one's output."""
    if layer.kind == "Functional" and len(outputs := references(layer.outputs)) == 1:
        return _last(layer.inner[outputs[0].layer])
    chain = reversed(layer.inner.values()) if layer.kind == "Sequential" else ()
    return next((_last(each) for each in chain if not _KEEPS_SHAPE.search(each.kind)), layer)


def _module(described: dict[str, Any]) -> str | None:
    """Only `.keras` files name modules, and there a class of the user's script has none."""
    return (described["module"] or "__main__") if "module" in described else None


def _is_reference(value: Any, names: set[str]) -> bool:
    is_triple = type(value) is list and len(value) in (3, 4) and isinstance(value[0], str)
    return is_triple and (value[0] in names or value[0] == _CONSTANT) and type(value[1]) is int


def _referring(value: Any, names: set[str], keywords: dict[str, Any] | None = None) -> Any:
    """Replaces each `[layer, call, output, keywords]`, and adds to `keywords`."""
    if _is_reference(value, names):
        if keywords is not None and len(value) == 4:
            keywords.update(_referring(value[3] or {}, names))
        return value[2] if value[0] == _CONSTANT else Reference(*value[:3])
    if isinstance(value, dict):
        return {key: _referring(item, names, keywords) for key, item in value.items()}
    return [_referring(item, names, keywords) for item in value] if type(value) is list else value


def _call(node: Any, layer: Layer, names: set[str]) -> Call:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        return Call(list(node["args"]), dict(node["kwargs"]))
    keywords: dict[str, Any] = {}
    first = _referring(node, names, keywords)
    is_alone = type(first) is list and len(first) == 1 and isinstance(first[0], Reference)
    is_alone &= layer.kind != "TFOpLambda" or not layer.config["function"].endswith("concat")
    return Call([first[0] if is_alone else first], keywords)


def references(nest: Any) -> list[Reference]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Reference)]


def _renumber(model: Layer, era: Era) -> None:
    """Some versions count a nested model's own making as its first call, and some do not.

    Every call that a config lists is used, so the highest number tells which.
    """

    def shifts(nest: Any) -> dict[str, int]:
        found: dict[str, int] = {}
        for name, call, *_ in references(nest):
            if model.inner[name].kind in MODELS:
                found[name] = max(found.get(name, 0), call + 1 - len(model.calls[name]))
        return found

    def shifted(nest: Any, by: dict[str, int]) -> Any:
        def shift(leaf: Any) -> Any:
            if not isinstance(leaf, Reference) or leaf.layer not in by:
                return leaf
            return leaf._replace(call=leaf.call - by[leaf.layer])

        return mapped(shift, nest)

    used = [list(call) for calls in model.calls.values() for call in calls]
    of_calls = of_outputs = shifts([used, model.outputs])
    if era.major > 2:
        of_calls = shifts(used)
        of_outputs = {name: 1 for name, layer in model.inner.items() if layer.kind == "Functional"}
    model.outputs = shifted(model.outputs, of_outputs)
    for calls in model.calls.values() if any(of_calls.values()) else ():
        calls[:] = [Call(*shifted(list(call), of_calls)) for call in calls]


def _order(model: Layer) -> list[tuple[str, int]]:
    needs = {
        (name, index): [source[:2] for source in references(list(call))]
        for name, calls in model.calls.items()
        for index, call in enumerate(calls)
    }
    depths = {output[:2]: 0 for output in references(model.outputs)}
    for call in reversed(list(TopologicalSorter(needs).static_order())):
        for source in needs.get(call, ()) if call in depths else ():
            depths[source] = max(depths.get(source, 0), depths[call] + 1)
    listed = dict.fromkeys([*needs, *depths])
    return sorted(filter(depths.__contains__, listed), key=lambda call: -depths[call])
