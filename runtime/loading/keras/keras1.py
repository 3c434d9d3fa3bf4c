"""Keras 1's names for layers and settings, turned into those that came after."""

import re
from typing import Any

_KINDS = {"Deconvolution2D": "Conv2DTranspose", "TimeDistributedDense": "Dense"}
_RENAMED = {
    "atrous_rate": "dilation_rate",
    "bias": "use_bias",
    "border_mode": "padding",
    "filter_length": "kernel_size",
    "inner_activation": "recurrent_activation",
    "input_dtype": "dtype",
    "length": "size",
    "nb_filter": "filters",
    "output_dim": "units",
    "p": "rate",
    "pool_length": "pool_size",
    "sigma": "stddev",
    "stride": "strides",
    "subsample": "strides",
    "subsample_length": "strides",
}
_KERNEL_SIZES = ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
_OF_TRAINING = re.compile(r"(\w+_)?init|dropout(_[WU])?|transform_bias")
_ORDERINGS = {"th": "channels_first", "tf": "channels_last"}


def modernized(kind: str, config: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns a layer's class and settings as Keras 2 would have them."""
    kind = _KINDS.get(kind) or re.sub(r"(Atrous)?Convolution(?=\dD$)", "Conv", kind)
    if kind in ("Lambda", "Merge"):
        return kind, config
    new = {_RENAMED.get(k, k): v for k, v in config.items() if not _OF_TRAINING.fullmatch(k)}
    if sizes := [new.pop(key) for key in _KERNEL_SIZES if key in new]:
        new["kernel_size"] = sizes
    if "dim_ordering" in new:
        ordering = new.pop("dim_ordering")
        new["data_format"] = _ORDERINGS.get(ordering, ordering)
    if kind == "Embedding":
        new["output_dim"] = new.pop("units")
    if kind == "BatchNormalization" and new.get("mode") == 0:
        del new["mode"]
    if kind == "ZeroPadding2D" and isinstance(new["padding"], list) and len(new["padding"]) == 4:
        new["padding"] = [new["padding"][:2], new["padding"][2:]]
    return kind, new


def without_merged_branches(layers: list[Any], config: dict[str, Any]) -> list[Any]:
    """Makes a functional model of a Sequential that starts by merging others.

    It returns the layers, and adds the inputs and outputs to `config`.
    """
    flat: list[Any] = []
    inputs: list[Any] = []

    def add(kind: str, settings: dict[str, Any], sources: list[Any]) -> list[Any]:
        nodes = [sources] if sources else []
        name = settings["name"]
        flat.append({"class_name": kind, "config": settings, "name": name, "inbound_nodes": nodes})
        return [name, 0, 0]

    def chain(items: list[Any]) -> list[Any]:
        first = items[0]["config"]
        if items[0]["class_name"] == "Merge":
            sources = [chain(branch["config"]) for branch in first.pop("layers")]
        else:
            shape, dtype = first["batch_input_shape"], first.get("input_dtype")
            settings = {"name": f"{first['name']}_input", "batch_input_shape": shape}
            sources = [add("InputLayer", settings | {"dtype": dtype}, [])]
            inputs.extend(sources)
        for item in items:
            sources = [add(item["class_name"], item["config"], sources)]
        return list(sources[0])

    config["output_layers"], config["input_layers"] = [chain(layers)], inputs
    return flat
