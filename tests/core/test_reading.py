import os
import random
import threading
import time
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fsio
from fsio import parallel, store
from fsio.plugin import MIB

CONTENT = random.Random(0).randbytes(9 * MIB)


@pytest.fixture
def uri(remote):
    fsio.write_bytes(f"{remote.uri}/file", CONTENT)
    return f"{remote.uri}/file"


@pytest.fixture
def cache_variables(monkeypatch):
    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"GCS_{name}", value)
        fsio.clear_caches()

    yield set_variables
    monkeypatch.undo()
    fsio.clear_caches()


@given(st.lists(st.tuples(st.integers(-70_000, 70_000), st.integers(0, 200_000)), max_size=12))
def test_any_walk_through_a_file_reads_its_bytes(uri, moves):
    offset = len(CONTENT) - 600_000
    with fsio.open_random_access(uri) as file:
        for gap, n in moves:
            offset += gap
            assert file.read_up_to(offset, n) == CONTENT[offset : offset + n]
            offset += n


def test_read_ahead_grows_to_its_limit_and_fetches_nothing_twice(remote, uri, grown):
    with fsio.open_random_access(uri) as file:
        pieces = [file.read(offset, 4096) for offset in range(0, len(CONTENT), 4096)]
    assert b"".join(pieces) == CONTENT
    assert len(remote.calls["readinto"]) <= 9
    assert grown("bytes_read") == len(CONTENT)
    assert grown("buffer_hits") > len(pieces) - 9


def test_a_very_large_read_uses_what_was_fetched_ahead(remote, grown):
    content = CONTENT * 5
    fsio.write_bytes(uri := f"{remote.uri}/long", content)
    with fsio.open_random_access(uri) as file:
        file.read(0, MIB)
        file.read(MIB // 2, 10)
        while len(remote.calls["readinto"]) < 2:
            time.sleep(0.01)
        assert file.read_up_to(MIB) == content[MIB:]
    assert grown("bytes_read") == len(content)


def test_a_failure_ahead_is_raised_only_when_its_bytes_are_needed(remote, uri):
    with fsio.open_random_access(uri) as file:
        assert file.read(0, MIB) == CONTENT[:MIB]
        remote.faults["readinto"].append(fsio.PermissionDeniedError("denied"))
        assert file.read(MIB // 2, 10) == CONTENT[MIB // 2 :][:10]
        with pytest.raises(fsio.PermissionDeniedError):
            file.read(MIB, 10)
        assert file.read(MIB, 10) == CONTENT[MIB:][:10]


def test_threads_scan_one_file_in_step(uri, grown):
    def check(offset):
        assert file.read(offset, 65_536) == CONTENT[offset : offset + 65_536]

    with fsio.open_random_access(uri) as file:
        parallel.for_each(check, range(0, len(CONTENT), 65_536), 8)
    assert grown("bytes_read") < 4 * len(CONTENT)


def test_random_reads_fetch_little(uri, grown):
    with fsio.open_random_access(uri) as file:
        for offset in random.Random(1).sample(range(len(CONTENT) - 4096), 100):
            file.read(offset, 4096)
    assert grown("bytes_read") < 100 * 24 * 1024


def test_the_end_of_file_costs_no_request(remote, uri):
    with fsio.open_random_access(uri) as file:
        for _ in range(3):
            with pytest.raises(fsio.OutOfRangeError):
                file.read(len(CONTENT) - 5, 10)
    assert len(remote.calls["readinto"]) == 1


def test_a_growing_file_can_be_polled(tmp_path):
    (tmp_path / "log").write_text("one\n")
    with fsio.open(tmp_path / "log") as file, open(tmp_path / "log", "a", buffering=1) as log:
        assert [file.readline(), file.readline()] == ["one\n", ""]
        log.write("two\n")
        assert file.readline() == "two\n"


@pytest.mark.parametrize("cached", ["0", "8"])
def test_a_failed_fill_is_retried_or_raised_and_not_kept(remote, uri, cache_variables, cached):
    cache_variables(READ_CACHE_MAX_SIZE_MB=cached)
    remote.faults["readinto"] += [fsio.UnavailableError("cut"), fsio.PermissionDeniedError("no")]
    with fsio.open_random_access(uri) as file:
        with pytest.raises(fsio.PermissionDeniedError, match=uri):
            file.read(0, 10)
        assert file.read(0, 10) == CONTENT[:10]


def test_a_whole_file_is_held_once(uri):
    tracemalloc.start()
    content = fsio.read_bytes(uri)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert type(content) is bytes and content == CONTENT
    assert peak < 1.2 * len(CONTENT)


def test_bad_reads(uri):
    with fsio.open_random_access(uri) as file:
        for read in lambda: file.read(-1, 1), lambda: file.readinto(0, b"read-only"):
            with pytest.raises(fsio.InvalidArgumentError):
                read()
        for offset, n in (1 << 70, 1), (len(CONTENT) - 1, 1 << 70):
            with pytest.raises(fsio.OutOfRangeError):
                file.read(offset, n)
    with pytest.raises(fsio.InvalidArgumentError, match="closed"):
        file.read(0, 1)


@pytest.mark.parametrize("copied", [False, True])
def test_a_pipe_is_read_to_its_end(tmp_path, memory_uri, copied):
    os.mkfifo(source := tmp_path / "pipe")
    threading.Thread(target=source.write_bytes, args=[CONTENT], daemon=True).start()
    if copied:
        fsio.copy(source, source := f"{memory_uri}/copy")
    assert fsio.read_bytes(source) == CONTENT


def test_the_block_cache_is_shared_bounded_and_never_stale(remote, uri, cache_variables):
    def fetches_for(*offsets):
        remote.calls.clear()
        with fsio.open_random_access(uri) as file:
            found = [file.read(offset, 10) for offset in offsets]
        assert found == [CONTENT[offset : offset + 10] for offset in offsets]
        return remote.calls["readinto"]

    cache_variables(READ_CACHE_MAX_SIZE_MB="2", READ_CACHE_BLOCK_SIZE_MB="1")
    assert fetches_for(MIB - 5) == [[0, MIB], [MIB, MIB]]
    assert fetches_for(MIB, 7) == []
    assert fetches_for(2 * MIB, 7, MIB) == [[2 * MIB, MIB], [MIB, MIB]]
    fsio.write_bytes(uri.replace("remote", "memory"), b"changed behind its back")
    assert fsio.read_bytes(uri) == b"changed behind its back"


def test_threads_share_one_fetch_of_a_block(remote, uri, cache_variables):
    cache_variables(READ_CACHE_MAX_SIZE_MB="2")
    parallel.for_each(lambda n: fsio.open_random_access(uri).read(n, 1), range(8), 8)
    assert len(remote.calls["readinto"]) == 1


@pytest.mark.parametrize(("age", "size"), [("", 3), ("soon", 3), ("60", len(CONTENT))])
def test_the_stat_cache(uri, cache_variables, monkeypatch, age, size):
    cache_variables(STAT_CACHE_MAX_AGE=age)
    fsio.stat(uri)
    filesystem, path = fsio.registry.resolve(uri)
    filesystem.put(path, [b"new"], fsio.plugin.WriteOptions())
    assert (fsio.stat(uri).size, store.stat(uri).size) == (size, 3)
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert fsio.stat(uri).size == 3
    fsio.remove(uri)
    assert not fsio.exists(uri)
