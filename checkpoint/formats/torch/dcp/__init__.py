"""The folders of `torch.distributed.checkpoint`: `.metadata`, and data files for each rank."""

import re
from collections.abc import Collection

from fsio import uris
from fsio.checkpoint.formats.common.format import FolderFormat
from fsio.checkpoint.formats.common.members import Member, Role
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet

_HEAD, _DATA_END = ".metadata", ".distcp"
_OWN_FILE = re.compile(r"[^/]*\.distcp|__[0-9]+\.metadata")


class Dcp(FolderFormat):
    name = "dcp"
    head_end = f"/{_HEAD}"
    other_heads = (f"__0{_HEAD}",)

    def owns(self, path: str) -> bool:
        return bool(_OWN_FILE.fullmatch(path))

    def member(self, file: str) -> Member | None:
        """A data file starts as a torch archive does, but is no checkpoint by itself."""
        return Member(_HEAD, Role.DATA) if file.endswith(_DATA_END) else None

    def recognises_folder(self, names: Collection[str]) -> bool:
        """Other programs leave a `.metadata` too."""
        return super().recognises_folder(names) and any(map(self.owns, names))

    def find(self, uri: str, files: FileSet) -> str | None:
        folder, name = uris.split(uri)
        if not ((name == _HEAD or self.owns(name)) and files.is_file(uri)):
            return None
        if not self.head_in(folder, files):
            raise self.lost_head(uri)
        return folder or "."

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.torch.dcp import read

        head = self.head_in(uri, files) or uris.join(uri, _HEAD)
        return read.read_table(uri, head if uris.split(head)[1] == _HEAD else None, files, policy)
