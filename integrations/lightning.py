"""Lightning's checkpoints at any URI, saved in the background as ordinary `.ckpt` files.

from fsio.integrations.lightning import CheckpointIO

saver = ModelCheckpoint("s3://bucket/run", save_last=True)
trainer = lightning.Trainer(plugins=[CheckpointIO()], callbacks=[saver])
trainer.fit(module, ckpt_path="last")
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from concurrent import futures
from typing import Any, NamedTuple

import fsspec
import numpy as np

import fsio
from fsio import checkpoint
from fsio.integrations import paths, torch

__all__ = ["CheckpointIO"]

_MOST_SNAPSHOTS = 2  # Lightning often saves two files at one step: the best, and the last.
_PACKAGES = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
_PRIVATE = ("_find_last_checkpoints", "_ModelCheckpoint__resolve_ckpt_dir", "_fs")
"""What it takes of `ModelCheckpoint` to find the last file in a bucket."""


class _Snapshot:
    """The bytes of a file, in memory that the next one uses again."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._size = 0

    def take(self, state: object) -> memoryview:
        self._size = 0
        torch.serialize(state, self._append)
        return self._memory[: self._size].data

    def _append(self, data: Any) -> None:
        start, self._size = self._size, self._size + len(data)
        if self._size > self._memory.size:  # Pages that are never written cost nothing.
            old, self._memory = self._memory, np.empty(2 * self._size, np.uint8)
            self._memory[:start] = old[:start]
        self._memory[start : self._size] = np.frombuffer(data, np.uint8)


class _Save(NamedTuple):
    uri: str
    snapshot: _Snapshot
    future: futures.Future[None]


class CheckpointIO:
    """The plugin, for the Trainer and Fabric of `lightning` and of `pytorch_lightning`.

    A save returns once it has a snapshot. Saves and removals then happen in order. A failure calls
    off those behind it, and is raised by the next call or by `teardown`.
    """

    def __init__(self, background: bool = True) -> None:
        """Without `background`, a save returns once its file is durable, and holds no copy."""
        _register()
        self._background = background
        self._blocks = False
        self._queue = checkpoint.WriteQueue()
        self._saves: list[_Save] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._background,)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: paths.UriLike, storage_options: object = None
    ) -> None:
        """Saves atomically and durably. After training nobody would wait, so it then blocks."""
        uri = paths.resolved(path)
        if storage_options is not None:
            raise fsio.InvalidArgumentError("give a store's options to fsio.configure", uri)
        if self._blocks or not self._background:
            self.wait()
            _changing(uri, lambda: _replace(uri, functools.partial(torch.save, checkpoint)))()
            return
        if len(self._saves) == _MOST_SNAPSHOTS:
            futures.wait([self._saves[0].future])
        is_free = self._saves and self._saves[0].future.done()
        snapshot = self._saves.pop(0).snapshot if is_free else _Snapshot()
        write = functools.partial(fsio.write_bytes, data=snapshot.take(checkpoint), durable=True)
        future = self._queue.submit(uri, _changing(uri, lambda: _replace(uri, write)))
        self._saves.append(_Save(uri, snapshot, future))

    def load_checkpoint(
        self, path: paths.UriLike, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> Any:
        """Waits for the saves in flight, and then loads a file and verifies it."""
        self.wait()
        return torch.load(path, map_location, weights_only=weights_only)

    def remove_checkpoint(self, path: paths.UriLike) -> None:
        """Removes a file or folder, if every save before this succeeds."""
        uri = paths.resolved(path)

        def remove() -> None:
            with contextlib.suppress(fsio.NotFoundError):
                (fsio.rmtree if fsio.isdir(uri) else fsio.remove)(uri)

        self._queue.submit(uri, _changing(uri, remove))
        if self._blocks or not self._background:
            self.wait()

    def wait(self) -> None:
        """Returns once every save and removal is done, or raises the first failure."""
        self._queue.wait()

    def teardown(self) -> None:
        """Waits, and frees the snapshots' memory."""
        self._blocks, self._saves = True, []
        self.wait()


def _replace(uri: str, write: Callable[[str], object]) -> None:
    """`last.ckpt` may be a link to another checkpoint, which must stay as it is."""
    if os.path.islink(paths.local_path(uri) or ""):
        write(staged := f"{uri}.new")
        fsio.rename(staged, uri, overwrite=True)
    else:
        paths.creating(uri, lambda: write(uri))


def _changing(uri: str, change: Callable[[], object]) -> Callable[[], None]:
    """Lightning looks for files through fsspec, whose cached listings must not outlive `change`."""
    filesystems = []
    with contextlib.suppress(ImportError, ValueError):
        filesystems.append(fsspec.filesystem(fsspec.utils.get_protocol(uri)))

    def run() -> None:
        change()
        for filesystem in filesystems:
            filesystem.invalidate_cache()

    return run


# `ModelCheckpoint` looks at files behind the plugin's back, and has no extension point for that.
# These stand in for its methods, in just those Trainers that have this plugin.


def _find_last(plugin: CheckpointIO, call: Callable[[], Any], given: dict[str, Any]) -> Any:
    """Lightning drops the scheme from what it finds in a bucket, and so would start afresh."""
    saver = given["self"]
    plugin.wait()
    if not hasattr(saver, _PRIVATE[1]):  # `_start` refuses, if that matters.
        return call()
    folder = str(getattr(saver, _PRIVATE[1])(given["trainer"])).rstrip("/")
    if paths.local_path(paths.resolved(folder or "/")):
        return call()
    with contextlib.suppress(fsio.NotFoundError):
        fsio.stat(folder)  # fsspec takes a denied request for a missing folder.
    saver._fs = fsspec.core.url_to_fs(folder)[0]
    saver._fs.invalidate_cache()
    return {f"{folder}/{os.path.basename(path)}" for path in call()}


def _file_exists(plugin: CheckpointIO, call: Callable[[], Any], given: dict[str, Any]) -> Any:
    """A name that is on its way to being taken must not be given out again."""
    uri = paths.resolved(given["filepath"])
    if any(save.uri == uri and not save.future.done() for save in plugin._saves):
        plugin.wait()
    return call()


def _start(plugin: CheckpointIO, call: Callable[[], Any], given: dict[str, Any]) -> Any:
    """A kill must not find `last.ckpt` linked to a file that is yet to be written."""
    saver, savers = given["self"], given["trainer"].checkpoint_callbacks
    plugin._blocks = any(getattr(one, "save_last", None) == "link" for one in savers)
    is_remote = not paths.local_path(paths.resolved(saver.dirpath or "."))
    if saver.save_last and is_remote and not all(hasattr(saver, name) for name in _PRIVATE):
        raise fsio.FailedPreconditionError(
            'with this Lightning, ckpt_path="last" might start afresh; use Lightning 2.6, or '
            "leave out save_last and resume from a file's own URI",
            str(saver.dirpath),
        )
    return call()


def _end(plugin: CheckpointIO, call: Callable[[], Any], given: dict[str, Any]) -> Any:
    """Any rank may open the files once `fit` has returned."""
    result = call()
    plugin.wait()
    given["trainer"].strategy.barrier("fsio")
    return result


_STAND_INS = {
    "_find_last_checkpoints": _find_last,
    "file_exists": _file_exists,
    "on_train_start": _start,
    "on_train_end": _end,
}


def _wrapped(method: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(method).bind(*args, **kwargs).arguments
        plugin = getattr(getattr(given["trainer"], "strategy", None), "checkpoint_io", None)
        call = functools.partial(method, *args, **kwargs)
        return stand_in(plugin, call, given) if isinstance(plugin, CheckpointIO) else call()

    return wrapper


@functools.cache
def _join(package: str) -> None:
    importlib.import_module(f"{_PACKAGES[package]}.plugins").CheckpointIO.register(CheckpointIO)
    saver = importlib.import_module(f"{package}.callbacks").ModelCheckpoint
    for name, stand_in in _STAND_INS.items():
        if hasattr(saver, name):
            setattr(saver, name, _wrapped(getattr(saver, name), stand_in))


def _register() -> None:
    """Each package has a base class of its own. Importing one that is not in use takes seconds."""
    in_use = [name for name, fabric in _PACKAGES.items() if fabric in sys.modules]
    installed = (name for name in _PACKAGES if importlib.util.find_spec(name.partition(".")[0]))
    for package in in_use or installed:
        _join(package)


_register()
