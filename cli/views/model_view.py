"""A model's summary as text or JSON."""

from collections.abc import Mapping

from fsio.checkpoint.schema import dtypes
from fsio.cli import terminal
from fsio.cli.views import figures, layout
from fsio.cli.views.layout import Column
from fsio.errors import redacted
from fsio.runtime import Port, Summary

_MAX_ENDPOINTS = 12


def paragraphs(summary: Summary) -> list[list[str]]:
    """Returns the facts about the graph, and then each of its signatures."""
    counts = summary.op_counts
    nodes = figures.counted(sum(counts.values()), "node")
    version = summary.tensorflow_version and f"TensorFlow {summary.tensorflow_version}"
    facts: dict[str, str | list[str]] = {
        "tags": " · ".join(",".join(tags) for tags in summary.tag_sets),
        "assets": ", ".join(summary.assets),
        "ops": [
            f"{nodes} · {figures.counted(len(counts), 'type')}",
            ", ".join(f"{op}×{n}" if n > 1 else op for op, n in counts.items()),  # noqa: RUF001
        ],
        "unsupported": ", ".join(summary.unsupported) or "none",
        "outside": [f"{op} {effect}" for op, effect in summary.outside.items()] or "none",
    }
    found = [
        [layout.heading(redacted(summary.uri), summary.kind, version), *layout.labelled(facts)]
    ]
    for name, signature in summary.signatures.items():
        lines = [layout.heading(name, "signature"), *_ports(signature.inputs, signature.outputs)]
        if signature.unsupported:
            problem = layout.wrapped(f"cannot run: {', '.join(signature.unsupported)}", 2)
            lines += ["  " + terminal.paint(line, "red") for line in problem]
        found.append(lines)
    if not summary.signatures:
        ends = figures.first(summary.outputs, _MAX_ENDPOINTS)
        outputs = {name: Port(name, None, ()) for name in ends}
        heading = layout.heading("no signatures", "placeholders, and the likely outputs")
        found.append([heading, *_ports(summary.placeholders, outputs)])
    return found


def _ports(inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> list[str]:
    rows = [
        (f"  {side}", name, _dtype(port) or "", figures.shape(port.shape) if _dtype(port) else "")
        for side, ports in (("in", inputs), ("out", outputs))
        for name, port in ports.items()
    ]
    columns = [Column(style="dim"), Column(elastic=True), Column(style="cyan"), Column()]
    return layout.table(columns, rows)


def _dtype(port: Port) -> str | None:
    return None if port.dtype is None else dtypes.for_reading(port.dtype).name


def as_json(summary: Summary) -> dict[str, object]:
    """Returns the summary's fields, with each tensor as its name, dtype and shape."""
    signatures = {
        name: {
            "inputs": _ports_json(signature.inputs),
            "outputs": _ports_json(signature.outputs),
            "unsupported": signature.unsupported,
        }
        for name, signature in summary.signatures.items()
    }
    return vars(summary) | {
        "uri": redacted(summary.uri),
        "signatures": signatures,
        "placeholders": _ports_json(summary.placeholders),
    }


def _ports_json(ports: Mapping[str, Port]) -> dict[str, object]:
    return {name: port._asdict() | {"dtype": _dtype(port)} for name, port in ports.items()}
