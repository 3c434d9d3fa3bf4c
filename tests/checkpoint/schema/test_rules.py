import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio import checkpoint
from fsio.checkpoint import Policy, Rule, RuleError


def strings(*items):
    return np.array(items, object)


@pytest.fixture
def breaches(memory_uri):
    """Gives what `verify` reports, having checked that `load` refuses for just the same."""

    def run(tree, *rules):
        uri, policy = f"{memory_uri}/model", Policy(rules=rules)
        checkpoint.save(uri, tree, overwrite=True)
        reported = checkpoint.verify(uri, policy, finite=False).findings
        try:
            checkpoint.load(uri, policy=policy)
        except RuleError as error:
            assert error.findings == reported != []
        else:
            assert reported == []
        return [str(finding) for finding in reported]

    return run


@pytest.mark.parametrize(
    ("conditions", "good", "bad", "message"),
    [
        ({"finite": True}, 1e308, np.array([[0, np.inf]]), "inf at [0, 1] is not finite"),
        ({"finite": True}, 1, np.array(np.nan, ml_dtypes.bfloat16), "nan is not finite"),
        ({"finite": True}, 1.7e308 + 1.7e308j, complex(0, np.nan), "is not finite"),
        ({"min": 0}, 0.0, np.array([1, -1, -2]), "-1 at [1] is not at least 0, like 1 more"),
        ({"min": 0}, np.inf, np.nan, "nan is not at least 0"),
        ({"min": -300}, np.uint8(0), -301, "-301 is not at least -300"),
        ({"max": 0.1}, np.float32(0.1), np.float32(0.11), "0.11 is not at most 0.1"),
        ({"max": 1e300}, np.float32(1e38), np.float32(np.inf), "inf is not at most"),
        ({"max": 2.0**53}, 2**53, 2**53 + 1, "9007199254740993 is not at most"),
        ({"max": 10}, -(2**80), 2**80, "is not at most 10"),
        ({"max": 5}, 3 + 4j, 4 + 4j, "is not at most 5"),
        ({"max": 5}, True, "9", "is string, not a number"),
        ({"dtypes": ["float32", "string"]}, "a", 1.0, "is float64, not float32 or string"),
        ({"dtypes": "int64"}, 1, np.zeros(0), "is float64, not int64"),
        ({"max_length": 2}, "é", "éa", "'éa' is longer than 2 bytes"),
        ({"regex": "[a-z]+"}, "abc", "abc\n", "'abc\\n' does not match"),
        ({"regex": "[a-z]+"}, strings(), strings(b"a", b"\xff"), "at [1] does not match"),
        ({"safe_path": True}, "a/b.txt", "a/../../b", "is not a safe relative path"),
        ({"safe_path": True}, "a..b", "/etc/passwd", "is not a safe relative path"),
        ({"safe_path": True}, "a b", "C:\\x", "is not a safe relative path"),
        ({"safe_path": True}, b"a", np.frombuffer(b"..", np.uint8), "is uint8, not a string"),
    ],
)
def test_each_condition(breaches, conditions, good, bad, message):
    assert breaches({"x": good}, Rule("x", **conditions)) == []
    (found,) = breaches({"x": bad}, Rule("x", **conditions))
    assert message in found


def test_every_breach_is_listed_and_a_glob_skips_what_it_cannot_judge(breaches):
    tree = {"net": {"w": np.array([9.0]), "file": "../x"}, "other": 9}
    found = breaches(tree, Rule("net", max=1, safe_path=True), Rule("*/w", dtypes=["float32"]))
    assert [line.partition(":")[0] for line in found] == ["net/file", "net/w", "net/w"]


def test_a_tensor_named_like_the_glob_does_not_shield_the_others(breaches):
    assert len(breaches({"*": 0, "w": 9}, Rule("*", max=1))) == 1


def test_a_rule_follows_a_tied_tensor_under_each_name(breaches):
    large = np.zeros(3_000_000)
    large[[1_500_000, -1]] = 2
    assert breaches({"a": large, "b": large}, Rule("b", max=1)) == [
        "b: 2.0 at [1500000] is not at most 1, like 1 more (rule 'b')"
    ]


def test_a_pattern_that_matches_nothing_is_a_breach_unless_it_is_optional(breaches):
    assert breaches({"vocab": "../x"}, Rule("Vocab", safe_path=True)) == [
        "no tensor matches the rule 'Vocab'; did you mean 'vocab'?"
    ]
    assert breaches({"x": 1}, Rule("y", max=0, optional=True)) == []


def test_every_way_of_reading_enforces_the_rules(tmp_path):
    uri, policy = tmp_path / "model", Policy(rules=[Rule("w", max=5)])
    checkpoint.save(uri, {"w": np.arange(10), "b": np.arange(10)})
    template = {"w": np.zeros(10, int), "b": np.zeros(10, int)}
    for options in {"like": template}, {"into": template}, {"mmap": True}, {"select": "w"}:
        with pytest.raises(RuleError, match="w: 6 at"):
            checkpoint.load(uri, policy=policy, **options)
    with pytest.raises(RuleError):
        checkpoint.convert(uri, tmp_path / "copy", policy=policy)
    assert not (tmp_path / "copy.index").exists()
    assert list(checkpoint.load(uri, select="b", policy=policy)) == ["b"]
    with checkpoint.open(uri, policy) as reader:
        assert reader.read("w", slice(3)).tolist() == [0, 1, 2]
        for index in ..., slice(5, 8):
            with pytest.raises(RuleError):
                reader.read("w", index)


@pytest.mark.parametrize(
    "conditions",
    [
        {"min": "0"},
        {"max": float("nan")},
        {"max": True},
        {"min": 2, "max": 1},
        {"finite": "false"},
        {"dtypes": ["float"]},
        {"max_length": -1},
        {"regex": "("},
        {"regex": b"a"},
    ],
)
def test_a_senseless_rule_is_refused(conditions):
    with pytest.raises(fsio.InvalidArgumentError, match="the rule for 'x'"):
        Rule("x", **conditions)


POLICY = """max_tensors = 1_000
[[rules]]
pattern = "poids/é*"
max = 1.5
dtypes = ["float32"]

[[rules]]
pattern = "vocab"
safe_path = true
"""


@pytest.mark.parametrize("text", [POLICY, "\ufeff" + POLICY, POLICY.replace("\n", "\r\n")])
def test_a_policy_is_read_from_toml(memory_uri, text):
    fsio.write_bytes(f"{memory_uri}/rules.toml", text.encode())
    rules = [Rule("poids/é*", max=1.5, dtypes=["float32"]), Rule("vocab", safe_path=True)]
    assert Policy.from_toml(f"{memory_uri}/rules.toml") == Policy(max_tensors=1000, rules=rules)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[[rule]]\npattern = 'x'", "has no key 'rule'; did you mean 'rules'"),
        (b"[[rules]]\npattern = 'x'\nFinit = true", "rule 1 has no key 'Finit'; did you mean"),
        (b"[rules]\npattern = 'x'", "double brackets"),
        (b"[[rules]]\nfinite = true", "rule 1 has no pattern"),
        (b"max_rank = 'high'", "must be a number"),
        (b"readable = 'folder'", "list of folders"),
        (b"# nothing", "is empty"),
        (b"max_rank = ", "not valid TOML"),
        (b"a = " + b"[" * 5000, "not valid TOML"),
        (POLICY.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_policy_file_is_named_with_the_cause(tmp_path, content, message):
    (tmp_path / "rules.toml").write_bytes(content)
    with pytest.raises(fsio.InvalidArgumentError, match=f"rules.toml: .*{re.escape(message)}"):
        Policy.from_toml(tmp_path / "rules.toml")


@given(
    st.sampled_from(["pattern", "min", "max", "dtypes", "regex", "max_length", "optional"]),
    st.sampled_from(
        ["[]", "[[]]", "{}", "[{}]", "2020-01-01", "''", "-1.5", "nan", "'a{99999999999}'"]
    ),
)
@settings(max_examples=70)
def test_no_value_in_a_policy_file_escapes_as_another_error(breaches, memory_uri, key, value):
    entries = {"pattern": "'*'", key: value}
    text = "[[rules]]\n" + "".join(f"{key} = {value}\n" for key, value in entries.items())
    fsio.write_bytes(f"{memory_uri}/rules.toml", text.encode())
    try:
        policy = Policy.from_toml(f"{memory_uri}/rules.toml")
    except fsio.InvalidArgumentError as error:
        assert "rules.toml" in str(error)
    else:
        assert len(breaches({"n": 1, "s": "a"}, *policy.rules)) <= 2
