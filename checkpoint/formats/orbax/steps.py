"""A checkpoint's folder, which is one item or else a step with a subfolder for each."""

import contextlib
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fsio import uris
from fsio.checkpoint.formats.common import plain_trees
from fsio.checkpoint.formats.orbax.folders import (
    AGGREGATE,
    ARRAY_FILES,
    MANIFEST,
    STEP,
    TREE,
    Folder,
)
from fsio.checkpoint.schema.manifest import checked_metadata
from fsio.checkpoint.schema.table import Table
from fsio.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError

if TYPE_CHECKING:
    from fsio.checkpoint.formats.orbax.items import Item

_UNFINISHED = ".orbax-checkpoint-tmp"
ONLY_ITEM = "default"
OWN_FILE = re.compile(
    r"""
      _METADATA | _CHECKPOINT_METADATA | _sharding | _strings\.json | checkpoint
    | commit_success\.txt | orbax\.checkpoint | manifest\.ocdbt | d/[0-9a-f]{32} | ocdbt\.[^/]+/.+
    | array_metadatas/process_\w+ | descriptor/(descriptor\.pbtxt|uuid-[\w-]+)
    """,
    re.VERBOSE,
)
_JSON_FILES = ("metadata", "data.json")
_ARRAY_FILE = re.compile(r"/?(\.zarray|zarr\.json|c?[0-9./]*)")
_METRICS = "metrics"
_RANDOM_KEYS = ("jax_random_key", "np_random_key")
_TREE_HANDLER = re.compile("PyTree|Standard|Array")


def read_table(folder: Folder) -> Table:
    _require_finished(folder)
    item = _item(folder) if folder.head() else None
    facts = folder.json(STEP) if STEP in folder.sizes else {}
    tree = item.tree() if item else _items(folder, facts)
    custom = (item and item.facts.get("custom_metadata")) or facts.get("custom_metadata")
    try:
        metadata = checked_metadata(custom if isinstance(custom, dict) else {})
    except InvalidArgumentError as error:
        raise DataLossError(error.message) from None
    return plain_trees.table_of(tree, list(folder.used), folder.policy, metadata)


def _item(folder: Folder) -> "Item":
    from fsio.checkpoint.formats.orbax.items import Item  # Most programs never meet one.

    return Item(folder)


def _require_finished(folder: Folder) -> None:
    if _UNFINISHED in uris.split(folder.uri)[1]:
        raise DataLossError("Orbax did not finish this save; use another step", folder.uri)


def _items(step: Folder, facts: dict[str, Any]) -> object:
    children, found = step.children(), dict[str, object]()
    for name, child in children.items():
        _require_finished(child)
        if child.head():
            tree, is_array = _item(child).tree(), "Array" in str(_handlers(facts).get(name))
            found[name] = _unwrapped(tree) if is_array else tree
        elif key := next((c for n, c in child.children().items() if n in _RANDOM_KEYS), None):
            if not key.head():
                raise _lost_tree(key.uri)
            found[name] = _unwrapped(_item(key).tree())
        elif (file := _sole_file(child)) in _JSON_FILES:
            found[name] = child.json(file, are_leaves=True)
        elif _has_arrays(child) and not _handlers(facts):
            raise _lost_tree(child.uri)
    for name, handler in _handlers(facts).items():
        if name not in found and _TREE_HANDLER.search(str(handler)):
            raise _lost_tree(step.file(name))
    if not found or MANIFEST in step.sizes:
        raise _lost_tree(step.uri)
    return found[ONLY_ITEM] if list(found) == [ONLY_ITEM] else found


def _unwrapped(tree: object) -> object:
    """Orbax saves a lone array as a dict with this one key."""
    return tree[AGGREGATE] if isinstance(tree, dict) and list(tree) == [AGGREGATE] else tree


def _sole_file(folder: Folder) -> str:
    paths = folder.sizes.keys() - {"commit_success.txt"}
    return paths.pop() if len(paths) == 1 else ""


def _handlers(facts: dict[str, Any]) -> dict[str, object]:
    handlers = facts.get("item_handlers")
    return handlers if isinstance(handlers, dict) else {}


def _has_arrays(folder: Folder) -> bool:
    return MANIFEST in folder.sizes or any(path.endswith(ARRAY_FILES) for path in folder.sizes)


def _lost_tree(folder: str) -> DataLossError:
    message = f"its {TREE} file is missing; bring that back, or name the folder of another item"
    return DataLossError(message, folder)


def heads(folder: Folder) -> list[str]:
    """Returns the paths of the files that make it a checkpoint, the foremost first."""
    step = [STEP] if STEP in folder.sizes else []
    if folder.head():
        return [name for name in (TREE, AGGREGATE, STEP) if name in folder.sizes]
    items = [(name, child) for name, child in folder.children().items() if child.head()]
    return step + [f"{name}/{head}" for name, child in items for head in heads(child)]


def own_paths(folder: Folder) -> Iterator[str]:
    """Yields the checkpoint's files, even if it is damaged, and none of a user's beside them."""
    yield from filter(OWN_FILE.fullmatch, folder.sizes)
    if folder.head():
        yield from _array_paths(folder, _array_names(folder))
        return
    handlers = {}
    with contextlib.suppress(DataLossError):
        handlers = _handlers(folder.json(STEP)) if STEP in folder.sizes else {}
    for name, child in folder.children().items():
        is_json = _sole_file(child) in (*_JSON_FILES, _METRICS)
        if name in handlers or is_json or child.head() or (not handlers and _has_arrays(child)):
            paths = own_paths(child) if child.head() else child.sizes
            yield from (f"{name}/{path}" for path in paths)


def remains(item: Folder) -> list[str]:
    """Does `own_paths` for an item that has lost its tree."""
    return [*filter(OWN_FILE.fullmatch, item.sizes), *_array_paths(item, _array_folders(item))]


def _array_names(item: Folder) -> set[str]:
    try:
        return set(_item(item).names)
    except (DataLossError, ResourceExhaustedError):
        return _array_folders(item)


def _array_folders(item: Folder) -> set[str]:
    return {n for n, c in item.children().items() if c.sizes.keys() & set(ARRAY_FILES)}


def _array_paths(item: Folder, names: set[str]) -> Iterator[str]:
    for path in item.sizes:
        parents = (path[: slash.start()] for slash in re.finditer("^|/", path))
        if any(name in names and _ARRAY_FILE.fullmatch(path[len(name) :]) for name in parents):
            yield path
