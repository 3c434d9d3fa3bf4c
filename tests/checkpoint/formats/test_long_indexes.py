"""What numpy makes of a long index is what protobuf makes of it, entry by entry."""

import json
import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio import checkpoint
from fsio.checkpoint.formats.bundle import bulk
from fsio.checkpoint.formats.common import sstable
from fsio.checkpoint.formats.common.sstable import build_table
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleEntryProto
from tests.support.bundles import data_file, flip
from tests.support.trees import assert_same

NUMBERS = st.integers(0, 300) | st.integers(0, 2**40) | st.integers(-(2**63), 2**63 - 1)
SMALL = st.integers(0, 40) | st.integers(-(2**31), 2**31 - 1)
ENTRIES = st.builds(
    BundleEntryProto,
    dtype=SMALL,
    shape=st.binary(max_size=200),
    shard_id=SMALL,
    offset=NUMBERS,
    size=NUMBERS,
    crc32c=st.integers(0, 2**32 - 1),
    chunk_size=NUMBERS,
    chunk_crc32c=st.lists(st.integers(0, 2**32 - 1), max_size=40),
    fingerprint=st.binary(max_size=16),
).map(BundleEntryProto.SerializeToString)


@pytest.fixture(autouse=True, scope="module")
def _in_bulk_however_short():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bulk, "_LEAST_BYTES", 0)
        yield


def assert_agrees_with_protobuf(blocks):
    try:
        listed = [record for block in blocks for record in sstable.parse_block(bytes(block))]
    except fsio.DataLossError:
        with pytest.raises(fsio.DataLossError):
            bulk.records(blocks)
        return 0
    records = bulk.records(blocks)
    assert (
        list(zip(records.keys, records.spans(records.starts, records.stops), strict=True)) == listed
    )
    values, lengths, is_usual = bulk.fields(records)
    for i in np.flatnonzero(is_usual):
        try:
            entry = BundleEntryProto.FromString(listed[i][1])
        except DecodeError:
            assert lengths["file_version"][i]  # Text that is not UTF-8, and that nothing reads.
            continue
        for name in ("dtype", "shard_id", "offset", "size", "crc32c", "chunk_size"):
            assert values[name][i] == getattr(entry, name)
        assert records.content[values["shape"][i] :][: lengths["shape"][i]] == entry.shape
        starts, counts = values["chunk_crc32c"][[i]], lengths["chunk_crc32c"][[i]] // 4
        assert bulk.uint32s(records.content, starts, counts).tolist() == list(entry.chunk_crc32c)
        assert not entry.slices
    return is_usual.sum()


@settings(max_examples=60)
@given(st.lists(ENTRIES | st.binary(max_size=12), min_size=1, max_size=12))
def test_any_entries(entries):
    records = [(b"%05d" % i, entries[i % len(entries)]) for i in range(400)]
    assert_agrees_with_protobuf(list(sstable.blocks(build_table(records))))


@pytest.fixture
def tree():
    shapes = [(), (0, 2), (3,), (2, 130), (300_000,)]
    dtypes = [np.float32, np.int8, np.complex128]
    tree = {f"é{i}": np.full(shapes[i % 4], i % 99, dtypes[i % 3]) for i in range(400)}
    return tree | {"large": np.ones(shapes[4]), "again": tree["é3"], "text": "words", "step": 3}


def test_our_own_entries_are_all_usual_and_damaged_ones_are_read_alike(tmp_path, tree):
    checkpoint.save(tmp_path / "m", tree)
    [block] = sstable.blocks((tmp_path / "m.index").read_bytes())
    assert assert_agrees_with_protobuf([block]) == len(tree)
    chance = random.Random(0)
    for _ in range(150):
        damaged = bytearray(block)
        for _ in range(3):
            damaged[-chance.randrange(1, 14_000 if chance.random() < 0.9 else 110)] = (
                chance.randrange(256)
            )
        assert_agrees_with_protobuf([bytes(damaged)])


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_a_long_table_loads_and_names_its_faults(tmp_path, tree, name):
    checkpoint.save(tmp_path / name, tree)
    for options in ({}, {"mmap": True}, {"like": tree}):
        assert_same(checkpoint.load(tmp_path / name, **options), tree)
    tree["é6"][1] = np.nan
    checkpoint.save(tmp_path / name, tree, overwrite=True)
    with checkpoint.open(tmp_path / name) as reader:
        offset = reader.table.tensors["é250"].offset
    flip(data_file(tmp_path / name) if name == "m" else tmp_path / name, offset)
    found = [finding[:2] for finding in checkpoint.verify(tmp_path / name).findings]
    assert found == [("é250", "damage"), ("é6", "non-finite")]
    with pytest.raises(fsio.DataLossError, match="'é250' is damaged"):
        checkpoint.load(tmp_path / name)


ENTRY = '{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'


@pytest.mark.parametrize(
    "header",
    [
        f'{{"a":{ENTRY},"a":{ENTRY}}}',
        f'{{"a:":{ENTRY},"a\\u003a":{ENTRY}}}',
        f'{{"a":{{"dtype":"I8",{ENTRY[1:]}}}',
        f'{{"__metadata__":{{"k":"1","k":"\\u003A"}},"a":{ENTRY}}}',
        f'{{"__metadata__":{{}},"__metadata__":{{"k":"v"}},"a":{ENTRY}}}',
    ],
)
def test_no_repeated_key_hides_in_a_safetensors_header(tmp_path, header):
    (tmp_path / "m.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header.encode() + b"x"
    )
    with pytest.raises(fsio.DataLossError, match="duplicate"):
        checkpoint.load(tmp_path / "m.safetensors")


def test_white_space_may_come_before_a_safetensors_header(tmp_path):
    header = f' \n{{"a:b":{ENTRY}}}'.encode()
    (tmp_path / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"x")
    assert checkpoint.load(tmp_path / "m.safetensors")["a:b"].tolist() == [ord("x")]


def outcome(path, header):
    path.write_bytes(len(header).to_bytes(8, "little") + header + b"xyz")
    try:
        with checkpoint.open(path) as reader:
            return reader.metadata, [(n, reader.read(n).tolist()) for n in reader.tensors]
    except fsio.Error:
        return None


def test_a_compact_safetensors_header_means_what_it_does_with_a_space(tmp_path):
    """The space sends it to the JSON parser."""
    entries = {
        "__metadata__": {"note": ENTRY},
        "a\\": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]},
        "é": {"dtype": "I8", "shape": [1, 2], "data_offsets": [1, 3]},
    }
    header = json.dumps(entries, separators=(",", ":")).encode()
    path, chance = tmp_path / "m.safetensors", random.Random(0)
    assert outcome(path, header) == ({"note": ENTRY}, [("a\\", 120), ("é", [[121, 122]])])
    for _ in range(600):
        changed, at = bytearray(header), chance.randrange(2, len(header))
        changed[at : at + chance.randrange(2)] = chance.sample(
            b'"\\,:{}[]01 \n', chance.randrange(2)
        )
        assert outcome(path, changed) == outcome(path, b"{ " + changed[1:]), changed
