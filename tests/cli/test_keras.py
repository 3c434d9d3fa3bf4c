"""`inspect` and `run` on Keras files."""

import json

import numpy as np

from tests.support.keras_files import first, layer, normal, write

DENSE = first("Dense", "dense", [3], normal(3, 2), units=2, use_bias=False)


def test_inspect_shows_the_model_beside_its_tensors(fsio_):
    write("m.h5", [DENSE])
    found = json.loads(fsio_("inspect", "m.h5", "--json").out)
    signature = found["model"]["signatures"]["serving_default"]
    assert signature["inputs"]["dense_input"]["shape"] == [-1, 3]
    assert signature["outputs"]["output_0"]["shape"] == [-1, 2]
    assert (found["format"], len(found["tensors"])) == ("hdf5", 1)


def test_inspect_names_each_unsupported_layer(fsio_):
    write("m.h5", [DENSE, layer("Lambda", "scale"), layer("Capsule", "caps")])
    text = fsio_("inspect", "m.h5").out
    assert all(word in text for word in ("Lambda 'scale'", "Capsule 'caps'", "dense_input", "w0"))


def test_run_takes_a_file_or_json_with_weights(fsio_):
    write("m.h5", [DENSE])
    with open("m.json", "w") as file:
        json.dump({"class_name": "Sequential", "config": [DENSE | {"weights": 0}]}, file)
    for model in ["m.h5"], ["m.json", "--checkpoint", "m.h5"]:
        found = json.loads(fsio_("run", *model, "-i", "[[1, 2, 3]]", "--json").out)
        values = found["outputs"]["output_0"]["values"]
        np.testing.assert_allclose(values, [[1, 2, 3]] @ normal(3, 2), 1e-5)
    assert "dense_input" in fsio_("inspect", "m.json").out
