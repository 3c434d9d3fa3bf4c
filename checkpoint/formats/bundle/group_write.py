"""Writes one bundle from several processes, or from several files of one process.

Each rank creates only its own data files. Rank 0 picks the shard count, waits for all of them, and
alone commits the index, so a failure anywhere before that leaves the old checkpoint.
"""

import contextlib
import dataclasses
import functools
import itertools
import zlib
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from fsio import parallel
from fsio.checkpoint.formats import Contents
from fsio.checkpoint.formats.bundle.assignment import Assignment, Offer
from fsio.checkpoint.formats.bundle.commit import commit, empty_files
from fsio.checkpoint.formats.bundle.names import data_file
from fsio.checkpoint.formats.bundle.write import Shard, build_index, keys_of
from fsio.checkpoint.formats.common.sstable import Record
from fsio.checkpoint.formats.common.team import Team
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.transfer import Progress
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.sources import Source
from fsio.errors import AlreadyExistsError, FailedPreconditionError

_NAME_TAKEN = b""
_FILES_AT_ONCE = 4


class DataFile(Protocol):
    """Some of a rank's tensors."""

    def write(self, prefix: str, shard: int, count: int, progress: Progress | None) -> list[Record]:
        """Creates the file, exclusively and durably, and returns its records for the index."""


Arrange = Callable[[Mapping[bytes, Source]], Sequence[DataFile]]
"""Sorts a rank's tensors, by key, into files."""


def write(
    prefix: str,
    contents: Contents,
    overwrite: bool,
    team: Team,
    arrange: Arrange = lambda tensors: [Shard(tensors)],
    progress: Progress | None = None,
) -> None:
    """Saves what the ranks hold between them. The metadata is rank 0's."""
    save = _Save(prefix, contents, team, progress)
    if team.size == 1:
        save.take_everything(arrange)
    else:
        save.agree_on_shares(arrange)
    if team.rank == 0:
        team.lead(lambda: commit(prefix, save.order_data, overwrite, sum(save.file_counts)))
        return
    while count := team.lead(lambda: None):  # Rank 0 says nothing once it has committed.
        save.write_data(int(count))


class _Save:
    """One rank's part in a save."""

    def __init__(
        self, prefix: str, contents: Contents, team: Team, progress: Progress | None
    ) -> None:
        self.file_counts: list[int] = []
        self._prefix = prefix
        self._contents = contents
        self._team = team
        self._progress = progress
        self._files: Sequence[DataFile] = ()
        self._assignment: Assignment | None = None

    def take_everything(self, arrange: Arrange) -> None:
        tensors = self._contents.tensors
        by_key = dict(zip(keys_of(tensors), tensors.values(), strict=True))
        self._files = arrange(by_key) or [Shard({})]  # Creating shard 0 is what claims a count.
        self.file_counts = [len(self._files)]

    def agree_on_shares(self, arrange: Arrange) -> None:
        team = self._team
        offer = functools.cache(lambda: Offer(self._contents))

        def plan() -> bytes:
            self._assignment = Assignment(offers)
            return _pack(self._assignment.duties)

        def get_ready() -> bytes:
            self._files = arrange(offer().to_write(duties))
            return _pack([b"%d" % len(self._files), offer().fingerprints(duties)])

        def check_replicas() -> None:
            assert self._assignment is not None
            self._assignment.check_replicas([hashes for _, hashes in reports])

        offers = team.gather(lambda: offer().encode())
        duties = _unpack(team.lead(plan))[team.rank]
        reports = list(map(_unpack, team.gather(get_ready)))
        self.file_counts = [int(count) for count, _ in reports]
        team.lead(check_replicas)

    def order_data(self, count: int) -> bytes:
        """On rank 0: has every rank write its files, and returns their index."""
        self._team.lead(lambda: b"%d" % count)
        reports = self.write_data(count)
        if _NAME_TAKEN in reports:
            raise AlreadyExistsError("another writer has taken this shard count", self._prefix)
        if self._assignment is not None:
            self._check_visible(count)
        return merge(reports, count, self._contents.manifest, self._assignment)

    def write_data(self, count: int) -> list[bytes]:
        """Writes this rank's files, and returns every rank's records."""
        first = sum(self.file_counts[: self._team.rank])
        written: dict[str, list[Record]] = {}

        def write_file(i: int) -> None:
            records = self._files[i].write(self._prefix, first + i, count, self._progress)
            written[data_file(self._prefix, first + i, count)] = records

        def write_files() -> bytes:
            try:
                parallel.for_each(write_file, range(len(self._files)), _FILES_AT_ONCE)
            except AlreadyExistsError:
                return _NAME_TAKEN
            return pack_records(itertools.chain.from_iterable(written.values()))

        try:
            return self._team.gather(write_files)
        except BaseException:
            if not self._team.cut_off:  # Otherwise rank 0 may have heard from all, and commit.
                empty_files(written)
            raise

    def _check_visible(self, count: int) -> None:
        files = [data_file(self._prefix, shard, count) for shard in range(sum(self.file_counts))]
        with contextlib.closing(FileSet()) as opened:
            unseen = set(files) - opened.sizes(files).keys()
        if unseen:
            raise FailedPreconditionError(
                "rank 0 cannot see this file of another rank; all must save to one shared place",
                min(unseen),
            )


def pack_records(records: Iterable[Record]) -> bytes:
    """Returns a rank's report of what it wrote."""
    return _pack(list(itertools.chain.from_iterable(records)))


def merge(reports: list[bytes], count: int, manifest: Manifest, plan: Assignment | None) -> bytes:
    """Returns the index of all that the ranks wrote."""
    records: list[Record] = []
    for fields in map(_unpack, reports):
        records += zip(fields[::2], fields[1::2], strict=True)
    if plan is not None:
        records += plan.slice_lists
        manifest = dataclasses.replace(manifest, structure=plan.structure)
    return build_index(records, count, manifest)


def _pack(parts: Sequence[bytes | bytearray]) -> bytes:
    lengths = array("q", [len(parts), *map(len, parts)])
    return zlib.compress(b"".join([lengths.tobytes(), *parts]), 1)


def _unpack(packed: bytes) -> list[bytes]:
    data = zlib.decompress(packed)
    start = 8 * (1 + array("q", data[:8])[0])
    offsets = itertools.accumulate(array("q", data[8:start]), initial=start)
    return [data[begin:end] for begin, end in itertools.pairwise(offsets)]
