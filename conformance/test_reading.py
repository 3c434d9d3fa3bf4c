"""Short reads, buffer edges and pinned versions."""

import array
import io

import pytest

import fsio
from fsio import store
from fsio.conformance.folder import Folder, assert_same, noise

DIGITS = b"0123456789"
KIB = 1024
INSIDE = [(0, 10), (0, 6), (4, 5), (9, 1), (3, 0), (10, 0)]
PAST_THE_END = [(0, 11), (6, 6), (9, 2), (10, 1), (10, 10), (50, 4)]


@pytest.fixture(scope="session")
def digits(root: Folder) -> str:
    return root.file(DIGITS, "digits")


@pytest.fixture(scope="session")
def long_file(root: Folder) -> tuple[str, bytes]:
    content = noise(600 * KIB + 7)
    return root.file(content, "long"), content


@pytest.mark.parametrize(("offset", "n"), INSIDE)
def test_read_inside(digits: str, offset: int, n: int) -> None:
    buffer = bytearray(n)
    with fsio.open_random_access(digits) as file:
        assert file.readinto(offset, buffer) == n
        assert file.read(offset, n) == buffer == DIGITS[offset : offset + n]


@pytest.mark.parametrize(("offset", "n"), PAST_THE_END)
def test_a_short_read_gives_the_bytes_that_were_there(digits: str, offset: int, n: int) -> None:
    with fsio.open_random_access(digits) as file:
        for _ in range(3):  # From the store, from the buffer, and after the end was reported.
            with pytest.raises(fsio.OutOfRangeError) as short:
                file.read(offset, n)
            assert short.value.data == DIGITS[offset:]


@pytest.mark.parametrize(("offset", "n"), INSIDE + PAST_THE_END)
def test_the_plugin_fills_only_what_the_file_has(digits: str, offset: int, n: int) -> None:
    buffer, expected = bytearray(b"." * n), DIGITS[offset : offset + n]
    with store.open_reader(digits) as reader:
        assert reader.stat.size == len(DIGITS)
        assert reader.readinto(offset, memoryview(buffer)) == len(expected)
    assert buffer == expected.ljust(n, b".")


def test_an_empty_file(folder: Folder) -> None:
    with fsio.open_random_access(folder.file(b"")) as file:
        assert file.read(0, 0) == b""
        with pytest.raises(fsio.OutOfRangeError) as short:
            file.read(0, 1)
    assert short.value.data == b""


@pytest.mark.parametrize("edge", [4 * KIB, 16 * KIB, 64 * KIB, 144 * KIB, 256 * KIB, 512 * KIB])
def test_reads_around_a_buffer_edge(long_file: tuple[str, bytes], edge: int) -> None:
    uri, content = long_file
    reads = [(0, 1), (edge - 1, 1), (edge - 1, 2), (edge, 1), (edge - 9, 5), (1, edge), (0, edge)]
    with fsio.open_random_access(uri) as file:
        for offset, n in reads:
            assert_same(file.read(offset, n), content[offset : offset + n])


@pytest.mark.parametrize("step", [1000, 16 * KIB, 100_001, -50_000])
def test_reading_through(long_file: tuple[str, bytes], step: int) -> None:
    uri, content = long_file
    n = abs(step)
    with fsio.open_random_access(uri) as file:
        for offset in range(0, len(content) - n, n)[:: step // n]:
            assert_same(file.read(offset, n), content[offset : offset + n])


def test_one_unbuffered_read_is_never_short(long_file: tuple[str, bytes]) -> None:
    uri, content = long_file
    buffer = bytearray(len(content) - 3)
    with store.open_reader(uri) as reader:
        assert reader.readinto(3, memoryview(buffer)) == len(buffer)
    assert_same(buffer, content[3:])


def test_readinto_a_typed_buffer(digits: str) -> None:
    numbers = array.array("H", [0] * 4)
    with fsio.open_random_access(digits) as file:
        assert file.readinto(1, numbers) == 8
    assert numbers.tobytes() == DIGITS[1:9]


def test_seek_and_tell(digits: str) -> None:
    with fsio.open(digits, "rb") as file:
        assert (file.read(3), file.tell()) == (b"012", 3)
        assert (file.seek(-2, io.SEEK_END), file.read()) == (8, b"89")
        assert (file.seek(-6, io.SEEK_CUR), file.read(2)) == (4, b"45")
        assert (file.seek(99), file.read()) == (99, b"")


def test_lines(folder: Folder) -> None:
    lines = [f"{i} größe {'x' * (i % 300)}\n" for i in range(1000)] + ["no newline"]
    with fsio.open(folder.file("".join(lines).encode())) as file:
        assert list(file) == lines


@pytest.mark.parametrize("change", ["same_size", "shorter", "longer", "removed"])
def test_a_reader_never_mixes_versions(folder: Folder, change: str) -> None:
    size, old = 600 * KIB, noise(600 * KIB)
    with fsio.open_random_access(folder.file(old)) as file:
        assert file.read(0, 10) == old[:10]
        if change == "removed":
            fsio.remove(folder / "file")
        else:
            folder.file(noise({"shorter": 100, "longer": size + 1}.get(change, size), seed=1))
        try:
            assert file.read(size - 10, 10) == old[-10:]
        except fsio.AbortedError:
            return


def test_a_new_reader_sees_the_new_version(folder: Folder) -> None:
    for content in b"one", b"two", b"three":
        assert fsio.read_bytes(folder.file(content)) == content
        assert fsio.stat(folder / "file").size == len(content)
