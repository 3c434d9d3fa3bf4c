"""Walking, globbing, removing and moving, in the cases that depend on links, faults or cost."""

import fnmatch
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import fsio
from fsio import gfile, parallel, store
from fsio.plugin import MIB
from fsio.plugins import bucket


@pytest.fixture
def linked(tmp_path):
    for name in "kept", "tree":
        (tmp_path / name).mkdir()
    (tmp_path / "kept/file").write_text("kept")
    (tmp_path / "tree/link").symlink_to(tmp_path / "kept")
    (tmp_path / "tree/dangling").symlink_to("nowhere")
    return tmp_path


@pytest.mark.parametrize("name", ["tree", "tree/link", "tree/link/", "tree/dangling"])
def test_rmtree_follows_no_link(linked, name):
    fsio.rmtree(f"{linked}/{name}")
    assert not os.path.lexists(linked / name)
    assert (linked / "kept/file").read_text() == "kept"


def test_walk_is_as_the_systems(linked):
    expected = sorted((top, sorted(d), sorted(f)) for top, d, f in os.walk(linked))
    assert list(fsio.walk(linked)) == expected


def test_walk_can_be_pruned(linked):
    levels = fsio.walk(linked)
    next(levels)[1].remove("kept")
    assert [top for top, _, _ in levels] == [f"{linked}/tree"]


def test_an_empty_name_is_not_the_current_directory(linked, monkeypatch):
    monkeypatch.chdir(linked)
    for name in "", ".", "tree/..":
        with pytest.raises(fsio.Error):
            fsio.rmtree(name)
    assert sorted(os.listdir()) == ["kept", "tree"]


@pytest.mark.parametrize("ask", [fsio.exists, fsio.isdir, fsio.glob, gfile.isdir])
def test_a_denial_is_not_an_answer(remote, ask):
    remote.faults["stat"].append(fsio.PermissionDeniedError("denied"))
    with pytest.raises(fsio.PermissionDeniedError):
        ask(remote.uri)


def test_a_lost_reply_is_no_failure(remote, grown):
    fsio.write_bytes(f"{remote.uri}/file", b"")
    for primitive in "mkdir", "delete":
        remote.faults[primitive].append(fsio.UnavailableError("lost"))
    fsio.mkdir(f"{remote.uri}/made")
    fsio.remove(f"{remote.uri}/file")
    assert (fsio.listdir(remote.uri), grown("retries")) == (["made"], 2)


def test_a_batch_delete_retries_some_failures_and_reports_the_rest(remote):
    top = remote.uri.removeprefix("remote://")
    denied = {f"{top}/{name}": fsio.PermissionDeniedError("denied") for name in "ab"}
    replies, asked = [{**denied, f"{top}/c": fsio.UnavailableError("busy")}, {}], []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remote, "delete", lambda paths: asked.append([*paths]) or replies.pop(0))
        failures = store.delete([f"{remote.uri}/{name}" for name in "abcd"])
    assert (list(failures), asked[1]) == ([f"remote://{path}" for path in denied], [f"{top}/c"])


NAMES = ["a", "ab", "b-a", "]", "[a", "aab", "!", "a.b"]


@given(st.lists(st.sampled_from([*"ab*?[].", "[ab]", "[!a]", "[a-b]", "[]a]"]), min_size=1))
def test_glob_agrees_with_fnmatch(memory_uri, tokens):
    for name in NAMES:
        fsio.write_bytes(f"{memory_uri}/{name}", b"")
    if (pattern := "".join(tokens)).strip("."):
        expected = [f"{memory_uri}/{name}" for name in sorted(fnmatch.filter(NAMES, pattern))]
        assert fsio.glob(f"{memory_uri}/{pattern}") == expected


@given(st.text("a*?[]^!-\\(|$\n/"))
def test_any_pattern_is_accepted_and_any_name_can_be_escaped(memory_uri, text):
    fsio.glob(f"{memory_uri}/{text}")
    name = f"x{text}".replace("/", "")
    fsio.write_bytes(f"{memory_uri}/{name}", b"")
    escaped = "".join(f"\\{character}" for character in name)
    assert fsio.glob(f"{memory_uri}/{escaped}*")[0] == f"{memory_uri}/{name}"


def test_many_stars_do_not_hang(memory_uri):
    fsio.write_bytes(f"{memory_uri}/{'a' * 200}", b"")
    assert fsio.glob(f"{memory_uri}/{'*a' * 40}*b") == []


def test_glob_lists_only_what_it_needs(remote):
    for name in "run1/logs", "run1/steps", "run2/steps", "other/steps":
        fsio.makedirs(f"{remote.uri}/{name}/s1")
    assert len(fsio.glob(f"{remote.uri}/run*/steps/s?")) == 2
    listed = sorted((path.partition("/")[2], prefix) for path, prefix in remote.calls["list"])
    assert listed == [("", "run"), ("run1/steps/", "s"), ("run2/steps/", "s")]


def test_glob_over_many_folders_of_a_bucket_takes_few_requests(gcs_uri, proxy_for):
    proxy = proxy_for(gcs_uri)
    files = [f"{gcs_uri}/{i:02}/{name}" for i in range(70) for name in ("a.txt", "b/c")]
    parallel.for_each(lambda uri: fsio.write_bytes(uri, b""), files, 8)
    fsio.scandir(gcs_uri, recursive=True)  # A bucket's layout is asked for once.
    proxy.reset()
    assert fsio.glob(f"{gcs_uri}/*/*.txt") == files[::2]
    assert fsio.glob(f"{gcs_uri}/*/b") == [uri[:-2] for uri in files[1::2]]
    assert len(proxy.requests) == 4


def test_a_move_reports_its_progress(tmp_path, memory_uri):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/large").write_bytes(content := os.urandom(3 * MIB))
    (tmp_path / "d/small").write_bytes(b"12345")
    told = []
    fsio.rename(tmp_path / "d", f"{memory_uri}/d", progress=lambda *both: told.append(both))
    assert len(told) == 4 and told == sorted(told) and told[-1] == (3 * MIB + 5,) * 2
    assert (fsio.read_bytes(f"{memory_uri}/d/large"), os.listdir(tmp_path)) == (content, [])


def test_a_failed_move_keeps_its_source(tmp_path, remote):
    (tmp_path / "file").write_bytes(bytes(5000))
    remote.faults["write"].append(fsio.ResourceExhaustedError("quota"))
    with pytest.raises(fsio.ResourceExhaustedError):
        fsio.rename(tmp_path / "file", f"{remote.uri}/file")
    assert (fsio.listdir(remote.uri), os.listdir(tmp_path)) == ([], ["file"])


def test_a_move_onto_another_name_for_itself_loses_nothing(linked):
    for alias in "kept/file", "tree/link/file":
        with pytest.raises(fsio.AbortedError):
            fsio.rename(linked / "kept/file", f"local://{linked}/{alias}", overwrite=True)
    assert (linked / "kept/file").read_text() == "kept"


def test_a_key_cannot_climb_out_of_the_target(gcs_uri, tmp_path):
    fsio.write_bytes(f"{gcs_uri}/d/../escaped", b"x")
    with pytest.raises(fsio.InvalidArgumentError):
        fsio.rename(f"{gcs_uri}/d", tmp_path / "d")
    assert os.listdir(tmp_path) == []


def test_a_directory_that_changes_during_its_move_is_kept(linked, memory_uri):
    def meddle(*_):
        (linked / "kept/file").write_text("newer")

    with pytest.raises(fsio.AbortedError):
        fsio.rename(linked / "kept", f"{memory_uri}/kept", progress=meddle)
    assert (linked / "kept/file").read_text() == "newer"


@pytest.mark.parametrize("name", ["tree", "tree/link"])
def test_links_do_not_move_between_stores(linked, memory_uri, name):
    with pytest.raises(fsio.UnimplementedError, match="link"):
        fsio.rename(linked / name, f"{memory_uri}/moved")
    assert (fsio.listdir(memory_uri), (linked / "tree/link/file").read_text()) == ([], "kept")


def test_a_copy_is_as_private_as_its_source(tmp_path):
    (tmp_path / "key").touch(0o600)
    fsio.copy(tmp_path / "key", tmp_path / "copy")
    assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("root", ["/", "//", "file://", "file:///", "file://localhost"])
def test_rmtree_refuses_the_root_of_the_disk(root, monkeypatch):
    for primitive in "delete", "rmdir", "entries":
        monkeypatch.setattr(store, primitive, lambda *_: pytest.fail("it went on"))
    with pytest.raises(fsio.InvalidArgumentError, match="root"):
        fsio.rmtree(root)


def test_a_link_cannot_replace_the_file_that_it_leads_to(linked):
    (linked / "latest").symlink_to("kept/file")
    with pytest.raises(fsio.InvalidArgumentError):
        fsio.rename(linked / "latest", linked / "tree/link/file", overwrite=True)
    assert (linked / "latest").read_text() == "kept"


def test_a_move_onto_itself_survives_a_store_that_resolves_slashes(s3_uri, monkeypatch):
    literal = bucket._key
    monkeypatch.setattr(bucket, "_key", lambda path: literal(path.replace("//", "/")))
    fsio.write_bytes(f"{s3_uri}/file", b"kept")
    fsio.rename(f"{s3_uri}/file", f"{s3_uri}//file", overwrite=True)
    assert fsio.read_bytes(f"{s3_uri}/file") == b"kept"
