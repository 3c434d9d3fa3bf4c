"""A process that overwrites one checkpoint again and again: saver.py URI FIRST COUNT ELEMENTS."""

import sys

import numpy as np

import fsio
from fsio import checkpoint


def state(number, elements):
    return {"number": number, "a": np.full(elements, number), "b": np.full(7, number)}


def number_of(tree):
    """Returns which save a tree is from, having checked that all of it is."""
    assert (tree["a"] == tree["number"]).all()
    assert (tree["b"] == tree["number"]).all()
    return tree["number"]


def main(uri, first, count, elements):
    for number in range(first, first + count):
        try:
            checkpoint.save(uri, state(number, elements), overwrite=True)
        except fsio.AbortedError:
            continue
        print(number, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
