"""The file formats. Each turns metadata into a table of tensors, and contents into files."""

import os
import pkgutil
from dataclasses import dataclass

from fsio import uris
from fsio.checkpoint.formats.bundle_names import MEMBER_SUFFIX
from fsio.checkpoint.manifest import Manifest
from fsio.checkpoint.policy import Policy
from fsio.checkpoint.table import Table
from fsio.checkpoint.transfer import Progress
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.sources import Source
from fsio.errors import AlreadyExistsError, InvalidArgumentError


@dataclass(frozen=True)
class Contents:
    """What a format is given to write. Tied tensors are one source under several names."""

    tensors: dict[str, Source]
    manifest: Manifest


@dataclass(frozen=True)
class Format:
    """Names the functions of one format, whose modules are imported on first use."""

    name: str
    reader: str
    writer: str | None = None
    suffixes: tuple[str, ...] = ()

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        """Reads the metadata of the checkpoint at `uri`."""
        table: Table = pkgutil.resolve_name(f"{__name__}.{self.reader}")(uri, files, policy)
        return table

    def write(
        self, uri: str, contents: Contents, overwrite: bool, progress: Progress | None
    ) -> None:
        """Saves durably, leaving the old checkpoint or the new one whatever happens."""
        pkgutil.resolve_name(f"{__name__}.{self.writer}")(uri, contents, overwrite, progress)


BUNDLE = Format("tf-bundle", "bundle_read:read_table", "bundle_write:write")
FORMATS = (BUNDLE,)

_NOT_WRITTEN = {
    *(".bin", ".gguf", ".keras", ".msgpack", ".npy", ".onnx", ".pb", ".pickle", ".pkl", ".pt"),
    *(".pth", ".tflite", ".safetensors", ".h5", ".hdf5", ".npz"),
}


def for_saving(uri: str, name: str | None) -> Format:
    """Returns the format called `name`, or else the one that the suffix of `uri` asks for."""
    writable = {format.name: format for format in FORMATS if format.writer}
    base = uris.split(uri)[1]
    if base in ("", ".", ".."):
        raise is_directory(uri)
    if name is not None:
        if name not in writable:
            raise InvalidArgumentError(f"format={name!r} is not one of {', '.join(writable)}", uri)
        return writable[name]
    suffix = os.path.splitext(base)[1].lower()
    for format in writable.values():
        if suffix in format.suffixes:
            return format
    if suffix in _NOT_WRITTEN or MEMBER_SUFFIX.search(base):
        raise InvalidArgumentError(f"fsio does not save to a {suffix} file; {_choices()}", uri)
    return BUNDLE


def is_directory(uri: str) -> InvalidArgumentError:
    """Returns the error for a save that is aimed at a directory."""
    return InvalidArgumentError(f"this is a directory; name a file inside it: {_choices()}", uri)


def already_exists(uri: str) -> AlreadyExistsError:
    """Returns the error for a save that would replace something without leave."""
    return AlreadyExistsError("this already exists; pass overwrite=True to replace it", uri)


def _choices() -> str:
    suffixes = [suffix for format in FORMATS if format.writer for suffix in format.suffixes]
    return "use " + ", ".join([*suffixes, "or a plain prefix such as 'model' for a bundle"])
