"""Safetensors: one file, or a set of shards with an index."""

import re

from fsio import store
from fsio.checkpoint.formats.common.destination import Destination
from fsio.checkpoint.formats.common.format import Contents, Format, Original, Specimen
from fsio.checkpoint.formats.common.impostors import TEXT_START
from fsio.checkpoint.formats.common.members import Member, Members, Role
from fsio.checkpoint.formats.common.zips import LOCAL_HEADER
from fsio.checkpoint.formats.safetensors import set_index
from fsio.checkpoint.formats.safetensors.set_index import INDEX, SHARD, SUFFIX, SUFFIXES
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.errors import InvalidArgumentError
from fsio.progress import Progress


class Safetensors(Format):
    name = "safetensors"
    suffixes = (SUFFIX,)
    usual_names = tuple(n + SUFFIX for n in ("model", "diffusion_pytorch_model", "adapter_model"))
    is_written = takes_max_shard_size = True
    writer = f"{__name__}.sets"

    def write(
        self, destination: Destination, contents: Contents, progress: Progress | None
    ) -> None:
        from fsio.checkpoint.formats.safetensors import sets

        sets.write(destination, contents, progress)

    def recognises(self, specimen: Specimen) -> bool:
        return specimen.start[5:9] == b"\0\0\0{" and not specimen.start.startswith(LOCAL_HEADER)

    def resembles(self, specimen: Specimen) -> bool:
        """The size of its header may be damaged, and white space may come before the brace."""
        size, text = specimen.start[:8], specimen.start[8:]
        if size.endswith(bytes(4)) and text.lstrip().startswith(b"{"):
            return True
        return text.startswith(b'{"') and not size.isascii()

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.safetensors import read

        return read.read_header(uri, files, policy).table


class SafetensorsSet(Format):
    """It is opened by its index, which another tool may have given any name."""

    name = "safetensors"
    head_end = INDEX
    members = staticmethod(set_index.members)

    def __init__(self, others: list[Format]) -> None:
        """Shards with the suffixes of one of `others` are read as that."""
        self._others = others

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.safetensors import sets

        return sets.read_table(uri, files, policy, self._others)

    def resembles(self, specimen: Specimen) -> bool:
        is_index = b'"weight_map"' in specimen.start or specimen.uri.lower().endswith(INDEX)
        return is_index and bool(re.match(TEXT_START + rb"\{", specimen.start))

    def find(self, uri: str, files: FileSet) -> str | None:
        return uri + INDEX if files.is_file(uri + INDEX) else None

    def member(self, file: str) -> Member | None:
        if file.endswith(INDEX) and file.removesuffix(INDEX).endswith(SUFFIXES):
            return Member(file.removesuffix(INDEX), Role.HEAD)
        is_shard = SHARD.search(file) and "-00001-of-00001." not in file
        return Member(SHARD.sub("", file), Role.DATA) if is_shard else None

    def name_of(self, uri: str) -> str:
        return uri.removesuffix(INDEX)

    def opened_as(self, name: str, members: Members) -> str:
        return members.head or name

    def copy(self, original: Original, destination: Destination) -> None:
        from fsio.checkpoint.formats.safetensors import sets

        index, *shards = original.files
        places, metadata = set_index.parse(original.read(index))
        destination = destination._replace(uri=self.name_of(destination.uri))
        if len(set(map(set_index.shard_suffix, (destination.uri, *shards[:1])))) > 1:
            message = "a set's name must end as its shards do; use convert to change the format"
            raise InvalidArgumentError(message, destination.uri)
        if any(store.is_same_name(SHARD.sub("", shard), destination.uri) for shard in shards):
            message = "the source's own shards are named after this"
            raise InvalidArgumentError(message, destination.uri)
        numbers = {name: i for i, name in enumerate(dict.fromkeys(places.values()))}
        sets.commit(
            destination,
            {tensor: numbers[name] for tensor, name in places.items()},
            metadata,
            lambda number, file, options: original.copy_file(shards[number], file, options),
        )
