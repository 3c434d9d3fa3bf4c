import json
import shutil

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fsio
from fsio import checkpoint

_TYPES = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", ml_dtypes.bfloat16, ml_dtypes.int4]
_ARRAYS = st.builds(
    lambda shape, dtype: np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype),
    arrays.array_shapes(min_dims=0, max_side=9),
    st.sampled_from(_TYPES),
)
_LEAVES = _ARRAYS | st.none() | st.booleans() | st.integers(-9, 9) | st.floats() | st.text()
_KEYS = st.text("abé", min_size=1, max_size=3)
_TREES = st.recursive(_LEAVES, lambda t: st.lists(t) | st.dictionaries(_KEYS, t), max_leaves=6)
W = np.random.default_rng(0).random((96, 50), "f4")
W[:40] = 0  # These chunks are small enough to go inside the index.


def described(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(repr(leaf), np.asarray(leaf).tobytes()) for leaf in leaves]


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.dictionaries(_KEYS, _TREES, max_size=4), st.booleans(), st.booleans())
def test_a_tree_loads_as_orbax_restores_it(tmp_path_factory, tree, ocdbt, zarr3):
    folder, tree = tmp_path_factory.mktemp("orbax") / "c", tree | {"w": W}
    saver = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3))
    options = jax.tree.map(lambda _: ocp.SaveArgs(), tree) | {
        "w": ocp.SaveArgs(chunk_byte_size=4000)
    }
    saver.save(folder, args=ocp.args.PyTreeSave(tree, save_args=options))
    assert described(checkpoint.load(folder)) == described(saver.restore(folder))
    with checkpoint.open(folder) as reader:
        np.testing.assert_array_equal(reader.read("w", np.s_[30:70:3, 7:]), W[30:70:3, 7:])


def test_a_step_loads_as_its_items_and_a_run_is_no_step(tmp_path):
    with ocp.CheckpointManager(tmp_path / "one") as manager:
        manager.save(1, args=ocp.args.StandardSave({"w": W}))
    items = {"state": ocp.args.StandardSave({"n": 1}), "config": ocp.args.JsonSave({"a": [2]})}
    with ocp.CheckpointManager(tmp_path / "two") as manager:
        manager.save(1, args=ocp.args.Composite(**items), custom_metadata={"by": "me"})
    assert described(checkpoint.load(tmp_path / "one/1")) == described({"w": W})
    assert checkpoint.load(tmp_path / "two/1") == {"state": {"n": 1}, "config": {"a": [2]}}
    assert checkpoint.load(tmp_path / "two/1/state") == {"n": 1}
    with checkpoint.open(tmp_path / "two/1") as reader:
        assert reader.metadata == {"by": "me"}
    with pytest.raises(fsio.FailedPreconditionError):
        checkpoint.Manager(tmp_path / "one").restore()
    shutil.rmtree(tmp_path / "two/1/state")
    with pytest.raises(fsio.DataLossError, match="state"):
        checkpoint.load(tmp_path / "two/1")
    checkpoint.remove(tmp_path / "one/1")
    assert not (tmp_path / "one/1").exists()


@pytest.mark.parametrize("zarr3", [False, True])
@pytest.mark.parametrize("period", [1, 2**23])
def test_a_huge_chunk_is_streamed(tmp_path, zarr3, period):
    array = np.arange(5 << 20, dtype="i4") % period
    saver = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_zarr3=zarr3))
    saver.save(tmp_path / "c", {"w": array})
    checkpoint.convert(tmp_path / "c", tmp_path / "m.safetensors")
    for name in ("c", "m.safetensors"):
        assert np.array_equal(checkpoint.load(tmp_path / name)["w"], array)
    with checkpoint.open(tmp_path / "c") as reader:
        assert np.array_equal(reader.read("w", np.s_[-5:]), array[-5:])


@pytest.mark.parametrize("compressions", [[], [{"name": "gzip"}], [{"name": "zstd"}]])
def test_shards_of_many_chunks_in_a_tall_index(tmp_path, compressions):
    inner = {"chunk_shape": [8, 10], "codecs": [{"name": "bytes"}, *compressions]}
    metadata = {
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [16, 20]}},
        "codecs": [{"name": "sharding_indexed", "configuration": inner}],
    }
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 800}
    base = {"driver": "ocdbt", "base": f"file://{tmp_path}/", "path": "w/", "config": config}
    spec = {"driver": "zarr3", "kvstore": base, "metadata": metadata}
    tensorstore.open(spec, create=True, dtype=W.dtype, shape=W.shape).result().write(W).result()
    leaf = {
        "key_metadata": [{"key": "w", "key_type": 2}],
        "value_metadata": {"value_type": "jax.Array", "skip_deserialize": False},
    }
    (tmp_path / "_METADATA").write_text(json.dumps({"tree_metadata": {"('w',)": leaf}}))
    np.testing.assert_array_equal(checkpoint.load(tmp_path)["w"], W, strict=True)


def test_nothing_but_zeros_is_a_bomb_until_the_policy_allows_it(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "state", {"m": np.zeros(1 << 25, np.float32)})
    with pytest.raises(fsio.ResourceExhaustedError, match="max_expansion"):
        checkpoint.open(tmp_path / "state")
    lenient = checkpoint.Policy(max_expansion=200_000)
    assert not checkpoint.load(tmp_path / "state", policy=lenient)["m"].any()


def test_a_steps_lone_arrays_and_random_keys_load(tmp_path):
    key, state = jax.random.key(5), np.random.RandomState(1).get_state()
    items = ocp.args.Composite(
        w=ocp.args.ArraySave(W),
        key=ocp.args.JaxRandomKeySave(key),
        state=ocp.args.NumpyRandomKeySave(state),
    )
    ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(tmp_path / "c", args=items)
    expected = {"w": W, "key": np.asarray(jax.random.key_data(key)), "state": list(state)}
    np.testing.assert_equal(checkpoint.load(tmp_path / "c"), expected)
