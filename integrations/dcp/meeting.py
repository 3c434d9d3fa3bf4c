"""A group for the ranks of one save. DCP does not tell its storage which process group it uses.

Each rank sends the coordinator a ticket through DCP. The coordinator answers in the job's key-value
store, and they open a gloo group that nothing else knows of, so any thread may use it.
"""

import json
import threading
import time
import uuid
from datetime import timedelta
from typing import Any

from torch import distributed

from fsio import checkpoint

_PATIENCE = timedelta(minutes=10)  # The ranks have all just met in DCP's own planning.
_TIMEOUT = timedelta(hours=1)
_LONGEST_POLL_SECONDS = 0.05


def new_ticket() -> str:
    """Returns a key that the store has never had."""
    return f"fsio/{uuid.uuid4().hex}"


def host(tickets: list[str]) -> checkpoint.Group:
    """On the coordinator, which becomes rank 0: meets the holders of the tickets."""
    store, name, size = _store(), new_ticket(), len(tickets) + 1
    store.multi_set(tickets, [json.dumps([name, rank, size]) for rank in range(1, size)])
    return _connect(store, name, 0, size)


def join(ticket: str, caller: threading.Thread) -> checkpoint.Group | None:
    """Waits for the answer, which never comes if DCP has failed and `caller` has moved on."""
    store, start = _store(), time.monotonic()
    while not store.check([ticket]):  # A blocking call would hold up the store's other users.
        waited = time.monotonic() - start
        if waited > _PATIENCE.total_seconds() or not caller.is_alive():
            return None
        time.sleep(min(0.001 + waited / 16, _LONGEST_POLL_SECONDS))
    name, rank, size = json.loads(store.get(ticket))
    store.delete_key(ticket)
    return _connect(store, name, rank, size)


def _store() -> Any:
    return distributed.group.WORLD.get_group_store()


def _connect(store: Any, name: str, rank: int, size: int) -> checkpoint.Group:
    gloo = distributed.ProcessGroupGloo(distributed.PrefixStore(name, store), rank, size, _PATIENCE)
    gloo.set_timeout(_TIMEOUT)
    return checkpoint.TorchGroup(gloo)
