"""`verify`: reads everything, and reports all that is wrong."""

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from fsio import links, uris
from fsio.checkpoint.access.reader import Reader, tied_groups, with_reader
from fsio.checkpoint.formats.common.polyglots import hides_pickle
from fsio.checkpoint.schema import gc_pause, numeric
from fsio.checkpoint.schema.audit import Audit, Finding
from fsio.checkpoint.schema.columns import PLAIN
from fsio.checkpoint.schema.dtypes import Array, DType
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Range, Unreadable
from fsio.checkpoint.transfer import hashes
from fsio.checkpoint.transfer.checksums import CHUNK_SIZE
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.transfer.scanning import scan
from fsio.checkpoint.trees import leaves
from fsio.errors import DataLossError, Error
from fsio.progress import Meter, Progress
from fsio.uris import UriLike


@dataclass(frozen=True)
class Report:
    """What `verify` found. It is true if nothing is wrong."""

    uri: str
    findings: list[Finding]
    format: str | None = None
    """None if the checkpoint is too damaged to open."""
    tensors: int = 0
    nbytes: int = 0
    unchecked: list[str] = field(default_factory=list)
    """The tensors that have no checksum or were not read, so that damage to them cannot be seen."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """Why fsio cannot read each of these tensors, which may well be sound."""

    @property
    def ok(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok


def verify(
    uri: UriLike,
    policy: Policy | None = None,
    *,
    finite: bool = True,
    progress: Progress | None = None,
) -> Report:
    """Checks a checkpoint's structure, every checksum and the policy's rules, in bounded memory.

    With `finite`, NaN is a finding too, and so is infinity in anything but a scalar. Damage and
    broken rules go in the report. What is absent, out of reach, not a checkpoint or over the
    policy's limits raises.
    """
    return _verify(uris.expanded(uri), policy, finite, progress, None)


class Series:
    """Verifies one checkpoint after another, and reads only once what they share on a disk."""

    def __init__(self, policy: Policy | None = None, *, finite: bool = True) -> None:
        self._policy = policy
        self._finite = finite
        self._passed: set[Hashable] = set()

    def verify(
        self, uri: str, progress: Progress | None = None, sound: Iterable[str] = ()
    ) -> Report:
        """Does what `verify` does, but for plain tensors that the caller has found `sound`."""
        return _verify(uri, self._policy, self._finite, progress, self._passed, sound)


def _verify(
    uri: str,
    policy: Policy | None,
    finite: bool,
    progress: Progress | None,
    passed: set[Hashable] | None,
    sound: Iterable[str] = (),
) -> Report:
    def run(reader: Reader) -> Report:
        shared = {} if passed is None else _shared(reader)
        known = [name for name, key in shared.items() if passed and key in passed]
        report = _Verifier(reader, finite).run([*known, *sound], progress)
        if passed is not None:
            faulty = {finding.tensor for finding in report.findings}
            passed.update(key for name, key in shared.items() if name not in faulty)
        return report

    try:
        return with_reader(uri, policy, run, lenient=True)
    except DataLossError as error:
        return Report(uri, [_damage(None, error, uri)])


def _shared(reader: Reader) -> dict[str, Hashable]:
    """Returns all that decides the verdict on each plain tensor in a file with several names."""
    files = {file: identity for file in reader.files if (identity := links.identity(file))}
    tensors, special = reader.stored, reader.special_leaves() if files else {}
    return {
        name: (name, files[t.file], t.offset, t.shape, t.dtype, t.big_endian, t.crc, *t.chunk_crcs)
        for name, t in (tensors.items() if files else ())
        if type(t) is Range and t.file in files and not t.decode and name not in special
    }


class _Verifier:
    def __init__(self, reader: Reader, finite: bool) -> None:
        self._reader = reader
        self._finite = finite
        with gc_pause.paused():
            self._kinds = reader.special_leaves()
        self._audit = Audit(reader.rule_book)
        self._damage = dict(reader.problems)
        self._non_finite: dict[str, list[tuple[int, int]]] = {}

    def run(self, passed: list[str], progress: Progress | None) -> Report:
        """Reads all tensors but those that have `passed` already."""
        reader, tensors = self._reader, self._reader.stored
        is_sound = ~self._among(reader.problems)
        nbytes = tensors.column("nbytes")
        is_due = is_sound & ~self._among(n for n in passed if n in tensors and n not in self._kinds)
        due, published = sum(nbytes[is_due].tolist()), hashes.published(reader.files)
        meter = Meter(progress, due + sum(reader.files[file] for file in published))
        # Most small tensors need only their checksum and a look for NaN, which they can share.
        is_simple = is_due & (tensors.column("form") == PLAIN) & (nbytes <= CHUNK_SIZE)
        is_simple &= ~self._among([*self._kinds, *reader.rule_book.conditions])
        simple_bytes = int(nbytes[is_simple].sum())
        simple = np.flatnonzero(np.bincount(tensors.rows.numbers[is_simple]))
        suspects = reader.sift(simple, self._passes, meter.share(simple_bytes))
        is_simple &= ~np.isin(tensors.rows.numbers, suspects)
        rest = {name: tensors[name] for name in tensors.where(is_due & ~is_simple)}
        not_read = {name: stored for name, stored in rest.items() if type(stored) is Unreadable}
        self._groups = tied_groups(reader, (name for name in rest if name not in not_read))
        self._sources = reader.sources(self._groups)
        scan([reader.uri], self._sources, self._visit, meter.share(due - simple_bytes))
        for name, stored in not_read.items():
            try:
                stored.verify()
            except DataLossError as error:
                self._damage[name] = error
        unreadable = {n: t.reason for n, t in not_read.items() if n not in self._damage}
        if self._damage:
            reader.check_current()
        # What was read from a damaged tensor is not its values, so nothing is said of them.
        is_damaged = self._among(self._damage)
        damaged = tensors.where(is_damaged)
        whole = tensors.where(~is_damaged & self._among([*rest, *reader.rule_book.mistyped]))
        findings = [
            *self._of_the_files(),
            *self._of_the_hashes(published, meter),
            *(_damage(name, self._damage[name], reader.uri) for name in damaged),
            *self._audit.findings(whole),
            *(
                Finding(name, "rule", f"cannot be held against the rules: {reason}")
                for name, reason in unreadable.items()
                if name in reader.rule_book.conditions
            ),
            *(_non_finite(n, self._non_finite[n]) for n in whole if n in self._non_finite),
        ]
        # The file that names a set's shards holds no tensor.
        is_hashed = published and published.keys() >= set(reader.table.files[1:])
        return Report(
            reader.uri,
            findings,
            reader.format,
            len(reader.table.tensors),
            sum(nbytes[is_sound].tolist()),
            [] if is_hashed else tensors.where(is_sound & ~tensors.column("checksummed")),
            unreadable,
        )

    def _of_the_files(self) -> Iterator[Finding]:
        table = self._reader.table
        try:
            if table.verify_rest:
                table.verify_rest()
        except DataLossError as error:
            self._reader.check_current()
            yield _damage(None, error, self._reader.uri)
        for name in (name for name, is_harmless in table.foreign.items() if not is_harmless):
            message = f"its pickle names {name}, which is not known to be harmless to unpickle"
            yield Finding(None, "unsafe", message)
        with FileSet() as files:
            uri, is_pickle = self._reader.uri, self._reader.location.format.is_pickle
            if not is_pickle and files.is_file(uri) and hides_pickle(uri, files):
                yield Finding(None, "unsafe", "torch.load would find a pickle in it, and run that")

    def _of_the_hashes(self, published: dict[str, str], meter: Meter) -> Iterator[Finding]:
        for file, expected in published.items():
            if hashes.sha256(file, meter) != expected:
                error = DataLossError("its SHA-256 is not the one that its store publishes", file)
                yield _damage(None, error, self._reader.uri)

    def _among(self, names: Iterable[str]) -> Array:
        """Returns, for each tensor, whether it is one of those."""
        tensors = self._reader.stored
        is_one = np.zeros(len(tensors), bool)
        is_one[[tensors.positions[name] for name in names]] = True
        return is_one

    def _passes(self, flat: Array, dtype: DType) -> bool:
        return not (self._finite and any(numeric.count_non_finite(flat, dtype)))

    def _visit(self, first: str, start: int, stop: int) -> None:
        source, names = self._sources[first], self._groups[first]
        try:
            flat = source.read(start, stop)
            if flat.size == math.prod(source.shape):
                for name in names if len(names) == 1 else self._one_of_each_meaning(names):
                    self._check_meaning(name, flat.reshape(source.shape))
            self._audit.examine(names, flat, start)
        except DataLossError as error:
            self._damage.update(dict.fromkeys(names, error.with_traceback(None)))
            return
        nans, infinities = numeric.count_non_finite(flat, source.dtype) if self._finite else (0, 0)
        if nans or (infinities and source.shape):  # A scalar may be the best loss so far.
            for name in names:
                self._non_finite.setdefault(name, []).append((nans, infinities))

    def _one_of_each_meaning(self, tied: list[str]) -> list[str]:
        kinds, internal = self._kinds, self._reader.table.internal
        meanings = {(leaves.form(kinds.get(n, leaves.ARRAY)), n in internal): n for n in tied}
        return list(meanings.values())

    def _check_meaning(self, name: str, array: Array) -> None:
        """Decodes a tensor that stands for something else: a Python value, or an object graph."""
        if name in self._kinds:
            leaves.decode(self._kinds[name], array)
        elif check := self._reader.table.internal.get(name):
            check(array)


def _damage(name: str | None, error: Error, uri: str) -> Finding:
    """Names the file only where it is one of several."""
    where = f" (in {uris.split(error.uri)[1]})" if error.uri and error.uri != uri else ""
    return Finding(name, "damage", error.message + where)


def _non_finite(name: str, counts: list[tuple[int, int]]) -> Finding:
    totals = zip(map(sum, zip(*counts, strict=True)), ("NaN", "infinite"), strict=True)
    found = [(count, what) for count, what in totals if count]
    listed = " and ".join(f"{count:,} {what}" for count, what in found)
    return Finding(name, "non-finite", f"holds {listed} value{'s' * (found[-1][0] > 1)}")
