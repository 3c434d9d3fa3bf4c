"""Commits a checkpoint of several files on a store whose conditional writes may not hold.

A save draws a random number, which all its files have in their names, so no two saves touch one
file and the last head to land wins whole. The hard part is knowing what may be deleted.

While a save's head may still land, a claim stands beside it. Data that had no claim before our head
landed can never be named again, so we delete that and nothing else. A dead writer's claim is
revoked once it is old. That is safe even if the writer was only slow: it stages its head and then
looks for its claim, while we revoke and then look for a staged head, so one of us sees the other.
"""

import contextlib
import dataclasses
import random
import re
from collections.abc import Callable, Iterable

from fsio import directories, store, uris
from fsio.checkpoint.formats.common.members import starting_with, tidying
from fsio.errors import AbortedError, AlreadyExistsError, NotFoundError
from fsio.plugin import TEMPORARY, Entry, WriteOptions

NUMBERS = range(10**9, 2 * 10**9)
"""Ten digits, and with room above them in TensorFlow's shard count."""
LIFE_NS = 3600 * 10**9
"""Far longer than a request stays on its way, or a mount shows an old listing."""

_CLAIM, _STAGED, _LATE = f"{TEMPORARY}claim-", "-head", "-late"
_NUMBER = re.compile(re.escape(_CLAIM) + "([0-9]{10})")
_MOST_DRAWS = 10


def are_needed(head: str, listing: list[Entry]) -> bool:
    """Another host may reach this store in a way that has no conditions, as its claim shows."""
    is_claimed = any(_NUMBER.search(entry.name) for entry in listing)
    return is_claimed or not store.capabilities_at(head).conditional_writes


def _is_claim(file: str) -> bool:
    """Whether a file is a claim, or a head that was staged under one."""
    return bool(_NUMBER.search(uris.split(file)[1]))


def unclaimed(files: Iterable[str], listing: list[Entry]) -> list[str]:
    """Returns those of `files` that belong to no save with a claim in `listing`."""
    numbers = {match[1] for entry in listing if (match := _NUMBER.search(entry.name))}
    return [file for file in files if not any(n in uris.split(file)[1] for n in numbers)]


def commit(
    head: str, stem: str, options: WriteOptions, old: list[str], write: Callable[[int], bytes]
) -> None:
    """Publishes a checkpoint, and then deletes what it has outdated.

    Args:
        head: The file that names the others.
        stem: How the names of all the checkpoint's files start.
        options: Those of the head.
        old: The files, claims included, that earlier saves have left. They may be in use.
        write: Creates the data, with that number in each name, and returns the head's content.
            If it raises `AlreadyExistsError`, it is called again with another number.
    """
    for _ in range(_MOST_DRAWS):
        number = random.SystemRandom().choice(NUMBERS)
        if any(str(number) in file for file in old):
            continue
        with _Claim(head, stem, number) as claim:
            claim.revoke_lapsed(old)
            try:
                content = write(number)
            except AlreadyExistsError:
                continue
            standing = claim.stage(content, options, must_list=bool(old))
            claim.land(content, options)
        with tidying():
            if (outdated := unclaimed(old, standing)) and _is_past_any_swap(head, content):
                directories.remove_files(outdated)
        return
    raise AbortedError("other writers kept taking this checkpoint's file names", head)


def _is_past_any_swap(head: str, content: bytes) -> bool:
    """Whether no save without a claim can land now, or has landed after ours.

    The host of a shared disk stages its head, checks the old one and renames, under a lock that
    other hosts do not see. If it checked before we landed, its staged head is there to delete.
    """
    if not store.capabilities(head).local:
        return True
    staged = [uris.beside(head, entry.name) for entry in starting_with(head + TEMPORARY)]
    directories.remove_files([file for file in staged if not _is_claim(file)])
    return _holds(head, content)


class _Claim:
    """Stands from before a save's first file until its head can no longer land."""

    def __init__(self, head: str, stem: str, number: int) -> None:
        self._head = head
        self._stem = stem
        self._number = str(number)
        self._file = f"{head}{_CLAIM}{number}"
        self._staged = self._file + _STAGED
        self._renames = store.capabilities_at(head).atomic_rename
        self._may_have_landed = self._may_yet_land = False

    def __enter__(self) -> "_Claim":
        store.put(self._file, [], WriteOptions(unwatched=True))
        return self

    def revoke_lapsed(self, files: list[str]) -> None:
        """Deleting a staged head stops its rename. Nothing stops a write, so there it must stay."""
        claims = [file for file in files if _is_claim(file)]
        claims = [file for file in claims if self._renames or not file.endswith(_STAGED)]
        if claims and (own := store.find(self._file)):  # By the store's clock, not this host's.
            stats = {file: store.find(file) for file in claims}
            lapsed = [f for f, s in stats.items() if s and s.mtime_ns < own.mtime_ns - LIFE_NS]
            with tidying():
                directories.remove_files(lapsed)

    def stage(self, content: bytes, options: WriteOptions, must_list: bool) -> list[Entry]:
        """Writes the head aside. Returns a listing with the claims that stand after that."""
        options = dataclasses.replace(options, create_only=False, unwatched=True)
        store.put(self._staged, [content], options)
        listing = starting_with(self._stem) if must_list else []
        names = [entry.name for entry in listing]
        if not (uris.split(self._file)[1] in names if must_list else store.find(self._file)):
            raise self._beaten()
        return listing

    def land(self, content: bytes, options: WriteOptions) -> None:
        """The commit point. A request that had to be sent again may still be on its way."""
        retries = store.retries(self._head)
        self._may_have_landed = self._may_yet_land = True
        refusal: OSError | None = None
        try:
            if self._renames:
                store.rename(self._staged, self._head, overwrite=not options.create_only)
            else:
                store.put(self._head, [content], options)
        except (AlreadyExistsError, NotFoundError) as error:
            refusal = error
        self._may_yet_land = store.retries(self._head) != retries
        if refusal is None or _holds(self._head, content):  # It may have met its own first attempt.
            return
        if isinstance(refusal, NotFoundError):
            raise self._beaten()
        self._may_have_landed = self._may_yet_land
        raise refusal

    def __exit__(self, *_: object) -> None:
        with tidying():
            if not self._may_have_landed:
                own = [e.name for e in starting_with(self._stem) if self._number in e.name]
                data = [uris.beside(self._head, name) for name in own if _CLAIM not in name]
                directories.remove_files(data)
            if self._may_yet_land:  # Under a new name, as the old may be about to be revoked.
                store.put(self._file + _LATE, [], WriteOptions(unwatched=True))
            directories.remove_files([self._staged, self._file])

    def _beaten(self) -> AbortedError:
        return AbortedError("another writer replaced or removed this checkpoint first", self._head)


def _holds(file: str, content: bytes) -> bool:
    with contextlib.suppress(NotFoundError):
        return store.read_small(file, len(content))[1] == content
    return False
