"""One hostile file for each threat. Each builder writes into a folder and returns what to open."""

import json
import pickle
import struct
import zipfile
import zlib

import h5py
import numpy as np

from fsio import checkpoint
from fsio.checkpoint.formats.common.sstable import build_table
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleHeaderProto
from fsio.checkpoint.schema.protos.tensor_pb2 import TensorShapeProto
from tests.support.bundles import data_file, edit_index
from tests.support.formats import npy_file, safetensors_file
from tests.support.v1 import v1_file

THREATS = {}
"""By name: the builder, and a pattern that the error must match."""


def threat(said):
    def register(build):
        THREATS[build.__name__] = build, said
        return build

    return register


def _written(path, content):
    path.write_bytes(content)
    return path


def _safetensors(folder, header, data=b"\0" * 8):
    return _written(folder / "m.safetensors", safetensors_file(header, data))


def _entry(shape=(2,), offsets=(0, 8)):
    return {"dtype": "F32", "shape": shape, "data_offsets": offsets}


@threat("no array can have the shape")
def shape_whose_size_overflows(folder):
    return _safetensors(folder, {"w": _entry([2**62 + 1, 4, 2])})


@threat("do not match")
def shape_larger_than_its_bytes(folder):
    return _safetensors(folder, {"w": _entry([2**35])})


@threat("no array can have the shape")
def negative_sizes(folder):
    return _safetensors(folder, {"w": _entry([-1, -2])})


@threat("cut short")
def range_beyond_the_file(folder):
    return _safetensors(folder, {"w": _entry([2**38], [0, 2**40])})


@threat("overlap")
def ranges_that_overlap(folder):
    return _safetensors(folder, {"a": _entry(), "b": _entry()})


@threat("after its last tensor")
def payload_hidden_after_the_tensors(folder):
    return _safetensors(folder, {"w": _entry()}, b"\0" * 8 + b"#!/bin/sh")


@threat("max_rank")
def huge_rank(folder):
    return _safetensors(folder, {"w": _entry([2] + [1] * 100_000)})


@threat("max_name_length")
def huge_name(folder):
    return _safetensors(folder, {"w" * 1_000_000: _entry()})


@threat("header cannot have")
def huge_header(folder):
    with open(folder / "m.safetensors", "wb") as file:
        file.write((900 << 20).to_bytes(8, "little") + b'{"')
        file.truncate(1 << 30)
    return folder / "m.safetensors"


@threat("malformed")
def deeply_nested_header(folder):
    return _safetensors(folder, b'{"w":' + b"[" * 1_000_000)


@threat("duplicate name")
def duplicate_names(folder):
    entry = json.dumps(_entry()).encode()
    return _safetensors(folder, b'{"w":%s,"w":%s}' % (entry, entry))


@threat("not a path inside")
def shard_outside_the_folder(folder):
    _safetensors(folder, {"w": _entry()})
    (folder / "inner").mkdir()
    index = json.dumps({"weight_map": {"w": "../m.safetensors"}})
    return _written(folder / "inner/m.safetensors.index.json", index.encode())


@threat("not in its folder")
def state_file_that_leaves_the_folder(folder):
    checkpoint.save(folder / "secret", 1)
    (folder / "inner").mkdir()
    (folder / "inner/checkpoint").write_text('model_checkpoint_path: "../secret"')
    return folder / "inner"


@threat("lengths")
def string_longer_than_its_file(folder):
    checkpoint.save(folder / "m", {"s": b"x" * 20})
    _written(data_file(folder / "m"), b"\xff" * 5 + b"\x7f" + b"\0" * 19)
    return folder / "m"


@threat("do not match")
def more_strings_than_bytes(folder):
    def change(header, entries):
        entries[b"s"].shape = TensorShapeProto(dim=[{"size": 2**33}]).SerializeToString()

    checkpoint.save(folder / "m", {"s": b"x"})
    edit_index(folder / "m", change)
    return folder / "m"


@threat("max_depth")
def deeply_nested_tree(folder):
    tree = '{"kind":"list","items":[' * 300 + "]}" * 300
    manifest = f'{{"version":1,"metadata":{{}},"tree":{tree}}}'.encode()
    header = BundleHeaderProto(num_shards=1, manifest=manifest).SerializeToString()
    return _written(folder / "m.index", build_table([(b"", header)]))


@threat("overlap or leave holes")
def slices_that_overlap(folder):
    return _written(folder / "m", v1_file({"w": ((4,), {(0, 3): [0] * 3, (2, 1): [0]})}))


@threat("overlap or leave holes")
def slices_with_a_hole(folder):
    return _written(folder / "m", v1_file({"w": ((2**40,), {(0, 1): [0]})}))


@threat("max_expansion")
def one_value_repeated_without_end(folder):
    return _written(folder / "m", v1_file({"w": ((2**36,), {None: [1]})}))


@threat("shard is missing")
def more_shards_than_files(folder):
    return _written(folder / "m-00000-of-99999", v1_file({}))


class _Payload:
    def __init__(self, folder):
        self._folder = folder

    def __reduce__(self):
        return open, (str(self._folder / "executed"), "w")


@threat("pickle")
def pickled_file(folder):
    return _written(folder / "m.npz", pickle.dumps(_Payload(folder)))


@threat("pickle")
def pickled_member(folder):
    np.savez(folder / "m.npz", w=np.array([_Payload(folder)]))
    return folder / "m.npz"


@threat("malformed")
def dtype_that_crashes_numpy(folder):
    return _written(folder / "m.npy", npy_file("M8[s/0]", ()))


@threat("cut short")
def array_larger_than_its_file(folder):
    return _written(folder / "m.npy", npy_file("<f8", (2**40,)))


def _zeros_after(start, framing):
    """A small stream that holds `start` and then 1 GiB of zeros."""
    deflater = zlib.compressobj(wbits=framing)
    head = deflater.compress(start) + deflater.flush(zlib.Z_FULL_FLUSH)
    block = deflater.compress(bytes(1 << 20)) + deflater.flush(zlib.Z_FULL_FLUSH)
    return head + block * 1024 + deflater.flush()


def _deflated_member(folder, shape):
    header = npy_file("|u1", shape)
    with zipfile.ZipFile(folder / "m.npz", "w") as archive:
        archive.writestr("w.npy", _zeros_after(header, -15))
        member = archive.getinfo("w.npy")
        member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, len(header) + shape[0]
    return folder / "m.npz"


@threat("size that it claims")
def member_that_inflates_past_its_size(folder):
    return _deflated_member(folder, (10,))


@threat("max_expansion")
def member_that_claims_a_terabyte(folder):
    return _deflated_member(folder, (2**40,))


@threat("overlap")
def members_that_share_bytes(folder):
    with zipfile.ZipFile(folder / "m.npz", "w") as archive:
        archive.writestr("w.npy", npy_file("|u1", (1,), b"x"))
        archive.filelist *= 1000
    return folder / "m.npz"


def _hdf5(build):
    def write(folder):
        with h5py.File(folder / "secret.h5", "w") as file:
            file["w"] = np.ones(4)
        with h5py.File(folder / "m.h5", "w") as file:
            build(file, str(folder / "secret.h5"))
        return folder / "m.h5"

    write.__name__ = build.__name__
    return write


@threat("external link")
@_hdf5
def external_link(file, secret):
    file["group/w"] = h5py.ExternalLink(secret, "w")


@threat("external storage")
@_hdf5
def external_storage(file, secret):
    file.create_dataset("w", (8,), "u1", external=[(secret, 0, 8)])


@threat("virtual dataset")
@_hdf5
def virtual_dataset(file, secret):
    layout = h5py.VirtualLayout((4,), "f8")
    layout[:] = h5py.VirtualSource(secret, "w", (4,))
    file.create_virtual_dataset("w", layout)


@threat("plugin filter")
@_hdf5
def plugin_filter(file, secret):
    file.create_dataset("w", (4,), "u1", compression=32001, allow_unknown_filter=True)


@threat("cycle")
@_hdf5
def cycle_of_groups(file, secret):
    file["a/b/up"] = file.create_group("a")


@threat("cycle")
@_hdf5
def cycle_of_soft_links(file, secret):
    file["a"], file["b"] = h5py.SoftLink("b"), h5py.SoftLink("a")


@threat("max_expansion")
@_hdf5
def groups_that_double_their_paths(file, secret):
    group = file
    for _ in range(60):
        group["b"] = group.create_group("a")
        group = group["a"]


@threat("max_depth")
@_hdf5
def deeply_nested_groups(file, secret):
    file.create_group("a/" * 2000)


@threat("max_expansion")
@_hdf5
def dataset_of_fill_values(file, secret):
    file.create_dataset("w", (2**40,), "f4", chunks=(1024,))


@threat("size that it claims")
@_hdf5
def chunk_that_inflates_past_its_size(file, secret):
    dataset = file.create_dataset("w", (1 << 20,), "u1", chunks=(1 << 20,), compression="gzip")
    dataset.id.write_direct_chunk((0,), _zeros_after(b"", 15))


@threat("free_bytes|damaged")
@_hdf5
def chunk_that_inflates_inside_libhdf5(file, secret):
    dataset = file.create_dataset("w", (2 << 20,), "u1", chunks=(1 << 20,), compression="gzip")
    dataset.id.write_direct_chunk((0,), _zeros_after(b"", 15))


@threat("free_bytes|max_expansion")
def strings_that_share_their_bytes(folder):
    with h5py.File(folder / "m.h5", "w") as file:
        file["s"] = np.array([b"x" * 500_000] + [b""] * 9_999, object)
        offset = file["s"].id.get_offset()
    content = bytearray((folder / "m.h5").read_bytes())
    content[offset : offset + 160_000] = content[offset : offset + 16] * 10_000
    return _written(folder / "m.h5", content)


@threat("no progress")
def heap_that_makes_libhdf5_loop(folder):
    with h5py.File(folder / "m.h5", "w") as file:
        file["s"] = "text"
    content = bytearray((folder / "m.h5").read_bytes())
    struct.pack_into("<16x", content, content.index(b"GCOL") + 16)
    return _written(folder / "m.h5", content)
