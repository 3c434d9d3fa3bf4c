"""A torch module that finds no version in a state dict takes it for an old one, and migrates it."""

import pytest
import torch

from fsio import checkpoint


def eps_after(state):
    observer = torch.ao.quantization.MinMaxObserver()
    observer.load_state_dict(state)
    return observer.eps.item()


@pytest.mark.parametrize("name", ["m", "m.pt", "m.safetensors"])
def test_versions_survive_every_way_in_and_out(tmp_path, name):
    state = torch.ao.quantization.MinMaxObserver(eps=2**-12).state_dict()
    torch.save({"model": state, "epoch": 1}, theirs := tmp_path / "theirs.pt")
    checkpoint.save(saved := tmp_path / "saved" / name, {"model": state})
    checkpoint.convert(theirs, converted := tmp_path / name)
    for path in (theirs, saved, converted):
        for select in (None, "model"):
            assert eps_after(checkpoint.load(path, select, framework="torch")["model"]) == 2**-12
    for path in (saved, converted) if name == "m.pt" else ():
        assert torch.load(path, weights_only=True)["model"]._metadata == state._metadata
