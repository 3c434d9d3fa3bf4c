"""Finds in a pickled module, or a TorchScript one, what its `state_dict` would."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fsio.checkpoint.trees.opaque import Opaque

_DECLARATION = re.compile(
    r"^class (\w+)(\(Module\))?|^  __(parameters|buffers)__ = \[(.*)", re.MULTILINE
)
_QUANTIZED = re.compile(r"torch\.(ao\.)?nn\.(intrinsic\.)?quantized\.")
_CONVOLUTION_FIELDS = 15
_QUOTED = re.compile(r'"([^"]*)"')


class Script(NamedTuple):
    """The attributes that a TorchScript class declares."""

    parameters: list[str]
    buffers: list[str]


class Parts(NamedTuple):
    """What a module holds, by name."""

    tensors: list[tuple[str, object]]
    children: list[tuple[str, object]]
    size: int
    """How many entries were looked at."""


def scripts_in(path: str, code: str) -> dict[str, Script]:
    """Returns the modules that a file under `code/` declares. The code is never compiled."""
    found, script = {}, Script([], [])
    module = path.removesuffix(".py").replace("/", ".")
    for name, is_module, field, listed in _DECLARATION.findall(code):
        if name:
            script = Script([], [])
            if is_module:
                found[f"{module}.{name}"] = script
        else:
            getattr(script, field).extend(_QUOTED.findall(listed))
    return found


def parts_of(node: object, scripts: Mapping[str, Script]) -> Parts | None:
    """Returns None unless `node` is a module whose attributes are all there to see."""
    if not isinstance(node, Opaque):
        return None
    is_graph = node.name.startswith("torch.fx.graph_module.") and node.args
    state = node.args[0] if is_graph and node.args else node.state
    is_quantized = bool(_QUANTIZED.match(node.name))
    if is_quantized and isinstance(state, tuple) and len(state) == _CONVOLUTION_FIELDS:
        weight, bias, scale, zero_point, _ = state[-5:]
        return Parts([("weight", weight), ("bias", bias), *_output_range(scale, zero_point)], [], 4)
    if not isinstance(state, dict):
        return None
    if script := scripts.get(node.name):
        names = [*script.parameters, *script.buffers]
        children = [(k, v) for k, v in state.items() if type(v) is Opaque and v.name in scripts]
        own = _present({name: state.get(name) for name in names})
        return Parts(own, _present(dict(children)), len(names) + len(state))
    parameters, buffers, inner = map(state.get, ("_parameters", "_buffers", "_modules"))
    if not (isinstance(parameters, dict) and isinstance(buffers, dict) and isinstance(inner, dict)):
        return None
    passing = state.get("_non_persistent_buffers_set")
    kept = [b for b in _present(buffers) if not (isinstance(passing, set) and b[0] in passing)]
    packed = _present({"_packed_params": state.get("_packed_params")})
    if is_quantized:
        match packed:
            case [(name, Opaque(state=(tuple(pair), *_)))] if "LinearPacked" in node.name:
                packed = [("dtype", state.get("dtype")), (name, pair)]
        kept += _output_range(state.get("scale"), state.get("zero_point"))
    size = len(parameters) + len(buffers) + len(inner)
    return Parts(_present(parameters) + kept + packed, _present(inner), size)


def _output_range(scale: object, zero_point: object) -> list[tuple[str, object]]:
    """A quantized layer has these as numbers, and its `state_dict` makes tensors of them."""
    if type(scale) is not float or type(zero_point) is not int:
        return []
    if abs(scale) > 2**62 or abs(zero_point) > 2**62:
        return []
    return [("scale", np.array(scale, np.float32)), ("zero_point", np.array(zero_point))]


def _present(entries: dict[Any, Any]) -> list[tuple[str, object]]:
    return [(k, v) for k, v in entries.items() if type(k) is str and v is not None]
