"""Writes `.h5` files as each era's Keras did, with no Keras."""

import json

import h5py
import numpy as np


def layer(kind, name, *weights, **config):
    return {"class_name": kind, "config": {"name": name, **config}, "weights": weights}


def first(kind, name, shape, *weights, **config):
    return layer(kind, name, *weights, batch_input_shape=[None, *shape], **config)


def write(path, layers, version="2.2.4", backend="tensorflow", config=None):
    """Without `config` the layers are a Sequential. Keras 1 does not record its backend."""
    listed = [{key: item[key] for key in ("class_name", "config")} for item in layers]
    with h5py.File(path, "w") as file:
        config = config or {"class_name": "Sequential", "config": listed}
        file.attrs.update(model_config=json.dumps(config), keras_version=version)
        if not version.startswith("1"):
            file.attrs["backend"] = backend
        root = file.create_group("model_weights")
        root.attrs["layer_names"] = [item["config"]["name"].encode() for item in layers]
        for item in layers:
            group = root.create_group(item["config"]["name"])
            names = [f"w{i}" + ":0" * (backend != "theano") for i in range(len(item["weights"]))]
            group.attrs["weight_names"] = [name.encode() for name in names]
            group.update(zip(names, item["weights"], strict=True))
    return path


def normal(*shape):
    return np.random.default_rng(shape).normal(0, 0.5, shape).astype("float32")
