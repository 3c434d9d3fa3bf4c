"""The file functions on the object stores, through a proxy that breaks requests."""

import random
import signal
import threading
import time

import pytest

import fsio
from fsio.plugin import MIB
from tests.support.buckets import leftovers
from tests.support.proxy import STALL

CONTENT = random.Random(0).randbytes(9 * MIB)


@pytest.mark.usefixtures("quick_retries")
def test_everything_is_exact_when_one_request_in_five_fails(bucket_uri, proxy):
    proxy.fail_randomly(0.2)
    with fsio.open(f"{bucket_uri}/d/large", "xb") as file:
        file.write(CONTENT)
    for number in range(15):
        with fsio.open(f"{bucket_uri}/d/log", "ab") as file:
            file.write(bytes([number]))
    fsio.rename(f"{bucket_uri}/d", f"{bucket_uri}/e")
    assert fsio.read_bytes(f"{bucket_uri}/e/log") == bytes(range(15))
    with fsio.open(f"{bucket_uri}/e/large", "rb") as file:
        assert b"".join(iter(lambda: file.read(100_000), b"")) == CONTENT
    fsio.rmtree(f"{bucket_uri}/e")
    assert not fsio.exists(bucket_uri)


def test_ctrl_c_stops_a_stalled_stream_and_aborts_it(bucket_uri, proxy):
    def stall_parts(request):
        if int(request.headers.get("Content-Length", 0)) > MIB:
            interrupt.start()
            return STALL
        return None

    main = threading.main_thread().ident
    interrupt = threading.Timer(0.1, signal.pthread_kill, [main, signal.SIGINT])
    proxy.fault, start = stall_parts, time.monotonic()
    with pytest.raises(KeyboardInterrupt), fsio.open(f"{bucket_uri}/file", "wb") as file:
        file.write(CONTENT[: 8 * MIB + 1])
    assert time.monotonic() - start < 10  # Far below the timeout that would also end it.
    assert not leftovers(bucket_uri) and not fsio.exists(f"{bucket_uri}/file")
