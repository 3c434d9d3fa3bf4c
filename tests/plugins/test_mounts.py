"""Imitations of the mounts that are not like a disk. `make test-stores` has the real ones."""

import errno
import fcntl
import io
import itertools
import os
import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fsio
from fsio import checkpoint, conformance, store
from fsio.checkpoint.formats.common import claims
from fsio.conformance.races import SHAPES, number_in, state
from fsio.plugin import MIB, TEMPORARY, WriteOptions
from fsio.plugins import local_order, local_write, mounts, syscalls
from fsio.plugins.local_read import UnpinnedReader
from tests.support import races
from tests.support.formats import WRITTEN

NO_LINKS = {"link": errno.EPERM}
MOUNTS = {
    "gcsfuse": ("bucket", "fuse.gcsfuse", "rw", NO_LINKS | {"seek": "never"}),
    "lustre": ("mgs:/fs", "lustre", "rw", {"flock": errno.ENOSYS}),
    "lustre with local locks": ("mgs:/fs", "lustre", "rw,localflock", {}),
    "nfs": ("host:/x", "nfs4", "rw", {}),
    "cray dvs": ("/x", "dvs", "rw", {"flock": 524}),
    "rclone": (":s3:x", "fuse.rclone", "rw", NO_LINKS | {"seek": errno.ESPIPE}),
    "mountpoint": ("mountpoint-s3", "fuse", "rw", NO_LINKS | {"seek": 22, "rename": errno.ENOSYS}),
    "unnamed, with no locks": ("sda", "ext4", "rw", {"flock": 524}),
    "unnamed, with no links": ("sda", "ext4", "rw", NO_LINKS),
    "unnamed, with no rename": ("sda", "ext4", "rw", {"seek": 22, "rename": errno.ENOSYS}),
}


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """`mount(source, kind, options, quirks)` makes the disk look and behave so."""
    pwritev = os.pwritev

    def refusing(code):
        def refuse(*_, **__):
            raise OSError(code, "not on this mount")

        return refuse

    def imitate(source, kind, options, quirks):
        def write_in_order(descriptor, data, offset):
            if offset != os.fstat(descriptor).st_size:
                assert quirks["seek"] != "never", "this would cost a local copy of the file"
                refusing(quirks["seek"])()
            return pwritev(descriptor, data, offset)

        folder = str(tmp_path).replace(" ", r"\040")
        table = f"root / ext4 rw 0 0\n{source} {folder} {kind} {options} 0 0\n"
        monkeypatch.setattr(mounts, "_table", lambda: mounts._parse_linux(table))
        monkeypatch.setattr(mounts, "_rows", {})
        monkeypatch.setattr(mounts, "_by_device", {})
        calls = {"link": [(os, "link")], "flock": [(fcntl, "flock")]}
        for quirk, targets in (calls | {"rename": [(os, "rename"), (os, "replace")]}).items():
            for target in targets if quirk in quirks else ():
                monkeypatch.setattr(*target, refusing(quirks[quirk]))
        if "seek" in quirks:
            monkeypatch.setattr(os, "pwritev", write_in_order)
        return str(tmp_path)

    return imitate


@pytest.mark.parametrize("name", MOUNTS)
def test_no_conditions_are_claimed_and_checkpoints_work(mount, name):
    folder = mount(*MOUNTS[name])
    assert not store.capabilities_at(f"{folder}/file").conditional_writes
    for number in 1, 2:
        checkpoint.save(f"{folder}/model", state(number, 9 * MIB), overwrite=True)
    assert (number_in(f"{folder}/model"), len(os.listdir(folder))) == (2, 2)
    for line in "a", "b":
        with fsio.open(f"{folder}/log", "a") as log:
            log.write(line)
    assert fsio.read_bytes(f"{folder}/log") == b"ab"


@pytest.mark.parametrize(("kind", "options"), [("xfs", "rw"), ("lustre", "rw,flock")])
def test_conditions_are_claimed_where_they_hold(mount, kind, options):
    folder = mount("x", kind, options, {})
    assert store.capabilities_at(f"{folder}/file").conditional_writes
    assert os.listdir(folder) == []


@pytest.mark.parametrize("name", ["gcsfuse", "lustre"])
def test_races_between_hosts_whose_locks_do_not_meet(mount, monkeypatch, name):
    folder = mount(*MOUNTS[name])
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    assert sum(races.run(20, [folder] * 2).values()) == 20


def test_a_read_writes_nothing_and_a_mount_is_tried_once(mount, tmp_path, monkeypatch):
    checkpoint.save(tmp_path / "model", state(1))
    trials, try_out = [], mounts._try_out
    mount(*MOUNTS["rclone"])
    monkeypatch.setattr(mounts, "_try_out", lambda *given: trials.append(given) or try_out(*given))
    assert (number_in(tmp_path / "model"), len(trials)) == (1, 0)
    for name in "a/model", "b/model":
        checkpoint.save(tmp_path / name, state(1))
    assert len(trials) == 1


@pytest.mark.parametrize(("name", "options"), WRITTEN.values(), ids=WRITTEN)
@pytest.mark.parametrize("kind", ["rclone", "mountpoint"])
def test_every_format_goes_out_in_order_with_no_copy(mount, monkeypatch, kind, name, options):
    folder = mount(*MOUNTS[kind])
    monkeypatch.setattr(local_order.PartQueue, "_hold", lambda *_: pytest.fail("an early part"))
    monkeypatch.setattr(local_write, "_MOST_HELD", 5 * MIB)
    for number in 1, 2:
        checkpoint.save(f"{folder}/{name}", state(number, 13 * MIB), overwrite=True, **options)
    assert number_in(f"{folder}/{name}") == 2
    assert not fsio.glob(f"{folder}/*.fsio-tmp-*")


def test_on_gcsfuse_no_file_is_synced_or_left_empty_and_no_data_is_renamed(mount, monkeypatch):
    """Either of the first two would cost it a streaming slot, and a rename is a copy."""
    folder, replace, moved = mount(*MOUNTS["gcsfuse"]), os.replace, []
    monkeypatch.setattr("fsio.plugins.syscalls.sync_file", lambda _: pytest.fail("a sync"))
    monkeypatch.setattr(os, "replace", lambda old, new: (moved.append(new), replace(old, new)))

    def check_sizes(*_):
        assert all(os.path.getsize(marker) for marker in fsio.glob(f"{folder}/*.index.*"))

    for number in 1, 2:
        checkpoint.save(f"{folder}/model", state(number), overwrite=True, progress=check_sizes)
    assert moved == [f"{folder}/model.index"] * 2


def test_an_array_that_changes_after_its_header_went_out_keeps_the_old_file(mount):
    uri, array = f"{mount(*MOUNTS['rclone'])}/model.safetensors", np.zeros(9 * MIB, np.uint8)
    checkpoint.save(uri, state(1))
    with pytest.raises(fsio.AbortedError, match="changed"):
        checkpoint.save(uri, [array], overwrite=True, progress=lambda done, _: array.fill(done > 0))
    assert number_in(uri) == 1


def test_parts_in_any_order_wait_on_disk_beyond_a_limit(mount, monkeypatch):
    uri, dice = f"{mount(*MOUNTS['rclone'])}/file", random.Random(0)
    monkeypatch.setattr(local_order, "_MOST_HELD", 30)
    content = dice.randbytes(500)
    with store.uploading(uri, WriteOptions()) as upload:
        for index in dice.sample([*range(50)] * 2, 100):
            upload.write(index, index * 10, [content[index * 10 : index * 10 + 10]])
    assert fsio.read_bytes(uri) == content


@pytest.mark.parametrize("exists", [False, True])
def test_with_no_rename_a_large_write_that_fails_changes_nothing(mount, monkeypatch, exists):
    folder = mount(*MOUNTS["mountpoint"])
    monkeypatch.setattr(local_write, "_MOST_HELD", 1000)
    if exists:
        fsio.write_bytes(f"{folder}/file", b"old")
    with pytest.raises(KeyboardInterrupt), fsio.open(f"{folder}/file", "wb") as file:
        file.write(bytes(MIB))
        raise KeyboardInterrupt
    assert [fsio.read_bytes(f"{folder}/{name}") for name in os.listdir(folder)] == [b"old"] * exists


def test_conformance_with_no_rename_and_writes_in_order(mount, capsys, monkeypatch):
    """The imitation cannot hide a file until it is closed, so it leaves the races out."""

    def open_new_object(path, mode="r"):
        if mode == "w" and os.path.exists(path):
            os.unlink(path)
        return io.FileIO(path, mode)

    monkeypatch.setattr(local_write, "io", types.SimpleNamespace(FileIO=open_new_object))
    conformance.run([mount(*MOUNTS["mountpoint"])])
    output = capsys.readouterr().out
    failed = [line for line in output.splitlines() if line.startswith("FAILED")]
    assert [line for line in failed if "rac" not in line.partition(": ")[0]] == []
    assert "\nall" in output


@pytest.mark.parametrize("name", ["model", "model.safetensors", "run"])
def test_a_load_starts_again_on_a_stale_handle(tmp_path, monkeypatch, name):
    def save(number):
        if name == "run":
            races.save_as_step(tmp_path / name, number)
        else:
            checkpoint.save(tmp_path / name, state(number), overwrite=True)

    save(1)

    def replace_from_another_host(*_):
        monkeypatch.undo()
        save(2)
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, "preadv", replace_from_another_host)
    assert number_in(tmp_path / name) == 2


@pytest.mark.parametrize("reads", range(3))
def test_a_load_starts_again_while_a_cached_stat_shows_no_change(tmp_path, monkeypatch, reads):
    checkpoint.save(tmp_path / "model", state(1, MIB))
    preadv, counter = os.preadv, itertools.count()

    def stale_once(*arguments):
        if next(counter) == reads:
            raise OSError(errno.ESTALE, "Stale file handle")
        return preadv(*arguments)

    monkeypatch.setattr(os, "preadv", stale_once)
    assert number_in(tmp_path / "model") == 1


@pytest.mark.parametrize("is_gone", [False, True])
def test_an_io_error_from_deleting_what_another_host_deleted(tmp_path, monkeypatch, is_gone):
    (file := tmp_path / "file").touch()

    def fail(path):
        monkeypatch.undo()
        if is_gone:
            os.unlink(path)
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "unlink", fail)
    assert bool(store.delete([str(file)])) != is_gone


def test_a_load_starts_again_when_only_a_read_has_seen_the_overwrite(tmp_path, monkeypatch):
    checkpoint.save(uri := tmp_path / "model", state(1))
    monkeypatch.setattr(mounts, "fuse_kind", lambda *_: "fuse.rclone")
    answers = iter([False])
    monkeypatch.setattr(UnpinnedReader, "_is_current", lambda _: next(answers, True))
    assert number_in(uri) == 1 and next(answers, None) is None


def test_on_rclone_a_descriptor_that_was_opened_during_a_replacement_is_passed_over(tmp_path):
    (tmp_path / "file").write_bytes(b"new")
    with UnpinnedReader(str(tmp_path / "file")) as reader, open("/proc/self/mem", "rb") as broken:
        os.dup2(broken.fileno(), reader._file.fileno())  # Its first page gives EIO.
        assert reader.readinto(0, buffer := memoryview(bytearray(3))) == 3
    assert buffer == b"new"


@pytest.mark.parametrize("name", ["model", "model.npz"])
def test_an_io_error_from_reading_what_was_just_replaced(tmp_path, monkeypatch, name):
    checkpoint.save(uri := tmp_path / name, state(1))

    def replace(*_):
        monkeypatch.undo()
        checkpoint.save(uri, state(2), overwrite=True)
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", replace)
    assert number_in(uri) == 2


def test_a_lasting_io_error_is_reported_as_one(tmp_path, monkeypatch):
    checkpoint.save(uri := tmp_path / "model", state(1))

    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(fsio.UnknownError, match="Input/output error"):
        checkpoint.load(uri)


def test_on_fuse_a_file_that_keeps_being_replaced_is_found(tmp_path, monkeypatch):
    (file := tmp_path / "file").write_bytes(b"whole")
    open_to_read, counter = syscalls.open_to_read, itertools.count()

    def overtaken(path):
        if next(counter) < 20:
            raise OSError(errno.ENOENT, "No such file or directory")
        return open_to_read(path)

    monkeypatch.setattr(mounts, "fuse_kind", lambda *_: "fuse.s3fs")
    monkeypatch.setattr(syscalls, "open_to_read", overtaken)
    assert fsio.read_bytes(file) == b"whole"
    with pytest.raises(fsio.NotFoundError):
        fsio.read_bytes(tmp_path / "absent")


def test_on_fuse_a_file_that_keeps_being_replaced_is_not_read_only(tmp_path, monkeypatch):
    (file := tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(mounts, "fuse_kind", lambda *_: "fuse.s3fs")
    monkeypatch.setattr(os, "access", lambda *_: False)
    fsio.write_bytes(file, b"new")
    file.chmod(0o444)
    with pytest.raises(fsio.PermissionDeniedError, match="read-only"):
        fsio.write_bytes(file, b"newer")
    assert file.read_bytes() == b"new"


@pytest.mark.parametrize("shape", ["bundle", "shards"])
@pytest.mark.parametrize("host_renames_first", [False, True])
def test_a_disks_own_host_may_race_an_nfs_client(tmp_path, monkeypatch, shape, host_renames_first):
    """The client lands between the host's check and its rename."""
    name, options = SHAPES[shape]
    uri, replace, are_needed = f"{tmp_path}/{name}", os.replace, claims.are_needed
    checkpoint.save(uri, state(0), **options)
    checked, landed, renamed = threading.Event(), threading.Event(), threading.Event()

    def is_host():
        return threading.current_thread() is not threading.main_thread()

    def paced(source, target):
        if TEMPORARY in target:
            replace(source, target)
            return
        if is_host():
            checked.set()
            assert (landed if host_renames_first else renamed).wait(30)
        replace(source, target)
        (renamed if is_host() else landed).set()
        assert is_host() or not host_renames_first or renamed.wait(30)

    monkeypatch.setattr(os, "replace", paced)
    monkeypatch.setattr(claims, "are_needed", lambda *given: not is_host() or are_needed(*given))
    with ThreadPoolExecutor() as pool:
        host = pool.submit(checkpoint.save, uri, state(1), overwrite=True, **options)
        assert checked.wait(30)
        checkpoint.save(uri, state(2), overwrite=True, **options)
        renamed.set()
    assert isinstance(host.exception(), type(None) if host_renames_first else fsio.AbortedError)
    assert number_in(uri) == (1 if host_renames_first else 2)


def test_a_stale_look_up_is_tried_again(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"new")

    def stale(*_):
        monkeypatch.undo()
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(os, "stat", stale)
    assert fsio.read_bytes(tmp_path / "file") == b"new"


def test_the_tables_of_macos_and_linux_are_read():
    macos = "/dev/disk3s5 on /Volumes/My (old) disk (apfs, local, journaled)\n"
    assert mounts._parse_bsd(macos) == [("/Volumes/My (old) disk", "/dev/disk3s5", "apfs", "")]
    assert mounts._parse_linux(r"h:/x /a\040b nfs4 rw 0 0") == [("/a b", "h:/x", "nfs4", "rw")]


def test_an_empty_file_is_waited_for_before_it_is_renamed(mount, monkeypatch):
    folder, opened, replace = mount(*MOUNTS["rclone"]), [], os.replace
    store.capabilities_at(f"{folder}/empty")

    class Watched(io.FileIO):
        def __init__(self, name, mode="r", **options):
            opened.append((name, mode))
            super().__init__(name, mode, **options)

    def replace_if_stored(source, target):
        assert (source, "r") in opened
        replace(source, target)

    monkeypatch.setattr(local_write, "io", types.SimpleNamespace(FileIO=Watched))
    monkeypatch.setattr(os, "replace", replace_if_stored)
    fsio.write_bytes(f"{folder}/empty", b"")
    assert os.listdir(folder) == ["empty"]
