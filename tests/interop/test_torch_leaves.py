import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import fsio
from fsio import checkpoint
from fsio.checkpoint.trees import flattening

DTYPES = [
    "bool",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
]


@pytest.fixture
def uri(tmp_path):
    return tmp_path / "a"


def bits(tensor):
    return (
        tensor.detach()
        .clone(memory_format=torch.contiguous_format)
        .view(-1)
        .view(torch.uint8)
        .tolist()
    )


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_comes_back_and_is_not_copied_on_the_way_out(uri, name):
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    tree = {"plain": tensor, "transposed": tensor.T, "scalar": tensor[1, 1], "empty": tensor[:0]}
    checkpoint.save(uri, tree)
    blank = {key: torch.zeros_like(value) for key, value in tree.items()}

    liked = checkpoint.load(uri, like=blank)
    checkpoint.load(uri, into=blank)

    plain = checkpoint.load(uri)["plain"]
    assert (plain.dtype.name, plain.astype(complex).tolist()) == (name, tensor.tolist())
    for key, value in tree.items():
        assert bits(liked[key]) == bits(blank[key]) == bits(value)
        assert (liked[key].dtype, liked[key].shape) == (value.dtype, value.shape)
    assert flattening.flatten(tensor)[1]["value"].array.ctypes.data == tensor.data_ptr()


def test_lazy_conjugates_and_negations_are_stored_and_filled_by_value(uri):
    values = torch.tensor([1 + 2j, 3 - 4j])
    checkpoint.save(uri, [values.conj(), values.conj().imag])
    into = [torch.zeros_like(values).conj(), torch.zeros_like(values).conj().imag]

    checkpoint.load(uri, into=into)

    for loaded in (into, checkpoint.load(uri)):
        assert [part.tolist() for part in loaded] == [[1 - 2j, 3 + 4j], [-2, 4]]


def test_like_keeps_the_kind_of_tensor_and_gives_meta_tensors_values(uri):
    tree = [nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True) * 1, torch.ones(2)]
    checkpoint.save(uri, tree)

    parameter, tracked, real = checkpoint.load(uri, like=[*tree[:2], tree[2].to("meta")])

    assert isinstance(parameter, nn.Parameter)
    assert (parameter.requires_grad, tracked.requires_grad, real.requires_grad) == (
        True,
        True,
        False,
    )
    assert real.tolist() == [1, 1]


def test_filling_a_tensor_that_autograd_saved_is_noticed(uri):
    checkpoint.save(uri, torch.zeros(2))
    weight = nn.Parameter(torch.ones(2))
    loss = weight.square().sum()
    checkpoint.load(uri, into=weight)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.eye(2).to_sparse(), "sparse"),
        (lambda: torch.eye(2).to_sparse_csr(), "sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), "quantized"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.ones(2, dtype=torch.complex32), "complex32"),
        (lambda: torch.masked.masked_tensor(torch.ones(1), torch.tensor([True])), "MaskedTensor"),
        (nn.UninitializedParameter, "lazy"),
    ],
)
def test_a_tensor_that_is_not_just_its_values_is_refused_by_path(uri, make, cause):
    with pytest.raises(fsio.InvalidArgumentError, match=f"'a/0'.*{cause}"):
        checkpoint.save(uri, {"a": [make()]})


@pytest.mark.parametrize(
    "target",
    [
        torch.zeros(2, device="meta"),
        torch.zeros(1).expand(2),
        torch.zeros(3),
        torch.zeros(2).half(),
    ],
)
def test_into_refuses_before_it_changes_anything(uri, target):
    checkpoint.save(uri, [torch.ones(2), torch.ones(2)])
    into = [torch.zeros(2), target]
    with pytest.raises(fsio.InvalidArgumentError, match="'1'"):
        checkpoint.load(uri, into=into)
    assert not into[0].any()


def test_tied_weights_are_stored_once(uri):
    model = nn.Sequential(nn.Embedding(100, 100), nn.Linear(100, 100, bias=False))
    model[1].weight = model[0].weight
    checkpoint.save(uri, model.state_dict())
    assert uri.with_name("a.data-00000-of-00001").stat().st_size == 40_000
    assert checkpoint.load(uri, into=model) is model


OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, amsgrad=True),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
    "stateless": lambda parameters: torch.optim.SGD(parameters, 0.01),
    "adafactor": torch.optim.Adafactor,
    "lbfgs": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2),
}


def new_training(kind, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizer = OPTIMIZERS[kind](model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def take_steps(model, optimizer, schedule):
    def loss():
        optimizer.zero_grad()
        value = model(torch.arange(12.0).reshape(4, 3).sin()).square().sum()
        value.backward()
        return value

    for _ in range(2):
        optimizer.step(loss)
        schedule.step()
    return [bits(tensor) for tensor in model.state_dict().values()]


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("way", ["objects", "like", "into"])
def test_a_fresh_model_and_optimizer_resume_bit_for_bit(uri, kind, way):
    first, second = new_training(kind, seed=0), new_training(kind, seed=1)
    take_steps(**first)
    checkpoint.save(uri, {name: part.state_dict() for name, part in first.items()})

    if way == "objects":
        checkpoint.load(uri, into=second)
    else:
        template = {name: part.state_dict() for name, part in second.items()}
        for name, state in checkpoint.load(uri, **{way: template}).items():
            second[name].load_state_dict(state)

    assert take_steps(**second) == take_steps(**first)


def test_an_optimizer_that_is_not_selected_stays_fresh(uri):
    first, second = new_training("adamw", seed=0), new_training("adamw", seed=1)
    take_steps(**first)
    checkpoint.save(uri, first)
    checkpoint.load(uri, select="model", into=second)
    assert not second["optimizer"].state
    assert torch.equal(second["model"][0].weight, first["model"][0].weight)


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("name", ["float32", "uint16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_anything_with_dlpack_is_a_leaf(uri, name):
    tensor = torch.arange(4).to(getattr(torch, name))
    target = torch.zeros_like(tensor)
    checkpoint.save(uri, OnlyDLPack(tensor))

    checkpoint.load(uri, into=OnlyDLPack(target))

    expected = np.arange(4).astype(getattr(ml_dtypes, name, name))
    np.testing.assert_array_equal(checkpoint.load(uri), expected, strict=True)
    assert bits(target) == bits(tensor)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_like_ties_only_the_tensors_that_the_template_ties(uri, device):
    checkpoint.save(uri, [torch.ones(3)] * 3)
    tied = torch.empty(3, device=device)
    a, b, c = checkpoint.load(uri, like=[tied, torch.empty(3, device=device), tied.detach()])
    a += 1
    assert (b.tolist(), c.tolist()) == ([1, 1, 1], [2, 2, 2])


def test_an_unused_optimizer_gets_untied_state_within_the_limit(uri):
    optimizer = torch.optim.SGD([torch.zeros(100), torch.zeros(100)], momentum=0.9)
    moment = {"momentum_buffer": torch.ones(100)}
    checkpoint.save(uri, optimizer.state_dict() | {"state": {0: moment, 1: moment}})
    with pytest.raises(fsio.ResourceExhaustedError, match="optimizer's state"):
        checkpoint.load(uri, into=optimizer, policy=checkpoint.Policy(max_total_bytes=700))
    state = checkpoint.load(uri, like=optimizer)["state"]
    state[0]["momentum_buffer"] += 1
    assert state[1]["momentum_buffer"].tolist() == [1] * 100
