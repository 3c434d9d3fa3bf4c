"""A graph cannot reach outside its folder, and cannot take more than the policy gives it."""

import contextlib
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio import checkpoint, runtime
from fsio.checkpoint import Policy
from fsio.checkpoint.schema.protos.graph_pb2 import AttrValue
from tests.support import graphs
from tests.support.depth import trials
from tests.support.graphs import FLOAT, STRING, const, function, model_of, node, placeholder

MIB = 1 << 20
TIGHT = Policy(max_run_seconds=0.2, max_run_bytes=64 * MIB, max_tensor_bytes=16 * MIB)
FOREVER = function("forever", ["x"], ["yes"], const("yes", True))


def refused(model, limit, feeds=None):
    with pytest.raises(fsio.ResourceExhaustedError, match=f"Policy.{limit}"):
        model.run("y:0", feeds)


def endless(body, *start, policy=TIGHT):
    return model_of(
        *start, node("y", "While", "x", cond=FOREVER, body=body), FOREVER, body, policy=policy
    )


def ones(name, *shape):
    return (
        const(f"{name}/shape", shape),
        const(f"{name}/one", 1.0),
        node(name, "Fill", f"{name}/shape", f"{name}/one"),
    )


@pytest.mark.parametrize(
    "op", ["WriteFile", "SaveV2", "PyFunc", "EagerPyFunc", "Rpc", "DebugIdentity"]
)
def test_ops_that_reach_outside_are_never_run(op, tmp_path):
    target = tmp_path / "target"
    nodes = (
        const("path", str(target)),
        node("act", op, "path", "path"),
        node("y", "Identity", "path", "^act"),
    )
    model = graphs.saved_model(*nodes, outputs=["y"])
    folder = graphs.write(tmp_path / "model", model)
    assert list(runtime.summarize(folder).outside) == [op]
    with pytest.raises(fsio.PermissionDeniedError, match=op):
        runtime.load(folder).signatures["serving_default"]()
    model.meta_graphs[0].collection_def["legacy_init_op"].node_list.value.append("act")
    with pytest.raises(fsio.PermissionDeniedError, match=op):
        runtime.load(graphs.write(folder, model))
    assert not target.exists()


def test_printing_cannot_write_a_file(tmp_path):
    printer = node("p", "PrintV2", "text", output_stream=f"file://{tmp_path}/target")
    with pytest.raises(fsio.UnimplementedError, match="output_stream"):
        model_of(const("text", "hello"), printer).run("p")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def reader(tmp_path):
    """The folder of a model that reads the file it is told to, with secrets around it."""
    nodes = placeholder("path", STRING), node("y", "ReadFile", "path")
    folder = graphs.write(tmp_path / "model", graphs.saved_model(*nodes))
    (tmp_path / "model-private").mkdir()
    for path in (tmp_path / "secret", tmp_path / "model-private" / "secret"):
        path.write_bytes(b"secret")
    (folder / "open").write_bytes(b"open")
    (folder / "link").symlink_to(tmp_path / "secret")
    (folder / "up").symlink_to(tmp_path)
    (folder / "inside").symlink_to("open")
    return folder


@pytest.mark.parametrize(
    "path",
    [
        "{}/../secret",
        "../secret",
        "{}/link",
        "link",
        "up/secret",
        "{}/up/model/../secret",
        "{}-private/secret",
        "file://{}/../secret",
        "memory://secret",
        "http://127.0.0.1:9/x",
    ],
)
def test_reads_stay_in_the_folder(reader, path):
    with pytest.raises(fsio.PermissionDeniedError, match="readable"):
        runtime.load(reader).run("y", {"path": path.format(reader)})


def test_reads_inside_and_granted_reads_work(reader):
    model = runtime.load(reader, policy=Policy(readable=(reader.parent / "model-private",)))
    for path in ("open", "inside", f"{reader}/open", f"file://{reader}/open"):
        assert model.run("y", {"path": path}) == b"open"
    assert model.run("y", {"path": f"{reader}-private/secret"}) == b"secret"
    with pytest.raises(fsio.PermissionDeniedError):
        model.run("y", {"path": "link"})


def test_a_hub_cache_opens_just_the_blobs_that_the_model_links_to(reader, tmp_path):
    cache = tmp_path / "models--someone--reader"
    folder = cache / "snapshots" / "f00d" / "export"
    (folder / "assets").mkdir(parents=True)
    (cache / "blobs").mkdir()
    (reader / "saved_model.pb").rename(cache / "blobs" / "aa")
    for name in ("blobs/bb", "blobs/cc", "token"):
        (cache / name).write_text(name)
    (cache / "blobs" / "dd").symlink_to(tmp_path / "secret")
    links = {"saved_model.pb": "blobs/aa", "out": "blobs/dd", "token": "token", "all": "blobs"}
    for name, target in links.items():
        (folder / name).symlink_to(f"../../../{target}")
    (folder / "assets" / "words").symlink_to("../../../../blobs/bb")
    model = runtime.load(folder)
    assert model.run("y", {"path": f"{folder}/assets/words"}) == b"blobs/bb"
    for path in ("out", "token", "all/cc", "../../../blobs/cc", f"{cache}/blobs/cc"):
        with pytest.raises(fsio.PermissionDeniedError):
            model.run("y", {"path": path})


def test_a_pipe_in_the_folder_does_not_hang(reader):
    os.mkfifo(reader / "pipe")
    with pytest.raises(fsio.Error):
        runtime.load(reader).run("y", {"path": "pipe"})


def test_remote_model_cannot_climb(reader, s3_uri):
    fsio.copy(reader / "saved_model.pb", f"{s3_uri}/model/saved_model.pb")
    fsio.write_bytes(f"{s3_uri}/model/open", b"open")
    model = runtime.load(f"{s3_uri}/model")
    assert model.run("y", {"path": "open"}) == b"open"
    for path in (f"{s3_uri}/model/../secret", f"{s3_uri}/model-private/x", f"{reader}/open"):
        with pytest.raises(fsio.PermissionDeniedError):
            model.run("y", {"path": path})


def test_path_in_a_restored_variable_is_confined(reader):
    nodes = node("v", "VariableV2", dtype=STRING, shape=()), node("y", "ReadFile", "v")
    folder = graphs.write(reader, graphs.saved_model(*nodes))
    checkpoint.save(
        folder / "variables/variables", {"v": np.array(bytes(reader.parent / "secret"), object)}
    )
    with pytest.raises(fsio.PermissionDeniedError):
        runtime.load(folder).run("y")


@pytest.mark.parametrize("prefix", ["../private", "linked"])
def test_other_checkpoints_are_confined(prefix, reader):
    checkpoint.save(reader.parent / "private", {"w": np.float32([1])})
    for path in reader.parent.glob("private.*"):
        (reader / f"linked{path.suffix}").symlink_to(path)
    restore = node("y", "RestoreV2", "prefix", "key", "part", dtypes=AttrValue(list={"type": [1]}))
    nodes = const("prefix", prefix), const("key", "w"), const("part", ""), restore
    with pytest.raises(fsio.PermissionDeniedError):
        runtime.load(graphs.write(reader, graphs.saved_model(*nodes))).run("y")


@pytest.mark.parametrize("name", ["../../secret", "/secret"])
def test_asset_names_are_confined(name, tmp_path):
    model = graphs.saved_model(const("path", ""))
    model.meta_graphs[0].asset_file_def.add(filename=name, tensor_info={"name": "path:0"})
    with pytest.raises(fsio.PermissionDeniedError, match="asset"):
        runtime.load(graphs.write(tmp_path, model))


def test_huge_tensors_are_refused_before_they_are_made():
    huge = const("y", 1.0)
    for size in (1 << 20, 1 << 20):
        huge.attr["value"].tensor.tensor_shape.dim.add(size=size)
    outer_sum = *ones("a", 1, 1 << 17), *ones("b", 1 << 17, 1), node("y", "AddV2", "a", "b")
    for nodes in ([huge], ones("y", 1 << 20, 1 << 20), outer_sum):
        refused(model_of(*nodes), "max_tensor_bytes")


def test_a_large_fill_in_a_branch_not_taken_costs_nothing():
    large = function("large", [], ["y"], *ones("y", 1 << 20, 1 << 20))
    small = function("small", [], ["y"], *ones("y", 1))
    choice = node("y", "If", "p", then_branch=large, else_branch=small)
    model = model_of(placeholder("p", np.dtype(bool)), choice, large, small)
    assert model.run("y", {"p": False}).tolist() == [1]
    refused(model, "max_tensor_bytes", {"p": True})


@pytest.mark.parametrize("op", ["Neg", "Assign"])
def test_many_large_tensors_are_refused(op):
    nodes = [*ones("x", 2 * MIB)]
    for i in range(40):
        nodes += node(f"v{i}", "VariableV2", dtype=FLOAT, shape=None), node(f"n{i}", "Neg", "x")
        nodes.append(node(f"Assign{i}", "Assign", f"v{i}", f"n{i}"))
    names = [f"n{i}" for i in range(40)] if op == "Neg" else [f"^Assign{i}" for i in range(40)]
    policy = Policy(max_run_bytes=64 * MIB)
    refused(model_of(*nodes, node("y", "AddN", "x", *names), policy=policy), "max_run_bytes")


def test_one_hopeless_op_is_refused_in_advance():
    window = {"strides": [1, 1, 1, 1], "padding": "SAME"}
    nodes = *ones("x", 1, 4000, 4000, 1), *ones("w", 2000, 2000, 1, 1)
    refused(model_of(*nodes, node("y", "Conv2D", "x", "w", **window)), "max_run_seconds")


def test_endless_loops_end():
    negate = function("negate", ["x"], ["y"], node("y", "Neg", "x"))
    few = Policy(max_loop_iterations=500)
    refused(endless(negate, const("x", 1.0), policy=few), "max_loop_iterations")
    idle = function("idle", ["x"], ["x"])
    refused(endless(idle, const("x", 1.0), policy=few), "max_loop_iterations")
    heavy = function("heavy", ["x"], ["y"], node("y", "MatMul", "x", "x"))
    refused(endless(heavy, *ones("x", 300, 300)), "max_run_seconds")


@pytest.mark.parametrize(("limit", "allowed"), [(None, "0.25"), (0.05, "0.05")])
def test_a_longer_input_is_allowed_more_time_unless_the_limit_is_set(limit, allowed, monkeypatch):
    monkeypatch.setattr("fsio.runtime.core.budgets._DEFAULT_SECONDS", 0.05)
    monkeypatch.setattr("fsio.runtime.core.budgets._SECONDS_PER_STEP", 0)
    negate = function("negate", ["x"], ["y"], node("y", "Neg", "x"))
    model = endless(negate, placeholder("x"), policy=Policy(max_run_seconds=limit))
    with pytest.raises(fsio.ResourceExhaustedError, match=f"max_run_seconds = {allowed};"):
        model.run("y:0", {"x:0": np.zeros(MIB // 4, np.float32)})


@pytest.mark.parametrize("start", [const("x", [1.0]), const("x", "a")], ids=["floats", "text"])
def test_loops_that_double_a_value_end(start):
    is_text = start.attr["value"].tensor.string_val
    double = node("y", "Add", "x", "x") if is_text else node("y", "ConcatV2", "x", "x", "axis")
    body = function("double", ["x"], ["y"], const("axis", 0), double)
    refused(endless(body, start), "max_tensor_bytes")


def test_loops_that_hoard_end():
    fill = const("one", 1.0), const("size", [MIB]), node("item", "Fill", "size", "one")
    body = function("push", ["x"], ["y"], *fill, node("y", "TensorListPushBack", "x", "item"))
    empty = const("any", -1), node("x", "EmptyTensorList", "any", "any")
    refused(endless(body, *empty), "max_run_bytes")


def test_nested_loops_share_one_allowance():
    below = function("below", ["x"], ["y"], const("limit", 30), node("y", "Less", "x", "limit"))
    bodies = [function("f0", ["x"], ["y"], const("one", 1), node("y", "AddV2", "x", "one"))]
    for level in range(1, 7):
        inner = const("zero", 0), node("inner", "While", "zero", cond=below, body=bodies[-1])
        step = node("one", "Sign", "inner"), node("y", "AddV2", "x", "one")
        bodies.append(function(f"f{level}", ["x"], ["y"], *inner, *step))
    loop = const("x", 0), node("y", "While", "x", cond=below, body=bodies[-1])
    policy = Policy(max_loop_iterations=2000)
    refused(model_of(*loop, below, *bodies, policy=policy), "max_loop_iterations")


def call_of(name, *functions, policy=None):
    return model_of(const("x", 1.0), node("y", name, "x"), *functions, policy=policy)


def test_recursion_is_refused():
    ping = function("ping", ["x"], ["y"], node("y", "pong", "x"))
    pong = function("pong", ["x"], ["y"], node("y", "PartitionedCall", "x", f=ping))
    refused(call_of("ping", ping, pong), "max_call_depth")
    refused(call_of("ping", ping, pong, policy=Policy(max_call_depth=10**6)), "max_call_depth")


def test_exponential_expansion_is_refused():
    functions = [function("f0", ["x"], ["y"], node("y", "Neg", "x"))]
    for level in range(1, 50):
        twice = [node(to, "PartitionedCall", of, f=functions[-1]) for of, to in ("xa", "ay")]
        functions.append(function(f"f{level}", ["x"], ["y"], *twice))
    refused(call_of("f49", *functions), "max_graph_nodes")


def test_absurd_numbers_of_outputs_are_refused():
    refused(model_of(const("x", [1]), node("y", "Unpack", "x", num=10**12)), "max_graph_nodes")


def test_large_graph_files_are_refused(reader):
    for limit in ("max_graph_bytes", "max_graph_nodes"):
        with pytest.raises(fsio.ResourceExhaustedError, match=limit):
            runtime.load(reader, policy=Policy(**{limit: 1}))


def test_cycles_are_refused():
    with pytest.raises(fsio.InvalidArgumentError, match="depends on itself"):
        model_of(node("x", "Neg", "y"), node("y", "Neg", "x")).run("y")


STRUCTURE = [
    *(
        "Switch",
        "Merge",
        "Enter",
        "Exit",
        "LoopCond",
        "NextIteration",
        "Identity",
        "NoOp",
        "RefSwitch",
    ),
    *(
        "While",
        "If",
        "Case",
        "PartitionedCall",
        "f",
        "Const",
        "Placeholder",
        "VariableV2",
        "Assign",
    ),
    *("AddV2", "MatMul", "BiasAdd", "Relu", "Split", "ReadVariableOp", "VarHandleOp", "Erf", "Mul"),
    *("TensorListReserve", "TensorListSetItem", "TensorArrayV3", "FusedBatchNorm", "Unknown"),
]
SOURCES = st.builds(
    "{}n{}{}".format,
    st.sampled_from(["", "", "", "^"]),
    st.integers(0, 7),
    st.sampled_from(["", "", ":1"]),
)
NEGATE = function("f", ["x"], ["y"], node("y", "Neg", "x"))
ATTRIBUTES = st.dictionaries(
    st.sampled_from(
        [
            "f",
            "cond",
            "body",
            "then_branch",
            "else_branch",
            "branches",
            "value",
            "dtype",
            "shape",
            "num_split",
            "shared_name",
        ]
    ),
    st.sampled_from([NEGATE, NEGATE, 2, -1, "a", FLOAT, (), [1], np.float32([[1]])]),
    max_size=3,
)


@settings(max_examples=trials(100))
@given(
    st.lists(
        st.tuples(st.sampled_from(STRUCTURE), st.lists(SOURCES, max_size=3), ATTRIBUTES),
        min_size=5,
        max_size=5,
    )
)
def test_random_wiring_gives_answers_or_our_errors(parts):
    nodes = [const("n0", True), const("n1", [[2.0]]), placeholder("n2")]
    nodes += (node(f"n{i}", op, *inputs, **attrs) for i, (op, inputs, attrs) in enumerate(parts, 3))
    model = model_of(*nodes, NEGATE, policy=Policy(max_loop_iterations=20))
    for name in [f"n{i}" for i in range(3, 8)] * 3:
        with contextlib.suppress(fsio.Error):
            assert isinstance(model.run(name, {"n2": [[1.0]]}), np.ndarray | None)


@settings(max_examples=trials(75))
@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_files_give_answers_or_our_errors(changes):
    nodes = (
        placeholder("x"),
        const("w", [[1.0]]),
        node("z", "f", "x"),
        node("y", "MatMul", "z", "w"),
    )
    data = bytearray(
        graphs.saved_model(*nodes, NEGATE, inputs=["x"], outputs=["y"]).SerializeToString()
    )
    for position, byte in changes:
        data[position % len(data)] = byte
    fsio.write_bytes("memory://damaged.pb", data)
    with contextlib.suppress(fsio.Error):
        assert runtime.summarize("memory://damaged.pb").op_counts is not None
    with contextlib.suppress(fsio.Error):
        outputs = runtime.load("memory://damaged.pb").signatures["serving_default"](x=[[1]])
        assert all(isinstance(output, np.ndarray) for output in outputs.values())
