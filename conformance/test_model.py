"""Random sequences of operations, applied to the store and to a dict."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, configuration, settings, stateful
from hypothesis import strategies as st

import fsio
from fsio import Code
from fsio.conformance.folder import Folder, outcome

# No name is both a file and a directory, on which the two kinds of store would differ.
FOLDERS = st.sampled_from(["d", "d/sub"])
FILES = st.sampled_from(["f", "d.txt", "d/f", "d/sub/f"])
CONTENTS = st.binary(max_size=12)


class Machine(stateful.RuleBasedStateMachine):
    def __init__(self, folder: Folder) -> None:
        super().__init__()
        self.folder = folder
        self.made: dict[str, bytes | None] = {}

    def layout(self) -> dict[str, bytes | None]:
        """What was made, and the directories that this implies."""
        implied = {parent.as_posix() for name in self.made for parent in Path(name).parents[:-1]}
        return dict.fromkeys(implied) | self.made

    def inside(self, directory: str) -> list[str]:
        return [name for name in self.made if name.startswith(f"{directory}/")]

    def lacks_parent(self, name: str) -> bool:
        parent = name.rpartition("/")[0]
        return self.folder.capabilities.directories and parent not in ("", *self.made)

    def attempt(self, action: Callable[[], object], *refusals: tuple[bool, Code]) -> bool:
        """Checks that `action` ends in the first refusal that applies. Says if none does."""
        expected = next((code for applies, code in refusals if applies), Code.OK)
        assert outcome(action) == expected
        return expected == Code.OK

    @stateful.rule(name=FILES, content=CONTENTS, mode=st.sampled_from("wax"))
    def write(self, name: str, content: bytes, mode: str) -> None:
        def action() -> None:
            with fsio.open(self.folder / name, f"{mode}b") as file:
                file.write(content)

        taken = mode == "x" and name in self.made, Code.ALREADY_EXISTS
        if self.attempt(action, taken, (self.lacks_parent(name), Code.NOT_FOUND)):
            self.made[name] = ((mode == "a" and self.made.get(name)) or b"") + content

    @stateful.rule(name=FILES, offset=st.integers(0, 15), n=st.integers(0, 15))
    def read(self, name: str, offset: int, n: int) -> None:
        expected = (self.made.get(name) or b"")[offset : offset + n]

        def action() -> None:
            with fsio.open_random_access(self.folder / name) as file:
                assert file.read_up_to(offset, n) == expected == file.read(offset, n)

        missing = name not in self.made, Code.NOT_FOUND
        self.attempt(action, missing, (len(expected) < n, Code.OUT_OF_RANGE))

    @stateful.rule(source=FILES, to=FILES, overwrite=st.booleans(), keep=st.booleans())
    def move(self, source: str, to: str, overwrite: bool, keep: bool) -> None:
        move = fsio.copy if keep else fsio.rename
        if (source in self.made or to not in self.made) and self.attempt(
            lambda: move(self.folder / source, self.folder / to, overwrite),
            (source not in self.made or self.lacks_parent(to), Code.NOT_FOUND),
            (to in self.made and not overwrite, Code.ALREADY_EXISTS),
        ):
            self.made[to] = self.made[source] if keep else self.made.pop(source)

    @stateful.rule(name=FILES)
    def remove(self, name: str) -> None:
        missing = name not in self.made, Code.NOT_FOUND
        if self.attempt(lambda: fsio.remove(self.folder / name), missing):
            del self.made[name]

    @stateful.rule(name=FOLDERS)
    def mkdir(self, name: str) -> None:
        taken = name in self.layout(), Code.ALREADY_EXISTS
        orphan = self.lacks_parent(name), Code.NOT_FOUND
        if self.attempt(lambda: fsio.mkdir(self.folder / name), taken, orphan):
            self.made[name] = None

    @stateful.rule(name=FOLDERS, recursive=st.booleans())
    def remove_directory(self, name: str, recursive: bool) -> None:
        remove = fsio.rmtree if recursive else fsio.rmdir
        if self.attempt(
            lambda: remove(self.folder / name),
            (name not in self.layout(), Code.NOT_FOUND),
            (bool(self.inside(name)) and not recursive, Code.FAILED_PRECONDITION),
        ):
            for gone in [name, *self.inside(name)]:
                self.made.pop(gone, None)

    @stateful.invariant()
    def agrees(self) -> None:
        assert self.folder.contents() == self.layout()


@pytest.fixture
def hypothesis_home(tmp_path: Path) -> Iterator[None]:
    """Keeps Hypothesis's files out of the current directory."""
    configuration.set_hypothesis_home_dir(tmp_path)
    yield
    configuration.set_hypothesis_home_dir(None)


@pytest.mark.usefixtures("hypothesis_home")
def test_random_operations(folder: Folder) -> None:
    numbers = itertools.count()

    class InFreshFolder(Machine):
        def __init__(self) -> None:
            super().__init__(Folder(folder / str(next(numbers))))

    stateful.run_state_machine_as_test(
        InFreshFolder,
        settings=settings(
            max_examples=8,
            stateful_step_count=25,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        ),
    )
