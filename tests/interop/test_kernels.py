"""Every kernel against TensorFlow: its results, its attributes and its outputs' names."""

import importlib
import inspect
import pkgutil
from collections import defaultdict

import numpy as np
import pytest
from tensorflow.python.framework import op_def_registry

from fsio.runtime.core import registry
from tests.interop import op_cases
from tests.support import differential
from tests.support.op_cases import Program

CALLS, PROGRAMS = defaultdict(list), []
for family in pkgutil.iter_modules(op_cases.__path__):
    for entry in importlib.import_module(f"{op_cases.__name__}.{family.name}").CASES:
        (PROGRAMS if isinstance(entry, Program) else CALLS[entry.name]).append(entry)

BUILT_IN = {name: op for name, op in sorted(registry.OPS.items()) if op.built_in}


@pytest.mark.parametrize("name", sorted(CALLS))
def test_op_matches_tensorflow(name):
    for case in CALLS[name]:
        try:
            differential.check_case(case)
        except BaseException as error:
            error.add_note(f"inputs: {case.inputs}\nattributes: {case.attributes}")
            raise


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_program_matches_tensorflow(program, tmp_path):
    differential.check_program(program, tmp_path)


def test_every_op_has_a_case():
    covered = {name for name, cases in CALLS.items() if not all(case.fails for case in cases)}
    for program in PROGRAMS:
        graph = differential.build_program(program)[0].as_graph_def()
        bodies = [graph.node, *(function.node_def for function in graph.library.function)]
        covered.update(node.op for body in bodies for node in body)
    assert sorted(BUILT_IN.keys() - covered) == []


def test_attribute_defaults_are_tensorflows():
    wrong = []
    for name, op in BUILT_IN.items():
        for attribute in op_def_registry.get(name).attr:
            if attribute.name in op.attributes and attribute.HasField("default_value"):
                ours = op.attributes[attribute.name].default
                if not _same_default(ours, differential.attribute_value(attribute.default_value)):
                    wrong.append(f"{name}.{attribute.name}")
    assert wrong == []


def test_every_attribute_is_declared_or_ignored():
    unknown = [
        f"{name}.{attribute.name}"
        for name, op in BUILT_IN.items()
        for attribute in op_def_registry.get(name).attr
        if not op.knows(attribute.name)
    ]
    assert unknown == []


def test_outputs_are_named_as_in_tensorflow():
    wrong = []
    for name, op in BUILT_IN.items():
        theirs = tuple(map(_spelling, op_def_registry.get(name).output_arg))
        single = len(theirs) == 1 and "*" not in theirs[0]
        if not (single if op.outputs is None else op.outputs == theirs):
            wrong.append((name, theirs))
    assert wrong == []


def _spelling(output):
    size = output.number_attr or output.type_list_attr
    return f"{output.name}*{size}" if size else output.name


def _same_default(ours, theirs):
    if ours is inspect.Parameter.empty:
        return False
    if isinstance(theirs, float):
        return np.float32(ours) == np.float32(theirs)
    return (ours.encode() if isinstance(ours, str) else ours) == theirs
