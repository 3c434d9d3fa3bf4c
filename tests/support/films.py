"""Shows a reader every state that a writer passes through, with a jump ahead at every look."""

import itertools
import os
import shutil
import threading
from unittest import mock

from fsio import links, parallel, registry
from fsio.plugins.local import LocalFileSystem
from tests.support.crashes import CrashingFileSystem


class Film(CrashingFileSystem):
    """The states of a folder under `write(uri)`, as hard links, so that files keep their versions.

    `prepare(uri)` makes the first state. `screen` is the path at which they are shown.
    """

    def __init__(self, place, write, prepare=lambda uri: None):
        self._studio, self._place, self.screen = place / "studio", place, place / "screen"
        self._studio.mkdir()
        prepare(f"{self._studio}/")
        super().__init__(str(self._studio), at=float("inf"))
        self._camera, self._frames, self._last = threading.RLock(), [], None
        self._take_frame()
        registry.register("filmed", lambda: self)
        write("filmed://")

    def call(self, action):
        with self._camera:
            result = action()
            self._take_frame()
        return result

    def _take_frame(self):
        state = {path: path.stat().st_ino for path in self._studio.rglob("*")}
        if state != self._last:
            self._last, frame = state, self._place / f"frame-{len(self._frames)}"
            self._frames.append(shutil.copytree(self._studio, frame, copy_function=os.link))

    def _show(self, frame):
        links.point(str(self.screen), str(frame))

    def stills(self, read):
        """Returns what `read()` gives in each frame."""
        return [self._watch(read, frame, frame, 0)[0] for frame in self._frames]

    def surprises(self, read):
        """Returns what `read()` gives across a jump, but in no frame from its start to its end."""
        found, stills = set(), self.stills(read)
        for first, last in itertools.combinations(range(len(self._frames)), 2):
            outcomes = self._across(read, self._frames[first], self._frames[last])
            found |= set(outcomes) - set(stills[first : last + 1])
        return found

    def _across(self, read, before, after):
        """Threads take turns, forwards and then backwards, so that no outcome is left to chance."""
        for jump_at in itertools.count(1):
            outcome, looks, has_threads = self._watch(read, before, after, jump_at)
            if looks < jump_at:
                return
            yield outcome
            if has_threads:
                yield self._watch(read, before, after, jump_at, reversed)[0]

    def _watch(self, read, before, after, jump_at, order=list):
        looks, threads = itertools.count(1), [1]

        def in_turn(work, items, workers):
            threads.append(min(workers, len(items)))
            for item in order(items) if workers > 1 else items:
                work(item)

        def watched(name):
            def look(*arguments):
                try:
                    found = real(*arguments)
                    return list(found) if name == "list" else found
                finally:
                    if next(looks) == jump_at:
                        self._show(after)

            real = getattr(LocalFileSystem, name)
            return mock.patch.object(LocalFileSystem, name, look)

        self._show(before)
        taking_turns = mock.patch.object(parallel, "for_each", in_turn)
        with watched("stat"), watched("list"), watched("open"), taking_turns:
            return read(), next(looks) - 1, max(threads) > 1
