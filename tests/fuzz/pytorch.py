"""PyTorch's parsers. A mutated pickle gets a sound archive, as a hostile author would give it."""

import functools
import pickle

from fsio import checkpoint
from tests.fuzz import parsers
from tests.support import torch_files
from tests.support.objects import python_objects

_members = functools.cache(torch_files.members_of)


def whole_file(data):
    parsers.use("m.pt", {"m.pt": data})


def _pickle_of(name, data):
    content = torch_files.archive(_members(name) | {"data.pkl": data})
    whole_file(content)
    with parsers._folder({"m.pt": content}):
        checkpoint.convert("memory://fuzz/m.pt", "memory://fuzz/out", policy=parsers.POLICY)


def targets():
    names = ["zip.pt", "rare.pt", "many.pt"]
    files = [(torch_files.FIXTURES / name).read_bytes() for name in ("zip.pt", "legacy.pt")]
    return {
        "torch": {
            whole_file: [*files, torch_files.tar_file()],
            **{functools.partial(_pickle_of, n): [_members(n)["data.pkl"]] for n in names},
            functools.partial(_pickle_of, "zip.pt"): [pickle.dumps(python_objects(), 4)],
        }
    }
