"""A short run of `benchmarks.soak`, which raises if anything piles up."""

import contextlib
import os

import pytest

from benchmarks import soak


def test_on_disk():
    faults, _ = soak.on_disk(soak.ROUND)
    assert faults


@pytest.mark.parametrize("name", ["gcs", pytest.param("minio", marks=pytest.mark.real_server)])
@pytest.mark.deep
def test_in_a_bucket(service, name):
    faults, _ = soak.in_bucket(service(name), soak.ROUND)
    assert faults


def test_a_leak_is_noticed(tmp_path, monkeypatch):
    with contextlib.ExitStack() as leaked, pytest.raises(AssertionError, match="descriptors=10"):
        monkeypatch.setattr(soak, "cycle", lambda *_: leaked.enter_context(open(os.devnull)))
        soak.soak(str(tmp_path), contextlib.nullcontext(int), 10)
