"""fsio as an fsspec filesystem: fsspec's own suite, and what that leaves out."""

import gzip
import io
import os
import pickle

import fsspec
import pytest
from fsspec.callbacks import Callback
from fsspec.tests import abstract

import fsio
from tests.support.servers import BRIDGED_STORES


@pytest.fixture
def fs():
    return fsspec.filesystem("fsio")


@pytest.fixture(params=["file", "memory", "gcs"])
def top(request):
    return request.getfixturevalue(f"{request.param}_uri")


class FsspecSuite(
    abstract.AbstractCopyTests,
    abstract.AbstractGetTests,
    abstract.AbstractPutTests,
    abstract.AbstractOpenTests,
    abstract.AbstractPipeTests,
    abstract.AbstractFixtures,
):
    @pytest.fixture
    def fs(self):
        return fsspec.filesystem("fsio")


@pytest.mark.deep("memory")
class TestNearby(FsspecSuite):
    @pytest.fixture(params=["file", "memory"])
    def fs_path(self, request):
        return request.getfixturevalue(f"{request.param}_uri") + "/store"


@pytest.mark.real_server
class TestInABucket(FsspecSuite):
    if not BRIDGED_STORES:  # These slow hundred are left to `make test-bridge`.
        test_copy_glob_edge_cases = test_get_glob_edge_cases = test_put_glob_edge_cases = None

    @pytest.fixture
    def fs_path(self, minio_uri):
        return f"{minio_uri}/store"


def test_listings_name_whole_uris(fs, top):
    fs.pipe({f"{top}/a/b/c": b"123", f"{top}/d": b"4"})
    assert [(i["name"], i["type"], i["size"]) for i in fs.ls(f"fsio://{top}/")] == [
        (f"{top}/a", "directory", 0),
        (f"{top}/d", "file", 1),
    ]
    assert fs.ls(f"{top}/d", detail=False) == fs.find(f"{top}/d") == [f"{top}/d"]
    assert fs.find(top, withdirs=True) == [top + n for n in ("", "/a", "/a/b", "/a/b/c", "/d")]
    assert fs.glob(f"{top}/**/c") == [f"{top}/a/b/c"]
    assert fs.cat(top, recursive=True) == {f"{top}/a/b/c": b"123", f"{top}/d": b"4"}
    assert (fs.du(top), fs.find(f"{top}/gone")) == (4, [])


def test_ranges_are_slices(fs, top):
    fs.pipe(f"{top}/f", data := b"0123456789")
    bounds = [None, -20, -3, 0, 4, 20]
    starts, ends = map(list, zip(*[(a, b) for a in bounds for b in bounds], strict=True))
    expected = [data[a:b] for a, b in zip(starts, ends, strict=True)]
    assert fs.cat_ranges([f"{top}/f"] * len(starts), starts, ends) == expected
    assert fs.cat([f"{top}/f", f"{top}/gone"], on_error="omit") == {f"{top}/f": data}


def test_errors_are_the_built_ins(fs, top):
    fs.pipe(f"{top}/d/f", b"x")
    for call in fs.info, fs.ls, fs.cat, fs.open, fs.rm, fs.rm_file, fs.rmdir, fs.modified:
        with pytest.raises(FileNotFoundError):
            call(f"{top}/gone")
    for call in fs.mkdir, fs.makedirs, lambda uri: fs.makedirs(f"{uri}/f", exist_ok=True):
        with pytest.raises(FileExistsError):
            call(f"{top}/d")
    with pytest.raises(IsADirectoryError):
        fs.rm(f"{top}/d")
    with pytest.raises(KeyError):
        fs.get_mapper(top)["gone"]
    assert fs.cat(f"{top}/d/f") == b"x"


def test_a_denial_is_not_an_absence(fs, gcs_uri, proxy_for):
    proxy_for(gcs_uri).fault = lambda request: 403
    for call in fs.exists, fs.isdir, fs.isfile, fs.find, lambda uri: fs.glob(f"{uri}/*"):
        with pytest.raises(PermissionError):
            call(gcs_uri)


def test_a_tree_in_a_bucket_is_found_in_one_request(fs, gcs_uri, proxy_for):
    fs.pipe({f"{gcs_uri}/{n}/{n}": b"x" * n for n in range(9)})
    proxy = proxy_for(gcs_uri)
    fs.find(gcs_uri)  # A bucket's layout is asked for once.
    proxy.reset()
    assert [info["size"] for info in fs.find(gcs_uri, detail=True).values()] == [*range(9)]
    assert len(proxy.requests) == 1


@pytest.mark.parametrize(
    ("source", "target", "after"),
    [
        ("d/a", "new/c", "d/s/b e/x new/c"),
        ("d/a", "d", "d/a d/s/b e/x"),
        ("d/a", "e", "d/s/b e/a e/x"),
        ("d", "new", "e/x new/a new/s/b"),
        ("d", "e", "e/d/a e/d/s/b e/x"),
        ("d/", "e", "e/a e/s/b e/x"),
        ("d/*", "e/", "e/a e/s/b e/x"),
    ],
)
def test_moves(fs, top, source, target, after):
    fs.pipe({f"{top}/{name}": b"x" for name in ("d/a", "d/s/b", "e/x")})
    fs.mv(f"{top}/{source}", f"{top}/{target}", recursive=True)
    assert fs.find(top) == [f"{top}/{name}" for name in after.split()]


def test_links_are_removed_and_not_followed(fs, tmp_path):
    fs.pipe({tmp_path / "kept/f": b"x", tmp_path / "d/f": b"y"})
    (tmp_path / "d/link").symlink_to(tmp_path / "kept")
    fs.rm(f"{tmp_path}/d/*", recursive=True)
    assert fs.find(tmp_path) == [f"{tmp_path}/kept/f"]


def test_a_key_cannot_lead_a_copy_out_of_its_folder(fs, s3_uri, tmp_path):
    fsio.write_bytes(f"{s3_uri}/d/../../out", b"x")
    with pytest.raises(ValueError, match="climbs"):
        fs.get(f"{s3_uri}/", tmp_path / "in", recursive=True)
    assert os.listdir(tmp_path) == []


def test_progress_and_streams(fs, memory_uri, tmp_path):
    fs.pipe({f"{memory_uri}/a": b"123", f"{memory_uri}/b": b"4"})
    fs.get(f"{memory_uri}/*", tmp_path, callback=(files := Callback()))
    fs.get_file(f"{memory_uri}/a", tmp_path / "c", callback=(size := Callback()))
    fs.get_file(f"{memory_uri}/a", stream := io.BytesIO())
    fs.get_file(f"{memory_uri}/b", outfile=stream)
    assert (files.value, size.value, stream.getvalue()) == (2, 3, b"1234")


@pytest.mark.parametrize(("mode", "data"), [("wb", b"half"), ("w", "half"), ("a", "half")])
def test_an_exception_keeps_the_old_content(fs, top, mode, data):
    fs.pipe(f"{top}/f", b"old")
    with pytest.raises(ZeroDivisionError), fs.open(f"{top}/f", mode) as file:
        file.write(data) / 0
    assert fs.cat(f"{top}/f") == b"old"


@pytest.mark.parametrize("compression", [None, "gzip", "bz2", "xz", "zip"])
@pytest.mark.parametrize("mode", ["wb", "wt", "ab"])
@pytest.mark.parametrize("through", ["fs.open", "fsspec.open"])
def test_wrappers_publish_only_after_a_clean_block(fs, memory_uri, through, mode, compression):
    opener, uri = fs.open if through == "fs.open" else fsspec.open, f"fsio://{memory_uri}/f"
    data = "text" if "t" in mode else b"text"
    try:
        raise KeyError
    except KeyError:  # An exception that is being handled outside the block is no failure of it.
        with opener(uri, mode, compression=compression) as kept:
            kept.write(data)
    with fsspec.open(uri, compression=compression) as file:
        assert file.read() == b"text"
    before = fs.cat(uri)
    with pytest.raises(ZeroDivisionError), opener(uri, mode, compression=compression) as file:
        file.write(data * 2) / 0
    del file
    assert fs.cat(uri) == before


def test_an_unknown_compression_keeps_the_old_content(fs, memory_uri):
    fs.pipe(f"{memory_uri}/f", b"old")
    with pytest.raises(ValueError, match="gzipp"):
        fs.open(f"{memory_uri}/f", "wb", compression="gzipp")
    assert fs.cat(f"{memory_uri}/f") == b"old"


def test_a_compressed_file_waits_for_its_transaction(fs, memory_uri):
    with fs.transaction:
        with fs.open(f"{memory_uri}/f", "wb", compression="gzip") as file:
            file.write(b"text")
        assert not fs.exists(f"{memory_uri}/f")
    assert gzip.decompress(fs.cat(f"{memory_uri}/f")) == b"text"


def test_transactions(fs, top):
    with fs.transaction:
        fs.write_text(f"{top}/a", "a")
        assert not fs.exists(f"{top}/a")
    with pytest.raises(ZeroDivisionError), fs.transaction:
        fs.pipe(f"{top}/b", b"b")
        raise ZeroDivisionError
    assert fs.cat(top, recursive=True) == {f"{top}/a": b"a"}


@pytest.mark.parametrize(("mode", "data"), [("wb", b"text"), ("w", "text")])
def test_a_compressed_file_is_published(fs, memory_uri, mode, data):
    with fs.open(f"{memory_uri}/f.gz", mode, compression="infer") as file:
        file.write(data)
    assert gzip.decompress(fsio.read_bytes(f"{memory_uri}/f.gz")) == b"text"


def test_the_filesystem_and_its_readers_pickle(fs, memory_uri):
    fs.pipe(f"{memory_uri}/f", b"0123")
    with fs.open(f"{memory_uri}/f") as file:
        file.seek(1)
        fs_again, file_again = pickle.loads(pickle.dumps((fs, file)))
    assert (fs_again, file_again.size, file_again.read()) == (fs, 4, b"123")


def test_options_are_refused_and_not_dropped():
    with pytest.raises(ValueError, match=r"'endpoint_url'.*fsio\.configure"):
        fsspec.open("fsio://memory://f", endpoint_url="http://127.0.0.1:9")
