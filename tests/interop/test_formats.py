"""TensorFlow, Keras, PyTorch and the model hub, against the formats beyond the plain bundle."""

import collections
import itertools

import keras
import ml_dtypes
import numpy as np
import pytest
import safetensors
import tensorflow as tf

import fsio
from fsio import checkpoint
from fsio.checkpoint import read_graph
from fsio.checkpoint.schema import dtypes
from tests.support.formats import WRITTEN, read_with_own_library, small_tree
from tests.support.trees import assert_same, random_array

V1_TYPES = ["float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8", "uint16"]
V1_TYPES += ["bool", "complex64", "complex128"]
VARIABLE = "/.ATTRIBUTES/VARIABLE_VALUE"


def save_v1(path, tensors, specs=None):
    names, values = zip(*tensors, strict=True)
    specs = specs or [""] * len(names)
    tf.raw_ops.SaveSlices(
        filename=str(path), tensor_names=names, shapes_and_slices=specs, data=values
    )


def test_v1_of_every_type(tmp_path):
    tensors = {
        f"{name}/{shape}": random_array(dtypes.BY_NAME[name], shape)
        for name in V1_TYPES
        for shape in [(), (3, 5)]
    }
    tensors["large"] = np.arange(1_000_000, dtype=np.float32)
    tensors["text"] = np.array([b"", b"a\0\xff"], object)
    save_v1(tmp_path / "m", tensors.items())
    assert_same(checkpoint.load(tmp_path / "m"), dict(sorted(tensors.items())))


def test_v1_sliced_across_shards(tmp_path):
    whole = np.arange(200 * 6, dtype=np.int64).reshape(200, 6)
    first = [("w", whole[:70, :2]), ("w", whole[:70, 2:])]
    save_v1(tmp_path / "m-00000-of-00002", first, ["200 6 0,70:0,2", "200 6 0,70:2,4"])
    save_v1(tmp_path / "m-00001-of-00002", [("w", whole[70:])], ["200 6 70,130:-"])
    assert_same(checkpoint.load(tmp_path / "m"), {"w": whole})
    with checkpoint.open(tmp_path) as reader:
        assert_same(reader.read("w", np.s_[60:80, 1::2]), whole[60:80, 1::2])


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize("how", ["restore", "read"])
def test_tensorflow_restores_our_objects(tmp_path, how):
    half = np.array([1.5], ml_dtypes.bfloat16)
    tree = {
        "model": {"layers": [{"kernel": np.eye(2)}, {"a.b": half, "c/d": np.ones(1)}]},
        "pair": Pair(np.int32(1), (half,)),
        "step": 7,
        "name": "é",
    }
    checkpoint.save(tmp_path / "m", tree, format="tf-object")

    def blank(leaf):
        return tf.Variable("" if isinstance(leaf, str) else np.zeros_like(leaf))

    variables = tf.nest.map_structure(blank, tree)
    model = tf.Module()
    model.layers = variables["model"]["layers"]
    root = tf.train.Checkpoint(**variables | {"model": model})
    getattr(root, how)(str(tmp_path / "m")).assert_consumed()
    for variable, leaf in zip(tf.nest.flatten(variables), tf.nest.flatten(tree), strict=True):
        assert np.array_equal(variable.numpy(), leaf.encode() if isinstance(leaf, str) else leaf)
    assert_same(checkpoint.load(tmp_path / "m", like=tree), tree)


def small_model():
    layers = [keras.Input((4,)), keras.layers.Dense(3), keras.layers.ReLU(), keras.layers.Dense(2)]
    return keras.Sequential(layers)


def test_the_object_view_follows_edges_and_slots(tmp_path):
    net = tf.Module()
    net.w, net.owner = tf.Variable([1.0, 2.0]), net
    net.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    optimizer = tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)
    optimizer.apply_gradients([(tf.ones(2), net.w)])
    tf.train.Checkpoint(net=net, optimizer=optimizer, variables=[net.w]).write(str(tmp_path / "m"))
    with checkpoint.open(tmp_path / "m") as reader:
        graph = read_graph(reader)
        assert reader.format == "tf-object"
        assert set(graph.names) == set(reader.tensors) - {"_CHECKPOINTABLE_OBJECT_GRAPH"}
        assert reader.read(graph.find("net/w/momentum")).tolist() == [1, 1]
    assert (
        graph.find("variables/0") == graph.find("net/owner/w") == graph.tree()["net"]["w"]["value"]
    )
    assert sorted(graph.names.values())[-2:] == ["net/w", "net/w/momentum"]
    with pytest.raises(fsio.NotFoundError, match="did you mean 'net/w'"):
        graph.find("net/v")


def test_keras_weights_are_named_by_their_layers_not_their_optimizer(tmp_path):
    model, optimizer = small_model(), keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    tf.train.Checkpoint(model=model, opt=optimizer).write(str(tmp_path / "m"))
    with checkpoint.open(tmp_path / "m") as reader:
        names = read_graph(reader).names
        stored = f"opt/_trainable_variables/0{VARIABLE}"
        assert names[stored].startswith("model/") and names[stored].endswith("kernel")
        assert_same(reader.read(stored), model.get_weights()[0])


def test_an_object_checkpoint_survives_a_trip_through_another_format(tmp_path):
    tf.train.Checkpoint(v=[tf.Variable(3.0)]).save(str(tmp_path / "m"))
    checkpoint.convert(tmp_path / "m-1", tmp_path / "via.h5")
    checkpoint.convert(tmp_path / "via.h5", tmp_path / "back", format="tf-object")
    variable = tf.Variable(0.0)
    tf.train.Checkpoint(v=[variable]).restore(str(tmp_path / "back")).assert_consumed()
    assert variable.numpy() == 3


@pytest.mark.parametrize("name", ["m.weights.h5", "m.h5", "m.keras"])
def test_keras_loads_a_file_converted_with_new_values(tmp_path, name):
    model = small_model()
    (model.save_weights if "weights" in name else model.save)(tmp_path / name)
    target = tmp_path / name.replace(".keras", ".weights.h5")
    checkpoint.convert(tmp_path / name, target, cast="float16", overwrite=True)
    if name == "m.h5":
        other = keras.models.load_model(target)
    else:
        (other := small_model()).load_weights(target)
    assert_same(other.get_weights(), [w.astype("f2").astype("f4") for w in model.get_weights()])


def test_bfloat16_goes_both_ways_with_keras(tmp_path):
    def build():
        return keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, dtype="bfloat16")])

    (model := build()).save_weights(tmp_path / "m.weights.h5")
    assert_same(list(checkpoint.load(tmp_path / "m.weights.h5").values()), model.get_weights())
    checkpoint.convert(tmp_path / "m.weights.h5", tmp_path / "n.weights.h5")
    (other := build()).load_weights(tmp_path / "n.weights.h5")
    assert_same(other.get_weights(), model.get_weights())


def test_pytorch_reads_our_safetensors(tmp_path):
    import safetensors.torch

    names = [
        "uint8",
        "float8_e4m3fn",
        "float8_e5m2fnuz",
        "bfloat16",
        "complex64",
        "float64",
        "bool",
    ]
    arrays = {name: random_array(dtypes.BY_NAME[name], (3,)) for name in names}
    checkpoint.save(tmp_path / "ours.safetensors", arrays)
    tensors = safetensors.torch.load_file(tmp_path / "ours.safetensors")
    assert {name: str(t.dtype) for name, t in tensors.items()} == {n: f"torch.{n}" for n in names}
    safetensors.torch.save_file(tensors, tmp_path / "theirs.safetensors")
    loaded = checkpoint.load(tmp_path / "theirs.safetensors")
    assert_same({name: loaded[name] for name in names}, arrays)


WAYS = WRITTEN | {"tf-bundle": ("model", {})}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(WAYS, repeat=2)))
def test_every_pair_of_formats_converts_without_loss(tmp_path, first, second):
    numbers = {f"n/{name}": random_array(dtypes.BY_NAME[name], (2, 3)) for name in V1_TYPES[:-1]}
    numbers |= {"scalar": np.array(1.5), "large": np.arange(1_100_001, dtype=np.float32)}
    (source, saving), (target, converting) = WAYS[first], WAYS[second]
    for number, tree in enumerate([small_tree(), numbers]):
        src, dst = tmp_path / f"{number}/a" / source, tmp_path / f"{number}/b" / target
        checkpoint.save(src, tree, metadata={"k": [1]}, **saving)
        checkpoint.convert(src, dst, **converting)
        assert_same(checkpoint.load(dst), tree)
        with checkpoint.open(dst) as reader:
            assert reader.metadata == {"k": [1]}
    if second.startswith("tf-"):
        reader, end = tf.train.load_checkpoint(str(dst)), VARIABLE * (second == "tf-object")
        theirs = {name: np.asarray(reader.get_tensor(name + end)) for name in numbers}
    else:
        theirs = read_with_own_library(dst)
    assert_same({name: theirs[name] for name in numbers}, numbers)


@pytest.mark.parametrize(
    "model", ["sentence-transformers/all-MiniLM-L6-v2", "openai-community/gpt2"]
)
def test_a_model_in_the_hub_cache(model):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(model, allow_patterns=["model.safetensors", "config.json"])
    loaded = checkpoint.load(folder)
    with safetensors.safe_open(f"{folder}/model.safetensors", "numpy") as theirs:
        assert sorted(loaded) == sorted(theirs.keys())
        for name, array in loaded.items():
            assert_same(array, theirs.get_tensor(name))
