"""`python -m tests.support.link UPSTREAM DELAY RATE PORT`: a long way to a server, for TLS too.

Each reply starts `DELAY` seconds late, and each connection moves `RATE` bytes a second.
"""

import contextlib
import socket
import socketserver
import sys
import threading
import time
from urllib.parse import urlsplit

_CHUNK = 1 << 18
_CREDIT = 0.01  # Seconds of its rate that a connection may make up for, after a late wake-up.


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        self.is_asked = False
        with socket.create_connection(self.server.upstream) as upstream:
            back = threading.Thread(target=self.carry, args=[upstream, self.request])
            back.start()
            self.carry(self.request, upstream)
            back.join()

    def carry(self, source, target):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        buffer, due = memoryview(bytearray(_CHUNK)), 0
        with contextlib.suppress(OSError):
            while count := source.recv_into(buffer):
                if source is self.request:
                    self.is_asked = True
                elif self.is_asked:
                    self.is_asked = False
                    time.sleep(self.server.delay)
                due = max(due, time.monotonic() - _CREDIT) + count / self.server.rate
                time.sleep(max(0, due - time.monotonic()))
                target.sendall(buffer[:count])
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_WR)


class _Link(socketserver.ThreadingTCPServer):
    request_queue_size = 256


if __name__ == "__main__":
    upstream, delay, rate, port = sys.argv[1:]
    link = _Link(("127.0.0.1", int(port)), _Relay)
    link.upstream = "127.0.0.1", urlsplit(upstream).port
    link.delay, link.rate = float(delay), float(rate)
    link.serve_forever()
