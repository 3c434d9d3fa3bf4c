"""What verifying finds in a checkpoint, a folder or a whole run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from fsio import directories, uris
from fsio.checkpoint import Finding, Policy, Report
from fsio.checkpoint.formats import registry
from fsio.checkpoint.formats.second_looks import MOST_LOOKS, outpaced
from fsio.checkpoint.manager.foreign_runs import TRAINER_OPTIONS
from fsio.checkpoint.manager.listing import Described, checkpoints_under
from fsio.checkpoint.tools.verification import Series
from fsio.cli.records.inspection import Inspection
from fsio.errors import Error, InvalidArgumentError, NotFoundError, redacted
from fsio.progress import Progress


class Verdict(NamedTuple):
    """One checkpoint's report, or why there is none."""

    uri: str
    report: Report | None = None
    error: Error | None = None
    passed_over: str | None = None
    """Why a file that was only found in a folder is no checkpoint."""


def of(
    uri: str,
    series: Series,
    watch: Callable[[], AbstractContextManager[Progress | None]],
    sound: Mapping[str, list[str]] = {},
) -> Iterator[Verdict]:
    """Verifies each checkpoint that is at `uri` or under it, with a `watch` over each.

    `sound` has, for some of them, the tensors that need not be read again.
    """

    def judge(place: str, problem: str | None, is_among_others: bool) -> Verdict:
        if is_among_others and uris.split(place)[1] == TRAINER_OPTIONS:
            return Verdict(place, passed_over="the Trainer's options, which resuming does not read")
        try:
            if problem and directories.isdir(place):  # Its files may each be sound.
                return _lost(place, problem)
            with watch() as progress:
                return Verdict(place, series.verify(place, progress, sound.get(place, ())))
        except Error as error:
            if problem and isinstance(error, NotFoundError):
                return _lost(place, problem)
            if is_among_others and _is_no_checkpoint(place, error):
                return Verdict(place, passed_over=error.message)
            return Verdict(place, error=error)

    try:
        yield from _following(uri, judge)
    except Error as error:
        yield Verdict(uri, error=error)


def _following(uri: str, judge: Callable[[str, str | None, bool], Verdict]) -> Iterator[Verdict]:
    """When a live run deletes a listed step, looks again until it has judged a newer one.

    Where steps are folders, only a look that loses nothing shows that one was judged whole.
    """
    asked = uris.expanded(uri)
    found = first = checkpoints_under(asked)
    judged: set[str] = set()
    gone: dict[str, str] = {}
    caught_up: set[str | None] = set()
    for _ in range(MOST_LOOKS):
        moved_on = set()
        for place in [place for place in found if place not in judged]:
            run, problem = found[place]
            verdict = judge(place, problem, place != asked and len(found) > 1)
            if place == asked or not isinstance(verdict.error, NotFoundError):
                judged.add(place)
                yield verdict
                if run and place not in first and not verdict.passed_over:
                    caught_up.add(run)
            elif place not in gone:
                gone[place] = verdict.error.message
                moved_on.add(run)
        if moved_on <= caught_up:
            break
        found = checkpoints_under(asked)
    yield from (Verdict(place, passed_over=gone[place]) for place in gone if place not in judged)
    if moved_on - caught_up:
        raise outpaced(uri)
    if not judged:
        raise NotFoundError("this folder has no checkpoint", uri)


def _lost(uri: str, problem: str) -> Verdict:
    why = problem.removeprefix(f"{redacted(uri)}: ")
    return Verdict(uri, Report(uri, [Finding(None, "damage", why)]))


def marking(found: Inspection, policy: Policy, progress: Progress | None) -> list[Described]:
    """Returns a folder's checkpoints, each with the first damage or NaN that is in it."""
    problems: dict[str, str] = {}
    sound = {}
    if (read := found.listing) and read.statistics:
        sound[read.uri] = [n for n, stats in read.statistics.items() if stats.finite == stats.size]
    for verdict in of(found.uri, Series(policy), lambda: nullcontext(progress), sound):
        findings = verdict.report.findings if verdict.report is not None else []
        if grave := [str(f) for f in findings if f.kind in ("damage", "non-finite")]:
            parts = verdict.uri.split("/")
            for depth in range(len(parts)):  # A step may be a folder.
                inside = "/".join(parts[depth + 1 :])
                why = f"{inside}: {grave[0]}" if inside else grave[0]
                problems.setdefault("/".join(parts[: depth + 1]), why)
    items = found.checkpoints or []
    return [item._replace(problem=item.problem or problems.get(item.uri)) for item in items]


def _is_no_checkpoint(uri: str, error: Error) -> bool:
    """All kinds of programs write a `.bin`."""
    format = registry.by_suffix(uri)
    is_foreign = isinstance(error, InvalidArgumentError) and "pickle" not in error.message
    return bool(is_foreign and format and format.is_sample(uri))
