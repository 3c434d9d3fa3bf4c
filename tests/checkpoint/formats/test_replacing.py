"""A save, a copy or a removal touches only what it was asked to, and keeps it as private."""

import itertools
import json
import os
import shutil
import threading

import numpy as np
import pytest
import safetensors.numpy

import fsio
from fsio import checkpoint, registry, store
from fsio.checkpoint.tools import copying
from fsio.cli import main
from tests.support.crashes import CrashingFileSystem, interrupted
from tests.support.formats import WRITTEN
from tests.support.v1 import v1_file

WAYS = {"bundle": ("m", {}), **WRITTEN}
every_way = pytest.mark.parametrize(("name", "options"), WAYS.values(), ids=WAYS)
SHAPES = {
    "file": {},
    "set": {"max_shard_size": 8},
    "bundle": {"format": "tf-bundle"},
}


def pair(number):
    return {"a": number, "b": number}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def link_all(source, folder):
    folder.mkdir(parents=True)
    for path in source.iterdir():
        (folder / path.name).symlink_to(os.path.relpath(path, folder))


REPLACERS = {
    "save": lambda new, old, options: checkpoint.save(old, pair(2), overwrite=True, **options),
    "convert": lambda new, old, options: checkpoint.convert(new, old, overwrite=True, **options),
    "copy": lambda new, old, _: copying.copy(new, old, overwrite=True),
    "move": lambda new, old, _: copying.move(new, old, overwrite=True),
    "cp": lambda new, old, _: main(["cp", str(new), str(old), "--overwrite"]),
    "mv": lambda new, old, _: main(["mv", str(new), str(old), "--overwrite"]),
    "cp -r": lambda new, old, _: main(
        ["cp", "-r", f"{new.parent}/.", str(old.parent), "--overwrite"]
    ),
}
every_replacer = pytest.mark.parametrize("replace", REPLACERS.values(), ids=REPLACERS)


@every_way
@every_replacer
def test_links_are_replaced_and_their_targets_are_not(tmp_path, name, options, replace):
    checkpoint.save(tmp_path / "blobs" / name, pair(1), **options)
    checkpoint.save(tmp_path / "new" / name, pair(2), **options)
    link_all(tmp_path / "blobs", tmp_path / "links")
    before = contents(tmp_path / "blobs")
    replace(tmp_path / "new" / name, tmp_path / "links" / name, options)
    assert contents(tmp_path / "blobs") == before
    assert checkpoint.load(tmp_path / "links" / name) == pair(2)
    assert not any(path.is_symlink() for path in (tmp_path / "links").iterdir())


@every_way
def test_links_that_lead_nowhere_are_damage_and_can_be_replaced(tmp_path, name, options):
    checkpoint.save(tmp_path / "blobs" / name, pair(1), **options)
    link_all(tmp_path / "blobs", tmp_path / "links")
    shutil.rmtree(tmp_path / "blobs")
    for spelling in (tmp_path / "links" / name, tmp_path / "links"):
        with pytest.raises(fsio.DataLossError, match="leads nowhere"):
            checkpoint.load(spelling)
    with pytest.raises(fsio.AlreadyExistsError):
        checkpoint.save(tmp_path / "links" / name, pair(2), **options)
    checkpoint.save(tmp_path / "links" / name, pair(2), overwrite=True, **options)
    assert checkpoint.load(tmp_path / "links") == pair(2)
    assert not (tmp_path / "blobs").exists()


@pytest.mark.parametrize("alias", [os.symlink, shutil.copy])
@pytest.mark.parametrize("after", [*SHAPES, "removed"])
def test_a_second_index_does_not_own_the_shards_that_it_lists(tmp_path, alias, after):
    checkpoint.save(tmp_path / "step.safetensors", pair(1), max_shard_size=8)
    alias(tmp_path / "step.safetensors.index.json", tmp_path / "best.safetensors.index.json")
    if after == "removed":
        checkpoint.remove(tmp_path / "best.safetensors")
    else:
        checkpoint.save(tmp_path / "best.safetensors", pair(2), overwrite=True, **SHAPES[after])
        assert checkpoint.load(tmp_path / "best.safetensors") == pair(2)
    assert checkpoint.load(tmp_path / "step.safetensors") == pair(1)


@every_replacer
@pytest.mark.parametrize(("before", "after"), list(itertools.product(SHAPES, repeat=2)))
def test_an_overwrite_is_as_private_and_leaves_nothing_old(tmp_path, before, after, replace):
    old, new = tmp_path / "old/m.safetensors", tmp_path / "new/m.safetensors"
    checkpoint.save(old, pair(1), **SHAPES[before])
    checkpoint.save(new, pair(2), **SHAPES[after])
    count = len(contents(new.parent))
    group = 12345 if os.geteuid() == 0 else os.getegid()
    for path in old.parent.iterdir():
        path.chmod(0o640)
        os.chown(path, -1, group)
    replace(new, old, SHAPES[after])
    assert checkpoint.load(old) == checkpoint.load(old.parent) == pair(2)
    rights = [(path.stat().st_mode & 0o777, path.stat().st_gid) for path in old.parent.iterdir()]
    assert rights == [(0o640, group)] * count


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("overwrite", [False, True])
def test_another_tools_shards_with_no_index_stay(tmp_path, shape, overwrite):
    for number in (1, 2):
        file = tmp_path / f"m-0000{number}-of-00002.safetensors"
        safetensors.numpy.save_file({f"t{number}": np.ones(2)}, file)
    theirs = contents(tmp_path)
    if "max_shard_size" in shape and not overwrite:
        with pytest.raises(fsio.AlreadyExistsError):
            checkpoint.save(tmp_path / "m.safetensors", pair(1), **shape)
    else:
        for number in (1, 2):
            uri = tmp_path / "m.safetensors"
            checkpoint.save(uri, pair(number), overwrite=overwrite or number > 1, **shape)
        assert checkpoint.load(uri) == pair(2)
        checkpoint.remove(uri)
    assert contents(tmp_path) == theirs


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("train", ["train-00000-of-00002", "train-00001-of-00002"]),
        ("m", ["m.index.json", "m.meta", "m"]),
        ("m.npz", ["m.npz.index", "m.npz.meta", "m.npz.index.json"]),
        ("checkpoint", ["checkpoint"]),
    ],
)
def test_other_programs_files_outlive_an_overwrite(tmp_path, name, others):
    for other in others:
        (tmp_path / other).write_text(json.dumps({"records": [1, 2, 3] * 30}))
    theirs = contents(tmp_path)
    for number in (1, 2):
        checkpoint.save(tmp_path / name, pair(number), overwrite=True)
    assert checkpoint.load(tmp_path / name) == pair(2)
    assert theirs.items() <= contents(tmp_path).items()


def test_another_programs_index_is_never_replaced(tmp_path):
    (tmp_path / "vectors.index").write_bytes(b"IxF2" * 100)
    with pytest.raises(fsio.FailedPreconditionError, match="another program"):
        checkpoint.save(tmp_path / "vectors", 1, overwrite=True)
    assert contents(tmp_path) == {"vectors.index": b"IxF2" * 100}


def test_v1_shards_have_their_name(tmp_path):
    (tmp_path / "m-00000-of-00001").write_bytes(v1_file({"w": ((1,), {None: [1]})}))
    with pytest.raises(fsio.AlreadyExistsError):
        checkpoint.save(tmp_path / "m", 2)
    checkpoint.convert(tmp_path / "m", tmp_path / "m", overwrite=True)
    assert sorted(contents(tmp_path)) == ["m.data-00000-of-00001", "m.index"]


TAKERS = {
    "copy": copying.copy,
    "move": copying.move,
    "cp": lambda source, target: main(["cp", str(source), str(target)]),
    "mv": lambda source, target: main(["mv", str(source), target]),
    "cp -r": lambda source, target: main(["cp", "-r", str(source.parent), f"{target}/"]),
}


@every_way
@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_a_copy_takes_nothing_from_outside_its_folder(tmp_path, memory_uri, name, options, take):
    for folder in ("private", "upload"):
        checkpoint.save(tmp_path / folder / name, pair(1), **options)
    for path in sorted((tmp_path / "upload").iterdir()):
        path.rename(tmp_path / "aside")
        path.symlink_to(f"../private/{path.name}")
        try:
            assert take(tmp_path / "upload" / name, f"{memory_uri}/{name}") == 2
        except fsio.PermissionDeniedError as error:
            assert error.uri == str(path)
        except fsio.DataLossError as error:
            assert "different saves" in str(error)
        assert fsio.listdir(memory_uri) == []
        (tmp_path / "aside").replace(path)


@every_way
@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
def test_a_hub_cache_is_copied(tmp_path, memory_uri, name, options, take):
    checkpoint.save(tmp_path / "blobs" / name, pair(1), **options)
    link_all(tmp_path / "blobs", tmp_path / "snapshots/main")
    take(tmp_path / "snapshots/main" / name, f"{memory_uri}/{name}")
    copies = [f"{memory_uri}/{name}", f"{memory_uri}/{name}/main/{name}"]
    assert checkpoint.load(copies[fsio.isdir(copies[0])]) == pair(1)
    assert checkpoint.load(tmp_path / "blobs" / name) == pair(1)


def test_convert_passes_on_no_shard_from_outside(tmp_path):
    checkpoint.save(tmp_path / "private.safetensors", {"a": 1})
    (tmp_path / "upload").mkdir()
    (tmp_path / "upload/s.safetensors").symlink_to("../private.safetensors")
    (tmp_path / "upload/m.safetensors.index.json").write_text(
        '{"weight_map": {"a": "s.safetensors"}}'
    )
    with pytest.raises(fsio.PermissionDeniedError, match="outside its folder"):
        checkpoint.convert(tmp_path / "upload/m.safetensors", tmp_path / "public.npz")


class Pausing(CrashingFileSystem):
    """Stops before each call whose number is in `stops`, and lets the other writer go on."""

    def __init__(self, folder, stops, turn):
        super().__init__(folder, at=float("inf"))
        self._stops, self._turn = stops, turn

    def call(self, action):
        if self.calls in self._stops:
            self._turn()
        return super().call(action)


def race(folder, first, second, first_stop, second_stop):
    """The first runs to its stop, the second to its own, and then each finishes in that order."""
    go, stopped, finished = threading.Event(), threading.Event(), []

    def save(scheme, number, options):
        try:
            checkpoint.save(f"{scheme}://m.safetensors", pair(number), overwrite=True, **options)
            finished.append(number)
        except fsio.AbortedError:
            pass
        finally:
            stopped.set()

    thread = threading.Thread(target=save, args=("second", 2, second))
    one = Pausing(folder, {first_stop}, lambda: (thread.start(), stopped.wait()))
    two = Pausing(folder, {second_stop}, lambda: (stopped.set(), go.wait()))
    registry.register("first", lambda: one)
    registry.register("second", lambda: two)
    save("first", 1, first)
    go.set()
    if thread.ident:
        thread.join()
    return finished, one.calls, two.calls


@pytest.mark.parametrize("before", SHAPES)
@pytest.mark.parametrize(
    ("first", "second"), [("file", "set"), ("set", "file"), ("file", "bundle")]
)
@pytest.mark.deep("set")
def test_racing_saves_of_two_shapes_leave_one_whole(memory_uri, before, first, second):
    uri = f"{memory_uri}/m.safetensors"
    for first_stop in itertools.count():
        for second_stop in itertools.count(first_stop % 3, 3):
            checkpoint.save(uri, pair(0), **SHAPES[before])
            finished, *calls = race(
                memory_uri, SHAPES[first], SHAPES[second], first_stop, second_stop
            )
            assert checkpoint.load(uri) in map(pair, finished), (first_stop, second_stop)
            fsio.rmtree(memory_uri)
            if calls[1] <= second_stop:
                break
        if calls[0] <= first_stop:
            break


@every_way
def test_a_killed_first_save_or_removal_is_absence_and_a_lost_head_is_not(file_uri, name, options):
    uri = f"{file_uri}/run/{name}"

    def save_and_remove(root):
        checkpoint.save(f"{root}run/{name}", pair(1), **options)
        checkpoint.remove(f"{root}run/{name}")

    for _ in interrupted(file_uri, save_and_remove):
        for spelling in (uri, f"{file_uri}/run"):
            try:
                assert checkpoint.load(spelling) == pair(1)
            except fsio.NotFoundError:
                checkpoint.save(uri, pair(1), **options)
        checkpoint.remove(uri)
        assert fsio.listdir(f"{file_uri}/run") == []
    checkpoint.save(uri, pair(1), **options)
    for head in fsio.glob(f"{uri}.index*"):
        fsio.remove(head)
        for spelling in (uri, head, f"{file_uri}/run"):
            with pytest.raises(fsio.DataLossError, match="missing"):
                checkpoint.load(spelling)


@every_way
@pytest.mark.parametrize("size", [1000, 3_000_000])
def test_an_array_that_changes_mid_save_never_ruins_it(tmp_path, monkeypatch, name, options, size):
    """The array changes whenever a checksum has been taken, and before each write."""
    array = np.zeros(size, np.float32)
    checkpoint.save(tmp_path / name, {"a": array, "b": 1}, **options)

    def after_change(write):
        return lambda *arguments: (np.add(array, 1, out=array), write(*arguments))[1]

    monkeypatch.setattr(store, "put", after_change(store.put))
    monkeypatch.setattr(store._Upload, "write", after_change(store._Upload.write))
    try:
        checkpoint.save(tmp_path / name, {"a": array, "b": 2}, overwrite=True, **options)
    except fsio.AbortedError:
        assert checkpoint.load(tmp_path / name)["b"] == 1
    else:
        assert checkpoint.load(tmp_path / name)["b"] == 2


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    checkpoint.save("~/a", pair(1))
    checkpoint.save_async("~/b.npz", pair(1)).result()
    checkpoint.convert("~/a", "~/c.h5")
    copying.move("~/a", "~/d")
    assert main(["cp", "~/b.npz", "~/e.npz"]) == main(["inspect", "~/"]) == 0
    with checkpoint.Manager("~/run") as manager:
        manager.save(1, pair(1))
    for name in ("b.npz", "c.h5", "d", "e.npz", "run"):
        assert checkpoint.diff(f"~/{name}", tmp_path / "home/d").equal
    assert os.listdir(tmp_path) == ["home"]
