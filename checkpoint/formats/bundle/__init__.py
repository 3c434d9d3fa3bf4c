"""TensorFlow's bundle: `NAME.index`, and data files that are named after their count."""

from typing import ClassVar

from fsio import store
from fsio.checkpoint.formats.bundle.names import INDEX, MEMBER_SUFFIX, data_file
from fsio.checkpoint.formats.common import claims, sstable
from fsio.checkpoint.formats.common.destination import Destination, Terms
from fsio.checkpoint.formats.common.format import Contents, Format, Original
from fsio.checkpoint.formats.common.members import Member, Members, Role
from fsio.checkpoint.schema import tf_types
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.plugin import Entry
from fsio.progress import Progress


class Bundle(Format):
    """Its reader and writer need protobuf, and are imported on first use."""

    name = "tf-bundle"
    head_end: ClassVar[str] = INDEX
    extra_ends = (".meta",)
    is_written = takes_team = keeps_ties = True
    types = frozenset(tf_types.CODES)
    writer = f"{__name__}.group_write"

    def read_table(self, uri: str, files: FileSet, policy: Policy) -> Table:
        from fsio.checkpoint.formats.bundle import read

        return read.read_table(uri, files, policy)

    def write(
        self, destination: Destination, contents: Contents, progress: Progress | None
    ) -> None:
        from fsio.checkpoint.formats.bundle import group_write

        group_write.write(destination, contents, progress)

    def glance(self, uri: str) -> tuple[Manifest, int]:
        """Returns the manifest and the size of the rest of the index, which is only checksummed."""
        from fsio.checkpoint.formats.bundle import read

        _, index = store.read_small(uri + INDEX, DEFAULT.max_header_bytes)
        text = read.parse_header(index).manifest
        rest = sum(map(len, sstable.blocks(index))) - len(text)
        return Manifest.decode(text) if text else Manifest(), rest

    def find(self, uri: str, files: FileSet) -> str | None:
        prefixes = dict.fromkeys([uri, MEMBER_SUFFIX.sub("", uri)])
        return next((prefix for prefix in prefixes if files.is_file(prefix + INDEX)), None)

    def member(self, file: str) -> Member | None:
        match = MEMBER_SUFFIX.search(file)
        if match is None or not match[0].islower():
            return None
        role = {INDEX: Role.HEAD, ".meta": Role.EXTRA}.get(match[0], Role.DATA)
        return Member(file[: match.start()], role)

    def members(self, uri: str, listing: list[Entry]) -> Members:
        """Other programs have `.index` files too, so one with no data must look like a bundle's."""
        found = super().members(uri, listing)
        if found.head and not found.data:
            from fsio.checkpoint.formats.bundle import commit

            return Members() if commit.is_foreign(found.head) else found
        return found

    def copy(self, original: Original, destination: Destination) -> None:
        from fsio.checkpoint.formats.bundle import commit, read

        index = original.read(original.uri + INDEX)
        old_count = read.parse_header(index).num_shards
        present = {
            int(file.rsplit("-", 3)[1]): file
            for file in (*original.members.data, *original.files[1:])
            if int(file.rpartition("-")[2]) == old_count
        }

        def write_data(count: int, terms: Terms) -> bytes:
            written: list[str] = []
            try:
                for shard in sorted({0, *present}):  # Shard 0 is the claim on a count.
                    file = data_file(destination.uri, shard, count)
                    if shard in present:
                        original.copy_file(present[shard], file, terms.creating())
                    else:
                        store.put(file, [], terms.creating())
                    written.append(file)
            except BaseException:
                commit.empty_files(written)
                raise
            return index if count == old_count else _recounted(index, count)

        is_drawn = old_count >= claims.NUMBERS.start  # Then it says nothing of how many there are.
        shards = max(present, default=0) + 1 if is_drawn else max(old_count, 1)
        commit.commit(destination, write_data, shards)


class ObjectBundle(Format):
    """A way to write a bundle, with the graph that `tf.train.Checkpoint.restore` follows."""

    name = "tf-object"
    writer = f"{__name__}.object_write"
    is_written = keeps_ties = True
    types = Bundle.types
    read_table = staticmethod(Bundle().read_table)

    def write(
        self, destination: Destination, contents: Contents, progress: Progress | None
    ) -> None:
        from fsio.checkpoint.formats.bundle import object_write

        object_write.write(destination, contents, progress)


def _recounted(index: bytes, count: int) -> bytes:
    """Returns the index for the same shards, named as `count` of them."""
    from fsio.checkpoint.formats.bundle import read

    header = read.parse_header(index)
    header.num_shards = count
    _, *entries = (record for block in sstable.parse(index) for record in block)
    return sstable.build_table([(b"", header.SerializeToString()), *entries])
