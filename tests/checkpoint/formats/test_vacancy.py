import pytest

import fsio
from fsio import checkpoint, store
from fsio.checkpoint.formats.vacancy import require_store, require_vacant


def put(folder, *paths):
    for path in paths:
        store.make_parents(f"{folder}/{path}")
        fsio.write_bytes(f"{folder}/{path}", b"x")


@pytest.mark.parametrize(
    "path",
    [
        "checkpoint-500/pytorch_model.bin",
        "checkpoint-500/anything",
        "1200/_CHECKPOINT_METADATA",
        "1200/default/d/manifest.ocdbt",
        "__0_0.distcp",
        "30/.metadata",
        "lightning_logs/version_3/checkpoints/epoch=1-step=9.ckpt",
        "global_step70/mp_rank_00_model_states.pt",
        "checkpoint_300",
        "0007.pt",
        "last.pth",
        "export.onnx",
        "old.ckpt-00000-of-00002",
        "step-9.safetensors",
        "state_9.pkl",
        "out/model.ckpt-9.data-00000-of-00001",
    ],
)
def test_a_checkpoint_of_any_tool_fills_a_folder(memory_uri, path):
    put(memory_uri, "train.log", path)
    with pytest.raises(fsio.FailedPreconditionError, match="its own path"):
        require_vacant(memory_uri)


def test_logs_configs_data_and_unfinished_saves_do_not(any_uri):
    put(any_uri, "config.json", "logs/events.out.tfevents.1", "train_data.pt", "tokenizer.model")
    put(any_uri, "samples/10.png", "a-1.data-00000-of-00001", "a-1.index.fsio-tmp-0")
    assert require_vacant(any_uri) is require_vacant(f"{any_uri}/not/yet") is None


def test_data_without_its_index_is_damage(tmp_path):
    put(tmp_path, "a.data-00000-of-00001")
    with pytest.raises(fsio.DataLossError, match="index"):
        require_vacant(str(tmp_path))


@pytest.mark.parametrize("path", ["file", "file/run", "link", "link/run"])
def test_a_file_or_a_dangling_link_is_in_the_way(tmp_path, path):
    put(tmp_path, "file")
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    with pytest.raises(fsio.FailedPreconditionError):
        require_vacant(f"{tmp_path}/{path}")


@pytest.mark.parametrize("check", [require_store, require_vacant])
@pytest.mark.parametrize("fixture", ["s3_uri", "gcs_uri"])
def test_a_missing_bucket_is_not_an_empty_one(request, fixture, check):
    scheme = request.getfixturevalue(fixture).partition(":")[0]
    with pytest.raises(fsio.FailedPreconditionError, match="does not exist"):
        check(f"{scheme}://never-made/run")


def test_the_search_is_bounded(memory_uri):
    put(memory_uri, *(f"logs{i}/a/b.txt" for i in range(300)))
    before = fsio.metrics()["memory"]["requests"]
    require_vacant(memory_uri)
    assert fsio.metrics()["memory"]["requests"] - before < 60


def test_a_step_is_found_among_many_other_folders(memory_uri):
    put(memory_uri, "checkpoint-500/anything", *(f"eval_{n}/log" for n in range(200)))
    with pytest.raises(fsio.FailedPreconditionError, match="checkpoint-500"):
        require_vacant(memory_uri)


def test_a_link_to_an_unmounted_disk_may_hide_steps(tmp_path):
    (tmp_path / "notes").symlink_to("/no/such/disk")
    require_vacant(str(tmp_path))
    (tmp_path / "checkpoints").symlink_to("/no/such/disk")
    with pytest.raises(fsio.FailedPreconditionError, match="mend or remove"):
        require_vacant(str(tmp_path))


def test_so_may_a_folder_that_cannot_be_listed(memory_uri, monkeypatch):
    def entries(uri, listed=store.entries):
        if uri != f"{memory_uri}/":
            raise fsio.PermissionDeniedError("denied", uri)
        return listed(uri)

    put(memory_uri, "lost+found/x")
    monkeypatch.setattr(store, "entries", entries)
    require_vacant(memory_uri)
    put(memory_uri, "checkpoint-500/x")
    with pytest.raises(fsio.PermissionDeniedError):
        require_vacant(memory_uri)


def test_only_a_manager_is_told_to_start_afresh(memory_uri):
    put(memory_uri, "1000/_CHECKPOINT_METADATA")
    with pytest.raises(fsio.FailedPreconditionError, match=r"'1000/.*list_steps"):
        checkpoint.load(memory_uri)
    with pytest.raises(fsio.FailedPreconditionError, match="start afresh"):
        checkpoint.Manager(memory_uri).restore()
