"""`fsio run`."""

from collections.abc import Mapping
from typing import Annotated

import typer

from fsio import checkpoint, runtime, uris
from fsio.checkpoint import Policy
from fsio.checkpoint.formats import registry
from fsio.checkpoint.schema import dtypes
from fsio.checkpoint.schema.dtypes import Array
from fsio.checkpoint.schema.names import listed
from fsio.cli import inputs, options, terminal
from fsio.cli.views import figures, layout, values
from fsio.cli.views.layout import Column
from fsio.errors import InvalidArgumentError, redacted
from fsio.runtime import Model, OpTime, Port, Signature

_DEFAULT_SIGNATURE = "serving_default"


def run(
    uri: Annotated[str, typer.Argument(metavar="MODEL", help="A SavedModel, graph or Keras file.")],
    given: Annotated[
        list[str] | None,
        typer.Option(
            "--input", "-i", metavar="NAME=VALUE", help="A .npy file, JSON, text or @file's bytes."
        ),
    ] = None,
    archive: Annotated[
        str | None, typer.Option("--inputs", metavar="NPZ", help="A file of inputs by name.")
    ] = None,
    signature: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="By default serving_default, or the only one."),
    ] = None,
    function: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A saved function. With no signatures, __call__."),
    ] = None,
    fetch: Annotated[
        list[str] | None,
        typer.Option(metavar="TENSOR", help="Compute this, not a signature. Repeatable."),
    ] = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="NPZ", help="Save the outputs.")
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Add the time for each op.")] = False,
    weights: Annotated[
        str | None,
        typer.Option("--checkpoint", metavar="URI", help="Take the variables from here."),
    ] = None,
    tags: options.Tags = None,
    overwrite: options.Overwrite = False,
    policy: options.PolicyFile = None,
    json: options.Json = False,
) -> None:
    """Run a TensorFlow or Keras model on numpy, and print or save its outputs."""
    if bool(fetch) + bool(signature) + bool(function) > 1:
        raise InvalidArgumentError("give --signature, --function or --fetch, but only one")
    if output is not None:
        registry.for_saving(output)
        registry.destination(uris.expanded(output), overwrite).check()
    limits, tag_set = options.policy(policy), options.split_tags(tags)
    model = runtime.load(uri, tags=tag_set, checkpoint=weights, policy=limits)
    if function or (not (fetch or signature or model.signatures) and model.functions):
        saved = model.functions[function or _main_function(model)]
        ports = {name: port for v in saved.variants[::-1] for name, port in v.inputs.items()}
        feeds = _feeds(given, archive, ports, limits)
        outputs, times = saved.profile(feeds) if profile else (saved.flat(feeds), [])
    elif fetch or not (signature or model.signatures):
        summary = runtime.summarize(uri, tags=tag_set, policy=limits)
        fetches = {name: name for name in fetch or [_only_endpoint(summary)]}
        feeds = _feeds(given, archive, summary.placeholders, limits)
        outputs, times = (
            model.profile(fetches, feeds) if profile else (model.run(fetches, feeds), [])
        )
        outputs = {name: array for name, array in outputs.items() if array is not None}
    else:
        chosen = _signature(model, signature)
        feeds = _feeds(given, archive, chosen.inputs, limits)
        outputs, times = chosen.profile(feeds) if profile else (chosen(feeds), [])
    if output is not None:
        checkpoint.save(output, outputs, overwrite=overwrite)
    if json:
        terminal.write_json(_as_json(outputs, output, times))
    else:
        terminal.write(terminal.spaced([*_paragraphs(outputs, output), _profile(times)]))


def _signature(model: Model, name: str | None) -> Signature:
    names = list(model.signatures)
    if name is None and len(names) > 1 and _DEFAULT_SIGNATURE not in names:
        raise InvalidArgumentError(f"choose with --signature, from {listed(names)}")
    return model.signatures[name or (names[0] if len(names) == 1 else _DEFAULT_SIGNATURE)]


def _main_function(model: Model) -> str:
    names = list(model.functions)
    if len(names) > 1 and "__call__" not in names:
        raise InvalidArgumentError(f"choose with --function, from {listed(names)}")
    return names[0] if len(names) == 1 else "__call__"


def _only_endpoint(summary: runtime.Summary) -> str:
    if len(summary.endpoints) != 1:
        message = f"it has no signatures; choose with --fetch, such as {listed(summary.outputs)}"
        raise InvalidArgumentError(message, summary.uri)
    return summary.endpoints[0]


def _feeds(
    given: list[str] | None, archive: str | None, ports: Mapping[str, Port], policy: Policy | None
) -> dict[str, object]:
    feeds: dict[str, object] = {}
    if archive is not None:
        with checkpoint.open(archive, policy) as reader:
            feeds = {name: reader.read(name) for name in reader.tensors}
    only_input = next(iter(ports)) if len(ports) == 1 else None
    for name, text in inputs.by_name(given or (), only_input).items():
        port = ports.get(name) or ports.get(name.removesuffix(":0"))
        feeds[name] = inputs.value_of(name, text, port, policy)
    return feeds


def _dtype(array: Array) -> str:
    return dtypes.for_reading(array.dtype).name


def _as_json(
    outputs: dict[str, Array], saved: str | None, times: list[OpTime]
) -> dict[str, object]:
    described = {
        name: {"dtype": _dtype(array), "shape": array.shape}
        | ({} if saved else {"values": values.as_json(array)})
        for name, array in outputs.items()
    }
    return {"outputs": described} | ({"profile": [t._asdict() for t in times]} if times else {})


def _paragraphs(outputs: dict[str, Array], saved: str | None) -> list[list[str]]:
    headings = [layout.heading(n, _dtype(a), figures.shape(a.shape)) for n, a in outputs.items()]
    if saved is not None:
        return [[*headings, f"Wrote {layout.heading(redacted(saved))}"]]
    return [[h, *values.lines(a)] for h, a in zip(headings, outputs.values(), strict=True)]


def _profile(times: list[OpTime]) -> list[str]:
    if not times:
        return []
    total, longest = sum(time.seconds for time in times), max(time.seconds for time in times)
    rows = [
        (
            time.op,
            f"{time.calls:,}",
            f"{time.seconds * 1e3:.3f}",
            f"{time.seconds / (total or 1):.1%}",
            figures.bar(time.seconds, longest, 20),
        )
        for time in times
    ]
    rows.append(("total", f"{sum(time.calls for time in times):,}", f"{total * 1e3:.3f}", "", ""))
    numbers = [Column(title, right=True) for title in ("calls", "ms", "share")]
    return layout.table([Column("op", elastic=True), *numbers, Column("", "blue", spare=1)], rows)
