"""A policy is sound when it is made, and each limit holds in every call."""

import io
import json
import math
import struct
import zipfile

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from fsio.checkpoint import Policy
from fsio.checkpoint.formats.common import sstable
from tests.support.formats import WRITTEN


@pytest.mark.parametrize("value", ["5", math.nan, -1, True, [1]])
def test_a_limit_is_a_number(value):
    with pytest.raises(fsio.InvalidArgumentError, match="max_total_bytes must be a number"):
        Policy(max_total_bytes=value)


def test_a_count_may_be_given_as_a_float():
    policy = Policy(max_depth=1e2, max_tensors=math.inf, max_run_seconds=0.5)
    assert len(range(policy.max_depth)) == 100 and policy.max_tensors > 10**18
    assert policy.max_run_seconds == 0.5


def test_one_readable_folder_is_not_its_letters(tmp_path):
    assert Policy(readable="/data").readable == ("/data",)
    assert Policy(readable=tmp_path).readable == (tmp_path,)


@pytest.mark.parametrize(("name", "options"), WRITTEN.values(), ids=WRITTEN)
@pytest.mark.parametrize("call", [checkpoint.open, checkpoint.verify])
@pytest.mark.parametrize("field", ["max_rank", "max_depth"])
def test_a_limit_raises_without_a_load(tmp_path, name, options, call, field):
    checkpoint.save(tmp_path / name, [[[np.ones((1, 1, 1))]], np.ones(9)], **options)
    with pytest.raises(fsio.ResourceExhaustedError, match=f"Policy.{field} "):
        call(tmp_path / name, Policy(**{field: 2}))
    checkpoint.load(tmp_path / name, policy=Policy(**{field: 4}))


def _many_members():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for number in range(2000):
            file.writestr(f"{number}.npy", b"")
    return buffer.getvalue()


JSON = json.dumps({"a": [[]] * 10_000}).encode()
HEADERS = {
    "m.safetensors": struct.pack("<Q", len(JSON)) + JSON,
    "m.safetensors.index.json": JSON,
    "m.npz": _many_members(),
    "m.index": sstable.build_table([(b"", b"\x08\1"), *((b"%05d" % i, b"") for i in range(5000))]),
    "m.ckpt": sstable.build_table([(b"", bytes(20_000))]),
}


@pytest.mark.parametrize("name", HEADERS)
def test_a_header_is_charged_before_it_is_parsed(tmp_path, name):
    (tmp_path / name).write_bytes(HEADERS[name])
    with pytest.raises(fsio.ResourceExhaustedError, match="once parsed"):
        checkpoint.open(tmp_path / name, Policy(max_total_bytes=400_000, free_bytes=400_000))
