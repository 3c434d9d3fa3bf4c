"""Many threads on one reader, one name or one folder."""

import contextlib
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pytest

import fsio
from fsio import Code, store
from fsio.conformance.folder import Folder, assert_same, noise, outcome
from fsio.plugin import WriteOptions

T = TypeVar("T")

THREADS = 6
RACES = pytest.mark.needs("conditional_writes")


def together(work: Callable[[int], T]) -> list[T]:
    start = threading.Barrier(THREADS)

    def run(rank: int) -> T:
        start.wait()
        return work(rank)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def test_threads_share_a_reader(folder: Folder) -> None:
    content = noise(1_000_000)

    def read(rank: int) -> None:
        for offset in random.Random(rank).sample(range(900_000), 8):
            assert_same(file.read(offset, 100_000), content[offset : offset + 100_000])

    with fsio.open_random_access(folder.file(content)) as file:
        together(read)


def test_two_readers_have_their_own_positions(folder: Folder) -> None:
    uri = folder.file(b"abcdef")
    with fsio.open(uri, "rb") as one, fsio.open(uri, "rb") as other:
        assert [one.read(2), other.read(3), one.read(2)] == [b"ab", b"abc", b"cd"]


def test_threads_make_one_tree(folder: Folder) -> None:
    def make(rank: int) -> None:
        fsio.makedirs(folder / "a/b")
        folder.file(bytes([rank]), f"a/b/{rank}")

    together(make)
    files = {f"a/b/{rank}": bytes([rank]) for rank in range(THREADS)}
    assert folder.contents() == {"a": None, "a/b": None, **files}


def test_readers_see_whole_versions_while_writers_race(folder: Folder) -> None:
    versions = [bytes([rank]) * (100_000 + rank) for rank in range(THREADS)]
    uri = folder.file(versions[0])

    def work(rank: int) -> None:
        for _ in range(3):
            if rank % 3 == 0:
                folder.file(versions[rank])
            with contextlib.suppress(fsio.AbortedError):
                is_whole = fsio.read_bytes(uri) in versions
                assert is_whole

    together(work)
    assert fsio.listdir(folder.uri) == ["file"]


def assert_one_wins(uri: str, options: Callable[[], WriteOptions], lost: Code) -> None:
    statuses = together(lambda rank: outcome(lambda: store.put(uri, [b"%d" % rank], options())))
    assert sorted(statuses) == [Code.OK] + [lost] * (THREADS - 1)
    assert fsio.read_bytes(uri) == b"%d" % statuses.index(Code.OK)


@RACES
def test_one_of_racing_creators_wins(folder: Folder) -> None:
    for name in "abc":
        assert_one_wins(folder / name, lambda: WriteOptions(create_only=True), Code.ALREADY_EXISTS)


@RACES
def test_one_of_racing_uploads_or_copies_wins(folder: Folder) -> None:
    """All reach their commit at once, so a look beforehand does not pass for a condition."""
    ready = threading.Barrier(THREADS, timeout=60)

    def upload(rank: int) -> None:
        with store.uploading(folder / "parts", WriteOptions(create_only=True)) as parts:
            parts.write(0, 0, [b"%d" % rank])
            ready.wait()

    def copy(rank: int) -> None:
        source = folder.file(b"%d" % rank, f"source{rank}")
        ready.wait()
        store.copy(source, folder / "copy", WriteOptions(create_only=True, durable=True))

    for name, write in ("parts", upload), ("copy", copy):
        statuses = together(lambda rank: outcome(lambda: write(rank)))  # noqa: B023
        assert sorted(statuses) == [Code.OK] + [Code.ALREADY_EXISTS] * (THREADS - 1)
        assert fsio.read_bytes(folder / name) == b"%d" % statuses.index(Code.OK)


@RACES
def test_one_of_racing_swaps_wins(folder: Folder) -> None:
    version = store.stat(folder.file(b"old")).version
    assert_one_wins(folder / "file", lambda: WriteOptions(if_version=version), Code.ABORTED)


@RACES
def test_racing_appends_all_land(folder: Folder) -> None:
    def append(rank: int) -> None:
        with fsio.open(folder / "log", "ab") as file:
            file.write(bytes([rank]))

    together(append)
    assert sorted(fsio.read_bytes(folder / "log")) == list(range(THREADS))
