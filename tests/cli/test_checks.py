"""`show`, `verify`, `diff` and `convert`."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import fsio
from fsio import checkpoint
from tests.support.tampering import flip_tensor


@pytest.mark.parametrize("part", ["1", "-1", ":2,-2:", "[..., ::-2]", "1, 2", "3:3"])
def test_show_slices_as_numpy_does(fsio_, model, tree, part):
    expected = eval(f"kernel[{part.strip('[]')}]", tree["layers"][3])
    assert (
        fsio_("show", model, "layers/3/kernel", part, "--json").json["values"] == expected.tolist()
    )
    assert str(expected) in fsio_("show", model, "layers/3/kernel", part).out


@pytest.mark.parametrize("part", ["x", "1:2:3:4", "9", "0,0,0", "::0", "--ot", "__import__('os')"])
def test_show_refuses_what_is_not_a_slice(fsio_, model, part):
    assert fsio_("show", model, "layers/3/kernel", part, status=2).err.count("\n") == 1


def test_show_suggests_names(fsio_, model):
    assert "did you mean 'vocabulary'" in fsio_("show", model, "vocab", status=2).err


def test_show_fetches_only_the_slice_and_streams_a_large_tensor(fsio_):
    checkpoint.save("model", {"w": np.broadcast_to(np.arange(4096.0), (2100, 4096))})
    before = fsio.metrics()["file"]["bytes_read"]
    assert "[0. 1. 2.]" in fsio_("show", "model", "w", "1000,:3").out
    assert fsio.metrics()["file"]["bytes_read"] - before < 2 << 20
    found = fsio_("show", "model", "w", "--json").json
    assert (found["stats"]["max"], found["slice"], len(found["values"])) == (4095, ":6, :6", 6)


def test_show_saves_what_numpy_loads(fsio_):
    half = np.array([1.5, np.nan], ml_dtypes.bfloat16)
    checkpoint.save("model", {"half": half, "text": "é", "nul": b"a\0"})
    fsio_("show", "model", "half", "--out", "x.npy")
    np.testing.assert_array_equal(np.load("x.npy"), np.float32([1.5, np.nan]), strict=True)
    assert "--overwrite" in fsio_("show", "model", "text", "--out", "x.npy", status=2).err
    fsio_("show", "model", "text", "--out", "x.npy", "--overwrite")
    assert np.load("x.npy") == "é".encode()
    fsio_("show", "model", "nul", "--out", "y.npy", status=2)
    assert fsio_("show", "model", "half", "--json").json["values"] == [1.5, "NaN"]


def test_verify_goes_on_to_the_rest_and_gives_the_worst_status(fsio_, model, tree):
    checkpoint.save("bad", tree)
    for name in "layers/1/kernel", "layers/9/bias":
        flip_tensor("bad", name)
    assert fsio_("verify", model).rows[0][:3] == ["✓", "model", "ok"]
    rows = fsio_("verify", "bad", model, status=1).rows
    assert [row[1] for row in rows] == ["bad", "layers/1/kernel:", "layers/9/bias:", "model"]
    found = fsio_("verify", "absent", "bad", model, "--json", status=2).json
    assert [item["ok"] for item in found["checkpoints"]] == [False, False, True]


def test_verify_applies_a_policy_and_reports_nan(fsio_):
    checkpoint.save("model", {"path": "../x", "w": np.array([np.nan])})
    Path("rules.toml").write_text("[[rules]]\npattern = 'path'\nsafe_path = true\n")
    found = fsio_("verify", "model", "--policy", "rules.toml", "--json", status=1).json
    assert [f["kind"] for f in found["checkpoints"][0]["findings"]] == ["rule", "non-finite"]
    fsio_("verify", "model", "--allow-non-finite")
    fsio_("convert", "model", "copy", "--policy", "rules.toml", status=1)
    Path("rules.toml").write_text("max_tensors = 1")
    assert "in a --policy file" in fsio_("verify", "model", "--policy", "rules.toml", status=2).err


def test_verify_says_when_there_are_no_checksums(fsio_):
    np.save("plain.npy", np.ones(3))
    assert "No tensor has a checksum" in fsio_("verify", "plain.npy").out


def test_diff_across_formats_worst_first(fsio_, model, tree):
    tree["layers"][1]["bias"] = tree["layers"][1]["bias"] + np.float32(0.25)
    tree["layers"][2]["kernel"] += 2
    checkpoint.save("new.safetensors", tree)
    rows = fsio_("diff", model, "new.safetensors", status=1).rows
    assert [row[:2] for row in rows[1:3]] == [["layers/2/kernel", "2"], ["layers/1/bias", "0.25"]]
    assert "2 within tolerance" in fsio_("diff", model, "new.safetensors", "--atol", 2).out
    found = fsio_("diff", "new.safetensors", model, "--rtol", 1, "--json", status=1).json
    assert [(c["name"], c["max_rel"]) for c in found["changed"]] == [("layers/1/bias", "Infinity")]


def test_diff_names_what_was_added_removed_and_reshaped(fsio_):
    checkpoint.save("a", {"old": 1, "w": np.ones(2, np.float32)})
    checkpoint.save("b", {"new": 1, "w": np.ones(3)})
    assert fsio_("diff", "a", "b", status=1).rows[:4] == [
        ["removed", "old"],
        ["added", "new"],
        ["reshaped", "w", "[2]", "→", "[3]"],
        ["retyped", "w", "float32", "→", "float64"],
    ]


def test_convert_selects_renames_and_casts(fsio_, model, tree):
    command = ["convert", model, "out.safetensors", "-s", "layers/1", "--cast", "*/kernel=float16"]
    command += ["--rename", r"^layers/(\d+)(?=/)=h.\1", "--rename", "/=."]
    assert "h.1.kernel" in fsio_(*command, "--dry-run").out
    assert not Path("out.safetensors").exists()
    assert len(fsio_(*command, "--json").json["left_out"]) == 24
    written = load_file("out.safetensors")
    assert {n: a.dtype for n, a in written.items()} == {"h.1.kernel": "f2", "h.1.bias": "f4"}
    assert np.array_equal(written["h.1.kernel"], tree["layers"][1]["kernel"])
    assert "pass --overwrite" in fsio_(*command, status=2).err
    fsio_(*command, "--overwrite")


def test_convert_shards(fsio_, model):
    fsio_("convert", model, "out.safetensors", "--max-shard-size", "1KB")
    assert len(list(Path().glob("out-*.safetensors"))) == 2
    fsio_("diff", model, "out.safetensors")


@pytest.mark.parametrize(
    "options",
    [["--rename", "x"], ["--rename", ".*=x"], ["--cast", "huge"], ["--max-shard-size", "big"]],
)
def test_convert_refuses_bad_options(fsio_, model, options):
    fsio_("convert", model, "out.safetensors", *options, status=2)
    assert not list(Path().glob("out*"))


def test_damage_met_while_reading_is_status_1(fsio_, model):
    flip_tensor(model, "step")
    for command in ["convert", model, "x.npz"], ["diff", model, model], ["show", model, "step"]:
        assert "'step' is damaged" in fsio_(*command, status=1).err
