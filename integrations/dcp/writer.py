"""DCP's `StorageWriter`, as one `checkpoint.save` by all the ranks.

Only `finish`, on the coordinator, is told of the whole checkpoint. So that is where the save
happens. The other ranks take part from a thread, while DCP has them wait for the coordinator.
"""

import contextlib
import functools
import pickle
import threading
import uuid
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import distributed
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.storage import WriteResult

import fsio
from fsio import checkpoint
from fsio.integrations import paths
from fsio.integrations.dcp import layout, meeting, values

_Held = Mapping[str, list[checkpoint.Shard]]
"""A rank's parts of each tensor."""


class _Tensor(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]


class _Report(NamedTuple):
    """What a rank sends the coordinator, which itself needs no ticket."""

    ticket: str | None
    values: dict[str, bytes]
    casts: dict[str, Any]
    """The dtypes of the tensors that the planner gave in another than it had announced."""


_Outline = dict[str, tuple[layout.Path, object]]
"""Each item's path, and its value or else its `_Tensor`."""


class _Save(threading.local):
    """One save's steps all run on one thread, and `async_save` may have several going."""

    folder: str | None = None
    id = ""
    is_coordinator = True
    held: _Held


class StorageWriter(dcp.StorageWriter):  # type: ignore[misc]
    """Saves a bundle in the folder `uri`. A failure or a kill leaves what was there before."""

    def __init__(self, uri: paths.UriLike | None = None, *, overwrite: bool = True) -> None:
        """Without `uri`, DCP's `checkpoint_id` names the folder."""
        self.checkpoint_id = layout.folder_of(uri)
        self._overwrite = overwrite
        self._save = _Save()
        self._group: checkpoint.Group | None = None
        """Kept, since a rank that hung up at once might cut off another's last message."""

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), overwrite=self._overwrite), (self.checkpoint_id,)

    def reset(self, checkpoint_id: paths.UriLike | None = None) -> None:
        self.checkpoint_id = layout.folder_of(checkpoint_id) or self.checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: paths.UriLike) -> bool:
        return layout.is_uri(checkpoint_id)

    def storage_meta(self) -> Any:
        """DCP asks for this as each save begins."""
        self._save.folder, self._save.id = self.checkpoint_id, str(uuid.uuid4())
        return StorageMeta(self._save.folder, self._save.id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._save.is_coordinator = is_coordinator
        is_one_of_many = distributed.is_initialized() and distributed.get_world_size() > 1
        if is_one_of_many and not kwargs.get("use_collectives", True):
            message = "ranks that do not talk cannot commit together; leave use_collectives on"
            raise fsio.InvalidArgumentError(message, self._save.folder)

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def write_data(self, plan: Any, planner: Any) -> Any:
        prefix = layout.inside(self._save.folder, layout.PREFIX)
        report = _Report(None if self._save.is_coordinator else meeting.new_ticket(), {}, {})
        held = defaultdict(list)
        for item in plan.items:
            data, tensor = planner.resolve_data(item), item.tensor_data
            if not isinstance(data, torch.Tensor):
                report.values[item.index.fqn] = data.getvalue()
                continue
            # A device may be stuck in DCP's next collective by the time that the thread needs it.
            data = (
                data.detach() if self._save.is_coordinator or data.is_meta else data.detach().cpu()
            )
            shard = checkpoint.Shard(data, tensor.chunk.offsets, tensor.size)
            held[item.index.fqn].append(shard)
            if data.dtype != tensor.properties.dtype:
                report.casts[item.index.fqn] = data.dtype
        if report.ticket is None:
            self._save.held = held
        else:
            given = report.ticket, prefix, held, threading.current_thread()
            threading.Thread(
                target=self._follow, args=given, name="fsio-save", daemon=False
            ).start()
        future = torch.futures.Future()
        future.set_result([WriteResult(MetadataIndex(""), 0, report)])
        return future

    def _follow(self, ticket: str, prefix: str, held: _Held, caller: threading.Thread) -> None:
        """The coordinator learns of any failure here, and DCP then raises it on every rank."""
        with contextlib.suppress(RuntimeError):
            if group := meeting.join(ticket, caller):
                tree = _tree(pickle.loads(group.all_gather(b"")[0]), held)
                with contextlib.suppress(fsio.Error):
                    checkpoint.save(prefix, tree, overwrite=self._overwrite, group=group)
                self._group = group

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        held, self._save.held = self._save.held, {}
        reports: list[_Report] = [result.storage_data for (result,) in results]
        pickles = {name: data for report in reports for name, data in report.values.items()}
        casts = {name: dtype for report in reports for name, dtype in report.casts.items()}
        outline = _outline(metadata, pickles, casts)
        found = {name: path for name, (path, _) in outline.items()}
        notes, large = layout.describe(found, pickles, metadata.planner_data, self._save.id)
        tree = _tree(outline, held) | ({layout.LARGE_VALUES: large} if large else {})

        stock = layout.inside(self._save.folder, layout.STOCK_HEAD)
        replaces_stock = fsio.exists(stock)
        if replaces_stock and not self._overwrite:
            message = "this already exists; pass overwrite=True to replace it"
            raise fsio.AlreadyExistsError(message, self._save.folder)
        group = None
        if tickets := [report.ticket for report in reports if report.ticket]:
            message_to_all = pickle.dumps(_needed_by_all(outline))
            self._group = group = meeting.host(tickets)
            group.all_gather(message_to_all)
        prefix = layout.inside(self._save.folder, layout.PREFIX)
        checkpoint.save(prefix, tree, overwrite=self._overwrite, metadata=notes, group=group)
        if replaces_stock:  # Readers take the old checkpoint until its head is gone.
            checkpoint.remove(stock)
        metadata.storage_meta = StorageMeta(self._save.folder, self._save.id)


def _outline(metadata: Any, pickles: Mapping[str, bytes], casts: Mapping[str, Any]) -> _Outline:
    items, shown = metadata.state_dict_metadata, functools.cache(values.shown)

    def leaf(name: str) -> object:
        if name in pickles:
            return shown(pickles[name])
        if not isinstance(items[name], dcp.TensorStorageMetadata):
            raise fsio.InvalidArgumentError(f"the planner gave {name!r} to no rank")
        return _Tensor(casts.get(name, items[name].properties.dtype), tuple(items[name].size))

    found = layout.paths_of(items, metadata.planner_data)
    return {name: (path, leaf(name)) for name, path in found.items()}


def _needed_by_all(outline: _Outline) -> _Outline:
    """The ranks of a save may differ in the keys of their dicts, but not in their lists."""
    return {
        name: (path, leaf)
        for name, (path, leaf) in outline.items()
        if isinstance(leaf, _Tensor) or int in map(type, path)
    }


def _tree(outline: _Outline, held: _Held) -> Any:
    like = functools.cache(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))

    def leaf(name: str, value: object) -> object:
        if not isinstance(value, _Tensor):
            return value
        parts = held.get(name, [])
        if len(parts) == 1 and parts[0].array.shape == value.shape:
            return parts[0].array
        return checkpoint.Shards(like(value), parts)

    return layout.nested((path, leaf(name, value)) for name, (path, value) in outline.items())
