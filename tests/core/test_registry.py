import os
import subprocess
import sys

import pytest

import fsio
from fsio.plugins.memory import MemoryFileSystem
from fsio.registry import resolve


class Configurable(MemoryFileSystem):
    def __init__(self, region="none", key="none"):
        self.options = region, key


def test_a_buckets_options_add_to_its_schemes():
    fsio.register("layered", Configurable)
    assert resolve("layered://a/x")[0].options == ("none", "none")
    fsio.configure("layered", region="north", key="shared")
    fsio.configure("LAYERED://a/", key="own")
    assert resolve("layered://a/x")[0].options == ("north", "own")
    assert resolve("layered://ab/x")[0].options == ("north", "shared")


def test_an_unknown_option_is_named_without_its_value():
    fsio.register("misspelt", Configurable)
    fsio.configure("misspelt", kye="hunter2")
    with pytest.raises(fsio.InvalidArgumentError, match="kye") as failure:
        fsio.exists("misspelt://a")
    assert "hunter2" not in str(failure.value)


def test_an_unknown_scheme_lists_those_there_are():
    with pytest.raises(fsio.UnimplementedError, match=r"memory.*s3.*fsspec.*sftp"):
        fsio.exists("nonesuch://a")


def test_a_missing_extra_says_what_to_install():
    hide = "import sys; sys.modules.update(s3fs=None, botocore=None)"
    program = f"{hide}; import fsio; fsio.exists('s3://bucket/key')"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "pip install 'fsio-checkpoint[s3]'" in run.stderr.splitlines()[-1]


def test_a_fork_rebuilds_clients_and_keeps_memory_files_and_the_parents_upload(
    memory_uri, tmp_path
):
    fsio.write_bytes(f"{memory_uri}/file", b"inherited")
    before = resolve(memory_uri)[0]
    with fsio.open(tmp_path / "file", "wb") as file:
        file.write(b"parent")
        if (child := os.fork()) == 0:
            try:
                file.discard()
                inherited = fsio.read_bytes(f"{memory_uri}/file") == b"inherited"
                os._exit(0 if inherited and resolve(memory_uri)[0] is not before else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    assert (tmp_path / "file").read_bytes() == b"parent"


def test_import_loads_only_the_errors_and_every_name_resolves():
    program = "import fsio, sys; print(*sorted(m for m in sys.modules if m.startswith('fsio')))"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert loaded.split() == ["fsio", "fsio.errors", "fsio.lazy"]
    assert [getattr(fsio, name).__name__ for name in fsio.__all__] == fsio.__all__


def test_metrics(remote, grown):
    fsio.write_bytes(f"{remote.uri}/file", b"12345")
    grown("requests")
    assert fsio.read_bytes(f"{remote.uri}/file") == b"12345"
    assert [grown(name) for name in ("requests", "bytes_read", "bytes_written")] == [2, 5, 5]


def test_a_factory_must_make_a_filesystem():
    fsio.register("wrong", object)
    with pytest.raises(fsio.InvalidArgumentError, match="FileSystem"):
        fsio.exists("wrong://a")
