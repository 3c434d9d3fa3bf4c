import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio import checkpoint
from tests.support.tampering import flip_tensor

SUFFIXES = ["", ".safetensors", ".pt", ".npz"]


def saved(folder, *trees):
    places = [f"{folder}/m{i}{SUFFIXES[i % 4]}" for i in range(len(trees))]
    for place, tree in zip(places, trees, strict=True):
        checkpoint.save(place, tree, overwrite=True)
    return places


@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any),
    st.sampled_from([np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64]),
    st.sampled_from([(), (3, 5), (0,), (300_001,)]),
)
def test_the_mean_is_numpys_in_float64(tmp_path_factory, weights, dtype, shape):
    folder, random = tmp_path_factory.mktemp("mean"), np.random.default_rng(0)
    arrays = [np.asarray(random.normal(size=shape)).astype(dtype) for _ in weights]
    checkpoint.average(saved(folder, *({"w": a} for a in arrays)), folder / "mean", weights)
    wide = np.complex128 if dtype is np.complex64 else np.float64
    expected = sum(w * a.astype(wide) for w, a in zip(weights, arrays, strict=True)) / sum(weights)
    mean = checkpoint.load(folder / "mean")["w"]
    assert mean.dtype == dtype
    np.testing.assert_allclose(mean.astype(wide), np.asarray(expected).astype(dtype).astype(wide))


def test_what_is_not_a_float_comes_from_the_last_and_equal_values_stay_exact(any_uri):
    def tree(n):
        tied = np.full(2, n, np.float32)
        extremes = {"mask": np.float32([-np.inf, n]), "huge": np.array([1.7e308 - n * 1e307])}
        return {"a": tied, "b": tied, "step": n, "name": str(n), "rate": 0.1, "no": None} | extremes

    checkpoint.average(saved(any_uri, tree(1), tree(2), tree(6)), f"{any_uri}/mean")
    mean = checkpoint.load(f"{any_uri}/mean")
    assert [mean[key] for key in ("step", "name", "rate", "no")] == [6, "6", 0.1, None]
    assert mean["a"].tolist() == mean["b"].tolist() == [3, 3]
    assert mean["mask"].tolist() == [-np.inf, 3] and mean["huge"] == pytest.approx([1.4e308])


def test_tensors_that_only_one_source_ties_get_their_own_means(tmp_path):
    ones = np.ones(600_000, np.float32)
    places = saved(tmp_path, {"a": ones, "b": ones}, {"a": 3 * ones, "b": 5 * ones})
    checkpoint.average(places, places[0], overwrite=True)
    assert {k: set(v) for k, v in checkpoint.load(places[0]).items()} == {"a": {2}, "b": {3}}


def test_a_runs_last_steps_are_averaged_in_bounded_memory(tmp_path):
    with checkpoint.Manager(tmp_path / "run") as manager:
        for step in 1, 2, 4, 9:
            tree = {"w": np.broadcast_to(np.float32(step), 1 << 24)}
            manager.save(step, tree, metrics={"loss": step})
    tracemalloc.start()
    checkpoint.average(tmp_path / "run", tmp_path / "mean", last=3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with checkpoint.open(tmp_path / "mean") as reader:
        assert reader.read("w", -1) == 5 and reader.metadata == {} and peak < 128 << 20
    for options in {"last": 5}, {}:
        with pytest.raises(fsio.InvalidArgumentError, match="last"):
            checkpoint.average(tmp_path / "run", tmp_path / "other", **options)


@pytest.mark.parametrize(
    "odd", [{}, {"x": np.ones(3)}, {"x": np.ones(2, np.float32)}, {"x": np.ones(2), "y": 1}]
)
def test_mismatched_trees_are_refused_unless_the_odd_part_is_left_out(tmp_path, odd):
    places = saved(tmp_path, {"w": 1.0} | odd, {"w": 2.0, "x": np.ones(2)})
    with pytest.raises(fsio.InvalidArgumentError, match=r"'[xy]' is .* here, and .* there"):
        checkpoint.average(places, tmp_path / "mean")
    checkpoint.average(places, tmp_path / "mean", select="w")
    assert checkpoint.load(tmp_path / "mean") == {"w": 1.5}


@pytest.mark.parametrize("weights", [[1], [0, 0], [2, -1], [1, np.nan], [1, np.inf], ["1", "2"]])
def test_weights_that_make_no_mean_are_refused(tmp_path, weights):
    with pytest.raises(fsio.InvalidArgumentError, match="weights"):
        checkpoint.average(saved(tmp_path, [1.0], [2.0]), tmp_path / "mean", weights)


def test_a_damaged_source_is_named_and_nothing_is_written(tmp_path):
    places = saved(tmp_path, {"w": np.ones(400_000)}, {"w": np.ones(400_000)})
    flip_tensor(places[0], "w")
    with pytest.raises(fsio.DataLossError, match=r"m0\.data.*'w' is damaged|'w' is damaged.*m0"):
        checkpoint.average(places, tmp_path / "mean.safetensors")
    assert not list(tmp_path.glob("mean*"))


def test_a_mean_just_above_a_tie_is_rounded_as_ml_dtypes_rounds_it(tmp_path):
    low, high = (np.array([x], ml_dtypes.bfloat16) for x in (1, 1 + 2**-7))
    checkpoint.average(saved(tmp_path, low, high), tmp_path / "mean", [1, 1 + 2**-30])
    expected = np.array([1 + 2**-8 + 2**-39]).astype(ml_dtypes.bfloat16)
    assert checkpoint.load(tmp_path / "mean") == expected


def test_a_runs_steps_may_differ_in_their_single_values_only(tmp_path):
    with checkpoint.Manager(tmp_path / "run") as manager:
        manager.save(0, {"w": np.ones(3)})
        for step, best in (1, {"a": 9.0, "b": 8.0}), (3, {"b": 6.0, "c": 5.0}):
            manager.save(step, {"w": np.full(2, step * 1.0), "best": best})
    checkpoint.average(tmp_path / "run", tmp_path / "mean", last=2)
    mean = checkpoint.load(tmp_path / "mean")
    assert (mean["w"].tolist(), mean["best"]) == ([2, 2], {"b": 7, "c": 5})
    with pytest.raises(fsio.InvalidArgumentError, match="'w' is float64"):
        checkpoint.average(tmp_path / "run", tmp_path / "other", last=3)


@pytest.mark.parametrize("name", ["a", "b"])
def test_a_rule_holds_under_each_name_of_a_tied_tensor(tmp_path, name):
    for source in "one", "two":
        checkpoint.save(tmp_path / source, dict.fromkeys("ab", np.full(3, 9.0)))
    policy = checkpoint.Policy(rules=[checkpoint.Rule(name, max=1)])
    with pytest.raises(checkpoint.RuleError):
        checkpoint.average([tmp_path / "one", tmp_path / "two"], tmp_path / "mean", policy=policy)
