"""HDF5, alone or inside a `.keras` archive. Its modules are slow to import, so they wait."""

from fsio.checkpoint.formats.common.destination import Destination
from fsio.checkpoint.formats.common.format import Contents, Format, Specimen
from fsio.checkpoint.formats.hdf5.names import KERAS_WEIGHTS
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import InvalidArgumentError
from fsio.progress import Progress

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class Hdf5(Format):
    name = "hdf5"
    suffixes = (".h5", ".hdf5")
    usual_names = ("tf_model.h5",)
    is_written = True

    def recognises(self, specimen: Specimen) -> bool:
        return specimen.start.startswith(_SIGNATURE)

    def resembles(self, specimen: Specimen) -> bool:
        """HDF5 may follow other bytes, at 512 times a power of two."""
        shifts = range(9, max(specimen.size - len(_SIGNATURE), 0).bit_length())
        spans = [(1 << shift, len(_SIGNATURE)) for shift in shifts]
        return _SIGNATURE in specimen.files.read_spans(specimen.uri, spans)

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.hdf5.read import read_table

        return read_table(uri, files, policy)

    def import_writer(self) -> None:
        import h5py  # noqa: F401

        super().import_writer()

    def write(
        self, destination: Destination, contents: Contents, progress: Progress | None
    ) -> None:
        from fsio.checkpoint.formats.hdf5.write import write

        write(destination, contents, progress)


class KerasArchive(Format):
    name = "keras"
    suffixes = (".keras",)

    def resembles(self, specimen: Specimen) -> bool:
        if specimen.uri.endswith(".weights.json"):
            message = "this is Keras's index of sharded weights; name one of its .weights.h5 shards"
            raise InvalidArgumentError(message, specimen.uri)
        return any(name.endswith(KERAS_WEIGHTS) for name in specimen.zip_names)

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.hdf5.read import read_keras_table

        return read_keras_table(uri, files, policy)
