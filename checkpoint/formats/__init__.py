"""The file formats. Each turns metadata into a table of tensors, and contents into files."""

import os
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass

from fsio import uris
from fsio.checkpoint.formats.bundle.names import MEMBER_SUFFIX
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Scaffold, Table
from fsio.checkpoint.transfer import Progress
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.sources import Source
from fsio.errors import AlreadyExistsError, InvalidArgumentError


@dataclass(frozen=True)
class Contents:
    """What a format is given to write. Tied tensors are one source under several names."""

    tensors: dict[str, Source]
    manifest: Manifest
    max_shard_size: int | None = None
    """The most bytes of tensors in one file. Only safetensors takes it."""
    scaffold: Callable[[], Scaffold] | None = None
    """The `Table.scaffold` of the checkpoint that is being converted."""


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
        if contents.max_shard_size is not None and self.name != SAFETENSORS.name:
            raise InvalidArgumentError(f"max_shard_size is for safetensors, not {self.name}", uri)
        for name, source in contents.tensors.items():
            if not source.dtype.code:
                message = f"cannot save {name!r}: fsio reads {source.dtype} but does not write it"
                raise InvalidArgumentError(f"{message}; leave it out", uri)
        pkgutil.resolve_name(f"{__name__}.{self.writer}")(uri, contents, overwrite, progress)


SET_INDEX = ".index.json"
"""Added to the name of a safetensors file, it names the index of a sharded set."""
KERAS_WEIGHTS = "model.weights.h5"
V1_SHARD = re.compile(r"-(?:[0-9]{5}|\?{5})-of-(?!0{5})(?P<count>[0-9]{5})\Z")
V1_FILE = re.compile(r"\.ckpt(-[0-9]+)?\Z")
"""The usual end of a V1 file's name, though any name will do."""

BUNDLE = Format("tf-bundle", "bundle.read:read_table", "bundle.write:write")
OBJECTS = Format("tf-object", "bundle.read:read_table", "bundle.object_write:write")
V1 = Format("tf-v1", "v1:read_table")
SAFETENSORS = Format(
    "safetensors", "safetensors.read:read_table", "safetensors.sets:write", (".safetensors",)
)
SAFETENSORS_SET = Format("safetensors", "safetensors.sets:read_table")
HDF5 = Format("hdf5", "hdf5.read:read_table", "hdf5.write:write", (".h5", ".hdf5"))
KERAS = Format("keras", "hdf5.read:read_keras_table", suffixes=(".keras",))
NPZ = Format("npz", "npz.read:read_table", "npz.write:write", (".npz",))
NPY = Format("npy", "common.npy:read_table", suffixes=(".npy",))
FORMATS = (BUNDLE, OBJECTS, V1, SAFETENSORS, HDF5, KERAS, NPZ, NPY)

FILE_SUFFIXES = frozenset(suffix for format in FORMATS for suffix in format.suffixes)
"""The suffixes that say that a file is a checkpoint by itself."""
PICKLE_SUFFIXES = frozenset({".bin", ".pickle", ".pkl", ".pt", ".pth"})
_NOT_WRITTEN = FILE_SUFFIXES | PICKLE_SUFFIXES | {".gguf", ".msgpack", ".onnx", ".pb", ".tflite"}


def suffix_of(uri: str) -> str:
    """Returns the suffix in lower case."""
    return os.path.splitext(uris.split(uri)[1])[1].lower()


def for_saving(uri: str, name: str | None) -> Format:
    """Returns the format called `name`, or else the one that the suffix of `uri` asks for."""
    writable = {format.name: format for format in FORMATS if format.writer}
    base = uris.split(uri)[1]
    if base in ("", ".", ".."):
        raise is_directory(uri)
    if MEMBER_SUFFIX.search(base):
        raise InvalidArgumentError(f"this names one file of a bundle; {_choices()}", uri)
    if name is not None:
        if name not in writable:
            raise InvalidArgumentError(f"format={name!r} is not one of {', '.join(writable)}", uri)
        return writable[name]
    if base.endswith(SET_INDEX):
        return SAFETENSORS
    suffix = suffix_of(uri)
    for format in writable.values():
        if suffix in format.suffixes:
            return format
    if suffix in _NOT_WRITTEN:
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
