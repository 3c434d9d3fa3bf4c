"""Takes in one step the thirty opcodes by which `torch.save` spells a plain tensor.

The value and the memo come out as they would one opcode at a time, in a third of the time.
"""

import functools
import operator
import re
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from fsio.checkpoint.formats.torch.tensors import viewer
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
_KEY = operator.itemgetter(3, 4)  # These three pick from its groups.
_PUTS = operator.itemgetter(5, 8, 11, 13, 16, 17, 18)
_SHARED = operator.itemgetter(0, 1, 2, 6, 7, 9, 10, 12, 14, 15)
_NUMBER = re.compile(rb"[KhMJj]((?<=[Kh]).|(?<=M)..|....)", re.DOTALL)
_SLOTS = struct.Struct("<7I").unpack


def _numbers(spelt: bytes) -> tuple[int, ...]:
    found = _NUMBER.findall(spelt)
    return tuple(int.from_bytes(n, "little", signed=len(n) == 4) for n in found)


@functools.lru_cache(4096)
def _meaning(shared: tuple[bytes, ...]) -> tuple[Any, ...]:
    """Decodes the parts that tensors of one kind have in common."""
    call, tag, kind, device, count, offset, shape, steps, grad, ordered = shared
    gets = [slot % 2**32 for slot in _numbers(call + tag + kind + device + ordered)]
    [size], place = _numbers(count), (_numbers(offset)[0], _numbers(shape), _numbers(steps))
    return operator.itemgetter(*gets), max(gets), size, viewer(*place), *place, grad == b"\x88"


def read(
    persistent: Callable[[Any], Any], data: bytes, at: int, memo: dict[int, Any]
) -> tuple[object, int] | None:
    """Returns the tensor that is spelt at `at`, and where it ends."""
    if not (match := _PHRASE.match(data, at)):
        return None
    groups = match.groups()
    gets, last_get, count, view, offset, shape, steps, requires_grad = _meaning(_SHARED(groups))
    slots, (length, key) = _SLOTS(b"".join(_PUTS(groups))), _KEY(groups)
    if length[0] != len(key) or last_get >= min(slots):
        return None
    call, tag, kind, device, ordered = gets(memo)
    if not (
        type(call) is type(ordered) is Opaque
        and call.args is ordered.args is None
        and call.name == "torch._utils._rebuild_tensor_v2"
        and ordered.name == "collections.OrderedDict"
    ):
        return None
    name = key.decode()
    storage = persistent(saved := (tag, kind, name, device, count))
    tensor = view(storage)
    hooks: OrderedDict[int, object] = OrderedDict()
    args = storage, offset, shape, steps, requires_grad, hooks
    a, b, c, d, e, f, g = slots
    memo[a], memo[b], memo[c], memo[d] = name, saved, shape, steps
    memo[e], memo[f], memo[g] = hooks, args, tensor
    return tensor, match.end()
