import multiprocessing
import subprocess
import sys
import threading
import time

import ml_dtypes
import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint import Shard
from fsio.checkpoint.access import saving
from fsio.checkpoint.manager.snapshots import Snapshots
from fsio.checkpoint.trees import flattening
from tests.support.runs import tree_of


@pytest.fixture
def gate(monkeypatch):
    """Holds every save back, before it has read a tensor, until the event is set."""
    opened = threading.Event()
    write = saving.Prepared.write

    def held(*arguments, **options):
        assert opened.wait(30)
        write(*arguments, **options)

    monkeypatch.setattr(saving.Prepared, "write", held)
    yield opened
    opened.set()


def awkward_tree():
    large = np.random.default_rng(0).random((1500, 1001))
    return {
        "large": large,
        "tied": large,
        "transposed": large[:300].T,
        "swapped": np.arange(7, dtype=">i4"),
        "half": np.ones(3, ml_dtypes.bfloat16),
        "words": np.array([b"a", b"bc"], object),
        "empty": np.zeros((0, 2)),
        "list": [np.array(1.5)],
    }


@pytest.mark.parametrize("name", ["bundle", "a.safetensors", "a.npz", "a.h5"])
def test_the_tree_may_change_as_soon_as_save_async_returns(tmp_path, gate, name):
    tree, expected = awkward_tree(), awkward_tree()
    if name.endswith("safetensors"):
        del tree["words"], expected["words"]

    future = checkpoint.save_async(tmp_path / name, tree, metadata=(metadata := {"a": [1]}))
    for leaf in [*tree.pop("list"), *tree.values()]:
        leaf[...] = b"" if leaf.dtype == object else 0
    metadata["a"].clear()
    assert not future.done()
    gate.set()

    assert future.result() is None
    np.testing.assert_equal(checkpoint.load(tmp_path / name), expected)
    with checkpoint.open(tmp_path / name) as reader:
        assert reader.metadata == {"a": [1]}


def test_a_manager_takes_a_snapshot_unless_told_not_to(tmp_path, gate):
    for step, copy in enumerate([True, False]):
        gate.clear()
        with checkpoint.Manager(tmp_path) as manager:
            tree = {"w": np.zeros(3)}
            manager.save(step, tree, copy=copy)
            tree["w"] += 1
            gate.set()
            assert manager.restore()[1]["w"][0] == (0 if copy else 1)


def test_snapshots_reuse_their_memory_and_keep_ties():
    snapshots = Snapshots()
    tensors = flattening.flatten(awkward_tree() | {"part": Shard(np.ones(2), [0], [4])}, True)[1]
    first, second = snapshots.take(tensors), snapshots.take(tensors)

    assert first["large"] is first["tied"]
    assert np.shares_memory(first["large"].array, second["large"].array)
    assert not np.shares_memory(first["large"].array, tensors["large"].array)
    assert not np.shares_memory(
        first["part"].pieces[0][1].array, tensors["part"].pieces[0][1].array
    )


def test_saves_land_in_the_order_they_were_started(tmp_path):
    futures = [checkpoint.save_async(tmp_path / "a", tree_of(i), overwrite=True) for i in range(9)]
    assert [future.result() for future in futures] == [None] * 9
    np.testing.assert_equal(checkpoint.load(tmp_path / "a"), tree_of(8))


def test_a_relative_path_is_fixed_when_the_save_starts(tmp_path, gate, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    future = checkpoint.save_async("a", tree_of(1))
    monkeypatch.chdir("elsewhere")
    gate.set()
    future.result()
    assert (tmp_path / "a.index").exists()


def test_a_bad_tree_is_refused_at_once_and_a_failed_write_by_the_future(tmp_path):
    with pytest.raises(fsio.InvalidArgumentError, match="'f'"):
        checkpoint.save_async(tmp_path / "a", {"f": print})
    checkpoint.save_async(tmp_path / "a", tree_of(1))
    with pytest.raises(fsio.AlreadyExistsError):
        checkpoint.save_async(tmp_path / "a", tree_of(2)).result()


def run_script(body, *arguments, check=True):
    script = f"import atexit, os, sys, numpy as np\nfrom fsio import checkpoint\n{body}"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=check, timeout=100)


@pytest.mark.parametrize("store", ["file", "s3", "gcs"])
def test_a_normal_exit_finishes_the_work(request, store):
    folder = request.getfixturevalue(f"{store}_uri")
    run_script(
        "tree = {'w': np.ones(20 << 17)}\n"
        "checkpoint.Manager(sys.argv[1] + '/run', incremental=True).save(1, tree)\n"
        "checkpoint.save_async(sys.argv[1] + '/a', tree)\n"
        "atexit.register(checkpoint.save_async, sys.argv[1] + '/b', {'w': 1})\n",
        folder,
    )
    assert all(checkpoint.verify(f"{folder}/{name}") for name in ("run", "a", "b"))


FAILING_SAVES = {
    "save_async": "checkpoint.save_async(bad, [1])",
    "manager": "checkpoint.Manager(sys.argv[1] + '/run').save(1, np.ones(99_999))",
    "then sys.exit(0)": "checkpoint.save_async(bad, [1]); sys.exit(0)",
    "then a good one": "checkpoint.save_async(bad, [1]); checkpoint.save_async(bad + '2', [1])",
    "at exit": "atexit.register(checkpoint.save_async, bad, [1])",
    "closed at exit": (
        "manager = checkpoint.Manager(sys.argv[1] + '/run'); atexit.register(manager.close)\n"
        "manager.save(1, np.ones(99_999))"
    ),
    "in a worker": (
        "worker = mp.get_context('fork').Process(target=checkpoint.save_async, args=(bad, [1]))\n"
        "worker.start(); worker.join(); sys.exit(worker.exitcode)"
    ),
}
SMALL_DISK = (
    "import multiprocessing as mp, resource\n"
    "resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))\n"
    "checkpoint.save(bad := sys.argv[1] + '/taken', [0])\n"
)


@pytest.mark.parametrize("save", FAILING_SAVES.values(), ids=FAILING_SAVES)
def test_a_failure_that_nobody_collects_is_printed_and_fails_the_process(tmp_path, save):
    tidy_exit = "atexit.register(print, 'bye', end=''); log = open(bad + '.log', 'w')\n"
    script = f"{SMALL_DISK}{tidy_exit}{save.replace('sys.exit(', 'log.write(bad); sys.exit(')}"
    result = run_script(f"{script}\nlog.write(bad)", tmp_path, check=False)
    assert result.returncode == 120
    assert "background save" in result.stderr
    assert result.stdout.endswith("bye")
    assert (tmp_path / "taken.log").read_text() == f"{tmp_path}/taken"


@pytest.mark.parametrize(
    "handling",
    [
        "assert future.exception()",
        "try: future.result()\nexcept FileExistsError: pass",
        "future.add_done_callback(lambda done: done.exception())",
        "atexit.register(future.exception)",
    ],
)
def test_a_failure_that_was_collected_leaves_the_status_alone(tmp_path, handling):
    script = f"{SMALL_DISK}future = checkpoint.save_async(bad, [1])\n{handling}"
    assert run_script(script, tmp_path, check=False).returncode == 0


def test_a_fork_waits_for_whatever_a_save_is_importing(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__, time\n__main__.began.set()\ntime.sleep(0.3)"
    )
    result = run_script(
        "import signal, threading\n"
        "sys.path.append(sys.argv[1])\n"
        "began = threading.Event()\n"
        "checkpoint.save_async(sys.argv[1] + '/a', [1], progress=lambda *_: __import__('slow'))\n"
        "began.wait()\n"
        "if not os.fork():\n"
        "    signal.alarm(30)\n"
        "    import slow\n"
        "    os._exit(0)\n"
        "print(os.wait()[1])\n",
        tmp_path,
    )
    assert result.stdout == "0\n"


@pytest.mark.parametrize(
    ("store", "name"),
    [("file", "a.h5"), ("file", "a.npz"), ("memory", "a.safetensors"), ("s3", "a"), ("gcs", "a")],
)
@pytest.mark.deep("s3")
def test_children_forked_all_through_a_first_save_can_save(request, store, name):
    result = run_script(
        "import signal, time\n"
        "future = checkpoint.save_async('/first-'.join(sys.argv[1:]), np.ones(9))\n"
        "for count in range(5):\n"
        "    if not os.fork():\n"
        "        signal.alarm(60)\n"
        "        checkpoint.save(uri := f'/{count}-'.join(sys.argv[1:]), [count])\n"
        "        os._exit(checkpoint.load(uri) != [count])\n"
        "    time.sleep(0.002 * count**2)\n"
        "print([os.wait()[1] for _ in range(5)], future.result())\n",
        request.getfixturevalue(f"{store}_uri"),
        name,
    )
    assert (result.stdout, result.stderr) == ("[0, 0, 0, 0, 0] None\n", "")


def test_a_forked_child_does_not_wait_for_its_parents_save(tmp_path):
    run_script(
        "import threading\n"
        "gate = threading.Event()\n"
        "checkpoint.save_async(sys.argv[1] + '/a', [1], progress=lambda *_: gate.wait())\n"
        "if not os.fork():\n"
        "    checkpoint.save_async(sys.argv[1] + '/b', [2]).result()\n"
        "    os._exit(0)\n"
        "os.wait()\n"
        "gate.set()\n",
        tmp_path,
    )
    assert [checkpoint.load(tmp_path / name) for name in "ab"] == [[1], [2]]


@pytest.mark.parametrize("thread_runs", [False, True])
def test_ctrl_c_as_a_save_starts_lets_no_two_share_the_snapshot(tmp_path, monkeypatch, thread_runs):
    began, start = threading.Event(), threading.Thread.start
    write = saving.Prepared.write

    def slow_write(*arguments, **options):
        began.set()
        time.sleep(0.1)
        write(*arguments, **options)

    def interrupted_start(thread):
        monkeypatch.undo()
        if thread_runs:
            monkeypatch.setattr(saving.Prepared, "write", slow_write)
            start(thread)
            assert began.wait(30)
        raise KeyboardInterrupt

    with checkpoint.Manager(tmp_path) as manager:
        monkeypatch.setattr(threading.Thread, "start", interrupted_start)
        with pytest.raises(KeyboardInterrupt):
            manager.save(1, tree_of(1))
        manager.save(2, tree_of(2))
        assert manager.steps() == ([1, 2] if thread_runs else [2])
        for step in manager.steps():
            np.testing.assert_equal(manager.restore(step)[1], tree_of(step))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_saves(tmp_path, gate):
    def child():
        gate.set()
        manager.close()
        checkpoint.save_async(tmp_path / "child", 3).result()

    with checkpoint.Manager(tmp_path / "run") as manager:
        manager.save(1, tree_of(1))
        future = checkpoint.save_async(tmp_path / "parent", 2)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(20)
        process.kill()
        gate.set()
    future.result()
    assert process.exitcode == 0
    assert [checkpoint.load(tmp_path / name) for name in ("parent", "child")] == [2, 3]
