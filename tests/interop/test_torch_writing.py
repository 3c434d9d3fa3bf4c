"""`torch.load` reads what fsio writes, with `weights_only` and with `mmap`."""

import argparse
import collections
import math
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsio import checkpoint
from fsio.checkpoint.formats.common import zip_writer
from tests.support.trees import assert_same

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = """float64 float32 float16 bfloat16 complex64 complex128 int8 int16 int32 int64 uint8 uint16
uint32 uint64 bool float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
float4_e2m1fn_x2"""


@st.composite
def tensors(draw):
    dtype = getattr(torch, draw(st.sampled_from(NAMES.split())))
    is_paired = dtype is torch.float4_e2m1fn_x2
    shape = draw(st.lists(st.integers(0, 3), min_size=is_paired, max_size=3))
    count = math.prod(shape)
    codes = torch.arange(draw(st.integers(0, 255)), 1024)[: (count + 1) * dtype.itemsize]
    flat = (codes % (2 if dtype is torch.bool else 256)).to(torch.uint8).view(dtype)
    tensor = flat[1:].reshape(shape)
    return tensor.transpose(0, -1) if shape and not is_paired and draw(st.booleans()) else tensor


def plain(node):
    """Something that is equal only where types, order and bits are."""
    if isinstance(node, torch.Tensor):
        as_ints = node.view(torch.uint8) if node.itemsize == 1 else node
        data = as_ints.clone(memory_format=torch.contiguous_format).untyped_storage()
        return node.dtype, node.shape, bytes(data)
    if isinstance(node, dict):
        return type(node), [(repr(key), plain(value)) for key, value in node.items()]
    return (type(node), list(map(plain, node))) if isinstance(node, list | tuple) else repr(node)


_VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.binary(),
)
_KEYS = st.sampled_from(["a", "é.b", "", 0, 300, -(2**70), 1.5, None, True])
_TREES = st.recursive(
    tensors() | _VALUES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.dictionaries(_KEYS, inner, max_size=4),
        st.dictionaries(_KEYS, inner, max_size=4).map(collections.OrderedDict),
    ),
    max_leaves=12,
)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(tree=_TREES)
def test_any_tree_comes_back_through_torch_and_through_fsio(tmp_path_factory, tree):
    path = tmp_path_factory.mktemp("tree") / "model.pt"
    checkpoint.save(path, tree)
    for options in [{"weights_only": True}, {"mmap": True}, {"weights_only": False}]:
        assert plain(torch.load(path, **options)) == plain(tree)
    assert plain(checkpoint.load(path, framework="torch")) == plain(tree)


def test_a_model_with_ties_is_stored_once_and_stays_tied(tmp_path):
    def model():
        built = torch.nn.Sequential(torch.nn.Embedding(3000, 100), torch.nn.Linear(100, 3000))
        built[1].weight = built[0].weight
        return built

    saved, fresh = model(), model()
    checkpoint.save(tmp_path / "m.pth", saved.state_dict())
    assert (tmp_path / "m.pth").stat().st_size < 1_300_000
    state = torch.load(tmp_path / "m.pth", mmap=True, weights_only=True)
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert all(tensor.data_ptr() % 64 == 0 for tensor in state.values())
    fresh.load_state_dict(state)
    assert plain(fresh.state_dict()) == plain(saved.state_dict())


def test_what_torch_lacks_is_carried_as_tensors(tmp_path):
    tree = {
        "scalar": np.float16(1.5),
        "int4": np.array([1, 7], ml_dtypes.int4),
        "dates": np.array([3], "M8[s]"),
        "swapped": np.array([1, 2], ">i2"),
        "text": np.str_("é" * 100),
        "words": np.array(["ab", "c"]),
    }
    checkpoint.save(tmp_path / "m.bin", tree)
    theirs = torch.load(tmp_path / "m.bin", weights_only=True)
    assert bytes(theirs.pop("words").tolist()).endswith(b"abc")
    assert theirs.pop("text") == "é" * 100
    assert [(t.dtype, t.tolist()) for t in theirs.values()] == [
        (torch.float16, 1.5),
        (torch.uint8, [1, 7]),
        (torch.int64, [3]),
        (torch.int16, [1, 2]),
    ]
    assert_same(checkpoint.load(tmp_path / "m.bin"), tree)


def test_a_file_that_torch_saves_again_is_an_ordinary_one(tmp_path):
    checkpoint.save(tmp_path / "m.pt", {"w": np.ones(2), "step": 1}, metadata={"a": 1})
    torch.save(torch.load(tmp_path / "m.pt") | {"step": 2}, tmp_path / "m.pt")
    assert_same(checkpoint.load(tmp_path / "m.pt"), {"w": np.ones(2), "step": 2})


def test_a_file_that_torch_saved_is_converted_for_torch(tmp_path):
    weights = torch.arange(400_000.0).reshape(-1, 100)
    tree = {"views": [weights.T, weights[5:9], weights], "epoch": 3, "lr": (0.1, None, "cosine")}
    torch.save(tree, tmp_path / "theirs.pt")
    checkpoint.convert(tmp_path / "theirs.pt", tmp_path / "ours.pt")
    torch.testing.assert_close(torch.load(tmp_path / "ours.pt")["views"], tree.pop("views"))
    assert tree.items() <= torch.load(tmp_path / "ours.pt").items()


class Options(argparse.Namespace):
    pass


def test_a_conversion_makes_a_foreign_class_harmless(tmp_path):
    torch.save({"args": Options(lr=0.1, mean=torch.ones(2))}, tmp_path / "theirs.pt")
    checkpoint.convert(tmp_path / "theirs.pt", tmp_path / "ours.pt")
    state = plain({"lr": 0.1, "mean": torch.ones(2)})
    assert plain(torch.load(tmp_path / "ours.pt", weights_only=True)["args"]["state"]) == state
    for name in ("theirs.pt", "ours.pt"):
        opaque = checkpoint.load(tmp_path / name, framework="torch")["args"]
        assert (opaque.name, plain(opaque.state)) == (f"{__name__}.Options", state)


def test_a_tensor_of_over_4_gib_and_one_after_it(tmp_path, monkeypatch):
    """The file is sparse: zeros are neither summed nor written, and nothing here reads them."""

    def write_sparsely(uri, layout, *_):
        with open(uri, "wb") as file:
            for offset, source in zip(layout.offsets, layout.sources, strict=True):
                if source.size < 2**32:
                    file.seek(offset)
                    file.write(source.read_all())

    sums = zip_writer.Sums(0, [0] * 5 * 1024)
    monkeypatch.setattr(zip_writer, "_sum", lambda uri, sources: dict.fromkeys(sources, sums))
    monkeypatch.setattr(zip_writer, "write_file", write_sparsely)
    path = tmp_path / "m.pt"
    checkpoint.save(path, {"huge": np.broadcast_to(np.uint8(0), 5 << 30), "after": np.arange(3)})
    theirs = torch.load(path, mmap=True, weights_only=True)
    assert (theirs["huge"].shape, theirs["after"].tolist()) == ((5 << 30,), [0, 1, 2])
    with zipfile.ZipFile(path) as archive, checkpoint.open(path) as ours:
        assert archive.infolist()[-1].header_offset > 5 << 30
        assert ours.read("after").tolist() == [0, 1, 2]
