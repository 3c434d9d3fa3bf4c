"""How the worker and its parent talk.

The parent sends JSON requests. Each frame back starts with one letter:

    R  JSON spans of the file; the parent answers with a frame for each
    A  the JSON answer, and then a frame of bytes
    E  JSON [kind, message], of the kind "damaged", "forbidden", "unsupported" or a `Policy` field
"""

from typing import IO, Any

Json = Any
Answer = tuple[Json, bytes]


class RefusedError(Exception):
    """Its arguments are the kind and the message of an E frame."""


class Channel:
    """Frames over a pair of pipes: a uint64 size, and that many bytes."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    def send(self, frame: bytes) -> None:
        self._outgoing.writelines([len(frame).to_bytes(8, "little"), frame])
        self._outgoing.flush()

    def receive(self) -> bytes:
        return self._read(int.from_bytes(self._read(8), "little"))

    def _read(self, size: int) -> bytes:
        content = self._incoming.read(size)
        if len(content) < size:
            raise EOFError
        return content
