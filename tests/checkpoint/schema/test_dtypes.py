"""The narrow floats, of which TensorFlow lacks some, and torch packs one."""

import weakref

import ml_dtypes
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.schema import dtypes, tf_types
from fsio.checkpoint.schema.protos.tensor_pb2 import DataType

NARROW = ["float8_e8m0fnu", "float8_e3m4", "float8_e4m3", "float6_e2m3fn", "float6_e3m2fn"]
SUFFIXES = [".safetensors", ".h5", ".npz"]


def every_value(name):
    kind = getattr(ml_dtypes, name)
    return np.arange(1 << ml_dtypes.finfo(kind).bits, dtype=np.uint8).view(kind).reshape(2, -1)


def test_each_type_is_as_wide_as_its_arrays():
    for dtype in dtypes.ALL:
        assert dtype.itemsize == (0 if dtype.numpy.hasobject else dtype.numpy.itemsize)
        assert dtype.held_as or dtypes.for_reading(dtype.numpy) is dtype
    assert dtypes.for_reading(np.dtype("V2")).family == "opaque"


def test_the_codes_are_those_of_the_protocol():
    renamed = {"float32": "float", "float64": "double", "float16": "half"}
    for dtype, code in tf_types.CODES.items():
        assert DataType.Name(code) == "DT_" + renamed.get(dtype.name, dtype.name).upper()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", [*NARROW, "float4_e2m1fn"])
def test_a_narrow_float_is_saved_converted_and_compared(tmp_path, name, suffix):
    values, path = every_value(name), tmp_path / f"model{suffix}"
    checkpoint.save(path, {"w": values, "tied": values})
    checkpoint.convert(path, tmp_path / "copy.safetensors")
    checkpoint.convert(path, tmp_path / "wide", cast="float32")
    loaded = checkpoint.load(tmp_path / "copy.safetensors")["tied"]
    assert (loaded.dtype, loaded.tobytes()) == (values.dtype, values.tobytes())
    np.testing.assert_array_equal(checkpoint.load(tmp_path / "wide")["w"], values.astype("f4"))
    assert checkpoint.verify(path, finite=False)
    assert checkpoint.diff(path, tmp_path / "wide", atol=1e-30).equal


@pytest.mark.parametrize("format", ["tf-bundle", "tf-object"])
def test_a_format_refuses_a_type_by_name_before_writing(tmp_path, format):
    with pytest.raises(fsio.InvalidArgumentError, match=r"'scales'.*e8m0fnu.*safetensors"):
        checkpoint.save(tmp_path / "m", {"scales": every_value("float8_e8m0fnu")}, format=format)
    assert not list(tmp_path.iterdir())


def test_a_manager_refuses_such_a_type_too(tmp_path):
    with (
        pytest.raises(fsio.InvalidArgumentError, match=r"'scales'.*e8m0fnu"),
        checkpoint.Manager(tmp_path) as manager,
    ):
        manager.save(1, {"scales": every_value("float8_e8m0fnu")})


@pytest.mark.parametrize(
    ("name", "fits", "lost"),
    [
        ("float6_e2m3fn", -7.7, 7.75),
        ("float6_e3m2fn", 29.9, -30),
        ("float6_e3m2fn", 1, np.nan),
        ("float8_e8m0fnu", 5.5, -1),
        ("float8_e8m0fnu", 2.0**100, 0),
        ("float8_e3m4", 15, 16),
    ],
)
def test_a_cast_rounds_but_never_overflows(tmp_path, name, fits, lost):
    checkpoint.save(tmp_path / "m", {"fits": np.float32([fits]), "lost": np.float32([lost])})
    checkpoint.convert(tmp_path / "m", tmp_path / "a.npz", cast={"fits": name})
    assert checkpoint.load(tmp_path / "a.npz")["fits"] == np.float32(fits).astype(name)
    with pytest.raises(fsio.InvalidArgumentError, match="'lost' holds"):
        checkpoint.convert(tmp_path / "m", tmp_path / "b.npz", cast=name)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (0, 2), (2, 128)], ids=str)
def test_float4_of_any_shape_and_any_spare_bits_keeps_its_values(tmp_path, shape):
    values = np.resize(np.arange(256, dtype=np.uint8), shape).view(ml_dtypes.float4_e2m1fn)
    checkpoint.save(tmp_path / "m.safetensors", {"w": values})
    loaded = checkpoint.load(tmp_path / "m.safetensors")["w"]
    assert (loaded.shape, loaded.astype("f4").tobytes()) == (shape, values.astype("f4").tobytes())


def test_torch_and_safetensors_agree_on_microscaling_types(tmp_path):
    torch = pytest.importorskip("torch")
    library = pytest.importorskip("safetensors.torch")
    codes = torch.arange(240, dtype=torch.uint8).reshape(12, 20)
    tree = {"w": codes.view(torch.float4_e2m1fn_x2), "s": codes.clone().view(torch.float8_e8m0fnu)}
    ours, theirs = tmp_path / "ours.safetensors", tmp_path / "theirs.safetensors"
    checkpoint.save(ours, tree)
    library.save_file(tree, theirs)
    assert checkpoint.diff(ours, theirs).identical == ["w", "s"]
    assert checkpoint.load(ours)["w"][0, :6].tolist() == [0, 0, 0.5, 0, 1, 0]
    blank = {name: torch.zeros_like(codes).view(t.dtype) for name, t in tree.items()}
    checkpoint.load(theirs, into=blank)
    for found in (library.load_file(ours), checkpoint.load(theirs, like=tree), blank):
        for name, tensor in tree.items():
            assert found[name].dtype == tensor.dtype
            assert torch.equal(found[name].view(torch.uint8), codes)


def test_a_records_type_is_kept_only_while_it_is_used():
    used = dtypes.for_reading(np.dtype([("used", "<f4")]))
    dropped = weakref.ref(dtypes.for_reading(np.dtype([("dropped", "<f4")])))
    for number in range(1000):
        dtypes.for_reading(np.dtype([(f"f{number}", "<f4")]))
    assert dropped() is None
    assert dtypes.for_reading(np.dtype([("used", ">f4")])) is used
