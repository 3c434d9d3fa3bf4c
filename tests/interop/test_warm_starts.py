import copy

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from torch import nn

import fsio
from fsio import checkpoint


def classifier(classes, **more):
    return nn.ModuleDict({"body": nn.Linear(4, 8), "head": nn.Linear(8, classes), **more})


@pytest.mark.parametrize("name", ["m", "m.pt", "m.safetensors", "m.npz", "m.h5"])
def test_what_fits_is_renamed_cast_and_filled_and_the_rest_is_reported(tmp_path, name):
    saved = classifier(10, old=nn.PReLU())
    checkpoint.save(tmp_path / name, {"net": nn.DataParallel(saved), "epoch": 3})
    model = classifier(2, new=nn.PReLU()).bfloat16()
    head = copy.deepcopy(model["head"])

    report = checkpoint.warm_start(tmp_path / name, model, {"^net/": ""}, select="net")

    assert report.tree is model
    assert torch.equal(model["body"].weight, saved["body"].weight.bfloat16())
    assert torch.equal(model["head"].weight, head.weight)
    assert report.loaded == ["body.weight", "body.bias"]
    assert str(report).splitlines() == [
        "loaded 2 of 5",
        "missing (1):",
        "  new.weight",
        "unexpected (1):",
        "  module.old.weight",
        "reshaped (2):",
        "  head.weight: stored (10, 8), not (2, 8)",
        "  head.bias: stored (10,), not (2,)",
    ]


def test_any_leaf_is_filled_from_another_tools_tree(tmp_path):
    large = torch.randn(600, 1000)
    stored = {"a": large.T, "b": large, "ids": torch.arange(3), "step": 7, "one": torch.tensor(0.5)}
    torch.save(stored, tmp_path / "m.pt")
    into = {"a": np.zeros((1000, 600), np.float16), "b": jnp.zeros((600, 1000), jnp.float16)}
    into |= {"ids": np.zeros(3), "step": 0, "one": torch.tensor(0.0).half()}

    report = checkpoint.warm_start(tmp_path / "m.pt", into)

    np.testing.assert_array_equal(into["a"], large.T.half().numpy(), strict=True)
    np.testing.assert_array_equal(np.asarray(into["b"]), large.half().numpy(), strict=True)
    assert (into["step"], into["one"], report.retyped) == (7, 0.5, {"ids": ("int64", "float64")})


def test_ties_and_lazy_modules_are_filled(tmp_path):
    def model(last):
        layers = nn.Sequential(nn.Embedding(5, 2), nn.Linear(2, 5, bias=False), last)
        layers[1].weight = layers[0].weight
        return layers

    safetensors.torch.save_model(saved := model(nn.Linear(5, 1)), tmp_path / "m.safetensors")
    report = checkpoint.warm_start(tmp_path, fresh := model(nn.LazyLinear(1)))
    assert str(report) == "loaded 4 of 4"
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_filling_nothing_and_overflowing_are_errors(tmp_path):
    checkpoint.save(tmp_path / "m", {"w": np.full(3, 1e9, np.float32)})
    with pytest.raises(fsio.InvalidArgumentError, match=r"nothing fits.*rename=.*'v'.*'w'"):
        checkpoint.warm_start(tmp_path / "m", {"v": torch.zeros(3)})
    with pytest.raises(fsio.InvalidArgumentError, match="'w' holds 1000000000"):
        checkpoint.warm_start(tmp_path / "m", {"w": torch.zeros(3).half()})


def test_a_cast_in_convert_keeps_counters_and_refuses_to_lose_a_tensor(tmp_path):
    tree = {"step": torch.tensor(4097.0), "t": torch.tensor(4097.0), "v": torch.full((3,), 1e-12)}
    checkpoint.save(source := tmp_path / "m", tree | {"w": torch.tensor([1e-12, 1])})
    checkpoint.convert(source, tmp_path / "half", select=["step", "w"], cast="float16")
    half = checkpoint.load(tmp_path / "half")
    assert (half["step"], half["w"].tolist(), half["w"].dtype) == (4097, [0, 1], np.float16)
    for name, cause in {"t": "counts 4097", "v": "all zeros"}.items():
        with pytest.raises(fsio.InvalidArgumentError, match=cause):
            checkpoint.convert(source, tmp_path / "refused", select=name, cast="float16")


def test_safetensors_of_torch_tensors_say_so(tmp_path):
    def formats(folder):
        return {safe_open(f, "np").metadata().get("format") for f in folder.glob("*.safetensors")}

    model = classifier(2)
    torch.save(model.state_dict(), tmp_path / "m.pt")
    checkpoint.convert(tmp_path / "m.pt", tmp_path / "converted/m.safetensors")
    checkpoint.save(tmp_path / "shards/m.safetensors", model, max_shard_size=100)
    checkpoint.save(tmp_path / "told/m.safetensors", model, metadata={"format": "mlx"})
    checkpoint.save(tmp_path / "numpy/m.safetensors", {"w": np.ones(2)})
    found = [formats(tmp_path / name) for name in ("converted", "shards", "told", "numpy")]
    assert found == [{"pt"}, {"pt"}, {"mlx"}, {None}]


def transposing():
    """Its files hold each weight the other way round."""

    def transpose(module, state, prefix, *_):
        state[prefix + "weight"] = state[prefix + "weight"].T

    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    for layer in model:
        layer.register_load_state_dict_pre_hook(transpose)
    return model


class Wrapper:
    def __init__(self, model):
        self.model = model

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


@pytest.mark.parametrize("wrap", [lambda model: model, Wrapper])
@pytest.mark.parametrize("fill", [checkpoint.warm_start, checkpoint.load])
def test_a_hook_changes_only_what_is_loaded(tmp_path, fill, wrap):
    checkpoint.save(tmp_path / "m", saved := transposing())
    kept = (model := transposing())[1].weight.clone()
    fill(tmp_path / "m", into=wrap(model), select="0.weight")
    assert torch.equal(model[0].weight, saved[0].weight.T)
    assert torch.equal(model[1].weight, kept)


@pytest.mark.parametrize("fill", [checkpoint.warm_start, checkpoint.load])
def test_a_state_dict_of_copies_does_not_round_the_rest(tmp_path, fill):
    def halve(module, state, *_):
        state.update({key: value.half() for key, value in state.items()})

    checkpoint.save(tmp_path / "m", {"weight": torch.ones(2, 2), "bias": torch.ones(2)})
    kept = (model := nn.Linear(2, 2)).bias.clone()
    model.register_state_dict_post_hook(halve)
    fill(tmp_path / "m", into=model, select="weight")
    assert torch.equal(model.weight, torch.ones(2, 2)) and torch.equal(model.bias, kept)


def test_a_meta_model_gets_memory_for_what_fits(tmp_path):
    def model(classes):
        layers = classifier(classes, twin=nn.Linear(4, 8), hooked=transposing())
        layers["twin"].weight = layers["body"].weight
        return layers

    checkpoint.save(tmp_path / "m", saved := model(10))
    with torch.device("meta"):
        fresh = model(2).half()
    weight = fresh["body"].weight
    checkpoint.warm_start(tmp_path / "m", fresh)
    assert fresh["twin"].weight is fresh["body"].weight is weight and weight.requires_grad
    assert torch.equal(weight, saved["body"].weight.half())
    assert torch.equal(fresh["hooked"][1].weight, saved["hooked"][1].weight.T.half())
    assert fresh["head"].weight.is_meta
