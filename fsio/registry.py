"""Which plugin serves which scheme, and with what options."""

import os
import threading
from collections.abc import Callable
from functools import cache, partial

from fsio import counters, retry
from fsio.errors import Error, InvalidArgumentError, UnimplementedError
from fsio.plugin import FileSystem
from fsio.uris import parse

Factory = Callable[..., object]
"""Returns a `FileSystem`, or an fsspec filesystem."""
_Scope = tuple[str, str]
"""A scheme and a bucket. The empty bucket stands for all that have no options of their own."""

_GROUP = "fsio.filesystems"
# Scanning the installed packages takes longer than opening a small local checkpoint.
_LOCAL = "fsio.plugins.local:LocalFileSystem"
if os.name == "nt":
    _LOCAL = "fsio.plugins.local_windows:WindowsFileSystem"
_BRIDGE = "fsio.plugins.bridge"
_ALIASES = {"gcs": "gs", "s3a": "s3"}
_EXTRAS = {"s3": "s3", "gs": "gcs"}

_factories: dict[str, Factory] = {}
_options: dict[_Scope, dict[str, object]] = {}
_instances: dict[_Scope, FileSystem] = {}
_lock = threading.RLock()


def register(scheme: str, factory: Factory | object) -> None:
    """Serves `scheme://` with `factory()`, called on first use, in place of any earlier plugin.

    An fsspec filesystem will do as well: an object, its class, or a function that makes one.
    """
    scheme = _checked(scheme)
    if _is_fsspec(factory):
        factory = partial(_bridged, scheme, factory, os.getpid())
    if not callable(factory):
        kinds = "a FileSystem class, an fsspec filesystem, or a function that makes either"
        raise InvalidArgumentError(f"register takes {kinds}")
    with _lock:
        _factories[scheme] = factory
        _forget(scheme)


def configure(scope: str, /, **options: object) -> None:
    """Sets the plugin's keyword arguments for a scheme (`"s3"`) or a bucket (`"s3://bucket"`).

    They replace those set before for that scope. A bucket's options add to its scheme's.
    """
    scheme, _, bucket = scope.partition("://")
    scheme, bucket = _checked(scheme), bucket.rstrip("/")
    if "/" in bucket:
        raise InvalidArgumentError("options apply to a scheme or a bucket, not to a folder", scope)
    with _lock:
        _options[scheme, bucket] = options
        _forget(scheme)


def schemes() -> list[str]:
    """Lists the schemes that have a plugin. Any other is looked for in fsspec."""
    return sorted({"file", *_factories, *_entry_points()})


def resolve(uri: str) -> tuple[FileSystem, str]:
    """Returns the plugin for `uri`, and the path to give it."""
    scheme, path = parse(uri)
    scheme = _ALIASES.get(scheme, scheme)
    scope = scheme, path.partition("/")[0]
    if scope not in _options:
        scope = scheme, ""
    filesystem = _instances.get(scope)
    if filesystem is None:
        with _lock:
            if scope not in _instances:
                _instances[scope] = _build(scope, uri)
            filesystem = _instances[scope]
    return filesystem, path


def _checked(scheme: str) -> str:
    scheme = scheme.lower()
    if parse(f"{scheme}://")[0] != scheme:
        raise InvalidArgumentError(f"{scheme!r} is not a scheme: use two or more letters or digits")
    return _ALIASES.get(scheme, scheme)


def _forget(scheme: str) -> None:
    for scope in [scope for scope in _instances if scope[0] == scheme]:
        del _instances[scope]


def _build(scope: _Scope, uri: str) -> FileSystem:
    scheme = scope[0]
    options = _options.get((scheme, ""), {}) | _options.get(scope, {})
    try:
        deadline = retry.chosen_deadline(options.pop("retry_deadline", None))
        filesystem = _factory(scheme)(**options)
        if _is_fsspec(filesystem):
            filesystem = _bridged(scheme, filesystem, os.getpid())
    except Error as error:
        error.uri = error.uri or uri
        raise
    except ImportError as error:
        extra = _EXTRAS.get(scheme)
        advice = f"; run: pip install 'fsio-checkpoint[{extra}]'" if extra else ""
        raise UnimplementedError(f"{scheme}:// needs a package: {error}{advice}", uri) from error
    except (TypeError, ValueError) as error:
        message = f"cannot set up {scheme}:// ({error}); check the options of fsio.configure"
        raise InvalidArgumentError(message, uri) from error
    if not isinstance(filesystem, FileSystem):
        message = f"the factory of {scheme}:// must return an fsio.plugin.FileSystem"
        raise InvalidArgumentError(message, uri)
    filesystem.counters = counters.of(scheme)
    filesystem.retry_deadline = deadline
    return filesystem


def _is_fsspec(backend: object) -> bool:
    return hasattr(backend, "_strip_protocol")


def _bridged(scheme: str, backend: object, maker: int, /, **options: object) -> FileSystem:
    import copy
    import pkgutil

    if os.getpid() != maker:  # A copy connects afresh, and leaves the parent's sockets alone.
        backend = copy.deepcopy(backend)
    bridge: Callable[..., FileSystem] = pkgutil.resolve_name(f"{_BRIDGE}:for_backend")
    return bridge(scheme, backend, **options)


def _factory(scheme: str) -> Factory:
    import pkgutil

    if scheme in _factories:
        return _factories[scheme]
    target = _LOCAL if scheme == "file" else _entry_points().get(scheme)
    factory: Factory = pkgutil.resolve_name(target or f"{_BRIDGE}:for_scheme")
    return factory if target else partial(factory, scheme)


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
