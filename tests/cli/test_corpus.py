"""Every command, on other people's models."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.support import corpus


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.real_server)])
def placed(request, fsio_, folder):
    """The entry's folder, where it is or copied to S3."""
    if request.param == "disk":
        return str(folder)
    copy = f"{request.getfixturevalue('minio_uri')}/entry"
    fsio_("cp", "-r", folder, copy)
    return copy


def inside(folder, path):
    return folder if path == "." else f"{folder}/{path}"


@pytest.mark.parametrize(("folder", "expected"), corpus.entries())
@pytest.mark.deep
def test_tensor_commands(fsio_, placed, expected):
    uri, tensors = inside(placed, expected["open"]), expected["tensors"]
    listed = fsio_("inspect", uri, "--json").json["tensors"]
    assert {t["name"]: (t["dtype"], t["shape"]) for t in listed} == {
        name: (tensor["dtype"], tensor["shape"]) for name, tensor in tensors.items()
    }
    assert fsio_("inspect", uri, "--stats").out and fsio_("inspect", placed).out
    if not tensors:
        return
    name = max(tensors, key=lambda name: tensors[name]["dtype"] != "string")
    assert fsio_("show", uri, name).out.startswith(name)
    if tensors[name]["dtype"] != "string":
        fsio_("show", uri, name, "--out", "x.npy")
        assert corpus.describe(np.load("x.npy")) == tensors[name]
    fsio_("verify", uri)
    fsio_("convert", uri, "new.safetensors")
    assert fsio_("diff", uri, "new.safetensors", "--json").json["identical"] == len(tensors)
    prefix = re.sub(r"-\?{5}-of-\d+$", "", fsio_("inspect", uri, "--json").json["uri"])
    fsio_("cp", prefix, "copied/")
    (copy,) = fsio_("inspect", "copied", "--json").json["checkpoints"]
    moved = "moved/x" + Path(prefix).suffix
    fsio_("mv", copy["uri"], moved)
    fsio_("diff", uri, moved)
    assert fsio_("stat", moved).out and fsio_("ls", prefix).out
    fsio_("rm", moved)
    assert fsio_("ls", "copied", "moved").out == ""


@pytest.mark.parametrize(
    ("folder", "expected"), corpus.entries(lambda e: e.get("runs") and "keras" not in e["kind"])
)
def test_run(fsio_, folder, placed, expected):
    run, arrays = expected["runs"][0], np.load(folder / "io.npz")
    command = ["run", inside(placed, expected.get("graph", expected["open"])), "-o", "out.npz"]
    for name, key in run["inputs"].items():
        np.save(key, arrays[key])
        command += ["--input", f"{name}={key}.npy"]
    if run["signature"]:
        command += ["--signature", run["signature"]]
    else:
        command += [f"--fetch={name}" for name in run["outputs"]]
    fsio_(*command)
    with np.load("out.npz") as outputs:
        for name, key in run["outputs"].items():
            if arrays[key].dtype.kind == "S":
                assert outputs[name].tolist() == arrays[key].tolist()
            else:
                np.testing.assert_allclose(outputs[name], arrays[key], rtol=1e-4, atol=1e-4)
