"""Runs functions in forks of one server, which has imported torch and the trainers once."""

import multiprocessing
import os
import socket
import tempfile
import time
import warnings

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "tests.support.trainings", "tests.support.dcp_ranks"])


def join_ranks(rank, size, rendezvous):
    """Starts `torch.distributed` through a file, with gloo on loopback."""
    from torch import distributed

    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = loopback
    distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=size)


def _live(function, arguments, variables, rank, size, rendezvous):
    import torch

    os.environ.update(variables)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
        join_ranks(rank, size, rendezvous)
    function(*arguments)


def run(function, *arguments, ranks=1):
    """Returns each rank's exit status."""
    with tempfile.TemporaryDirectory() as folder:
        common = function, arguments, dict(os.environ)
        processes = [
            _CONTEXT.Process(target=_live, args=(*common, rank, ranks, f"{folder}/ranks"))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + 200
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        statuses = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
    return statuses
