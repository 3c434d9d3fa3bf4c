"""Files that torch wrote load as torch has them."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsio import checkpoint

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

OLD_TYPES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 complex64 complex128"
NEW_TYPES = "uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu"
SHAPES = st.lists(st.integers(0, 4), max_size=4)


def through_file(folder, value, zipped=True, **options):
    torch.save(value, folder / "m.pt", _use_new_zipfile_serialization=zipped, **options)
    return checkpoint.load(folder / "m.pt")


def assert_same(found, expected):
    if isinstance(expected, torch.Tensor):
        dense = expected.detach().resolve_conj().resolve_neg()
        dense = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).reshape(-1)
        assert (f"torch.{found.dtype}", found.shape) == (str(expected.dtype), expected.shape)
        assert found.tobytes() == (dense.view(torch.uint8).numpy().tobytes() if found.size else b"")
    elif isinstance(expected, np.ndarray):
        assert found.dtype == expected.dtype.newbyteorder("=") and found.flags.writeable
        np.testing.assert_array_equal(found, expected)
    elif isinstance(expected, dict):
        assert list(found) == list(expected) and type(found) is type(expected)
        assert_same(list(found.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert type(found) is type(expected) and found == expected


@st.composite
def views(draw, types):
    """Some tensors of one storage."""
    dtype = getattr(torch, draw(st.sampled_from(types.split())))
    data = np.random.default_rng(draw(st.integers(0, 9))).bytes(128 * dtype.itemsize)
    flat = torch.frombuffer(bytearray(data), dtype=dtype)
    found = [flat.reshape(4, 32)] if draw(st.booleans()) else []
    for shape in draw(st.lists(SHAPES, max_size=3)):
        steps = [draw(st.integers(0, 9)) for _ in shape]
        view = flat.as_strided(shape, steps, draw(st.integers(0, 9)))
        found.append(view.clone() if draw(st.booleans()) else view)
    return found


def trees(types):
    plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)
    keys = st.text("abc.", max_size=3) | st.integers(0, 9)
    return st.recursive(
        views(types) | plain | st.text() | st.binary(),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
        max_leaves=6,
    )


@pytest.mark.parametrize("zipped", [True, False])
@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(data=st.data(), protocol=st.integers(2, 5), padding=st.sampled_from([0, 40]))
def test_any_tree(tmp_path_factory, zipped, data, protocol, padding):
    tree = data.draw(trees(f"{OLD_TYPES} {NEW_TYPES}" if zipped else OLD_TYPES))
    tree = [[torch.ones(i % 3, 2) for i in range(padding)], tree, tree]
    folder = tmp_path_factory.getbasetemp()
    assert_same(through_file(folder, tree, zipped, pickle_protocol=protocol), tree)


@pytest.mark.parametrize("protocol", [2, 5])
def test_numpy_inside(tmp_path, protocol):
    grid = np.arange(24.0).reshape(2, 3, 4)
    tree = [grid, grid.T, grid.transpose(1, 0, 2), grid.astype(">i4"), np.zeros((0, 2))]
    tree += [np.array(["é", "bc"]), np.array(["a"], object), np.array([5], "M8[ms]"), np.array(1)]
    tree += [np.float64(2), np.bool_(True), np.str_("x"), np.ones(2, ml_dtypes.bfloat16)]
    assert_same(through_file(tmp_path, tree, pickle_protocol=protocol), tree)


def test_large_views_of_one_storage(tmp_path):
    grid = torch.randn(900, 1000)
    tree = {"all": grid, "turned": grid.T, "rows": grid[100:800], "own": grid.clone()}
    assert_same(through_file(tmp_path, tree), tree)
    checkpoint.convert(tmp_path / "m.pt", tmp_path / "m.npz")
    assert_same(checkpoint.load(tmp_path / "m.npz"), tree)


def test_flags_subclasses_and_odd_types(tmp_path):
    numbers, noted = torch.tensor([1 + 2j, 3 - 4j]), torch.ones(2)
    noted.note = "kept by torch alone"
    tree = [
        numbers.conj(),
        numbers.clone().conj().imag,
        noted,
        torch.nn.Parameter(noted),
        noted > 0,
    ]
    assert_same(through_file(tmp_path, tree), tree)
    assert_same(through_file(tmp_path, numbers.to(torch.complex32)), numbers)
    pairs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert through_file(tmp_path, pairs).tolist() == [[0.5, 1, 6, -6]]


def test_a_subclass_that_wraps_tensors_keeps_them(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    pair = TwoTensor(torch.arange(3.0), torch.ones(3))
    found = through_file(tmp_path, {"w": pair})["w"]
    assert found.name == f"{TwoTensor.__module__}.TwoTensor"
    assert_same(found.state, {"a": pair.a, "b": pair.b})


@pytest.mark.parametrize("name", ["qint8", "quint8", "qint32", "quint4x2"])
def test_quantized(tmp_path, name):
    torch.manual_seed(0)
    dtype, values, scales = getattr(torch, name), torch.randn(6, 40), torch.rand(6) / 9 + 0.01
    if name == "quint4x2":
        tree = [torch.quantize_per_channel(values, scales, torch.rand(6) * 8, 0, dtype)]
    else:
        whole = torch.quantize_per_tensor(values, 0.0123, 3, dtype)
        fine = scales.double() / 3
        tree = [
            whole,
            whole.t()[1:],
            torch.quantize_per_channel(values.T, fine, torch.arange(6), 1, dtype),
        ]
    assert_same(through_file(tmp_path, tree), [tensor.dequantize() for tensor in tree])
    with checkpoint.open(tmp_path / "m.pt") as reader:
        assert reader.tensors["0"].stored_type == name
        assert_same(reader.read("0", np.s_[1:3]), tree[0].dequantize()[1:3])


@pytest.mark.parametrize("zipped", [True, False])
def test_sparse(tmp_path, zipped):
    grid = torch.arange(24.0).reshape(4, 6) % 5
    batch = torch.stack([grid, 2 * grid])
    tree = [grid.to_sparse(), batch.to_sparse(2), grid.to_sparse_csr(), grid.to_sparse_csc()]
    tree += [grid.to_sparse_bsr((2, 3)), batch.to_sparse_bsc((2, 2)), (0 * grid).to_sparse_csr()]
    tree += [batch.to_sparse_csr(dense_dim=1), torch.sparse_coo_tensor([[1, 1]], [2, 3], (3,))]
    tree += [(0 * grid).to_sparse(), torch.tensor(2.0).to_sparse()]
    assert_same(through_file(tmp_path, tree, zipped), [tensor.to_dense() for tensor in tree])


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 2, False), torch.nn.BatchNorm1d(2))
        self.again = self.layers[0]
        self.plain = torch.ones(2)
        self.register_buffer("kept", torch.ones(2))

    def forward(self, x):
        return self.layers(x) + self.plain + self.kept


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_module_is_its_state_dict(tmp_path, zipped):
    net = Net()
    net.register_buffer("passing", torch.ones(2), persistent=False)
    assert_same(through_file(tmp_path, {"net": net}, zipped), {"net": net.state_dict()})
    [finding] = checkpoint.verify(tmp_path / "m.pt").findings
    assert finding.kind == "unsafe" and "Net" in finding.message
    fresh = Net()
    through_file(tmp_path, net, zipped)
    checkpoint.load(tmp_path / "m.pt", into=fresh)
    assert torch.equal(fresh.again.weight, net.again.weight)


def test_a_whole_quantized_module(tmp_path):
    layers = torch.ao.nn.quantized
    net = torch.nn.Sequential(layers.Conv2d(2, 2, 1), layers.Linear(2, 2))
    found, expected = through_file(tmp_path, net), net.state_dict()
    assert list(found) == list(expected)
    assert found.pop("1._packed_params.dtype") is torch.qint8
    weight, _ = found.pop("1._packed_params._packed_params")
    assert_same(weight, net[1].weight().dequantize())
    for name, array in found.items():
        tensor = expected[name]
        assert_same(array, tensor.dequantize() if tensor.is_quantized else tensor)


def test_torchscript(tmp_path):
    for module in (torch.jit.script(Net()), torch.jit.trace(Net().eval(), torch.ones(3, 2))):
        module.save(tmp_path / "m.pt")
        expected = torch.jit.load(tmp_path / "m.pt").state_dict()
        assert_same(checkpoint.load(tmp_path / "m.pt"), expected)
        assert checkpoint.verify(tmp_path / "m.pt").findings == []


def test_training_resumes(tmp_path):
    nets = Net(), Net()
    old, new = ({"net": n.layers, "adam": torch.optim.Adam(n.layers.parameters())} for n in nets)
    nets[0](torch.randn(3, 2)).sum().backward()
    old["adam"].step()
    state = {name: part.state_dict() for name, part in old.items()}
    torch.save(state | {"epoch": 3}, tmp_path / "m.pt")
    assert checkpoint.load(tmp_path / "m.pt", into=new | {"epoch": 0})["epoch"] == 3
    torch.testing.assert_close(new["adam"].state_dict()["state"], state["adam"]["state"])


def test_a_file_with_its_checksums_turned_off(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        assert through_file(tmp_path, torch.ones(2)).tolist() == [1, 1]
    finally:
        torch.serialization.set_crc32_options(True)
    assert checkpoint.verify(tmp_path / "m.pt").unchecked == ["value"]
