"""The values that are not tensors, which DCP's planners pickle and unpickle.

The default planner runs whatever a pickle names, so fsio looks first, and runs none of it.
"""

import contextlib
import dataclasses
import enum
import io
import pickle
import sys
import uuid
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import NoReturn

import torch

import fsio
from fsio import checkpoint

_MOST_LEAVES = 50_000
_HOOKS = ("__new__", "__setstate__", "__getattr__", "__del__")


@contextlib.contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    fsio.makedirs(folder := f"memory://fsio-dcp-{uuid.uuid4().hex}")
    try:
        fsio.write_bytes(uri := f"{folder}/value.pt", data)
        yield uri
    finally:
        fsio.rmtree(folder)


def shown(data: bytes) -> object:
    """Returns what stands for a value in the tree: itself, or its bytes if no tree can hold it."""
    with _as_file(data) as uri, contextlib.suppress(fsio.Error):
        value = checkpoint.load(uri)
        if value is None or type(value) in (bool, int, float, str, bytes):
            return value
        if _count(value) <= _MOST_LEAVES:
            checkpoint.save(f"{uri}-tried", [value])
            return value
    return data


def _count(value: object) -> int:
    value = value.fields() if isinstance(value, checkpoint.Opaque) else value
    value = list(value.values()) if isinstance(value, dict) else value
    return sum(map(_count, value)) if isinstance(value, list | tuple | set | frozenset) else 1


def risky_names(data: bytes) -> set[str] | None:
    """Returns what unpickling might run, or None if these are not bytes from `torch.save`."""
    if not data.startswith(b"PK\3\4"):
        return None
    with _as_file(data) as uri, checkpoint.open(uri) as reader:
        foreign = reader.table.foreign
    names = {name for name in foreign if not (foreign[name] or is_allowed(name))}
    plain = {name for name in names if _is_plain_class(_imported(name))}
    if names != plain:
        return names - plain
    return names if names and _calls_any(data, names) else set()


def is_allowed(name: str) -> bool:
    """Whether a name is one of torch's safe globals, or a class that only holds values."""
    found = _imported(name)
    if isinstance(found, type):
        is_record = dataclasses.is_dataclass(found) and not hasattr(found, "__post_init__")
        is_named_tuple = found.__bases__ == (tuple,) and hasattr(found, "_fields")
        if issubclass(found, enum.Enum) or is_named_tuple or (is_record and _is_plain_class(found)):
            return True
    allowed = torch.serialization.get_safe_globals()
    return any(one[1] == name if isinstance(one, tuple) else one is found for one in allowed)


def _imported(name: str) -> object:
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module), "__dict__", {}).get(attribute)


def _is_plain_class(found: object) -> bool:
    """Whether pickle can make one, and give it attributes, with none of its code."""
    return isinstance(found, type) and not any(
        hook in vars(base) for base in found.__mro__[:-1] for hook in _HOOKS
    )


def _calls_any(data: bytes, classes: set[str]) -> bool:
    """Rehearses a pickle, with a class that can only be instantiated bare in place of those."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise TypeError

    blank = type("Frozen", (type,), {"__setattr__": refuse})("Blank", (), {"__init__": refuse})

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            return blank if f"{module}.{name}" in classes else super().find_class(module, name)

    module = SimpleNamespace(__name__="pickle", Unpickler=Unpickler)
    try:
        torch.load(io.BytesIO(data), "cpu", module, weights_only=False, mmap=False)
    except Exception:
        return True
    return False


def refusal(what: str, names: Iterable[str], uri: str) -> fsio.PermissionDeniedError:
    """Returns the error for a pickle that is not to be loaded."""
    listed = ", ".join(sorted(names)[:5])
    return fsio.PermissionDeniedError(
        f"loading {what} would run {listed:.500}; if you trust the file, allow that with "
        "torch.serialization.add_safe_globals, or pass weights_only=False to the StorageReader",
        uri,
    )
