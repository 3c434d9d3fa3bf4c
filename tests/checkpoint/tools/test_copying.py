import functools
import itertools
import os

import numpy as np
import pytest

import fsio
from fsio import checkpoint, store
from fsio.checkpoint.tools import copying
from fsio.checkpoint.tools.copying import copy_folder
from fsio.cli.app import main
from fsio.plugins.local import LocalFileSystem
from tests.support.runs import fill

KINDS = {
    "bundle": ("model", {}),
    "file": ("model.npz", {}),
    "set": ("model.safetensors", {"max_shard_size": 16}),
}


@pytest.fixture(params=KINDS)
def save(request):
    """Saves three tensors of one number, as each kind of checkpoint, and gives the URI."""
    name, options = KINDS[request.param]

    def run(folder, n):
        checkpoint.save(f"{folder}/{name}", dict.fromkeys("abc", n), overwrite=True, **options)
        return f"{folder}/{name}"

    return run


def value(uri):
    """The one number that every tensor holds, or None if there is no checkpoint."""
    try:
        (number,) = set(checkpoint.load(uri).values())
    except fsio.NotFoundError:
        return None
    return number


def contents(folder):
    return {name: fsio.read_bytes(f"{folder}/{name}") for name in fsio.listdir(folder)}


def test_a_copy_has_the_same_files(tmp_path, any_uri, save):
    source = save(tmp_path / "from", 1)
    seen = []
    target = f"{any_uri}/to/{os.path.basename(source)}"
    copying.copy(source, target, progress=lambda *counts: seen.append(counts))
    copies, originals = contents(f"{any_uri}/to"), contents(tmp_path / "from")
    if not store.capabilities_at(f"{any_uri}/file").conditional_writes:  # The names are a claim's.
        copies, originals = (
            [content for name, content in sorted(files.items()) if ".index" not in name]
            for files in (copies, originals)
        )
    assert copies == originals
    assert seen


def test_a_move_renames_every_file_and_leaves_none(any_uri, save):
    source = save(f"{any_uri}/from", 1)
    target = source.replace("from/model", "to/best")
    copying.move(source, target)
    assert value(target) == 1
    assert fsio.glob(f"{any_uri}/from/*") == []
    assert all(name.startswith("best") for name in fsio.listdir(f"{any_uri}/to"))


def test_replacing_needs_leave_and_clears_the_old_files(any_uri, save):
    source, target = save(f"{any_uri}/from", 1), save(f"{any_uri}/to", 2)
    for transfer in copying.copy, copying.move:
        with pytest.raises(fsio.AlreadyExistsError):
            transfer(source, target)
    assert (value(source), value(target)) == (1, 2)
    copying.copy(source, target, overwrite=True)
    assert value(target) == 1
    assert len(fsio.listdir(f"{any_uri}/to")) == len(fsio.listdir(f"{any_uri}/from"))


def each_step(monkeypatch, check):
    """Calls `check` after every change to a store: what it sees is what a crash would leave."""

    def checked(change, *arguments, **options):
        result = change(*arguments, **options)
        check()
        return result

    for name in "put", "copy", "delete":
        monkeypatch.setattr(store, name, functools.partial(checked, getattr(store, name)))


@pytest.mark.parametrize("old", [None, 2])
def test_a_move_stopped_anywhere_leaves_whole_checkpoints(tmp_path, monkeypatch, save, old):
    source = save(tmp_path / "from", 1)
    target = save(tmp_path / "to", old) if old else source.replace("/from/", "/to/")
    states = []
    each_step(monkeypatch, lambda: states.append((value(source), value(target))))
    copying.move(source, target, overwrite=True)
    distinct = [state for state, _ in itertools.groupby([(1, old), *states])]
    assert distinct == [(1, old), (1, 1), (None, 1)]


@pytest.mark.parametrize("old", [None, 2])
def test_a_folder_copy_stopped_anywhere_leaves_whole_checkpoints(tmp_path, monkeypatch, save, old):
    source = save(tmp_path / "from/deep", 1)
    target = save(tmp_path / "to/deep", old) if old else source.replace("/from/", "/to/")
    (tmp_path / "from/empty").mkdir()
    (tmp_path / "from/notes.txt").write_text("notes")
    states = set()

    def note_state():
        try:
            states.add(value(target))
        except fsio.DataLossError as error:  # Half a copy must not read as a run with no steps.
            assert old is None and "file is missing" in str(error)

    each_step(monkeypatch, note_state)
    copy_folder(str(tmp_path / "from"), str(tmp_path / "to"), overwrite=True)
    assert states <= {old, 1} and value(target) == 1
    assert fsio.listdir(tmp_path / "to") == ["deep", "empty", "notes.txt"]


def test_a_folder_copy_refuses_before_it_writes(tmp_path):
    for name in "from/a", "from/z", "to/z":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    with pytest.raises(fsio.AlreadyExistsError):
        copy_folder(str(tmp_path / "from"), str(tmp_path / "to"))
    with pytest.raises(fsio.InvalidArgumentError, match="into itself"):
        copy_folder(str(tmp_path / "from"), str(tmp_path / "from/inner"))
    assert contents(tmp_path / "to") == {"z": b"to/z"}


def test_a_move_onto_itself_by_another_name_loses_nothing(tmp_path, save):
    source = save(tmp_path / "from", 1)
    (tmp_path / "link").symlink_to(tmp_path / "from")
    for target in source, source.replace("/from/", "/link/"):
        with pytest.raises(fsio.Error):
            copying.move(source, target, overwrite=True)
        assert value(source) == 1


def test_a_move_of_links_gives_files_that_still_open(tmp_path, save):
    source = save(tmp_path / "blobs", 1).replace("/blobs/", "/snapshots/main/")
    (links := tmp_path / "snapshots/main").mkdir(parents=True)
    for name in os.listdir(tmp_path / "blobs"):
        (links / name).symlink_to(f"../../blobs/{name}")
    copying.move(source, target := source.replace("/snapshots/main/", "/far/away/"))
    assert value(target) == 1 and os.listdir(links) == []


def test_the_graph_goes_along_and_a_stale_one_does_not_stay(tmp_path):
    for name in "with", "without", "with-1":
        checkpoint.save(tmp_path / name, {"w": np.ones(2)})
    (tmp_path / "with.meta").write_text("graph")
    copying.move(tmp_path / "with", tmp_path / "new")
    assert (tmp_path / "new.meta").read_text() == "graph"
    assert not list(tmp_path.glob("with.*")) and checkpoint.verify(tmp_path / "with-1").ok
    copying.copy(tmp_path / "without", tmp_path / "new", overwrite=True)
    assert not (tmp_path / "new.meta").exists()


def test_a_checkpoint_with_a_missing_shard_is_not_moved(tmp_path):
    checkpoint.save(tmp_path / "model", {"w": np.ones(2)})
    (tmp_path / "model.data-00000-of-00001").unlink()
    with pytest.raises(fsio.DataLossError):
        copying.move(tmp_path / "model", tmp_path / "new")
    assert os.listdir(tmp_path) == ["model.index"]


def test_a_copy_does_not_pretend_to_change_the_format(tmp_path):
    checkpoint.save(tmp_path / "model", {"w": np.ones(2)})
    with pytest.raises(fsio.InvalidArgumentError, match="use convert"):
        copying.copy(tmp_path / "model", tmp_path / "model.safetensors")


def test_only_a_checkpoints_own_name_is_a_prefix(tmp_path):
    checkpoint.save(tmp_path / "model", 1)
    for name in "reads.bam", "reads.bam.index", "photo.png", "photo.png.meta":
        (tmp_path / name).write_text("something else")
    names = ["model", "model.index", "model.meta", "mod", "reads.bam", "photo.png", ""]
    assert [name for name in names if copying.is_prefix(f"{tmp_path}/{name}")] == ["model"]


@pytest.mark.parametrize("refusal", [fsio.UnimplementedError, fsio.PermissionDeniedError])
def test_a_source_needs_no_listing(tmp_path, save, refusal):
    class Unlisted(LocalFileSystem):
        def list(self, path, prefix=""):
            raise refusal("no listings")

    fsio.register("unlisted", Unlisted)
    name = os.path.basename(source := save(tmp_path / "from", 1))
    (tmp_path / "from/notes.txt").write_text("mine")
    assert (
        main(
            [
                "cp",
                f"unlisted://{source}",
                f"unlisted://{tmp_path}/from/notes.txt",
                f"{tmp_path}/to/",
            ]
        )
        == 0
    )
    copying.copy(f"unlisted://{source}", tmp_path / "again" / name)
    assert value(tmp_path / "to" / name) == value(tmp_path / "again" / name) == 1


@pytest.mark.parametrize("end", ["/", "/x.index", "/x.fsio-tmp-0"])
def test_a_copy_takes_no_name_that_a_save_would_not(memory_uri, save, end):
    with pytest.raises(fsio.InvalidArgumentError):
        copying.copy(save(f"{memory_uri}/from", 1), f"{memory_uri}/to{end}")


def test_a_run_is_not_copied_under_a_later_step(tmp_path):
    short, long = str(tmp_path / "short"), str(tmp_path / "long")
    fill(short, [1, 2])
    fill(long, [1, 2, 3])
    with pytest.raises(fsio.FailedPreconditionError, match="later step"):
        copy_folder(short, long, overwrite=True)
    copy_folder(long, short, overwrite=True)
    assert checkpoint.load(short)["step"] == 3
