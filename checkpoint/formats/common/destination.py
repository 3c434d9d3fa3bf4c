"""Gives a name to a new checkpoint, and clears away whatever had that name before.

One name can stand for checkpoints of several formats, such as a file `NAME` and a bundle with the
head `NAME.index`. Readers try them in a fixed order, so deleting the old ones once the new is
durable changes what the name means in one step.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fsio import directories, store, uris
from fsio.checkpoint.formats.common import claims
from fsio.checkpoint.formats.common.members import Members, marker_for, tidying
from fsio.errors import AbortedError, AlreadyExistsError, InvalidArgumentError
from fsio.plugin import Entry, WriteOptions

_MAX_RACES = 20
_MOST_MODES_READ = 16
_OWNER_ONLY = 0o600


class Occupants(NamedTuple):
    """What has a name now."""

    listing: list[Entry]
    """The entries beside it that could belong to it."""
    checkpoints: dict[str, Members]
    """By the head that each has, or would have."""
    is_taken: bool = False
    """Whether some other file has this very name."""


class Terms(NamedTuple):
    """How the files of one new checkpoint are to be written."""

    overwrite: bool
    listing: list[Entry]
    mode: int | None = None
    heir_of: str | None = None
    is_claimed: bool = False
    """Whether the names of its data are a claim's, which no other save has or looks at."""

    def creating(self) -> WriteOptions:
        """Returns the options for a file whose name must be free."""
        return WriteOptions(
            create_only=True,
            durable=True,
            mode=self.mode,
            heir_of=self.heir_of,
            replace_link=True,
            unwatched=self.is_claimed,
        )

    def replacing(self) -> WriteOptions:
        """Returns the options for a file that may take the place of another, given leave."""
        return dataclasses.replace(self.creating(), create_only=not self.overwrite)

    def swapping(self, version: str | None) -> WriteOptions:
        """Returns the options for a head that must still have `version`, or be absent."""
        return dataclasses.replace(self.creating(), create_only=version is None, if_version=version)


class Destination(NamedTuple):
    """The name that a checkpoint is to have."""

    uri: str
    overwrite: bool
    survey: Callable[[str], Occupants]
    is_vacant: bool = False
    """Whether the caller knows that nothing has the name, which spares listing a crowded folder."""
    is_step: bool = False
    """Whether a manager may take its unfinished files for a dead writer's, and delete them."""

    def publish(self, head_end: str, write: Callable[[Terms], object], head: str = "") -> None:
        """Has `write` commit the checkpoint whose head is `uri + head_end`, in place of any other.

        `head` is for one whose name is not made that way.

        No store deletes on a condition, so racing writers of two formats can delete each other's
        heads. The one that deletes last sees that, and writes again.

        So does a step whose marker has gone. A manager deletes the marker and then looks for the
        head, while we commit the head and then look for the marker, so one of us sees the other.
        """
        head = head or self.uri + head_end
        for _ in range(_MAX_RACES):
            occupants = self.check(head_end)
            store.make_parents(head)
            old = [members for members in occupants.checkpoints.values() if members.head]
            rivals = [
                (m.head, m.data, store.find(m.head)) for m in old if m.head and m.head != head
            ]
            is_first = head_end.startswith(".") and len(rivals) == len(old)
            with self._marked(head, occupants) if is_first else contextlib.nullcontext() as marker:
                try:
                    write(self._terms(occupants.listing, old, head))
                except AlreadyExistsError:
                    raise already_exists(self.uri) from None
                is_swept = self.is_step and marker and not store.find(marker)
            if is_swept:
                self._replace(overwrite=True, is_vacant=False).publish(head_end, write, head)
                return
            for its_head, data, stat in rivals:
                if store.find(its_head) == stat:  # Or else another writer has been here.
                    Members(its_head, claims.unclaimed(data, occupants.listing)).delete()
            if not rivals or any(map(store.find, [head, *(rival[0] for rival in rivals)])):
                return
        raise AbortedError("other writers kept replacing this checkpoint", self.uri)

    def check(self, head_end: str = "") -> Occupants:
        """Refuses a name that may not be replaced."""
        occupants = Occupants([], {}) if self.is_vacant else self.survey(self.uri)
        name = uris.split(self.uri)[1]
        namesakes = [entry for entry in occupants.listing if entry.name == name]
        if any(entry.is_dir for entry in namesakes) and not head_end.startswith("/"):
            message = "this is a directory; name a file or a prefix inside it"
            raise InvalidArgumentError(message, self.uri)
        in_use = occupants.is_taken or any(m.head for m in occupants.checkpoints.values())
        if in_use and not self.overwrite:
            raise already_exists(self.uri)
        return occupants

    def terms_of_extras(self) -> Terms:
        """Returns the terms for a file that goes along with the checkpoint that is here."""
        occupants = self.survey(self.uri)
        return self._terms(occupants.listing, list(occupants.checkpoints.values()), self.uri)

    def _terms(self, listing: list[Entry], old: list[Members], head: str) -> Terms:
        """The new files are as private as the most private of the old."""
        if not store.capabilities(head).directories:
            return Terms(self.overwrite, listing)
        name = uris.split(head)[1]
        is_link = any(entry.name == name and entry.is_link for entry in listing)
        if is_link and self.overwrite and not store.find(head):
            directories.remove_files([head])  # It leads nowhere, so it has no version to swap.
        files = [file for members in old for file in members.files[:_MOST_MODES_READ]]
        stats = {file: store.find(file) for file in files}
        modes = {file: s.mode for file, s in stats.items() if s and s.mode is not None}
        if not modes:
            return Terms(self.overwrite, listing)
        mode = functools.reduce(operator.and_, modes.values()) | _OWNER_ONLY
        return Terms(
            self.overwrite, listing, mode, uris.split(min(modes, key=modes.__getitem__))[1]
        )

    @contextlib.contextmanager
    def _marked(self, head: str, before: Occupants) -> Iterator[str]:
        """The marker stays for as long as this leaves data with no head."""
        marker = marker_for(head)
        store.put(marker, [], WriteOptions())
        try:
            yield marker
        except BaseException:
            with tidying():
                left = self.survey(self.uri).checkpoints.get(head, Members())
                if left.head or left.data == before.checkpoints.get(head, Members()).data:
                    directories.remove_files([marker])
            raise
        with tidying():
            directories.remove_files([marker])


def already_exists(uri: str) -> AlreadyExistsError:
    """Returns the error for a save that would replace something without leave."""
    return AlreadyExistsError("this already exists; pass overwrite=True to replace it", uri)
