"""TensorFlow's first checkpoint: one table file, or shards with nothing that lists them."""

import re

from fsio.checkpoint.formats.common import sstable
from fsio.checkpoint.formats.common.destination import Destination, Terms
from fsio.checkpoint.formats.common.format import Format, Original, Specimen, cannot_swap
from fsio.checkpoint.formats.common.members import Member, Members, Role, starting_with
from fsio.checkpoint.schema.names import listed
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import InvalidArgumentError
from fsio.plugin import Entry

_SHARD = re.compile(r"(?<!\.data)-(?:[0-9]{5}|\?{5})-of-(?!0{5})(?P<count>[0-9]{5})\Z")
_USUAL_END = re.compile(r"\.ckpt(-[0-9]+)?\Z")


class V1File(Format):
    name = "tf-v1"
    extra_ends = (".meta",)

    def resembles(self, specimen: Specimen) -> bool:
        return sstable.is_table(specimen.uri, specimen.files)

    def member(self, file: str) -> Member | None:
        return Member(file, Role.HEAD) if _USUAL_END.search(file) else None

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.v1 import read  # Its protos are slow to import.

        return read.read_table(self._files(uri), files, policy)

    def _files(self, uri: str) -> list[str]:
        return [uri]


class V1Shards(V1File):
    """They are opened as `NAME-?????-of-0000N`, and the first stands in for a head."""

    head_end = None

    def resembles(self, specimen: Specimen) -> bool:
        return False

    def find(self, uri: str, files: FileSet) -> str | None:
        if not _SHARD.search(uri):
            return None
        is_there = (
            self.members(uri, starting_with(self.name_of(uri))).head
            if "?????" in uri
            else files.is_file(uri)
        )
        return _pattern(uri) if is_there else None

    def member(self, file: str) -> Member | None:
        return Member(self.name_of(file), Role.DATA) if _SHARD.search(file) else None

    def name_of(self, uri: str) -> str:
        return _SHARD.sub("", uri)

    def opened_as(self, name: str, members: Members) -> str:
        patterns = sorted({_pattern(file) for file in members.files if _SHARD.search(file)})
        if len(patterns) > 1:
            raise InvalidArgumentError(
                f"these shards are of several sets: {listed(patterns)}", name
            )
        return patterns[0]

    def members(self, uri: str, listing: list[Entry]) -> Members:
        """Data sets are sharded under such names too, so something else must speak for these."""
        found = super().members(uri, listing)
        shards = [file for file in found.data if uri in (_pattern(file), self.name_of(file))]
        with FileSet() as files:
            is_table = (
                files.is_file(file) and sstable.is_table(file, files) for file in shards[:2]
            )
            is_sure = bool(_USUAL_END.search(self.name_of(uri))) or any(is_table)
        if shards and (is_sure or found.extras):
            return Members(shards[0], shards[1:], found.extras, found.staged, [], not is_sure)
        return Members()

    def copy(self, original: Original, destination: Destination) -> None:
        def write(terms: Terms) -> None:
            for shard in original.files:
                end = shard.removeprefix(self.name_of(shard))
                original.copy_file(shard, destination.uri + end, terms.creating())

        if destination.overwrite and any(m.head for m in destination.check().checkpoints.values()):
            raise cannot_swap(destination.uri)
        first = original.files[0]
        destination.publish(first.removeprefix(self.name_of(first)), write)

    def _files(self, uri: str) -> list[str]:
        count = uri.rpartition("-")[2]
        return [f"{self.name_of(uri)}-{i:05d}-of-{count}" for i in range(int(count))]


def _pattern(shard: str) -> str:
    return _SHARD.sub(r"-?????-of-\g<count>", shard)
