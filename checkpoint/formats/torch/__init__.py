"""PyTorch's files: zip archives, TorchScript's among them, and the two formats before those."""

import re

from fsio import uris
from fsio.checkpoint.formats.common import zips
from fsio.checkpoint.formats.common.destination import Destination
from fsio.checkpoint.formats.common.format import (
    Contents,
    Format,
    Specimen,
    is_named_as_weights,
    suffix_of,
)
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.progress import Progress

_LEGACY_START = re.compile(
    rb"(\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9cF|L119547037146038801333356L)", re.DOTALL
)
_TAR_START = re.compile(
    rb"(\./\./@PaxHeader|sys_info|pickle|tensors|storages)\0.{240,250}ustar", re.DOTALL
)
_TRACE = re.compile(rb"\APK|data\.pkl|l\xfc\x9cF|protocol_version")


class Torch(Format):
    """The readers and the writer are imported on first use."""

    name = "torch"
    suffixes = (".pt", ".pth", ".bin")
    usual_names = ("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin")
    is_written = True
    writer = f"{__name__}.write"
    is_pickle = True
    keeps_ties = True

    def recognises(self, specimen: Specimen) -> bool:
        if _LEGACY_START.match(specimen.start):
            return True
        if _TAR_START.match(specimen.start):
            from fsio.checkpoint.formats.torch import legacy

            return legacy.is_torch_tar(specimen.uri, specimen.files)
        if not specimen.start.startswith(zips.LOCAL_HEADER):
            return False
        first = zips.first_name(specimen.start)
        if b"/" not in first or first.endswith(b".npy"):
            return False
        return first.endswith(b"/data.pkl") or self.resembles(specimen)

    def resembles(self, specimen: Specimen) -> bool:
        return any(map(zips.is_torch_pickle, specimen.zip_names))

    def may_be_damaged(self, specimen: Specimen) -> bool:
        """All kinds of programs write a `.bin`, and `remove` must spare theirs."""
        if suffix_of(specimen.uri) != ".bin" or uris.split(specimen.uri)[1] in self.usual_names:
            return True
        return bool(_TRACE.search(specimen.start))

    def is_sample(self, uri: str) -> bool:
        if not is_named_as_weights(uri):
            return True
        with FileSet() as files:
            return not self.may_be_damaged(Specimen(uri, files))

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        if files.read(uri, 0, min(files.size(uri), 4)) == zips.LOCAL_HEADER:
            from fsio.checkpoint.formats.torch import archive

            return archive.read_table(uri, files, policy)
        from fsio.checkpoint.formats.torch import legacy

        return legacy.read_table(uri, files, policy)

    def write(
        self, destination: Destination, contents: Contents, progress: Progress | None
    ) -> None:
        from fsio.checkpoint.formats.torch import write

        write.write(destination, contents, progress)
