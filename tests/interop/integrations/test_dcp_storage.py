"""DCP's storage in one process, against `FileSystemWriter` and its reader."""

import argparse
import dataclasses
import io
import os
import pickle
import threading

import numpy as np
import pytest

import fsio
from fsio import checkpoint

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
storage = pytest.importorskip("fsio.integrations.dcp")
Reader, Writer = storage.StorageReader, storage.StorageWriter
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WRITERS = pytest.mark.parametrize("writer", [Writer, dcp.FileSystemWriter])


class Counter:
    def __init__(self, count):
        self.count = count


class Maker:
    def __init__(self, path):
        os.mkdir(path)


class Trap:
    def __init__(self, path, maker=os.mkdir):
        self.call = maker, (str(path),)

    def __reduce__(self):
        return self.call


def tensors(fill):
    tied = torch.full((3, 2), float(fill))
    odd = {"bool": tied.bool(), "half": tied.bfloat16().t(), "none": torch.empty(0, 2)}
    return {"a": tied, "b": tied, "odd": odd, "list": [torch.tensor(fill), {"lr": fill / 2}]}


@WRITERS
def test_values_of_any_kind_come_back(writer, tmp_path):
    values = {"none": None, "type": torch.half, "set": {1}, "args": argparse.Namespace(a=1)}
    values |= {"blob": os.urandom(5 << 20), "indices": list(range(60_000))}
    others = {"array": np.arange(3), "counter": Counter(4), "pair": (torch.ones(2), "x")}
    dcp.async_save(tensors(3) | values | others, storage_writer=writer(tmp_path)).result()
    state = tensors(0) | dict.fromkeys([*values, *others])
    dcp.load(state, storage_reader=Reader(), checkpoint_id=tmp_path)
    torch.testing.assert_close({name: state[name] for name in tensors(3)}, tensors(3))
    assert {name: (type(state[name]), state[name]) for name in values} == {
        name: (type(value), value) for name, value in values.items()
    }
    assert state["array"].tolist() == [0, 1, 2] and state["counter"].count == 4
    assert state["pair"][0].equal(torch.ones(2))

    tree = checkpoint.load(tmp_path)
    assert (tree["list"], tree["set"], tree["blob"]) == ([3, {"lr": 1.5}], {1}, values["blob"])
    assert tree["counter"].state == {"count": 4}


@WRITERS
def test_planners_of_ones_own(writer, tmp_path):
    class Saving(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            return plans, dataclasses.replace(metadata, planner_data={"scale": [2]})

        def transform_object(self, item, value):
            return io.BytesIO(value.encode()) if isinstance(value, str) else value.double() / 2

    class Loading(dcp.DefaultLoadPlanner):
        buffer = torch.empty(4)

        def load_bytes(self, item, value):
            self.original_state_dict[item.dest_index.fqn] = value.read().decode()

        def resolve_tensor(self, item):
            return self.buffer

        def commit_tensor(self, item, tensor):
            scaled = tensor * self.metadata.planner_data["scale"][0]
            self.state_dict[item.dest_index.fqn].copy_(scaled)

    saved = {"x": {"a": torch.ones(4), "b": torch.arange(4.0)}, "name": "run"}
    dcp.save(saved, storage_writer=writer(tmp_path), planner=Saving())
    state = {"x": {"a": torch.zeros(4), "b": torch.zeros(4)}, "name": ""}
    dcp.load(state, storage_reader=Reader(tmp_path), planner=Loading())
    torch.testing.assert_close(state["x"], saved["x"])
    assert state["name"] == "run"


def test_the_last_writer_wins_whichever_it_is(tmp_path):
    for fill, writer in enumerate([dcp.FileSystemWriter, Writer, Writer] * 2):
        dcp.save(tensors(fill), storage_writer=writer(tmp_path))
        dcp.load(state := {"a": torch.empty(3, 2).half()}, storage_reader=Reader(tmp_path))
        assert state["a"][0, 0] == checkpoint.load(tmp_path)["a"][0, 0] == fill
    assert len(os.listdir(tmp_path)) == 2


def test_the_tensors_of_any_checkpoint(memory_uri):
    checkpoint.save(f"{memory_uri}/m.safetensors", {"model": {"w": torch.ones(2)}, "note": "x"})
    for uri in (memory_uri, f"{memory_uri}/m.safetensors"):
        dcp.load(state := {"model": {"w": torch.zeros(2)}}, storage_reader=Reader(uri))
        assert state["model"]["w"].tolist() == [1, 1]
    with pytest.raises(fsio.NotFoundError):
        Reader(f"{memory_uri}/absent").read_metadata()


@WRITERS
def test_damage_is_an_error(writer, tmp_path):
    dcp.save({"w": torch.ones(9000)}, storage_writer=writer(tmp_path))
    data = max(tmp_path.iterdir(), key=os.path.getsize)
    sound = data.read_bytes()
    for damaged in (sound[:9000] + b"\1" + sound[9001:], sound[:9000]):
        data.write_bytes(damaged)
        with pytest.raises(dcp.CheckpointException, match=data.name):
            dcp.load({"w": torch.ones(9000)}, storage_reader=Reader(tmp_path))


@WRITERS
@pytest.mark.parametrize("maker", [os.mkdir, Maker])
def test_a_pickle_runs_only_with_leave(writer, maker, tmp_path):
    folder, sign = tmp_path / "step", tmp_path / "ran"
    dcp.save({"x": Trap(sign, maker)}, storage_writer=writer(folder))
    with pytest.raises(dcp.CheckpointException, match=f"would run .*{maker.__name__}"):
        dcp.load({"x": 0}, storage_reader=Reader(folder))
    assert not sign.exists()
    dcp.load({"x": 0}, storage_reader=Reader(folder, weights_only=False))
    sign.rmdir()
    (folder / ".metadata").write_bytes(pickle.dumps(Trap(sign)))
    with pytest.raises(fsio.PermissionDeniedError):
        Reader(folder).read_metadata()
    assert not sign.exists()


def test_one_writer_serves_saves_that_overlap(tmp_path):
    writer, both_held = pickle.loads(pickle.dumps(Writer())), threading.Barrier(2, timeout=60)
    planned, finish = threading.Semaphore(0), writer.finish

    def held_finish(**given):
        planned.release()
        both_held.wait()
        finish(**given)

    writer.finish, saves = held_finish, []
    for fill in (1, 2):
        place = tmp_path / str(fill)
        saves.append(dcp.async_save(tensors(fill), storage_writer=writer, checkpoint_id=place))
        assert planned.acquire(timeout=60)
    for fill, save in enumerate(saves, 1):
        save.result()
        assert checkpoint.load(tmp_path / str(fill))["a"][0, 0] == fill
