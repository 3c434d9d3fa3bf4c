"""Finds the checkpoint that a user's path means, by asking each format."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from fsio import links, store, uris
from fsio.checkpoint.formats import pointers, registry
from fsio.checkpoint.formats.common.format import Format, Location, suffix_of
from fsio.checkpoint.formats.common.members import Members, Role, file_names
from fsio.checkpoint.formats.second_looks import REFUSALS, confirming
from fsio.checkpoint.schema.names import listed
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import (
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnimplementedError,
)
from fsio.plugin import TEMPORARY, Entry

TRAINER_STATE = "trainer_state.json"

_MOST_FILES_TRIED = 16
_MODEL_FOLDER_SIGNS = {"config.json", "adapter_config.json", TRAINER_STATE}
_BESIDE_THE_WEIGHTS = re.compile(
    r"(optimizer|scheduler|scaler|rng_state(_[0-9]+)?|training_args)\b.*"
)

Recognise = Callable[[str, FileSet], Format]
ByName = dict[str, tuple[Format, Members]]


def locate(uri: str, files: FileSet, recognise: Recognise = registry.recognise) -> Location:
    """Resolves a checkpoint's name, any of its files, a state file or a folder."""
    uri = store.pinned(uri)
    return confirming(uri, lambda: _Search(files, recognise).anything(uri), REFUSALS)


def require_direct(asked: str, found: Location) -> None:
    """Refuses to copy or delete through a subfolder, such as `variables`, that links elsewhere."""
    for folder in (asked, uris.split(asked)[0]):
        if found.uri.startswith(uris.join(folder, "")):
            links.require_inside(uris.split(found.uri)[0], folder)
            return


class _Search(NamedTuple):
    files: FileSet
    recognise: Recognise

    def anything(self, uri: str) -> Location:
        if found := self._by_head(uri):
            return found
        stat = store.find(uri)
        if stat is not None and stat.is_dir:
            return self._in_folder(uri)
        folder, name = uris.split(uri)
        if stat and name in pointers.NAMES:
            return self._in_folder(folder, by_pointer=True)
        if found := self._by_listing(uri):
            return found
        if stat:
            return self._file(uri)
        from fsio.checkpoint.formats import vacancy  # Its patterns are slow to compile.

        vacancy.require_reachable(uri)
        raise NotFoundError("there is no checkpoint here", uri)

    def _by_head(self, uri: str) -> Location | None:
        """Asks for the likeliest file first, and needs no right to list."""
        name = uris.split(uri)[1]
        if registry.by_suffix(uri) and self.files.is_file(uri):
            return self._file(uri)
        for format in registry.FORMATS if name else ():
            if found := format.find(uri, self.files):
                return Location(format, found)
        claimed = registry.claim(name)
        is_member = claimed and (claimed[0] is registry.DEFAULT or claimed[1].role != Role.HEAD)
        is_part = not name or name in pointers.NAMES or is_member
        return self._file(uri) if not is_part and self.files.is_file(uri) else None

    def _by_listing(self, uri: str) -> Location | None:
        """Finds what has no head, has lost it, or was replaced while its heads were asked for."""
        name = registry.owner_of(uri)
        try:
            listing = registry.neighbours(name)
        except (PermissionDeniedError, UnimplementedError):
            return None  # The name itself is known to be absent, and listing is a right of its own.
        found = registry.named(name, listing)
        linked = {uris.beside(name, entry.name) for entry in listing if entry.is_link}
        for format, members in found.items():
            if members.head:
                if members.head in linked and not self.files.is_file(members.head):
                    raise DataLossError("this link leads nowhere; mend or remove it", members.head)
                self.files.size(members.head)  # Pins it, so that its removal is told from damage.
                if format.head_end == "":
                    return self._file(name)
                return Location(format, format.opened_as(name, members))
        for format, members in found.items():
            if members.has_lost_head:
                message = (
                    f"its {format.head_end} file is missing; bring that back, or remove the rest"
                )
                raise DataLossError(message, members.data[0])
        return None

    def _file(self, uri: str) -> Location:
        return Location(self.recognise(uri, self.files), uri)

    def _in_folder(self, folder: str, by_pointer: bool = False) -> Location:
        listing = store.entries(folder)
        names = set(file_names(listing))
        if format := registry.of_folder(listing):
            return Location(format, folder)
        try:
            if found := pointers.follow(folder, names, self.files, self._by_name):
                return found
        except DataLossError as error:
            if by_pointer or not (
                pointers.is_a_note(error.uri) and checkpoints_among(folder, listing)
            ):
                raise
        choices = _likeliest(folder, names, checkpoints_among(folder, listing))
        if has_lost_weights(listing, choices):
            raise DataLossError("it has no weights; name one of the files that are left", folder)
        if len(choices) > 1:
            message = f"this folder has several checkpoints; name one of {listed(choices)}"
            raise InvalidArgumentError(message, folder)
        pickles = (name for name in names if suffix_of(name) in registry.PICKLE_SUFFIXES)
        choice = choices[0] if choices else min(pickles, default=None)  # To say what that is.
        if choice is None:
            for format in registry.folder_formats():
                if format.resembles_folder(folder, listing):
                    return Location(format, folder)
            if headless := registry.of_headless_folder(listing):
                raise headless.lost_head(folder)
            from fsio.checkpoint.formats import vacancy

            vacancy.require_vacant(folder)
            raise NotFoundError("this folder has no checkpoint", folder)
        return self._by_name(uri := uris.join(folder, choice)) or self._file(uri)

    def _by_name(self, uri: str) -> Location | None:
        return self._by_head(uri) or self._by_listing(uri)


def has_lost_weights(listing: list[Entry], checkpoints: list[str]) -> bool:
    """Whether a Trainer's step has only the checkpoints, such as the optimizer's, that go along."""
    is_all_here = TRAINER_STATE in file_names(listing) and not any(e.is_dir for e in listing)
    names = (uris.split(uri)[1] for uri in checkpoints)
    return bool(is_all_here and checkpoints) and all(map(_BESIDE_THE_WEIGHTS.fullmatch, names))


def _likeliest(folder: str, names: set[str], found: ByName) -> list[str]:
    """A model hub's folder holds the same weights in several formats, and often samples too."""
    choices = list(found)
    usual = [name for format in registry.FORMATS for name in format.usual_names if name in found]
    if usual and (names & _MODEL_FOLDER_SIGNS or len(usual) == len(choices)):
        return usual[:1]
    if len(choices) > 1:
        return [n for n in choices if not found[n][0].is_sample(uris.join(folder, n))] or choices
    return choices


def checkpoints_among(folder: str, listing: list[Entry]) -> ByName:
    """Returns the checkpoints in a folder by name, in order, with those that have lost a head."""
    claims: dict[tuple[Format, str], None] = {}
    entries: dict[str, list[Entry]] = defaultdict(list)
    for entry in listing:
        is_side_file = entry.name.startswith("._")  # As macOS makes.
        if not (entry.is_dir or is_side_file) and (claimed := registry.claim(entry.name)):
            claims[claimed[0], claimed[1].checkpoint] = None
            entries[claimed[1].checkpoint].append(entry)
    members = {(f, name): f.members(uris.join(folder, name), entries[name]) for f, name in claims}
    owned = {file for own in members.values() if own.head for file in own.data + own.borrowed}
    found = {
        name: (format, own)
        for (format, name), own in members.items()
        if (own.head or own.has_lost_head) and own.files[0] not in owned
    }
    found = found or _by_content(folder, file_names(listing))
    return {name: found[name] for name in sorted(found, key=_natural_order)}


def _by_content(folder: str, names: list[str]) -> ByName:
    """Finds checkpoints that no name gives away, such as V1 files, in a small folder."""
    found = {}
    with FileSet() as files:
        for name in names if len(names) <= _MOST_FILES_TRIED else []:
            is_claimed = TEMPORARY in name or registry.claim(name)
            with contextlib.suppress(DataLossError, InvalidArgumentError, UnimplementedError):
                if not is_claimed and files.is_file(uri := uris.join(folder, name)):
                    found[name] = registry.recognise(uri, files), Members(uri)
    return found


def _natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split("([0-9]+)", name)]
