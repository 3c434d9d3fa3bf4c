"""All that `inspect` found, as text or JSON."""

from fsio.checkpoint.schema import gc_pause
from fsio.cli import terminal
from fsio.cli.records.inspection import Inspection
from fsio.cli.views import tensor_view
from fsio.cli.views.tensor_view import Arrangement
from fsio.errors import redacted


@gc_pause.paused()
def lines(found: Inspection, arrangement: Arrangement) -> list[str]:
    """Returns a run's steps, then the graph, then the tensors."""
    paragraphs = []
    if found.checkpoints and found.is_run:
        from fsio.cli.views import folder_view

        paragraphs += folder_view.paragraphs(found.uri, found.checkpoints)
    if found.model:
        from fsio.cli.views import model_view

        paragraphs += model_view.paragraphs(found.model)
    if found.listing:
        paragraphs += tensor_view.paragraphs(found.listing, arrangement)
    return terminal.spaced(paragraphs)


@gc_pause.paused()
def as_json(found: Inspection, arrangement: Arrangement) -> dict[str, object]:
    """Returns the checkpoint's fields, with those of a folder and a graph beside them."""
    fields: dict[str, object] = {"uri": redacted(found.uri), "format": None, "tensors": []}
    if found.checkpoints is not None:
        from fsio.cli.views import folder_view

        fields["checkpoints"] = folder_view.as_json(found.checkpoints)
    if found.model:
        from fsio.cli.views import model_view

        fields |= {"format": found.model.kind, "model": model_view.as_json(found.model)}
    if found.listing:
        fields |= tensor_view.as_json(found.listing, arrangement)
    if problems := [str(error) for error in (found.problem, *found.asides) if error]:
        fields["problems"] = problems
    return fields
