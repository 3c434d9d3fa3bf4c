"""Saves, loads and removes checkpoints under faults, and checks that nothing piles up.

    python -m benchmarks.soak [disk] [s3] [gs]

In a bucket a tenth of the requests fail in passing. On disk system calls fail for good, so the
failed save, load or removal is made again.
"""

import contextlib
import ctypes
import errno
import functools
import gc
import itertools
import os
import random
import sys
import tempfile
import threading
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil

import fsio
from fsio import checkpoint
from fsio.plugin import MIB
from tests.support import buckets, services

CYCLES = 1000
NAMES = ("bundle", "model.safetensors", "model.npz")
ROUND = 10 * len(NAMES)
"""The cycles in which each format gets one large checkpoint."""
FAILING_CALLS = ("fsync", "link", "preadv", "pwritev", "replace")


class Usage(NamedTuple):
    mebibytes: int
    objects: int
    descriptors: int
    threads: int


ALLOWANCE = Usage(mebibytes=32, objects=500, descriptors=4, threads=0)
"""The allocator keeps some pages, and the pool a connection for each request once in flight."""


def usage():
    gc.collect()
    with contextlib.suppress(OSError):  # Freed parts stay resident, more of them by chance.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    process = psutil.Process()
    resident = process.memory_info().rss // MIB
    return Usage(resident, len(gc.get_objects()), process.num_fds(), threading.active_count())


def despite_faults(call, *arguments, **options):
    while True:
        try:
            return call(*arguments, **options)
        except fsio.Error as error:
            if "injected by the soak" not in str(error):
                raise


def cycle(folder, number):
    uri = f"{folder}/{NAMES[number % len(NAMES)]}"
    size = 9 * MIB if number % ROUND < len(NAMES) else 100_000
    weights = np.frombuffer(np.random.default_rng(number).bytes(size), np.uint8)
    despite_faults(checkpoint.save, uri, {"step": number, "weights": weights}, overwrite=True)
    loaded = despite_faults(checkpoint.load, uri)
    assert loaded["step"] == number and np.array_equal(loaded["weights"], weights)
    despite_faults(checkpoint.remove, uri)


@contextlib.contextmanager
def failing_disk():
    """Makes one system call in thirty fail. Gives a function that counts the faults so far."""
    dice, faults = random.Random(0), [0]

    def flaky(call, *arguments, **options):
        if dice.random() < 1 / 30:
            faults[0] += 1
            raise OSError(dice.choice([errno.EIO, errno.ENOSPC]), "injected by the soak")
        return call(*arguments, **options)

    calls = {name: functools.partial(flaky, getattr(os, name)) for name in FAILING_CALLS}
    with mock.patch.multiple(os, **calls):
        yield lambda: faults[0]


@contextlib.contextmanager
def failing_bucket(service):
    """The same for a tenth of the requests. Retries do not wait."""
    with (
        services.far(service, delay=0, rate=0, faults=0.1) as proxy,
        mock.patch.dict(os.environ, {service.variable: proxy.url}),
        mock.patch("fsio.retry.LONGEST_WAIT", 0.001),
    ):
        yield lambda: fsio.metrics()[service.scheme]["retries"]


def soak(folder, failing, cycles):
    """Returns the number of faults, and how usage grew after a first round. Raises on a leak."""
    numbers = itertools.count()
    with failing as count_faults:
        for number in itertools.islice(numbers, ROUND):
            cycle(folder, number)
        before, earlier_faults = usage(), count_faults()
        for number in itertools.islice(numbers, cycles):
            cycle(folder, number)
        growth = Usage(*np.subtract(usage(), before).tolist())
        faults = count_faults() - earlier_faults
    assert np.less_equal(growth, ALLOWANCE).all(), growth
    left = fsio.glob(f"{folder}/*") + (buckets.leftovers(folder) if "://" in folder else [])
    assert not left, left
    return faults, growth


def on_disk(cycles):
    with tempfile.TemporaryDirectory() as folder:
        return soak(folder, failing_disk(), cycles)


def in_bucket(service, cycles):
    with mock.patch.dict(os.environ, {service.variable: service.url}):
        return soak(service.fresh_uri(), failing_bucket(service), cycles)


def main(places=()):
    for place in places or ("disk", "s3", "gs"):
        if place == "disk":
            faults, growth = on_disk(CYCLES)
        else:
            with {"s3": services.minio, "gs": services.gcs}[place]() as service:
                faults, growth = in_bucket(service, CYCLES)
        grown = ", ".join(f"{name} {amount:+}" for name, amount in growth._asdict().items())
        print(f"| {place}: {CYCLES} cycles | {faults} faults | {grown} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
