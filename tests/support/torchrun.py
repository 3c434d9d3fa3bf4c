"""`python -m tests.support.torchrun RANKS MODULE ARGUMENT...` is torchrun, on loopback alone.

torchrun's store would listen on every address. It takes over a server that this process already
has on its port, so one is started first on a socket that is bound to 127.0.0.1.
"""

import os
import socket
import sys

import tests.support.environment  # noqa: F401

HOST = "127.0.0.1"


def command(ranks, module, *arguments):
    return [
        sys.executable,
        "-m",
        "tests.support.torchrun",
        str(ranks),
        module,
        *map(str, arguments),
    ]


def main(ranks, *worker):
    from torch.distributed import TCPStore, run

    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        HOST,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    places = [f"--master-addr={HOST}", f"--local-addr={HOST}", f"--master-port={store.port}"]
    run.main([f"--nproc-per-node={ranks}", *places, "--module", *worker])


if __name__ == "__main__":
    main(*sys.argv[1:])
