"""`select`, `like`, `into`, `mmap` and slices."""

import fnmatch
import gc
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.lib.stride_tricks import as_strided

import fsio
from fsio import checkpoint
from fsio.checkpoint.schema.names import Selection
from tests.support import bundles, corpus
from tests.support.trees import assert_same

MIB = 1 << 20
TREE = {
    "encoder": {"kernel": np.arange(6.0).reshape(2, 3), "bias": np.ones(3, np.float32)},
    "layers": [np.arange(2), np.arange(3)],
    "x[0]": np.arange(4),
    "x0": np.arange(5),
    "step": 7,
}
BIG = np.arange(6 * 700 * 500, dtype=np.int32).reshape(6, 700, 500)


@pytest.fixture
def saved(tmp_path):
    checkpoint.save(tmp_path / "model", TREE)
    return tmp_path / "model"


@pytest.fixture
def big(tmp_path):
    checkpoint.save(tmp_path / "big", {"big": BIG, "small": BIG[0, :5].copy()})
    return tmp_path / "big"


def bytes_read_by(action):
    before = fsio.metrics()["file"]["bytes_read"]
    action()
    return fsio.metrics()["file"]["bytes_read"] - before


@pytest.mark.parametrize(
    ("folder", "expected"), corpus.entries(lambda e: e["kind"] in ("tf-bundle", "saved-model"))
)
@pytest.mark.parametrize("mmap", [False, True])
def test_the_corpus_loads_with_tensorflows_hashes(folder, expected, mmap):
    for path in (folder / expected["open"], folder):
        loaded = checkpoint.load(path, mmap=mmap)
        assert {name: corpus.describe(a) for name, a in loaded.items()} == expected["tensors"]
        assert all(array.flags.aligned and array.flags.writeable for array in loaded.values())


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("*/bias", {"encoder": {"bias": TREE["encoder"]["bias"]}}),
        (["encoder", "step"], {"encoder": TREE["encoder"], "step": 7}),
        ("layers/1", {"layers": [None, TREE["layers"][1]]}),
        ("x[0]", {"x[0]": TREE["x[0]"]}),
        ([], {}),
    ],
)
def test_select(saved, select, expected):
    assert_same(checkpoint.load(saved, select=select), expected)


def test_an_unknown_name_gets_suggestions(saved):
    with pytest.raises(fsio.InvalidArgumentError, match="did you mean 'encoder/kernel'"):
        checkpoint.load(saved, select="encoder/kernal")


def test_a_mismatch_lists_everything_and_touches_nothing(saved):
    into = {
        "encoder": {"kernal": np.zeros((2, 3)), "bias": np.zeros(3, np.float64)},
        "layers": [np.zeros(2, int), np.zeros(9, int)],
        "x0": np.broadcast_to(0, 5),
        "step": "seven",
    }
    with pytest.raises(fsio.InvalidArgumentError) as caught:
        checkpoint.load(saved, into=into)
    for part in [
        "missing from the checkpoint: 'encoder/kernal'; did you mean 'encoder/kernel'",
        "extra in the checkpoint: 'x[0]'",
        "'encoder/bias' is stored as float32 (3,), not float64 (3,)",
        "'layers/1' is stored as int64 (3,), not int64 (9,)",
        "'x0' is read-only",
        "'step' is stored as int64 (), not a Python str",
    ]:
        assert part in str(caught.value)
    assert not into["layers"][0].any()


@pytest.mark.parametrize("dtype", ["<i4", ">i4"])
@pytest.mark.parametrize("order", "CF")
def test_into_fills_any_layout(big, dtype, order):
    into = {"big": np.zeros(BIG.shape, dtype, order), "small": np.zeros((5, 500), dtype, order)}
    arrays = dict(into)
    assert checkpoint.load(big, into=into) is into
    np.testing.assert_array_equal(arrays["big"], BIG)
    np.testing.assert_array_equal(arrays["small"], BIG[0, :5])


def test_into_with_select_updates_that_part_only(saved):
    into = {"step": 0, "head": np.zeros(2)}
    checkpoint.load(saved, into=into, select="step")
    assert_same(into, {"step": 7, "head": np.zeros(2)})


def test_tied_targets_with_different_values_are_refused(tmp_path):
    checkpoint.save(tmp_path / "model", [np.zeros(3), np.ones(3)])
    with pytest.raises(fsio.InvalidArgumentError, match="tied"):
        checkpoint.load(tmp_path / "model", into=[np.empty(3)] * 2)


def test_like_takes_a_readers_own_descriptions(big):
    with checkpoint.open(big) as reader:
        assert reader.tensors["big"].dtype == np.int32
        assert reader.tensors["big"].nbytes == BIG.nbytes
        assert_same(checkpoint.load(big, like=reader.tensors)["big"], BIG)


def test_mmap_is_copy_on_write_and_verified(big):
    assert bytes_read_by(lambda: checkpoint.load(big, mmap=True)["big"].fill(0)) < 4096
    assert_same(checkpoint.load(big)["big"], BIG)
    bundles.flip(bundles.data_file(big), 5 * MIB)
    with pytest.raises(fsio.DataLossError, match="'big'"):
        checkpoint.load(big, mmap=True)


@pytest.mark.parametrize("chunked", [True, False])
def test_slices_equal_numpys(big, chunked):
    if not chunked:
        bundles.edit_index(big, lambda _, entries: entries[b"big"].ClearField("chunk_size"))

    @settings(max_examples=60)
    @given(hnp.basic_indices(BIG.shape, allow_newaxis=True))
    def check(index):
        np.testing.assert_array_equal(reader.read("big", index), BIG[index], strict=True)

    with checkpoint.open(big) as reader:
        check()


def test_a_slice_fetches_and_verifies_only_its_chunks(big):
    bundles.flip(bundles.data_file(big), 4 * MIB + 5)
    with checkpoint.open(big) as reader:
        assert bytes_read_by(lambda: reader.read("big", np.s_[::5, 0])) == 2 * MIB
        with pytest.raises(fsio.DataLossError, match="'big'"):
            reader.read("big", np.s_[3, 0])


@pytest.mark.parametrize("index", [6, (0, 0, 0, 0), [0, 1], True, 0.5, slice(0, 1, 0), (..., ...)])
def test_a_bad_index_is_refused(big, index):
    with checkpoint.open(big) as reader, pytest.raises(fsio.InvalidArgumentError):
        reader.read("big", index)


def test_progress_rises_to_the_total(big):
    for action in (
        lambda tell: checkpoint.load(big, progress=tell),
        lambda tell: checkpoint.save(big, {"big": BIG}, overwrite=True, progress=tell),
    ):
        calls = []
        action(lambda *call, calls=calls: calls.append(call))
        assert len(calls) > 1
        assert calls == sorted(calls)
        assert calls[-1][0] == calls[-1][1] >= BIG.nbytes


OVERLAPS = {
    "shifted": lambda memory: [memory[:4], memory[2:6]],
    "reversed": lambda memory: [memory[:4], memory[3::-1]],
    "inside": lambda memory: [memory, memory[1:2], memory[6:]],
    "windows": lambda memory: [as_strided(memory, (3, 4), memory.strides * 2)],
    "repeated": lambda memory: [as_strided(memory, (2, 2), (0, 6 * memory.itemsize))],
}


@pytest.mark.parametrize("views", OVERLAPS.values(), ids=OVERLAPS)
def test_overlapping_targets_are_filled_only_if_their_values_agree(tmp_path, views):
    agreeing = views(np.arange(8.0))
    differing = [np.random.default_rng(i).random(view.shape) for i, view in enumerate(agreeing)]
    checkpoint.save(tmp_path / "agreeing", agreeing)
    checkpoint.save(tmp_path / "differing", differing)

    assert_same(checkpoint.load(tmp_path / "agreeing", into=views(np.zeros(8))), agreeing)
    with pytest.raises(fsio.InvalidArgumentError, match="tied"):
        checkpoint.load(tmp_path / "differing", into=views(np.zeros(8)))


def test_interleaved_targets_are_filled(tmp_path):
    checkpoint.save(tmp_path / "model", [np.zeros(3), np.full(3, np.nan)])
    fused = np.ones((3, 2))
    checkpoint.load(tmp_path / "model", into=[fused[:, 0], fused[:, 1]])
    np.testing.assert_equal(fused, [[0, np.nan]] * 3)


@pytest.mark.parametrize("argument", ["like", "into"])
@pytest.mark.parametrize("whole", [np.arange(3).astype("M8[s]"), np.array(["é", "b", "ü"])])
def test_a_shard_gets_the_stored_dtype(tmp_path, argument, whole):
    checkpoint.save(tmp_path / "model", whole)
    template = checkpoint.Shard(np.zeros_like(whole[1:]), [1], [3])
    assert_same(checkpoint.load(tmp_path / "model", **{argument: template}).array, whole[1:])


def test_a_dtype_that_numpy_lacks_is_a_mismatch(tmp_path):
    checkpoint.save(tmp_path / "model", np.zeros(2))
    with pytest.raises(fsio.InvalidArgumentError, match="'mine'"):
        checkpoint.load(tmp_path / "model", like=SimpleNamespace(shape=(2,), dtype="mine"))


def test_select_takes_only_names(saved):
    with pytest.raises(fsio.InvalidArgumentError, match="select"):
        checkpoint.load(saved, select=5)


@given(st.lists(st.text("ab/[]", max_size=4)), st.lists(st.text("ab/*?[]", max_size=4)))
def test_a_selection_is_that_of_fnmatch(names, terms):
    def matches(name, term):
        if term in names:
            return name == term
        return fnmatch.fnmatchcase(name, term) or name.startswith(term.rstrip("/") + "/")

    terms = [term for term in terms if any(matches(name, term) for name in names)]
    selection = Selection(terms, names, "model")
    for name in names:
        assert (name in selection) == any(matches(name, term) for term in terms)


@pytest.mark.parametrize("running", [False, True])
def test_loading_leaves_the_garbage_collector_as_it_was(saved, running):
    (gc.enable if running else gc.disable)()
    try:
        checkpoint.load(saved)
        assert gc.isenabled() == running
    finally:
        gc.enable()
