"""GGUF, the format of llama.cpp: one file, or the numbered files of a split."""

import re
from typing import ClassVar

from fsio import uris
from fsio.checkpoint.formats.common.destination import Destination, Terms
from fsio.checkpoint.formats.common.format import Format, Original, Specimen, cannot_swap
from fsio.checkpoint.formats.common.members import Member, Members, Role, file_names
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import InvalidArgumentError
from fsio.plugin import Entry

_SUFFIX = ".gguf"
_SHARD = re.compile(r"-(?P<number>[0-9]{5})-of-(?!0000[01])(?P<count>[0-9]{5})(?=\.gguf\Z)")


class Gguf(Format):
    name = "gguf"
    suffixes: ClassVar[tuple[str, ...]] = (_SUFFIX,)

    def recognises(self, specimen: Specimen) -> bool:
        return specimen.start.startswith(b"GGUF")

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.gguf import read

        return read.read_table(self._files(uri), files, policy)

    def _files(self, uri: str) -> list[str]:
        return [uri]


class GgufSplit(Gguf):
    """`NAME-00001-of-0000N.gguf` and the rest are called `NAME.gguf`. The first is the head."""

    suffixes = ()
    head_end = None

    def recognises(self, specimen: Specimen) -> bool:
        return super().recognises(specimen) and bool(_SHARD.search(specimen.uri))

    def member(self, file: str) -> Member | None:
        if shard := _SHARD.search(file):
            return Member(self.name_of(file), Role.HEAD if int(shard["number"]) == 1 else Role.DATA)
        return None

    def name_of(self, uri: str) -> str:
        return _SHARD.sub("", uri)

    def opened_as(self, name: str, members: Members) -> str:
        return members.head or name

    def members(self, uri: str, listing: list[Entry]) -> Members:
        """A split into another number of files is another checkpoint."""
        found = super().members(uri, listing)
        if not (found.head or found.data):
            return found
        own = set(self._files(uri if _SHARD.search(uri) else found.files[0]))
        listed = (uris.beside(uri, file) for file in file_names(listing))
        shards = [file for file in listed if file in own]
        has_head = shards[:1] == [min(own)]
        return Members(shards[0] if has_head else None, shards[has_head:], staged=found.staged)

    def copy(self, original: Original, destination: Destination) -> None:
        destination = destination._replace(uri=self.name_of(destination.uri))
        if not destination.uri.endswith(_SUFFIX):
            raise InvalidArgumentError(f"the name of a split ends in {_SUFFIX}", destination.uri)
        copies = _shards(destination.uri, len(original.files))

        def write(terms: Terms) -> None:
            for file, copy in reversed(list(zip(original.files, copies, strict=True))):
                original.copy_file(file, copy, terms.replacing())

        if copies[0] in destination.check().checkpoints:
            raise cannot_swap(destination.uri)
        destination.publish("", write, head=copies[0])

    def _files(self, uri: str) -> list[str]:
        shard = _SHARD.search(uri)
        return _shards(self.name_of(uri), int(shard["count"])) if shard else [uri]


def _shards(name: str, count: int) -> list[str]:
    stem = name.removesuffix(_SUFFIX)
    return [f"{stem}-{number:05d}-of-{count:05d}{_SUFFIX}" for number in range(1, count + 1)]
