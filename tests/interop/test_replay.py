"""A kernel that a recording sees through must not freeze any of its inputs' values into it."""

import importlib
import pkgutil

import numpy as np
import pytest
import tensorflow as tf

from fsio.checkpoint.schema.protos.saved_model_pb2 import MetaGraphDef
from fsio.runtime import Model
from fsio.runtime.core.registry import OPS
from fsio.runtime.core.traits import NONE
from tests.interop import op_cases
from tests.support import differential
from tests.support.op_cases import Case

TRANSPARENT = {name: op.traits.replays for name, op in OPS.items() if op.traits.replays != NONE}
CASES = [
    entry
    for family in pkgutil.iter_modules(op_cases.__path__)
    for entry in importlib.import_module(f"{op_cases.__name__}.{family.name}").CASES
    if isinstance(entry, Case) and entry.name in TRANSPARENT and not entry.fails
]
NAMES = sorted(name for name in TRANSPARENT if not OPS[name].traits.container)


@pytest.mark.parametrize("name", NAMES)
def test_replay_gives_the_same_bits_on_other_values(name, monkeypatch):
    monkeypatch.setattr("fsio.runtime.planning.replay._MIN_STEPS", 1)
    cases = [case for case in CASES if case.name == name]
    assert cases
    for case in cases:
        with tf.Graph().as_default() as graph:
            node, inputs = differential.build_node(case)
        meta_graph = MetaGraphDef()
        meta_graph.graph_def.ParseFromString(graph.as_graph_def().SerializeToString())
        varying = list(zip(node.inputs, inputs, strict=True))[TRANSPARENT[name]]
        feeds = {tensor.name: differential.plain(value) for tensor, value in varying}
        decoys = {key: np.roll(value, 1) for key, value in feeds.items()}
        fetches = [output.name for output in node.outputs]
        model = Model(meta_graph)
        expected = model.run(fetches, feeds)
        model.run(fetches, decoys)
        for ours, first in zip(model.run(fetches, feeds), expected, strict=True):
            assert (ours.dtype, ours.shape) == (first.dtype, first.shape), case
            assert ours.dtype == object or ours.tobytes() == first.tobytes(), case
