"""Streaming to and from a device. No GPU runs these: the device is a stand-in."""

import tracemalloc

import h5py
import numpy as np
import pytest
import torch
from torch import nn

import fsio
from fsio import checkpoint
from fsio.checkpoint.trees.frameworks import torch_devices
from fsio.checkpoint.trees.frameworks.shards import Shards
from tests.support.stand_in_device import StandIn

MIB = 1 << 20


@pytest.fixture
def device(monkeypatch):
    yield StandIn(monkeypatch, buffer_size=MIB // 4)
    torch_devices._link_to.cache_clear()


def values():
    torch.manual_seed(0)
    large = torch.randn(700, 1000)
    return {
        "large": large,
        "transposed": large.bfloat16().T,
        "long_rows": torch.randn(2, 300_001, dtype=torch.float64)[:, ::2],
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "flags": torch.tensor([True, False]),
        "scalar": torch.tensor(7),
        "empty": torch.ones(0, 3),
    } | {f"small{n}": torch.full((5,), n) for n in range(20)}


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name], tensor), name


def blanks(device):
    return {name: device.put(torch.zeros_like(tensor)) for name, tensor in values().items()}


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.pt", "m.npz", "m.h5"])
def test_a_save_waits_for_the_work_that_makes_its_values(tmp_path, device, name):
    tree = blanks(device)
    tree["tied"] = tree["large"].detach()
    for key, tensor in values().items():
        device.default.enqueue(lambda key=key, tensor=tensor: tree[key].add_(tensor))

    checkpoint.save(tmp_path / name, tree)

    expected = values() | {"tied": values()["large"]}
    assert_same(checkpoint.load(tmp_path / name, framework="torch"), expected)
    assert len(device.pinned) == 8 < device.copies


def test_a_snapshot_is_whole_when_the_save_returns(tmp_path, device):
    tree = {name: device.put(tensor) for name, tensor in values().items()}
    tree["rows"] = checkpoint.Shard(device.put(torch.ones(2, 3)), (0, 0), (2, 3))
    with checkpoint.Manager(tmp_path) as manager:
        manager.save(1, tree)
        tree["large"].zero_()
    expected = values() | {"rows": torch.ones(2, 3)}
    assert_same(checkpoint.load(tmp_path, framework="torch"), expected)


@pytest.mark.parametrize("way", ["into", "like", "device"])
@pytest.mark.parametrize("name", ["m", "theirs.pt"])
def test_a_load_has_arrived_when_it_returns(tmp_path, device, name, way):
    torch.save(values(), tmp_path / "theirs.pt")
    checkpoint.save(tmp_path / "m", values())
    tree = blanks(device)
    device.default.enqueue(lambda: tree["large"].fill_(-1))  # Earlier work must not come later.

    options = {"framework": "torch", "device": "cuda"} if way == "device" else {way: tree}
    found = checkpoint.load(tmp_path / name, **options)
    device.default.synchronize()

    assert_same(found, values())
    assert all(device.holds(tensor) for tensor in found.values() if tensor.numel())
    assert (found["large"] is tree["large"]) == (way == "into")


def test_a_rank_reads_its_box_from_slices_and_from_chunks(tmp_path, device):
    whole = values()["large"]
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file.create_dataset("w", data=whole.numpy(), chunks=(64, 300), compression="lzf")
    checkpoint.save(tmp_path / "m", {"w": whole})
    for name in ("m", "m.h5"):
        part = device.put(torch.zeros(400, 500))
        checkpoint.load(tmp_path / name, into={"w": checkpoint.Shard(part, (250, 9), (700, 1000))})
        assert torch.equal(part, whole[250:650, 9:509])


def test_several_parts_of_one_tensor_are_streamed(tmp_path, device):
    def halves(whole):
        parts = [checkpoint.Shard(whole[:, at : at + 2], (0, at), (4, 4)) for at in (0, 2)]
        return Shards(whole, parts)

    checkpoint.save(tmp_path / "m", halves(device.put(torch.eye(4))))
    checkpoint.load(tmp_path / "m", into=halves(found := device.put(torch.zeros(4, 4))))
    assert torch.equal(found, torch.eye(4))


def test_a_model_is_cast_on_its_way_and_its_ties_must_agree(tmp_path, device):
    def model():
        layers = nn.Sequential(nn.Linear(9, 9, bias=False), nn.Linear(9, 9, bias=False))
        layers[1].weight = layers[0].weight
        return layers

    saved, fresh = model(), model().bfloat16()
    device.put(fresh[0].weight)
    checkpoint.save(tmp_path / "tied.safetensors", saved)
    checkpoint.load(tmp_path / "tied.safetensors", into=fresh)
    assert torch.equal(fresh[1].weight, saved[0].weight.bfloat16())

    checkpoint.save(tmp_path / "apart", {"0.weight": torch.ones(9, 9), "1.weight": torch.eye(9)})
    with pytest.raises(fsio.InvalidArgumentError, match="tied"):
        checkpoint.load(tmp_path / "apart", into=fresh)


def test_damage_and_broken_rules_are_found(tmp_path, device):
    checkpoint.save(tmp_path / "m", {"w": torch.full((MIB,), torch.inf)})
    into = {"w": device.put(torch.zeros(MIB))}
    policy = checkpoint.Policy(rules=[checkpoint.Rule("*", finite=True)])
    with pytest.raises(checkpoint.RuleError):
        checkpoint.load(tmp_path / "m", into=into, policy=policy)
    with open(tmp_path / "m.data-00000-of-00001", "r+b") as file:
        file.write(b"x")
    with pytest.raises(fsio.DataLossError, match="'w'"):
        checkpoint.load(tmp_path / "m", into=into)


def test_the_host_never_holds_a_whole_tensor(tmp_path, device):
    tensor = device.put(torch.zeros(8192, 8192)).T
    tracemalloc.start()
    try:
        checkpoint.save(tmp_path / "m", tensor)
        checkpoint.load(tmp_path / "m", into=tensor)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < tensor.nbytes / 2


def test_a_device_without_streams_is_copied_to_directly(tmp_path, monkeypatch):
    monkeypatch.setattr(torch_devices, "is_on_device", lambda tensor: True)
    checkpoint.save(tmp_path / "m", values())
    assert_same(checkpoint.load(tmp_path / "m", framework="torch", device="cpu"), values())


@pytest.mark.parametrize(
    "options",
    [
        {"device": "cpu"},
        {"framework": "torch", "device": "nowhere"},
        {"framework": "torch", "device": "meta"},
        {"framework": "jax", "device": "cpu:999"},
    ],
)
def test_a_device_that_cannot_be_used_is_refused_before_any_file_is_opened(tmp_path, options):
    with pytest.raises(fsio.InvalidArgumentError, match="device"):
        checkpoint.load(tmp_path / "absent", **options)


def test_jax_arrays_are_committed_to_the_device(tmp_path):
    import jax

    weights = np.arange(5 * MIB, dtype=np.float32)
    tree = {"w": weights, "tied": weights, "none": np.ones(0, np.int8), "text": "a", "step": 3}
    with checkpoint.Manager(tmp_path) as manager:
        manager.save(1, tree)
        _, found = manager.restore(framework="jax", device=jax.devices()[-1])
    np.testing.assert_equal({name: np.asarray(leaf) for name, leaf in found.items()}, tree)
    assert found["w"] is found["tied"]
    for name in ("w", "none"):
        assert (found[name].committed, found[name].device) == (True, jax.devices()[-1])
