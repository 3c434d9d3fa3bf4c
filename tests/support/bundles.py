"""Builds bundles by hand, in the shapes that other writers and damaged disks leave."""

from pathlib import Path

from fsio.checkpoint.formats.common import sstable
from fsio.checkpoint.formats.common.sstable import build_table
from fsio.checkpoint.schema.protos.bundle_pb2 import BundleEntryProto, BundleHeaderProto


def data_file(prefix):
    (path,) = Path(prefix).parent.glob(Path(prefix).name + ".data-*")
    return path


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def edit_index(prefix, change):
    """Calls `change(header, entries by key)` on the parsed index, and writes it back sealed."""
    path = Path(f"{prefix}.index")
    records = dict(record for block in sstable.parse(path.read_bytes()) for record in block)
    header = BundleHeaderProto.FromString(records.pop(b""))
    entries = {key: BundleEntryProto.FromString(value) for key, value in records.items()}
    change(header, entries)
    messages = sorted({b"": header, **entries}.items())
    path.write_bytes(build_table([(key, m.SerializeToString()) for key, m in messages]))
