"""`into=` for a program's own stateful objects, and for wrappers of torch's."""

import collections
import dataclasses
import enum
import functools
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import fsio
from fsio import checkpoint
from tests.interop.test_torch_resuming import Holder, assert_same, network, stepped, used

pytestmark = pytest.mark.filterwarnings("ignore")

Transition = collections.namedtuple("Transition", "seen reward")
Split = enum.StrEnum("Split", "train test")
LARGE = (512, 512)


@dataclasses.dataclass(frozen=True, slots=True)
class Score:
    loss: float


@pytest.fixture
def uri(tmp_path):
    return tmp_path / "m"


def resumed(uri, saved, fresh):
    checkpoint.save(uri, saved)
    return checkpoint.load(uri, into=fresh)


def test_an_object_may_clear_its_tensor_before_it_copies(uri):
    class Replay(Holder):
        def load_state_dict(self, state):
            self.state[0].zero_().add_(state[0])

    fresh = resumed(uri, Replay([torch.ones(LARGE)]), Replay([torch.zeros(LARGE)]))
    assert_same(fresh.state, [torch.ones(LARGE)])


def test_tensors_that_a_new_object_shares_are_left_alone(uri):
    model, saved = nn.Linear(*LARGE), nn.Linear(*LARGE).state_dict()
    before, best = model.weight.detach().clone(), Holder(model.state_dict())
    best.model = model
    assert_same(resumed(uri, Holder(saved), best).state, saved)
    assert torch.equal(model.weight, before)


class Parts:
    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return {name: part.state_dict() for name, part in self.parts.items()}

    def load_state_dict(self, state):
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def test_the_model_in_an_object_is_filled_in_place(uri):
    checkpoint.save(uri, saved := Parts(model=nn.Linear(2048, 4096)))
    fresh = Parts(model=nn.Linear(2048, 4096))
    tracemalloc.start()
    checkpoint.load(uri, into=fresh)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < saved.parts["model"].weight.nbytes / 8
    assert_same(fresh.state_dict(), saved.state_dict())


def test_a_loader_in_an_object_is_not_asked(uri):
    class Loader(Holder):
        def __iter__(self):
            return iter(())

    saved, fresh = (Parts(model=network(), loader=Loader({"at": at})) for at in (3, 0))
    resumed(uri, saved, fresh)
    assert vars(fresh.parts["loader"]) == {"state": {"at": 3}, "asked": False}


@pytest.mark.parametrize(
    "state", [[Transition(torch.ones(2), 1.5), Score(2.0), torch.Size([2])], Score(1.0), None, 7]
)
def test_a_state_keeps_classes_that_the_new_object_has_none_of(uri, state):
    assert_same(resumed(uri, [Holder(state)], [Holder([])])[0].state, state)


def test_a_file_can_name_no_other_class(uri):
    class Pretender(dict):
        __module__, __qualname__ = "collections", "UserDict"

    assert_same(resumed(uri, Holder([Pretender(data={})]), Holder()).state, [{"data": {}}])


def test_tensors_keep_their_need_of_a_gradient(uri):
    state = [torch.ones(1, requires_grad=True), nn.Parameter(torch.ones(2)), torch.ones(3)]
    found = resumed(uri, Holder(state), Holder()).state
    assert_same(found, state)
    assert [tensor.requires_grad for tensor in found] == [True, True, False]


@pytest.mark.parametrize("name", ["m", "m.pt", "m.safetensors", "theirs.pt"])
def test_keys_that_are_objects(tmp_path, name):
    keys = [Split.train, Path("a/b"), torch.float16, (Split.test, 1)]
    keys += [np.int64(3), np.str_("c"), np.bool_(True)] * (name != "theirs.pt")
    state = {key: position for position, key in enumerate(keys)}
    if name == "theirs.pt":
        torch.save(state, tmp_path / name)
    else:
        checkpoint.save(tmp_path / name, state)
    assert_same(list(checkpoint.load(tmp_path / name, into=Holder()).state), keys)
    assert checkpoint.load(tmp_path / name, into=dict.fromkeys(keys, 0)) == state
    if name == "m.pt":
        assert list(torch.load(tmp_path / name)) == list(map(str, keys))


def test_a_dict_with_a_state_of_its_own(uri):
    class Counts(Holder, dict):
        pass

    assert resumed(uri, Counts({"total": 5}), Counts({})).state == {"total": 5}


def test_a_module_whose_own_method_was_replaced(uri):
    saved, fresh = network()[:2], network()
    fresh.load_state_dict = functools.partial(fresh.load_state_dict, strict=False)
    assert_same(resumed(uri, saved, fresh)[:2].state_dict(), saved.state_dict())


def on_meta():
    with torch.device("meta"):
        return network()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2)),
        lambda: nn.Sequential(*map(checkpoint_wrapper, network())),
        on_meta,
    ],
)
def test_the_optimizer_of_a_lazy_wrapped_or_meta_model(uri, make):
    model, new = used(network()), make()
    saved, fresh = stepped(model.named_parameters()), torch.optim.Adam(new.named_parameters())
    resumed(uri, [model, saved], [new, fresh])
    assert_same(
        [fresh.state[p] for p in new.parameters()], [saved.state[p] for p in model.parameters()]
    )


def test_an_optimizer_is_never_left_on_the_meta_device(uri):
    with pytest.raises(fsio.InvalidArgumentError, match="meta device"):
        resumed(uri, stepped(network().parameters()), torch.optim.Adam(on_meta().parameters()))


@pytest.mark.parametrize("shows_groups", [False, True])
def test_an_optimizer_that_only_wraps_another(uri, shows_groups):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict
            if shows_groups:
                self.param_groups = inner.param_groups

    saved, fresh = stepped(network().parameters()), torch.optim.Adam(network().parameters())
    resumed(uri, Wrapper(saved), Wrapper(fresh))
    assert_same(fresh.state_dict(), saved.state_dict())


@pytest.mark.parametrize("name", ["m", "m.pt", "m.safetensors"])
def test_a_state_may_be_one_array(tmp_path, name):
    states = {"a/b": torch.rand(3, requires_grad=True), "n": np.arange(3), "r": bytearray(b"\0a")}
    saved = {"all": {key: Holder(state) for key, state in states.items()}}
    fresh = resumed(tmp_path / name, saved, {"all": {key: Holder(None) for key in states}})["all"]
    assert torch.equal(fresh["a/b"].state, states["a/b"]) and fresh["a/b"].state.requires_grad
    np.testing.assert_array_equal(fresh["n"].state, states["n"], strict=True)
    assert repr(fresh["r"].state) == repr(states["r"])
    if name == "m.pt":
        assert repr(torch.load(tmp_path / name)["all"]["r"]) == repr(states["r"])


def test_an_old_scheduler_that_pickled_its_own_method(tmp_path):
    def run():
        optimizer = torch.optim.Adam(nn.Linear(2, 2).parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 20)
        return {"optimizer": optimizer, "schedule": schedule}

    saved, fresh = run(), run()
    for _ in range(5):
        saved["schedule"].step()
    old = {name: owner.state_dict() for name, owner in saved.items()}
    old["schedule"]["anneal_func"] = saved["schedule"].get_last_lr
    torch.save(old, tmp_path / "m.pt")
    checkpoint.load(tmp_path / "m.pt", into=fresh)
    assert_same(fresh["schedule"].state_dict(), saved["schedule"].state_dict())
