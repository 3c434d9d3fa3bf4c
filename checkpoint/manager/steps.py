"""The steps in a run's folder. Step 7 is the bundle `ckpt-7`, as TensorFlow's manager names it.

While a step is being created or deleted, a staged file marks it as unsettled. So data with no index
is a leftover if it is marked, and a step that has lost its index if it is not.
"""

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fsio import links, parallel, store, uris
from fsio.checkpoint.access.loading import open
from fsio.checkpoint.formats import registry, state_file
from fsio.checkpoint.formats.common.members import Role, marker_for
from fsio.checkpoint.formats.registry import STATE_FILE
from fsio.checkpoint.formats.second_looks import MOST_LOOKS, outpaced, relisting
from fsio.checkpoint.formats.state_file import GOING_BACK, STEP_NUMBER, StateFile
from fsio.checkpoint.formats.vacancy import require_store
from fsio.checkpoint.manager.stamps import STAMP, Metrics
from fsio.checkpoint.tools.verification import verify
from fsio.directories import remove_files
from fsio.errors import (
    DataLossError,
    Error,
    InvalidArgumentError,
    NotDirectoryError,
    NotFoundError,
    ResourceExhaustedError,
    UnimplementedError,
)
from fsio.plugin import TEMPORARY, Entry, WriteOptions

DEFAULT_NAME = "ckpt"

_HEAD_END = registry.DEFAULT.head_end
_INDEX_IS_GONE = f"its {_HEAD_END} file is missing"
_STEP_IS_GONE = "the state file lists it, but it is missing"
_FEW_STEPS = 16

_Look = Callable[[int, str], tuple[int, object]]
"""Gives the size and the stamp of the step with that number and prefix."""


class _StepFile(NamedTuple):
    run: str
    number: int
    role: Role


def _step_file(name: str) -> _StepFile | None:
    final, is_staged, _ = name.partition(TEMPORARY)
    member = registry.DEFAULT.member(final) if "\\" not in final else None
    if member and (step := state_file.split_step(member.checkpoint)):
        return _StepFile(*step, Role.STAGED if is_staged else member.role)
    return None


@dataclass(frozen=True)
class Step:
    """One checkpoint of a run."""

    number: int
    uri: str
    time: float
    """When it was saved, in Unix seconds, or 0 if that is lost."""
    nbytes: int = 0
    """The size of its files, counting in full those that it shares with other steps."""
    metrics: Metrics = field(default_factory=dict)
    problem: str | None = None
    """Damage to its index, or a missing file. Only `verify` looks at the tensors."""
    stamped: bool = False
    """Whether a `Manager` saved it under this number."""


class GoingBack(NamedTuple):
    """The steps after `base` are to be moved to the folder `aside`."""

    aside: str
    base: int
    has_begun: bool = True
    """False where TensorFlow went back, and left those steps as they were."""

    @property
    def note(self) -> str:
        """The empty file that takes them out of the run."""
        return f"{self.aside}.after-{self.base}"


@dataclass
class Listing:
    """What the file names in a folder, and its state file, say about one run."""

    folder: str
    name: str
    state: StateFile
    size: int = 0
    """How many names were listed."""
    numbers: list[int] = field(default_factory=list)
    """The steps that have an index, rising."""
    lost: dict[int, str] = field(default_factory=dict)
    """The steps that should have one, each with what is wrong."""
    unsettled: set[int] = field(default_factory=set)
    """What was being created or deleted, and may have an index or not."""
    files: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    taken: set[int] = field(default_factory=set)
    """The numbers that anything at all is named after."""
    going_back: GoingBack | None = None
    """Only `files` has the steps that are still to be moved."""
    asides: set[str] = field(default_factory=set)
    """The names of the folders of abandoned steps."""
    staged_states: list[str] = field(default_factory=list)
    """What killed writes of the state file left."""

    def prefix(self, number: int) -> str:
        """Returns the URI of a step."""
        return uris.join(self.folder, f"{self.name}-{number}")

    def plan_going_back(self, base: int) -> GoingBack:
        """Chooses a free folder for the steps after `base`."""
        names = (f"{self.name}-abandoned-{count}" for count in itertools.count(1))
        name = next(name for name in names if name not in self.asides)
        return GoingBack(uris.join(self.folder, name), base, has_begun=False)

    @property
    def stated(self) -> dict[int, float | None]:
        """The steps that the state file lists, each with its time if it gives one."""
        return dict(self.state.times) if self.state.name == self.name else {}

    @property
    def history(self) -> list[int]:
        """The steps, lost ones included, rising."""
        return sorted([*self.numbers, *self.lost])


def own_steps(folder: str, name: str | None) -> list[Step]:
    """Describes the steps called `name`: by default a nameless manager's, or the state file's."""

    def look(earlier: dict[int, Step]) -> tuple[dict[int, Step], set[int]]:
        listing = list_folder(folder, name)
        if name is None and not listing.history and listing.state.name:
            listing = list_folder(listing.folder, listing.state.name)
        found = {n: earlier[n] for n in listing.numbers if n in earlier and not earlier[n].problem}
        unread = [number for number in listing.history if number not in found]
        found |= {step.number: step for step in describe(listing, unread)}
        return found, unread - found.keys()

    return sorted(relisting(folder, look).values(), key=lambda step: step.number)


def list_folder(folder: str, name: str | None) -> Listing:
    """Finds the steps called `name`: by default `ckpt`, or what TensorFlow called them here."""
    state = state_file.judge(folder)  # First, so that it names nothing newer than the listing.
    for _ in range(MOST_LOOKS):
        listing = _list_named(folder, name or DEFAULT_NAME, state)
        is_renamed = name is None and state.is_inherited and state.name not in (None, DEFAULT_NAME)
        if is_renamed and not listing.numbers:
            listing = _list_named(folder, str(state.name), state)
        if not _is_ahead(listing) or (now := state_file.judge(folder)).version == state.version:
            return listing
        state = now
    raise outpaced(folder)


def _is_ahead(listing: Listing) -> bool:
    """Whether the state file has a step above all those found, as when the run has gone back."""
    newest = max(listing.numbers[-1:], default=-1)
    return any(number > newest for number in listing.lost.keys() & listing.stated)


def _list_named(folder: str, name: str, state: StateFile) -> Listing:
    try:  # A disk reads every name anyway.
        entries = store.entries(folder, "" if store.capabilities(folder).local else f"{name}-")
    except (NotFoundError, NotDirectoryError):
        require_store(folder)
        entries = []
    listing = Listing(folder, name, state, len(entries))
    indexed, with_data = set(), set()
    numbered = re.compile(f"{re.escape(name)}-({STEP_NUMBER})")
    for entry in entries:
        if start := numbered.match(entry.name):
            listing.taken.add(int(start[1]))
        if entry.name == STATE_FILE and entry.is_link:
            dangles = state.version is None and not entry.is_dir
            problem = "is a link to nothing" if dangles else state.problem
            listing.state = state._replace(is_foreign=True, problem=problem)
        elif entry.name.startswith(STATE_FILE + TEMPORARY):
            listing.staged_states.append(uris.join(folder, entry.name))
        if not entry.is_dir and (file := _step_file(entry.name)):
            if file.run != name:
                continue
            number, uri = file.number, uris.join(folder, entry.name)
            listing.files[number].append(uri)
            if file.role is Role.STAGED:
                listing.unsettled.add(number)
            elif file.role is Role.HEAD and not (entry.is_link and store.find(uri) is None):
                indexed.add(number)
            elif file.role is not Role.EXTRA:
                with_data.add(number)
        elif entry.name.startswith(f"{name}-abandoned-"):
            if (note := GOING_BACK.fullmatch(entry.name)) and note["name"] == name:
                listing.going_back = GoingBack(uris.join(folder, note["aside"]), int(note["step"]))
            listing.asides.add(note["aside"] if note else entry.name)

    latest = state.latest
    if not listing.going_back and latest is not None and latest < max(listing.stated, default=0):
        listing.going_back = listing.plan_going_back(latest)

    # An older step that has gone without a trace was deleted, and no restore would miss it.
    newest = max(indexed, default=-1)
    lost = dict.fromkeys(with_data - indexed - listing.unsettled)
    lost |= dict.fromkeys(number for number in listing.stated if number > newest)
    last = listing.going_back.base if listing.going_back else max([newest, *lost])
    listing.numbers = sorted(number for number in indexed if number <= last)
    for number in (number for number in lost if number <= last):
        gone = _INDEX_IS_GONE if number in with_data else _STEP_IS_GONE
        listing.lost[number] = str(DataLossError(gone, listing.prefix(number)))
    return listing


def linked(listing: Listing) -> set[int]:
    """Returns the steps that are symbolic links now, or that one in the folder leads to."""
    names = itertools.chain(*links.among(listing.folder).items())
    return {number for name in names if (number := _step_named(listing, name)) is not None}


def _step_named(listing: Listing, name: str) -> int | None:
    """A link to a prefix dangles, but shows a choice."""
    file = _step_file(name) or _step_file(name + _HEAD_END)
    return file.number if file and file.run == listing.name else None


def _workers(folder: str) -> int:
    """On a local disk, threads would only take turns."""
    return 1 if store.capabilities(folder).local else store.tuning(folder).concurrency


def run_of(file_name: str) -> str | None:
    """Returns the name of the run that a step's file belongs to, if it is one."""
    return file.run if (file := _step_file(file_name)) else None


def describe(listing: Listing, wanted: Sequence[int]) -> list[Step]:
    """Reads the indexes of the `wanted` steps, and leaves out any that has gone meanwhile."""
    found: dict[int, Step] = {}
    times, workers = listing.stated if len(wanted) else {}, _workers(listing.folder)
    look = _by_sizes(listing) if workers == 1 and len(wanted) > _FEW_STEPS else _opened

    def read(number: int) -> None:
        prefix, time = listing.prefix(number), times.get(number)
        if number in listing.lost:
            found[number] = Step(number, prefix, time or 0, problem=listing.lost[number])
            return
        with contextlib.suppress(NotFoundError):
            found[number] = _describe(number, prefix, time, look)

    parallel.for_each(read, wanted, workers)
    return [found[number] for number in wanted if number in found]


def _opened(number: int, prefix: str) -> tuple[int, object]:
    with open(prefix) as reader:
        return sum(reader.files.values()), reader.metadata.get(STAMP)


def _by_sizes(listing: Listing) -> _Look:
    """A step is whole if its index is intact, and its files are sized as a whole step's."""
    whole: set[object] = set()

    def look(number: int, prefix: str) -> tuple[int, object]:
        try:
            manifest, table_size = registry.DEFAULT.glance(prefix)
            sizes = {
                f.removeprefix(prefix): store.stat(f).size for f in listing.files.get(number, ())
            }
        except Error:
            return _opened(number, prefix)
        nbytes, layout = sum(sizes.values()), frozenset((sizes | {_HEAD_END: table_size}).items())
        if layout in whole:
            return nbytes, manifest.metadata.get(STAMP)
        found = _opened(number, prefix)
        if found[0] == nbytes:  # Or else the listing has other files than the step's own.
            whole.add(layout)
        return found

    return look


def _describe(number: int, prefix: str, stated_time: float | None, look: _Look) -> Step:
    def unstamped_time() -> float:
        return stated_time or store.stat(prefix + _HEAD_END).mtime_ns / 1e9

    try:
        nbytes, stamp = look(number, prefix)
    except DataLossError as error:
        return Step(number, prefix, unstamped_time(), problem=str(error))
    except (InvalidArgumentError, ResourceExhaustedError, UnimplementedError):
        nbytes, stamp = 0, None  # We cannot read it, which does not make it damaged.
    match stamp:
        case {"number": int(saved_as), "time": float(at), "metrics": dict(metrics)}:
            metrics = {key: value for key, value in metrics.items() if type(value) in (int, float)}
            return Step(number, prefix, at, nbytes, metrics, stamped=saved_as == number)
    return Step(number, prefix, unstamped_time(), nbytes)


def is_damaged(prefix: str) -> bool:
    """Whether a step's bytes are wrong. Its values, and what we cannot read, are no damage."""
    try:
        with open(prefix):
            return not verify(prefix, finite=False)
    except DataLossError:
        return True
    except (InvalidArgumentError, ResourceExhaustedError, UnimplementedError):
        return False


def delete(listing: Listing, numbers: Collection[int]) -> None:
    """Deletes steps, or their remains. One that cannot be deleted does not spare the others."""
    failures: list[Error] = []

    def delete_step(number: int) -> None:
        prefix = listing.prefix(number)
        try:
            files = listing.files.pop(number, []) or _files_of(prefix)
            entries = [Entry(uris.split(file)[1], is_dir=False) for file in files]
            registry.DEFAULT.members(prefix, entries).delete()
        except Error as error:
            failures.append(error)

    parallel.for_each(delete_step, sorted(numbers), _workers(listing.folder))
    if failures:
        raise failures[0]


def delete_unfinished(listing: Listing, numbers: Collection[int]) -> None:
    """Deletes steps that had no index. A writer that is still alive misses its marker."""
    for number in numbers:
        head, files = listing.prefix(number) + _HEAD_END, listing.files[number]
        staged = [file for file in files if TEMPORARY in uris.split(file)[1]]
        own = marker_for(head)  # It stands in for theirs, should we be killed.
        with contextlib.suppress(Error):  # A full disk must not keep anything from going.
            store.put(own, [], WriteOptions())
        remove_files(staged)
        if store.find(head):
            remove_files([own])
        else:
            listing.files[number] = [*(file for file in files if file not in staged), own]
            delete(listing, [number])


def _files_of(prefix: str) -> list[str]:
    """Finds a step's files with no listing. What this misses, the next listing finds."""
    with contextlib.suppress(DataLossError, NotFoundError), open(prefix) as reader:
        return list(reader.files)
    return []


def delete_staged(listing: Listing, numbers: Iterable[int]) -> None:
    """Deletes the marks and the staged files of steps that stay."""
    remove_files([f for n in numbers for f in listing.files[n] if TEMPORARY in uris.split(f)[1]])


def move(listing: Listing, numbers: Collection[int], folder: str) -> None:
    """Moves steps, each of which is whole in one folder or the other. It can be done again."""
    files = [file for number in numbers for file in listing.files[number]]
    indexes = [file for file in files if file.endswith(_HEAD_END)]
    others = [file for file in files if not file.endswith(_HEAD_END)]

    def copy(file: str) -> None:
        target = uris.join(folder, uris.split(file)[1])
        if store.find(file) is not None and store.find(target) is None:
            store.make_parents(target)
            store.copy(file, target, WriteOptions(create_only=True, durable=True), share=True)

    for batch in (others, indexes):
        parallel.for_each(copy, batch, _workers(folder))
    for link, target in links.among(listing.folder).items():  # Or they would show a later step.
        if _step_named(listing, target) in numbers and _step_named(listing, link) not in numbers:
            links.point(uris.join(listing.folder, link), f"{uris.split(folder)[1]}/{target}")
    delete(listing, numbers)
