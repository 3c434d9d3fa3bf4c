"""DCP's `StorageReader`."""

import dataclasses
import functools
import io
import uuid
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType

import fsio
from fsio.integrations import paths
from fsio.integrations.dcp import layout, values
from fsio.integrations.dcp.folders import Blocks, Bundle, Stock, open_folder

_STAGED_AT_ONCE = 256 << 20


class StorageReader(dcp.StorageReader):  # type: ignore[misc]
    """Loads from the folder `uri`, which our writer or DCP's own saved, and verifies it."""

    def __init__(self, uri: paths.UriLike | None = None, *, weights_only: bool = True) -> None:
        """Without `uri`, DCP's `checkpoint_id` names the folder.

        With `weights_only`, a pickled value may run only what is known to be harmless, and what
        torch's `safe_globals` allow. Objects that are no more than their attributes load.
        """
        self.checkpoint_id = layout.folder_of(uri)
        self._weights_only = weights_only
        self._opened: Bundle | Stock | None = None

    def reset(self, checkpoint_id: paths.UriLike | None = None) -> None:
        self.checkpoint_id = layout.folder_of(checkpoint_id) or self.checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: paths.UriLike) -> bool:
        return layout.is_uri(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """Opens one version of the checkpoint, which `read_data` then reads."""
        self._close()
        self._opened = open_folder(self.checkpoint_id, kwargs.get("rank"), self._weights_only)
        meta = self._opened.metadata.storage_meta
        meta.checkpoint_id, meta.load_id = self.checkpoint_id, str(uuid.uuid4())
        return self._opened.metadata

    @property
    def _folder(self) -> Bundle | Stock:
        if self._opened is None:
            self.read_metadata()
        assert self._opened is not None
        return self._opened

    def _close(self) -> None:
        if self._opened is not None:
            self._opened.close()
        self._opened = None

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: Any) -> Any:
        return dataclasses.replace(plan, storage_data=self._folder.version)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        if len({plan.storage_data for plan in plans} - {None}) > 1:
            message = "the ranks found different checkpoints here, as after an overwrite; try again"
            raise fsio.AbortedError(message, self.checkpoint_id)
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        try:
            self._read_values([i for i in plan.items if i.type == LoadItemType.BYTE_IO], planner)
            self._read_tensors([i for i in plan.items if i.type != LoadItemType.BYTE_IO], planner)
        finally:
            self._close()
        future = torch.futures.Future()
        future.set_result(None)
        return future

    def _read_values(self, items: list[Any], planner: Any) -> None:
        """All are judged before the planner gets any."""
        found = [(item, self._folder.value(item)) for item in items]
        risky_names = functools.cache(values.risky_names)
        for item, data in found if self._weights_only else ():
            names = risky_names(data)
            if names is None and _is_default(planner, "load_bytes"):
                names = {"anything"}
            if names:
                raise values.refusal(repr(item.storage_index.fqn), names, self._folder.uri)
        for item, data in found:
            planner.load_bytes(item, io.BytesIO(data))

    def _read_tensors(self, items: list[Any], planner: Any) -> None:
        """A planner that commits tensors may have one buffer for all, so it gets them in turn."""
        direct: dict[int, tuple[Any, Any]] = {}
        staged = []
        for item in items:
            if _is_default(planner, "commit_tensor"):
                target = self._target(item, planner)
                is_plain = type(target) is torch.Tensor and target.layout == torch.strided
                fits = is_plain and target.is_cpu and target.dtype == self._dtype(item)
                if fits and target.data_ptr() not in direct:
                    direct[target.data_ptr()] = item, target
                    continue
            staged.append(item)
        self._folder.fill(list(direct.values()))
        for blocks in self._batches(staged):
            self._folder.fill(blocks)
            while blocks:
                item, tensor = blocks.pop(0)
                planner.commit_tensor(item, self._target(item, planner).copy_(tensor))

    def _batches(self, items: list[Any]) -> Iterator[Blocks]:
        blocks: Blocks = []
        size = 0
        for item in items:
            if size >= _STAGED_AT_ONCE:
                yield blocks
                blocks, size = [], 0
            tensor = torch.empty(item.lengths, dtype=self._dtype(item), device="cpu")
            blocks.append((item, tensor))
            size += tensor.nbytes
        yield blocks

    def _dtype(self, item: Any) -> Any:
        return self._folder.metadata.state_dict_metadata[item.storage_index.fqn].properties.dtype

    def _target(self, item: Any, planner: Any) -> Any:
        target = planner.resolve_tensor(item).detach()
        if target.shape != item.lengths:
            message = f"the planner has room for {tuple(target.shape)}, not {tuple(item.lengths)}"
            raise fsio.InvalidArgumentError(f"{item.dest_index.fqn!r}: {message}", self._folder.uri)
        return target


def _is_default(planner: Any, method: str) -> bool:
    own = getattr(getattr(planner, method), "__func__", None)
    return own is getattr(dcp.DefaultLoadPlanner, method)
