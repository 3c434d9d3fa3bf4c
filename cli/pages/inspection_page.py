"""The content of `inspect --html`."""

import math
import string

from fsio import uris
from fsio.checkpoint.manager.listing import Described
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.tools.statistics import Statistics
from fsio.cli.pages.page import Content, number
from fsio.cli.records import concerns
from fsio.cli.records.inspection import Inspection
from fsio.cli.records.listing import Listing
from fsio.cli.views import figures, tensor_tree, tensor_view
from fsio.errors import printable, redacted

_BINS = 32
_LEVELS = string.digits + string.ascii_letters
_MAX_FACTS = 50


@gc_pause.paused()
def content(found: Inspection) -> Content:
    """Returns a run's steps, a graph's facts and a checkpoint's tensors, where there are any."""
    facts = {}
    if model := found.model:
        facts["graph"] = [f"{redacted(model.uri)} ({model.kind})"]
        facts["signatures"] = list(model.signatures)
        facts["ops"] = [", ".join(f"{op} {count:,}" for op, count in model.op_counts.items())]
    if listing := found.listing:
        facts["files"] = tensor_view.file_names(listing)
        facts["metadata"] = [f"{k} = {tensor_view.brief(v)}" for k, v in listing.metadata.items()]
        facts["foreign classes"] = listing.foreign
    steps = found.checkpoints if found.is_run else None
    return {
        "title": printable(redacted(found.uri)),
        "problems": [printable(str(error)) for error in (found.problem, *found.asides) if error],
        "steps": steps and [_step(item, found.uri) for item in steps],
        "checkpoint": found.listing and _checkpoint(found.listing),
        "facts": {
            label: list(map(printable, figures.first(texts, _MAX_FACTS)))
            for label, texts in facts.items()
            if texts
        },
    }


def _step(item: Described, folder: str) -> Content:
    return {
        "name": printable(redacted(item.uri.removeprefix(uris.join(uris.expanded(folder), "")))),
        "step": item.step,
        "saved": figures.moment(item.time),
        "bytes": item.size,
        "metrics": [[printable(name), number(value)] for name, value in item.metrics.items()],
        "problem": item.problem and printable(item.problem),
        "latest": item.latest,
    }


def _checkpoint(listing: Listing) -> Content:
    """Each tensor is a row: its name, dtype, shape, parameters, bytes and statistics."""
    names = sorted(listing.tensors, key=lambda name: tensor_tree.natural(listing.shown[name]))
    found, positions = listing.statistics or {}, {name: i for i, name in enumerate(names)}
    rows = [
        [
            printable(listing.shown[name]),
            printable(info.stored_type),
            figures.shape(info.shape),
            tensor_tree.parameters(info),
            info.stored_nbytes,
            *(_statistics(found[name]) if name in found else ()),
        ]
        for name, info in zip(names, map(listing.tensors.__getitem__, names), strict=True)
    ]
    return {
        "name": printable(redacted(listing.uri)),
        "format": listing.format,
        "count": listing.count,
        "hasStatistics": listing.statistics is not None,
        "tensors": rows,
        "tied": [[positions[name], positions[first]] for name, first in listing.tied.items()],
        "concerns": [[positions[n], kind, printable(why)] for n, kind, why in concerns.of(listing)],
    }


def _statistics(stats: Statistics) -> list[object]:
    """A histogram is its two ends, and a character for each bin's square root, to keep tails."""
    row: list[object] = [number(value) for value in (stats.min, stats.max, stats.mean, stats.std)]
    row += stats.zeros, stats.nans, stats.infinities
    if stats.histogram and stats.min != stats.max:
        edges, counts = stats.histogram.grouped(_BINS)
        top, tallest = len(_LEVELS) - 1, max(counts)
        bins = "".join([_LEVELS[math.ceil(top * math.sqrt(n / tallest))] for n in counts])
        row += number(edges[0]), number(edges[-1]), bins
    return row
