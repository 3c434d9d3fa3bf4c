"""Old or new, never neither: crashes, failures, kills and races, on every store."""

import itertools
import random
import resource
import subprocess
import sys
import threading
import time

import pytest

import fsio
from fsio import checkpoint, store
from tests.support import saver
from tests.support.crashes import interrupted
from tests.support.depth import trials
from tests.support.saver import number_of, state


def start_saver(uri, first, count, elements):
    command = [sys.executable, saver.__file__, uri, str(first), str(count), str(elements)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def has_conditions(folder):
    return store.capabilities_at(f"{folder}/model").conditional_writes


def assert_next_save_tidies_up(folder, name="model"):
    """Without conditions that waits for claims to lapse, which `test_claims.py` covers."""
    if not has_conditions(folder):
        checkpoint.remove(f"{folder}/{name}")
    checkpoint.save(f"{folder}/{name}", state(0, 1), overwrite=True)
    assert len(fsio.listdir(folder)) == (2 if name == "model" else 1)


def check_every_interruption(folder, name, elements, **how):
    numbers = itertools.count(1)
    old = new = 0
    outcomes = set()

    def overwrite(root):
        nonlocal new
        new = next(numbers)
        checkpoint.save(f"{root}run/{name}", state(new, elements), overwrite=True)

    checkpoint.save(f"{folder}/run/{name}", state(old, 1))
    for returned in interrupted(folder, overwrite, **how):
        found = number_of(checkpoint.load(f"{folder}/run/{name}"))
        assert found == new if returned else found in (old, new)
        outcomes.add(found == new)
        assert_next_save_tidies_up(f"{folder}/run", name)
    assert outcomes == {False, True}


@pytest.mark.parametrize("after_effect", [False, True])
def test_a_power_cut_at_every_call(any_uri, after_effect):
    two_parts = store.tuning(any_uri).part_size // 8 + 1
    check_every_interruption(any_uri, "model", two_parts, after_effect=after_effect)


@pytest.mark.parametrize("after_effect", [False, True])
@pytest.mark.parametrize(
    "failure", [KeyboardInterrupt(), fsio.ResourceExhaustedError("the disk is full")], ids=repr
)
def test_a_failure_at_every_call(file_uri, failure, after_effect):
    check_every_interruption(file_uri, "model", 600_000, after_effect=after_effect, failure=failure)


def test_a_first_save_is_absent_or_whole(file_uri):
    for returned in interrupted(file_uri, lambda root: checkpoint.save(f"{root}run/model", 1)):
        if returned or fsio.exists(f"{file_uri}/run/model.index"):
            assert checkpoint.load(f"{file_uri}/run/model") == 1
            checkpoint.remove(f"{file_uri}/run/model")


def test_a_really_full_disk_keeps_the_old_checkpoint(tmp_path):
    checkpoint.save(tmp_path / "model", state(1, 10))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, limits[1]))
    try:
        with pytest.raises(fsio.ResourceExhaustedError):
            checkpoint.save(tmp_path / "model", state(2, 2 << 20), overwrite=True)
        with pytest.raises(fsio.ResourceExhaustedError):  # The data fits, and the index does not.
            checkpoint.save(tmp_path / "model", state(3, 9999), None, True, {"x": "x" * (6 << 20)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert number_of(checkpoint.load(tmp_path / "model")) == 1
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 4096


def test_kill_9_loses_nothing(shared_uri):
    chance = random.Random(0)
    for turn in range(trials(1 if "://" in shared_uri else 2)):
        with start_saver(f"{shared_uri}/model", turn * 1000, 1000, 1_100_000) as process:
            first = process.stdout.readline()
            time.sleep(chance.uniform(0, 0.08))
            process.kill()
            acknowledged = int([first, *process.stdout][-1])
        assert number_of(checkpoint.load(f"{shared_uri}/model")) - acknowledged in (0, 1)
    assert_next_save_tidies_up(shared_uri)


@pytest.mark.deep("gcs")
def test_three_racing_writers_and_a_reader(shared_uri):
    uri = f"{shared_uri}/model"
    checkpoint.save(uri, state(0, 1000))
    count = trials(4 if "://" in uri or not has_conditions(shared_uri) else 40)
    writers = [start_saver(uri, first, count, 1000) for first in (1000, 2000, 3000)]
    seen = set()
    while any(writer.poll() is None for writer in writers):
        seen.add(number_of(checkpoint.load(uri)))
        time.sleep(0.002)
    winners = [writer.communicate()[0].split()[-1:] for writer in writers]
    assert [writer.returncode for writer in writers] == [0, 0, 0]
    assert len(seen) > 1
    assert [str(number_of(checkpoint.load(uri)))] in winners
    assert_next_save_tidies_up(shared_uri)


def test_of_racing_creators_exactly_one_wins(any_uri):
    barrier, winners = threading.Barrier(4), []

    def create(number):
        barrier.wait()
        try:
            checkpoint.save(f"{any_uri}/model", state(number, 10))
        except fsio.AlreadyExistsError:
            return
        winners.append(number)

    threads = [threading.Thread(target=create, args=[number]) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert number_of(checkpoint.load(f"{any_uri}/model")) in winners
    assert len(winners) == 1 or not has_conditions(any_uri)


def test_an_open_reader_is_told_of_an_overwrite(any_uri):
    checkpoint.save(f"{any_uri}/model", state(1, 10))
    with checkpoint.open(f"{any_uri}/model") as reader:
        checkpoint.save(f"{any_uri}/model", state(2, 10), overwrite=True)
        with pytest.raises(fsio.AbortedError, match="replaced"):
            reader.read("a")


@pytest.mark.parametrize("incremental", [False, True])
def test_an_overwrite_keeps_a_private_checkpoint_private(tmp_path, incremental):
    with checkpoint.Manager(tmp_path, incremental=incremental) as manager:
        manager.save(1, state(1, 10))
        manager.wait()
        for file in tmp_path.glob("ckpt-1.*"):
            file.chmod(0o600)
        manager.save(1, state(2, 10), overwrite=True)
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("ckpt-1.*")} == {0o600}


def test_arrays_that_map_a_checkpoint_can_overwrite_it(tmp_path):
    checkpoint.save(tmp_path / "model", state(1, 600_000))
    mapped = checkpoint.load(tmp_path / "model", mmap=True)
    checkpoint.save(tmp_path / "model", mapped, overwrite=True)
    assert number_of(checkpoint.load(tmp_path / "model")) == 1
    checkpoint.save(tmp_path / "model", state(2, 10), overwrite=True)
    assert number_of(mapped) == 1
