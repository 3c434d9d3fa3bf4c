"""Every checkpoint parser as a function of bytes, with inputs to start from.

Each may raise `fsio.Error` and nothing else. Where a checksum would stop a mutated input at the
door, the function seals it afresh, as a hostile author would.
"""

import contextlib
import functools
import io
import json
import zipfile
import zlib

import h5py
import numpy as np

import fsio
from fsio import checkpoint
from fsio.checkpoint.formats.bundle import objects
from fsio.checkpoint.formats.common import seals, sstable, strings
from fsio.checkpoint.formats.common.sstable import build_table
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleHeaderProto
from fsio.checkpoint.schema.table import Range
from fsio.checkpoint.transfer.checksums import crc32c, mask
from tests.support.formats import small_tree
from tests.support.v1 import v1_file

POLICY = checkpoint.Policy(free_bytes=1 << 20)
_FOLDER = "memory://fuzz"
_SEPARATOR = b"\xfa\xfb"
_TREE = small_tree() | {"fixed": np.array(["é"]), "big": 2**70, "when": np.datetime64(1, "s")}


@functools.cache
def saved(name, **options):
    """The files that fsio writes for the sample tree, by name."""
    with _folder({}):
        checkpoint.save(f"{_FOLDER}/{name}", _TREE, metadata={"a": [1]}, **options)
        return {file: fsio.read_bytes(f"{_FOLDER}/{file}") for file in fsio.listdir(_FOLDER)}


@contextlib.contextmanager
def _folder(files):
    fsio.mkdir(_FOLDER)
    try:
        for name, content in files.items():
            fsio.makedirs(f"{_FOLDER}/{name}".rpartition("/")[0])
            fsio.write_bytes(f"{_FOLDER}/{name}", content)
        yield
    finally:
        fsio.rmtree(_FOLDER)


def use(name, files):
    """Does what users do with a checkpoint."""
    uri = f"{_FOLDER}/{name}"
    with _folder(files), checkpoint.open(uri, POLICY) as reader:
        for tensor, info in list(reader.tensors.items())[:3]:
            with contextlib.suppress(fsio.Error):
                reader.read(tensor, np.s_[1::2] if info.shape else ())
        if reader.table.scaffold and not reader.table.manifest.structure:
            with contextlib.suppress(fsio.Error):
                reader.table.scaffold()
        checkpoint.verify(uri, POLICY)
        checkpoint.load(uri, policy=POLICY)


def _as_table(data):
    parts = data.split(_SEPARATOR)
    return build_table(sorted(zip(parts[::2], parts[1::2], strict=False)))


def _as_records(table):
    return _SEPARATOR.join(p for block in sstable.parse(table) for record in block for p in record)


def _v1():
    return v1_file({"w": ((3, 2), {(0, 1): [1, 2], (1, 2): [3, 4, 5, 6]}), "s": ((), {None: [1]})})


def table_block(data):
    stored = data + mask(crc32c(data, 0)).to_bytes(4, "little")
    sstable.read_block(lambda *_: stored, sstable.Handle(0, len(data) - 1)) if data else None


def table_file(data):
    use("m", saved("m") | {"m.index": data})


def bundle_records(data):
    use("m", saved("m") | {"m.index": _as_table(data)})


def v1_records(data):
    use("m", {"m": _as_table(data)})


def string_tensor(data):
    stored = Range(dtypes.STRING, (min(len(data), sum(data[:1]) % 4),), "", 0, len(data))
    with contextlib.suppress(fsio.Error):
        strings.decode_variants(0, stored, memoryview(data))
    strings.decode_strings(None, stored, memoryview(data))


def state_file(data):
    use("", saved("m") | {"checkpoint": data})


def object_graph(data):
    graph = objects.ObjectGraph(data, {"k", "t-keys", "t-values"}, POLICY)
    graph.tree()
    for path in (*graph.names.values(), "up/a"):
        graph.find(path)


def _graph():
    from fsio.checkpoint.schema.protos.objects_pb2 import TrackableObjectGraph

    children = [{"node_id": i, "local_name": name} for i, name in enumerate(["up", "a", "b"])]
    slots = [{"original_variable_node_id": 1, "slot_name": "m", "slot_variable_node_id": 2}]
    nodes = [
        {"children": children, "slot_variables": slots},
        {"attributes": [{"name": "VARIABLE_VALUE", "checkpoint_key": "k"}]},
        {"attributes": [{"name": "table", "checkpoint_key": "t"}]},
    ]
    return TrackableObjectGraph(nodes=nodes).SerializeToString()


def manifest(data):
    records = [record for block in sstable.parse(saved("m")["m.index"]) for record in block]
    header = BundleHeaderProto.FromString(records[0][1])
    header.manifest = data
    index = build_table([(b"", header.SerializeToString()), *records[1:]])
    use("m", saved("m") | {"m.index": index})


def _manifest():
    with _folder(saved("m")), checkpoint.open(f"{_FOLDER}/m") as reader:
        return Manifest.encode(reader.table.manifest).encode()


def any_file(data):
    use("m.npz", {"m.npz": data})


def _safetensors_parts():
    content = saved("m.safetensors")["m.safetensors"]
    end = 8 + int.from_bytes(content[:8], "little")
    return json.dumps(json.loads(content[8:end])).encode(), content[end:]


def safetensors_header(data):
    any_file(len(data).to_bytes(8, "little") + data + _safetensors_parts()[1])


def sealed_safetensors_header(data):
    safetensors_header(seals.seal_json(data, seals.sealed_json_size(len(data))))


def set_index(data):
    use("m.safetensors", _set() | {"m.safetensors.index.json": data})


def _set():
    return saved("m.safetensors", max_shard_size=64)


def _archive(name, content, compression):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr(name, content)
    return file.getvalue()


def npz_member(data):
    any_file(_archive("a.npy", data, zipfile.ZIP_DEFLATED if len(data) % 2 else zipfile.ZIP_STORED))


def _arrays():
    arrays = [np.ones((2, 3), ">f4", "F"), np.array(["é", "bc"]), np.ones(2, "i1,M8[s]")]
    for array in [*arrays, np.array([b"x"]), np.ones((), "c8")]:
        np.save(file := io.BytesIO(), array)
        yield file.getvalue()


def _seal_parts(name):
    """The bytes before a seal, its record and checksums, and the bytes after it."""
    content = saved(name)[name]
    end = content.rindex(seals.MARK) + len(seals.MARK)
    record_size, sums_size, _ = np.frombuffer(content, "<u8", 3, end - 44).tolist()
    sums = end - 44 - sums_size
    start = sums - record_size
    return content[:start], content[start:sums], content[sums : end - 44], content[end:]


def _resealed(name, record):
    before, _, sums, after = _seal_parts(name)
    end = len(before) + len(record) + len(sums) + 44
    body = record + sums + np.array([len(record), len(sums), end], "<u8").tobytes()
    after = after and after[:-6] + end.to_bytes(4, "little") + after[-2:]
    return before + body + crc32c(body, 0).to_bytes(4, "little") + seals.MARK + after


def npz_seal(data):
    any_file(_resealed("m.npz", data))


def torch_seal(data):
    any_file(_resealed("m.pt", data))


def hdf5_seal(data):
    any_file(_resealed("m.h5", data))


def _hdf5(libver):
    with h5py.File(content := io.BytesIO(), "w", libver=libver) as file:
        file["g/w"], file["text"], file["soft"] = np.ones(2, ">f4"), "é", h5py.SoftLink("g")
        file.create_dataset("z", data=np.eye(3), chunks=(2, 2), compression="gzip", shuffle=True)
        file.create_dataset("l", data=np.ones(9, "i1,f4"), compression="lzf", fletcher32=True)
        file["g"].attrs["names"] = ["a", "b"]
    return content.getvalue()


def _snappy_block():
    import cramjam

    return bytes(cramjam.snappy.compress_raw(b"\0\1\1ab\1\1\0c" + bytes([0] * 4 + [1, 0, 0, 0])))


@functools.cache
def targets():
    """Groups of parsers, each with its seeds. A group is fuzzed as one."""
    from tests.fuzz import interchange, jax_formats, pytorch

    words = np.array([b"ab", b"c"], object)
    deflated = _archive("a.npy", next(_arrays()), zlib.DEFLATED)
    keras = _archive("model.weights.h5", saved("m.h5")["m.h5"][:96], zipfile.ZIP_STORED)
    return {
        **interchange.targets(),
        **jax_formats.targets(),
        **pytorch.targets(),
        "tensorflow": {
            table_block: [b"\0\1\1ab\0\0\0\0\1\0\0\0\0", _snappy_block() + b"\1"],
            table_file: [saved("m")["m.index"]],
            bundle_records: [_as_records(saved("m")["m.index"])],
            v1_records: [_as_records(_v1())],
            string_tensor: [strings.encode_strings(words)[0], strings.encode_variants(words)[0]],
            state_file: [b'model_checkpoint_path: "/a/m"\nall_model_checkpoint_timestamps: 1.5\n'],
            object_graph: [_graph()],
        },
        "json": {
            manifest: [_manifest()],
            safetensors_header: [_safetensors_parts()[0]],
            sealed_safetensors_header: [_safetensors_parts()[0]],
            set_index: [_set()["m.safetensors.index.json"]],
            npz_seal: [_seal_parts("m.npz")[1]],
            torch_seal: [_seal_parts("m.pt")[1]],
            hdf5_seal: [_seal_parts("m.h5")[1]],
        },
        "archives": {
            any_file: [*_arrays(), saved("m.npz")["m.npz"], deflated, keras, _v1()],
            npz_member: [*_arrays()],
        },
        "hdf5": {any_file: [_hdf5("earliest"), _hdf5("latest")]},
    }


def seeds(target):
    """Inputs for `run`, whose first byte chooses the parser."""
    found = targets()[target].values()
    return [bytes([number]) + seed for number, own in enumerate(found) for seed in own]


def run(target, data):
    """Feeds one input to one of a target's parsers."""
    parsers = list(targets()[target])
    with contextlib.suppress(fsio.Error):
        parsers[sum(data[:1]) % len(parsers)](data[1:])
