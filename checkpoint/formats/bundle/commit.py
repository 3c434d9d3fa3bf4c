"""Replaces a bundle so that a crash or a race leaves the old one or the new one, whole.

Data files are named after the shard count, and each save takes a count above every one before it.
So new data never touches old, and swapping the index is the one commit point. Counts must only
rise: a name is freed only once a higher count has been committed.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fsio import store, uris
from fsio.checkpoint.formats import FILE_SUFFIXES, already_exists, is_directory, suffix_of
from fsio.checkpoint.formats.bundle.files import data_files, list_prefix, staged_indexes
from fsio.checkpoint.formats.bundle.names import INDEX, MAX_SHARDS, data_file
from fsio.checkpoint.formats.bundle.read import parse_header
from fsio.checkpoint.formats.state_file import STATE_FILE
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
from fsio.plugin import Entry, WriteOptions

_OWNER_ONLY = 0o600
_MAX_RACES = 100
_MAX_LOST_REPLIES = 2  # Each comes after the store's own retries.

_log = logging.getLogger("fsio")


class _Index(NamedTuple):
    content: bytes
    version: str
    shard_count: int


def commit(
    prefix: str, write_data: Callable[[int], bytes], overwrite: bool, shards: int = 1
) -> None:
    """Publishes a bundle of `shards` data files.

    `write_data(count)` creates them, exclusively and durably, and returns the index. It raises
    `AlreadyExistsError` if a name is taken, and is then called again with a higher count.
    """
    store.make_parents(prefix)
    for _ in range(_MAX_RACES):
        old = _read_index(prefix)
        listing = list_prefix(prefix)
        _check_target(prefix, old, listing, overwrite)
        seen = [*data_files(prefix, listing).values(), old.shard_count if old else 0]
        count = max(max(seen) + 1, shards)
        if count > MAX_SHARDS:
            raise FailedPreconditionError("its shard count can rise no further; remove it", prefix)
        try:
            index = write_data(count)
        except AlreadyExistsError:
            continue
        try:
            raced = _swap(prefix, old, index, count, overwrite)
        except BaseException:
            with contextlib.suppress(Error):
                _give_back(prefix, count, shards)
            raise
        if overwrite and suffix_of(prefix) in FILE_SUFFIXES:  # Such a file would be found first.
            for failure in store.delete([prefix]).values():
                raise failure
        _collect(prefix, count, listing, raced)
        return
    raise AbortedError("other writers kept taking this checkpoint's file names", prefix)


def data_options(prefix: str) -> WriteOptions:
    """Returns the terms of a new data file, which is as private as the index that it replaces."""
    old = store.find(prefix + INDEX) if store.capabilities(prefix).directories else None
    mode = None if old is None or old.mode is None else old.mode | _OWNER_ONLY
    return WriteOptions(create_only=True, durable=True, mode=mode)


def _check_target(prefix: str, old: _Index | None, listing: list[Entry], overwrite: bool) -> None:
    name = uris.split(prefix)[1]
    same_name = [entry for entry in listing if entry.name == name]
    if any(entry.is_dir for entry in same_name):
        raise is_directory(prefix)
    if not overwrite and (old or (same_name and name != STATE_FILE)):
        raise already_exists(prefix)
    if any(entry.is_link and entry.name == name + INDEX for entry in listing):
        raise FailedPreconditionError(
            "its index is a symbolic link, and writing through that would ruin the checkpoint "
            "that it leads to; remove this one first",
            prefix,
        )


def _swap(prefix: str, old: _Index | None, index: bytes, count: int, overwrite: bool) -> bool:
    """Commits `index`, or raises. Returns whether the first attempt left any doubt."""
    lost_replies = 0
    for attempt in range(_MAX_RACES):
        version = old.version if old else None
        options = WriteOptions(create_only=old is None, if_version=version, durable=True)
        try:
            store.put(prefix + INDEX, [index], options)
            return attempt > 0
        except (AlreadyExistsError, AbortedError):
            pass
        except (UnavailableError, DeadlineExceededError):
            lost_replies += 1
            if lost_replies > _MAX_LOST_REPLIES:
                raise
        current = _read_index(prefix)
        if current and current.content == index:
            return True
        if current and not overwrite:
            raise already_exists(prefix)
        if current.shard_count >= count if current else old is not None:
            break
        old = current
    raise AbortedError("another writer replaced or removed this checkpoint first", prefix)


def _give_back(prefix: str, count: int, shards: int) -> None:
    """Frees the space of a save that failed at its commit, if that commit can never land."""
    current = _read_index(prefix)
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


def _collect(prefix: str, count: int, before: list[Entry], raced: bool) -> None:
    """Deletes what is older than the committed `count`. What fails is left for the next save."""
    try:
        data = data_files(prefix, list_prefix(prefix) if raced else before)
        stale = [file for file, its_count in data.items() if its_count < count]
        # An index that was staged before this commit can no longer meet its condition.
        failures = list(store.delete(stale + staged_indexes(prefix, before)).values())
    except Error as error:
        failures = [error]
    for failure in failures:
        _log.warning("The checkpoint is saved, but an old file remains: %s", failure)


def _read_index(prefix: str) -> _Index | None:
    for _ in range(_MAX_RACES):
        try:
            with store.open_reader(prefix + INDEX) as reader:
                content = bytearray(reader.stat.size)
                reader.readinto(0, memoryview(content))
        except NotFoundError:
            return None
        except AbortedError:
            continue
        try:
            count = parse_header(bytes(content)).num_shards
        except DataLossError:  # It can be replaced: the data files still tell the count.
            count = 0
        return _Index(bytes(content), reader.stat.version, count)
    raise AbortedError("other writers kept replacing this checkpoint", prefix)
