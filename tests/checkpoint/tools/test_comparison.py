import math
from collections import OrderedDict
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fsio
from fsio import checkpoint
from tests.support.tampering import flip_tensor


@pytest.fixture
def diff(memory_uri):
    def compare(a, b, **options):
        checkpoint.save(f"{memory_uri}/a", a, overwrite=True)
        checkpoint.save(f"{memory_uri}/b", b, overwrite=True)
        return checkpoint.diff(f"{memory_uri}/a", f"{memory_uri}/b", **options)

    return compare


def test_each_kind_of_difference_is_told_apart(diff):
    ones = np.ones(4, np.float32)
    a = {"same": ones, "gone": ones, "shape": ones, "type": ones, "near": ones, "far": ones}
    b = {"same": ones, "new": ones, "shape": ones.reshape(2, 2), "type": ones.astype(np.int32)}
    found = diff(a, b | {"near": ones + np.float32([0, 0, 0, 1]), "far": ones * 4})
    assert (found.added, found.removed, found.identical) == (["new"], ["gone"], ["same"])
    assert found.reshaped == {"shape": ((4,), (2, 2))}
    assert found.retyped == {"type": ("float32", "int32")}
    assert list(found.changed.items()) == [("far", (4, 4, 3.0, 0.75)), ("near", (1, 4, 1.0, 0.5))]
    assert found and not found.equal


def test_nan_matches_nan_and_zeros_match_whatever_their_sign(diff):
    a = np.array([np.nan, np.inf, -np.inf, 0.0])
    found = diff({"x": a, "empty": a[:0]}, {"x": a * [-1, 1, 1, -1], "empty": a[:0]})
    assert found.equal and not found and found.identical == ["empty"]
    assert found.tolerated == {"x": (0, 4, 0.0, 0.0)}
    assert diff(a[:3], a[:3] * [-1, 1, 1]).identical == ["value"]


@pytest.mark.parametrize(
    ("a", "b"), [(np.nan, 1.0), (1.0, np.nan), (1.0, np.inf), (np.inf, -np.inf), (np.inf, np.nan)]
)
def test_no_tolerance_excuses_a_value_that_is_not_finite(diff, a, b):
    found = diff(np.array([a, 2.0]), np.array([b, 2.0]), atol=1e300, rtol=1e300)
    assert found.changed == {"value": (1, 2, math.inf, math.inf)}


def test_an_error_too_large_for_the_tensors_own_type_is_still_measured(diff):
    largest = np.finfo(np.float32).max
    assert diff(largest, -largest).changed["value"].max_abs == 2 * float(largest)


@given(st.integers(-(2**63), 2**63 - 1), st.integers(-3, 3), st.sampled_from(["i8", "u8", "f8"]))
@settings(max_examples=60)
def test_64_bit_integers_are_compared_exactly(diff, value, step, dtype):
    low, high = (0, 2**64 - 1) if dtype == "u8" else (-(2**63), 2**63 - 1)
    other = np.array(min(max(value + step, low), high), dtype)
    expected = float(abs(value - Fraction(other.item())))
    change = diff(np.int64(value), other).changed.get("value")
    assert (change.max_abs if change else 0) == pytest.approx(expected, rel=1e-15)


@given(
    arrays.arrays(
        np.float64, (2, 12), elements=st.floats(-4, 4) | st.sampled_from([np.nan, np.inf])
    ),
    st.sampled_from([0, 0.5]),
    st.sampled_from([0, 0.5]),
)
@settings(max_examples=60)
def test_tolerances_are_numpys(diff, pair, atol, rtol):
    a, b = pair
    change = diff(a, b, atol=atol, rtol=rtol).changed.get("value")
    close = np.isclose(a, b, rtol, atol, equal_nan=True)
    assert (change.differing if change else 0) == np.count_nonzero(~close)


@pytest.mark.parametrize(
    "dtype",
    ["u1", "i1", "?", "c8", "f2", ml_dtypes.bfloat16, ml_dtypes.int4, ml_dtypes.float8_e5m2],
)
def test_small_types_neither_wrap_nor_round(diff, dtype):
    change = diff(np.array([0, 1, 1]).astype(dtype), np.array([1, 1, 0]).astype(dtype))
    assert change.changed == {"value": (2, 3, 1.0, math.inf)}


def test_strings_differ_without_an_error_to_measure(diff):
    a = {"s": np.array([b"a", b"b\0"], object), "t": "text"}
    found = diff(a, {"s": np.array([b"a", b"b"], object), "t": 1}, atol=5)
    assert found.changed == {"s": (1, 2, None, None)}
    assert found.retyped == {"t": ("string", "int64")}


def test_precision_is_a_difference_only_without_a_tolerance(diff):
    a = np.linspace(1, 2, 50, dtype=np.float32)
    b = a.astype(ml_dtypes.bfloat16)
    assert diff(a, b).retyped == {"value": ("float32", "bfloat16")}
    found = diff(a, b, rtol=2**-8)
    assert found.equal
    assert found.tolerated["value"].max_abs == np.abs(a - b.astype(np.float32)).max()
    assert not diff(a, b, rtol=2**-12).equal


def test_large_tensors_tied_on_one_side_only(diff):
    weights = np.arange(5_000_000, dtype=np.float32)
    other = weights.copy()
    other[[3, -1]] += [2, 8]
    seen = []
    found = diff(
        {"in": weights, "out": weights},
        {"in": weights, "out": other},
        progress=lambda *counts: seen.append(counts),
    )
    assert found.identical == ["in"]
    assert found.changed["out"] == (2, weights.size, 8.0, pytest.approx(0.4))
    assert seen[-1] == (2 * weights.nbytes,) * 2


def test_select_takes_names_from_either_side(diff):
    found = diff({"a": 1, "b": 1}, {"a": 1, "b": 2, "c": 3}, select=["a", "c"])
    assert (found.identical, found.added, found.changed) == (["a"], ["c"], {})


@pytest.mark.parametrize("tolerance", [-1, math.nan, math.inf])
def test_a_senseless_tolerance_is_refused(diff, tolerance):
    with pytest.raises(fsio.InvalidArgumentError, match="tolerances"):
        diff(1, 1, atol=tolerance)


@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize("size", [10, 600_000])
def test_damage_raises_and_is_not_a_difference(tmp_path, side, size):
    for name in "ab":
        checkpoint.save(tmp_path / name, {"w": np.ones(size)})
    flip_tensor(tmp_path / side, "w")
    with pytest.raises(fsio.DataLossError, match=f"{side}.data.*'w' is damaged"):
        checkpoint.diff(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("a", "b", "name", "kinds"),
    [
        (np.array([1], "M8[s]"), np.array([1], "M8[D]"), "x", ("datetime64[s]", "datetime64[D]")),
        (np.array([1], "m8[s]"), np.array([1]), "x", ("timedelta64[s]", "int64")),
        ("a", b"a", "x", ("str", "bytes")),
        (np.array(["a"]), np.array([b"a"]), "x", ("str array", "bytes array")),
        (2**70, hex(2**70), "x", ("bigint", "str")),
        (True, np.array(True), "x", ("bool", "bool array")),
        (1.0, np.float64(1), "x", ("float", "float64 scalar")),
        ([1], {0: 1}, "x", ("list", "dict")),
        ([1], (1,), "x", ("list", "tuple")),
        ({0: 1}, {"0": 1}, "x/0", ("int key", "str key")),
        (None, {}, "x", ("None", "dict")),
    ],
)
def test_the_same_bytes_with_another_meaning_are_retyped(diff, a, b, name, kinds):
    found = diff({"x": a}, {"x": b})
    assert found.retyped == {name: kinds} and name not in found.identical and not found.equal


def test_none_and_empty_containers_are_added_and_removed(diff):
    a, b = {"w": 1, "old": {"a": None}, "list": [None]}, {"w": 1, "new": [], "list": [None, None]}
    found = diff(a, b)
    assert (sorted(found.added), found.removed) == (["list/1", "new"], ["old/a"])
    assert diff(a, b, select="w").equal
    assert diff(a, b, select="new").added == ["new"]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (np.array([1], ">f4"), np.array([1], "<f4")),
        (np.array([1], ">M8[s]"), np.array([1], "<M8[s]")),
        (np.array(["a"], "U4000"), np.array(["a"], object)),
        ({"a": 1, "b": 2}, OrderedDict(b=2, a=1)),
        ({"a": {"b": 1}}, {"a/b": 1}),
    ],
)
def test_how_a_value_is_held_is_no_difference(diff, a, b):
    assert diff(a, b).equal


def test_no_tolerance_applies_to_dates(diff):
    assert not diff(np.datetime64("2020-01-01"), np.datetime64("2020-01-02"), atol=5).equal


@pytest.mark.parametrize("name", ["b.safetensors", "b.npz", "b.h5"])
def test_a_conversion_is_equal(tmp_path, name):
    tree = {
        "d": np.array([1], "M8[D]"),
        "l": [None, (), 2**70, "a", 1.5],
        "k": {3: np.array(["é"])},
    }
    checkpoint.save(tmp_path / "a", tree)
    checkpoint.convert(tmp_path / "a", tmp_path / name)
    assert checkpoint.diff(tmp_path / "a", tmp_path / name).equal


def test_another_tools_flat_file_with_the_same_tensors_is_equal(tmp_path):
    days, flat = np.array([1], "M8[D]"), {"l/0": np.ones(2), "step": np.array(3)}
    tree = {"l": [np.ones(2)], "step": 3, "none": None}
    checkpoint.save(tmp_path / "a", tree)
    safetensors.numpy.save_file(flat, tmp_path / "a.safetensors")
    assert checkpoint.diff(tmp_path / "a", tmp_path / "a.safetensors").equal
    checkpoint.save(tmp_path / "b", tree | {"days": days, "name": "x"})
    np.savez(tmp_path / "b.npz", **flat, days=days, name="x")
    assert checkpoint.diff(tmp_path / "b", tmp_path / "b.npz").equal


def test_tied_pairs_are_compared_once(diff):
    seen = []
    found = diff([np.zeros(100)] * 500, [np.ones(100)] * 500, progress=lambda *c: seen.append(c))
    assert len(found.changed) == 500 and seen[-1] == (800, 800)


def test_a_nan_in_one_part_hides_no_change_in_the_other(diff):
    old, new = (np.array([complex(math.nan, part)]) for part in (1, 2))
    assert list(diff({"z": old}, {"z": new}).changed) == ["z"]


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_the_relative_l2_change_counts_the_blocks_that_are_equal(diff, scale):
    old = (np.random.default_rng(0).normal(size=700_000) * scale).astype(np.float32)
    new = {"all": old * np.float32(1.25), "row": np.concatenate([-old[:9], old[9:]])}
    found = diff({"all": old, "row": old.copy(), "text": "a"}, new | {"text": "b"})
    wide = old.astype(np.float64)
    expected = {name: np.linalg.norm(b - wide) / np.linalg.norm(wide) for name, b in new.items()}
    assert found.rel_l2 == pytest.approx(expected, rel=1e-4)


def test_a_mask_of_infinities_does_not_hide_a_change(diff):
    found = diff(
        {"masked": np.array([-np.inf, 3, 4]), "new": np.zeros(2)},
        {"masked": np.array([-np.inf, 3, 5]), "new": np.ones(2)},
    )
    assert found.rel_l2 == {"masked": 0.2, "new": math.inf}


def test_weights_come_before_counters_and_random_states(diff):
    def state(n):
        random = np.full(8, 200 * n, np.uint8)
        return {"step": 5000 * n, "random": random, "loss": 9.0 * n, "w": np.full(2, n / 100)}

    assert list(diff(state(0), state(1)).changed) == ["w", "step", "random", "loss"]


@pytest.mark.parametrize("prefixes", [("module.", ""), ("", "model/"), ("bert.", "a.roberta.")])
def test_a_prefix_is_noticed_and_can_be_renamed_away(diff, prefixes):
    tree = {f"h.{i}.{kind}": np.full(2, i) for i in range(12) for kind in ("weight", "bias")}
    a, b = ({prefix + name: value for name, value in tree.items()} for prefix in prefixes)
    assert diff(a, b).prefixes == prefixes
    rename = {f"^{prefixes[0]}": prefixes[1]}
    assert len(diff(a, b, rename=rename).identical) == 24
    assert diff(a, {"other": 1, "names": 2}).prefixes is None


def test_a_rename_that_only_the_second_has_a_use_for_applies_to_it(diff):
    found = diff({"w": 1, "x": 1}, {"module.w": 2, "module.x": 1}, rename={r"^module\.": ""})
    assert (list(found.changed), found.identical) == (["w"], ["x"])


def test_what_is_excluded_is_not_compared(diff):
    assert diff({"w": 1, "adam": {"m": 1, "v": None}}, {"w": 1}, exclude="adam").equal
