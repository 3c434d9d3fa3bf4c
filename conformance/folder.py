"""The fresh folder that each case works in, and the checks that the cases share."""

import contextlib
import functools
import os
import random
from collections.abc import Callable, Iterator, Mapping

import fsio
from fsio import store, uris

Layout = Mapping[str, bytes | None]
"""Files by relative name, in the order to make them. None is a directory."""


class Folder:
    """`folder / "name"` is a URI inside it."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.tuning = store.tuning(uri)
        fsio.mkdir(uri)
        self.capabilities = store.capabilities_at(self / "file")

    def __truediv__(self, name: str) -> str:
        return f"{self.uri}/{name}"

    def file(self, content: bytes, name: str = "file") -> str:
        """Writes one file, and returns its URI."""
        fsio.write_bytes(self / name, content)
        return self / name

    def build(self, layout: Layout) -> None:
        """Makes these files and directories."""
        for name, content in layout.items():
            if content is None:
                store.mkdir(self / name)
            else:
                self.file(content, name)

    def contents(self) -> Layout:
        """Reads back everything inside."""
        found: dict[str, bytes | None] = {}
        for directory, folders, files in fsio.walk(self.uri):
            base = f"{directory}/".removeprefix(f"{self.uri}/")
            found |= {base + name: None for name in folders}
            found |= {base + name: fsio.read_bytes(self / (base + name)) for name in files}
        return found


@contextlib.contextmanager
def scratch(parent: str) -> Iterator[Folder]:
    """Gives a new folder in `parent`, and then removes it and any parents made for it."""
    parent = parent.replace(os.sep, "/")  # As `glob` spells its results.
    made = []
    missing = uris.strip_slashes(parent)
    while store.capabilities(parent).directories and not fsio.exists(missing):
        made.append(missing)
        missing = uris.split(missing)[0]
        if missing == made[-1]:
            break
    if made:
        fsio.makedirs(parent)
    folder = Folder(
        uris.join(parent, f"fsio-conformance-{random.SystemRandom().getrandbits(64):x}")
    )
    try:
        yield folder
    finally:
        fsio.rmtree(folder.uri)
        assert not fsio.exists(folder.uri), "rmtree left files behind"
        with contextlib.suppress(fsio.FailedPreconditionError):  # Someone else uses them now.
            for directory in made:
                fsio.rmdir(directory)


def outcome(action: Callable[[], object]) -> fsio.Code:
    """Runs `action`, and returns its status."""
    try:
        action()
    except fsio.Error as error:
        return error.code
    return fsio.Code.OK


@functools.lru_cache(maxsize=4)
def noise(size: int, seed: int = 0) -> bytes:
    """Returns bytes that do not repeat, so that any misplaced range shows."""
    return random.Random(seed).randbytes(size)


def assert_same(found: bytes | bytearray, expected: bytes) -> None:
    """Compares bytes that are too many for pytest to print."""
    if found != expected:
        pairs = enumerate(zip(found, expected, strict=False))
        first = next((i for i, (a, b) in pairs if a != b), min(len(found), len(expected)))
        raise AssertionError(f"{len(found)} bytes for {len(expected)}, differing from byte {first}")
