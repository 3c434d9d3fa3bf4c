"""`torch.save` and `torch.load` at any URI. Saves are atomic and durable, and loads are verified.

from fsio.integrations.torch import load, save

save(model.state_dict(), "s3://bucket/model.pt")
model.load_state_dict(load("s3://bucket/model.pt", map_location="cpu"))
"""

import os
from collections.abc import Callable
from typing import IO, Any

import torch

import fsio
from fsio import checkpoint
from fsio.integrations import paths
from fsio.integrations.archives import VerifiedArchive, is_archive

__all__ = ["load", "save"]

File = paths.UriLike | IO[bytes]


def save(obj: object, uri: File | None = None, *args: Any, **kwargs: Any) -> None:
    """Does `torch.save`. Whatever happens, `uri` holds the old file or the new one.

    Missing folders are created. A file object is written as torch would write it.
    """
    uri = kwargs.pop("f", None) if uri is None else uri
    if not isinstance(uri, str | os.PathLike):
        torch.save(obj, uri, *args, **kwargs)
        return
    name = paths.resolved(uri)
    with paths.creating(name, lambda: fsio.open(name, "wb", durable=True)) as file:
        serialize(obj, file.write, *args, **kwargs)


def serialize(obj: object, write: Callable[[Any], object], *args: Any, **kwargs: Any) -> None:
    """Gives `write` the bytes of `torch.save`, in pieces that it must not keep."""
    sink = _Sink(write)
    torch.save(obj, sink, *args, **kwargs)
    if sink.failure is not None:
        raise sink.failure


class _Sink:
    """Holds a failure back, since torch would raise an error of its own in place of it."""

    def __init__(self, write: Callable[[Any], object]) -> None:
        self._write = write
        self.failure: BaseException | None = None

    def write(self, data: Any) -> int:
        try:
            if self.failure is None:
                self._write(data)
        except BaseException as failure:
            self.failure = failure
        return memoryview(data).nbytes

    def flush(self) -> None:
        pass


def load(
    uri: File | None = None,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **kwargs: Any,
) -> Any:
    """Does `torch.load`, and raises `DataLossError` if what it reads is damaged.

    As there, `weights_only` is True unless it is given, or a `pickle_module` is. `mmap` maps a
    local file once all of it has been verified; any other is read as usual.
    """
    uri = kwargs.pop("f", None) if uri is None else uri
    if isinstance(pickle_module, bool):
        pickle_module, weights_only = None, pickle_module
    if weights_only is pickle_module is None and torch.__version__ < "2.6":
        weights_only = True

    def unpickle(source: object, mmap: bool | None) -> Any:
        options = kwargs | {"weights_only": weights_only, "mmap": mmap}
        return torch.load(source, map_location, pickle_module, **options)

    def read(file: IO[bytes], name: str | None, mmap: bool | None) -> Any:
        if not is_archive(file):  # The formats before torch 1.6 have no checksums.
            return unpickle(file, mmap)
        archive = VerifiedArchive(file, name)
        with archive.explaining():
            return unpickle(archive, mmap)

    if not isinstance(uri, str | os.PathLike):
        return read(uri, None, mmap) if uri and _can_seek(uri) else unpickle(uri, mmap)
    name = paths.resolved(uri)
    path = paths.local_path(name)
    if mmap is None and hasattr(torch.utils, "serialization"):
        mmap = torch.utils.serialization.config.load.mmap
    version = fsio.stat(name) if mmap and path else None
    with fsio.open(name, "rb") as file:
        if not file.peek(1):
            raise fsio.DataLossError("the file is empty; use another copy", name)
        if name.endswith(".safetensors") and not is_archive(file):
            return checkpoint.load(name, framework="torch", device=map_location)
        if version is None:
            return read(file, name, mmap=False)
        if is_archive(file):
            VerifiedArchive(file, name).verify()
    loaded = unpickle(path, mmap=True)
    if fsio.stat(name) != version:
        raise fsio.AbortedError("the file was replaced while it was mapped; load it again", name)
    return loaded


def _can_seek(file: Any) -> bool:
    return bool(file.seekable()) if hasattr(file, "seekable") else hasattr(file, "seek")
