"""TensorFlow reads our bundles, and we read TensorFlow's."""

import struct
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from fsio import checkpoint
from fsio.checkpoint.schema import dtypes, tf_types
from fsio.checkpoint.transfer.checksums import crc32c, mask
from tests.support import bundles
from tests.support.trees import FIXED_WIDTH, assert_same, random_array

SHAPES = [(), (0, 3), (3, 5), (1_100_001,)]
STRINGS = np.array([[b"", b"a\0"], [b"\xff" * 200, b"x" * 70_000]], object)


def restore(prefix, name, code, spec=""):
    (tensor,) = tf.raw_ops.RestoreV2(
        prefix=str(prefix), tensor_names=[name], shape_and_slices=[spec], dtypes=[tf.as_dtype(code)]
    )
    return tensor


def tf_save(prefix, tensors, specs=None):
    names, values = zip(*tensors, strict=True)
    specs = specs or [""] * len(names)
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=specs, tensors=values
    )


def in_tensorflows_dtype(dtype, array):
    return array.view(tf.as_dtype(tf_types.CODES[dtype]).as_numpy_dtype) if dtype.held_as else array


@pytest.mark.parametrize("dtype", FIXED_WIDTH, ids=repr)
def test_every_dtype_goes_both_ways_bit_for_bit(tmp_path, dtype):
    for turn in range(2):
        tree = {f"t{i}": random_array(dtype, shape, turn) for i, shape in enumerate(SHAPES)}
        typed = {name: in_tensorflows_dtype(dtype, array) for name, array in tree.items()}
        checkpoint.save(tmp_path / "ours", typed, overwrite=True)
        restored = {name: restore(tmp_path / "ours", name, tf_types.CODES[dtype]) for name in tree}
        for name, tensor in restored.items():
            assert tensor.shape == tree[name].shape
            assert np.asarray(tensor.numpy()).tobytes() == tree[name].tobytes()
    tf_save(tmp_path / "theirs", [("unaligning", tf.constant(1, tf.int8)), *restored.items()])
    for mmap in (False, True):
        assert_same(checkpoint.load(tmp_path / "theirs", select="t*", mmap=mmap), tree)


def test_tensorflow_reads_a_bundle_that_was_committed_under_a_claim(tmp_path):
    checkpoint.save(f"local://{tmp_path}/model", {"w": np.arange(5.0)}, format="tf-object")
    assert len(next(tmp_path.glob("model.data-*")).name.partition("-of-")[2]) == 10
    restored = tf.train.Checkpoint(w=tf.Variable(np.zeros(5)))
    restored.restore(str(tmp_path / "model")).assert_existing_objects_matched()
    assert restored.w.numpy().tolist() == [0, 1, 2, 3, 4]


def test_load_checkpoint_reads_a_tree_with_strings_ties_and_many_blocks(tmp_path):
    table = np.arange(5.0)
    many = {f"{i:0100d}": np.float32(i) for i in range(5000)}
    tree = {"é": STRINGS, "in": table, "out": table, "none": STRINGS[:0], "s": [7, "x"], **many}
    for _ in range(3):
        checkpoint.save(tmp_path / "model", tree, overwrite=True, metadata={"k": "v" * 100_000})
    reader = tf.train.load_checkpoint(str(tmp_path / "model"))
    assert set(reader.get_variable_to_shape_map()) == {
        "é",
        "in",
        "out",
        "none",
        "s/0",
        "s/1",
        *many,
    }
    assert (reader.get_tensor("s/0"), reader.get_tensor("s/1")) == (7, b"x")
    for name in tree.keys() - {"s"}:
        np.testing.assert_array_equal(reader.get_tensor(name), tree[name])


def test_tensorflows_strings_and_variants(tmp_path):
    variant = tf.raw_ops.TensorListFromTensor(
        tensor=[1.0, 2.0], element_shape=tf.constant([], "int32")
    )
    tf_save(
        tmp_path / "model",
        [("words", STRINGS), ("none", tf.constant([], "string")), ("list", variant)],
    )
    loaded = checkpoint.load(tmp_path / "model")
    assert_same(loaded["words"], STRINGS)
    assert loaded["none"].shape == (0,)
    assert b"tensorflow::TensorList" in loaded["list"][()]
    with checkpoint.open(tmp_path / "model") as reader:
        assert reader.tensors["list"].type.name == "variant"
    checkpoint.convert(tmp_path / "model", tmp_path / "copy")
    copied = restore(tmp_path / "copy", "list", tf_types.CODES[dtypes.VARIANT])
    stacked = tf.raw_ops.TensorListStack(
        input_handle=copied, element_shape=tf.constant([], "int32"), element_dtype=tf.float32
    )
    assert stacked.numpy().tolist() == [1.0, 2.0]


@pytest.mark.parametrize(
    "array",
    [np.arange(2_000_000, dtype=np.float32).reshape(2000, 1000), np.tile(STRINGS[:1], (200, 50))],
    ids=["numbers", "strings"],
)
def test_slices_merged_from_more_shards_than_stay_open(tmp_path, array):
    rows, columns = array.shape
    cuts = [(0, rows // 2, 0, 70), (0, rows // 2, 70, columns - 70)]
    cuts += [(row, rows // 100, 0, columns) for row in range(rows // 2, rows, rows // 100)]
    for i, (top, height, left, width) in enumerate(cuts):
        across = "-" if width == columns else f"{left},{width}"
        piece = array[top : top + height, left : left + width]
        tf_save(
            tmp_path / f"part{i}", [("w", piece)], [f"{rows} {columns} {top},{height}:{across}"]
        )
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[str(tmp_path / f"part{i}") for i in range(len(cuts))],
        destination_prefix=str(tmp_path / "model"),
        delete_old_dirs=False,
    )
    assert_same(checkpoint.load(tmp_path / "model"), {"w": array})
    with checkpoint.open(tmp_path / "model") as reader:
        assert len(reader.files) == len(cuts) + 1
        assert_same(reader.read("w", np.s_[5::7, 90:3:-3]), array[5::7, 90:3:-3])
    checkpoint.convert(tmp_path / "model", tmp_path / "joined")
    assert_same(checkpoint.load(tmp_path / "joined"), {"w": array})


def test_a_big_endian_bundle_reads_as_tensorflow_reads_it(tmp_path):
    tree = {"c": np.arange(3) * (1 + 2j), "f": np.arange(400_000, dtype=np.float32)}
    lengths = struct.pack(">2I", 2, 1)
    after_lengths = struct.pack(">I", mask(crc32c(lengths, 0))) + b"abc"
    stored = {name.encode(): (a.byteswap().tobytes(),) * 2 for name, a in tree.items()}
    stored[b"s"] = (b"\x02\x01" + after_lengths, lengths + after_lengths)
    tree["s"] = np.array([b"ab", b"c"], object)
    tf_save(tmp_path / "model", tree.items())

    def swap(header, entries):
        header.endianness = 1
        for key, (_, summed) in stored.items():
            entries[key].crc32c = mask(crc32c(summed, 0))

    bundles.edit_index(tmp_path / "model", swap)
    Path(bundles.data_file(tmp_path / "model")).write_bytes(b"".join(d for d, _ in stored.values()))
    reader = tf.train.load_checkpoint(str(tmp_path / "model"))
    assert_same({name: reader.get_tensor(name) for name in tree}, tree)
    assert_same(checkpoint.load(tmp_path / "model"), tree)
    assert_same(checkpoint.load(tmp_path / "model", mmap=True), tree)
