"""The Flax and Orbax parsers as functions of bytes, with inputs to start from."""

import json

import numpy as np

from tests.fuzz.parsers import use
from tests.support import orbax
from tests.support.msgpacks import chunked, pack

_FACTS = orbax.fixture("zarr3")["_METADATA"]
_ZARR3 = {path: content for path, content in orbax.fixture("zarr3").items() if path[:2] == "w/"}
_SMALL = {"w/.zarray": orbax.zarray(shape=[2], chunks=[1], compressor=None)}
_LEAF = orbax.leaf(_SMALL | {"w/0": bytes(4), "w/1": bytes(4)})
_NODE = orbax.sealed(orbax.NODE, _LEAF)


def flax(data):
    use("m.msgpack", {"m.msgpack": data})


def tree(data):
    use("", orbax.fixture("ocdbt") | {"_METADATA": data})


def zarr(data):
    use("", orbax.aggregated() | _ZARR3 | {"w/zarr.json": data})


def chunk(data):
    use("", {"checkpoint": orbax.aggregated()["checkpoint"]} | _ZARR3 | {"w/c/0/0": data})


def node(data):
    use("", orbax.database(data, height=min(sum(data[:1]), 1)) | {"d/leaf": _NODE})


def manifest(data):
    use("", orbax.database(_LEAF) | {"manifest.ocdbt": orbax.sealed(orbax.MANIFEST, data)})


def _halved_chunks():
    facts = json.loads(_ZARR3["w/zarr.json"])
    facts["codecs"][0]["configuration"]["chunk_shape"] = [10, 20]
    return json.dumps(facts).encode()


def targets():
    leaves = [np.ones((2, 1), "f2"), np.int8(1), chunked(np.eye(3), 4), (1j, None), "é", b"", -1.5]
    parent = b"\1\1\6\0d/leaf" + orbax.numbers(1, 0, 0, 0, 0, len(_NODE))
    return {
        "flax": {flax: [pack({"a": leaves, 1: {}})]},
        "orbax": {
            tree: [_FACTS],
            zarr: [_ZARR3["w/zarr.json"], orbax.zarray(), _halved_chunks()],
            chunk: [_ZARR3["w/c/0/0"]],
            node: [_LEAF, parent],
            manifest: [orbax.manifest(len(_NODE))],
        },
    }
