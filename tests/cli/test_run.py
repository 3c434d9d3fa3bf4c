from pathlib import Path

import numpy as np
import pytest


def node(name, op, *inputs, **types):
    attributes = "".join(
        f'attr {{ key: "{k}" value {{ type: DT_{t} }} }}' for k, t in types.items()
    )
    sources = "".join(f'input: "{source}" ' for source in inputs)
    return f'node {{ name: "{name}" op: "{op}" {sources}{attributes} }}\n'


def signature(name, source, result, dtype):
    def port(side, key):
        info = f'name: "{key}:0" dtype: DT_{dtype} tensor_shape {{ dim {{ size: -1 }} }}'
        return f'{side} {{ key: "{key}" value {{ {info} }} }}'

    ports = port("inputs", source) + port("outputs", result)
    return f'signature_def {{ key: "{name}" value {{ {ports} }} }}'


SQUARE = node("x", "Placeholder", dtype="FLOAT") + node("y", "Square", "x", T="FLOAT")


@pytest.fixture
def saved(tmp_path):
    nodes = SQUARE + node("text", "Placeholder", dtype="STRING")
    nodes += node("same", "Identity", "text", T="STRING") + node("odd", "Frobnicate", "x")
    nodes += node("write", "WriteFile", "text", "text")
    signatures = signature("serving_default", "x", "y", "FLOAT")
    signatures += signature("echo", "text", "same", "STRING") + signature(
        "odd", "x", "odd", "FLOAT"
    )
    graph = f'meta_info_def {{ tags: "serve" }} graph_def {{ {nodes} }} {signatures}'
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/saved_model.pbtxt").write_text(f"meta_graphs {{ {graph} }}")
    return "saved"


def test_inspect_shows_signatures_and_what_cannot_or_must_not_run(fsio_, saved):
    model = fsio_("inspect", saved, "--json").json["model"]
    assert model["signatures"]["echo"]["inputs"]["text"]["dtype"] == "string"
    assert model["signatures"]["odd"]["unsupported"] == ["Frobnicate"]
    assert (model["op_counts"]["Placeholder"], list(model["outside"])) == (2, ["WriteFile"])
    result = fsio_("inspect", saved)
    assert ["in", "x", "float32", "[?]"] in result.rows and "cannot run: Frobnicate" in result.out


@pytest.mark.parametrize(
    "options",
    [["-i", "x=[3]"], ["-i", "x=3"], ["-i", "3"], ["-i", "x=x.npy"], ["--inputs", "x.npz"]],
)
def test_numbers_come_from_files_or_json(fsio_, saved, options):
    np.save("x.npy", [3.0])
    np.savez("x.npz", x=[3.0])
    outputs = fsio_("run", saved, *options, "--json").json["outputs"]
    assert outputs == {"y": {"dtype": "float32", "shape": [1], "values": [9]}}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("a=b c", ["a=b c"]),
        ("12", ["12"]),
        ('["a","é"]', ["a", "é"]),
        ("[x", ["[x"]),
        ("@f", ["z"]),
    ],
)
def test_strings_come_from_text_json_or_files(fsio_, saved, given, expected):
    Path("f").write_text("z")
    found = fsio_("run", saved, "--signature", "echo", "-i", f"text={given}", "--json").json
    assert found["outputs"]["same"]["values"] == expected


def test_outputs_are_saved_for_numpy_and_ops_are_timed(fsio_, saved):
    rows = fsio_("run", saved, "-i", "x=[1,2]", "--output", "y.npz", "--profile").rows
    assert np.load("y.npz")["y"].tolist() == [1, 4]
    assert rows[-2][:2] == ["Square", "1"]
    assert "--overwrite" in fsio_("run", saved, "-i", "x=1", "-o", "y.npz", status=2).err
    fsio_("run", saved, "--signature", "echo", "-i", "text=hi", "-o", "y.npz", "--overwrite")
    assert np.load("y.npz")["same"].tolist() == [b"hi"]


def test_a_graph_without_signatures_runs_its_one_end_or_what_is_fetched(fsio_):
    Path("graph.pbtxt").write_text(SQUARE)
    assert ["out", "y"] in fsio_("inspect", "graph.pbtxt").rows
    assert fsio_("run", "graph.pbtxt", "-i", "x:0=[2]").rows[-1] == ["[4.]"]
    assert fsio_("run", "graph.pbtxt", "-i", "x=[2]", "--fetch", "x:0").rows[-1] == ["[2.]"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([], "missing for 'x'"),
        (["-i", "x=one"], "JSON"),
        (["-i", "x=[[1]]"], "shape"),
        (["-i", "x={}"], "'x'"),
        (["-i", "x=absent.npy"], "absent.npy"),
        (["-i", "x=1", "-i", "x=2"], "twice"),
        (["--signature", "other"], "'echo'"),
        (["--signature", "odd", "-i", "x=1"], "Frobnicate"),
    ],
)
def test_a_bad_call_says_why(fsio_, saved, options, cause):
    assert cause in fsio_("run", saved, *options, status=2).err
