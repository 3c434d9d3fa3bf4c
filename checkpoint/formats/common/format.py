"""What a format supplies. A subclass and one line in `registry` make a new one."""

import abc
import contextlib
import functools
import importlib
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from fsio import directories, store, uris
from fsio.checkpoint.formats.common import zips
from fsio.checkpoint.formats.common.destination import Destination, Terms
from fsio.checkpoint.formats.common.members import Member, Members, Role, file_names
from fsio.checkpoint.formats.common.step_records import StepRecord
from fsio.checkpoint.formats.common.team import Team
from fsio.checkpoint.schema.checksums import CRC32, CRC32C
from fsio.checkpoint.schema.dtypes import NAMED, DType
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Scaffold, Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.sources import Source
from fsio.errors import DataLossError, FailedPreconditionError, UnimplementedError
from fsio.plugin import TEMPORARY, Entry, WriteOptions
from fsio.progress import Progress

_START_BYTES = 512
_WEIGHTS_WORD = re.compile(
    "model|weight|param|ckpt|checkpoint|step|epoch|best|last|(?:^|train_)state", re.IGNORECASE
)


@dataclass(frozen=True)
class Contents:
    """What a format is given to write. Tied tensors are one source under several names."""

    tensors: dict[str, Source]
    manifest: Manifest
    max_shard_size: int | None = None
    """The most bytes of tensors in one file."""
    scaffold: Callable[[], Scaffold] | None = None
    """The `Table.scaffold` of the checkpoint that is being converted."""
    team: Team = field(default_factory=lambda: Team(None))
    """The processes that each hold a part of the tensors."""
    incremental: bool = False
    """Whether the next save may share this one's unchanged tensors, as this shares `base`'s."""
    base: str | None = None


class Original(NamedTuple):
    """An open, valid checkpoint that is being copied."""

    uri: str
    files: list[str]
    """As in its table."""
    members: Members
    """What a listing shows of it, if the store gives one."""
    read: Callable[[str], bytes]
    """Returns a small file of the version that is open."""
    copy_file: Callable[[str, str, WriteOptions], None]


class Specimen:
    """A file whose format is to be told."""

    def __init__(self, uri: str, files: FileSet) -> None:
        self.uri = uri
        self.files = files
        self.size = files.size(uri)
        self.start = files.read(uri, 0, min(self.size, _START_BYTES))

    @functools.cached_property
    def zip_names(self) -> list[str]:
        """The names of its members, if it is a zip archive."""
        if not self.start.startswith(zips.LOCAL_HEADER):
            return []
        return [member.name for member in zips.read_directory(self.uri, self.files).members]


class Format(abc.ABC):
    """One way to store a checkpoint. The defaults are for a single file that fsio only reads."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()
    """Those of a file that is a checkpoint by itself. They choose the format of a save."""
    head_end: ClassVar[str | None] = ""
    """What the head adds to the checkpoint's name, or None where no file names the others."""
    extra_ends: ClassVar[tuple[str, ...]] = ()
    """What the files that go along with it add to its name."""
    usual_names: ClassVar[tuple[str, ...]] = ()
    """What a model hub calls its weights in this format, best first."""
    is_written: ClassVar[bool] = False
    writer: ClassVar[str] = ""
    """The module that `write` imports on first use."""
    types: ClassVar[frozenset[DType]] = NAMED
    """Those that it writes, as its own or under another label."""
    takes_max_shard_size: ClassVar[bool] = False
    takes_team: ClassVar[bool] = False
    is_pickle: ClassVar[bool] = False
    """Whether its table has all that unpickling its file would import."""
    keeps_ties: ClassVar[bool] = False
    """Whether tied tensors are stored once, and not in full under each name."""

    def import_writer(self) -> None:
        """Imports what a background save needs, so that no fork finds an import half done."""
        CRC32.functions(), CRC32C.functions()
        if self.writer:
            importlib.import_module(self.writer)

    def recognises(self, specimen: Specimen) -> bool:
        """Whether a file starts as only this format's do."""
        return False

    def resembles(self, specimen: Specimen) -> bool:
        """Looks further into a file that no format recognises."""
        return False

    def may_be_damaged(self, specimen: Specimen) -> bool:
        """Whether a file that is this format's only by name is likelier damaged than foreign."""
        return True

    def find(self, uri: str, files: FileSet) -> str | None:
        """Returns the checkpoint of several files that `uri` names, or names a member of."""
        return None

    def is_sample(self, uri: str) -> bool:
        """Whether a file looks like the inputs or outputs that people keep beside a checkpoint."""
        return False

    def member(self, file: str) -> Member | None:
        """Says what a file's name makes it, if it is one of this format's."""
        return Member(file, Role.HEAD) if suffix_of(file) in self.suffixes else None

    def name_of(self, uri: str) -> str:
        """Returns the name of the checkpoint that is opened as `uri`."""
        return uri

    def opened_as(self, name: str, members: Members) -> str:
        """Undoes `name_of`."""
        return name

    def members(self, uri: str, listing: list[Entry]) -> Members:
        """Picks a checkpoint's files from those beside it, even if it is damaged."""
        name = uris.split(self.name_of(uri))[1]
        found = Members()
        for file in file_names(listing):
            final, is_staged, _ = file.partition(TEMPORARY)
            is_whole = final == name and self.head_end == ""
            member = Member(name, Role.HEAD) if is_whole else self.member(final)
            if file.removeprefix(name) in self.extra_ends:
                found.add(uris.beside(uri, file), Role.EXTRA)
            elif member and member.checkpoint == name:
                found.add(uris.beside(uri, file), Role.STAGED if is_staged else member.role)
        return found

    @abc.abstractmethod
    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        """Reads the metadata of the checkpoint at `uri`."""

    def write(
        self, destination: Destination, contents: Contents, progress: Progress | None
    ) -> None:
        """Saves durably, leaving the old checkpoint or the new one whatever happens."""
        raise UnimplementedError(f"fsio does not write {self.name}", destination.uri)

    def copy(self, original: Original, destination: Destination) -> None:
        """Copies the files as they are, with the same promise as `write`."""
        source, target = original.files[0], destination.uri
        destination.publish("", lambda terms: original.copy_file(source, target, terms.replacing()))

    def without_shared(self, members: Members) -> Members:
        """Leaves out the files that another checkpoint needs too."""
        return members

    def remove(self, uri: str, members: Members) -> None:
        """Deletes the checkpoint, so that a crash leaves all of it or none."""
        self.without_shared(members).delete()


class Location(NamedTuple):
    """A checkpoint, as its format opens it."""

    format: Format
    uri: str

    @property
    def name(self) -> str:
        return self.format.name_of(self.uri)


class FolderFormat(Format):
    """A checkpoint that is a folder, perhaps with subfolders. `head_end` starts with a slash."""

    head_end: ClassVar[str]
    other_heads: ClassVar[tuple[str, ...]] = ()
    """The names of files that stand in for the usual head."""

    @abc.abstractmethod
    def owns(self, path: str) -> bool:
        """Whether the file at this path inside the folder is one of the checkpoint's own."""

    @property
    def heads(self) -> tuple[str, ...]:
        """The names of the files that can make a folder a checkpoint, the usual one first."""
        return self.head_end[1:], *self.other_heads

    def recognises_folder(self, names: Collection[str]) -> bool:
        """Whether a folder with these files is itself a checkpoint."""
        return any(head in names for head in self.heads)

    def resembles_folder(self, folder: str, listing: list[Entry]) -> bool:
        """Looks further into a folder where no format finds anything."""
        return False

    def step_record(self, folder: str, listing: list[Entry]) -> StepRecord | None:
        """Returns what this format's library noted in a step's folder, if it did."""
        return None

    def head_in(self, folder: str, files: FileSet) -> str | None:
        """Returns the file that makes the folder a checkpoint."""
        return next(filter(files.is_file, (uris.join(folder, name) for name in self.heads)), None)

    def has_lost_head(self, paths: Collection[str]) -> bool:
        """Whether a folder that it does not recognise has its data. Subfolders end in a slash."""
        return any(map(self.owns, paths))

    def remains(self, uri: str) -> list[str]:
        """Returns the paths of its files in a folder that has lost its head."""
        return [*filter(self.owns, file_names(store.entries(uri)))]

    def lost_head(self, uri: str) -> DataLossError:
        """Returns the error for such a folder."""
        message = f"its {self.head_end[1:]} file is missing, or its save did not finish"
        return DataLossError(f"{message}; bring that back, or remove the rest", uri)

    def find(self, uri: str, files: FileSet) -> str | None:
        folder, name = uris.split(uri)
        return folder if name == self.head_end[1:] and files.is_file(uri) else None

    def name_of(self, uri: str) -> str:
        return uris.strip_slashes(uri)

    def members(self, uri: str, listing: list[Entry]) -> Members:
        """Every save asks this, so the listing must show a folder before any request is made."""
        name = uris.split(self.name_of(uri))[1]
        if name in ("", ".", "..") or any(e.name == name and e.is_dir for e in listing):
            return self.members_inside(uri)
        return Members()

    def members_inside(self, uri: str) -> Members:
        """Does `members`, whatever is beside the folder."""
        with FileSet() as files:
            head = self.head_in(uri, files)
        if not head:
            return Members()
        paths = filter(self.owns, file_names(directories.descendants(uri)))
        return Members(head, [file for path in paths if (file := uris.join(uri, path)) != head])

    def copy(self, original: Original, destination: Destination) -> None:
        """The head may name files that are not named as the format's own."""
        target, folder = destination.uri, uris.join(original.uri, "")
        files = [*self.members_inside(original.uri).files, *original.files]
        copies = {uris.safe_join(target, file.removeprefix(folder)): file for file in files}

        def write(terms: Terms) -> None:
            if self.members_inside(target).head:
                raise cannot_swap(target)
            for copy, file in reversed(copies.items()):
                store.make_parents(copy)
                original.copy_file(file, copy, terms.replacing())

        destination.publish(self.head_end, write)

    def remove(self, uri: str, members: Members) -> None:
        """Also removes the folders that this leaves empty."""
        members.delete()
        folder, emptied = self.name_of(uri), set()
        for file in members.files:
            while (file := uris.split(file)[0]).startswith(folder) and file not in emptied:
                emptied.add(file)
        for path in sorted(emptied, reverse=True):
            with contextlib.suppress(OSError):
                directories.rmdir(path)


def cannot_swap(uri: str) -> FailedPreconditionError:
    """Returns the error for an overwrite that a crash could leave half done."""
    message = "this format cannot be replaced in one step; remove this first, or use convert"
    return FailedPreconditionError(message, uri)


def is_named_as_weights(uri: str) -> bool:
    """Whether a file's name suggests a checkpoint, and not the samples kept beside one."""
    return bool(_WEIGHTS_WORD.search(uris.split(uri)[1]))


def suffix_of(uri: str) -> str:
    """Returns the suffix in lower case."""
    return os.path.splitext(uris.split(uri)[1])[1].lower()
