"""The steps of other tools' runs, which fsio lists and never changes.

Hugging Face   checkpoint-500/, with trainer_state.json
Orbax, Flax    500/ or PREFIX_500/; or the file checkpoint_500
Lightning      [lightning_logs/][version_0/][checkpoints/]epoch=1-step=500.ckpt
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fsio import directories, parallel, store, uris
from fsio.checkpoint.access.loading import open
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.common.members import file_names, starting_with
from fsio.checkpoint.formats.common.step_records import StepRecord, numbers_in, read_state
from fsio.checkpoint.formats.locate import TRAINER_STATE, checkpoints_among, has_lost_weights
from fsio.checkpoint.formats.second_looks import relisting
from fsio.checkpoint.manager.stamps import Metrics
from fsio.checkpoint.manager.steps import Step
from fsio.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnimplementedError,
)
from fsio.plugin import Entry

TRAINER_OPTIONS = "training_args.bin"
_NUMBER = "([0-9]{1,18})"
_NO_STEP = "tmp-|.*-tmp|optimizer_|pytorch_model_fsdp_"  # Accelerate numbers a step's parts.
_STEP_FOLDER = re.compile(rf"(?!{_NO_STEP})(?:[^.]*[-_=]|global_step)?{_NUMBER}")
_STEP_FILE = re.compile(f"checkpoint_{_NUMBER}")
# `loss_step=0.5` is a metric.
_NAMED_STEP = re.compile(rf"(?:(?:^|-|global_)step[=_]|_step[=_](?![0-9]+\.[0-9])){_NUMBER}")
_NAMED_METRIC = re.compile(r"([A-Za-z]\w*)=(-?[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)")
_VERSION = re.compile(f"version_{_NUMBER}")
_LIGHTNING_WAY = [re.compile("lightning_logs"), _VERSION, re.compile("checkpoints")]
_MOST_SUBFOLDERS = 64
_NOT_READ = (
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)


class _Candidate(NamedTuple):
    uri: str
    is_dir: bool
    number: int | None
    """None where only its content tells."""
    version: int = 0


_Found = dict[_Candidate, Step]


def list_steps(folder: str) -> list[Step]:
    """Describes the steps, oldest first, reading only metadata."""
    return _in_order(relisting(folder, lambda earlier: _look(folder, earlier)))


def _look(folder: str, earlier: _Found) -> tuple[_Found, set[_Candidate]]:
    listing, gone = _entries(folder), set[_Candidate]()
    if registry.of_folder(listing):
        return {}, gone
    # A name without a number, such as `last.ckpt`, may be another step's by now.
    settled = {c: step for c, step in earlier.items() if c.number is not None and not step.problem}
    for find, describe in (_numbered, _numbered_step), (_lightning, _lightning_step):
        candidates = set(find(folder, listing))
        found = {candidate: settled[candidate] for candidate in candidates & settled.keys()}
        found |= _describe_all(candidates - found.keys(), describe, gone)
        unsound = candidates - {candidate for candidate, step in found.items() if not step.problem}
        if len(unsound) > 1:  # The newest may have been finished, and the other emptied, between.
            newest = max(unsound, key=lambda c: (c.version, c.number or 0, c.uri))
            found |= _describe_all({newest}, describe, gone)
        if unsound and candidates != set(find(folder, _entries(folder))):
            gone |= unsound  # A folder that is half deleted looks damaged, or like no step.
        if found:
            break
    return found, gone


def checkpoint_folders(folder: str, listing: list[Entry]) -> list[str]:
    """Returns the subfolders that are checkpoints, such as the items of an Orbax step."""
    inside = sorted(uris.join(folder, entry.name) for entry in listing if entry.is_dir)
    found = set()

    def look(uri: str) -> None:
        with contextlib.suppress(PermissionDeniedError):  # Such as `lost+found`.
            if registry.of_folder(_entries(uri)):
                found.add(uri)

    if len(inside) <= _MOST_SUBFOLDERS:
        parallel.for_each(look, inside, store.tuning(folder).concurrency)
    return sorted(found)


def _entries(folder: str) -> list[Entry]:
    return starting_with(uris.join(folder, ""))


def _numbered(folder: str, listing: list[Entry]) -> Iterator[_Candidate]:
    for entry in listing:
        match = (_STEP_FOLDER if entry.is_dir else _STEP_FILE).fullmatch(entry.name)
        if match and "-abandoned-" not in entry.name and not _VERSION.fullmatch(entry.name):
            yield _Candidate(uris.join(folder, entry.name), entry.is_dir, int(match[1]))


def _lightning(
    folder: str, listing: list[Entry], way: list[re.Pattern[str]] = _LIGHTNING_WAY, version: int = 0
) -> Iterator[_Candidate]:
    """Each start of a trainer makes a new version, so a resumed run is spread over several."""
    for name, is_dir, *_ in listing:
        uri = uris.join(folder, name)
        if name.endswith(".ckpt") and not name.startswith("."):
            named = _NAMED_STEP.search(name)
            yield _Candidate(uri, is_dir, int(named[1]) if named else None, version)
        for depth, pattern in enumerate(way if is_dir else ()):
            if match := pattern.fullmatch(name):
                inner = int(match[1]) if pattern is _VERSION else version
                yield from _lightning(uri, _entries(uri), way[depth + 1 :], inner)


def _describe_all(
    candidates: set[_Candidate],
    describe: Callable[[_Candidate], Step | None],
    gone: set[_Candidate],
) -> _Found:
    found: _Found = {}

    def read(candidate: _Candidate) -> None:
        try:
            if step := describe(candidate):
                found[candidate] = step
        except NotFoundError:  # The run has deleted it meanwhile.
            gone.add(candidate)

    if wanted := sorted(candidates, key=lambda candidate: candidate.uri):
        parallel.for_each(read, wanted, store.tuning(wanted[0].uri).concurrency)
    return found


def _in_order(found: _Found) -> list[Step]:
    """A number is listed once for each version: `last.ckpt` is usually a copy of another step."""
    steps: dict[tuple[int, int], Step] = {}
    for candidate in sorted(found, key=lambda c: (bool(found[c].problem), c.number is None, c.uri)):
        steps.setdefault((candidate.version, found[candidate].number), found[candidate])
    return [steps[key] for key in sorted(steps)]


def _numbered_step(candidate: _Candidate) -> Step | None:
    uri, is_dir, number, _ = candidate
    assert number is not None
    if not is_dir:
        return _step(candidate, number, {}, _damage([uri]))
    listing = store.entries(uri)
    names = file_names(listing)
    formats = registry.folder_formats()
    is_whole = registry.of_folder(listing) or any(f.resembles_folder(uri, listing) for f in formats)
    parts = [uri] if is_whole else checkpoint_folders(uri, listing)
    records = [*filter(None, (format.step_record(uri, listing) for format in formats))]
    if TRAINER_STATE in names:
        history = read_state(uri, TRAINER_STATE, listing).get("log_history")
        records.insert(0, StepRecord(_logged(history, number)))
    elif TRAINER_OPTIONS in names and "pytorch_model.bin" not in names:  # Early ones had no state.
        records.append(StepRecord({}, is_finished=False))
    if not (parts or records or uris.split(uri)[1].startswith("checkpoint-")):
        return None
    if not is_whole:
        parts += [uris.join(uri, name) for name in checkpoints_among(uri, listing)]
    if not (parts or records):
        return None
    metrics = {name: value for record in records for name, value in record.metrics.items()}
    if not all(record.is_finished for record in records):
        return _step(candidate, number, metrics, str(DataLossError("its save did not finish", uri)))
    if has_lost_weights(listing, parts):
        return _step(candidate, number, metrics, str(DataLossError("it has no weights", uri)))
    problem = _damage(parts) if parts else str(DataLossError("it has no checkpoint left", uri))
    return _step(candidate, number, metrics, problem)


def _lightning_step(candidate: _Candidate) -> Step | None:
    number = _global_step(candidate.uri) if candidate.number is None else candidate.number
    if number is None:
        return None
    named = _NAMED_METRIC.findall(uris.split(candidate.uri)[1])
    metrics = {name: float(value) for name, value in named}
    metrics.pop("step", None)
    return _step(candidate, number, metrics, _damage([candidate.uri]))


def _global_step(uri: str) -> int | None:
    with contextlib.suppress(DataLossError, *_NOT_READ), open(uri) as reader:
        reader.tabulate_literals()
        info = reader.tensors.get("global_step")
        is_tree = reader.table.manifest.structure is not None  # TensorFlow has such a tensor too.
        if is_tree and info and info.type.family == "integer" and not info.shape:
            return int(reader.read("global_step"))
    return None


def _step(candidate: _Candidate, number: int, metrics: Metrics, problem: str | None) -> Step:
    uri = candidate.uri
    if candidate.is_dir:
        files = [entry for entry in directories.descendants(uri) if not entry.is_dir]
        found = (entry.stat or store.find(uris.join(uri, entry.name)) for entry in files)
        stats = [stat for stat in found if stat]
    else:
        stats = [store.stat(uri)]
    time = max((stat.mtime_ns for stat in stats), default=0) / 1e9
    return Step(number, uri, time, sum(stat.size for stat in stats), metrics, problem)


def _damage(checkpoints: list[str]) -> str | None:
    """What fsio cannot read is not thereby damaged."""
    try:
        for uri in checkpoints:
            with contextlib.suppress(*_NOT_READ):
                open(uri).close()
    except DataLossError as error:
        return str(error)
    return None


def _logged(history: object, number: int) -> dict[str, float]:
    """Returns what the Trainer logged at this very step, less its timings."""
    entries = map(numbers_in, history if isinstance(history, list) else ())
    return {
        name: value
        for entry in entries
        if entry.pop("step", None) == number
        for name, value in entry.items()
        if not name.endswith(("_runtime", "_per_second"))
    }
