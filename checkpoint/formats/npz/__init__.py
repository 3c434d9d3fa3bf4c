"""numpy's files: an archive of arrays, and one array alone."""

import contextlib

import numpy as np

from fsio.checkpoint.formats.common import zips
from fsio.checkpoint.formats.common.destination import Destination
from fsio.checkpoint.formats.common.format import (
    Contents,
    Format,
    Specimen,
    is_named_as_weights,
    suffix_of,
)
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError
from fsio.progress import Progress


class Npz(Format):
    name = "npz"
    suffixes = (".npz",)
    is_written = True
    writer = f"{__name__}.write"

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.npz import read

        return read.read_table(uri, files, policy)

    def write(
        self, destination: Destination, contents: Contents, progress: Progress | None
    ) -> None:
        from fsio.checkpoint.formats.npz import write

        write.write(destination, contents, progress)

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
        from fsio.checkpoint.formats.common import seals

        with FileSet() as files, contextlib.suppress(DataLossError):
            if not is_named_as_weights(uri):
                end = zips.read_directory(uri, files).offset
                return not seals.read_block(uri, files, end, DEFAULT)
        return False


class Npy(Format):
    name = "npy"
    suffixes = (".npy",)

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.common import npy

        return npy.read_table(uri, files, policy)

    def recognises(self, specimen: Specimen) -> bool:
        return specimen.start.startswith(np.lib.format.MAGIC_PREFIX)

    def is_sample(self, uri: str) -> bool:
        return True
