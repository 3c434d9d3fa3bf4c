"""The folders of `torch.distributed.checkpoint`: `.metadata`, and data files for each rank."""

from collections.abc import Collection

from fsio import uris
from fsio.checkpoint.formats.common.format import FolderFormat
from fsio.checkpoint.formats.common.members import Member, Role
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet

_DATA_END = ".distcp"


class Dcp(FolderFormat):
    name = "dcp"
    head_end = "/.metadata"

    def owns(self, path: str) -> bool:
        return path.endswith(_DATA_END) and "/" not in path

    def member(self, file: str) -> Member | None:
        """A data file starts as a torch archive does, but is no checkpoint by itself."""
        return Member(self.head_end[1:], Role.DATA) if self.owns(file) else None

    def recognises_folder(self, names: Collection[str]) -> bool:
        """Other programs leave a `.metadata` too."""
        return super().recognises_folder(names) and any(map(self.owns, names))

    def find(self, uri: str, files: FileSet) -> str | None:
        if uri.endswith(_DATA_END) and files.is_file(uri):
            uri = uris.beside(uri, self.head_end[1:])
        folder = super().find(uri, files)
        return "." if folder == "" else folder

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.torch.dcp import read

        return read.read_table(uri, uris.join(uri, self.head_end[1:]), files, policy)
