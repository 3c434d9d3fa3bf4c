"""Every gradient rule against TensorFlow's, at the first and second order, and when traced."""

import functools
import types

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops import control_flow_util
from tensorflow.python.util import tf_inspect

import fsio
from fsio import runtime
from fsio.runtime.eager.rules import RULES
from scripts import op_defs
from tests.support.gradient_cases import CASES, floats

# The outputs that have gradients in TensorFlow, where that is not all the floats.
OUTPUTS = {
    "BlockLSTM": [1, 6],
    "LSTMBlockCell": [1, 6],
    "GRUBlockCell": [3],
    "FusedBatchNorm": [0],
    "SoftmaxCrossEntropy": [0],
    "SparseSoftmaxCrossEntropy": [0],
}
# TensorFlow has no second gradient for these, or we lack one.
FIRST_ORDER_ONLY = (
    *("BlockLSTM", "LSTMBlockCell", "GRUBlockCell", "LRN", "Resize", "ScaleAndTranslate"),
    *("SparseSegment", "MaxPool3D", "MaxPoolV2", "MaxPoolGrad", "Lgamma", "MatrixDiag"),
    *("MirrorPad",),
)


class RawOps:
    """`tf.raw_ops`, taking inputs by position."""

    def __getattr__(self, name):
        function = getattr(tf.raw_ops, name)
        keywords = tf_inspect.getfullargspec(function).args
        return lambda *inputs, **more: function(**dict(zip(keywords, inputs, strict=False)), **more)


def _gru_cell(x, h, w_ru, w_c, b_ru, b_c):
    """As its documentation defines it. TensorFlow registers no gradient for the op."""
    r, u = tf.split(tf.sigmoid(tf.concat([x, h], 1) @ w_ru + b_ru), 2, 1)
    c = tf.tanh(tf.concat([x, h * r], 1) @ w_c + b_c)
    return r, u, c, (1 - u) * c + u * h


def _lstm_cell(x, *others, **attributes):
    """A sequence of one step. TensorFlow registers no gradient for the op."""
    return [y[0] for y in RawOps().BlockLSTM(1, x[None], *others, **attributes)]


def _keras_lstm(length, x, cell, hidden, weights, *others, **attributes):
    """TensorFlow's own gradient for BlockLSTMV2 takes the gates in the order of BlockLSTM."""

    def reordered(columns):
        admit, forget, candidate, emit = tf.split(columns, 4, -1)
        return tf.concat([admit, candidate, forget, emit], -1)

    parameters = reordered(weights), *others[:-1], reordered(others[-1])
    return RawOps().BlockLSTM(length, x, cell, hidden, *parameters, forget_bias=0, **attributes)


TF = types.SimpleNamespace(
    ops=RawOps(), Tensor=tf.constant, Variable=tf.Variable, GradientTape=tf.GradientTape
)
TF.ops.GRUBlockCell, TF.ops.LSTMBlockCell = _gru_cell, _lstm_cell
TF.ops.BlockLSTMV2, TF.ops.Snapshot = _keras_lstm, tf.identity


def is_source(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"


def sources_of(case):
    return [value for value in tf.nest.flatten(case.inputs) if is_source(value)]


def as_function(library, case):
    """Returns the case as a function from its sources to its float outputs."""

    def function(*sources):
        given = iter(sources)
        inputs = tf.nest.map_structure(lambda x: next(given) if is_source(x) else x, case.inputs)
        outputs = getattr(library.ops, case.name)(*inputs, **case.attributes)
        outputs = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
        chosen = next((v for name, v in OUTPUTS.items() if case.name.startswith(name)), None)
        if chosen:
            return [outputs[index] for index in chosen]
        return [y for y in outputs if "float" in y.dtype.name]

    return function


def scrambled(ops, y):
    """A function of `y` that treats no two elements alike, and has a second derivative."""
    flat = ops.Reshape(y, [-1])
    return ops.Sin(flat * 0.3 + ops.Cast(ops.Range(0, ops.Size(flat), 1), DstT=y.dtype))


def gradients(library, function, sources):
    with library.GradientTape() as tape:
        tape.watch(sources)
        targets = [scrambled(library.ops, y) for y in function(*sources)]
    found = tape.gradient(targets, sources, unconnected_gradients="zero")
    return [tf.convert_to_tensor(g) for g in found] if library is TF else found


def assert_close(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        expected = np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        scale = max(1, np.abs(expected).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 * scale, equal_nan=False)


def derivative(library, case, order):
    if not order:
        return as_function(library, case)
    return lambda *sources: gradients(library, derivative(library, case, order - 1), list(sources))


def compare(case, order):
    arrays = sources_of(case)
    assert_close(*(derivative(lib, case, order)(*map(lib.Tensor, arrays)) for lib in (runtime, TF)))


def cases(wanted=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(wanted, CASES)), ids=lambda case: case.name)


@cases()
def test_first_order(case):
    compare(case, order=1)


def has_second_order(case):
    """TensorFlow's second derivative leaves out the labels of a cross-entropy."""
    has_labels = case.name == "SoftmaxCrossEntropyWithLogits" and len(sources_of(case)) == 2
    return not has_labels and not case.name.startswith(FIRST_ORDER_ONLY)


@cases(has_second_order)
def test_second_order(case):
    compare(case, order=2)


def forward(accumulator, library, function, arrays):
    sources = list(map(library.Tensor, arrays))
    tangents = [library.Tensor(floats(*x.shape, seed=7).astype(x.dtype)) for x in arrays]
    with accumulator(sources, tangents) as watcher:
        outputs = function(*sources)
    return watcher.jvp(outputs, unconnected_gradients="zero"), tangents


@cases()
def test_forward_mode(case):
    """Where TensorFlow's own fails, for a sparse or no second gradient, its transpose is used."""
    arrays = sources_of(case)
    ours, tangents = forward(
        runtime.ForwardAccumulator, runtime, as_function(runtime, case), arrays
    )
    is_sparse = any(kind in case.name for kind in ("Segment", "Gather", "ScatterNd", "Stitch"))
    if has_second_order(case) and not is_sparse:
        assert_close(
            ours, forward(tf.autodiff.ForwardAccumulator, TF, as_function(TF, case), arrays)[0]
        )
        return
    sources = list(map(tf.constant, arrays))
    with tf.GradientTape() as tape:
        tape.watch(sources)
        outputs = as_function(TF, case)(*sources)
    weights = [tf.constant(floats(*y.shape, seed=8)) for y in outputs]
    slopes = map(tf.convert_to_tensor, tape.gradient(outputs, sources, weights, "zero"))
    products = (sum(map(np.vdot, *pair)) for pair in ((ours, weights), (slopes, tangents)))
    np.testing.assert_allclose(*products, rtol=1e-3, atol=1e-3)


def test_tensorflow_runs_every_rule_once_exported(tmp_path):
    functions, expected = {}, {}
    for number, case in enumerate(CASES):
        arrays = {f"x{index}": array for index, array in enumerate(sources_of(case))}
        specs = {name: runtime.TensorSpec(array.shape) for name, array in arrays.items()}

        def function(case=case, **sources):
            return gradients(runtime, as_function(runtime, case), list(sources.values()))

        name = f"{case.name}_{number}"
        functions[name] = runtime.function(function, **specs)
        expected[name] = arrays, function(**{k: runtime.Tensor(v) for k, v in arrays.items()})
    runtime.export(tmp_path, functions)
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        stored = tf.compat.v1.saved_model.load(session, ["serve"], str(tmp_path)).signature_def
        feeds = {
            stored[name].inputs[key].name: array
            for name, (arrays, _) in expected.items()
            for key, array in arrays.items()
        }
        fetches = {n: {k: y.name for k, y in stored[n].outputs.items()} for n in expected}
        results = session.run(fetches, feeds)
    for name, (_, outputs) in expected.items():
        for index, output in enumerate(outputs):
            actual = results[name][f"output_{index}"]
            np.testing.assert_allclose(actual, output, rtol=1e-3, atol=1e-3, err_msg=name)


def lists(ops, x):
    kind = {"element_dtype": x.dtype}
    items = ops.TensorListFromTensor(x, [2])
    items = ops.TensorListSetItem(items, 1, ops.TensorListGetItem(items, 2, [2], **kind) * x[0])
    items = ops.TensorListPushBack(ops.TensorListResize(items, 3), x[1] * x[3])
    rest, last = ops.TensorListPopBack(items, [2], **kind)
    return [ops.TensorListStack(rest, [2], **kind), last]


def scattered_lists(ops, x):
    kind = {"element_dtype": x.dtype}
    items = ops.TensorListScatterV2(x, [3, 0, 1, 2], [2], 4)
    other = ops.TensorListScatterIntoExistingList(
        ops.TensorListScatter(x, [1, 0, 2, 3], [2]), x[:1], [2]
    )
    joined = ops.TensorListConcatV2(other, [2], np.int64([]), **kind)[0]
    return [ops.TensorListGather(items, [2, 0], [2], **kind), joined]


def arrays(ops, x):
    kind = {"dtype": x.dtype}
    handle, flow = ops.TensorArrayV3(5, clear_after_read=False, **kind)
    flow = ops.TensorArrayScatterV3(handle, [3, 0, 1, 2], x, flow)
    flow = ops.TensorArrayWriteV3(
        handle, 4, ops.TensorArrayReadV3(handle, 1, flow, **kind) * 2, flow
    )
    picked = ops.TensorArrayGatherV3(handle, [4, 0], flow, **kind)
    return [picked, ops.TensorArrayConcatV3(handle, flow, **kind)[0]]


PROGRAMS = [lists, scattered_lists, arrays]


@pytest.mark.parametrize("program", PROGRAMS)
def test_lists_and_arrays(program, monkeypatch):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)  # For TensorArrays.
    x = floats(4, 2)
    ours = gradients(runtime, functools.partial(program, runtime.ops), [runtime.Tensor(x)])
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        source = tf.constant(x)
        targets = [scrambled(TF.ops, y) for y in program(TF.ops, source)]
        theirs = session.run(tf.gradients(targets, [source]))
    assert_close(ours, theirs)

    def scrambled_outputs(x):
        return [scrambled(runtime.ops, y) for y in program(runtime.ops, x)]

    changes, (tangent,) = forward(runtime.ForwardAccumulator, runtime, scrambled_outputs, [x])
    np.testing.assert_allclose(
        sum(np.sum(np.asarray(c)) for c in changes), np.vdot(theirs[0], tangent), 1e-4
    )


def variable_reads(library, table):
    ops, kind = library.ops, {"dtype": table.dtype}
    return [
        ops.ReadVariableOp(table.handle, **kind),
        ops.ResourceGather(table.handle, [[2, 0], [2, 1]], **kind),
        ops.ResourceGatherNd(table.handle, [[2, 0], [2, 1]], **kind),
    ]


def test_reading_variables():
    ours, theirs = (
        gradients(
            library, functools.partial(variable_reads, library), [library.Variable(floats(3, 2))]
        )
        for library in (runtime, TF)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize(("library", "error"), [(runtime, fsio.Error), (TF, LookupError)])
def test_prevent_gradient(library, error):
    with pytest.raises(error):
        gradients(library, lambda x: [library.ops.PreventGradient(x)], [library.Tensor(1.0)])


def test_every_rule_has_a_case():
    programs = [*PROGRAMS, variable_reads]
    covered = {case.name for case in CASES} | {"PreventGradient", "IdentityN"}
    covered |= {"MaxPool3DGrad", "MaxPoolGradV2", "MatrixSetDiagV3"}  # By forward mode.
    covered |= {name for program in programs for name in program.__code__.co_names}
    built_in = {
        name
        for name, rule in RULES.items()
        if getattr(rule, "func", rule).__module__.startswith("fsio")
    }
    assert built_in - covered == set()


def test_the_table_of_op_definitions_is_current():
    assert op_defs.PATH.read_text() == op_defs.table(), "run `python -m scripts.op_defs`"
