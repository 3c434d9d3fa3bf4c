"""Keras 1's names for layers and settings, turned into those that came after."""

import re
from typing import Any

LEFT_AS_THEY_WERE = ("Highway", "MaxoutDense", "TimeDistributedDense")
"""The first versions of Keras 2 have these, with their old settings."""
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
    if kind.startswith("ZeroPadding") and isinstance(sides := new["padding"], dict):
        names = ("left", "right") if kind == "ZeroPadding1D" else ("top", "bottom", "left", "right")
        new["padding"] = [sides.get(f"{name}_pad", 0) for name in names]
    if kind == "ZeroPadding2D" and isinstance(new["padding"], list) and len(new["padding"]) == 4:
        new["padding"] = [new["padding"][:2], new["padding"][2:]]
    return kind, new


def without_merged_branches(layers: list[Any], config: dict[str, Any]) -> list[Any]:
    """Makes a functional model of a Sequential that starts by merging others.

    It returns the layers, and adds the inputs and outputs to `config`.
    """
    flat: dict[str, Any] = {}
    inputs: list[Any] = []

    def add(item: dict[str, Any], sources: list[Any]) -> list[Any]:
        """A layer that branches share is listed once. A nested Sequential has no name."""
        settings = item["config"]
        name = settings["name"] if isinstance(settings, dict) else f"branch_{len(flat)}"
        nodes = flat.setdefault(name, item | {"name": name, "inbound_nodes": []})["inbound_nodes"]
        if sources and sources not in nodes:
            nodes.append(sources)
        return [name, nodes.index(sources) if sources else 0, 0]

    def branch(settings: Any) -> list[Any]:
        if isinstance(settings, list):
            return chain(settings)
        flat.update({item["name"]: item for item in settings["layers"]})
        inputs.extend(settings["input_layers"])
        return list(settings["output_layers"][0])

    def chain(items: list[Any]) -> list[Any]:
        first = items[0]["config"]
        if items[0]["class_name"] == "Merge":
            sources = [branch(each["config"]) for each in first.pop("layers")]
        else:
            while "batch_input_shape" not in first:  # It starts with a model.
                first = (first if isinstance(first, list) else first["layers"])[0]["config"]
            settings = {
                "name": f"{first['name']}_input",
                "batch_input_shape": first["batch_input_shape"],
                "dtype": first.get("input_dtype") or first.get("dtype"),
            }
            sources = [add({"class_name": "InputLayer", "config": settings}, [])]
            inputs.extend(source for source in sources if source not in inputs)
        for item in items:
            sources = [add(item, sources)]
        return list(sources[0])

    config["output_layers"], config["input_layers"] = [chain(layers)], inputs
    return list(flat.values())
