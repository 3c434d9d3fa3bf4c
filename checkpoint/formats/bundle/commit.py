"""Replaces a bundle so that a crash or a race leaves the old one or the new one, whole.

Data files are named after the shard count, and each save takes a count above every one before it.
So new data never touches old, and swapping the index is the one commit point. Counts must only
rise: a name is freed only once a higher count has been committed.

All that rests on conditional writes. Where they may not hold, the count is the number of a claim.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from fsio import directories, store, uris
from fsio.checkpoint.formats.bundle.names import DATA, INDEX, MAX_SHARDS, data_file
from fsio.checkpoint.formats.bundle.read import parse_header
from fsio.checkpoint.formats.common import claims, sstable
from fsio.checkpoint.formats.common.destination import Destination, Terms, already_exists
from fsio.checkpoint.formats.common.impostors import refuse_stand_in
from fsio.checkpoint.formats.common.members import starting_with, tidying
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import (
    AbortedError,
    AlreadyExistsError,
    DataLossError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    NotFoundError,
    UnavailableError,
)
from fsio.plugin import TEMPORARY, Entry, WriteOptions

_MAX_RACES = 100
_UNREAD = -1
_MAX_LOST_REPLIES = 2  # Each comes after the store's own retries.

WriteData = Callable[[int, Terms], bytes]
"""Creates the data files of that count, exclusively and durably, and returns their index.

It raises `AlreadyExistsError` if a name is taken, and is then called again with a higher count.
"""


class _Index(NamedTuple):
    content: bytes
    version: str
    shard_count: int
    """0 if it is damaged, and `_UNREAD` if it is too large to read."""


def commit(destination: Destination, write_data: WriteData, shards: int) -> None:
    """Publishes a bundle of `shards` data files."""
    destination.publish(INDEX, lambda terms: _commit(destination.uri, write_data, shards, terms))


def _commit(prefix: str, write_data: WriteData, shards: int, terms: Terms) -> None:
    listing = terms.listing
    for _ in range(_MAX_RACES):
        is_listed = any(uris.beside(prefix, entry.name) == prefix + INDEX for entry in listing)
        old, counts = _read_index(prefix) if is_listed else None, _data_files(prefix, listing)
        if old and not terms.overwrite:
            raise already_exists(prefix)
        if old and not (old.shard_count > 0 or counts) and is_foreign(prefix + INDEX):
            message = "this is another program's file; save under another name"
            raise FailedPreconditionError(message, prefix + INDEX)
        if claims.are_needed(prefix + INDEX, listing):
            older = sorted(counts.keys() - set(_orphans(prefix, terms)))
            older += _staged_indexes(prefix, listing)
            write = functools.partial(_under_claim, write_data, terms)
            claims.commit(prefix + INDEX, prefix, terms.replacing(), older, write)
            return
        count = max(max([0, *counts.values(), old.shard_count if old else 0]) + 1, shards)
        if count > MAX_SHARDS:
            raise FailedPreconditionError("its shard count can rise no further; remove it", prefix)
        try:
            index = write_data(count, terms)
        except AlreadyExistsError:
            listing = starting_with(prefix)
            continue
        try:
            raced = _swap(prefix, old, index, count, terms)
        except BaseException:
            with contextlib.suppress(Error):
                _give_back(prefix, index, count, shards)
            raise
        with tidying():
            _collect(prefix, count, listing, raced, _orphans(prefix, terms))
        return
    raise AbortedError("other writers kept taking this checkpoint's file names", prefix)


def _under_claim(write_data: WriteData, terms: Terms, number: int) -> bytes:
    return write_data(number, terms._replace(is_claimed=True))


def is_foreign(index: str) -> bool:
    """Whether a file with no data beside it is something other than a bundle's index."""
    with FileSet() as files, contextlib.suppress(DataLossError):
        refuse_stand_in(index, files)
        return files.is_file(index) and files.size(index) > 0 and not sstable.is_table(index, files)
    return False


def _data_files(prefix: str, listing: list[Entry]) -> dict[str, int]:
    """Returns the shard count of each data file, finished or staged."""
    files = (uris.beside(prefix, entry.name) for entry in listing)
    ends = {file: file[len(prefix) :] for file in files if file.startswith(prefix)}
    matches = {file: DATA.fullmatch(end.partition(TEMPORARY)[0]) for file, end in ends.items()}
    return {file: int(match["count"]) for file, match in matches.items() if match}


def _staged_indexes(prefix: str, listing: list[Entry]) -> list[str]:
    files = (uris.beside(prefix, entry.name) for entry in listing)
    return [file for file in files if file.startswith(prefix + INDEX + TEMPORARY)]


def _swap(prefix: str, old: _Index | None, index: bytes, count: int, terms: Terms) -> bool:
    """Commits `index`, or raises. Returns whether the first attempt left any doubt."""
    lost_replies = 0
    for attempt in range(_MAX_RACES):
        try:
            store.put(prefix + INDEX, [index], terms.swapping(old.version if old else None))
            return attempt > 0
        except (AlreadyExistsError, AbortedError):
            pass
        except (UnavailableError, DeadlineExceededError):
            lost_replies += 1
            if lost_replies > _MAX_LOST_REPLIES:
                raise
        current = _read_index(prefix, len(index))
        if current and current.content == index:
            return True
        if current and not terms.overwrite:
            raise already_exists(prefix)
        # A writer with a higher count, or with a claim, may have deleted our data.
        harmless = range(min(count, claims.NUMBERS.start))
        if current.shard_count not in harmless if current else old is not None:
            break
        old = current
    raise AbortedError("another writer replaced or removed this checkpoint first", prefix)


def _give_back(prefix: str, index: bytes, count: int, shards: int) -> None:
    """Frees the space of a save that failed at its commit, if that commit can never land."""
    current = _read_index(prefix, len(index))
    committed = current.shard_count if current else 0
    files = [data_file(prefix, shard, count) for shard in range(shards)]
    if committed > count:
        store.delete(files)
    elif committed < count and store.capabilities(prefix).atomic_rename:
        empty_files(files)  # Elsewhere, a request that timed out may still be on its way.


def empty_files(files: Iterable[str]) -> None:
    """Frees the space of data files that will never be committed, and keeps their names taken."""
    for file in files:
        with contextlib.suppress(Error):
            store.put(file, [], WriteOptions())


def _orphans(prefix: str, terms: Terms) -> Collection[str]:
    """Returns the data that had lost its index, which goes only with leave to overwrite."""
    is_leftover = any(TEMPORARY in entry.name for entry in terms.listing)
    return () if terms.overwrite or is_leftover else _data_files(prefix, terms.listing)


def _collect(
    prefix: str, count: int, before: list[Entry], raced: bool, spared: Collection[str]
) -> None:
    """Deletes what is older than the committed `count`. What fails is left for the next save."""
    is_ordered = count < claims.NUMBERS.start  # A later claim may have drawn a lower number.
    data = _data_files(prefix, starting_with(prefix) if raced and is_ordered else before)
    stale = [file for file, its_count in data.items() if its_count < count and file not in spared]
    # An index that was staged before this commit can no longer meet its condition.
    directories.remove_files(stale + _staged_indexes(prefix, before))


def _read_index(prefix: str, own_size: int = 0) -> _Index | None:
    try:
        stat, content = store.read_small(prefix + INDEX, max(DEFAULT.max_header_bytes, own_size))
    except NotFoundError:
        return None
    try:
        count = parse_header(content).num_shards if len(content) == stat.size else _UNREAD
    except DataLossError:  # It can be replaced: the data files still tell the count.
        count = 0
    return _Index(content, stat.version, count)
