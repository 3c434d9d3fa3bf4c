"""Each format against its own library: on the local disk, and over s3fs on a far bucket.

Usage: python -m benchmarks.formats [disk|far] [WORKLOAD] [FORMAT...]

A save counts until its file is durable. "Ours" is a file that fsio wrote, whose checksums it
verifies; "theirs" is one that the library wrote. Of the libraries, only numpy has checksums.
"""

import functools
import os
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import safetensors.numpy

from benchmarks.disk import each_file, evict, noise, warm
from benchmarks.harness import race, report
from fsio import checkpoint
from tests.support import services


def layers(count: int) -> dict[str, np.ndarray]:
    shapes = {"qkv": (1024, 3072), "out": (1024, 1024), "bias": (3072,), "scale": (1024,)}
    return {f"layer{i}/{n}": noise(*shape) for i in range(count) for n, shape in shapes.items()}


WORKLOADS = {
    "mixed": lambda: layers(16),  # 256 MiB.
    "small": lambda: {f"block{i}": row.copy() for i, row in enumerate(noise(10_000, 1024))},
}


def save_hdf5(target, tensors, **options) -> None:
    with h5py.File(target, "w") as file:
        for name, array in tensors.items():
            file.create_dataset(name, data=array, **options)


def load_hdf5(source) -> dict:
    found = {}

    def visit(name, item):
        if isinstance(item, h5py.Dataset):
            found[name] = item[...]

    with h5py.File(source) as file:
        file.visititems(visit)
    return found


def save_safetensors(target, tensors) -> None:
    if isinstance(target, str):
        safetensors.numpy.save_file(tensors, target)
    else:
        target.write(safetensors.numpy.save(tensors))


def load_safetensors(source) -> dict:
    is_path = isinstance(source, str)
    return safetensors.numpy.load_file(source) if is_path else safetensors.numpy.load(source.read())


def load_npz(source) -> dict:
    with np.load(source) as archive:
        return dict(archive)


def save_v1(path, tensors) -> None:
    import tensorflow as tf

    tf.raw_ops.Save(filename=path, tensor_names=list(tensors), data=list(tensors.values()))


def load_v1(path) -> dict:
    import tensorflow as tf

    reader = tf.train.load_checkpoint(path)
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


LIBRARIES = {
    "safetensors": (".safetensors", save_safetensors, load_safetensors),
    "hdf5": (".h5", save_hdf5, load_hdf5),
    "npz": (".npz", lambda target, tensors: np.savez(target, **tensors), load_npz),
}
ONLY_READ = {
    "hdf5-gzip": (".h5", functools.partial(save_hdf5, compression=1, shuffle=True), load_hdf5),
    "hdf5-chunked": (".h5", functools.partial(save_hdf5, chunks=True), load_hdf5),
    "tf-v1": (".ckpt", save_v1, load_v1),
    "npz-deflate": (".npz", lambda file, tensors: np.savez_compressed(file, **tensors), load_npz),
}


def sync(path: str) -> None:
    for name in (path, os.path.dirname(path)):
        descriptor = os.open(name, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def loads(ours: str, theirs: str, load) -> dict:
    return {
        "fsio ours": lambda: checkpoint.load(ours),
        "fsio theirs": lambda: checkpoint.load(theirs),
        "library": load,
    }


def disk(workload: str, format: str, folder: str) -> None:
    suffix, save, load = (LIBRARIES | ONLY_READ)[format]
    paths = {name: f"{folder}/{name}{suffix}" for name in ("fsio", "library")}
    ours, theirs = paths.values()
    if format in ONLY_READ:  # Kept small, as the libraries take long to write these.
        save(theirs, layers(4))
        readers = {"fsio": lambda: checkpoint.load(theirs), "library": lambda: load(theirs)}
        report(f"{format}, 64 MiB, load", race(readers, 3))
        return
    tensors = WORKLOADS[workload]()
    saves = {
        "fsio": lambda: checkpoint.save(ours, tensors),
        "library": lambda: (save(theirs, tensors), sync(theirs)),
    }

    def clear(name: str) -> None:
        Path(paths[name]).unlink(missing_ok=True)

    report(f"{format}, {workload}, save", race(saves, 3, clear))
    each_file(Path(folder), evict)  # fsio writes around the page cache, and the libraries do not.
    warm(Path(folder))
    report(f"{format}, {workload}, load", race(loads(ours, theirs, lambda: load(theirs)), 3))


def far(workload: str, format: str, folder: str) -> None:
    import s3fs

    suffix, save, load = LIBRARIES[format]
    tensors = WORKLOADS[workload]()
    with services.minio() as near, services.far(near) as service:
        os.environ[service.variable] = service.url
        filesystem = s3fs.S3FileSystem(endpoint_url=service.url, use_listings_cache=False)
        ours, theirs = (f"{service.fresh_uri()}/model{suffix}" for _ in range(2))

        def library_save() -> None:
            if format == "hdf5":  # It seeks as it writes, which a bucket does not allow.
                save(f"{folder}/staged", tensors)
                filesystem.put_file(f"{folder}/staged", theirs)
                return
            with filesystem.open(theirs, "wb") as file:
                save(file, tensors)

        def library_load() -> dict:
            # h5py jumps about, which the default read-ahead serves badly.
            caching = (
                {"cache_type": "blockcache", "block_size": 16 << 20} if format == "hdf5" else {}
            )
            with filesystem.open(theirs, **caching) as file:
                return load(file)

        saves = {"fsio": lambda: checkpoint.save(ours, tensors, overwrite=True)}
        saves["library"] = library_save
        report(f"{format}, {workload}, far, save", race(saves, 1))
        report(f"{format}, {workload}, far, load", race(loads(ours, theirs, library_load), 1))


def main(words: list[str] | None = None) -> None:
    def chosen(names) -> list[str]:
        return [name for name in names if name in (words or ())] or list(names)

    jobs = {job.__name__: job for job in (disk, far)}
    for job in chosen(jobs):
        for workload in chosen(WORKLOADS):
            extra = ONLY_READ if (job, workload) == ("disk", "mixed") else {}
            for format in chosen(LIBRARIES | extra):
                with tempfile.TemporaryDirectory() as folder:
                    jobs[job](workload, format, folder)


if __name__ == "__main__":
    main(sys.argv[1:])
