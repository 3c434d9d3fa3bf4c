"""Real training processes: killed, resumed, and saving together."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from fsio import checkpoint
from tests.support import torchrun

ROOT = Path(__file__).parents[2]


def run(command):
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=250)


def interrupt(folder, signal, kills, save_every):
    """Returns the last step that was announced and the newest that was saved, for each kill."""
    arguments = map(str, [folder, signal, kills, save_every])
    result = run([sys.executable, "-m", "tests.support.killer", *arguments])
    assert result.returncode == 0, result.stderr
    assert "damaged" not in result.stderr
    broken, unbroken = (checkpoint.load(f"{folder}/{name}") for name in ("broken", "unbroken"))
    np.testing.assert_equal(broken, unbroken)
    return [tuple(map(int, line.split())) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("store", ["file", pytest.param("minio", marks=pytest.mark.real_server)])
def test_a_run_killed_twenty_times_ends_with_the_same_bits(request, store):
    lives = interrupt(request.getfixturevalue(f"{store}_uri"), "SIGKILL", 20, save_every=1)
    assert len({saved for _, saved in lives}) >= 10
    assert all(saved >= announced - 1 for announced, saved in lives)


def test_sigterm_saves_the_step_that_was_running(tmp_path):
    lives = interrupt(tmp_path, "SIGTERM", 3, save_every=10**6)
    assert [saved for _, saved in lives] == [announced for announced, _ in lives]


def test_four_torch_ranks_save_one_dies_and_three_one_and_tensorflow_restore(tmp_path):
    from tests.support.torch_ranks import whole_tensors

    saving = run(torchrun.command(4, "tests.support.torch_ranks", "save", tmp_path))
    raised = sorted(name for name in os.listdir(tmp_path) if name.startswith("raised"))
    assert raised == ["raised-0", "raised-1", "raised-3"], saving.stderr
    assert "SIGKILL" in saving.stderr

    restoring = run(torchrun.command(3, "tests.support.torch_ranks", "restore", tmp_path))
    assert restoring.returncode == 0, restoring.stderr

    ours = checkpoint.load(tmp_path / "tensors")
    theirs = tf.train.load_checkpoint(str(tmp_path / "tensors"))
    for name, tensor in whole_tensors().items():
        assert ours[name].tolist() == theirs.get_tensor(name).tolist() == tensor.tolist()


def test_two_jax_processes_save_and_two_one_and_tensorflow_restore(tmp_path):
    from tests.support.jax_ranks import LAYOUTS, WHOLE

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.support.jax_ranks", str(tmp_path), str(port)]
    processes = [subprocess.Popen([*command, rank], cwd=ROOT) for rank in "01"]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    theirs = tf.train.load_checkpoint(str(tmp_path))
    for name in LAYOUTS:
        np.testing.assert_array_equal(checkpoint.load(tmp_path)[name], WHOLE)
        np.testing.assert_array_equal(theirs.get_tensor(name), WHOLE)
    assert sum(file.stat().st_size for file in tmp_path.glob("*.data-*")) == 3 * WHOLE.nbytes
