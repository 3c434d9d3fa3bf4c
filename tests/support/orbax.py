"""Orbax folders as `{path: content}`: those that Orbax wrote, and others built by hand."""

import functools
import gzip
import json
import struct
from pathlib import Path

import cramjam
import numpy as np

from fsio.checkpoint.formats.common import varints
from fsio.checkpoint.transfer.checksums import crc32c
from tests.support.msgpacks import pack

W = np.random.RandomState(0).rand(40, 40).astype("f4")
W[:20] = 0
TREE = {"a/b": [np.arange(3), None], "n": 7, "s": "é", "w": W}
NODE, MANIFEST = b"\x0c\xdb\x20\xde", b"\x0c\xdb\x3a\x2a"
_ROOT = b"d/" + b"0" * 32


@functools.cache
def fixture(name):
    root = Path(__file__).parent.parent / "fixtures/orbax" / name
    files = sorted(filter(Path.is_file, root.rglob("*")))
    return {file.relative_to(root).as_posix(): file.read_bytes() for file in files}


def zarray(**changes):
    facts = {"zarr_format": 2, "dtype": "<f4", "shape": [40, 40], "chunks": [20, 40], "order": "C"}
    facts |= {"compressor": {"id": "gzip"}, "fill_value": None, "filters": None}
    return json.dumps(facts | changes).encode()


def aggregated(**changes):
    """As Orbax wrote before it had `_METADATA`."""
    return {
        "checkpoint": pack(TREE | {"w": "PLACEHOLDER://w"}),
        "w/.zarray": zarray(**changes),
        "w/0.0": gzip.compress(W[:20].tobytes(), mtime=0),
        "w/1.0": gzip.compress(W[20:].tobytes(), mtime=0),
    }


def inside(folder, files):
    return {f"{folder}/{path}": content for path, content in files.items()}


def sealed(magic, body, compressed=False):
    body = bytes(cramjam.zstd.compress(body, 1)) if compressed else body
    content = struct.pack("<4sQBB", magic, len(body) + 18, 0, compressed) + body
    return content + crc32c(content, 0).to_bytes(4, "little")


def numbers(*values):
    return b"".join(map(varints.encode, values))


def leaf(values):
    """The body of an OCDBT node that holds those values itself."""
    keys = numbers(*[0] * (len(values) - 1), *map(len, values)) + "".join(values).encode()
    sizes = numbers(*map(len, values.values()), *[0] * len(values))
    return numbers(0, 0, len(values)) + keys + sizes + b"".join(values.values())


def manifest(size, path=_ROOT, height=0):
    """The body of a manifest whose root node is a whole file."""
    return bytes(21) + numbers(1, len(path), 0) + path + numbers(1, 1, height, 0, 0, size)


def database(body, compressed=False, **root):
    node = sealed(NODE, body, compressed)
    return {
        "checkpoint": aggregated()["checkpoint"],
        "manifest.ocdbt": sealed(MANIFEST, manifest(len(node), **root)),
        _ROOT.decode(): node,
    }
