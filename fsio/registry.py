"""Which plugin serves which scheme."""

import os
import pkgutil
import threading
from collections.abc import Callable
from functools import cache

from fsio.errors import InvalidArgumentError, UnimplementedError
from fsio.plugin import FileSystem
from fsio.uris import parse

Factory = Callable[..., FileSystem]

_GROUP = "fsio.filesystems"
# Scanning the installed packages takes longer than opening a small local checkpoint.
_LOCAL = "fsio.plugins.local:LocalFileSystem"

_factories: dict[str, Factory] = {}
_instances: dict[str, FileSystem] = {}
_lock = threading.RLock()


def register(scheme: str, factory: Factory) -> None:
    """Serves `scheme://` with `factory()`, called on first use, in place of any earlier plugin."""
    scheme = scheme.lower()
    if parse(f"{scheme}://")[0] != scheme:
        raise InvalidArgumentError(f"{scheme!r} is not a scheme: use two or more letters or digits")
    with _lock:
        _factories[scheme] = factory
        _instances.pop(scheme, None)


def schemes() -> list[str]:
    """Lists the schemes that have a plugin."""
    return sorted({"file", *_factories, *_entry_points()})


def resolve(uri: str) -> tuple[FileSystem, str]:
    """Returns the plugin for `uri`, and the path to give it."""
    scheme, path = parse(uri)
    filesystem = _instances.get(scheme)
    if filesystem is None:
        with _lock:
            if scheme not in _instances:
                _instances[scheme] = _factory(scheme, uri)()
            filesystem = _instances[scheme]
    return filesystem, path


def _factory(scheme: str, uri: str) -> Factory:
    if scheme in _factories:
        return _factories[scheme]
    target = _LOCAL if scheme == "file" else _entry_points().get(scheme)
    if target is None:
        known = ", ".join(schemes())
        raise UnimplementedError(f"unknown scheme {scheme!r}; the schemes are {known}", uri)
    factory: Factory = pkgutil.resolve_name(target)
    return factory


@cache
def _entry_points() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {point.name.lower(): point.value for point in entry_points(group=_GROUP)}


def _forget_clients() -> None:
    global _lock
    _lock = threading.RLock()
    _instances.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_clients)
