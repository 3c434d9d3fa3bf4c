"""Runs a case through TensorFlow and through our kernels, and compares the results."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto
from tensorflow.python.framework import op_def_library, op_def_registry

import fsio
from fsio import runtime
from fsio.runtime.core import registry
from fsio.runtime.core.values import as_value
from tests.support.op_cases import BFLOAT16

v1 = tf.compat.v1

_TOLERANCES = {
    np.dtype(np.float16): 4e-3,
    BFLOAT16: 3e-2,
    np.dtype(np.float32): 1e-5,
    np.dtype(np.complex64): 1e-5,
    np.dtype(np.float64): 1e-10,
    np.dtype(np.complex128): 1e-10,
}
# The executor reports numpy's own complaints as InvalidArgumentError.
_REFUSALS = (fsio.Error, ValueError, IndexError, TypeError)


def check_case(case):
    """Fails unless the kernel does what TensorFlow does with one call."""
    with tf.Graph().as_default():
        node, inputs = build_node(case)
    if case.fails:
        with _session(node.graph) as session, pytest.raises(tf.errors.OpError):
            session.run(node, dict(zip(node.inputs, inputs, strict=True)))
        with pytest.raises(_REFUSALS):
            _run_kernel(node, inputs)
        return
    actual = _run_kernel(node, inputs)
    if case.equivalent:
        expected = [x.numpy() for x in tf.nest.flatten(case.equivalent(*map(tf.constant, inputs)))]
    else:
        with _session(node.graph) as session:
            expected, _ = session.run([node.outputs, node])
    expected = [plain(value) for value in expected]
    if case.view:
        assert [(a.dtype, a.shape) for a in actual] == [(e.dtype, e.shape) for e in expected]
        actual, expected = case.view(*actual), case.view(*expected)
    assert_same(actual, expected, case.tolerance)


def build_program(program):
    """Returns a program's graph, and the fetches of each of its runs."""
    with tf.Graph().as_default() as graph:
        return graph, [tf.nest.flatten(step) for step in program.build()]


def check_program(program, folder):
    """Fails unless each run of a graph gives what it gives in a TensorFlow session."""
    graph, steps = build_program(program)
    path = folder / "graph.pb"
    path.write_bytes(graph.as_graph_def().SerializeToString())
    for name, contents in program.files.items():
        (folder / name).write_bytes(contents)
    model = runtime.load(path)
    with _session(graph) as session, contextlib.chdir(folder):
        for fetches in steps:
            expected = session.run(fetches)
            actual = model.run([fetch.name for fetch in fetches], {})
            tensors = [i for i, value in enumerate(expected) if value is not None]
            assert_same([actual[i] for i in tensors], [expected[i] for i in tensors])


def assert_same(actual, expected, tolerance=None):
    """Fails unless two lists of tensors agree in dtype, shape and values."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(map(as_value, actual), map(plain, expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype in _TOLERANCES:
            limit = _TOLERANCES[theirs.dtype] if tolerance is None else tolerance
            wide = np.complex128 if theirs.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(ours.astype(wide), theirs.astype(wide), limit, limit)
        else:
            assert ours.tolist() == theirs.tolist()


def attribute_value(value):
    """Returns an AttrValue in the form that kernels receive."""
    kind = value.WhichOneof("value")
    if kind == "list":
        fields = value.list.ListFields()
        return tuple(_scalar(field.name, item) for field, items in fields for item in items)
    return _scalar(kind, getattr(value, kind))


def _scalar(kind, value):
    if kind == "type":
        return plain(np.empty(0, tf.as_dtype(value).as_numpy_dtype)).dtype
    if isinstance(value, TensorShapeProto):
        return None if value.unknown_rank else tuple(dim.size for dim in value.dim)
    return value


def plain(value):
    """Returns an array, with TensorFlow's record types for quantized values unwrapped."""
    array = as_value(value)
    return array.view(array.dtype[0]) if array.dtype.names else array


def _session(graph):
    config = v1.ConfigProto(inter_op_parallelism_threads=-1, intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return v1.Session(graph=graph, config=config)


def build_node(case):
    """Returns the op and its inputs' values. Those to be refused are hidden until it runs."""
    definition = op_def_registry.get(case.name)
    if definition.deprecation.version:
        older = {"producer": definition.deprecation.version - 1}
        tf.import_graph_def(v1.GraphDef(versions=older))
    values, types = [], {}

    def as_input(argument, value):
        wanted = argument.type or types.get(argument.type_attr)
        if isinstance(value, np.ndarray) and value.dtype.names:
            tensor = tf.constant(plain(value), tf.as_dtype(value.dtype))
        else:
            tensor = tf.convert_to_tensor(value, dtype_hint=wanted and tf.as_dtype(wanted))
        if argument.type_attr:
            types[argument.type_attr] = tensor.dtype
        values.append(as_value(tf.get_static_value(tensor)))
        return v1.placeholder(tensor.dtype) if case.fails else tensor

    inputs = {}
    for argument, value in zip(definition.input_arg, case.inputs, strict=True):
        if argument.number_attr or argument.type_list_attr:
            inputs[argument.name] = [as_input(argument, item) for item in value]
        else:
            inputs[argument.name] = as_input(argument, value)
    inferred = {
        name
        for argument in definition.input_arg
        for name in (argument.type_attr, argument.number_attr, argument.type_list_attr)
    }
    unset = dict.fromkeys({attribute.name for attribute in definition.attr} - inferred)
    _, _, node, _ = op_def_library._apply_op_helper(
        case.name, "node", **inputs, **unset | case.attributes
    )
    return node, values


def _run_kernel(node, values):
    op = registry.OPS[node.type]
    attributes = {name: attribute_value(value) for name, value in node.node_def.attr.items()}
    inputs = [plain(value).copy() for value in values]
    for array in inputs:
        array.flags.writeable = False
    with np.errstate(all="ignore"):
        result = op.bind(attributes)(*inputs)
    results = [result] if op.outputs is None else result if op.outputs else []
    return [as_value(value) for value in results]
