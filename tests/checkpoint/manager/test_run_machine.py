"""A run's folder against a model of it. `FSIO_DEPTH=100` asks for 10,000 sequences."""

import contextlib
import logging
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import fsio
from fsio import checkpoint
from fsio.plugins.local import LocalFileSystem
from tests.support.crashes import FaultyDisk, PowerCut
from tests.support.depth import trials

SEQUENCES = trials(100)
STEP_BYTES = 8000
WHO = st.sampled_from([None, None, "best"])
PICK = st.integers(0, 5)
FAULTS = st.none() | st.integers(0, 70) | st.sampled_from(["full", "nearly full"])
FOREIGN = ["checkpoint", "train.log", "ckpt-2.txt", "ckpt-02.index", "ckpt-3.meta.json", "ckpt-"]


def tree_of(value):
    return {"w": np.full(STEP_BYTES // 16, value), "frozen": np.arange(STEP_BYTES // 16)}


def value_of(tree):
    assert tree.keys() == {"w", "frozen"}
    value = int(tree["w"][0])
    assert all(tree[key].tobytes() == array.tobytes() for key, array in tree_of(value).items())
    return value


@dataclass
class Run:
    """What one manager's part of the folder must hold."""

    name: str | None
    options: dict
    manager: object = None
    sound: dict = field(default_factory=dict)
    damaged: set = field(default_factory=set)
    promised: set = field(default_factory=set)
    """Acknowledged, and never expired."""
    passed_over: set = field(default_factory=set)
    base: int | None = None
    abandoned: list = field(default_factory=list)

    @property
    def stem(self):
        return self.name or "ckpt"

    @property
    def history(self):
        return sorted({*self.sound, *self.damaged})

    def kept_among(self, numbers):
        last, every = self.options["keep_last"], self.options["keep_every"]
        if not (last or every):
            return set(numbers)
        return {*sorted(numbers)[-(last or 1) :], *(n for n in numbers if every and n % every == 0)}


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


class RunFolder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir="/dev/shm" if os.path.isdir("/dev/shm") else None))
        self.folder = self.root / "run"
        self.folder.mkdir()
        self.disk, self.log = FaultyDisk(), Log()
        fsio.register("file", lambda: self.disk)
        logging.getLogger("fsio").addHandler(self.log)
        self.runs, self.foreign, self.links = {}, {}, {}
        self.values = 0
        self.is_state_harmed = False

    def teardown(self):
        try:
            for run in self.runs.values():
                self.restart(run.name)
                self.resume(run.name)
                for number in run.sound:
                    assert self.load(run, number) == run.sound[number]
                self.check_abandoned(run)
        finally:
            logging.getLogger("fsio").removeHandler(self.log)
            shutil.rmtree(self.root)

    @initialize(
        last=st.sampled_from([1, 2, 3, None]),
        every=st.sampled_from([None, 4]),
        incremental=st.booleans(),
        head_start=st.integers(0, 3),
    )
    def start(self, last, every, incremental, head_start):
        for name in (None, "best"):
            options = {"keep_last": last, "keep_every": every, "incremental": incremental}
            self.runs[name] = Run(name, options)
            self.restart(name)
        for _ in range(head_start):
            self.save_next(None, 2, None)

    def files(self, run, number="*"):
        found = self.folder.glob(f"{run.stem}-{number}.[id]*")
        return [file for file in found if file not in self.foreign]

    def load(self, run, number):
        return value_of(checkpoint.load(self.folder / f"{run.stem}-{number}"))

    @rule(who=WHO)
    def restart(self, who):
        run = self.runs[who]
        run.manager = checkpoint.Manager(self.folder, name=who, **run.options)
        run.base, run.passed_over = None, set()

    @rule(who=WHO, stride=st.integers(1, 3), fault=FAULTS)
    def save_next(self, who, stride, fault):
        run = self.runs[who]
        now = max(run.sound, default=0) if run.base is None else run.base
        self.save(run, now + stride, False, fault)

    @rule(who=WHO, number=st.integers(0, 9), overwrite=st.booleans(), fault=FAULTS)
    def save_any(self, who, number, overwrite, fault):
        self.save(self.runs[who], number, overwrite, fault)

    @precondition(lambda self: any(len(run.history) > 1 for run in self.runs.values()))
    @rule(who=WHO, pick=PICK, stride=st.integers(1, 3), fault=FAULTS)
    def go_back(self, who, pick, stride, fault):
        self.look(who, pick)
        self.save_next(who, stride, fault)

    @rule(who=WHO, calls=st.integers(0, 40))
    def recover_on_a_nearly_full_disk(self, who, calls):
        self.save_next(who, 1, calls)
        self.save_next(who, 1, "nearly full")

    def save(self, run, number, overwrite, fault):
        self.values += 1
        goes_back = run.base is not None and number > run.base
        later = [n for n in run.history if n > number and n not in run.passed_over]
        is_free = goes_back or (overwrite and number in run.history)
        may_refuse = not is_free and (number in run.sound or later)
        must_refuse = not is_free and max(run.sound, default=-1) >= number
        if fault == "nearly full":
            fault = self.leave_room_for_one_step(run, number)
        elif fault == "full":
            self.disk.room = lambda: 0
        else:
            self.disk.calls_left = fault
        try:
            run.manager.save(number, tree_of(self.values), overwrite=overwrite)
            assert not must_refuse
            run.manager.wait()
            outcome = "saved"
        except (fsio.AlreadyExistsError, fsio.FailedPreconditionError):
            assert may_refuse
            outcome = "refused"
        except PowerCut:
            outcome = "killed"
        except fsio.ResourceExhaustedError:
            assert fault == "full"
            outcome = "killed"
        finally:
            self.disk.reboot()
        if outcome != "refused":
            self.reconcile(run, number, goes_back, outcome == "saved")
        if outcome == "killed":
            self.restart(run.name)

    def leave_room_for_one_step(self, run, number):
        """Beside what retention keeps, and nothing that a killed run left."""
        if run.damaged or run.base is not None or self.links or number <= max([-1, *run.sound]):
            return
        if any(self.folder.glob(f"{run.stem}-abandoned-*.after-*")):  # Moving frees no space.
            return
        kept = [file for n in run.kept_among(run.sound) for file in self.files(run, n)]
        quota = sum(file.stat().st_size for file in kept) + STEP_BYTES * 7 // 4
        self.disk.room = lambda: quota - sum(file.stat().st_size for file in self.files(run))

    def reconcile(self, run, number, goes_back, is_acknowledged):
        """Checks that the folder changed only as it may, and takes over what was left open."""
        listed = set(checkpoint.Manager(self.folder, name=run.name).steps())
        if goes_back:
            later = {n: value for n, value in run.sound.items() if n > run.base}
            left = {n for n in later if n in listed and self.load(run, n) == later[n]}
            assert not left or (left == later.keys() and not is_acknowledged)
            if is_acknowledged or (later and not left) or self.is_moving(run, run.base):
                run.abandoned += later.items()
                run.sound = {n: value for n, value in run.sound.items() if n <= run.base}
                for numbers in (run.damaged, run.promised, run.passed_over):
                    numbers -= {n for n in numbers if n > run.base}
                for link, (stem, n) in self.links.items():
                    if stem == run.stem and n > run.base:
                        self.links[link] = None, None  # It follows its step out of the run.
            run.base = None
        elif self.is_moving(run, number):  # Only damaged steps lay ahead.
            assert max(run.sound, default=-1) <= number
            run.damaged -= {n for n in run.damaged if n > number}

        is_saved = is_acknowledged
        if number in listed and not is_saved:
            with contextlib.suppress(fsio.DataLossError):
                is_saved = self.load(run, number) == self.values
        if is_saved:
            run.sound[number] = self.values
            for numbers in (run.damaged, run.passed_over, run.promised):
                numbers.discard(number)
        if is_acknowledged:
            run.promised.add(number)

        # Damage that the manager has not met takes a sound step's place.
        must_stay = run.kept_among(set(run.history) - run.passed_over) & run.sound.keys()
        must_stay |= {n for stem, n in self.links.values() if stem == run.stem} & run.sound.keys()
        assert must_stay <= listed <= set(run.history)
        if is_acknowledged and not (run.damaged or self.links or self.is_state_harmed):
            assert listed == must_stay | ({number} & listed)
        run.promised &= must_stay
        run.sound = {n: value for n, value in run.sound.items() if n in listed}
        for n in set(run.damaged):
            files = self.files(run, n)
            if n not in listed and (not files or any(".fsio-tmp-" in f.name for f in files)):
                run.damaged.discard(n)

    def is_moving(self, run, base):
        return any(self.folder.glob(f"{run.stem}-abandoned-*.after-{base}"))

    def check_abandoned(self, run):
        for number, value in run.abandoned:
            indexes = self.folder.rglob(f"{run.stem}-{number}.index")
            found = []
            for index in indexes:
                with contextlib.suppress(fsio.DataLossError):
                    found.append(value_of(checkpoint.load(index)))
            assert value in found

    @rule(who=WHO)
    def resume(self, who):
        run, other = self.runs[who], self.runs["best"]
        self.log.lines.clear()
        try:
            number, tree = run.manager.restore()
        except fsio.NotFoundError:
            assert not run.history
            assert who or not other.history
        except fsio.DataLossError:
            assert not run.sound
            assert run.damaged or self.is_state_harmed or other.history
            run.passed_over |= run.damaged
        except fsio.FailedPreconditionError:
            assert not run.history
            set_aside = any(self.folder.glob("*-abandoned-*/*"))
            assert self.links or (who is None and (self.files(other) or set_aside))
        else:
            assert (number, value_of(tree)) == max(run.sound.items())
            passed_over = {n for n in run.damaged if n > number}
            assert all(f"step {n}," in str(self.log.lines) for n in passed_over)
            run.passed_over |= passed_over
            run.base = None
            if not (passed_over or self.is_state_harmed) and self.is_followed(run):
                assert value_of(checkpoint.load(self.folder)) == run.sound[number]

    def is_followed(self, run):
        state = self.folder / "checkpoint"
        return state.is_file() and f'"{run.stem}-'.encode() in state.read_bytes()

    @rule(who=WHO, pick=PICK)
    def look(self, who, pick):
        run = self.runs[who]
        if not run.history:
            return
        number, before = run.history[pick % len(run.history)], self.disk.changes
        if number in run.damaged:
            with pytest.raises(fsio.DataLossError):
                run.manager.restore(number)
        else:
            assert value_of(run.manager.restore(number)[1]) == run.sound[number]
            run.base = number
        assert self.disk.changes == before

    @precondition(lambda self: any(run.promised for run in self.runs.values()))
    @rule(who=WHO, pick=PICK, part=st.sampled_from("id"), how=st.sampled_from(["lose", "garble"]))
    def damage(self, who, pick, part, how):
        run = self.runs[who]
        choices = sorted(run.promised - {run.base}, reverse=True)
        if not choices:
            return
        number = choices[pick % len(choices)]
        for file in self.folder.glob(f"{run.stem}-{number}.{part}*"):
            content = file.read_bytes()
            file.unlink()  # Or every step that shares it would change.
            if how == "garble":
                file.write_bytes(bytes(byte ^ 1 for byte in content))
        del run.sound[number]
        run.promised.discard(number)
        run.damaged.add(number)

    @rule(content=st.sampled_from([None, b"", b"\0" * 40, b'model_checkpoint_path: "ck']))
    def harm_state_file(self, content):
        state = self.folder / "checkpoint"
        if state.exists() and state not in self.foreign and not state.is_symlink():
            self.is_state_harmed = True
            state.unlink() if content is None else state.write_bytes(content)

    @rule(name=st.sampled_from(FOREIGN), is_link=st.booleans())
    def add_foreign_file(self, name, is_link):
        path = self.folder / name
        if not os.path.lexists(path):
            if is_link:
                path.symlink_to(self.root / name)
            path.write_bytes(content := f"my notes on {name}".encode())
            self.foreign[path] = content, is_link
            if name.endswith(".index"):
                self.links[path] = None, None  # It looks like a checkpoint.

    @rule(who=WHO, pick=PICK)
    def link_to_step(self, who, pick):
        run, link = self.runs[who], self.folder / f"favourite{len(self.links)}"
        if run.sound:
            number = sorted(run.sound)[pick % len(run.sound)]
            link.symlink_to(f"{run.stem}-{number}.index")
            self.links[link] = run.stem, number

    @invariant()
    def no_foreign_byte_changes(self):
        for path, expected in self.foreign.items():
            assert (path.read_bytes(), path.is_symlink()) == expected
        assert all(map(os.path.lexists, self.links))


@pytest.mark.timeout(max(300, SEQUENCES))
def test_a_runs_folder_follows_the_model():
    log = logging.getLogger("fsio")
    log.propagate = False
    try:
        run_state_machine_as_test(
            RunFolder,
            settings=settings(
                phases=[Phase.generate], max_examples=SEQUENCES, stateful_step_count=12
            ),
        )
    finally:
        log.propagate = True
        fsio.register("file", LocalFileSystem)


def test_a_killed_attempt_to_replace_a_lost_step_gives_its_room_back():
    machine = RunFolder()
    machine.start(last=1, every=None, incremental=False, head_start=1)
    machine.damage(None, 0, "i", "lose")
    machine.save_any(None, 2, True, 21)
    machine.save_any(None, 2, False, "nearly full")
    assert list(machine.runs[None].sound) == [2]
    machine.teardown()
