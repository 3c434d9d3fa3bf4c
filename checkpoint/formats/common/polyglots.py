"""Finds the pickle in a file of another format. `torch.load` asks only how a file starts."""

import contextlib
import pickletools
import re
import tarfile

from fsio.checkpoint.formats.common.window import Window
from fsio.checkpoint.transfer.files import FileSet

_MOST_OPCODES = 1000  # Bytes that were not meant as a pickle stop being one long before.
_LONGEST_NAME = 1000
_NAME = re.compile(rb"""[\w.\\'"]+\n?""")
_COUNT_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_OPCODES = {opcode.code.encode("latin1"): opcode for opcode in pickletools.opcodes}


def hides_pickle(uri: str, files: FileSet) -> bool:
    """Whether unpickling a file might import something, or torch would take it for a tar archive.

    It only steps over opcodes, so it goes on wherever torch would, and further.
    """
    window, at, has_name, has_long = Window(uri, files), 0, False, False
    with contextlib.suppress(tarfile.HeaderError):
        tarfile.TarInfo.frombuf(_peek(window, 0, tarfile.BLOCKSIZE), "utf-8", "replace")
        return True
    for _ in range(_MOST_OPCODES):
        opcode = _OPCODES.get(_peek(window, at, 1))
        if opcode is None or _ends_loading(opcode.name, _peek(window, at + 1, 1), has_long):
            return False
        has_long |= opcode.name in ("INT", "LONG", "LONG1", "LONG4")
        start, at = _argument(window, at + 1, opcode.arg.n if opcode.arg else 0)
        argument = _peek(window, start, min(at - start, _LONGEST_NAME))
        is_name = bool(_NAME.fullmatch(argument))
        has_name |= is_name and ("UNICODE" in opcode.name or "STRING" in opcode.name)
        if opcode.name in ("GLOBAL", "INST"):
            return is_name
        if opcode.name == "STACK_GLOBAL":
            return has_name
        if opcode.name == "FRAME" and 0 < int.from_bytes(argument, "little") < window.size:
            return True  # Its end could be anywhere.
    return True


def _ends_loading(opcode: str, following: bytes, has_long: bool) -> bool:
    """Whether torch stops here. After its magic number, a long int, it goes on to more pickles."""
    if opcode in ("PUT", "GET"):
        return following not in b"0123456789+- \t\r\v\f"
    return opcode == "PERSID" or (opcode == "STOP" and not has_long)  # A zip starts with PERSID.


def _argument(window: Window, at: int, layout: int) -> tuple[int, int]:
    """Returns where the argument at `at` starts, after any count of its bytes, and ends."""
    if width := _COUNT_BYTES.get(layout):
        return at + width, at + width + int.from_bytes(_peek(window, at, width), "little")
    if layout != pickletools.UP_TO_NEWLINE:
        return at, at + layout
    end = at
    while end < window.size:
        position = window.seek(end, 1)
        if (found := window.data.find(b"\n", position)) >= 0:
            return at, window.start + found + 1
        end = window.start + len(window.data)
    return end, end


def _peek(window: Window, at: int, count: int) -> bytes:
    return window.read(at, min(count, window.size - at)) if at < window.size else b""
