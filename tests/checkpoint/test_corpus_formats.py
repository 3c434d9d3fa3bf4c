"""Other tools' checkpoints load as their own libraries load them."""

from collections.abc import Mapping

import numpy as np
import pytest

import fsio
from fsio import checkpoint
from tests.support import corpus

KINDS = {
    "torch",
    "torchscript",
    "gguf",
    "onnx",
    "flax-msgpack",
    "orbax",
    "",
}
ENTRIES = corpus.entries(lambda expected: expected["kind"] in KINDS, "corpus-formats")


def arrays(node, path=()):
    """Yields each array of a tree, with its name."""
    if isinstance(node, np.ndarray):
        yield "/".join(map(str, path)) if path else "value", node
    elif isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from arrays(child, (*path, key))


def check(uri, expected):
    found = {name: corpus.describe(array) for name, array in arrays(checkpoint.load(uri))}
    with checkpoint.open(uri) as reader:
        for name, info in reader.tensors.items():
            if name in found and info.stored_type != info.type.name:
                found[name]["stored"] = info.stored_type
    assert found == expected["tensors"]


@pytest.mark.parametrize(("folder", "expected"), ENTRIES)
def test_from_disk(folder, expected):
    check(folder / expected["open"], expected)
    findings = checkpoint.verify(folder / expected["open"], finite=False).findings
    assert [finding for finding in findings if finding.kind == "damage"] == []


@pytest.mark.parametrize(("folder", "expected"), ENTRIES)
@pytest.mark.deep
def test_from_s3(folder, expected, s3_uri):
    for file in folder.rglob("*"):
        if file.is_file():
            fsio.write_bytes(f"{s3_uri}/{file.relative_to(folder)}", file.read_bytes())
    check(s3_uri if expected["open"] == "." else f"{s3_uri}/{expected['open']}", expected)


@pytest.mark.parametrize(("folder", "expected"), ENTRIES)
def test_converted(folder, expected, tmp_path):
    checkpoint.convert(folder / expected["open"], tmp_path / "model")
    found = checkpoint.diff(folder / expected["open"], tmp_path / "model")
    assert not (found.added or found.removed or found.changed or found.retyped)
    assert set(expected["tensors"]) <= set(found.identical)
