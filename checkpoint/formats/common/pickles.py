"""Interprets a pickle of any protocol. Nothing that it names is imported or called.

The result is made of None, numbers, text, bytes, lists, tuples, dicts and sets, of what the
caller's hooks return, and of an `Opaque` for all else. It may share nodes, hold cycles and be of
any depth, so whoever walks it must keep to a budget. A pickle in which Python could find other
opcodes, or other states, is malformed.
"""

import pickle as op
import struct
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fsio.checkpoint.formats.common import opcodes
from fsio.checkpoint.schema import gc_pause
from fsio.checkpoint.schema.policy import Policy
from fsio.checkpoint.trees.containers import FACTORIES
from fsio.checkpoint.trees.opaque import Opaque
from fsio.errors import DataLossError, Error

Calls = Mapping[str, Callable[..., Any]]
"""What to call in place of each name. One that returns `NotImplemented` leaves an `Opaque`."""
Shortcut = Callable[[bytes, int, dict[int, Any]], tuple[object, int] | None]
"""Given a pickle, an offset and the memo, it may do many opcodes and return a value and an end."""

_PARSED_BYTE = 32  # About the memory that a byte of pickle becomes.
_COPIES = 4  # How often an honest pickle hashes or copies what it holds.
_MOST_COLLISIONS = 256
_LARGEST_KEY = 1000
_SET_STEPS = 16  # Even an empty set is large.
_SIZED = (str, bytes, list, tuple, dict, OrderedDict, Counter, defaultdict, set, frozenset)
_FACTORIES = {f"{kind.__module__}.{name}": kind for name, kind in FACTORIES.items()}
_FACTORIES |= {"builtins.long": int, "builtins.unicode": str}
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
_UINT32, _UINT64 = struct.Struct("<I").unpack_from, struct.Struct("<Q").unpack_from
_LONGEST_OPCODE = 9  # Of those with an argument of fixed size.


class CutShortError(DataLossError):
    """The bytes end before the pickle does."""


def _cut_short() -> CutShortError:
    return CutShortError("its pickle is cut short or damaged; copy the file again")


class Interpreter:
    """Interprets the pickles of one file. What it cannot is a `DataLossError`, or over a limit."""

    def __init__(
        self,
        policy: Policy,
        calls: Calls | None = None,
        persistent: Callable[[Any], object] | None = None,
        shortcut: Shortcut = lambda *_: None,
    ) -> None:
        """`persistent` turns a persistent id into its value. Hooks may raise on what is malformed.

        A class or function is an `Opaque` with no `args` until it is called.
        """
        self.names: dict[str, None] = {}
        """All that `pickle` would have imported so far, in order, and what it would have done
        beyond calling those: `operator.call` on a result, or `builtins.setattr` on an import."""
        self._policy = policy
        self._shortcut = shortcut
        self._persistent = persistent or (lambda key: Opaque("persistent_id", (key,)))
        self._calls: Calls = {
            "collections.OrderedDict": lambda *args: self._dict(OrderedDict(), *args),
            "collections.Counter": lambda *args: self._dict(Counter(), *args),
            "collections.defaultdict": lambda kind=None, *args: self._dict(
                _defaulting(kind), *args
            ),
            "builtins.dict": lambda *args: self._dict({}, *args),
            "builtins.set": lambda items=(): set(self._keys(items)),
            "builtins.frozenset": lambda items=(): frozenset(self._keys(items)),
            "builtins.complex": complex,
            "builtins.bytes": _bytes,
            "builtins.bytearray": _bytes,
            "_codecs.encode": _bytes,
            "copyreg.__newobj__": lambda kind, *args: self.call(kind, args),
            "copyreg._reconstructor": lambda kind, _, value: self.call(
                kind, () if value is None else (value,)
            ),
            **(calls or {}),
        }
        self._allowance = policy.free_bytes // 256
        self._hashes: dict[int, set[object]] = {}
        self._data, self._at = b"", 0
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    @gc_pause.paused()
    def load(self, data: bytes, start: int = 0) -> tuple[Any, int]:
        """Returns the value of the pickle at `start`, and the offset of its end."""
        self._policy.check_metadata(_PARSED_BYTE * (len(data) - start), "a pickle")
        self._allowance += _COPIES * (len(data) - start)
        self._data, self._at = data, start
        try:
            return self._run(), self._at
        except Error:
            raise
        except _MALFORMED:
            raise DataLossError("its pickle is malformed; copy the file again") from None
        finally:  # Its hooks keep this object until the collector runs, which must not walk these.
            self._data, self._stack, self._marks, self._memo = b"", [], [], {}

    def _run(self) -> Any:
        """Takes the commonest opcodes itself, as a call for each would double the time."""
        data, at, stack, marks, memo = self._data, self._at, self._stack, self._marks, self._memo
        deepest, frame_end = max(_LARGEST_KEY, _COPIES * self._policy.max_depth), 0
        bare, tuples = opcodes.BARE, opcodes.TUPLES
        try:
            while True:
                if frame_end and at >= frame_end:
                    if at > frame_end:  # Python would drop the frame's last bytes, and go on.
                        raise ValueError
                    frame_end = 0
                code = data[at]
                if code == 0x94:  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                    at += 1
                elif code == 0x68 or code == 0x6A:  # BINGET, LONG_BINGET
                    end = at + (2 if code == 0x68 else 5)
                    if data[end] == 0x28 and (found := self._shortcut(data, at, memo)):
                        value, end = found
                    else:
                        value = memo[data[at + 1] if code == 0x68 else _UINT32(data, at + 1)[0]]
                    stack.append(value)
                    at = end
                elif code == 0x72:  # LONG_BINPUT
                    memo[_UINT32(data, at + 1)[0]] = stack[-1]
                    at += 5
                elif code == 0x58 and (end := at + 5 + _UINT32(data, at + 1)[0]) < len(data):
                    stack.append(data[at + 5 : end].decode("utf-8", "surrogatepass"))
                    at = end
                elif code == 0x4B:  # BININT1
                    stack.append(data[at + 1])
                    at += 2
                elif code in bare:
                    stack.append(bare[code]())
                    at += 1
                elif code in tuples:
                    if len(stack) < (count := tuples[code]):
                        raise ValueError
                    stack[-count:] = [tuple(stack[-count:])]
                    at += 1
                elif code == 0x28:  # MARK
                    if len(marks) >= deepest:
                        raise self._policy.exceeded("max_depth", "the nesting of its pickle")
                    marks.append(stack)
                    stack = []
                    at += 1
                elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                    args = stack.pop()
                    stack[-1] = self.call(stack[-1], args)
                    at += 1
                elif code == 0x95 and not frame_end:  # FRAME
                    frame_end = at + 9 + _UINT64(data, at + 1)[0]
                    at += 9
                elif code == 0x2E and frame_end in (0, at + 1):  # STOP
                    self._at = at + 1
                    return stack.pop()
                else:
                    self._at, self._stack = at + 1, stack
                    self._step(data[at : at + 1])
                    at, stack = self._at, self._stack
        except (IndexError, struct.error):
            raise _cut_short() if at + _LONGEST_OPCODE > len(data) else ValueError from None

    def _step(self, code: bytes) -> None:
        if code in opcodes.ON_CONTAINERS:
            self._step_container(code)
        elif code == op.BUILD:
            self._build(self._stack.pop())
        elif code in opcodes.FIXED:
            width, parse = opcodes.FIXED[code]
            self._stack.append(parse(self._take(width)))
        elif code in opcodes.COUNTED:
            width, parse = opcodes.COUNTED[code]
            self._stack.append(parse(self._take(opcodes.unsigned(self._take(width)))))
        elif code in opcodes.LINES:
            self._stack.append(opcodes.LINES[code](self._line()))
        elif not self._step_stack(code):
            value = self._object(code)
            self._stack.append(value)

    def _step_stack(self, code: bytes) -> bool:
        stack, memo = self._stack, self._memo
        match code:
            case op.BINPUT:
                memo[self._take(1)[0]] = stack[-1]
            case op.DUP:
                stack.append(stack[-1])
            case op.POP if stack:
                stack.pop()
            case op.POP | op.POP_MARK:
                self._marked()
            case op.PUT:
                memo[self._index()] = stack[-1]
            case op.GET:
                stack.append(memo[self._index()])
            case op.PROTO:
                self._take(1)
            case _:
                return False
        return True

    def _step_container(self, code: bytes) -> None:
        pop = self._stack.pop
        if code == op.SETITEM:
            items = [pop(-2), pop()]
        else:
            items = [pop()] if code == op.APPEND else self._marked()
        match code:
            case op.SETITEM | op.SETITEMS | op.DICT:
                if code == op.DICT:
                    self._stack.append({})
                _fill(self._target(dict), zip(self._keys(items[::2]), items[1::2], strict=True))
            case op.TUPLE | op.LIST:
                self._stack.append(items if code == op.LIST else tuple(items))
            case op.APPEND | op.APPENDS:
                list.extend(self._target(list), items)
            case op.ADDITEMS:
                set.update(self._stack[-1], self._keys(items))
            case op.FROZENSET:
                self._stack.append(frozenset(self._keys(items)))

    def _object(self, code: bytes) -> object:
        pop = self._stack.pop
        match code:
            case op.BINPERSID:
                return self._persistent(pop())
            case op.EMPTY_SET:
                self._spend(_SET_STEPS)
                return set()
            case op.PERSID:
                return self._persistent(self._line().decode())
            case op.GLOBAL:
                return self._global(self._line().decode(), self._line().decode())
            case op.STACK_GLOBAL:
                return self._global(pop(-2), pop())
            case op.EXT1 | op.EXT2 | op.EXT4:
                number = opcodes.unsigned(self._take(opcodes.EXTENSIONS[code]))
                return self._global("copyreg", f"extension_{number}")
            case op.INST:
                kind = self._global(self._line().decode(), self._line().decode())
                return self.call(kind, tuple(self._marked()))
            case op.OBJ:
                kind, *args = self._marked()
                return self.call(kind, tuple(args))
            case op.NEWOBJ_EX:
                keywords, args, kind = pop(), pop(), pop()
                return self.call(kind, (*args, keywords) if keywords else args)
            case op.READONLY_BUFFER:
                return pop()
        raise ValueError

    def _build(self, state: Any) -> None:
        value = self._stack[-1]
        if isinstance(value, Opaque) and value.state is None:
            if value.args is None:
                self.names["builtins.setattr"] = None
            if isinstance(state, dict):  # As in Python, a later change to the dict has no effect.
                self._spend(len(state))
                state = state.copy()
            value.state = state
        elif isinstance(value, OrderedDict) and isinstance(state, dict):
            vars(value)["_metadata"] = state.get("_metadata")
        elif not isinstance(value, dict):  # A dict's other attributes are dropped.
            raise ValueError

    def _take(self, size: int) -> bytes:
        start = self._at
        self._at = stop = start + size
        if stop > len(self._data):
            raise _cut_short()
        return self._data[start:stop]

    def _line(self) -> bytes:
        end = self._data.find(b"\n", self._at)
        return self._take((len(self._data) if end < 0 else end) + 1 - self._at)[:-1]

    def _index(self) -> int:
        if not 0 <= (index := int(self._line())) < 2**32:
            raise ValueError
        return index

    def _marked(self) -> list[Any]:
        items, self._stack = self._stack, self._marks.pop()
        return items

    def _target(self, kind: type) -> Any:
        """Returns what takes the items that are meant for the top of the stack."""
        target = self._stack[-1]
        if isinstance(target, Opaque):
            target.items = kind() if target.items is None else target.items
            target = target.items
        if not isinstance(target, kind):
            raise ValueError
        return target

    def _global(self, module: str, name: str) -> Opaque:
        if type(module) is not str or type(name) is not str:
            raise ValueError
        self._spend(len(module) + len(name) >> 4)
        full = f"{_OLD_MODULES.get(module, module)}.{name}"
        if len(full) > self._policy.max_name_length:
            raise self._policy.exceeded("max_name_length", f"the name {full[:40]!r}...")
        self.names[full] = None
        return Opaque(full)

    def call(self, function: Opaque, args: tuple[Any, ...]) -> Any:
        """Returns what stands for the result of a call."""
        if type(args) is not tuple:
            raise ValueError
        if function.args is not None:
            self._spend(len(args))
            self.names["operator.call"] = None
            return Opaque("operator.call", (function, *args))
        if hook := self._calls.get(function.name):
            if args:
                self._spend(len(args) + sum([len(arg) for arg in args if type(arg) in _SIZED]))
            if (value := hook(*args)) is not NotImplemented:
                return value
        return Opaque(function.name, args)

    def _dict(self, empty: dict[Any, Any], items: Any = ()) -> dict[Any, Any]:
        if items:
            keys, values = zip(*(items.items() if isinstance(items, dict) else items), strict=True)
            _fill(empty, zip(self._keys(keys), values, strict=True))
        return empty

    def _keys(self, keys: Sequence[Any]) -> Iterable[Any]:
        """Hashing a nested tuple can take years or crash, and numbers can be made to collide."""
        for key in keys:
            if type(key) is str and len(key) < _LARGEST_KEY:
                continue
            parts = [key]
            for part in parts:
                if isinstance(part, tuple | frozenset):
                    parts += part
                    if len(parts) > _LARGEST_KEY:
                        raise self._policy.exceeded("max_depth", "a key in its pickle")
                elif isinstance(part, str | bytes | int):
                    self._spend(part.__sizeof__() >> 6)
            alike = self._hashes.setdefault(hash(key), set())
            alike.add(key)
            self._spend(len(parts) * len(alike))
            if len(alike) > _MOST_COLLISIONS:
                raise DataLossError("the keys in its pickle were made to collide")
        return keys

    def _spend(self, steps: int) -> None:
        self._allowance -= steps
        if self._allowance < 0:
            raise self._policy.exceeded("free_bytes", "what its pickle repeats")


def _defaulting(factory: object) -> dict[Any, Any]:
    is_known = isinstance(factory, Opaque) and factory.args is None and factory.name in _FACTORIES
    return defaultdict(_FACTORIES[factory.name]) if is_known else {}  # type: ignore[attr-defined]


def _fill(target: dict[Any, Any], entries: Iterable[tuple[Any, Any]]) -> None:
    """A `Counter`'s own `update` would count the pairs."""
    (dict if type(target) is Counter else type(target)).update(target, entries)


def _bytes(content: object = b"", encoding: object = None) -> object:
    """Protocol 2 has no bytes, and spells them as text."""
    if type(content) is str and encoding in ("latin1", "latin-1"):
        return content.encode("latin1")
    return content if type(content) is bytes and encoding is None else NotImplemented
