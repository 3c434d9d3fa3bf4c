"""Damages a chosen tensor of a checkpoint."""

import fsio
from fsio import checkpoint


def flip_tensor(uri, name):
    """Flips one bit in the last byte of a tensor that is stored as a plain range."""
    with checkpoint.open(uri) as reader:
        stored = reader.table.tensors[name]
    content = bytearray(fsio.read_bytes(stored.file))
    content[stored.offset + stored.size - 1] ^= 1
    fsio.write_bytes(stored.file, content)
