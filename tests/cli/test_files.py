from pathlib import Path

import pytest

import fsio
from fsio import checkpoint

FILES = ["model.data-00000-of-00001", "model.index"]


def test_a_prefix_is_copied_listed_moved_and_removed_as_one_thing(fsio_, model, any_uri):
    fsio_("cp", model, f"{any_uri}/a/")
    files = fsio_("ls", f"{any_uri}/a").out.split()
    assert [name.partition("-of-")[0] for name in files] == ["model.data-00000", "model.index"]
    size = sum(len(fsio.read_bytes(f"{any_uri}/a/{name}")) for name in files)
    assert fsio_("stat", f"{any_uri}/a/model", "--json").json["size"] == size
    assert "--overwrite" in fsio_("cp", model, f"{any_uri}/a/model", status=2).err
    fsio_("cp", model, f"{any_uri}/a/model", "--overwrite")
    fsio_("mv", f"{any_uri}/a/model", f"{any_uri}/a/best")
    fsio_("diff", model, f"{any_uri}/a/best")
    assert len(fsio_("ls", f"{any_uri}/a/best").rows) == 2
    fsio_("rm", f"{any_uri}/a/best")
    assert fsio.glob(f"{any_uri}/a/*") == []


def test_files_and_folders(fsio_, any_uri):
    Path("folder/inner").mkdir(parents=True)
    Path("folder/inner/a.txt").write_text("héllo\x1b\n")
    assert "-r" in fsio_("cp", "folder", f"{any_uri}/copy", status=2).err
    fsio_("cp", "-r", "folder", f"{any_uri}/copy")
    fsio_("mv", f"{any_uri}/copy/inner/a.txt", f"{any_uri}/copy/b.txt")
    assert fsio_("cat", f"{any_uri}/copy/b.txt", "folder/inner/a.txt").out == "héllo\x1b\n" * 2
    (item,) = fsio_("ls", f"{any_uri}/copy/*.txt", "--json").json
    assert (item["size"], item["is_dir"]) == (8, False)
    assert fsio_("ls", "-r", "folder").out.split() == ["inner/", "inner/a.txt"]
    assert fsio_("ls", "-l", "folder/inner").rows[0][:2] == ["8", "B"]
    for command in "cp", "mv":
        fsio_(command, "folder/inner/a.txt", f"{any_uri}/copy/b.txt", status=2)
    fsio_("rm", f"{any_uri}/copy", status=2)
    assert fsio.exists(f"{any_uri}/copy/b.txt")
    fsio_("rm", "-r", f"{any_uri}/copy")
    assert not fsio.exists(f"{any_uri}/copy")


def test_a_file_of_a_checkpoint_is_just_a_file(fsio_, model):
    fsio_("cp", "model.index", "saved")
    fsio_("rm", "model.index")
    assert fsio_("ls").out.split() == [FILES[0], "saved"]


def test_removing_a_folder_or_part_of_a_name_never_takes_the_checkpoint_in_it(fsio_):
    checkpoint.save("run/model-10", 1)
    for name in "run", "run/", "run/model", "run/model-1", "":
        fsio_("rm", name, status=2)
    assert checkpoint.load("run/model-10") == 1


def test_a_name_that_is_both_a_file_and_a_prefix_is_not_deleted(fsio_):
    checkpoint.save("checkpoint", 1)
    Path("checkpoint").write_text('model_checkpoint_path: "checkpoint"\n')
    assert "both" in fsio_("rm", "checkpoint", status=2).err
    assert len(fsio_("ls").rows) == 3


def test_the_root_of_a_store_is_not_removed(fsio_, memory_uri):
    fsio.write_bytes(f"{memory_uri}/kept", b"")
    fsio_("rm", "-r", "memory://", status=2)
    assert fsio.exists(f"{memory_uri}/kept")


def test_several_sources_need_a_folder_and_names_of_their_own(fsio_, model):
    checkpoint.save("other/model", 1)
    fsio_("cp", *FILES, "target", status=2)
    fsio_("mv", model, "other/model", "target/", "--overwrite", status=2)
    assert not Path("target").exists()


@pytest.mark.parametrize("command", ["ls", "cat", "stat", "rm", "cp", "mv"])
def test_what_is_absent_is_named(fsio_, command):
    result = fsio_(command, "absent", *["to/here"] * (command in ("cp", "mv")), status=2)
    assert result.err.startswith("fsio: absent: ") and not Path("to").exists()


def test_listing_schemes_starts_no_plugin(fsio_, monkeypatch):
    monkeypatch.setattr("fsio.registry._build", lambda *_: pytest.fail("a plugin was started"))
    monkeypatch.setattr("fsio.registry._instances", {})
    assert {"file", "gs", "memory", "s3"} <= {s["scheme"] for s in fsio_("schemes", "--json").json}
    assert "s3://" in fsio_("schemes").out


@pytest.mark.parametrize("command", ["cp", "mv"])
@pytest.mark.parametrize(("old", "options"), [("m", {}), ("m.safetensors", {"max_shard_size": 8})])
def test_a_file_replaces_a_checkpoint_of_several_files_as_a_whole(fsio_, command, old, options):
    checkpoint.save(f"to/{old}", {"a": 1, "b": 1}, **options)
    checkpoint.save("new.safetensors", {"a": 2})
    assert "--overwrite" in fsio_(command, "new.safetensors", f"to/{old}", status=2).err
    fsio_(command, "new.safetensors", f"to/{old}", "--overwrite")
    assert (fsio.listdir("to"), checkpoint.load(f"to/{old}")) == ([old], {"a": 2})


@pytest.mark.parametrize("target", ["./model", "."])
def test_a_checkpoint_is_not_moved_onto_itself(fsio_, model, target):
    assert "the same" in fsio_("mv", model, target, "--overwrite", status=2).err
    assert sorted(fsio.listdir(".")) == FILES


@pytest.mark.parametrize("target", ["./m-00001-of-00002.safetensors", "model.index"])
def test_convert_does_not_replace_one_file_of_a_checkpoint(fsio_, model, target):
    checkpoint.save("m.safetensors", {"a": 1, "b": 2}, max_shard_size=8)
    flags = ["--select", "b", "--format", "safetensors", "--overwrite"]
    fsio_("convert", "m.safetensors", target, *flags, status=2)
    fsio_("verify", "m.safetensors", model)


def test_another_programs_index_is_not_a_checkpoint_to_remove(fsio_):
    Path("vectors.index").write_bytes(b"IxF2" * 100)
    fsio_("rm", "vectors", status=2)
    assert fsio.listdir(".") == ["vectors.index"]


def test_a_file_converted_to_a_bundle_in_place_is_gone(fsio_):
    checkpoint.save("model", {"a": 1, "secret": 2}, format="npz")
    fsio_("convert", "model", "model", "--select", "a", "--overwrite")
    assert (sorted(fsio.listdir(".")), checkpoint.load("model")) == (FILES, {"a": 1})


def test_a_name_too_long_to_be_a_prefix(fsio_):
    first, second = "a" * 255, "b" * 255
    Path(first).write_text("text")
    fsio_("cp", first, second)
    fsio_("rm", first)
    assert fsio.listdir(".") == [second]
