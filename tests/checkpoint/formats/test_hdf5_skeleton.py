"""libhdf5 reads, searches and edits the structures that fsio builds."""

import io
import json

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fsio
from fsio import checkpoint
from tests.support.depth import trials

NUMBERS = ["?", "c8", "c16", "f2", "f4", "f8", *(k + n for k in "iu" for n in "1248")]
SHAPES = hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
ARRAYS = hnp.arrays(st.sampled_from(NUMBERS), SHAPES) | hnp.arrays(
    object, SHAPES, elements=st.binary(max_size=20)
)
NAMES = st.text(st.characters(codec="utf-8", exclude_characters="/\0.%"), min_size=1, max_size=9)
TREES = st.dictionaries(
    NAMES, st.recursive(ARRAYS, lambda x: st.dictionaries(NAMES, x, min_size=1), max_leaves=12)
)


def saved(tree, **options):
    checkpoint.save("memory://skeleton.h5", tree, overwrite=True, **options)
    content = fsio.read_bytes("memory://skeleton.h5")
    fsio.remove("memory://skeleton.h5")
    return io.BytesIO(content)


def assert_holds(found, tree):
    if isinstance(tree, dict):
        assert sorted(found) == sorted(tree)
        for name, member in tree.items():
            assert_holds(found[name], member)
    elif tree.dtype == object:
        items = np.empty(tree.shape, found.dtype)
        if tree.size:
            found.id.read(h5py.h5s.ALL, h5py.h5s.ALL, items)
        assert (found.shape, list(map(bytes, items.flat))) == (tree.shape, list(tree.flat))
    else:
        assert found.id.get_type() == h5py.h5t.py_create(tree.dtype, logical=True)
        assert (found.shape, found[...].tobytes()) == (tree.shape, tree.tobytes())


@settings(max_examples=trials(25))
@given(TREES, st.dictionaries(NAMES, NAMES))
def test_h5py_sees_the_tree(tree, metadata):
    with h5py.File(saved(tree, metadata=metadata)) as file:
        assert_holds(file, tree)
        assert json.loads(file.attrs.get("fsio.metadata", "{}")) == metadata


@pytest.mark.parametrize("count", [0, 1, 8, 9, 256, 257, 8193])
@pytest.mark.deep("8193")
def test_h5py_edits_a_group_of_any_size(count):
    tree = {str(n): np.array(n) for n in range(count)}
    tree["text"] = np.array([b"%d" % n for n in range(count)], object)
    content = saved(tree)
    with h5py.File(content, "r+") as file:
        for name in list(tree)[:-1][:300:2]:
            del file[name], tree[name]
            file[f"{name}5x"] = tree[f"{name}5x"] = np.ones(2)
        file["text"][:1] = tree["text"][:1] = b"changed"
        file.attrs["note"] = "edited"
    with h5py.File(content) as file:
        assert_holds(file, tree)
