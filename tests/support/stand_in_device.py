"""A torch device made of host memory, whose streams do nothing until something waits for them.

So a wait that is missing gives wrong bytes every time, where a GPU would give them now and then.
"""

import contextlib
import threading
from collections import deque

import torch

from fsio.checkpoint.trees.frameworks import torch_devices, torch_tensors

_copy = torch.Tensor.copy_


class Event:
    def __init__(self, stream):
        self._stream, self._place = stream, stream.queued

    def synchronize(self):
        self._stream.run(self._place)


class Stream:
    def __init__(self, device=None):
        self._work, self._lock = deque(), threading.RLock()
        self.queued = self.done = 0

    def enqueue(self, work):
        with self._lock:
            self._work.append(work)
            self.queued += 1

    def run(self, until):
        with self._lock, torch.inference_mode():
            while self.done < until:
                self._work.popleft()()
                self.done += 1

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.enqueue(event.synchronize)

    def synchronize(self):
        self.run(self.queued)


class StandIn:
    """It has the part of `torch.cuda` that deals with streams."""

    Stream = Stream

    def __init__(self, monkeypatch, buffer_size):
        self.default = Stream()
        self.pinned, self.copies = [], 0
        self._storages = {}
        self._current = threading.local()
        torch_devices._link_to.cache_clear()
        monkeypatch.setattr(torch_devices, "_BUFFER_SIZE", buffer_size)
        monkeypatch.setattr(torch_devices, "is_on_device", self.holds)
        monkeypatch.setattr(torch_devices, "_backend", lambda device: self)
        monkeypatch.setattr(torch_devices, "_pinned", self._pin)
        monkeypatch.setattr(torch_tensors, "_empty", self._empty)
        monkeypatch.setattr(torch.Tensor, "copy_", lambda *args, **kw: self._copy(*args, **kw))
        for name in ("cpu", "numpy"):
            monkeypatch.setattr(torch.Tensor, name, self._only_on_host(getattr(torch.Tensor, name)))

    def put(self, tensor):
        """Declares that a tensor's memory is the device's."""
        self._storages[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    def holds(self, tensor):
        local = getattr(tensor, "_local_tensor", tensor)
        return local.untyped_storage().data_ptr() in self._storages

    def current_stream(self, device=None):
        return getattr(self._current, "stream", self.default)

    def device(self, device):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def stream(self, stream):
        self._current.stream = stream
        try:
            yield
        finally:
            del self._current.stream

    def _pin(self, size):
        self.pinned.append(torch.full((size,), 0xAB, dtype=torch.uint8))
        return self.pinned[-1]

    def _empty(self, shape, dtype, device):
        return self.put(torch.zeros(shape, dtype=dtype))

    def _copy(self, target, source, non_blocking=False):
        if not non_blocking:
            assert self.holds(target) == self.holds(source), "a copy that bypasses the buffers"
            return _copy(target, source)
        host = source if self.holds(target) else target
        assert host.data_ptr() in [buffer.data_ptr() for buffer in self.pinned]
        assert self.current_stream() is not self.default
        self.copies += 1
        self.current_stream().enqueue(lambda: _copy(target, source))
        return target

    def _only_on_host(self, method):
        def checked(tensor, *args, **keywords):
            assert not (tensor.numel() and self.holds(tensor)), "a whole tensor came to the host"
            return method(tensor, *args, **keywords)

        return checked
