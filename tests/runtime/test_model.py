"""Calling a model: inputs, fetches, errors, state and threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fsio
from fsio import runtime
from fsio.runtime.core import registry
from tests.support import graphs
from tests.support.depth import trials
from tests.support.graphs import FLOAT, INT, STRING, const, function, model_of, node, placeholder

WEIGHTS = np.float32([[1, -2], [3, 4], [-5, 6]])
LAYER = (
    placeholder("x", shape=(-1, 3)),
    const("w", WEIGHTS),
    const("b", [0.5, -0.5]),
    node("product", "MatMul", "x", "w", T=FLOAT),
    node("sum", "BiasAdd", "product", "b"),
    node("y", "Relu", "sum"),
    node("z", "Neg", "y"),
    node("out", "Tanh", "z"),
)
COUNTER = (
    placeholder("x"),
    node("v", "VariableV2", dtype=FLOAT, shape=(2,)),
    node("set", "Assign", "v", "x"),
    node("add", "AssignAdd", "v", "x"),
)


def expected(x):
    return np.tanh(-np.maximum(x @ WEIGHTS + [0.5, -0.5], 0))


@pytest.fixture
def layer():
    return model_of(*LAYER, inputs=["x"], outputs=["out"]).signatures["serving_default"]


@pytest.fixture
def private_ops():
    before = dict(registry.OPS)
    yield
    registry.OPS.clear()
    registry.OPS.update(before)


def test_inputs_are_converted_where_nothing_is_lost(layer):
    x = np.float32([[1, 2, 3], [0, -1, 0]])
    forms = [x.tolist(), x.astype(int), x.astype(">f4"), x.astype(float), np.asfortranarray(x)]
    for form in forms:
        for outputs in (layer(x=form), layer({"x": form})):
            assert outputs["out"].dtype == np.float32
            np.testing.assert_allclose(outputs["out"], expected(x), 1e-6)
    text = model_of(placeholder("x", STRING)).run("x", {"x": ["é", b"nul\0"]})
    assert text.tolist() == [b"\xc3\xa9", b"nul\0"]


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ({}, "missing for 'x'"),
        ({"x": [[1, 2, 3]], "X": 1}, "no input is called 'X'"),
        ({"x": [1, 2, 3]}, r"shape \[\?, 3\], not \[3\]"),
        ({"x": [["a", "b", "c"]]}, "type float32, not string"),
        ({"x": [[1j, 2, 3]]}, "type float32, not complex128"),
        ({"x": None}, "type float32"),
        ({"x": [[1], [2, 3]]}, "not a tensor"),
        (np.zeros((1, 3)), "by name"),
    ],
)
def test_bad_inputs_are_explained(layer, inputs, complaint):
    with pytest.raises(fsio.InvalidArgumentError, match=complaint):
        layer(inputs)


@pytest.mark.parametrize(
    ("dtype", "value"), [(INT, 1.5), (INT, 2**40), (np.dtype("u1"), -1), (STRING, 1)]
)
def test_lossy_inputs_are_refused(dtype, value):
    with pytest.raises(fsio.InvalidArgumentError, match="input 'x'"):
        model_of(placeholder("x", dtype)).run("x", {"x": value})


def test_any_tensor_can_be_fed_or_fetched():
    fetches = {"a": ["y:0", "sum"], "b": ("product:0",)}
    results = model_of(*LAYER).run(fetches, {"product:0": [[1, -1]]})
    assert [array.tolist() for array in results["a"]] == [[[1.5, 0]], [[1.5, -1.5]]]
    assert results["b"][0].dtype == np.float32


def test_wrong_names_are_explained():
    model = model_of(*LAYER)
    with pytest.raises(fsio.InvalidArgumentError, match="did you mean 'product'"):
        model.run("prodcut:0")
    with pytest.raises(fsio.InvalidArgumentError, match="no output 3"):
        model.run("w:3")
    with pytest.raises(fsio.InvalidArgumentError, match="need a value: x:0"):
        model.run("y")
    with pytest.raises(KeyError, match="it has 'serving_default'"):
        model.signatures["predict"]


def test_a_failing_kernel_is_named_even_in_a_replay():
    nodes = placeholder("i", INT), const("w", WEIGHTS), node("j", "Abs", "i")
    model = model_of(*nodes, node("rows", "Gather", "w", "j"), node("y", "Neg", "rows"))
    for _ in range(3):
        assert model.run("y", {"i": [1]}).tolist() == [[-3, -4]]
    with pytest.raises(fsio.InvalidArgumentError, match="Gather node 'rows': index 7"):
        model.run("y", {"i": [7]})


def test_a_replay_notices_shapes_that_depend_on_values():
    nodes = placeholder("n", INT), const("one", 1.0), node("size", "Abs", "n")
    model = model_of(*nodes, node("fill", "Fill", "size", "one"), node("y", "Neg", "fill"))
    for size in (1, 1, 1, 3, 1):
        assert model.run("y", {"n": [size]}).tolist() == [-1] * size


def test_unsupported_ops_are_reported_together_and_only_if_needed():
    odd = node("a", "Mystery", "w"), node("c", "Neg", "a", turbo=True), node("d", "Riddle", "c")
    both = function(
        "both", ["x"], ["good", "bad"], node("good", "Neg", "x"), node("bad", "Enigma", "x")
    )
    model = model_of(const("w", 2.0), *odd, node("call", "PartitionedCall", "w", f=both), both)
    with pytest.raises(
        fsio.UnimplementedError, match=r"Enigma; Mystery; Neg with .*'turbo'; Riddle"
    ):
        model.run(["d:0", "call:1"])
    assert model.run(["call:0", "d:0"], {"d:0": 5}) == [-2, 5]


def test_an_unsupported_initializer_stops_only_what_needs_it(tmp_path):
    table = node("table", "HashTableV2", key_dtype=STRING, value_dtype=INT)
    nodes = table, node("fill", "FillTable", "table"), node("size", "LookupTableSizeV2", "table")
    saved = graphs.saved_model(*nodes, const("y", 3))
    saved.meta_graphs[0].collection_def["saved_model_main_op"].node_list.value.append("fill")
    model = runtime.load(graphs.write(tmp_path, saved))
    assert model.run("y") == 3
    with pytest.raises(fsio.UnimplementedError, match="FillTable"):
        model.run("size")


@pytest.mark.usefixtures("private_ops")
def test_register_op_adds_and_replaces_kernels(layer):
    @runtime.register_op("DivMod", outputs=["quotient", "remainder"])
    def div_mod(x, *, by=2):
        return divmod(x, by)

    model = model_of(const("x", 17), node("y", "DivMod", "x", by=5))
    assert model.run(["y:0", "y:1"]) == [3, 2]
    runtime.register_op("Relu", lambda x: np.abs(x))
    for _ in range(3):
        np.testing.assert_allclose(layer(x=[[0, 0, 0]])["out"], np.tanh([[-0.5, -0.5]]), 1e-6)


def test_nothing_is_shared_with_the_caller(layer):
    model, x = model_of(*COUNTER, const("c", [1.0])), np.float32([1, 2])
    for array in model.run(["set", "c", "x"], {"x": x}):
        array += 100
    assert x.tolist() == [1, 2]
    x += 100
    assert [array.tolist() for array in model.run(["v", "c"])] == [[1, 2], [1]]
    assert not np.asarray(model.variables["v"]).flags.writeable
    rows = [np.float32([[i, 0, 0]]) / 9 for i in range(5)]
    outputs = [layer(x=row)["out"] for row in rows]
    np.testing.assert_allclose(outputs, [expected(row) for row in rows], 1e-6)


def test_threads_get_their_own_answers_and_lose_no_update(layer):
    counter = model_of(*COUNTER)
    counter.run("set", {"x": [0, 0]})

    def work(seed):
        x = np.random.default_rng(seed).random((200 + seed % 3, 3), np.float32)
        counter.run("add", {"x": [1, 2]})
        np.testing.assert_allclose(layer(x=x)["out"], expected(x), atol=1e-5)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(400)))
    assert counter.run("v").tolist() == [400, 800]


def test_a_long_chain_of_nodes():
    count = trials(12_500)
    chain = [node(f"n{i + 1}", "AddV2", f"n{i}", "one") for i in reversed(range(count))]
    assert (
        model_of(*chain, placeholder("n0"), const("one", 1.0)).run(f"n{count}", {"n0": 0}) == count
    )


def test_profile_times_each_op(layer):
    outputs, times = layer.profile(x=[[1, 2, 3]])
    np.testing.assert_allclose(outputs["out"], expected(np.float32([[1, 2, 3]])), 1e-6)
    assert {(time.op, time.calls) for time in times} == {
        ("FusedMatMul", 1),
        ("Neg", 1),
        ("Tanh", 1),
    }


@pytest.mark.parametrize(
    ("files", "error", "complaint"),
    [
        ({}, fsio.NotFoundError, "no saved_model.pb"),
        ({"saved_model.pb": b""}, fsio.DataLossError, "damaged"),
        ({"saved_model.pb": b"version https://git-lfs.github.com"}, fsio.DataLossError, "LFS"),
        ({"graph.pbtxt": b"node { name: }"}, fsio.DataLossError, "malformed"),
        ({"graph.pbtxt": b"node {" + b"a {" * 5000}, fsio.DataLossError, "malformed"),
        ({"a.pb": b"", "b.pb": b""}, fsio.InvalidArgumentError, "several graphs"),
    ],
)
def test_what_is_not_a_model_is_explained(files, error, complaint, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(error, match=complaint) as caught:
        runtime.load(tmp_path)
    assert str(tmp_path) in str(caught.value)


def test_the_content_and_not_the_name_decides_the_kind(tmp_path):
    saved = graphs.saved_model(const("y", 3))
    kinds = {
        "saved-model": saved,
        "meta-graph": saved.meta_graphs[0],
        "graph-def": saved.meta_graphs[0].graph_def,
    }
    for kind, message in kinds.items():
        for content in (message.SerializeToString(), f"# A comment\n{message}".encode()):
            (tmp_path / "MODEL.bin").write_bytes(content)
            assert runtime.summarize(tmp_path / "MODEL.bin").kind == kind
            assert runtime.load(tmp_path / "MODEL.bin").run("y") == 3
