"""Other people's checkpoints load as their own tools load them."""

import pytest

import fsio
from fsio import checkpoint
from tests.support import corpus

WITH_TENSORS = corpus.entries(lambda expected: expected["tensors"])


def described(uri):
    return {name: corpus.describe(array) for name, array in checkpoint.load(uri).items()}


@pytest.mark.parametrize(("folder", "expected"), WITH_TENSORS)
def test_from_disk(folder, expected):
    assert described(folder / expected["open"]) == expected["tensors"]
    assert checkpoint.verify(folder / expected["open"], finite=False).findings == []


@pytest.mark.parametrize(("folder", "expected"), WITH_TENSORS)
@pytest.mark.deep
def test_from_s3(folder, expected, s3_uri):
    for file in folder.rglob("*"):
        if file.is_file():
            fsio.write_bytes(f"{s3_uri}/{file.relative_to(folder)}", file.read_bytes())
    uri = s3_uri if expected["open"] == "." else f"{s3_uri}/{expected['open']}"
    assert described(uri) == expected["tensors"]
