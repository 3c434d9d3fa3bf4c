"""Groups on the engines that training jobs already run."""

import itertools
from datetime import timedelta
from typing import Any

from fsio.errors import FailedPreconditionError

_HOUR = 3600.0
_SHORT = 248  # Most messages are no longer, and go along with their length.


class TorchGroup:
    """The ranks of `torch.distributed`. Every one of them must construct it, in the same order.

    It opens a gloo group of its own, so a background save never meets the job's collectives.
    """

    def __init__(self, process_group: Any = None, timeout: float = _HOUR) -> None:
        """Takes a gloo group that nothing else uses, or the seconds to wait for a slow rank."""
        from torch import distributed

        if not distributed.is_initialized():
            raise FailedPreconditionError("call torch.distributed.init_process_group first")
        if process_group is None:
            process_group = distributed.new_group(
                backend="gloo", timeout=timedelta(seconds=timeout)
            )
        self._group = process_group
        self.rank: int = process_group.rank()
        self.size: int = process_group.size()

    def all_gather(self, data: bytes) -> list[bytes]:
        """Returns what each rank passed, by rank."""
        heads = self._gather(len(data).to_bytes(8) + data[:_SHORT], 8 + _SHORT)
        lengths = [int.from_bytes(head[:8]) for head in heads]
        found = [head[8:] for head in heads]
        # Rank 0 speaks apart: it often has far more to say, and a gather pads all to the longest.
        if (longest := max(lengths[1:], default=0)) > _SHORT:
            found[1:] = self._gather(data if self.rank else b"", longest)[1:]
        if lengths[0] > _SHORT:
            first = _tensor(b"" if self.rank else data, lengths[0])
            self._group.broadcast(first, 0).wait()
            found[0] = first.numpy().data
        return [bytes(part[:length]) for part, length in zip(found, lengths, strict=True)]

    def _gather(self, data: bytes, size: int) -> list[memoryview]:
        parts = _tensor(b"", size * self.size).split(size)
        self._group.allgather([list(parts)], [_tensor(data, size)]).wait()
        return [part.numpy().data for part in parts]


def _tensor(data: bytes, size: int) -> Any:
    import torch

    return torch.frombuffer(bytearray(data.ljust(size, b"\0")), dtype=torch.uint8)


class JaxGroup:
    """The processes of `jax.distributed`. Every one of them must construct it, in the same order.

    It talks through the coordination service, so a background save never touches the devices.
    """

    _numbers = itertools.count()

    def __init__(self, timeout: float = _HOUR) -> None:
        """Takes the seconds to wait for the slowest process."""
        from jax._src.distributed import global_state  # JAX has no public name for its client.

        self._client = global_state.client
        self.rank: int = global_state.process_id
        self.size: int = global_state.num_processes
        if self._client is None:
            raise FailedPreconditionError("call jax.distributed.initialize first")
        self._name = f"fsio/{next(self._numbers)}"
        self._round = 0
        self._timeout_ms = int(timeout * 1000)

    def all_gather(self, data: bytes) -> list[bytes]:
        """Returns what each process passed, by rank."""
        self._round += 1
        folder = f"{self._name}/{self._round}"
        self._client.key_value_set_bytes(f"{folder}/{self.rank}", data)
        self._client.wait_at_barrier(folder, self._timeout_ms)
        found = dict(self._client.key_value_dir_get_bytes(folder))
        # Having reached this barrier, everyone has read the round before.
        self._client.key_value_delete(f"{self._name}/{self._round - 1}/{self.rank}")
        return [found[f"{folder}/{rank}"] for rank in range(self.size)]
