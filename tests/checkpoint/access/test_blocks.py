"""`Shards`, and `Reader.fill`."""

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint import Shard, Shards

GRID = np.arange(12).reshape(4, 3)


def rows(array, *numbers):
    return Shards(array, [Shard(array[n : n + 1], (n, 0), array.shape) for n in numbers])


def test_several_shards_save_and_restore(memory_uri):
    checkpoint.save(uri := f"{memory_uri}/m", {"w": rows(GRID, 3, 1, 0, 2)})
    assert checkpoint.load(uri)["w"].tolist() == GRID.tolist()
    blank = np.zeros_like(GRID)
    new = checkpoint.load(uri, like={"w": rows(blank, 2)})["w"]
    assert new.parts[0].array.tolist() == [[6, 7, 8]] and not blank.any()
    checkpoint.load(uri, into={"w": rows(blank, 1, 3)})
    assert blank[:, 0].tolist() == [0, 3, 0, 9]
    for wrong in (rows(GRID, 0), Shards(GRID / 2, rows(GRID, 0, 1, 2, 3).parts)):
        with pytest.raises(fsio.InvalidArgumentError):
            checkpoint.save(f"{memory_uri}/other", {"w": wrong})


def test_a_reader_fills_blocks(memory_uri):
    checkpoint.save(uri := f"{memory_uri}/m", {"w": GRID})
    column, corner = np.zeros((4, 1), int), np.zeros((1, 1), int)
    with checkpoint.open(uri) as reader:
        reader.fill([("w", Shard(column, (0, 1), (4, 3))), ("w", Shard(corner, (3, 2), (4, 3)))])
        assert (column.ravel().tolist(), corner.item()) == ([1, 4, 7, 10], 11)
        for wrong in (column, Shard(column / 2, (0, 1), (4, 3)), Shard(column, (0, 0), (4, 1))):
            with pytest.raises(fsio.InvalidArgumentError):
                reader.fill([("w", wrong)])
