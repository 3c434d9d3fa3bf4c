"""What all the rest is for: a checkpoint is old or new, and never neither."""

import pytest

import fsio
from fsio import checkpoint
from fsio.conformance.folder import Folder
from fsio.conformance.races import SHAPES, number_in, race, state

EACH_SHAPE = pytest.mark.parametrize("shape", SHAPES)


@EACH_SHAPE
def test_save_overwrite_and_remove(folder: Folder, shape: str) -> None:
    """A file of several parts with a header needs care where writes go only in order."""
    name, options = SHAPES[shape]
    checkpoint.save(folder / name, state(1), **options)
    count = len(fsio.listdir(folder.uri))
    with pytest.raises(fsio.AlreadyExistsError):
        checkpoint.save(folder / name, state(2), **options)
    assert number_in(folder / name) == 1
    checkpoint.save(folder / name, state(3, folder.tuning.part_size + 9), overwrite=True, **options)
    assert (number_in(folder / name), len(fsio.listdir(folder.uri))) == (3, count)
    checkpoint.remove(folder / name)
    assert folder.contents() == {}


@EACH_SHAPE
def test_racing_saves_leave_one_that_returned(folder: Folder, shape: str) -> None:
    name, options = SHAPES[shape]
    for turn, size in enumerate([folder.tuning.part_size + 9, 100, 100, 100]):
        returned = race([folder / name] * 2, 2 * turn, size, overwrite=turn > 0, **options)
        assert number_in(folder / name) in returned
    checkpoint.remove(folder / name)
    assert folder.contents() == {}


def test_a_run_keeps_its_last_steps(folder: Folder) -> None:
    with checkpoint.Manager(folder / "run", keep_last=2) as manager:
        for step in 8, 9, 10:
            manager.save(step, state(step))
        assert manager.steps() == [9, 10]
    assert number_in(folder / "run") == 10
