"""Stops the example's training run at random moments, and lets it finish.

`python -m tests.support.killer FOLDER SIGNAL KILLS SAVE_EVERY` trains in FOLDER/broken, then as
far in FOLDER/unbroken. For each kill it prints the last step announced and the newest step saved.
Each life is a fork, so torch is imported once.
"""

import os
import random
import signal
import sys
import time
import traceback

import tests.support.environment  # noqa: F401

# isort: split
import torch
import torch._dynamo  # Optimizers import it on first use.

from examples.train import train
from fsio import checkpoint


def start(*arguments):
    reading, writing = os.pipe()
    if pid := os.fork():
        os.close(writing)
        return pid, open(reading)
    os.dup2(writing, 1)
    try:
        torch.set_num_threads(1)
        train(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def finish(pid, output, expected_status):
    with output:
        lines = output.readlines()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == expected_status
    return lines


def main(folder, signal_name, kills, save_every):
    dice, stop, newest = random.Random(0), signal.Signals[signal_name], 0
    for _ in range(int(kills)):
        pid, output = start(f"{folder}/broken", sys.maxsize, int(save_every))
        lines = [output.readline() for _ in range(dice.randint(1, 4))]
        time.sleep(dice.uniform(0, 0.05))
        os.kill(pid, stop)
        lines += finish(pid, output, -stop if stop == signal.SIGKILL else 0)
        newest = max(checkpoint.Manager(f"{folder}/broken").steps(), default=0)
        print(lines[-1].split()[1].rstrip(":"), newest, flush=True)
    finish(*start(f"{folder}/broken", newest + 5, int(save_every)), 0)
    finish(*start(f"{folder}/unbroken", newest + 5, sys.maxsize), 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
