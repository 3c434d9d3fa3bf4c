"""Small training runs, and ranks that are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import fsio
from fsio.checkpoint import Manager


def tree_of(step):
    return {"w": np.arange(1000, dtype=np.float32) + step, "step": step}


def fill(folder, steps, metrics=None, **options):
    with Manager(folder, **options) as manager:
        for step in steps:
            manager.save(step, tree_of(step), metrics and metrics[step])
        return manager.steps()


def data_files(folder, step):
    """The data files of a step, largest first."""
    names = [name for name in fsio.listdir(folder) if name.startswith(f"ckpt-{step}.data-")]
    return sorted((f"{folder}/{name}" for name in names), key=lambda uri: -fsio.stat(uri).size)


def flip_a_bit(uri):
    content = bytearray(fsio.read_bytes(uri))
    content[len(content) // 2] ^= 1
    fsio.write_bytes(uri, content)


class ThreadGroup:
    """One rank of a group whose ranks are threads."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.size = rank, len(slots)
        self.rounds = 0
        self.barrier = barrier
        self._slots = slots

    def all_gather(self, data):
        self.rounds += 1
        self._slots[self.rank] = data
        self.barrier.wait()
        gathered = list(self._slots)
        self.barrier.wait()
        return gathered


def on_ranks(size, job, timeout=30):
    """Returns what `job(group)` returned or raised on each rank. A rank left waiting fails."""
    slots, barrier = [b""] * size, threading.Barrier(size, timeout=timeout)
    with ThreadPoolExecutor(size) as pool:
        ranks = [pool.submit(job, ThreadGroup(rank, slots, barrier)) for rank in range(size)]
    return [rank.exception() or rank.result() for rank in ranks]


def assert_listens_on_loopback(*pids):
    sockets = [found for pid in pids for found in psutil.Process(pid).net_connections()]
    addresses = {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}, addresses
