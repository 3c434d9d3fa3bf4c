"""`into=` against each object's own `load_state_dict`."""

import collections
import copy
import dataclasses
import inspect
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.ao import quantization
from torch.optim import lr_scheduler, swa_utils

import fsio
from fsio import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def uri(tmp_path):
    return tmp_path / "m"


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:
        np.testing.assert_equal(found, expected)


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def used(module):
    module(torch.randn(5, 3))
    return module


class Vocabulary(nn.Linear):
    def __init__(self, words=()):
        super().__init__(3, 3)
        self.extra = {
            "words": list(words),
            "ids": torch.arange(len(words)),
            "p": np.ones(len(words)),
        }

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Transposing(nn.Linear):
    """Version 1 kept its weight the other way round."""

    def __init__(self, version):
        super().__init__(3, 3)
        self._version = version

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") != self._version:
            state[prefix + "weight"] = state[prefix + "weight"].T
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def swapping():
    def swap(module, state, *_):
        state["0.bias"], state["1.bias"] = state["1.bias"], state["0.bias"]

    module = network()
    module.register_load_state_dict_pre_hook(swap)
    return module


def forgiving():
    module = network()
    module.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
    return module


def fake_quantize():
    return quantization.default_per_channel_weight_fake_quant()


def averaged():
    model = swa_utils.AveragedModel(network())
    model.update_parameters(network())
    return model


MODULES = {
    "extra state": (lambda: Vocabulary(["a", "b"]), Vocabulary),
    "versions": (lambda: nn.Sequential(Transposing(1)), lambda: nn.Sequential(Transposing(2))),
    "a hook that moves values": (network, swapping),
    "a hook that forgives": (lambda: network()[:2], forgiving),
    "resized buffers": (lambda: used(fake_quantize()), fake_quantize),
    "lazy": (
        lambda: used(network()),
        lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2)),
    ),
    "old keys": (
        lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)),
    ),
    "spectral norm": [lambda: nn.utils.spectral_norm(nn.Linear(3, 2))] * 2,
    "another type": (lambda: used(network()), lambda: network().bfloat16()),
    "averaged": (averaged, lambda: swa_utils.AveragedModel(network())),
    "scripted": (network, lambda: torch.jit.script(network())),
    "scaler": (lambda: torch.GradScaler("cpu", 8, 3), lambda: torch.GradScaler("cpu")),
}


@pytest.mark.parametrize("writer", [checkpoint.save, lambda uri, tree: torch.save(tree, uri)])
@pytest.mark.parametrize("case", MODULES)
def test_into_does_what_load_state_dict_does(uri, case, writer):
    make_saved, make_fresh = MODULES[case]
    state, results = make_saved().state_dict(), []
    writer(uri, {"it": state})
    for load in (
        lambda fresh: fresh.load_state_dict(copy.deepcopy(state)),
        lambda fresh: checkpoint.load(uri, into={"it": fresh}),
    ):
        torch.manual_seed(0)
        load(fresh := make_fresh())
        results.append(fresh.state_dict())
    assert_same(*results[::-1])


def test_an_observer_can_still_grow_after_a_save_and_a_load(uri):
    module = fake_quantize()
    checkpoint.save(uri, module)
    checkpoint.load(uri, into=module)
    assert used(module).scale.shape == (5,)


def test_matching_tensors_are_filled_in_place(uri):
    saved, fresh = nn.Linear(2048, 4096), nn.Sequential(nn.Linear(2048, 4096))[0]
    checkpoint.save(uri, saved)
    tracemalloc.start()
    checkpoint.load(uri, into=fresh)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < saved.weight.nbytes / 8
    assert_same(fresh.state_dict(), saved.state_dict())


def tied():
    model = nn.Sequential(nn.Embedding(6, 2), nn.Linear(2, 6))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("way", ["module", "state dict", "meta"])
def test_a_tie_that_is_stored_once_fills_both_names(tmp_path, way):
    safetensors.torch.save_model(saved := tied(), uri := tmp_path / "m.safetensors")
    with torch.device("meta" if way == "meta" else "cpu"):
        fresh = tied()
    weight = fresh[0].weight
    checkpoint.load(uri, into=fresh.state_dict() if way == "state dict" else fresh)
    assert_same(fresh.state_dict(), saved.state_dict())
    assert fresh[0].weight is fresh[1].weight is weight
    assert weight.requires_grad


class Nested(nn.Module):
    """It has a part that only looks like DDP's wrapper."""

    def __init__(self, wrap):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, 2))
        self.module = nn.Linear(2, 2)
        self.inner = wrap(nn.Sequential(Transposing(2), Vocabulary(["a"])))


WRAPPERS = {
    "plain": lambda module: module,
    "parallel": nn.DataParallel,
    "compiled": lambda module: torch.compile(module, backend="eager"),
    "both": lambda module: torch.compile(nn.DataParallel(module), backend="eager"),
}


@pytest.mark.parametrize("before", WRAPPERS)
@pytest.mark.parametrize("after", WRAPPERS)
def test_wrappers_do_not_matter_at_any_depth(uri, before, after):
    saved, fresh = (WRAPPERS[kind](Nested(WRAPPERS[kind])) for kind in (before, after))
    checkpoint.save(uri, {"model": saved})
    checkpoint.load(uri, into={"model": fresh})
    assert_same(list(fresh.state_dict().values()), list(saved.state_dict().values()))
    assert checkpoint.load(uri, like={"model": fresh.state_dict()})


def test_a_mismatch_is_found_before_anything_changes(uri):
    checkpoint.save(uri, network())
    other = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 9), nn.PReLU())
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(fsio.InvalidArgumentError, match=r"(?s)warm_start.*'3.weight'.*'2.weight'"):
        checkpoint.load(uri, into=other)
    assert_same(other.state_dict(), before)


def test_select_restores_a_part_of_an_object(uri):
    checkpoint.save(uri, saved := network())
    fresh = network()
    kept = fresh[2].weight.clone()
    checkpoint.load(uri, select="0.*", into=fresh)
    assert_same([fresh[0].weight, fresh[2].weight.data], [saved[0].weight, kept])


class Holder:
    def __init__(self, state=None):
        self.state, self.asked = state, False

    def state_dict(self):
        self.asked = True
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("name", ["m", "m.pt", "m.safetensors"])
def test_a_state_of_any_shape_comes_back_and_the_object_is_not_asked(tmp_path, name):
    state = {"order": torch.randperm(9), "keys": np.arange(3), "buffer": [torch.ones(2), None, 1.5]}
    checkpoint.save(tmp_path / name, [Holder(state), Holder({"keys": np.arange(2)})])
    fresh = checkpoint.load(tmp_path / name, into=[Holder({"order": 0}), Holder()])
    assert_same([holder.state for holder in fresh], [state, {"keys": np.arange(2)}])
    assert not any(holder.asked for holder in fresh)


def test_containers_of_an_objects_own_classes_come_back_as_those(uri):
    Point = collections.namedtuple("Point", "x y")
    Progress = dataclasses.make_dataclass("Progress", ["seen"])
    state = {"point": Point(1, 2.5), "progress": Progress([1, 2])}
    checkpoint.save(uri, Holder(state))
    fresh = checkpoint.load(uri, into=Holder({"point": Point(0, 0), "progress": Progress([])}))
    assert_same(fresh.state, state)


def test_an_object_that_refuses_its_state_is_neither_damage_nor_a_missing_run(tmp_path):
    class Refusing(Holder):
        def load_state_dict(self, state):
            raise fsio.NotFoundError("no such shard of the data")

    with checkpoint.Manager(tmp_path) as manager:
        manager.save(1, {"data": Holder({"at": 1})})
        with pytest.raises(fsio.InvalidArgumentError, match=r"ckpt-1.*'data'.*no such shard"):
            manager.restore(into={"data": Refusing()})


def classes(module, base):
    found = (getattr(module, name) for name in module.__all__)
    return [c for c in found if inspect.isclass(c) and issubclass(c, base) and c is not base]


def scheduler(kind, optimizer):
    def two():
        return [lr_scheduler.ConstantLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 4])]

    known = {
        "lr_lambda": lambda: lambda step: 0.9**step,
        "schedulers": two,
        "milestones": lambda: [4],
        **dict.fromkeys(["step_size", "T_0"], lambda: 2),
        **dict.fromkeys(["T_max", "total_steps"], lambda: 9),
        **dict.fromkeys(["gamma", "max_lr", "swa_lr"], lambda: 0.5),
        "base_lr": lambda: 0.1,
        "patience": lambda: 1,
    }
    names = inspect.signature(kind).parameters
    return kind(optimizer=optimizer, **{name: known[name]() for name in names if name in known})


def training(optimizer_kind, scheduler_kind, seed):
    torch.manual_seed(seed)
    is_sparse = optimizer_kind is torch.optim.SparseAdam
    model = nn.Sequential(nn.Embedding(4, 3, sparse=is_sparse))
    if not is_sparse:
        model.append(nn.Linear(3, 2, bias=optimizer_kind is not torch.optim.Muon))
    options = {"max_iter": 2} if optimizer_kind is torch.optim.LBFGS else {}
    options |= {"momentum": 0.5} if optimizer_kind is torch.optim.SGD else {}
    optimizer = optimizer_kind(model.named_parameters(), lr=0.05, **options)
    return model, optimizer, scheduler(scheduler_kind, optimizer)


def train(model, optimizer, schedule):
    def loss():
        optimizer.zero_grad()
        (value := model(torch.tensor([0, 2, 3])).sin().sum()).backward()
        return value

    for _ in range(3):
        optimizer.step(loss)
        schedule.step(*[1.0] * isinstance(schedule, lr_scheduler.ReduceLROnPlateau))
    return [model.state_dict(), optimizer.state_dict(), schedule.get_last_lr()]


SCHEDULERS = [*classes(lr_scheduler, lr_scheduler.LRScheduler), swa_utils.SWALR]
KINDS = [(kind, lr_scheduler.StepLR) for kind in classes(torch.optim, torch.optim.Optimizer)]
KINDS += [(torch.optim.AdamW, kind) for kind in SCHEDULERS]


@pytest.mark.parametrize("kinds", KINDS, ids=lambda kinds: "-".join(k.__name__ for k in kinds))
def test_every_optimizer_and_scheduler_resumes_bit_for_bit(tmp_path, kinds):
    unbroken = training(*kinds, seed=0)
    train(*unbroken)
    checkpoint.save(tmp_path / "ours", unbroken)
    torch.save([part.state_dict() for part in unbroken], tmp_path / "theirs.pt")
    expected = train(*unbroken)
    for name in ("ours", "theirs.pt"):
        resumed = checkpoint.load(tmp_path / name, into=training(*kinds, seed=1))
        assert_same(train(*resumed), expected)


def stepped(groups):
    optimizer = torch.optim.Adam(groups)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return optimizer


def test_moments_and_groups_follow_names_through_wrappers(uri):
    model = network()
    a, b, *rest = model.named_parameters()
    saved = stepped([{"params": [a, b], "lr": 0.5}, {"params": rest}])
    checkpoint.save(uri, saved)
    a, b, *rest = nn.DataParallel(model).named_parameters()
    fresh = torch.optim.Adam([{"params": rest[::-1]}, {"params": [b, a]}])

    checkpoint.load(uri, into=fresh)

    for parameter in model.parameters():
        assert_same(fresh.state[parameter], saved.state[parameter])
    assert fresh.param_groups[1]["lr"] == 0.5
    assert fresh.param_groups[1]["param_names"] == ["module.0.bias", "module.0.weight"]


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        (lambda m: list(m.parameters())[::-1], r"'state/0/exp_avg' is stored as \(4, 3\)"),
        (lambda m: list(m.parameters())[1:], r"groups of \[6\] parameters, not \[5\]"),
        (lambda m: m.named_parameters("net"), "only one side has '0.bias'"),
    ],
)
def test_another_optimizers_state_is_refused(uri, parameters, cause):
    checkpoint.save(uri, stepped(network().named_parameters()))
    fresh = torch.optim.Adam(parameters(network()))
    with pytest.raises(fsio.InvalidArgumentError, match=cause):
        checkpoint.load(uri, into=fresh)
    assert not fresh.state
