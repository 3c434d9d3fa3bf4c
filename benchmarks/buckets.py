"""Checkpoints on S3 (MinIO) and GCS (the emulator), against other clients with safetensors.

`python -m benchmarks.buckets [s3|gs] [near|far] [save|load]` runs a part. Far is behind a proxy
that adds 30 ms to each request and holds each connection to 90 MB/s.
"""

import contextlib
import io
import itertools
import os
import subprocess
import sys

import numpy as np
import safetensors.numpy

from benchmarks.harness import race, report
from fsio import checkpoint
from fsio.plugin import MIB
from tests.support import services

STORES = {"s3": services.minio, "gs": services.gcs}
PLACES = {"near": contextlib.nullcontext, "far": services.far}
JOBS = ("save", "load")
ROUNDS = 3


def model():
    """500 MiB, shaped like a transformer: an embedding, then layers of weights and biases."""
    shapes = {"embedding": (29_670, 1024)}
    for layer in range(8):
        for name, shape in [("qkv", 3072), ("out", 1024), ("up", 4096), ("down", 4096)]:
            shapes[f"layer{layer}/{name}/kernel"] = shape, 1024
            shapes[f"layer{layer}/{name}/bias"] = (shape,)
    generator = np.random.default_rng(0)
    return {name: generator.random(shape, np.float32) for name, shape in shapes.items()}


def s3_clients(url, key):
    """Each peer's way to put and to get the bytes of one object."""
    import boto3
    import obstore.store
    import s3fs

    bucket = services.BUCKET
    theirs = obstore.store.S3Store(bucket, endpoint=url, client_options={"allow_http": True})
    boto = boto3.client("s3", endpoint_url=url)
    filesystem = s3fs.S3FileSystem(endpoint_url=url, use_listings_cache=False)

    def boto_get():
        buffer = io.BytesIO()
        boto.download_fileobj(bucket, key, buffer)
        return buffer.getvalue()

    return {
        "obstore": (lambda data: theirs.put(key, data), lambda: theirs.get(key).bytes().to_bytes()),
        "boto3": (lambda data: boto.upload_fileobj(io.BytesIO(data), bucket, key), boto_get),
        "s3fs": fsspec_client(filesystem, key),
    }


def gcs_clients(url, key):
    import gcsfs

    filesystem = gcsfs.GCSFileSystem(token="anon", endpoint_url=url, use_listings_cache=False)
    path = f"{services.BUCKET}/{key}"
    tuned = (
        lambda data: filesystem.pipe_file(path, data, chunksize=256 * MIB),
        lambda: filesystem.cat_file(path, concurrency=16),
    )
    return {"gcsfs": fsspec_client(filesystem, key), "gcsfs-tuned": tuned}


def fsspec_client(filesystem, key):
    path = f"{services.BUCKET}/{key}"
    return lambda data: filesystem.pipe_file(path, data), lambda: filesystem.cat_file(path)


def stream(uri):
    os.environ.update(
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0", RUNAI_STREAMER_LOG_LEVEL="ERROR"
    )
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_file(uri)
        return dict(streamer.get_tensors())


def compare(job, service, label):
    tree, ours = model(), f"{service.scheme}://{services.BUCKET}/ours"
    theirs = f"{service.scheme}://{services.BUCKET}/model.safetensors"
    clients = (s3_clients if service.scheme == "s3" else gcs_clients)(
        service.url, "model.safetensors"
    )
    saves = {"fsio": lambda: checkpoint.save(ours, tree, overwrite=True)}
    loads = {
        "fsio": lambda: checkpoint.load(ours),
        "fsio-safetensors": lambda: checkpoint.load(theirs),
    }
    for name, (put, get) in clients.items():
        saves[name] = lambda put=put: put(safetensors.numpy.save(tree))
        loads[name] = lambda get=get: safetensors.numpy.load(get())
    if service.scheme == "s3":
        loads["streamer"] = lambda: stream(theirs)
    if job == "load":
        for save in list(saves.values())[:2]:
            save()
        loaded = checkpoint.load(ours)
        assert all(np.array_equal(loaded.pop(name), array) for name, array in tree.items())
    report(f"{label}: {job} 500 MiB", race(saves if job == "save" else loads, ROUNDS))
    print(f"  peak memory beyond the tensors: {extra_memory(job, ours)} MiB", flush=True)


def extra_memory(job, uri):
    """Measured in a new process, so it includes Python and the libraries."""
    command = [sys.executable, "-m", "benchmarks.buckets", "--peak", job, uri]
    return int(subprocess.check_output(command))


def print_peak(job, uri):
    tree = checkpoint.load(uri) if job == "load" else model()
    if job == "save":
        checkpoint.save(uri, tree, overwrite=True)
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    print((peak - sum(array.nbytes for array in tree.values())) // MIB)


def main(words=()):
    chosen = [
        [name for name in names if name in words] or names for names in (STORES, PLACES, JOBS)
    ]
    for scheme, place, job in itertools.product(*chosen):
        with STORES[scheme]() as near, PLACES[place](near) as service:
            os.environ[service.variable] = service.url
            compare(job, service, f"{scheme} {place}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--peak"]:
        print_peak(*sys.argv[2:])
    else:
        main(sys.argv[1:])
