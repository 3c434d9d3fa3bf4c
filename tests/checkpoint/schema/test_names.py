import fnmatch
import re
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsio
from fsio import checkpoint
from fsio.checkpoint.access import renaming
from fsio.checkpoint.schema.names import Patterns

FILLER = [f"unused{i}" for i in range(70)]  # Enough for names to be looked up in parts.
NAMES = st.lists(st.text("ab/[*", max_size=5), unique=True, max_size=8)


@given(st.lists(st.text("ab/*?[]!", max_size=6), max_size=6), NAMES, st.booleans())
@settings(max_examples=300, derandomize=True)
def test_patterns_match_as_fnmatch_does_or_as_paths(terms, names, many):
    found = Patterns(terms + FILLER * many).matches(names)
    for term in terms:
        folder = term.rstrip("/") + "/"
        assert found[term] == [
            n for n in names if n == term or n.startswith(folder) or fnmatch.fnmatchcase(n, term)
        ]


@pytest.mark.parametrize(
    "renames",
    [
        [("a", "b"), ("bb", "c")],
        [("^x|b$", "_"), ("_", "__")],
        [("(?i)A/", "z"), ("(?i:B)", "y")],
        [("(a)(q?)/(b)", r"\3\1"), ("(?x) b a ", "new")],
        [("(?!x)a*b", "-"), ("(?<=x)/", ".")],
    ],
)
def test_renames_apply_in_order_as_re_sub_does(renames):
    expected = {name: name for name in ["a/b", "ab/k", "x/k"]}
    for pattern, replacement in renames:
        expected = {old: re.sub(pattern, replacement, new) for old, new in expected.items()}
    assert renaming.new_names(expected, renames) == expected


def calls_made(job):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    re.purge()
    sys.setprofile(note)
    try:
        job()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("form", ["net/l{}_", "*/l{}_/k", "net/l{}_*", "net/*{}_/*", "typo{}"])
@pytest.mark.deep("*/l{}_/k", "net/l{}_*")
def test_work_grows_as_the_tensors_and_patterns_do(memory_uri, form):
    def work(n):
        uri, terms = f"{memory_uri}/{n}", [form.format(f"{i:04}") for i in range(n)]
        checkpoint.save(uri, {"net": {f"l{i:04}_": {"k": np.zeros(2)} for i in range(n)}})
        policy = checkpoint.Policy(rules=[checkpoint.Rule(term, finite=True) for term in terms])
        options = {
            "select": terms,
            "cast": dict.fromkeys(terms, "float16"),
            "rename": {f"^net/l({i:04})_/": r"\1/" for i in range(n)},
        }

        def job():
            if form.startswith("typo"):
                with pytest.raises(fsio.InvalidArgumentError, match="no tensor matches"):
                    checkpoint.load(uri, policy=policy)
            else:
                checkpoint.convert(uri, f"{uri}-out", dry_run=True, policy=policy, **options)

        return calls_made(job)

    assert work(1800) < 3.3 * work(600)  # Both are beyond what `re` caches.
