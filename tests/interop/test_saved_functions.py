"""The functions of a SavedModel, its custom gradients and its tables, against TensorFlow."""

import collections
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.function import Defun

import fsio
from fsio import runtime
from fsio.cli import main
from tests.support.op_cases import floats

v1 = tf.compat.v1
X = floats(2, 3)
ROWS = tf.TensorSpec([None, 3])
Pair = collections.namedtuple("Pair", ["low", "high"])


class Encoder(tf.Module):
    def __init__(self, vocabulary):
        self.rows = tf.Variable(floats(3, 2), name="same")
        lines = tf.lookup.TextFileInitializer(vocabulary, tf.string, -2, tf.int64, -1)
        self.table = tf.lookup.StaticHashTable(lines, 2)
        self.notes = tf.saved_model.Asset(vocabulary)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def embed(self, words):
        return tf.gather(self.rows, self.table[words]), tf.io.read_file(self.notes)


class Reusable(tf.Module):
    def __init__(self, vocabulary):
        self.encoder = self.twin = Encoder(vocabulary)
        self.w, self.count = tf.Variable(floats(3), name="same"), tf.Variable(0)
        offset = tf.constant(floats(3, seed=1))
        self.shift = tf.function(lambda x, by=2.0: x * by + offset).get_concrete_function(ROWS, 5.0)
        for training in True, False:
            self.__call__.get_concrete_function(ROWS, training)
        self.__call__.get_concrete_function(ROWS, mask=ROWS)
        for spec in tf.TensorSpec([], tf.int32), tf.TensorSpec([], tf.float64), tf.TensorSpec([]):
            self.double.get_concrete_function(spec)
        self.nested.get_concrete_function({"z": ROWS, "a": [ROWS, (ROWS, 3)]}, ROWS, mode="sum")
        self.tick.get_concrete_function()

    @tf.function
    def __call__(self, x, training=False, *, mask=None):
        y = x * self.w * (2 if training else 1)
        return y if mask is None else y * mask

    @tf.function
    def double(self, x):
        return x * 2

    @tf.function
    def nested(self, inputs, *more, **options):
        first, (second, times) = inputs["a"]
        return {"z": Pair(inputs["z"] - first, second * times), "a": [None, more[0]]}

    @tf.function
    def tick(self):
        self.count.assign_add(1)

    @tf.function(input_signature=[tf.RaggedTensorSpec([None, None], tf.float32)])
    def sparse(self, rows):
        return rows.to_sparse()

    @tf.function
    def untraced(self, x):
        return x


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions")
    (folder / "words.txt").write_text("pear\nfig\n")
    tf.saved_model.save(Reusable(str(folder / "words.txt")), str(folder / "model"), signatures={})
    return folder / "model"


@pytest.fixture(scope="module")
def both(folder):
    return runtime.load(folder), tf.saved_model.load(str(folder))


def assert_same(ours, theirs):
    tf.nest.assert_same_structure(ours, theirs)
    for actual, expected in zip(tf.nest.flatten(ours), tf.nest.flatten(theirs), strict=True):
        if expected is None:
            assert actual is None
        elif expected.dtype == tf.string:
            assert actual.tolist() == expected.numpy()
        else:
            np.testing.assert_allclose(actual, np.asarray(expected), 1e-6, strict=True)


@pytest.mark.parametrize(
    ("path", "arguments", "keywords"),
    [
        ("__call__", [X], {}),
        ("__call__", [X, True], {}),
        ("__call__", [], {"training": True, "x": X}),
        ("__call__", [X.tolist()], {"mask": X + 1}),
        ("double", [3], {}),
        ("double", [3.0], {}),
        ("double", [3.5], {}),
        ("double", [np.array(3, np.float32)], {}),
        ("double", [np.array(3, np.float64)], {}),
        ("nested", [{"a": [X, (X + 1, 3)], "z": X * 3}, -X], {"mode": "sum"}),
        ("encoder/embed", [["fig", "plum"]], {}),
        ("twin/embed", [], {"words": ["pear"]}),
        ("shift", [tf.constant(X)], {}),
    ],
)
def test_a_call_chooses_the_variant_that_tensorflow_does(both, path, arguments, keywords):
    model, theirs = both
    for name in path.split("/"):
        theirs = getattr(theirs, name)
    assert_same(model.functions[path](*arguments, **keywords), theirs(*arguments, **keywords))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(X, "yes"), "'training' must be True, not 'yes'"),
        (lambda m: m(X[0]), r"shape \[\?, 3\]"),
        (lambda m: m(X, x=X), "twice"),
        (lambda m: m(X, depth=2), "depth"),
        (lambda m: m(X, np.ones(2)), "a tensor of shape"),
        (lambda m: m.functions["untraced"](X), "before it was ever called"),
        (lambda m: m.functions["encoder"], "no function 'encoder'; it has"),
    ],
)
def test_a_call_that_suits_no_variant_says_why(both, call, message):
    with pytest.raises(fsio.InvalidArgumentError, match=message):
        call(both[0])


def test_functions_share_the_models_state_and_are_seen_by_a_tape(folder):
    model = runtime.load(folder)
    assert model.functions["tick"]() is None
    assert model.variables["count/.ATTRIBUTES/VARIABLE_VALUE"] == 1
    with runtime.GradientTape() as tape:
        y = model(X, training=True)
    np.testing.assert_allclose(tape.gradient(y, tape.watched_variables())[0], 2 * X.sum(0), 1e-6)


def test_ragged_and_sparse_tensors_go_as_their_parts(both):
    found = both[0].functions["sparse"]([[1.0, 2, 3], [0, 1, 3]])
    assert {name: part.tolist() for name, part in found.items()} == {
        "indices": [[0, 0], [1, 0], [1, 1]],
        "values": [1, 2, 3],
        "dense_shape": [2, 2],
    }


def test_the_command_shows_and_runs_functions(folder, capsys):
    def command(*words):
        assert main([words[0], str(folder), *words[1:]]) == 0, capsys.readouterr()
        return capsys.readouterr().out

    assert "training=True" in command("inspect")
    listed = json.loads(command("inspect", "--json"))["model"]["functions"]
    assert listed["encoder/embed"]["variants"][0]["inputs"]["words"]["dtype"] == "string"
    ran = json.loads(command("run", "-i", "x=[[1, 1, 1]]", "-i", "training=true", "--json"))
    np.testing.assert_allclose(ran["outputs"]["output_0"]["values"], [2 * floats(3)], 1e-6)
    assert "pear" in command("run", "--function", "encoder/embed", "-i", "fig")


def _reversed(module, x):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda g: -g))(x)


def _with_a_tensor_that_only_the_gradient_needs(module, x):
    @tf.custom_gradient
    def rounded(x):
        slope = tf.cos(x)
        return tf.round(x), lambda g: g * slope * x

    return rounded(x)


def _with_a_variable(module, x):
    @tf.custom_gradient
    def scaled(x):
        return x * module.v, lambda g, variables: (g * 7 * module.v, [g * x * 3])

    return scaled(x)


def _in_a_loop(module, x):
    return tf.while_loop(
        lambda i, y: i < 2, lambda i, y: (i + 1, _reversed(module, y) * x), (0, x)
    )[1]


def _swish(module, x):
    return tf.nn.silu(x)


def _saved_with(function, folder, **options):
    module = tf.Module()
    module.w, module.v = tf.Variable([1.3, 2.6]), tf.Variable([0.5, -2.0])
    module.f = tf.function(lambda x: function(module, x * module.w), [tf.TensorSpec([2])])
    tf.saved_model.save(module, str(folder), options=tf.saved_model.SaveOptions(**options))
    return module, runtime.load(folder)


@pytest.mark.parametrize(
    "function",
    [_reversed, _with_a_tensor_that_only_the_gradient_needs, _with_a_variable, _in_a_loop, _swish],
)
def test_a_saved_custom_gradient_is_used(function, tmp_path):
    module, model = _saved_with(function, tmp_path)
    x = np.float32([1, 2])
    with tf.GradientTape() as tape:
        y = module.f(x)
    expected = tape.gradient(y, [module.v, module.w], unconnected_gradients="zero")
    with runtime.GradientTape() as tape:
        y = model.functions["f"](x)
    found = tape.gradient(y, list(model.variables.values()), unconnected_gradients="zero")
    np.testing.assert_allclose(found, expected, 1e-5)
    with runtime.ForwardAccumulator(list(model.variables.values()), [x, x]) as forward:
        y = model.functions["f"](x)
    np.testing.assert_allclose(forward.jvp(y), sum(expected) * x, 1e-5)


def test_a_custom_gradient_that_was_not_saved_is_refused(tmp_path):
    _, model = _saved_with(_reversed, tmp_path / "without", experimental_custom_gradients=False)
    _, whole = _saved_with(_reversed, tmp_path / "with")
    traced = runtime.function(lambda x: whole.functions["f"](x), x=runtime.TensorSpec([2]))
    for function in model.functions["f"], traced:
        with runtime.GradientTape() as tape:
            y = function([1.0, 2.0])
        np.testing.assert_allclose(y, [1.3, 5.2])
        with pytest.raises(fsio.UnimplementedError, match="custom gradient"):
            tape.gradient(y, tape.watched_variables())


def test_the_overrides_of_tensorflow_1_are_used(tmp_path):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [3], "x")
        slope = Defun(tf.float32, tf.float32, func_name="slope")(lambda x, g: g * x * 5)
        with graph.gradient_override_map({"Sign": "Identity"}):
            signs = tf.sign(x)
        y = tf.identity(
            signs * 2 + Defun(tf.float32, grad_func=slope, func_name="step")(lambda x: x + 1)(x),
            "y",
        )
        with v1.Session() as session:
            expected = session.run(tf.gradients(y, x)[0], {x: X[0]})
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    source = runtime.Tensor(X[0])
    with runtime.GradientTape() as tape:
        tape.watch(source)
        y = runtime.load(tmp_path / "graph.pb").run("y", {"x": source})
    np.testing.assert_allclose(tape.gradient(y, source), expected, 1e-6)


TABLES = {
    "mutable": lambda: tf.lookup.experimental.MutableHashTable(tf.string, tf.float32, -1.0),
    "dense": lambda: tf.lookup.experimental.DenseHashTable(tf.string, tf.float32, -1.0, "", "$", 4),
    "dense numbers": lambda: tf.lookup.experimental.DenseHashTable(
        tf.int64, tf.float32, -1.0, 0, 1, 4
    ),
}


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_is_saved_as_it_is_now(kind, tmp_path):
    module = tf.Module()
    module.table = table = TABLES[kind]()
    specs = [tf.TensorSpec([None], table.key_dtype), tf.TensorSpec([None])]
    module.put, module.get = (
        tf.function(lambda k, v: [table.insert(k, v), table.size()][1], specs),
        tf.function(table.lookup, specs[:1]),
    )
    numbers = np.arange(-320, 320, 16) + 2
    keys = numbers if table.key_dtype == tf.int64 else [f"key {number}" for number in numbers]
    module.put(keys[:1], [0.5])
    tf.saved_model.save(module, str(tmp_path / "first"), signatures={})
    model = runtime.load(tmp_path / "first")
    model.functions["put"](keys[1:-1], numbers[1:-1])
    model.save(tmp_path / "second")
    expected = [0.5, *numbers[1:-1], -1]
    assert tf.saved_model.load(str(tmp_path / "second")).get(keys).numpy().tolist() == expected
    assert runtime.load(tmp_path / "second").functions["get"](keys).tolist() == expected


def test_assets_are_saved_as_they_were_loaded_and_never_mixed(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "own")
    model = runtime.load(tmp_path / "own")
    (tmp_path / "own/assets/words.txt").write_text("fig\npear\n")
    model.save(tmp_path / "copy")
    assert (tmp_path / "copy/assets/words.txt").read_text() == "pear\nfig\n"
    with pytest.raises(fsio.FailedPreconditionError, match="assets"):
        runtime.load(tmp_path / "own").save(tmp_path / "copy", overwrite=True)


def test_a_table_that_the_caller_filled_is_served(tmp_path):
    with tf.Graph().as_default() as graph:
        rows = tf.lookup.KeyValueTensorInitializer(["a", "b"], np.int64([4, 5]))
        tf.identity(v1.lookup.StaticHashTable(rows, -1).lookup(tf.constant(["b", "c"])), "y")
        v1.tables_initializer("fill")
    (tmp_path / "graph.pb").write_bytes(graph.as_graph_def().SerializeToString())
    model = runtime.load(tmp_path / "graph.pb")
    model.run("fill")
    model.save(tmp_path / "served")
    with v1.Session(graph=tf.Graph()) as session:
        v1.saved_model.load(session, ["serve"], str(tmp_path / "served"))
        assert session.run("y:0").tolist() == [5, -1]
    assert runtime.load(tmp_path / "served").run("y").tolist() == [5, -1]
