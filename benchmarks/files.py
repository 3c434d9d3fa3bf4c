"""Everyday file work against `tf.io.gfile` on disk, s3fs on MinIO and gcsfs on the GCS emulator.

    python -m benchmarks.files [local] [s3] [s3-far] [gcs]

Each peer runs with its defaults and, where one helps it, with its best setting for the job.
"""

import contextlib
import functools
import os
import random
import sys
import tempfile

import fsio
from benchmarks.harness import race, report
from fsio import gfile, parallel
from fsio.plugin import MIB
from tests.support import services


def read_through(open_file, uri, step):
    with open_file(uri, "rb") as file:
        return sum(map(len, iter(lambda: file.read(step), b"")))


def count_lines(open_file, uri):
    with open_file(uri, "r") as file:
        return sum(1 for _ in file)


def read_at(open_file, uri, offsets):
    with open_file(uri, "rb") as file:
        for offset in offsets:
            file.seek(offset)
            last = file.read(4096)
    return last


def write_through(open_file, uri, size, step):
    chunk = os.urandom(step)
    with open_file(uri, "wb") as file:
        for _ in range(size // step):
            file.write(chunk)
    return fsio.stat(uri).size


def compare(job, contenders, rounds):
    """Races the contenders, and checks that they all got the same answer."""
    answers = {}

    def recording(name):
        answers[name] = contenders[name]()

    report(job, race({name: functools.partial(recording, name) for name in contenders}, rounds))
    assert len(set(answers.values())) == 1, answers


def run_jobs(place, root, openers, globs, size, seeks, rounds, for_seeks=()):
    data, text = f"{root}/data", f"{root}/text"
    fsio.write_bytes(data, os.urandom(size))
    fsio.write_bytes(text, "".join(f"{i},{'word ' * (i % 20)}\n" for i in range(400_000)).encode())
    offsets = random.Random(0).sample(range(size - 4096), seeks)

    def job(name, work, *arguments, openers=openers):
        contenders = {who: functools.partial(work, how, *arguments) for who, how in openers.items()}
        compare(f"{place}: {name}", contenders, rounds)

    for step in 4096, MIB:
        job(f"read {size // MIB} MiB by {step // 1024} KiB", read_through, data, step)
    job(f"read {size // MIB} MiB at once", read_through, data, -1)
    job("400,000 lines", count_lines, text)
    seekers = {who: how for who, how in openers.items() if who.startswith("fsio") or not for_seeks}
    job(f"{seeks} random 4 KiB reads", read_at, data, offsets, openers=seekers | dict(for_seeks))
    for step in 4096, MIB:
        name = f"write {size // MIB} MiB by {step // 1024} KiB"
        job(name, write_through, f"{root}/written", size, step)
    run_globs(place, root, globs, rounds)


def run_globs(place, root, globs, rounds):
    names = [f"{root}/runs/run{i}/part{j}.bin" for i in range(100) for j in range(10)]
    for name in names[::10]:
        fsio.makedirs(name.rpartition("/")[0])
    parallel.for_each(lambda name: fsio.write_bytes(name, b"x"), names, 16)
    for pattern in "*/*.bin", "run7*/part1*", "run7/*":
        contenders = {
            who: lambda how=how, pattern=pattern: len(how(f"{root}/runs/{pattern}"))
            for who, how in globs.items()
        }
        compare(f"{place}: glob {pattern} in 1,000 files", contenders, rounds)


def local():
    import tensorflow as tf

    openers = {"fsio": fsio.open, "fsio.gfile": gfile.GFile, "tf.io.gfile": tf.io.gfile.GFile}
    globs = {"fsio": fsio.glob, "fsio.gfile": gfile.glob, "tf.io.gfile": tf.io.gfile.glob}
    with tempfile.TemporaryDirectory() as root:
        run_jobs("disk", root, openers, globs, size=128 * MIB, seeks=2000, rounds=9)


def bucket(place, service, peer, seeks):
    os.environ[service.variable] = service.url
    name = type(peer).__module__.partition(".")[0]
    openers, globs = {"fsio": fsio.open, name: peer.open}, {"fsio": fsio.glob, name: peer.glob}
    uncached = {f"{name} (no cache)": functools.partial(peer.open, cache_type="none")}
    run_jobs(place, service.fresh_uri(), openers, globs, 96 * MIB, seeks, 3, for_seeks=uncached)


def s3(far=False):
    import s3fs

    with services.minio() as near, contextlib.ExitStack() as stack:
        service = stack.enter_context(services.far(near)) if far else near
        peer = s3fs.S3FileSystem(endpoint_url=service.url, use_listings_cache=False)
        bucket("MinIO, far" if far else "MinIO", service, peer, seeks=20 if far else 200)


def gcs():
    import gcsfs

    with services.gcs() as service:
        peer = gcsfs.GCSFileSystem(token="anon", endpoint_url=service.url, use_listings_cache=False)
        bucket("GCS emulator", service, peer, seeks=100)


PLACES = {
    "local": local,
    "s3": s3,
    "s3-far": functools.partial(s3, far=True),
    "gcs": gcs,
}


def main(places=()):
    for place in places or PLACES:
        PLACES[place]()


if __name__ == "__main__":
    main(sys.argv[1:])
