"""Saves of one checkpoint that run at once, from one host or from several."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import fsio
from fsio import checkpoint

SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "bundle": ("model", {}),
    "file": ("model.safetensors", {}),
    "shards": ("model.safetensors", {"max_shard_size": 64}),
}
"""Each way that a checkpoint is committed: a name, and the options of `save`."""


def state(number: int, size: int = 100) -> dict[str, Any]:
    """Returns a tree of about `size` bytes, every part of which shows `number`."""
    return {"number": number, "large": np.full(size // 2, number, np.int16), "end": [number]}


def number_in(uri: str) -> int:
    """Loads what `state` made, and checks that all of it is from one save."""
    tree: Any = checkpoint.load(uri)
    number: int = tree["number"]
    assert (tree["large"] == number).all() and tree["end"] == [number], "a mix of two saves"
    return number


def race(uris: Sequence[str], first: int, size: int = 100, **options: Any) -> list[int]:
    """Saves a state to each of `uris`, numbered from `first`. Returns those that returned."""
    start, returned = threading.Barrier(len(uris)), []

    def save(number: int, uri: str) -> None:
        tree = state(number, size)
        start.wait()
        with contextlib.suppress(fsio.AbortedError, fsio.AlreadyExistsError):
            checkpoint.save(uri, tree, **options)
            returned.append(number)

    with ThreadPoolExecutor(len(uris)) as pool:
        list(pool.map(save, range(first, first + len(uris)), uris))
    return returned
