"""Folders that `torch.distributed.checkpoint` writes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsio import checkpoint

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TYPES = ["float32", "bfloat16", "float8_e4m3fn", "int64", "uint16", "bool", "complex64"]


def test_a_training_state_loads_as_its_tree(tmp_path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    rest = {"step": 7, "none": None, "pair": (torch.arange(3), "a"), "rng": np.arange(4)}
    dcp.save({"model": model, "adam": optimizer, **rest}, checkpoint_id=tmp_path)
    loaded = checkpoint.load(tmp_path)
    assert loaded["adam"]["param_groups"] == optimizer.state_dict()["param_groups"]
    moment = optimizer.state[model.bias]["exp_avg"]
    np.testing.assert_equal(loaded["adam"]["state"]["1"]["exp_avg"], moment.numpy())
    np.testing.assert_equal(loaded["model"], {k: v.numpy() for k, v in model.state_dict().items()})
    np.testing.assert_equal({k: loaded[k] for k in rest}, rest | {"pair": (np.arange(3), "a")})
    assert checkpoint.verify(tmp_path).ok


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 4), max_size=3), st.integers(1, 3), st.booleans())
def test_types_shapes_and_strides(tmp_path_factory, shape, threads, is_transposed):
    values = torch.arange(int(np.prod(shape))).reshape(shape)
    values = values.permute(list(range(len(shape)))[::-1]) if is_transposed else values
    state = {name: values.to(getattr(torch, name)) for name in TYPES}
    folder = tmp_path_factory.mktemp("dcp")
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, thread_count=threads))
    loaded = checkpoint.load(folder)
    for name, tensor in state.items():
        assert (str(loaded[name].dtype), loaded[name].shape) == (name, tensor.shape)
        assert loaded[name].tolist() == tensor.tolist()
