"""`average`, of any checkpoints or of a run's last steps."""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from fsio import uris
from fsio.checkpoint.access.reader import Reader, restarting
from fsio.checkpoint.formats.second_looks import REFUSALS, confirming
from fsio.checkpoint.manager.listing import list_steps
from fsio.checkpoint.manager.stamps import STAMP, whole_number
from fsio.checkpoint.schema.names import Filter, Select
from fsio.checkpoint.schema.policy import DEFAULT, Policy
from fsio.checkpoint.tools.means import Means
from fsio.checkpoint.tools.rewriting import Conversion, Recipe, check_files, rewrite
from fsio.errors import DataLossError, Error, InvalidArgumentError, NotFoundError
from fsio.progress import Progress
from fsio.uris import UriLike

T = TypeVar("T")


def average(
    sources: UriLike | Iterable[UriLike],
    target: UriLike,
    weights: Iterable[float] | None = None,
    *,
    last: int | None = None,
    select: Select | None = None,
    exclude: Select | None = None,
    metadata: Mapping[str, Any] | None = None,
    format: str | None = None,
    max_shard_size: int | None = None,
    overwrite: bool = False,
    policy: Policy | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Writes the weighted mean of checkpoints with the same names, shapes and dtypes.

    Floats are summed in float64 and keep their dtype. All else comes from the last source. The
    arguments that are not listed here are those of `convert`.

    Args:
        sources: Checkpoints of any formats, or with `last`, the folder of a run.
        target: The file or prefix to write. It may be one of the sources.
        weights: One for each source, none below 0. They need not add up to 1.
        last: How many of the run's newest steps to take.
    """
    given = sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    places, uri = list(map(uris.expanded, given)), uris.expanded(target)
    if last is not None:
        last = whole_number("last", last, 1)
        if len(places) != 1:
            message = f"last= takes the folder of one run, not {len(places)} sources"
            raise InvalidArgumentError(message)
    elif len(places) == 1 and list_steps(places[0]):
        raise InvalidArgumentError("this is a run; say how many steps with last=", places[0])
    weights = list(weights) if isinstance(weights, Iterable) else weights
    wanted = Filter(select, exclude)
    recipe = Recipe(wanted, [], None, metadata, format, max_shard_size, overwrite, dry_run=False)

    def open_all(stack: contextlib.ExitStack) -> tuple[list[float], list[Reader]]:
        chosen = _last_steps(places[0], last) if last else places
        readers = (Reader(place, policy or DEFAULT, will_read=True) for place in chosen)
        return _checked(weights, len(chosen)), list(map(stack.enter_context, readers))

    def following(search: Callable[[], T], refusals: tuple[type[Error], ...]) -> T:
        """A live run may delete a step that was chosen, which then seems damaged or missing."""
        return confirming(places[0], search, refusals) if last else search()

    def attempt() -> Conversion:
        with contextlib.ExitStack() as stack:
            shares, readers = following(lambda: open_all(stack), REFUSALS)
            for reader in readers:
                check_files(reader, uri)
            readers[-1].metadata.pop(STAMP, None)  # The mean is no step, and has no metrics.
            with readers[-1].explaining():
                means = Means(readers, shares, wanted, is_run=last is not None)
                return rewrite(readers[-1], uri, recipe, progress, means.sources)

    return following(lambda: restarting(attempt), (NotFoundError,))  # No damage is read twice.


def _last_steps(run: str, count: int) -> list[str]:
    steps = list_steps(run)[-count:]
    if len(steps) < count:
        message = f"it has {len(steps)} steps, so there are no last {count} to average"
        raise InvalidArgumentError(message, run)
    for step in steps:
        if step.problem:
            raise DataLossError(f"{step.problem}; name the steps to average", step.uri)
    return [step.uri for step in steps]


def _checked(weights: Iterable[float] | None, count: int) -> list[float]:
    if not count:
        raise InvalidArgumentError("there is nothing to average; give some checkpoints")
    if not isinstance(weights, Iterable | None):
        raise InvalidArgumentError(f"weights must be a list of numbers, not {weights!r}")
    given = [1.0] * count if weights is None else list(weights)
    if len(given) != count:
        raise InvalidArgumentError(f"give {count} weights, one for each source, not {len(given)}")
    are_numbers = all(isinstance(weight, numbers.Real) and weight >= 0 for weight in given)
    if not (are_numbers and 0 < sum(given) < math.inf):
        raise InvalidArgumentError(f"weights must be finite, 0 or more and not all 0: {given}")
    return list(map(float, given))
