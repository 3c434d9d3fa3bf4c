"""The layers that stand for one function or op, which was applied to a model's tensors."""

import base64
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from fsio.runtime.core import op_defs
from fsio.runtime.loading.keras import library, shapes  # noqa: F401
from fsio.runtime.loading.keras.config import Layer
from fsio.runtime.loading.keras.layers.preprocessing import as_given
from fsio.runtime.loading.keras.symbols import FUNCTIONS, Symbol, dtype_named
from fsio.runtime.loading.keras.table import Site, layer

_MODULE = re.compile(
    r"^(math|nn|linalg|dtypes|__operators__|compat\.v1(\.nn)?(?!\.where|\.image))\."
)
_FUNCTIONS = {
    "concat": "concatenate",
    "realdiv": "divide",
    "pow": "power",
    "floordiv": "floor_divide",
    "floormod": "mod",
    "clip_by_value": "clip",
    "reverse": "flip",
    "eq": "equal",
    "ne": "not_equal",
    "getitem": "get_item",
    "is_nan": "isnan",
    "asin": "arcsin",
    "acos": "arccos",
    "atan": "arctan",
    "atan2": "arctan2",
    **{f"reduce_{name}": name for name in ("sum", "mean", "max", "min", "prod", "all", "any")},
    "reduce_std": "std",
    "reduce_variance": "var",
    "reduce_logsumexp": "logsumexp",
}
# The names that TensorFlow, Keras and numpy have for each of our parameters.
_PARAMETERS = {
    "axes": "perm",
    "axis": "dim squeeze_dims",
    "depth": "num_classes",
    "key": "slice_spec",
    "keepdims": "keep_dims",
    "method": "interpolation",
    "pad_width": "paddings",
    "repeats": "multiples reps",
    "sections": "num_or_size_splits indices_or_sections",
    "shape": "newshape size",
    "x": "x1",
    "x_max": "clip_value_max a_max max",
    "x_min": "clip_value_min a_min min",
    "y": "x2 b other",
}
_OURS = {theirs: ours for ours, names in _PARAMETERS.items() for theirs in names.split()}
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(["conjugate", "preserve_aspect_ratio"], False),
    **dict.fromkeys(["crop_to_aspect_ratio", "pad_to_aspect_ratio"], False),
    "beta": 1.0,
    "synchronized": False,
    "data_format": "NHWC",
    "fill_mode": "constant",
    "fill_value": 0.0,
    "direction": "ASCENDING",
    "is_stable": True,
}
_OF_MATMUL = re.compile(r"adjoint_.|._is_sparse|grad_.")


def function_of(layer: Layer) -> Callable[..., Any] | None:
    """Returns the function that an op layer names, if we have it."""
    if layer.kind.startswith("ops."):
        name = layer.kind.removeprefix("ops.")
        return FUNCTIONS.get(name) or FUNCTIONS.get(f"image.{name}")
    name = _MODULE.sub("", layer.config["function"])
    return FUNCTIONS.get(f"tf.{name}") or FUNCTIONS.get(_FUNCTIONS.get(name, name))


def refusal(layer: Layer) -> str | None:
    """Returns what an op layer needs that we lack."""
    if layer.kind == "TensorFlowOpLayer":
        op = layer.config["node_def"]["op"]
        return None if op in shapes.RULES and op_defs.find(op) else f"the op {op[:80]!r}"
    if layer.kind in ("TFOpLambda", "SlicingOpLambda") and not function_of(layer):
        return f"the function {layer.config['function'][:80]!r}"
    return None


def call(function: Any, arguments: Any, keywords: Mapping[str, Any]) -> Any:
    """Calls one of our functions with another library's keywords."""
    parameters, ours = inspect.signature(function).parameters, {}
    for name, value in keywords.items():
        own = name if name in parameters else _OURS.get(name, "")
        value = "NHWC" if name == "data_format" and value == "channels_last" else value
        default = False if _OF_MATMUL.fullmatch(name) else _DEFAULTS.get(name)
        if own in parameters and own != "op":
            ours[own] = value
        elif (
            name != "name"
            and value is not None
            and (type(value), value) != (type(default), default)
        ):
            raise NotImplementedError(f"{name[:80]}={repr(value)[:80]}")
    return function(*arguments, **ours)


@layer("TFOpLambda SlicingOpLambda", casts=False)
def _function(at: Site, /, *arguments: Any, function: str, **keywords: Any) -> Any:
    if function.endswith("einsum") and "inputs" in keywords:
        arguments += tuple(keywords.pop("inputs"))
    return call(function_of(at.layer), arguments, keywords)


@layer("ops", casts=False, ignore=".*")
def _operation(at: Site, /, *arguments: Any, **keywords: Any) -> Any:
    """One of Keras 3's ops. Its settings are the function's other arguments."""
    settings = dict(at.layer.config)
    if at.layer.kind == "ops.einsum":
        arguments = (settings.pop("subscripts"), *arguments)
    outputs = call(function_of(at.layer), arguments, settings | keywords)
    return as_given(at, outputs, arguments[0]) if at.layer.kind == "ops.resize" else outputs


@layer("TensorFlowOpLayer", casts=False)
def _node(at: Site, xs: Any, *, node_def: Any, constants: Any = None) -> Any:
    """A node of a graph, which TensorFlow 1.14 to 2.3 made of an op."""
    op, inputs = node_def["op"], list(xs) if isinstance(xs, list) else [xs]
    definition = op_defs.find(op)
    assert definition
    for index, value in sorted((int(k), v) for k, v in (constants or {}).items()):
        inputs.insert(index, value)
    stored = node_def.get("attr", {}).items()
    attributes = {name: _attribute(value) for name, value in stored if not name.startswith("_")}
    groups = op_defs.regroup(definition.inputs, inputs, attributes)
    arguments = []
    for argument, group in zip(definition.inputs, groups, strict=True):
        tensors = [at.graph.tensor(x, attributes.get(argument.type)) for x in group]
        arguments.append(tensors if argument.sized_by else tensors[0])
    implied = {name for a in definition.inputs for name in (a.type, a.sized_by)}
    own = {name: value for name, value in attributes.items() if name not in implied}
    if unknown := own.keys() - definition.attributes.keys():
        raise NotImplementedError(f"the attribute {min(unknown)[:80]!r}")
    outputs: list[Symbol] = at.graph.ops(op, *arguments, **own)
    return outputs if len(outputs) > 1 else outputs[0]


def _attribute(described: dict[str, Any]) -> Any:
    """Reads an attribute in protobuf's JSON."""
    [(kind, value)] = described.items()
    match kind:
        case "list":
            return [_attribute({k: item}) for k, items in value.items() for item in items]
        case "type":
            name = value.removeprefix("DT_").lower()
            names = {"float": "float32", "double": "float64", "half": "float16"}
            return dtype_named(names.get(name, name))
        case "s":
            return base64.b64decode(value).decode()
        case "i" | "f" | "b":
            return {"i": int, "f": float, "b": bool}[kind](value)
    raise NotImplementedError(f"an attribute of the kind {kind[:80]!r}")
