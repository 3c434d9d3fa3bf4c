"""Knowing a Keras file by its first bytes. Every load imports this, so it stays light."""

import re
from typing import Literal

from fsio.checkpoint.transfer.files import FileSet

Container = Literal["hdf5", "archive", "json"]
CONFIG, WEIGHTS = "config.json", "model.weights.h5"

_HEAD_BYTES = 256
_STARTS: dict[Container, bytes] = {
    "hdf5": rb"\x89HDF\r\n",
    "archive": rb"PK\x03\x04",
    "json": rb'(\xef\xbb\xbf)?\s*\{\s*"',
}


def recognise(uri: str) -> Container | None:
    """Returns what a file is, if Keras writes models as such files."""
    with FileSet() as files:
        head = files.read(uri, 0, min(_HEAD_BYTES, files.size(uri)))
    return next((name for name, start in _STARTS.items() if re.match(start, head)), None)
