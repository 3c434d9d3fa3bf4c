"""The standard library's objects and torch's constants: from a pickle's calls, and back."""

import datetime
from collections.abc import Callable
from typing import Any

from fsio.checkpoint.formats.torch.pickler import Named
from fsio.checkpoint.formats.torch.tensors import Tensor
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.manifest import Structure
from fsio.checkpoint.trees import containers, enums, generators, leaves, objects, times
from fsio.checkpoint.trees.keys import is_builtin
from fsio.checkpoint.trees.opaque import Opaque
from fsio.errors import DataLossError

_PATH_MODULES = ("pathlib", "pathlib._local")
_CLOCKS: dict[str, Any] = {"datetime": datetime.datetime, "time": datetime.time}
_PLAIN = (bool, int, float, str, bytes)
_PART_BYTES = 16

Charge = Callable[[int], None]
"""Is told the length of the text that is about to be made, and may raise."""


def object_of(node: Opaque, charge: Charge) -> object:
    """Returns the leaf that a call or a name stands for, or None unless it is a sound one."""
    if node.state is not None or node.items is not None:
        return None
    try:
        return _object(node, charge)
    except (OverflowError, TypeError, ValueError):
        return None


def _object(node: Opaque, charge: Charge) -> object:
    module, _, name = node.name.rpartition(".")
    args = node.args
    if args is None:
        kinds = ("torch.dtype", "torch.qscheme") if module == "torch" else ()
        kind = next((kind for kind in kinds if objects.TORCH_TEXTS[kind].fullmatch(name)), None)
        return kind and objects.parse(kind, name)
    if module in _PATH_MODULES and name in objects.PATHS:
        charge(_PART_BYTES * len(args))
        charge(sum(map(str.__len__, args)))
        return type(objects.parse(name, ""))(*args)
    if node.name in ("builtins.range", "builtins.xrange"):
        return range(*args) if all(int.bit_length(bound) <= 64 for bound in args) else None
    if node.name == "torch.device":
        return objects.parse(node.name, _device(node))
    if module == "datetime" or node.name == "operator.call":
        return _time(node, charge)
    return _member(node)


def _device(node: Opaque) -> str:
    match node:
        case Opaque("torch.device", (str(text),)) if len(text) < 40:
            return text
        case Opaque("torch.device", (str(text), int(index))) if len(text) < 40:
            return f"{text}:{index}"
    raise ValueError


def _time(node: Opaque, charge: Charge) -> Any:
    """A date's bytes are taken on trust by its class, so it is made again from its text."""
    kind = node.name.removeprefix("datetime.")
    match kind, node.args:
        case "date", (bytes(state),):
            return times.parse(kind, datetime.date(state).isoformat())  # type: ignore[arg-type, call-arg]
        case "datetime" | "time", (bytes(state), *zones) if len(zones) < 2:
            naive: Any = times.parse(kind, times.spell(_CLOCKS[kind](state)))
            return naive.replace(tzinfo=_zone(zones[0], charge) if zones else None)
        case "timedelta", _:
            return _duration(node)
    return _zone(node, charge)


def _duration(node: object) -> datetime.timedelta:
    match node:
        case Opaque("datetime.timedelta", (int(days), int(seconds), int(microseconds))):
            return datetime.timedelta(days, seconds, microseconds)
    raise ValueError


def _zone(node: object, charge: Charge) -> object:
    match node:
        case Opaque("datetime.timezone", (offset,)):
            return datetime.timezone(_duration(offset))
        case Opaque("datetime.timezone", (offset, str(name))):
            charge(len(name))
            return datetime.timezone(_duration(offset), name)
        case Opaque(
            "operator.call",
            (Opaque("builtins.getattr", (Opaque("zoneinfo.ZoneInfo"), "_unpickle")), str(key), _),
        ) if isinstance(zone := objects.parse("ZoneInfo", key[:100]), datetime.tzinfo):
            return zone
    raise ValueError


def _member(node: Opaque) -> object:
    """A member of an enum is pickled by its value, or by some Pythons by its name."""
    match node:
        case Opaque("builtins.getattr", (Opaque(name, None), str(member))):
            return (owner := _enum(name)) and owner.__members__.get(member)
        case Opaque(name, (value,)) if type(value) in _PLAIN:
            return (owner := _enum(name)) and enums.with_value(owner, value)
    return None


def _enum(name: str) -> Any:
    module, _, inner = name.rpartition(".")
    outer, _, middle = module.rpartition(".")
    return enums.imported(module, inner) or enums.imported(outer, f"{middle}.{inner}")


def generator(node: Opaque) -> tuple[Structure, Tensor] | None:
    """Returns the description and the state of a `torch.Generator`."""
    match node:
        case Opaque("torch._C.Generator", (device,), (_, _, Tensor(shape=(_,)) as state)):
            try:
                kind = f"{generators.TORCH} {_device(device)}"
            except ValueError:
                return None
            return (kind, state) if state.dtype.name == "uint8" else None
    return None


def container(node: Opaque) -> tuple[dict[str, Any], Any] | None:
    """Returns the stored node of a namespace or a deque, without its items, and what it holds."""
    match node:
        case Opaque(name, (), dict() | None as state, None) if name in containers.NAMESPACES:
            return {"kind": containers.NAMESPACES[name]}, state or {}
        case Opaque("collections.deque", (), None, list() | None as items):
            return {"kind": "deque", "maxlen": None}, items or []
        case Opaque("collections.deque", ((), int(most)), None, list() | None as items):
            if len(items or ()) <= most < 2**63:
                return {"kind": "deque", "maxlen": most}, items or []
    return None


def leaf_for_torch(description: Structure, array: Array) -> object:
    """Returns what to pickle for a Python value. What `weights_only` would refuse is its text."""
    if description == "bytearray":
        return Named("builtins", "bytearray", leaves.decode("bytes", array))
    if description not in objects.TEXT_KINDS:
        return leaves.decode(description, array)
    text = str(leaves.decode("str", array))
    if description not in objects.TORCH_TEXTS:
        return text
    if not objects.TORCH_TEXTS[str(description)].fullmatch(text):
        raise DataLossError(f"{text!r:.60} is no {description}")
    return Named("torch", "device", text) if description == "torch.device" else Named("torch", text)


def container_for_torch(node: dict[str, Any], keys: list[Any], children: list[Any]) -> object:
    """Returns what to pickle for a container: the nearest that `weights_only` allows."""
    kind = node["kind"]
    if "spelled" in node:  # Any other key is its text, whatever this program has imported.
        keys = [k if is_builtin(k) else text for k, text in zip(keys, node["keys"], strict=True)]
    if kind == "set":
        return Named("builtins", "set", children)
    if kind in ("frozenset", "deque"):  # A frozenset may be in a set, so it must stay hashable.
        return children if kind == "deque" else tuple(children)
    if kind not in ("Counter", "defaultdict", *containers.NAMESPACES.values()):
        return containers.build(node, keys, children)
    entries = containers.build(node | {"kind": "dict"}, keys, children)
    return Named("collections", "Counter", entries) if kind == "Counter" else entries
