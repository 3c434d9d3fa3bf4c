"""Finds the checkpoint that a user's path means."""

import contextlib
import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

from fsio import store, uris
from fsio.checkpoint import formats
from fsio.checkpoint.formats import (
    BUNDLE,
    SAFETENSORS_SET,
    SET_INDEX,
    V1,
    V1_SHARD,
    Format,
    state_file,
)
from fsio.checkpoint.formats.bundle.names import DATA, INDEX, MEMBER_SUFFIX
from fsio.checkpoint.formats.common import seals, zips
from fsio.checkpoint.formats.recognition import recognise, refuse_stand_in
from fsio.checkpoint.formats.safetensors import set_index
from fsio.checkpoint.formats.state_file import STATE_FILE
from fsio.checkpoint.schema.names import listed
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import (
    DataLossError,
    InvalidArgumentError,
    NotDirectoryError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from fsio.plugin import TEMPORARY
from fsio.registry import resolve
from fsio.uris import UriLike

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")

# A model hub's folder holds the same weights in several formats. These are its names, best first.
_HUB_NAMES = (
    "model.safetensors",
    "diffusion_pytorch_model.safetensors",
    "adapter_model.safetensors",
    "tf_model.h5",
)
_WEIGHTS_WORD = re.compile("model|weight|param|ckpt|checkpoint|state|step|epoch", re.IGNORECASE)
_MOST_FILES_TRIED = 16

Recognise = Callable[[str, FileSet], Format]


class Location(NamedTuple):
    """A checkpoint. The format is None for a SavedModel that has no variables."""

    format: Format | None
    uri: str


class Listed(NamedTuple):
    """A checkpoint in a folder, and whether the folder's state file names it as the latest."""

    uri: str
    latest: bool


def locate(uri: str, files: FileSet, recognise: Recognise = recognise) -> Location:
    """Resolves a prefix, any file of a checkpoint, a state file or a folder."""
    return _Search(files, recognise).anything(uri)


def is_same_name(a: str, b: str) -> bool:
    """Whether two URIs spell one name, as `model` and `./model` do. Links are not followed."""
    (filesystem, path), (other, other_path) = resolve(a), resolve(b)
    if store.capabilities(a).directories:
        return filesystem is other and PurePosixPath(path) == PurePosixPath(other_path)
    return filesystem is other and path == other_path


class _Search:
    def __init__(self, files: FileSet, recognise: Recognise) -> None:
        self._files = files
        self._recognise = recognise

    def anything(self, uri: str) -> Location:
        if found := self._named(uri):
            return found
        stat = store.find(uri)
        if stat is not None and stat.is_dir:
            return self._in_folder(uri)
        if found := self._v1_prefix(uri):
            return found
        if stat is None:
            raise NotFoundError("there is no checkpoint here", uri)
        folder, name = uris.split(uri)
        if name == STATE_FILE:
            return self._from_state_file(folder)
        if name in SAVED_MODEL_FILES:
            return self._in_folder(folder)
        if DATA.search(name):
            raise DataLossError("this is a data shard, and its .index file is missing", uri)
        return self._file(uri)

    def _named(self, uri: str) -> Location | None:
        """Returns the checkpoint that `uri` names directly. The likeliest is asked for first."""
        if uri.endswith("/"):
            return None
        is_file = self._files.is_file
        is_single = formats.suffix_of(uri) in formats.FILE_SUFFIXES or uri.endswith(SET_INDEX)
        if is_single and is_file(uri):
            return self._file(uri)
        for prefix in dict.fromkeys([uri, MEMBER_SUFFIX.sub("", uri)]):
            if is_file(prefix + INDEX):
                return Location(BUNDLE, prefix)
        name = uris.split(uri)[1]
        is_part = name in (STATE_FILE, *SAVED_MODEL_FILES) or MEMBER_SUFFIX.search(name)
        if not (is_single or is_part or "?????" in name) and is_file(uri):
            return Location(V1, _all_shards(uri)) if V1_SHARD.search(uri) else self._file(uri)
        if is_file(uri + SET_INDEX):
            return Location(SAFETENSORS_SET, uri + SET_INDEX)
        if is_single and is_file(uri):  # It has just replaced a sharded set.
            return self._file(uri)
        return None

    def _file(self, uri: str) -> Location:
        return Location(self._recognise(uri, self._files), uri)

    def _v1_prefix(self, uri: str) -> Location | None:
        """Resolves the prefix of V1 shards, their pattern, or the `.meta` file beside them."""
        prefix = V1_SHARD.sub("", uri.removesuffix(".meta"))
        folder, name = uris.split(prefix)
        try:
            names = [entry.name for entry in store.entries(folder, name) if not entry.is_dir]
        except (NotFoundError, NotDirectoryError, PermissionDeniedError, UnimplementedError):
            return None  # The name itself is known to be absent, and listing is a right of its own.
        if uri.endswith(".meta") and name in names:
            return self._file(prefix)
        ends = (other[len(name) :] for other in names)
        sets = sorted({prefix + _all_shards(end) for end in ends if V1_SHARD.match(end)})
        if V1_SHARD.search(uri):
            sets = [uri] if uri in sets else []
        if len(sets) > 1:
            raise InvalidArgumentError(f"these shards are of several sets: {listed(sets)}", uri)
        return Location(V1, sets[0]) if sets else None

    def _in_folder(self, folder: str) -> Location:
        names = _file_names(folder)
        if names.intersection(SAVED_MODEL_FILES):
            return self._in_saved_model(folder)
        if STATE_FILE in names:
            return self._from_state_file(folder, names)
        choices = checkpoints_among(names) or _by_content(folder, names)
        for index in (name for name in names if len(choices) > 1 and name.endswith(SET_INDEX)):
            shards = set_index.listed_in(uris.join(folder, index)) - {index.removesuffix(SET_INDEX)}
            choices = [name for name in choices if name not in shards]
        usual = [name for name in _HUB_NAMES if name in choices]
        if usual and ("config.json" in names or len(usual) == len(choices)):
            choices = usual[:1]
        if len(choices) > 1:
            choices = [name for name in choices if not _is_sample(folder, name)] or choices
        if choices and all(set_index.SHARD.search(n) and "-of-00001" not in n for n in choices):
            raise DataLossError(f"this folder has shards, but not their {SET_INDEX} file", folder)
        if len(choices) > 1:
            message = f"this folder has several checkpoints; name one of {listed(choices)}"
            raise InvalidArgumentError(message, folder)
        pickles = (name for name in names if formats.suffix_of(name) in formats.PICKLE_SUFFIXES)
        choice = choices[0] if choices else min(pickles, default=None)  # To say what that is.
        if choice is None:
            raise NotFoundError("this folder has no checkpoint", folder)
        return self.anything(uris.join(folder, choice))

    def _in_saved_model(self, folder: str) -> Location:
        variables = uris.join(folder, "variables")
        prefix = uris.join(variables, "variables")
        if found := self._named(prefix) or self._v1_prefix(prefix):
            return found
        try:
            shards = store.entries(variables, "variables.")
        except NotFoundError:
            shards = []
        if shards:
            raise DataLossError("variables.index is missing; copy the whole model again", variables)
        return Location(None, folder)

    def _from_state_file(self, folder: str, names: Iterable[str] = ()) -> Location:
        uri = uris.join(folder, STATE_FILE)
        try:
            path = state_file.latest(state_file.read_state(uri), names)
        except DataLossError:
            refuse_stand_in(uri, self._files)
            with contextlib.suppress(InvalidArgumentError):  # A checkpoint can have that name too.
                return self._file(uri)
            raise
        for candidate in state_file.candidates(folder, path):
            if found := self._named(candidate) or self._v1_prefix(candidate):
                return found
        choices = checkpoints_among(_file_names(folder))
        advice = f"name one of {listed(choices)}" if choices else "it holds no other"
        raise NotFoundError(f"this names {path!r}, which is not in its folder; {advice}", uri)


def _all_shards(shard: str) -> str:
    return V1_SHARD.sub(r"-?????-of-\g<count>", shard)


def _file_names(folder: str) -> set[str]:
    return {entry.name for entry in store.entries(folder) if not entry.is_dir}


def _by_content(folder: str, names: set[str]) -> list[str]:
    """Finds checkpoints that no suffix gives away, such as V1 files, in a small folder."""
    found = []
    with contextlib.closing(FileSet()) as files:
        for name in sorted(names) if len(names) <= _MOST_FILES_TRIED else []:
            with contextlib.suppress(DataLossError, InvalidArgumentError, UnimplementedError):
                if not _is_staged(name) and files.is_file(uri := uris.join(folder, name)):
                    recognise(uri, files)
                    found.append(name)
    return found


def _is_sample(folder: str, name: str) -> bool:
    """Whether a file looks like the inputs or outputs that people keep beside a checkpoint."""
    suffix = formats.suffix_of(name)
    if suffix != ".npz" or _WEIGHTS_WORD.search(name):
        return suffix == ".npy"
    with contextlib.closing(FileSet()) as files, contextlib.suppress(DataLossError):
        uri = uris.join(folder, name)
        return not seals.read_block(uri, files, zips.read_directory(uri, files).offset, DEFAULT)
    return False


def _is_staged(name: str) -> bool:
    """Whether a file belongs to a write that has not been committed."""
    return TEMPORARY in name or bool(DATA.search(name))


def checkpoints_among(names: set[str]) -> list[str]:
    """Returns the checkpoints that a folder's file names show, as names to open, in order."""
    found = set()
    for name in names:
        whole = set_index.SHARD.sub("", name)
        if name.startswith("._"):  # macOS's side files.
            continue
        if name.endswith((INDEX, ".safetensors" + SET_INDEX)):
            found.add(name.removesuffix(SET_INDEX).removesuffix(INDEX))
        elif V1_SHARD.search(name) and not DATA.search(name):
            found.add(V1_SHARD.sub("", name))
        elif whole != name and (whole in names or whole + SET_INDEX in names):
            continue
        elif formats.suffix_of(name) in formats.FILE_SUFFIXES or formats.V1_FILE.search(name):
            found.add(name)
    return sorted(found, key=_natural_order)


def _natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split("([0-9]+)", name)]


def checkpoints_in(folder: UriLike) -> list[Listed]:
    """Returns the checkpoints in a folder, of any format, in the natural order of their names."""
    folder = uris.expanded(folder)
    names = _file_names(folder)
    latest = []
    if STATE_FILE in names:
        with contextlib.suppress(DataLossError):
            path = state_file.latest(state_file.read_state(uris.join(folder, STATE_FILE)), names)
            latest = state_file.candidates(folder, V1_SHARD.sub("", path))
    found = (uris.join(folder, n) for n in checkpoints_among(names) or _by_content(folder, names))
    return [Listed(uri, uri in latest) for uri in found]
