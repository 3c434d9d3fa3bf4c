"""Joins the shards of a model hub's set, each of which is a whole checkpoint, into one table."""

from collections.abc import Iterable, Mapping
from typing import Any

from fsio import parallel, store
from fsio.checkpoint.formats.common.format import Format
from fsio.checkpoint.schema.columns import Tensors
from fsio.checkpoint.schema.damage import missing_shard
from fsio.checkpoint.schema.manifest import Manifest
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.schema.table import Table
from fsio.checkpoint.transfer.files import FileSet
from fsio.checkpoint.trees.leaves import ARRAY
from fsio.checkpoint.trees.structures import parts_of
from fsio.errors import DataLossError, naming


def read_table(
    index: str,
    places: Mapping[str, str],
    shards: Mapping[str, str],
    format: Format,
    files: FileSet,
    policy: Policy,
) -> Table:
    """`places` has the name of each entry's shard, and `shards` the file of each name."""
    tables: dict[str, Table] = {}

    def read(name: str) -> None:
        if not files.is_file(shard := shards[name]):
            raise missing_shard(shard)
        with naming(shard):
            tables[name] = format.read_table(shard, files, policy)

    parallel.for_each(read, list(shards), store.tuning(index).concurrency)
    table = _joined(index, places, {name: tables[name] for name in shards})
    table.format = format.name
    return table


def _joined(index: str, places: Mapping[str, str], shards: Mapping[str, Table]) -> Table:
    """Returns one dict with the entries of every shard's, first those that the index lists."""
    tables = list(shards.values())
    entries = {shard: _entries(table) for shard, table in shards.items()}
    for name, shard in places.items():
        if name not in entries[shard] and name not in shards[shard].tensors:
            raise DataLossError(f"the index puts {name!r} in {shard!r}, which does not have it")
    structure = _merged(list(entries.items()), places)
    tensors = Tensors.joined([Tensors.of(table.tensors) for table in tables])
    if len(tensors.positions) < len(tensors):
        raise DataLossError("two shards have a tensor of one name")
    manifest = Manifest(structure, {}, sum(table.manifest.footprint for table in tables))
    # A name is harmless only if it is so in every shard.
    foreign = sorted((item for table in tables for item in table.foreign.items()), reverse=True)
    return Table(
        tensors,
        [index, *(table.files[0] for table in tables)],
        manifest,
        lambda: [table.verify() for table in tables if table.verify],
        verify_rest=lambda: [table.verify_rest() for table in tables if table.verify_rest],
        foreign=dict(sorted(dict(foreign).items())),
        has_literals=any(table.has_literals for table in tables),
    )


def _merged(dicts: list[tuple[str, dict[Any, Any]]], first: Iterable[str] = ()) -> dict[str, Any]:
    """Joins the shards' parts of one dict. Flax's shards share the dicts above their tensors."""
    parts: dict[object, list[tuple[str, Any]]] = {key: [] for key in first}
    for shard, entries in dicts:
        for key, item in entries.items():
            parts.setdefault(key, []).append((shard, item))
    found = {}
    for key, own in parts.items():
        if len(own) == 1:
            found[key] = own[0][1]
        elif not all(isinstance(item, dict) and item.get("kind") == "dict" for _, item in own):
            raise DataLossError(f"{key!r} has a duplicate in the shard {own[1][0]!r}")
        elif own:
            found[key] = _merged([(s, dict(zip(*parts_of(n)[1:], strict=True))) for s, n in own])
    return {"kind": "dict", "keys": list(found), "items": list(found.values())}


def _entries(table: Table) -> dict[object, Any]:
    root = table.manifest.structure
    if root is None:
        return dict.fromkeys(table.tensors, ARRAY)
    if not isinstance(root, dict) or root.get("kind") not in ("dict", "OrderedDict"):
        raise DataLossError("this shard does not hold a dict", table.files[0])
    try:
        return dict(zip(root["keys"], root["items"], strict=True))
    except (KeyError, TypeError, ValueError):
        raise DataLossError("the stored tree is malformed", table.files[0]) from None
