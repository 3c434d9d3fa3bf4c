import re
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio import checkpoint
from tests.support.tampering import flip_tensor

WEIGHTS = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
TREE = {
    "model": OrderedDict(layers=[{"w": WEIGHTS}, {"w": -WEIGHTS}], head=WEIGHTS[0]),
    "moments": {0: (np.float32(0.1), None), 1: ()},
    "step": np.array(7),
    "rate": 0.1,
    "note": "text",
}
NAMES = ["model", "model.safetensors", "model.h5", "model.npz"]


@pytest.fixture
def convert(memory_uri):
    """Saves a tree, converts it, and loads the result."""

    def run(tree, **options):
        checkpoint.save(f"{memory_uri}/old", tree, overwrite=True)
        checkpoint.convert(f"{memory_uri}/old", f"{memory_uri}/new", overwrite=True, **options)
        return checkpoint.load(f"{memory_uri}/new")

    return run


@pytest.mark.parametrize("name", NAMES)
def test_the_tree_and_metadata_survive_between_schemes(tmp_path, s3_uri, name):
    checkpoint.save(tmp_path / "old", TREE, metadata={"run": [1, "a"]})
    checkpoint.convert(tmp_path / "old", f"{s3_uri}/{name}")
    checkpoint.convert(f"{s3_uri}/{name}", tmp_path / "back")
    assert repr(checkpoint.load(tmp_path / "back")) == repr(TREE)
    with checkpoint.open(tmp_path / "back") as reader:
        assert reader.metadata == {"run": [1, "a"]}


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_with_large_tied_tensors_converts_onto_itself(tmp_path, name):
    large = np.arange(5_000_000, dtype=np.float64)
    checkpoint.save(tmp_path / "tied", {"a": large, "b": large, "c": large})
    checkpoint.convert(tmp_path / "tied", tmp_path / name, cast={"c": "int64"})
    with pytest.raises(fsio.AlreadyExistsError):
        checkpoint.convert(tmp_path / name, tmp_path / name)
    checkpoint.convert(tmp_path / name, tmp_path / name, cast=np.float32, overwrite=True)
    loaded = checkpoint.load(tmp_path / name)
    assert [array.dtype for array in loaded.values()] == ["f4", "f4", "i8"]
    assert all(np.array_equal(array, large) for array in loaded.values())


def test_tied_tensors_stay_tied_through_a_cast(convert):
    loaded = convert({"a": WEIGHTS, "b": WEIGHTS}, cast="float16")
    assert loaded["a"] is loaded["b"]


@given(st.lists(st.sampled_from(["model/layers/1", "*/head", "moments", "rate"]), min_size=1))
@settings(max_examples=20)
def test_select_prunes_as_load_does(convert, memory_uri, select):
    converted = convert(TREE, select=select)
    assert repr(converted) == repr(checkpoint.load(f"{memory_uri}/old", select=select))


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({"^a/": "z/"}, {"z": {"x": 1, 2: [3, None]}, "b": {"y": "s"}}),
        ([("x$", "k"), ("k$", "j")], {"a": {"j": 1, 2: [3, None]}, "b": {"y": "s"}}),
        ({"^a/": ""}, {"x": 1, "2/0": 3, "b/y": "s"}),
        ({"^b/": "a/"}, {"a/x": 1, "a/2/0": 3, "a/y": "s"}),
        ({"/0": "/first"}, {"a/x": 1, "a/2/first": 3, "b/y": "s"}),
        ({r"(\w)/(\w)$": r"\2.\1"}, {"x.a": 1, "a/0.2": 3, "y.b": "s"}),
    ],
)
def test_renaming_keeps_the_nesting_where_it_still_fits(convert, rename, expected):
    assert convert({"a": {"x": 1, 2: [3, None]}, "b": {"y": "s"}}, rename=rename) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {r"\d/w": "w"}}, "would both be named 'model/layers/w'"),
        ({"rename": {"^step$": "rate"}}, "would both be named 'rate'"),
        ({"rename": {"^step$": ""}}, "with no name"),
        ({"rename": {"(": ""}}, "cannot rename"),
        ({"rename": {"step": r"\3"}}, "cannot rename"),
        ({"rename": {"absent": "x"}}, "matches no tensor"),
        ({"cast": "flaot16"}, "did you mean 'float16'"),
        ({"cast": "string"}, "cannot cast"),
        ({"cast": {"note": "float32"}}, "'note' is string"),
        ({"cast": {"model/*": "int8"}}, "no integer array matches"),
        ({"select": "stap"}, "did you mean 'step'"),
    ],
)
def test_a_bad_request_writes_nothing(convert, memory_uri, options, message):
    with pytest.raises(fsio.Error, match=re.escape(message)):
        convert(TREE, **options)
    assert not fsio.glob(f"{memory_uri}/new*")


def test_a_cast_takes_weights_and_leaves_counters_and_python_numbers(convert):
    loaded = convert(TREE, cast="bf16")
    assert loaded["model"]["head"].tobytes() == WEIGHTS[0].astype(ml_dtypes.bfloat16).tobytes()
    assert type(loaded["moments"][0][0]) is ml_dtypes.bfloat16
    assert (loaded["step"].dtype, loaded["rate"]) == (np.int64, 0.1)


def test_an_exact_name_casts_across_families(convert):
    loaded = convert(TREE, cast={"step": "float32", "rate": "float16"})
    assert (loaded["step"].dtype, type(loaded["rate"])) == (np.float32, np.float16)


def test_nan_and_infinity_pass_through_a_cast(convert):
    values = np.array([np.nan, -np.inf, 1.5])
    np.testing.assert_array_equal(convert(values, cast="float16"), values)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (70_000.0, "float16"),
        (1e300, "bfloat16"),
        (500.0, "float8_e4m3fn"),
        (np.inf, "float8_e4m3fn"),
        (100.0, "float4_e2m1fn"),
        (100_000, "float16"),
        (128, "int8"),
        (-1, "uint64"),
        (8, "int4"),
        (2, "bool"),
        (0.5, "int32"),
        (np.nan, "int64"),
    ],
)
def test_a_cast_that_does_more_than_round_is_refused(convert, memory_uri, value, dtype):
    with pytest.raises(fsio.InvalidArgumentError, match=f"'x' holds .* which {dtype} cannot"):
        convert({"x": np.array([1, value])}, cast={"x": dtype})
    assert not fsio.exists(f"{memory_uri}/new.index")


def test_a_dry_run_tells_what_would_happen(tmp_path):
    checkpoint.save(tmp_path / "old", TREE)
    options = {"select": "model/head", "rename": {"model/": ""}, "cast": "f16"}
    planned = checkpoint.convert(tmp_path / "old", tmp_path / "sub/new", dry_run=True, **options)
    assert not (tmp_path / "sub").exists()
    assert planned == checkpoint.convert(tmp_path / "old", tmp_path / "sub/new", **options)
    with checkpoint.open(tmp_path / "sub/new") as reader:
        assert {name: tensor.new for name, tensor in planned.tensors.items()} == reader.tensors
    with pytest.raises(fsio.AlreadyExistsError):
        checkpoint.convert(tmp_path / "old", tmp_path / "sub/new", dry_run=True)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("size", [10, 3_000_000])
def test_damage_is_not_laundered_into_a_new_file(tmp_path, name, size):
    checkpoint.save(tmp_path / "old", {"w": np.ones(size)})
    checkpoint.save(tmp_path / name, {"kept": 1})
    flip_tensor(tmp_path / "old", "w")
    with pytest.raises(fsio.DataLossError, match="'w' is damaged"):
        checkpoint.convert(tmp_path / "old", tmp_path / name, overwrite=True)
    assert checkpoint.load(tmp_path / name) == {"kept": 1}


def test_a_keras_file_keeps_its_attributes(tmp_path):
    import h5py

    with h5py.File(tmp_path / "keras.h5", "w") as file:
        file.attrs["layer_names"] = np.array([b"dense"])
        file["dense/kernel"] = WEIGHTS
    checkpoint.convert(tmp_path / "keras.h5", tmp_path / "keras.h5", cast="f16", overwrite=True)
    with h5py.File(tmp_path / "keras.h5") as file:
        assert file.attrs["layer_names"].tolist() == [b"dense"]
        assert file["dense/kernel"].dtype == np.float16


def test_excluding_a_part_leaves_the_rest_of_the_tree_whole(convert):
    tree = {"w": 1, "args": {"seed": None, "tags": []}, "adam": {"m": 2, "fused": None}}
    assert convert(tree, exclude="adam") == {"w": 1, "args": {"seed": None, "tags": []}}
    assert convert(tree, select=["w", "adam"], exclude="adam/m") == {"w": 1}
    with pytest.raises(fsio.InvalidArgumentError, match="did you mean 'adam/m'"):
        convert(tree, exclude="adom/m")


def test_a_path_follows_dots(convert):
    tree = {name: WEIGHTS + i for i, name in enumerate(["h.1.w", "h.10.w", "h.1x"])}
    assert list(convert(tree, select="h.1")) == list(convert(tree, select="h.1.")) == ["h.1.w"]
    sizes = [w.itemsize for w in convert(tree, cast={"h.1": "float16"}).values()]
    assert sizes == [2, 4, 4]
    policy = checkpoint.Policy(rules=[checkpoint.Rule("h.1", max=1)])
    assert len(convert(tree, policy=policy)) == 3
    with pytest.raises(checkpoint.RuleError, match=r"h\.10\.w"):
        convert(tree, policy=checkpoint.Policy(rules=[checkpoint.Rule("h", max=1)]))


def test_metadata_is_added_to_the_sources(tmp_path):
    checkpoint.save(tmp_path / "a", [1], metadata={"kept": 1, "replaced": 1})
    checkpoint.convert(tmp_path / "a", tmp_path / "b", metadata={"replaced": 2, "new": "x"})
    with checkpoint.open(tmp_path / "b") as reader:
        assert reader.metadata == {"kept": 1, "replaced": 2, "new": "x"}


def test_a_folders_only_file_may_not_be_a_link_out_of_it(tmp_path):
    checkpoint.save(tmp_path / "private.npz", 1)
    (tmp_path / "upload").mkdir()
    (tmp_path / "upload/m.npz").symlink_to(tmp_path / "private.npz")
    with pytest.raises(fsio.PermissionDeniedError, match="outside its folder"):
        checkpoint.convert(tmp_path / "upload", tmp_path / "m.safetensors")
