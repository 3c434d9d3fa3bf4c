"""The list of formats, and the questions that are put to each in turn."""

import contextlib
from collections.abc import Iterable

from fsio import uris
from fsio.checkpoint.formats.bundle import Bundle, ObjectBundle
from fsio.checkpoint.formats.common import impostors
from fsio.checkpoint.formats.common.destination import Destination, Occupants
from fsio.checkpoint.formats.common.format import (
    Contents,
    FolderFormat,
    Format,
    Specimen,
    suffix_of,
)
from fsio.checkpoint.formats.common.members import Member, Members, Role, file_names, starting_with
from fsio.checkpoint.formats.flax import Flax
from fsio.checkpoint.formats.gguf import Gguf, GgufSplit
from fsio.checkpoint.formats.hdf5 import Hdf5, KerasArchive
from fsio.checkpoint.formats.npz import Npy, Npz
from fsio.checkpoint.formats.onnx import Onnx
from fsio.checkpoint.formats.orbax import Orbax
from fsio.checkpoint.formats.safetensors import Safetensors, SafetensorsSet
from fsio.checkpoint.formats.torch import Torch
from fsio.checkpoint.formats.torch.dcp import Dcp
from fsio.checkpoint.formats.v1 import V1File, V1Shards
from fsio.checkpoint.schema.dtypes import DType
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, Error, InvalidArgumentError, NotFoundError
from fsio.plugin import TEMPORARY, Entry

DEFAULT: Bundle = Bundle()
"""The format of a name that asks for no other."""

FORMATS: list[Format] = [
    DEFAULT,
    ObjectBundle(),
    KerasArchive(),
    SafetensorsSet(others=[Torch(), Flax()]),
    Safetensors(),
    Torch(),
    Dcp(),
    Npz(),
    Npy(),
    GgufSplit(),
    Gguf(),
    Onnx(),
    V1Shards(),
    V1File(),
    Hdf5(),
    Orbax(),
    Flax(),
]
"""Where several could claim a file or a name, the first does."""

STATE_FILE = "checkpoint"
"""The file that lists a run's steps. It takes no name from a checkpoint beside it."""
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
PICKLE_SUFFIXES = frozenset({".bin", ".pickle", ".pkl", ".pt", ".pth"})
_NO_CHECKPOINT = (DataLossError, InvalidArgumentError, NotFoundError)
_NOT_WRITTEN = {".gguf", ".msgpack", ".onnx", ".pb", ".pickle", ".pkl", ".tflite"}
_SLIPS = {".hdf": ".hdf5", ".hd5": ".hdf5", ".h5py": ".h5"}


def folder_formats() -> list[FolderFormat]:
    """Returns those whose checkpoints are folders."""
    return [format for format in FORMATS if isinstance(format, FolderFormat)]


def by_suffix(uri: str) -> Format | None:
    """Returns the format of single files that are named as this one is."""
    suffix = suffix_of(uri)
    return next((format for format in FORMATS if suffix in format.suffixes), None)


def claim(file: str) -> tuple[Format, Member] | None:
    """Says which checkpoint a file belongs to, going by its name alone."""
    final, is_staged, _ = file.partition(TEMPORARY)
    for format in FORMATS:
        if member := format.member(final):
            return format, member._replace(role=Role.STAGED) if is_staged else member
    return None


def owner_of(uri: str) -> str:
    """Returns the name of the checkpoint that a file seems to be part of, or else `uri` itself."""
    claimed = claim(uris.split(uri)[1])
    return uris.beside(uri, claimed[1].checkpoint) if claimed else uri


def of_folder(listing: Iterable[Entry]) -> Format | None:
    """Returns the format of a folder with these entries, if it is itself a checkpoint."""
    names = set(file_names(listing))
    return next((format for format in folder_formats() if format.recognises_folder(names)), None)


def of_headless_folder(listing: list[Entry]) -> FolderFormat | None:
    """Returns the format whose data is in a folder that is no checkpoint."""
    paths = {entry.name + "/" * entry.is_dir for entry in listing}
    return next((format for format in folder_formats() if format.has_lost_head(paths)), None)


def recognise(uri: str, files: FileSet) -> Format:
    """Returns the format of one file, or raises an error that says what it is instead."""
    specimen = Specimen(uri, files)
    found = next((format for format in FORMATS if format.recognises(specimen)), None)
    if found is None:
        impostors.refuse_stand_in(uri, files)
        found = next((format for format in FORMATS if format.resembles(specimen)), None)
    if found is None:
        impostors.refuse_other_kind(uri, files)
        raise _not_a_checkpoint(specimen)
    return found


def recognise_damaged(uri: str, files: FileSet) -> Format:
    """Takes the name's word for a file whose content is too damaged to say what it is."""
    try:
        return recognise(uri, files)
    except DataLossError:
        if format := by_suffix(uri) or _by_head_name(uri):
            return format
        raise


def _by_head_name(uri: str) -> Format | None:
    claimed = claim(uris.split(uri)[1])
    return claimed[0] if claimed and claimed[1].role is Role.HEAD else None


def _not_a_checkpoint(specimen: Specimen) -> Error:
    uri = specimen.uri
    if not specimen.size:
        return DataLossError("the file is empty; copy or download it again", uri)
    if specimen.zip_names:
        message = "this zip archive has no arrays or weights; unpack it first"
    elif (named := by_suffix(uri) or _by_head_name(uri)) and named.may_be_damaged(specimen):
        message = "the file is cut short or damaged: its content is in no checkpoint format"
        return DataLossError(f"{message}; copy it again", uri)
    elif suffix_of(uri) in (".pb", ".pbtxt", ".meta"):
        message = "this is a graph with no checkpoint; use fsio.runtime"
    else:
        message = "this file is not a checkpoint, or is one that was cut short"
    return InvalidArgumentError(message, uri)


def neighbours(name: str) -> list[Entry]:
    """Lists the entries that could belong to a checkpoint called `name`."""
    stem = name[: -len(suffix_of(name))] if by_suffix(name) else name
    return starting_with(stem)


def named(name: str, listing: list[Entry]) -> dict[Format, Members]:
    """Returns the checkpoints of every format that are called `name`, and what is left of any."""
    found = {}
    for format in FORMATS:
        if format.head_end != "" and (members := format.members(name, listing)).files:
            found[format] = members
    base = uris.split(name)[1]
    single = by_suffix(name)  # Such a file is opened first, whatever it holds.
    if single is None and any(entry.name == base and not entry.is_dir for entry in listing):
        with FileSet() as files, contextlib.suppress(*_NO_CHECKPOINT):
            single = recognise_damaged(name, files)
    if single and single not in found and (members := single.members(name, listing)).files:
        found[single] = members
    return found


def _survey(name: str) -> Occupants:
    listing, base = neighbours(name), uris.split(name)[1]
    by_head = {
        members.head or name + (format.head_end or ""): format.without_shared(members)
        for format, members in named(name, listing).items()
        if not members.is_doubtful
    }
    is_taken = any(entry.name == base != STATE_FILE and not entry.is_dir for entry in listing)
    return Occupants(listing, by_head, is_taken)


def destination(uri: str, overwrite: bool, **known: bool) -> Destination:
    """Returns the place for a checkpoint."""
    return Destination(uri, overwrite, _survey, **known)


def for_saving(uri: str, name: str | None = None) -> Format:
    """Returns the format called `name`, or else the one that `uri` asks for."""
    written = {format.name: format for format in FORMATS if format.is_written}
    suffixes = [suffix for format in written.values() for suffix in format.suffixes]
    choices = f"use {', '.join(suffixes)}, or a plain prefix such as 'model' for a bundle"
    base = uris.split(uri)[1]
    if name is not None and name not in written:
        raise InvalidArgumentError(f"format={name!r} is not one of {', '.join(written)}", uri)
    headed = (f for f in FORMATS if f.head_end and base.endswith(f.head_end))
    asked = by_suffix(uri) or next(headed, DEFAULT)
    format = written.get(name or asked.name, DEFAULT)
    if problem := name_problem(base, is_file=bool(format.suffixes)):
        raise InvalidArgumentError(f"{problem}; {choices}", uri)
    if name is None and (asked.name not in written or suffix_of(uri) in _NOT_WRITTEN):
        raise InvalidArgumentError(f"fsio does not save to a {suffix_of(uri)} file; {choices}", uri)
    if name is None and format is DEFAULT and (meant := _misspelt(suffix_of(uri))):
        raise InvalidArgumentError(
            f"did you mean {meant}? If not, give format={format.name!r}", uri
        )
    return format


def _misspelt(suffix: str) -> str | None:
    """Returns the suffix that this one is a slip for. A short one is near too many words."""
    if len(suffix) < len(".safetens") or "-" in suffix:  # As in the prefix of a numbered step.
        return _SLIPS.get(suffix)
    import difflib

    return next(iter(difflib.get_close_matches(suffix, Safetensors.suffixes, 1, 0.85)), None)


def name_problem(name: str, is_file: bool) -> str | None:
    """Says why a new checkpoint of that name would be taken for something else."""
    if name in ("", ".", ".."):
        return "this is a directory, and a name inside it is needed"
    if DEFAULT.member(name.lower()):
        return "this names one file of a bundle"
    if TEMPORARY in name:
        return f"{TEMPORARY!r} marks what an unfinished save has left"
    is_part = not by_suffix(name) and (claimed := claim(name)) and claimed[1].role is Role.DATA
    is_head = name in SAVED_MODEL_FILES or any(name in format.heads for format in folder_formats())
    return "another format has a file of this name" if is_file and (is_part or is_head) else None


def check_writable(format: Format, contents: Contents) -> None:
    """Refuses what `format` has no way to write."""
    if contents.team.size > 1 and (not format.takes_team or contents.max_shard_size is not None):
        raise InvalidArgumentError("a group saves a bundle with a shard a rank; convert it later")
    if contents.max_shard_size is not None and not format.takes_max_shard_size:
        able = ", ".join(format.name for format in FORMATS if format.takes_max_shard_size)
        raise InvalidArgumentError(f"max_shard_size is for {able}, not {format.name}")
    for name, source in contents.tensors.items():
        if source.dtype not in format.types:
            raise InvalidArgumentError(f"cannot save {name!r}: {_lacking(format, source.dtype)}")


def _lacking(format: Format, dtype: DType) -> str:
    able = [other.name for other in FORMATS if other.is_written and dtype in other.types]
    if not able:
        return f"fsio reads {dtype} but does not write it; leave it out"
    return f"{format.name} has no {dtype}; cast it, or save as one of {', '.join(able)}"
