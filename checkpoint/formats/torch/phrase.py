"""Takes in one step the thirty opcodes by which `torch.save` spells a plain tensor.

The value and the memo come out as they would one opcode at a time, in a third of the time.
"""

import functools
import re
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from fsio.checkpoint.formats.torch.tensors import view
from fsio.checkpoint.trees.opaque import Opaque

_PARTS = {
    b"<get>": rb"(h.|j....)",
    b"<put>": rb"r(....)",
    b"<sizes>": rb"(<int>\x85|<int>{2}\x86|<int>{3}\x87|\(<int>{4,8}t)",
    b"<int>": rb"(?:K.|M..|J....)",
}
_SPELLING = (
    rb"<get>\(\(<get><get>X(.)\0\0\0([0-9]{1,20})<put><get>(<int>)t<put>Q"
    rb"(<int>)<sizes><put><sizes><put>([\x88\x89])<get>\)R<put>t<put>R<put>"
)
_PHRASE = re.compile(functools.reduce(lambda s, p: s.replace(*p), _PARTS.items(), _SPELLING), re.S)
_NUMBER = re.compile(rb"[KhMJj]((?<=[Kh]).|(?<=M)..|....)", re.DOTALL)
_SLOTS = struct.Struct("<7I").unpack


@functools.lru_cache(4096)
def _numbers(spelt: bytes) -> tuple[int, ...]:
    found = _NUMBER.findall(spelt)
    return tuple(int.from_bytes(n, "little", signed=len(n) == 4) for n in found)


def read(
    persistent: Callable[[Any], Any], data: bytes, at: int, memo: dict[int, Any]
) -> tuple[object, int] | None:
    """Returns the tensor that is spelt at `at`, and where it ends."""
    if not (match := _PHRASE.match(data, at)):
        return None
    call, tag, kind, length, key, a, device, count, b, offset, sizes, c, strides, d, grad, *rest = (
        match.groups()
    )
    ordered, e, f, g = rest
    slots = _SLOTS(b"".join((a, b, c, d, e, f, g)))
    gets = _numbers(call + tag + kind + device + ordered)
    if length[0] != len(key) or min(gets) < 0 or max(gets) >= min(slots):
        return None
    call, tag, kind, device, ordered = map(memo.__getitem__, gets)
    if not (
        type(call) is type(ordered) is Opaque
        and call.args is ordered.args is None
        and call.name == "torch._utils._rebuild_tensor_v2"
        and ordered.name == "collections.OrderedDict"
    ):
        return None
    (count, offset), shape, steps = _numbers(count + offset), _numbers(sizes), _numbers(strides)
    name = key.decode()
    storage = persistent(saved := (tag, kind, name, device, count))
    tensor = view(storage, offset, shape, steps)
    hooks: OrderedDict[int, object] = OrderedDict()
    args = storage, offset, shape, steps, grad == b"\x88", hooks
    memo.update(zip(slots, (name, saved, shape, steps, hooks, args, tensor), strict=True))
    return tensor, match.end()
