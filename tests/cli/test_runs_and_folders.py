"""The jobs that take a whole run, a whole folder, or several checkpoints."""

import pickle
import shlex
from pathlib import Path

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from tests.support import orbax
from tests.support.tampering import flip_tensor


@pytest.fixture
def run(fsio_):
    with checkpoint.Manager("run") as manager:
        for step in 1, 2, 3, 7:
            manager.save(step, {"w": np.full(4, step, np.float32), "step": step, "best": np.inf})
    return "run"


def verdicts(result):
    return {Path(item["uri"]).name: item["ok"] for item in result.json["checkpoints"]}


def test_verify_checks_every_step_of_a_run(fsio_, run):
    assert len(fsio_("verify", run).rows) == 4
    flip_tensor("run/ckpt-1", "w")
    Path("run/ckpt-2.index").unlink()
    for file in Path(run).glob("ckpt-7.*"):
        file.unlink()
    found = verdicts(fsio_("verify", run, "--json", status=1))
    assert found == {"ckpt-1": False, "ckpt-2": False, "ckpt-3": True, "ckpt-7": False}


def test_verify_checks_every_checkpoint_in_a_steps_folder(fsio_):
    for step in 5, 10:
        for name in "model.safetensors", "optimizer.pt":
            checkpoint.save(f"out/checkpoint-{step}/{name}", {"w": np.ones(4)})
        Path(f"out/checkpoint-{step}/tokenizer.bin").write_bytes(b"another program's")
    assert [row[0] for row in fsio_("verify", "out").rows] == ["✓", "✓", "-"] * 2
    flip_tensor("out/checkpoint-5/optimizer.pt", "w")
    for uri in "out", "out/checkpoint-5":
        assert "✗ out/checkpoint-5/optimizer.pt" in fsio_("verify", uri, status=1).out
    Path("out/checkpoint-10/extra.pt").write_bytes(pickle.dumps(print))
    assert "extra.pt" in fsio_("verify", "out/checkpoint-10", status=2).err


def test_verify_checks_lightnings_last_copy_too(fsio_):
    folder = "lightning_logs/version_0/checkpoints"
    for name in "epoch=0-step=4.ckpt", "last.ckpt":
        checkpoint.save(f"{folder}/{name}", {"global_step": 4, "w": np.ones(4)}, format="torch")
    flip_tensor(f"{folder}/last.ckpt", "w")
    found = verdicts(fsio_("verify", ".", "--json", status=1))
    assert found == {"epoch=0-step=4.ckpt": True, "last.ckpt": False}


def trainers_steps(*steps):
    for step in steps:
        for name in "model.safetensors", "optimizer.pt", "training_args.bin":
            checkpoint.save(f"out/checkpoint-{step}/{name}", {"w": np.ones(4)})
        Path(f"out/checkpoint-{step}/trainer_state.json").write_text("{}")


@pytest.mark.parametrize("lost", ["model.safetensors", "trainer_state.json"])
def test_a_step_that_the_trainer_cannot_resume_is_a_finding(fsio_, lost):
    trainers_steps(5, 10)
    assert "training_args" not in fsio_("inspect", "out/checkpoint-5").out
    Path("out/checkpoint-10", lost).unlink()
    assert "✗ out/checkpoint-10 " in fsio_("verify", "out", status=1).out
    steps = fsio_("inspect", "out", "--json").json["checkpoints"]
    assert [step["latest"] for step in steps] == [True, False]


def test_verify_goes_down_into_subfolders(fsio_):
    trainers_steps(5)
    bad = {"w": np.array([np.nan])}
    for folder in "checkpoint-5/global_step5", "2_Dense", "tmp-checkpoint-6", ".cache", "data":
        checkpoint.save(f"out/{folder}/states.pt", bad)
    found = fsio_("verify", "out", "--json", status=1).json["checkpoints"]
    assert [item["uri"] for item in found if not item["ok"]] == [
        "out/checkpoint-5/global_step5/states.pt",
        "out/2_Dense/states.pt",
    ]
    assert '"problem":"global_step5/states.pt: w' in fsio_("inspect", "out", "--html").out


def test_a_pipelines_models_are_listed(fsio_):
    for part in "unet", "vae":
        checkpoint.save(f"pipe/{part}/diffusion_pytorch_model.bin", {"w": np.ones(2)})
    Path("pipe/model_index.json").write_text("{}")
    assert "2 checkpoints" in fsio_("inspect", "pipe").out
    assert "vae/diffusion" in fsio_("inspect", "pipe", "--html").out


def test_inspect_names_tied_arrays(fsio_):
    tied = np.ones(5, np.float32)
    checkpoint.save("m.pt", {"embedding": tied, "head": tied, "bias": np.ones(2, np.float32)})
    assert "counted once: 7 parameters · 28 B" in fsio_("inspect", "m.pt").out
    assert fsio_("inspect", "m.pt", "--json").json["tied"] == {"head": "embedding"}
    assert "tied" not in fsio_("inspect", "m.pt", "--exclude", "embedding").out


def test_diff_puts_a_weight_before_a_random_state(fsio_):
    for n in 1, 2:
        np.random.random()
        checkpoint.save(f"m{n}", {"rng": checkpoint.RandomState(), "w": np.full(2, n / 10)})
    changed = fsio_("diff", "m1", "m2", "--json", status=1).json["changed"]
    assert [item["name"] for item in changed] == ["w", "rng"]


def test_show_spells_dates_and_generators(fsio_):
    days = np.array(["2020-01-31"], "M8[D]")
    checkpoint.save("m", {"days": days, "rng": np.random.default_rng(0)})
    assert fsio_("show", "m", "days", "--json").json["values"] == ["2020-01-31"]
    assert "2020-01-31" in (out := fsio_("show", "m").out) and "0x" not in out


def test_average(fsio_, run):
    assert "the mean of 3" in fsio_("average", run, "--last", 3, "--output", "mean.pt").out
    mean = checkpoint.load("mean.pt")
    assert (mean["w"].tolist(), mean["step"]) == ([4] * 4, 7)
    fsio_("average", "run/ckpt-7", "run/ckpt-3", "--weights", "1,3", "-o", "mixed", "-x", "step")
    assert checkpoint.load("mixed")["w"][0] == 4
    assert "--exclude" in fsio_("average", "mixed", "mean.pt", "-o", "odd", status=2).err
    assert "--last" in fsio_("average", run, "-o", "odd", status=2).err


def test_a_models_folder_says_what_stayed_behind(fsio_):
    checkpoint.save("model/pytorch_model.bin", {"w": np.ones(2, np.float32)})
    for name in "config.json", "modeling.py":
        Path("model", name).write_text("{}")
    rows = fsio_("convert", "model/", "safe/", "--cast", "bf16", "--metadata", "by=a=b").rows
    assert rows[1:] == [["copied", "config.json"], ["left", "behind", "modeling.py"]]
    found = fsio_("inspect", "safe", "--json").json
    assert (found["metadata"], found["nbytes"]) == ({"format": "pt", "by": "a=b"}, 4)


def test_the_hint_about_a_prefix_can_be_pasted(fsio_):
    checkpoint.save("ddp", {"module.a=.w": 1, "module.a=.b": 2})
    checkpoint.save("plain", {"w": 1, "b": 2})
    for pair in ["ddp", "plain"], ["plain", "ddp"]:
        hint = fsio_("diff", *pair, status=1).out.partition("Try ")[2]
        assert "2 identical" in fsio_("diff", *pair, *shlex.split(hint)).out


@pytest.mark.parametrize("name", ["m", "m.pt"])
def test_show_prints_a_subtree(fsio_, name):
    group = {"lr": 0.5, "name": "all\x1b", "fused": None}
    checkpoint.save(name, {"adam": {"group": group, "m": np.ones(99), "n": np.arange(2)}, "w": 1})
    assert sorted(fsio_("show", name, "adam").rows[1:]) == [
        ["group/fused", "None"],
        ["group/lr", "0.5"],
        ["group/name", r"'all\x1b'"],
        ["m", "float64", "[99]", "…"],
        ["n", "int64", "[2]", "[0", "1]"],
    ]
    assert len(fsio_("show", name, "--json").json["leaves"]) == 6
    assert fsio_("show", name, "adam/group/lr", "--json").json["values"] == 0.5


def test_an_orbax_run_stands_for_its_latest_step_under_the_names_that_inspect_lists(fsio_):
    for step in 9, 10:
        files = orbax.inside("state", orbax.fixture("ocdbt")) | {"_CHECKPOINT_METADATA": b"{}"}
        for path, content in (files | {"data/metadata": b'{"at": %d}' % step}).items():
            fsio.makedirs(f"run/{step}/{path}".rpartition("/")[0])
            fsio.write_bytes(f"run/{step}/{path}", content)
    listed = {item["name"] for item in fsio_("inspect", "run/10", "--json").json["tensors"]}
    assert listed >= {"state/w", "data/at"}
    shown = fsio_("show", "run", "data/at", "--json")
    assert shown.json["values"] == 10 and "run/10" in shown.err
    assert fsio_("diff", "run/9", "run", "--json", status=1).json["changed"][0]["name"] == "data/at"
    fsio_("convert", "run", "last.npz")
    assert np.load("last.npz")["data/at"] == 10


def test_a_runs_report_reads_each_step_once(fsio_):
    with checkpoint.Manager("run") as manager:
        for step in 1, 2:
            manager.save(step, {"w": np.full(1 << 20, step, np.float32)})
    before = fsio.metrics()["file"]["bytes_read"]
    fsio_("inspect", "run", "--html")
    assert 8 << 20 < fsio.metrics()["file"]["bytes_read"] - before < 9 << 20


def test_html_may_come_before_the_path(fsio_, run):
    assert fsio_("inspect", "--html", run).out == fsio_("inspect", run, "--html").out
    assert "<html" in fsio_("diff", "--html", run, run).out
    assert "must end in .html" in fsio_("inspect", run, "--html", "page.txt", status=2).err


@pytest.mark.parametrize("name", ["x.safetensor", "x.SaveTensors", "x.safe_tensors", "x.hd5"])
def test_a_misspelt_suffix_does_not_make_a_bundle(fsio_, run, name):
    assert "did you mean ." in fsio_("convert", run, name, status=2).err
    fsio_("convert", run, name, "--format", "tf-bundle")
    fsio_("convert", run, "x.tensors_final")
    fsio_("convert", run, "x.safetensors-7")
