"""numpy's files: an archive of arrays, and one array alone."""

import contextlib

from fsio.checkpoint.formats.common import npy, seals, zips
from fsio.checkpoint.formats.common.format import Format, Specimen, is_named_as_weights, suffix_of
from fsio.checkpoint.formats.npz import read, write
from fsio.checkpoint.schema.policy import DEFAULT
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError


class Npz(Format):
    name = "npz"
    suffixes = (".npz",)
    is_written = True
    read_table = staticmethod(read.read_table)
    write = staticmethod(write.write)

    def recognises(self, specimen: Specimen) -> bool:
        start = specimen.start
        is_archive = start.startswith(zips.LOCAL_HEADER)
        return (
            zips.first_name(start).endswith(b".npy") if is_archive else start.startswith(zips.END)
        )

    def resembles(self, specimen: Specimen) -> bool:
        names, is_so_named = specimen.zip_names, suffix_of(specimen.uri) in self.suffixes
        return any(is_so_named or name.endswith(".npy") for name in names)

    def is_sample(self, uri: str) -> bool:
        with FileSet() as files, contextlib.suppress(DataLossError):
            if not is_named_as_weights(uri):
                end = zips.read_directory(uri, files).offset
                return not seals.read_block(uri, files, end, DEFAULT)
        return False


class Npy(Format):
    name = "npy"
    suffixes = (".npy",)
    read_table = staticmethod(npy.read_table)

    def recognises(self, specimen: Specimen) -> bool:
        return specimen.start.startswith(npy.MAGIC)

    def is_sample(self, uri: str) -> bool:
        return True
