"""Checkpoints over TLS on S3 (MinIO) and GCS (the emulator, with its own compose).

`python -m benchmarks.buckets [s3|gs] [near|far] [save|load] [small]` runs a part. Far adds 30 ms
to each reply and holds each connection to 90 MB/s. `small` is for trying the benchmark itself.

The tuned peers move one raw blob in parallel ranges or parts, and check nothing. The usual ones
use safetensors with their default settings. Each job is reported in time and in the client's CPU.
"""

import contextlib
import functools
import io
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy

import fsio
from benchmarks.harness import race, report
from fsio import checkpoint
from fsio.plugin import MIB
from tests.support import certificates, services

STORES = {"s3": services.minio, "gs": functools.partial(services.gcs, composer="emulator")}
PLACES = {"near": contextlib.nullcontext, "far": services.far}
JOBS = ("save", "load")
ROUNDS = 3
KEY = "model.safetensors"
PATH = f"{services.BUCKET}/{KEY}"
PART, THREADS = 8 * MIB, 32


def model(small=False):
    """500 MiB, shaped like a transformer: an embedding, then layers of weights and biases."""
    shapes = {} if small else {"embedding": (29_670, 1024)}
    for layer in range(1 if small else 8):
        for name, shape in [("qkv", 3072), ("out", 1024), ("up", 4096), ("down", 4096)]:
            shapes[f"layer{layer}/{name}/kernel"] = shape, 1024
            shapes[f"layer{layer}/{name}/bias"] = (shape,)
    generator = np.random.default_rng(0)
    return {name: generator.random(shape, np.float32) for name, shape in shapes.items()}


def s3_peers(url, size):
    """The tuned peers and the usual ones, each as a way to put and to get one object's bytes."""
    import boto3
    import obstore.store
    import s3fs

    trust = {"root_certificate": Path(os.environ["AWS_CA_BUNDLE"]).read_text()}
    theirs = obstore.store.S3Store(
        services.BUCKET, endpoint=url, unsigned_payload=True, client_options=trust
    )
    boto = boto3.client("s3", endpoint_url=url)

    def ranged_get():
        def get(start):
            return theirs.get_range(KEY, start=start, end=min(start + PART, size))

        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(get, range(0, size, PART)))

    def boto_get():
        buffer = io.BytesIO()
        boto.download_fileobj(services.BUCKET, KEY, buffer)
        return buffer.getvalue()

    parted_put = functools.partial(theirs.put, KEY, chunk_size=PART, max_concurrency=THREADS)
    return {"obstore": (parted_put, ranged_get)}, {
        "boto3": (
            lambda data: boto.upload_fileobj(io.BytesIO(data), services.BUCKET, KEY),
            boto_get,
        ),
        "s3fs": fsspec_peer(s3fs.S3FileSystem(endpoint_url=url, use_listings_cache=False)),
    }


def gcs_peers(url, size):
    import gcsfs

    filesystem = gcsfs.GCSFileSystem(token="anon", endpoint_url=url, use_listings_cache=False)
    starts = list(range(0, size, PART))
    ends = [*starts[1:], size]
    tuned = (
        lambda data: filesystem.pipe_file(PATH, data, chunksize=256 * MIB),
        lambda: filesystem.cat_ranges(
            [PATH] * len(starts), starts, ends, batch_size=THREADS, on_error="raise"
        ),
    )
    return {"gcsfs-tuned": tuned}, {"gcsfs": fsspec_peer(filesystem)}


def fsspec_peer(filesystem):
    return lambda data: filesystem.pipe_file(PATH, data), lambda: filesystem.cat_file(PATH)


def contenders(job, service, tree, ours):
    """Returns each one's way to do the job, and the names of the tuned and the usual peers."""
    blob = safetensors.numpy.save(tree)
    tuned, usual = (s3_peers if service.scheme == "s3" else gcs_peers)(service.url, len(blob))
    saves = {"fsio": lambda: checkpoint.save(ours, tree, overwrite=True)}
    loads = {"fsio": lambda: checkpoint.load(ours)}
    for name, (put, get) in tuned.items():
        saves[name], loads[name] = functools.partial(put, blob), get
    for name, (put, get) in usual.items():
        saves[name] = lambda put=put: put(safetensors.numpy.save(tree))
        loads[name] = lambda get=get: safetensors.numpy.load(get())
    if job == "load":
        for name in "fsio", *tuned:
            saves[name]()
        loaded = checkpoint.load(ours)
        assert all(np.array_equal(loaded.pop(name), array) for name, array in tree.items())
    return saves if job == "save" else loads, {"tuned": [*tuned], "usual": [*usual]}


def compare(job, service, label, small):
    tree, ours = model(small), f"{service.scheme}://{services.BUCKET}/ours"
    calls, kinds = contenders(job, service, tree, ours)
    spent = defaultdict(list)

    def metered(name):
        start = time.process_time()
        result = calls[name]()
        spent[name].append(time.process_time() - start)
        return result

    seconds = race({name: functools.partial(metered, name) for name in calls}, ROUNDS)
    cpu = {name: statistics.median(times[1:]) for name, times in spent.items()}
    size = sum(array.nbytes for array in tree.values()) // MIB
    for (kind, peers), (unit, figures) in itertools.product(
        kinds.items(), [("time", seconds), ("client CPU", cpu)]
    ):
        row = {name: figures[name] for name in ("fsio", *peers)}
        report(f"{label}: {job} {size} MiB, {kind} peers, {unit}", row)
    # In a new process, so it includes Python and the libraries.
    command = [sys.executable, "-m", "benchmarks.buckets", "--peak", job, ours, "small" * small]
    print(
        f"  peak memory beyond the tensors: {int(subprocess.check_output(command))} MiB", flush=True
    )


def print_peak(job, uri, small):
    tree = checkpoint.load(uri) if job == "load" else model(small)
    if job == "save":
        checkpoint.save(uri, tree, overwrite=True)
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    print((peak - sum(array.nbytes for array in tree.values())) // MIB)


def main(words=()):
    if unknown := set(words) - {*STORES, *PLACES, *JOBS, "small"}:
        sys.exit(f"{min(unknown)!r} means nothing here.\n\n{__doc__}")
    chosen = [
        [name for name in names if name in words] or names for names in (STORES, PLACES, JOBS)
    ]
    with tempfile.TemporaryDirectory() as folder:
        tls = certificates.issue(folder)
        for variable in "AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "SSL_CERT_FILE":
            os.environ[variable] = tls.authority
        for scheme, place, job in itertools.product(*chosen):
            with STORES[scheme](tls) as near, PLACES[place](near) as service:
                os.environ[service.variable] = service.url
                fsio.configure("gs", endpoint_url=service.url, anon=True)  # As the real service.
                compare(job, service, f"{scheme} {place}", "small" in words)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        print_peak(*sys.argv[2:])
    else:
        main(sys.argv[1:])
