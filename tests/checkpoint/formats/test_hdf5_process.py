"""What befalls the process that runs libhdf5 is not held against the file."""

import os
import signal

import h5py
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.formats.hdf5 import process
from tests.support.trees import assert_same

VALUES = np.arange(600_000, dtype=np.int32).reshape(-1, 4)


@pytest.fixture
def path(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("w", data=VALUES, compression="lzf")
    return tmp_path / "m.h5"


@pytest.fixture
def signal_workers(monkeypatch):
    """Sends one signal to the worker at each of the next requests."""
    converse, pending = process.Hdf5File._converse, []

    def signalled(self, worker, request):
        if pending:
            os.kill(worker._process.pid, pending.pop())
        return converse(self, worker, request)

    monkeypatch.setattr(process.Hdf5File, "_converse", signalled)
    return pending.extend


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGPROF", "SIGSEGV"])
def test_one_death_goes_unnoticed(path, signal_workers, name):
    with checkpoint.open(path) as reader:
        signal_workers([signal.Signals[name]])
        assert_same(reader.read("w"), VALUES)


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("SIGKILL", fsio.UnavailableError),
        ("SIGXCPU", fsio.UnavailableError),
        ("SIGPROF", fsio.ResourceExhaustedError),
    ],
)
def test_being_stopped_again_is_no_verdict(path, signal_workers, name, error):
    signal_workers([signal.Signals[name]] * 2)
    with pytest.raises(error):
        checkpoint.verify(path)
    assert checkpoint.verify(path).ok


def test_a_crash_that_repeats_is_damage(path, signal_workers):
    signal_workers([signal.SIGSEGV] * 2)
    assert [finding.kind for finding in checkpoint.verify(path).findings] == ["damage"]


@pytest.mark.parametrize("spare", [0, 8 << 20, 24 << 20])
def test_a_lack_of_memory_is_no_verdict(tmp_path, monkeypatch, spare):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("w", (32 << 20,), "u1", chunks=(32 << 20,), compression="lzf")[0] = 1
    converse = process.Hdf5File._converse

    def starved(self, worker, request):
        return converse(self, worker, request | {"memory": spare + 1})

    with checkpoint.open(tmp_path / "m.h5") as reader:
        monkeypatch.setattr(process.Hdf5File, "_converse", starved)
        with pytest.raises(fsio.ResourceExhaustedError, match="memory"):
            reader.read("w")


def test_a_column_of_a_tall_dataset(tmp_path):
    """libhdf5 would go back to the file for each of these elements."""
    tall = np.arange(4_000_000).astype("S2").reshape(-1, 2).view([("a", "u1"), ("b", "u1")])
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["w"] = tall
    with checkpoint.open(tmp_path / "m.h5") as reader:
        assert_same(reader.read("w", np.s_[::3, 1]), tall[::3, 1])


def test_many_tiny_chunks(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("w", (100_000,), "u1", chunks=(1,), fillvalue=3)[77_777] = 4
    assert np.flatnonzero(checkpoint.load(tmp_path / "m.h5")["w"] - 3).tolist() == [77_777]
