"""Writes one bundle, from one process or from several.

Each rank creates only its own data files. Rank 0 picks the shard count, waits for all of them, and
alone commits the index, so a failure anywhere before that leaves the old checkpoint.
"""

import dataclasses
import functools
import itertools
import json
import zlib
from array import array
from collections.abc import Collection, Iterable, Sequence

from fsio import parallel
from fsio.checkpoint.formats.bundle import incremental
from fsio.checkpoint.formats.bundle.assignment import Assignment, Offer
from fsio.checkpoint.formats.bundle.commit import commit, empty_files
from fsio.checkpoint.formats.bundle.names import data_file
from fsio.checkpoint.formats.bundle.write import DataFile, build_index, keys_of
from fsio.checkpoint.formats.common.destination import Destination, Terms
from fsio.checkpoint.formats.common.format import Contents
from fsio.checkpoint.formats.common.sstable import Record
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.sources import Source
from fsio.errors import AlreadyExistsError, FailedPreconditionError
from fsio.progress import Progress

_NAME_TAKEN = b""
_FILES_AT_ONCE = 4


def write(
    destination: Destination,
    contents: Contents,
    progress: Progress | None,
    variable_keys: bool = False,
) -> None:
    """Saves what the ranks hold between them. The metadata is rank 0's."""
    team, save = contents.team, _Save(destination.uri, contents, progress)

    def write_data(count: int, terms: Terms) -> bytes:
        records, manifest = save.order_data(count, terms)
        return build_index(records, count, manifest, variable_keys)

    if team.rank == 0:
        team.lead(lambda: commit(destination, write_data, sum(save.file_counts)))
        return
    while order := team.lead(lambda: None):  # Rank 0 says nothing once it has committed.
        count, *settings = json.loads(order)
        save.write_data(count, Terms(destination.overwrite, [], *settings))


class _Save:
    """One rank's part in a save."""

    def __init__(self, prefix: str, contents: Contents, progress: Progress | None) -> None:
        self._prefix = prefix
        self._contents = contents
        self._team = contents.team
        self._progress = progress
        self._assignment: Assignment | None = None
        if self._team.size > 1:
            self._agree_on_shares()
            return
        tensors = contents.tensors
        self._files = self._arrange(keys_of(tensors), tensors.values())
        self._files = self._files or [DataFile([], [])]  # Creating shard 0 is what claims a count.
        self.file_counts = [len(self._files)]

    def _arrange(self, keys: Collection[bytes], sources: Collection[Source]) -> list[DataFile]:
        if self._contents.incremental:
            tensors = dict(zip(keys, sources, strict=True))
            return incremental.arrange(self._contents.base, tensors)
        return [DataFile(keys, sources)]

    def _agree_on_shares(self) -> None:
        team = self._team
        offer = functools.cache(lambda: Offer(self._contents))

        def plan() -> bytes:
            self._assignment = Assignment(offers)
            return _pack(self._assignment.duties)

        def get_ready() -> bytes:
            share = offer().to_write(duties)
            self._files = self._arrange(share, share.values())
            return _pack([b"%d" % len(self._files), offer().fingerprints(duties)])

        def check_replicas() -> None:
            assert self._assignment is not None
            self._assignment.check_replicas([hashes for _, hashes in reports])

        offers = team.gather(lambda: offer().encode())
        duties = _unpack(team.lead(plan))[team.rank]
        reports = list(map(_unpack, team.gather(get_ready)))
        self.file_counts = [int(count) for count, _ in reports]
        team.lead(check_replicas)

    def order_data(self, count: int, terms: Terms) -> tuple[list[Record], Manifest]:
        """On rank 0: has every rank write its files, and returns what goes in their index."""
        order = [count, terms.mode, terms.heir_of, terms.is_claimed]
        self._team.lead(lambda: json.dumps(order).encode())
        own, reports = self.write_data(count, terms)
        if _NAME_TAKEN in reports:
            raise AlreadyExistsError("another writer has taken this shard count", self._prefix)
        if self._assignment is None:
            return own, self._contents.manifest
        self._check_visible(count)
        manifest = dataclasses.replace(
            self._contents.manifest, structure=self._assignment.structure
        )
        return own + unpack_records(reports[1:]) + self._assignment.slice_lists, manifest

    def write_data(self, count: int, terms: Terms) -> tuple[list[Record], list[bytes]]:
        """Writes this rank's files. Returns their records, and every rank's report."""
        first = sum(self.file_counts[: self._team.rank])
        written: list[str] = []
        records: list[Record] = []

        def write_file(i: int) -> None:
            file = data_file(self._prefix, first + i, count)
            records.extend(self._files[i].write(file, first + i, terms, self._progress))
            written.append(file)

        def write_files() -> bytes:
            try:
                parallel.for_each(write_file, range(len(self._files)), _FILES_AT_ONCE)
            except AlreadyExistsError:
                return _NAME_TAKEN
            return pack_records(records if self._team.rank else [])

        try:
            return records, self._team.gather(write_files)
        except BaseException:
            if not self._team.cut_off:  # Otherwise rank 0 may have heard from all, and commit.
                empty_files(written)
            raise

    def _check_visible(self, count: int) -> None:
        files = [data_file(self._prefix, shard, count) for shard in range(sum(self.file_counts))]
        with FileSet() as opened:
            unseen = set(files) - opened.sizes(files).keys()
        if unseen:
            raise FailedPreconditionError(
                "rank 0 cannot see this file of another rank; all must save to one shared place",
                min(unseen),
            )


def pack_records(records: Iterable[Record]) -> bytes:
    """Returns a rank's report of what it wrote."""
    return _pack(list(itertools.chain.from_iterable(records)))


def unpack_records(reports: list[bytes]) -> list[Record]:
    """Returns all that the ranks reported."""
    records: list[Record] = []
    for fields in map(_unpack, reports):
        records += zip(fields[::2], fields[1::2], strict=True)
    return records


def _pack(parts: Sequence[bytes | bytearray]) -> bytes:
    lengths = array("q", [len(parts), *map(len, parts)])
    return zlib.compress(b"".join([lengths.tobytes(), *parts]), 1)


def _unpack(packed: bytes) -> list[bytes]:
    data = zlib.decompress(packed)
    start = 8 * (1 + array("q", data[:8])[0])
    offsets = itertools.accumulate(array("q", data[8:start]), initial=start)
    return [data[begin:end] for begin, end in itertools.pairwise(offsets)]
