"""The files that make up one checkpoint, and the order in which they come and go."""

import contextlib
import enum
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fsio import directories, parallel, store, uris
from fsio.errors import Error, NotDirectoryError, NotFoundError
from fsio.plugin import TEMPORARY, Entry, WriteOptions

_log = logging.getLogger("fsio")


class Role(enum.Enum):
    """What a file is to its checkpoint."""

    HEAD = enum.auto()
    """It names the others, or is the only one. The checkpoint exists while its head does."""
    DATA = enum.auto()
    EXTRA = enum.auto()
    """It goes along, but holds no tensor."""
    STAGED = enum.auto()
    """It shows that a save or a removal has not finished."""


class Member(NamedTuple):
    """What a file's name says: the name of its checkpoint, and its role there."""

    checkpoint: str
    role: Role


@dataclass
class Members:
    """The files of one checkpoint, damaged or not, as URIs."""

    head: str | None = None
    data: list[str] = field(default_factory=list)
    extras: list[str] = field(default_factory=list)
    staged: list[str] = field(default_factory=list)
    borrowed: list[str] = field(default_factory=list)
    """Files that the head names, but that are not its own to delete."""
    is_doubtful: bool = False
    """Whether these may as well be another program's files, which nothing may delete."""

    def add(self, file: str, role: Role) -> None:
        if role is Role.HEAD:
            self.head = file
        else:
            {Role.DATA: self.data, Role.EXTRA: self.extras}.get(role, self.staged).append(file)

    @property
    def files(self) -> list[str]:
        """All of them, with the head first. An extra file is no checkpoint by itself."""
        own = [*filter(None, [self.head]), *self.data]
        return own + (self.extras if own else []) + self.staged

    @property
    def has_lost_head(self) -> bool:
        """Whether the data is here with no head, and with no sign that a writer was at work."""
        return bool(self.data) and not (self.head or self.staged)

    def delete(self) -> None:
        """Deletes the head first, so that a crash leaves all of the checkpoint or none."""
        staged = list(self.staged)
        if self.head and self.data:
            with contextlib.suppress(Error):  # A full disk must not keep anything from going.
                store.put(marker := marker_for(self.head), [], WriteOptions())
                staged.append(marker)
        for batch in (self.files[: bool(self.head)], self.data + self.extras, staged):
            directories.remove_files(batch)


def marker_for(head: str) -> str:
    """Names an empty file that tells data whose head is not due from data that has lost it."""
    return head + TEMPORARY + os.urandom(6).hex()


@contextlib.contextmanager
def tidying() -> Iterator[None]:
    """Surrounds the deletion of what nobody can reach any more. A failure is only logged."""
    try:
        with parallel.uncancellable():
            yield
    except Error as error:
        _log.warning("A file that is no longer needed remains: %s", error)


def starting_with(uri: str) -> list[Entry]:
    """Lists the names beside `uri` that start as its own does."""
    try:
        return store.entries(*uris.split(uri))
    except (NotFoundError, NotDirectoryError):
        return []


def file_names(listing: Iterable[Entry]) -> list[str]:
    """Returns the names that are not folders', in order."""
    return sorted(entry.name for entry in listing if not entry.is_dir)
