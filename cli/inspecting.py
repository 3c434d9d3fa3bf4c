"""`fsio inspect`."""

from fsio.checkpoint import Policy
from fsio.cli import failures, terminal
from fsio.cli.records.inspection import Inspection, Inspector
from fsio.cli.records.listing import Scope
from fsio.cli.views import inspection_view
from fsio.cli.views.tensor_view import Arrangement
from fsio.errors import DataLossError

_EVERYTHING, _AS_A_TREE = Scope(), Arrangement()


def inspect(
    uri: str,
    scope: Scope = _EVERYTHING,
    arrangement: Arrangement = _AS_A_TREE,
    tags: list[str] | None = None,
    policy: Policy | None = None,
    json: bool = False,
) -> int:
    """Prints whatever is at `uri`."""
    with terminal.progress("Reading") as progress:
        needs_tensors = json or arrangement != _AS_A_TREE
        found = Inspector(scope, tags, policy or Policy(), needs_tensors, progress).inspect(uri)
    if json:
        terminal.write_json(inspection_view.as_json(found, arrangement))
    else:
        terminal.write(inspection_view.lines(found, arrangement))
    return status_of(found)


def status_of(found: Inspection) -> int:
    """Reports what could not be shown."""
    damaged = found.listing.damaged if found.listing else {}
    for name, why in damaged.items():
        failures.report(DataLossError(f"tensor {name!r} is damaged: {why}", found.uri))
    for aside in found.asides:
        failures.report(aside)
    if found.problem:
        return failures.report(found.problem)
    return failures.FINDING if damaged else failures.FINE
