"""Matches stored tensors to the weights that layers ask for, and brings old ones up to date."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.names import listed
from fsio.errors import InvalidArgumentError
from fsio.runtime.loading.keras import tracked
from fsio.runtime.loading.keras.config import MODELS, Era, Layer, Weight, snake_case
from fsio.runtime.loading.keras.files import Weights

_GATES = {"LSTM": (0, 2, 1, 3), "ConvLSTM2D": (0, 2, 1, 3), "GRU": (0, 1, 2)}
"""Where Keras 1, which stores each gate apart, has those that Keras 2 joins."""
_FLIPPED = ("Conv1D", "Conv2D", "Conv3D", "Conv2DTranspose", "ConvLSTM2D")

Slot = tuple[Layer, int]
"""One of a layer's stored tensors."""


def place(model: Layer, era: Era, stored: Weights | None) -> None:
    """Gives each layer its `path`. That of a model's layer is its class and a count.

    A layer that models share is stored once, and a config does not always say that it is shared.
    It is if the file has weights for an earlier twin, and too few for all of its class here.
    """
    paths = stored.paths if stored and stored.groups is None else ()
    filled = {path[: slash.end()] for path in paths for slash in re.finditer("/", path)}
    firsts: dict[tuple[str, str], Layer] = {}

    def visit(layer: Layer, path: str) -> None:
        layer.path, counts = path, Counter[str]()
        firsts.setdefault((layer.kind, layer.name), layer)
        to_come = Counter(inner.kind for inner in layer.inner.values() if inner.path is None)
        for role, inner in layer.inner.items():
            count = counts[inner.kind]
            to_come[inner.kind] -= inner.path is None
            last = count + to_come[inner.kind] * (era.major < 3)  # Keras 3 leaves a gap.
            first = firsts.get((inner.kind, inner.name), inner)
            is_spare = first.path in filled and _path(layer, role, last) not in filled
            if is_spare and not inner.inner and _settings(inner) == _settings(first):
                inner = layer.inner[role] = first
            counts[inner.kind] += era.major > 2 or inner.path is None
            if inner.path is None:
                visit(inner, _path(layer, role, count))

    visit(model, "")


def _settings(layer: Layer) -> str:
    """Leaves out objects such as initializers, whose second mention has more than their first."""
    return repr([item for item in layer.config.items() if not isinstance(item[1], dict)])


def _path(outer: Layer, role: str, count: int) -> str:
    kind = outer.inner[role].kind
    if outer.kind not in (*MODELS, "StackedRNNCells", "Pipeline") or kind.startswith("ops."):
        return f"{outer.path}{role}/"
    container = "cells" if outer.kind == "StackedRNNCells" else "layers"
    number = f"_{count}" if count else ""
    return f"{outer.path}{container}/{snake_case(kind.rpartition('.')[2])}{number}/"


def own_keys(layer: Layer, stored: Weights, scope: str) -> list[str]:
    """Returns the tensors of a layer that does not say how many it has."""
    if stored.groups is None:
        paths = [path for path in stored.paths if path.startswith(layer.path or "")]
        paths = paths or [path for path in stored.paths if path.rpartition("/")[0] == scope[:-1]]
        paths.sort(key=lambda p: (p.count("/"), p.rpartition("/")[0], len(p), p))
        return [stored.paths[path] for path in paths]
    keys = (key for own in stored.groups.values() for key in own)
    return stored.groups.get(layer.name) or [key for key in keys if f"/{layer.name}/" in key]


def read(model: Layer, stored: Weights, era: Era) -> Iterator[tuple[Weight, Array]]:
    """Yields each weight that is used, with its value."""
    if stored.groups:  # The layout is that of whoever wrote the weights, and not the model.
        era = Era.of(version, era.is_theano) if (version := stored.text("keras_version")) else era
        keys = _in_order(model, stored.groups, era)
    else:
        era = Era.of("3")
        keys = tracked.keys(model, graph) if (graph := stored.objects) else _by_path(model, stored)
    arrays = stored.read(key for own in keys.values() for key in own if key)
    for layer, own in keys.items():
        values: list[Any] = [arrays.get(key) for key in own]
        values = values if layer.is_custom else _upgraded(layer, values, era)
        for (name, weight), value in zip(layer.weights.items(), values, strict=True):
            if weight.cell is None:
                continue
            pairs = zip(weight.shape, value.shape, strict=False)
            if len(weight.shape) != value.ndim or any(a not in (None, b) for a, b in pairs):
                raise _mismatch(
                    f"{layer} needs a {name} of shape {weight.shape}, not {value.shape}"
                )
            yield weight, value


def _mismatch(problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"the weights do not fit the model: {problem}")


def _by_path(model: Layer, stored: Weights) -> dict[Layer, list[str]]:
    """A checkpoint that is not Keras's has the names of `model.variables`."""
    found: dict[Layer, list[str]] = {}
    namesakes: dict[tuple[str, str], Layer] = {}
    for layer in model.walk():
        if layer.is_custom:
            found[layer] = layer.keys
            continue
        counts, keys = Counter[str](), list[str]()
        for name, weight in layer.weights.items():
            group = f"{layer.path}{weight.holder}/".replace("//", "/") + "vars/"
            last = name if name == "idf_weights" else counts[group]
            counts[group] += 1
            key = stored.paths.get(f"{group}{last}", "") if weight.cell else ""
            if weight.cell and not key and weight.cell.name in stored.tensors:
                key = weight.cell.name
            if weight.cell and not key:  # A layer that several models share is stored once.
                first = namesakes.get((layer.kind, layer.name))
                if first is None:
                    places = f"in {group!r}, or as {weight.cell.name!r}"
                    raise _mismatch(f"there is no {name} for {layer} {places}")
                key = found[first][len(keys)]
            keys.append(key)
        is_whole = all(weight.cell for weight in layer.weights.values())
        if is_whole and any(f"{group}{count}" in stored.paths for group, count in counts.items()):
            raise _mismatch(f"{layer} has more weights than it needs")
        found[layer] = keys
        namesakes.setdefault((layer.kind, layer.name), layer)
    return found


def _in_order(model: Layer, groups: Mapping[str, list[str]], era: Era) -> dict[Layer, list[str]]:
    """Layers go by name, or else by position, as in Keras."""
    unused = model.inner.keys() - model.used.keys()
    groups = {name: keys for name, keys in groups.items() if keys and name not in unused}
    slots = {}
    for layer in model.used.values():
        trainable, others = _slots(layer, era)
        if trainable or others:
            slots[layer] = list(dict.fromkeys(trainable + others))
    if len(slots) != len(groups):
        lacking = groups.keys() ^ {layer.name for layer in slots}
        counts = f"{len(slots)} layers need weights, and {len(groups)} have them"
        raise _mismatch(f"{counts} (see {listed(sorted(lacking))})")
    is_named = groups.keys() == {layer.name for layer in slots}
    found: dict[Layer, dict[int, str]] = {}
    for (layer, own), in_turn in zip(slots.items(), groups.values(), strict=True):
        keys = groups[layer.name] if is_named else in_turn
        if len(keys) != len(own):
            raise _mismatch(f"{layer} needs {len(own)} weights, and has {len(keys)}")
        for inner in layer.walk():  # Which of a custom layer's weights train is not known.
            if inner.is_custom and inner is not layer:
                found[inner] = dict(enumerate(inner.keys))
                keys = [key for key in keys if key not in inner.keys]
                own = [slot for slot in own if slot[0] is not inner]
        for (owner, index), key in zip(own, keys, strict=True):
            found.setdefault(owner, {})[index] = key
    return {layer: [keys[i] for i in sorted(keys)] for layer, keys in found.items()}


def _slots(layer: Layer, era: Era) -> tuple[list[Slot], list[Slot]]:
    """Returns a layer's trainable tensors and its others, each in the order of the file."""
    flags = [weight.is_trainable for weight in layer.weights.values()]
    if era.major == 1 and layer.config.get("consume_less") != "gpu":
        flags *= len(_GATES.get(layer.kind, [0]))
    trainable = [(layer, index) for index, flag in enumerate(flags) if flag]
    others = [(layer, index) for index, flag in enumerate(flags) if not flag]
    for inner in layer.inner.values():
        more = _slots(inner, era)
        trainable, others = trainable + more[0], others + more[1]
    if layer.config.get("trainable", True):
        return trainable, others
    if era.major > 2:
        return [], [(each, index) for each in layer.walk() for index in range(len(each.weights))]
    return [], trainable + others


def _upgraded(layer: Layer, values: list[Any], era: Era) -> list[Any]:
    """Returns a layer's stored tensors in the form that Keras gives them today."""
    kind = layer.kind.removeprefix("CuDNN")
    if era.major == 1:
        values = _from_keras_1(layer, values)
    if era.is_theano and kind in _FLIPPED:  # Theano convolves, where the others correlate.
        values = [np.flip(value, tuple(range(max(value.ndim - 2, 0)))) for value in values]
    if kind in ("LSTM", "GRU") and len(values) == 3:
        kernel, recurrent, bias = values
        if bias.shape == (2 * recurrent.shape[-1],):  # cuDNN has two biases, and its own layout.
            count = len(_GATES[kind])
            kernel = np.hstack([k.reshape(k.shape[::-1]).T for k in np.hsplit(kernel, count)])
            recurrent = np.hstack([k.T for k in np.hsplit(recurrent, count)])
            bias = bias.reshape(2, -1)
            return [kernel, recurrent, bias if kind == "GRU" else bias.sum(0)]
    return values


def _from_keras_1(layer: Layer, values: list[Any]) -> list[Any]:
    config, is_first = layer.config, layer.config.get("data_format") == "channels_first"
    if layer.kind in _GATES and len(values) > 3:
        axis = 0 if is_first else -1
        gates = [[values[3 * gate + part] for gate in _GATES[layer.kind]] for part in range(3)]
        values = [np.concatenate(parts, axis) for parts in gates]
    if layer.kind == "Conv1D":
        wanted = (config["kernel_size"], 1), config["filters"]
        is_last = (values[0].shape[:2], values[0].shape[3]) == wanted
        return [(values[0] if is_last else values[0].transpose(2, 3, 1, 0))[:, 0], *values[1:]]
    if is_first:
        values = [np.moveaxis(v, (0, 1), (-1, -2)) if v.ndim > 3 else v for v in values]
    return [values[0].swapaxes(2, 3), *values[1:]] if layer.kind == "Conv2DTranspose" else values
