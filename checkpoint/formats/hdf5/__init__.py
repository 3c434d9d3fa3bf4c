"""HDF5, alone or inside a `.keras` archive. Its modules are slow to import, so they wait."""

import re

from fsio.checkpoint.formats.common.destination import Destination
from fsio.checkpoint.formats.common.format import Contents, Format, Specimen
from fsio.checkpoint.formats.hdf5.names import KERAS_WEIGHTS
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import DataLossError, InvalidArgumentError, UnimplementedError
from fsio.progress import Progress

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_FAMILY_MARK = b"NCSAfami"
_PART_NUMBER = re.compile(r"[0-9]+(?=[^0-9/]*(?:\.h5|\.hdf5)\Z)")


class Hdf5(Format):
    name = "hdf5"
    suffixes = (".h5", ".hdf5")
    usual_names = ("tf_model.h5",)
    is_written = True

    def recognises(self, specimen: Specimen) -> bool:
        return specimen.start.startswith(_SIGNATURE)

    def resembles(self, specimen: Specimen) -> bool:
        """HDF5 may follow other bytes, at 512 times a power of two."""
        if number := _PART_NUMBER.search(uri := specimen.uri):
            for zero in dict.fromkeys(["0", "0" * len(number[0])]):
                _refuse_family(uri, _PART_NUMBER.sub(zero, uri), specimen.files)
        shifts = range(9, max(specimen.size - len(_SIGNATURE), 0).bit_length())
        spans = [(1 << shift, len(_SIGNATURE)) for shift in shifts]
        return _SIGNATURE in specimen.files.read_spans(specimen.uri, spans)

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.hdf5.read import read_table

        try:
            return read_table(uri, files, policy)
        except DataLossError:
            _refuse_family(uri, uri, files)
            raise

    def import_writer(self) -> None:
        import h5py  # noqa: F401

        super().import_writer()

    def write(
        self, destination: Destination, contents: Contents, progress: Progress | None
    ) -> None:
        from fsio.checkpoint.formats.hdf5.write import write

        write(destination, contents, progress)


def _refuse_family(uri: str, first: str, files: FileSet) -> None:
    """A family is one file cut into numbered parts, each of which looks damaged by itself."""
    start = Specimen(first, files).start if files.is_file(first) else b""
    if start.startswith(_SIGNATURE) and _FAMILY_MARK in start:
        message = "this is a part of an HDF5 family; join them with `h5repart -family_to_single`"
        raise UnimplementedError(message, uri) from None


class KerasArchive(Format):
    name = "keras"
    suffixes = (".keras",)

    def resembles(self, specimen: Specimen) -> bool:
        if specimen.uri.endswith(".weights.json"):
            advice = "name each of its .weights.h5 shards in turn, as each holds only a part"
            message = f"this is Keras's index of sharded weights; {advice}"
            raise InvalidArgumentError(message, specimen.uri)
        return any(name.endswith(KERAS_WEIGHTS) for name in specimen.zip_names)

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.hdf5.read import read_keras_table

        return read_keras_table(uri, files, policy)
