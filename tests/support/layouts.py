"""Writes a matrix in each way that is awkward to read in row-major order. Each returns its path."""

import zipfile

import h5py
import numpy as np

from fsio import checkpoint
from fsio.checkpoint.formats.bundle.write import encode_shape
from fsio.checkpoint.formats.common import slice_keys
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleEntryProto
from fsio.checkpoint.schema.protos.tensor_pb2 import DT_FLOAT
from tests.support.bundles import edit_index
from tests.support.v1 import v1_file


def _hdf5(chunks, **options):
    def write(folder, values):
        with h5py.File(folder / "a.h5", "w") as file:
            file.create_dataset("value", data=values, chunks=chunks(*values.shape), **options)
        return folder / "a.h5"

    return write


def _numpy(save, name, change=np.asarray):
    def write(folder, values):
        save(folder / name, change(values))
        return folder / name

    return write


def _deflated(path, values):
    archive = zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("value.npy", "w") as member:
        np.save(member, values)


def _keras(folder, values):
    weights = _hdf5(lambda *_: None)(folder, values)
    with zipfile.ZipFile(folder / "a.keras", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.write(weights, "model.weights.h5")
    return folder / "a.keras"


def _columns(count):
    def write(folder, values):
        parts = np.array_split(values, count, axis=1)
        checkpoint.save(folder / "a", {str(number): part for number, part in enumerate(parts)})

        def join(header, entries):
            whole = BundleEntryProto(dtype=DT_FLOAT, shape=encode_shape(values.shape))
            header.ClearField("manifest")
            start = 0
            for number, part in enumerate(parts):
                box = range(len(values)), range(start, start := start + part.shape[1])
                whole.slices.append(listed := slice_keys.listed(box, values.shape))
                entries[slice_keys.key(b"value", listed)] = entries.pop(b"%d" % number)
            entries[b"value"] = whole

        edit_index(folder / "a", join)
        return folder / "a"

    return write


def _v1(folder, values):
    tensors = {"bias": ((2,), {None: [1, 2]}), "value": (values.shape, {None: values.reshape(-1)})}
    (folder / "a").write_bytes(v1_file(tensors))
    return folder / "a"


GZIP = {"compression": "gzip", "compression_opts": 1}
LAYOUTS = {
    "tall chunks": _hdf5(lambda rows, _: (rows, 4), **GZIP),
    "tall raw chunks": _hdf5(lambda rows, _: (rows, 4)),
    "tall lzf chunks": _hdf5(lambda rows, _: (rows, 4), compression="lzf"),
    "square chunks": _hdf5(lambda *_: (100, 100), shuffle=True, **GZIP),
    "one chunk": _hdf5(lambda *shape: shape, shuffle=True, fletcher32=True, **GZIP),
    "one raw chunk": _hdf5(lambda *shape: shape),
    "deflated": _numpy(_deflated, "a.npz"),
    "big-endian deflated Fortran": _numpy(_deflated, "a.npz", lambda a: a.astype(">f4", "F")),
    "Fortran": _numpy(np.save, "a.npy", np.asfortranarray),
    "keras": _keras,
    "thin columns": _columns(200),
    "wide columns": _columns(12),
    "V1": _v1,
}
