"""Turns a Keras file into a `ModelFile`."""

import json
from typing import Any

import numpy as np

from fsio import uris
from fsio.checkpoint.formats.common import strict_json
from fsio.checkpoint.schema import gc_pause, tensor_proto
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import InvalidArgumentError, NotFoundError, UnimplementedError, naming
from fsio.runtime.core import budgets
from fsio.runtime.core.operands import Operand
from fsio.runtime.core.ports import Port, convert
from fsio.runtime.core.sandbox import Sandbox
from fsio.runtime.loading.keras import config, files, weights
from fsio.runtime.loading.keras.building import Construction, blaming
from fsio.runtime.loading.keras.config import Era, Layer, leaves, mapped, references
from fsio.runtime.loading.keras.containers import CONFIG, WEIGHTS, Container
from fsio.runtime.loading.keras.files import Bundle, Weights, with_weights
from fsio.runtime.loading.keras.symbols import Builder, Symbol, dtype_named
from fsio.runtime.loading.model_file import KerasOptions, ModelFile, NotAGraphError
from fsio.runtime.loading.writer import attribute, type_of
from fsio.runtime.planning.functions import Parameters, Variant

_MOST_NAMED = 10
_SIGNS = {'"optional": ': "3.13", '"ragged": ': "3.9", '"DTypePolicy"': "3.4"}
"""What Keras 3 has added to its JSON, the latest first."""


class _Column(Port):
    """As in Keras, a column may come without its last axis."""

    def accept(self, name: str, value: object) -> Array:
        if self.shape and not isinstance(value, Operand):
            try:
                return super().accept(name, value)
            except InvalidArgumentError:
                value = convert(name, value, self.dtype)
                value = value[..., None] if value.ndim == len(self.shape) - 1 else value
        return super().accept(name, value)


@gc_pause.paused()
def read(uri: str, container: Container, policy: Policy, options: KerasOptions | None) -> ModelFile:
    """Reads a model. With no `options` it is only described, and what it lacks is no error."""
    folder, name = uris.split(uri)
    is_folder = container == "json" and name == CONFIG
    beside = uris.join(folder, WEIGHTS)
    with naming(uri), FileSet() as opened:
        is_folder = is_folder and opened.is_file(beside)
        bundle = None
        if is_folder or container == "archive":
            bundle = Bundle(folder if is_folder else uri, not is_folder, opened, policy)
        own = beside if is_folder else None if container == "json" else uri
        source = (options and options.checkpoint) or own

        def build(stored: Weights | None) -> ModelFile:
            size = stored.size if stored else opened.size(uri)
            with budgets.Run(policy, Sandbox(None, policy.readable), size), blaming("the model"):
                if container != "hdf5":
                    described = _config(uri, bundle, policy)
                elif stored and source == own:
                    described = files.config_in(stored)
                else:
                    described = with_weights(uri, policy, files.config_in)
                era = _era(described, stored)
                model = config.parse(described, era)
                custom = options.custom_objects if options else {}
                building = Construction(era, custom, stored, bundle)
                return _model_file(uri, size, model, building, stored, options is None)

        is_needed = options or container == "hdf5"
        return with_weights(source, policy, build) if source and is_needed else build(None)


def _config(uri: str, bundle: Bundle | None, policy: Policy) -> dict[str, Any]:
    text = bundle.read(CONFIG) if bundle else files.read_limited(uri, policy)
    if text is None:
        raise NotAGraphError(f"this archive has no {CONFIG}, so it is not a Keras model")
    described = strict_json.parse(text, "the model's config") if b'"class_name"' in text else {}
    if not {"class_name", "config"} <= described.keys():
        raise NotAGraphError("this JSON does not describe a Keras model")
    if metadata := bundle and bundle.read("metadata.json"):
        facts = strict_json.parse(metadata, "metadata.json")
        described["keras_version"] = facts.get("keras_version") or described.get("keras_version")
    return described


def _era(described: dict[str, Any], stored: Weights | None) -> Era:
    version = str(described.get("keras_version") or _implied_version(described))
    backend = (stored and stored.backend(version)) or described.get("backend")
    return Era.of(version, backend == "theano")


def _implied_version(described: dict[str, Any]) -> str:
    """The JSON of Keras 3, and of the first versions, does not say who wrote it.

    Only a Sequential tells 3.16 from those just before it. A functional model need not, as it
    lists the masks that its layers were given.
    """
    text = json.dumps(described)
    if "module" not in described:
        return "1" if '"init": ' in text else "2"
    if '"optional": ' in text and '"build_input_shape": ' not in text:
        return "3.16"
    return next((version for sign, version in _SIGNS.items() if sign in text), "3")


def _entries(model: Layer) -> dict[str, dict[str, Any]]:
    """Returns the settings of each input, by name."""
    if model.kind == "Functional":
        entries = references(model.inputs)
        is_flat = isinstance(model.inputs, dict) and len(model.inputs) == len(entries)
        names = sorted(model.inputs) if is_flat else [entry.layer for entry in entries]
        return {n: model.inner[e.layer].config for n, e in zip(names, entries, strict=True)}
    if model.kind != "Sequential" or not model.inner:
        raise UnimplementedError(f"{model}, a subclass of Model whose layers only its code joins")
    first = next(iter(model.inner.values()))
    if first.kind in config.MODELS and first.inner:
        return _entries(first)
    shape = _shape(first.config) or model.config.get("build_input_shape")
    if not shape:
        raise UnimplementedError(f"{model}, which was saved before it had an input")
    name = first.name if first.kind == "InputLayer" else f"{first.name}_input"
    dtype = first.config.get("dtype")
    is_text = first.kind in ("TextVectorization", "StringLookup")
    dtype = "string" if is_text else dtype if isinstance(dtype, str) else None
    return {name: {"batch_shape": shape, "dtype": dtype}}


def _shape(settings: dict[str, Any]) -> Any:
    return settings.get("batch_shape") or settings.get("batch_input_shape")


def _placeholders(model: Layer, graph: Builder) -> dict[str, Symbol]:
    """Only a stateful model keeps the batch size that it was made with."""
    is_stateful = any(layer.config.get("stateful") for layer in model.walk())
    found = {}
    for index, (name, settings) in enumerate(_entries(model).items()):
        batch, *sizes = _shape(settings)
        shape = (batch if is_stateful else None, *sizes)
        if not all(size is None or (type(size) is int and 0 <= size < 1 << 31) for size in shape):
            raise ValueError(f"the input {name!r} has no shape")
        dtype = dtype_named(settings.get("dtype") or "float32")
        stated = {"dtype": type_of(dtype), "shape": attribute("shape", _sizes(shape))}
        node = graph.writer.node(f"input_{index}", "Placeholder", [], stated)
        found[name] = Symbol(graph, f"{node}:0", dtype, shape)
    return found


def _sizes(shape: tuple[int | None, ...]) -> tuple[int, ...]:
    return tuple(-1 if size is None else size for size in shape)


def _model_file(
    uri: str, size: int, model: Layer, building: Construction, stored: Weights | None, lenient: bool
) -> ModelFile:
    graph = building.graph
    weights.place(model, building.era, stored)
    problems, inputs, outputs = building.refusals(model), {}, None
    try:
        inputs = _placeholders(model, graph)
        if not problems:
            given = list(inputs.values())
            outputs = building.run(model, given if len(given) > 1 else given[0])
    except UnimplementedError as error:
        problems.append(error.message)
    if problems and not lenient:
        more = f"; and {len(problems) - _MOST_NAMED:,} more" * (len(problems) > _MOST_NAMED)
        raise UnimplementedError(
            f"the model needs what is not supported: {'; '.join(problems[:_MOST_NAMED])}{more}. "
            "Code in a file is never run; pass a function for a layer in custom_objects"
        )
    ports = {
        name: (_Column if x.shape[1:][-1:] == (1,) else Port)(x.name, x.dtype, _sizes(x.shape))
        for name, x in inputs.items()
    }
    results = _results(graph, outputs, len(references(model.outputs)) or 1)
    variants = _variants(ports, results, model.inputs)
    _describe(graph, variants[0])
    values = {} if lenient else _values(model, building, stored)
    meta_graph = graph.writer.meta_graph
    functions = {} if lenient else {"__call__": variants}
    return ModelFile(uri, "keras", meta_graph, [["serve"]], size, values, functions, problems)


def _results(graph: Builder, outputs: Any, count: int) -> Any:
    """Returns ports for the outputs. Those of a model that was not built have only names."""
    names = (f"output_{index}" for index in range(len(leaves(outputs)) + count))
    if outputs is None:
        nodes = [graph.writer.node(next(names), "NoOp", [], {}) for _ in range(count)]
        return [Port(f"{node}:0", None, None) for node in nodes]
    effects = [f"^{name}" for name in graph.effects]

    def port(y: Symbol) -> Port:
        node = graph.writer.node(
            next(names), "Identity", [y.name, *effects], {"T": type_of(y.dtype)}
        )
        return Port(f"{node}:0", y.dtype, _sizes(y.shape))

    return mapped(port, outputs)


def _variants(ports: dict[str, Port], results: Any, nest: Any) -> list[Variant]:
    """The inputs may come one by one, in one list or dict, or nested as the model has them."""
    nests: list[Any] = [list(ports.values()), ports]
    if len(ports) == 1:  # Or a row would pass for a list of one column.
        nests[0] = [Port(*port) for port in ports.values()]
    if isinstance(nest, dict | list) and len(nest) < len(ports):
        each = iter(ports.values())
        nests.append(mapped(lambda _: next(each), nest))
    ways: list[dict[str, Any]] = [ports, *({"inputs": inputs} for inputs in nests)]
    fixed = {"training": False}
    return [Variant(Parameters(list(way), fixed), fixed | way, results) for way in ways]


def _describe(graph: Builder, variant: Variant) -> None:
    """Adds the signature, and the op that fills the tables."""
    meta_graph = graph.writer.meta_graph
    signature = meta_graph.signature_def["serving_default"]
    signature.method_name = "tensorflow/serving/predict"
    for infos, ports in (signature.inputs, variant.inputs), (signature.outputs, variant.outputs):
        for name, port in ports.items():
            infos[name].name = port.tensor
            if port.dtype is not None:
                infos[name].dtype = type_of(port.dtype).type
                infos[name].tensor_shape.CopyFrom(tensor_proto.encode_shape(port.shape))
    if graph.initializers:
        main = graph.writer.node("tables", "NoOp", [f"^{name}" for name in graph.initializers], {})
        meta_graph.collection_def["saved_model_main_op"].node_list.value.append(main)


def _values(model: Layer, building: Construction, stored: Weights | None) -> dict[str, Array]:
    """Gives each variable its value, and with that any size that the config left open."""
    writer = building.graph.writer
    if stored is None and any(layer.weights for layer in model.walk()):
        raise NotFoundError("this JSON has no weights; name their file as the checkpoint")
    for weight, value in weights.read(model, stored, building.era) if stored else ():
        assert weight.cell
        weight.cell.assign(np.asarray(value, weight.cell.read().dtype, order="C"))
    if building.era.major < 3:  # Nothing inside a frozen layer trains, whatever its own setting.
        frozen = (layer for layer in model.walk() if not layer.config.get("trainable", True))
        seen: set[Layer] = set()
        for weight in (w for x in frozen for y in x.walk(seen) for w in y.weights.values()):
            if weight.cell:
                weight.cell.trainable = False
    for node in writer.meta_graph.graph_def.node:
        if node.op == "VarHandleOp":
            node.attr["shape"].CopyFrom(
                attribute("shape", writer.variables[node.name].read().shape)
            )
    writer.add_saver()
    return {name: cell.read() for name, cell in writer.variables.items()}
