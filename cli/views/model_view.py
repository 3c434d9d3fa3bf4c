"""A model's summary as text or JSON."""

import math
from collections.abc import Mapping

from fsio.checkpoint.schema import dtypes
from fsio.cli import terminal
from fsio.cli.views import figures, layout
from fsio.cli.views.layout import Column
from fsio.errors import redacted
from fsio.runtime import Port, Summary
from fsio.runtime.planning.functions import Variant

_MAX_ENDPOINTS = 12
_MAX_FUNCTIONS = 8
_MAX_VARIANTS = 4


def paragraphs(summary: Summary) -> list[list[str]]:
    """Returns the facts about the graph, and then its signatures and functions."""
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
        found.append(lines + _problems(signature.unsupported))
    found += _functions(summary)
    if not summary.signatures and not summary.functions:
        ends = figures.first(summary.outputs, _MAX_ENDPOINTS)
        outputs = {name: Port(name, None, ()) for name in ends}
        heading = layout.heading("no signatures", "placeholders, and the likely outputs")
        found.append([heading, *_ports(summary.placeholders, outputs)])
    return found


def _functions(summary: Summary) -> list[list[str]]:
    """Keras saves several for each layer, so only the first few are spelled out."""
    usable = {name: f for name, f in summary.functions.items() if f.variants or f.unsupported}
    names = sorted(usable, key=lambda name: (name.count("/"), name != "__call__"))
    shown = [
        name for name in names[:_MAX_FUNCTIONS] if name == "__call__" or not summary.signatures
    ]
    found = []
    for name in shown:
        variants = list(dict.fromkeys(_variant(name, v) for v in usable[name].variants))
        lines = [line for variant in variants[:_MAX_VARIANTS] for line in variant]
        if len(variants) > _MAX_VARIANTS:
            lines.append(f"  and {len(variants) - _MAX_VARIANTS:,} more variants (see --json)")
        lines = lines or [layout.heading(name, "function")]
        found.append(lines + _problems(usable[name].unsupported))
    if others := [name for name in names if name not in shown]:
        listing = ", ".join(figures.first(others, _MAX_ENDPOINTS))
        found.append(layout.labelled({"functions": listing}))
    return found


def _variant(name: str, variant: Variant) -> tuple[str, ...]:
    fixed = ", ".join(f"{key}={value!r}" for key, value in _fixed(variant).items())
    return layout.heading(name, "function", fixed), *_ports(variant.inputs, variant.outputs)


def _fixed(variant: Variant) -> dict[str, object]:
    """Returns the arguments that are not tensors."""
    plain = (bool, int, str, type(None))
    leaves = {name: leaf for name, leaf in variant.leaves.items() if name not in variant.inputs}
    return {
        name: leaf
        if isinstance(leaf, plain) or (isinstance(leaf, float) and math.isfinite(leaf))
        else str(leaf)
        for name, leaf in leaves.items()
    }


def _problems(unsupported: list[str]) -> list[str]:
    lines = layout.wrapped(f"cannot run: {', '.join(unsupported)}", 2) if unsupported else []
    return ["  " + terminal.paint(line, "red") for line in lines]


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
    functions = {
        name: {"variants": list(map(_variant_json, f.variants)), "unsupported": f.unsupported}
        for name, f in summary.functions.items()
    }
    return vars(summary) | {
        "functions": functions,
        "uri": redacted(summary.uri),
        "signatures": signatures,
        "placeholders": _ports_json(summary.placeholders),
    }


def _variant_json(variant: Variant) -> dict[str, object]:
    inputs, outputs = _ports_json(variant.inputs), _ports_json(variant.outputs)
    return {"inputs": inputs, "arguments": _fixed(variant), "outputs": outputs}


def _ports_json(ports: Mapping[str, Port]) -> dict[str, object]:
    return {name: port._asdict() | {"dtype": _dtype(port)} for name, port in ports.items()}
