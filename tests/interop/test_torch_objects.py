"""torch's own objects as leaves, in its files and in fsio's."""

import collections
import subprocess
import sys

import pytest

from fsio import checkpoint
from tests.support.objects import described, python_objects

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")


def allowed_by_torch():
    return {
        "types": [torch.bfloat16, torch.qint8, torch.float8_e4m3fn, torch.per_channel_affine],
        "devices": [torch.device("cpu"), torch.device("cuda", 3)],
        "set": {1, (2, "a"), torch.bool},
        "milestones": collections.Counter([30, 30, 80]),
        "keys": {(1, (2,)): 3, b"k": 4},
    }


def test_both_directions_and_a_conversion(tmp_path):
    tree = allowed_by_torch()
    checkpoint.save(tmp_path / "ours.pt", tree)
    torch.save(tree, tmp_path / "theirs.pt")
    checkpoint.convert(tmp_path / "theirs.pt", tmp_path / "converted.pt")
    for name in ("ours.pt", "theirs.pt", "converted.pt"):
        assert described(checkpoint.load(tmp_path / name)) == described(tree)
        assert described(torch.load(tmp_path / name, weights_only=True)) == described(tree)


def test_weights_only_takes_the_nearest_to_what_it_would_refuse(tmp_path):
    checkpoint.save(tmp_path / "m.pt", python_objects() | {"rng": torch.Generator()})
    found = torch.load(tmp_path / "m.pt", weights_only=True)
    assert found["args"] == {"lr": 0.5, "out": "out", "inner": {}}
    assert (found["recent"], found["times"][4]) == ([0.5, [1]], "1999-12-31")
    assert found["rng"].equal(torch.Generator().get_state())


def test_without_torch_they_pass_through(tmp_path):
    tree = allowed_by_torch() | {"rng": torch.Generator().manual_seed(5)}
    torch.save(tree, tmp_path / "a.pt")
    script = """if True:
        import sys
        from fsio import checkpoint
        tree = checkpoint.load("a.pt")
        assert isinstance(tree["rng"], checkpoint.Opaque) and tree["types"][1].name == "torch.qint8"
        checkpoint.save("b.h5", tree)
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    found = checkpoint.load(tmp_path / "b.h5", framework="torch")
    assert torch.rand(3, generator=found.pop("rng")).equal(torch.rand(3, generator=tree.pop("rng")))
    assert described(found) == described(tree)


def quantized_net(seed):
    torch.manual_seed(seed)
    return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 3)))


def test_a_quantized_module_takes_its_state(tmp_path):
    saved, fresh = quantized_net(0), quantized_net(1)
    torch.save(saved.state_dict(), tmp_path / "m.pt")
    fresh.load_state_dict(checkpoint.load(tmp_path / "m.pt", framework="torch"))
    assert fresh(torch.ones(1, 4)).equal(saved(torch.ones(1, 4)))


def test_quantized_tensors_keep_their_codes(tmp_path):
    values, scales = torch.linspace(-9, 9, 24).reshape(4, 6), torch.tensor([0.1, 0.2, 0.3, 0.7])
    wide = torch.quantize_per_tensor(values, 1e-8, 3, torch.qint32)
    tree = [
        wide,
        wide.t()[1:],
        torch.quantize_per_channel(values.T, scales.double(), torch.arange(4), 1, torch.qint8),
        torch.quantize_per_channel(values, scales, scales * 3, 0, torch.quint4x2),
    ]
    torch.save([*tree, wide], tmp_path / "m.pt")
    *loaded, again = checkpoint.load(tmp_path / "m.pt", framework="torch")
    assert again is loaded[0]
    for found, tensor in zip(loaded, tree, strict=True):
        assert (found.dtype, found.qscheme()) == (tensor.dtype, tensor.qscheme())
        assert found.int_repr().equal(tensor.int_repr())
        assert found.dequantize().equal(tensor.dequantize())


def test_random_state_and_a_generator_are_restored_in_place(tmp_path):
    generator = torch.Generator().manual_seed(1)
    state = {"all": checkpoint.RandomState(), "own": generator, "type": torch.float16}
    checkpoint.save(tmp_path / "m", state)
    expected = torch.rand(2), torch.rand(2, generator=generator)
    state["type"] = torch.float32
    checkpoint.load(tmp_path / "m", into=state)
    assert torch.rand(2).equal(expected[0]) and state["type"] is torch.float16
    assert torch.rand(2, generator=generator).equal(expected[1])


def test_cudas_generators_are_set_after_any_seed_once_it_starts(tmp_path, monkeypatch):
    """A CPU generator stands in for the device's."""
    device = torch.Generator().manual_seed(7)
    with monkeypatch.context() as started:
        started.setattr(torch.cuda, "is_initialized", lambda: True)
        started.setattr(torch.cuda, "get_rng_state_all", lambda: [device.get_state()])
        checkpoint.save(tmp_path / "m", checkpoint.RandomState())
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "_lazy_seed_tracker", type(torch.cuda._lazy_seed_tracker)())
    monkeypatch.setattr(torch.cuda, "default_generators", [device.manual_seed(0)])
    torch.cuda.manual_seed_all(0)
    checkpoint.load(tmp_path / "m", into=checkpoint.RandomState())
    assert device.initial_seed() == 0
    last, _ = torch.cuda._lazy_seed_tracker.get_calls()[-1]
    last()
    assert device.initial_seed() == 7


def test_into_takes_a_quantized_module_and_a_deque_of_tensors(tmp_path):
    saved, losses = quantized_net(0), collections.deque([torch.tensor(0.5)], 9)
    torch.save({"net": saved.state_dict()}, tmp_path / "m.pt")
    fresh = checkpoint.load(tmp_path / "m.pt", into={"net": quantized_net(1)})["net"]
    assert fresh(torch.ones(1, 4)).equal(saved(torch.ones(1, 4)))
    checkpoint.save(tmp_path / "m", losses)
    assert checkpoint.load(tmp_path / "m", into=collections.deque(maxlen=9))[0].equal(losses[0])
