from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsio import checkpoint
from fsio.checkpoint import TensorInfo
from fsio.checkpoint.schema import dtypes
from fsio.cli.views import tensor_tree
from tests.support import torch_files
from tests.support.tampering import flip_tensor


def test_json_lists_every_tensor(fsio_, model):
    found = fsio_("inspect", model, "--json").json
    assert (found["format"], found["metadata"]) == ("tf-bundle", {"run": "baseline"})
    assert (found["parameters"], found["nbytes_by_dtype"]["float32"]) == (361, 1440)
    assert len(found["tensors"]) == 26
    assert found["tensors"][1] == {
        "name": "layers/0/kernel",
        "dtype": "float32",
        "shape": [4, 6],
        "nbytes": 96,
    }


def test_the_tree_folds_layers_that_are_alike_and_no_others(fsio_, tree):
    tree["layers"][5]["bias"] = np.zeros(6, np.float16)
    tree["layers"][2] = dict(reversed(tree["layers"][2].items()))
    checkpoint.save("model.npz", tree)
    rows = fsio_("inspect", "model.npz").rows
    assert ["├─", "{0..4,6..11}", "×11", "330", "1.3", "KiB"] in rows  # noqa: RUF001
    assert ["└─", "5", "30", "108", "B"] in rows


def test_a_pickles_foreign_classes_are_listed(fsio_):
    path = torch_files.FIXTURES / "zip.pt"
    assert ["foreign", "argparse.Namespace"] in fsio_("inspect", path).rows
    assert fsio_("inspect", path, "--json").json["foreign"] == ["argparse.Namespace"]


def test_flat_depth_sort_and_select(fsio_, model):
    def names(*options):
        rows = fsio_("inspect", model, *options).rows
        return [row[0] for row in rows[rows.index([]) + 2 :]]

    assert names("--depth", 1) == ["layers", "step", "vocabulary"]
    assert names("--depth", 1, "--sort", "size") == ["layers", "vocabulary", "step"]
    assert names("--flat", "-s", "*/bias") == [f"layers/{n}/bias" for n in range(12)]
    assert "did you mean 'step'" in fsio_("inspect", model, "-s", "stp", status=2).err


NAMES = st.lists(st.sampled_from(["a", "b_1", "/", ".", *"012345"]), max_size=5).map("".join)


@given(st.sets(NAMES, max_size=60), st.sampled_from([None, 1, 2]), st.booleans())
@settings(max_examples=150)
def test_a_tree_of_any_names_accounts_for_each_tensor_once(names, depth, fold):
    tensors = dict.fromkeys(names, TensorInfo(dtypes.BY_NAME["int8"], (3,), 3))
    rows = tensor_tree.tree_rows(tensors, {name: name for name in names}, "name", depth, fold)
    assert sum(row.nbytes for row in rows if not row.is_open) == 3 * len(names)


def test_a_name_of_thousands_of_parts_is_listed(fsio_):
    checkpoint.save("model", {"/".join("a" * n): 1 for n in range(1, 1500)})
    assert len(fsio_("inspect", "model").rows) > 1500


def test_object_names_lose_their_boilerplate(fsio_):
    checkpoint.save("model", {"dense/kernel/.ATTRIBUTES/VARIABLE_VALUE": np.ones(3)})
    assert "ATTRIBUTES" not in fsio_("inspect", "model", "-s", "dense/kernel").out
    assert "kernel/.ATTRIBUTES/VARIABLE_VALUE" in fsio_("inspect", "model", "--flat").out
    assert fsio_("show", "model", "dense/kernel", "--json").json["values"] == [1, 1, 1]


def test_statistics(fsio_):
    tensors = {"w": np.array([0, 2, 4, np.nan]), "none": np.array([np.inf]), "text": "a"}
    checkpoint.save("model", tensors, metadata={"loss": float("nan")})
    found = fsio_("inspect", "model", "--stats", "--json").json
    stats = {tensor["name"]: tensor["stats"] for tensor in found["tensors"]}
    assert [stats["w"][key] for key in ("min", "max", "mean", "zeros", "nans")] == [0, 4, 2, 1, 1]
    assert (stats["none"]["mean"], stats["text"], found["metadata"]) == (
        None,
        None,
        {"loss": "NaN"},
    )
    row = fsio_("inspect", "model", "--stats").rows[-1]
    assert row[:9] == ["w", "float64", "[4]", "0", "4", "2", "1.63", "25%", "1"]
    flip_tensor("model", "w")
    assert "'w' is damaged" in fsio_("inspect", "model", "--stats", status=1).err


def test_an_empty_checkpoint(fsio_):
    checkpoint.save("model", {})
    assert "0 parameters" in fsio_("inspect", "model", "--stats").out


def test_a_run_shows_its_steps_and_marks_the_latest(fsio_, tree):
    with checkpoint.Manager("run") as manager:
        for step in 2, 10, 11:
            manager.save(step, tree, metrics={"loss": 1 / step})
    Path("run/ckpt-2.index").write_bytes(b"\1" * 60)
    rows = fsio_("inspect", "run").rows
    assert [(row[0], row[-1]) for row in rows[2:5]] == [
        ("ckpt-2", "unreadable"),
        ("ckpt-10", "0.1"),
        ("ckpt-11", "latest"),
    ]
    found = fsio_("inspect", "run", "--json").json
    assert [item["step"] for item in found["checkpoints"] if item["latest"]] == [11]
    assert found["uri"] == "run/ckpt-11" and len(found["tensors"]) == 26


def test_a_folder_of_loose_checkpoints_is_listed(fsio_, model):
    checkpoint.save("other.npz", {"w": 1})
    assert [row[0] for row in fsio_("inspect", ".").rows[2:]] == ["model", "other.npz"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"", "empty"), (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"), (None, "no")],
)
def test_what_cannot_be_opened_is_one_line_and_status_2(fsio_, model, content, cause):
    if content is not None:
        Path("x.safetensors").write_bytes(content)
    for command in ["inspect"], ["diff", model]:
        result = fsio_(*command, "x.safetensors", "--json", status=2)
        assert not result.out and result.err.count("\n") == 1 and cause in result.err


def test_types_that_only_numpy_has(fsio_):
    np.savez("odd.npz", when=np.array(["2020", "NaT"], "M8[s]"), wide=np.ones(2, np.longdouble))
    assert "datetime64[s]" in fsio_("inspect", "odd.npz", "--stats").out
    assert fsio_("show", "odd.npz", "when", "--json").json["values"][1] == "NaT"
    assert fsio_("show", "odd.npz", "wide", "--json").json["stats"]["mean"] == 1
    assert fsio_("diff", "odd.npz", "odd.npz", "--json").json["identical"] == 2
    fsio_("verify", "odd.npz")


def test_a_trainers_run_and_one_of_its_steps(fsio_, tree):
    for name in ["model.safetensors", "optimizer.pt", "scheduler.pt"]:
        checkpoint.save(f"out/checkpoint-7/{name}", tree)
    assert ["checkpoint-7", "7"] in [row[:2] for row in fsio_("inspect", "out").rows]
    found = fsio_("inspect", "out/checkpoint-7", "--json").json["checkpoints"]
    assert [Path(item["uri"]).stem for item in found] == ["model", "optimizer", "scheduler"]


def test_exclude(fsio_, model):
    found = fsio_("inspect", model, "-x", "layers", "--json").json["tensors"]
    assert [tensor["name"] for tensor in found] == ["step", "vocabulary"]


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_a_checkpoint_that_has_lost_a_shard_shows_the_rest(fsio_, name):
    options = {"max_shard_size": 16} if "." in name else {}
    checkpoint.save(f"in/{name}", {"first": np.ones(2), "second": np.ones(2)}, **options)
    max(Path("in").glob("*-of-*")).unlink()
    for uri in "in", f"in/{name}":
        result = fsio_("inspect", uri, status=2)
        assert ["first", "float64", "[2]"] in [row[:3] for row in result.rows]
        assert "missing" in result.err
    assert "missing" in fsio_("inspect", "in", "--json", status=2).json["problems"][0]


GRAPH = """
node { name: "pixels" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "labels" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
node { name: "hidden" op: "Relu" input: "pixels" }
node { name: "scores" op: "Softmax" input: "hidden" }
node { name: "error" op: "Sub" input: "scores" input: "labels" }
node { name: "cost" op: "L2Loss" input: "error" }
node { name: "gradients/cost_grad" op: "Neg" input: "error" }
node { name: "log" op: "HistogramSummary" input: "hidden" }
node { name: "init" op: "NoOp" }
"""


def test_a_graph_of_any_name_is_shown_with_its_likely_outputs(fsio_):
    for name in "policy.bytes", "graph.txt", "frozen.bin":
        Path(name).write_text(GRAPH)
        assert fsio_("inspect", name, "--json").json["model"]["outputs"] == ["scores", "cost"]


def test_an_autoencoders_output_is_what_its_input_is_held_against(fsio_):
    Path("graph.txt").write_text(GRAPH.replace('input: "labels"', 'input: "pixels"'))
    assert set(fsio_("inspect", "graph.txt", "--json").json["model"]["outputs"]) == {
        "scores",
        "cost",
    }


@pytest.mark.parametrize("name", ["graph.txt", "graph.pbtxt"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [(GRAPH.replace('"cost"', '"cost', 1).encode(), "7:"), (GRAPH.encode("utf-16"), "UTF-16")],
)
def test_an_unreadable_text_graph_gets_its_cause(fsio_, name, content, cause):
    Path(name).write_bytes(content)
    assert cause in fsio_("inspect", name, status=2).err


def test_a_meta_graph_and_its_checkpoint_are_each_shown_without_the_other(fsio_):
    checkpoint.save("tf/model.ckpt", {"kernel": np.ones(3)})
    meta, data = Path("tf/model.ckpt.meta"), Path("tf/model.ckpt.data-00000-of-00001")
    meta.write_text(f"graph_def {{ {GRAPH}")
    result = fsio_("inspect", "tf")
    assert "kernel" in result.out and "model.ckpt.meta" in result.err
    meta.write_text(f"graph_def {{ {GRAPH} }}")
    for status in 0, 2:
        for uri in "tf", "tf/model.ckpt", meta:
            out = fsio_("inspect", uri, status=status).out
            assert "pixels" in out and "kernel" in out
        data.unlink(missing_ok=True)


def test_a_saved_model_without_its_graph_shows_its_variables(fsio_):
    checkpoint.save("served/variables/variables", {"kernel": np.ones(3)})
    for name in "fingerprint.pb", "keras_metadata.pb":
        Path("served", name).write_bytes(b"\x08\x01")
    result = fsio_("inspect", "served", status=2)
    assert "kernel" in result.out and "saved_model.pb is missing" in result.err
