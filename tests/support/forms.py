"""Tables that are made by hand, for the forms that the engine reads."""

import contextlib

import numpy as np

from fsio.checkpoint.schema import boxes
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.schema.validation import validate
from fsio.checkpoint.transfer import stream
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.read import Transfer


class CountingFiles(FileSet):
    def __init__(self):
        super().__init__()
        self.requests = []

    def readinto(self, uri, offset, buffer):
        self.requests.append(len(buffer))
        super().readinto(uri, offset, buffer)


def problem(stored, *paths):
    sizes = {str(path): path.stat().st_size for path in paths}
    return validate(Table({"t": stored}, list(sizes)), sizes, DEFAULT).get("t")


def sliced(stored, index=...):
    """Returns that part of a tensor, and the size of each request that it took."""
    box, rest = boxes.from_index(index, stored.shape)
    out = np.empty(boxes.shape_of(box), stored.dtype.numpy, order="F")
    with contextlib.closing(CountingFiles()) as files:
        transfer = Transfer(files)
        transfer.fill(stored, out, box)
        transfer.run()
        return out[rest], files.requests


def streamed(tensors, step=300_001):
    """Returns the tensors as their sources give them, and the bytes that were read."""
    found = []
    with contextlib.closing(CountingFiles()) as files:
        for source in stream.sources(files, tensors).values():
            count = int(np.prod(source.shape))
            parts = [source.read(at, min(at + step, count)) for at in range(0, count, step)]
            found.append(np.concatenate(parts).reshape(source.shape))
        return found, sum(files.requests)
