"""Tells whether the code that wrote to a file finished, when the file is dropped unclosed.

Python gives a finalizer no sign of an exception, and holding the writer's frames would keep the
file from being dropped. So each frame holds a `_Mark` instead, in its slot for a debugger. A frame
that returns frees its mark at once, before its variables. One that an exception ends lives on in
the traceback, and frees its mark later and after them.
"""

import builtins
import functools
import gc
import inspect
import opcode
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PROGRAMS = ("<module>", "_run_module_as_main")


def is_success(exception: BaseException | None) -> bool:
    """Whether that is no exception, or an exit with the status 0."""
    if isinstance(exception, SystemExit):
        return exception.code is None or (isinstance(exception.code, int) and not exception.code)
    return exception is None


def is_cut_short(ending: BaseException | None, owner: int) -> bool:
    """Whether a `with` block of the process `owner` left off early. A child's exit is not its."""
    return ending is not None and not (is_success(ending) and os.getpid() == owner)


class Authors:
    """The calls from which each thread last used a file."""

    def __init__(self) -> None:
        self._calls: dict[int, _Call] = {}

    def note(self, frame: FrameType) -> None:
        """Records that `frame` is using the file."""
        if not self._calls:
            _watch(self)
        self._calls[threading.get_ident()] = _call_of(frame)

    def forget(self) -> None:
        """Stops watching, as the file is being closed."""
        self._calls.clear()
        _watched.discard(self)

    def finished(self, at_exit: bool) -> bool:
        """Whether no exception ended any of them, and the program's exit cuts none short."""
        _settle_ended_frames()
        tops = sys._current_frames().values()
        running = {call for top in tops for call in _marked_calls(top)}
        return not any(_failed(call, running, at_exit) for call in list(self._calls.values()))


class _Call:
    """What is known of one frame."""

    __slots__ = ("caller", "exits_well", "generator", "program", "raised", "return_site")

    def __init__(self, frame: FrameType, caller: "_Call | None") -> None:
        code, back = frame.f_code, frame.f_back
        self.caller = caller
        self.raised: bool | None = None
        """None until the frame is known to have ended."""
        self.exits_well: bool | None = None
        """Set if `sys.exit` was called inside it."""
        self.return_site = None if code.co_flags & _RESUMABLE else _site(back)
        generator = getattr(frame, "f_generator", None)
        self.generator = generator and weakref.ref(generator)
        """From Python 3.14, one that is dropped midway frees its mark as if it had returned."""
        self.program = frame if back is None and code.co_name in _PROGRAMS else None
        """The outermost frame can be held, as its variables outlive it anyway."""


class _Mark:
    """Lives as long as its frame does, and passes events on to a debugger that had the slot."""

    __slots__ = ("call", "tracer")

    def __init__(self, call: _Call, tracer: Callable[..., Any] | None) -> None:
        self.call = call
        self.tracer = tracer

    def __call__(self, *event: object) -> None:
        if self.tracer is not None:
            self.tracer = self.tracer(*event) or self.tracer

    def __del__(self) -> None:
        call = self.call
        if call.raised is None and not sys.is_finalizing():
            site = _site(sys._getframe().f_back)
            is_debugged = sys.gettrace() is not None  # A debugger may have taken the slot back.
            is_dropped = call.generator is not None and call.generator() is None
            call.raised = is_dropped or (call.return_site not in (None, site) and not is_debugged)


def _site(frame: FrameType | None) -> tuple[int, int]:
    return (id(frame), frame.f_lasti) if frame else (0, 0)


def _call_of(frame: FrameType) -> _Call:
    """Marks the frame, and those of its callers that have no mark yet."""
    unmarked = []
    outer: FrameType | None = frame
    while outer is not None and type(outer.f_trace) is not _Mark:
        unmarked.append(outer)
        outer = outer.f_back
    call: Any = outer and outer.f_trace.call  # type: ignore[union-attr]
    for inner in reversed(unmarked):
        call = _Call(inner, call)
        inner.f_trace = _Mark(call, inner.f_trace)
    return call  # type: ignore[no-any-return]


def _marked_calls(frame: FrameType | None) -> Iterator[_Call]:
    while frame is not None:
        if isinstance(frame.f_trace, _Mark):
            yield frame.f_trace.call
        frame = frame.f_back


def _failed(call: _Call, running: set[_Call], at_exit: bool) -> bool:
    chain = [call]
    while caller := chain[-1].caller:
        chain.append(caller)
    root = chain[-1]
    has_exited = at_exit and root.program and root.raised and not hasattr(sys, "last_value")
    if has_exited and root.exits_well is None:  # With a status unseen, as in `sys.exit(main())`.
        chain = [call]
    for link in chain:
        if link.raised is not None:
            is_cut = link.raised
        elif at_exit:
            is_cut = link in running and link.return_site is not None  # In a daemon thread.
        else:
            is_cut = link not in running  # Its traceback is being freed.
        if is_cut and not link.exits_well:
            return True
    return False


_watched: weakref.WeakSet[Authors] = weakref.WeakSet()


def _settle_ended_frames(phase: str = "start", _: object = None) -> None:
    """Reads how each frame ended that something has kept, before the collector can free it.

    Such a frame joins the collector's youngest generation as it ends.
    """
    if phase != "start" or not _watched:
        return
    for frame in filter(FrameType.__instancecheck__, gc.get_objects(0)):
        if isinstance(frame.f_trace, _Mark):
            last = opcode.opname[frame.f_code.co_code[frame.f_lasti]]
            frame.f_trace.call.raised = last not in ("RETURN_VALUE", "RETURN_CONST")


def _watch(authors: Authors) -> None:
    _watched.add(authors)
    if _settle_ended_frames not in gc.callbacks:
        gc.callbacks.append(_settle_ended_frames)


def watch_exits() -> None:
    """Python shows the status of an exit to neither finalizers nor `atexit`."""
    for module, name in ((sys, "exit"), (builtins, "exit"), (builtins, "quit")):
        leave: Any = getattr(module, name, None)
        if isinstance(leave, types.BuiltinFunctionType) or type(leave).__name__ == "Quitter":
            setattr(module, name, _noting_status(leave))


def _noting_status(leave: Callable[..., object]) -> Callable[..., None]:
    @functools.wraps(leave, updated=())
    def exit(*status: object, **named: object) -> None:
        try:
            leave(*status, **named)
        except SystemExit as leaving:
            for call in _marked_calls(sys._getframe()):
                call.exits_well = is_success(leaving)
            raise

    return exit
