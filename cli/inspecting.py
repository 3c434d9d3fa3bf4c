"""`fsio inspect`."""

import contextlib
import enum
from typing import NamedTuple

import fsio
from fsio import checkpoint, uris
from fsio.checkpoint import Policy, Reader
from fsio.checkpoint.formats.pointers import SAVED_MODEL_FILES
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.names import Selection
from fsio.checkpoint.tools import statistics
from fsio.cli import failures, terminal
from fsio.cli.views import tensor_tree, tensor_view
from fsio.errors import DataLossError, InvalidArgumentError, NotFoundError, redacted

_GRAPH_SUFFIXES = (".pb", ".pbtxt", ".meta")
_UNREADABLE = (InvalidArgumentError, DataLossError)


class Order(enum.StrEnum):
    """How tensors are sorted."""

    NAME = "name"
    SIZE = "size"
    STORED = "stored"


class View(NamedTuple):
    """Which tensors to list, and how."""

    select: list[str] | None = None
    flat: bool = False
    depth: int | None = None
    order: Order = Order.NAME
    stats: bool = False


_PLAIN = View()


class _Page:
    """What is to be printed, gathered as JSON or as paragraphs."""

    def __init__(self, is_json: bool) -> None:
        self.is_json = is_json
        self.has_tensors = False
        self.fields: dict[str, object] = {}
        self.paragraphs: list[list[str]] = []


def inspect(
    uri: str,
    view: View = _PLAIN,
    tags: list[str] | None = None,
    limits: Policy | None = None,
    json: bool = False,
) -> None:
    """Prints whatever is at `uri`."""
    page = _Page(json)
    page.fields = {"uri": redacted(uri), "format": None, "tensors": []}
    uri = uris.expanded(uri)
    is_folder = fsio.isdir(uri)
    if _is_graph(uri, is_folder):
        _add_model(page, uri, view, tags, limits)
    elif is_folder:
        _add_folder(page, uri, view, tags, limits)
    else:
        _add_checkpoint(page, uri, view, limits)
    if json:
        terminal.write_json(page.fields)
    else:
        terminal.write(terminal.spaced(page.paragraphs))


def _is_graph(uri: str, is_folder: bool) -> bool:
    """Goes by the name, as importing the runtime would slow every other listing."""
    if is_folder:
        return any(fsio.exists(uris.join(uri, name)) for name in SAVED_MODEL_FILES)
    return uri.lower().endswith(_GRAPH_SUFFIXES) and fsio.exists(uri)


def _add_model(
    page: _Page, uri: str, view: View, tags: list[str] | None, policy: Policy | None
) -> None:
    from fsio import runtime
    from fsio.cli.views import model_view

    summary = runtime.summarize(uri, tags=tags, policy=policy)
    page.fields["format"] = summary.kind
    page.paragraphs += model_view.paragraphs(summary)
    if summary.kind != "graph-def" and _has_variables(summary.uri, policy):
        _add_checkpoint(page, summary.uri, view, policy)
    page.fields["model"] = model_view.as_json(summary)


def _has_variables(graph: str, policy: Policy | None) -> bool:
    try:
        with checkpoint.open(graph, policy) as reader:
            return bool(reader.files)
    except (NotFoundError, InvalidArgumentError):
        return False


def _add_folder(
    page: _Page, uri: str, view: View, tags: list[str] | None, policy: Policy | None
) -> None:
    from fsio.checkpoint.manager import listing
    from fsio.cli.views import folder_view

    found = listing.describe_folder(uri)
    page.fields["checkpoints"] = folder_view.as_json(found)
    latest = next((item.uri for item in found if item.latest), None)
    if not latest and any(name.lower().endswith(_GRAPH_SUFFIXES) for name in fsio.listdir(uri)):
        with contextlib.suppress(*_UNREADABLE) if found else contextlib.nullcontext():
            _add_model(page, uri, view, tags, policy)
        if page.has_tensors or not found:
            return
    if len(found) > 1 or latest:
        page.paragraphs += folder_view.paragraphs(uri, found)
    if len(found) == 1 and not latest and fsio.isdir(found[0].uri):
        uri = found[0].uri
    is_step_folder = latest is not None and fsio.isdir(latest)  # It may hold several.
    if (len(found) <= 1 and not is_step_folder) or view != _PLAIN:
        _add_checkpoint(page, latest or uri, view, policy)
    elif page.is_json or not latest or len(found) == 1:
        with contextlib.suppress(*_UNREADABLE):  # The list says why.
            _add_checkpoint(page, latest or uri, view, policy)


def _add_checkpoint(page: _Page, uri: str, view: View, policy: Policy | None) -> None:
    with gc_pause.paused():
        reader = checkpoint.open(uri, policy)
    page.has_tensors = True
    with reader:
        shown = tensor_view.shown_names(reader)
        tensors = reader.tensors
        if view.select is not None:
            chosen = Selection(view.select, {*shown, *shown.values()}, reader.uri)
            tensors = {n: t for n, t in tensors.items() if n in chosen or shown[n] in chosen}
        found = _statistics(reader, list(tensors)) if view.stats else None
    with gc_pause.paused():
        if page.is_json:
            rows = tensor_tree.flat_rows(tensors, view.order.value)
            in_order = {row.label: tensors[row.label] for row in rows}
            page.fields |= tensor_view.as_json(reader, in_order, found)
            return
        if view.flat:
            rows = tensor_tree.flat_rows(tensors, view.order.value)
        else:
            rows = tensor_tree.tree_rows(
                tensors, shown, view.order.value, view.depth, not view.stats
            )
        page.paragraphs += [
            tensor_view.summary(reader, tensors),
            tensor_view.sizes_table(rows, tensors)
            if found is None
            else tensor_view.statistics_table(rows, tensors, found),
        ]


def _statistics(reader: Reader, names: list[str]) -> dict[str, statistics.Statistics]:
    with failures.damage_as_finding(), terminal.progress("Reading") as progress:
        return statistics.of_tensors(reader, names, progress)
