"""`framework=` gives torch's or JAX's tensors, from every format."""

import sys

import ml_dtypes
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint.transfer import memory
from tests.support.formats import WRITTEN
from tests.support.trees import FIXED_WIDTH, assert_same, random_array

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")

WAYS = WRITTEN | {"tf-bundle": ("model", {})}
KINDS = {"torch": torch.Tensor, "jax": jax.Array}
every_framework = pytest.mark.parametrize("framework", KINDS)


def contents(tensor):
    """The name of its dtype, its shape and its bytes."""
    name = str(tensor.dtype).removeprefix("torch.")
    if isinstance(tensor, torch.Tensor):
        return name, tuple(tensor.shape), bytes(tensor.clone().untyped_storage())
    return name, tensor.shape, np.asarray(tensor).tobytes()


@every_framework
@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(("name", "options"), WAYS.values(), ids=WAYS)
def test_arrays_become_tensors_and_the_rest_stays(tmp_path, name, options, mmap, framework):
    types = ["float32", "int8", "uint16", "bool", "complex64"]
    types += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    arrays = [np.full(shape, 1.5).astype(t) for t in types for shape in [(), (0, 2), (2, 3)]]
    rest = [7, "text", None, np.float32(2), np.array(["a"]), np.array([3], "M8[s]")]
    tree = {"arrays": arrays, "rest": rest, "swapped": np.arange(3, dtype=">i4")}
    checkpoint.save(tmp_path / name, tree, **options)
    loaded = checkpoint.load(tmp_path / name, mmap=mmap, framework=framework)
    assert all(
        isinstance(leaf, KINDS[framework]) for leaf in [*loaded["arrays"], loaded["swapped"]]
    )
    assert list(map(contents, loaded["arrays"])) == list(map(contents, arrays))
    assert loaded["swapped"].tolist() == [0, 1, 2]
    assert_same(loaded["rest"], rest)


@every_framework
def test_no_type_is_cast(tmp_path, framework):
    tree = {dtype.name: random_array(dtype, (2, 3)) for dtype in FIXED_WIDTH}
    tree["float6"] = np.ones(3, ml_dtypes.float6_e2m3fn)
    checkpoint.save(tmp_path / "m.npz", tree)
    loaded = checkpoint.load(tmp_path / "m.npz", framework=framework)
    assert {n: contents(t)[:2] for n, t in loaded.items()} == {
        n: contents(a)[:2] for n, a in tree.items()
    }
    assert isinstance(loaded["float64"], torch.Tensor if framework == "torch" else np.ndarray)


def test_jax_takes_64_bits_where_they_are_enabled(tmp_path):
    checkpoint.save(tmp_path / "m", np.array([2**40]))
    with jax.enable_x64(True):
        loaded = checkpoint.load(tmp_path / "m", framework="jax")
        assert isinstance(loaded, jax.Array)
        assert loaded.tolist() == [2**40]


def test_torch_gets_its_float4_pairs_back(tmp_path):
    pairs = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    checkpoint.save(tmp_path / "m", pairs)
    assert contents(checkpoint.load(tmp_path / "m", framework="torch")) == contents(pairs)


@every_framework
@pytest.mark.parametrize(("name", "options"), WAYS.values(), ids=WAYS)
def test_a_tensor_is_the_memory_that_was_read(tmp_path, monkeypatch, name, options, framework):
    weights = np.arange(3_000_000).astype(ml_dtypes.bfloat16)
    checkpoint.save(tmp_path / name, {"odd": np.ones(3, np.float32), "w": weights}, **options)
    blocks, allocate = [], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda *a: blocks.append(b := allocate(*a)) or b)
    tensor = checkpoint.load(tmp_path / name, framework=framework)["w"]
    address = tensor.data_ptr() if framework == "torch" else tensor.unsafe_buffer_pointer()
    assert address in [block.ctypes.data for block in blocks]


@every_framework
@pytest.mark.parametrize("size", [3, 300_000])
def test_ties_and_selections_are_kept(tmp_path, framework, size):
    tied = np.ones(size, np.float32)
    checkpoint.save(tmp_path / "m", {"a": tied, "b": [tied, tied + 1], "step": 1})
    loaded = checkpoint.load(tmp_path / "m", select=["a", "b"], framework=framework)
    assert list(loaded) == ["a", "b"]
    assert loaded["a"] is loaded["b"][0]
    assert loaded["b"][1][0] == 2


@every_framework
@pytest.mark.parametrize("is_zip", [True, False])
def test_the_views_and_values_of_a_file_that_torch_saved(tmp_path, framework, is_zip):
    weights = torch.arange(12.0).reshape(3, 4).bfloat16()
    views = [weights, weights.detach(), weights.T, weights[1].expand(2, 4)]
    torch.save([views, 3, {"a"}], tmp_path / "m.pt", _use_new_zipfile_serialization=is_zip)
    loaded, *rest = checkpoint.load(tmp_path / "m.pt", framework=framework)
    assert all(isinstance(leaf, KINDS[framework]) for leaf in loaded)
    assert [leaf.tolist() for leaf in loaded] == [view.tolist() for view in views]
    assert loaded[0] is loaded[1]
    assert rest == [3, {"a"}]


def test_a_run_resumes_a_model_with_no_template(tmp_path):
    saved, fresh = (torch.nn.BatchNorm1d(3).bfloat16() for _ in range(2))
    saved(torch.rand(4, 3).bfloat16())
    with checkpoint.Manager(tmp_path) as manager:
        manager.save(1, saved)
        fresh.load_state_dict(manager.restore(framework="torch")[1])
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_wrong_request_is_refused_before_anything_is_read(monkeypatch):
    with pytest.raises(fsio.InvalidArgumentError, match="torch, jax"):
        checkpoint.load("memory:///absent", framework="pt")
    with pytest.raises(fsio.InvalidArgumentError, match="like="):
        checkpoint.load("memory:///absent", like={}, framework="torch")
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(fsio.FailedPreconditionError, match="needs jax"):
        checkpoint.load("memory:///absent", framework="jax")
